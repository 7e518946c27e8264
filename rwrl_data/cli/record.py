"""Record a policy's episodes as RWRL shards.

The same command finishes a job that was cut off, and keeps its complete shards.
"""

import argparse
import sys

from rwrl_data.cli import policy_options
from rwrl_data.files.tfrecord.shard_names import STEM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="where the combined_challenge_* folder goes")
    policy_options.add_arguments(parser, needs_task=True)
    parser.add_argument("--num-shards", type=int, help="default: one for each 10 episodes")
    parser.add_argument(
        "--difficulty", default="100_percent", help="names the size folder; default: %(default)s"
    )
    parser.add_argument("--workers", type=int, default=1, help="processes; default: %(default)s")
    parser.add_argument(
        "--shard", type=_share, default=(0, 1), metavar="I/N", help="do part I of N, counted from 0"
    )


def run(arguments: argparse.Namespace) -> None:
    from rwrl_data.workflows.rollouts.recording import record

    made = policy_options.named_environment(arguments)
    if getattr(made, "carries_over", False):
        print(
            "Note: as in the suite, delay lines carry over a reset, so an episode starts with the "
            "last observations and rewards of the one before. --isolate-episodes clears them.",
            file=sys.stderr,
        )
    names = ("episodes", "num_shards", "difficulty", "seed", "noise", "workers", "shard")
    folder = record(
        made, arguments.policy, arguments.root, **{n: getattr(arguments, n) for n in names}
    )
    print(folder)
    if arguments.shard[1] > 1:
        there = len(list(folder.glob(f"{STEM}-*")))
        print(f"Shards there now: {there:,}. The set is whole once all parts ran.", file=sys.stderr)


def _share(text: str) -> tuple[int, int]:
    try:
        part, parts = map(int, text.split("/"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N, such as 0/4") from None
    return part, parts
