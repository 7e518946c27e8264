"""Acme's D4PG learner and Reverb's two modes. This section runs on the `acme` stack."""

import subprocess
import sys
import tempfile
from pathlib import Path

import acme
import tensorflow as tf

import rwrl_data as rd
from benchmarks import data
from benchmarks.measure import BATCH_SIZE, calls_per_second, report, samples_per_second
from examples.acme_d4pg import make_learner


def run(root: Path) -> None:
    d4pg(data.walker_folder(root))
    reverb_modes()


def d4pg(folder: Path) -> None:
    spec = acme.make_environment_spec(rd.environment_for(folder))
    ours = rd.tf_dataset(folder, BATCH_SIZE)
    sources = {"ours": ours, "cached": tf.data.Dataset.from_tensors(next(iter(ours))).repeat()}
    steps = {name: make_learner(spec, iter(source))[0].step for name, source in sources.items()}
    rates = calls_per_second(steps, seconds=1.5, rounds=7)
    report(
        "D4PG steps on `rd.tf_dataset`",
        rates["ours"],
        "one cached batch",
        rates["cached"],
        at_least=0.9,
    )


def reverb_modes() -> None:
    rates = {}
    with tempfile.TemporaryDirectory() as folder:
        rd.save(data.walker(20), folder)
        for name, mode in {"items": [], "batches": ["--batch-size", str(BATCH_SIZE)]}.items():
            command = [sys.executable, "-m", "rwrl_data", "serve", folder, "--flat", *mode]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            with subprocess.Popen(command, text=True, **pipes) as server:
                try:
                    samples = iter(
                        rd.reverb_dataset(server.stdout.readline().split()[-1], BATCH_SIZE)
                    )
                    rates |= samples_per_second({name: samples.__next__}, seconds=1.5)
                    del samples
                finally:
                    server.terminate()
    report(
        "Reverb, batches as items, flat",
        rates["batches"],
        "one item a transition",
        rates["items"],
        at_least=5,
    )
