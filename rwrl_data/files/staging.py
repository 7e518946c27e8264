"""Putting a finished dataset of any format in its folder, so that nobody sees half of one."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from rwrl_data.files import atomic
from rwrl_data.files.atomic_swap import hidden_behind_links
from rwrl_data.files.locations import Location, listing
from rwrl_data.support.interrupts import uninterrupted

DatasetFiles: TypeAlias = Callable[[Location], Sequence[Location]]
_Move: TypeAlias = tuple[Location, Location]


@contextlib.contextmanager
def staged(target: Location, overwrite: bool, dataset_files: DatasetFiles) -> Iterator[Location]:
    """Yields an empty folder, whose content becomes the dataset at `target` if the block succeeds.

    Args:
        target: the dataset's folder.
        overwrite: whether a dataset that is there is replaced.
        dataset_files: from a folder that exists to the files or subfolders, at any depth, that make
            up the dataset in it. All others stay. It may refuse the folder with `FileExistsError`.
    """
    target, stage = check_target(target, overwrite, dataset_files), None
    try:
        with uninterrupted():
            stage = _new_stage(target)
        with atomic.naming_full_disk(target):
            yield stage
            if target.is_local:
                atomic.flush_folder(stage.path)
        with uninterrupted():
            _publish(stage, target, overwrite, dataset_files)
            _remove(stage)
    finally:
        if stage:
            _remove(stage)


def check_target(target: Location, overwrite: bool, dataset_files: DatasetFiles) -> Location:
    """Refuses what `staged` would. Returns the target, with its links followed."""
    if target.is_local:
        target = Location.of(os.path.realpath(target.path))
    _to_replace(target, overwrite, dataset_files)
    return target


def _publish(
    stage: Location, target: Location, overwrite: bool, dataset_files: DatasetFiles
) -> None:
    is_beside = stage.parent != target
    with contextlib.ExitStack() as stack:
        if target.is_local:
            stack.enter_context(atomic.writers_lock(stage.parent.path, target.name))
        old = _to_replace(target, overwrite, dataset_files)  # Another writer may have finished.
        if is_beside and _renamed_to_new_folder(stage, target):
            return
        # A folder without a dataset may be anything, such as a home folder, so it isn't swapped.
        if is_beside and (old or not target.children()):
            old_names = _names_within(target, old)
            target = Location.of(stack.enter_context(hidden_behind_links(target.path)))
            old = [target / name for name in old_names]
        _move_file_by_file(stage, target, old, overwrite)


def _to_replace(
    folder: Location, overwrite: bool, dataset_files: DatasetFiles
) -> Sequence[Location]:
    if not folder.exists():
        return []
    if not folder.is_folder():
        raise FileExistsError(f"{folder} is a file. A dataset is a folder: name another path.")
    files = dataset_files(folder)
    if files and not overwrite:
        raise _occupied(folder, files)
    return files


def _occupied(folder: Location, files: Sequence[Location]) -> FileExistsError:
    return FileExistsError(
        f"{folder} already holds a dataset ({listing(files, 3)}). Name another folder, or "
        "replace it with overwrite=True (--overwrite)."
    )


def _new_stage(target: Location) -> Location:
    """A new folder to write in: beside the target if renames work from there, or else in it."""
    if not target.is_local:
        return _new_partial_folder(target, target.name)
    if not target.exists():
        return _new_partial_folder(target.parent, target.name)
    if not os.path.ismount(target.path):
        # Only trying tells, since a bind mount or a quota of its own also sets a folder apart.
        with contextlib.suppress(OSError), atomic.writers_lock(target.parent.path, target.name):
            within = _new_partial_folder(target, target.name)
            try:
                os.rename(within.path, (beside := target.parent / within.name).path)
            except OSError:
                return within
            return beside
    return _new_partial_folder(target, target.name)


def _renamed_to_new_folder(stage: Location, target: Location) -> bool:
    if target.exists():
        return False
    try:
        os.rename(stage.path, target.path)
    except OSError:
        if not target.exists():
            raise
        return False  # Another process has just made the folder, and put a file in it.
    return True


def _move_file_by_file(
    stage: Location, target: Location, old: Sequence[Location], overwrite: bool
) -> None:
    """The files that describe the others are the last to go and the first to come.

    So at every moment between the two datasets a described file is missing, and readers refuse.
    """
    aside = _new_partial_folder(target, "replaced")
    begun: list[_Move] = []  # A move is noted first, since it may fail after it took effect.
    try:
        for name in sorted(_names_within(target, old), key=_is_description):
            aside.filesystem.makedirs((aside / name).parent.path, exist_ok=True)
            begun.append((target / name, aside / name))
            (target / name).move_to(aside / name)
        arrivals = sorted(_arrivals(stage, target), key=lambda x: not _is_description(x[0].name))
        for source, destination in arrivals:
            if not (begun or overwrite or target.is_local):
                _claim(source, destination)
            begun.append((source, destination))
            source.move_to(destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not source.exists():
                destination.move_to(source)
            elif not target.is_local and destination.exists():  # It was copied, but not removed.
                destination.filesystem.rm_file(destination.path)
        _remove(aside)  # Not reached if the old files couldn't be put back.
        raise
    _remove(aside)


def _arrivals(stage: Location, target: Location) -> Iterator[_Move]:
    """A subfolder that is there already gets the new files beside its own."""
    present = {child.name for child in target.children()}
    for source in stage.children():
        destination = target / source.name
        if source.name not in present:
            yield source, destination
        elif source.is_folder() and destination.is_folder():
            yield from _arrivals(source, destination)
        else:
            raise FileExistsError(
                f"The folder has a {source.name} of its own, which the dataset's would replace. "
                "Name another folder."
            )


def _claim(source: Location, destination: Location) -> None:
    """An object store has no locks, but most let only one writer create a file."""
    with source.open() as file:
        content = file.read()
    try:
        with destination.open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise _occupied(destination.parent, [destination]) from None
    except (NotImplementedError, ValueError):
        pass  # This file system lacks the mode.


def _is_description(name: str) -> bool:
    return name.endswith(".json")


def _names_within(folder: Location, files: Sequence[Location]) -> list[str]:
    return [file.path.removeprefix(folder.path).lstrip("/") for file in files]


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
