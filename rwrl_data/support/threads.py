"""Work on other threads, and locks that survive a fork."""

import concurrent.futures
import contextlib
import contextvars
import functools
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeAlias, TypeVar, cast

from rwrl_data.support.interrupts import uninterrupted
from rwrl_data.support.ranks import dataloader_worker

Item = TypeVar("Item")
Result = TypeVar("Result")
Job = Callable[[], Result]

# A read that has stalled can't be cancelled, and must hold up neither Ctrl-C nor the exit.
_PATIENCE = 1.0
_Outcome = queue.SimpleQueue[tuple[Any, BaseException | None]]
Lock: TypeAlias = contextlib.AbstractContextManager[Any]

_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet()
_REGISTRY = threading.RLock()
_held_for_fork: list[Any] = []
_DECODING_THREADS = contextvars.ContextVar[int | None]("decoding threads", default=None)
_THREAD = threading.local()  # On a thread of `_Workers`, it has those `workers`, and `is_waiting`.


class Cancelled(ConnectionAbortedError):
    """Ends a job's wait for the network. As a `ConnectionError`, it is never taken for damage."""


def usable_cores() -> int:
    """How many cores this process may keep busy."""
    # The other workers of PyTorch's DataLoader have the other cores.
    worker = dataloader_worker()
    return max(_cores_of(os.getpid()) // (worker.num_workers if worker else 1), 1)


@functools.cache
def _cores_of(process: int) -> int:
    """By its affinity, and by a container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())  # Without a quota, the first is "max".
        cores = min(cores, -(-quota // period))
    return cores


def decoding_threads() -> int:
    """On how many threads the caller may decode one batch."""
    return _DECODING_THREADS.get() or usable_cores()


def decoding_on(threads: int | None, job: Job[Result]) -> Result:
    """Runs a job that decodes on at most so many threads."""
    context = contextvars.copy_context()
    context.run(_DECODING_THREADS.set, threads)
    return context.run(job)


class _Workers:
    """Daemon threads. Those of `concurrent.futures` finish their jobs before any exit hook.

    Only `count` jobs compute at once. Once one has been `waiting`, there are `spare` more threads.
    """

    def __init__(self, count: int, spare: int, cancelled: threading.Event) -> None:
        self.cancelled, self._process = cancelled, os.getpid()
        self._spare, self.has_waited = spare, False
        self.turns = threading.Semaphore(count)
        self._jobs: queue.SimpleQueue[tuple[Job[Any], _Outcome] | None] = queue.SimpleQueue()
        self._count, self._threads = count, list[threading.Thread]()

    @property
    def added(self) -> int:
        return self._spare if self.has_waited else 0

    def submit(self, job: Job[Any]) -> _Outcome:
        if len(self._threads) < self._count + self.added:
            thread = threading.Thread(target=self._work, name="rwrl_data", daemon=True)
            thread.start()
            self._threads.append(thread)
        outcome: _Outcome = queue.SimpleQueue()
        self._jobs.put((job, outcome))
        return outcome

    def cancel(self) -> None:
        """Drops the jobs that haven't begun. Each thread ends after the job that it has."""
        if self._process == os.getpid():
            self.cancelled.set()
            for _ in self._threads:
                self._jobs.put(None)

    def stop(self, patience: float | None) -> None:
        """Cancels, and waits for the threads."""
        if self._process != os.getpid():
            return
        self.cancel()
        began = time.monotonic()
        for thread in self._threads:
            if thread is not threading.current_thread():  # The garbage collector runs anywhere.
                thread.join(patience and max(began + patience - time.monotonic(), 0))

    def _work(self) -> None:
        _THREAD.workers = self
        while (task := self._jobs.get()) and not self.cancelled.is_set():
            try:
                with self.turns:
                    _raise_if_cancelled()
                    task[1].put((task[0](), None))
            except BaseException as error:
                task[1].put((None, error))
            del task  # So that an idle thread holds no result.


class ReadAhead(Generic[Result]):
    """Runs numbered jobs before they are asked for. With no `threads`, it runs them when asked.

    A result depends on its number alone, so threads can't change it. The threads end when this
    object is closed or dropped; jobs must not refer to it, or to its owner.

    If jobs turn out to wait for a network, `spare` more are begun, so that `threads` stay busy.
    """

    def __init__(self, threads: int, depth: int, spare: int = 0) -> None:
        self._threads, self._depth, self._spare = threads, depth, spare
        self._pending: dict[int, _Outcome] = {}
        self._workers: _Workers | None = None
        self._process = os.getpid()
        self.cancelled = threading.Event()  # For a long job to look at; it is replaced once set.

    def result(self, number: int, job_for: Callable[[int], Job[Result] | None]) -> Result | None:
        """The result of job `number`. `job_for` gives None past the last job, and so does this."""
        if not self._threads:
            job = job_for(number)
            return job() if job else None
        # A forked child has none of its parent's threads, and an exit hook may have ended them.
        if number not in self._pending or self._process != os.getpid() or self.cancelled.is_set():
            self.close()
        depth = self._depth + (self._workers.added if self._workers else 0)
        for ahead in range(number + len(self._pending), number + 1 + depth):
            if (job := job_for(ahead)) is None:
                break
            with uninterrupted():
                self._pending[ahead] = self._running_workers().submit(job)
        if number not in self._pending:
            return None
        try:
            result, error = _awaited(self._pending.pop(number))
        except BaseException:
            self.close(_PATIENCE)
            raise
        if error is not None:
            self.close()
            try:
                raise error
            finally:
                del error  # It refers to this frame, and so to the caller's data.
        return cast(Result, result)

    def close(self, patience: float | None = None) -> None:
        """Drops the work in hand and ends the threads. A later `result` starts afresh.

        It waits for running jobs; with `patience`, for at most so many seconds.
        """
        self._pending, self._process = {}, os.getpid()
        if workers := self._workers:
            with uninterrupted():
                self._workers, self.cancelled = None, threading.Event()
                self._stop_when_dropped.detach()
                workers.cancel()
            workers.stop(patience)

    def _running_workers(self) -> _Workers:
        if self._workers is None:
            self._workers = _Workers(self._threads, self._spare, self.cancelled)
            # It also runs at exit, once the threads that are no daemons have ended.
            self._stop_when_dropped = weakref.finalize(self, self._workers.stop, _PATIENCE)
        return self._workers


def _awaited(outcome: _Outcome) -> tuple[Any, BaseException | None]:
    """The future's result. It waits in short turns, since one long wait can miss a signal."""
    while True:
        with contextlib.suppress(queue.Empty):
            return outcome.get(timeout=0.1)
        if getattr(_THREAD, "is_waiting", False):
            _raise_if_cancelled()


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Marks a wait for the network. Within a job that is read ahead, another computes meanwhile."""
    workers = _own_workers()
    if workers is None or getattr(_THREAD, "is_waiting", False):
        yield
        return
    workers.has_waited = _THREAD.is_waiting = True
    workers.turns.release()
    try:
        yield
    finally:
        _THREAD.is_waiting = False
        workers.turns.acquire()
    _raise_if_cancelled()


def awaited(future: "concurrent.futures.Future[Result]") -> Result:
    """Its result. Ctrl-C cancels it, and so does closing the `ReadAhead` whose job this is."""
    try:
        while not concurrent.futures.wait([future], timeout=0.1).done:
            _raise_if_cancelled()
        return future.result()
    finally:
        future.cancel()


def pause(seconds: float) -> None:
    """Sleeps, but not past the closing of the `ReadAhead` whose job this is."""
    workers = _own_workers()
    (workers.cancelled.wait if workers else time.sleep)(seconds)
    _raise_if_cancelled()


def _own_workers() -> _Workers | None:
    return getattr(_THREAD, "workers", None)


def _raise_if_cancelled() -> None:
    if (workers := _own_workers()) and workers.cancelled.is_set():
        raise Cancelled


def mapped(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """`function` of each item, computed on `threads` threads."""

    def job_for(number: int) -> Job[Result] | None:
        return functools.partial(function, items[number]) if number < len(items) else None

    with contextlib.closing(ReadAhead[Result](threads, depth=4 * threads)) as jobs:
        return [cast(Result, jobs.result(number, job_for)) for number in range(len(items))]


def fork_safe_lock() -> Lock:
    """A reentrant lock. A child has only the forking thread, so a fork waits for all others."""
    lock = threading.RLock()
    with _REGISTRY:
        _LOCKS.add(lock)
    return lock


def _before_fork() -> None:
    # Waiting for one lock while holding another could deadlock with a thread that needs both.
    while True:
        _REGISTRY.acquire()
        _held_for_fork.append(_REGISTRY)
        for lock in list(_LOCKS):
            if not lock.acquire(timeout=0.1):
                break
            _held_for_fork.append(lock)
        else:
            return
        _after_fork()
        with lock:
            pass


def _after_fork() -> None:
    # Once the registry is released, another thread's fork may fill the list.
    held, _held_for_fork[:] = _held_for_fork[::-1], []
    for lock in held:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
