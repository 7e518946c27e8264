"""Worker processes that end with their job."""

import concurrent.futures
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any


def run_in_workers(
    task: Callable[[int], int], numbers: Sequence[int], workers: int, on_done: Callable[[int], Any]
) -> None:
    """Calls `task` on each number, and `on_done` on each result."""
    try:
        pickle.dumps(task)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(
            f"Workers can't be sent the policy or the environment ({error}). "
            "Define it at the top level of a module, or use workers=1."
        ) from None
    # Forking is unsafe once TensorFlow or JAX has started threads.
    context = multiprocessing.get_context("spawn")
    stop, stopper = context.Pipe(duplex=False)
    count = min(workers, len(numbers))
    pool = concurrent.futures.ProcessPoolExecutor(count, context, _end_when_closed, (stop,))
    with pool, stopper:
        for done in concurrent.futures.as_completed([pool.submit(task, n) for n in numbers]):
            on_done(done.result())
        pool.shutdown()


def _end_when_closed(pipe: Any) -> None:
    """The pipe closes on an error elsewhere, on Ctrl-C, and if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        pipe.poll(None)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
