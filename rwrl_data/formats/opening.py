"""From a path to the dataset that is there."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from rwrl_data.core.episodes import Episodes
from rwrl_data.formats.d4rl import reading as d4rl
from rwrl_data.formats.dataset import Dataset
from rwrl_data.formats.files import Location, PathLike, listing
from rwrl_data.formats.minari import reading as minari
from rwrl_data.formats.rl_unplugged import RlUnplugged, is_rl_unplugged
from rwrl_data.formats.rlds import reading as rlds
from rwrl_data.formats.rwrl.manifest import MANIFEST
from rwrl_data.formats.rwrl.reading import RwrlShards
from rwrl_data.formats.skipping import Skipped
from rwrl_data.formats.tfrecord.shard_names import ShardName, choose_shards, is_shard
from rwrl_data.formats.tfrecord.sharded import first_features
from rwrl_data.support import limits
from rwrl_data.support.arguments import flag
from rwrl_data.support.atomic import is_partial
from rwrl_data.support.errors import DataError

_FORMATS = (
    "Name a folder that directly holds TFRecord shards, a Minari or an RLDS dataset, "
    "or a D4RL file that ends in .hdf5, .h5 or .npz."
)


def load(
    path: PathLike | Mapping[str, Any],
    *,
    split: str | None = None,
    allow_missing: bool = False,
    skip_damaged: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Episodes:
    """Reads a dataset of any format into memory, verifying every checksum.

    Args:
        path: a folder, a file, a glob or an fsspec URL; or a dict of D4RL's arrays.
        split: which set of shards to read, where a folder holds several.
        allow_missing: read the shards that are there, though others are missing.
        skip_damaged: leave damaged records out, with a warning. Their number is then in the
            result's `metadata["skipped_records"]`.
        storage_options: for the URL's fsspec file system.

    Returns:
        The `Episodes`.

    Raises:
        FileNotFoundError: no dataset is there.
        DataError: a file is damaged, missing from its set, past a limit, or unlike the others.

    Example:
        >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
        >>> rd.save([episode, episode], "shards")
        >>> rd.load("shards").returns().tolist()
        [15.0, 15.0]
    """
    skip_damaged = flag("skip_damaged", skip_damaged)
    skipped = Skipped()
    on_fault = skipped if skip_damaged else None
    dataset: Dataset
    if isinstance(path, Mapping):
        if split is not None:
            raise ValueError("A dict is D4RL data, which has no splits.")
        name, dataset = "the dict", d4rl.from_dict(path)
        dataset.on_fault = on_fault
    else:
        given = Location.of(path, storage_options)
        name = str(given)
        dataset = open_dataset(given, split=split, allow_missing=allow_missing, on_fault=on_fault)
    episodes = dataset.read()
    if skip_damaged:
        episodes.metadata["skipped_records"] = skipped.records
    if skipped.faults:
        first = next(iter(skipped.faults))
        warnings.warn(f"Skipped {skipped} of {name}. The first fault: {first}", stacklevel=2)
    return episodes


def open_dataset(
    path: PathLike | Location,
    *,
    split: str | None = None,
    allow_missing: bool = False,
    num_shards: int | None = None,
    on_fault: Callable[[DataError], None] | None = None,
) -> Dataset:
    """Finds the files and the spec, and reads nothing more."""
    allow_missing = flag("allow_missing", allow_missing)
    given = Location.of(path)
    if given.name == MANIFEST:
        given = given.parent
    if _is_leftover(given):
        raise DataError(
            f"{given} is from a write that didn't finish, so it may not be whole. Read the "
            "dataset beside it, or write that again."
        )
    files = given.matches()
    dataset = _recognised(given, files, split, allow_missing) or _sharded(
        given, files, split, allow_missing, num_shards, lenient=bool(on_fault)
    )
    dataset.on_fault = on_fault
    return dataset


def _is_leftover(location: Location) -> bool:
    return is_partial(location.name) or is_partial(location.parent.name)


def _recognised(
    given: Location, files: list[Location], split: str | None, allow_missing: bool
) -> Dataset | None:
    """The formats that a folder's or a file's name gives away."""
    if not given.exists() and len(files) == 1:
        given = files[0]
    if dataset := rlds.find(given, split=split, allow_missing=allow_missing):
        return dataset
    dataset = minari.find(given) or (
        None if given.exists() and given.is_folder() else d4rl.find(given)
    )
    if dataset and split is not None:
        raise ValueError(f"{given} is {dataset.format} data, which has no splits.")
    return dataset


def _sharded(
    given: Location,
    files: list[Location],
    split: str | None,
    allow_missing: bool,
    num_shards: int | None,
    lenient: bool,
) -> Dataset:
    files = [file for file in files if not _is_leftover(file)]  # '*/*' finds them.
    shards = choose_shards(
        given, files, split=split, num_shards=num_shards, allow_missing=allow_missing
    )
    if not shards:
        raise FileNotFoundError(f"{given} holds no dataset, only: {listing(files)}. {_FORMATS}")
    for shard in shards:
        if name := ShardName.parse(shard.name):
            limits.SHARDS.check(name.total, f"{shard}: its set")
    first = functools.cache(lambda: first_features(shards, lenient=lenient))
    try:
        if not (shards[0].parent / MANIFEST).exists() and is_rl_unplugged(first()[2]):
            return RlUnplugged(shards, first())
        return RwrlShards(shards, first)
    except DataError as error:
        if is_shard(shards[0].name) or isinstance(error, limits.LimitError):
            raise
        raise DataError(
            f"{given} is of an unknown format. {_FORMATS} As a shard: {error}"
        ) from None
