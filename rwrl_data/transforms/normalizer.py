"""Observations and actions, shifted and scaled."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes, episode_store
from rwrl_data.datasets.dataset import Dataset, reader_of
from rwrl_data.files.documents import save_document, saved_document
from rwrl_data.files.locations import PathLike
from rwrl_data.store.backend import Backend
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Leaf, Names, as_names, select
from rwrl_data.support import nests
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.arrays import TEXT, Array, read_only
from rwrl_data.support.errors import unknown_name, warn
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.support.nests import Nest, Path
from rwrl_data.transforms.fitting import METHODS
from rwrl_data.transforms.scaling import FIELDS, LEAST_SPREAD, Scaling
from rwrl_data.transforms.transform import SampleSpec, Transform

# The first format holds observations by the standard method. The second has any field and method,
# and a name of its own, so that a release that knows only the first refuses it.
_FORMAT, _GENERAL_FORMAT, _VERSION = "rwrl_data.normalizer", "rwrl_data.field_normalizer", 1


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

    def __init__(
        self,
        moments: Mapping[Path, tuple[Array, Array]],
        untouched: Iterable[Path],
        method: str = "standard",
    ) -> None:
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
        self._forwards, self._backwards = (
            Scaling(self._figures, self._untouched, is_inverse) for is_inverse in (False, True)
        )

    @classmethod
    def fit(
        cls,
        episodes: Episodes | PathLike | Dataset,
        *,
        keys: Names | None = None,
        fields: Names = ("observation",),
        method: str = "standard",
    ) -> "Normalizer":
        """Measures each dimension of some data.

        Args:
            episodes: `Episodes`, or a dataset's path, which is read in bounded memory.
            keys: the observation's leaves to measure. By default all. The others, and text, will
                pass unchanged.
            fields: "observation", "action" or both.
            method: "standard" gives a mean of 0 and a standard deviation of 1. "minmax" maps the
                least and the greatest value to −1 and 1, and "quantile" the 1st and the 99th
                percentile. Nothing is clipped.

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
        if keys is not None and "observation" not in names:
            raise ValueError(
                "keys= picks leaves of the observation, which is not among the fields."
            )
        dataset = reader_of(episodes) if isinstance(episodes, str | os.PathLike | Dataset) else None
        layout = (dataset or episode_store(episodes)).layout

        def pieces() -> Iterator[EpisodeStore]:
            for store in map(episode_store, dataset.pieces() if dataset else [episodes]):
                if not len(store.catalog):
                    raise ValueError("There are no episodes to take a mean of.")
                yield store

        chosen = [
            leaf
            for field in names
            for leaf in select(layout.under(field), keys if field == "observation" else None, False)
            if leaf.dtype != TEXT
        ]
        with np.errstate(invalid="ignore", over="ignore"):
            measured = METHODS[method](pieces, chosen)
        for leaf, (centre, spread) in measured.items():
            _warn_if_float32_is_too_coarse(leaf, centre, spread)
        figures = {leaf.path: x for leaf, x in measured.items()}
        leaves = [leaf for field in names for leaf in layout.under(field)]
        return cls(figures, [leaf.path for leaf in leaves if leaf.path not in figures], method)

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
        items = {"leaves": leaves, "untouched": [p[start:] for p in self._untouched]}
        if is_first:
            save_document(path, _FORMAT, _VERSION, **items)
        else:
            save_document(path, _GENERAL_FORMAT, _VERSION, method=self.method, **items)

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
        with saved_document(path, _FORMAT, _VERSION, _GENERAL_FORMAT) as document:
            root, method = ("observation",), "standard"
            if document["format"] == _GENERAL_FORMAT:
                root, method = (), document["method"]  # type: ignore[assignment]
            if method not in METHODS:
                raise unknown_name("method", method, METHODS)
            leaves = [(_path(root, x["path"]), _stored_figures(x)) for x in document["leaves"]]
            nests.unflatten(leaves)  # Refuses paths that clash.
            return cls(dict(leaves), [_path(root, x) for x in document["untouched"]], method)

    def _nested(self, which: int) -> Nest:
        by_field = nests.unflatten((p, read_only(x[which])) for p, x in self._figures.items())
        return by_field["observation" if "observation" in by_field else "action"]


class Normalization(Transform):
    """A normalizer in `view.map`. The view tells it which extras are goals, and how it pads."""

    name = "map(normalizer)"

    def __init__(self, normalizer: Normalizer) -> None:
        self._normalizer = normalizer

    def identity(self) -> dict[str, Any]:
        figures = self._normalizer._figures
        return {
            "normalizer": fingerprint(list(figures), (x for pair in figures.values() for x in pair))
        }

    def apply(self, batch: Any, rng: Any, spec: SampleSpec | None, backend: Backend) -> Any:
        return self._normalizer._forwards.of(batch, None, spec)


def _warn_if_float32_is_too_coarse(leaf: Leaf, centre: Array, spread: Array) -> None:
    rounding = np.abs(centre) * np.finfo(np.float32).eps
    if leaf.dtype.itemsize == 8 and np.any((spread >= LEAST_SPREAD) & (rounding > spread / 100)):
        warn(
            f"{leaf.name!r} varies too little for its size to survive float32, to which flat=True "
            "and JAX round it. With those, normalize the data first: normalizer(episodes)."
        )


def _path(root: Path, listed: Any) -> Path:
    is_path = isinstance(listed, list) and all(isinstance(key, str) for key in listed)
    if not is_path or (*root, *listed, None)[0] not in FIELDS:
        raise ValueError(f"{listed!r} is not a leaf's path")
    return (*root, *listed)


def _stored_figures(leaf: Any) -> tuple[Array, Array]:
    mean, std = (np.array(leaf[key], np.float64).reshape(leaf["shape"]) for key in ("mean", "std"))
    return mean, std
