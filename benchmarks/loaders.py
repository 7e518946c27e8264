"""Batches through tf.data and NumPy, against the plain loader and against peers."""

import itertools
from pathlib import Path

import numpy as np
import tensorflow as tf

import rwrl_data as rd
from benchmarks import data, peers
from benchmarks.measure import BATCH_SIZE, in_fresh_process, report, samples_per_second
from benchmarks.plain_loader import plain_loader
from rwrl_data import rwrl

NAMES = ("easy", "walker", "walk", "hard")
PLAIN = "the plain loader"

FIRST_BATCH = """
import glob, sys, time, tensorflow as tf
tf.constant(1) + 1
began = time.perf_counter()
{}
next(iter(dataset))
print(time.perf_counter() - began)
"""


def run(root: Path) -> None:
    folder = data.walker_folder(root)
    first_batch(root, folder)
    plain = tensorflow_paths(root, folder)
    numpy_path(rd.load(folder), plain)


def first_batch(root: Path, folder: Path) -> None:
    plain = "from benchmarks.plain_loader import plain_loader as make\n"
    plain += f"dataset = make(sorted(glob.glob(sys.argv[2] + '/*')), {BATCH_SIZE})"
    ours = "from rwrl_data import rwrl\n"
    ours += f"dataset = rwrl.dataset(sys.argv[1], *{NAMES}).batch({BATCH_SIZE})"
    waits = [
        [in_fresh_process(FIRST_BATCH.format(code), root, folder)[0] for code in (ours, plain)]
        for _ in range(3)
    ]
    wait, plain_wait = np.median(waits, axis=0)
    report("`rwrl.dataset`, first batch", wait, PLAIN, plain_wait, "s", at_most=0.2)


def tensorflow_paths(root: Path, folder: Path) -> float:
    drop_in = rwrl.dataset(root, *NAMES, seed=0)
    datasets = {
        PLAIN: plain_loader(sorted(map(str, folder.iterdir())), BATCH_SIZE),
        "`rwrl.dataset(...).batch(256)`": drop_in.batch(BATCH_SIZE),
        "`rwrl.dataset`, through single samples": tf.data.Dataset.batch(drop_in, BATCH_SIZE),
        "`rd.tf_dataset`, nested": rd.tf_dataset(folder, BATCH_SIZE),
        "`rd.tf_dataset`, flat": rd.tf_dataset(folder, BATCH_SIZE, flat=True),
    }
    iterators = {name: iter(dataset) for name, dataset in datasets.items()}
    rates = samples_per_second({n: x.__next__ for n, x in iterators.items()}, seconds=3, rounds=3)
    for name, target in zip(list(rates)[1:], (15, None, 50, 100), strict=True):
        report(name, rates[name], PLAIN, rates[PLAIN], at_least=target)

    def distinct(name: str, batches: int) -> float:
        samples = itertools.islice(iterators[name], batches)
        return float(np.mean([len(np.unique(sample.data[1][:, 0])) for sample in samples]))

    baseline = distinct(PLAIN, 300)
    for name, label in [(list(rates)[1], "`rwrl.dataset`"), (list(rates)[4], "`rd.tf_dataset`")]:
        report(
            f"{label}, episodes in a batch", distinct(name, 7800), PLAIN, baseline, "", at_least=1
        )
    return rates[PLAIN]


def numpy_path(episodes: rd.Episodes, plain: float) -> None:
    nested, flat = rd.transitions(episodes), rd.transitions(episodes, flat=True)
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
    ours = {"flat": rd.batches(flat, BATCH_SIZE), "nested": rd.batches(nested, BATCH_SIZE)}
    functions = {name: iterator.__next__ for name, iterator in ours.items()}
    rates = samples_per_second({**functions, **others, "leaves": leaf_by_leaf}, seconds=1)
    fastest = max(others, key=rates.__getitem__)
    report("`rd.batches`, flat", rates["flat"], PLAIN, plain, at_least=1000)
    for name in others:
        report(
            "`rd.batches`, flat",
            rates["flat"],
            name,
            rates[name],
            at_least=5 if name == fastest else None,
        )
    report(
        "`rd.batches`, nested", rates["nested"], "NumPy, leaf by leaf", rates["leaves"], at_least=4
    )
