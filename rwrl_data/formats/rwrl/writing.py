"""Writing RWRL shards."""

import contextlib
import gzip
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, cast

from rwrl_data.core.episode import Episode
from rwrl_data.core.episodes import Episodes, episode_store
from rwrl_data.formats.files import Location, PathLike
from rwrl_data.formats.rwrl.manifest import MANIFEST, Manifest
from rwrl_data.formats.rwrl.record import RecordCodec
from rwrl_data.formats.rwrl.staging import staged
from rwrl_data.formats.tfrecord.example import encode_example
from rwrl_data.formats.tfrecord.records import write_record
from rwrl_data.formats.tfrecord.shard_names import STEM, ShardName
from rwrl_data.store.catalog import Entry, RawEpisode
from rwrl_data.store.layout import Layout
from rwrl_data.support import limits
from rwrl_data.support.arguments import flag, whole_number
from rwrl_data.support.progress import progress

SHARD_BYTES = 16 * 2**20


def save(
    episodes: Episodes | Iterable[Episode],
    path: PathLike,
    *,
    num_shards: int | None = None,
    overwrite: bool = False,
    compress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Writes episodes, in order, as RWRL shards with a manifest. It happens whole or not at all.

    Args:
        episodes: what to write.
        path: a folder, or the fsspec URL of one.
        num_shards: by default, one for each 16 MiB.
        overwrite: replace a dataset that is there. Other files in the folder are kept.
        compress: gzip each shard.
        storage_options: for the URL's fsspec file system.

    Raises:
        FileExistsError: a dataset is there, and `overwrite` is off.

    Example:
        >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
        >>> episodes = rd.Episodes.from_episodes([episode, episode])
        >>> rd.save(episodes, "shards", num_shards=2)
        >>> len(rd.load("shards"))
        2
    """
    if isinstance(episodes, str) or not isinstance(episodes, Iterable):
        raise TypeError(
            f"save takes Episodes or [episode, ...], and then the path; not {episodes!r}."
        )
    held = episodes if isinstance(episodes, Episodes) else Episodes.from_episodes(episodes)
    with progress("Writing", len(held), unit=" episodes") as bar:

        def raw_episodes() -> Iterator[RawEpisode]:
            for index in range(len(held)):
                yield episode_store(held).episode(index)
                bar.update()

        write_dataset(
            raw_episodes(),
            held.layout,
            held.metadata,
            Location.of(path, storage_options),
            episodes_per_shard=None if num_shards is None else even_counts(len(held), num_shards),
            overwrite=overwrite,
            compress=compress,
        )


def even_counts(episodes: int, num_shards: int) -> list[int]:
    """How many episodes each shard gets."""
    limits.SHARDS.check(whole_number("num_shards", num_shards), "Can't save: the dataset")
    least, larger = divmod(episodes, int(num_shards))
    return [least + (number < larger) for number in range(num_shards)]


def write_dataset(
    episodes: Iterator[RawEpisode],
    layout: Layout,
    metadata: Mapping[str, Any],
    target: Location,
    *,
    episodes_per_shard: list[int] | None = None,
    overwrite: bool = False,
    compress: bool = False,
) -> None:
    """Holds one episode at a time. Without `episodes_per_shard`, shards are cut by size."""
    overwrite = flag("overwrite", overwrite)
    compress = flag("compress", compress)
    codec = RecordCodec.for_writing(layout)
    entries: list[Entry] = []
    counts: list[int] = []
    if episodes_per_shard is None:
        groups = _by_size(episodes, layout)
    else:
        groups = (itertools.islice(episodes, count) for count in episodes_per_shard)
    with staged(target, overwrite) as stage:
        for number, group in enumerate(groups):
            with (stage / str(number)).open("wb") as file:
                written = write_shard(file, codec, group, compress=compress)
            entries += written
            counts.append(len(written))
        with (stage / MANIFEST).open("wb") as file:
            file.write(Manifest(layout, counts, entries, metadata).encode())
        for number in range(len(counts)):
            (stage / str(number)).move_to(stage / str(ShardName(STEM, number, len(counts))))


def write_shard(
    file: BinaryIO, codec: RecordCodec, episodes: Iterable[RawEpisode], *, compress: bool = False
) -> list[Entry]:
    entries = []
    with contextlib.ExitStack() as stack:
        if compress:
            zipped = gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0)
            file = cast(BinaryIO, stack.enter_context(zipped))
        for leaves, entry in episodes:
            write_record(file, encode_example(codec.encode(leaves, entry)))
            entries.append(entry)
    return entries


def _by_size(episodes: Iterator[RawEpisode], layout: Layout) -> Iterator[Iterable[RawEpisode]]:
    size = 0

    def shard_of(episode: RawEpisode) -> int:
        nonlocal size
        before, size = size, size + (episode[1].length + 1) * layout.row_bytes
        return before // SHARD_BYTES

    for _, group in itertools.groupby(episodes, shard_of):
        yield group
    if size == 0:
        yield ()
