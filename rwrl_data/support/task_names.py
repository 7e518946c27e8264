"""The names of tasks and combined challenges, as datasets and environments both take them."""

TASK_PREFIX = "realworld_"


def task_name(task: str) -> str:
    """The task's name without the suite's prefix."""
    return _text("task", task).removeprefix(TASK_PREFIX)


def challenge_name(combined_challenge: str | None) -> str:
    """The challenge's name, with 'none' for None."""
    return "none" if combined_challenge is None else _text("combined_challenge", combined_challenge)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}.")
    return value
