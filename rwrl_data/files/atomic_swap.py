"""Changing several files of a folder in what others see as one step.

A *mirror* of hard links takes the folder's place while that is changed under a hidden name. Then
the folder comes back, so its owner, its other files and the processes that work in it stay.
"""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from rwrl_data.files import atomic

Inodes = dict[Path, int]  # Of the links, by their paths within the mirror.


@contextlib.contextmanager
def hidden_behind_links(path: str) -> Iterator[Path]:
    """Yields the folder's hidden path; or `path` itself, if the system can't swap folders."""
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


def _mirrored(folder: Path, mirror: Path, linked: Inodes) -> bool:
    try:
        _link_all(folder, mirror, linked)
    except OSError:  # Not every file can have a hard link.
        shutil.rmtree(mirror, ignore_errors=True)
        return False
    return True


def _link_all(folder: Path, mirror: Path, linked: Inodes) -> None:
    mirror.mkdir(folder.stat().st_mode & 0o777 | 0o700)
    for source in folder.iterdir():
        link = mirror / source.name
        with contextlib.suppress(FileNotFoundError):  # Its owner has just removed it.
            if _is_real_folder(source):
                _link_all(source, link, linked)
            else:
                os.link(source, link, follow_symlinks=False)
            linked[link] = link.lstat().st_ino


def _repeat_removals(mirror: Path, folder: Path, linked: Inodes) -> None:
    """Removes from the folder what other programs removed or renamed in the mirror."""
    for link, inode in linked.items():
        original = folder / link.relative_to(mirror)
        with contextlib.suppress(OSError):
            if not os.path.lexists(link) and original.lstat().st_ino == inode:
                original.unlink()


def _dissolve(mirror: Path, folder: Path, linked: Inodes) -> None:
    """Removes the links, and moves what others made in the mirror to the folder."""
    while True:
        for source in mirror.iterdir():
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
            return mirror.rmdir()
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
