"""Training from an object store: shuffled video over HTTP, with a delay for each request."""

import contextlib
import statistics
import subprocess
import sys
import time
import urllib.request
import warnings
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np

import rwrl_data as rd
from benchmarks import camera_data
from benchmarks.measure import report

_LATENCY, _BATCH_SIZE, _TURN_SECONDS, _ROUNDS, _COUNTED_SAMPLES = 0.03, 16, 4, 5, 1024


def run(root: Path) -> None:
    warnings.simplefilter("ignore", rd.DataWarning)
    folder = camera_data.lerobot_folder(root)
    with _server(folder) as url:
        remote = rd.load(f"{url}/meta/info.json")
        size = sum(x.stat().st_size for x in folder.rglob("*.*")) / 1e6
        report("Opening over HTTP fetches", _sent(url) / 1e6, "the dataset", size, "MB")
        views = [rd.chunks(x, 50, extras=["index"]) for x in (remote, rd.load(folder))]

        chosen = np.random.default_rng(0).choice(len(views[0]), _COUNTED_SAMPLES, replace=False)
        before, needed = _sent(url), _bytes_to_decode(folder)
        batches = rd.batches(views[0].subset(chosen), _BATCH_SIZE, epochs=1)
        decoded = sum(needed[batch.extras["index"]].sum() for batch in batches) / 1e6
        sent, name = (_sent(url) - before) / 1e6, "Shuffled video over HTTP"
        report(f"{name} fetches", sent, "the packets decoded", decoded, "MB", at_most=1.3)

        loaders = [rd.batches(view, _BATCH_SIZE) for view in views]
        turns = [[_rate(loader) for loader in loaders] for _ in range(_ROUNDS)]
        ours, local = map(statistics.median, zip(*turns, strict=True))
        report(f"{name}, 30 ms a request", ours, "local files", local, at_least=0.7)


def _rate(loader: rd.Loader) -> float:
    """Samples a second. The loader is then closed, so that it reads ahead in no other turn."""
    with loader:
        for _ in range(16):
            next(loader)
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < _TURN_SECONDS:
            count += len(next(loader).action)
        return count / (time.perf_counter() - began)


def _bytes_to_decode(folder: Path) -> np.ndarray:
    """For each frame, the bytes from its key frame on, by FFmpeg's own index."""
    needed: list[int] = []
    for path in sorted(folder.rglob("*.mp4")):
        with av.open(path) as video:
            for entry in video.streams.video[0].index_entries:
                needed.append(entry.size + (0 if entry.is_keyframe else needed[-1]))
    return np.array(needed)


def _sent(url: str) -> int:
    with urllib.request.urlopen(f"{url}/sent") as reply:
        return int(reply.read())


@contextlib.contextmanager
def _server(folder: Path) -> Iterator[str]:
    command = [sys.executable, Path(__file__).with_name("slow_server.py"), folder, str(_LATENCY)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.terminate()
