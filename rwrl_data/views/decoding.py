"""The step after the gather: a batch's row numbers of encoded leaves become their pixels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rwrl_data.store.backend import Backend, Tensor
from rwrl_data.store.layout import Leaf
from rwrl_data.support import nests
from rwrl_data.support.nests import Nest
from rwrl_data.transforms.transform import SampleSpec

PixelsAt = Callable[[Sequence[tuple[Leaf, Tensor]]], Sequence[Tensor]]


def decode_batch(
    batch: Any, spec: SampleSpec, encoded: Sequence[Leaf], pixels_at: PixelsAt, backend: Backend
) -> Any:
    """Asks for all frames at once, so that one that comes twice is decoded once."""
    wanted: list[tuple[Leaf, Tensor]] = []

    def note_rows(observation: Nest, mask: Any) -> None:
        leaves = nests.flatten(observation, ("observation",))
        wanted.extend((leaf, leaves[leaf.path]) for leaf in encoded)

    spec.map_observations(note_rows, batch)
    pixels = iter(pixels_at(wanted))

    def with_pixels(observation: Nest, mask: Any) -> Nest:
        leaves = nests.flatten(observation, ("observation",))
        leaves |= {leaf.path: next(pixels) for leaf in encoded}
        if not spec.flat:
            return nests.unflatten((path[1:], values) for path, values in leaves.items())
        flat = backend.concatenate([_flat(backend, leaves[x.path], x) for x in spec.leaves])
        return backend.merge_last_axes(flat) if spec.history else flat

    return spec.map_observations(with_pixels, batch)


def _flat(backend: Backend, values: Tensor, leaf: Leaf) -> Tensor:
    values = backend.cast(values, np.float32)[..., None]
    for _ in leaf.shape:
        values = backend.merge_last_axes(values)
    return values
