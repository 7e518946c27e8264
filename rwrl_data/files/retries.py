"""Trying a failed request again, after longer and longer pauses."""

import random
from collections.abc import Callable, Sequence
from typing import TypeVar

from rwrl_data.support.errors import DataError
from rwrl_data.support.threads import Cancelled, pause

Result = TypeVar("Result")

# In seconds. A run that is under way should outlast a hitch, but a mistyped host should fail soon.
READING_PAUSES: Sequence[float] = (0.05, 0.2, 0.5, 1, 2, 4, 8, 15)
OPENING_PAUSES: Sequence[float] = (0.05, 0.2, 0.5)

_JITTER = random.SystemRandom()  # It leaves the user's seeds alone, and differs after a fork.


class NoRangesError(ConnectionError, ValueError):
    """A server sends whole files only. fsspec raises a `ValueError` for that."""


_FINAL = (
    Cancelled,
    DataError,
    FileNotFoundError,
    ImportError,
    MemoryError,
    NoRangesError,
    PermissionError,
)


def is_final(error: BaseException) -> bool:
    """Whether another try would end the same. Clients report outages with errors of every type."""
    return isinstance(error, _FINAL)


def retried(attempt: Callable[[], Result], describe: Callable[[], object]) -> Result:
    """The result of the first attempt that succeeds. `describe` names the file that failed."""
    pauses = iter(READING_PAUSES)
    while True:
        try:
            return attempt()
        except Exception as error:
            if is_final(error):
                raise
            if (seconds := next(pauses, None)) is None:
                raise ConnectionError(
                    f"{describe()} can't be read, in {len(READING_PAUSES) + 1} tries: "
                    f"{str(error) or type(error).__name__}. Check the server and the network."
                ) from error
        pause(seconds * _JITTER.uniform(0.75, 1.25))
