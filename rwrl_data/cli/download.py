"""List or fetch the published RWRL datasets.

Without ROOT it lists them. The same command resumes a download that was cut off.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(arguments: argparse.Namespace) -> None:
    from rwrl_data.workflows.download import download
    from rwrl_data.workflows.published_sets import list_sets, table

    names = {n: getattr(arguments, n) for n in ("source", "domain", "task", "challenge", "size")}
    if arguments.root is None:
        print(table(list_sets(**names)))
    else:
        print(*download(arguments.root, allow_missing=arguments.allow_missing, **names), sep="\n")
