"""Writing RWRL shards."""

import contextlib
import gzip
import hashlib
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, cast

from rwrl_data.files.locations import Location, listing
from rwrl_data.files.tfrecord.example import encode_example
from rwrl_data.files.tfrecord.records import write_record
from rwrl_data.files.tfrecord.shard_names import STEM, ShardName, is_shard
from rwrl_data.formats.request import ReadOptions, Request
from rwrl_data.formats.rwrl.manifest import MANIFEST, Manifest
from rwrl_data.formats.rwrl.reading import RwrlShards
from rwrl_data.formats.rwrl.record import RecordCodec
from rwrl_data.formats.writer import Content, Target
from rwrl_data.store.catalog import Entry, RawEpisode
from rwrl_data.store.layout import Layout
from rwrl_data.support import limits
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.json_values import to_json

SHARD_BYTES = 16 * 2**20


def even_counts(episodes: int, num_shards: int) -> list[int]:
    """How many episodes each shard gets."""
    limits.SHARDS.check(whole_number("num_shards", num_shards), "Can't save: the dataset")
    least, larger = divmod(episodes, int(num_shards))
    return [least + (number < larger) for number in range(num_shards)]


def write(content: Content, target: Target) -> list[str]:
    """Shards hold everything. Without `num_shards`, they are cut by size."""
    if target.num_shards is None:
        _write(content, target, None)
    elif content.count_episodes is not None:
        _write(content, target, even_counts(content.count_episodes(), target.num_shards))
    else:  # Episodes that can be read only once are counted by writing a temporary copy.
        even_counts(0, target.num_shards)  # Refuses a bad number before they are used up.
        with tempfile.TemporaryDirectory(prefix="rwrl_data-") as name:
            count = _write(content, Target(folder := Location.of(name)), None)
            copy = RwrlShards(Request(folder, folder.children(), ReadOptions()))
            write(
                content._replace(episodes=copy.raw_episodes(), count_episodes=lambda: count), target
            )
    return []


def _write(content: Content, target: Target, episodes_per_shard: list[int] | None) -> int:
    """Returns the number of episodes."""
    episodes, layout, metadata, _ = content
    codec = RecordCodec.for_writing(layout)
    entries: list[Entry] = []
    counts: list[int] = []
    digest = hashlib.blake2b(digest_size=16)
    if episodes_per_shard is None:
        groups = _by_size(episodes, layout)
    else:
        groups = (itertools.islice(episodes, count) for count in episodes_per_shard)
    with target.staged(dataset_files) as stage:
        for number, group in enumerate(groups):
            with (stage / str(number)).open("wb") as file:
                written = write_shard(
                    file, codec, group, compress=target.compress, tally=digest.update
                )
            digest.update(b"end of shard")
            entries += written
            counts.append(len(written))
        if next(episodes, None) is not None:  # It also lets a reader finish its checks.
            raise ValueError(
                f"Can't save {target.location}: there are more episodes than were counted."
            )
        with (stage / MANIFEST).open("wb") as file:
            file.write(Manifest(layout, counts, entries, metadata, digest.hexdigest()).encode())
        for number in range(len(counts)):
            (stage / str(number)).move_to(stage / str(ShardName(STEM, number, len(counts))))
    return len(entries)


def dataset_files(folder: Location) -> list[Location]:
    files = [file for file in folder.children() if file.name == MANIFEST or is_shard(file.name)]
    if others := [file for file in files if not file.name.startswith((MANIFEST, f"{STEM}-"))]:
        raise FileExistsError(
            f"{folder} holds shards of another name ({listing(others, 3)}). Name another folder."
        )
    return files


def write_shard(
    file: BinaryIO,
    codec: RecordCodec,
    episodes: Iterable[RawEpisode],
    *,
    compress: bool = False,
    tally: Callable[[bytes], object] = len,
    with_infos: bool = False,
) -> list[Entry]:
    """`tally` is given each record's checksum. `with_infos` is for a manifest without entries."""
    entries = []
    with contextlib.ExitStack() as stack:
        if compress:
            zipped = gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0)
            file = cast(BinaryIO, stack.enter_context(zipped))
        for leaves, entry in episodes:
            note = json.dumps(to_json(entry.info, "info")) if with_infos and entry.info else ""
            tally(write_record(file, encode_example(codec.encode(leaves, entry), note.encode())))
            entries.append(entry)
    return entries


def _by_size(episodes: Iterator[RawEpisode], layout: Layout) -> Iterator[Iterable[RawEpisode]]:
    size = 0

    def shard_of(episode: RawEpisode) -> int:
        nonlocal size
        leaves, entry = episode
        pictures = sum(leaves[path].stored_bytes for path in layout.encoded)
        before, size = size, size + (entry.length + 1) * layout.row_bytes + pictures
        return before // SHARD_BYTES

    for _, group in itertools.groupby(episodes, shard_of):
        yield group
    if size == 0:
        yield ()
