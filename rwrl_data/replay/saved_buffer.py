"""A replay buffer on disk: a dataset of shards, whose metadata also holds the capacity."""

from collections.abc import Iterator, Mapping
from typing import Any

from rwrl_data.formats.dataset import Dataset
from rwrl_data.formats.files import Location, PathLike
from rwrl_data.formats.opening import open_dataset
from rwrl_data.formats.rwrl.manifest import Manifest
from rwrl_data.formats.rwrl.writing import write_dataset
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import Layout
from rwrl_data.support.arguments import flag
from rwrl_data.support.errors import DataError

APART = "replay_buffer_apart"  # In an episode's info: it is not to be joined to the one before.
_KEY = "replay_buffer"


def write_buffer(
    pieces: Iterator[RawEpisode],
    layout: Layout,
    metadata: Mapping[str, Any],
    capacity: int,
    path: PathLike,
    overwrite: bool,
) -> None:
    overwrite = flag("overwrite", overwrite)
    target = Location.of(path)
    stored = {**metadata, _KEY: {"capacity": capacity}}
    write_dataset(pieces, layout, stored, target, overwrite=overwrite or _holds_buffer(target))


def open_buffer(path: PathLike) -> tuple[Dataset, dict[str, Any], int]:
    """The episodes, the user's metadata and the capacity."""
    dataset = open_dataset(path)
    metadata = dict(dataset.metadata)
    stored = metadata.pop(_KEY, None)
    capacity = stored.get("capacity") if isinstance(stored, Mapping) else None
    if type(capacity) is not int or capacity < 1:
        raise DataError(
            f"{path} is a dataset, but no saved buffer. "
            "Use rd.ReplayBuffer(rd.load(path), capacity)."
        )
    return dataset, metadata, capacity


def _holds_buffer(folder: Location) -> bool:
    manifest = Manifest.of_folder(folder) if folder.exists() and folder.is_folder() else None
    return manifest is not None and _KEY in manifest.metadata
