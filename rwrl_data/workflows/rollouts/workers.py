"""Sharing a job with worker processes that end with it."""

import os
import pickle
import queue
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from rwrl_data.support.arrays import Array

Result = TypeVar("Result")

_task: Callable[[int], Any]  # Set in each worker process by `_receive`.


def run_in_workers(
    task: Callable[[int], Result],
    numbers: Sequence[int],
    workers: int,
    probe: Callable[[], Array],
    own_task: Callable[[int], Result] | None = None,
) -> Generator[tuple[int, Result], None, None]:
    """Yields `(number, task(number))` in any order. Close the generator if you stop early.

    This process is one of the workers, so the job is under way while the others start. Here
    `own_task`, which need not be picklable, replaces `task` if it is given. `probe` returns an
    action of the policy; a worker whose probe returns another action is an error.
    """
    own_task = task if own_task is None else own_task
    others = min(workers, len(numbers)) - 1
    if others < 1:
        yield from ((number, own_task(number)) for number in numbers)
        return
    import loky

    sent, needs_main = _pickled((task, probe))
    expected = probe()
    is_repeatable = _agree(expected, probe())
    # Workers are spawned: forking is unsafe once TensorFlow or JAX has started threads.
    context = loky.backend.get_context("loky_init_main" if needs_main else "loky")
    stop, parent_end = context.Pipe(duplex=False)
    pools = [
        loky.ProcessPoolExecutor(1, context=context, initializer=_end_when_closed, initargs=[stop])
        for _ in range(others)
    ]
    waiting = iter(list(numbers))
    results: queue.SimpleQueue[tuple[int, Result] | BaseException] = queue.SimpleQueue()

    def feed(pool: Any, started: Any) -> None:
        """Runs on a thread, and hands numbers to one worker."""
        try:
            started.result()
            # A worker takes no number until it is ready, so a slow start delays no result.
            found = pool.submit(_receive, sent).result()
            if is_repeatable and not _agree(found, expected):
                raise ValueError(
                    "The policy acts differently in a worker process. Workers import its module "
                    "afresh, and don't see variables that were set since. Keep its weights in an "
                    "object or a closure, or use workers=1."
                )
            for number in waiting:
                results.put((number, pool.submit(_run, number).result()))
        except BaseException as error:
            results.put(error)

    with parent_end:
        try:
            for pool in pools:
                threading.Thread(target=feed, args=[pool, pool.submit(int)]).start()
            for _ in numbers:
                if results.empty() and (number := next(waiting, None)) is not None:
                    yield number, own_task(number)
                elif isinstance(result := results.get(), BaseException):
                    raise result
                else:
                    yield result
        finally:
            for pool in pools:
                pool.shutdown(kill_workers=True)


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


def _end_when_closed(pipe: Any) -> None:
    """Makes a worker exit when the parent dies, which closes the pipe. It ignores Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        pipe.poll(None)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _receive(sent: bytes) -> Any:
    global _task
    _task, probe = pickle.loads(sent)  # These bytes are the parent process's own.
    return probe()


def _run(number: int) -> Any:
    return _task(number)
