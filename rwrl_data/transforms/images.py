"""Transforms for learning from pixels. They change the batch, never the stored frames."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.store.backend import Backend, Tensor
from rwrl_data.store.layout import Leaf, Names, as_names
from rwrl_data.support import nests
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.arrays import Array, cast
from rwrl_data.support.errors import unknown_name
from rwrl_data.transforms.transform import SampleSpec, Transform

Axes = tuple[int, int] | None


class ImageTransform(Transform):
    """Changes the images of each observation in a batch."""

    images: Sequence[Leaf]

    def _map_images(
        self, function: Callable[[Leaf, Tensor, Any], Tensor], batch: Any, spec: SampleSpec | None
    ) -> Any:
        """The batch with `function(leaf, images, mask)` applied to each observation's images."""
        assert spec is not None

        def change(observation: Any, mask: Any) -> Any:
            leaves = nests.flatten(observation)
            for leaf in self.images:
                if leaf.path[1:] not in leaves:
                    raise ValueError(f"{leaf.name!r} is gone. Apply rd.{self.name} before the map.")
                shape = tuple(leaves[leaf.path[1:]].shape[-len(leaf.shape) :])
                if spec.is_mapped and self.draws and shape != leaf.shape:  # Axes would be mistaken.
                    raise ValueError(
                        f"A map has reshaped {leaf.name!r}. Apply rd.{self.name} first."
                    )
                leaves[leaf.path[1:]] = function(leaf, leaves[leaf.path[1:]], mask)
            return nests.unflatten(leaves.items())

        return spec.map_observations(change, batch)


class Scale(ImageTransform):
    """See `rd.scaled`."""

    name = "scaled"

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.images = [leaf for leaf in leaves if leaf.is_image]

    def identity(self) -> dict[str, Any]:
        return {"scaled": True}

    def apply(self, batch: Any, rng: Any, spec: SampleSpec | None, backend: Backend) -> Any:
        def scale(leaf: Leaf, images: Tensor, mask: Any) -> Tensor:
            if not str(images.dtype).endswith("uint8"):
                return images
            if isinstance(images, np.ndarray):
                return np.divide(images, 255, dtype=np.float32)  # In one pass.
            return backend.cast(images, np.float32) / 255

        return self._map_images(scale, batch, spec)


class Patch(ImageTransform):
    """See `rd.distracted`."""

    name, draws, runs_on_devices = "distracted", True, False

    def __init__(
        self,
        leaves: Sequence[Leaf],
        size: int,
        value: Any,
        position: tuple[int, int] | None,
        keys: Names | None,
        axes: Axes,
    ) -> None:
        self._size, self._value, self._axes = whole_number("size", size), value, axes
        self._position = position and [whole_number("position", x, minimum=0) for x in position]
        names = None if keys is None else as_names("keys", keys)
        self.images = _chosen_images(leaves, names)
        self._description = repr((self._size, value, position, names, axes))

    def identity(self) -> dict[str, Any]:
        return {"distracted": self._description}

    def apply(self, batch: Any, rng: Any, spec: SampleSpec | None, backend: Backend) -> Any:
        size, side = nests.num_rows(batch), np.arange(self._size)
        fractions = rng.random((2, size))

        def paint(leaf: Leaf, images: Array, mask: Array | None) -> Array:
            name = nests.path_name(leaf.path[1:]) or "observation"
            planes = np.moveaxis(images, _axes_of(leaf, self._axes), (1, 2))
            room = np.array(planes.shape[1:3]) - self._size
            if (room < (self._position or 0)).any():
                where = f" at {tuple(self._position)}" if self._position else ""
                raise ValueError(
                    f"A patch of {self._size} pixels{where} doesn't fit {name!r}, "
                    f"which is {planes.shape[1]} by {planes.shape[2]}."
                )
            shape = np.shape(self._value) and planes.shape[-1:]
            value = cast(self._value, shape, images.dtype, name)
            if self._position:
                top, left = self._position
                planes[:, top : top + self._size, left : left + self._size] = value
            else:
                ys, xs = (fractions * (room[:, None] + 1)).astype(np.intp)[..., None] + side
                planes[np.arange(size)[:, None, None], ys[:, :, None], xs[:, None, :]] = value
            if mask is not None:
                images[~mask] = 0
            return images

        return self._map_images(paint, batch, spec)


class Shift(ImageTransform):
    """See `rd.random_shift`."""

    name, draws = "random_shift", True

    def __init__(self, leaves: Sequence[Leaf], pad: int, keys: Names | None, axes: Axes) -> None:
        self._pad, self._axes = whole_number("pad", pad, minimum=0), axes
        self.images = _chosen_images(leaves, None if keys is None else as_names("keys", keys))
        for leaf in self.images:
            first, second = sorted(_axes_of(leaf, axes))
            if not (-len(leaf.shape) <= first == second - 1 < -1):
                raise ValueError(
                    f"axes must be two neighbours among those of {leaf.name!r}, {leaf.describe()}, "
                    f"counted from the end: such as (-3, -2) or (-2, -1), not {axes}."
                )

    def identity(self) -> dict[str, Any]:
        return {"random_shift": repr((self._pad, [x.name for x in self.images], self._axes))}

    def apply(
        self,
        batch: Any,
        rng: Any,
        spec: SampleSpec | None,
        backend: Backend,
        stored: Mapping[Leaf, Array] | None = None,
    ) -> Any:
        """For the leaves of `stored`, which has their slabs, the batch has rows and no images."""
        size = nests.num_rows(batch)

        def shift(leaf: Leaf, given: Tensor, mask: Any) -> Tensor:
            drawn = backend.draw(rng, 2 * self._pad + 1, 2 * size)
            offsets, axis = drawn.reshape((size, 2)) - self._pad, min(_axes_of(leaf, self._axes))
            if not stored or leaf not in stored:
                images = given.reshape((size, *_as_planes(given.shape[1:], axis)))
                return backend.shift(images, offsets).reshape(given.shape)
            images = stored[leaf].reshape((len(stored[leaf]), *_as_planes(leaf.shape, axis)))
            rows = given.reshape((size, math.prod(given.shape[1:])))
            return backend.shift(images, offsets, rows).reshape(given.shape + leaf.shape)

        return self._map_images(shift, batch, spec)


def _as_planes(shape: Sequence[int], height_axis: int) -> tuple[int, ...]:
    """(planes, height, width, values of a pixel)."""
    first = len(shape) + height_axis
    return math.prod(shape[:first]), *shape[first : first + 2], math.prod(shape[first + 2 :])


def _axes_of(leaf: Leaf, axes: Axes) -> tuple[int, int]:
    return axes or ((-2, -1) if len(leaf.shape) == 2 else (-3, -2))


def _chosen_images(leaves: Sequence[Leaf], names: Sequence[str] | None) -> list[Leaf]:
    possible = {nests.path_name(x.path[1:]): x for x in leaves if len(x.shape) >= 2}
    for name in names or ():
        if name not in possible:
            raise unknown_name("image", name, possible)
    chosen = (
        [possible[name] for name in names or ()]
        or [x for x in possible.values() if x.is_image]
        or [x for x in possible.values() if len(x.shape) == 3]
    )
    if not chosen:
        raise ValueError("The observation has no image. Name a leaf with keys=.")
    return chosen
