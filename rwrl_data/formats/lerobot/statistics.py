"""The statistics that LeRobot normalizes by: of each episode, and of the whole dataset."""

import collections
import math
from collections.abc import Iterable, Mapping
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

    def __init__(self, features: Iterable[Feature], seed: int = 0) -> None:
        self._totals = {x: _running(x, seed) for x in features if x.dtype != "string"}

    def of_episode(self, columns: Mapping[Feature, Array | Frames]) -> dict[str, Any]:
        """Adds these features of an episode, and returns their columns of meta/episodes."""
        found = dict[str, Any]()
        for feature in (x for x in columns if x in self._totals):
            total, rows = self._totals[feature], _rows(feature, columns[feature])
            if not feature.is_camera and len(feature.shape) > 1:  # LeRobot can't merge these.
                total.add(rows)
                continue
            own = _running(feature)
            own.add(rows)
            total.include(own)
            figures = _figures(feature, own, len(columns[feature]))
            found |= {f"stats/{feature.name}/{name}": x for name, x in figures.items()}
        return found

    def of_dataset(self, steps: int) -> dict[str, Any]:
        return {x.name: _figures(x, total, steps) for x, total in self._totals.items()}

    def row_counts(self) -> dict[str, int]:
        return {x.name: total.count for x, total in self._totals.items()}

    def thin_for(self, row_counts: Mapping[str, int]) -> None:
        """Keeps only this part's share of the sample of a dataset with so many rows."""
        for feature, total in self._totals.items():
            total.thin_to(_sampled_rows(feature) / row_counts[feature.name])

    def include(self, other: "Statistics") -> None:
        for feature, total in self._totals.items():
            total.include(other._totals[feature])

    def save(self, path: str) -> None:
        """Writes the figures of the features that have rows."""
        states = {n: x.state() for n, x in enumerate(self._totals.values()) if x.count}
        with open(path, "wb") as file:
            np.savez(file, **{f"{n} {k}": x for n in states for k, x in states[n].items()})

    def restore(self, path: str) -> None:
        states = collections.defaultdict[int, dict[str, Array]](dict)
        with np.load(path, allow_pickle=False) as saved:
            for number, name in map(str.split, saved):
                states[int(number)][name] = saved[f"{number} {name}"]
        totals = list(self._totals.values())
        for position, state in states.items():
            totals[position].restore(state)


def _shape(feature: Feature) -> tuple[int, ...]:
    return (feature.shape[-1], 1, 1) if feature.is_camera else feature.shape


def _sampled_rows(feature: Feature) -> int:
    return _SAMPLED_VALUES // math.prod(_shape(feature)) + 100


def _running(feature: Feature, seed: int = 0) -> RunningStatistics:
    return RunningStatistics(_shape(feature), _sampled_rows(feature), seed=seed)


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
