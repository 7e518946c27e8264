"""Rows of an encoded leaf, for a user's function that may well not look at them."""

import functools
from typing import Any

import numpy as np

from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Leaf
from rwrl_data.support.arrays import Array
from rwrl_data.support.memory import check_pixels_fit


class DeferredPixels(np.lib.mixins.NDArrayOperatorsMixin):
    """Acts as an array, and decodes its frames when their values are first used."""

    def __init__(self, store: EpisodeStore, leaf: Leaf, rows: Array) -> None:
        self.store, self.leaf, self._rows = store, leaf, rows
        self.shape, self.dtype = (*rows.shape, *leaf.shape), leaf.dtype
        self.ndim = len(self.shape)

    @property
    def is_untouched(self) -> bool:
        return "_pixels" not in vars(self)

    @functools.cached_property
    def _pixels(self) -> Array:
        remedy = "Change them in each batch, with view.map, or load them with image_size=."
        check_pixels_fit(self._rows.size * self.leaf.nbytes, repr(self.leaf.name), remedy)
        return self.store.values_at(self.leaf, self._rows)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeferredPixels({self.leaf.name!r}, {self.dtype}{list(self.shape)})"

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self._pixels.astype(dtype or self.dtype, copy=bool(copy))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        def arrays(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(x._pixels if isinstance(x, DeferredPixels) else x for x in values)

        if "out" in options:
            options["out"] = arrays(options["out"])
        return getattr(ufunc, method)(*arrays(inputs), **options)

    def __getitem__(self, key: Any) -> Any:
        return self._pixels[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._pixels[key] = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self._pixels, name)


def deferred_values(store: EpisodeStore, leaf: Leaf, rows: Array) -> Any:
    is_encoded = leaf.path in store.layout.encoded
    return DeferredPixels(store, leaf, rows) if is_encoded else store.values_at(leaf, rows)
