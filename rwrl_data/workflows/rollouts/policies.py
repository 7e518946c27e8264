"""Policies: the built-in ones, a user's, and noise on top of either."""

import importlib
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tree

from rwrl_data.support.arguments import real_number
from rwrl_data.support.arrays import Array, as_array
from rwrl_data.support.errors import unknown_name
from rwrl_data.support.nests import Nest

Policy: TypeAlias = str | Callable[[Nest], Nest]
Choice: TypeAlias = tuple[Nest, Mapping[str, Any]]  # An action, and the policy's extras.

_BUILT_IN = ("random", "swingup", "MODULE:FUNCTION")

# From a linear-quadratic regulator of the upright pole: x, angle, and their velocities.
_BALANCE_GAINS = np.array([0.93, 7.44, 1.13, 1.82])
_SQUARED_FREQUENCY = 14.25  # Of the hanging pole's small swings.


def swingup(observation: Nest) -> Array:
    """Cartpole: pumps the pole's energy to that of the top, and balances it there."""
    (x, cosine, sine), (speed, spin) = observation["position"], observation["velocity"]
    if cosine > 0.85:
        force = _BALANCE_GAINS @ [x, np.arctan2(sine, cosine), speed, spin]
    else:
        energy = spin**2 / (2 * _SQUARED_FREQUENCY) + cosine - 1
        force = 0.65 * energy * np.tanh(13 * spin * cosine) - 0.27 * x - 0.08 * speed
    return np.array([min(max(force, -1), 1)])


class Actor:
    """A policy bound to one environment, with its own random numbers for action noise."""

    def __init__(self, policy: Policy, environment: Any, noise: float, seed: int) -> None:
        if not hasattr(environment, "action_spec"):
            raise TypeError(
                f"Expected a dm_env or Gymnasium environment, not {environment!r}. It goes before "
                "the policy, and rd.environment_for makes a dataset's."
            )
        self.environment = environment
        self._spec, self._noise = environment.action_spec(), real_number("noise", noise)
        self._rng = np.random.default_rng([seed, 1])
        if policy == "swingup":
            _check_is_cartpole(environment.observation_spec())
        self._policy = self._random if policy == "random" else _resolve(policy)
        if isinstance(self._policy, type):
            raise TypeError(f"The policy {name_of(policy)} is a class. Give an instance of it.")
        if callable(seed_policy := getattr(self._policy, "seed", None)):
            seed_policy(seed)

    def start_episode(self) -> None:
        if callable(reset := getattr(self._policy, "reset", None)):
            reset()

    def act(self, observation: Nest, chunk: int | None) -> list[Choice]:
        """What to play next: one action, or the first `chunk` of the policy's run of actions."""
        if chunk and self._is_built_in:
            raise ValueError("chunk= is for a policy that returns a run of actions.")
        action, extras = self._split(self._policy(observation))
        return [(self._final_action(x), extras) for x in self._first_of(action, chunk)]

    @staticmethod
    def act_together(
        actors: Sequence["Actor"], observations: Sequence[Nest], chunk: int | None
    ) -> list[list[Choice]]:
        """Calls the actors' shared policy once, on a batch. Rows beyond the actors are padding."""
        first = actors[0]
        if first._is_built_in:  # These take no batches.
            return [actor.act(x, chunk) for actor, x in zip(actors, observations, strict=False)]
        batch = tree.map_structure(lambda *rows: np.stack(rows), *observations)
        actions, _ = first._split(first._policy(batch))

        def rows_of(spec: Any, values: Any) -> Array:
            rows = np.asarray(values)
            shape = (
                len(observations),
                *((*rows.shape[1:2], chunk)[:1] if chunk else ()),
                *spec.shape,
            )
            if rows.shape != shape:
                run = ", with a second axis of steps for chunk=" * bool(chunk)
                raise ValueError(
                    f"With num_envs={len(observations)}, the policy gets a batch and must give "
                    f"actions of the shape {(len(observations), *spec.shape)}{run}, "
                    f"not {rows.shape}."
                )
            return rows

        actions = tree.map_structure_up_to(first._spec, rows_of, first._spec, actions)
        own = (tree.map_structure(operator.itemgetter(row), actions) for row in range(len(actors)))
        return [
            [(actor._final_action(x), {}) for x in actor._first_of(action, chunk)]
            for actor, action in zip(actors, own, strict=True)
        ]

    @property
    def _is_built_in(self) -> bool:
        return self._policy in (self._random, swingup)

    def _first_of(self, output: Nest, chunk: int | None) -> list[Nest]:
        if chunk is None:
            return [output]

        def run_of(spec: Any, values: Any) -> Array:
            run = as_array(values, "The policy's actions")
            if run.shape[1:] != spec.shape or run.shape[:1] < (chunk,):
                raise ValueError(
                    f"With chunk={chunk}, the policy must give at least so many actions, in the "
                    f"shape {(chunk, *spec.shape)}; not {run.shape}."
                )
            return run

        runs = tree.map_structure_up_to(self._spec, run_of, self._spec, output)
        return [tree.map_structure(operator.itemgetter(step), runs) for step in range(chunk)]

    def _split(self, output: Any) -> Choice:
        """Splits an output `(action, dict)`, unless the action spec itself is such a pair."""
        is_pair = type(output) is tuple and len(output) == 2
        if not is_pair or not isinstance(output[1], Mapping | None):
            return output, {}
        extras, spec = output[1] or {}, self._spec
        second = spec[1] if isinstance(spec, list | tuple) and len(spec) == 2 else None
        is_action = isinstance(second, Mapping) and second.keys() == extras.keys()
        return (output, {}) if is_action else (output[0], extras)

    def _final_action(self, action: Nest) -> Nest:
        """The action that the environment gets: checked, with noise, in the spec's dtypes."""
        if hasattr(self._spec, "shape"):
            return self._final_leaf(self._spec, action)
        return tree.map_structure_up_to(self._spec, self._final_leaf, self._spec, action)

    def _final_leaf(self, spec: Any, action: Any) -> Array:
        values = np.asarray(action)
        is_float = spec.dtype.kind == "f"
        is_valid = values.shape == spec.shape and values.dtype.kind in "biuf"
        if not (
            is_valid
            and (np.isfinite(values) if is_float else values == values.astype(spec.dtype)).all()
        ):
            is_run = values.ndim > len(spec.shape) and values.shape[1:] == spec.shape
            raise ValueError(
                f"The policy gave the action {action!r}, but the environment takes finite "
                f"{spec.dtype} values of the shape {spec.shape}."
                + " To play a run of actions, pass rd.evaluate chunk=."
                * is_run
            )
        if self._noise:
            if not is_float:
                raise ValueError(f"noise needs continuous actions, and these are {spec.dtype}.")
            values = values + self._rng.normal(0, self._noise, spec.shape)
            if hasattr(spec, "minimum"):
                values = np.clip(values, spec.minimum, spec.maximum)
        return np.array(values, spec.dtype)

    def _random(self, _: Nest) -> Nest:
        def draw(spec: Any) -> Any:
            if (
                not hasattr(spec, "minimum")
                or not np.isfinite([spec.minimum.min(), spec.maximum.max()]).all()
            ):
                raise ValueError(f"The random policy needs actions with finite bounds, not {spec}.")
            if spec.dtype.kind == "f":
                return self._rng.uniform(spec.minimum, spec.maximum, spec.shape)
            return self._rng.integers(spec.minimum, spec.maximum, spec.shape, endpoint=True)

        return tree.map_structure(draw, self._spec)


def _resolve(policy: Policy) -> Callable[[Nest], Nest]:
    """The function that a policy other than 'random' stands for."""
    if callable(policy):
        return policy
    if policy == "swingup":
        return swingup
    module, _, name = str(policy).partition(":")
    if not module or not name:
        raise unknown_name("policy", policy, _BUILT_IN)
    if os.getcwd() not in sys.path:  # `python -m` adds it, but an installed command doesn't.
        sys.path.append(os.getcwd())
    try:
        function = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Can't import the policy {policy!r}: {error}. Name a module that is installed or "
            "in the working directory, without '.py'."
        ) from error
    if not callable(function):
        raise ValueError(f"The module {module!r} has no function {name!r}.")
    return function


def name_of(policy: object) -> str:
    """The name of a policy, function or object in a dataset's metadata."""
    if isinstance(policy, str):
        return policy
    named: Any = policy if hasattr(policy, "__qualname__") else type(policy)
    return f"{named.__module__}:{named.__qualname__}"


def _check_is_cartpole(spec: Nest) -> None:
    shapes = (
        {key: x.shape for key, x in spec.items() if hasattr(x, "shape")}
        if isinstance(spec, Mapping)
        else {}
    )
    if (shapes.get("position"), shapes.get("velocity")) != ((3,), (2,)):
        raise ValueError(
            "The policy 'swingup' is for cartpole, with nested observations. "
            "Valid here: random, MODULE:FUNCTION."
        )
