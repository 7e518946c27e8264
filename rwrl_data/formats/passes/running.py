"""Running a function on each part of a dataset."""

import contextlib
import dataclasses
import functools
import secrets
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from rwrl_data.files.locations import ChangedError, pinned_if_there
from rwrl_data.formats.passes.parts import HeldReader, Part, PartReader
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.request import Request
from rwrl_data.support.errors import DataError
from rwrl_data.support.progress import progress
from rwrl_data.support.workers import Workers, is_here, results_of, unseen

Result = TypeVar("Result")

# What reading had to say: a warning's text, or a fault's text and its `records_lost`.
Remark = tuple[str] | tuple[str, int | None]

_latest = threading.local()  # A worker opens a job's dataset once for all of its parts.


class Outcome(NamedTuple):
    result: Any
    remarks: Sequence[Remark]


@dataclasses.dataclass(frozen=True)
class Pass(Generic[Result]):
    """One job over a dataset. Its warnings and skipped faults come in order, whoever met them.

    Attributes:
        description: for the progress bar.
    """

    reader: Reader
    parts: Sequence[Part]
    workers: Workers
    description: str

    def results(self, function: Callable[[Reader, int], Result]) -> Generator[Result, None, None]:
        """`function(part, its number)` for each part in turn. It must pickle, and so must they."""
        if len(self.parts) == 1 and self.parts[0].is_whole and self.workers is None:
            yield function(self.reader, 0)
            return
        yield from self.resumed(
            lambda number: functools.partial(_with_remarks, function, number), {}
        )

    def resumed(
        self, job_for: Callable[[int], "PartJob"], finished: Mapping[int, Outcome]
    ) -> Generator[Result, None, None]:
        """`results`, which runs only the parts that aren't `finished`."""
        reader, request = self.reader, self.reader.request
        # A dict of arrays would be sent whole with every part.
        workers = self.workers if request.arrays is None else None
        source = _Open(reader.whole) if is_here(workers) else _Reopened(reader)

        def task(number: int, part: Part) -> Callable[[], Outcome]:
            if isinstance(reader, HeldReader):
                return functools.partial(job_for(number), reader.of_part(part), list)
            if part.is_whole and reader.selected is not None:  # Workers open the whole dataset.
                part = Part(numbers=reader.stored_numbers(reader.numbers))
            return functools.partial(source.run, part, job_for(number))

        tasks = [task(n, part) for n, part in enumerate(self.parts) if n not in finished]
        with (
            contextlib.closing(results_of(tasks, workers)) as outcomes,
            progress(self.description, len(self.parts), " parts", len(finished)) as bar,
        ):
            for number in range(len(self.parts)):
                result, remarks = finished.get(number) or next(outcomes)
                for text, *lost in remarks:
                    if lost:
                        reader.fault(_fault(text, *lost))
                    else:
                        request.warn(text)
                bar.update(number not in finished)
                yield result
        reader.finish_pass()


Remarks = Callable[[], list[Remark]]  # Gives those of a part, once that is read.
PartJob = Callable[[Reader, Remarks], Outcome]


def _with_remarks(
    function: Callable[[Reader, int], Any], number: int, part: Reader, remarks: Remarks
) -> Outcome:
    return Outcome(function(part, number), remarks())


def _fault(text: str, records_lost: int | None) -> DataError:
    error = DataError(text)
    error.records_lost = records_lost
    return error


class _Open:
    """The caller's own reader. It hears remarks at once, and passes over their repetition."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def run(self, part: Part, job: PartJob) -> Outcome:
        warnings, faults = self._reader.request.warnings, self._reader.request.skipped.faults
        warned, skipped = len(warnings), len(faults)

        def remarks() -> list[Remark]:
            return [*((text,) for text in warnings[warned:]), *list(faults.items())[skipped:]]

        return job(PartReader(self._reader, part), remarks)


class _Reopened:
    """How a worker opens the dataset again, with ears of its own for what reading says."""

    def __init__(self, reader: Reader) -> None:
        request = reader.request
        self._reopen, self._from_files = request.reopen, not reader.is_cached
        self._job, self._name, self._state = secrets.token_hex(8), request.name, _state_of(reader)
        self._goes_on, self._is_validating = request.on_fault is not None, request.is_validating
        self._given = request.files[0] if request.is_pattern else request.given

    def run(self, part: Part, job: PartJob) -> Outcome:
        if getattr(_latest, "job", None) != self._job:
            _latest.job = _latest.reader = None
            _latest.reader, _latest.job = self._open(), self._job
        remarks: list[Remark] = []
        self._listen(_latest.reader.request, remarks)
        return job(PartReader(_latest.reader, part), remarks.copy)

    def _open(self) -> Reader:
        if not self._given.exists():
            raise unseen(self._name)
        # The caller has heard all that opening has to say.
        reader: Reader = self._reopen(lambda x: self._listen(x, []), from_files=self._from_files)
        if _state_of(reader) != self._state:
            raise ChangedError.of(self._name)
        return reader

    def _listen(self, request: Request, remarks: list[Remark]) -> None:
        request.is_validating, request.warnings = self._is_validating, []
        request.on_warning = lambda text: remarks.append((text,))
        request.on_fault = None
        if self._goes_on:
            request.on_fault = lambda error: remarks.append((str(error), error.records_lost))


def _state_of(reader: Reader) -> Any:
    """Of its files and its sidecars; the same on every machine."""
    sidecars = pinned_if_there(reader.sidecars)
    return reader.version(), [x and x.stamp and x.stamp.portable for x in sidecars]
