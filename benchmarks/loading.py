"""`rd.load`, with both checksums, against reading the same bytes from the page cache."""

from pathlib import Path

import rwrl_data as rd
from benchmarks import data
from benchmarks.measure import calls_per_second, in_fresh_process, report

PEAK = """
import sys, rwrl_data as rd
before = peak()
episodes = rd.load(sys.argv[1])
print((peak() - before) / 1e6, episodes.nbytes / 1e6)
"""


def run(root: Path) -> None:
    folder = data.walker_folder(root)
    paths = sorted(folder.iterdir())
    rates = calls_per_second(
        {
            "load": lambda: rd.load(folder),
            "kept": lambda: [path.read_bytes() for path in paths],
            "dropped": lambda: sum(len(path.read_bytes()) for path in paths),
        },
        seconds=1,
    )
    seconds = {name: 1 / rate for name, rate in rates.items()}
    report(
        "`rd.load`",
        seconds["load"],
        "reading the bytes into memory",
        seconds["kept"],
        "s",
        at_most=6,
    )
    report("`rd.load`", seconds["load"], "reading and dropping them", seconds["dropped"], "s")
    peak, held = in_fresh_process(PEAK, folder)
    report("`rd.load`, peak memory", peak, "the data", held, "MB", at_most=1.3)
