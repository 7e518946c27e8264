"""Views on views, for learning from pixels. They change the batch, never the stored frames."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.core import nests
from rwrl_data.core.arguments import whole_number
from rwrl_data.core.arrays import Array
from rwrl_data.core.casting import cast
from rwrl_data.core.errors import unknown_name
from rwrl_data.core.layout import Leaf
from rwrl_data.core.samples import Window
from rwrl_data.core.selection import Names, as_names
from rwrl_data.views.view import Rng, View


class Pair(NamedTuple):
    """Two independent samples in each row."""

    first: Any
    second: Any


def paired(view: View[Any]) -> View[Pair]:
    """Each of the view's samples, and a second one drawn uniformly, as a `Pair`."""
    inner = view
    while isinstance(inner, _Augmented):
        if isinstance(inner, _Distracted):
            raise ValueError(
                "Pair first, so that both get one patch: distracted(paired(view), ...)."
            )
        inner = inner.inner
    return _Paired(view, {"paired": True})


def scaled(view: View[Any]) -> View[Any]:
    """The view with its uint8 images as float32 within [0, 1]."""
    return _Scaled(view, {"scaled": True})


def distracted(
    view: View[Any],
    size: int,
    value: Any,
    *,
    position: tuple[int, int] | None = None,
    keys: Names | None = None,
    axes: tuple[int, int] | None = None,
) -> View[Any]:
    """The view with a square patch on its images.

    A row's patch is in one place on its observation, its next observation, all frames of a stack
    or a window, and its pair.

    Args:
        view: of transitions, windows or pairs.
        size: the patch's side, in pixels.
        value: a number, or one for each channel.
        position: the (row, column) of its top left corner. By default each row draws one.
        keys: the leaves to change. By default the uint8 images, or else those of three axes.
        axes: those of height and width, from the end. By default (-3, -2), and for an image
            of two axes (-2, -1), which channel-first images also need.
    """
    return _Distracted(view, whole_number("size", size), value, position, keys, axes)


class _Augmented(View[Any]):
    def __init__(self, view: View[Any], options: dict[str, Any]) -> None:
        if not isinstance(view, View):
            raise TypeError(f"Expected a view, such as rd.transitions gives, not {view!r}.")
        self.stored_leaves: Sequence[Leaf] = getattr(view, "stored_leaves", ())
        if not self.stored_leaves and not isinstance(self, _Paired):
            raise TypeError(f"Expected transitions or windows with flat=False, not {view!r}.")
        self.inner, self._options, self.is_fixed = view, options, view.is_fixed

    @abc.abstractmethod
    def _change(self, batch: Any, size: int, rng: np.random.Generator) -> Any: ...

    def __len__(self) -> int:
        return len(self.inner)

    @property
    def version(self) -> int:
        return self.inner.version

    def identity(self) -> dict[str, Any]:
        inner = self.inner.identity()
        return {**inner, "augmentations": [*inner.get("augmentations", []), self._options]}

    def read(self, indices: Array) -> Any:
        return self.draw(indices, None)

    def draw(self, indices: Array, rng: Rng | np.random.SeedSequence) -> Any:
        generator = np.random.default_rng(rng)
        return self._change(self.inner.draw(indices, generator), len(indices), generator)

    def sample(self, batch_size: int, *, rng: Rng = None) -> Any:
        generator = np.random.default_rng(rng)
        return self._change(self.inner.sample(batch_size, rng=generator), batch_size, generator)


class _Paired(_Augmented):
    def _change(self, batch: Any, size: int, rng: np.random.Generator) -> Pair:
        return Pair(batch, self.inner.sample(size, rng=rng) if size else batch)


class _Scaled(_Augmented):
    def _change(self, batch: Any, size: int, rng: np.random.Generator) -> Any:
        if isinstance(batch, Pair):
            return Pair(*(self._change(part, size, rng) for part in batch))

        images = {leaf.path[1:] for leaf in self.stored_leaves if leaf.is_image}

        def scale(observation: Any) -> Any:
            return nests.unflatten(
                (
                    path,
                    np.divide(x, 255, dtype=np.float32)
                    if path in images and x.dtype == np.uint8
                    else x,
                )
                for path, x in nests.flatten(observation).items()
            )

        return batch._replace(
            observation=scale(batch.observation), next_observation=scale(batch.next_observation)
        )


class _Distracted(_Augmented):
    def __init__(
        self,
        view: View[Any],
        size: int,
        value: Any,
        position: tuple[int, int] | None,
        keys: Names | None,
        axes: tuple[int, int] | None,
    ) -> None:
        self._size, self._value, self._axes = size, value, axes
        self._position = position and [whole_number("position", x, minimum=0) for x in position]
        self._keys = None if keys is None else as_names("keys", keys)
        super().__init__(view, {"distracted": repr((size, value, position, self._keys, axes))})
        self.read(np.empty(0, np.intp))  # So that a patch that doesn't fit is refused now.

    def _change(self, batch: Any, size: int, rng: np.random.Generator) -> Any:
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
        possible = {nests.path_name(x.path[1:]): x for x in self.stored_leaves if len(x.shape) >= 2}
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
