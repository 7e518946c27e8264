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
    parser.add_argument("--challenge", help="such as none or easy; default: all")
    parser.add_argument("--size", "--difficulty", help="such as 1_percent or easy; default: all")
    parser.add_argument("--source", help="a folder or an fsspec URL; default: the public bucket")


def run(arguments: argparse.Namespace) -> None:
    from rwrl_data.workflows import download

    names = {name: getattr(arguments, name) for name in ("domain", "task", "challenge", "size")}
    if arguments.root is None:
        print(download.table(download.list_sets(source=arguments.source, **names)))
    else:
        print(*download.download(arguments.root, source=arguments.source, **names), sep="\n")
