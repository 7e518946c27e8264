"""What a sample holds: the options that the NumPy and the tf.data paths share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rwrl_data.core.arguments import fraction, whole_number
from rwrl_data.core.errors import unknown_name
from rwrl_data.core.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.core.selection import Names, as_names, select

COMPUTED_EXTRAS = ("is_first", "is_last", "timestep", "episode_index", "return_to_go")


@dataclasses.dataclass(frozen=True)
class Stored:
    """Leaves to read, at a sample's own step or at its next one."""

    leaves: Sequence[Leaf]
    depth: int  # How much of each path is the field's name.
    at_next: bool = False


class Fields:
    """A sample's options, checked against a layout. `leaves` are all that it reads."""

    def __init__(
        self,
        layout: Layout,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        flat: bool = False,
        keys: Names | None = None,
        extras: Names = (),
    ) -> None:
        self.n_step = whole_number("n_step", n_step)
        self.gamma = fraction("gamma", gamma)
        self.flat = bool(flat)
        self.observation = Stored(select(layout.under("observation"), keys, self.flat), 1)
        self.action = Stored(layout.under("action"), 1)
        self.extras = as_names("extras", extras)
        stored = _stored_extras(layout)
        for name in self.extras:
            if name not in stored and name not in COMPUTED_EXTRAS:
                raise unknown_name("extra", name, dict.fromkeys([*COMPUTED_EXTRAS, *stored]))
        self.stored_extras = {name: stored[name] for name in self.extras if name in stored}
        self.computed_extras = tuple(name for name in self.extras if name not in stored)
        parts = (self.observation, self.action, *self.stored_extras.values())
        read = [leaf for part in parts for leaf in part.leaves]
        self.leaves = list(dict.fromkeys([*read, *layout.under(*REWARD), *layout.under(*DISCOUNT)]))

    def identity(self) -> dict[str, Any]:
        return {
            "n_step": self.n_step,
            "gamma": self.gamma,
            "flat": self.flat,
            "keys": [leaf.name for leaf in self.observation.leaves],
            "extras": list(self.extras),
        }


def _stored_extras(layout: Layout) -> dict[str, Stored]:
    """What `extras=` can name in the data."""
    own = {x.path[1]: Stored(layout.under(*x.path[:2]), 2) for x in layout.under("extras")}
    following = {
        f"next_{name}": dataclasses.replace(stored, at_next=True)
        for name, stored in own.items()
        if all(leaf.per_observation for leaf in stored.leaves)
    }
    named = {extra_name(name): stored for name, stored in (following | own).items()}
    return {"next_action": Stored(layout.under("action"), 1, at_next=True), **named}


def extra_name(field: str) -> str:
    """How `extras=` names a stored field, whose own name may have a fixed meaning."""
    return f"extras:{field}" if field in ("next_action", *COMPUTED_EXTRAS) else field
