"""The names that flat arrays usually have, and D4RL's name for each."""

from collections.abc import Collection, Iterable

from rwrl_data.formats.renaming import rename_advice, squeezed
from rwrl_data.formats.request import Request
from rwrl_data.support.errors import DataError

_STATES = {"state", "states"}
_OBSERVATIONS = {"observation", "observations", "obs", *_STATES}


def _next_names(names: Iterable[str]) -> set[str]:
    return {x for name in names for x in (f"next{name}", f"new{name}", f"{name}next", f"{name}2")}


# For each of D4RL's names, the aliases that other programs use, in lower case without punctuation.
_ALIASES = {
    "observations": _OBSERVATIONS,
    "next_observations": _next_names(_OBSERVATIONS),
    "actions": {"action", "actions", "act", "acts", "acs"},
    "rewards": {"reward", "rewards", "rew", "rews"},
    "terminals": {
        *("terminal", "terminals", "termination", "terminations", "terminated", "terminateds")
    },
    "timeouts": {"timeout", "timeouts", "truncation", "truncations", "truncated", "truncateds"},
    "dones": {"done", "dones", "donesfloat", "episodeterminals"},
    "episode_starts": {"episodestart", "episodestarts"},
}
_STANDARD = {alias: name for name, aliases in _ALIASES.items() for alias in aliases}


def standard_name(name: str) -> str | None:
    """D4RL's name for an alias such as 'obs', or None."""
    return _STANDARD.get(squeezed(name))


def standard_names(names: Collection[str], place: str, request: Request) -> dict[str, str]:
    """Maps the aliases among `names` to D4RL's names. D4RL's own name wins over an alias."""
    by_standard: dict[str, list[str]] = {}
    for name in sorted(names):
        if standard := standard_name(name):
            by_standard.setdefault(standard, []).append(name)
    if "observations" in names and any(is_state(name) for name in by_standard["observations"]):
        # Beside 'observations', 'states' and 'next_states' are the simulator's, and stay extras.
        following = by_standard.get("next_observations", [])
        by_standard["next_observations"] = [name for name in following if not is_state(name)]
    found = {}
    for standard, candidates in by_standard.items():
        if standard not in candidates and len(candidates) > 1:
            choices = " or ".join(rename_advice(request, x, standard) for x in candidates)
            raise DataError(
                f"{place} has {' and '.join(map(repr, candidates))}, and each may be the "
                f"{standard}. Choose with {choices}."
            )
        if candidates:
            found[standard if standard in candidates else candidates[0]] = standard
    return found


def is_state(name: str) -> bool:
    return squeezed(name) in _STATES | _next_names(_STATES)
