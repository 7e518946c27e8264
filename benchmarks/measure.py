"""Timing and reporting."""

import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tree

BATCH_SIZE = 256


def calls_per_second(
    functions: dict[str, Callable[[], Any]], seconds: float = 0.5, rounds: int = 5
) -> dict[str, float]:
    """Medians over rounds in which the functions take turns, so that all meet the same noise."""
    rates: dict[str, list[float]] = {name: [] for name in functions}
    for function in functions.values():
        function()
    for _ in range(rounds):
        for name, function in functions.items():
            began, calls = time.perf_counter(), 0
            while calls == 0 or time.perf_counter() - began < seconds:
                function()
                calls += 1
            rates[name].append(calls / (time.perf_counter() - began))
    return {name: statistics.median(found) for name, found in rates.items()}


def samples_per_second(functions: dict[str, Callable[[], Any]], **timing: Any) -> dict[str, float]:
    """For functions that each give one batch."""
    return {name: rate * BATCH_SIZE for name, rate in calls_per_second(functions, **timing).items()}


def in_fresh_process(code: str, *arguments: object) -> list[float]:
    """The numbers that `code` prints. It can call `peak()` for the most bytes held so far."""
    peak = (
        "peak = lambda: 1024 * int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    command = [sys.executable, "-c", f"{peak}\n{code}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr[-2000:])
    return [float(word) for word in result.stdout.split()]


def report(
    what: str,
    value: float,
    baseline_name: str,
    baseline: float,
    unit: str = "/s",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Prints a row of a Markdown table."""
    ratio, verdict = value / baseline, ""
    if at_least is not None:
        verdict = f"≥ {at_least:g}" + ("" if ratio >= at_least else " MISSED")
    if at_most is not None:
        verdict = f"≤ {at_most:g}" + ("" if ratio <= at_most else " MISSED")
    ours, theirs = (f"{_rounded(x)} {unit}".replace(" /", "/").strip() for x in (value, baseline))
    print(
        f"| {what} | {ours} | {baseline_name}: {theirs} | {_rounded(ratio)} | {verdict} |",
        flush=True,
    )


def report_copies(paths: dict[str, tuple[float, Any]]) -> None:
    """For each path's rate and one of its batches: the rate against a plain copy of those bytes.

    The copies come from consecutive places of an array far larger than the cache.
    """
    source = np.ones(2**28, np.uint8)

    def copier(batch: Any) -> Callable[[], Any]:
        size = sum(np.asarray(leaf).nbytes for leaf in tree.flatten(batch))
        starts = itertools.cycle(range(0, len(source) - size, size))
        return lambda: source[(start := next(starts)) : start + size].copy()

    copies = samples_per_second({name: copier(batch) for name, (_, batch) in paths.items()})
    for name, (rate, _) in paths.items():
        report(name, rate, "a plain copy of its bytes", copies[name])


def _rounded(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.10g}"
