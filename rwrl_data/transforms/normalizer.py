"""Observations and actions, shifted and scaled."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.files.documents import save_document, saved_document
from rwrl_data.store.backend import Backend
from rwrl_data.store.layout import Names, as_names
from rwrl_data.support import nests
from rwrl_data.support.arguments import real_number, whole_number
from rwrl_data.support.arrays import Array, read_only
from rwrl_data.support.errors import unknown_name
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.support.nests import Nest, Path
from rwrl_data.support.workers import Workers, checked_workers
from rwrl_data.transforms.fitting import METHODS, fitted
from rwrl_data.transforms.scaling import FIELDS, LEAST_SPREAD, Scaling
from rwrl_data.transforms.transform import SampleSpec, Transform

# The first format holds observations by the standard method, the second any field and method, and
# the third also bounds. Each has a name of its own, so that a release that lacks it refuses it.
_FORMAT, _GENERAL_FORMAT, _VERSION = "rwrl_data.normalizer", "rwrl_data.field_normalizer", 1
_CLIPPING_FORMAT = "rwrl_data.clipping_normalizer"


class Normalizer:
    """Maps observations, actions or both to (x − centre) / spread, as float32.

    Make it with `fit` or `load`. Call it on `Episodes`, a batch, a time step, or one field's values
    with any leading axes, nested or flat; or pass it to `view.map` or tf.data's `map`. It takes and
    returns NumPy, JAX, PyTorch and TensorFlow arrays. A dimension without spread is only shifted.

    Attributes:
        method: that of `fit`.

    Example:
        >>> float(rd.Normalizer.fit(rd.Episodes.example())(2.0))
        0.0
    """

    _bounds: Mapping[Path, Array] = {}  # For every leaf, or for none.

    def __init__(
        self,
        moments: Mapping[Path, tuple[Array, Array]],
        untouched: Iterable[Path],
        method: str = "standard",
        *,
        _bounds: Mapping[Path, Array] = {},
    ) -> None:
        self._bounds = dict(sorted(_bounds.items()))
        self._figures = {
            path: (np.asarray(centre), np.asarray(spread))
            for path, (centre, spread) in sorted(moments.items())
        }
        self._untouched, self.method = sorted(untouched), method
        if not moments:
            raise ValueError("The data has no numbers to normalize.")
        for path, (centre, spread) in self._figures.items():
            name = nests.path_name(path)
            if not (np.isfinite(centre).all() and np.isfinite(spread).all()):
                raise ValueError(f"{name!r} has values that are not finite.")
            if centre.shape != spread.shape or (spread < 0).any():
                raise ValueError(f"{name!r} needs a standard deviation ≥ 0 for each mean.")
        self._forwards = Scaling(self._figures, self._untouched, False, self._bounds)
        self._backwards = Scaling(self._figures, self._untouched, is_inverse=True)

    @classmethod
    def fit(
        cls,
        episodes: Any,
        *,
        keys: Names | None = None,
        fields: Names = ("observation",),
        method: str = "standard",
        skip: Mapping[str, Sequence[int]] | None = None,
        clip: bool | float = False,
        workers: Workers = None,
    ) -> "Normalizer":
        """Measures each dimension of some data. It decodes no image that it doesn't measure.

        Args:
            episodes: `Episodes`; a path or a `Dataset`, which is read in bounded memory; a view,
                of which each real step of each sample counts; or a list of those, taken together.
            keys: the leaves to measure, such as 'state' or 'action:arm'. A field of which none is
                named is measured whole. The others, and text, will pass unchanged.
            fields: "observation", "action" or both.
            method: "standard" gives a mean of 0 and a standard deviation of 1. "minmax" maps the
                least and the greatest value to −1 and 1, and "quantile" the 1st and the 99th
                percentile.
            skip: for some leaves, the dimensions of the last axis that stay as they are, such as a
                gripper's in {"action": [6]}.
            clip: keeps the results within [−1, 1]; or for a number, within plus or minus that.
            workers: a number of processes, or any `concurrent.futures.Executor`, to read paths and
                `Dataset`s. The figures don't depend on it, to the last bit.

        Returns:
            The normalizer.

        Raises:
            ValueError: a name is unknown, there are no episodes, or a value is NaN or infinite.

        Example:
            >>> episodes = rd.Episodes.example()
            >>> normalizer = rd.Normalizer.fit(episodes, fields="action", method="minmax")
            >>> normalizer(rd.transitions(episodes)[:2]).action.tolist()
            [-1.0, 1.0]
        """
        if method not in METHODS:
            raise unknown_name("method", method, METHODS)
        for field in (names := as_names("fields", fields)):
            if field not in FIELDS:
                raise unknown_name("field", field, FIELDS)
        if not isinstance(clip, bool | np.bool_):
            real_number("clip", clip, LEAST_SPREAD, float(np.finfo(np.float32).max))
        elif clip and method == "standard":
            raise ValueError(
                "clip=True is for the methods 'quantile' and 'minmax'. For 'standard', say how "
                "many standard deviations to keep, as in clip=5."
            )
        figures, untouched, bounds = fitted(
            episodes, names, keys, method, skip or {}, clip, checked_workers(workers)
        )
        return cls(figures, untouched, method, _bounds=bounds)

    @property
    def mean(self) -> Nest:
        """What maps to 0, as float64, nested like the observation; without that, the action."""
        return self._nested(0)

    @property
    def std(self) -> Nest:
        """How far from `mean` lies what maps to 1. For "standard", the standard deviation."""
        return self._nested(1)

    def __repr__(self) -> str:
        return f"Normalizer({', '.join(map(nests.path_name, self._figures))})"

    def __call__(self, data: Any, *, field: str | None = None, history: int = 1) -> Any:
        """A normalized copy of `data`. The arguments are those of `inverse`."""
        return self._forwards.of(data, field, history=whole_number("history", history))

    def inverse(self, data: Any, *, field: str | None = None, history: int = 1) -> Any:
        """Normalized data in its own units again, such as a policy's action for the environment.

        Args:
            data: `Episodes`, a batch, a time step, or one field's values.
            field: "observation" or "action", for such values if their shape doesn't tell.
            history: for a bare flat observation, its number of steps.

        Returns:
            A copy of the same kind, with float32 for what was measured.

        Raises:
            ValueError: a leaf is missing, unexpected or of another shape.

        Example:
            >>> episodes = rd.Episodes.example()
            >>> normalizer = rd.Normalizer.fit(episodes, fields="action", method="minmax")
            >>> normalizer.inverse([-1, 0, 1]).tolist()
            [0.0, 0.5, 1.0]
        """
        return self._backwards.of(data, field, history=whole_number("history", history))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one JSON file, whole or not at all.

        Args:
            path: the file. One that is there is replaced.

        Example:
            >>> rd.Normalizer.fit(rd.Episodes.example()).save("normalizer.json")
        """
        paths = (*self._figures, *self._untouched)
        is_first = self.method == "standard" and all(p[0] == "observation" for p in paths)
        is_first &= not self._bounds
        start = 1 if is_first else 0  # The first format's paths begin within the observation.
        leaves = [
            {
                "path": p[start:],
                "shape": m.shape,
                "mean": m.ravel().tolist(),
                "std": s.ravel().tolist(),
            }
            for p, (m, s) in self._figures.items()
        ]
        for leaf, bound in zip(leaves, self._bounds.values(), strict=False):
            leaf["clip"] = [x if x < np.inf else None for x in bound.ravel().tolist()]
        items = {"leaves": leaves, "untouched": [p[start:] for p in self._untouched]}
        if is_first:
            save_document(path, _FORMAT, _VERSION, **items)
        else:
            name = _CLIPPING_FORMAT if self._bounds else _GENERAL_FORMAT
            save_document(path, name, _VERSION, method=self.method, **items)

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
            >>> rd.Normalizer.fit(rd.Episodes.example()).save("normalizer.json")
            >>> float(rd.Normalizer.load("normalizer.json").mean)
            2.0
        """
        with saved_document(path, _FORMAT, _VERSION, _GENERAL_FORMAT, _CLIPPING_FORMAT) as document:
            root, method = ("observation",), "standard"
            if document["format"] != _FORMAT:
                root, method = (), document["method"]  # type: ignore[assignment]
            if method not in METHODS:
                raise unknown_name("method", method, METHODS)
            leaves = [(_path(root, x["path"]), _stored_figures(x)) for x in document["leaves"]]
            nests.unflatten(leaves)  # Refuses paths that clash.
            untouched = [_path(root, x) for x in document["untouched"]]
            clipped = document["leaves"] if document["format"] == _CLIPPING_FORMAT else ()
            bounds = {_path(root, x["path"]): _stored_bound(x) for x in clipped}
            return cls(dict(leaves), untouched, method, _bounds=bounds)

    def _nested(self, which: int) -> Nest:
        by_field = nests.unflatten((p, read_only(x[which])) for p, x in self._figures.items())
        return by_field["observation" if "observation" in by_field else "action"]


class Normalization(Transform):
    """A normalizer in `view.map`. The view tells it which extras are goals, and how it pads."""

    name = "map(normalizer)"

    def __init__(self, normalizer: Normalizer) -> None:
        self._normalizer = normalizer

    def identity(self) -> dict[str, Any]:
        figures, bounds = self._normalizer._figures, self._normalizer._bounds
        arrays = (x for pair in (*figures.values(), bounds.values()) for x in pair)
        return {"normalizer": fingerprint(list(figures), arrays)}

    def apply(self, batch: Any, rng: Any, spec: SampleSpec | None, backend: Backend) -> Any:
        return self._normalizer._forwards.of(batch, None, spec)


def _path(root: Path, listed: Any) -> Path:
    is_path = isinstance(listed, list) and all(isinstance(key, str) for key in listed)
    if not is_path or (*root, *listed, None)[0] not in FIELDS:
        raise ValueError(f"{listed!r} is not a leaf's path")
    return (*root, *listed)


def _stored_figures(leaf: Any) -> tuple[Array, Array]:
    mean, std = (np.array(leaf[key], np.float64).reshape(leaf["shape"]) for key in ("mean", "std"))
    return mean, std


def _stored_bound(leaf: Any) -> Array:
    bound = np.array([np.inf if x is None else x for x in leaf["clip"]], np.float64)
    if not (bound > 0).all():
        raise ValueError("a bound isn't above 0")
    return bound.reshape(leaf["shape"])
