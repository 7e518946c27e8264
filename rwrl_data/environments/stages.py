"""Delays and noises. Each takes a value and returns one, and never writes into either."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rwrl_data.support.arrays import Array

_BLOCK = 256


class InBlocks:
    """The rows of `draw(count)` without end. One call a step would cost more than the rest."""

    def __init__(self, draw: Callable[[int], Array]) -> None:
        self._draw = draw
        self._rows: Iterator[Any] = iter(())

    def __next__(self) -> Any:
        row = next(self._rows, None)
        if row is None:
            self._rows = iter(self._draw(_BLOCK))
            row = next(self._rows)
        return row


def _normal(rng: np.random.Generator, std: float, size: int, count: int) -> Array:
    return rng.normal(0, std, (count, size))


def _chances(rng: np.random.Generator, probability: float, shape: list[int], count: int) -> Array:
    return rng.random((count, *shape)) < probability


class Stage:
    def __call__(self, value: Any) -> Any:
        raise NotImplementedError

    def clear(self) -> None:
        """Forgets all earlier values."""


class Chain(Stage):
    def __init__(self, *stages: Stage | None) -> None:
        self._stages = [stage for stage in stages if stage]

    def __call__(self, value: Any) -> Any:
        for stage in self._stages:
            value = stage(value)
        return value

    def clear(self) -> None:
        for stage in self._stages:
            stage.clear()


class Delay(Stage):
    """Output k is input max(0, k − steps)."""

    def __init__(self, steps: int) -> None:
        self._line: collections.deque[Any] = collections.deque(maxlen=steps + 1)

    def __call__(self, value: Any) -> Any:
        self._line.append(value)
        return self._line[0]

    def clear(self) -> None:
        self._line.clear()


class Gaussian(Stage):
    def __init__(self, std: float, size: int, rng: np.random.Generator) -> None:
        self._noise = InBlocks(functools.partial(_normal, rng, std, size))

    def __call__(self, value: Array) -> Any:
        return value + next(self._noise)


class Clip(Stage):
    def __init__(self, low: Array, high: Array) -> None:
        self._low, self._high = low, high

    def __call__(self, value: Array) -> Any:
        return np.minimum(np.maximum(value, self._low), self._high)


class _Runs(Stage):
    """Each step, a component outside a run starts one of `steps` steps with `probability`."""

    def __init__(self, probability: float, steps: int, size: int, rng: np.random.Generator) -> None:
        self._starts = InBlocks(functools.partial(_chances, rng, probability, [size]))
        self._steps, self._now, self._ends = steps, 0, np.zeros(size, np.int64)
        self._previous: Array | None = None

    def _in_run(self) -> Any:
        starts = next(self._starts)
        if self._steps == 1:
            return starts
        self._now += 1
        self._ends[starts & (self._ends <= self._now)] = self._now + self._steps
        return self._ends > self._now

    def clear(self) -> None:
        self._ends[:], self._previous = 0, None


class Drop(_Runs):
    def __call__(self, value: Array) -> Array:
        return np.where(self._in_run(), 0.0, value)


class Stick(_Runs):
    def __call__(self, value: Array) -> Array:
        previous = value if self._previous is None else self._previous
        self._previous = np.where(self._in_run(), previous, value)
        return self._previous


class Repeat(Stage):
    """Outside a run, a value starts one with `probability`, and is given `steps` times in all."""

    def __init__(self, probability: float, steps: int, rng: np.random.Generator) -> None:
        self._starts = InBlocks(functools.partial(_chances, rng, probability, []))
        self._steps, self._left, self._held = steps, 0, None

    def __call__(self, value: Any) -> Any:
        if self._left:
            self._left -= 1
            return self._held
        if next(self._starts):
            self._left, self._held = self._steps - 1, value
        return value

    def clear(self) -> None:
        self._left = 0
