"""The statistics that LeRobot normalizes by: of each episode, and of the whole dataset."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from rwrl_data.core.statistics import RunningStatistics
from rwrl_data.files.frames.frames import Frames
from rwrl_data.formats.lerobot.features import Feature
from rwrl_data.support.arrays import Array

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLED_VALUES = 2**22  # Of each feature. Beyond them, quantiles are those of a sample.
_SAMPLED_FRAMES, _SAMPLED_SIDE = 12, 40


class Statistics:
    """A camera's are those of each channel, within [0, 1], from some pixels of some frames."""

    def __init__(self, features: Iterable[Feature]) -> None:
        self._totals = {x: _running(x) for x in features if x.dtype != "string"}
        self._steps = 0

    def of_episode(self, columns: dict[Feature, Array | Frames]) -> dict[str, Any]:
        """Adds an episode, and returns its columns of meta/episodes."""
        found, steps = dict[str, Any](), len(next(iter(columns.values())))
        for feature, total in self._totals.items():
            own, rows = _running(feature), _rows(feature, columns[feature])
            own.add(rows)
            total.add(rows)
            figures = _figures(feature, own, steps)
            if feature.is_camera or len(feature.shape) == 1:  # LeRobot's tools can merge no others.
                found |= {f"stats/{feature.name}/{name}": x for name, x in figures.items()}
        self._steps += steps
        return found

    def of_dataset(self) -> dict[str, Any]:
        return {x.name: _figures(x, total, self._steps) for x, total in self._totals.items()}


def _shape(feature: Feature) -> tuple[int, ...]:
    return (feature.shape[-1], 1, 1) if feature.is_camera else feature.shape


def _running(feature: Feature) -> RunningStatistics:
    return RunningStatistics(_shape(feature), _SAMPLED_VALUES // math.prod(_shape(feature)) + 100)


def _rows(feature: Feature, values: Array | Frames) -> Array:
    if feature.is_camera:
        steps = np.unique(np.linspace(0, len(values) - 1, _SAMPLED_FRAMES).astype(np.int64))
        stride = max(min(feature.shape[:2]) // _SAMPLED_SIDE, 1)
        pieces = [x[:, ::stride, ::stride] for x in feature.pixels(values[steps])]
        values = np.concatenate(pieces)
    return np.reshape(values, (-1, *_shape(feature)))


def _figures(feature: Feature, found: RunningStatistics, steps: int) -> dict[str, Any]:
    figures = {"min": found.low, "max": found.high, "mean": found.mean, "std": found.std}
    figures |= zip(_QUANTILES, found.quantiles(list(_QUANTILES.values())), strict=True)
    unit = 255 if feature.is_camera else 1
    return {**{name: (x / unit).tolist() for name, x in figures.items()}, "count": [steps]}
