"""Chunks with a camera: against tf.data as Octo uses it, LeRobot, and the bare decoders."""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import rwrl_data as rd
from benchmarks import camera_data
from benchmarks.measure import report

_WAYS = Path(__file__).with_name("camera_ways.py")
LEROBOT_PYTHON = Path(__file__).resolve().parents[1] / ".venv-lerobot/bin/python"
_ROUNDS, _TURN_SECONDS, _OPENINGS = 15, 1.0, 5
JPEG, VIDEO = {"batch_size": 128, "horizon": 16}, {"batch_size": 16, "horizon": 50}
ENCODED = {"images": "encoded", **JPEG}


class Way:
    """A process of camera_ways.py. `first` is the seconds from opening to the first batch."""

    def __init__(self, way: str, path: Path, **options: object) -> None:
        python = LEROBOT_PYTHON if way == "lerobot" else sys.executable
        self.files = Path(str(options.get("cache", path)))
        self.warm_files()
        self._process = subprocess.Popen(
            [python, _WAYS, way, path, json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(path.parent / "hub")},
        )
        self.first, self.held = self._answer()
        self.rates: list[float] = []

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def warm_files(self) -> None:
        """Brings them into the page cache, which a virtual machine may empty at any time."""
        buffer = bytearray(2**24)
        for path in filter(Path.is_file, self.files.rglob("*")):
            with open(path, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def take_turn(self) -> None:
        os.killpg(self._process.pid, signal.SIGCONT)
        print(_TURN_SECONDS, file=self._process.stdin, flush=True)
        rate, self.peak = self._answer()
        self.rates.append(rate)

    def close(self) -> None:
        os.killpg(self._process.pid, signal.SIGCONT)
        self._process.communicate()

    def _answer(self) -> list[float]:
        answer = json.loads(self._process.stdout.readline())
        os.killpg(self._process.pid, signal.SIGSTOP)  # Or it would read ahead in the others' turns.
        return answer


def in_turns(*ways: Way, rounds: int = _ROUNDS) -> tuple[Way, ...]:
    for _ in range(rounds):
        for way in {x.files: x for x in ways}.values():
            way.warm_files()
        for way in ways:
            way.take_turn()
    for way in ways:
        way.close()
    return ways


def run(root: Path) -> None:
    rlds_with_jpeg(root)
    lerobot_with_av1(root)
    lerobot_from_caches(root)
    ten_times(root, "JPEG in RLDS", camera_data.rlds_folder, ENCODED)
    ten_times(root, "AV1 in LeRobot", camera_data.lerobot_folder, VIDEO)


def our_ways(path: Path, **options: object) -> tuple[Way, Way, Way]:
    """As users call it, on one thread, and the bare decoder."""
    return (
        Way("ours", path, **options),
        Way("ours", path, threads=1, **options),
        Way("bare", path, **options),
    )


def report_limits(name: str, ours: Way, single: Way, bare: Way, decoder: str) -> None:
    report(name, ours.rate, f"{decoder} alone, on two threads", bare.rate, at_least=0.85)
    report(name, ours.rate, "`threads=1`", single.rate, at_least=1.8)


def rlds_with_jpeg(root: Path) -> None:
    path, name, theirs = (
        camera_data.rlds_folder(root),
        "`rd.chunks` of JPEG in RLDS",
        "tf.data as in Octo",
    )
    ours, single, bare, in_tf, octo = in_turns(
        *our_ways(path, **ENCODED),
        Way("ours", path, to_tf=True, **ENCODED),
        Way("octo", path, **JPEG),
    )
    report(name, ours.rate, theirs, octo.rate, at_least=1.6)
    report(f"{name}, through `to_tf`", in_tf.rate, theirs, octo.rate, at_least=1.4)
    report_limits(name, ours, single, bare, "simplejpeg")
    report(f"{name}: peak memory", ours.peak / 1e6, theirs, octo.peak / 1e6, "MB", at_most=0.167)
    report(f"{name}: to the first batch", ours.first, theirs, octo.first, "s", at_most=1)


def lerobot_with_av1(root: Path) -> None:
    path, name = camera_data.lerobot_folder(root), "`rd.chunks` of AV1 in LeRobot"
    Way("lerobot", path, **VIDEO).close()  # Its first opening writes a cache of the rows.
    ours, single, bare, theirs, small, resized = in_turns(
        *our_ways(path, **VIDEO),
        Way("lerobot", path, **VIDEO),
        Way("ours", path, image_size=(224, 224), **VIDEO),
        Way("lerobot", path, size=(224, 224), **VIDEO),
    )
    report(name, ours.rate, "`LeRobotDataset`", theirs.rate, at_least=1.6)
    report(f"{name}, at 224×224", small.rate, "`LeRobotDataset` with its resize", resized.rate)
    report_limits(name, ours, single, bare, "PyAV")
    firsts = [
        [in_turns(Way(x, path, **VIDEO), rounds=0)[0].first for x in ("ours", "lerobot")]
        for _ in range(_OPENINGS)
    ]
    first, their_first = map(statistics.median, zip(*firsts, strict=True))
    report(f"{name}: to the first batch", first, "`LeRobotDataset`", their_first, "s", at_most=1)


def lerobot_from_caches(root: Path) -> None:
    path, peer = camera_data.lerobot_folder(root), "`LeRobotDataset` with its resize"
    for images, kind, decoder, target in (
        ("jpeg", "JPEG", "simplejpeg", 20),
        ("decoded", "raw", "`np.take`", 100),
    ):
        reading = {"cache": str(root / f"{kind}_cache"), "images": images, "image_size": (224, 224)}
        name = f"`rd.chunks` of LeRobot at 224×224, from a {kind} cache"
        rd.load(path, **reading)
        ours, single, bare, theirs = in_turns(
            *our_ways(path, **reading, **VIDEO), Way("lerobot", path, size=(224, 224), **VIDEO)
        )
        report(name, ours.rate, peer, theirs.rate, at_least=target)
        report_limits(name, ours, single, bare, decoder)
        report(f"{name}: to the first batch", ours.first, "the target", 1, "s", at_most=1)


def ten_times(root: Path, name: str, folder_of, options: dict) -> None:
    small, large = folder_of(root), folder_of(root, 10)
    reading = {key: value for key, value in options.items() if key == "images"}
    few, many = (rd.load(path, **reading) for path in (small, large))
    frames = many.lengths.sum() - few.lengths.sum()
    held = [
        in_turns(Way("ours", x, threads=0, **options), rounds=0)[0].held for x in (small, large)
    ]
    once, tenfold = in_turns(Way("ours", small, **options), Way("ours", large, **options))
    name = f"{name}, ten times the episodes"
    report(name, tenfold.rate, "the set itself", once.rate, at_least=0.95)
    more = (held[1] - held[0]) / frames - many.layout.row_bytes
    report(f"{name}: memory a frame, beside its row", more, "the target", 64, "bytes", at_most=1)
    shutil.rmtree(large)
