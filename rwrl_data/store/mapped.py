"""Packed rows in files, which are mapped into memory, so that processes share their pages."""

import dataclasses
import hashlib
import json
import os
import shutil
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rwrl_data.files import atomic
from rwrl_data.store import kernel
from rwrl_data.store.allocation import map_file
from rwrl_data.store.catalog import Catalog, RawEpisode
from rwrl_data.store.fixed import EpisodeStore, digest_of, episode_in
from rwrl_data.store.frame_files import FrameWriter, read_frames
from rwrl_data.store.layout import Layout, Leaf
from rwrl_data.support.arrays import ALIGNMENT, TEXT, Array
from rwrl_data.support.errors import DataError
from rwrl_data.support.fingerprint import Pieces, fingerprint
from rwrl_data.support.json_values import from_json, to_json

_HEADER = "header.json"
_COLUMNS = {"lengths": "i8", "endings": "i1", "first_steps": "i8", "has_final_observation": "?"}
_DIGESTED_BYTES = 2**22
# Later slabs share the last file, since a process may have only so many files open.
_MOST_FILES = 16
# A text slab holds, for each value, where it starts in the file of texts, and its length.
_TEXTS, _TEXT_SPAN = "texts", np.dtype([("start", "<i8"), ("size", "<i8")])
_REMEMBERED_BYTES = 2**24  # Of recent texts, whose repeats are stored only once.


def write_slab_files(
    folder: Path, layout: Layout, pieces: Iterable[EpisodeStore], notes: Callable[[], Any]
) -> None:
    """Writes one piece at a time. `notes` is called after the last, for the caller's own JSON."""
    folder.mkdir()
    catalogs, paths = [], [folder / f"slab{number}" for number in range(len(layout.widths))]
    for path in paths:
        path.touch()
    with open(folder / _TEXTS, "wb") as text_file, FrameWriter(folder, layout.encoded) as frames:
        texts = _TextWriter(text_file)
        for piece in pieces:
            frames.add(piece.catalog.frames)
            catalogs.append(dataclasses.replace(piece.catalog, frames={}))
            for path, slab in zip(paths, piece.compact_slabs(), strict=True):
                if slab.dtype == TEXT:
                    slab = np.fromiter(map(texts.span_of, slab.flat), _TEXT_SPAN, slab.size)
                with open(path, "ab") as file:
                    file.write(slab.reshape(-1).view(np.uint8).data)
    starts = [0] * min(len(paths), _MOST_FILES)
    starts += [_append(path, paths[_MOST_FILES - 1]) for path in paths[_MOST_FILES:]]
    infos = [info for catalog in catalogs for info in catalog.info]
    header = {
        "leaves": [{**dataclasses.asdict(x), "dtype": x.dtype.str} for x in layout.leaves],
        **{name: [x for c in catalogs for x in getattr(c, name).tolist()] for name in _COLUMNS},
        "infos": [to_json(x, f"Episode {n}'s info") for n, x in enumerate(infos)],
        "encoded": [[path, codec] for path, codec in layout.encoded.items()],
        "frames": frames.description,
        "starts": starts,
        "sizes": {name: os.path.getsize(folder / name) for name in os.listdir(folder)},
        "notes": notes(),
        "fingerprint": "",
    }
    header["fingerprint"] = SlabFiles(folder, header).digest()
    content = json.dumps(header).encode()
    (folder / _HEADER).write_bytes(hashlib.sha256(content).digest().hex().encode() + content)
    for file_name in os.listdir(folder):
        atomic.flush_to_disk(folder / file_name)


class _TextWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size, self._remembered_bytes = file, 0, 0
        self._spans: dict[str, tuple[int, int]] = {}

    def span_of(self, text: str) -> tuple[int, int]:
        if (span := self._spans.get(text)) is None:
            if self._remembered_bytes > _REMEMBERED_BYTES:
                self._spans, self._remembered_bytes = {}, 0
            size = self._file.write(text.encode("utf-8", "surrogatepass"))
            span = self._spans[text] = self._size, size
            self._size += size
            self._remembered_bytes += size + 200  # With Python's own objects.
        return span


def _append(path: Path, target: Path) -> int:
    """Moves a file's content to the end of `target`, and returns the offset where it starts."""
    with open(path, "rb") as source, open(target, "ab") as file:
        file.write(bytes(-file.tell() % ALIGNMENT))
        start = file.tell()
        shutil.copyfileobj(source, file)
    path.unlink()
    return start


class SlabFiles:
    """What `write_slab_files` wrote. It stays readable if the folder is removed or replaced.

    Raises:
        OSError, ValueError: the folder is missing, or not whole.
    """

    def __init__(self, folder: Path, header: Any = None) -> None:
        identity = folder.stat().st_ino
        self.folder, header = folder, header or _read_header(folder)
        self.notes, self.fingerprint = header["notes"], str(header["fingerprint"])
        self.layout = Layout(
            (
                Leaf(
                    tuple(x["path"]), tuple(x["shape"]), np.dtype(x["dtype"]), x["per_observation"]
                )
                for x in header["leaves"]
            ),
            {tuple(path): codec for path, codec in header["encoded"]},
        )
        columns = {name: np.array(header[name], dtype) for name, dtype in _COLUMNS.items()}
        infos: tuple[Any, ...] = tuple(from_json(info) if info else {} for info in header["infos"])
        frames = read_frames(folder, header["frames"], self.layout.encoded)
        self.catalog = Catalog(**columns, info=infos, frames=frames)
        self._rows, self._starts = int(self.catalog.row_offsets[-1]), header["starts"]
        self._dtypes = [_TEXT_SPAN if dtype == TEXT else dtype for dtype in self.layout.dtypes]
        self._descriptors: dict[str, int] = {}  # By the file's name.
        self._seeking = threading.Lock()
        weakref.finalize(self, _close, self._descriptors)
        for name, size in header["sizes"].items():
            flags = os.O_RDONLY | getattr(os, "O_BINARY", 0)
            self._descriptors[name] = os.open(folder / name, flags)
            if os.fstat(self._descriptors[name]).st_size != size:
                raise ValueError(f"{folder} is cut short.")
        if folder.stat().st_ino != identity:
            raise ValueError(f"{folder} was replaced while it was opened.")

    def mapped(self) -> list[Array]:
        """The slabs. Only those of text take memory of the process's own."""
        maps = {name: map_file(file) for name, file in self._descriptors.items() if "slab" in name}
        slabs = []
        for slab, (width, dtype) in enumerate(zip(self.layout.widths, self._dtypes, strict=True)):
            size = self._rows * width * dtype.itemsize
            own = maps[_file_of(slab)][self._starts[slab] :][:size]
            slabs.append(self._decoded(own.view(dtype).reshape(self._rows, width)))
        return slabs

    def read(self, number: int) -> RawEpisode:
        """A copy of one episode. Unlike a map, it leaves no pages in the process."""
        start, stop = self.catalog.row_offsets[number : number + 2].tolist()
        slabs = [self._read_rows(slab, start, stop) for slab in range(len(self._dtypes))]
        leaves = {leaf: self.layout.view(slabs, leaf) for leaf in self.layout.packed}
        return episode_in(leaves, 0, self.catalog, number)

    def digest(self) -> str:
        """The fingerprint that the same episodes have in memory."""

        def in_pieces(group: Sequence[int]) -> Pieces:
            def pieces() -> Iterator[Array]:
                size = _DIGESTED_BYTES // self.layout.row_bytes + 1
                for start in range(0, self._rows, size):
                    stop = min(start + size, self._rows)
                    yield kernel.host.concatenate([self._read_rows(n, start, stop) for n in group])

            shape = self._rows, sum(self.layout.widths[slab] for slab in group)
            return Pieces(self.layout.dtypes[group[0]], shape, pieces())

        return digest_of(self.layout, self.catalog, in_pieces)

    def _read_rows(self, slab: int, start: int, stop: int) -> Array:
        width, dtype = self.layout.widths[slab], self._dtypes[slab]
        rows = np.empty((stop - start, width), dtype)
        position = self._starts[slab] + start * width * dtype.itemsize
        self._read_into(rows.reshape(-1).view(np.uint8).data, _file_of(slab), position)
        return self._decoded(rows)

    def _read_into(self, left: memoryview, name: str, position: int) -> None:
        file = self._descriptors[name]
        while len(left):
            if hasattr(os, "preadv"):  # A forked child would share the position of a seek.
                count = os.preadv(file, [left], position)
            else:
                with self._seeking, open(file, "rb", buffering=0, closefd=False) as stream:
                    stream.seek(position)
                    count = stream.readinto(left)
            if not count:
                raise DataError(f"{self.folder} was cut short while in use. Open it again.")
            left, position = left[count:], position + count

    def _decoded(self, rows: Array) -> Array:
        """Strings for a text slab's spans. Other rows stay as they are."""
        if rows.dtype != _TEXT_SPAN:
            return rows
        # An empty text starts where the next one does, so the key also tells which it is.
        _, firsts, inverse = np.unique(rows["start"] * 2 + (rows["size"] > 0), True, True)
        texts = np.empty(len(firsts), TEXT)
        for number, (start, size) in enumerate(rows.reshape(-1)[firsts].tolist()):
            self._read_into(memoryview(content := bytearray(size)), _TEXTS, start)
            texts[number] = content.decode("utf-8", "surrogatepass")
        return texts.take(inverse).reshape(rows.shape)


class MappedStore(EpisodeStore):
    """All episodes of some slab files, or those of `chosen`. It pickles as their path."""

    is_shared = True

    def __init__(
        self, files: SlabFiles, chosen: Array | None = None, slabs: Sequence[Array] = ()
    ) -> None:
        self._files, self._chosen = files, chosen
        catalog, first_rows = files.catalog, None
        if chosen is not None:
            catalog, first_rows = catalog.take(chosen), catalog.row_offsets[chosen]
        super().__init__(files.layout, slabs or files.mapped(), catalog, first_rows)
        if chosen is None:
            self._fingerprint = files.fingerprint

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapped_again, (str(self._files.folder), self._files.fingerprint, self._chosen)

    def select(self, episodes: Array) -> "MappedStore":
        chosen = episodes.copy() if self._chosen is None else self._chosen[episodes]
        return MappedStore(self._files, chosen, self.slabs)

    def state_digest(self) -> str:
        whole = self._files.fingerprint
        return whole if self._chosen is None else fingerprint(whole, [self._chosen.astype("i8")])


def _mapped_again(folder: str, digest: str, chosen: Array | None) -> MappedStore:
    try:
        if (files := SlabFiles(Path(folder))).fingerprint == digest:
            return MappedStore(files, chosen)
        cause = "holds other episodes now"
    except (OSError, ValueError, KeyError) as error:
        cause = f"can't be read ({error})"
    raise DataError(
        f"These episodes were pickled as the path of their cache, {folder}, which {cause}. "
        "Load the dataset again."
    )


def _read_header(folder: Path) -> Any:
    stored = (folder / _HEADER).read_bytes()
    if hashlib.sha256(stored[64:]).hexdigest().encode() != stored[:64]:
        raise ValueError(f"{folder / _HEADER} is damaged.")
    return json.loads(stored[64:])


def _file_of(slab: int) -> str:
    return f"slab{min(slab, _MOST_FILES - 1)}"


def _close(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
