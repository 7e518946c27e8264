"""From a path to the dataset that is there."""

from collections.abc import Mapping
from typing import Any

from rwrl_data.core.episodes import Episodes
from rwrl_data.formats.dataset import Dataset
from rwrl_data.formats.files import Location, PathLike, listing
from rwrl_data.formats.manifest import MANIFEST
from rwrl_data.formats.rwrl_shards import RwrlShards
from rwrl_data.formats.shard_names import choose_shards


def load(
    path: PathLike,
    *,
    split: str | None = None,
    allow_missing: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Episodes:
    """Reads a dataset into memory, verifying every checksum.

    Args:
        path: a folder, a file, a glob or an fsspec URL.
        split: which set of shards to read, where a folder holds several.
        allow_missing: read the shards that are there, though others are missing.
        storage_options: for the URL's fsspec file system.

    Raises:
        FileNotFoundError: no dataset is there.
        DataError: a file is damaged, missing from its set, or at odds with the others.
    """
    location = Location.of(path, storage_options)
    return open_dataset(location, split=split, allow_missing=allow_missing).read()


def open_dataset(
    path: PathLike | Location,
    *,
    split: str | None = None,
    allow_missing: bool = False,
    num_shards: int | None = None,
) -> Dataset:
    """Finds the files and the spec, and reads nothing more."""
    given = Location.of(path)
    if given.name == MANIFEST:
        given = given.parent
    files = given.matches()
    shards = choose_shards(
        given, files, split=split, num_shards=num_shards, allow_missing=allow_missing
    )
    if not shards:
        raise FileNotFoundError(
            f"{given} holds no dataset, only: {listing(files)}. Name the folder that directly "
            "holds the shards, such as episodes.tfrecord-00000-of-00002."
        )
    return RwrlShards(shards)
