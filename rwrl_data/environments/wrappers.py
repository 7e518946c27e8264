"""Environments that show another one's observations differently."""

import functools
from collections.abc import Sequence
from typing import Any

import dm_env
import numpy as np
import tree
from dm_env import specs

from rwrl_data.store.layout import Leaf
from rwrl_data.support import nests

_SINGLE = {np.dtype(np.float64): np.dtype(np.float32), np.dtype(np.int64): np.dtype(np.int32)}


class Wrapper(dm_env.Environment):  # type: ignore[misc]
    """Passes everything on, with each time step through `convert`."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def convert(self, step: dm_env.TimeStep) -> dm_env.TimeStep:
        raise NotImplementedError

    def convert_spec(self, spec: Any) -> Any:
        return spec

    def reset(self) -> dm_env.TimeStep:
        return self.convert(self.inner.reset())

    def step(self, action: Any) -> dm_env.TimeStep:
        return self.convert(self.inner.step(action))

    def observation_spec(self) -> Any:
        return self.convert_spec(self.inner.observation_spec())

    def action_spec(self) -> Any:
        return self.convert_spec(self.inner.action_spec())

    def reward_spec(self) -> Any:
        return self.convert_spec(self.inner.reward_spec())

    def discount_spec(self) -> Any:
        return self.convert_spec(self.inner.discount_spec())

    def close(self) -> None:
        self.inner.close()

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name.startswith("__"):  # Both are asked for while it is copied.
            raise AttributeError(name)
        return getattr(self.inner, name)


class SinglePrecision(Wrapper):
    """Casts to float32. `make` builds another environment like it from a seed."""

    def __init__(self, inner: Any, make: Any) -> None:
        super().__init__(inner)
        self._make = make

    def factory(self) -> Any:
        return self._make

    def convert(self, step: dm_env.TimeStep) -> dm_env.TimeStep:
        def single(value: Any) -> Any:
            array = np.asarray(value)
            return None if value is None else array.astype(_SINGLE.get(array.dtype, array.dtype))

        return dm_env.TimeStep(step.step_type, *tree.map_structure(single, step[1:]))

    def convert_spec(self, spec: Any) -> Any:
        return tree.map_structure(lambda x: x.replace(dtype=_SINGLE.get(x.dtype, x.dtype)), spec)


class Conformed(Wrapper):
    """Observations in the shapes and dtypes of a dataset's `leaves`, or as their flat vector."""

    dataset_mean: float | None = None  # The dataset's mean return, if that is known.

    def __init__(self, inner: Any, leaves: Sequence[Leaf], flat: bool) -> None:
        super().__init__(inner)
        self._leaves, self._flat = leaves, flat

    def factory(self) -> Any:
        return functools.partial(_conformed, self.inner.factory(), self._leaves, self._flat)

    def convert(self, step: dm_env.TimeStep) -> dm_env.TimeStep:
        given = nests.flatten(step.observation, ("observation",))
        if self._flat:
            parts = [given[leaf.path] for leaf in self._leaves]
            return step._replace(observation=np.concatenate(parts, axis=None, dtype=np.float32))
        leaves = (
            (x.path[1:], np.asarray(given[x.path], x.dtype).reshape(x.shape)) for x in self._leaves
        )
        return step._replace(observation=nests.unflatten(leaves))

    def observation_spec(self) -> Any:
        if self._flat:
            return specs.Array(
                [sum(leaf.width for leaf in self._leaves)], np.float32, "observation"
            )
        return nests.unflatten(
            (x.path[1:], specs.Array(x.shape, x.dtype, x.name)) for x in self._leaves
        )


class History(Wrapper):
    """The latest observations, the newest last. An episode's first repeats. See `transitions`."""

    def __init__(self, inner: Any, steps: int, flat: bool) -> None:
        super().__init__(inner)
        self._steps, self._flat = steps, flat
        self._latest: list[Any] = []

    def factory(self) -> Any:
        return functools.partial(_history, self.inner.factory(), self._steps, self._flat)

    def convert(self, step: dm_env.TimeStep) -> dm_env.TimeStep:
        earlier = [step.observation] * self._steps if step.first() else self._latest
        self._latest = [*earlier[1:], step.observation]
        combine = np.concatenate if self._flat else np.stack
        return step._replace(observation=tree.map_structure(lambda *x: combine(x), *self._latest))

    def observation_spec(self) -> Any:
        def widened(spec: specs.Array) -> specs.Array:
            shape = (self._steps * spec.shape[0],) if self._flat else (self._steps, *spec.shape)
            return spec.replace(shape=shape)

        return tree.map_structure(widened, self.inner.observation_spec())


def _history(make: Any, steps: int, flat: bool, seed: int) -> History:
    return History(make(seed), steps, flat)


def _conformed(make: Any, leaves: Sequence[Leaf], flat: bool, seed: int) -> Conformed:
    return Conformed(make(seed), leaves, flat)
