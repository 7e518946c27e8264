"""D4RL, and flat arrays under other usual names: a row for each step, and flags for the endings."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from rwrl_data.files.container import StoredArray
from rwrl_data.formats.arrays import ambiguities
from rwrl_data.formats.arrays.columns import Columns
from rwrl_data.formats.arrays.flags import Cuts, first_values, flagged_rows
from rwrl_data.formats.arrays.flat import FlatFile
from rwrl_data.formats.arrays.names import standard_names
from rwrl_data.formats.arrays.reader import ArrayReader, Part, top_names
from rwrl_data.formats.arrays.sources import ArraySource
from rwrl_data.formats.renaming import format_advice, is_named, rename_advice
from rwrl_data.store.catalog import TERMINATED, TRUNCATED
from rwrl_data.store.layout import DISCOUNT
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError

# An attribute of the files that we write. It says that `infos/` holds nothing but extras.
OWN_MARK = "written_by_rwrl_data"

MEANINGS = {
    "terminals": "is 1 on the steps that terminate an episode",
    "timeouts": "is 1 on the steps at which a time limit ends an episode",
    "episode_starts": "is 1 on each episode's first step",
    "discounts": "holds each step's discount, without γ",
}
_OTHER_ENDS = " If it tells the endings in another way, make flags of it, and pass a dict."
_FLAGS = {
    "terminals": "terminals",
    "timeouts": "timeouts",
    "dones": "dones",
    "episode_starts": "episode starts",
}
# They flag rows of observations. Some programs store an action before its row, and some after.
_ROW_TYPES = {"is_first", "is_last", "is_terminal", "step_type"}
_MOST_SAMPLED = 10
_OWN_NAMES = {"observations", "actions", "rewards", "terminals"}


class D4rl(ArrayReader):
    name, title = "d4rl", "D4RL"
    looks_like = "any flat arrays in an .hdf5, .h5 or .npz file"
    writer, written_suffixes = f"{__package__}.writing", (".hdf5", ".h5")
    takes = frozenset({"rename", "time_limit"})

    @classmethod
    def recognises(cls, source: ArraySource, names: Collection[str]) -> bool:
        return True  # It is asked last, and its errors say which arrays are missing.

    def parts_of(self, sources: Sequence[ArraySource]) -> Sequence[Part]:
        self._cut_at: dict[str, None] = {}
        self._longest_unlimited = 0  # Among the episodes in which a time limit may hide.
        parts = [self._part(source) for source in sources]
        if self._longest_unlimited:
            ambiguities.warn_of_hidden_time_limits(
                self.request, self.request.name, self._longest_unlimited
            )
        self._warn_of_placeholder_rows(sources)
        if time_limit := self.request.options.time_limit:
            self._cut_at[f"a time limit of {time_limit:,} steps"] = None
        self.boundaries = f"at {', '.join(self._cut_at) or 'the end of the arrays'}"
        return parts

    def _part(self, source: ArraySource) -> FlatFile:
        request, place = self.request, source.name
        with source.open() as container:
            arrays = container.arrays()
            columns = Columns(arrays, self._roles(source, arrays), place, request, _FLAGS)
            doubtful = columns.doubtful_keys()
            if is_ours := OWN_MARK in container.attributes():
                doubtful = [key for key in doubtful if not key.startswith("infos/")]
            self._refuse_unclear_endings(columns, doubtful)
            flagged = {
                role: flagged_rows(arrays[key], key, place, self.fault)
                for role, key in columns.by_role.items()
            }
            if columns.by_role.get("terminals") == "terminals":
                columns.keep_as_extras(arrays, ("dones", "episode_starts"))
            has_discounts = DISCOUNT in columns.paths.values()
            cuts = _cuts(flagged, columns.rows, has_discounts, request.options.time_limit)
            part = FlatFile(source, arrays, columns, cuts, request)
            for key in doubtful:
                roles = ambiguities.fitting_roles(first_values(arrays[key]))
                columns.warn_of([key], place, {x: MEANINGS[x] for x in roles}, _OTHER_ENDS)
            truncations = cuts.last_rows[cuts.endings == TRUNCATED]
            ambiguities.warn_of_observations_after_resets(request, columns, arrays, truncations)
        self._cut_at |= {words: None for role, words in _FLAGS.items() if role in flagged}
        if columns.has_next_observations:
            self._cut_at["breaks in the next observations"] = None
        ambiguities.warn_of_conflicting_flags(request, columns, flagged)
        if not is_ours and request.options.time_limit is None and self._shows_limits(columns):
            ambiguities.warn_of_regular_terminals(request, columns, cuts)
        ambiguities.warn_of_replay_buffer(request, columns, part.metadata)
        self._warn_of_guessed_endings(columns, cuts)
        return part

    def _roles(self, source: ArraySource, arrays: Mapping[str, StoredArray]) -> dict[str, str]:
        names = top_names(source, self.request)
        roles = standard_names(names, source.name, self.request)
        if names >= _OWN_NAMES:  # The file is whole without other names, which may be extras.
            roles = {x: role for x, role in roles.items() if x == role or _fits(arrays, x, role)}
        if "discounts" in (self.request.options.rename or {}).values():
            roles["discounts"] = "discounts"
            self.allows_inner_terminals = True
        return roles

    def _refuse_unclear_endings(self, columns: Columns, doubtful: Sequence[str]) -> None:
        flags, place = columns.by_role, columns.place
        if flags.keys() & {"terminals", "timeouts"} or DISCOUNT in columns.paths.values():
            return
        if key := flags.get("dones"):
            if self.request.options.time_limit:
                return
            terminals, timeouts = (
                rename_advice(self.request, key, name) for name in ("terminals", "timeouts")
            )
            raise DataError(
                f"{place} has {key!r} alone, which doesn't tell a termination from a time limit. "
                f"If each is a termination, pass {terminals}. If each is a time limit, pass "
                f"{timeouts}. If there are both, pass time_limit=STEPS (--time-limit STEPS)."
            )
        if row_types := [key for key in doubtful if key.lower() in _ROW_TYPES]:
            raise DataError(
                f"{place} marks its episodes by {row_types[0]!r}, which doesn't tell whether a "
                "row's action and reward come before its observation or after it. Build "
                "rd.Episode objects from the arrays, and pass them to rd.save."
            )

    def _warn_of_guessed_endings(self, columns: Columns, cuts: Cuts) -> None:
        flags, options = columns.by_role, self.request.options
        is_flagged = len(cuts.last_rows) > 0
        is_settled = is_flagged and any(is_named(self.request, key) for key in flags.values())
        counts = ambiguities.row_counts(cuts, columns.rows)
        if options.time_limit is not None:
            is_regular = (counts[:-1] == options.time_limit).all()
        else:
            is_regular = len(counts) > 1 and (counts[:-1] == counts.max()).all()
        if is_settled:
            return
        if not self._shows_limits(columns) and options.time_limit is None:
            if ambiguities.may_hide_time_limits(cuts, columns.rows):
                self._longest_unlimited = max(self._longest_unlimited, int(counts.max()))
        elif not (
            is_regular or flags.keys() & {"terminals", "dones"} or self.allows_inner_terminals
        ):
            self.request.warn(
                f"{columns.place} has no 'terminals', so no episode is taken to terminate. Name "
                "them with rename= (--rename), or add that array and pass a dict."
            )

    def _shows_limits(self, columns: Columns) -> bool:
        """Whether the file has any array that could show a time limit."""
        return bool(columns.by_role.keys() - {"terminals"}) or columns.has_next_observations

    def _warn_of_placeholder_rows(self, sources: Sequence[ArraySource]) -> None:
        """Files of one episode each look like flat arrays if they have a flag of D4RL's."""
        if self.request.options.format or len(sources) < 2:
            return
        for source in sources[:_MOST_SAMPLED]:
            if source.is_hdf5 or not {"action", "reward"} <= set(source.names):
                return
            with source.open() as container:
                arrays = container.arrays(names={"action", "reward"})
                if any(np.any(x[:1]) for x in arrays.values()):
                    return
        self.request.warn(
            f"{self.request.name}: row 0 of each file has zeros for its action and reward, and is "
            f"read as a step. If it is one, pass {format_advice('d4rl')}. If each row holds what "
            f"led to its observation, pass {format_advice('npz_episodes')}."
        )


def _fits(arrays: Mapping[str, StoredArray], name: str, role: str) -> bool:
    """Whether the array can be what its name suggests. A group or a renamed array always can."""
    if name not in arrays:
        return True
    if role == "next_observations":
        return arrays[name].shape == arrays.get("observations", arrays[name]).shape
    values = first_values(arrays[name])
    return values is not None and bool(np.isin(values, (0, 1)).all())


def _cuts(
    flagged: dict[str, Array], rows: int, has_discounts: bool, time_limit: int | None
) -> Cuts:
    none = np.zeros(0, np.int64)
    terminals, timeouts, dones, starts = (flagged.get(role, none) for role in _FLAGS)
    if "terminals" not in flagged and not has_discounts:
        if not len(timeouts) and time_limit:
            timeouts = ambiguities.at_time_limit(dones, time_limit)
        terminals = np.setdiff1d(dones, timeouts)
    before_starts = starts[starts > 0] - 1
    if flagged.keys() == {"episode_starts"} and len(before_starts):
        # Nothing starts after the last episode. It is whole if all have one length.
        all_ends = np.append(before_starts, rows - 1)
        if np.ptp(np.diff(all_ends, prepend=-1)) == 0:
            before_starts = all_ends
    truncated = (Cuts.at(ends, TRUNCATED) for ends in (timeouts, dones, before_starts))
    return Cuts.merged(Cuts.at(terminals, TERMINATED), *truncated)
