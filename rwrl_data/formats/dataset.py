"""What every format offers once it is opened."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rwrl_data.core.episodes import Episodes
from rwrl_data.formats.files import Location
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import Layout
from rwrl_data.store.packing import Packer
from rwrl_data.support.errors import DataError
from rwrl_data.support.limits import LimitError

PIECE_BYTES = 32 * 2**20


class Dataset(abc.ABC):
    """Episodes in files."""

    format: str
    files: Sequence[Location]
    layout: Layout
    metadata: Mapping[str, Any]

    losses: Sequence[str] = ()  # What reading changes, in sentences.
    # If set, a damaged episode is reported to this and left out, where the format can go on.
    on_fault: Callable[[DataError], None] | None = None

    @abc.abstractmethod
    def placed_episodes(self) -> Iterator[tuple[str, RawEpisode]]:
        """Each episode in turn, checked against `layout`, after the words that say where it is."""

    def raw_episodes(self) -> Iterator[RawEpisode]:
        return (episode for _, episode in self.placed_episodes())

    def tolerated_faults(self) -> Iterator[str]:
        """Faults that reading copes with, and that validation reports; each with its place."""
        return iter(())

    def fault(self, error: DataError) -> None:
        """Raises `error`, unless `on_fault` takes it."""
        if isinstance(error, LimitError) or (self.on_fault is None and error.records_lost == 0):
            raise error
        if self.on_fault is None:
            hint = "To read the rest, load with skip_damaged=True (--skip-damaged)."
            raise DataError(f"{error} {hint}") from error.__cause__
        self.on_fault(error)

    def expected_rows(self) -> int:
        """A guess at the number of rows in memory. One too high costs nothing."""
        return 0

    def read(self) -> Episodes:
        packer = Packer(self.layout, self.expected_rows())
        packer.extend(self.raw_episodes())
        return Episodes(packer.finish(), self.metadata)

    def pieces(self) -> Iterator[Episodes]:
        """All episodes in order, a few tens of megabytes at a time."""
        rows = max(1, PIECE_BYTES // self.layout.row_bytes)
        packer = Packer(self.layout, rows)
        for leaves, entry in self.raw_episodes():
            if packer.rows and packer.rows + entry.length >= rows:
                yield Episodes(packer.finish(), self.metadata)
                packer = Packer(self.layout, rows)
            packer.append(leaves, entry)
        yield Episodes(packer.finish(), self.metadata)
