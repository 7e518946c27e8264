"""Batches from views in memory, against peers."""

from pathlib import Path

import numpy as np

import rwrl_data as rd
from benchmarks import data, peers
from benchmarks.measure import (
    BATCH_SIZE,
    in_fresh_process,
    report,
    report_copies,
    samples_per_second,
)

PLAIN_RATE = f"""
import glob, sys
from benchmarks.measure import samples_per_second
from benchmarks.plain_loader import plain_loader
batches = iter(plain_loader(sorted(glob.glob(sys.argv[1] + '/*')), {BATCH_SIZE}))
print(samples_per_second({{"plain": batches.__next__}}, seconds=3, rounds=3)["plain"])
"""
SAMPLE, N_STEP = "`view.sample(256)`, flat", "`view.sample(256)`, `n_step=5`"
FLAT, NESTED, LEAVES = "`rd.batches`, flat", "`rd.batches`, nested", "NumPy, leaf by leaf"


def run(root: Path) -> None:
    folder = data.walker_folder(root)
    episodes, [plain] = rd.load(folder), in_fresh_process(PLAIN_RATE, folder)
    nested, flat = rd.transitions(episodes), rd.transitions(episodes, flat=True)
    five_steps = rd.transitions(episodes, flat=True, n_step=5)
    table, rng = nested[:], np.random.default_rng(0)

    def leaf_by_leaf() -> rd.Transition:
        picks = rng.integers(len(table.reward), size=BATCH_SIZE)
        return rd.Transition(
            {key: x[picks] for key, x in table.observation.items()},
            table.action[picks],
            table.reward[picks],
            table.discount[picks],
            {key: x[picks] for key, x in table.next_observation.items()},
        )

    others = peers.samplers(flat[:])
    ours = {
        SAMPLE: lambda: flat.sample(BATCH_SIZE),
        N_STEP: lambda: five_steps.sample(BATCH_SIZE),
        FLAT: rd.batches(flat, BATCH_SIZE).__next__,
        NESTED: rd.batches(nested, BATCH_SIZE).__next__,
    }
    rates = samples_per_second({**ours, **others, LEAVES: leaf_by_leaf}, seconds=0.7, rounds=7)
    peers.report_against(SAMPLE, rates[SAMPLE], {name: rates[name] for name in others}, 2)
    report(N_STEP, rates[N_STEP], "one step", rates[SAMPLE], at_least=0.5)
    fastest = max(others, key=rates.__getitem__)
    report(FLAT, rates[FLAT], fastest, rates[fastest], at_least=4)
    report(FLAT, rates[FLAT], "the plain loader", plain, at_least=1500)
    report(NESTED, rates[NESTED], LEAVES, rates[LEAVES], at_least=12)
    report_copies({name: (rates[name], ours[name]()) for name in (SAMPLE, FLAT, NESTED)})
