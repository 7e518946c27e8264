"""Write one HTML page of a dataset's returns, lengths, distributions and trajectories.

Given several datasets, it compares them.
"""

import argparse
from pathlib import Path

from rwrl_data.cli import options
from rwrl_data.datasets.dataset import reader_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser)
    parser.add_argument("others", nargs="*", metavar="PATH", help="more datasets, to compare")
    parser.add_argument(
        "--output", metavar="FILE", type=Path, default="report.html", help="default: %(default)s"
    )


def run(arguments: argparse.Namespace) -> None:
    from rwrl_data.workflows.report.page import write_report

    paths = [arguments.path, *arguments.others]
    write_report({x: reader_of(options.dataset(arguments, x)) for x in paths}, arguments.output)
    print(arguments.output.expanduser().resolve())
