"""Changing several files of a folder in what others see as one step.

A copy made of hard links stands in for the folder while it is changed under a hidden name. Then the
folder itself comes back, so its owner, its other files and the processes that work in it stay.
"""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from rwrl_data.files import atomic

Inodes = dict[Path, int]  # Of the links, by their paths within the stand-in.


@contextlib.contextmanager
def behind_stand_in(path: str) -> Iterator[Path]:
    """Yields where the folder is meanwhile: at `path` itself, if the system can't swap folders."""
    folder, linked = Path(path), Inodes()
    hidden = folder.with_name(atomic.partial_name(folder.name))
    if sys.platform != "linux" or not _mirrored(folder, hidden, linked):
        yield folder
        return
    own = folder.stat().st_ino
    try:
        with contextlib.suppress(OSError):
            atomic.exchange(str(hidden), path)
        yield hidden if hidden.stat().st_ino == own else folder
    finally:
        if hidden.stat().st_ino == own:
            atomic.exchange(str(hidden), path)
        _repeat_removals(hidden, folder, linked)
        _dissolve(hidden, folder, linked)


def _mirrored(folder: Path, stand_in: Path, linked: Inodes) -> bool:
    try:
        _mirror(folder, stand_in, linked)
    except OSError:  # Not every file can have a hard link.
        shutil.rmtree(stand_in, ignore_errors=True)
        return False
    return True


def _mirror(folder: Path, stand_in: Path, linked: Inodes) -> None:
    stand_in.mkdir(folder.stat().st_mode & 0o777 | 0o700)
    for source in folder.iterdir():
        link = stand_in / source.name
        with contextlib.suppress(FileNotFoundError):  # Its owner has just removed it.
            if _is_real_folder(source):
                _mirror(source, link, linked)
            else:
                os.link(source, link, follow_symlinks=False)
            linked[link] = link.lstat().st_ino


def _repeat_removals(stand_in: Path, folder: Path, linked: Inodes) -> None:
    """What others removed from the stand-in, or renamed in it, mustn't come back."""
    for link, inode in linked.items():
        original = folder / link.relative_to(stand_in)
        with contextlib.suppress(OSError):
            if not os.path.lexists(link) and original.lstat().st_ino == inode:
                original.unlink()


def _dissolve(stand_in: Path, folder: Path, linked: Inodes) -> None:
    """Removes the links, and moves what others made in the stand-in to the folder."""
    while True:
        for source in stand_in.iterdir():
            destination, inode = folder / source.name, linked.get(source)
            if _is_real_folder(source):
                if source not in linked:  # Made by another, and so kept even if it is empty.
                    destination.mkdir(parents=True, exist_ok=True)
                _dissolve(source, destination, linked)
            elif source.lstat().st_ino == inode or _is_superseded(source, destination, inode):
                source.unlink()
            else:
                folder.mkdir(parents=True, exist_ok=True)
                source.replace(destination)
        try:
            return stand_in.rmdir()
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # Otherwise one more file has just come.
                raise


def _is_superseded(file: Path, rival: Path, linked_inode: int | None) -> bool:
    try:
        status = rival.lstat()
    except FileNotFoundError:
        return False
    return status.st_ino != linked_inode and status.st_mtime_ns > file.lstat().st_mtime_ns


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
