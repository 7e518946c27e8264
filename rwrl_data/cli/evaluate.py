"""Score a policy: its mean return with a confidence interval, and its constraint violations."""

import argparse
import math

from rwrl_data.cli import options, policy_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", metavar="PATH", help="use this dataset's environment")
    parser.add_argument("--split", help="with --dataset: which part, where it has several")
    parser.add_argument("--flat", action="store_true", help="with --dataset: flat observations")
    parser.add_argument(
        "--keys", nargs="+", help="with --dataset: the observation's leaves to keep"
    )
    policy_options.add_arguments(parser, needs_task=False)
    parser.add_argument("--workers", type=int, help="processes; each episode gets its own seed")
    parser.add_argument("--num-envs", type=int, help="call the policy on batches of this size")
    parser.add_argument("--video", metavar="FILE", help="a .gif or .mp4 of the first episode")
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from rwrl_data.workflows.rollouts.evaluation import evaluate
    from rwrl_data.workflows.rollouts.matching import environment_for

    given = policy_options.environment_arguments(arguments)
    if arguments.dataset:
        made = environment_for(
            arguments.dataset,
            flat=arguments.flat,
            keys=arguments.keys,
            split=arguments.split,
            **given,
        )
    elif {"domain", "task"} <= given.keys() and not (arguments.flat or arguments.keys):
        made = policy_options.named_environment(arguments)
    else:
        raise ValueError("Give --dataset, or else --domain and --task without --flat and --keys.")
    result = evaluate(
        made,
        arguments.policy,
        episodes=arguments.episodes,
        seed=given["seed"],
        noise=arguments.noise,
        workers=arguments.workers,
        num_envs=arguments.num_envs,
        video=arguments.video,
    )
    made.write_logs()
    if arguments.json:
        interval = result.interval if math.isfinite(result.interval[0]) else None
        each = {name: counts.tolist() for name, counts in result.episode_violations.items()}
        lists = {"returns": result.returns.tolist(), "episode_violations": each}
        share = {"share_of_dataset": result.share_of_dataset}
        options.print_json({**vars(result), **lists, **share, "interval": interval})
    else:
        print(result)
