"""Samples into batches: many read at once and cut apart, or parts joined."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rwrl_data.core import nests
from rwrl_data.core.arrays import Array
from rwrl_data.core.nests import Nest
from rwrl_data.views.view import Sample, View


def sample_bytes(view: View[Any]) -> int:
    """The size of a sample; a floor stands for what its index costs."""
    sizes: list[int] = []
    no_samples = view.read(np.empty(0, np.intp))
    nests.map_leaves(lambda x: sizes.append(x.itemsize * math.prod(x.shape[1:])), no_samples)
    return max(sum(sizes), 64)


def read_batches(
    view: View[Sample], indices: Array, batch_size: int, entropy: np.random.SeedSequence
) -> list[Sample]:
    """The samples at `indices` as batches, the last one short."""
    full, short = divmod(len(indices), batch_size)
    found = list(_split(view.draw(indices[: full * batch_size], entropy), full)) if full else []
    return [*found, view.draw(indices[-short:], entropy.spawn(1)[0])] if short else found


def joined(parts: Sequence[Nest]) -> Nest:
    """Batches of one structure as one."""
    first = parts[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if isinstance(first, dict):
        return {key: joined([part[key] for part in parts]) for key in first}
    return nests.rebuilt(first, map(joined, zip(*parts, strict=True)))


def _split(chunk: Nest, parts: int) -> Iterable[Nest]:
    """A batch as `parts` equal ones, without a copy."""
    if parts == 1:
        return [chunk]
    if isinstance(chunk, np.ndarray):
        return chunk.reshape(parts, len(chunk) // parts, *chunk.shape[1:])
    if not chunk:
        return itertools.repeat(chunk, parts)
    if isinstance(chunk, dict):
        values = zip(*(_split(value, parts) for value in chunk.values()), strict=True)
        return [dict(zip(chunk, row, strict=True)) for row in values]
    fields = zip(*(_split(field, parts) for field in chunk), strict=True)
    return list(map(getattr(chunk, "_make", tuple), fields))
