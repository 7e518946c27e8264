"""Where each record of a sharded dataset is, so that any set of episodes can be read."""

import concurrent.futures
import itertools
import threading
from collections.abc import Iterator

import numpy as np

from rwrl_data.formats.tfrecord.records import RecordFile
from rwrl_data.formats.tfrecord.sharded import Shard, ShardedDataset
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.support.arrays import Array, offsets
from rwrl_data.support.errors import DataError, in_record
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.support.threads import mapped

# Remote files are read ahead by this much: little for headers, more for records.
_HEADER_READ, _RECORD_READ = 2**14, 2**20


class RecordIndex:
    """Made from the records' headers alone. Records are numbered through all shards."""

    def __init__(self, dataset: ShardedDataset) -> None:
        self.dataset = dataset
        threads = 0 if dataset.files[0].is_local else 16  # Threads only hide a network's latency.
        walked, gzipped = zip(*mapped(_walk, dataset.shards, threads), strict=True)
        self.lengths, self._checksums = np.concatenate(walked).T
        self._first_records = offsets(np.array([len(records) for records in walked]))
        self._content_before = offsets(self.lengths)
        self.shard_of = np.repeat(np.arange(len(walked)), np.diff(self._first_records))
        self.is_gzipped: Array = np.array(gzipped)[self.shard_of]

    def fingerprint(self) -> str:
        catalogs = [[entry[:4] for entry in shard.entries or ()] for shard in self.dataset.shards]
        leaves = [(leaf.path, leaf.describe()) for leaf in self.dataset.layout.leaves]
        return fingerprint((leaves, catalogs), [self.lengths, self._checksums])

    def episodes(self, records: Array, cancelled: threading.Event) -> Iterator[RawEpisode]:
        """The episodes of these records, which ascend. One file is open at a time."""
        for number, group in itertools.groupby(
            records.tolist(), lambda record: int(self.shard_of[record])
        ):
            shard, first = self.dataset.shards[number], int(self._first_records[number])
            with RecordFile(shard.location, block_size=_RECORD_READ) as file:
                for record in group:
                    if cancelled.is_set():
                        raise concurrent.futures.CancelledError
                    file.seek(
                        record - first,
                        int(self._content_before[record] - self._content_before[first]),
                    )
                    content = next(iter(file), None) if file.size == shard.size else None
                    if content is None or file.checksum != self._checksums[record]:
                        with in_record(file.name, record - first):
                            raise DataError("the file has changed since the stream was opened.")
                    yield self.dataset.decode(shard, record - first, content)


def _walk(shard: Shard) -> tuple[Array, bool]:
    """Each record's length and checksum, and whether the file is gzipped."""
    with RecordFile(shard.location, block_size=_HEADER_READ) as file:
        records = np.fromiter(iter(file.skip, None), np.dtype((np.int64, 2)))
        shard.check_count(len(records))
        return records, file.gzipped
