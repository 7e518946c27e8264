"""How fast this machine reads a dataset."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from rwrl_data.datasets.dataset import Dataset, reader_of
from rwrl_data.loading.batches import batches
from rwrl_data.loading.stream import stream
from rwrl_data.support.arguments import real_number, whole_number
from rwrl_data.support.arrays import TEXT
from rwrl_data.views.steps import transitions


class Timing(NamedTuple):
    way: str
    seconds_to_first: float
    transitions_per_second: float


def time_batches(
    way: str, make: Callable[[], Iterable[Any]], batch_size: int, seconds: float
) -> Timing:
    """Times an endless source: until its first batch, and then for `seconds`."""
    began = time.perf_counter()
    iterator = iter(make())
    next(iterator)
    first, count = time.perf_counter(), 0
    while True:
        next(iterator)
        count += 1
        if (elapsed := time.perf_counter() - first) >= seconds:
            return Timing(way, first - began, count * batch_size / elapsed)


def time_dataset(
    dataset: Dataset, *, batch_size: int, seconds: float, tensorflow: bool
) -> Iterator[Timing]:
    """Times each way of reading, one after the other. It holds the dataset in memory."""
    batch_size, seconds = whole_number("batch_size", batch_size), real_number("seconds", seconds)
    began = time.perf_counter()
    episodes = reader_of(dataset).load()
    elapsed = time.perf_counter() - began
    yield Timing("rd.load", elapsed, episodes.num_transitions / elapsed)

    ways: dict[str, Callable[[bool], Iterable[Any]]] = {
        "rd.batches": lambda flat: batches(transitions(episodes, flat=flat), batch_size),
        "rd.stream": lambda flat: stream(dataset, batch_size, flat=flat),
    }
    if tensorflow:
        from rwrl_data.pipelines.tfdata.datasets import tf_dataset

        ways["rd.tf_dataset"] = lambda flat: tf_dataset(dataset, batch_size, flat=flat)
    has_text = any(leaf.dtype == TEXT for leaf in episodes.layout.under("observation"))
    for name, make in ways.items():
        for flat in (False,) if has_text else (False, True):
            way = f"{name}, {'flat' if flat else 'nested'}"
            yield time_batches(way, functools.partial(make, flat), batch_size, seconds)
