"""The command that fetches the published datasets."""

import argparse
import sys
from collections.abc import Sequence

from rwrl_data.cli.options import command
from rwrl_data.formats.rwrl.published import LEVELS
from rwrl_data.support.errors import counted
from rwrl_data.workflows.download import fetching
from rwrl_data.workflows.download.published_sets import PublishedSet, list_sets


def _download_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "root", metavar="ROOT", nargs="?", help="where the combined_challenge_* folders go"
    )
    parser.add_argument("--domain", help="such as cartpole; default: all")
    parser.add_argument("--task", help="such as swingup; default: all")
    parser.add_argument("--challenge", "--combined-challenge", help="such as none; default: all")
    parser.add_argument("--size", "--difficulty", help="such as 1_percent or easy; default: all")
    parser.add_argument("--source", help="a folder or an fsspec URL; default: the public bucket")
    parser.add_argument(
        "--allow-missing", action="store_true", help="fetch what is there if shards are missing"
    )


@command(_download_arguments)
def download(arguments: argparse.Namespace) -> None:
    """List or fetch the published RWRL datasets.

    Without ROOT it lists them. All together are about 27 GiB.
    The same command resumes a download that was cut off.
    """
    names = {n: getattr(arguments, n) for n in ("source", "domain", "task", "challenge", "size")}
    if arguments.root is None:
        print(_table(list_sets(**names)))
    else:
        options = {"allow_missing": arguments.allow_missing, "announce": _tell}
        print(*fetching.download(arguments.root, **options, **names), sep="\n")


def _tell(amount: str) -> None:
    print(amount, file=sys.stderr, flush=True)


def _table(sets: Sequence[PublishedSet]) -> str:
    """One line a set, with the names that select it."""
    rows = [[*LEVELS, "shards", "MiB"]]
    for one in sets:
        names = map(str.removeprefix, one.parts, LEVELS.values())
        count = f"{one.total:,}" if one.present == one.total else f"{one.present} of {one.total}"
        size = one.size()
        rows.append([*names, count, "?" if size is None else f"{size / 2**20:,.1f}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, counted(len(sets), "set")])
