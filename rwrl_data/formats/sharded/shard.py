"""One file of records."""

import dataclasses
from collections.abc import Sequence

from rwrl_data.files.locations import Location
from rwrl_data.files.tfrecord.records import RecordFile
from rwrl_data.store.catalog import Entry
from rwrl_data.support.errors import DataError, counted, in_record


@dataclasses.dataclass(frozen=True)
class Shard:
    """A file, and what its manifest says of it, if it has one."""

    location: Location
    size: int
    num_episodes: int | None = None
    entries: Sequence[Entry] | None = None
    described_by: str = "the manifest"

    def entry(self, number: int) -> Entry | None:
        if self.num_episodes is not None and number >= self.num_episodes:
            raise DataError(
                f"{self.described_by} gives this shard only "
                f"{counted(self.num_episodes, 'episode')}. The shards and the manifest don't "
                "belong together."
            )
        return None if self.entries is None else self.entries[number]

    def check_count(self, found: int) -> None:
        if found:
            with in_record(str(self.location), found - 1):
                self.entry(found - 1)
        if self.num_episodes is not None and found < self.num_episodes:
            with in_record(str(self.location), found):
                raise DataError(
                    f"the file ends here, but {self.described_by} gives it "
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
