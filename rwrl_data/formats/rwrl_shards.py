"""Reading RWRL shards."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from rwrl_data.core.catalog import Entry
from rwrl_data.core.errors import DataError, counted
from rwrl_data.core.json_values import agreed
from rwrl_data.core.progress import progress
from rwrl_data.formats.dataset import Dataset, RawEpisode
from rwrl_data.formats.example import decode_example
from rwrl_data.formats.files import Location
from rwrl_data.formats.manifest import MANIFEST, Manifest
from rwrl_data.formats.rwrl_record import RecordCodec, in_record
from rwrl_data.formats.shard_names import STEM, ShardName
from rwrl_data.formats.tfrecord import RecordFile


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

    def count_episodes(self) -> int:
        """From the manifest, or else from the records' headers."""
        if self.num_episodes is not None:
            return self.num_episodes
        with RecordFile(self.location) as file:
            return file.skip_to_end()


class RwrlShards(Dataset):
    """Opening reads the manifest, or where there is none the first record."""

    format = "RWRL"

    def __init__(self, files: Sequence[Location]) -> None:
        self.files = files
        manifests = {folder: Manifest.of_folder(folder) for folder in {f.parent for f in files}}
        entries = {folder: x.entries_by_shard() for folder, x in manifests.items() if x}
        self.shards: list[Shard] = []
        described: list[tuple[Location, Manifest]] = []
        for file in files:
            shard, manifest = Shard(file, file.size()), manifests[file.parent]
            if manifest and (number := _number_in(manifest, file)) is not None:
                count = manifest.episodes_per_shard[number]
                shard = Shard(file, shard.size, count, entries[file.parent][number])
                described.append((file.parent, manifest))
            self.shards.append(shard)
        self.metadata = agreed(manifest.metadata for manifest in dict(described).values())
        self.codec = RecordCodec(described[0][1].layout) if described else self._inferred_codec()
        self.layout = self.codec.layout
        for folder, manifest in dict(described).items():
            if difference := self.layout.difference(manifest.layout):
                raise DataError(f"{folder} differs from {described[0][0]}: {difference}.")

    def raw_episodes(self) -> Iterator[RawEpisode]:
        with progress("Reading", sum(shard.size for shard in self.shards)) as bar:
            for shard in self.shards:
                yield from self.shard_episodes(shard, bar.update)

    def shard_episodes(
        self, shard: Shard, on_bytes: Callable[[int], object] = int
    ) -> Iterator[RawEpisode]:
        with RecordFile(shard.location) as file:
            done = 0
            for number, record in enumerate(file):
                yield self.decode(shard, number, record)
                on_bytes(file.bytes_read - done)
                done = file.bytes_read
            shard.check_count(file.number)

    def decode(self, shard: Shard, number: int, record: bytes) -> RawEpisode:
        with in_record(str(shard.location), number):
            return self.codec.decode(decode_example(record), shard.entry(number))

    def expected_rows(self) -> int:
        return sum(shard.size for shard in self.shards) // self.layout.row_bytes

    def _inferred_codec(self) -> RecordCodec:
        for location in self.files:
            with RecordFile(location) as file:
                for record in file:
                    with in_record(file.name, 0):
                        return RecordCodec.inferred(decode_example(record))
        raise DataError(f"{self.files[0]} is empty, and no other shard holds an episode either.")


def _number_in(manifest: Manifest, file: Location) -> int | None:
    """Which of the manifest's shards this is; None for a file of another name."""
    name = ShardName.parse(file.name)
    if name is None or name.stem != STEM:
        return None
    if name.total != len(manifest.episodes_per_shard):
        raise DataError(
            f"{file} is one of {name.total:,} shards, but the {MANIFEST} beside it describes "
            f"{len(manifest.episodes_per_shard):,}. They don't belong together: move one away."
        )
    return name.number
