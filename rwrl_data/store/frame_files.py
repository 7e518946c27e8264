"""A cache's encoded leaves: the frames' addresses, and the bytes of those in no local file."""

import contextlib
import dataclasses
import os
import shutil
import weakref
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.frames.pictures import BgrPictures, Pictures
from rwrl_data.files.frames.raw import Hdf5Frames, Hdf5Pictures, PaddedPictures, RawFrames
from rwrl_data.files.frames.resizing import Resize
from rwrl_data.files.frames.track import ADDRESS, Track
from rwrl_data.files.frames.video import PACKET, Video
from rwrl_data.files.locations import Location, Stamp
from rwrl_data.files.zarr import ZarrFrames
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array

_ADDRESSES, _PACKETS, _CONTENT = "frame_addresses", "frame_packets", "frame_content"
_KINDS = {
    kind.__name__: kind
    for kind in (
        Pictures,
        BgrPictures,
        PaddedPictures,
        RawFrames,
        Hdf5Frames,
        Hdf5Pictures,
        ZarrFrames,
        Video,
    )
}


class FrameWriter(contextlib.ExitStack):
    """Writes the frames of one episode after another.

    Attributes:
        description: what `read_frames` needs, in JSON's types.
    """

    def __init__(self, folder: Path, paths: Collection[nests.Path]) -> None:
        super().__init__()
        names = (_ADDRESSES, _PACKETS, _CONTENT) if paths else ()
        self._files = {name: self.enter_context(open(folder / name, "wb")) for name in names}  # noqa: SIM115
        self._tracks: list[dict[str, Any]] = []
        self._columns: dict[nests.Path, list[Any]] = {path: [] for path in paths}
        # Each track's index in `_tracks`, and by how much its frames' addresses shift.
        self._written = weakref.WeakKeyDictionary[Track, tuple[int, int]]()
        self._merged: dict[str, int] = {}
        self.description = {"tracks": self._tracks, "columns": list(self._columns.values())}

    def add(self, columns: Mapping[nests.Path, Sequence[Frames]]) -> None:
        for path, column in columns.items():
            for frames in column:
                if frames.track not in self._written:
                    self._written[frames.track] = self._add_track(frames.track)
                (track, shift), addresses = self._written[frames.track], frames.addresses.copy()
                addresses["start"] += shift
                span = self._append(_ADDRESSES, addresses)
                self._columns[path].append([track, *span, frames.place, frames.resize])

    def _add_track(self, track: Track) -> tuple[int, int]:
        source, shift, file = track.source, 0, None
        if isinstance(source, Location) and source.is_local:
            file = [os.path.realpath(source.path), source.stamp]
        else:
            shift = self._files[_CONTENT].tell()
            with track.opened() as content:
                shutil.copyfileobj(content, self._files[_CONTENT], 2**24)
        fields = {**vars(track), "source": file, "dtype": track.dtype.str}
        if isinstance(track, Video):
            packets = track.packets.copy()
            packets["start"] += shift
            fields["packets"], shift = self._append(_PACKETS, packets), 0
        # Episodes that each held their own bytes get one track, whose file a batch opens once.
        key = repr(fields) if file is None else str(len(self._tracks))
        if key not in self._merged:
            self._merged[key] = len(self._tracks)
            self._tracks.append({"kind": type(track).__name__, **fields})
        return self._merged[key], shift

    def _append(self, name: str, rows: Array) -> list[int]:
        start = self._files[name].tell() // rows.itemsize
        self._files[name].write(rows.tobytes())
        return [start, start + len(rows)]


def read_frames(
    folder: Path, description: Any, paths: Collection[nests.Path]
) -> dict[nests.Path, list[Frames]]:
    """Each leaf's column. The tables are mapped, so processes share them."""
    if not paths:
        return {}
    addresses, packets = _mapped(folder / _ADDRESSES, ADDRESS), _mapped(folder / _PACKETS, PACKET)
    content = Location.of(folder / _CONTENT).pinned()

    def track_of(kind: str, source: Any, shape: list[int], dtype: str, **fields: Any) -> Track:
        if source is not None:
            source = dataclasses.replace(content, path=source[0], stamp=Stamp(*source[1]))
        if "packets" in fields:
            fields["packets"] = packets[slice(*fields["packets"])]
        return _KINDS[kind](source or content, shape=tuple(shape), dtype=np.dtype(dtype), **fields)

    tracks = [track_of(**described) for described in description["tracks"]]
    return {
        path: [
            Frames(tracks[track], addresses[start:stop], place, resize and Resize(*resize))
            for track, start, stop, place, resize in column
        ]
        for path, column in zip(paths, description["columns"], strict=True)
    }


def _mapped(path: Path, dtype: np.dtype[Any]) -> Array:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
