"""Measuring a dataset on workers, with the same last bits as in one process.

Sums go by the pieces of `Reader.pieces`, and where those end depends on all earlier episodes. So a
first pass counts the episodes' rows. In the second, each worker measures a run of whole pieces.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rwrl_data.core.episodes import episode_store
from rwrl_data.core.statistics import CHUNK_VALUES, RunningStatistics
from rwrl_data.formats import reader as readers
from rwrl_data.formats.passes.parts import Part, PartSize, cut_by_size
from rwrl_data.formats.passes.running import Outcome, PartJob, Pass, Remarks
from rwrl_data.formats.reader import Reader
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Leaf
from rwrl_data.store.packing import Packer
from rwrl_data.support.arrays import Array, offsets
from rwrl_data.support.workers import Workers, is_here

# Small, since a run is read from the start of the part in which it begins.
_PART_SIZE = PartSize(most=2**27)
_WANTED_RUNS, _MOST_PIECES_A_RUN = 128, 16


def add_piece(store: EpisodeStore, found: Mapping[Leaf, RunningStatistics]) -> None:
    for leaf, running in found.items():
        running.add_piece(functools.partial(store.values_of, leaf, CHUNK_VALUES))


class _Counts(NamedTuple):
    """Where each part begins among the episodes, and each episode among the rows; then the ends."""

    parts: Array
    steps: Array
    observations: Array

    def rows_before(self, leaf: Leaf, episode: int) -> int:
        return int((self.observations if leaf.per_observation else self.steps)[episode])


class Pieces:
    """Those of `reader.pieces(row_bytes)`."""

    def __init__(self, reader: Reader, row_bytes: int, workers: Workers) -> None:
        self._reader, self._row_bytes = reader, row_bytes
        is_alone = is_here(workers) or reader.request.arrays is not None
        self._parts = [Part()] if is_alone else cut_by_size(reader, _PART_SIZE)
        self._workers = workers if self._parts[1:] else None

    def num_rows(self, leaf: Leaf) -> int:
        return self._counts.rows_before(leaf, -1)

    def measure(self, found: Mapping[Leaf, RunningStatistics]) -> None:
        # Thinning a sample draws random numbers too, and a worker can't foresee how many.
        if self._parts[1:] and all(
            x.has_room_for(self.num_rows(leaf)) for leaf, x in found.items()
        ):
            self._measure_on_workers(found)
            return
        for piece in self._reader.pieces(self._row_bytes):
            add_piece(episode_store(piece), found)

    @functools.cached_property
    def _counts(self) -> _Counts:
        job = Pass[Array](self._reader, self._parts, self._workers, "Counting")
        counted = list(job.results(_count_rows))
        sizes = np.array([len(rows) for rows in counted])
        return _Counts(offsets(sizes), *map(offsets, np.concatenate(counted).T))

    def _measure_on_workers(self, found: Mapping[Leaf, RunningStatistics]) -> None:
        counts, rows = self._counts, max(1, readers.PIECE_BYTES // self._row_bytes)
        bounds = [0, *_ends_of_pieces(np.diff(counts.steps).tolist(), rows)]
        each = min(len(bounds) // _WANTED_RUNS + 1, _MOST_PIECES_A_RUN)
        parts, jobs = [], list[PartJob]()
        for run in (bounds[at : at + each + 1] for at in range(0, len(bounds) - 1, each)):
            first, last = counts.parts.searchsorted([run[0], run[-1] - 1], "right") - 1
            parts.append(_joined(self._parts[first : last + 1]))
            empty = {x: found[x].continued_after(counts.rows_before(x, run[0])) for x in found}
            own = [episode - int(counts.parts[first]) for episode in run]
            jobs.append(functools.partial(_measure_run, empty, own, rows))
        job = Pass[list[dict[Leaf, RunningStatistics]]](
            self._reader, parts, self._workers, "Measuring"
        )
        for piece in itertools.chain.from_iterable(job.resumed(jobs.__getitem__, {})):
            for leaf, running in found.items():
                running.include(piece[leaf])
        for leaf, running in found.items():
            running.skip_draws(self.num_rows(leaf))


def _count_rows(part: Reader, _: int) -> Array:
    """Each episode's steps and observations."""
    rows = [(x.length, x.length + x.has_final_observation) for _, x in part.raw_episodes()]
    return np.array(rows, np.int64).reshape(-1, 2)


def _ends_of_pieces(lengths: Sequence[int], most_rows: int) -> Iterator[int]:
    """By the rule of `Reader.pieces`."""
    rows = 0
    for episode, length in enumerate(lengths):
        if rows and rows + length >= most_rows:
            yield episode
            rows = 0
        rows += length + 1
    if rows:
        yield len(lengths)


def _joined(parts: Sequence[Part]) -> Part:
    first, last = parts[0].units, parts[-1].units
    if first is not None and last is not None:
        return Part(units=range(first.start, last.stop))
    return Part(numbers=np.concatenate([x.numbers for x in parts if x.numbers is not None]))


def _measure_run(
    empty: Mapping[Leaf, Callable[[], RunningStatistics]],
    bounds: Sequence[int],
    rows: int,
    part: Reader,
    remarks: Remarks,
) -> Outcome:
    """The figures of each piece, which lie between these episodes of the part."""
    episodes, pieces = itertools.islice(part.raw_episodes(), bounds[0], None), []
    for start, stop in itertools.pairwise(bounds):
        packer = Packer(part.layout, rows)
        for leaves, entry in itertools.islice(episodes, stop - start):
            packer.append(leaves, entry)
        pieces.append({leaf: make() for leaf, make in empty.items()})
        add_piece(packer.finish(), pieces[-1])
    return Outcome(pieces, remarks())
