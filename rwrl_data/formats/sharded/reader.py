"""Datasets of TFRecord shards, with one episode in each record."""

import abc
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from rwrl_data.files.atomic import is_partial
from rwrl_data.files.locations import ChangedError, Location, pinned_if_there
from rwrl_data.files.tfrecord.example import Feature, decode_example
from rwrl_data.files.tfrecord.records import Origin, RecordFile
from rwrl_data.files.tfrecord.shard_names import (
    ShardName,
    choose_shards,
    count_in_sets,
    is_shard,
    whole_sets,
)
from rwrl_data.formats.reader import Contents, NoDatasetError, Placed, Reader, Units
from rwrl_data.formats.request import Request
from rwrl_data.formats.sharded.record_index import RecordIndex, Shard
from rwrl_data.store.catalog import Entry, RawEpisode
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError, in_record, record_place
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.support.progress import progress

FirstRecord = tuple[str, int, Mapping[str, Feature]]

_PEEK_BYTES = 2**14  # By default a remote file is read megabytes ahead.


class ShardedReader(Reader):
    takes = frozenset({"split"})
    boundaries = "one a record"
    shards: Sequence[Shard]

    @classmethod
    def suggested(cls, place: Location, names_within: Sequence[str]) -> Location | None:
        return place if any(map(is_shard, names_within)) else None

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.files = shard_files(request)
        if not self.files:
            raise NoDatasetError
        names = (ShardName.parse(file.name) for file in request.files)
        splits = sorted({name.split for name in names if name})
        self.splits = dict.fromkeys(splits) if len(splits) > 1 else {}

    @abc.abstractmethod
    def episode(self, features: Mapping[str, Feature], entry: Entry | None) -> RawEpisode:
        """One record's episode, or a `DataError` with the cause. `entry` is from a manifest."""

    def decode(
        self, shard: Shard, number: int, record: bytes, origin: Origin | None = None
    ) -> RawEpisode:
        with in_record(str(shard.location), number):
            return self.episode(decode_example(record, origin), shard.entry(number))

    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        if numbers is None or self.request.on_fault:  # Past damage, only a pass finds the records.
            yield from self._in_one_pass(numbers)
            return
        records = self._index.records(numbers)
        for number, (shard, own, content) in zip(numbers.tolist(), records, strict=True):
            place = record_place(str(shard.location), own)
            origin = self._index.origin_of(number) if self.layout.encoded else None
            yield Placed(number, place, self.decode(shard, own, content, origin))

    @functools.cached_property
    def contents(self) -> Contents:
        if self.request.on_fault:
            found = super().contents
            return Contents.of(found.numbers, found.sizes, is_sequential=True)
        index = self._index
        numbers = np.arange(len(index.lengths))
        return Contents(numbers, index.lengths, index.shard_of, index.is_gzipped)

    def units(self) -> Units:
        return Units.of([shard.size for shard in self.shards])

    def in_units(self, units: range) -> Iterator[Placed]:
        before = [shard.num_episodes for shard in self.shards[: units.start]]
        numbers = (
            itertools.repeat(-1) if None in before else itertools.count(sum(filter(None, before)))
        )
        for shard in self.shards[units.start : units.stop]:
            for place, episode in self.shard_episodes(shard):
                yield Placed(next(numbers), place, episode)

    def fingerprint(self) -> str:
        if self.request.on_fault:
            return super().fingerprint()
        catalogs = [[entry[:4] for entry in shard.entries or ()] for shard in self.shards]
        leaves = [(leaf.path, leaf.describe()) for leaf in self.layout.leaves]
        return fingerprint((leaves, catalogs), [self._index.lengths, self._index.checksums])

    def shard_episodes(
        self, shard: Shard, on_bytes: Callable[[int], object] = int
    ) -> Iterator[tuple[str, RawEpisode]]:
        with RecordFile(shard.location) as file:
            done = 0

            def framing_fault(error: DataError) -> None:
                if file.is_broken:
                    error.records_lost = shard.records_from(file.number)
                self.fault(error)

            for record in file.records(framing_fault):
                try:
                    origin = file.origin_of(record) if self.layout.encoded else None
                    episode = self.decode(shard, file.number - 1, record, origin)
                except DataError as error:
                    self.fault(error)
                    continue
                yield record_place(file.name, file.number - 1), episode
                on_bytes(file.bytes_read - done)
                done = file.bytes_read
            try:
                if not file.is_broken:
                    shard.check_count(file.number)
            except DataError as error:
                error.records_lost = shard.records_from(file.number)
                self.fault(error)

    def expected_rows(self) -> int:
        return sum(shard.size for shard in self.shards) // self.layout.row_bytes

    def least_rows(self) -> int:
        listed = sum(entry.length for shard in self.shards for entry in shard.entries or ())
        return listed or sum(shard.size for shard in self.shards) // self.layout.decoded_row_bytes

    @functools.cached_property
    def _index(self) -> RecordIndex:
        index = RecordIndex(self.shards)
        self.verify()
        return index

    def _in_one_pass(self, numbers: Array | None) -> Iterator[Placed]:
        """Reads all shards from their start. Only sound records get a number."""
        wanted = None if numbers is None else set(numbers.tolist())
        with progress("Reading", sum(shard.size for shard in self.shards)) as bar:
            episodes = (self.shard_episodes(shard, bar.update) for shard in self.shards)
            for number, (place, episode) in enumerate(itertools.chain.from_iterable(episodes)):
                if wanted is None or number in wanted:
                    yield Placed(number, place, episode)


def shard_files(request: Request) -> list[Location]:
    """The shards that the request names, pinned. A single file counts if it begins like one."""

    def find() -> list[Location]:
        given, options = request.given, request.options
        files = choose_shards(
            given,
            request.files,
            split=options.split,
            num_shards=options.num_shards,
            allow_missing=options.allow_missing,
        )
        for file in files:
            if name := ShardName.parse(file.name):
                limits.SHARDS.check(name.total, f"{file}: its set")
        if files == [given] and not is_shard(given.name) and options.format is None:
            with RecordFile(given, block_size=_PEEK_BYTES) as records:
                if not records.begins_with_a_record():
                    return []
        if len(pinned := list(filter(None, pinned_if_there(files)))) < len(files):
            raise ChangedError.of(request.name)
        if not options.allow_missing and files != [given] and len(files) < count_in_sets(files):
            _verify_choice(request, files)
        return pinned

    return request.once("shards", find) if request.arrays is None else []


def _verify_choice(request: Request, files: Sequence[Location]) -> None:
    """A pattern may leave shards out, but so does a listing made while they were being replaced."""
    if not request.is_pattern:
        raise ChangedError.of(request.name)
    with contextlib.suppress(FileNotFoundError):
        # If the whole sets stay as they are meanwhile, this second listing is a true one.
        held = [file.pinned() for file in whole_sets(files) if file.is_local]
        matched = {x for x in request.given.matches() if not is_partial(x.parent.name)}
        for file in held:
            file.verify()
        if {x for x in matched if is_shard(x.name)} <= set(request.files):
            return
    raise ChangedError.of(request.name)


def first_features(request: Request) -> FirstRecord:
    """The file, number and features of the first record; past damage, of the first sound one."""
    find = functools.partial(_first_features, shard_files(request), bool(request.on_fault))
    return request.once("first record", find)


def _first_features(files: Sequence[Location], lenient: bool) -> FirstRecord:
    faults: list[DataError] = []

    def fault(error: DataError) -> None:
        if not lenient or isinstance(error, limits.LimitError | ChangedError):
            raise error
        faults.append(error)

    for location in files:
        with RecordFile(location, block_size=_PEEK_BYTES) as file:
            for record in file.records(fault):
                try:
                    with in_record(file.name, file.number - 1):
                        return file.name, file.number - 1, decode_example(record)
                except DataError as error:
                    fault(error)
    empty = DataError(f"{files[0]} is empty, and no other shard holds an episode either.")
    raise faults[0] if faults else empty
