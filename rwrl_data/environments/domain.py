"""What describes a domain, and the kinds of constraint that domains are made of."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Variables: TypeAlias = Mapping[str, Any]
Constraint: TypeAlias = Callable[[Any, Variables], Any]  # Of the task and the safety variables.


class Edit(NamedTuple):
    """Sets an attribute of every element at an XPath to these numbers."""

    path: str
    attribute: str
    numbers: Sequence[float]


class Parameter(NamedTuple):
    """A property of the model that can be perturbed, with its defaults."""

    start: float
    min: float
    max: float
    std: float
    edits: Callable[[float], list[Edit]]


@dataclasses.dataclass(frozen=True)
class Bound:
    """The constraint `holds(safety variables, task.limits[key])`."""

    key: str
    holds: Callable[[Variables, Any], Any]

    def __call__(self, task: Any, variables: Variables) -> Any:
        return self.holds(variables, task.limits[self.key])


def below(key: str, *names: str) -> Bound:
    """Holds while every component of the variables is below the limit, in magnitude."""
    return Bound(key, functools.partial(_are_below, names))


def above(key: str, name: str) -> Bound:
    return Bound(key, functools.partial(_is_above, name))


def _are_below(names: Sequence[str], variables: Variables, limit: Any) -> bool:
    return all(np.abs(variables[name]).max() < limit for name in names)


def _is_above(name: str, variables: Variables, limit: Any) -> Any:
    return variables[name] > limit


def action_roc_constraint(task: Any, variables: Variables) -> bool:
    """Holds at a reset, and then while no component of the control changes by the limit or more.

    Args:
        task: the environment's, which has the limit in `limits["action_roc_constraint"]`.
        variables: the safety variables of a state.

    Returns:
        Whether the constraint holds.

    Example:
        >>> safety = {"enable": True, "constraints": {"smooth": rwrl.action_roc_constraint}}
        >>> env = rd.environment(None, "cartpole", "balance", safety_spec=safety)
        >>> env.reset().observation["constraints"].tolist()
        [True]
    """
    if task.previous_control is None:
        return True
    change = np.abs(variables["actions"] - task.previous_control)
    return bool((change < task.limits["action_roc_constraint"]).all())


@dataclasses.dataclass(frozen=True)
class Domain:
    """A dm_control domain, and what the challenges need to know of it."""

    name: str
    tasks: tuple[str, ...]
    logged_name: str
    time_limit: float
    model: Callable[[Any, str], bytes | str]  # From dm_control's module and a task, to its XML.
    parameters: Mapping[str, Parameter]  # The first is the default.
    combined: tuple[str, Sequence[tuple[float, float]]]  # A parameter; its easy to hard ranges.
    safety_variables: Callable[[Any], dict[str, Any]]  # Of the physics.
    constraints: Mapping[str, Bound]
    limits: Callable[[str, float], dict[str, Any]]  # Of the task and safety_coeff.
    vectors: tuple[str, ...] = ()  # Scalar observations that the suite gives the shape (1,).
    start: Callable[[Any, np.random.RandomState], None] | None = None  # In place of the task's.
    task_options: tuple[str, ...] = ()
    timing_options: tuple[str, ...] = ()


def named(tag: str, *names: str) -> str:
    """The XPath of the elements with these names."""
    return "|".join(f"//{tag}[@name='{name}']" for name in names)


def default(class_name: str, tag: str) -> str:
    """The XPath of a class's default for a kind of element."""
    return f"//default[@class='{class_name}']/{tag}"


def setting(path: str, attribute: str) -> Callable[[float], list[Edit]]:
    """The edits of a parameter that is one attribute."""
    return lambda value: [Edit(path, attribute, [value])]


def friction(path: str, value: float) -> Edit:
    return Edit(path, "friction", [value, 0.1, 0.1])
