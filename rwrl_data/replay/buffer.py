"""`ReplayBuffer`."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes, episode_store, no_episodes
from rwrl_data.core.samples import Transition
from rwrl_data.formats.dataset import PIECE_BYTES
from rwrl_data.formats.files import PathLike
from rwrl_data.replay.buffer_input import Fitter, fitted_slabs, layout_of
from rwrl_data.replay.collector import ENVIRONMENT
from rwrl_data.replay.ring import Ring
from rwrl_data.replay.saved_buffer import APART, open_buffer, write_buffer
from rwrl_data.store.catalog import TERMINATED, TRUNCATED, Catalog, Ending, RawEpisode
from rwrl_data.store.layout import Closing
from rwrl_data.store.packing import RowWriter
from rwrl_data.store.store import Source
from rwrl_data.support.arguments import flag, whole_number
from rwrl_data.support.arrays import TEXT, blank
from rwrl_data.views.keys import Rng
from rwrl_data.views.steps import transitions


class ReplayBuffer(Source):
    """The newest `capacity` transitions of one stream, each observation stored once.

    It is a source for `transitions` and `windows`, whose views see what is added later.

    Args:
        example_transition: an unbatched `Transition` that gives the shapes and dtypes; it is not
            added. Extras named `x` and `next_x` are stored once too. `Episodes` in its place
            give the spec and the first content.
        capacity: in transitions.

    Attributes:
        metadata: a dict that is saved with the buffer.

    Example:
        >>> step = rd.Transition(np.float32([0]), 0, 1.0, 1.0, np.float32([1]))
        >>> buffer = rd.ReplayBuffer(step, capacity=100)
        >>> buffer.add(step)
        >>> buffer
        ReplayBuffer(1 of 100 transitions)
    """

    _store: Ring

    def __init__(self, example_transition: Transition | Episodes, capacity: int) -> None:
        first = example_transition
        layout = first.layout if isinstance(first, Episodes) else layout_of(first)
        self._store = Ring(layout, whole_number("capacity", capacity))
        self.metadata = dict(first.metadata) if isinstance(first, Episodes) else {}
        self._environment: Any = None
        self._prepare()
        if isinstance(first, Episodes):
            self.extend(first)

    @property
    def capacity(self) -> int:
        """The most transitions that it holds."""
        return self._store.capacity

    def __len__(self) -> int:
        return self.num_transitions

    def __repr__(self) -> str:
        return f"ReplayBuffer({len(self):,} of {self.capacity:,} transitions)"

    def add(self, transition: Transition, *, last: bool = False) -> None:
        """Adds one step. One that doesn't start where the one before led begins a new episode.

        Args:
            transition: like the example. A discount of 0 ends the episode as terminated.
            last: ends the episode as truncated, unless it is terminated.

        Raises:
            ValueError: a leaf is missing, unexpected or doesn't fit. Nothing has then changed.

        Example:
            >>> step = rd.Transition(np.float32([0]), 0, 1.0, 1.0, np.float32([1]))
            >>> buffer = rd.ReplayBuffer(step, capacity=100)
            >>> buffer.add(step, last=True)
            >>> buffer.episodes().endings.tolist()
            ['truncated']
        """
        last = flag("last", last)
        now, following, per_step, reward, discount = self._fitter.fit(transition)
        ring = self._store
        with ring.lock:
            if not self._continues(now):
                ring.begin_episode(0, first_step=0)
                for rows, value in zip(self._observed, now, strict=True):
                    rows[ring.heads[0], ...] = value
            row, closing = ring.step(0)
            for rows, value in zip(self._observed, following, strict=True):
                rows[closing, ...] = value
            for (rows, filler), value in zip(self._stepped, per_step, strict=True):
                rows[row, ...] = value
                rows[closing, ...] = value if filler is None else filler
            pairs = self._rewards_and_discounts
            pairs[row, 0], pairs[row, 1] = reward, discount
            pairs[closing, 0] = pairs[closing, 1] = 0
            if discount == 0 or last:
                ring.end_episodes(0, TERMINATED if discount == 0 else TRUNCATED)

    def extend(self, episodes: Episodes) -> None:
        """Adds every transition of some episodes, with the extras that the buffer stores.

        Args:
            episodes: one that goes on from the unfinished one before it becomes part of that.

        Raises:
            ValueError: a leaf is missing or doesn't fit. Nothing has then changed.

        Example:
            >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
            >>> episodes = rd.Episodes.from_episodes([episode, episode])
            >>> buffer = rd.ReplayBuffer(episodes, capacity=100)
            >>> buffer.extend(episodes)
            >>> len(buffer)
            16
        """
        if not isinstance(episodes, Episodes):
            raise TypeError(f"extend takes Episodes, not a {type(episodes).__name__}.")
        overflows = episodes.num_transitions > self.capacity
        if overflows:  # Episodes that would be evicted at once aren't worth casting.
            ends = episode_store(episodes).transitions.ends
            episodes = episodes[int((ends <= episodes.num_transitions - self.capacity).sum()) :]
        store, ring = episode_store(episodes), self._store
        slabs, catalog = fitted_slabs(store, self.layout), store.catalog
        observed = [self.layout.view(slabs, x) for x in self.layout.leaves if x.per_observation]
        evicted = max(episodes.num_transitions - self.capacity, 0)
        with ring.lock:
            if overflows:
                ring.clear()
            for index in np.flatnonzero(catalog.transition_offsets[1:] > evicted):
                skipped = max(evicted - int(catalog.transition_offsets[index]), 0)
                row = int(catalog.row_offsets[index]) + skipped
                count = int(catalog.transition_counts[index]) - skipped
                if count == 0:
                    continue
                step = int(catalog.first_steps[index]) + skipped
                info = catalog.info[index]
                environment = info.get(ENVIRONMENT) if type(info.get(ENVIRONMENT)) is int else None
                is_same_stream = environment == self._environment and info.get(APART) is not True
                goes_on = is_same_stream and step == ring.next_step(0)
                self._environment = environment
                if not (goes_on and self._continues([rows[row, ...] for rows in observed])):
                    ring.begin_episode(0, step)
                rows = ring.extend(0, count)
                for slab, given in zip(ring.slabs, slabs, strict=True):
                    slab[rows] = given[row : row + count + 1]
                if not catalog.has_final_observation[index]:  # The last row may hold a step.
                    self._writer.close(ring.slabs, rows[-2:-1], rows[-1:], np.ones(1, bool))
                terminated = ring.reward_slab[rows[-2], 1] == 0
                ring.end_episodes(0, TERMINATED if terminated else int(catalog.endings[index]))

    def sample(self, batch_size: int, *, rng: Rng = None) -> Transition:
        """One-step transitions with the stored extras, drawn uniformly with replacement.

        Args:
            batch_size: the number of transitions.
            rng: a NumPy generator or a seed. None draws one.

        Returns:
            A batch, in new arrays. For other samples, use `rd.transitions(buffer, ...).sample`.

        Raises:
            ValueError: the buffer is empty.

        Example:
            >>> step = rd.Transition(np.float32([0]), 0, 1.0, 1.0, np.float32([1]))
            >>> buffer = rd.ReplayBuffer(step, capacity=100)
            >>> buffer.add(step)
            >>> buffer.sample(4).observation.shape
            (4, 1)
        """
        return self._view.sample(batch_size, rng=rng)

    def episodes(self) -> Episodes:
        """A copy of all that is held.

        Returns:
            `Episodes`, the oldest first, with the buffer's `metadata`.

        Example:
            >>> step = rd.Transition(np.float32([0]), 0, 1.0, 1.0, np.float32([1]))
            >>> buffer = rd.ReplayBuffer(step, capacity=100)
            >>> buffer.add(step)
            >>> buffer.episodes().endings.tolist()
            ['unfinished']
        """
        with self._store.lock:
            catalog, _, first_keys = self._store.catalog()
            return Episodes(self._store.copy(catalog, first_keys), self.metadata)

    def clear(self) -> None:
        """Forgets all steps.

        Example:
            >>> step = rd.Transition(np.float32([0]), 0, 1.0, 1.0, np.float32([1]))
            >>> buffer = rd.ReplayBuffer(step, capacity=100)
            >>> buffer.add(step)
            >>> buffer.clear()
            >>> len(buffer)
            0
        """
        with self._store.lock:
            self._store.clear()

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes a folder of shards, whole or not at all. A long episode is cut into pieces.

        Args:
            path: a folder, or the fsspec URL of one. An earlier buffer there is replaced.
            overwrite: also replace any other dataset.

        Raises:
            FileExistsError: another dataset is there, and `overwrite` is off.

        Example:
            >>> step = rd.Transition(np.float32([0]), 0, 1.0, 1.0, np.float32([1]))
            >>> buffer = rd.ReplayBuffer(step, capacity=100)
            >>> buffer.add(step)
            >>> buffer.save("buffer")
        """
        with self._store.lock:
            write_buffer(self._pieces(), self.layout, self.metadata, self.capacity, path, overwrite)

    @classmethod
    def load(cls, path: PathLike) -> "ReplayBuffer":
        """Reads what `save` wrote.

        Args:
            path: its folder.

        Returns:
            The buffer as it was. An episode that was under way can go on.

        Raises:
            DataError: the folder is damaged, or holds a dataset that is no buffer.

        Example:
            >>> step = rd.Transition(np.float32([0]), 0, 1.0, 1.0, np.float32([1]))
            >>> buffer = rd.ReplayBuffer(step, capacity=100)
            >>> buffer.save("buffer")
            >>> rd.ReplayBuffer.load("buffer").capacity
            100
        """
        dataset, metadata, capacity = open_buffer(path)
        buffer = cls(no_episodes(dataset.layout), capacity)
        buffer.metadata = metadata
        for piece in dataset.pieces():
            buffer.extend(piece)
        return buffer

    def __copy__(self) -> "ReplayBuffer":
        return copy.deepcopy(self)  # Two buffers on the same rows would ruin each other.

    def __getstate__(self) -> dict[str, Any]:
        # For a DataLoader's workers. A copied view of a slab would no longer be one.
        return {name: vars(self)[name] for name in ("_store", "metadata", "_environment")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    def _prepare(self) -> None:
        layout, ring = self.layout, self._store
        self._fitter, self._writer = Fitter(layout), RowWriter(layout)
        # On a bare source: a reference back to the buffer would keep its memory until a collection.
        self._view = transitions(Source(ring), extras=self._fitter.extra_names)
        self._observed = [ring.leaf(leaf) for leaf in self._fitter.observed]
        self._stepped = [
            (ring.leaf(leaf), None if leaf.closing is Closing.REPEATED else blank(leaf.dtype))
            for leaf in self._fitter.stepped
        ]
        self._rewards_and_discounts = ring.reward_slab

    def _continues(self, values: Sequence[Any]) -> bool:
        """Whether the newest episode is open, and has led to these observations."""
        if not self._store.is_open.item(0):
            return False
        head = self._store.heads.item(0)
        for rows, value in zip(self._observed, values, strict=True):
            held = rows[head, ...]
            # Equal bytes settle it quickly, and count NaN as equal to itself.
            if (held.dtype == TEXT or held.tobytes() != value.tobytes()) and not np.all(
                held == value
            ):
                return False
        return True

    def _pieces(self) -> Iterator[RawEpisode]:
        """A long episode comes in pieces, which fit a record, and which `extend` joins again."""
        ring, most = self._store, max(PIECE_BYTES // self.layout.row_bytes, 1)
        transition = 0
        for entry in ring.catalog()[0].entries():
            info = {ENVIRONMENT: self._environment, APART: True}
            while entry.length:
                count = min(entry.length, most)
                # A discount of 0 at a piece's end would read as a termination.
                while count < entry.length and not self._view[transition + count - 1].discount:
                    count += 1
                ending = entry.ending if count == entry.length else Ending.UNFINISHED
                piece = entry._replace(length=count, ending=ending, info=info)
                yield ring.copy(Catalog.of([piece]), ring.keys(np.array([transition]))).episode(0)
                info = {**info, APART: False}
                entry = entry._replace(
                    length=entry.length - count, first_step=entry.first_step + count
                )
                transition += count
