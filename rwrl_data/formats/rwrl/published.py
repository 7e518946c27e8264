"""The published folders: ROOT/combined_challenge_NAME/DOMAIN/TASK/SIZE."""

import difflib
import re

from rwrl_data.files.locations import Location
from rwrl_data.support.task_names import TASK_PREFIX, challenge_name, task_name

CHALLENGE_PREFIX = "combined_challenge_"
SIZE_PREFIX = "offline_rl_challenge_"
# Each level of folders, with the prefix that a user may leave out.
LEVELS = {"challenge": CHALLENGE_PREFIX, "domain": "", "task": TASK_PREFIX, "size": SIZE_PREFIX}
PLAIN_NAME = re.compile(r"\w[\w .-]*")  # It can't lead out of its folder on any system.


def published_folder(
    root: Location, challenge: str, domain: str, task: str, difficulty: str
) -> Location:
    """A set's folder. The size 'easy' is offline_rl_challenge_easy; '1_percent' is itself."""
    if not PLAIN_NAME.fullmatch(difficulty):
        raise ValueError(f"difficulty names one folder, such as '5_percent', not {difficulty!r}.")
    size = SIZE_PREFIX + difficulty if difficulty in ("easy", "medium", "hard") else difficulty
    return root / (CHALLENGE_PREFIX + challenge) / domain / task / size


def names_of_folder(folder: Location) -> dict[str, str] | None:
    """The challenge, domain and task in a set's path, if it has the published layout."""
    challenge, domain, task, _ = ([""] * 4 + folder.path.split("/"))[-4:]
    if not challenge.startswith(CHALLENGE_PREFIX):
        return None
    return {
        "combined_challenge": challenge.removeprefix(CHALLENGE_PREFIX),
        "domain": domain,
        "task": task,
    }


def find_folder(
    root: Location, combined_challenge: str | None, domain: str, task: str, difficulty: str
) -> Location:
    """The folder of one published set. A wrong name lists what is there."""
    names = {
        "combined_challenge": challenge_name(combined_challenge),
        "domain": domain,
        "task": task_name(task),
        "difficulty": difficulty,
    }
    folder = root
    for (argument, name), prefix in zip(names.items(), LEVELS.values(), strict=True):
        # Names are matched against the listing, and never joined into a path.
        children = {child.name: child for child in folder.matches()}
        found = children.get(prefix + str(name)) or children.get(name)
        if found is None:
            there = [child.removeprefix(prefix) for child in children]
            close = difflib.get_close_matches(str(name), there, n=1)
            raise FileNotFoundError(
                f"{folder} has no folder for {argument}={name!r}. "
                f"{f'Did you mean {close[0]!r}? ' if close else ''}"
                f"It holds: {', '.join(there[:20]) or 'nothing'}."
            )
        folder = found
    return folder
