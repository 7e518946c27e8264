"""Keys that no format obeys, but whose names suggest endings, discounts or the rows' alignment."""

import re

import numpy as np

from rwrl_data.core.episode import Episode
from rwrl_data.formats.renaming import rename_advice, squeezed
from rwrl_data.formats.request import Request
from rwrl_data.store.catalog import Ending
from rwrl_data.support.arrays import TEXT, Array

# For each meaning, a pattern of terms that count anywhere in a name. A second pattern has words
# that count only as a name's last word, since 'end_effector' says nothing of endings.
_MEANINGS = {
    "termination": ("((?<!de)|(?<=episode))termin(als?|ated|ations?)?|absorb(ing)?|gameover",),
    "truncation": ("trunc(ated|ations?)?|timeouts?|timelimit(reached)?",),
    "end": ("dones?|islast", "lasts?|ends?|ended|finished"),
    "start": ("isfirst", "firsts?|starts?"),
    "discount": ("discounts?|masks?|notdones?|notterminals?", "continues?"),
    "constant": ("steptype|(?<!p)resets?|(episode|traj|trajectory)(id|idx|index)",),
    "unknown": (
        "valid|episod|traj|finalobs|bootstrap|boundar",
        "terms?|final|gammas?|horizon|cont|alive|dead|(time)?steps?|lengths?|lens?",
    ),
}
_ANYWHERE = re.compile("|".join(patterns[0] for patterns in _MEANINGS.values()))
_LAST_WORD = re.compile("|".join(x for patterns in _MEANINGS.values() for x in patterns[1:]))
_WHOLE_NAME = re.compile(
    "(is|was|episode|next)?(?:"
    + "|".join(f"(?P<{meaning}>{'|'.join(x)})" for meaning, x in _MEANINGS.items())
    + ")"
)
_RETURNS = re.compile("(ep|episode|traj|trajectory)(return|reward)s?")


def may_bear_on_endings(key: str) -> bool:
    """Whether any part of the key has one of the meanings. The values are not looked at."""
    if _RETURNS.fullmatch(squeezed(key.rpartition("/")[2])):
        return False
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)] or [""]
    return bool(
        any(_ANYWHERE.search(squeezed(part)) for part in key.split("/"))
        or _LAST_WORD.fullmatch(words[-1])
        or "ep" in words
    )


def disagrees(name: str, values: Array, episode: Episode) -> bool:
    """Whether the values, taken to mean what `name` suggests, contradict the episode.

    Values with a row for each observation may belong to the step before or after: either may fit.
    """
    match = _WHOLE_NAME.fullmatch(squeezed(re.split("[.:]", name)[-1]))
    meaning = match.lastgroup if match else "unknown"
    if meaning == "unknown" or values.dtype == TEXT or values.size != len(values):
        return False
    values, steps = values.ravel(), len(episode)
    alignments = [values[:steps], values[-steps:]]
    if meaning == "discount":
        return not any(np.allclose(aligned, episode.discount) for aligned in alignments)
    if meaning == "constant":  # Within an episode, apart from its first and last rows.
        return len(np.unique(values[1:-1])) > 1
    if meaning == "start":
        return bool(values[1:].any())
    is_last = np.arange(steps) == steps - 1
    may_be_set = {
        "termination": episode.discount == 0,
        "truncation": is_last,
        "end": (episode.discount == 0) | is_last,
    }[str(meaning)]
    if values[0]:  # No step leads to the first row.
        del alignments[1]
    if all((aligned.astype(bool) & ~may_be_set).any() for aligned in alignments):
        return True
    if meaning == "termination":
        return bool(values[-1]) and episode.ending != Ending.TERMINATED
    return bool(values[-1]) and episode.ending == Ending.UNFINISHED


def warn_of_disagreement(request: Request, key: str, deciding: str) -> None:
    """`deciding` names the fields from which the format does take the endings."""
    request.warn(
        f"{request.name}: {key!r} looks as if it told endings or discounts, and differs from "
        f"{deciding}, by which the episodes are read. It is kept among the extras, so that "
        "episodes.map can apply it. If it means something else, say so with "
        f"{rename_advice(request, key, f'{key}_info')}."
    )
