"""A Zarr folder or zip file as a container of arrays, by the package zarr."""

import dataclasses
import functools
import json
import math
import os
import posixpath
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from rwrl_data.files.bad_content import read_object
from rwrl_data.files.container import KeyedContainer
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.frames.track import ADDRESS, UINT8, Address, Size, Track
from rwrl_data.files.locations import ChangedError, Location, Stamp, pinned_if_there
from rwrl_data.files.ranges import THREADS
from rwrl_data.files.retries import retried
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError, require
from rwrl_data.support.threads import mapped, waiting

_DESCRIPTIONS = (".zarray", "zarr.json")  # Of an array, in Zarr's versions 2 and 3.
_CHUNK_NAME = re.compile(r"[c\d][\d./]*")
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
        listed = root.filesystem.find(root.path, detail=True)
        found = {
            x.removeprefix(root.path).lstrip("/"): Location(root.filesystem, x) for x in listed
        }
        files = list(found.values())
        if is_zip:  # Its members can't change by themselves.
            files = [dataclasses.replace(x, stamp=Stamp(listed[x.path]["size"], "")) for x in files]
        elif len(files := list(filter(None, pinned_if_there(files)))) < len(found):
            raise ChangedError.of(location)
        self._stored = dict(zip(found, files, strict=True))  # By their paths in the store.
        self.files = [location] if is_zip else list(self._stored.values())
        self._descriptions = {  # By the array's path in the store.
            posixpath.dirname(name): self._stored[name]
            for name, file in found.items()
            if file.name in _DESCRIPTIONS and read_object(file).get("node_type") != "group"
        }
        # Zipping a folder puts its name before every key.
        marks = (x for x in self._stored if posixpath.basename(x) in GROUP_MARKS)
        top = min(map(posixpath.dirname, marks), key=len, default="")
        self._paths = {x.removeprefix(top).lstrip("/"): x for x in self._descriptions}
        self._is_zip = is_zip
        limits.FEATURES.check(len(self._paths), str(location))
        super().__init__(sorted(self._paths), self._array)

    def missing_chunks(self, key: str) -> int:
        """Zarr reads each of them as the array's fill value."""
        array = self._array(key)
        sides = getattr(array.opened, "shards", None) or array.opened.chunks
        expected = math.prod(-(-x // side) for x, side in zip(array.shape, sides, strict=True))
        return max(expected - len(array.chunks), 0)

    def _array(self, key: str) -> "_ZarrArray":
        path = self._paths[key]
        source = self._location if self._is_zip else self._descriptions[path]
        return _ZarrArray(source, path, self._stored)


class _ZarrArray:
    """`source` is the zip file, or the file in a folder that describes the array."""

    def __init__(self, source: Location, path: str, stored: Mapping[str, Location]) -> None:
        self._stored = stored
        self._source, self._path, self.opened = source, path, _open_array(source, path)
        self.shape: tuple[int, ...] = self.opened.shape
        is_text = self.opened.dtype.kind == "T"  # NumPy 2's strings.
        self.dtype = np.dtype(object if is_text else self.opened.dtype)
        chunk = self.opened.chunks
        limits.RECORD_BYTES.check(math.prod(chunk) * self.dtype.itemsize, f"A chunk of {path!r}")
        self.rows_inflated_together = chunk[0] if chunk else 0
        is_camera = self.dtype == UINT8 and len(self.shape) >= 3
        is_by_frame = chunk == (1, *self.shape[1:]) and not getattr(self.opened, "shards", None)
        # A remote zip file gives its members one after the other.
        is_at_hand = source.is_local or source.name in _DESCRIPTIONS
        self.has_frames = is_camera and is_by_frame and is_at_hand and bool(self.chunks)

    def __getitem__(self, rows: slice | tuple[()]) -> Array:
        return np.asarray(self.opened[rows], self.dtype)

    def frames(self, start: int, stop: int) -> Frames:
        rows = range(start, min(stop, self.shape[0]))
        files = (self.chunks.get(self._track.chunk_name.format(row)) for row in rows)
        addresses = [
            (row, *_version(file.stamp if file else None))
            for row, file in zip(rows, files, strict=True)
        ]
        return Frames(self._track, np.array(addresses, ADDRESS))

    @functools.cached_property
    def chunks(self) -> dict[str, Location]:
        """The files, by their names within the array's folder."""
        prefix = f"{self._path}/"
        own = ((x[len(prefix) :], file) for x, file in self._stored.items() if x.startswith(prefix))
        return {name: file for name, file in own if _CHUNK_NAME.fullmatch(name)}

    @functools.cached_property
    def _track(self) -> "ZarrFrames":
        name = re.sub(r"\d+", "{}", next(iter(self.chunks)), count=1)
        return ZarrFrames(self._source, "compressed", self.shape[1:], UINT8, self._path, name)


@dataclasses.dataclass(frozen=True, eq=False)
class ZarrFrames(Track):
    """An array with a chunk for each frame. An address has the row, and the chunk's `_version`.

    Attributes:
        chunk_name: of a chunk's file, with {} for the row.
    """

    path: str
    chunk_name: str

    def decode(
        self,
        file: BinaryIO,
        addresses: Sequence[Address],
        buffers: Sequence[Array | None],
        size: Size,
    ) -> Iterator[Array]:
        source = self.source
        assert isinstance(source, Location)
        array = _kept_open(source, self.path, source.stamp, os.getpid())

        def read(address: Address) -> Array:
            pixels = array[address[0]]
            if source.name in _DESCRIPTIONS:  # Zarr would give zeros for a chunk that is gone.
                chunk = source.parent / self.chunk_name.format(address[0])
                chunk.filesystem.invalidate_cache(chunk.path)
                [found] = pinned_if_there([chunk])
                if _version(found.stamp if found else None) != address[1:]:
                    raise ChangedError.of(chunk)
            return pixels

        def attempt(address: Address) -> Array | Exception:
            try:
                return read(address)
            except (ValueError, RuntimeError, zlib.error) as fault:  # Of the frame; no outage.
                return fault

        def fetch(address: Address) -> Array | Exception:
            return retried(functools.partial(attempt, address), lambda: source.parent)

        if source.is_local:
            yield from map(read, addresses)
            return
        for start in range(0, len(addresses), 4 * THREADS):
            with waiting():
                fetched = mapped(fetch, addresses[start : start + 4 * THREADS], THREADS)
            for pixels in fetched:
                if isinstance(pixels, Exception):
                    raise pixels
                yield pixels

    def ranges_of(self, addresses: Sequence[Address]) -> Iterable[tuple[int, int]]:
        return ()  # Each frame is a file of its own, which zarr fetches.

    def signature(self, addresses: Array) -> Array:
        return addresses["size"]


def _version(stamp: Stamp | None) -> tuple[int, int]:
    return (stamp.size, zlib.crc32(stamp.version.encode())) if stamp else (0, 0)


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
