"""Minari's Arrow and Parquet storage: a folder for each episode, with a table of T + 1 rows.

Minari's own reader stops at a table's first batch, which cuts long episodes short, and fails on
nested infos.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rwrl_data.files import arrow
from rwrl_data.files.bad_content import read_object, refuse_lfs_pointer, wrap_errors
from rwrl_data.files.locations import Location
from rwrl_data.formats.minari.storage import (
    ACTIONS,
    METADATA,
    OBSERVATIONS,
    SCALARS,
    Column,
    OpenStorage,
    Storage,
)
from rwrl_data.support import limits
from rwrl_data.support.arrays import blank
from rwrl_data.support.errors import DataError, counted, require
from rwrl_data.support.nests import Path


class ArrowStorage(Storage, OpenStorage):
    flattens = True

    def __init__(self, folder: Location, kind: str) -> None:
        self._arrow = require("pyarrow", "minari", f"Reading Minari's {kind} files")
        self._folder, self._kind = folder, kind
        self._parts: dict[str, list[Location]] = {}
        self._attributes: dict[str, Location] = {}
        folders = [x for x in folder.children() if x.name.isdecimal() and x.is_folder()]
        for episode in folders:
            files = {x.name: x.pinned() for x in episode.children() if not x.name.startswith("_")}
            self._attributes[episode.name] = files.pop(METADATA, episode / METADATA)
            # So part-10 comes after part-9.
            names = sorted(files, key=lambda name: (len(name), name))
            self._parts[episode.name] = [files[name] for name in names]
        self.files = [file for parts in self._parts.values() for file in parts]
        # A folder changes when a file appears in it.
        self.sidecars = [*self._attributes.values(), folder, *folders]

    def count(self) -> int:
        return len(self._parts)

    def place(self, number: int) -> str:
        return f"{self._folder / str(number)}, episode {number}"

    def opened(self) -> contextlib.AbstractContextManager[OpenStorage]:
        return contextlib.nullcontext(self)

    def columns(self, number: int, is_survey: bool = False) -> dict[Path, Column]:
        if str(number) not in self._parts:
            raise DataError("the episode's folder is missing.")
        if not self._parts[str(number)]:
            raise DataError("the episode's table is missing.")
        skipped = (OBSERVATIONS, ACTIONS) if is_survey else ()
        parts = [self._table(file, skipped) for file in self._parts[str(number)]]
        table = self._arrow.concat_tables(parts)
        stated = self.attributes(number).get("total_steps", len(table) - 1)
        if stated != len(table) - 1:
            raise DataError(
                f"the table has {counted(len(table), 'row')}, but {METADATA} states {stated} "
                "steps, which take one row more than that."
            )
        columns: dict[Path, Column] = {}
        for field, chunks in zip(table.schema, table.columns, strict=True):
            values = chunks.combine_chunks()
            if field.name in (ACTIONS, *SCALARS):
                values = values[:-1]  # The last row holds the final observation, and padding.
            columns.update(_columns((field.name,), field, values))
        return columns

    def attributes(self, number: int) -> dict[str, Any]:
        if self._attributes[str(number)].stamp is None:
            raise DataError(f"the episode's {METADATA} is missing.")
        return read_object(self._attributes[str(number)])

    def _table(self, file: Location, skipped: tuple[str, ...]) -> Any:
        with file.open() as stream:
            refuse_lfs_pointer(file.name, stream.read(64))
            read = arrow.read_parquet if self._kind == "parquet" else arrow.read_arrow
            with wrap_errors(file.name):
                table = read(stream, file.name, lambda key: key not in skipped)
                table.validate(full=True)  # Wrong offsets would lead outside the buffers.
                return table


def _columns(path: Path, field: Any, values: Any) -> Iterator[tuple[Path, Column]]:
    import pyarrow

    kinds = pyarrow.types
    limits.DEPTH.check(len(path), repr(path[0]))
    if kinds.is_struct(values.type):
        for child_field, child in zip(values.type, values.flatten(), strict=True):
            yield from _columns((*path, child_field.name), child_field, child)
        return
    if len(values) and values.null_count == len(values):
        return
    pictures = values.to_pylist if kinds.is_binary(values.type) else None
    present = np.asarray(values.is_valid()) if values.null_count else None
    try:
        array = arrow.to_array(values.drop_null(), "/".join(path))
        if (shape := (field.metadata or {}).get(b"shape")) is not None:
            array = array.reshape(len(array), *(int(size) for size in shape.split(b",") if size))
    except (TypeError, ValueError):
        yield path, Column((len(values),), None, functools.partial(np.empty, 0))
        return
    if present is not None:
        limits.RECORD_BYTES.check(array[0:1].nbytes * len(present), repr("/".join(path)))
        whole = np.full((len(present), *array.shape[1:]), blank(array.dtype), array.dtype)
        whole[present] = array
        array = whole
    yield path, Column(array.shape, array.dtype, lambda: array, pictures, present)
