"""Work done on threads ahead of the caller, with the results in order."""

import concurrent.futures.thread
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar, cast

Item = TypeVar("Item")
Result = TypeVar("Result")
Job = Callable[[], Result]

_PATIENCE = 1.0
_RUNNING: weakref.WeakSet[threading.Event] = weakref.WeakSet()
_MAIN_HAS_RETURNED = threading.Event()


def _cancel_all() -> None:
    _MAIN_HAS_RETURNED.set()
    for cancelled in list(_RUNNING):
        cancelled.set()


# At exit, pools wait for their jobs before any `atexit` function runs. Only this hook is earlier.
threading._register_atexit(_cancel_all)  # type: ignore[attr-defined]


class ReadAhead(Generic[Result]):
    """Runs numbered jobs before they are asked for. With no `threads`, it runs them when asked.

    A result depends on its number alone, so threads can't change it. The threads end when this
    object is closed or dropped; jobs must not refer to it, or to its owner.
    """

    def __init__(self, threads: int, depth: int) -> None:
        self._threads, self._depth = threads, depth
        self._pending: dict[int, concurrent.futures.Future[Result]] = {}
        self._pool: concurrent.futures.ThreadPoolExecutor | None = None
        self._process = os.getpid()
        self.cancelled = threading.Event()  # For a long job to look at; it is replaced once set.

    def result(self, number: int, job_for: Callable[[int], Job[Result] | None]) -> Result | None:
        """The result of job `number`. `job_for` gives None past the last job, and so does this."""
        self._leave_parent()
        if self._threads and not _MAIN_HAS_RETURNED.is_set():
            try:
                return self._from_pool(number, job_for)
            except (RuntimeError, concurrent.futures.CancelledError):
                if not _MAIN_HAS_RETURNED.is_set():
                    raise
        # Pools end with the main thread, but a training thread may outlive that.
        self.close()
        job = job_for(number)
        return job() if job else None

    def close(self, patience: float | None = None) -> None:
        """Drops the work in hand and ends the threads. A later `result` starts afresh.

        It waits for running jobs; with `patience`, for at most so many seconds.
        """
        self._leave_parent()
        pending, self._pending = self._pending.values(), {}
        if pool := self._pool:
            self.cancelled.set()
            self._pool, self.cancelled = None, threading.Event()
            self._stop.detach()
            pool.shutdown(wait=False, cancel_futures=True)
            running = [future for future in pending if not future.cancelled()]
            if not concurrent.futures.wait(running, patience).not_done:
                pool.shutdown()

    def _from_pool(
        self, number: int, job_for: Callable[[int], Job[Result] | None]
    ) -> Result | None:
        if number not in self._pending:
            self.close()
        for ahead in range(number + len(self._pending), number + 1 + self._depth):
            if (job := job_for(ahead)) is None:
                break
            self._pending[ahead] = self._running_pool().submit(job)
        if number not in self._pending:
            return None
        try:
            result = self._pending[number].result()
        except BaseException as error:
            # A read that has stalled can't be cancelled, and must not hold up Ctrl-C.
            self.close(None if isinstance(error, Exception) else _PATIENCE)
            raise
        del self._pending[number]
        return result

    def _leave_parent(self) -> None:
        if self._process != os.getpid():  # A forked child has none of its parent's threads.
            self._pool, self._process, self.cancelled = None, os.getpid(), threading.Event()
            self._pending.clear()

    def _running_pool(self) -> concurrent.futures.ThreadPoolExecutor:
        if self._pool is None:
            self._pool = concurrent.futures.ThreadPoolExecutor(self._threads, "rwrl_data")
            _RUNNING.add(self.cancelled)
            self._stop = weakref.finalize(self, _stop, self._pool, self.cancelled, self._process)
        return self._pool


def mapped(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """`function` of each item, on so many threads."""

    def job_for(number: int) -> Job[Result] | None:
        return functools.partial(function, items[number]) if number < len(items) else None

    with contextlib.closing(ReadAhead[Result](threads, depth=4 * threads)) as jobs:
        return [cast(Result, jobs.result(number, job_for)) for number in range(len(items))]


def _stop(
    pool: concurrent.futures.ThreadPoolExecutor, cancelled: threading.Event, process: int
) -> None:
    if process == os.getpid():
        cancelled.set()
        # The garbage collector may call this on a worker, which can't wait for itself.
        on_worker = threading.current_thread().name.startswith("rwrl_data")
        pool.shutdown(wait=not on_worker, cancel_futures=True)
