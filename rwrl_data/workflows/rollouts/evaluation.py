"""Scoring a policy."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes
from rwrl_data.core.objectives import RewardWeights, checked_reward_weights
from rwrl_data.datasets.dataset import Dataset
from rwrl_data.environments.gym.from_gymnasium import FromGymnasium, as_dm_env
from rwrl_data.environments.safety import broken_constraints, constraint_names
from rwrl_data.environments.settings import settings_of
from rwrl_data.files.frames.encoding import checked_clip_path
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
from rwrl_data.support.workers import Workers, checked_workers
from rwrl_data.workflows.rollouts.playing import (
    Player,
    fresh_environment,
    is_factory,
    make_seeded,
    own_seed,
    seed_of_part,
    seeded_globals,
)
from rwrl_data.workflows.rollouts.policies import Actor, Policy
from rwrl_data.workflows.rollouts.references import dataset_returns, reference_returns
from rwrl_data.workflows.rollouts.rewards import scalar_reward
from rwrl_data.workflows.rollouts.video import Video
from rwrl_data.workflows.rollouts.workers import run_in_workers

# Mixed into the episodes' seeds. Without it, episode k would replay a recording's shard k.
_SEED_SALT = 1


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
        success_rate: the share of the episodes in which a step's `info["success"]` or
            `info["is_success"]` was true. None if the environment reports neither.
        reference: the mean returns of a random policy and of an expert, if they are known.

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
    success_rate: float | None = None
    reference: tuple[float, float] | None = None

    @property
    def normalized_score(self) -> float | None:
        """(mean − random) / (expert − random), as in D4RL and Minari. None without `reference`.

        An expert scores 1. Papers, and `print`, show 100 times this.
        """
        if self.reference is None:
            return None
        random, expert = self.reference
        return (self.mean - random) / (expert - random)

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
        if self.normalized_score is not None:
            lines.append(f"normalized score {self.normalized_score:.1%}")
        if self.success_rate is not None:
            lines.append(f"success rate {self.success_rate:.0%}")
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
    workers: Workers = None,
    num_envs: int | None = None,
    video: PathLike | None = None,
    dataset: PathLike | Dataset | Episodes | float | None = None,
    chunk: int | None = None,
    reference: tuple[float, float] | PathLike | Dataset | Episodes | None = None,
    reward_weights: RewardWeights | None = None,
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
        workers: the number of processes, this one included; or any `concurrent.futures.Executor`.
        num_envs: plays so many episodes side by side, and calls the policy on a batch of exactly
            so many observations.
        video: the path of a .gif or .mp4 file, for the first episode.
        dataset: a path, `Episodes` or a mean return, to compare with. An environment from
            `rd.environment_for` knows its own, if that is small.
        chunk: the policy returns a run of actions, with a first axis of steps (after that of
            `num_envs`). So many of them are played before it is asked again.
        reference: for `normalized_score`: the mean returns (random, expert), or a Minari dataset
            that states them. By default those that `dataset` states, if any.
        reward_weights: one for each value of a vector reward, or for each objective of a
            `multiobj_spec`. The reward is then the weighted sum.

    Returns:
        An `Evaluation`.

    Raises:
        ValueError: the policy is unknown, or its action doesn't fit the environment, or a vector
            reward has no weights.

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
    workers = checked_workers(workers)
    num_envs = optional_whole_number("num_envs", num_envs)
    source, video = as_dm_env(environment), None if video is None else checked_clip_path(video)
    example = make_seeded(source, seed) if is_factory(source) else source
    weights, chunk = checked_reward_weights(reward_weights), optional_whole_number("chunk", chunk)
    given = None if reference is None else reference_returns(reference)
    dataset_mean, stated = (None, None) if dataset is None else dataset_returns(dataset)
    # Episodes that are cut short, or rewarded otherwise, can't be compared with the dataset's.
    if dataset is None and max_steps is None and weights is None:
        dataset_mean = getattr(example, "dataset_mean", None)
    player = Player(policy, noise, max_steps, num_envs, chunk, weights)
    job = _Job(player, episodes, video)
    actor = player.actor(example, seed)  # A wrong policy is refused before any worker starts.
    if workers is None and num_envs is None:
        played = job.play_in_turn(actor, seed)
    else:
        _warn_of_what_copies_lose(example)
        make = functools.partial(fresh_environment, source)
        play_round = functools.partial(job.play_round, make, [seed, own_seed(example), _SEED_SALT])
        probe = functools.partial(player.first_action, make)
        played = run_in_workers(play_round, range(0, episodes, num_envs or 1), workers, probe)
    found: dict[int, list[_Score]] = {}
    with contextlib.closing(played), progress("Evaluating", episodes, unit=" episodes") as bar:
        for first, scores in played:
            found[first] = scores
            bar.update(len(scores))
    in_order = [score for first in sorted(found) for score in found[first]]
    result = _summarized(in_order, confidence, dataset_mean)
    return dataclasses.replace(result, reference=given or stated)


class _Score:
    """One episode's totals."""

    def __init__(self, environment: Any) -> None:
        self.total_reward = 0.0
        self.constraints = constraint_names(environment)
        self.violations = np.zeros(len(self.constraints))
        self.cost = 0.0  # The sum of Gymnasium's `info["cost"]`.
        self.is_cost_foreign = False  # Whether some cost was not our own count of violations.
        self.success: bool | None = None

    def add(self, environment: Any, reward: Any) -> None:
        self.total_reward += float(reward or 0)
        if self.constraints:
            self.violations += broken_constraints(environment)
        if isinstance(environment, FromGymnasium) and environment.cost is not None:
            self.cost += float(environment.cost)
            self.is_cost_foreign |= environment.is_cost_foreign
        if isinstance(environment, FromGymnasium) and environment.success is not None:
            self._add_success(environment.success)

    def _add_success(self, value: Any) -> None:
        value = value.get("task") if isinstance(value, Mapping) else value  # As robomimic has it.
        value = value.tolist() if hasattr(value, "tolist") else value
        if value in (0, 1, [0], [1]):
            self.success = self.success or value in (1, [1])
        else:
            warn("A step's info has a success that is neither true nor false. It doesn't count.")


@dataclasses.dataclass(frozen=True)
class _Job:
    """The episodes to score. The video is of episode 0."""

    player: Player
    episodes: int
    video: Path | None

    def play_in_turn(
        self, actor: Actor, seed: int
    ) -> Generator[tuple[int, list[_Score]], None, None]:
        """Each episode's number and score, all from the actor's one environment."""
        if isinstance(actor.environment, FromGymnasium):
            actor.environment.reseed(seed + own_seed(actor.environment))
        with seeded_globals(seed):
            for number in range(self.episodes):
                yield number, self._score([actor], number)

    def play_round(self, make: Callable[[int], Any], seed: list[int], first: int) -> list[_Score]:
        """Plays `num_envs` episodes from number `first` on, the same in any process."""
        numbers = range(first, self.episodes)[: self.player.num_envs or 1]
        seeds = [seed_of_part(seed, number) for number in numbers]
        with seeded_globals(seeds[0]):
            environments = [make(x) for x in seeds]
            # Each actor seeds the shared policy. Made last, the first episode's actor prevails.
            actors = list(map(self.player.actor, environments[::-1], seeds[::-1]))[::-1]
            return self._score(actors, first)

    def _score(self, actors: list[Actor], first: int) -> list[_Score]:
        video = Video(actors[0].environment, self.video) if self.video and first == 0 else None
        scores = [_Score(actor.environment) for actor in actors]
        for index, step, action, _ in self.player.play(actors):
            environment, reward = actors[index].environment, step.reward
            if reward is not None and action is not None:
                reward, _ = scalar_reward(environment, reward, self.player.reward_weights)
            scores[index].add(environment, reward)
            if video and index == 0:
                video.capture()
        if video:
            video.write()
        return scores


def _warn_of_unused_seed(environment: Any, policy: Policy, seed: int) -> None:
    """Runs whose seed reaches nothing are identical, but would pass for independent trials."""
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


def _summarized(scores: list[_Score], confidence: float, dataset_mean: float | None) -> Evaluation:
    from scipy import special

    returns, count = np.array([score.total_reward for score in scores]), len(scores)
    mean, margin = float(returns.mean()), math.inf
    if count > 1:
        quantile = special.stdtrit(count - 1, (1 + confidence) / 2)
        margin = float(quantile * returns.std(ddof=1) / math.sqrt(count))
    if any(score.is_cost_foreign for score in scores):
        each = {"cost": np.array([score.cost for score in scores])}
    else:
        totals = [dict(zip(x.constraints, x.violations, strict=True)) for x in scores]
        names = dict.fromkeys(name for total in totals for name in total)
        each = {name: np.array([total.get(name, 0.0) for total in totals]) for name in names}
    means = {name: float(counts.mean()) for name, counts in each.items()}
    interval = mean - margin, mean + margin
    successes = [score.success for score in scores]
    rate = None if set(successes) == {None} else successes.count(True) / count
    return Evaluation(returns, mean, interval, confidence, means, each, dataset_mean, rate)
