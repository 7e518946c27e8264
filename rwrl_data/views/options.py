"""What a sample holds: the options that every view, stream and tf.data pipeline shares."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rwrl_data.store.layout import (
    DISCOUNT,
    REWARD,
    REWARD_LEAF,
    Layout,
    Leaf,
    Names,
    as_names,
    select,
)
from rwrl_data.support.arguments import flag, fraction, optional_whole_number, settle, whole_number
from rwrl_data.support.arrays import TEXT
from rwrl_data.support.errors import unknown_name, warn

COMPUTED_EXTRAS = ("is_first", "is_last", "timestep", "episode_index", "return_to_go")
_LIKE_REWARDS = ("cost", "objectives")  # The extras of our recordings that accrue as rewards do.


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
    sums: Names = ()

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
            sums=as_names("sums", self.sums),
        )
        if self.frame_stack and self.history:
            raise ValueError("history stacks every leaf, and frame_stack only images. Pass one.")
        for name in _LIKE_REWARDS if self.n_step > 1 else ():
            if name in self.extras and name not in self.sums:
                warn(
                    f"The extra {name!r} is that of a sample's first step, while its reward is of "
                    f"{self.n_step} steps. To sum it as the reward is, write sums=[{name!r}]."
                )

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
    """The options, checked against a layout: which of its leaves a sample has.

    Attributes:
        stored_extras: those that are copied.
        summed_extras: those that are summed over the n steps, each with its leaves.
        extras_to_go: those that are summed to the episode's end, each with its leaves.
        computed_extras: those that follow from a step's position.
    """

    def __init__(self, layout: Layout, options: SampleOptions) -> None:
        self.options = options
        self.observation = select(layout.under("observation"), options.keys, options.flat)
        self.action = layout.under("action")
        if options.frame_stack and (options.flat or not any(x.is_image for x in self.observation)):
            raise ValueError("frame_stack needs a uint8 image in the observation, and flat=False.")
        stored = _stored_extras(layout)
        own = {name: x.leaves for name, x in stored.items() if not x.at_next}
        to_go = {f"{name}_to_go": name for name in own}
        self.summed_extras = {name: _summable(own, name, "sums") for name in options.sums}
        self.stored_extras: dict[str, StoredExtra] = {}
        self.extras_to_go: dict[str, Sequence[Leaf]] = {}
        self.computed_extras: list[str] = []
        for name in (x for x in options.extras if x not in options.sums):
            if name in stored:
                self.stored_extras[name] = stored[name]
            elif name == "return_to_go":
                self.extras_to_go[name] = [REWARD_LEAF]
            elif name in COMPUTED_EXTRAS:
                self.computed_extras.append(name)
            elif name in to_go:
                self.extras_to_go[name] = _summable(own, to_go[name], name)
            else:
                numeric = (x for x, field in to_go.items() if _is_numeric(own[field]))
                valid = dict.fromkeys([*COMPUTED_EXTRAS, *stored, *numeric])
                raise unknown_name("extra", name, valid)
        extras = [leaf for extra in self.stored_extras.values() for leaf in extra.leaves]
        self.summed = [leaf for leaves in self.summed_extras.values() for leaf in leaves]
        self.to_go = [leaf for leaves in self.extras_to_go.values() for leaf in leaves]
        scalars = [*layout.under(*REWARD), *layout.under(*DISCOUNT)]
        read = [*self.observation, *self.action, *extras, *self.summed, *self.to_go, *scalars]
        self.leaves = list(dict.fromkeys(read))

    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with."""
        lists = {"keys": [x.name for x in self.observation], "extras": list(self.options.extras)}
        identity = {**vars(self.options), **lists, "sums": list(self.options.sums)}
        if not self.options.sums:  # Older states lack it.
            del identity["sums"]
        return identity


def _is_numeric(leaves: Sequence[Leaf]) -> bool:
    return all(leaf.dtype != TEXT for leaf in leaves)


def _summable(stored: dict[str, Sequence[Leaf]], name: str, option: str) -> Sequence[Leaf]:
    numeric = [x for x, leaves in stored.items() if _is_numeric(leaves)]
    if name not in stored:
        raise unknown_name("extra to sum", name, numeric)
    if name not in numeric:
        raise ValueError(
            f"{option} needs numbers, but the extra {name!r} holds text. For each step's own, "
            f"write extras=[{name!r}]."
        )
    return stored[name]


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
