"""D4RL, and flat arrays under other usual names: a row for each step, and flags for the endings."""

from collections.abc import Collection, Sequence

import numpy as np

from rwrl_data.formats.arrays.columns import Columns
from rwrl_data.formats.arrays.cuts import Cuts
from rwrl_data.formats.arrays.flags import flagged_rows
from rwrl_data.formats.arrays.flat import FlatFile
from rwrl_data.formats.arrays.names import rename_advice, standard_names
from rwrl_data.formats.arrays.reader import ArrayReader, Part, top_names
from rwrl_data.formats.arrays.sources import ArraySource
from rwrl_data.store.catalog import TERMINATED, TRUNCATED, UNFINISHED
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
_FLAGS = {
    "terminals": "terminals",
    "timeouts": "timeouts",
    "dones": "dones",
    "episode_starts": "episode starts",
}
# They flag rows of observations. Some programs store an action before its row, and some after.
_ROW_TYPES = {"is_first", "is_last", "is_terminal", "step_type"}
_SHORTEST_TIME_LIMIT = 50  # Of Gymnasium's tasks. No shorter episode is likely to hide one.


class D4rl(ArrayReader):
    name, title = "d4rl", "D4RL"
    takes = frozenset({"rename", "time_limit"})

    @classmethod
    def recognises(cls, source: ArraySource, names: Collection[str]) -> bool:
        return True  # It is asked last, and its errors say which arrays are missing.

    def parts_of(self, sources: Sequence[ArraySource]) -> Sequence[Part]:
        self._cut_at: dict[str, None] = {}
        parts = [self._part(source) for source in sources]
        if time_limit := self.request.options.time_limit:
            self._cut_at[f"a time limit of {time_limit:,} steps"] = None
        self.boundaries = f"at {', '.join(self._cut_at) or 'the end of the arrays'}"
        return parts

    def _part(self, source: ArraySource) -> FlatFile:
        request, place = self.request, source.name
        roles = standard_names(top_names(source, request), place, request)
        if "discounts" in (request.options.rename or {}).values():
            roles["discounts"] = "discounts"
            self.allows_inner_terminals = True
        with source.open() as container:
            arrays = container.arrays()
            columns = Columns(arrays, roles, place, request, _FLAGS)
            doubtful = columns.doubtful_keys()
            if OWN_MARK in container.attributes():
                doubtful = [key for key in doubtful if not key.startswith("infos/")]
            self._refuse_unclear_endings(columns, doubtful)
            flagged = {
                role: flagged_rows(arrays[key], key, place, self.fault)
                for role, key in columns.by_role.items()
            }
            if columns.by_role.get("terminals") == "terminals":
                columns.keep_as_extras(arrays, ("dones", "episode_starts"))
            cuts = _cuts(flagged, columns.rows, has_discounts=DISCOUNT in columns.paths.values())
            part = FlatFile(source, arrays, columns, cuts, request)
        self._cut_at |= {words: None for role, words in _FLAGS.items() if role in flagged}
        if columns.has_next_observations:
            self._cut_at["breaks in the next observations"] = None
        columns.warn_of(doubtful, place, MEANINGS)
        self._warn_of_guessed_endings(columns, cuts)
        return part

    def _refuse_unclear_endings(self, columns: Columns, doubtful: Sequence[str]) -> None:
        flags, place = columns.by_role, columns.place
        if flags.keys() & {"terminals", "timeouts"} or DISCOUNT in columns.paths.values():
            return
        if key := flags.get("dones"):
            terminals, timeouts = (
                rename_advice(self.request, key, name) for name in ("terminals", "timeouts")
            )
            raise DataError(
                f"{place} has {key!r} alone, which doesn't tell a termination from a time limit. "
                f"If each is a termination, pass {terminals}. If each is a time limit, pass "
                f"{timeouts}. If there are both, add an array 'timeouts' and pass a dict."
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
        is_settled = is_flagged and any(key in (options.rename or ()) for key in flags.values())
        counts = Cuts.merged(cuts, Cuts.at([columns.rows - 1], UNFINISHED)).row_counts()
        if options.time_limit is not None:
            is_regular = (counts[:-1] == options.time_limit).all()
        else:
            is_regular = len(counts) > 1 and (counts[:-1] == counts.max()).all()
        if is_settled:
            return
        shows_limits = flags.keys() - {"terminals"} or columns.has_next_observations
        if not shows_limits and options.time_limit is None:
            if not is_flagged or counts.max() > _SHORTEST_TIME_LIMIT:
                self.request.warn(
                    f"{columns.place} has neither 'timeouts' nor 'next_observations', so nothing "
                    "shows where time limits fell, and its longest episode is taken to have "
                    f"{counts.max():,} steps. Give the task's limit with time_limit=STEPS "
                    f"(--time-limit STEPS); if it has none, any number above {counts.max():,}."
                )
        elif not (
            is_regular or flags.keys() & {"terminals", "dones"} or self.allows_inner_terminals
        ):
            self.request.warn(
                f"{columns.place} has no 'terminals', so no episode is taken to terminate. Name "
                "them with rename= (--rename), or add that array and pass a dict."
            )


def _cuts(flagged: dict[str, Array], rows: int, has_discounts: bool) -> Cuts:
    none = np.zeros(0, np.int64)
    terminals, timeouts, dones, starts = (flagged.get(role, none) for role in _FLAGS)
    if "terminals" not in flagged and not has_discounts:
        terminals = np.setdiff1d(dones, timeouts)
    before_starts = starts[starts > 0] - 1
    if flagged.keys() == {"episode_starts"} and len(before_starts):
        # Nothing starts after the last episode. It is whole if all have one length.
        all_ends = np.append(before_starts, rows - 1)
        if np.ptp(np.diff(all_ends, prepend=-1)) == 0:
            before_starts = all_ends
    truncated = (Cuts.at(ends, TRUNCATED) for ends in (timeouts, dones, before_starts))
    return Cuts.merged(Cuts.at(terminals, TERMINATED), *truncated)
