"""Where each record of some shards is, so that any set of them can be read."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rwrl_data.formats.files import ChangedError
from rwrl_data.formats.tfrecord.records import RecordFile
from rwrl_data.formats.tfrecord.shard import Shard
from rwrl_data.support.arrays import Array, offsets
from rwrl_data.support.errors import DataError
from rwrl_data.support.threads import mapped

# Remote files are read ahead by this much: little for headers, more for records.
_HEADER_READ, _RECORD_READ = 2**14, 2**20


class RecordIndex:
    """Made from the records' headers alone. Records are numbered through all shards."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        threads = 0 if shards[0].location.is_local else 16  # They only hide a network's latency.
        walked, gzipped = zip(*mapped(_walk, shards, threads), strict=True)
        self.lengths, self.checksums = np.concatenate(walked).T
        self._first_records = offsets(np.array([len(records) for records in walked]))
        self._content_before = offsets(self.lengths)
        self.shard_of = np.repeat(np.arange(len(walked)), np.diff(self._first_records))
        self.is_gzipped: Array = np.array(gzipped)[self.shard_of]

    def records(self, numbers: Array) -> Iterator[tuple[Shard, int, bytes]]:
        """Each one's shard, its number there and its content. `numbers` ascend."""
        for number, group in itertools.groupby(
            numbers.tolist(), lambda record: int(self.shard_of[record])
        ):
            shard, first = self._shards[number], int(self._first_records[number])
            try:
                yield from self._records_of(shard, first, group)
            except (DataError, FileNotFoundError):
                shard.location.verify()  # Another file in its place is no damage.
                raise

    def _records_of(
        self, shard: Shard, first: int, records: Iterable[int]
    ) -> Iterator[tuple[Shard, int, bytes]]:
        # The checksums tie each record to the index, so a long run outlives a `touch` or a copy.
        unpinned = dataclasses.replace(shard.location, stamp=None)
        with RecordFile(unpinned, block_size=_RECORD_READ) as file:
            for record in records:
                before = self._content_before[record] - self._content_before[first]
                file.seek(record - first, int(before))
                content = next(iter(file), None)
                if content is None or file.checksum != self.checksums[record]:
                    raise ChangedError.of(file.name)
                yield shard, record - first, content


def _walk(shard: Shard) -> tuple[Array, bool]:
    """Each record's length and checksum, and whether the file is gzipped."""
    with RecordFile(shard.location, block_size=_HEADER_READ) as file:
        records = np.fromiter(iter(file.skip, None), np.dtype((np.int64, 2)))
        shard.check_count(len(records))
        return records, file.gzipped
