"""Minari datasets: data/metadata.json, beside one HDF5 file or a folder for each episode."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rwrl_data.core.episode import Episode
from rwrl_data.formats.decoded import DecodedReader, OnFault, read_object, wrap_errors
from rwrl_data.formats.files import Location
from rwrl_data.formats.minari import arrow as minari_arrow
from rwrl_data.formats.request import Request
from rwrl_data.store.catalog import Ending
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.nests import Nest
from rwrl_data.support.optional import require

_METADATA = "metadata.json"
_HDF5 = "main_data.hdf5"
_SPACES = ("observation_space", "action_space")
_PACKAGES = {"hdf5": "h5py", "arrow": "pyarrow.dataset", "parquet": "pyarrow.dataset"}


def _data_folder(given: Location) -> Location | None:
    """That of the dataset, if `given` is its folder, its data/ folder or a file of that."""
    folders = [given.parent] if given.name in (_HDF5, _METADATA) else [given, given / "data"]
    for folder in folders:
        if (folder / _METADATA).exists():
            if _is_minari(folder):
                return folder
        elif folder.is_local and folder.name == "data" and (folder / _HDF5).exists():
            raise DataError(f"{folder} lacks {_METADATA}, which Minari needs to read {_HDF5}.")
    return None


def _is_minari(folder: Location) -> bool:
    if (folder / _HDF5).exists() or (folder / "0" / _METADATA).exists():
        return True
    try:
        return {"data_format", "total_episodes"} <= read_object(folder / _METADATA).keys()
    except DataError:  # Many programs write a file of this name.
        return False


class Minari(DecodedReader):
    name, title, boundaries = "minari", "Minari", "as Minari stores them"

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.arrays is None and _data_folder(request.single) is not None

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        if (folder := _data_folder(request.single)) is None:
            raise DataError(f"{request.name} is no Minari dataset: it lacks data/{_METADATA}.")
        if not folder.is_local:
            raise ValueError(f"{folder}: Minari reads only local files. Copy the dataset to disk.")
        stated = _checked_metadata(folder / _METADATA)
        self._folder, self._kind = folder, stated["data_format"]
        self.num_episodes = stated["total_episodes"]
        self.metadata = {"minari": {k: v for k, v in stated.items() if k not in _SPACES}}
        for package in ("PIL", _PACKAGES[self._kind]):
            require(package, "minari", "Reading Minari")
        storages = require("minari.dataset.minari_storage", "minari", "Reading Minari")
        if self._kind == "hdf5" and not (folder / _HDF5).exists():
            raise DataError(f"{folder} lacks {_HDF5}.")
        with wrap_errors(folder / _METADATA):
            self._storage = storages.MinariStorage.read(folder.path)
        self.files = [folder / _HDF5] if self._kind == "hdf5" else self._table_files()
        present = self._count_present()
        if (
            not present <= self.num_episodes <= present + 1000
        ):  # Reading names a few that are missing.
            raise DataError(
                f"{folder / _METADATA} states {counted(self.num_episodes, 'episode')}, "
                f"but {present:,} are stored."
            )
        try:
            self.layout = self.first_layout(folder)
        except DataError as error:
            if "jpeg_encoding" in stated or not hasattr(self._storage, "jpeg_encoding"):
                raise
            # Minari assumes JPEG where nothing is stated, but its earlier releases stored pixels.
            spaces = (getattr(self._storage, key) for key in _SPACES)
            self._storage = type(self._storage)(
                self._storage.data_path, *spaces, jpeg_encoding=False
            )
            try:
                self.layout = self.first_layout(folder)
            except DataError:
                raise error from None

    def encoded(self, on_fault: OnFault) -> Iterator[tuple[str, int]]:
        for number in range(self.num_episodes):
            file = self._folder / (_HDF5 if self._kind == "hdf5" else str(number))
            yield f"{file}, episode {number}", number

    def decode(self, stored: int) -> Episode:
        if self._kind == "hdf5":
            [fields] = self._storage.get_episodes([stored])
        else:
            fields = minari_arrow.read_episode(self._folder / str(stored), self._storage)
        [attributes] = self._storage.get_episode_metadata([stored])
        return _episode(fields, attributes)

    def _count_present(self) -> int:
        if self._kind != "hdf5":
            return len({file.parent for file in self.files})
        import h5py

        with wrap_errors(self.files[0]), h5py.File(self.files[0].path, "r") as file:
            return sum(name.startswith("episode_") for name in file)

    def _table_files(self) -> list[Location]:
        folders = [x for x in self._folder.children() if x.name.isdigit() and x.is_folder()]
        return [file for x in folders for file in x.children() if file.name != _METADATA]


def _checked_metadata(file: Location) -> dict[str, Any]:
    stated = read_object(file)
    for key in _SPACES:
        # Minari would then make the environment, and so import whatever the file names.
        if key not in stated:
            raise DataError(f"{file} lacks {key!r}. No environment is made to find it; add it.")
    if (kind := stated.get("data_format")) not in list(_PACKAGES):
        raise DataError(f"{file}: 'data_format' is {kind!r}, not one of {', '.join(_PACKAGES)}.")
    if not isinstance(total := stated.get("total_episodes"), int):
        raise DataError(f"{file}: 'total_episodes' is {total!r}, not a whole number.")
    return stated


def _episode(fields: Mapping[str, Any], attributes: Mapping[str, Any]) -> Episode:
    steps = len(fields["rewards"])
    terminated, truncated = (_flags(fields, key, steps) for key in ("terminations", "truncations"))
    observation = _as_dicts(fields["observations"])
    for path, leaf in nests.flatten(observation, ("observations",)).items():
        if len(leaf) != steps + 1:
            raise DataError(
                f"{nests.path_name(path)!r} has {counted(len(leaf), 'row')}, but an episode with "
                f"{counted(steps, 'reward')} needs {steps + 1:,}."
            )
    ending = Ending.TRUNCATED if truncated[-1:].any() else Ending.UNFINISHED
    infos = nests.flatten(_as_dicts(fields["infos"] or {}))
    single = nests.unflatten((path, x) for path, x in infos.items() if np.ndim(x) == 0)
    return Episode(
        observation,
        _as_dicts(fields["actions"]),
        fields["rewards"],
        ~terminated,
        extras=nests.unflatten((path, x) for path, x in infos.items() if np.ndim(x)),
        info={**single, **attributes},
        ending=Ending.TERMINATED if terminated[-1:].any() else ending,
    )


def _flags(fields: Mapping[str, Any], key: str, steps: int) -> Array:
    flags = np.asarray(fields[key], bool).ravel()
    if len(flags) != steps:
        raise DataError(f"{key!r} has {counted(len(flags), 'row')}, but 'rewards' has {steps:,}.")
    return flags


def _as_dicts(value: Nest) -> Nest:
    """Tuples become dicts, whose keys sort in the tuple's order."""
    if isinstance(value, Mapping):
        if not value or set(value) != {f"_index_{n}" for n in range(len(value))}:
            return {key: _as_dicts(item) for key, item in value.items()}
        value = tuple(value[f"_index_{n}"] for n in range(len(value)))  # A tuple among infos.
    if isinstance(value, tuple):
        digits = len(str(len(value) - 1))
        return {f"{n:0{digits}}": _as_dicts(item) for n, item in enumerate(value)}
    return np.array(value, object) if isinstance(value, list) and _is_text(value) else value


def _is_text(items: list[Any]) -> bool:
    return all(isinstance(item, str) for item in items)
