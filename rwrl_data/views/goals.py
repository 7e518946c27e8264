"""Goals: a second observation for each sample, as goal-conditioned learners need."""

from typing import Any

import numpy as np

from rwrl_data.core.samples import Pair
from rwrl_data.store import kernel
from rwrl_data.store.backend import Backend
from rwrl_data.support import nests
from rwrl_data.transforms.transform import SampleSpec, UsersFunction
from rwrl_data.views.plans import GoalRule, SequenceSpan
from rwrl_data.views.view import RecordView, View, example_batch, record_of


def goals(
    view: View[Any],
    *,
    current: float = 0.2,
    future: float = 0.5,
    random: float = 0.3,
    gamma: float | None = 0.99,
    name: str = "goal",
) -> View[Any]:
    """The view with a goal for each sample: an observation in the view's own form.

    Rewards stay as they are; set them with `map`. It can be applied twice, under two names.

    Args:
        view: of transitions or windows, or any view on those. A window's goal is for its step t.
        current: the probability that the goal is the sample's own observation.
        future: that it is one k ≥ 1 steps ahead, and at most its episode's last stored one.
        random: that it is the observation of a transition drawn uniformly from the whole source.
        gamma: P(k) = (1 − γ)·γ^(k−1). None draws uniformly among the observations ahead.
        name: `extras[name]` is the goal, and `extras[name + "_steps"]` is 0, k or −1.

    Returns:
        A `View` of the same length.

    Raises:
        TypeError: `view` is of another kind.
        ValueError: the probabilities don't sum to 1, the name is taken, or `view` has a `map` that
            changes observations, which the goals would miss.

    Example:
        >>> episodes = rd.Episodes.example()
        >>> batch = rd.goals(rd.transitions(episodes), current=0, future=1, random=0).sample(64)
        >>> bool((batch.extras["goal"] == batch.observation + batch.extras["goal_steps"]).all())
        True
    """
    rule, record = GoalRule(current, future, random, gamma, name), record_of(view)
    if record.span is None or isinstance(record.span, SequenceSpan):
        raise TypeError(f"Expected a view of transitions or windows, not {view!r}.")
    taken = {*record.options.extras, *record.options.sums, *(goal.name for goal in record.goals)}
    if taken & {name, f"{name}_steps"}:
        raise ValueError(f"The view has the extra {name!r} already. Pass another name=.")
    transforms = tuple(
        _BeforeGoals(transform, name) if isinstance(transform, UsersFunction) else transform
        for transform in record.transforms
    )
    with_goals = RecordView(record._replace(goals=(*record.goals, rule), transforms=transforms))
    example_batch(with_goals)  # Most maps that change observations show it at once.
    return with_goals


class _BeforeGoals(UsersFunction):
    """A `map` that was added before `rd.goals`. It must leave observations as the goals are."""

    def __init__(self, function: UsersFunction, goal: str) -> None:
        vars(self).update(vars(function))
        self._goal = goal

    def apply(self, batch: Any, rng: Any, spec: SampleSpec | None, backend: Backend) -> Any:
        before = _observation_of(batch)
        if is_on_host := backend is kernel.host:
            before = {path: leaf.copy() for path, leaf in before.items()}  # It may write to them.
        result = super().apply(batch, rng, spec, backend)
        after = _observation_of(result)
        is_same = before.keys() == after.keys() and all(
            np.array_equal(x, after[path], x.dtype.kind == "f") if is_on_host else x is after[path]
            for path, x in before.items()
        )
        if not is_same or self._goal not in getattr(_first_of(result), "extras", ()):
            raise ValueError(
                f"{self.name} changes the observation or drops the extras, so the goals would be "
                f"in another form. Write rd.goals(view).map(...), and change "
                f"extras[{self._goal!r}] there too."
            )
        return result


def _first_of(batch: Any) -> Any:
    return batch.first if isinstance(batch, Pair) else batch


def _observation_of(batch: Any) -> dict[nests.Path, Any]:
    return nests.flatten(getattr(_first_of(batch), "observation", {}))
