"""`ReplayBuffer`."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.arguments import whole_number
from rwrl_data.core.arrays import TEXT, Array, blank
from rwrl_data.core.catalog import TERMINATED, TRUNCATED, Catalog
from rwrl_data.core.episode import Ending
from rwrl_data.core.episodes import Episodes, no_episodes
from rwrl_data.core.layout import DISCOUNT, REWARD
from rwrl_data.core.packing import RawEpisode
from rwrl_data.core.samples import Transition
from rwrl_data.formats.dataset import PIECE_BYTES
from rwrl_data.formats.files import PathLike
from rwrl_data.replay.buffer_input import Fitter, fitted_blocks, layout_of
from rwrl_data.replay.collector import ENVIRONMENT
from rwrl_data.replay.ring import Ring
from rwrl_data.replay.saved_buffer import APART, open_buffer, write_buffer
from rwrl_data.views.transitions import transitions
from rwrl_data.views.view import Rng


class ReplayBuffer(Ring):
    """The newest `capacity` transitions of one stream, each observation stored once.

    It is a source for `transitions` and `windows`, whose views see what is added later.

    Args:
        example_transition: an unbatched `Transition` that gives the shapes and dtypes; it is not
            added. Extras named `x` and `next_x` are stored once too. `Episodes` in its place
            give the spec and the first content.
        capacity: in transitions.
    """

    def __init__(self, example_transition: Transition | Episodes, capacity: int) -> None:
        first = example_transition
        layout = first.layout if isinstance(first, Episodes) else layout_of(first)
        super().__init__(layout, whole_number("capacity", capacity))
        self.metadata = dict(first.metadata) if isinstance(first, Episodes) else {}
        self._environment: Any = None
        self._prepare()
        if isinstance(first, Episodes):
            self.extend(first)

    def __len__(self) -> int:
        return self.num_transitions

    def __repr__(self) -> str:
        return f"ReplayBuffer({len(self):,} of {self.capacity:,} transitions)"

    def add(self, transition: Transition, *, last: bool = False) -> None:
        """Adds one step. If it is refused, nothing changes.

        A discount of 0 ends the episode as terminated, and otherwise `last` ends it as truncated.
        A step that doesn't start where the one before led begins a new episode.
        """
        now, following, per_step, reward, discount = self._fitter.fit(transition)
        if not (self._is_open and self._continues(now)):
            self._begin_episode(first_step=0)
            for rows, value in zip(self._observed, now, strict=True):
                rows[self._closing_row, ...] = value
        row = self._closing_row
        self._advance(1)
        closing = self._closing_row
        for rows, value in zip(self._observed, following, strict=True):
            rows[closing, ...] = value
        for (rows, filler), value in zip(self._stepped, per_step, strict=True):
            rows[row, ...] = value
            rows[closing, ...] = value if filler is None else filler
        rewards, discounts = self._rewards, self._discounts
        rewards[row], discounts[row], rewards[closing], discounts[closing] = reward, discount, 0, 0
        if discount == 0 or last:
            self._end_episode(TERMINATED if discount == 0 else TRUNCATED)

    def extend(self, episodes: Episodes) -> None:
        """Adds every transition of `episodes`, with the extras that the buffer stores.

        An episode is joined to the one before if that is unfinished, and it goes on from there.
        """
        if not isinstance(episodes, Episodes):
            raise TypeError(f"extend takes Episodes, not a {type(episodes).__name__}.")
        overflows = episodes.num_transitions > self.capacity
        if overflows:  # Episodes that would be evicted at once aren't worth casting.
            ends = episodes.catalog.transition_offsets[1:]
            episodes = episodes[int((ends <= episodes.num_transitions - self.capacity).sum()) :]
        blocks, catalog = fitted_blocks(episodes, self.layout), episodes.catalog
        observed = [self.layout.view(blocks, x) for x in self.layout.leaves if x.per_observation]
        evicted = max(episodes.num_transitions - self.capacity, 0)
        if overflows:
            self.clear()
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
            goes_on = self._is_open and is_same_stream and step == self._next_step()
            self._environment = environment
            if not (goes_on and self._continues([rows[row, ...] for rows in observed])):
                self._begin_episode(step)
            self._write_run([block[row : row + count + 1] for block in blocks])
            terminated = self._discounts[self._closing_row - 1] == 0
            self._end_episode(TERMINATED if terminated else int(catalog.endings[index]))

    def sample(self, batch_size: int, *, rng: Rng = None) -> Transition:
        """One-step transitions with the stored extras, drawn uniformly with replacement."""
        return self._view.sample(batch_size, rng=self._rng if rng is None else rng)

    def episodes(self) -> Episodes:
        """A copy of all that is held, oldest first, with the buffer's `metadata`."""
        held = self._copy(0, self._catalog())
        held.metadata = dict(self.metadata)
        return held

    def clear(self) -> None:
        self._forget()

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes a folder of shards, whole or not at all. A long episode is cut into pieces.

        An earlier buffer there is replaced; any other dataset only with `overwrite`.
        """
        write_buffer(self._pieces(), self.layout, self.metadata, self.capacity, path, overwrite)

    @classmethod
    def load(cls, path: PathLike) -> "ReplayBuffer":
        """The buffer as it was saved; an episode that was under way can go on."""
        dataset, metadata, capacity = open_buffer(path)
        buffer = cls(no_episodes(dataset.layout), capacity)
        buffer.metadata = metadata
        for piece in dataset.pieces():
            buffer.extend(piece)
        return buffer

    def __copy__(self) -> "ReplayBuffer":
        return copy.deepcopy(self)  # Two buffers on the same rows would ruin each other.

    def __getstate__(self) -> dict[str, Any]:
        # For a DataLoader's workers. A copied view of a block would no longer be one.
        derived = ("_observed", "_stepped", "_rewards", "_discounts", "_view", "_fitter")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.blocks = [np.require(block, requirements=["O", "W"]) for block in self.blocks]
        self._prepare()

    def _prepare(self) -> None:
        self._fitter, self._rng = Fitter(self.layout), np.random.default_rng()
        self._view = transitions(self, extras=self._fitter.extra_names)
        self._bind_rows()

    def _bind_rows(self) -> None:
        layout, fitter = self.layout, self._fitter
        self._observed = [layout.view(self.blocks, leaf) for leaf in fitter.observed]
        self._stepped = [
            (layout.view(self.blocks, x), None if x.path[0] == "action" else blank(x.dtype))
            for x in fitter.stepped
        ]
        self._rewards, self._discounts = (
            layout.view(self.blocks, *layout.under(*path)) for path in (REWARD, DISCOUNT)
        )

    def _grow(self) -> None:
        super()._grow()
        self._bind_rows()

    def _continues(self, values: Sequence[Any]) -> bool:
        for rows, value in zip(self._observed, values, strict=True):
            held = rows[self._closing_row, ...]
            # Equal bytes settle it quickly, and count NaN as equal to itself.
            if (held.dtype == TEXT or held.tobytes() != value.tobytes()) and not np.all(
                held == value
            ):
                return False
        return True

    def _write_run(self, runs: Sequence[Array]) -> None:
        """Appends consecutive rows, the last of which closes them."""
        rows = (self._closing_row + np.arange(len(runs[0]))) % len(self.blocks[0])
        for block, run in zip(self.blocks, runs, strict=True):
            block[rows] = run
        self._advance(len(rows) - 1)
        # If the source lacks its final observation, this row held a step that isn't kept.
        closing = self._closing_row
        self._rewards[closing] = self._discounts[closing] = 0
        for values, filler in self._stepped:
            values[closing, ...] = values[closing - 1] if filler is None else filler

    def _pieces(self) -> Iterator[RawEpisode]:
        """A long episode comes in pieces, which fit a record, and which `extend` joins again."""
        most, transition = max(PIECE_BYTES // self.layout.row_bytes, 1), 0
        for entry in self._catalog().entries():
            info = {ENVIRONMENT: self._environment, APART: True}
            while entry.length:
                count = min(entry.length, most)
                # A discount of 0 at a piece's end would read as a termination.
                while count < entry.length and not self._view[transition + count - 1].discount:
                    count += 1
                ending = entry.ending if count == entry.length else Ending.UNFINISHED
                piece = self._copy(
                    transition, Catalog.of([entry._replace(length=count, ending=ending)])
                )
                yield piece.leaves_of(0), piece.catalog.entry(0)._replace(info=info)
                info = {**info, APART: False}
                entry = entry._replace(
                    length=entry.length - count, first_step=entry.first_step + count
                )
                transition += count
