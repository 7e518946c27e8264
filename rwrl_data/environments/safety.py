"""`safety_spec`: constraints on the state, evaluated at every step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.environments.domain import Bound, Constraint, Domain, action_roc_constraint
from rwrl_data.environments.options import Options
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import unknown_name


class Safety:
    """The constraints. Their state is kept on the task, where users' own functions read it."""

    def __init__(self, options: Options, domain: Domain, task_name: str, task: Any) -> None:
        self.observed = options.switch("observations", default=True)
        self.variables: dict[str, Any] = {}
        self._task, self._read_variables = task, domain.safety_variables
        defaults = domain.limits(task_name, options.number("safety_coeff", default=1, high=1))
        task.constraints = _constraints(options.get("constraints", domain.constraints), domain)
        task.limits = _limits(options.get("limits", defaults), defaults, task.constraints)
        task.previous_control = None
        task.constraints_obs = np.ones(len(task.constraints), bool)

    @classmethod
    def of(cls, spec: Any, domain: Domain, task_name: str, task: Any) -> "Safety | None":
        keys = ("observations", "safety_coeff", "limits", "constraints")
        options = Options.if_enabled("safety_spec", spec, *keys)
        task.safety_enabled = bool(options)
        return cls(options, domain, task_name, task) if options else None

    def evaluate(self, physics: Any, *, at_reset: bool) -> None:
        task = self._task
        task.previous_control = None if at_reset else self.variables["actions"]
        self.variables = {**self._read_variables(physics), "actions": physics.control()}
        results = (np.all(holds(task, self.variables)) for holds in task.constraints.values())
        task.constraints_obs = np.fromiter(results, bool)


def constraint_names(environment: Any) -> list[str]:
    """The names of an environment's constraints. Empty unless its task has safety on."""
    task: Any = getattr(environment, "task", None)
    return list(task.constraints) if getattr(task, "safety_enabled", False) else []


def broken_constraints(environment: Any) -> Array:
    """For each of `constraint_names`, whether the environment's present state breaks it."""
    task: Any = getattr(environment, "task", None)
    holds = task.constraints_obs if getattr(task, "safety_enabled", False) else ()
    return np.logical_not(holds)


def _constraints(given: Any, domain: Domain) -> dict[str, Constraint]:
    """From names to functions. A built-in constraint may be given by its name."""
    offered: dict[str, Constraint] = {**domain.constraints}
    offered["action_roc_constraint"] = action_roc_constraint
    if isinstance(given, list | tuple):
        named = {getattr(item, "__name__", str(item)): item for item in given}
        given = named if len(named) == len(given) else None
    if not isinstance(given, Mapping) or not given:
        raise ValueError(
            "safety_spec['constraints'] must map names to functions of (task, safety variables), "
            f"or list some of {', '.join(offered)}, each once."
        )
    for function in given.values():
        if not callable(function) and str(function) not in offered:
            raise unknown_name(f"constraint of {domain.name}", function, offered)
    return {name: x if callable(x) else offered[x] for name, x in given.items()}


def _limits(
    given: Any, defaults: Mapping[str, Any], used: Mapping[str, Constraint]
) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"safety_spec['limits'] must be a dict like {defaults}, not {given!r}.")
    built_in = [x for x in used.values() if isinstance(x, Bound) or x is action_roc_constraint]
    if len(built_in) == len(used):  # A user's own function may read any key.
        Options("safety_spec['limits']", given, defaults)
    for key in (x.key if isinstance(x, Bound) else "action_roc_constraint" for x in built_in):
        shape = np.shape(defaults[key])
        value = np.asarray(given.get(key))
        fits = value.shape == shape or (value.size == 1 and not shape)
        if not fits or value.dtype.kind not in "iuf" or np.isnan(value).any():
            raise ValueError(
                f"safety_spec['limits'] replaces all limits, so it needs {key!r}, "
                f"with a value like {np.asarray(defaults[key]).tolist()}."
            )
    return dict(given)
