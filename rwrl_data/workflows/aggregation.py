"""One score for a study of several tasks and seeds."""

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from rwrl_data.support.arguments import real_number, seed_or_drawn
from rwrl_data.support.arrays import TEXT, Array, as_array
from rwrl_data.support.errors import counted, warn

_RESAMPLES = 50_000  # As in rliable.
_SCORES_AT_ONCE = 2**21  # Bounds the bootstrap's memory.
# SciPy 1.15 renamed it.
_RNG_KEYWORD = "rng" if "rng" in inspect.signature(stats.bootstrap).parameters else "random_state"


@dataclasses.dataclass(frozen=True)
class Aggregate:
    """What `rd.aggregate` gives. It prints as a line.

    Attributes:
        iqm: the interquartile mean: that of all runs but the lowest and the highest quarter.
        mean: the mean of the tasks' means.
        median: the median of the tasks' means.
        interval: the stratified bootstrap interval for `iqm`. It is unbounded if no task has two
            seeds.
        confidence: the interval's level.

    Example:
        >>> print(rd.aggregate({"walk": [1, 1], "run": [3, 3]}))
        IQM 2 (95% interval 2 to 2), mean 2, median 2
    """

    iqm: float
    mean: float
    median: float
    interval: tuple[float, float]
    confidence: float

    def __str__(self) -> str:
        low, high = self.interval
        interval = f" ({self.confidence:.0%} interval {low:,.4g} to {high:,.4g})"
        return (
            f"IQM {self.iqm:,.4g}{interval if math.isfinite(low) else ''}, "
            f"mean {self.mean:,.4g}, median {self.median:,.4g}"
        )


def aggregate(
    scores: Mapping[str, Sequence[float] | Array], *, seed: int | None = 0, confidence: float = 0.95
) -> Aggregate:
    """Sums up the runs of several tasks, as rliable does (Agarwal et al., 2021).

    The interval is a percentile bootstrap that redraws each task's runs among themselves. Tasks may
    have different numbers of seeds. Each run then counts once in `iqm`, and each task once in
    `mean` and `median`.

    Args:
        scores: for each task, one score for each training seed. All tasks need one scale, such as
            that of `Evaluation.normalized_score`.
        seed: of the bootstrap.
        confidence: the level of the interval.

    Returns:
        An `Aggregate`.

    Raises:
        ValueError: a task has no score, or one that is NaN or infinite.

    Example:
        >>> result = rd.aggregate({"walk": [0.0, 0.5, 0.75, 1.0], "run": [0.25, 0.25, 0.5, 9.0]})
        >>> result.iqm, result.mean
        (0.5, 1.53125)
    """
    if not isinstance(scores, Mapping) or not scores:
        raise (ValueError if isinstance(scores, Mapping) else TypeError)(
            "scores must be a dict with a score for each seed of each task, such as "
            f"{{'walk': [0.8, 0.7, 0.9]}}; not {scores!r}."
        )
    rng = np.random.default_rng(seed_or_drawn(seed))
    confidence = real_number("confidence", confidence, 0, 1)
    # Sorted, so that the interval depends on the order of neither tasks nor seeds.
    tasks = {task: np.sort(_checked(task, scores[task])) for task in sorted(scores, key=str)}
    if single := [task for task, runs in tasks.items() if len(runs) == 1]:
        warn(
            f"{counted(len(single), 'task')} with only one seed, such as {single[0]!r}: the "
            "interval can't tell how the score varies there. Give each task several seeds."
        )
    means = [runs.mean() for runs in tasks.values()]
    return Aggregate(
        iqm=float(_interquartile_mean(np.concatenate(list(tasks.values())))),
        mean=float(np.mean(means)),
        median=float(np.median(means)),
        interval=_interval(list(tasks.values()), confidence, rng),
        confidence=confidence,
    )


def _checked(task: str, given: Any) -> Array:
    try:
        runs = as_array(given, task)
    except (TypeError, ValueError):
        runs = np.empty(0)
    if runs.dtype == TEXT or runs.ndim != 1 or not runs.size:
        raise ValueError(
            f"scores[{task!r}] must be a list with one number for each seed, not {given!r}."
        )
    for number in np.flatnonzero(~np.isfinite(runs)):
        raise ValueError(
            f"scores[{task!r}][{number}] is {runs[number]}. Give a failed run the score that it "
            "deserves, such as a random policy's: leaving it out would flatter the result."
        )
    return runs.astype(np.float64)


def _interquartile_mean(runs: Array) -> Array:
    return stats.trim_mean(runs, 0.25, axis=-1)


def _interval(
    tasks: list[Array], confidence: float, rng: np.random.Generator
) -> tuple[float, float]:
    # SciPy refuses a sample of one. Such a run is the same in every resample.
    varying = [runs for runs in tasks if len(runs) > 1]
    fixed = np.array([runs[0] for runs in tasks if len(runs) == 1])
    if not varying:
        return -math.inf, math.inf

    def statistic(*resampled: Array, axis: int = -1) -> Array:
        repeated = np.broadcast_to(fixed, (*resampled[0].shape[:-1], len(fixed)))
        return _interquartile_mean(np.concatenate([*resampled, repeated], axis))

    low, high = stats.bootstrap(
        varying,
        statistic,
        vectorized=True,
        n_resamples=_RESAMPLES,
        batch=max(_SCORES_AT_ONCE // sum(map(len, tasks)), 1),
        confidence_level=confidence,
        method="percentile",
        **{_RNG_KEYWORD: rng},
    ).confidence_interval
    return float(low), float(high)
