"""A pass that writes files, and that goes on from its finished parts after a kill.

Each attempt at a part writes files under names of its own into the job's hidden *work folder*,
and then a note that lists them. Only a note counts. So a part that runs twice does no harm, and
neither does one that is cut short.
"""

import contextlib
import functools
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rwrl_data.files import atomic
from rwrl_data.files.locations import Location
from rwrl_data.files.stamps import digest_of_stamps
from rwrl_data.formats.passes.parts import HeldReader
from rwrl_data.formats.passes.running import Outcome, Pass, Remarks
from rwrl_data.formats.reader import Reader
from rwrl_data.support.errors import DataError, warn
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.support.interrupts import uninterrupted
from rwrl_data.support.workers import code_version, unseen

_JOB, _JOB_DIGITS = "job", 20  # The file that shows a worker that it sees the folder.
_NOTE = re.compile(r"(\d+)\.json")


class PartFiles:
    """The files of one attempt at a part. It has `folder` to itself, or shares it by `prefix`."""

    def __init__(self, folder: Location, prefix: str, names: Sequence[str] = ()) -> None:
        self.folder, self.prefix, self.names = folder, prefix, list(names)

    def __getitem__(self, name: str) -> Location:
        return self.folder / f"{self.prefix}{name}"

    def new(self, name: str) -> Location:
        """Where to write a file, which must then be written. A name has no '/'."""
        self.names.append(name)
        return self[name]

    def place(self, name: str, destination: Location) -> None:
        """Makes a file part of the result. One in a work folder also stays there."""
        if destination.is_local:
            os.makedirs(destination.parent.path, exist_ok=True)
        if destination.path.startswith(f"{self.folder.path}/"):
            self[name].move_to(destination)
        elif not destination.is_local:
            destination.filesystem.cp_file(self[name].path, destination.path)
        else:
            try:
                os.link(self[name].path, destination.path)
            except OSError:  # Not every file system has links.
                shutil.copyfile(self[name].path, destination.path)


class Written(NamedTuple):
    """A finished part: what its function returned, in JSON's types, and its files."""

    result: Any
    files: PartFiles


PartWriter = Callable[[Reader, int, PartFiles], Any]


@contextlib.contextmanager
def written_parts(
    job: Pass[Any], write: PartWriter, target: Location, settings: Any
) -> Iterator[list[Written]]:
    """Runs `write(part, its number, its files)` on each part that no earlier run has finished.

    The block makes `target` of them. Then the work folder goes, as it does after bad input. After
    any other error it stays, if the same job could use it.

    Args:
        settings: all that decides the files, beside the dataset and the library, in JSON's types.
    """
    reader = job.reader
    can_resume = not isinstance(reader, HeldReader) and reader.request.arrays is None
    mark = _digest_of(job, settings) if can_resume else secrets.token_hex(_JOB_DIGITS // 2)
    home = target if not target.is_local or os.path.isdir(target.path) else target.parent
    folder = home / atomic.partial_name(target.name, mark)
    with _claimed(folder), atomic.naming_full_disk(target):
        try:
            finished = {
                int(found[1]): Outcome(*json.loads(folder.filesystem.cat_file(file.path)))
                for file in folder.children()
                if (found := _NOTE.fullmatch(file.name))
            }
            results = job.resumed(lambda n: functools.partial(_attempt, write, folder, n), finished)
            with contextlib.closing(results):
                written = [Written(x, PartFiles(folder, *files)) for x, *files in results]
            folder.filesystem.invalidate_cache()  # Its listing lacks what the workers wrote.
            yield written
        except BaseException as error:
            is_useful = can_resume and len(job.parts) > 1 and _may_pass(error, folder)
            if not (is_useful and _has_note(folder)):
                _remove(folder)
            raise
        _remove(folder)


def _attempt(
    write: PartWriter, folder: Location, number: int, part: Reader, remarks: Remarks
) -> Outcome:
    folder.filesystem.invalidate_cache()
    if not (folder / _JOB).exists():
        raise unseen(folder.parent)
    files = PartFiles(folder, f"{number}-{secrets.token_hex(4)}-")
    try:
        result = write(part, number, files)
    except DataError as error:
        error._is_of_system = _is_of_system(error)  # Its causes don't travel to the caller.
        raise
    content = json.dumps([[result, files.prefix, files.names], remarks()]).encode()
    note = folder / f"{number}.json"
    if folder.is_local:
        for name in files.names:
            atomic.flush_to_disk(files[name].path)
        with files["note"].open("wb") as file:
            file.write(content)
        atomic.flush_to_disk(files["note"].path)
        files["note"].move_to(note)
    else:  # An object appears whole.
        folder.filesystem.pipe_file(note.path, content)
    return Outcome(*json.loads(content))  # As a later run would read it.


def _is_of_system(error: BaseException | None) -> bool:
    """Libraries raise an `OSError` for bad content too, but without a number."""
    while error and not (isinstance(error, TimeoutError) or getattr(error, "errno", None)):
        error = error.__cause__ or error.__context__
    return isinstance(error, OSError)


def _may_pass(error: BaseException, folder: Location) -> bool:
    """Whether the same job could succeed on the same parts."""
    if isinstance(error, FileNotFoundError):
        return folder.name not in str(error)  # Or else a finished part has lost a file.
    if isinstance(error, DataError):
        return error._is_of_system
    return not isinstance(error, ValueError | TypeError | FileExistsError)


def _digest_of(job: Pass[Any], settings: Any) -> str:
    reader, options = job.reader, job.reader.request.options.changed()
    for name in ("storage_options", "format"):
        options.pop(name, None)
    stamps = digest_of_stamps([*reader.files, *reader.sidecars])
    code = code_version(), reader.name, reader.code
    facts = code, reader.request.name, options, reader.version(), stamps, settings
    parts = [(x.units, None if x.numbers is None else x.numbers.tolist()) for x in job.parts]
    selected = [] if reader.selected is None else [reader.selected]
    return fingerprint(repr((facts, parts)), selected)[:_JOB_DIGITS].zfill(_JOB_DIGITS)


@contextlib.contextmanager
def _claimed(folder: Location) -> Iterator[None]:
    """Makes the work folder. The same job in another process waits, and another one's is let be."""
    with contextlib.ExitStack() as stack:
        if folder.is_local:
            os.makedirs(folder.parent.path, exist_ok=True)
            stack.enter_context(_lock(folder))
            for other in _of_other_jobs(folder):
                with contextlib.suppress(OSError), _lock(other, waits=False):
                    _remove(other)  # Its job was killed.
            os.makedirs(folder.path, exist_ok=True)
        else:
            for other in _of_other_jobs(folder):
                warn(f"{other} holds parts of another job. Unless that is running, delete it.")
        folder.filesystem.pipe_file((folder / _JOB).path, b"")
        yield


def _lock(folder: Location, waits: bool = True) -> contextlib.AbstractContextManager[None]:
    """Named by a digest, since a long name is cut, and would then be the target's own lock."""
    return atomic.writers_lock(folder.parent.path, fingerprint(folder.name, []), waits)


def _of_other_jobs(own: Location) -> list[Location]:
    """The work folders for the same target, with other data or options."""
    start = own.name.rsplit(".", 2)[0]
    pattern = re.compile(rf"{re.escape(start)}\.[0-9a-f]{{{_JOB_DIGITS}}}\.partial")
    found = own.parent.children(hidden=True) if own.parent.exists() else []
    return [x for x in found if pattern.fullmatch(x.name) and x.name != own.name]


def _has_note(folder: Location) -> bool:
    with contextlib.suppress(OSError):
        return any(_NOTE.fullmatch(file.name) for file in folder.children())
    return False


def _remove(folder: Location) -> None:
    with contextlib.suppress(OSError):
        if folder.is_local:  # Under another name first, so that no worker adds a file meanwhile.
            with uninterrupted():
                folder.move_to(gone := folder.parent / atomic.partial_name(folder.name[1:]))
                shutil.rmtree(gone.path, ignore_errors=True)
            return
        # The notes go first, so that none outlives its files.
        for file in sorted(folder.children(), key=lambda x: not _NOTE.fullmatch(x.name)):
            file.filesystem.rm_file(file.path)
        folder.filesystem.rmdir(folder.path)
