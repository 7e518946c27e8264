"""Further fields of a step whose names suggest that they tell endings or discounts."""

import re

import numpy as np

from rwrl_data.core.episode import Episode
from rwrl_data.formats.arrays.names import rename_advice
from rwrl_data.formats.request import Request
from rwrl_data.store.catalog import Ending
from rwrl_data.support.arrays import TEXT, Array

_KINDS = re.compile(
    r"(?:.*[.:])?(?:is_?|was_|episode_?|next_)?(?:"
    r"(?P<termination>terminals?|terminated|terminations?|absorbing|game_?over)"
    r"|(?P<truncation>time_?outs?|time_?limit(?:_reached)?|truncated|truncations?)"
    r"|(?P<end>dones?|last|ends?|ended|finished)"
    r"|(?P<start>first|starts?)"
    r"|(?P<discount>discounts?|masks?|not_?dones?|not_?terminals?|continues?)"
    r"|(?P<constant>step_?type|resets?|(?:episode|traj|trajectory)_?(?:id|idx|index))"
    r")",
    re.IGNORECASE,
)


def disagrees(name: str, values: Array, episode: Episode) -> bool:
    """Whether, going by its name, the field says something that the episode doesn't.

    Where it has a row for each observation, it may be aligned with the step before or after.
    """
    match = _KINDS.fullmatch(name)
    if match is None or values.dtype == TEXT or values.size != len(values):
        return False
    values, steps = values.ravel(), len(episode)
    readings = [values[:steps], values[-steps:]]
    if match.lastgroup == "discount":
        return not any(np.allclose(reading, episode.discount) for reading in readings)
    if match.lastgroup == "constant":
        return len(np.unique(values[1:-1])) > 1
    if match.lastgroup == "start":
        return bool(values[1:].any())
    is_last = np.arange(steps) == steps - 1
    allowed = {
        "termination": episode.discount == 0,
        "truncation": is_last,
        "end": (episode.discount == 0) | is_last,
    }[str(match.lastgroup)]
    if values[0]:  # No step leads to the first row.
        del readings[1]
    if all((reading.astype(bool) & ~allowed).any() for reading in readings):
        return True
    is_terminated = episode.ending == Ending.TERMINATED
    if match.lastgroup == "termination":
        return bool(values[-1]) and not is_terminated
    return bool(values[-1]) and episode.ending == Ending.UNFINISHED


def warn_of_disagreement(request: Request, key: str, deciding: str) -> None:
    request.warn(
        f"{request.name}: {key!r} looks as if it told endings or discounts, and differs from "
        f"{deciding}, by which the episodes are read. It is kept among the extras, so that "
        "episodes.map can apply it. If it means something else, say so with "
        f"{rename_advice(request, key, f'{key}_info')}."
    )
