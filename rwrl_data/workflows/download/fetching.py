"""Fetching published sets into the published folder layout."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rwrl_data.files.atomic import is_partial
from rwrl_data.files.locations import Location, PathLike
from rwrl_data.files.tfrecord.records import RecordFile
from rwrl_data.files.tfrecord.shard_names import ShardName, is_shard
from rwrl_data.formats.rwrl.manifest import MANIFEST, Manifest
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.progress import progress
from rwrl_data.workflows.download.published_sets import PublishedSet, list_sets
from rwrl_data.workflows.download.transfer import SourceFile, fetch


def download(
    root: PathLike,
    *,
    source: PathLike | None = None,
    domain: str | None = None,
    task: str | None = None,
    challenge: str | None = None,
    size: str | None = None,
    allow_missing: bool = False,
    announce: Callable[[str], object] = str,
) -> list[Path]:
    """Fetches what `root` lacks of the sets that `list_sets` finds, and returns their folders.

    `announce` is told how much that is, before anything is fetched.
    """
    if "://" in os.fspath(root):
        raise ValueError(f"A download goes into a local folder, not to {root}.")
    sets = list_sets(source=source, domain=domain, task=task, challenge=challenge, size=size)
    for one in sets:
        if one.present < one.total and not allow_missing:
            raise DataError(
                f"{one.folder} lacks {one.total - one.present:,} of its "
                f"{counted(one.total, 'shard')}, first {one.first_missing()}. Use another source, "
                "or fetch what is there with allow_missing=True (--allow-missing)."
            )
    folders = [Path(root).expanduser().joinpath(*one.parts) for one in sets]
    shards = [{name: SourceFile(x) for name, x in one.shards.items()} for one in sets]
    announce(_amount(shards, folders))
    for one, own, folder in zip(sets, shards, folders, strict=True):
        folder.mkdir(parents=True, exist_ok=True)
        with _alone_in(folder):
            _fetch_set(one, own, folder)
    return folders


def _amount(sets: list[dict[str, SourceFile]], folders: list[Path]) -> str:
    """How much there is to fetch, judged by file sizes alone."""
    missing = [
        file.size
        for shards, folder in zip(sets, folders, strict=True)
        for name, file in shards.items()
        if not (folder / name).exists() or (folder / name).stat().st_size < (file.size or 0)
    ]
    total = sum(size or 0 for size in missing)
    size = f"{total / 2**30:,.1f} GiB" if total >= 2**30 else f"{total / 2**20:,.1f} MiB"
    if None in missing:
        size = "a size that the source doesn't tell"
    return f"To fetch: {size}, in {counted(len(missing), 'shard')} of {counted(len(sets), 'set')}."


def _fetch_set(one: PublishedSet, shards: dict[str, SourceFile], folder: Path) -> None:
    _refuse_other_files(one, folder)
    # All that is there is judged before anything is written.
    wanted = {name: file for name, file in shards.items() if not _is_here(file, folder / name)}
    # Shards without their manifest would be read, but with other shapes and endings.
    if one.manifest and not (folder / MANIFEST).exists():
        fetch(SourceFile(one.manifest), folder / MANIFEST, _check_manifest, lambda _: None)
    manifest = Manifest.of_folder(Location.of(folder))
    counts = dict(enumerate(manifest.episodes_per_shard)) if manifest else {}
    total = sum(file.size or 0 for file in wanted.values())
    with progress("/".join(one.parts[1:]), total or None) as bar:
        for name, file in wanted.items():
            check = functools.partial(_check_shard, name=name, counts=counts)
            fetch(file, folder / name, check, functools.partial(_show, bar, bar.n))


def _show(bar: Any, before: int, position: int) -> None:
    bar.update(before + position - bar.n)


def _refuse_other_files(one: PublishedSet, folder: Path) -> None:
    paths = sorted(folder.iterdir())
    for path in paths:
        if path.name == MANIFEST:
            theirs = one.manifest and one.manifest.filesystem.cat_file(one.manifest.path)
            if theirs == path.read_bytes():
                continue
            others = [other.name for other in paths if other != path]
            if others and all(map(is_partial, others)):  # A download that finished no shard.
                path.unlink()
            else:
                raise _other_dataset(path, one.folder)
        elif is_shard(path.name) and path.name not in one.shards:
            raise _other_dataset(path, one.folder)


def _is_here(source: SourceFile, path: Path) -> bool:
    """False if `path` is missing, or a cut or damaged copy. Any other file is an error."""
    if not path.exists():
        return False
    if not source.could_begin_with(path):
        raise _other_dataset(path, source.location.parent)
    if path.stat().st_size < (source.size or 0):
        return False
    try:
        _count_records(path)
    except DataError:
        return False
    if source.mismatch(path):
        raise _other_dataset(path, source.location.parent)
    return True


def _other_dataset(path: Path, source: Location) -> FileExistsError:
    return FileExistsError(
        f"{path} is not what {source} holds, so it may be part of a different dataset. "
        "Nothing there was changed. Choose another folder, or move that file away."
    )


def _count_records(path: Path) -> int:
    with RecordFile(Location.of(path)) as records:
        return sum(1 for _ in records)


def _check_shard(path: Path, name: str, counts: Mapping[int, int]) -> None:
    found, shard = _count_records(path), ShardName.parse(name)
    if shard and (expected := counts.get(shard.number, found)) != found:
        raise DataError(f"it has {counted(found, 'episode')}, and {MANIFEST} lists {expected:,}.")


def _check_manifest(path: Path) -> None:
    Manifest.decode(path.read_bytes(), str(path))


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """A second download would write on into a partial file that the first has verified."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":  # There, an open file can't be renamed.
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BlockingIOError(f"Another download is writing to {folder}.") from None
            except OSError:
                pass  # Some network file systems have no locks.
        yield
