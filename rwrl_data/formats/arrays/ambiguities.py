"""Signs that the episodes of flat arrays end otherwise than their flags say. Each is a warning."""

import sys
from collections.abc import Mapping, Sequence

import numpy as np

from rwrl_data.files.container import StoredArray
from rwrl_data.formats.arrays.columns import NEXT, Columns
from rwrl_data.formats.arrays.flags import Cuts
from rwrl_data.formats.renaming import is_named, rename_advice
from rwrl_data.formats.request import Request
from rwrl_data.store.catalog import TERMINATED, UNFINISHED
from rwrl_data.support.arrays import Array

_SHORTEST_TIME_LIMIT = 50  # Of Gymnasium's tasks. No shorter episode is likely to hide one.
_FEW_BREAKS = 4
_SHORTEST_PERIOD = 10  # Episodes shorter than this often all have one length by design.
_RESET_JUMP = 3  # A reset moves the observation at least so many times as far as a step does.


def row_counts(cuts: Cuts, rows: int) -> Array:
    """Each episode's number of rows, with the unfinished rest as the last."""
    return Cuts.merged(cuts, Cuts.at([rows - 1], UNFINISHED)).row_counts()


def may_hide_time_limits(cuts: Cuts, rows: int) -> bool:
    """Whether unflagged time limits are likely, in arrays that flag only terminations."""
    return not len(cuts.last_rows) or row_counts(cuts, rows).max() > _SHORTEST_TIME_LIMIT


def warn_of_hidden_time_limits(request: Request, place: str, longest: int) -> None:
    request.warn(
        f"{place} has neither 'timeouts' nor 'next_observations', so nothing shows where time "
        f"limits fell, and its longest episode is taken to have {longest:,} steps. Give the "
        "task's limit with time_limit=STEPS (--time-limit STEPS); if it has none, any number "
        f"above {longest:,}."
    )


def at_time_limit(last_rows: Array, time_limit: int) -> Array:
    """The flagged rows at which an episode has just reached the time limit."""
    steps = np.diff(last_rows, prepend=-1)
    return last_rows.compress(steps % min(time_limit, sys.maxsize) == 0)


def warn_of_regular_terminals(request: Request, columns: Columns, cuts: Cuts) -> None:
    """Episodes that all terminate after the same number of steps have likely met a time limit."""
    key, counts = columns.by_role.get("terminals"), cuts.row_counts()
    if not key or len(counts) < 2 or is_named(request, key) or (cuts.endings != TERMINATED).any():
        return
    if counts.min() == row_counts(cuts, columns.rows).max() >= _SHORTEST_PERIOD:
        request.warn(
            f"{columns.place}: {key!r} is set every {counts[0]:,} steps and nowhere else, as if at "
            "every time limit, and all episodes are taken to terminate. If it marks any ending, "
            f"pass time_limit={counts[0]} (--time-limit {counts[0]}) and "
            f"{rename_advice(request, key, 'dones')}. If they do terminate, pass "
            f"{rename_advice(request, key, 'terminals')}."
        )


def warn_of_conflicting_flags(
    request: Request, columns: Columns, flagged: Mapping[str, Array]
) -> None:
    """`flagged` has the rows of each flag that is stored, by D4RL's name for it."""
    keys, time_limit = columns.by_role, request.options.time_limit
    if (terminals := flagged.get("terminals")) is None:
        return
    timeouts, dones = flagged.get("timeouts"), flagged.get("dones")
    if (timeouts is None or not len(timeouts)) and dones is None and time_limit and len(terminals):
        cuts = Cuts.at(terminals, TERMINATED).limited(time_limit)
        timeouts = at_time_limit(cuts.last_rows, time_limit)
    # A single terminal may fall on a time limit by chance.
    if timeouts is not None and len(timeouts) > 1 and np.isin(timeouts, terminals).all():
        key = keys["terminals"]
        if not is_named(request, key):
            request.warn(
                f"{columns.place}: {key!r} is set at every time limit, so those episodes are taken "
                f"to terminate. If it marks any ending, pass {rename_advice(request, key, 'dones')}"
                f". If they do terminate, pass {rename_advice(request, key, 'terminals')}."
            )
    if dones is not None and not is_named(request, key := keys["dones"]):
        # Without `timeouts`, further dones are the time limits, if all terminals are among them.
        further = np.setdiff1d(dones, np.append(terminals, flagged.get("timeouts", [])))
        if len(further) and ("timeouts" in flagged or not np.isin(terminals, dones).all()):
            request.warn(
                f"{columns.place}, row {further[0]}: {key!r} is set where no other flag is, and is "
                f"taken to truncate an episode. If so, pass {rename_advice(request, key, 'dones')}."
                f" If it means something else, pass {rename_advice(request, key, f'infos/{key}')}."
            )


def warn_of_observations_after_resets(
    request: Request, columns: Columns, arrays: Mapping[str, StoredArray], timeouts: Array
) -> None:
    """Vector environments give the next episode's first observation in place of the final one."""
    keys = {path: key for key, path in columns.paths.items()}
    own, following = keys.get(("observation",)), keys.get((NEXT,))
    rows = timeouts[(timeouts > 0) & (timeouts < columns.rows - 1)][:3].tolist()
    if not own or not following or len(rows) < 2 or arrays[own].dtype.kind not in "fiu":
        return
    steps, jumps = [], []
    for row in rows:
        before, last, first = arrays[own][row - 1 : row + 2].astype(np.float64)
        if not np.array_equal(arrays[following][row : row + 1][0], first):
            return
        steps.append(np.linalg.norm(np.ravel(last - before)))
        jumps.append(np.linalg.norm(np.ravel(first - last)))
    # Without the jump, it is one long run that was cut into episodes, as in D4RL's mazes.
    if np.median(jumps) > _RESET_JUMP * np.median(steps) and not is_named(request, following):
        request.warn(
            f"{columns.place}: at time limits, {following!r} is the next episode's first "
            "observation, so those transitions seem to span a reset. To leave them out, pass "
            f"{rename_advice(request, following, f'infos/{following}')}. If they are true, pass "
            f"{rename_advice(request, following, 'next_observations')}."
        )


def warn_of_scattered_rows(request: Request, columns: Columns, cuts: Cuts) -> None:
    """Warns if most rows don't follow each other. `cuts` includes those breaks."""
    breaks = np.count_nonzero(cuts.endings[:-1] == UNFINISHED)
    key = next(x for x, path in columns.paths.items() if path[0] == NEXT)
    name = key.partition("/")[0]
    if breaks > max(columns.rows / 2, _FEW_BREAKS) and not is_named(request, name):
        request.warn(
            f"{columns.place}: in {breaks:,} of {columns.rows:,} rows, {name!r} isn't the "
            "next row's observation, so most episodes have one step, and returns and n-step "
            "samples mean nothing. If the rows are separate transitions, pass "
            f"{rename_advice(request, name, 'next_observations')}. If {name!r} is "
            f"something else, pass {rename_advice(request, name, f'infos/{name}')}."
        )


def warn_of_replay_buffer(request: Request, columns: Columns, facts: Mapping[str, object]) -> None:
    """A saved buffer has unfilled rows, or a seam, where it was about to write."""
    for key in ("pos", "ptr"):
        row = facts.get(key)
        if isinstance(row, int) and 0 < row < columns.rows and not is_named(request, key):
            request.warn(
                f"{columns.place}: {key!r} suggests a replay buffer, whose rows from {row:,} on "
                "are unfilled, or older than those before. All are read as they stand. Pass a dict "
                "of the filled rows, oldest first. If they are in order, pass "
                f"{rename_advice(request, key, f'metadata/{key}')}."
            )


def fitting_roles(values: Array | None) -> Sequence[str]:
    """What an array that begins with these values could be renamed to."""
    if values is None or not ((values >= 0) & (values <= 1)).all():
        return ()
    is_flag = np.isin(values, (0, 1)).all() and values.mean() <= 0.5
    return ("terminals", "timeouts", "episode_starts") if is_flag else ("discounts",)
