"""Transforms for learning from pixels. They change the batch, never the stored frames."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.samples import Pair, Window
from rwrl_data.store.layout import Leaf, Names, as_names
from rwrl_data.support import nests
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.arrays import Array, cast
from rwrl_data.support.errors import unknown_name


class Scale:
    """The uint8 images among `leaves` as float32 within [0, 1]."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._images = {leaf.path[1:] for leaf in leaves if leaf.is_image}

    def __call__(self, batch: Any, rng: np.random.Generator) -> Any:
        if isinstance(batch, Pair):
            return Pair(*(self(part, rng) for part in batch))
        return batch._replace(
            observation=self._scale(batch.observation),
            next_observation=self._scale(batch.next_observation),
        )

    def _scale(self, observation: Any) -> Any:
        leaves = nests.flatten(observation)
        for path in self._images:
            if leaves[path].dtype == np.uint8:
                leaves[path] = np.divide(leaves[path], 255, dtype=np.float32)
        return nests.unflatten(leaves.items())


class Patch:
    """See `rd.distracted`."""

    def __init__(
        self,
        leaves: Sequence[Leaf],
        size: int,
        value: Any,
        position: tuple[int, int] | None,
        keys: Names | None,
        axes: tuple[int, int] | None,
    ) -> None:
        self._leaves, self._size = leaves, whole_number("size", size)
        self._value, self._axes = value, axes
        self._position = position and [whole_number("position", x, minimum=0) for x in position]
        self._keys = None if keys is None else as_names("keys", keys)
        self.description = repr((self._size, value, position, self._keys, axes))

    def __call__(self, batch: Any, rng: np.random.Generator) -> Any:
        size = nests.num_rows(batch)
        fractions, side = rng.random((2, size)), np.arange(self._size)
        for name, image, rank in self._images(batch):
            planes = np.moveaxis(image, self._axes or ((-2, -1) if rank == 2 else (-3, -2)), (1, 2))
            room = np.array(planes.shape[1:3]) - self._size
            if (room < (self._position or 0)).any():
                where = f" at {tuple(self._position)}" if self._position else ""
                raise ValueError(
                    f"A patch of {self._size} pixels{where} doesn't fit {name!r}, "
                    f"which is {planes.shape[1]} by {planes.shape[2]}."
                )
            value = cast(
                self._value, np.shape(self._value) and planes.shape[-1:], image.dtype, name
            )
            if self._position:
                top, left = self._position
                planes[:, top : top + self._size, left : left + self._size] = value
                continue
            rows, columns = (fractions * (room[:, None] + 1)).astype(np.intp)[..., None] + side
            planes[np.arange(size)[:, None, None], rows[:, :, None], columns[:, None, :]] = value
        return batch

    def _images(self, batch: Any) -> Iterator[tuple[str, Array, int]]:
        """Each image's name, array and number of axes as stored. Afterwards, padding is blanked."""
        if isinstance(batch, Pair):
            for part in batch:
                yield from self._images(part)
            return
        possible = {nests.path_name(x.path[1:]): x for x in self._leaves if len(x.shape) >= 2}
        names = (
            self._keys
            or [n for n, x in possible.items() if x.is_image]
            or [n for n, x in possible.items() if len(x.shape) == 3]
        )
        if not names:
            raise ValueError("The observation has no image. Name a leaf with keys=.")
        for observation in (batch.observation, batch.next_observation):
            for name in names:
                if name not in possible:
                    raise unknown_name("image", name, possible)
                image = nests.flatten(observation)[possible[name].path[1:]]
                yield name or "observation", image, len(possible[name].shape)
                if isinstance(batch, Window):
                    image[~batch.mask] = 0
