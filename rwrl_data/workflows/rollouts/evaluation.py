"""Scoring a policy."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes
from rwrl_data.datasets.dataset import Dataset, reader_of
from rwrl_data.environments.gym.from_gymnasium import FromGymnasium, as_dm_env
from rwrl_data.files.locations import PathLike
from rwrl_data.support.arguments import (
    optional_whole_number,
    real_number,
    seed_or_drawn,
    whole_number,
)
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import counted, warn
from rwrl_data.support.progress import progress
from rwrl_data.workflows.rollouts.matching import mean_return
from rwrl_data.workflows.rollouts.policies import Actor, Policy, first_action, seeded_globals
from rwrl_data.workflows.rollouts.scoring import Score, SeededRounds, score_episodes
from rwrl_data.workflows.rollouts.sources import (
    fresh_environment,
    is_maker,
    made_by,
    own_seed,
    settings_of,
)
from rwrl_data.workflows.rollouts.video import checked_video_path
from rwrl_data.workflows.rollouts.workers import run_in_workers

# Among the seeds. Without it, episode k would replay a recording's shard k.
_APART_FROM_RECORDINGS = 1


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `rd.evaluate` gives. It prints as a line or a few.

    Attributes:
        returns: of each episode.
        mean: their mean.
        interval: Student's t interval for the mean. It is unbounded for one episode.
        confidence: the interval's level.
        violations: for each constraint, the mean number of an episode's states that break it,
            the first state included. Empty if safety is off. Where another library's
            environment or wrapper sets `info["cost"]`, its sum is under 'cost' instead.
        episode_violations: the same for each episode.
        dataset_mean: the mean return of the dataset, if that is known.

    Example:
        >>> env = rd.environment(None, "cartpole", "swingup", time_limit=0.1)
        >>> print(rd.evaluate(env, lambda observation: [0.0], episodes=1))
        mean return 0.0 (1 episode)
    """

    returns: Array
    mean: float
    interval: tuple[float, float]
    confidence: float
    violations: dict[str, float]
    episode_violations: dict[str, Array] = dataclasses.field(default_factory=dict)
    dataset_mean: float | None = None

    @property
    def share_of_dataset(self) -> float | None:
        """`mean` over `dataset_mean`. None if that is unknown, or not above 0."""
        return (
            self.mean / self.dataset_mean if self.dataset_mean and self.dataset_mean > 0 else None
        )

    def __str__(self) -> str:
        low, high = self.interval
        interval = ""
        if math.isfinite(low):
            interval = f"{self.confidence:.0%} interval {low:,.1f} to {high:,.1f}, "
        lines = [
            f"mean return {self.mean:,.1f} ({interval}{counted(len(self.returns), 'episode')})"
        ]
        if self.dataset_mean is not None:
            share = "" if self.share_of_dataset is None else f"{self.share_of_dataset:.0%} of "
            lines.append(f"{share}the dataset's mean return: {self.dataset_mean:,.1f}")
        lines += [f"{name}: {n:,.1f} violations an episode" for name, n in self.violations.items()]
        return "\n".join(lines)


def evaluate(
    environment: Any,
    policy: Policy,
    *,
    episodes: int = 10,
    seed: int | None = 0,
    noise: float = 0.0,
    max_steps: int | None = None,
    confidence: float = 0.95,
    workers: int | None = None,
    num_envs: int | None = None,
    video: PathLike | None = None,
    dataset: PathLike | Dataset | Episodes | float | None = None,
) -> Evaluation:
    """Scores a policy over whole episodes.

    By default they run one after the other in `environment` itself. With `workers` or `num_envs`,
    each runs in a copy of it, from a seed of its own. The result then doesn't depend on `workers`,
    nor on `num_envs` unless the policy draws random numbers.

    Args:
        environment: a `dm_env` or Gymnasium environment, or a function from a seed to one.
        policy: 'random', 'swingup', 'module:function', or a function from an observation to an
            action. Its methods `seed(n)` and `reset()`, if any, start the run and each episode.
        episodes: how many to run.
        seed: of the policy, of a Gymnasium environment, and of the episodes' own seeds. By default
            a `dm_env` environment goes by its own seed.
        noise: the standard deviation of Gaussian noise on the actions, which are then clipped.
        max_steps: truncates episodes.
        confidence: the level of the interval for the mean.
        workers: the number of processes, this one included.
        num_envs: plays so many episodes side by side, and calls the policy on a batch of exactly
            so many observations.
        video: the path of a .gif or .mp4 file, for the first episode.
        dataset: a path, `Episodes` or a mean return, to compare with. An environment from
            `rd.environment_for` knows its own, if that is small.

    Returns:
        An `Evaluation`.

    Raises:
        ValueError: the policy is unknown, or its action doesn't fit the environment.

    Example:
        >>> env = rd.environment(None, "cartpole", "swingup", time_limit=0.1)
        >>> rd.evaluate(env, lambda observation: [0.0], episodes=3).returns.shape
        (3,)
    """
    if seed and workers is None and num_envs is None and not noise:
        _warn_of_unused_seed(environment, policy, seed)
    episodes, seed = whole_number("episodes", episodes), seed_or_drawn(seed)
    confidence = real_number("confidence", confidence, 0, 1)
    max_steps = optional_whole_number("max_steps", max_steps)
    workers = optional_whole_number("workers", workers)
    num_envs = optional_whole_number("num_envs", num_envs)
    source, film = as_dm_env(environment), None if video is None else checked_video_path(video)
    example = made_by(source, seed) if is_maker(source) else source
    dataset_mean = _dataset_mean(dataset, example, max_steps)
    if workers is None and num_envs is None:
        played = _in_turn(example, policy, episodes, seed, noise, max_steps, film)
    else:
        Actor(policy, example, noise, seed)  # A wrong policy is refused before any worker starts.
        _warn_of_what_copies_lose(example)
        seeds = [seed, own_seed(example), _APART_FROM_RECORDINGS]
        rounds = SeededRounds(source, policy, episodes, seeds, noise, max_steps, num_envs, film)
        make = functools.partial(fresh_environment, source)
        probe = functools.partial(first_action, policy, make, num_envs)
        played = run_in_workers(rounds, range(len(rounds)), workers or 1, probe)
    found: dict[int, list[Score]] = {}
    with contextlib.closing(played), progress("Evaluating", episodes, unit=" episodes") as bar:
        for number, scores in played:
            found[number] = scores
            bar.update(len(scores))
    in_order = [score for number in sorted(found) for score in found[number]]
    return _summarized(in_order, confidence, dataset_mean)


def _in_turn(
    environment: Any,
    policy: Policy,
    episodes: int,
    seed: int,
    noise: float,
    max_steps: int | None,
    video: Path | None,
) -> Generator[tuple[int, list[Score]], None, None]:
    actor = Actor(policy, environment, noise, seed)
    if isinstance(environment, FromGymnasium):
        environment.reseed(seed + own_seed(environment))
    with seeded_globals(seed):
        for number in range(episodes):
            film = None if number else video
            yield number, score_episodes([environment], [actor], max_steps, None, film)


def _warn_of_unused_seed(environment: Any, policy: Policy, seed: int) -> None:
    """A loop over such seeds would look like independent trials."""
    is_policy_seeded = policy == "random" or hasattr(policy, "seed")
    if settings_of(environment) and own_seed(environment) != seed and not is_policy_seeded:
        warn(
            "seed= doesn't reach the environment, which goes by its own. Make it with this seed, "
            "or pass num_envs= or workers=, which give each episode a seed."
        )


def _warn_of_what_copies_lose(environment: Any) -> None:
    remedy = "Leave out workers and num_envs to run the episodes in turn."
    if getattr(environment, "has_schedule", False):
        warn(f"Each episode starts the perturbation's schedule anew, so it hardly moves. {remedy}")
    if getattr(environment, "logs_path", None):
        warn(f"The episodes run in copies of the environment, which write no log. {remedy}")


def _dataset_mean(dataset: Any, environment: Any, max_steps: int | None) -> float | None:
    if dataset is None:  # Episodes that are cut short can't be compared with the dataset's.
        return getattr(environment, "dataset_mean", None) if max_steps is None else None
    if isinstance(dataset, numbers.Real):
        return real_number("dataset", dataset, -math.inf)
    return mean_return([dataset] if isinstance(dataset, Episodes) else reader_of(dataset).pieces())


def _summarized(scores: list[Score], confidence: float, dataset_mean: float | None) -> Evaluation:
    from scipy import special

    returns, count = np.array([score.total_reward for score in scores]), len(scores)
    mean, margin = float(returns.mean()), math.inf
    if count > 1:
        quantile = special.stdtrit(count - 1, (1 + confidence) / 2)
        margin = float(quantile * returns.std(ddof=1) / math.sqrt(count))
    if any(score.is_cost_foreign for score in scores):
        each = {"cost": np.array([score.cost for score in scores])}
    else:
        names = dict.fromkeys(name for score in scores for name in score.violations)
        each = {name: np.array([x.violations.get(name, 0.0) for x in scores]) for name in names}
    means = {name: float(counts.mean()) for name, counts in each.items()}
    interval = mean - margin, mean + margin
    return Evaluation(returns, mean, interval, confidence, means, each, dataset_mean)
