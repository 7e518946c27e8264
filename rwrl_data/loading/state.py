"""Saved positions of iterators."""

from collections.abc import Mapping
from typing import Any


def check_state(state: object, expected: Mapping[str, Any], counters: tuple[str, ...]) -> list[int]:
    """Refuses a state of other data or options, and returns its counters."""
    if not isinstance(state, Mapping) or not {"algorithm", *counters} <= state.keys():
        raise ValueError("This is not what get_state() of such an iterator returned.")
    for name, value in expected.items():
        if state.get(name) == value:
            continue
        if name == "data":
            raise ValueError("The state was saved on other data, so it can't be resumed exactly.")
        raise ValueError(
            f"The state was saved with {name}={state.get(name)!r}, but this iterator has "
            f"{name}={value!r}, so it can't be resumed exactly."
        )
    for name in counters:
        if type(state[name]) is not int or state[name] < 0:
            raise ValueError(f"The state is damaged: its {name} is {state[name]!r}.")
    return [state[name] for name in counters]
