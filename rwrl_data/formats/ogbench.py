"""OGBench: `terminals` marks where any trajectory ends, and `masks` are the discounts."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from rwrl_data.files.container import StoredArray
from rwrl_data.formats.arrays import ambiguities
from rwrl_data.formats.arrays.columns import Columns
from rwrl_data.formats.arrays.flags import Cuts, first_values, flagged_rows
from rwrl_data.formats.arrays.flat import Alignment, FlatFile
from rwrl_data.formats.arrays.names import standard_name, standard_names
from rwrl_data.formats.arrays.reader import ArrayReader, Part, top_names
from rwrl_data.formats.arrays.sources import ArraySource
from rwrl_data.formats.renaming import format_advice
from rwrl_data.store.catalog import TRUNCATED
from rwrl_data.store.layout import DISCOUNT, REWARD
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError

_ENDS = ("terminals", "dones", "timeouts")


class Ogbench(ArrayReader):
    """Reads OGBench's npz files, and the dicts that its loader returns, compact or not."""

    name, title, boundaries = "ogbench", "OGBench", "at terminals, which mark any ending"
    looks_like = "an .npz file without rewards"
    takes = frozenset({"rename", "last_step", "time_limit"})
    allows_inner_terminals = True  # A mask is 0 wherever the task is solved.

    @classmethod
    def recognises(cls, source: ArraySource, names: Collection[str]) -> bool:
        standard = {standard_name(name) for name in names}
        if standard & {"timeouts", "episode_starts"} or not {"observations", "actions"} <= standard:
            return False
        if "masks" in names:
            with source.open() as container:
                masks = container.arrays(names={"masks"} & set(source.names))
                firsts = [first_values(array) for array in masks.values()]
            are_discounts = all(x is not None and not ((x < 0) | (x > 1)).any() for x in firsts)
            return are_discounts and len(standard & {"terminals", "dones"}) == 1
        # Without rewards, only OGBench's own names tell it from a file that has lost them.
        return (
            {"observations", "actions", "terminals"} <= set(names)
            and not (source.is_hdf5 or "dones" in standard)
            and not any("rew" in name.lower() or name.lower() == "r" for name in names)
        )

    def parts_of(self, sources: Sequence[ArraySource]) -> Sequence[Part]:
        return [self._part(source) for source in sources]

    def _part(self, source: ArraySource) -> FlatFile:
        request, place = self.request, source.name
        standard = standard_names(top_names(source, request), place, request)
        roles = {name: role for name, role in standard.items() if role != "episode_starts"}
        roles |= {"masks": "discounts", "valids": "valids"}
        required = ("observations", "actions", *(() if "dones" in roles.values() else _ENDS[:1]))
        with source.open() as container:
            arrays = container.arrays()
            columns = Columns(arrays, roles, place, request, (*_ENDS, "valids"), required)
            stored = columns.paths.values()
            has_final_rows = "valids" in columns.by_role or not (
                columns.has_next_observations or DISCOUNT in stored
            )
            is_dropped = has_final_rows and request.options.last_step == "drop"
            alignment = Alignment.FINAL_ROW if is_dropped else Alignment.STEPS
            cuts = Cuts.merged(Cuts.at(self._last_rows(arrays, columns), TRUNCATED))
            if is_dropped and request.options.time_limit:
                raise ValueError(
                    f"{place} marks where each episode ends, so it takes no time_limit=."
                )
            part = FlatFile(source, arrays, columns, cuts, request, alignment)
            if key := next((x for x, path in columns.paths.items() if path == DISCOUNT), None):
                self._warn_of_odd_masks(columns, cuts, first_values(arrays[key]))
        columns.warn_of(columns.doubtful_keys(), place, {"masks": "holds each step's discount"})
        if REWARD not in stored:
            flagged = "its final observation" if is_dropped else "its last step"
            request.warn(
                f"{place} has no rewards, so they are 0: set them with episodes.relabel, or name "
                "their array with rename= (--rename). It is read as OGBench data, where "
                f"'terminals' truncates an episode, and the flagged row is {flagged}."
            )
        return part

    def _warn_of_odd_masks(self, columns: Columns, cuts: Cuts, masks: Array | None) -> None:
        """Other programs have `masks` too. OGBench's own trajectories all have one length."""
        request, counts = self.request, ambiguities.row_counts(cuts, columns.rows)
        if request.options.format or masks is None or "valids" in columns.by_role:
            return
        is_end = np.isin(np.arange(len(masks)), cuts.last_rows)
        is_regular = len(cuts.last_rows) == len(counts) and np.ptp(counts) == 0
        is_inverted = np.array_equal(masks, is_end) and not is_end.all()
        if is_end.any() and not is_regular and (masks.all() or is_inverted):
            request.warn(
                f"{columns.place} is read as OGBench data, since it has 'masks': they are the "
                f"discounts, and no flag terminates an episode. If so, pass "
                f"{format_advice('ogbench')}. If the flags are terminations, pass "
                f"{format_advice('d4rl')}."
            )
        shows_limits = masks[is_end].any() or columns.has_next_observations or is_regular
        if not (shows_limits or request.options.time_limit) and ambiguities.may_hide_time_limits(
            cuts, columns.rows
        ):
            ambiguities.warn_of_hidden_time_limits(request, columns.place, int(counts.max()))

    def _last_rows(self, arrays: Mapping[str, StoredArray], columns: Columns) -> Array:
        keys, place = columns.by_role, columns.place
        flags = [keys[role] for role in _ENDS if role in keys]
        ends = np.concatenate([flagged_rows(arrays[x], x, place, self.fault) for x in flags])
        if (key := keys.get("valids")) is None:
            return ends
        # A compact dict flags the last step too, and `valids` is 0 at the final observation.
        finals = flagged_rows(arrays[key], key, place, self.fault, value=False)
        expected = np.concatenate([finals, finals - 1, [columns.rows - 1]])
        if len(odd := np.union1d(np.setdiff1d(ends, expected), np.setdiff1d(finals, ends))):
            raise DataError(
                f"{place}, row {odd[0]}: {key!r} and {flags[0]!r} disagree on where an episode "
                "ends, unlike in OGBench's compact datasets."
            )
        return finals
