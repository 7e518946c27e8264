"""Progress bars, shown on a terminal and in a notebook, once work has taken a second."""

import sys
from typing import Any

from rwrl_data.support.threads import fork_safe_lock

_LOCK = fork_safe_lock()  # Forked processes share tqdm's own lock, which a killed one never frees.


def progress(description: str, total: int | None, unit: str = "B", done: int = 0) -> Any:
    """A tqdm bar: use it as a context manager, and call `update(amount)`."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # The monitor is a thread that would outlive the work.

    Bar.set_lock(_LOCK)
    return Bar(
        desc=description,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        delay=1,
        leave=False,
        disable=False if "ipykernel" in sys.modules else None,
    )
