"""Packed rows in files, which are mapped into memory, so that processes share their pages.

Each part of a dataset is written by itself, with `write_part`. The parts' tables are then joined.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from rwrl_data.files import atomic
from rwrl_data.files.locations import Location
from rwrl_data.store import kernel
from rwrl_data.store.catalog import Catalog, LazyColumn, RawEpisode
from rwrl_data.store.fixed import EpisodeStore, digest_of, episode_in
from rwrl_data.store.frame_files import FrameWriter, frame_schema, read_frames
from rwrl_data.store.layout import Layout, Leaf
from rwrl_data.store.tables import Extent, Piece, Schema, Tables, TableWriter, joining
from rwrl_data.store.text_tables import TEXT_NUMBER, TEXT_SCHEMA, TEXTS, TextRows, Texts, TextWriter
from rwrl_data.support.arrays import TEXT, Array, read_only
from rwrl_data.support.errors import DataError
from rwrl_data.support.fingerprint import Pieces, fingerprint
from rwrl_data.support.json_values import from_json, to_json

_HEADER, _ENTRIES = "header.json", "entries"
_COLUMNS = {"lengths": "i8", "endings": "i1", "first_steps": "i8", "has_final_observation": "?"}
_ENTRY = np.dtype([*_COLUMNS.items(), (TEXTS, "<i8")])  # The text is the info, as JSON.
_DIGESTED_BYTES = 2**22
# Later slabs share the last file, since a process may have only so many files open.
_MOST_FILES = 16


def write_part(
    layout: Layout, stores: Iterable[EpisodeStore], part: int, new_file: Callable[[str], str]
) -> tuple[list[Piece], dict[str, int]]:
    """Writes one store at a time. Returns its tables' pieces, and the other files' sizes."""
    tables = TableWriter(_schema(layout), new_file)
    texts = TextWriter(tables)
    with FrameWriter(tables, texts, layout.encoded, part, new_file) as frames:
        for store in stores:
            frames.add(store.catalog.frames)
            entries = np.zeros(len(store.catalog), _ENTRY)
            for name in _COLUMNS:
                entries[name] = getattr(store.catalog, name)
            infos = (to_json(info, "An episode's info") for info in store.catalog.info)
            entries[TEXTS] = list(map(texts.number_of_json, infos))
            tables.append(_ENTRIES, entries)
            for number, slab in enumerate(store.compact_slabs()):
                if slab.dtype == TEXT:
                    slab = np.fromiter(map(texts.number_of, slab.flat), "<i8", slab.size)
                tables.append(_slab_name(number), slab)
            tables.flush()
        frames.finish()
    tables.flush(is_last=True)
    return tables.pieces, frames.sizes


def joining_slabs(
    folder: Path, layout: Layout, parts: Sequence[Sequence[Piece]]
) -> tuple[dict[str, Extent], list[Callable[[], None]]]:
    """`tables.joining`, for what `write_part` wrote. All but the slabs share one file."""
    schema, last = _schema(layout), min(len(layout.widths), _MOST_FILES - 1)
    return joining(folder, schema, [_slab_name(min(n, last)) for n in range(len(schema))], parts)


def write_header(
    folder: Path,
    layout: Layout,
    extents: Mapping[str, Extent],
    sizes: Mapping[str, int],
    notes: Any,
) -> None:
    """Completes a folder with the joined tables and the other files. `notes` are the caller's."""
    header = {
        "leaves": [{**dataclasses.asdict(x), "dtype": x.dtype.str} for x in layout.leaves],
        "encoded": [[path, codec] for path, codec in layout.encoded.items()],
        "extents": extents,
        "sizes": sizes,
        "notes": notes,
        "fingerprint": "",
    }
    header["fingerprint"] = SlabFiles(folder, None, header).digest()
    content = json.dumps(header).encode()
    (folder / _HEADER).write_bytes(hashlib.sha256(content).digest().hex().encode() + content)
    atomic.flush_to_disk(folder / _HEADER)


class SlabFiles:
    """A folder that has its header. The rows stay readable if it is removed or replaced.

    Args:
        url: the dataset's, for frames that stay there.

    Raises:
        OSError, ValueError: the folder is missing, or not whole.
    """

    def __init__(self, folder: Path, url: Location | None, header: Any = None) -> None:
        identity = folder.stat().st_ino
        self.folder, header = folder, header or _read_header(folder)
        self.notes, self.fingerprint = header["notes"], str(header["fingerprint"])
        self.layout = layout = Layout(
            (
                Leaf(
                    tuple(x["path"]), tuple(x["shape"]), np.dtype(x["dtype"]), x["per_observation"]
                )
                for x in header["leaves"]
            ),
            {tuple(path): codec for path, codec in header["encoded"]},
        )
        self.url = url if layout.encoded else None
        extents = {name: Extent(*extent) for name, extent in header["extents"].items()}
        self._tables = tables = Tables(folder, _schema(layout), extents)
        self._texts = texts = Texts(tables)
        entries = tables.read(_ENTRIES, 0, tables.rows_of(_ENTRIES))
        infos = entries[TEXTS].copy()
        self.catalog = Catalog(
            **{name: entries[name].copy() for name in _COLUMNS},
            info=LazyColumn(lambda n: from_json(texts.json_at(infos[n])), np.arange(len(infos))),
            frames=read_frames(folder, tables, texts, layout.encoded, header["sizes"], url),
        )
        self._rows = int(self.catalog.row_offsets[-1])
        if folder.stat().st_ino != identity:
            raise ValueError(f"{folder} was replaced while it was opened.")

    def mapped(self) -> list[Array]:
        """The slabs, which take no memory of the process's own. Those of text are `TextRows`."""
        slabs: list[Any] = []
        for slab, width in enumerate(self.layout.widths):
            rows = self._tables.mapped(_slab_name(slab)).reshape(self._rows, width)
            slabs.append(TextRows(rows[TEXTS], self._texts) if rows.dtype == TEXT_NUMBER else rows)
        return slabs

    def read(self, number: int) -> RawEpisode:
        """A copy of one episode. Unlike a map, it leaves no pages in the process."""
        start, stop = self.catalog.row_offsets[number : number + 2].tolist()
        slabs = [self._read_rows(slab, start, stop) for slab in range(len(self.layout.widths))]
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
        width, count = self.layout.widths[slab], stop - start
        rows = self._tables.read(_slab_name(slab), start * width, count * width)
        rows = self._texts.read(rows[TEXTS]) if rows.dtype == TEXT_NUMBER else rows
        return rows.reshape(count, width)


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
        files = self._files
        return _mapped_again, (str(files.folder), files.fingerprint, self._chosen, files.url)

    def select(self, episodes: Array) -> "MappedStore":
        chosen = episodes.copy() if self._chosen is None else self._chosen[episodes]
        return MappedStore(self._files, chosen, self.slabs)

    def state_digest(self) -> str:
        whole = self._files.fingerprint
        return whole if self._chosen is None else fingerprint(whole, [self._chosen.astype("i8")])

    @functools.cached_property
    def _leaves(self) -> dict[Leaf, Array]:
        def rows_of(leaf: Leaf) -> Array:
            slab: Any = self.slabs[number := self.layout.columns[leaf.path].slab]
            if not isinstance(slab, TextRows):
                return read_only(self.layout.view(self.slabs, leaf))
            numbers = self.layout.view([slab.numbers] * (number + 1), leaf)
            return cast(Array, TextRows(numbers, slab.texts))

        return {leaf: rows_of(leaf) for leaf in self.layout.packed}


def _mapped_again(
    folder: str, digest: str, chosen: Array | None, url: Location | None = None
) -> MappedStore:
    try:
        if (files := SlabFiles(Path(folder), url)).fingerprint == digest:
            return MappedStore(files, chosen)
        cause = "holds other episodes now"
    except (OSError, ValueError, KeyError) as error:
        cause = f"can't be read ({error})"
    raise DataError(
        f"These episodes were pickled as the path of their cache, {folder}, which {cause}. "
        "Load the dataset again."
    )


def _schema(layout: Layout) -> Schema:
    slabs = {_slab_name(n): TEXT_NUMBER if x == TEXT else x for n, x in enumerate(layout.dtypes)}
    return {**slabs, _ENTRIES: _ENTRY, **TEXT_SCHEMA, **frame_schema(layout.encoded)}


def _slab_name(slab: int) -> str:
    return f"slab{slab}"


def _read_header(folder: Path) -> Any:
    stored = (folder / _HEADER).read_bytes()
    if hashlib.sha256(stored[64:]).hexdigest().encode() != stored[:64]:
        raise ValueError(f"{folder / _HEADER} is damaged.")
    return json.loads(stored[64:])
