"""Chunks: several batches that are read at once, to spread Python's cost, and then cut apart."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rwrl_data.support import nests
from rwrl_data.support.arrays import Array
from rwrl_data.support.nests import Nest
from rwrl_data.views.view import Sample, View, checked_draw, example_batch


def sample_bytes(view: View[Any]) -> int:
    """The size of a sample; a floor stands for what its index costs."""
    leaves = nests.leaves_in(example_batch(view))
    return max(sum(x.itemsize * math.prod(x.shape[1:]) for x in leaves), 64)


def read_batches(
    view: View[Sample], indices: Array, batch_size: int, entropy: np.random.SeedSequence
) -> Iterator[Sample]:
    """The samples at `indices` as batches, the last one short. They are read now, and cut later."""
    full, short = divmod(len(indices), batch_size)
    found = _split(checked_draw(view, indices[: full * batch_size], entropy), full) if full else []
    if short:
        return itertools.chain(found, [checked_draw(view, indices[-short:], entropy.spawn(1)[0])])
    return iter(found)


def concatenated(parts: Sequence[Nest]) -> Nest:
    """Batches of one structure as one."""
    first = parts[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if isinstance(first, dict):
        return {key: concatenated([part[key] for part in parts]) for key in first}
    return nests.rebuilt(first, map(concatenated, zip(*parts, strict=True)))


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
        return map(dict, map(zip, itertools.repeat(list(chunk)), values))
    fields = zip(*(_split(field, parts) for field in chunk), strict=True)
    return map(tuple.__new__, itertools.repeat(type(chunk)), fields)
