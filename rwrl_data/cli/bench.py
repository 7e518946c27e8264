"""Measure how fast this machine reads a dataset."""

import argparse

from rwrl_data.cli import options
from rwrl_data.store.kernel import IN_USE, compiled
from rwrl_data.workflows.timing import time_dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser)
    parser.add_argument("--batch-size", type=int, default=256, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=2, help="for each way; default: 2")
    parser.add_argument("--no-tensorflow", action="store_true", help="time the NumPy path alone")
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    timings = time_dataset(
        options.dataset(arguments),
        batch_size=arguments.batch_size,
        seconds=arguments.seconds,
        tensorflow=not arguments.no_tensorflow,
    )
    if arguments.json:
        options.print_json([{**timing._asdict(), "kernel": bool(compiled)} for timing in timings])
        return
    print(f"The NumPy path runs on the {IN_USE}.")
    for way, wait, rate in timings:
        print(f"{way:<22}{rate:>13,.0f} transitions/s, the first after {wait:.2f} s", flush=True)
