"""The loop that plays a policy's episodes, and the environments and seeds that it plays with."""

import contextlib
import copy
import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import dm_env
import numpy as np
import tree

from rwrl_data.environments.gym.from_gymnasium import FromGymnasium, as_dm_env
from rwrl_data.environments.gym.to_gymnasium import GymnasiumEnvironment
from rwrl_data.environments.settings import seed_number, settings_of, try_reseed
from rwrl_data.support.arrays import Array
from rwrl_data.support.nests import Nest
from rwrl_data.workflows.rollouts.policies import Actor, Choice, Policy

# An actor's index, its new time step, and the action and the policy's extras that led there.
Move: TypeAlias = tuple[int, dm_env.TimeStep, Nest, Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Player:
    """A policy, with the options of `rd.record` and `rd.evaluate` that say how it is played."""

    policy: Policy
    noise: float = 0.0
    max_steps: int | None = None
    num_envs: int | None = None  # The policy's batch size. None if it takes single observations.
    chunk: int | None = None  # How many actions of each run are played. None if it gives one.
    reward_weights: tuple[float, ...] | None = None

    def actor(self, environment: Any, seed: int) -> Actor:
        """Raises if the policy is unknown or doesn't suit the environment."""
        return Actor(self.policy, environment, self.noise, seed)

    def play(self, actors: Sequence[Actor]) -> Iterator[Move]:
        """Plays one episode in each actor's environment, side by side.

        An episode's first move is its reset, which has no action. When a move is yielded, its
        environment is still in the state that the time step shows.
        """
        actors[0].start_episode()
        observations, running = [], []
        for index, actor in enumerate(actors):
            step = actor.environment.reset()
            yield index, step, None, {}
            observations.append(step.observation)
            if not step.last():
                running.append(index)
        steps = 0
        while running and steps != self.max_steps:
            if not (turn := steps % (self.chunk or 1)):
                choices = self._choose(actors, observations)
            for index in running.copy():
                action, extras = choices[index][turn]
                # Some environments write into their action.
                own = action.copy() if isinstance(action, np.ndarray) else copy.deepcopy(action)
                step = actors[index].environment.step(own)
                yield index, step, action, extras
                observations[index] = step.observation
                if step.last():
                    running.remove(index)
            steps += 1

    def first_action(self, make: Callable[[int], Any]) -> Array:
        """A seeded episode's first action as a vector, to compare the policy across processes."""
        with seeded_globals(0):
            actor = Actor(self.policy, make(0), noise=0.0, seed=0)
            actor.start_episode()
            [[(action, _), *_]] = self._choose([actor], [actor.environment.reset().observation])
        return np.concatenate([np.ravel(leaf) for leaf in tree.flatten(action)])

    def _choose(self, actors: Sequence[Actor], observations: list[Nest]) -> list[list[Choice]]:
        if self.num_envs is None:
            return [actors[0].act(observations[0], self.chunk)]
        # Batches keep their size, so that a compiled policy is traced once. Ended episodes repeat
        # their last observation, and a round with too few episodes is padded with the first row.
        padding = observations[:1] * (self.num_envs - len(observations))
        return Actor.act_together(actors, observations + padding, self.chunk)


def is_factory(source: Any) -> bool:
    """Whether `source` is a function from a seed to an environment, rather than an environment."""
    return callable(source) and not hasattr(source, "observation_spec")


def make_seeded(make: Callable[[int], Any], seed: int) -> Any:
    """`make(seed)` as a dm_env environment. A Gymnasium one gets the seed at its next reset."""
    try:
        environment = as_dm_env(make(seed))
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next is None:  # The call itself failed.
            raise TypeError(f"A function for the environment must take a seed: {error}") from None
        raise
    if isinstance(environment, FromGymnasium):
        environment.reseed(seed)
    return environment


def fresh_environment(source: Any, seed: int) -> Any:
    """A new environment, or a reseeded copy. Reseeding `source` would keep its wrappers' state."""
    if is_factory(source):
        return make_seeded(source, seed)
    environment = copy.deepcopy(source)
    if not try_reseed(environment, seed):
        raise ValueError(
            "With workers or num_envs, each episode has its own seed, and this environment has "
            "no method reseed(seed). Pass a function from a seed to the environment."
        )
    return environment


def own_seed(environment: Any) -> int:
    """The seed given to `rd.environment`, also behind Gymnasium's wrappers. 0 if there is none."""
    adapted = as_dm_env(environment)
    if isinstance(adapted, FromGymnasium):
        inner = adapted.env.unwrapped
        own = inner.given_seed if isinstance(inner, GymnasiumEnvironment) else None
    else:
        own = environment.seed if settings_of(environment) else None
    return 0 if own is None else seed_number(own)


def seed_of_part(seed: int | list[int], number: int) -> int:
    """The seed of a job's shard or episode with this number."""
    return int(np.random.SeedSequence(seed, spawn_key=(number,)).generate_state(1)[0])


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seeds the generators that a user's policy is likely to draw from, and restores them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    # Hashed, or np.random would repeat the draws that dm_control makes from the same seed.
    np.random.seed(np.random.SeedSequence(seed).generate_state(2))
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
