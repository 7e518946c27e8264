"""What the names of arrays mean, and how a user gives them others."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping

from rwrl_data.formats.request import Request
from rwrl_data.support.errors import DataError, unknown_name

_STATES = {"state", "states"}
_OBSERVATIONS = {"observation", "observations", "obs", *_STATES}


def _following(names: Iterable[str]) -> set[str]:
    return {x for name in names for x in (f"next{name}", f"new{name}", f"{name}next", f"{name}2")}


# By D4RL's name: its usual others, in lower case and without punctuation.
_ALIASES = {
    "observations": _OBSERVATIONS,
    "next_observations": _following(_OBSERVATIONS),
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

# Anywhere in a name, once its punctuation is gone.
_TELLING_STEMS = re.compile(
    "done|mask|valid|trunc|(?<!de)termin|timeout|timelimit|episod|discount|traj|(?<!p)reset|"
    "absorb|steptype|isfirst|islast|finalobs|gameover|bootstrap|boundar"
)
# As a name's last word only: 'end_effector' says nothing of endings.
_TELLING_WORDS = re.compile(
    "terms?|firsts?|lasts?|ends?|ended|finished|starts?|final|gammas?|horizon|cont|continues?|"
    "alive|dead|(time)?steps?|lengths?|lens?"
)
_HARMLESS = re.compile("(ep|episode|traj|trajectory)(return|reward)s?")


def renamed(key: str, rename: Mapping[str, str] | None) -> str:
    """A group's new name goes to all that it holds."""
    if not rename:
        return key
    old = max((x for x in rename if f"{key}/".startswith(f"{x}/")), key=len, default=None)
    return key if old is None else rename[old] + key[len(old) :]


def rename_keys(keys: Collection[str], rename: Mapping[str, str] | None) -> dict[str, str]:
    """Each stored key, by its new name."""
    for old in rename or ():
        if not any(f"{key}/".startswith(f"{old}/") for key in keys):
            raise unknown_name("key in rename", old, list(keys)[:20])
    found: dict[str, str] = {}
    for key in keys:
        if (other := found.setdefault(renamed(key, rename), key)) != key:
            raise ValueError(f"rename gives {other!r} and {key!r} the same name.")
    return found


def standard_name(name: str) -> str | None:
    """D4RL's name for one that is usual elsewhere."""
    return _STANDARD.get(_squeezed(name))


def standard_names(names: Collection[str], place: str, request: Request) -> dict[str, str]:
    """D4RL's name for each of these that stands for one. That name itself goes before others."""
    rivals: dict[str, list[str]] = {}
    for name in sorted(names):
        if standard := standard_name(name):
            rivals.setdefault(standard, []).append(name)
    if "observations" in names and any(is_state(name) for name in rivals["observations"]):
        # These are then a simulator's states, and so are the next ones.
        following = rivals.get("next_observations", [])
        rivals["next_observations"] = [name for name in following if not is_state(name)]
    found = {}
    for standard, candidates in rivals.items():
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
    return _squeezed(name) in _STATES | _following(_STATES)


def may_bear_on_endings(key: str) -> bool:
    """Whether the name suggests endings, the alignment of rows or discounts."""
    if _HARMLESS.fullmatch(_squeezed(key.rpartition("/")[2])):
        return False
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)] or [""]
    return bool(
        any(_TELLING_STEMS.search(_squeezed(part)) for part in key.split("/"))
        or _TELLING_WORDS.fullmatch(words[-1])
        or "ep" in words
    )


def is_named(request: Request, key: str) -> bool:
    """Whether the user has said what the array is, which settles any doubt about it."""
    return key in (request.options.rename or ())


def rename_advice(request: Request, key: str, new: str) -> str:
    """The option to type, in Python and on the command line, with the renaming so far."""
    rename = dict(request.options.rename or {})
    stored = next((old for old, name in rename.items() if name == key), key)
    rename[stored] = new
    flags = " ".join(f"--rename {shlex.quote(f'{old}={name}')}" for old, name in rename.items())
    return f"rename={rename!r} ({flags})"


def format_advice(name: str) -> str:
    return f"format={name!r} (--format {name}; for convert, --from {name})"


def _squeezed(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
