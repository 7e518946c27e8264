"""The commands that run a policy in an environment."""

import argparse
import functools
import json
import math
import sys
from pathlib import Path
from typing import Any

from rwrl_data.cli import options
from rwrl_data.cli.options import command
from rwrl_data.cli.workers import add_workers
from rwrl_data.environments.making import environment
from rwrl_data.files.tfrecord.shard_names import STEM


def _demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", metavar="FOLDER", type=Path, default="rwrl_demo", help="default: %(default)s"
    )
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")


@command(_demo_arguments)
def demo(arguments: argparse.Namespace) -> None:
    """Record cartpole episodes, learn a policy from them, and score it."""
    from rwrl_data.workflows.demo import steps

    steps.demo(arguments.output.expanduser(), arguments.seed, functools.partial(print, flush=True))


def _record_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="where the combined_challenge_* folder goes")
    _add_policy(parser, needs_task=True)
    parser.add_argument("--num-shards", type=int, help="default: one for each 10 episodes")
    parser.add_argument(
        "--difficulty", default="100_percent", help="names the size folder; default: %(default)s"
    )
    add_workers(parser, default=1)
    parser.add_argument(
        "--shard", type=_share, default=(0, 1), metavar="I/N", help="do part I of N, counted from 0"
    )
    parser.add_argument(
        "--info", nargs="+", metavar="KEY", help="insist on these extras: cost, objectives"
    )


@command(_record_arguments)
def record(arguments: argparse.Namespace) -> None:
    """Record a policy's episodes as RWRL shards.

    The same command finishes a job that was cut off, and keeps its complete shards.
    """
    from rwrl_data.workflows.rollouts import recording

    made = _named_environment(arguments)
    if getattr(made, "carries_over", False):
        print(
            "Note: as in the suite, delay lines carry over a reset, so an episode starts with the "
            "last observations and rewards of the one before. --isolate-episodes clears them.",
            file=sys.stderr,
        )
    names = ["episodes", "num_shards", "difficulty", "seed", "noise", "workers", "shard"]
    names += ["info", "reward_weights"]
    folder = recording.record(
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


def _evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", metavar="PATH", help="use this dataset's environment")
    parser.add_argument("--split", help="with --dataset: which part, where it has several")
    parser.add_argument("--flat", action="store_true", help="with --dataset: flat observations")
    parser.add_argument(
        "--keys", nargs="+", help="with --dataset: the observation's leaves to keep"
    )
    _add_policy(parser, needs_task=False)
    add_workers(parser)
    parser.add_argument("--num-envs", type=int, help="call the policy on batches of this size")
    parser.add_argument("--chunk", type=int, help="play so many actions of the policy's run")
    parser.add_argument("--video", metavar="FILE", help="a .gif or .mp4 of the first episode")
    parser.add_argument(
        "--reference",
        type=options.numbers,
        metavar="RANDOM,EXPERT",
        help="the two mean returns that give a normalized score of 0 and 1",
    )
    options.add_json(parser)


@command(_evaluate_arguments)
def evaluate(arguments: argparse.Namespace) -> None:
    """Score a policy: its mean return with a confidence interval, and its constraint violations."""
    from rwrl_data.workflows.rollouts import evaluation, matching

    given = _environment_arguments(arguments)
    if arguments.dataset:
        made = matching.environment_for(
            arguments.dataset,
            flat=arguments.flat,
            keys=arguments.keys,
            split=arguments.split,
            **given,
        )
    elif {"domain", "task"} <= given.keys() and not (arguments.flat or arguments.keys):
        made = _named_environment(arguments)
    else:
        raise ValueError("Give --dataset, or else --domain and --task without --flat and --keys.")
    result = evaluation.evaluate(
        made,
        arguments.policy,
        episodes=arguments.episodes,
        seed=given["seed"],
        noise=arguments.noise,
        workers=arguments.workers,
        num_envs=arguments.num_envs,
        video=arguments.video,
        chunk=arguments.chunk,
        reference=arguments.reference,
        reward_weights=arguments.reward_weights,
    )
    made.write_logs()
    if arguments.json:
        interval = result.interval if math.isfinite(result.interval[0]) else None
        each = {name: counts.tolist() for name, counts in result.episode_violations.items()}
        lists = {"returns": result.returns.tolist(), "episode_violations": each}
        shares = {name: getattr(result, name) for name in ("share_of_dataset", "normalized_score")}
        options.print_json({**vars(result), **lists, **shares, "interval": interval})
    else:
        print(result)


def _add_policy(parser: argparse.ArgumentParser, *, needs_task: bool) -> None:
    parser.add_argument("--domain", required=needs_task, help="such as cartpole or walker")
    parser.add_argument("--task", required=needs_task, help="such as swingup or walk")
    parser.add_argument(
        "--combined-challenge",
        "--challenge",
        metavar="NAME",
        help="none (default), easy, medium or hard",
    )
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="default: 1,000 steps")
    parser.add_argument(
        "--isolate-episodes",
        action="store_const",
        const=True,
        help="clear the delay lines at each reset; the suite lets them carry over",
    )
    parser.add_argument(
        "--settings",
        type=_json_object,
        default={},
        metavar="JSON",
        help="""more keywords of rd.environment, such as '{"safety_spec": {"enable": true}}'""",
    )
    parser.add_argument(
        "--policy", default="random", help="random (default), swingup or MODULE:FUNCTION"
    )
    parser.add_argument("--noise", type=float, default=0, help="standard deviation of action noise")
    parser.add_argument(
        "--reward-weights",
        type=options.numbers,
        metavar="W1,W2,...",
        help="with a multiobj_spec: the reward is the objectives' weighted sum",
    )
    parser.add_argument("--episodes", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--seed", type=int, help="default: 0")


def _environment_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `rd.environment` that were given."""
    names = ("combined_challenge", "domain", "task", "time_limit", "isolate_episodes", "seed")
    given = {name: getattr(arguments, name) for name in names}
    return {"seed": 0, **arguments.settings, **{k: v for k, v in given.items() if v is not None}}


def _named_environment(arguments: argparse.Namespace) -> Any:
    given = _environment_arguments(arguments)
    return environment(given.pop("combined_challenge", None), **given)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"this is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("this must be a JSON object, in braces")
    return value
