"""Finding every fault of a dataset, in bounded memory."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.datasets.dataset import Dataset, Readable, obeys_reading_options, reader_of, reopened
from rwrl_data.datasets.opening import open_path
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.tfrecord.shard_names import missing_shards
from rwrl_data.formats.passes.parts import Part, PartSize, cut_by_size
from rwrl_data.formats.passes.running import Pass
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.request import ReadOptions, Request
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import DISCOUNT
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError, printable
from rwrl_data.support.workers import Workers, checked_workers

_PART_SIZE = PartSize(least=16 * 2**20)


@obeys_reading_options
def validate(path: Readable, *, workers: Workers = None, **options: Any) -> list[str]:
    """Reads a dataset's files, and lists every fault and every `DataWarning`.

    It finds missing shards, wrong checksums and shapes, NaN and infinity, discounts outside [0, 1],
    and episode breaks that no flag marks. It decodes every frame, and holds each video against its
    rows. It goes on past a damaged record.

    Args:
        path: a path, a dict of flat arrays or a `Dataset`. Of a selection, only its episodes are
            checked, up to the first damaged one.
        workers: a number of processes, or any `concurrent.futures.Executor`. The faults and their
            order don't depend on it.
        options: those of `open_dataset`. The files are read, whatever the cache holds.

    Returns:
        A sentence for each fault, with its place. It is empty if there is none.

    Raises:
        FileNotFoundError: no dataset is there.

    Example:
        >>> rd.save([rd.Episode([0.0, 1.0], [0], [np.nan], [1])], "shards")
        >>> [fault.rpartition(": ")[2] for fault in rd.validate("shards")]
        ["'reward' is NaN at step 0."]
    """
    faults: list[str] = []
    find_faults(path, ReadOptions(**options), faults.append, checked_workers(workers))
    return faults


def find_faults(
    path: Readable, options: ReadOptions, on_fault: Callable[[str], None], workers: Workers = None
) -> int:
    """Calls `on_fault` with each. Returns the number of episodes read."""
    reported: set[str] = set()

    def report(fault: object) -> None:
        if (text := printable(str(fault))) not in reported:  # A format may read a file twice.
            reported.add(text)
            on_fault(text)

    def listen(request: Request) -> None:
        request.on_fault, request.on_warning, request.is_validating = report, report, True

    def opened() -> Reader:
        source: Any = path
        asked = options
        if isinstance(path, Dataset):
            reader = reader_of(path)
            if reader.selected is not None:  # Going on past damage would shift its positions.
                return reopened(reader, **_from_the_files(reader.request.options))
            source = reader.request.source
            asked = dataclasses.replace(reader.request.options, **options.changed())
        asked = dataclasses.replace(asked, allow_missing=True, **_from_the_files(asked))
        return open_path(source, asked, listen)

    count = 0
    try:
        reader = opened()
        if list(reader.files) != [reader.request.given]:
            for missing in missing_shards(reader.files):
                report(f"{missing}: this shard is missing.")
        job = Pass[_Checked](reader, _parts_of(reader), workers, "Validating")
        tolerated = list(reader.tolerated_faults())
        check = functools.partial(_check_part, reader.selected is not None)
        with contextlib.closing(job.results(check)) as results:
            for checked in results:
                count += checked.episodes
                tolerated += checked.tolerated
                for fault in checked.faults:
                    report(fault)
                if checked.fatal is not None:
                    raise DataError(checked.fatal)
        for fault in (*tolerated, *reader.request.warnings):
            report(fault)
    except DataError as error:
        report(f"{str(error).rstrip('.')}. The rest was not checked.")
    return count


def _parts_of(reader: Reader) -> list[Part]:
    try:
        return cut_by_size(reader, _PART_SIZE)
    except DataError:  # Reading meets it again, after the faults that come before it.
        return [Part()]


class _Checked(NamedTuple):
    """Of a part. `fatal` is the error that stopped reading."""

    episodes: int
    faults: list[str]
    tolerated: list[str]
    fatal: str | None


def _check_part(is_selection: bool, part: Reader, _: int) -> _Checked:
    """Faults go through the request, in order with those of reading; a selection's can't."""
    count, faults, fatal = 0, list[str](), None

    def report(fault: object) -> None:
        if is_selection:
            faults.append(str(fault))
        else:
            part.fault(DataError(str(fault)))

    known = set(part.tolerated_faults())  # A worker's reader also has those of its other parts.
    try:
        for _, place, episode in part.placed_episodes():
            count += 1
            for cause in _faulty_values(episode, part.allows_inner_terminals):
                report(f"{place}: {cause}")
            for path in part.layout.encoded:
                _decode_all(episode[0][path], report)
    except DataError as error:
        fatal = str(error)
    tolerated = [] if is_selection else [x for x in part.tolerated_faults() if x not in known]
    return _Checked(count, faults, tolerated, fatal)


def _from_the_files(options: ReadOptions) -> dict[str, Any]:
    return {"cache": None, "images": "encoded" if options.images == "jpeg" else options.images}


def _decode_all(frames: Frames, report: Callable[[object], None]) -> None:
    try:
        for _ in dataclasses.replace(frames, resize=None).in_pieces():
            pass
    except DataError as error:
        report(error)


def _faulty_values(episode: RawEpisode, allows_inner_terminals: bool) -> Iterator[str]:
    leaves, _ = episode
    for path, values in leaves.items():
        if (
            isinstance(values, np.ndarray)
            and values.dtype.kind == "f"
            and not np.isfinite(values).all()
        ):
            for kind, found in (("NaN", np.isnan(values)), ("infinite", np.isinf(values))):
                yield from _at_steps(f"{nests.path_name(path)!r} is {kind}", found)
    discounts = leaves[DISCOUNT]
    yield from _at_steps("'discount' is outside [0, 1]", (discounts < 0) | (discounts > 1))
    if not allows_inner_terminals:
        # Zeros up to the end are an absorbing state, as in demonstrations that linger at the goal.
        resumes = (discounts[:-1] == 0) & (discounts[1:] != 0)
        yield from _at_steps("the episode goes on after a 'discount' of 0", resumes)


def _at_steps(cause: str, found: Array) -> Iterator[str]:
    steps = np.flatnonzero(found.any(axis=tuple(range(1, found.ndim))))
    if len(steps):
        more = f" and {len(steps) - 10:,} more" if len(steps) > 10 else ""
        yield f"{cause} at step {', '.join(map(str, steps[:10]))}{more}."
