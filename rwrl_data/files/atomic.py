"""Writes that a reader sees whole or not at all, whenever the writer is killed."""

import contextlib
import ctypes
import errno
import glob
import os
import re
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rwrl_data.support.interrupts import uninterrupted

_AT_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def partial_name(name: str, mark: str = "") -> str:
    """A hidden name for what will be `name` once it is whole; unique, unless given a hex `mark`."""
    return f".{_shortened(name)}.{mark or secrets.token_hex(4)}.partial"


def _shortened(name: str) -> str:
    """File systems limit a name's bytes, of which a character may take four."""
    return os.fsencode(name)[:100].decode(errors="ignore")


def is_partial(name: str) -> bool:
    """Whether `partial_name` made this name."""
    return bool(re.fullmatch(r"\..*\.[0-9a-f]{8,}\.partial", name, re.DOTALL))


def remove_partials(path: Path) -> None:
    """Removes what killed writers of the file `path` left."""
    for partial in path.parent.glob(f".{glob.escape(_shortened(path.name))}.*.partial"):
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def naming_full_disk(target: object) -> Iterator[None]:
    """Adds the target's name to a full-disk error, which by itself names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and error.filename is None:
            error.filename = str(target)
        raise


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str], overwrite: bool = True) -> Iterator[Path]:
    """Yields a path to write a file at, which becomes `path` if the block succeeds.

    Without `overwrite`, a file that is there by then stays, and it is a `FileExistsError`.
    """
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Name a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(partial_name(target.name))
    try:
        with naming_full_disk(target):
            yield partial
            flush_to_disk(partial)
        with uninterrupted():
            (os.replace if overwrite else _create_from)(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _create_from(partial: Path, target: Path) -> None:
    try:
        os.link(partial, target)  # Unlike a rename, it fails if the name is taken.
    except FileExistsError:
        raise
    except OSError:  # The file system has no links, so an empty file takes the name first.
        target.touch(exist_ok=False)
        partial.replace(target)
    else:
        partial.unlink()


@contextlib.contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """`atomic_path`, opened for writing."""
    with atomic_path(path) as partial, partial.open("wb") as file:
        yield file


def flush_to_disk(path: str | os.PathLike[str]) -> None:
    """Without this, a power cut may keep a rename and lose the content."""
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def flush_folder(path: str) -> None:
    for folder, _, names in os.walk(path):
        for name in names:
            flush_to_disk(os.path.join(folder, name))


def exchange(first: str, second: str) -> None:
    """Swaps two folders in one step. Only Linux can, and not on every file system."""
    swap = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    paths = _AT_CURRENT_FOLDER, os.fsencode(first), _AT_CURRENT_FOLDER, os.fsencode(second)
    if swap is None or swap(*paths, _RENAME_EXCHANGE) != 0:
        code = errno.ENOSYS if swap is None else ctypes.get_errno()
        raise OSError(code, os.strerror(code), second)


@contextlib.contextmanager
def writers_lock(folder: str, name: str, waits: bool = True) -> Iterator[None]:
    """One writer of `name` at a time. A kill frees the lock, and only a kill leaves its file.

    Unless it `waits`, a lock that another holds is an `OSError`.
    """
    path = os.path.join(folder, partial_name(name, "f" * 8))
    if sys.platform == "win32":
        import filelock  # Elsewhere it would leave its file behind.

        with filelock.FileLock(path, timeout=-1 if waits else 0):
            yield
        return
    import fcntl

    while True:
        with open(path, "ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                if not waits:  # A file system without locks can still be written.
                    raise
            try:
                if _is_at(file, path):  # Or else the holder before has removed it.
                    try:
                        yield
                    finally:
                        Path(path).unlink(missing_ok=True)
                    return
            finally:
                with contextlib.suppress(OSError):  # A forked child would keep it past closing.
                    fcntl.flock(file, fcntl.LOCK_UN)


def _is_at(file: BinaryIO, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False
