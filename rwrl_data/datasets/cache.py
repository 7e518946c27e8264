"""A dataset's packed rows on disk, which any number of processes map.

A cache folder has a subfolder for each dataset and set of options. That holds the tables' files,
and a header with all else. Nothing is promised about its format: what doesn't fit is rebuilt.
"""

import contextlib
import functools
import itertools
import json
import os
import platform
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes, episode_store
from rwrl_data.files import atomic
from rwrl_data.files.locations import ChangedError, Location, Stamp, beside, without_login
from rwrl_data.files.stamps import digest_of_stamps
from rwrl_data.formats.passes.parts import PartSize, cut_by_size
from rwrl_data.formats.passes.resuming import PartFiles, Written, written_parts
from rwrl_data.formats.passes.running import Pass
from rwrl_data.formats.plugin import code_of
from rwrl_data.formats.reader import FACTS, Contents, Placed, Reader, Units
from rwrl_data.formats.request import CACHE_ENTRY, Request
from rwrl_data.store.mapped import MappedStore, SlabFiles, joining_slabs, write_header, write_part
from rwrl_data.store.tables import Piece
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.support.json_values import from_json, to_json
from rwrl_data.support.version import VERSION
from rwrl_data.support.workers import Workers, results_of

# Raise the number when the files change, or when a reader gives other episodes than before.
_VERSION = f"7 of rwrl_data {VERSION}"
_ABANDONED_SECONDS = 24 * 3600


def open_cached(
    request: Request, open_source: Callable[[Request], Reader], from_files: bool, workers: Workers
) -> Reader:
    cache = request.options.cache
    if not isinstance(cache, str | os.PathLike) or "://" in os.fspath(cache):
        raise TypeError(f"cache must be the path of a local folder, not {cache!r}.")
    root = request.cache_folder
    assert root is not None
    if root.is_file():
        raise NotADirectoryError(f"cache must be a folder, but {root} is a file.")
    request.files = [file for file in request.files if not _is_of_cache(file, request, root)]
    if from_files:
        return open_source(request)
    folder = root / _entry_name(request)
    with contextlib.suppress(_Unusable):
        return Cached(request, folder)
    root.mkdir(parents=True, exist_ok=True)
    # The lock only saves work. Where it fails or holds for one node, writers share their parts,
    # and the first to finish puts its entry in place.
    with atomic.writers_lock(str(root), folder.name):
        with contextlib.suppress(_Unusable):  # Another process may have written it meanwhile.
            return Cached(request, folder)
        # A stale entry leaves in one step, so that no writer or reader meets half of it.
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(_partial_beside(folder)), ignore_errors=True)
        try:
            _write(open_source(request), folder, workers)
        except (OSError, DataError):
            if not folder.exists():  # Otherwise another writer was first, and removed the parts.
                raise
        try:
            return Cached(request, folder)
        except _Unusable as error:
            raise ChangedError.of(request.name) from error


class _Unusable(Exception):
    """The entry is absent, stale, cut short or of another version."""


class Cached(Reader):
    """Reads a cache entry. It has the original format's name and facts, and its warnings."""

    is_cached = True

    def __init__(self, request: Request, folder: Path) -> None:
        super().__init__(request)
        try:
            self._files = SlabFiles(folder, None if request.given.is_local else request.given)
            source = self._files.notes
            if source["version"] != _VERSION or source["listing"] != _listing(request):
                raise _Unusable
            self.files = _located(request, source["files"], (Stamp(*x) for x in source["pins"]))
            self.sidecars = _located(request, source["sidecars"], itertools.repeat(None))
            if source["stamps"] != digest_of_stamps([*self.files, *self.sidecars]):
                raise _Unusable
            arrays = {
                key: np.asarray(np.load(folder / f"array{number}.npy", mmap_mode="r"))
                for number, key in enumerate(source["arrays"])
            }
        except (
            FileNotFoundError,
            NotADirectoryError,
            EOFError,
            ValueError,
            KeyError,
            TypeError,
        ) as error:
            raise _Unusable from error  # Other errors, such as a ulimit, aren't its fault.
        vars(self).update({name: source[name] for name in FACTS})
        self.layout, self.metadata = self._files.layout, from_json(source["metadata"]) | arrays
        self._facts_of_location = source["facts_of_location"]
        request.skipped.records = source["skipped"]
        for message in source["warnings"]:
            request.warn(message)

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.options.cache is not None

    @functools.cached_property
    def contents(self) -> Contents:
        sizes = (self._files.catalog.lengths + 1) * self.layout.row_bytes
        return Contents.of(np.arange(len(sizes)), sizes)

    def units(self) -> Units:
        return Units.of(self.contents.sizes)

    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        for number in range(len(self._files.catalog)) if numbers is None else numbers.tolist():
            yield Placed(number, f"{self.request.name}, episode {number}", self._files.read(number))

    def load(self) -> Episodes:
        return Episodes(MappedStore(self._files), self.metadata)

    def metadata_for_copy(self) -> Mapping[str, Any]:
        return {**self._facts_of_location, **self.metadata}

    def fingerprint(self) -> str:
        return self._files.fingerprint

    def verify(self) -> None:
        """The rows stay as they were opened, whatever becomes of the files."""


def _is_of_cache(file: Location, request: Request, root: Path) -> bool:
    """Whether this item of the dataset's folder is a cache entry, or holds the cache."""
    if not file.is_local:
        return False
    if CACHE_ENTRY.fullmatch(file.name) and request.is_in_cache(Path(file.path)):
        return True
    return file.name in root.parts and root.is_relative_to(Path(file.path).resolve())


def _entry_name(request: Request) -> str:
    options = request.options.changed()
    for name in ("cache", "storage_options"):
        options.pop(name, None)
    given = request.given
    place = os.path.realpath(given.path) if given.is_local else str(given)
    if given.is_local and os.path.isfile(given.path):  # A linked file has its own neighbours.
        place = os.path.join(os.path.realpath(given.parent.path), given.name)
    as_text = json.dumps(options, sort_keys=True, default=code_of)  # `format` may be a class.
    readable = "".join(x if x.isascii() and x.isalnum() else "_" for x in os.path.basename(place))
    return f"{readable[:40]}-{fingerprint([place, as_text], [])[:16]}"


def _write(source: Reader, folder: Path, workers: Workers) -> None:
    request = source.request
    stamps = digest_of_stamps([*source.files, *source.sidecars])
    _remove_abandoned(folder)
    parts = cut_by_size(source, PartSize(decodes=request.options.images == "jpeg"))
    job = Pass[Any](source, parts, workers, "Caching")
    settings = [_VERSION, _listing(request)]
    with written_parts(job, _write_part, Location.of(folder), settings) as written:
        partial = _partial_beside(folder)
        try:
            write_slab_files(partial, source, written, stamps, workers)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _write_part(part: Reader, number: int, files: PartFiles) -> Any:
    stores = map(episode_store, part.pieces())
    return write_part(part.layout, stores, number, lambda name: files.new(name).path)


def write_slab_files(
    folder: Path, source: Reader, written: Sequence[Written], stamps: str, workers: Workers
) -> None:
    """Makes a whole entry of the parts. The files of their frames are linked, and not copied."""
    work, entry = written[0].files.folder, Location.of(folder)
    attempts = _agreed(Path(work.path), [(x.files.prefix, *x.result) for x in written])
    pieces = [[Piece(prefix + name, x) for name, x in own] for prefix, own, _ in attempts]
    extents, tasks = joining_slabs(Path(work.path), source.layout, pieces)
    list(results_of(tasks, workers if len(tasks) > 2 else None))  # Workers take time to start.
    for name in {extent.file for extent in extents.values()}:
        PartFiles(work, "").place(name, entry / name)
    sizes: dict[str, int] = {}
    for prefix, _, own_sizes in attempts:
        sizes |= own_sizes
        for name in own_sizes:
            PartFiles(work, prefix).place(name, entry / name)
    write_header(folder, source.layout, extents, sizes, _notes(source, folder, stamps))


def _agreed(work: Path, attempts: Any) -> Any:
    """The attempts that the first to join chose. Others at the same parts may have other bytes."""
    path = work / "joined.json"
    with contextlib.suppress(FileExistsError), atomic.atomic_path(path, False) as partial:
        partial.write_text(json.dumps(attempts))
    return json.loads(path.read_text())


def _notes(source: Reader, folder: Path, stamps: str) -> dict[str, Any]:
    """What `Cached` needs beside the episodes. It saves the metadata's large arrays."""
    request = source.request
    large = {key: x for key, x in source.metadata.items() if _is_large_array(x)}
    small = {key: None if key in large else x for key, x in source.metadata.items()}
    for number, array in enumerate(large.values()):
        np.save(path := folder / f"array{number}.npy", array, allow_pickle=False)
        atomic.flush_to_disk(path)
    return {
        "version": _VERSION,
        "listing": _listing(request),
        "files": _relative(request, source.files),
        "pins": [file.pinned().stamp for file in source.files],
        "sidecars": _relative(request, source.sidecars),
        "stamps": stamps,
        "metadata": to_json(small, "metadata"),
        "facts_of_location": {
            key: x for key, x in source.metadata_for_copy().items() if key not in small
        },
        "arrays": list(large),
        "warnings": list(map(without_login, request.warnings)),
        "skipped": request.skipped.records,
        **{name: getattr(source, name) for name in FACTS},
    }


def _partial_beside(folder: Path) -> Path:
    """Its name tells the writer's machine and process."""
    mark = f"{_this_machine()}{os.getpid():08x}{secrets.token_hex(4)}"
    return folder.with_name(atomic.partial_name(folder.name, mark))


def _remove_abandoned(folder: Path) -> None:
    """Removes what killed writers left. A writer on another machine may still be at work."""
    for partial in folder.parent.glob(f".{folder.name}.{'?' * 24}.partial"):
        mark = partial.name.split(".")[-2]
        with contextlib.suppress(FileNotFoundError):
            last_write = max(x.stat().st_mtime for x in (partial, *partial.iterdir()))
            is_dead = mark[:8] == _this_machine() and not _may_be_running(int(mark[8:16], 16))
            if is_dead or time.time() - last_write > _ABANDONED_SECONDS:
                shutil.rmtree(partial, ignore_errors=True)


def _this_machine() -> str:
    return f"{zlib.crc32(platform.node().encode()):08x}"


def _may_be_running(pid: int) -> bool:
    return not os.path.isdir("/proc/self") or os.path.exists(f"/proc/{pid}")


def _is_large_array(value: object) -> bool:
    """Such metadata goes into files of its own: as JSON, it would make each opening slow."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size > 1000


def _listing(request: Request) -> list[str]:
    """The folder's content. If that changes, the dataset may have gained a file."""
    return _relative(request, request.files)


def _relative(request: Request, files: Any) -> list[str]:
    """Paths relative to the dataset, which may then be reached by any link. NUL marks others."""
    start = request.given.path
    paths = (file.path for file in files)
    return [x[len(start) :] if x.startswith(start) else f"\0{without_login(x)}" for x in paths]


def _located(request: Request, names: list[str], stamps: Iterable[Stamp | None]) -> list[Location]:
    given = request.given
    paths = (beside(given, x[1:]).path if x.startswith("\0") else given.path + x for x in names)
    return [Location(given.filesystem, *pair) for pair in zip(paths, stamps, strict=False)]
