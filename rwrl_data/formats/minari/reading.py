"""Minari datasets: data/metadata.json, beside one HDF5 file or a folder for each episode."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.episode import Episode, StoredEpisode
from rwrl_data.core.objectives import is_vector_reward
from rwrl_data.core.presence import mask_path
from rwrl_data.files.bad_content import read_object, wrap_errors
from rwrl_data.files.container import check_expansion
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.frames.pictures import decode_picture
from rwrl_data.files.frames.track import UINT8
from rwrl_data.files.locations import Location
from rwrl_data.formats import ending_keys
from rwrl_data.formats.decoded import DecodedReader, Encoded, renamed_paths
from rwrl_data.formats.minari.arrow import ArrowStorage
from rwrl_data.formats.minari.hdf5 import Hdf5Storage
from rwrl_data.formats.minari.spaces import Space, is_image, parse_spaces
from rwrl_data.formats.minari.storage import (
    ACTIONS,
    HDF5,
    INFOS,
    METADATA,
    OBSERVATIONS,
    SCALARS,
    Column,
    Storage,
)
from rwrl_data.formats.minari.survey import Survey, count_steps
from rwrl_data.formats.notes import NOTES, DatasetNotes, EpisodeNotes
from rwrl_data.formats.reader import Contents
from rwrl_data.formats.request import OnFault, Request
from rwrl_data.store.catalog import Ending
from rwrl_data.store.layout import DISCOUNT
from rwrl_data.support import limits, nests
from rwrl_data.support.arrays import TEXT, Array, blank
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.nests import Path

_SPACES = {"observation_space": (OBSERVATIONS, "observation"), "action_space": (ACTIONS, "action")}
_KINDS = ("hdf5", "arrow", "parquet")
_MOST_MISSING = 1000  # Up to so many, reading names each.
_EPISODES_AN_OPENING = 256  # An open HDF5 file keeps something of each group that was read.


class Minari(DecodedReader):
    name, title, boundaries = "minari", "Minari", "as Minari stores them"
    looks_like = f"a folder with data/{METADATA}"
    writer = f"{__package__}.writing"
    takes = frozenset({"rename"})

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.arrays is None and _data_folder(request.single) is not None

    @classmethod
    def suggested(cls, place: Location, names_within: Sequence[str]) -> Location | None:
        return place if HDF5 in names_within else None

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        if request.arrays is not None or (folder := _data_folder(request.single)) is None:
            raise DataError(f"{request.name} is no Minari dataset: it lacks data/{METADATA}.")
        file = (folder / METADATA).pinned()
        stated = _checked_metadata(file)
        self._spaces: dict[Path, Space] = {}
        with wrap_errors(file):
            for key, names in _SPACES.items():
                self._spaces |= parse_spaces(stated[key], key, *names)
        self._notes = DatasetNotes.within(stated, str(file))
        self.first_reward_row = None if self._notes else 1  # Row 0 is the info of the reset.
        facts = {key: value for key, value in stated.items() if key not in (*_SPACES, NOTES)}
        self.metadata = {**(self._notes.metadata if self._notes else {}), "minari": facts}
        kind, self.num_stored = stated["data_format"], stated["total_episodes"]
        self._storage: Storage = (
            Hdf5Storage(folder) if kind == "hdf5" else ArrowStorage(folder, kind)
        )
        self.files, self.sidecars = self._storage.files, [file, *self._storage.sidecars]
        present = self._storage.count()
        if not present <= self.num_stored <= present + _MOST_MISSING:
            raise DataError(
                f"{file} states {counted(self.num_stored, 'episode')}, but {present:,} are stored."
            )
        self._survey, self._faults = Survey(), list[DataError]()
        for number, place, storage, _ in self.encoded(None, self._faults.append):
            with self.reporting(place, self._faults.append):
                self._survey.include(number, storage.columns(number, is_survey=True))
        size = sum(file.size() for file in self.files)
        check_expansion(request.name, self._survey.claimed_bytes, size)
        self._name_infos()
        self._inner_flags: dict[str, None] = {}
        self.layout = self.first_layout()

    def encoded(self, numbers: Array | None, on_fault: OnFault) -> Iterator[Encoded]:
        wanted = range(self.num_stored) if numbers is None else numbers.tolist()
        for start in range(0, len(wanted), _EPISODES_AN_OPENING):
            with self._storage.opened() as storage:
                for number in wanted[start : start + _EPISODES_AN_OPENING]:
                    yield Encoded(number, self._storage.place(number), storage)

    def decode(self, stored: Encoded) -> Episode | None:
        columns = stored.content.columns(stored.number)
        if not (steps := count_steps(columns)):
            self._warn("episodes without a step are left out.")
            return None
        for key in (OBSERVATIONS, ACTIONS):
            if not any(self._is_part_of(key, path) for path in columns):
                raise DataError(f"{key!r} is missing.")
        paths = {
            x: self._noted_path(x) or self._space(x).path
            for x in columns
            if x[0] in (OBSERVATIONS, ACTIONS)
        }
        unread = self.request.unread(paths.values())
        columns = {x: column for x, column in columns.items() if paths.get(x) not in unread}
        encoded = {
            x for x in paths.keys() & columns if self._stays_encoded(x, paths[x], columns[x])
        }
        claimed = sum(self._claimed_bytes(x, columns[x]) for x in columns.keys() - encoded)
        limits.RECORD_BYTES.check(claimed, "the episode")
        leaves = {
            paths[x]: self._space_values(x, column, x in encoded)
            for x, column in columns.items()
            if x in paths
        }
        infos = self._infos(columns, steps)
        rewards, terminated, truncated = (_scalars(columns, key) for key in SCALARS)
        discount = np.where(terminated, 0, infos.pop(DISCOUNT, np.ones(steps)).ravel()[-steps:])
        self._note_inner_truncation(truncated, stored.place)
        notes = _episode_notes(stored.content.attributes(stored.number))
        leaves |= infos
        if not notes.has_final_observation:
            leaves = {path: values[:steps] for path, values in leaves.items()}
        ending = Ending.TRUNCATED if truncated[-1] else Ending.UNFINISHED
        episode = StoredEpisode(
            **nests.unflatten(leaves.items()),
            reward=rewards,
            discount=discount,
            info={**self._other_infos(columns), **notes.info},
            ending=Ending.TERMINATED if discount[-1] == 0 else ending,
            first_step=notes.first_step,
            has_final_observation=notes.has_final_observation,
        )
        self._check_extras(infos, episode)
        return episode

    def undamaged_contents(self) -> Contents:
        for fault in self._faults:
            self.fault(fault)
        if len(self._survey.steps) < self.num_stored:
            self._warn("episodes without a step are left out.")
        rows = np.array(list(self._survey.steps.values())) + 1
        return Contents.of(list(self._survey.steps), rows * self.layout.row_bytes)

    def expected_rows(self) -> int:
        return sum(self._survey.steps.values()) + len(self._survey.steps)

    least_rows = expected_rows

    def tolerated_faults(self) -> Iterator[str]:
        return iter(list(self._inner_flags))

    def _name_infos(self) -> None:
        """Settles which infos are extras, and under which paths."""
        names = self._survey.info_paths()
        if rename := self.request.options.rename:
            new = renamed_paths(names.values(), rename)
            names = {stored: new[path] for stored, path in names.items()}
        for path in names.values():
            if path != DISCOUNT and (path[0] != INFOS or not path[1:]):
                raise ValueError(
                    f"A Minari info can become 'infos/NAME' or 'discount', not {'/'.join(path)!r}."
                )
        extras = self._survey.extras(names)
        self._extras: dict[Path, Path] = {}
        self._others: dict[Path, Path] = {}
        for stored, path in names.items():
            seen, key = self._survey.seen[stored], "/".join(stored)
            leaf = self._noted_path(stored) if path == stored else None
            leaf = leaf or (DISCOUNT if path == DISCOUNT else ("extras", *path[1:]))
            if leaf == DISCOUNT and not (
                stored in extras
                and seen.dtype != TEXT
                and all(math.prod(x) == 1 for x, _ in seen.forms)
            ):
                raise DataError(f"{self.request.name}: {key!r} is not one number for each step.")
            if stored in extras:
                self._extras[stored] = leaf
            elif None in seen.dtypes:
                self._warn(f"{key!r} is left out, since it is no array of numbers or text.")
            else:
                self._others[stored] = path[1:]
                if not seen.is_single:
                    self._warn(
                        f"{key!r} is put in each episode's info, not its extras, since it is not "
                        "of one kind and shape, with a row for each step or each observation."
                    )
        self.losses = [
            f"{nests.path_name(leaf)!r} is filled in where it is absent, and has a mask."
            for stored, leaf in self._extras.items()
            if self._survey.is_masked(stored) and leaf != DISCOUNT
        ]

    def _infos(self, columns: Mapping[Path, Column], steps: int) -> dict[Path, Array]:
        """Widened, and masked where some episodes or steps lack them."""
        leaves = {}
        for stored, path in self._extras.items():
            seen, column = self._survey.seen[stored], columns.get(stored)
            [(shape, more)], dtype = seen.forms, np.dtype(seen.dtype)
            present = np.full(steps + (more or 0), column is not None)
            if column is None:
                size = len(present) * math.prod(shape) * dtype.itemsize
                limits.RECORD_BYTES.check(size, f"{'/'.join(stored)!r}, once filled in,")
                values = np.full((len(present), *shape), blank(dtype), dtype)
            else:
                values = column.read().astype(dtype, copy=False)
                present = present if column.present is None else column.present
            if path == DISCOUNT:
                values = np.where(present, values.ravel(), 1)
            elif self._survey.is_masked(stored):
                leaves[mask_path(path)] = present
            leaves[path] = values
        return leaves

    def _other_infos(self, columns: Mapping[Path, Column]) -> dict[str, Any]:
        items = ((path, columns[x].read()[()]) for x, path in self._others.items() if x in columns)
        return dict(nests.unflatten(items))

    def _noted_path(self, stored: Path) -> Path | None:
        return self._notes.paths.get(stored) if self._notes else None

    def _is_part_of(self, key: str, stored: Path) -> bool:
        """Our writer may have put a leaf among the infos."""
        return stored[0] == key or f"{(self._noted_path(stored) or stored)[0]}s" == key

    def _space(self, stored: Path) -> Space:
        if stored not in self._spaces:
            raise DataError(f"{'/'.join(stored)!r} is not in the space that {METADATA} states.")
        return self._spaces[stored]

    def _claimed_bytes(self, stored: Path, column: Column) -> int:
        if column.pictures and (space := self._spaces.get(stored)) and space.may_be_image:
            return column.shape[0] * math.prod(space.shape)
        return column.claimed_bytes

    def _stays_encoded(self, stored: Path, path: Path, column: Column) -> bool:
        if not self.request.takes_frames or path[0] != "observation":
            return False
        return bool(column.frames or (column.pictures and self._space(stored).may_be_image))

    def _space_values(self, stored: Path, column: Column, stays_encoded: bool) -> Any:
        space = self._space(stored)
        if stays_encoded and column.frames:
            return column.frames(0, column.shape[0])
        # The content tells, since Minari's earlier releases don't state `jpeg_encoding`.
        if column.pictures and space.may_be_image:
            pixels: Any
            with wrap_errors(repr("/".join(stored))):
                if stays_encoded:
                    pixels = Frames.of_pictures(column.pictures(), space.shape, UINT8)
                else:
                    pixels = np.stack(
                        [decode_picture(x, space.shape, UINT8) for x in column.pictures()]
                    )
            if not is_image(space.shape, np.uint8) or space.is_narrow:
                self._warn(
                    f"{'/'.join(stored)!r} is no image, but Minari stored it as JPEG, so its "
                    "values are damaged. Collect it again with Minari 0.5.4 or later."
                )
            return pixels
        if column.dtype is None:
            raise DataError(f"{'/'.join(stored)!r} is no array of numbers or text.")
        values = column.read()
        if (seen := self._survey.seen.get(stored)) and seen.dtype is not None:
            values = values.astype(seen.dtype, copy=False)
        is_flat = self._storage.flattens and space.shape
        return values.reshape(len(values), *space.shape) if is_flat else values

    def _note_inner_truncation(self, truncated: Array, place: str) -> None:
        if len(steps := np.flatnonzero(truncated[:-1])):
            fault = f"{place}: 'truncations' is set inside the episode, at step {steps[0]}."
            self._inner_flags[fault] = None
            self._warn(
                "'truncations' is set inside an episode. It is still read as one, so a transition "
                "may cross a reset. rd.validate lists the places."
            )

    def _check_extras(self, leaves: Mapping[Path, Array], episode: Episode) -> None:
        for path, values in leaves.items():
            after_steps = values[-len(episode) :]  # A row before these is the reset's.
            if not self._notes and ending_keys.disagrees(path[-1], after_steps, episode):
                key, deciding = "/".join((INFOS, *path[1:])), "'terminations' and 'truncations'"
                ending_keys.warn_of_disagreement(self.request, key, deciding)

    def _warn(self, message: str) -> None:
        self.request.warn(f"{self.request.name}: {message}")


def _data_folder(given: Location) -> Location | None:
    """That of the dataset, if `given` is its folder, its data/ folder or a file of that."""
    folders = [given.parent] if given.name in (HDF5, METADATA) else [given, given / "data"]
    for folder in folders:
        if (folder / METADATA).exists():
            if _is_minari(folder):
                return folder
        elif folder.is_local and folder.name == "data" and (folder / HDF5).exists():
            raise DataError(f"{folder} lacks {METADATA}, which Minari needs to read {HDF5}.")
    return None


def _is_minari(folder: Location) -> bool:
    if (folder / HDF5).exists() or (folder / "0" / METADATA).exists():
        return True
    try:
        return {"data_format", "total_episodes"} <= read_object(folder / METADATA).keys()
    except DataError:  # Many programs write a file of this name.
        return False


def _checked_metadata(file: Location) -> dict[str, Any]:
    stated = read_object(file)
    for key in _SPACES:
        # Minari would then make the environment, and so import whatever the file names.
        if key not in stated:
            raise DataError(f"{file} lacks {key!r}. No environment is made to find it; add it.")
    if (kind := stated.get("data_format")) not in _KINDS:
        raise DataError(f"{file}: 'data_format' is {kind!r}, not one of {', '.join(_KINDS)}.")
    if not isinstance(total := stated.get("total_episodes"), int):
        raise DataError(f"{file}: 'total_episodes' is {total!r}, not a whole number.")
    return stated


def _scalars(columns: Mapping[Path, Column], key: str) -> Array:
    column = columns[(key,)]
    is_vector = key == "rewards" and is_vector_reward(column.shape)
    has_one = math.prod(column.shape[1:]) == 1
    if column.dtype is None or column.dtype == TEXT or not (has_one or is_vector):
        raise DataError(f"{key!r} must hold one number for each step.")
    return column.read() if is_vector else column.read().ravel()


def _episode_notes(attributes: dict[str, Any]) -> EpisodeNotes:
    if NOTES in attributes:
        notes = EpisodeNotes.decode(attributes.pop(NOTES))
        added = {key: x for key, x in attributes.items() if key not in ("id", "total_steps")}
        return notes._replace(info={**added, **notes.info})
    seed = attributes.get("seed")
    if isinstance(seed, str) and seed.isdecimal():
        attributes["seed"] = int(seed)
    elif isinstance(seed, str) and seed == "None":  # HDF5 has no null.
        attributes["seed"] = None
    return EpisodeNotes(attributes, first_step=0, has_final_observation=True)
