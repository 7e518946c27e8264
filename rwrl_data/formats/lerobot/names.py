"""Which of LeRobot's features becomes which leaf. Dots become levels."""

from collections.abc import Collection, Mapping

from rwrl_data.formats.renaming import rename_keys
from rwrl_data.store.layout import DISCOUNT, REWARD
from rwrl_data.support.nests import Path

TERMINAL: Path = ("extras", "is_terminal")

_OTHER_NAMES = {"action": ["actions"], "reward": ["next.reward"], "observation.state": ["state"]}


def leaf_paths(
    features: Collection[str], cameras: Collection[str], rename: Mapping[str, str] | None
) -> dict[str, Path]:
    """`rename` has LeRobot's names, in which '/' may stand for a dot."""
    slashed = {name.replace(".", "/"): name for name in features}
    asked = {old.replace(".", "/"): new.replace(".", "/") for old, new in (rename or {}).items()}
    stored = {
        new.replace("/", "."): slashed[old] for new, old in rename_keys(slashed, asked).items()
    }
    for usual, others in _OTHER_NAMES.items():
        is_absent = not any(f"{name}.".startswith(f"{usual}.") for name in stored)
        for other in set(others) & stored.keys() if is_absent else ():
            stored[usual] = stored.pop(other)
    paths = {feature: _path(name, feature in cameras) for name, feature in stored.items()}
    values = set(paths.values())
    return {feature: _beside_values(path, values) for feature, path in paths.items()}


def _path(name: str, is_camera: bool) -> Path:
    path = tuple(name.split("."))
    if path[0] == "observation" or (
        not is_camera and (path[0] == "action" or path in (REWARD, DISCOUNT))
    ):
        return path
    return ("observation" if is_camera else "extras", *path)


def _beside_values(path: Path, values: Collection[Path]) -> Path:
    """A name can't be both an array and a dict. So `x.y` keeps its dot where there is an `x`."""
    for depth in range(1, len(path)):
        if path[:depth] in values:
            return (*(path[: depth - 1] or ["extras"]), ".".join(path[depth - 1 :]))
    return path
