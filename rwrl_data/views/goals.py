"""Goals: a second observation for each sample, as goal-conditioned learners need."""

from typing import Any

import numpy as np

from rwrl_data.store.store import Store
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array
from rwrl_data.transforms.transform import UsersFunction
from rwrl_data.views.keys import generator
from rwrl_data.views.plans import GoalRule
from rwrl_data.views.reader import ObservationReader
from rwrl_data.views.steps import StepView
from rwrl_data.views.view import Derived, Transformed, View, checked_view, layers_of, rebuilt_on

_PROBED_SAMPLES = 32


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
        >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
        >>> episodes = rd.Episodes.from_episodes([episode, episode])
        >>> batch = rd.goals(rd.transitions(episodes), current=0, future=1, random=0).sample(64)
        >>> bool((batch.extras["goal"] == batch.observation + batch.extras["goal_steps"]).all())
        True
    """
    rule, layers = GoalRule(current, future, random, gamma, name), layers_of(checked_view(view))
    if not isinstance(layers[0], StepView):
        raise TypeError(f"Expected a view of transitions or windows, not {view!r}.")
    # Goals go beneath all transforms, which then treat them as they do any observation.
    depth = 1 + sum(isinstance(layer, Goals) for layer in layers)
    with_goals = rebuilt_on(Goals(layers[depth - 1], rule), layers[depth:])
    for layer in layers_of(with_goals):
        if isinstance(layer, Transformed) and isinstance(layer._transform, UsersFunction):
            _check_passes_goals(layer, name)
    return with_goals


class Goals(Derived):
    def __init__(self, inner: View[Any], rule: GoalRule) -> None:
        super().__init__(inner)
        base = layers_of(inner)[0]
        assert isinstance(base, StepView) and self._form
        taken = {*base._reader.options.extras, *self._form.goals}
        if taken & {rule.name, f"{rule.name}_steps"}:
            raise ValueError(f"The view has the extra {rule.name!r} already. Pass another name=.")
        self._rule, self._store = rule, base._store
        self._reader = ObservationReader(base._store.layout, base._reader.options)
        self._form = self._form._replace(goals=(*self._form.goals, rule.name))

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


def _check_passes_goals(layer: Transformed, name: str) -> None:
    """A user's function knows nothing of a goal that is added after it."""
    with layer._space.lock:
        indices = np.linspace(0, len(layer) - 1, min(len(layer), _PROBED_SAMPLES)).astype(np.int64)
        given, returned = (view.draw(indices, 0) for view in (layer._inner, layer))
    if not hasattr(given, "observation"):
        given, returned = given[0], returned[0] if isinstance(returned, tuple) else None  # A pair.
    before, after = (nests.flatten(getattr(x, "observation", {})) for x in (given, returned))
    is_same = before.keys() == after.keys() and all(
        np.array_equal(x, after[path], equal_nan=x.dtype.kind == "f") for path, x in before.items()
    )
    if not is_same or name not in getattr(returned, "extras", ()):
        raise ValueError(
            f"{layer._transform.name} changes the observation or drops the extras, so the goals "
            f"would be in another form. Write rd.goals(view).map(...), and change extras[{name!r}] "
            "there too."
        )
