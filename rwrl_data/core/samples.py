"""What learners receive."""

from typing import Any, NamedTuple

from rwrl_data.core.nests import Nest


class Transition(NamedTuple):
    """A step, or n steps joined, with the fields of Acme's `Transition`.

    In a batch, reward and discount are float32 [B]. `extras` is a dict, or () if none is wanted.
    """

    observation: Nest
    action: Nest
    reward: Any
    discount: Any
    next_observation: Nest
    extras: Nest = ()


class Window(NamedTuple):
    """Consecutive transitions of one episode, each field [B, length, ...].

    `mask` is true where there is data. Padding is zero.
    """

    observation: Nest
    action: Nest
    reward: Any
    discount: Any
    next_observation: Nest
    mask: Any
    extras: Nest = ()


class Step(NamedTuple):
    """Rows of an episode, with the fields of Acme's `Step`, each [B, length, ...]."""

    observation: Nest
    action: Nest
    reward: Any
    discount: Any
    start_of_episode: Any
    extras: Nest = ()
