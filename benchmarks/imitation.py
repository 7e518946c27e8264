"""Imitation learning: the frameworks' loaders, mixtures, the example, readers and converting."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import simplejpeg
import tree

import rwrl_data as rd
from benchmarks import camera_data, robot_readers
from benchmarks.measure import report
from benchmarks.pixels import LEROBOT_PYTHON

_BATCH_SIZE, _TURN_SECONDS, _ROUNDS, _CONVERTED_EPISODES = 96, 1.5, 9, 40
_HERE = Path(__file__).resolve().parent


def run(root: Path) -> None:
    warnings.simplefilter("ignore", rd.DataWarning)
    loaders(root)
    example(root)
    converting(root)
    robot_readers.run(root)


def rates_in_turns(loaders: dict[str, rd.Loader]) -> dict[str, float]:
    """Samples a second. A loader is closed after its turn, so that it reads ahead in no other's."""
    found: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(_ROUNDS):
        for name, loader in loaders.items():
            with loader:
                for _ in range(4):
                    next(loader)
                began, count = time.perf_counter(), 0
                while time.perf_counter() - began < _TURN_SECONDS:
                    next(loader)
                    count += _BATCH_SIZE
                found[name].append(count / (time.perf_counter() - began))
    return {name: statistics.median(rates) for name, rates in found.items()}


def loaders(root: Path) -> None:
    rlds = rd.load(camera_data.rlds_folder(root), images="encoded", keys="image")
    if not (shards := root / "jpeg_shards").exists():
        rd.save(rlds[:200], shards)
    sets = [rlds, rd.load(shards), rd.load(aloha_folder(root, rlds), keys="images")]
    views = [
        rd.chunks(x, 16).map(lambda b: b._replace(observation=tree.flatten(b.observation)[0]))
        for x in sets
    ]
    rates = rates_in_turns(
        {
            **{str(number): rd.batches(view, _BATCH_SIZE) for number, view in enumerate(views)},
            "to_torch": rd.batches(views[0], _BATCH_SIZE).to_torch(),
            "to_jax": rd.batches(views[0], _BATCH_SIZE).to_jax(),
            "mixture": rd.mix(views, [1, 1, 1], _BATCH_SIZE),
        }
    )
    for name in ("to_torch", "to_jax"):
        report(f"`loader.{name}()`", rates[name], "the NumPy loader", rates["0"], at_least=0.9)
    own = statistics.harmonic_mean(rates[str(number)] for number in range(3))
    name = "`rd.mix` of RLDS, shards and ALOHA"
    report(name, rates["mixture"], "their own rates, weighted", own, at_least=0.9)


def aloha_folder(root: Path, source: rd.Episodes) -> Path:
    if not (folder := root / "jpeg_aloha").exists():
        folder.mkdir()
        for number, episode in enumerate(source[:100]):
            frames = episode.observation["image"][:-1]
            pictures = [simplejpeg.encode_jpeg(x, 95, "BGR", "420") for x in frames]
            size = max(map(len, pictures))
            rows = np.stack([np.frombuffer(x.ljust(size, b"\0"), np.uint8) for x in pictures])
            with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
                file.attrs["compress"] = True
                file["action"] = file["observations/qpos"] = episode.action
                file.create_dataset("observations/images/top", data=rows, chunks=(1, size))
    return folder


def example(root: Path) -> None:
    shutil.rmtree(folder := root / "imitation", ignore_errors=True)
    paths = camera_data.real_arm(), small_rlds(root)
    command = [sys.executable, _HERE.parent / "examples/imitation.py", *paths, "--folder", folder]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    share = float(re.findall(r"waited for data ([\d.]+)%", output)[-1])
    report("`examples/imitation.py` waits for data", share, "all its time", 100, "%", at_most=0.05)


def small_rlds(root: Path) -> Path:
    if not (folder := root / "jpeg_small/1.0.0").exists():
        whole = rd.open_dataset(camera_data.rlds_folder(root), images="encoded")
        rd.save(whole[:_CONVERTED_EPISODES], folder, format="rlds")
    return folder


def converting(root: Path) -> None:
    source, target = small_rlds(root), root / "converted"
    steps = rd.chunks(rd.load(source), 1)[:]
    for name, rows in {**steps.observation, "action": steps.action[:, 0]}.items():
        np.save(root / f"{name}.npy", rows)

    def ours() -> float:
        began = time.perf_counter()
        rd.save(rd.open_dataset(source), target, format="lerobot", fps=10)
        return time.perf_counter() - began

    def theirs(mode: str) -> Callable[[], float]:
        command: list[Any] = [LEROBOT_PYTHON, _HERE / "lerobot_writer.py", root, target, mode]
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(root / "hub")}
        options = {"capture_output": True, "text": True, "check": True, "env": environment}
        return lambda: float(subprocess.run(command, **options).stdout.split()[-1])

    ways = {"ours": ours, "by default": theirs("default"), "streaming": theirs("streaming")}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(3):
        for name, way in ways.items():
            shutil.rmtree(target, ignore_errors=True)
            seconds[name].append(way())
    own, *others = (len(steps.mask) / statistics.median(x) for x in seconds.values())
    for name, rate in zip(list(ways)[1:], others, strict=True):
        report("JPEG RLDS to LeRobot", own, f"LeRobot's writer, {name}", rate, at_least=1.5)
