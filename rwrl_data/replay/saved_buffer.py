"""A replay buffer on disk: a dataset of shards, whose metadata also says how the lanes stood."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.objectives import checked_reward_weights
from rwrl_data.datasets.dataset import Dataset, reader_of
from rwrl_data.datasets.saving import write
from rwrl_data.files.locations import Location, PathLike
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.rwrl.manifest import Manifest
from rwrl_data.formats.writer import Content, Target
from rwrl_data.replay.ring import Ring
from rwrl_data.replay.step_parser import ENVIRONMENT
from rwrl_data.replay.vector_steps import DISABLED, autoreset_mode
from rwrl_data.store.catalog import Catalog, Ending, RawEpisode
from rwrl_data.store.layout import Layout
from rwrl_data.support.arguments import flag, optional_whole_number, whole_number
from rwrl_data.support.errors import DataError

# Info keys. APART: don't join this episode to the previous one. OWN_INFO: the user's info.
APART, OWN_INFO = "replay_buffer_apart", "replay_buffer_info"
_KEY, _VERSION = "replay_buffer", 3


@dataclasses.dataclass(frozen=True)
class Settings:
    """Version 1 has only the capacity, and version 3 adds `reward_weights`.

    Attributes:
        oldest: the number of each lane's first saved transition, so that keys stay as they were.
        closed: the lanes whose newest episode can't go on.
        resetting: the environments whose next row is a reset.
    """

    capacity: int
    num_envs: int | None = None
    autoreset: str = DISABLED
    oldest: tuple[int, ...] = (0,)
    closed: tuple[int, ...] = ()
    resetting: tuple[int, ...] = ()
    reward_weights: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        lanes = optional_whole_number("num_envs", self.num_envs) or 1
        whole_number("capacity", self.capacity, minimum=lanes)
        autoreset_mode(self.autoreset)
        checked_reward_weights(self.reward_weights)
        for number in (*self.oldest, *self.closed, *self.resetting):
            whole_number("a lane or a position", number, minimum=0)
        if len(self.oldest) != lanes or max((0, *self.closed, *self.resetting)) >= lanes:
            raise ValueError(f"its lists are not those of {lanes} lanes")


def write_buffer(
    pieces: Iterator[RawEpisode],
    layout: Layout,
    metadata: Mapping[str, Any],
    settings: Settings,
    path: PathLike,
    overwrite: bool,
) -> None:
    overwrite, target = flag("overwrite", overwrite), Location.of(path)
    items = {key: list(x) if type(x) is tuple else x for key, x in vars(settings).items()}
    if settings.reward_weights is None:  # So that earlier releases can read it.
        del items["reward_weights"]
    stored = {**metadata, _KEY: {"version": 3 if settings.reward_weights else 2, **items}}
    overwrite = overwrite or _holds_buffer(target)
    write(Content(pieces, layout, stored), Target(target, overwrite), "shards")


def open_buffer(path: PathLike | Dataset) -> tuple[Reader, dict[str, Any], Settings]:
    """The episodes, the user's metadata and the settings."""
    dataset = reader_of(path)
    metadata = dict(dataset.metadata)
    stored = metadata.pop(_KEY, None)
    if not isinstance(stored, Mapping):
        raise DataError(
            f"{path} is a dataset, but no saved buffer. "
            "Use rd.ReplayBuffer(rd.load(path), capacity)."
        )
    items: Any = {key: tuple(x) if type(x) is list else x for key, x in stored.items()}
    try:
        if (version := whole_number("version", items.pop("version", 1))) <= _VERSION:
            return dataset, metadata, Settings(**items)
    except (TypeError, ValueError) as error:
        raise DataError(f"{path}: the buffer's settings are damaged: {error}") from None
    raise DataError(
        f"{path} is a buffer of version {version}, and this release reads up to version "
        f"{_VERSION}. Upgrade rwrl_data."
    )


def pieces_of(
    ring: Ring, environments: Sequence[int | None], piece_bytes: int
) -> Iterator[RawEpisode]:
    """A long episode comes in pieces, which fit a record, and which loading joins again.

    `environments` says whose steps each lane has.
    """
    most, (catalog, lanes, _) = max(piece_bytes // ring.layout.row_bytes, 1), ring.catalog()

    def discount_of(transition: int) -> Any:
        return ring.reward_slab[ring.positions(ring.keys(np.array([transition]))).rows[0], 1]

    transition = 0
    for entry, lane in zip(catalog.entries(), lanes, strict=True):
        info: dict[str, Any] = {ENVIRONMENT: environments[lane], APART: True}
        info |= {OWN_INFO: entry.info} if entry.info else {}
        while entry.length:
            count = min(entry.length, most)
            # A discount of 0 at a piece's end would read as a termination.
            while count < entry.length and not discount_of(transition + count - 1):
                count += 1
            ending = entry.ending if count == entry.length else Ending.UNFINISHED
            piece = entry._replace(length=count, ending=ending, info=info)
            yield ring.copy(Catalog.of([piece]), ring.keys(np.array([transition]))).episode(0)
            info = {ENVIRONMENT: environments[lane], APART: False}
            entry = entry._replace(length=entry.length - count, first_step=entry.first_step + count)
            transition += count


def _holds_buffer(folder: Location) -> bool:
    manifest = Manifest.of_folder(folder) if folder.exists() and folder.is_folder() else None
    return manifest is not None and _KEY in manifest.metadata
