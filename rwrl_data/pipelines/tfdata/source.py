"""What a graph reads from: episodes in memory or in a cache, or shards that it parses itself."""

import atexit
import functools
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, TypeAlias

from rwrl_data.core.episodes import Episodes
from rwrl_data.datasets.dataset import Dataset, reader_for_samples, reader_of, reopened
from rwrl_data.files.locations import Location, PathLike
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.rwrl.reading import RwrlShards
from rwrl_data.formats.rwrl.writing import write
from rwrl_data.formats.writer import Content, Target
from rwrl_data.pipelines.tfdata.budget import Budget
from rwrl_data.pipelines.tfdata.gfile import is_read_by_tensorflow, tensorflow_location
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import Layout, Names
from rwrl_data.store.packing import Packer
from rwrl_data.support.fingerprint import fingerprint

GraphSource: TypeAlias = PathLike | Episodes | Dataset

_SHARE_HELD_WHOLE = 1 / 8  # Of the budget. Packing and the graph's copies take several times that.
_copies: dict[str, RwrlShards] = {}  # The temporary ones, by `_content_key`.


def open_source(
    source: GraphSource | Location, budget: Budget, keys: Names | None = None, **options: Any
) -> Episodes | RwrlShards:
    """`keys` are the samples', and `options` those of `open_dataset`."""
    if isinstance(source, Episodes):
        return source
    is_cached = options.get("cache") is not None
    if not isinstance(source, Dataset | Location) and not is_cached:
        source = tensorflow_location(source)
    reader = reader_for_samples(source, keys, **options)
    if reader.layout.encoded and reader.request.options.cache is None:
        return _held_or_cached(reader, int(budget.bytes * _SHARE_HELD_WHOLE))
    if needs_copy(reader):
        return _held_or_copied(reader, int(budget.bytes * _SHARE_HELD_WHOLE))
    return reader if isinstance(reader, RwrlShards) else reader.load()


def needs_copy(reader: Reader) -> bool:
    """Whether a graph can't map its cache, parse its files or decode them in place."""
    if reader.request.options.cache is not None or reader.layout.encoded:
        return False
    is_parsed = isinstance(reader, RwrlShards) and not reader.request.on_fault
    return not (is_parsed and is_read_by_tensorflow(reader.files[0]))


def copy_as_shards(episodes: Iterator[RawEpisode], layout: Layout, folder: str) -> RwrlShards:
    """Writes the episodes without their info, which no graph reads, and opens the result."""
    bare = ((leaves, entry._replace(info={})) for leaves, entry in episodes)
    write(Content(bare, layout, {}), Target(Location.of(folder)))
    copied = reader_of(folder)
    assert isinstance(copied, RwrlShards)
    return copied


def _held_or_cached(reader: Reader, most_bytes: int) -> Episodes:
    """Frames stay encoded. If the rest is large too, it is mapped from a temporary cache."""
    if reader.contents.sizes.sum() <= most_bytes:
        return reader.load()
    return reopened(reader, cache=_temporary_cache(os.getpid())).load()


@functools.cache
def _temporary_cache(process: int) -> str:
    return _temporary_folder()


def _temporary_folder() -> str:
    folder = tempfile.mkdtemp(prefix="rwrl_data-")
    atexit.register(_remove, folder, os.getpid())
    return folder


def _held_or_copied(reader: Reader, most_bytes: int) -> Episodes | RwrlShards:
    """Loads small data. Larger data is copied to shards that last as long as the process."""
    if (key := _content_key(reader)) in _copies:
        return _copies[key]
    layout, rest = reader.layout, reader.raw_episodes()
    packer = Packer(layout)
    for leaves, entry in rest:
        packer.append(leaves, entry)
        if packer.rows * layout.row_bytes > most_bytes:
            break
    else:
        return Episodes(packer.finish(), reader.metadata)
    held, folder = packer.finish(), _temporary_folder()
    episodes = itertools.chain(map(held.episode, range(len(held.catalog))), rest)
    copy = copy_as_shards(episodes, layout, folder)
    if reader.request.arrays is None:  # A dict's arrays may change unseen.
        _copies[key] = copy
    return copy


def _content_key(reader: Reader) -> str:
    """The same for two readers that give the same episodes."""
    reader.verify()
    files = [(str(x), x.exists() and x.current_stamp()) for x in (*reader.files, *reader.sidecars)]
    selected = [] if reader.selected is None else [reader.selected]
    return fingerprint(repr((files, reader.request.options)), selected)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the hook.
        shutil.rmtree(folder, ignore_errors=True)
