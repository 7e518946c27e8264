"""Sharing a policy's episodes with workers, each of which must act as this process does."""

import contextlib
import functools
import pickle
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from rwrl_data.support.arrays import Array
from rwrl_data.support.workers import Workers, process_pool, results_of

Result = TypeVar("Result")

_task: Callable[[int], Any]  # Set in each worker process by `_receive`.
# An episode seeds the process's own generators, so an executor's threads must take turns.
_ONE_AT_A_TIME = threading.Lock()


def run_in_workers(
    task: Callable[[int], Result],
    numbers: Sequence[int],
    workers: Workers,
    probe: Callable[[], Array],
    own_task: Callable[[int], Result] | None = None,
) -> Generator[tuple[int, Result], None, None]:
    """Yields `(number, task(number))` in any order. Close the generator if you stop early.

    With a number of `workers`, this process is one, so the job is under way while the others start.
    Here `own_task`, which need not be picklable, replaces `task` if it is given. `probe` returns an
    action of the policy; a worker whose probe returns another action is an error.
    """
    own_task = task if own_task is None else own_task
    if not isinstance(workers, int | None):
        expected = _repeatable_action(probe)
        tasks = [functools.partial(_probed, task, number, probe, expected) for number in numbers]
        with contextlib.closing(results_of(tasks, workers)) as results_in_order:
            yield from zip(numbers, results_in_order, strict=True)
        return
    others = min(workers or 1, len(numbers)) - 1
    if others < 1:
        yield from ((number, own_task(number)) for number in numbers)
        return
    sent, needs_main = _pickled((task, probe))
    expected = _repeatable_action(probe)
    waiting = iter(list(numbers))
    results: queue.SimpleQueue[tuple[int, Result] | BaseException] = queue.SimpleQueue()

    def feed(pool: Any, started: Any) -> None:
        """Runs on a thread, and hands numbers to one worker."""
        try:
            started.result()
            # A worker takes no number until it is ready, so a slow start delays no result.
            _check_action(pool.submit(_receive, sent).result(), expected)
            for number in waiting:
                results.put((number, pool.submit(_run, number).result()))
        except BaseException as error:
            results.put(error)

    with contextlib.ExitStack() as stack:
        for _ in range(others):
            pool = stack.enter_context(process_pool(1, needs_main))
            threading.Thread(target=feed, args=[pool, pool.submit(int)]).start()
        for _ in numbers:
            if results.empty() and (number := next(waiting, None)) is not None:
                yield number, own_task(number)
            elif isinstance(result := results.get(), BaseException):
                raise result
            else:
                yield result


def _repeatable_action(probe: Callable[[], Array]) -> Array | None:
    """None if the policy draws in a way that no seed reaches."""
    action = probe()
    return action if _agree(action, probe()) else None


def _check_action(found: Array, expected: Array | None) -> None:
    if expected is not None and not _agree(found, expected):
        raise ValueError(
            "The policy acts differently in a worker process. Workers import its module afresh, "
            "and don't see variables that were set since. Keep its weights in an object or a "
            "closure, or use workers=1."
        )


def _probed(
    task: Callable[[int], Result], number: int, probe: Callable[[], Array], expected: Array | None
) -> Result:
    with _ONE_AT_A_TIME:
        _check_action(probe(), expected)
        return task(number)


def _agree(first: Array, second: Array) -> bool:
    """Whether two actions are equal, up to rounding that varies with devices and threads."""
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-2, atol=1e-4)


def _pickled(task: object) -> tuple[bytes, bool]:
    """The task, and whether a worker must import the user's script to read it."""
    try:
        return cloudpickle.dumps(task), False
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        try:  # A script's function may use a global that only the script can make.
            return pickle.dumps(task), True
        except (pickle.PicklingError, TypeError, AttributeError):
            raise ValueError(
                f"Workers can't be sent the policy or the environment ({error}). Define it at the "
                "top level of a module, or use workers=1."
            ) from None


def _receive(sent: bytes) -> Any:
    global _task
    _task, probe = pickle.loads(sent)  # These bytes are the parent process's own.
    return probe()


def _run(number: int) -> Any:
    return _task(number)
