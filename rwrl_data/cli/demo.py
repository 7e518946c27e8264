"""Record cartpole episodes, learn a policy from them, and score it."""

import argparse
import functools
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", metavar="FOLDER", type=Path, default="rwrl_demo", help="default: %(default)s"
    )
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    from rwrl_data.workflows.demo.steps import demo

    demo(arguments.output.expanduser(), arguments.seed, functools.partial(print, flush=True))
