"""Playing episodes for their scores: one after the other, or each from a seed of its own."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.environments.gym.from_gymnasium import FromGymnasium
from rwrl_data.environments.safety import broken_constraints, constraint_names
from rwrl_data.workflows.rollouts.policies import Actor, Policy, seed_of_part, seeded_globals
from rwrl_data.workflows.rollouts.sources import fresh_environment
from rwrl_data.workflows.rollouts.video import Video


class Score(NamedTuple):
    total_reward: float
    violations: dict[str, float]  # By the constraints of our task.
    cost: float  # The sum of Gymnasium's `info["cost"]`.
    is_cost_foreign: bool  # Whether that told something else than our task does.


class _Play:
    """One episode under way."""

    def __init__(self, environment: Any, video: Path | None) -> None:
        self._environment, self._video = environment, Video(environment, video) if video else None
        self._names = constraint_names(environment)
        self._total, self._broken = 0.0, np.zeros(len(self._names))
        self._cost, self._is_cost_foreign = 0.0, False
        self._note(environment.reset())

    def step(self, action: Any) -> None:
        self._note(self._environment.step(action))

    def finish(self) -> Score:
        if self._video:
            self._video.write()
        violations = dict(zip(self._names, self._broken.tolist(), strict=True))
        return Score(self._total, violations, self._cost, self._is_cost_foreign)

    def _note(self, step: Any) -> None:
        environment, self.latest = self._environment, step
        self._total += float(step.reward or 0)
        if self._names:
            self._broken += broken_constraints(environment)
        if isinstance(environment, FromGymnasium) and environment.cost is not None:
            self._cost += float(environment.cost)
            self._is_cost_foreign |= environment.is_cost_foreign
        if self._video:
            self._video.capture()


def score_episodes(
    environments: Sequence[Any],
    actors: Sequence[Actor],
    max_steps: int | None,
    batch_size: int | None,
    video: Path | None,
) -> list[Score]:
    """An episode in each environment, side by side. The video is of the first.

    Batches keep their size, so that a compiled policy is traced once: an episode that has ended
    repeats its last observation, and the first one stands in for those that are missing.
    """
    actors[0].start_episode()
    plays = [_Play(x, None if number else video) for number, x in enumerate(environments)]
    steps = 0
    while steps != max_steps and not all(play.latest.last() for play in plays):
        observations = [play.latest.observation for play in plays]
        if batch_size is None:
            actions = [actors[0].act(observations[0])[0]]
        else:
            observations += observations[:1] * (batch_size - len(plays))
            actions = Actor.act_together(actors, observations)
        for play, action in zip(plays, actions, strict=True):
            if not play.latest.last():
                play.step(action)
        steps += 1
    return [play.finish() for play in plays]


@dataclasses.dataclass
class SeededRounds:
    """Round r plays the episodes from r·`num_envs` on. Its scores don't depend on who plays it."""

    source: Any  # An environment to copy, or a function from a seed to one.
    policy: Policy
    episodes: int
    seeds: list[int]
    noise: float
    max_steps: int | None
    num_envs: int | None
    video: Path | None

    def __len__(self) -> int:
        return -(-self.episodes // (self.num_envs or 1))

    def __call__(self, round: int) -> list[Score]:
        width = self.num_envs or 1
        numbers = range(round * width, min((round + 1) * width, self.episodes))
        seeds = [seed_of_part(self.seeds, number) for number in numbers]
        with seeded_globals(seeds[0]):
            made = [fresh_environment(self.source, seed) for seed in seeds]
            pairs = list(zip(made, seeds, strict=True))
            # Backwards, so that the policy keeps the seed of the round's first episode.
            actors = [Actor(self.policy, x, self.noise, seed) for x, seed in pairs[::-1]][::-1]
            video = None if round else self.video
            return score_episodes(made, actors, self.max_steps, self.num_envs, video)
