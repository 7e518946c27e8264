"""Refusing pixels that can't fit in memory, before the system kills the process for them."""

import contextlib
import os
import sys
from pathlib import Path

from rwrl_data.support.limits import Limit, LimitError

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


class TooLargeError(LimitError, MemoryError):
    """Decoded frames would take more memory than the process can have."""


def check_pixels_fit(size: int, subject: str, remedy: str) -> None:
    limit = Limit("RWRL_DATA_MAX_PIXEL_BYTES", _most_memory(), "bytes")
    if size > limit.value:
        raise TooLargeError(
            f"{subject} would take about {size / 1e9:,.3g} GB decoded, and this process can have "
            f"{limit.value / 1e9:,.3g} GB. {remedy} To try anyway, raise the environment variable "
            f"{limit.variable}."
        )


def _most_memory() -> int:
    """The least of the machine's memory, a container's limit and `ulimit`."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    found = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    found += [resource.getrlimit(x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
            found.append(int(Path(path).read_text()))
    return min(size for size in found if size > 0)
