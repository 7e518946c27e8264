"""Scoring a policy."""

import dataclasses
import math
from typing import Any

import numpy as np

from rwrl_data.support.arguments import real_number, seed_or_drawn, whole_number
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import counted
from rwrl_data.support.progress import progress
from rwrl_data.workflows.rollouts.playing import play
from rwrl_data.workflows.rollouts.policies import Actor, Policy, seeded_globals


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `rd.evaluate` gives. It prints as a line or a few.

    Attributes:
        returns: of each episode.
        mean: their mean.
        interval: Student's t interval for the mean. It is unbounded for one episode.
        confidence: the interval's level.
        violations: for each constraint, the mean number of an episode's states that break it,
            the first state included. Empty if safety is off.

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

    def __str__(self) -> str:
        low, high = self.interval
        interval = ""
        if math.isfinite(low):
            interval = f"{self.confidence:.0%} interval {low:,.1f} to {high:,.1f}, "
        lines = [
            f"mean return {self.mean:,.1f} ({interval}{counted(len(self.returns), 'episode')})"
        ]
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
) -> Evaluation:
    """Scores a policy over whole episodes.

    Args:
        environment: any `dm_env` environment.
        policy: 'random', 'swingup', 'module:function', or a function from an observation to an
            action. Its methods `seed(n)` and `reset()`, if any, start the run and each episode.
        episodes: how many to run.
        seed: the policy's alone. For a repeatable score, seed the environment too.
        noise: the standard deviation of Gaussian noise on the actions, which are then clipped.
        max_steps: truncates episodes.
        confidence: the level of the interval for the mean.

    Returns:
        An `Evaluation`.

    Raises:
        ValueError: the policy is unknown, or its action doesn't fit the environment.

    Example:
        >>> env = rd.environment(None, "cartpole", "swingup", time_limit=0.1)
        >>> rd.evaluate(env, lambda observation: [0.0], episodes=3).returns.shape
        (3,)
    """
    from scipy import special

    episodes, seed = whole_number("episodes", episodes), seed_or_drawn(seed)
    confidence = real_number("confidence", confidence, 0, 1)
    actor, task = Actor(policy, environment, noise, seed), getattr(environment, "task", None)
    safe_task: Any = task if getattr(task, "safety_enabled", False) else None
    names = list(safe_task.constraints) if safe_task else []
    returns, violations = np.zeros(episodes), np.zeros(len(names))
    with seeded_globals(seed), progress("Evaluating", episodes, unit=" episodes") as bar:
        for number in range(episodes):
            for _, step in play(environment, actor, max_steps):
                returns[number] += float(step.reward or 0)
                if safe_task:
                    violations += np.logical_not(safe_task.constraints_obs)
            bar.update()
    mean, margin = float(returns.mean()), math.inf
    if episodes > 1:
        quantile = special.stdtrit(episodes - 1, (1 + confidence) / 2)
        margin = float(quantile * returns.std(ddof=1) / math.sqrt(episodes))
    per_episode = dict(zip(names, (violations / episodes).tolist(), strict=True))
    return Evaluation(returns, mean, (mean - margin, mean + margin), confidence, per_episode)
