"""Writing episodes in any format that has a writer."""

import importlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

from rwrl_data.core.episode import Episode
from rwrl_data.core.episodes import Episodes, checked_episodes, episode_store
from rwrl_data.formats.dataset import Dataset, reader_of
from rwrl_data.formats.files import Location, PathLike
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.rwrl.published import names_of_folder
from rwrl_data.formats.rwrl.writing import even_counts, write_dataset
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import Layout
from rwrl_data.support.arguments import flag
from rwrl_data.support.errors import DataWarning, unknown_name, warn
from rwrl_data.support.progress import progress

# Each has `write(episodes, layout, metadata, target, overwrite)`, which holds a few episodes at a
# time, writes whole or not at all, and returns a sentence for each kind of thing that was lost.
_WRITERS = {"d4rl": "d4rl.writing", "minari": "minari.writing", "rlds": "rlds.writing"}
WRITTEN_FORMATS = ("shards", *_WRITERS)
_SUFFIXES = {".hdf5": "d4rl", ".h5": "d4rl"}
_OTHERS_SUFFIXES = {".npz", ".npy", ".parquet", ".arrow", ".feather", ".csv", ".json", ".jsonl"}
_OTHERS_SUFFIXES |= {".pkl", ".pickle", ".pt", ".pth", ".zarr", ".mat", ".zip", ".tar", ".gz"}


def save(
    episodes: Episodes | Dataset | Iterable[Episode],
    path: PathLike,
    *,
    format: str | None = None,
    num_shards: int | None = None,
    overwrite: bool = False,
    compress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Writes episodes, in order and in bounded memory. It happens whole or not at all.

    Shards hold everything. Any other format gives a `DataWarning` for what it can't hold.

    Args:
        episodes: `Episodes`, a `Dataset`, or any iterable of `Episode`s with one spec.
        path: a folder, or for D4RL a file. Shards may go to an fsspec URL.
        format: 'shards', 'd4rl', 'minari' or 'rlds'. By default D4RL for a name that ends in .hdf5
            or .h5, and otherwise shards.
        num_shards: for shards. By default, one for each 16 MiB.
        overwrite: replace a dataset that is there. Other files in the folder are kept.
        compress: gzip each shard.
        storage_options: for the URL's fsspec file system.

    Raises:
        FileExistsError: a dataset is there, and `overwrite` is off.
        ValueError: the name's ending is that of a format which isn't written.

    Example:
        >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
        >>> rd.save([episode, episode], "shards", num_shards=2)
        >>> rd.save(rd.open_dataset("shards"), "flat.hdf5")
        >>> len(rd.load("flat.hdf5"))
        2
    """
    if isinstance(episodes, str | Mapping) or not isinstance(episodes, Iterable):
        raise TypeError(
            "save takes Episodes, a Dataset or [episode, ...], and then the path; not a "
            f"{type(episodes).__name__}."
        )
    target = Location.of(path, storage_options)
    for loss in write(episodes, target, format, num_shards, overwrite, compress):
        warn(f"{target}: {loss}", DataWarning)


def write(
    episodes: Episodes | Dataset | Iterable[Episode],
    target: Location,
    format: str | None = None,
    num_shards: int | None = None,
    overwrite: bool = False,
    compress: bool = False,
) -> list[str]:
    """`save`. It returns a sentence for each kind of thing that the result doesn't hold."""
    format, overwrite = _format_for(target, format), flag("overwrite", overwrite)
    if format != "shards":
        if num_shards is not None or flag("compress", compress) or not target.is_local:
            raise ValueError(
                f"The format {format!r} is written to a plain, local path, without num_shards "
                "and compress."
            )
        writer = importlib.import_module(f"{__package__}.{_WRITERS[format]}")
        return list(writer.write(*_content_of(episodes), target, overwrite))
    if num_shards is not None and not isinstance(episodes, Sized):
        even_counts(0, num_shards)  # So that a bad number is refused before the episodes are used.
        with tempfile.TemporaryDirectory(prefix="rwrl_data-") as folder:  # To count them.
            write(episodes, Location.of(folder))
            return write(
                Dataset(reader_of(folder)), target, format, num_shards, overwrite, compress
            )
    counts = None if num_shards is None else even_counts(len(episodes), num_shards)  # type: ignore[arg-type]
    content = _content_of(episodes)
    write_dataset(
        *content, target, episodes_per_shard=counts, overwrite=overwrite, compress=compress
    )
    return []


class _Content(NamedTuple):
    episodes: Iterator[RawEpisode]
    layout: Layout
    metadata: Mapping[str, Any]


def _format_for(target: Location, format: str | None) -> str:
    if format is not None and format not in WRITTEN_FORMATS:
        raise unknown_name("format to write", format, WRITTEN_FORMATS)
    suffix = os.path.splitext(target.name)[1].lower()
    implied = _SUFFIXES.get(suffix)
    if format is None and suffix in _OTHERS_SUFFIXES:
        raise ValueError(
            f"{target}: no {suffix} file is written. Name an .hdf5 file, or a folder for shards, "
            "Minari or RLDS."
        )
    if format is not None and (format == "d4rl") != (implied == "d4rl"):
        raise ValueError(
            f"{target}: D4RL data, and only that, has a name that ends in .hdf5 or .h5."
        )
    return format or implied or "shards"


def _content_of(source: Episodes | Dataset | Iterable[Episode]) -> _Content:
    if isinstance(source, Dataset):
        reader = reader_of(source)
        return _Content(reader.raw_episodes(), reader.layout, _metadata_of(reader))
    if isinstance(source, Episodes):
        episodes = map(episode_store(source).episode, range(len(source)))
        return _Content(_counted(episodes, len(source)), source.layout, source.metadata)
    layout, checked = checked_episodes(source)
    return _Content(_counted(checked, None), layout, {})


def _metadata_of(reader: Reader) -> dict[str, Any]:
    metadata = dict(reader.metadata)
    if reader.files and (names := names_of_folder(reader.files[0].parent)):
        metadata.setdefault("environment", names)  # The new place may not tell it.
    return metadata


def _counted(episodes: Iterable[RawEpisode], total: int | None) -> Iterator[RawEpisode]:
    with progress("Writing", total, unit=" episodes") as bar:
        for episode in episodes:
            yield episode
            bar.update()
