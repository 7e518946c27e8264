"""Finding an episode's rows among the Parquet files. Their column `episode_index` decides."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.files.arrow import to_array
from rwrl_data.files.bad_content import refuse_lfs_pointer, wrap_errors
from rwrl_data.files.locations import ChangedError, Location
from rwrl_data.formats.lerobot.description import Description, Listed, read_table
from rwrl_data.formats.request import Request
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.limits import LimitError

_MOST_TRIED = 20


class _File(NamedTuple):
    path: str
    table: Any
    episode_indices: Array | None


class Rows:
    """`files` are those that are there, pinned."""

    def __init__(self, described: Description, files: Sequence[Location], request: Request) -> None:
        self._described, self._request = described, request
        self._files = sorted(files, key=lambda file: file.path)
        self._positions = {file.path: position for position, file in enumerate(self._files)}
        self._latest: _File | None = None  # Consecutive episodes share a file.

    @staticmethod
    def files_of(described: Description, episodes: Sequence[Listed]) -> list[Location]:
        """Those that meta/ names; and in v3.0 those beside them, since its numbers may be off."""
        files = [episode.file for episode in episodes]
        if described.has_shared_files and files and not files[0].is_http:
            folders = (x for x in {file.parent for file in files} if x.exists())
            files += [
                x for folder in folders for x in folder.children() if x.name.endswith(".parquet")
            ]
        return sorted(files, key=lambda file: file.path)

    def kinds_of_columns(self) -> tuple[list[str], list[str], list[str]]:
        """The names of the arrays, of the images, and of all else, in the first sound file."""
        import pyarrow.parquet

        fault = DataError(
            f"{self._request.name} lacks all Parquet files of its episodes. Fetch them."
        )
        for number, file in enumerate(self._files[:_MOST_TRIED]):
            try:
                with file.open() as stream, wrap_errors(file):
                    refuse_lfs_pointer("it", stream.read(64))
                    fields = list(pyarrow.parquet.read_schema(stream))
            except (ChangedError, LimitError):
                raise
            except DataError as error:
                fault = fault if number else error
                continue
            kinds: dict[str, list[str]] = {"array": [], "image": [], "other": []}
            for field in fields:
                if field.name not in self._described.videos and not field.name.startswith("__"):
                    kinds[_kind_of(field.type)].append(field.name)
            return kinds["array"], kinds["image"], kinds["other"]
        raise fault

    def of(self, episode: Listed, skipped: Collection[str]) -> Any:
        """Its rows as a table, without the `skipped` columns."""
        if (stated := self._positions.get(episode.file.path)) is None:
            raise DataError(
                f"{episode.file} is missing. Fetch it, or pass allow_missing=True "
                "(--allow-missing)."
            )
        if not self._described.has_shared_files:
            _, table, indices = self._read(stated, skipped)
            if indices is not None and (indices != episode.episode_index).any():
                self._warn(
                    "in some files the column 'episode_index' differs from the number in their "
                    "name. The name decides which video they get, so check that none was swapped."
                )
        else:
            table = self._among_others(episode, stated, skipped)
        if not len(table):
            raise DataError(f"{episode.file} has no rows of it.")
        if len(table) != episode.length:
            found = f"has {counted(len(table), 'row')}, but meta/ gives it {episode.length:,}"
            if self._described.has_shared_files and episode.clips:
                raise DataError(
                    f"it {found}, so from step 0 on it is unclear which frame a row has."
                )
            self._warn(f"episode {episode.episode_index} {found}. Its rows are read as they are.")
        return table

    def _among_others(self, episode: Listed, stated: int, skipped: Collection[str]) -> Any:
        for position in (stated, stated + 1, stated - 1):
            if not 0 <= position < len(self._files):
                continue
            _, table, indices = self._read(position, skipped)
            if indices is None:
                raise DataError(f"{self._files[position]} has no column 'episode_index'.")
            if not len(rows := np.flatnonzero(indices == episode.episode_index)):
                continue
            is_run = rows[-1] - rows[0] == len(rows) - 1
            own = table.slice(rows[0], len(rows)) if is_run else table.take(rows)
            first = own["index"][0].as_py() if "index" in own.column_names else episode.first_index
            if position != stated or first != episode.first_index:
                self._warn(
                    "meta/episodes gives some episodes other rows or files than their column "
                    "'episode_index' does. The column decides."
                )
            return own
        return table[:0]

    def _read(self, position: int, skipped: Collection[str]) -> _File:
        latest, file = self._latest, self._files[position]
        if latest is None or latest.path != file.path:
            table = read_table(file, lambda name: name not in skipped)
            indices = None
            if "episode_index" in table.column_names and len(table):
                indices = to_array(table["episode_index"].combine_chunks(), "episode_index").ravel()
            latest = self._latest = _File(file.path, table, indices)
        return latest

    def _warn(self, message: str) -> None:
        self._request.warn(f"{self._request.name}: {message}")


def _kind_of(kind: Any) -> str:
    from pyarrow import types

    kind = getattr(kind, "storage_type", kind)  # Of an extension type.
    if types.is_struct(kind):
        return "image" if kind.get_field_index("bytes") >= 0 else "other"
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return "array" if _kind_of(kind.value_type) == "array" else "other"
    tests = (
        types.is_integer,
        types.is_floating,
        types.is_boolean,
        types.is_string,
        types.is_large_string,
    )
    return "array" if any(test(kind) for test in tests) else "other"
