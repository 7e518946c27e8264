"""What a format has to write: whether a path is its own, and how to read episodes by number."""

import abc
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rwrl_data.core.episodes import Episodes
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.locations import ChangedError, Location
from rwrl_data.formats.request import Request
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import Layout
from rwrl_data.store.packing import Packer
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.errors import DataError
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.support.limits import LimitError

PIECE_BYTES = 32 * 2**20
_DIGESTED_BYTES = 256 * 2**20


class Placed(NamedTuple):
    number: int  # Counts all stored episodes, also those that reading leaves out.
    place: str  # For messages, such as "FILE, record 3".
    episode: RawEpisode


class Contents(NamedTuple):
    """A value for each episode that reading gives.

    Attributes:
        numbers: among the stored episodes. They ascend.
        sizes: in bytes, as stored or as rows.
        files: which file it is in.
        is_sequential: reading it means reading its file from the start, as with gzip.
    """

    numbers: Array
    sizes: Array
    files: Array
    is_sequential: Array

    @classmethod
    def of(cls, numbers: Any, sizes: Any, is_sequential: bool = False) -> "Contents":
        """For episodes in one file, or in files that can be read in any order."""
        numbers, sizes = np.asarray(numbers, np.int64), np.asarray(sizes, np.int64)
        return cls(numbers, sizes, np.zeros_like(numbers), np.full(len(numbers), is_sequential))


class Units(NamedTuple):
    """The runs of episodes that can be read without the others, and without an index.

    Attributes:
        sizes: of each, on any scale. They may be guesses.
        may_begin: false where reading a unit would mean reading the one before it again.
    """

    sizes: Array
    may_begin: Array

    @classmethod
    def of(cls, sizes: Any) -> "Units":
        return cls(np.asarray(sizes, np.int64), np.ones(len(sizes), bool))


class NoDatasetError(Exception):
    """Raised by a reader that `format=` chose. The registry replaces it with advice."""


# The attributes that a cache or a selection takes over from the reader that it is made of.
FACTS = ("name", "title", "boundaries", "losses", "allows_inner_terminals", "splits", "code")


class Reader(abc.ABC):
    """One opened dataset. Its constructor finds the files and the layout, and reads little more.

    Attributes:
        name: what `format=` calls the format.
        title: what people call it.
        looks_like: what its files are, for the error about a path that no format claims.
        stands_for_folder: a file whose path means its folder's dataset.
        writer: the module that writes the format (see `writer.py`). It is imported when used.
        writes_in_parts: that writer can use workers.
        written_suffixes: the endings of file names by which `rd.save` knows to write it.
        yields_to: formats that may be written into its folder, and are then read in its place.
        takes: which of `split`, `rename`, `time_limit` and `last_step` it obeys.
        has_files_by_leaf: some leaves are in files of their own, which `keys=` lets be missing.
        default_images: what `images=` is if it isn't given.
        files: that hold the steps. They are `pinned` before any of them is read.
        sidecars: all other files that the result depends on, also ones that may yet appear.
        boundaries: where episodes are cut, in a few words: "one a record".
        losses: what reading changes as a matter of course, in sentences.
        allows_inner_terminals: in this format an episode may go on after a discount of 0.
        splits: the names that `split=` takes, each with its number of episodes if that is known.
        first_reward_row: in an extra of T + 1 rows, the row that was stored with `reward[0]`.
            None where the format doesn't tell.
        layout: of the episodes that `stored` gives. A format's rewards may be vectors.
        code: for a format that isn't ours, a digest of its code.
        is_cached: the episodes come from a cache.
        selected: for a part of a dataset, its episodes' positions in the whole. Otherwise None.
    """

    name: ClassVar[str]
    looks_like: ClassVar[str]
    stands_for_folder: ClassVar[str | None] = None
    writer: ClassVar[str | None] = None
    writes_in_parts: ClassVar[bool] = False
    written_suffixes: ClassVar[tuple[str, ...]] = ()
    yields_to: ClassVar[tuple[str, ...]] = ()
    takes: ClassVar[frozenset[str]] = frozenset()
    has_files_by_leaf: ClassVar[bool] = False
    default_images: ClassVar[str] = "decoded"

    title: str
    files: Sequence[Location]
    sidecars: Sequence[Location] = ()
    layout: Layout
    metadata: Mapping[str, Any]
    boundaries: str
    losses: Sequence[str] = ()
    allows_inner_terminals = False
    splits: Mapping[str, int | None] = {}
    first_reward_row: int | None = None
    code, is_cached = "", False
    selected: Array | None = None

    def __init__(self, request: Request) -> None:
        self.request = request

    @classmethod
    @abc.abstractmethod
    def claims(cls, request: Request) -> bool:
        """Whether the path is of this format. With `format=`, the constructor is called anyway."""

    @classmethod
    def suggested(cls, place: Location, names_within: Sequence[str]) -> Location | None:
        """The path to suggest to a user, if names alone make `place` look like such a dataset."""
        return None

    @classmethod
    def written_codec(cls, frames: Frames) -> str | None:
        """The codec in which its writer stores these frames. With None, it is given pixels."""
        return None

    @abc.abstractmethod
    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        """These episodes, whose numbers ascend, or all. Each is checked against `layout`.

        It holds one episode or a few megabytes at a time, and may be called from several threads.
        A damaged episode goes to `fault`, and a guess or a loss to `request.warn`.
        """

    @functools.cached_property
    def contents(self) -> Contents:
        """From a pass over all episodes. A format that can tell it sooner overrides this."""
        found = [(number, self._size_of(episode)) for number, _, episode in self.placed_episodes()]
        return Contents.of(*np.reshape(found, (-1, 2)).T)

    @property
    def numbers(self) -> Array:
        """`contents.numbers`. A format that can count its episodes sooner overrides this."""
        return self.contents.numbers

    def units(self) -> Units:
        """What a pass cuts its parts from, without reading. By default all episodes are one."""
        return Units.of([1])

    def in_units(self, units: range) -> Iterator[Placed]:
        """`stored` for these units. A number is −1 where only the units before would tell it."""
        if len(units) == len(self.units().sizes) == 1:
            return self.stored(None)
        return self.stored(np.array(units, np.int64))  # Unless overridden, a unit is an episode.

    def reads_in_any_order(self) -> bool:
        """False if reaching an episode by its number may mean reading all those before it."""
        return self.request.on_fault is None and not self.contents.is_sequential.any()

    def stored_bytes(self) -> int:
        """About how much the episodes take with their frames still encoded."""
        return sum(file.size() for file in self.files) or int(self.contents.sizes.sum())

    @property
    def whole(self) -> "Reader":
        """The dataset as it was opened, of which this may be a selection."""
        return self

    def stored_numbers(self, positions: Array) -> Array:
        """The numbers of the episodes at these positions, in the `whole`."""
        return self.numbers[positions]

    def tolerated_faults(self) -> Iterator[str]:
        """Faults that reading copes with, and that validation reports; each with its place."""
        return iter(())

    def metadata_for_copy(self) -> Mapping[str, Any]:
        """`metadata`, with any facts that only the files' location tells."""
        return self.metadata

    def expected_rows(self) -> int:
        """A guess at the number of rows in memory. One too high costs nothing."""
        return 0

    def least_rows(self) -> int:
        """About the number of rows, and rather too few. It reads no more than a few episodes."""
        return int(self.contents.sizes.sum()) // self.layout.row_bytes

    def load(self) -> Episodes:
        packer = Packer(self.layout, self.expected_rows())
        packer.extend(self.raw_episodes())
        return Episodes(packer.finish(), self.metadata)

    def fingerprint(self) -> str:
        """The digest in a stream's state: of all episodes, or of 256 MiB of evenly spaced ones."""
        sizes = self.contents.sizes
        return self.digest(max(len(sizes) * _DIGESTED_BYTES // max(int(sizes.sum()), 1), 4))

    # The rest is the same for all formats.

    def version(self) -> str:
        """Tells the files that were opened from any others, and is the same on every machine."""
        return fingerprint([file.stamp and file.stamp.portable for file in self.files], [])

    def digest(self, num_episodes: int) -> str:
        """Of the layout, every episode's size, and the values of evenly spaced episodes."""
        sizes = self.contents.sizes
        count = min(len(sizes), num_episodes)
        some = np.unique(np.linspace(0, len(sizes) - 1, count).astype(np.int64))
        found = (x for leaves, _ in self.episodes_at(some) for _, x in sorted(leaves.items()))
        values = (x.signature() if isinstance(x, Frames) else x for x in found)
        leaves = [(leaf.path, leaf.describe()) for leaf in self.layout.leaves]
        return fingerprint((leaves, fingerprint("sizes", [sizes])), values)

    def fault(self, error: DataError) -> None:
        """Raises `error`, unless damaged episodes are to be left out."""
        on_fault = self.request.on_fault
        is_final = isinstance(error, LimitError | ChangedError)
        if is_final or (on_fault is None and error.records_lost == 0):
            raise error
        if on_fault is None:
            hint = "To read the rest, load with skip_damaged=True (--skip-damaged)."
            raise DataError(f"{str(error).rstrip('.')}. {hint}") from error.__cause__
        on_fault(error)

    def unlike_first(
        self, place: str, difference: str, model: str = "the first episode"
    ) -> DataError:
        """The fault of an episode with another layout."""
        error = DataError(f"{place}: {difference}, unlike in {model}.")
        if self.request.on_fault is None:
            error.records_lost = 0  # It may well be sound, so skipping it is no advice to give.
        return error

    def verify(self) -> None:
        """Refuses to go on if a file on disk isn't the one that was opened."""
        for file in self.files:
            if file.is_local:
                file.verify()

    def finish_pass(self) -> None:
        """After all episodes are read."""
        self.verify()
        if faults := (skipped := self.request.skipped).faults:
            first = next(iter(faults))
            self.request.warn(f"Skipped {skipped} of {self.request.name}. The first fault: {first}")

    def placed_episodes(self) -> Iterator[Placed]:
        yield from self.stored(None)
        self.finish_pass()

    def raw_episodes(self) -> Iterator[RawEpisode]:
        return (placed.episode for placed in self.placed_episodes())

    def placed_at(self, positions: Array) -> Iterator[Placed]:
        """The episodes at these positions in `contents`."""
        return self.numbered(self.numbers[positions])

    def numbered(self, numbers: Array) -> Iterator[Placed]:
        """The episodes with these numbers, which must all be there; in any order, with repeats."""
        if not (np.diff(numbers) > 0).all():
            yield from self._reordered(numbers)
            return
        found = self.stored(numbers)
        for number in numbers.tolist():
            if (placed := next(found, None)) is None or placed.number != number:
                raise ChangedError.of(self.request.name)
            yield placed
            del placed  # The next episode can then have its memory.

    def episodes_at(self, positions: Array) -> Iterator[RawEpisode]:
        return map(operator.attrgetter("episode"), self.placed_at(positions))

    def pieces(self, row_bytes: int | None = None) -> Iterator[Episodes]:
        """All episodes in order, a few tens of megabytes at a time; by default of decoded rows."""
        rows = max(1, PIECE_BYTES // (row_bytes or self.layout.decoded_row_bytes))
        packer = Packer(self.layout, rows)
        for leaves, entry in self.raw_episodes():
            if packer.rows and packer.rows + entry.length >= rows:
                yield Episodes(packer.finish(), self.metadata)
                packer = Packer(self.layout, rows)
            packer.append(leaves, entry)
        yield Episodes(packer.finish(), self.metadata)

    def _size_of(self, episode: RawEpisode) -> int:
        leaves, entry = episode
        text = sum(len(item) for x in leaves.values() if x.dtype == TEXT for item in x.flat)
        frames = sum(leaves[path].nbytes for path in self.layout.encoded)
        return int((entry.length + 1) * self.layout.row_bytes + text + frames)

    def _reordered(self, numbers: Array) -> Iterator[Placed]:
        """Formats read only forwards, so each few megabytes are read sorted, and then reordered."""
        sizes = self.contents.sizes[self.numbers.searchsorted(numbers)]
        for piece in np.split(numbers, np.flatnonzero(np.diff(sizes.cumsum() // PIECE_BYTES)) + 1):
            ascending, order = np.unique(piece, return_inverse=True)
            held = [_copied(placed) for placed in self.numbered(ascending)]
            yield from (held[index] for index in order)


def _copied(placed: Placed) -> Placed:
    """An episode's arrays may be slices of much larger ones, which holding them would keep."""
    leaves, entry = placed.episode
    own = {path: x.copy() if isinstance(x, np.ndarray) else x for path, x in leaves.items()}
    return placed._replace(episode=(own, entry))
