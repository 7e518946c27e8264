"""Writing episodes in any format that has a writer."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from rwrl_data.core.episode import Episode
from rwrl_data.core.episodes import Episodes, checked_episodes, episode_store
from rwrl_data.datasets.dataset import Dataset, reader_of
from rwrl_data.datasets.registry import FORMATS, refuse_other_formats
from rwrl_data.files.locations import Location, PathLike
from rwrl_data.formats.passes.parts import HeldReader
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.writer import Content, Target
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import Layout
from rwrl_data.support.arguments import flag, real_number
from rwrl_data.support.errors import DataWarning, require, unknown_name, warn
from rwrl_data.support.progress import progress
from rwrl_data.support.workers import Workers, checked_workers, is_here

WRITTEN_FORMATS = {kind.name: kind for kind in reversed(FORMATS) if kind.writer}
_UNWRITTEN_SUFFIXES = {".npz", ".npy", ".parquet", ".arrow", ".feather", ".csv", ".json", ".jsonl"}
_UNWRITTEN_SUFFIXES |= {".pkl", ".pickle", ".pt", ".pth", ".zarr", ".mat", ".zip", ".tar", ".gz"}


def save(
    episodes: Episodes | Dataset | Iterable[Episode],
    path: PathLike,
    *,
    format: str | None = None,
    num_shards: int | None = None,
    overwrite: bool = False,
    compress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    fps: float | None = None,
    workers: Workers = None,
) -> None:
    """Writes episodes, in order and in bounded memory. It happens whole or not at all.

    Shards hold everything. Any other format gives a `DataWarning` for what it can't hold.
    Shards and RLDS keep JPEG and PNG frames that are encoded as they are. Video is decoded.
    For LeRobot, cameras become AV1 video. If saving a `Dataset` as shards, RLDS or LeRobot is
    killed, the same call goes on from the parts that were finished.

    Args:
        episodes: `Episodes`, a `Dataset`, or any iterable of `Episode`s with one spec.
        path: a folder, or for D4RL a file. Shards may go to an fsspec URL.
        format: 'shards', 'd4rl', 'minari', 'rlds' or 'lerobot'. By default D4RL for a name that
            ends in .hdf5 or .h5, and otherwise shards.
        num_shards: for shards. By default, about one for each 16 MiB.
        overwrite: replace a dataset that is there. Other files in the folder are kept.
        compress: gzip each shard.
        storage_options: for the URL's fsspec file system.
        fps: for LeRobot, the steps a second. By default those that the metadata states.
        workers: a number of processes, or any `concurrent.futures.Executor`, such as a Dask
            client's. The files don't depend on it.

    Raises:
        FileExistsError: a dataset is there, and `overwrite` is off.
        ValueError: the name's ending is that of a format which isn't written.

    Example:
        >>> rd.save(rd.Episodes.example(), "shards", num_shards=2)
        >>> rd.save(rd.open_dataset("shards"), "flat.hdf5")
        >>> len(rd.load("flat.hdf5"))
        2
    """
    if isinstance(episodes, str | Mapping) or not isinstance(episodes, Iterable):
        raise TypeError(
            "save takes Episodes, a Dataset or [episode, ...], and then the path; not a "
            f"{type(episodes).__name__}."
        )
    target = Target(
        Location.of(path, storage_options),
        overwrite=flag("overwrite", overwrite),
        num_shards=num_shards,
        compress=flag("compress", compress),
        fps=fps,
        workers=checked_workers(workers),
    )
    for loss in write(episodes, target, format):
        warn(f"{target.location}: {loss}", DataWarning)


def write(
    source: Episodes | Dataset | Iterable[Episode] | Content, target: Target, format: str | None
) -> list[str]:
    """Returns a sentence for each kind of thing that the format can't hold."""
    kind = _format_for(target.location, format)
    if target.fps is not None:
        real_number("fps", target.fps, 0.01, 10_000)
        if kind.name != "lerobot":
            raise ValueError(f"fps is for the format 'lerobot', and not for {kind.name!r}.")
    check = functools.partial(refuse_other_formats, written=kind)
    writer = require(str(kind.writer), kind.name, f"Writing {kind.title}")
    content = _with_frames_decoded(_content_of(source), kind)
    if not is_here(target.workers) and (content.reader is None or not kind.writes_in_parts):
        warn(
            "This process writes alone. workers= needs Episodes or a Dataset, and the format "
            "'shards', 'rlds' or 'lerobot'."
        )
    return list(writer.write(content, dataclasses.replace(target, check_folder=check)))


def _with_frames_decoded(content: Content, kind: type[Reader]) -> Content:
    """Decodes the leaves that the writer doesn't take encoded, going by the first episode."""
    layout, reader = content.layout, content.reader
    if not layout.encoded:
        return content
    if reader is None:
        first = list(itertools.islice(content.episodes, 1))
        content = content._replace(episodes=itertools.chain(first, content.episodes))
    else:
        first = list(itertools.islice(reader.raw_episodes(), 1))
    kept = {
        path: codec
        for leaves, _ in first
        for path in layout.encoded
        if (codec := kind.written_codec(leaves[path]))
    }
    return content.with_frames_only_for(Layout(layout.leaves, kept))


def _format_for(location: Location, name: str | None) -> type[Reader]:
    if name is not None and name not in WRITTEN_FORMATS:
        raise unknown_name("format to write", name, WRITTEN_FORMATS)
    suffix = os.path.splitext(location.name)[1].lower()
    if name is None and suffix in _UNWRITTEN_SUFFIXES:
        choices = (
            f"{kind.title} to {' or '.join(kind.written_suffixes) or 'a folder'}"
            for kind in WRITTEN_FORMATS.values()
        )
        raise ValueError(f"{location}: no {suffix} file is written, only {', '.join(choices)}.")
    for kind in WRITTEN_FORMATS.values():
        is_implied = suffix in kind.written_suffixes
        if name is not None and kind.written_suffixes and is_implied != (kind.name == name):
            raise ValueError(
                f"{location}: {kind.title} data, and only that, has a name that ends in "
                f"{' or '.join(kind.written_suffixes)}."
            )
        if is_implied:
            return kind
    return WRITTEN_FORMATS[name or "shards"]


def _content_of(source: Episodes | Dataset | Iterable[Episode] | Content) -> Content:
    if isinstance(source, Content):
        return source
    count = source.__len__ if isinstance(source, Sized) else None
    if isinstance(source, Dataset):
        reader = reader_of(source)
        return Content(
            reader.raw_episodes(), reader.layout, reader.metadata_for_copy(), count, reader
        )
    if isinstance(source, Episodes):
        episodes = map(episode_store(source).episode, range(len(source)))
        counted = _counted(episodes, len(source))
        return Content(counted, source.layout, source.metadata, count, HeldReader(source))
    layout, checked = checked_episodes(source)
    return Content(_counted(checked, None), layout, {}, count)


def _counted(episodes: Iterable[RawEpisode], total: int | None) -> Iterator[RawEpisode]:
    with progress("Writing", total, unit=" episodes") as bar:
        for episode in episodes:
            yield episode
            bar.update()
