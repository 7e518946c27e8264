"""What a command is, and the arguments that several take."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rwrl_data.cli.workers import add_workers
from rwrl_data.datasets.dataset import Dataset
from rwrl_data.datasets.opening import open_path
from rwrl_data.datasets.registry import all_formats
from rwrl_data.files.frames.resizing import FITS
from rwrl_data.formats.request import IMAGES, LAST_STEPS, ReadOptions, Request
from rwrl_data.support.workers import checked_workers


class Command(NamedTuple):
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int | None]  # Its name and docstring are the command's.


def command(add_arguments: Callable[[argparse.ArgumentParser], None]) -> Callable[..., Command]:
    return lambda run: Command(add_arguments, run)


def add_path(
    parser: argparse.ArgumentParser, metavar: str = "PATH", format_flag: str = "--format"
) -> None:
    parser.add_argument("path", metavar=metavar, help="a folder, a file, a quoted glob or a URL")
    add_meaning(parser, format_flag)


def add_meaning(parser: argparse.ArgumentParser, format_flag: str = "--format") -> None:
    """The options that say what the files mean."""
    group = parser.add_argument_group("reading")
    names = [kind.name for kind in all_formats()]
    group.add_argument(format_flag, dest="read_as", choices=names, help="default: the files tell")
    group.add_argument("--split", help="which part, where the dataset has several")
    group.add_argument(
        "--rename",
        action="append",
        type=_new_name,
        metavar="OLD=NEW",
        help="a new name for an array, such as dones=terminals; it may be repeated",
    )
    group.add_argument("--time-limit", type=int, metavar="STEPS", help="where no flag marks it")
    group.add_argument(
        "--last-step", choices=LAST_STEPS, default="drop", help="make a step of the last row too"
    )
    group.add_argument(
        "--reward-weights",
        type=numbers,
        metavar="W1,W2,...",
        help="for vector rewards: the reward is the objectives' weighted sum",
    )
    group.add_argument("--keys", nargs="+", metavar="KEY", help="observation leaves to read")
    group.add_argument("--images", choices=IMAGES, help="how frames are held; jpeg needs --cache")
    group.add_argument("--image-size", nargs=2, type=int, metavar=("HEIGHT", "WIDTH"))
    group.add_argument("--image-fit", choices=FITS, default="stretch", help="default: %(default)s")


def add_dataset(parser: argparse.ArgumentParser) -> None:
    add_path(parser)
    add_handling(parser)


def add_handling(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache", metavar="FOLDER", help="keep the packed episodes there")
    parser.add_argument(
        "--allow-missing", action="store_true", help="read what is there if shards are missing"
    )
    parser.add_argument(
        "--skip-damaged", action="store_true", help="leave damaged records out, and count them"
    )
    add_workers(parser)


def read_options(arguments: argparse.Namespace) -> ReadOptions:
    names = ["split", "time_limit", "last_step", "cache", "allow_missing", "skip_damaged"]
    names += ["keys", "images", "image_size", "image_fit", "reward_weights"]
    given = {name: value for name, value in vars(arguments).items() if name in names}
    return ReadOptions(format=arguments.read_as, rename=dict(arguments.rename or ()), **given)


def dataset(arguments: argparse.Namespace, path: str | None = None) -> Dataset:
    def listen(request: Request) -> None:
        request.on_warning = request.skipped.report = print_warning

    options, workers = read_options(arguments), checked_workers(arguments.workers)
    return Dataset(open_path(path or arguments.path, options, listen, workers=workers))


def print_warning(message: str) -> None:
    print(f"rwrl-data: warning: {message}", file=sys.stderr)


def _new_name(text: str) -> tuple[str, str]:
    old, _, new = text.rpartition("=")
    if not old or not new:
        raise argparse.ArgumentTypeError(f"write OLD=NEW, such as dones=terminals, not {text!r}")
    return old, new


def numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"write numbers such as 1,-0.5, not {text!r}") from None


def with_negative_lists_attached(words: Sequence[str]) -> list[str]:
    """`--flag -1,2` as `--flag=-1,2`, since argparse would take `-1,2` for another flag."""
    attached: list[str] = []
    for word in words:
        if re.match(r"-[\d.].*,", word) and attached and re.fullmatch(r"--[\w-]+", attached[-1]):
            attached[-1] += f"={word}"
        else:
            attached.append(word)
    return attached


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))
