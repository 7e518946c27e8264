"""The most that a file may ask of its reader.

An environment variable sets each limit, since that reaches threads, workers and the command alike.
"""

import dataclasses
import os

from rwrl_data.support.errors import DataError


class LimitError(DataError):
    """A file is past a limit. It may well be sound, so it is never skipped as damaged."""


@dataclasses.dataclass(frozen=True)
class Limit:
    variable: str
    default: int
    unit: str

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable)
        if not text:
            return self.default
        if not text.isdecimal() or int(text) < 1:
            raise LimitError(f"{self.variable} must be a whole number above 0, not {text!r}.")
        return int(text)

    def check(self, found: int, subject: str) -> None:
        if found > self.value:
            raise self.error(subject, f"{found:,}")

    def error(self, subject: str, amount: str = "too many") -> LimitError:
        return LimitError(
            f"{subject} has {amount} {self.unit}, and the limit is {self.value:,}. If the data is "
            f"meant to be so, raise the limit with the environment variable {self.variable}."
        )


RECORD_BYTES = Limit("RWRL_DATA_MAX_RECORD_BYTES", 10**9, "bytes")
DEPTH = Limit("RWRL_DATA_MAX_DEPTH", 100, "levels of nesting")
FEATURES = Limit("RWRL_DATA_MAX_FEATURES", 10_000, "features")
EXPANSION = Limit("RWRL_DATA_MAX_EXPANSION", 2_000, "bytes for each byte of the file")
SHARDS = Limit("RWRL_DATA_MAX_SHARDS", 100_000, "shards")
