"""The option `workers`: running tasks in other processes, through `concurrent.futures`."""

import concurrent.futures
import contextlib
import functools
import hashlib
import os
import pickle
import platform
import secrets
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from rwrl_data.support import version
from rwrl_data.support.arguments import optional_whole_number
from rwrl_data.support.threads import decoding_on

Result = TypeVar("Result")
Workers: TypeAlias = int | concurrent.futures.Executor | None

_MOST_DEATHS = 3  # In a row, without a result between them.


def checked_workers(workers: Any) -> Workers:
    if isinstance(workers, concurrent.futures.Executor):
        return workers
    if hasattr(workers, "get_executor"):
        raise TypeError("For Dask, write workers=client.get_executor().")
    try:
        return optional_whole_number("workers", workers)
    except TypeError:
        raise TypeError(
            f"workers must be a number of processes or a concurrent.futures.Executor, not "
            f"{workers!r}."
        ) from None


def is_here(workers: Workers) -> bool:
    """Whether this process does the work itself."""
    return workers is None or workers == 1


def results_of(
    tasks: Sequence[Callable[[], Result]], workers: Workers
) -> Generator[Result, None, None]:
    """Each task's result, in order. Close the generator if you stop early.

    A task may run twice, if its worker dies. With `workers`, each decodes on one thread.
    """
    if workers is None:
        yield from (task() for task in tasks)
    elif workers == 1:
        yield from (decoding_on(1, task) for task in tasks)
    elif isinstance(workers, int):
        yield from _in_processes(tasks, workers)
    else:
        yield from _submitted(tasks, workers, code_version())


@contextlib.contextmanager
def process_pool(size: int, imports_main: bool = False) -> Iterator[concurrent.futures.Executor]:
    """Processes that end with the block, or with this process if that is killed."""
    import loky

    # They are spawned: forking is unsafe once TensorFlow or JAX has started threads.
    context = loky.backend.get_context("loky_init_main" if imports_main else "loky")
    stop, own_end = context.Pipe(duplex=False)
    with own_end:
        pool = loky.ProcessPoolExecutor(
            size, context=context, initializer=_end_when_closed, initargs=[stop]
        )
        try:
            yield pool
        finally:
            pool.shutdown(kill_workers=True)


def unseen(path: object) -> FileNotFoundError:
    """For a worker to raise."""
    return FileNotFoundError(
        f"A worker on {platform.node()} can't see {path}. Give the workers a file system that they "
        "share with this process, at the same path; or a URL."
    )


def code_version() -> str:
    """With a digest of the source, since installs from git share their version number."""
    stated = getattr(sys.modules["rwrl_data"], "__version__", version.VERSION)
    numbers = dict.fromkeys([version.VERSION, stated])
    return f"{'/'.join(numbers)} ({_source_digest()})"


@functools.cache
def _source_digest() -> str:
    digest = hashlib.blake2b(digest_size=4)
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _in_processes(tasks: Sequence[Callable[[], Result]], size: int) -> Iterator[Result]:
    done = deaths = 0
    while done < len(tasks):
        try:
            with process_pool(min(size, len(tasks) - done)) as pool:
                for result in _submitted(tasks[done:], pool, None):
                    done, deaths = done + 1, 0
                    yield result
        except concurrent.futures.BrokenExecutor as error:
            if (deaths := deaths + 1) == _MOST_DEATHS:
                raise ChildProcessError(
                    f"Worker processes died {deaths} times in a row. If they ran out of memory, "
                    "use fewer workers."
                ) from error


def _submitted(
    tasks: Sequence[Callable[[], Result]], executor: concurrent.futures.Executor, code: str | None
) -> Iterator[Result]:
    """Workers are held to the version `code`. Without it they are our own, and get killed."""
    futures: list[Any] = []
    call = _Call(code)
    try:
        for task in tasks:
            futures.append(executor.submit(call, _pickled(task)))
        futures.reverse()
        while futures:
            if error := futures[-1].exception():  # It stays listed until it has ended.
                raise error
            yield futures.pop().result()
    except concurrent.futures.CancelledError:
        raise ConnectionError(
            "The workers' tasks were cancelled: their scheduler is gone, or was closed."
        ) from None
    except Exception:
        # A task that is running could still write files, after its job has cleaned up.
        concurrent.futures.wait([x for x in futures if code and not x.cancel()])
        raise
    finally:
        for future in futures if code else ():
            future.cancel()


def _pickled(task: object) -> bytes:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(task))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ValueError(
            f"The job can't be sent to workers ({error}). Define its functions and classes at the "
            "top level of a module, or leave out workers=."
        ) from None


class _Call:
    """Runs a pickled task. It travels as its code, so it can speak up where the library is absent.

    Nor does a Dask scheduler then need the library.
    """

    def __init__(self, code: str | None) -> None:
        job, module = secrets.token_hex(8), __name__

        def rwrl_data_task(sent: bytes) -> Any:
            import importlib

            try:
                workers = importlib.import_module(module)
                own = code and workers.code_version()
            except ImportError:
                own = "in an older version or not at all"
            if own != code:
                raise ImportError(
                    f"A worker on {platform.node()} has rwrl_data {own}, but this process has "
                    f"{code}. Install the same version everywhere, and restart the workers."
                )
            # The bytes are the calling process's own. `job` keeps Dask from reusing old results.
            return job and workers.decoding_on(1, pickle.loads(sent))

        self._function, self._sent = rwrl_data_task, _pickled(rwrl_data_task)

    def __call__(self, sent: bytes) -> Any:
        return self._function(sent)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._sent,)


def _end_when_closed(pipe: Any) -> None:
    """Makes a worker exit when the parent dies, which closes the pipe. It ignores Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        pipe.poll(None)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
