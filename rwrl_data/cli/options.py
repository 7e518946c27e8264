"""Arguments that several commands take."""

import argparse
import json
import sys
from typing import Any

from rwrl_data.formats.dataset import Dataset
from rwrl_data.formats.opening import open_dataset
from rwrl_data.formats.skipping import Skipped


def add_path(parser: argparse.ArgumentParser, metavar: str = "PATH") -> None:
    parser.add_argument("path", metavar=metavar, help="a folder, a file, a quoted glob or a URL")
    parser.add_argument("--split", help="which set of shards, where the folder holds several")


def add_dataset(parser: argparse.ArgumentParser, metavar: str = "PATH") -> None:
    add_path(parser, metavar)
    parser.add_argument(
        "--allow-missing", action="store_true", help="read what is there if shards are missing"
    )
    parser.add_argument(
        "--skip-damaged", action="store_true", help="leave damaged records out, and count them"
    )


def dataset(arguments: argparse.Namespace) -> Dataset:
    skipped = Skipped(lambda line: print(f"rwrl-data: warning: {line}", file=sys.stderr))
    return open_dataset(
        arguments.path,
        split=arguments.split,
        allow_missing=arguments.allow_missing,
        on_fault=skipped if arguments.skip_damaged else None,
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))
