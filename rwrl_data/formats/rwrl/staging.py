"""Putting a finished dataset in its place, so that nobody sees half of one."""

import contextlib
import os
import shutil
from collections.abc import Iterator

from rwrl_data.formats.files import Location, listing
from rwrl_data.formats.rwrl.manifest import MANIFEST
from rwrl_data.formats.tfrecord.shard_names import STEM, is_shard
from rwrl_data.support import atomic


@contextlib.contextmanager
def staged(target: Location, overwrite: bool) -> Iterator[Location]:
    """Yields an empty folder, whose files become the dataset at `target` if the block succeeds."""
    if target.is_local:
        target = Location(target.filesystem, os.path.realpath(target.path))
    old = _dataset_files(target, overwrite)
    # A folder that is in use, or remote, can't be renamed; it is filled from within.
    by_rename = target.is_local and (bool(old) or not target.exists()) and not _is_pinned(target)
    stage = _new_partial_folder(target.parent if by_rename else target, target.name)
    try:
        with atomic.naming_full_disk(target):
            yield stage
            for file in stage.children() if target.is_local else ():
                atomic.flush_to_disk(file.path)
        old = _dataset_files(target, overwrite)  # Another writer may have been quicker.
        if not by_rename:
            _move_file_by_file(stage, target, old)
        elif old:
            _link_bystanders(target, stage, old)
            atomic.exchange(stage.path, target.path)
        else:
            os.rename(stage.path, target.path)  # This fails if the folder has filled meanwhile.
    finally:
        _remove(stage)


def _new_partial_folder(parent: Location, name: str) -> Location:
    folder = parent / atomic.partial_name(name)
    folder.filesystem.makedirs(folder.path)
    return folder


def _remove(stage: Location) -> None:
    if stage.is_local:
        shutil.rmtree(stage.path, ignore_errors=True)
        return
    with contextlib.suppress(OSError):  # An object store has no folders to remove.
        for file in stage.children():
            file.filesystem.rm_file(file.path)
        stage.filesystem.rmdir(stage.path)


def _is_pinned(folder: Location) -> bool:
    return os.path.ismount(folder.path) or f"{os.getcwd()}/".startswith(f"{folder.path}/")


def _dataset_files(folder: Location, overwrite: bool) -> list[Location]:
    if not folder.exists():
        return []
    if not folder.is_folder():
        raise FileExistsError(f"{folder} is a file. A dataset is a folder: name another path.")
    files = [file for file in folder.children() if file.name == MANIFEST or is_shard(file.name)]
    if others := [file for file in files if not file.name.startswith((MANIFEST, f"{STEM}-"))]:
        raise FileExistsError(
            f"{folder} holds shards of another name ({listing(others, 3)}). Name another folder."
        )
    if files and not overwrite:
        raise FileExistsError(
            f"{folder} already holds a dataset ({listing(files, 3)}). Name another folder, or "
            "replace it with overwrite=True (--overwrite)."
        )
    return files


def _move_file_by_file(stage: Location, target: Location, old: list[Location]) -> None:
    """At every moment between the two datasets a shard is missing, so readers refuse."""
    aside = _new_partial_folder(target, "replaced")
    new = sorted(stage.children(), key=lambda file: file.name != MANIFEST)
    moves = [(file, aside / file.name) for file in sorted(old, key=lambda x: x.name == MANIFEST)]
    moves += [(file, target / file.name) for file in new]
    done = []
    try:
        for source, destination in moves:
            source.move_to(destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            destination.move_to(source)
        if not aside.exists() or not aside.children():
            _remove(aside)
        raise
    _remove(aside)


def _link_bystanders(target: Location, stage: Location, old: list[Location]) -> None:
    """The user's other files in the folder outlive the dataset that is replaced."""
    replaced = {file.name for file in old}
    shutil.copytree(
        target.path,
        stage.path,
        symlinks=True,
        ignore=lambda folder, _: replaced if folder == target.path else (),
        copy_function=_link_or_copy,
        dirs_exist_ok=True,
    )


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except FileExistsError:
        raise
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, destination)
