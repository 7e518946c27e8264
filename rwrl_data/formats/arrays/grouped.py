"""Episodes that each have arrays of their own: in a group, under a suffix, or in a file."""

import abc
import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.files.bad_content import wrap_errors
from rwrl_data.files.container import Container, StoredArray, claimed_bytes
from rwrl_data.files.locations import ChangedError
from rwrl_data.formats.arrays.columns import Columns
from rwrl_data.formats.arrays.flags import flagged_rows
from rwrl_data.formats.arrays.reader import Part
from rwrl_data.formats.arrays.sources import ArraySource
from rwrl_data.formats.reader import Placed, Reader
from rwrl_data.store.catalog import Ending, RawEpisode
from rwrl_data.store.layout import Layout
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError
from rwrl_data.support.limits import LimitError
from rwrl_data.support.progress import progress

_SAMPLED_EPISODES = 8
_MOST_TRIED = 100  # If so many episodes are faulty, the cause is hardly damage.


class Group(NamedTuple):
    """Where one episode's arrays are."""

    source: ArraySource
    name: str  # Empty if the episode is the whole file.

    @property
    def place(self) -> str:
        return f"{self.source.name}, {self.name}" if self.name else self.source.name


class Opened(NamedTuple):
    """One episode, whose arrays have the dataset's layout and are yet to be read."""

    group: Group
    container: Container
    arrays: Mapping[str, StoredArray]
    columns: Columns
    rows: int


class GroupedEpisodes(Part):
    """The first sound episodes give the layout. A damaged one can be skipped."""

    # Rows beyond the number of steps: 1 where all arrays have a row for the final observation.
    spare_rows = 0

    def __init__(self, reader: Reader, name: str, groups: Sequence[Group]) -> None:
        self.reader, self.request, self.name, self._groups = reader, reader.request, name, groups
        self.metadata: dict[str, Any] = {}
        self._known: dict[object, tuple[Columns, Layout]] = {}
        faults: list[DataError] = []  # They wait until reading, so that all can be reported.
        sound: list[tuple[Columns, Layout]] = []
        for group in groups[:_MOST_TRIED]:
            try:
                with group.source.open() as container, _faults_of(group):
                    sound.append(self._columns(group, self.arrays_of(container, group)))
            except (ChangedError, LimitError):
                raise
            except DataError as error:
                faults.append(error)
            if len(sound) == 3:
                break
        if not sound:
            raise faults[0] if faults else DataError(f"{name} holds no episode.")
        # A first episode that lacks an array must not make all others look damaged.
        first, *later = (set(layout.leaves) for _, layout in sound)
        is_first_odd = len(later) == 2 and first < later[0] == later[1]
        columns, self.layout = sound[is_first_odd]
        self._model = "the episodes after it" if is_first_odd else "the first episode"
        self.losses = columns.losses
        # That episode may be far longer than the others.
        most_rows = 2**31 // self.layout.row_bytes
        self.expected_rows = min((columns.rows + 1) * len(groups) * 9 // 8, most_rows)

    def arrays_of(self, container: Container, group: Group) -> Mapping[str, StoredArray]:
        return container.arrays(group.name)

    @abc.abstractmethod
    def columns_of(self, arrays: Mapping[str, StoredArray], place: str) -> Columns:
        """Called only once for all episodes that differ in nothing but their number of rows."""

    def layout_of(self, columns: Columns) -> Layout:
        return columns.layout()

    @abc.abstractmethod
    def read(self, episode: Opened) -> RawEpisode:
        """Whatever this raises is taken for a fault of the episode."""

    def flags(self, episode: Opened, role: str) -> Array | None:
        """The rows in which that flag is set, or None if it isn't stored."""
        if (key := episode.columns.by_role.get(role)) is None:
            return None
        return flagged_rows(episode.arrays[key], key, episode.group.place, self.reader.fault)

    def __len__(self) -> int:
        return len(self._groups)

    @functools.cached_property
    def lengths(self) -> Array:
        lengths = np.zeros(len(self), np.int64)
        for number, episode in self._opened(range(len(self))):
            lengths[number] = episode.rows - self.spare_rows
        return lengths

    def least_rows(self) -> int:
        some = np.unique(np.linspace(0, len(self) - 1, _SAMPLED_EPISODES).astype(int)).tolist()
        return sum(episode.rows for _, episode in self._opened(some)) * len(self) // len(some)

    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        if numbers is not None:
            yield from self._placed(numbers.tolist())
            return
        with progress("Reading", len(self), " episodes") as bar:
            for placed in self._placed(range(len(self))):
                yield placed
                bar.update()

    def _placed(self, numbers: Sequence[int]) -> Iterator[Placed]:
        for number, episode in self._opened(numbers):
            with self._skipping(), _faults_of(episode.group):
                raw = self.read(episode)
                episode.group.source.verify()
                yield Placed(number, episode.group.place, raw)

    def _opened(self, numbers: Sequence[int]) -> Iterator[tuple[int, Opened]]:
        for source, within in itertools.groupby(numbers, lambda n: self._groups[n].source):
            with contextlib.ExitStack() as stack:
                container = None
                with self._skipping():
                    container = stack.enter_context(source.open())
                if container is None:
                    continue
                for number in within:
                    with self._skipping():
                        if episode := self._open(self._groups[number], container):
                            yield number, episode

    def _open(self, group: Group, container: Container) -> Opened | None:
        with _faults_of(group):
            arrays = self.arrays_of(container, group)
            columns, layout = self._columns(group, arrays)
        if layout is not self.layout and (difference := self.layout.difference(layout)):
            raise self.reader.unlike_first(group.place, difference, self._model)
        if (rows := arrays[columns.counted].shape[0]) <= self.spare_rows:
            self.request.warn(f"{group.place} holds no step, and is left out.")
            return None
        return Opened(group, container, arrays, columns, rows)

    def _columns(self, group: Group, arrays: Mapping[str, StoredArray]) -> tuple[Columns, Layout]:
        # Only which arrays have as many rows as each other matters, and not how many.
        row_counts = [array.shape[:1] for array in arrays.values()]
        signature = tuple(
            (key, len(x.shape), x.shape[1:], x.dtype, row_counts.index(x.shape[:1]))
            for key, x in arrays.items()
        )
        if signature not in self._known:
            columns = self.columns_of(arrays, group.place)
            columns.leave_out_unread()
            self._known[signature] = columns, self.layout_of(columns)
        columns, layout = self._known[signature]
        read = {*columns.paths, *columns.by_role.values(), *columns.facts} - columns.in_place
        limits.RECORD_BYTES.check(sum(claimed_bytes(arrays[key]) for key in read), group.place)
        return columns, layout

    @contextlib.contextmanager
    def _skipping(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            self.reader.fault(error)


@contextlib.contextmanager
def _faults_of(group: Group) -> Iterator[None]:
    try:
        with wrap_errors(group.place, DataError, ConnectionError):
            yield
    except DataError:
        group.source.verify()
        raise


def ending_of(discounts: Array, is_finished: bool = True) -> Ending:
    if discounts[-1] == 0:
        return Ending.TERMINATED
    return Ending.TRUNCATED if is_finished else Ending.UNFINISHED
