"""A Zarr folder or zip file as a container of arrays, by the package zarr."""

import dataclasses
import functools
import json
import math
import os
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from rwrl_data.files.bad_content import read_object
from rwrl_data.files.container import KeyedContainer
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.frames.track import ADDRESS, UINT8, Address, Size, Track
from rwrl_data.files.locations import Location, Stamp
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError, require

_DESCRIPTIONS = (".zarray", "zarr.json")  # Of an array, in Zarr's versions 2 and 3.
GROUP_MARKS = (".zgroup", "zarr.json")


class ZarrStore(KeyedContainer):
    """Lists the store once. An array is opened when it is asked for.

    Attributes:
        files: the zip file, or all files in the folder; pinned.
    """

    def __init__(self, location: Location) -> None:
        is_zip = not location.is_folder()
        self._location = location = location.pinned() if is_zip else location
        root = _root_of(location, is_zip)
        found = [Location(root.filesystem, x) for x in root.filesystem.find(root.path)]
        self.files = [location] if is_zip else [file.pinned() for file in found]
        self._descriptions: dict[str, Location] = {}  # By the array's path in the store.
        self._stored = [file.path.removeprefix(root.path).lstrip("/") for file in found]
        for name, file in zip(self._stored, found if is_zip else self.files, strict=True):
            if file.name in _DESCRIPTIONS and read_object(file).get("node_type") != "group":
                self._descriptions[posixpath.dirname(name)] = file
        # Zipping a folder puts its name before every key.
        marks = (x for x in self._stored if posixpath.basename(x) in GROUP_MARKS)
        top = min(map(posixpath.dirname, marks), key=len, default="")
        self._paths = {x.removeprefix(top).lstrip("/"): x for x in self._descriptions}
        self._is_zip = is_zip
        limits.FEATURES.check(len(self._paths), str(location))
        super().__init__(sorted(self._paths), self._array)

    def missing_chunks(self, key: str) -> int:
        """Zarr reads each of them as the array's fill value."""
        array, prefix = self._array(key).opened, f"{self._paths[key]}/"
        sides = getattr(array, "shards", None) or array.chunks
        expected = math.prod(
            -(-size // side) for size, side in zip(array.shape, sides, strict=True)
        )
        names = (posixpath.basename(x) for x in self._stored if x.startswith(prefix))
        return max(expected - sum(x[0] != "." and x not in _DESCRIPTIONS for x in names), 0)

    def _array(self, key: str) -> "_ZarrArray":
        path = self._paths[key]
        return _ZarrArray(self._location if self._is_zip else self._descriptions[path], path)


class _ZarrArray:
    """`source` is the zip file, or the file in a folder that describes the array."""

    def __init__(self, source: Location, path: str) -> None:
        self._source, self._path, self.opened = source, path, _open_array(source, path)
        self.shape: tuple[int, ...] = self.opened.shape
        is_text = self.opened.dtype.kind == "T"  # NumPy 2's strings.
        self.dtype = np.dtype(object if is_text else self.opened.dtype)
        chunk = self.opened.chunks
        limits.RECORD_BYTES.check(math.prod(chunk) * self.dtype.itemsize, f"A chunk of {path!r}")
        self.rows_inflated_together = chunk[0] if chunk else 0
        is_camera = self.dtype == UINT8 and len(self.shape) >= 3
        self.has_frames = is_camera and chunk[0] == 1 and source.is_local

    def __getitem__(self, rows: slice | tuple[()]) -> Array:
        return np.asarray(self.opened[rows], self.dtype)

    def frames(self, start: int, stop: int) -> Frames:
        rows = np.arange(start, min(stop, self.shape[0]))
        addresses = np.zeros(len(rows), ADDRESS)
        addresses["start"], addresses["size"] = rows, self._bytes_per_row
        return Frames(self._track, addresses)

    @functools.cached_property
    def _bytes_per_row(self) -> int:
        folder = _folder_of(self._source, self._path)
        return int(folder.filesystem.du(folder.path)) // self.shape[0]

    @functools.cached_property
    def _track(self) -> "ZarrFrames":
        return ZarrFrames(self._source, "compressed", self.shape[1:], UINT8, self._path)


@dataclasses.dataclass(frozen=True, eq=False)
class ZarrFrames(Track):
    """An array with a chunk for each frame. An address has the frame's row as its `start`."""

    path: str

    def decode(
        self,
        file: BinaryIO,
        addresses: Sequence[Address],
        buffers: Sequence[Array | None],
        size: Size,
    ) -> Iterator[Array]:
        assert isinstance(self.source, Location)
        array = _kept_open(self.source, self.path, self.source.stamp, os.getpid())
        return (array[row] for row, _, _ in addresses)


@functools.lru_cache(maxsize=32)
def _kept_open(source: Location, path: str, stamp: Stamp, process: int) -> Any:
    return _open_array(source, path)


def _open_array(source: Location, path: str) -> Any:
    zarr, folder = require("zarr", "zarr", "Reading Zarr"), _folder_of(source, path)
    for file in filter(Location.exists, (folder / name for name in _DESCRIPTIONS)):
        codecs = json.dumps({**read_object(file), "attributes": None})
        if "pickle" in codecs.lower():
            raise DataError(
                f"{path!r} holds pickles, which are never loaded: they can run any code."
            )
        if "imagecodecs_" in codecs:  # UMI's JPEG XL.
            purpose = f"Reading {path!r}"
            require("imagecodecs.numcodecs", "zarr", purpose).register_codecs(verbose=False)
    is_plain = folder.is_local and "::" not in folder.path  # Zarr would take that for a URL.
    store = folder.path if is_plain else folder.filesystem.get_mapper(folder.path)
    return zarr.open_array(store, mode="r")


def _folder_of(source: Location, path: str) -> Location:
    return source.parent if source.name in _DESCRIPTIONS else _root_of(source, True) / path


def _root_of(location: Location, is_zip: bool) -> Location:
    return Location(_zip(location, location.stamp, os.getpid()), "") if is_zip else location


@functools.lru_cache(maxsize=8)
def _zip(file: Location, stamp: Stamp, process: int) -> Any:
    """Reading the list of members is slow, so it stays open. A fork must not share its offset."""
    from fsspec.implementations.zip import ZipFileSystem

    return ZipFileSystem(file.open())
