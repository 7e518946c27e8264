"""Observations shifted and scaled to a mean of 0 and a standard deviation of 1."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes, episode_store
from rwrl_data.core.samples import Window
from rwrl_data.core.statistics import leaf_moments
from rwrl_data.store.layout import Names, select
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array, as_array, read_only
from rwrl_data.support.documents import save_document, saved_document
from rwrl_data.support.nests import Nest, Path, check_paths

_FORMAT, _VERSION = "rwrl_data.normalizer", 1
_ROOT: Path = ("observation",)
_BATCH_FIELDS = ("observation", "next_observation", "observations", "next_observations")
# Dividing by less would blow up the first live value that differs from the data's.
_LEAST_STD = 1e-8


class Normalizer:
    """Maps observations to (x − mean) / std, as float32. Make it with `fit` or `load`.

    Call it on `Episodes`, a batch, a time step or an observation with any leading axes, nested or
    flat. A dimension that is constant in the data is shifted and not scaled.

    Example:
        >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
        >>> episodes = rd.Episodes.from_episodes([episode, episode])
        >>> float(rd.Normalizer.fit(episodes)(2.0))
        0.0
    """

    def __init__(
        self, moments: Mapping[Path, tuple[Array, Array]], untouched: Iterable[Path]
    ) -> None:
        self._moments, self._untouched = dict(sorted(moments.items())), sorted(untouched)
        if not moments:
            raise ValueError("The observation has no numbers to normalize.")
        for path, (mean, std) in moments.items():
            name = nests.path_name(path)
            if not (np.isfinite(mean).all() and np.isfinite(std).all()):
                raise ValueError(f"{name!r} has values that are not finite.")
            if mean.shape != std.shape or (std < 0).any():
                raise ValueError(f"{name!r} needs a standard deviation ≥ 0 for each mean.")
        self._scaling = {
            path: (mean, np.where(std < _LEAST_STD, 1.0, std))
            for path, (mean, std) in self._moments.items()
        }
        self._flat_scaling = [
            np.concatenate([pair[i].ravel() for pair in self._scaling.values()]) for i in (0, 1)
        ]

    @classmethod
    def fit(cls, episodes: Episodes, *, keys: Names | None = None) -> "Normalizer":
        """Measures the observations.

        Args:
            episodes: the data.
            keys: the leaves to measure. The others, and text, will pass unchanged. By default all.

        Returns:
            The normalizer.

        Raises:
            ValueError: a value is NaN or infinite.

        Example:
            >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
            >>> episodes = rd.Episodes.from_episodes([episode, episode])
            >>> float(rd.Normalizer.fit(episodes).mean)
            2.0
        """
        store = episode_store(episodes)
        leaves = store.layout.under(*_ROOT)
        chosen = [leaf for leaf in select(leaves, keys, flat=False) if leaf.dtype != TEXT]
        moments = {leaf.path: leaf_moments(store, leaf) for leaf in chosen}
        return cls(moments, [leaf.path for leaf in leaves if leaf.path not in moments])

    @property
    def mean(self) -> Nest:
        """Float64, nested like the observation."""
        return nests.unflatten((p[1:], read_only(x)) for p, (x, _) in self._moments.items())

    @property
    def std(self) -> Nest:
        """Like `mean`."""
        return nests.unflatten((p[1:], read_only(x)) for p, (_, x) in self._moments.items())

    def __repr__(self) -> str:
        return f"Normalizer({', '.join(map(nests.path_name, self._moments))})"

    def __call__(self, data: Any) -> Any:
        """A normalized copy of `Episodes`, a batch, a time step or an observation.

        Observations may be nested or flat, and have any leading axes.
        """
        if isinstance(data, Episodes):
            return data.replace(observation=self._observation)
        if isinstance(data, tuple) and hasattr(data, "observation"):
            sample: Any = data
            fields = self._fields(sample._asdict())
            if isinstance(data, Window):
                for path, leaf in nests.flatten(fields).items():
                    if (*_ROOT, *path[1:]) not in self._untouched:
                        leaf[~np.asarray(data.mask)] = 0  # Padding stays zero.
            return sample._replace(**fields)
        if isinstance(data, tuple) and data and all(hasattr(x, "observation") for x in data):
            return nests.rebuilt(data, map(self, data))  # A pair.
        if hasattr(data, "sample") or (
            isinstance(data, list) and any(isinstance(x, tuple) for x in data[:1])
        ):
            raise TypeError(
                f"Normalize a batch, not a {type(data).__name__}; or else the Episodes."
            )
        if isinstance(data, Mapping) and self._is_batch(data):
            return {**data, **self._fields(data)}
        return self._observation(data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one JSON file, whole or not at all.

        Args:
            path: the file. One that is there is replaced.

        Example:
            >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
            >>> episodes = rd.Episodes.from_episodes([episode, episode])
            >>> rd.Normalizer.fit(episodes).save("normalizer.json")
        """
        leaves = [
            {"path": p[1:], "shape": m.shape, "mean": m.ravel().tolist(), "std": s.ravel().tolist()}
            for p, (m, s) in self._moments.items()
        ]
        untouched = [p[1:] for p in self._untouched]
        save_document(path, _FORMAT, _VERSION, leaves=leaves, untouched=untouched)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Normalizer":
        """Reads what `save` wrote.

        Args:
            path: the file.

        Returns:
            The normalizer.

        Raises:
            DataError: the file is damaged, or of a newer version.

        Example:
            >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
            >>> episodes = rd.Episodes.from_episodes([episode, episode])
            >>> rd.Normalizer.fit(episodes).save("normalizer.json")
            >>> float(rd.Normalizer.load("normalizer.json").mean)
            2.0
        """
        with saved_document(path, _FORMAT, _VERSION) as document:
            leaves = [(_path(x["path"]), _stored_moments(x)) for x in document["leaves"]]
            nests.unflatten(leaves)  # Refuses paths that clash.
            return cls(dict(leaves), map(_path, document["untouched"]))

    def _is_batch(self, data: Mapping[str, Any]) -> bool:
        # An observation may itself have a key "observation", as goal-conditioned ones do.
        own = {path[1:2] for path in (*self._moments, *self._untouched)}
        return any(name in data and (name,) not in own for name in _BATCH_FIELDS)

    def _fields(self, batch: Mapping[str, Any]) -> dict[str, Nest]:
        return {name: self._observation(batch[name]) for name in _BATCH_FIELDS if name in batch}

    def _observation(self, observation: Nest) -> Nest:
        leaves = nests.flatten(observation, _ROOT)
        if not isinstance(observation, Mapping):
            array, bare = as_array(observation, _ROOT[0]), self._scaling.get(_ROOT)
            if bare is None or not _ends_with(array, bare[0].shape):
                return _scaled(array, _ROOT, *self._flat_scaling)
        measured = [path for path in leaves if path not in self._untouched]
        check_paths(measured, self._scaling)
        leaves |= {path: _scaled(leaves[path], path, *self._scaling[path]) for path in measured}
        return nests.unflatten((path[1:], leaf) for path, leaf in leaves.items())


def _ends_with(array: Array, shape: tuple[int, ...]) -> bool:
    return array.ndim >= len(shape) and array.shape[array.ndim - len(shape) :] == shape


def _scaled(value: Any, path: Path, mean: Array, scale: Array) -> Array:
    name = nests.path_name(path)
    array = as_array(value, name)
    if array.dtype == TEXT:
        raise ValueError(f"{name!r} must hold numbers, not text.")
    if not _ends_with(array, mean.shape):
        raise ValueError(
            f"{name!r} must have a shape that ends in {list(mean.shape)}, not {list(array.shape)}."
        )
    return np.asarray((array.astype(np.float64) - mean) / scale, np.float32, order="C")


def _path(listed: Any) -> Path:
    if not isinstance(listed, list) or not all(isinstance(key, str) for key in listed):
        raise ValueError(f"{listed!r} is not a leaf's path")
    return (*_ROOT, *listed)


def _stored_moments(leaf: Any) -> tuple[Array, Array]:
    mean, std = (np.array(leaf[key], np.float64).reshape(leaf["shape"]) for key in ("mean", "std"))
    return mean, std
