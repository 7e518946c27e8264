"""Finding an episode's rows among the Parquet files. Their column `episode_index` decides."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rwrl_data.files.arrow import to_array
from rwrl_data.files.bad_content import refuse_lfs_pointer, wrap_errors
from rwrl_data.files.locations import ChangedError, Location
from rwrl_data.formats.lerobot.description import Description, Listed, read_table
from rwrl_data.formats.request import Request
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.limits import LimitError
from rwrl_data.support.threads import Job

_MOST_TRIED = 20
_SMALL_FILE_BYTES = 2**20  # Fetching one takes mostly latency, so many are fetched at once.


# By their names. A column of images is still Arrow's.
Columns: TypeAlias = dict[str, Any]


class _File(NamedTuple):
    path: str
    num_rows: int
    columns: Columns
    rows_by_episode: dict[int, Array]  # Empty without a column `episode_index`.


class Rows:
    """`files` are those that are there, pinned."""

    def __init__(self, described: Description, files: Sequence[Location], request: Request) -> None:
        self._described, self._request = described, request
        self._files = sorted(files, key=lambda file: file.path)
        self._positions = {file.path: position for position, file in enumerate(self._files)}
        self._latest: _File | None = None  # Consecutive episodes share a file.
        self._ahead: dict[str, _File] = {}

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

    def of(self, episode: Listed, skipped: Collection[str]) -> tuple[Columns, int]:
        """Its rows, without the `skipped` columns; and how many they are."""
        if (stated := self._positions.get(episode.file.path)) is None:
            raise DataError(
                f"{episode.file} is missing. Fetch it, or pass allow_missing=True "
                "(--allow-missing)."
            )
        if self._described.has_shared_files:
            file, rows = self._among_others(episode, stated, skipped)
        else:
            file = self._read(stated, skipped)
            rows = np.arange(file.num_rows)
            if file.rows_by_episode.keys() - {episode.episode_index}:
                self._warn(
                    "in some files the column 'episode_index' differs from the number in their "
                    "name. The name decides which video they get, so check that none was swapped."
                )
        if not len(rows):
            raise DataError(f"{episode.file} has no rows of it.")
        if len(rows) != episode.length:
            found = f"has {counted(len(rows), 'row')}, but meta/ gives it {episode.length:,}"
            if self._described.has_shared_files and episode.clips:
                raise DataError(
                    f"it {found}, so from step 0 on it is unclear which frame a row has."
                )
            self._warn(f"episode {episode.episode_index} {found}. Its rows are read as they are.")
        own = {
            name: x[rows] if isinstance(x, np.ndarray) else _taken(x, rows)
            for name, x in file.columns.items()
        }
        return own, len(rows)

    def reading_jobs(self, episodes: Sequence[Listed], skipped: Collection[str]) -> list[Job[Any]]:
        """Jobs that read the small files of these episodes, which are to be asked for next."""
        ahead = self._ahead = {}

        def read(file: Location) -> None:
            ahead[file.path] = _read_file(file, skipped)

        paths = {x.file.path for x in episodes} - {self._latest and self._latest.path}
        files = (self._files[self._positions[x]] for x in paths if x in self._positions)
        return [functools.partial(read, x) for x in files if x.size() <= _SMALL_FILE_BYTES]

    def forget(self) -> None:
        """Frees the latest file. Arrow would otherwise keep that memory for later tables."""
        import pyarrow

        self._latest, self._ahead = None, {}
        pyarrow.default_memory_pool().release_unused()

    def _among_others(
        self, episode: Listed, stated: int, skipped: Collection[str]
    ) -> tuple[_File, Array]:
        for position in (stated, stated + 1, stated - 1):
            if not 0 <= position < len(self._files):
                continue
            file = self._read(position, skipped)
            if "episode_index" not in file.columns:
                raise DataError(f"{self._files[position]} has no column 'episode_index'.")
            if (rows := file.rows_by_episode.get(episode.episode_index)) is None:
                continue
            first = (
                file.columns["index"].flat[rows[0]]
                if "index" in file.columns
                else episode.first_index
            )
            if position != stated or first != episode.first_index:
                self._warn(
                    "meta/episodes gives some episodes other rows or files than their column "
                    "'episode_index' does. The column decides."
                )
            return file, rows
        return file, np.arange(0)

    def _read(self, position: int, skipped: Collection[str]) -> _File:
        latest, file = self._latest, self._files[position]
        if latest is None or latest.path != file.path:
            latest = self._latest = self._ahead.pop(file.path, None) or _read_file(file, skipped)
        return latest

    def _warn(self, message: str) -> None:
        self._request.warn(f"{self._request.name}: {message}")


def _read_file(file: Location, skipped: Collection[str]) -> _File:
    table, columns = read_table(file, lambda name: name not in skipped), {}
    for field, column in zip(table.schema, table.columns, strict=True):
        if (kind := _kind_of(field.type)) != "other" and len(table):
            with wrap_errors(f"{file}, its column {field.name!r}"):
                is_array = kind == "array"
                columns[field.name] = (
                    to_array(column.combine_chunks(), field.name) if is_array else column
                )
    indices = np.ravel(columns.get("episode_index", []))
    order = np.argsort(indices, kind="stable")
    episodes, starts = np.unique(indices[order], return_index=True)
    by_episode = dict(zip(episodes.tolist(), np.split(order, starts[1:]), strict=False))
    return _File(file.path, len(table), columns, by_episode)


def _taken(column: Any, rows: Array) -> Any:
    is_run = rows[-1] - rows[0] == len(rows) - 1  # Arrow's `take` would first join all chunks.
    return column.slice(rows[0], len(rows)) if is_run else column.take(rows)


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
