"""Shards, and where each of their records is, so that any set of records can be read."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rwrl_data.files.locations import ChangedError, Location
from rwrl_data.files.tfrecord.records import FRAME_BYTES, Origin, RecordFile, unframed
from rwrl_data.store.catalog import Entry
from rwrl_data.support.arrays import Array, offsets
from rwrl_data.support.errors import DataError, counted, in_record
from rwrl_data.support.threads import Job, ReadAhead, mapped

# How far a remote file is read ahead: to the next header alone, or where all of it must be read.
_HEADER_READ, _BULK_READ = 64, 2**20
# Less than this between two wanted parts of a remote file is cheaper to fetch than to skip.
_SMALL_GAP = 2**11
_RUN_BYTES, _BYTES_AHEAD, _MOST_REQUESTS = 2**18, 2**20, 6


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
            is_fetched = not shard.location.is_local and not self.is_gzipped[first]
            read = self._fetched_records if is_fetched else self._records_of
            try:
                yield from read(shard, first, group)
            except (DataError, FileNotFoundError):
                shard.location.verify()  # Another file in its place is no damage.
                raise

    def origin_of(self, record: int) -> Origin | None:
        shard = self.shard_of[record]
        start = self._bytes_between(int(self._first_records[shard]), record)
        return Origin.of(self._shards[shard].location, self.is_gzipped[record], start)

    def _records_of(
        self, shard: Shard, first: int, records: Iterable[int]
    ) -> Iterator[tuple[Shard, int, bytes]]:
        # The checksums tie each record to the index, so a long run outlives a `touch` or a copy.
        current = dataclasses.replace(shard.location, stamp=None)
        if not current.is_local:  # Reading a pinned file outlasts failed requests.
            current = current.pinned()
        with RecordFile(current, block_size=_BULK_READ) as file:
            for record in records:
                before = self._content_before[record] - self._content_before[first]
                file.seek(record - first, int(before))
                content = next(iter(file), None)
                if content is None or file.checksum != self.checksums[record]:
                    raise ChangedError.of(file.name)
                yield shard, record - first, content

    def _fetched_records(
        self, shard: Shard, first: int, records: Iterable[int]
    ) -> Iterator[tuple[Shard, int, bytes]]:
        """Fetches remote records by exact ranges, several at once. Read-ahead would waste bytes."""
        runs = self._runs(records)

        def start_of(record: int) -> int:
            return self._bytes_between(first, record)

        def job_for(number: int) -> Job[bytes] | None:
            if number >= len(runs):
                return None
            bounds = start_of(runs[number][0]), start_of(runs[number][-1] + 1)
            return functools.partial(_fetch, shard, *bounds)

        largest = max(self._bytes_between(run[0], run[-1] + 1) for run in runs)
        ahead = min(_BYTES_AHEAD // largest, _MOST_REQUESTS, len(runs) - 1)
        with contextlib.closing(ReadAhead[bytes](ahead, depth=ahead)) as jobs:
            for number, run in enumerate(runs):
                fetched = memoryview(jobs.result(number, job_for) or b"")
                for record in run:
                    start, stop = (self._bytes_between(run[0], x) for x in (record, record + 1))
                    content = unframed(fetched[start:stop], int(self.checksums[record]))
                    if content is None:  # Reading it the slow way tells what is wrong.
                        yield from self._records_of(shard, first, [record])
                    else:
                        yield shard, record - first, content

    def _runs(self, records: Iterable[int]) -> list[list[int]]:
        """Records that lie close enough to be fetched in one request."""
        runs: list[list[int]] = []
        for record in records:
            is_close = runs and self._bytes_between(runs[-1][-1] + 1, record) < _SMALL_GAP
            if is_close and self._bytes_between(runs[-1][0], record + 1) <= _RUN_BYTES:
                runs[-1].append(record)
            else:
                runs.append([record])
        return runs

    def _bytes_between(self, first: int, record: int) -> int:
        content = self._content_before[record] - self._content_before[first]
        return int(content) + (record - first) * FRAME_BYTES


def _fetch(shard: Shard, start: int, stop: int) -> bytes:
    """Nothing if it fails: opening the file then tells an outage from a change."""
    try:
        content: bytes = shard.location.filesystem.cat_file(
            shard.location.path, start=start, end=stop
        )
    except Exception:
        return b""
    return content


def _walk(shard: Shard) -> tuple[Array, bool]:
    """Each record's length and checksum, and whether the file is gzipped."""
    try:
        return _walk_with(shard, _read_ahead(shard))
    except ValueError as error:
        if isinstance(error, DataError):
            raise
        return _walk_with(shard, _BULK_READ)  # A server without ranges can give a small file whole.


def _walk_with(shard: Shard, read_ahead: int) -> tuple[Array, bool]:
    with RecordFile(shard.location, block_size=read_ahead) as file:
        records = np.fromiter(iter(file.skip, None), np.dtype((np.int64, 2)))
        shard.check_count(len(records))
        return records, file.gzipped


def _read_ahead(shard: Shard) -> int:
    if shard.location.is_local:
        return _HEADER_READ
    with RecordFile(shard.location, block_size=_HEADER_READ) as file:
        if file.gzipped:
            return _BULK_READ
        length = shard.size // shard.num_episodes if shard.num_episodes else (file.skip() or [0])[0]
    return _BULK_READ if length < _SMALL_GAP else _HEADER_READ
