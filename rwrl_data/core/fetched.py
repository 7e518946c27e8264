"""A batch that can pass for a list of its samples."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from rwrl_data.core import nests


class Fetched(Sequence[Any]):
    """PyTorch's default `collate_fn` wants single samples; `to_torch` takes `batch` as it is."""

    def __init__(self, batch: Any, size: int) -> None:
        self.batch, self._size = batch, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, key: Any) -> Any:
        return self._samples[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._samples)

    @functools.cached_property
    def _samples(self) -> list[Any]:
        return [nests.map_leaves(operator.itemgetter(i), self.batch) for i in range(self._size)]
