"""Transitions of one step or of n."""

from typing import Any

import numpy as np

from rwrl_data.core import nests
from rwrl_data.core.arguments import whole_number
from rwrl_data.core.arrays import Array
from rwrl_data.core.layout import DISCOUNT, REWARD
from rwrl_data.core.nests import Nest
from rwrl_data.core.samples import Transition
from rwrl_data.core.selection import Names
from rwrl_data.core.source import Source
from rwrl_data.views.fields import Fields
from rwrl_data.views.gather import Cuts, Rows, flat_reader, leaf_reader, nest_reader
from rwrl_data.views.view import View


def transitions(
    source: Source,
    *,
    n_step: int = 1,
    gamma: float = 0.99,
    flat: bool = False,
    keys: Names | None = None,
    extras: Names = (),
    frame_stack: int | None = None,
) -> "Transitions":
    """A view with one `Transition` for each transition of `source`.

    With m = min(n_step, transitions left in the episode), as in Acme:

        reward           = r[t] + γ·d[t]·r[t+1] + γ²·d[t]·d[t+1]·r[t+2] + …    (m terms)
        discount         = γ^(m-1)·d[t]·…·d[t+m-1]
        next_observation = observation[t+m]

    Args:
        source: `Episodes` or a `ReplayBuffer`.
        n_step: n.
        gamma: γ, also for the extra `return_to_go`.
        flat: join the observation's leaves into one float32 vector, in sorted order.
        keys: the observation's leaves to keep; ':' separates levels.
        extras: any of `next_action`, `is_first`, `is_last`, `timestep`, `episode_index`,
            `return_to_go`, a stored field, and `next_NAME` for one aligned with observations.
        frame_stack: gives each uint8 image a first axis of so many frames, the newest last. Before
            an episode's first frame that is held, that frame repeats.
    """
    options = Fields(
        checked_source(source).layout,
        n_step=n_step,
        gamma=gamma,
        flat=flat,
        keys=keys,
        extras=extras,
    )
    frames = None if frame_stack is None else whole_number("frame_stack", frame_stack)
    return Transitions(source, options, frames)


def checked_source(source: object) -> Source:
    if not isinstance(source, Source):
        raise TypeError(
            f"Expected Episodes or a ReplayBuffer, not a {type(source).__name__}. "
            "Make them with rd.load(path) or rd.Episodes.from_episodes(...)."
        )
    return source


class Transitions(View[Transition]):
    """See `transitions`."""

    def __init__(self, source: Source, fields: Fields, frames: int | None = None) -> None:
        self.source, self.fields, self.is_fixed = source, fields, source.is_fixed
        self._frames, self._cuts = frames, Cuts(source.blocks)
        layout = source.layout
        self._observation = (flat_reader if fields.flat else nest_reader)(
            layout, fields.observation
        )
        self.stored_leaves = () if fields.flat else fields.observation.leaves
        self._images = {leaf.path[1:] for leaf in self.stored_leaves if leaf.is_image}
        if frames and not self._images:
            raise ValueError("frame_stack needs a uint8 image in the observation, and flat=False.")
        self._action = nest_reader(layout, fields.action)
        self._reward = leaf_reader(layout, *layout.under(*REWARD))
        self._discount = leaf_reader(layout, *layout.under(*DISCOUNT))
        self._extras = [
            (name, nest_reader(layout, stored), stored.at_next)
            for name, stored in fields.stored_extras.items()
        ]

    def __len__(self) -> int:
        return self.source.num_transitions

    def __reduce__(self) -> tuple[Any, ...]:
        # The readers are closures, so a worker process builds its own.
        return Transitions, (self.source, self.fields, self._frames)

    @property
    def version(self) -> int:
        return self.source.version

    def identity(self) -> dict[str, Any]:
        own = {"view": "transitions", "data": self.source.fingerprint, "frame_stack": self._frames}
        return {**own, **self.fields.identity()}

    def read(self, indices: Array) -> Transition:
        source = self.source
        if self._cuts.num_rows != len(source.blocks[0]):  # A buffer has grown, and so moved.
            self._cuts = Cuts(source.blocks)
        rows = source.rows_of(indices)
        steps: int | Array = 1
        if self.fields.n_step > 1:
            steps = np.minimum(source.places_of(indices).transitions_left, self.fields.n_step)
        # Counted from the end, a row past the last one wraps around to the first.
        here = Rows(self._cuts, rows)
        there = Rows(self._cuts, rows + (steps - self._cuts.num_rows))
        if self._frames:
            before = source.places_of(indices).transitions_before
            next_observation = self._stacked(rows + steps, before + steps, self._frames)
            observation = self._stacked(rows, before, self._frames)
        else:
            next_observation, observation = self._observation(there), self._observation(here)
        action = self._action(here)
        if isinstance(steps, int):
            reward, discount = self._reward(here), self._discount(here)
        else:
            reward, discount = self._join_steps(rows, steps)
        extras = {name: read(there if at_next else here) for name, read, at_next in self._extras}
        if self.fields.computed_extras:
            extras.update(self._computed_extras(indices))
        return Transition(observation, action, reward, discount, next_observation, extras or ())

    def _stacked(self, rows: Array, rows_before: Array, frames: int) -> Nest:
        back = np.minimum(np.arange(frames)[::-1], rows_before[:, None])
        wanted = (rows[:, None] - back).ravel() % len(self.source.blocks[0])
        leaves = nests.flatten(self._observation(Rows(self._cuts, wanted)))
        stacks = ((path, x.reshape(len(rows), frames, *x.shape[1:])) for path, x in leaves.items())
        return nests.unflatten((p, x if p in self._images else x[:, -1].copy()) for p, x in stacks)

    def _join_steps(self, rows: Array, steps: Array) -> tuple[Array, Array]:
        block, column, _ = self.source.layout.columns[REWARD]
        table = self.source.blocks[block]
        rewards, discounts = table[:, column], table[:, column + 1]
        reward, discount = rewards[rows].astype(np.float64), discounts[rows].astype(np.float64)
        for ahead in range(1, int(steps.max(initial=0))):
            going = slice(None) if steps.min() > ahead else np.flatnonzero(steps > ahead)
            row = (rows[going] + ahead) % len(table)
            weight = discount[going] * self.fields.gamma
            reward[going] += weight * rewards[row]
            discount[going] = weight * discounts[row]
        return reward.astype(np.float32), discount.astype(np.float32)

    def _computed_extras(self, indices: Array) -> dict[str, Array]:
        places = self.source.places_of(indices)
        extras = {
            "is_first": places.timestep == 0,
            "is_last": (places.transitions_left == 1) & places.episode_ended,
            "timestep": places.timestep,
            "episode_index": places.episode_index,
        }
        if "return_to_go" in self.fields.computed_extras:
            extras["return_to_go"] = self.source.returns_to_go(indices, self.fields.gamma)
        return {name: extras[name] for name in self.fields.computed_extras}
