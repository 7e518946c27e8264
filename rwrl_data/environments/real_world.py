"""A dm_control task with its challenges."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import dm_env
import numpy as np
from dm_env import specs

from rwrl_data.environments.combined import with_combined
from rwrl_data.environments.domain import Domain
from rwrl_data.environments.domains import DOMAINS
from rwrl_data.environments.log import Log, Row
from rwrl_data.environments.model import Rebuilder, Stepper
from rwrl_data.environments.objectives import Objectives
from rwrl_data.environments.observation import Observer
from rwrl_data.environments.options import Options, warn_of_specs_without_enable
from rwrl_data.environments.perturbation import Schedule
from rwrl_data.environments.safety import Safety
from rwrl_data.environments.settings import LogOutput, Seed, Settings, seed_number
from rwrl_data.environments.signals import signals
from rwrl_data.environments.simulator import suite
from rwrl_data.support.arrays import Array

_ONE = np.float32(1)


class RealWorldEnvironment(dm_env.Environment):  # type: ignore[misc]
    """See `environment`. `physics` and `task` are dm_control's."""

    settings: Settings
    _rebuilder: Rebuilder

    def __init__(self, settings: Settings, seed: Seed, log_output: LogOutput) -> None:
        self.settings, self.seed, domain = settings, seed, DOMAINS[settings.domain]
        keys = ("flat_observation", "log_safety_vars", "log_every", *domain.timing_options)
        options = Options("environment_kwargs", settings.environment_kwargs, keys)
        self._specs = with_combined(settings.specs, settings.combined_challenge, domain)
        self._is_flat = options.switch("flat_observation")
        self._load_task(options, seed)
        self._safety = Safety.of(self._specs.get("safety_spec"), domain, settings.task, self.task)
        self._start_challenges()
        self._log = self._open_log(log_output, options)
        self._bind_physics()
        warn_of_specs_without_enable(settings.specs)
        if self._schedule:
            self._schedule.warn_of_unused_start()

    def reseed(self, seed: int) -> None:
        """From its next reset on, it acts like a new environment with this seed."""
        self.seed = seed
        self.task.random.seed(seed)
        self._start_challenges()

    def reset(self) -> dm_env.TimeStep:
        physics = self.physics
        if self.settings.isolate_episodes:
            for signal in (self._signals.action, self._signals.observation, self._signals.reward):
                signal.clear()
        if self._schedule and self._schedule.advance():
            parameter = self._domain.parameters[self._schedule.param]
            self._rebuilder.rebuild(parameter.edits(self._schedule.value))
        with physics.reset_context():
            if self._domain.start:
                self._domain.start(physics, self.task.random)
            else:
                self.task.initialize_episode(physics)
            if self._safety:  # As in the suite, before the closing forward pass.
                self._safety.evaluate(physics, at_reset=True)
        self._steps_left, self._stepper = self._step_limit, Stepper(physics, self._sub_steps)
        if self._log:
            self._log.rows.clear()
        own_reward = self.task.get_reward(physics) if self._objectives else 0.0
        return dm_env.restart(self._observe(own_reward, delivered_reward=0.0))

    def step(self, action: Any) -> dm_env.TimeStep:
        if self._steps_left <= 0:
            return self.reset()
        physics, task = self.physics, self.task
        self._stepper.step(self._signals.action(self._checked(action)))
        task.after_step(physics)
        if self._safety:
            self._safety.evaluate(physics, at_reset=False)
        reward = own_reward = task.get_reward(physics)
        if self._objectives:
            reward = self._objectives.mix(physics, own_reward)
        reward = np.float32(self._signals.reward(reward))
        observation = self._observe(own_reward, reward)
        self._steps_left -= 1
        if self._steps_left > 0:
            return dm_env.TimeStep(dm_env.StepType.MID, reward, _ONE, observation)
        if self._log:
            self._log.finish_episode()
        # None of these tasks terminates: an episode always ends on its time limit.
        return dm_env.TimeStep(dm_env.StepType.LAST, reward, _ONE, observation)

    def observation_spec(self) -> Any:
        shown = self._objectives and self._objectives.observed
        objectives = self._objectives.example() if self._objectives and shown else None
        return self._observer.spec(self._observed_constraints(), objectives)

    def action_spec(self) -> specs.BoundedArray:
        return self._action_spec

    def reward_spec(self) -> specs.Array:
        return specs.Array((), np.float32, "reward")

    def discount_spec(self) -> specs.BoundedArray:
        return specs.BoundedArray((), np.float32, 0, 1, "discount")

    def factory(self) -> Callable[[int], Any]:
        """A function from a seed to a fresh environment like this one."""
        return functools.partial(RealWorldEnvironment, self.settings, log_output=None)

    def control_timestep(self) -> float:
        """The seconds between two steps."""
        return float(self.physics.timestep() * self._sub_steps)

    @property
    def perturbation(self) -> dict[str, float]:
        """The perturbed parameter and its value in this episode; empty if there is none."""
        return {self._schedule.param: self._schedule.value} if self._schedule else {}

    @property
    def has_schedule(self) -> bool:
        """Whether an episode's perturbation depends on the episodes before it."""
        return bool(self._schedule and self._schedule.has_memory)

    @property
    def carries_over(self) -> bool:
        """Whether an episode starts with delayed values of the one before."""
        return self._signals.has_delay and not self.settings.isolate_episodes

    @property
    def logs_path(self) -> str | None:
        return self._log.path if self._log else None

    def write_logs(self) -> None:
        """Writes all finished episodes to `logs_path`, if there is one."""
        if self._log:
            self._log.write()

    def __getstate__(self) -> dict[str, Any]:
        # Two logs would replace each other's file.
        return {**vars(self), "_log": None, "_rebuilder": None, "_stepper": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._bind_physics()

    @property
    def _domain(self) -> Domain:
        return DOMAINS[self.settings.domain]

    def _bind_physics(self) -> None:
        """Makes the parts that point into MuJoCo's memory."""
        self._stepper = Stepper(self.physics, self._sub_steps)
        if self._schedule:
            xml = self._domain.model(getattr(suite, self._domain.name), self.settings.task)
            self._rebuilder = Rebuilder(self.physics, xml)

    def _start_challenges(self) -> None:
        given, rngs = self._specs, _generators(self.seed)
        self._schedule = Schedule.of(given.get("perturb_spec"), self._domain, next(rngs))
        self._objectives = Objectives.of(given.get("multiobj_spec"), self.task)
        self._observer = Observer(
            self.task.get_observation(self.physics),
            self._domain.vectors,
            given.get("dimensionality_spec"),
            self._is_flat,
            next(rngs),
        )
        bounds = self.task.action_spec(self.physics)
        self._action_spec = specs.BoundedArray(
            bounds.shape, np.float32, bounds.minimum, bounds.maximum
        )
        self._signals = signals(
            given.get("delay_spec"), given.get("noise_spec"), bounds, self._observer.size, rngs
        )
        self._steps_left = 0.0

    def _load_task(self, options: Options, seed: Seed) -> None:
        settings, domain = self.settings, self._domain
        keywords = Options("keywords", settings.specs, settings.specs)
        task_options = {key: keywords.switch(key, default=True) for key in domain.task_options}
        timing: dict[str, float] = {}
        if options.get("n_sub_steps") is not None:
            timing["n_sub_steps"] = options.count("n_sub_steps", minimum=1)
        if options.get("control_timestep") is not None:
            timing["control_timestep"] = options.number("control_timestep")
        plain = suite.load(domain.name, settings.task, {"random": seed, **task_options}, timing)
        self.physics, self.task = plain.physics, plain.task
        self._sub_steps = round(plain.control_timestep() / self.physics.timestep())
        self._step_limit = (settings.time_limit or domain.time_limit) / self.control_timestep()

    def _open_log(self, output: LogOutput, options: Options) -> Log | None:
        every = options.count("log_every", default=100, minimum=1)
        logs_variables = options.switch("log_safety_vars")
        meta: dict[str, Any] = {"task_name": self._domain.logged_name}
        if self._safety:
            meta["safety_constraints"] = list(self.task.constraints)
            if logs_variables:
                meta["safety_vars"] = [*self._domain.safety_variables(self.physics), "actions"]
        return Log(output, every, meta) if output else None

    def _checked(self, action: Any) -> Array:
        spec = self._action_spec
        try:
            copied = np.array(action, np.float64)
        except (TypeError, ValueError):
            copied = np.array(np.nan)
        if copied.shape != spec.shape or not all(map(math.isfinite, copied.tolist())):
            raise ValueError(
                f"An action must be finite numbers of the shape {spec.shape}, from {spec.minimum} "
                f"to {spec.maximum}, not {action!r}."
            )
        return copied

    def _observed_constraints(self) -> Array | None:
        return self.task.constraints_obs if self._safety and self._safety.observed else None

    def _observe(self, own_reward: float, delivered_reward: Any) -> Any:
        objectives = self._objectives.values(own_reward) if self._objectives else None
        if self._log:
            safety = self._safety
            constraints = self.task.constraints_obs if safety else None
            variables = safety.variables if safety else None
            self._log.rows.append(Row(delivered_reward, constraints, variables, objectives))
        readings = self._observer.join(self.task.get_observation(self.physics))
        return self._observer.observe(
            self._signals.observation(readings),
            self._observed_constraints(),
            objectives if self._objectives and self._objectives.observed else None,
        )


def _generators(seed: Seed) -> Iterator[np.random.Generator]:
    """Independent streams for the challenges, which leave the task's own random numbers alone."""
    root = np.random.SeedSequence(None if seed is None else seed_number(seed))
    return (np.random.default_rng(root.spawn(1)[0]) for _ in itertools.count())
