"""The largest published set's size, 20,000 humanoid episodes in 769 shards, and a tenth of it.

Each run is a fresh process with at most 256 file descriptors.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import rwrl_data as rd
from benchmarks import data
from benchmarks.measure import BATCH_SIZE, calls_per_second, in_fresh_process, report, report_copies

EPOCH = """
import glob, itertools, resource, sys, time
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import rwrl_data as rd
path = sys.argv[1]
{setup}
before, began = peak(), time.perf_counter()
batches = iter({batches})
next(batches)
first = time.perf_counter()
count = sum(1 for _ in batches)
ended = time.perf_counter()
print(first - began, ended - began, count / (ended - first + 1e-9), (peak() - before) / 1e6)
"""
TENSORFLOW = "import tensorflow as tf; tf.constant(1) + 1"
PLAIN = "from benchmarks.plain_loader import plain_loader"


def epoch(folder: Path, batches: str, setup: str = "") -> list[float]:
    for path in folder.iterdir():  # The page cache may have dropped them.
        path.read_bytes()
    return in_fresh_process(EPOCH.format(setup=setup, batches=batches), folder)


def medians(runs: dict[Any, tuple[Path, str, str]]) -> dict[Any, dict[str, float]]:
    """Over three rounds, in which the runs take turns."""
    found = np.median([[epoch(*run) for run in runs.values()] for _ in range(3)], axis=0)
    figures = ("first", "seconds", "batches", "memory")
    return {key: dict(zip(figures, x, strict=True)) for key, x in zip(runs, found, strict=True)}


def run(root: Path) -> None:
    tenth, full = data.humanoid_folder(root, 2000, 77), data.humanoid_folder(root, 20_000, 769)
    ways = {
        "`rd.load`": ("[rd.load(path)]", ""),
        "`rd.tf_dataset`": (f"rd.tf_dataset(path, {BATCH_SIZE}, flat=True, epochs=1)", TENSORFLOW),
        "`rd.stream`": (f"rd.stream(path, {BATCH_SIZE}, memory='1GB', flat=True, epochs=1)", ""),
    }
    runs = {(name, folder): (folder, *ways[name]) for name in ways for folder in (tenth, full)}
    plain_batches = f"plain_loader(sorted(glob.glob(path + '/*')), {BATCH_SIZE}).take(200)"
    measured = medians({**runs, "plain": (full, plain_batches, PLAIN)})
    found = {name: (measured[name, tenth], measured[name, full]) for name in ways}
    for name, (small, large) in found.items():
        report(f"{name}, one pass", large["seconds"], "a tenth", small["seconds"], "s", at_most=10)
        if name != "`rd.load`":
            report(f"{name}, peak memory", large["memory"], "a tenth", small["memory"], "MB")
    stream, load = found["`rd.stream`"][1], found["`rd.load`"][1]
    report("`rd.stream`, peak memory", stream["memory"], "its budget", 1000, "MB", at_most=1)
    report(
        "`rd.stream`, first batch", stream["first"], "`rd.load`", load["seconds"], "s", at_most=0.1
    )
    rates = (BATCH_SIZE * x["batches"] for x in (stream, measured["plain"]))
    report("`rd.stream`, flat", next(rates), "the plain loader", next(rates), at_least=250)
    batch = next(rd.stream(tenth, BATCH_SIZE, flat=True))
    report_copies({"`rd.stream`, flat": (BATCH_SIZE * stream["batches"], batch)})
    start_up(tenth)


def start_up(folder: Path) -> None:
    shard = str(min(folder.iterdir()))
    commands = {
        "`rwrl-data --help`": ["-m", "rwrl_data", "--help"],
        "Import, load a shard, first NumPy batch": [
            "-c",
            f"import rwrl_data as rd; next(rd.batches(rd.transitions(rd.load({shard!r})), 256))",
        ],
        "importing TensorFlow": ["-c", "import tensorflow"],
    }
    rates = calls_per_second(
        {
            name: lambda line=line: subprocess.run(
                [sys.executable, *line], capture_output=True, check=True
            )
            for name, line in commands.items()
        },
        seconds=0,
        rounds=3,
    )
    *ours, theirs = commands
    for name in ours:
        report(name, 1 / rates[name], theirs, 1 / rates[theirs], "s", at_most=0.5)
