"""dm_env's specs and Gymnasium's spaces, each from the other."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces


def space_of(spec: Any, scalar_shape: tuple[int, ...] = ()) -> spaces.Space[Any]:
    from dm_env import specs

    if isinstance(spec, Mapping):
        # Sorted, so that Gymnasium's FlattenObservation gives the columns of `flat=True`.
        return spaces.Dict({key: space_of(spec[key], scalar_shape) for key in sorted(spec)})
    if isinstance(spec, list | tuple):
        return spaces.Tuple(space_of(part, scalar_shape) for part in spec)
    if isinstance(spec, specs.DiscreteArray):
        return spaces.Discrete(spec.num_values)
    if isinstance(spec, specs.BoundedArray):
        bounds = spec.minimum, spec.maximum
    elif spec.dtype.kind in "iu":
        bounds = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    elif spec.dtype.kind in "bf":
        bounds = (0, 1) if spec.dtype.kind == "b" else (-np.inf, np.inf)
    else:
        raise TypeError(f"Gymnasium's spaces hold numbers, but {spec.name!r} is {spec.dtype}.")
    shape = spec.shape or scalar_shape
    low, high = (np.full(shape, bound, spec.dtype) for bound in bounds)
    return spaces.Box(low, high, shape, spec.dtype)


def spec_of(space: spaces.Space[Any]) -> Any:
    from dm_env import specs

    if isinstance(space, spaces.Dict):
        return {key: spec_of(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(spec_of, space))
    bounds: tuple[Any, Any]
    if isinstance(space, spaces.Box):
        bounds = space.low, space.high
    elif isinstance(space, spaces.Discrete):
        bounds = space.start, space.start + space.n - 1
    elif isinstance(space, spaces.MultiDiscrete):
        bounds = space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        bounds = 0, 1
    elif isinstance(space, spaces.Text):
        return specs.StringArray(())
    else:
        raise TypeError(f"The space {space} has no fixed shape, so its values can't be stored.")
    return specs.BoundedArray(space.shape, space.dtype, *bounds)


def member_of(space: spaces.Space[Any], value: Any) -> Any:
    """`value` with the types that Gymnasium's checks and environments expect."""
    if isinstance(space, spaces.Dict):
        return {key: member_of(part, value[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(member_of, space, value))
    if isinstance(space, spaces.Text):
        return str(value)
    if isinstance(space, spaces.Discrete):
        return int(value)
    array = np.asarray(value, space.dtype)
    return np.atleast_1d(array) if space.shape == (1,) else array
