"""D4RL: arrays with one row for each step, in HDF5, in an npz file or in a dict."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.core.episodes import Episodes
from rwrl_data.formats.d4rl.array_files import hdf5_arrays, npz_arrays
from rwrl_data.formats.decoded import wrap_errors
from rwrl_data.formats.reader import PIECE_BYTES, Placed, Reader
from rwrl_data.formats.request import Request
from rwrl_data.store.catalog import Ending, Entry, RawEpisode
from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.store.packing import Packer
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array, as_array, rows_differ
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.nests import Path
from rwrl_data.support.progress import progress

HDF5_SUFFIXES = (".hdf5", ".h5")

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_SCALARS = ("rewards", "terminals", "timeouts")
_FIELDS = {
    "observations": "observation",
    "actions": "action",
    "next_observations": "next",
    "infos": "extras",
}
_LIKE_TIMEOUTS = {"timeout", "time_outs", "truncated", "truncateds", "truncation", "truncations"}
_CACHED_BYTES = 2**22

Opener = Callable[[], contextlib.AbstractContextManager[Mapping[str, Any]]]


class _Piece(NamedTuple):
    """Whole episodes, as `Packer.append_steps` takes them."""

    first_row: int
    steps: dict[Path, Array]
    entries: list[Entry]
    finals: dict[Path, Array]


class D4rl(Reader):
    """Episodes end at a terminal, a timeout, and where a next observation isn't the next row's."""

    name, title, boundaries = "d4rl", "D4RL", "at terminals and timeouts"

    @classmethod
    def claims(cls, request: Request) -> bool:
        is_named = request.single.name.lower().endswith((*HDF5_SUFFIXES, ".npz"))
        return request.arrays is not None or (is_named and request.files == [request.single])

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._opener: Opener
        if request.arrays is None:
            file = request.single.pinned()
            opener = npz_arrays if file.name.lower().endswith(".npz") else hdf5_arrays
            self._name, self._opener, self.files = str(file), lambda: opener(file), [file]
        else:
            flat = {"/".join(path): x for path, x in nests.flatten(request.arrays).items()}
            converted = {key: as_array(value, key) for key, value in flat.items()}
            self._name, self.files = request.name, []
            self._opener = lambda: contextlib.nullcontext(converted)
        self._wrong_flags: set[tuple[str, int]] = set()
        with self._opened() as arrays:
            self._rows = self._count_rows(arrays)
            self._paths = {key: path for key in arrays if (path := self._path(key, arrays[key]))}
            for key in [key for key in self._paths if key.startswith("infos/")]:
                if self._paths.get(key.removeprefix("infos/")) == self._paths[key]:
                    self._paths[key] = ("extras", *key.split("/"))
            rest = (
                (key.removeprefix("metadata/"), x)
                for key, x in arrays.items()
                if key not in self._paths
            )
            self.metadata = nests.unflatten((tuple(k.split("/")), _value(x, k)) for k, x in rest)
            self.layout = self._layout(
                {p: as_array(arrays[k][:1], k) for k, p in self._paths.items()}
            )
            if arrays["rewards"].dtype == np.float64:
                self.losses = ("The float64 rewards are rounded to float32.",)

    def expected_rows(self) -> int:
        return self._rows + self._rows // 8

    def load(self) -> Episodes:
        packer = Packer(self.layout, self.expected_rows())
        with packer.touching_ahead():
            for piece in self._pieces():
                packer.append_steps(piece.steps, piece.entries, piece.finals)
        self.finish_pass()
        return Episodes(packer.finish(), self.metadata)

    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        for number, (place, episode) in enumerate(self._placed()):
            if numbers is None or number in numbers:
                yield Placed(number, place, episode)

    def _placed(self) -> Iterator[tuple[str, RawEpisode]]:
        for first_row, steps, entries, finals in self._pieces():
            start = 0
            for number, entry in enumerate(entries):
                leaves = {path: x[start : start + entry.length] for path, x in steps.items()}
                for path, values in finals.items():
                    leaves[path] = np.concatenate([leaves[path], values[number : number + 1]])
                yield f"{self._name}, the episode from row {first_row + start}", (leaves, entry)
                start += entry.length

    def tolerated_faults(self) -> Iterator[str]:
        for piece in self._pieces():
            row = piece.first_row - 1
            for entry in piece.entries:
                row += entry.length
                if entry.ending == Ending.UNFINISHED and row < self._rows - 1:
                    yield (
                        f"{self._name}, row {row}: the next observation isn't the next row's, but "
                        "no terminal or timeout is flagged. A new episode is taken to start "
                        "after it."
                    )

    def _pieces(self) -> Iterator[_Piece]:
        with self._opened() as arrays, progress("Reading", self._rows, unit=" steps") as bar:
            # Compressed chunks are dear to read twice; plain rows are best handled in the cache.
            is_packed = any(getattr(arrays[key], "compression", None) for key in self._paths)
            size = max((PIECE_BYTES if is_packed else _CACHED_BYTES) // self.layout.row_bytes, 2)
            start = 0
            while start < self._rows:
                columns = {
                    p: as_array(arrays[k][start : start + size], k) for k, p in self._paths.items()
                }
                terminals, timeouts = (self._flags(columns, name, start) for name in _SCALARS[1:])
                columns[REWARD] = columns[REWARD].reshape(-1).astype(np.float32, copy=False)
                ends = terminals | timeouts
                ends[-1] |= start + size >= self._rows
                for path in [path for path in columns if path[0] == "next"]:
                    own = columns[("observation", *path[1:])]
                    narrower = min(own.dtype, columns[path].dtype, key=lambda x: x.itemsize)
                    pair = (x.astype(narrower, copy=False) for x in (columns[path][:-1], own[1:]))
                    ends[:-1] |= rows_differ(*pair)
                    columns[path] = columns[path].astype(own.dtype, copy=False)
                last_rows = np.flatnonzero(ends)
                done = int(last_rows[-1]) + 1 if len(last_rows) else 0
                if done:
                    yield _piece(start, columns, last_rows, terminals, timeouts)
                start += done
                bar.update(done)
                if done < size * 0.9:  # Most of an unended episode would be read again.
                    size *= 2

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Mapping[str, Any]]:
        unreadable = f"{self._name} can't be read as D4RL data"
        with wrap_errors(unreadable, DataError, FileNotFoundError), self._opener() as arrays:
            yield arrays

    def _count_rows(self, arrays: Mapping[str, Any]) -> int:
        fields = {key.split("/")[0] for key in arrays}
        for name in _REQUIRED:
            if name not in (arrays if name in _SCALARS else fields):
                raise DataError(
                    f"{self._name} has no {name!r}, so it is no D4RL data. "
                    f"Its keys are: {', '.join(sorted(fields)[:20]) or 'none'}."
                )
        for name in sorted(fields & _LIKE_TIMEOUTS) if "timeouts" not in arrays else ():
            raise DataError(f"{self._name} has {name!r}, but time limits need the key 'timeouts'.")
        for name in _SCALARS:
            if name in arrays and (
                not arrays[name].shape or arrays[name].shape[1:] not in ((), (1,))
            ):
                raise DataError(
                    f"{self._name}: {name!r} must be [N] or [N, 1], not {list(arrays[name].shape)}."
                )
        return int(arrays["rewards"].shape[0])

    def _path(self, key: str, array: Any) -> Path | None:
        """Where an array of steps goes; None for one that is about the whole set."""
        field, *rest = key.split("/")
        has_rows = array.shape[:1] == (self._rows,)
        if not has_rows and (field in _FIELDS or key in _SCALARS):
            found = counted(array.shape[0], "row") if array.shape else "no rows"
            raise DataError(f"{self._name}: {key!r} has {found}, but 'rewards' has {self._rows:,}.")
        if key in _SCALARS:
            return REWARD if key == "rewards" else (key,)
        if field in _FIELDS and key != "infos":
            return (_FIELDS[field], *rest)
        return ("extras", field, *rest) if has_rows and field != "metadata" else None

    def _layout(self, examples: Mapping[Path, Array]) -> Layout:
        own, following = (
            {p[1:]: (x.shape, x.dtype.kind) for p, x in examples.items() if p[0] == f}
            for f in ("observation", "next")
        )
        if following and following != own:
            raise DataError(
                f"{self._name}: 'next_observations' and 'observations' differ in shape or kind."
            )
        leaves = [
            Leaf(path, x.shape[1:], x.dtype, per_observation=path[0] == "observation")
            for path, x in examples.items()
            if path[0] in ("observation", "action", "extras")
        ]
        return Layout([*leaves, *(Leaf(p, (), np.dtype("f4"), False) for p in (REWARD, DISCOUNT))])

    def _flags(self, columns: dict[Path, Array], name: str, start: int) -> Array:
        values = columns.pop((name,), np.zeros(len(columns[REWARD]), bool)).reshape(-1)
        if values.dtype == bool:
            return values
        wrong = np.flatnonzero((values != 0) & (values != 1))
        for row in wrong.tolist():
            if (name, start + row) not in self._wrong_flags:  # A row may be read more than once.
                error = DataError(
                    f"{self._name}, row {start + row}: {name!r} is {values[row]}, not 0 or 1."
                )
                error.records_lost = 0
                self.fault(error)
                self._wrong_flags.add((name, start + row))
        flags: Array = values != 0
        return flags


def _piece(
    first_row: int, columns: dict[Path, Array], last_rows: Array, terminals: Array, timeouts: Array
) -> _Piece:
    columns[DISCOUNT] = (~terminals).astype(np.float32)
    steps = {p: x[: last_rows[-1] + 1] for p, x in columns.items() if p[0] != "next"}
    finals = {("observation", *p[1:]): x[last_rows] for p, x in columns.items() if p[0] == "next"}
    entries, before = [], -1
    for last in last_rows.tolist():
        ending = Ending.TRUNCATED if timeouts[last] else Ending.UNFINISHED
        ending = Ending.TERMINATED if terminals[last] else ending
        entries.append(Entry(last - before, ending, has_final_observation=bool(finals)))
        before = last
    return _Piece(first_row, steps, entries, finals)


def _value(array: Any, key: str) -> Any:
    """A scalar as a Python value, and anything else as an array."""
    values = as_array(array[()], key)
    return values.item() if values.ndim == 0 else values
