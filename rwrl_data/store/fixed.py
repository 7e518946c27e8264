"""Stores whose content never changes. Each episode is a run of consecutive rows."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rwrl_data.files.frames.frames import decode
from rwrl_data.store import kernel
from rwrl_data.store.allocation import allocate
from rwrl_data.store.backend import Backend, Runs, Tensor, aligned
from rwrl_data.store.catalog import UNFINISHED, Catalog, RawEpisode
from rwrl_data.store.layout import Layout, Leaf
from rwrl_data.store.store import Positions, Room, Store
from rwrl_data.support.arrays import Array, ranges, read_only
from rwrl_data.support.fingerprint import Pieces, fingerprint
from rwrl_data.support.memory import check_pixels_fit
from rwrl_data.support.recycling import recycled_empty

_DIGESTED_BYTES, _DECODED_BYTES = 2**20, 2**27
_SUMS_KEPT = 16  # Each costs four bytes a value.

_Fixed = TypeVar("_Fixed", bound="FixedStore")


class EpisodeIndex(NamedTuple):
    """A value for each episode: int64, but for the booleans of `ended`."""

    first_rows: Tensor
    lengths: Tensor
    transition_counts: Tensor
    observation_counts: Tensor
    first_steps: Tensor
    ended: Tensor
    numbers: Tensor  # What the extra `episode_index` gives.


class FixedStore(Store):
    """Episodes in the arrays of any backend. A transition's key is its number, from 0."""

    def __init__(
        self, backend: Backend, layout: Layout, slabs: Sequence[Tensor], index: EpisodeIndex
    ) -> None:
        self.backend, self.layout, self.slabs = backend, layout, tuple(slabs)
        self._number_transitions(index)

    def _number_transitions(self, index: EpisodeIndex) -> None:
        self.index, self._run_lengths = index, index.transition_counts
        self.transitions = Runs.of(self.backend, index.transition_counts, index.first_rows)
        self.last_rows = index.first_rows + index.transition_counts  # Each last next observation.
        # By leaf and γ. It is replaced, never changed.
        self._sums: dict[tuple[Leaf, float], tuple[Tensor, Tensor]] = {}

    @functools.cached_property
    def num_transitions(self) -> int:
        return int(self.transition_counts.sum())

    @property
    def transition_counts(self) -> Tensor:
        return self._run_lengths

    def with_every_step(self: _Fixed) -> _Fixed:
        store = self._uncounted_copy()
        store._number_transitions(self.index._replace(transition_counts=self.index.lengths))
        return store

    def with_every_row(self: _Fixed, across_episodes: bool) -> _Fixed:
        store, rows = self._uncounted_copy(), self.index.transition_counts + 1
        store.transitions = Runs.of(self.backend, rows, self.index.first_rows)
        store._run_lengths = rows.sum(keepdims=True) if across_episodes else rows
        return store

    def _uncounted_copy(self: _Fixed) -> _Fixed:
        store = object.__new__(type(self))
        vars(store).update(vars(self))
        vars(store).pop("num_transitions", None)
        return store

    def room(self, keys: Array) -> Room:
        runs, before = self.backend.locate(Runs.of(self.backend, self._run_lengths), keys)
        return Room(before, self._run_lengths[runs] - before)

    def positions(self, keys: Tensor) -> Positions:
        return _FixedPositions(self, *self.backend.locate(self.transitions, keys))

    def positions_in(self, episodes: Tensor, steps: Tensor) -> Positions:
        """Positions by episode and step. Unlike keys, these can name a closing row too."""
        return _FixedPositions(
            self, episodes, self.backend.take(self.index.first_rows, episodes) + steps
        )

    def sums_by_step(self, leaf: Leaf, gamma: float) -> tuple[Tensor, Tensor]:
        """Every step's `Positions.sums_to_go`, and the index there at which each episode stops."""
        if (found := self._sums.get((leaf, gamma))) is None:
            backend, index = self.backend, self.index
            sums = backend.discounted_sums(
                self.columns(leaf), index.first_rows, index.lengths, gamma
            )
            found = sums, backend.cumsum(index.lengths)
            kept = _SUMS_KEPT + len(self.layout.leaves)  # One view may need every leaf's.
            self._sums = dict([*self._sums.items(), ((leaf, gamma), found)][-kept:])
        return found

    def moved(
        self, backend: Backend, move: Callable[[Tensor], Tensor], slabs: Container[int]
    ) -> "FixedStore":
        """A copy with `move` applied to each array. It keeps only the slabs with these numbers."""
        store = FixedStore.__new__(FixedStore)
        store.backend, store.layout = backend, self.layout
        store.slabs = tuple(move(x) if n in slabs else None for n, x in enumerate(self.slabs))
        store.index, store.last_rows = EpisodeIndex(*map(move, self.index)), move(self.last_rows)
        store.transitions = self.transitions.moved(move)
        store.num_transitions = self.num_transitions
        store._sums = {x: (move(sums), move(ends)) for x, (sums, ends) in self._sums.items()}
        return store


class _FixedPositions(Positions):
    def __init__(self, store: FixedStore, episodes: Tensor, rows: Tensor) -> None:
        self._store, self._episodes, self.rows = store, episodes, rows

    def rows_at(self, offsets: Tensor) -> Tensor:
        return aligned(self.rows, offsets) + offsets

    @property
    def before(self) -> Tensor:
        return self.rows - self._look_up(self._store.index.first_rows)

    @property
    def left(self) -> Tensor:
        return self._look_up(self._store.last_rows) - self.rows

    @property
    def observations_ahead(self) -> Tensor:
        return self._look_up(self._store.index.observation_counts) - 1 - self.before

    @property
    def timestep(self) -> Tensor:
        return self._look_up(self._store.index.first_steps) + self.before

    @property
    def episode_index(self) -> Tensor:
        return self._look_up(self._store.index.numbers)

    @property
    def episode_ended(self) -> Tensor:
        return self._look_up(self._store.index.ended)

    def sums_to_go(self, leaf: Leaf, offsets: Tensor, gamma: float) -> Tensor:
        backend, (sums, ends) = self._store.backend, self._store.sums_by_step(leaf, gamma)
        ends = self._look_up(ends)
        here = ends - self._look_up(self._store.index.lengths) + self.before
        wanted = aligned(here, offsets) + offsets
        # A closing row has no sum of its own. The plan masks what it is given there.
        return backend.take(sums, backend.minimum(wanted, aligned(ends - 1, offsets)))

    def _look_up(self, by_episode: Tensor) -> Tensor:
        return self._store.backend.take(by_episode, self._episodes)


class EpisodeStore(FixedStore):
    """Episodes in NumPy arrays, with a catalog. A selection shares the slabs of the whole.

    Args:
        first_rows: by default the episodes fill the slabs, one after the other.
        numbers: for a stream's block, the episodes' numbers in the dataset. What is made from the
            block keeps them. Any other store numbers its episodes from 0.
    """

    is_shared = False  # True if holding on to the slabs costs the process no memory.

    def __init__(
        self,
        layout: Layout,
        slabs: Sequence[Array],
        catalog: Catalog,
        first_rows: Array | None = None,
        numbers: Array | None = None,
    ) -> None:
        index = EpisodeIndex(
            first_rows=catalog.row_offsets[:-1] if first_rows is None else first_rows,
            lengths=catalog.lengths,
            transition_counts=catalog.transition_counts,
            observation_counts=catalog.row_counts(per_observation=True),
            first_steps=catalog.first_steps,
            ended=catalog.endings != UNFINISHED,
            numbers=np.arange(len(catalog)) if numbers is None else numbers,
        )
        super().__init__(kernel.host, layout, slabs, index)
        self.catalog, self.numbers = catalog, numbers
        self._fingerprint: str | None = None

    @classmethod
    def empty(cls, layout: Layout) -> "EpisodeStore":
        return cls(layout, allocate(layout, 0), Catalog.of([], dict.fromkeys(layout.encoded, ())))

    @staticmethod
    def copied_from(store: Store, rows: Array, catalog: Catalog) -> "EpisodeStore":
        """A new store of the episodes in `catalog`, whose `rows` are copied from `store`."""
        slabs = allocate(store.layout, len(rows))
        for slab, own in zip(store.slabs, slabs, strict=True):
            slab.take(rows, axis=0, out=own, mode="clip")  # Any other mode copies twice.
        return EpisodeStore(store.layout, slabs, catalog)

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the selected rows, and nothing that can be derived from them.
        return EpisodeStore, (self.layout, self.compact_slabs(), self.catalog, None, self.numbers)

    @property
    def num_rows(self) -> int:
        return int(self.catalog.row_offsets[-1])

    def select(self, episodes: Array) -> "EpisodeStore":
        """These episodes, without a copy of their rows."""
        catalog, first_rows = self.catalog.take(episodes), self.index.first_rows[episodes]
        numbers = None if self.numbers is None else self.numbers[episodes]
        return EpisodeStore(self.layout, self.slabs, catalog, first_rows, numbers)

    def numbered(self, numbers: Array | None) -> "EpisodeStore":
        if numbers is None:
            return self
        return EpisodeStore(self.layout, self.slabs, self.catalog, self.index.first_rows, numbers)

    def copy(self) -> "EpisodeStore":
        """A copy of a selection, which lets the slabs of the whole be freed."""
        return self.copied_from(self, self._all_rows(), self.catalog).numbered(self.numbers)

    def compact_slabs(self) -> tuple[Array, ...]:
        """Slabs with just these episodes' rows, in order. They are a copy only if need be."""
        shifts = self.index.first_rows - self.catalog.row_offsets[:-1]
        first = int(shifts[0]) if len(shifts) else 0
        if (shifts != first).any():
            return self.copy().slabs
        return tuple(slab[first : first + self.num_rows] for slab in self.slabs)

    @property
    def nbytes(self) -> int:
        held = sum(frames.nbytes for column in self.catalog.frames.values() for frames in column)
        return self.num_rows * self.layout.row_bytes + held

    def leaf(self, leaf: Leaf) -> Array:
        return self._leaves[leaf]

    def values_at(self, leaf: Leaf, rows: Array) -> Array:
        """A copy of some rows of any leaf, decoded."""
        if leaf.path in self.layout.encoded:
            return self.pixels_at([(leaf, rows)])[0]
        return self.leaf(leaf)[rows]

    def pixels_at(self, wanted: Sequence[tuple[Leaf, Array]]) -> list[Array]:
        """Decodes these rows of these encoded leaves, all at once. A row of -1 gives zeros."""
        results, requests = [], []
        episodes, first_rows = self._episodes_by_row
        for leaf, rows in wanted:
            flat, column = rows.reshape(-1), self.catalog.frames[leaf.path]
            pixels = recycled_empty((len(flat), *leaf.shape), leaf.dtype)
            at = first_rows.searchsorted(flat, "right") - 1
            # A closing row without a final observation has the one before it.
            steps = np.minimum(
                flat - first_rows[at], self.index.observation_counts[episodes[at]] - 1
            )
            for episode, step, output in zip(
                episodes[at].tolist(), steps.tolist(), pixels, strict=True
            ):
                if step < 0:
                    output[...] = 0
                else:
                    requests.append((column[episode], step, output))
            results.append(pixels.reshape(*rows.shape, *leaf.shape))
        decode(requests)
        return results

    def decoded(self, leaves: Iterable[Leaf]) -> "EpisodeStore":
        """The episodes with these leaves in slabs. It is a copy only if one of them is encoded."""
        encoded, rows = dict(self.layout.encoded), self._all_rows()
        if not [leaf for leaf in leaves if encoded.pop(leaf.path, None)]:
            return self
        layout = Layout(self.layout.leaves, encoded)
        remedy = "Load them with a smaller image_size= or fewer keys=, or select fewer episodes."
        check_pixels_fit(len(rows) * layout.row_bytes, "These episodes", remedy)
        slabs = allocate(layout, len(rows))
        for leaf in layout.packed:
            own, size = layout.view(slabs, leaf), _rows_decoded_together(leaf)
            for start in range(0, len(rows), size):
                own[start : start + size] = self.values_at(leaf, rows[start : start + size])
        frames = {path: self.catalog.frames[path] for path in encoded}
        catalog = dataclasses.replace(self.catalog, frames=frames)
        return EpisodeStore(layout, slabs, catalog, None, self.numbers)

    def rows_with(self, leaf: Leaf) -> Array:
        """The rows in which a leaf holds data, which leaves out most closing rows."""
        return ranges(self.index.first_rows, self.catalog.row_counts(leaf.per_observation))

    def values_of(self, leaf: Leaf, at_once: int) -> Iterator[Array]:
        """The leaf's data, in copies of about `at_once` values each."""
        rows, size = self.rows_with(leaf), max(1, at_once // max(1, leaf.width))
        together = size * (
            _rows_decoded_together(leaf) // size + 1 if leaf.path in self.layout.encoded else 1
        )
        for start in range(0, len(rows), together):
            values = self.values_at(leaf, rows[start : start + together])
            yield from (values[at : at + size] for at in range(0, len(values), size))

    def episode(self, number: int) -> RawEpisode:
        start = int(self.index.first_rows[number])
        return episode_in(self._leaves, start, self.catalog, number)

    def returns(self, gamma: float) -> Array:
        index = self.index
        return self.backend.discounted_totals(
            self.reward_slab, index.first_rows, index.lengths, gamma
        )

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            self._fingerprint = digest_of(self.layout, self.catalog, self._in_pieces)
        return self._fingerprint

    @functools.cached_property
    def _leaves(self) -> dict[Leaf, Array]:
        return {x: read_only(self.layout.view(self.slabs, x)) for x in self.layout.packed}

    @functools.cached_property
    def _episodes_by_row(self) -> tuple[Array, Array]:
        """The episodes in the order in which they lie in the slabs, and their first rows."""
        episodes = np.argsort(self.index.first_rows, kind="stable")
        return episodes, self.index.first_rows[episodes]

    def _all_rows(self) -> Array:
        return ranges(self.index.first_rows, self.catalog.lengths + 1)

    def _in_pieces(self, group: Sequence[int]) -> Pieces:
        """The episodes' rows of these slabs, side by side."""
        slabs = [self.slabs[number] for number in group]

        def pieces() -> Iterator[Array]:
            rows, size = self._all_rows(), _DIGESTED_BYTES // self.layout.row_bytes + 1
            for start in range(0, len(rows), size):
                parts = [slab.take(rows[start : start + size], axis=0) for slab in slabs]
                yield self.backend.concatenate(parts)

        shape = self.num_rows, sum(slab.shape[1] for slab in slabs)
        return Pieces(slabs[0].dtype, shape, pieces())


def _rows_decoded_together(leaf: Leaf) -> int:
    """Enough that the frames of a video share their decoding."""
    return max(_DECODED_BYTES // max(leaf.nbytes, 1), 1)


def episode_in(rows: Mapping[Leaf, Array], start: int, catalog: Catalog, number: int) -> RawEpisode:
    """The episode that starts at this row of each leaf, without a copy."""
    entry = catalog.entry(number)
    stop = start + entry.length
    leaves = {
        leaf.path: values[start : stop + (leaf.per_observation and entry.has_final_observation)]
        for leaf, values in rows.items()
    }
    return {**leaves, **{path: column[number] for path, column in catalog.frames.items()}}, entry


def digest_of(layout: Layout, catalog: Catalog, rows_of: Callable[[Sequence[int]], Pieces]) -> str:
    """The fingerprint of episodes. `rows_of` gives their rows in a group of slabs."""
    leaves = [(leaf.path, leaf.describe()) for leaf in layout.leaves]
    columns = catalog.lengths, catalog.endings, catalog.first_steps, catalog.transition_counts
    frames = (x.signature() for path in layout.encoded for x in catalog.frames[path])
    return fingerprint(leaves, [*columns, *map(rows_of, layout.digested_slabs()), *frames])
