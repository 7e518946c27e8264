"""Goals: a second observation for each sample, as goal-conditioned learners need."""

from typing import Any

import numpy as np

from rwrl_data.core.samples import Pair
from rwrl_data.store import kernel
from rwrl_data.store.backend import Backend
from rwrl_data.store.store import Store
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array
from rwrl_data.transforms.transform import SampleSpec, UsersFunction
from rwrl_data.views.keys import generator
from rwrl_data.views.plans import GoalRule
from rwrl_data.views.reader import ObservationReader
from rwrl_data.views.steps import StepView
from rwrl_data.views.view import (
    Derived,
    Transformed,
    View,
    checked_view,
    example_batch,
    layers_of,
    rebuilt_on,
)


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
    rule, layers = GoalRule(current, future, random, gamma, name), layers_of(checked_view(view))
    if not isinstance(layers[0], StepView):
        raise TypeError(f"Expected a view of transitions or windows, not {view!r}.")
    # Goals go beneath all transforms, which then treat them as they do any observation.
    depth = 1 + sum(isinstance(layer, Goals) for layer in layers)
    with_goals: View[Any] = Goals(layers[depth - 1], rule)
    for layer in layers[depth:]:
        with_goals = rebuilt_on(with_goals, [layer])
        if isinstance(layer, Transformed) and isinstance(layer._transform, UsersFunction):
            with_goals = Transformed(
                layers_of(with_goals)[-2], _BeforeGoals(layer._transform, name)
            )
    example_batch(with_goals)  # Most maps that change observations show it at once.
    return with_goals


class Goals(Derived):
    def __init__(self, inner: View[Any], rule: GoalRule) -> None:
        super().__init__(inner)
        base = layers_of(inner)[0]
        assert isinstance(base, StepView) and self._sample_spec
        taken = {*base._reader.options.extras, *self._sample_spec.goals}
        if taken & {rule.name, f"{rule.name}_steps"}:
            raise ValueError(f"The view has the extra {rule.name!r} already. Pass another name=.")
        self._rule, self._store = rule, base._store
        self._reader = ObservationReader(base._store.layout, base._reader.options)
        self._sample_spec = self._sample_spec._replace(goals=(*self._sample_spec.goals, rule.name))

    def _on(self, inner: View[Any]) -> View[Any]:
        return Goals(inner, self._rule)

    def _step(self) -> dict[str, Any]:
        return {"goals": dict(vars(self._rule))}

    def _fetch(self, keys: Array, rng: Any, store: Store | None = None) -> Any:
        rng = generator(rng) if store is None else rng
        batch, name = self._inner._fetch(keys, rng, store), self._rule.name
        plan, steps = self._rule.plan(store or self._store, keys, rng)
        extras = {**dict(batch.extras), name: self._reader.read(plan), f"{name}_steps": steps}
        return nests.rebuilt(batch, (*batch[:-1], extras))


class _BeforeGoals(UsersFunction):
    """A user's function that knows nothing of a goal, and so must leave observations alone."""

    def __init__(self, function: UsersFunction, goal: str) -> None:
        vars(self).update(vars(function))
        self._goal = goal

    def apply(self, batch: Any, rng: Any, form: SampleSpec | None, backend: Backend) -> Any:
        before = _observation_of(batch)
        if is_on_host := backend is kernel.host:
            before = {path: leaf.copy() for path, leaf in before.items()}  # It may write to them.
        result = super().apply(batch, rng, form, backend)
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
