"""Packed rows in files, which are mapped into memory, so that processes share their pages."""

import contextlib
import dataclasses
import hashlib
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rwrl_data.files import atomic
from rwrl_data.store import kernel
from rwrl_data.store.allocation import map_file
from rwrl_data.store.catalog import Catalog, RawEpisode
from rwrl_data.store.fixed import EpisodeStore, digest_of, episode_in
from rwrl_data.store.layout import Layout, Leaf
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.errors import DataError
from rwrl_data.support.fingerprint import Pieces, fingerprint
from rwrl_data.support.json_values import from_json, to_json

_HEADER = "header.json"
_COLUMNS = {"lengths": "i8", "endings": "i1", "first_steps": "i8", "has_final_observation": "?"}
_CODE = np.dtype(np.int32)  # Text is stored as places in a list of its distinct values.
_DIGESTED_BYTES = 2**22


def write_slab_files(
    folder: Path, layout: Layout, pieces: Iterable[EpisodeStore], notes: Callable[[], Any]
) -> None:
    """Holds one piece at a time. `notes` gives the caller's own JSON, after the last piece."""
    folder.mkdir()
    texts: dict[str, int] = {}
    catalogs = []
    with contextlib.ExitStack() as stack:
        numbers = range(len(layout.widths))
        files = [stack.enter_context(open(folder / f"slab{n}", "wb")) for n in numbers]
        for piece in pieces:
            catalogs.append(piece.catalog)
            for file, slab in zip(files, piece.compact_slabs(), strict=True):
                if slab.dtype == TEXT:
                    slab = np.array([texts.setdefault(x, len(texts)) for x in slab.flat], _CODE)
                file.write(slab.reshape(-1).view(np.uint8).data)
    infos = [info for catalog in catalogs for info in catalog.info]
    header = {
        "leaves": [{**dataclasses.asdict(x), "dtype": x.dtype.str} for x in layout.leaves],
        **{name: [x for c in catalogs for x in getattr(c, name).tolist()] for name in _COLUMNS},
        "infos": [to_json(x, f"Episode {n}'s info") for n, x in enumerate(infos)],
        "texts": list(texts),
        "notes": notes(),
        "fingerprint": "",
    }
    header["fingerprint"] = SlabFiles(folder, header).digest()
    content = json.dumps(header).encode()
    (folder / _HEADER).write_bytes(hashlib.sha256(content).digest().hex().encode() + content)
    for file_name in os.listdir(folder):
        atomic.flush_to_disk(folder / file_name)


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
            Leaf(tuple(x["path"]), tuple(x["shape"]), np.dtype(x["dtype"]), x["per_observation"])
            for x in header["leaves"]
        )
        columns = {name: np.array(header[name], dtype) for name, dtype in _COLUMNS.items()}
        infos: tuple[Any, ...] = tuple(from_json(info) if info else {} for info in header["infos"])
        self.catalog = Catalog(**columns, info=infos)
        self._texts, self._rows = np.array(header["texts"], TEXT), int(self.catalog.row_offsets[-1])
        self._dtypes = [_CODE if dtype == TEXT else dtype for dtype in self.layout.dtypes]
        self._descriptors: list[int] = []
        self._seeking = threading.Lock()
        weakref.finalize(self, _close, self._descriptors)
        for number, width in enumerate(self.layout.widths):
            flags = os.O_RDONLY | getattr(os, "O_BINARY", 0)
            self._descriptors.append(descriptor := os.open(folder / f"slab{number}", flags))
            if os.fstat(descriptor).st_size != self._rows * width * self._dtypes[number].itemsize:
                raise ValueError(f"{folder} is cut short.")
        if folder.stat().st_ino != identity:
            raise ValueError(f"{folder} was replaced while it was opened.")

    def mapped(self) -> list[Array]:
        """The slabs. Only those of text take memory of the process's own: a pointer a value."""
        parts = zip(self._descriptors, self.layout.widths, self._dtypes, strict=True)
        slabs = (map_file(file, (self._rows, width), dtype) for file, width, dtype in parts)
        return [self._decoded(number, slab) for number, slab in enumerate(slabs)]

    def read(self, number: int) -> RawEpisode:
        """A copy of one episode. Unlike a map, it leaves no pages in the process."""
        start, stop = self.catalog.row_offsets[number : number + 2].tolist()
        slabs = [self._read_rows(slab, start, stop) for slab in range(len(self._descriptors))]
        leaves = {leaf: self.layout.view(slabs, leaf) for leaf in self.layout.leaves}
        return episode_in(leaves, 0, self.catalog.entry(number))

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
        width, dtype, file = self.layout.widths[slab], self._dtypes[slab], self._descriptors[slab]
        rows, position = np.empty((stop - start, width), dtype), start * width * dtype.itemsize
        left = rows.reshape(-1).view(np.uint8).data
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
        return self._decoded(slab, rows)

    def _decoded(self, slab: int, rows: Array) -> Array:
        return self._texts.take(rows) if self.layout.dtypes[slab] == TEXT else rows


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


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
