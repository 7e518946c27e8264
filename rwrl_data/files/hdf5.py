"""Reading and writing HDF5 files. A link or a dataset that points to another file is refused."""

import contextlib
import functools
import gc
import io
import math
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import h5py
import numpy as np

from rwrl_data.files.container import Container, StoredArray, check_expansion, claimed_bytes
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.frames.raw import RAW, Hdf5Frames, Hdf5Pictures, PaddedPictures, RawFrames
from rwrl_data.files.frames.track import ADDRESS, UINT8
from rwrl_data.files.locations import Location
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array, as_array
from rwrl_data.support.errors import DataError
from rwrl_data.support.interrupts import uninterrupted

Item = TypeVar("Item")

_MOST_LISTED_CHUNKS = 100_000  # Each opening of the file lists them again.


@contextlib.contextmanager
def open_hdf5(location: Location) -> Iterator[Container]:
    with contextlib.ExitStack() as stack:
        source: Any = location.path
        if not location.is_local:
            source = _Remote(stack.enter_context(location.open()))
        file = stack.enter_context(h5py.File(source, "r"))
        if location.is_local:
            location.verify()
        yield _Hdf5(file, location)


class _Remote:
    """A file whose reads hold off the garbage collector.

    h5py keeps its global lock while a read waits for the network's thread. A collection there could
    free an object of h5py's, which needs that lock, and both would wait for ever.
    """

    def __init__(self, file: Any) -> None:
        self._file, self.seek, self.tell, self.read = file, file.seek, file.tell, file.read

    def readinto(self, buffer: Any) -> Any:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return self._file.readinto(buffer)
        finally:
            if was_enabled:
                gc.enable()


class _Hdf5(Container):
    """Uses h5py's low-level API: making an `h5py.Dataset` costs more than reading a small array."""

    def __init__(self, file: Any, location: Location) -> None:
        self._file, self._name, self._size = file, str(location), location.size()
        self._groups = {"": file.id}
        self._tracks = _Tracks(location) if location.is_local or location.stamp else None
        self._claimed: dict[tuple[str, str], int] = {}
        self._total_claimed = 0
        # HDF5 may follow one link for each name, so a soft link can't lead on to an external one.
        self._one_link = h5py.h5p.create(h5py.h5p.LINK_ACCESS)
        self._one_link.set_nlinks(1)

    def names(self, group: str = "") -> list[str]:
        found = self._group(group)
        return _names(found) if isinstance(found, h5py.h5g.GroupID) else []

    def arrays(
        self, group: str = "", names: Collection[str] | None = None
    ) -> dict[str, StoredArray]:
        parent, found = self._group(group), {}
        if not isinstance(parent, h5py.h5g.GroupID):
            raise DataError(f"{self._name}: {group!r} is an array, where a group is expected.")
        waiting = [(parent, name, name) for name in (_names(parent) if names is None else names)]
        most, deepest = limits.FEATURES.value, limits.DEPTH.value
        for parent, name, key in waiting:  # The list grows. The limits also stop a cycle of links.
            if len(waiting) > most:
                raise limits.FEATURES.error(self._name)
            if key.count("/") >= deepest:
                raise limits.DEPTH.error(self._name)
            item = self._child(parent, name, key)
            if isinstance(item, h5py.h5g.GroupID):
                waiting += [(item, inner, f"{key}/{inner}") for inner in _names(item)]
            elif isinstance(item, h5py.h5d.DatasetID) and item.shape is not None:
                found[key] = array = _Hdf5Array(item, self._name, key, self._tracks)
                self._total_claimed += claimed_bytes(array) - self._claimed.get((group, key), 0)
                self._claimed[group, key] = claimed_bytes(array)
        check_expansion(self._name, self._total_claimed, self._size)
        return dict(sorted(found.items()))

    def attributes(self, group: str = "", skipped: Collection[str] = ()) -> dict[str, Any]:
        attached, found = h5py.Group(self._group(group)).attrs, {}
        for name in attached:
            if name not in skipped:
                with contextlib.suppress(TypeError):  # References and compound values.
                    values = as_array(attached[name], name)
                    found[name] = values.item() if values.ndim == 0 else values
        return found

    def _group(self, path: str) -> Any:
        if path in self._groups:
            return self._groups[path]
        parent, _, name = path.rpartition("/")
        found = self._child(self._group(parent), name, path)
        if not parent:
            self._groups[path] = found
        return found

    def _child(self, parent: Any, name: str, key: str) -> Any:
        encoded = name.encode("utf-8", "surrogateescape")
        if not parent.links.exists(encoded):
            raise DataError(f"{self._name} has no {key!r}.")
        if parent.links.get_info(encoded).type not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
            raise _external_error(self._name, key)
        return h5py.h5o.open(parent, encoded, lapl=self._one_link)


class _Tracks:
    """A file's tracks. All arrays of one kind share one, so a batch opens the file once."""

    def __init__(self, location: Location) -> None:
        self.is_local = location.is_local
        self.of_kind = functools.cache(
            lambda kind, codec, shape: kind(location, codec, shape, UINT8)
        )


class _Hdf5Array:
    def __init__(self, dataset: Any, file_name: str, key: str, tracks: _Tracks | None) -> None:
        self._dataset, self._tracks, self.rows_inflated_together = dataset, tracks, 0
        self.shape: tuple[int, ...] = dataset.shape
        self.dtype: np.dtype[Any] = dataset.dtype
        creation = dataset.get_create_plist()
        storage = creation.get_layout()
        if storage == h5py.h5d.VIRTUAL or creation.get_external_count():
            raise _external_error(file_name, key)
        if storage == h5py.h5d.CHUNKED and creation.get_nfilters():
            chunk = creation.get_chunk()
            self.rows_inflated_together = chunk[0]
            size = math.prod(chunk) * self.dtype.itemsize
            limits.RECORD_BYTES.check(size, f"{file_name}: a chunk of {key!r}")

    def __getitem__(self, rows: slice | tuple[()]) -> Array:
        is_whole = not isinstance(rows, slice) or rows == slice(0, self.shape[0])
        if not is_whole or self.dtype.kind not in "biuf":
            return np.asarray(self._sliceable[rows])
        values = np.empty(self.shape, self.dtype)
        self._dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
        return values

    @property
    def has_frames(self) -> bool:
        is_image = self.dtype == UINT8 and len(self.shape) >= 3 and 0 not in self.shape
        return is_image and self._is_read_in_place

    def frames(self, start: int, stop: int) -> Frames:
        codec = "compressed" if self.rows_inflated_together else RAW
        rows = np.arange(start, min(stop, self.shape[0]))
        return self._frames((RawFrames, Hdf5Frames), codec, self.shape[1:], rows)

    def pictures(self, codec: str, shape: tuple[int, ...]) -> Frames | None:
        kinds, rows = (PaddedPictures, Hdf5Pictures), np.arange(self.shape[0])
        return self._frames(kinds, codec, shape, rows) if self._is_read_in_place else None

    @functools.cached_property
    def _is_read_in_place(self) -> bool:
        """At a URL, HDF5 itself would need several requests in turn for each frame."""
        if self._tracks is None:
            return False
        return self._tracks.is_local or self._starts_of(np.arange(0)) is not None

    def _frames(
        self, kinds: tuple[type, type], codec: str, shape: tuple[int, ...], rows: Array
    ) -> Frames:
        """`kinds` are the track that reads the file's bytes, and the slower one that asks HDF5."""
        assert self._tracks
        addresses, starts = np.zeros(len(rows), ADDRESS), self._starts_of(rows)
        track = self._tracks.of_kind(kinds[starts is None], codec, shape)
        if starts is not None:
            addresses["start"], addresses["size"] = starts, math.prod(self.shape[1:])
        else:
            name, size = (
                os.fsdecode(h5py.h5i.get_name(self._dataset)),
                self._dataset.get_storage_size(),
            )
            addresses["start"], addresses["size"] = rows, size // self.shape[0]
            addresses["checksum"] = track.arrays.setdefault(name, len(track.arrays))
        return Frames(track, addresses)

    def _starts_of(self, rows: Array) -> Array | None:
        """Where these rows begin in the file, if each is one run of plain bytes."""
        dataset = self._dataset
        if self.dtype != UINT8 or self.rows_inflated_together or not dataset.get_storage_size():
            return None
        if (offset := dataset.get_offset()) is not None:
            return offset + rows * math.prod(self.shape[1:])
        return None if self._chunk_starts is None else self._chunk_starts[rows]

    @functools.cached_property
    def _chunk_starts(self) -> Array | None:
        dataset, creation = self._dataset, self._dataset.get_create_plist()
        is_by_row = creation.get_layout() == h5py.h5d.CHUNKED and creation.get_chunk() == (
            1,
            *self.shape[1:],
        )
        # Older HDF5 can't list chunks, and its versions differ on counting a user block.
        can_list = hasattr(dataset, "chunk_iter") and self.shape[0] <= _MOST_LISTED_CHUNKS
        if (
            not (is_by_row and can_list)
            or h5py.h5i.get_file_id(dataset).get_create_plist().get_userblock()
        ):
            return None
        chunks: list[Any] = []
        dataset.chunk_iter(chunks.append)
        starts = np.full(self.shape[0], -1)
        starts[[x.chunk_offset[0] for x in chunks]] = [x.byte_offset for x in chunks]
        return None if (starts < 0).any() else starts

    @functools.cached_property
    def _sliceable(self) -> Any:
        return h5py.Dataset(self._dataset, readonly=True)


def _names(group: Any) -> list[str]:
    found: list[bytes] = []
    group.links.iterate(found.append)
    return [name.decode("utf-8", "surrogateescape") for name in found]


def _external_error(file_name: str, key: str) -> DataError:
    return DataError(f"{file_name}: {key!r} is kept in another file, which is not followed.")


@contextlib.contextmanager
def new_hdf5(path: Path, items: Iterable[Item]) -> Iterator[tuple[Any, Iterator[Item]]]:
    """Yields a new `h5py.File`, and `items` for the caller to write to it.

    HDF5 may crash, or go on with wrong values, if an exception is raised within a write. So Ctrl-C
    and write errors are held back, and raised between two items.
    """
    with uninterrupted() as hold, _DeferringFile(path) as raw, h5py.File(raw, "w") as file:

        def checked() -> Iterator[Item]:
            for item in hold.between(items):
                yield item
                raw.raise_failure()

        yield file, checked()


class _DeferringFile(io.FileIO):
    """A file that raises the error of a failed write only in `raise_failure` or on closing."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._failure: OSError | None = None

    def write(self, content: Any) -> int:
        whole = left = memoryview(content).cast("B")
        try:
            while len(left) and not self._failure:
                left = left[super().write(left) :]
        except OSError as error:
            self._failure = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error.with_traceback(None)
            return 0

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def __exit__(self, *_: object) -> None:
        self.close()
        self.raise_failure()
