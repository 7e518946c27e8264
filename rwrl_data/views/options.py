"""What a sample holds: the options that every view, stream and tf.data pipeline shares."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf, Names, as_names, select
from rwrl_data.support.arguments import flag, fraction, optional_whole_number, settle, whole_number
from rwrl_data.support.errors import unknown_name

COMPUTED_EXTRAS = ("is_first", "is_last", "timestep", "episode_index", "return_to_go")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """See `rd.transitions`."""

    n_step: int = 1
    gamma: float = 0.99
    flat: bool = False
    keys: Names | None = None
    extras: Names = ()
    frame_stack: int | None = None
    history: int | None = None

    def __post_init__(self) -> None:
        settle(
            self,
            n_step=whole_number("n_step", self.n_step),
            gamma=fraction("gamma", self.gamma),
            flat=flag("flat", self.flat),
            keys=None if self.keys is None else as_names("keys", self.keys),
            extras=as_names("extras", self.extras),
            frame_stack=optional_whole_number("frame_stack", self.frame_stack),
            history=optional_whole_number("history", self.history),
        )
        if self.frame_stack and self.history:
            raise ValueError("history stacks every leaf, and frame_stack only images. Pass one.")

    @property
    def stacked(self) -> int | None:
        """The number of steps in a history or a frame stack. None if there is neither."""
        return self.history or self.frame_stack


@dataclasses.dataclass(frozen=True)
class StoredExtra:
    """Leaves to read, at a sample's own step or at its next one."""

    leaves: Sequence[Leaf]
    depth: int  # How much of each path is the field's name.
    at_next: bool = False


class Fields:
    """The options, checked against a layout: which of its leaves a sample has."""

    def __init__(self, layout: Layout, options: SampleOptions) -> None:
        self.options = options
        self.observation = select(layout.under("observation"), options.keys, options.flat)
        self.action = layout.under("action")
        if options.frame_stack and (options.flat or not any(x.is_image for x in self.observation)):
            raise ValueError("frame_stack needs a uint8 image in the observation, and flat=False.")
        stored = _stored_extras(layout)
        for name in options.extras:
            if name not in stored and name not in COMPUTED_EXTRAS:
                raise unknown_name("extra", name, dict.fromkeys([*COMPUTED_EXTRAS, *stored]))
        self.stored_extras = {name: stored[name] for name in options.extras if name in stored}
        self.computed_extras = tuple(name for name in options.extras if name not in stored)
        extras = [leaf for extra in self.stored_extras.values() for leaf in extra.leaves]
        scalars = [*layout.under(*REWARD), *layout.under(*DISCOUNT)]
        self.leaves = list(dict.fromkeys([*self.observation, *self.action, *extras, *scalars]))

    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with."""
        lists = {"keys": [x.name for x in self.observation], "extras": list(self.options.extras)}
        return {**vars(self.options), **lists}


def _stored_extras(layout: Layout) -> dict[str, StoredExtra]:
    """What `extras=` can name in the data."""
    names = dict.fromkeys(leaf.path[1] for leaf in layout.under("extras"))
    own = {name: StoredExtra(layout.under("extras", name), 2) for name in names}
    following = {
        f"next_{name}": dataclasses.replace(stored, at_next=True)
        for name, stored in own.items()
        if all(leaf.per_observation for leaf in stored.leaves)
    }
    named = {extra_name(name): stored for name, stored in (following | own).items()}
    return {"next_action": StoredExtra(layout.under("action"), 1, at_next=True), **named}


def extra_name(field: str) -> str:
    """How `extras=` names a stored field, whose own name may have a fixed meaning."""
    return f"extras:{field}" if field in ("next_action", *COMPUTED_EXTRAS) else field
