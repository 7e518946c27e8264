"""Writing RWRL shards."""

import contextlib
import functools
import gzip
import hashlib
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, cast

from rwrl_data.files.locations import Location, listing
from rwrl_data.files.tfrecord.example import encode_example
from rwrl_data.files.tfrecord.records import write_record
from rwrl_data.files.tfrecord.shard_names import STEM, ShardName, is_shard
from rwrl_data.formats.passes.parts import HeldReader, Part, PartSize, cut_by_counts, cut_by_size
from rwrl_data.formats.passes.resuming import PartFiles
from rwrl_data.formats.request import ReadOptions, Request
from rwrl_data.formats.rwrl.manifest import MANIFEST, Manifest, entries_from_json, entries_to_json
from rwrl_data.formats.rwrl.reading import RwrlShards
from rwrl_data.formats.rwrl.record import RecordCodec
from rwrl_data.formats.writer import Content, Target, in_parts
from rwrl_data.store.catalog import Entry, RawEpisode
from rwrl_data.store.layout import Layout
from rwrl_data.support import limits
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.json_values import to_json

SHARD_BYTES = 16 * 2**20
_MOST_COUNTED_PARTS = 1024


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
    RecordCodec.for_writing(content.layout)  # Refuses a layout before any worker starts.
    parts, counts_by_part = _cut(content, target, episodes_per_shard)
    write_part = functools.partial(_write_part, counts_by_part, target.compress)
    with in_parts(content, target, dataset_files, parts, write_part) as (stage, written):
        shards = [(files, shard) for result, files in written for shard in result]
        if episodes_per_shard is None:  # A part is empty if all of its episodes were skipped.
            shards = [(files, shard) for files, shard in shards if shard["checksums"]] or shards[:1]
        digest, entries, counts = hashlib.blake2b(digest_size=16), list[Entry](), []
        for number, (files, shard) in enumerate(shards):
            files.place(shard["name"], stage / str(ShardName(STEM, number, len(shards))))
            digest.update(bytes.fromhex(shard["checksums"]) + b"end of shard")
            entries += entries_from_json(shard["entries"])
            counts.append(len(shard["entries"]["length"]))
        manifest = Manifest(content.layout, counts, entries, content.metadata, digest.hexdigest())
        with (stage / MANIFEST).open("wb") as file:
            file.write(manifest.encode())
    return len(entries)


def _cut(
    content: Content, target: Target, episodes_per_shard: list[int] | None
) -> tuple[list[Part], list[list[int]] | None]:
    """The parts, each of whole shards; and if they are given, the counts of each part's shards."""
    reader = content.reader
    if episodes_per_shard is None:
        size = PartSize(SHARD_BYTES, 64 * SHARD_BYTES, decodes=not content.layout.encoded)
        return cut_by_size(reader, size) if reader else [Part()], None
    if isinstance(reader, HeldReader) and target.workers is None:
        reader = None  # Parts would give the same shards, and episodes in memory don't resume.
    each = -(-len(episodes_per_shard) // _MOST_COUNTED_PARTS)
    groups = [episodes_per_shard[at : at + each] for at in range(0, len(episodes_per_shard), each)]
    parts = cut_by_counts(reader, list(map(sum, groups))) if reader else None
    return (parts, groups) if parts else ([Part()], [episodes_per_shard])


def _write_part(
    counts_by_part: Sequence[Sequence[int]] | None,
    compress: bool,
    content: Content,
    number: int,
    files: PartFiles,
) -> list[Any]:
    """For each shard: its name among the files, its records' checksums, and its entries."""
    episodes, codec, shards = content.episodes, RecordCodec.for_writing(content.layout), list[Any]()
    if counts_by_part is None:
        groups = _by_size(episodes, content.layout)
    else:
        groups = (itertools.islice(episodes, count) for count in counts_by_part[number])
    first = getattr(content.reader, "first_number", 0)
    for group in groups:
        checksums, name = bytearray(), str(len(shards))
        with files.new(name).open("wb") as file:
            entries = write_shard(file, codec, group, compress=compress, tally=checksums.extend)
        listed = entries_to_json(entries, first)
        shards.append({"name": name, "checksums": checksums.hex(), "entries": listed})
        first += len(entries)
    if next(episodes, None) is not None:  # It also lets a reader finish its checks.
        raise ValueError("Can't save the episodes: there are more than were counted.")
    return shards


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
