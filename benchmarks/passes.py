"""Converting, validating and caching real frames: on one worker, on two, and through Dask."""

import concurrent.futures
import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rwrl_data as rd
from benchmarks import camera_data
from benchmarks.measure import report

Job = Callable[[Path, Any], object]  # Of an empty folder and the workers.


def run(root: Path) -> None:
    import distributed

    warnings.simplefilter("ignore", rd.DataWarning)
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster) as client:
        client.run(_import_the_library)
        for name, job in jobs(root, tenth=True).items():
            ways = {"one": 1, "two": 2, "Dask": client.get_executor()}
            rounds = [{x: seconds(job, workers) for x, workers in ways.items()} for _ in range(2)]
            rate = {x: 60 / statistics.mean(found[x] for found in rounds) for x in ways}
            report(f"{name}, two workers", rate["two"], "one", rate["one"], "/min", at_least=1.7)
            report(f"{name}, two of Dask's", rate["Dask"], "one", rate["one"], "/min", at_least=1.5)
    for name, job in jobs(root, tenth=False).items():
        what = f"{name}, ten times the data"
        one, two = (60 / seconds(job, workers) for workers in (1, 2))
        report(f"{what}: two workers", two, "one", one, "/min", at_least=1.7)
        serial, whole = serial_and_whole_seconds(job)
        report(f"{what}: the serial work", serial, "all work", whole, "s", at_most=0.02)


def jobs(root: Path, tenth: bool) -> dict[str, Job]:
    """Each is of about 60,000 frames, or of a tenth of them, in a dataset of its own."""
    jpeg, video = (
        x(root, 0.1 if tenth else 1) for x in (camera_data.rlds_folder, camera_data.lerobot_folder)
    )

    def convert(folder: Path, workers: Any) -> None:
        source = rd.open_dataset(jpeg, images="encoded")
        rd.save(source, folder / "copy", format="lerobot", fps=10, workers=workers)

    def cache(folder: Path, workers: Any) -> None:
        rd.open_dataset(video, cache=folder, images="jpeg", image_size=(224, 224), workers=workers)

    return {
        "Converting JPEG in RLDS to LeRobot": convert,
        "Validating AV1": lambda _, workers: rd.validate(video, workers=workers),
        "A JPEG cache of AV1": cache,
    }


def seconds(job: Job, workers: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        job(Path(folder), workers)
        return time.perf_counter() - began


def serial_and_whole_seconds(job: Job) -> tuple[float, float]:
    """Serial is the time in which no task is out, and the caller's own work while some are."""
    with _TimedPool() as pool:
        for started in [pool.submit(_import_the_library) for _ in range(2)]:
            started.result()
        pool.reset()
        serial = seconds(job, pool) - pool.busy + pool.own_meanwhile
        return serial, serial + pool.in_tasks


class _TimedPool(concurrent.futures.ProcessPoolExecutor):
    def __init__(self) -> None:
        super().__init__(2, multiprocessing.get_context("spawn"))
        self.reset()

    def reset(self) -> None:
        self.busy = self.own_meanwhile = self.in_tasks = 0.0
        self._out = 0

    def submit(self, function: Any, /, *arguments: Any) -> Any:
        if not self._out:
            self._since = time.perf_counter(), time.process_time()
        self._out += 1
        outer: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def ended(inner: Any) -> None:
            self._out -= 1
            if not self._out:
                self.busy += time.perf_counter() - self._since[0]
                self.own_meanwhile += time.process_time() - self._since[1]
            if error := inner.exception():
                return outer.set_exception(error)
            self.in_tasks += inner.result()[0]
            outer.set_result(inner.result()[1])

        super().submit(_timed, function, *arguments).add_done_callback(ended)
        return outer


def _timed(function: Any, *arguments: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def _import_the_library() -> None:
    """A cluster's workers outlive its jobs."""
    import av  # noqa: F401
    import pyarrow.parquet  # noqa: F401

    import rwrl_data  # noqa: F401
