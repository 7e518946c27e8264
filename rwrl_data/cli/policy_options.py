"""The arguments of the commands that run a policy in an environment."""

import argparse
import json
from typing import Any

from rwrl_data.environments.making import environment


def add_arguments(parser: argparse.ArgumentParser, *, needs_task: bool) -> None:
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
    parser.add_argument("--episodes", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--seed", type=int, help="default: 0")


def environment_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `rd.environment` that were given."""
    names = ("combined_challenge", "domain", "task", "time_limit", "isolate_episodes", "seed")
    given = {name: getattr(arguments, name) for name in names}
    return {"seed": 0, **arguments.settings, **{k: v for k, v in given.items() if v is not None}}


def named_environment(arguments: argparse.Namespace) -> Any:
    given = environment_arguments(arguments)
    return environment(given.pop("combined_challenge", None), **given)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"this is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("this must be a JSON object, in braces")
    return value
