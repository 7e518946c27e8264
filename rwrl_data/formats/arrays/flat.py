"""Flat arrays: all episodes of a file one after another, with a row for each step."""

import contextlib
import enum
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.files.container import StoredArray, rows_inflated_together
from rwrl_data.files.frames.frames import joined
from rwrl_data.formats.arrays import ambiguities
from rwrl_data.formats.arrays.columns import NEXT, Columns, breaks_in, take_finals
from rwrl_data.formats.arrays.flags import Cuts
from rwrl_data.formats.arrays.reader import Part
from rwrl_data.formats.arrays.sources import ArraySource
from rwrl_data.formats.reader import PIECE_BYTES, Placed
from rwrl_data.formats.request import Request
from rwrl_data.store.catalog import ENDINGS, TERMINATED, UNFINISHED, Entry
from rwrl_data.store.layout import DISCOUNT, REWARD
from rwrl_data.store.packing import Packer
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array, as_array
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.nests import Path
from rwrl_data.support.progress import progress
from rwrl_data.support.threads import ReadAhead

_CACHED_BYTES = 2**22  # Plain rows are best handled while they are in the processor's cache.
_LEAST_PIECES = 4  # Fewer don't repay a thread.
_LONG_CHUNK = 4  # With this many episodes a compressed chunk, read neighbours together.


class Alignment(enum.Enum):
    """What a row holds beside observation t and the action taken at it."""

    STEPS = enum.auto()  # Every row is a step, with the reward that its action earns.
    FINAL_ROW = enum.auto()  # The same, but an episode's last row is its final observation alone.
    REWARD_AFTER = enum.auto()  # As FINAL_ROW, but an action's reward is in the row after it.
    ARRIVALS = enum.auto()  # A row holds the action, reward and discount that led to it instead.


class _Piece(NamedTuple):
    """Rows from `start` on, and whole episodes among them, whose rows count from there."""

    start: int
    rows: dict[Path, Array]
    numbers: Array
    first_rows: Array
    cuts: Cuts


class FlatFile(Part):
    """Episodes end where `flagged` says, and where a next observation isn't the next row's.

    Flags are read on opening. If there are next observations, it takes a pass over those to know
    all episodes, and the first reading makes it on the way.
    """

    def __init__(
        self,
        source: ArraySource,
        arrays: Mapping[str, StoredArray],
        columns: Columns,
        flagged: Cuts,
        request: Request,
        alignment: Alignment = Alignment.STEPS,
    ) -> None:
        if not columns.rows:
            raise DataError(f"{source.name}: the arrays have no rows.")
        self._source, self._columns, self._alignment = source, columns, alignment
        self._request = request
        self._time_limit, self._has_next = request.options.time_limit, columns.has_next_observations
        self._has_final_row = alignment is not Alignment.STEPS
        if self._has_next and self._has_final_row:
            raise DataError(f"{source.name} has next observations, which its format never has.")
        if not self._has_next:  # Otherwise any leaf may show where an episode breaks off.
            columns.leave_out_unread()
        self.name, self.layout, self.losses = source.name, columns.layout(), columns.losses
        self.metadata: dict[str, Any] = columns.read_facts(arrays)
        self._inflated = max(rows_inflated_together(arrays[key]) for key in columns.paths)
        self._flagged = Cuts.merged(flagged, Cuts.at([columns.rows - 1], UNFINISHED))
        self._cuts: Cuts | None = None
        self._check_size(1, 0)
        if self._has_next:
            self.expected_rows = columns.rows + columns.rows // 8
            return
        self._cuts = self._checked(self._flagged.limited(self._time_limit), 0)
        self.expected_rows = int(self.lengths.sum()) + len(self)
        if empty := np.count_nonzero(self.lengths == 0):
            request.warn(
                f"{self.name}: {counted(int(empty), 'episode')} of one row, and so of no step, "
                "left out."
            )

    @property
    def cuts(self) -> Cuts:
        if self._cuts is None:
            for _ in self._finding_cuts(observations_only=True):
                pass
        assert self._cuts is not None
        return self._cuts

    @property
    def lengths(self) -> Array:
        return self.cuts.row_counts() - self._has_final_row

    def least_rows(self) -> int:
        return self._columns.rows

    def __len__(self) -> int:
        return len(self.cuts.last_rows)

    @property
    def is_sequential(self) -> bool:
        is_whole = self._inflated >= self._columns.rows
        return is_whole or self._inflated * len(self) > _LONG_CHUNK * self._columns.rows

    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        for piece in self._pieces(numbers):
            entries, finals = self._finish(piece)
            each = zip(piece.numbers.tolist(), piece.first_rows.tolist(), entries, strict=True)
            for index, (number, first, entry) in enumerate(each):
                stop = first + entry.length
                leaves = {
                    path: values[first : stop + (self._has_final_row and path[0] == "observation")]
                    for path, values in piece.rows.items()
                }
                for path, values in finals.items():
                    leaves[path] = joined(leaves[path], values[index : index + 1])
                place = f"{self.name}, the episode from row {piece.start + first}"
                yield Placed(number, place, (leaves, entry))

    def pack(self, packer: Packer) -> None:
        pieces = self._pieces(None)
        # A plain file is read as quickly as it is packed, so a second core halves the time.
        file = self._source.file
        is_plain = file is not None and file.is_local and not self._inflated
        threads = 1 if is_plain and self._columns.rows > _LEAST_PIECES * self._piece_rows else 0
        take_next = functools.partial(next, pieces, None)
        with contextlib.closing(ReadAhead[_Piece | None](threads, depth=2)) as ahead:
            for number in itertools.count():
                if (piece := ahead.result(number, lambda _: take_next)) is None:
                    return
                entries, finals = self._finish(piece)
                if self._has_final_row:
                    packer.append_rows(piece.rows, entries)
                else:
                    packer.append_steps(piece.rows, entries, finals)

    def tolerated_faults(self) -> Iterator[str]:
        last_rows, endings = self.cuts.take(slice(-1))
        for row in last_rows[endings == UNFINISHED].tolist():
            yield (
                f"{self.name}, row {row}: the next observation isn't the next row's, but no "
                "terminal or timeout is flagged. A new episode is taken to start after it."
            )

    def _finish(self, piece: _Piece) -> tuple[list[Entry], dict[Path, Array]]:
        """Makes the rows fit the layout. Returns the entries and the final observations."""
        if self._alignment is Alignment.REWARD_AFTER:
            piece.rows[REWARD] = piece.rows[REWARD][1:]
        if self._alignment is Alignment.ARRIVALS:
            piece.rows.update({p: x[1:] for p, x in piece.rows.items() if p[0] != "observation"})
        last_steps = piece.cuts.last_rows - self._has_final_row
        discounts = piece.rows[DISCOUNT] = piece.rows[DISCOUNT].copy()
        discounts[last_steps[piece.cuts.endings == TERMINATED]] = 0
        endings = np.where(discounts[last_steps] == 0, TERMINATED, piece.cuts.endings)
        has_final = self._has_next or self._has_final_row
        facts = zip((last_steps + 1 - piece.first_rows).tolist(), endings.tolist(), strict=True)
        entries = [Entry(length, ENDINGS[ending], 0, has_final) for length, ending in facts]
        return entries, take_finals(piece.rows, last_steps)

    def _pieces(self, numbers: Array | None) -> Iterator[_Piece]:
        if numbers is not None:
            # Rows between two wanted episodes are read along if they would be inflated anyway.
            yield from self._reading(numbers, longest_gap=self._inflated)
            return
        is_known = self._cuts is not None
        pieces = self._reading(np.flatnonzero(self.lengths)) if is_known else self._finding_cuts()
        with progress("Reading", self._columns.rows, unit=" steps") as bar:
            for piece in pieces:
                yield piece
                bar.update(len(piece.rows[DISCOUNT]))

    @property
    def _piece_rows(self) -> int:
        """Compressed chunks are dear to read twice, so their pieces are larger."""
        size = PIECE_BYTES if self._inflated else _CACHED_BYTES
        return max(size // self.layout.decoded_row_bytes, 2)

    def _reading(self, numbers: Array, longest_gap: int = 0) -> Iterator[_Piece]:
        cuts = self.cuts.take(numbers)
        first_rows = np.where(numbers > 0, self.cuts.last_rows[numbers - 1] + 1, 0)
        gaps = first_rows[1:] - cuts.last_rows[:-1] - 1
        run_stops = np.append(np.flatnonzero(gaps > longest_gap) + 1, len(numbers))
        with self._source.open() as container:
            arrays, low = container.arrays(), 0
            while low < len(numbers):
                start = int(first_rows[low])
                fitting = int(np.searchsorted(cuts.last_rows, start + self._piece_rows))
                run_stop = int(run_stops[np.searchsorted(run_stops, low, "right")])
                some = slice(low, min(max(fitting, low + 1), run_stop))
                last_rows, endings = cuts.take(some)
                rows = self._columns.read(arrays, start, int(last_rows[-1]) + 1)
                self._source.verify()
                within = Cuts(last_rows - start, endings)
                yield _Piece(start, rows, numbers[some], first_rows[some] - start, within)
                low = some.stop

    def _finding_cuts(self, observations_only: bool = False) -> Iterator[_Piece]:
        found: list[Cuts] = []
        start, count, size = 0, 0, self._piece_rows
        with self._source.open() as container:
            arrays = container.arrays()
            while start < self._columns.rows:
                flagged = self._flagged.within(start, start + size)
                is_closed = len(flagged.last_rows) > 0
                stop = int(flagged.last_rows[-1]) + 1 if is_closed else start + size
                if observations_only:
                    rows = self._read_observations(arrays, start, stop)
                else:
                    rows = self._columns.read(arrays, start, stop)
                self._source.verify()
                breaks = Cuts.at(np.append(start + breaks_in(rows), stop - 1), UNFINISHED)
                cuts = Cuts.merged(flagged, breaks).limited(self._time_limit, start)
                self._checked(cuts, start)
                if not is_closed:  # The last episode may go on, and is read again.
                    cuts = cuts.take(slice(-1))
                if not len(cuts.last_rows):
                    most = limits.RECORD_BYTES.value // self.layout.row_bytes + 1
                    size = min(2 * size, most) if self._source.file else 2 * size
                    continue
                found.append(cuts)
                last_rows = cuts.last_rows - start
                whole = {path: values[: last_rows[-1] + 1] for path, values in rows.items()}
                numbers = np.arange(count, count + len(last_rows))
                first_rows = last_rows + 1 - cuts.row_counts(start)
                yield _Piece(start, whole, numbers, first_rows, Cuts(last_rows, cuts.endings))
                start, count = int(cuts.last_rows[-1]) + 1, count + len(last_rows)
        self._cuts = Cuts.merged(*found)
        ambiguities.warn_of_scattered_rows(self._request, self._columns, self._cuts)

    def _read_observations(
        self, arrays: Mapping[str, StoredArray], start: int, stop: int
    ) -> dict[Path, Array]:
        return {
            path: as_array(arrays[key][start:stop], key)
            for key, path in self._columns.paths.items()
            if path[0] in ("observation", NEXT)
        }

    def _checked(self, cuts: Cuts, start: int) -> Cuts:
        counts = cuts.row_counts(start)
        longest = int(counts.argmax())
        self._check_size(int(counts[longest]), int(cuts.last_rows[longest] + 1 - counts[longest]))
        return cuts

    def _check_size(self, rows: int, first_row: int) -> None:
        if self._source.file is not None:  # A dict is in memory already.
            subject = f"{self.name}: the episode from row {first_row}"
            limits.RECORD_BYTES.check(rows * self.layout.row_bytes, subject)
