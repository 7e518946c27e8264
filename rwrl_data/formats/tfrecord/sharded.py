"""Datasets of TFRecord shards, with one episode in each record."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

from rwrl_data.formats.dataset import Dataset
from rwrl_data.formats.files import Location
from rwrl_data.formats.rwrl.manifest import MANIFEST
from rwrl_data.formats.tfrecord.example import Feature, decode_example
from rwrl_data.formats.tfrecord.records import RecordFile
from rwrl_data.store.catalog import Entry, RawEpisode
from rwrl_data.support.errors import DataError, counted, in_record, record_place
from rwrl_data.support.limits import LimitError
from rwrl_data.support.progress import progress

FirstRecord = tuple[str, int, Mapping[str, Feature]]


@dataclasses.dataclass(frozen=True)
class Shard:
    """A file, and what its manifest says of it, if it has one."""

    location: Location
    size: int
    num_episodes: int | None = None
    entries: Sequence[Entry] | None = None

    def entry(self, number: int) -> Entry | None:
        if self.num_episodes is not None and number >= self.num_episodes:
            raise DataError(
                f"{MANIFEST} gives this shard only {counted(self.num_episodes, 'episode')}. "
                "The shards and the manifest don't belong together."
            )
        return None if self.entries is None else self.entries[number]

    def check_count(self, found: int) -> None:
        if found:
            with in_record(str(self.location), found - 1):
                self.entry(found - 1)
        if self.num_episodes is not None and found < self.num_episodes:
            with in_record(str(self.location), found):
                raise DataError(
                    f"the file ends here, but {MANIFEST} gives it "
                    f"{counted(self.num_episodes, 'episode')}, so it is cut short. Fetch it again."
                )

    def records_from(self, number: int) -> int | None:
        """How many records the manifest expects from this one on."""
        return None if self.num_episodes is None else max(self.num_episodes - number, 0)

    def count_episodes(self) -> int:
        """From the manifest, or else from the records' headers."""
        if self.num_episodes is not None:
            return self.num_episodes
        with RecordFile(self.location) as file:
            return file.skip_to_end()


class ShardedDataset(Dataset):
    shards: Sequence[Shard]

    @abc.abstractmethod
    def episode(self, features: Mapping[str, Feature], entry: Entry | None) -> RawEpisode:
        """One record's episode, or a `DataError` with the cause. `entry` is from a manifest."""

    def decode(self, shard: Shard, number: int, record: bytes) -> RawEpisode:
        with in_record(str(shard.location), number):
            return self.episode(decode_example(record), shard.entry(number))

    def placed_episodes(self) -> Iterator[tuple[str, RawEpisode]]:
        with progress("Reading", sum(shard.size for shard in self.shards)) as bar:
            for shard in self.shards:
                yield from self.shard_episodes(shard, bar.update)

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
                    episode = self.decode(shard, file.number - 1, record)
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


def first_features(files: Sequence[Location], *, lenient: bool = False) -> FirstRecord:
    """The file, number and features of the first record; if `lenient`, of the first sound one."""
    faults: list[DataError] = []

    def fault(error: DataError) -> None:
        if not lenient or isinstance(error, LimitError):
            raise error
        faults.append(error)

    for location in files:
        with RecordFile(location) as file:
            for record in file.records(fault):
                try:
                    with in_record(file.name, file.number - 1):
                        return file.name, file.number - 1, decode_example(record)
                except DataError as error:
                    fault(error)
    empty = DataError(f"{files[0]} is empty, and no other shard holds an episode either.")
    raise faults[0] if faults else empty
