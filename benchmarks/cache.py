"""The cache, on the largest published set's size."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import rwrl_data as rd
from benchmarks import data
from benchmarks.measure import BATCH_SIZE, in_fresh_process, report, samples_per_second

FIRST_SAMPLE = f"""
import sys, time
import rwrl_data as rd
before, began = peak(), time.perf_counter()
episodes = rd.load(sys.argv[1], cache=sys.argv[2] or None)
loaded = time.perf_counter()
held = peak()
rd.transitions(episodes, flat=True).sample({BATCH_SIZE})
print(loaded - began, time.perf_counter() - began, (held - before) / 1e6)
"""
# Shared pages are divided among the processes alive, so all wait before each reading.
ONE_OF_SEVERAL = """
import sys
import rwrl_data as rd
def proportional_set():
    print(flush=True), input()
    print(int(open("/proc/self/smaps_rollup").read().split("Pss:")[1].split()[0]), flush=True)
    input()
proportional_set()
loader = rd.batches(rd.transitions(rd.load(sys.argv[1], cache=sys.argv[2]), flat=True), 4096)
for _ in range(int(sys.argv[3]) // 4096):
    next(loader)
proportional_set()
"""


def run(root: Path) -> None:
    folder, cache = data.humanoid_folder(root, 20_000, 769), root / "cache"
    shutil.rmtree(cache, ignore_errors=True)
    for path in folder.iterdir():  # The page cache may have dropped them.
        path.read_bytes()
    load = np.median([in_fresh_process(FIRST_SAMPLE, folder, "")[0] for _ in range(3)])
    writing, _, memory = in_fresh_process(FIRST_SAMPLE, folder, cache)
    opening = np.median([in_fresh_process(FIRST_SAMPLE, folder, cache)[1] for _ in range(3)])
    size = sum(path.stat().st_size for path in cache.glob("*/slab*")) / 1e6
    report("Opening a cache, and a first `sample`", opening, "`rd.load`", load, "s", at_most=0.02)
    report("The first opening, which writes it", writing, "`rd.load`", load, "s")
    report("The first opening, peak memory", memory, "the data", size, "MB")
    together = shared_memory(folder, cache)
    report("Four processes that each read an epoch", together, "the data", size, "MB", at_most=1.2)
    draws(folder, cache)
    shutil.rmtree(cache)


def shared_memory(folder: Path, cache: Path) -> float:
    """The sum of their proportional set sizes above their imports, in MB."""
    transitions = rd.load(folder, cache=cache).num_transitions
    command = [sys.executable, "-c", ONE_OF_SEVERAL, folder, cache, str(transitions)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen(command, **pipes) for _ in range(4)]

    def next_lines() -> list[str]:
        lines = [child.stdout.readline() for child in children]
        for child in children:
            print(file=child.stdin, flush=True)
        return lines

    _, before, _, after = (next_lines() for _ in range(4))
    for child in children:
        child.wait()
    return (sum(map(int, after)) - sum(map(int, before))) * 1024 / 1e6


def draws(folder: Path, cache: Path) -> None:
    mapped, held = (rd.transitions(rd.load(folder, cache=x), flat=True) for x in (cache, None))
    for view in (mapped, held):
        for _ in rd.batches(view, 4096, epochs=1, shuffle=False):  # It warms the pages.
            pass
    rng = np.random.default_rng(0)
    rates = samples_per_second(
        {
            "cache": lambda: mapped.sample(BATCH_SIZE, rng=rng),
            "heap": lambda: held.sample(BATCH_SIZE, rng=rng),
        }
    )
    report("`view.sample(256)`, flat", rates["cache"], "the heap", rates["heap"], at_least=0.7)
    loaders = {"cache": rd.batches(mapped, BATCH_SIZE), "heap": rd.batches(held, BATCH_SIZE)}
    rates = samples_per_second({name: x.__next__ for name, x in loaders.items()})
    report("`rd.batches`, flat", rates["cache"], "the heap", rates["heap"], at_least=0.7)
