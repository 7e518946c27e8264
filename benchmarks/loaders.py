"""Batches through tf.data, in pipelines as users write them, against the plain loader."""

import itertools
from pathlib import Path

import numpy as np
import tensorflow as tf

import rwrl_data as rd
from benchmarks import data
from benchmarks.measure import (
    BATCH_SIZE,
    in_fresh_process,
    report,
    report_copies,
    samples_per_second,
)
from benchmarks.plain_loader import flatten_observations, plain_loader
from rwrl_data import rwrl

NAMES = ("easy", "walker", "walk", "hard")
PLAIN, PLAIN_MAP = "the plain loader", "the plain loader with that `map`"
BATCH, MAP = "`rwrl.dataset(...).batch(256)`", "`rwrl.dataset(...).map(flatten).batch(256)`"
NESTED, FLAT = "`rd.tf_dataset`, nested", "`rd.tf_dataset`, flat"

FIRST_BATCH = """
import glob, sys, time, tensorflow as tf
from benchmarks.plain_loader import flatten_observations, plain_loader
tf.constant(1) + 1
began = time.perf_counter()
{}
next(iter(dataset))
print(time.perf_counter() - began)
"""


def run(root: Path) -> None:
    folder = data.walker_folder(root)
    first_batches(root, folder)
    rates(root, folder)
    iteration(folder)


def first_batches(root: Path, folder: Path) -> None:
    ours = f"from rwrl_data import rwrl\ndataset = rwrl.dataset(sys.argv[1], *{NAMES})"
    plain = f"dataset = plain_loader(sorted(glob.glob(sys.argv[2] + '/*')), {BATCH_SIZE}"
    cases = {
        (BATCH, PLAIN): (f"{ours}.batch({BATCH_SIZE})", f"{plain})"),
        (MAP, PLAIN_MAP): (
            f"{ours}.map(flatten_observations).batch({BATCH_SIZE})",
            f"{plain}, function=flatten_observations)",
        ),
    }
    for (name, baseline), programs in cases.items():
        waits = [
            [in_fresh_process(FIRST_BATCH.format(code), root, folder)[0] for code in programs]
            for _ in range(3)
        ]
        wait, plain_wait = np.median(waits, axis=0)
        report(f"{name}, first batch", wait, baseline, plain_wait, "s", at_most=0.2)


def rates(root: Path, folder: Path) -> None:
    paths, drop_in = sorted(map(str, folder.iterdir())), rwrl.dataset(root, *NAMES, seed=0)

    def with_noise(sample: tuple) -> tuple:
        data = flatten_observations(sample).data
        return sample._replace(data=(data[0] + tf.random.normal(data[0].shape), *data[1:]))

    filtered = drop_in.filter(lambda sample: sample.data[2][0] > 0.1).map(flatten_observations)
    ours = {
        MAP: (drop_in.map(flatten_observations).batch(BATCH_SIZE), PLAIN_MAP, 60),
        "The same behind a `filter`": (filtered.batch(BATCH_SIZE), PLAIN_MAP, None),
        "The same with noise, which is TensorFlow's way": (
            drop_in.map(with_noise).batch(BATCH_SIZE),
            PLAIN_MAP,
            None,
        ),
        BATCH: (drop_in.batch(BATCH_SIZE), PLAIN, 15),
        "`rwrl.dataset`, through single samples": (
            tf.data.Dataset.batch(drop_in, BATCH_SIZE),
            PLAIN,
            None,
        ),
        NESTED: (rd.tf_dataset(folder, BATCH_SIZE), PLAIN, 50),
        FLAT: (rd.tf_dataset(folder, BATCH_SIZE, flat=True), PLAIN, 100),
    }
    iterators = {
        PLAIN: iter(plain_loader(paths, BATCH_SIZE)),
        PLAIN_MAP: iter(plain_loader(paths, BATCH_SIZE, function=flatten_observations)),
        **{name: iter(dataset) for name, (dataset, *_) in ours.items()},
    }
    found = samples_per_second({n: x.__next__ for n, x in iterators.items()}, seconds=3, rounds=3)
    for name, (_, baseline, target) in ours.items():
        report(name, found[name], baseline, found[baseline], at_least=target)
    report_copies({name: (found[name], next(iterators[name])) for name in (MAP, NESTED, FLAT)})

    def distinct(name: str, batches: int) -> float:
        samples = itertools.islice(iterators[name], batches)
        return float(np.mean([len(np.unique(sample.data[1][:, 0])) for sample in samples]))

    baseline = distinct(PLAIN, 300)
    for name, label in [(BATCH, "`rwrl.dataset`"), (FLAT, "`rd.tf_dataset`")]:
        mixed = distinct(name, 7800)
        report(f"{label}, episodes in a batch", mixed, PLAIN, baseline, "", at_least=1)


def iteration(folder: Path) -> None:
    """Our iterator leans on TensorFlow's class. The last row shows what that buys."""
    dataset = rd.tf_dataset(folder, BATCH_SIZE, flat=True)
    prefetched = dataset.prefetch(tf.data.AUTOTUNE)
    captured, steps = iter(prefetched), 20

    @tf.function
    def train() -> tf.Tensor:
        return tf.add_n([tf.reduce_sum(next(captured).data.reward) for _ in range(steps)])

    ways = {
        "bare": iter(dataset).__next__,
        "Python": iter(prefetched).__next__,
        "function": train,
        "own": iter(tf.data.Dataset.prefetch(dataset, tf.data.AUTOTUNE)).__next__,
    }
    found = samples_per_second(ways, seconds=2, rounds=3)
    report(f"{FLAT}, `.prefetch`, from Python", found["Python"], "without it", found["bare"])
    in_function = found["function"] * steps
    report(f"{FLAT}, `.prefetch`, in a `tf.function`", in_function, "from Python", found["Python"])
    report("Our eager iterator", found["Python"], "TensorFlow's own", found["own"], at_least=1.1)
