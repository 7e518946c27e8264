"""A cache's encoded leaves: the frames' addresses, and the bytes of those that are in no file."""

import contextlib
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.frames.pictures import BgrPictures, Pictures
from rwrl_data.files.frames.raw import Hdf5Frames, Hdf5Pictures, PaddedPictures, RawFrames
from rwrl_data.files.frames.resizing import Resize
from rwrl_data.files.frames.track import ADDRESS, Track
from rwrl_data.files.frames.video import PACKET, Video
from rwrl_data.files.locations import Location, Stamp, beside, without_login
from rwrl_data.files.zarr import ZarrFrames
from rwrl_data.store.catalog import LazyColumn
from rwrl_data.store.tables import Schema, Tables, TableWriter
from rwrl_data.store.text_tables import TEXTS, Texts, TextWriter
from rwrl_data.support import nests
from rwrl_data.support.arrays import read_only

_ADDRESSES, _PACKETS, _TRACKS = "addresses", "packets", "tracks"
# The text is JSON: of a track's other fields, and of the frames' `place` and `resize`.
_TRACK = np.dtype([(TEXTS, "<i8"), (_PACKETS, "<i8"), ("count", "<i8")])
_FRAMES = np.dtype([(TEXTS, "<i8"), (_TRACKS, "<i8"), (_ADDRESSES, "<i8"), ("count", "<i8")])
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


def frame_schema(paths: Collection[nests.Path]) -> Schema:
    columns = dict.fromkeys(_column_names(paths).values(), _FRAMES)
    return {_ADDRESSES: ADDRESS, _PACKETS: PACKET, _TRACKS: _TRACK, **columns}


def _column_names(paths: Collection[nests.Path]) -> dict[nests.Path, str]:
    return {path: f"frames{number}" for number, path in enumerate(paths)}


class FrameWriter(contextlib.ExitStack):
    """Writes the frames of one part's episodes. Their bytes get a file that joining leaves alone.

    Attributes:
        sizes: of that file by its name, if there is one.
    """

    def __init__(
        self,
        tables: TableWriter,
        texts: TextWriter,
        paths: Collection[nests.Path],
        part: int,
        new_file: Callable[[str], str],
    ) -> None:
        super().__init__()
        self._tables, self._texts, self._columns = tables, texts, _column_names(paths)
        self._name, self._new_file = f"content{part}", new_file
        self._tracks: list[dict[str, Any]] = []
        # Each track's index in `_tracks`, and by how much its frames' addresses shift.
        self._written = weakref.WeakKeyDictionary[Track, tuple[int, int]]()
        self._merged: dict[str, int] = {}
        self.sizes: dict[str, int] = {}

    def add(self, columns: Mapping[nests.Path, Sequence[Frames]]) -> None:
        for path, column in columns.items():
            for frames in column:
                if frames.track not in self._written:
                    self._written[frames.track] = self._add_track(frames.track)
                (track, shift), addresses = self._written[frames.track], frames.addresses.copy()
                addresses["start"] += shift
                start = self._tables.append(_ADDRESSES, addresses)
                text = self._texts.number_of_json([without_login(frames.place), frames.resize])
                self._tables.append_row(self._columns[path], text, track, start, len(frames))

    def finish(self) -> None:
        """Tracks are written last, since one of HDF5 gains arrays as episodes are read."""
        for fields in self._tracks:
            span = fields.pop("packets", (0, 0))
            self._tables.append_row(_TRACKS, self._texts.number_of_json(fields), *span)

    @functools.cached_property
    def _content(self) -> BinaryIO:
        return self.enter_context(open(self._new_file(self._name), "wb"))

    def _add_track(self, track: Track) -> tuple[int, int]:
        source, shift = track.source, 0
        fields = {x.name: getattr(track, x.name) for x in dataclasses.fields(track) if x.init}
        fields |= {"kind": type(track).__name__, "dtype": track.dtype.str, "source": self._name}
        if isinstance(source, Location):
            path = os.path.realpath(source.path) if source.is_local else without_login(source.path)
            fields["source"] = [path, source.stamp, source.is_local]
        else:
            shift = self.sizes.get(self._name, 0)
            self.sizes[self._name] = shift + self._content.write(source)
        if isinstance(track, Video):
            packets = track.packets.copy()
            packets["start"] += shift
            fields["packets"], shift = (self._tables.append(_PACKETS, packets), len(packets)), 0
        # Episodes that each held their own bytes get one track, whose file a batch opens once.
        key = str(len(self._tracks)) if isinstance(source, Location) else repr(fields)
        if key not in self._merged:
            self._merged[key] = len(self._tracks)
            self._tracks.append(fields)
        return self._merged[key], shift


def read_frames(
    folder: Path,
    tables: Tables,
    texts: Texts,
    paths: Collection[nests.Path],
    sizes: Mapping[str, int],
    url: Location | None,
) -> dict[nests.Path, Sequence[Frames]]:
    """Each leaf's column. No episode's `Frames` are made until they are used.

    Args:
        sizes: those of all `FrameWriter`s.
        url: the dataset's, if it has one. It has the file system, and so the credentials.
    """
    local = Location.of(folder)
    contents = {name: (local / name).pinned() for name in sizes}
    if any(contents[name].size() != size for name, size in sizes.items()):
        raise ValueError(f"{folder} is cut short.")
    addresses, packets, described = (
        read_only(tables.mapped(name)) for name in (_ADDRESSES, _PACKETS, _TRACKS)
    )

    def file_at(path: str, stamp: Any, is_local: bool) -> Location:
        place = beside(local if is_local or url is None else url, path)
        return dataclasses.replace(place, stamp=stamp and Stamp(*stamp))

    def track_at(number: int) -> Track:
        text, start, count = described.item(number)
        fields = texts.json_at(text)
        kind, source = _KINDS[fields.pop("kind")], fields["source"]
        fields["source"] = contents[source] if isinstance(source, str) else file_at(*source)
        fields |= {"shape": tuple(fields["shape"]), "dtype": np.dtype(fields["dtype"])}
        if kind is Video:
            fields["packets"] = packets[start : start + count]
        return kind(**fields)

    tracks = LazyColumn(track_at, np.arange(len(described)))

    def column(name: str) -> Sequence[Frames]:
        rows = tables.mapped(name)

        def frames_at(number: int) -> Frames:
            text, track, start, count = rows.item(number)
            place, resize = texts.json_at(text)
            own = addresses[start : start + count]
            return Frames(tracks[track], own, place, resize and Resize(*resize))

        return LazyColumn(frames_at, np.arange(len(rows)))

    return {path: column(name) for path, name in _column_names(paths).items()}
