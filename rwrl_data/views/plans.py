"""Plans: which rows a sample is made of. This is all that n-step, windows, stacks and goals mean.

A plan is integers and masks of fixed shape, made by a backend's few operations. So the same code
runs on NumPy, JAX and PyTorch, and inside a tf.data graph.
"""

import abc
import dataclasses
import enum
import math
from typing import Any, ClassVar, cast

import numpy as np

from rwrl_data.core.samples import Chunk, Step, Transition, Window
from rwrl_data.store.backend import Backend, Runs, Tensor, aligned
from rwrl_data.store.store import Positions, Room, Store
from rwrl_data.support.arguments import flag, fraction, settle, whole_number
from rwrl_data.views.options import SampleOptions

_FAR = 2.0**30  # More steps than any episode has, and still an int32.


@dataclasses.dataclass(frozen=True)
class StartRule:
    """Samples are at every `stride`-th transition of an episode, where there is room for them.

    Attributes:
        needed: how many transitions the episode must have from the sample's own on.
        preceded: how many it must have before the sample's own.
    """

    needed: int = 1
    stride: int = 1
    preceded: int = 0

    @property
    def first(self) -> int:
        """The step of an episode's first sample."""
        return -(-self.preceded // self.stride) * self.stride

    def counts(self, backend: Backend, transitions: Tensor) -> Tensor:
        """The number of samples in each episode, from its number of transitions."""
        spare = transitions - (self.first + self.needed - self.stride)
        return backend.maximum(spare, 0) // self.stride

    def locate(self, backend: Backend, samples: Runs, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's episode and step. `samples` is made from what `counts` gives."""
        episodes, numbers = backend.locate(samples, indices)
        steps = numbers if self.stride == 1 else numbers * self.stride
        return episodes, steps + self.first if self.first else steps

    def has_room(self, room: Room) -> Tensor:
        return (room.left >= self.needed) & (room.before >= self.preceded)

    def admits(self, room: Room) -> Tensor:
        """A mask of the transitions at which a sample starts."""
        has_room = self.has_room(room)
        return has_room if self.stride == 1 else has_room & (room.before % self.stride == 0)


class Role(enum.IntEnum):
    """Which part of a sample a set of rows is read for. Each has its own padding mask."""

    NOW = 0  # The observation, and by default all else of the step.
    TAKEN = enum.auto()  # A chunk's actions. Elsewhere NOW's rows, with padding that NOW lacks.
    NEXT = enum.auto()  # The next observation.
    FRAMES = enum.auto()  # A stack that ends at NOW.
    NEXT_FRAMES = enum.auto()  # A stack that ends at NEXT.


class Plan:
    """The rows that one batch reads.

    Attributes:
        positions: of the transitions that the samples' keys name.
        offsets: from there to each step of the sample: 0, or [B, length].
        steps: from each step to its next observation: 1, or an array.
        masks: for the roles that have padding; false there.
        now, taken: the rows of `Role.NOW` and `Role.TAKEN`.
        mask: the sample's field of that name. None if all its steps are real.
    """

    def __init__(
        self,
        store: Store,
        positions: Positions,
        offsets: Tensor = 0,
        steps: Tensor = 1,
        masks: dict[Role, Tensor] | None = None,
    ) -> None:
        self.store, self.positions, self.masks = store, positions, masks
        self.offsets, self.steps = offsets, steps
        self.now = positions.rows if type(offsets) is int else positions.rows_at(offsets)
        self.taken, self.mask = self.now, masks.get(Role.TAKEN) if masks else None

    def rows(self, frames: int | None, reads_next: bool) -> tuple[Tensor, ...]:
        """The rows for each `Role` in turn. Without `frames` there are no stacks."""
        now, offsets, steps = self.now, self.offsets, self.steps
        if not reads_next:
            following, steps = now, 0
        elif type(steps) is int:
            following = self.store.following(now)
        else:
            following = self.positions.rows_at(steps if type(offsets) is int else offsets + steps)
        if frames is None:
            return now, self.taken, following
        newest = offsets + now * 0
        stacks = self._stack(newest, frames), self._stack(newest + steps, frames)
        return now, self.taken, following, *stacks

    def computed_extra(self, name: str) -> Tensor:
        positions, offsets = self.positions, self.offsets
        if name == "start_of_episode":
            # What follows a closing row is another episode, even one that lacks its first steps.
            is_first = aligned(positions.is_first, self.now)[:, :1]
            return self.store.backend.concatenate([is_first, ~cast(Tensor, self.mask)[:, :-1]])
        if name == "episode_index":
            return aligned(positions.episode_index, offsets) + offsets * 0
        if name == "is_last":
            is_final = aligned(positions.left, offsets) - offsets == 1
            return is_final & aligned(positions.episode_ended, offsets)
        timestep = aligned(positions.timestep, offsets) + offsets
        return timestep == 0 if name == "is_first" else timestep

    def _stack(self, newest: Tensor, frames: int) -> Tensor:
        """The newest last. Before the episode's first frame that is held, that frame repeats."""
        backend = self.store.backend
        offsets = newest[..., None] + (backend.arange(frames) - (frames - 1))
        return self.positions.rows_at(
            backend.maximum(offsets, aligned(-self.positions.before, offsets))
        )


class Span(abc.ABC):
    """Which steps of its episode a sample covers."""

    name: ClassVar[str]
    sample_class: ClassVar[Any]
    step_role: ClassVar[Role] = Role.NOW  # For what belongs to the step, not to its observation.
    length: int

    def store_for(self, store: Store) -> Store:
        """The store whose keys name the samples."""
        return store

    def positions(self, store: Store, keys: Tensor) -> Positions:
        """What `plan` is given for these samples."""
        return store.positions(keys)

    @property
    def action_role(self) -> Role:
        return self.step_role

    @property
    def reward_role(self) -> Role:
        """The rows at which the reward and the discount are read."""
        return self.step_role

    @property
    @abc.abstractmethod
    def starts(self) -> StartRule: ...

    @property
    @abc.abstractmethod
    def noun(self) -> str:
        """What the samples are called in an error."""

    @abc.abstractmethod
    def plan(self, store: Store, positions: Positions, options: SampleOptions) -> Plan: ...

    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with."""
        return {"view": self.name, **vars(self)}


@dataclasses.dataclass(frozen=True)
class TransitionSpan(Span):
    """One step, which leads m = min(n_step, transitions left in the episode) steps on."""

    name, sample_class = "transitions", Transition
    length = 1
    starts = StartRule()
    noun = "transitions"

    def plan(self, store: Store, positions: Positions, options: SampleOptions) -> Plan:
        if options.n_step == 1:
            return Plan(store, positions)
        return Plan(store, positions, steps=store.backend.minimum(positions.left, options.n_step))


class NotLastTransitionSpan(TransitionSpan):
    """See `rd.without_last_steps`."""

    name = "without_last_steps"
    starts = StartRule(needed=2)


@dataclasses.dataclass(frozen=True)
class WindowSpan(Span):
    """See `rd.windows`."""

    name, sample_class = "windows", Window
    length: int
    stride: int = 1
    pad: bool | str = False
    before: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.pad, str) and self.pad != "edge":
            raise ValueError(
                f"Unknown padding {self.pad!r}. Write pad=True for zeros, or pad='edge' to repeat "
                "the nearest step. before=length - 1 puts the padding on the left."
            )
        length, stride = whole_number("length", self.length), whole_number("stride", self.stride)
        before = whole_number("before", self.before, minimum=0)
        if before >= length:
            raise ValueError(
                f"before must be below length, {length}, so that a window has its step."
            )
        pad = self.pad if isinstance(self.pad, str) else flag("pad", self.pad)
        settle(self, length=length, stride=stride, pad=pad, before=before)

    def identity(self) -> dict[str, Any]:
        # Older checkpoints lack `before`, so 0 is saved as None.
        return {**super().identity(), "before": self.before or None}

    @property
    def reward_role(self) -> Role:
        return Role.TAKEN if self.pad == "edge" else Role.NOW

    @property
    def starts(self) -> StartRule:
        if self.pad:
            return StartRule(stride=self.stride)
        return StartRule(self.length - self.before, self.stride, self.before)

    @property
    def noun(self) -> str:
        return f"windows of {self.length:,} steps"

    def plan(
        self, store: Store, positions: Positions, options: SampleOptions | None = None
    ) -> Plan:
        backend = store.backend
        wanted = backend.arange(self.length)[None] - self.before
        if not self.pad:
            return Plan(store, positions, wanted)
        offsets = _within_episode(backend, positions, wanted, self.before)
        blanked = [Role.TAKEN] if self.pad == "edge" else Role
        return Plan(store, positions, offsets, masks=dict.fromkeys(blanked, offsets == wanted))


@dataclasses.dataclass(frozen=True)
class ChunkSpan(Span):
    """See `rd.chunks`."""

    name, sample_class, noun = "chunks", Chunk, "chunks"
    length, action_role = 1, Role.TAKEN
    horizon: int
    before: int = 0
    stride: int = 1

    def __post_init__(self) -> None:
        horizon, stride = whole_number("horizon", self.horizon), whole_number("stride", self.stride)
        before = whole_number("before", self.before, minimum=0)
        settle(self, horizon=horizon, before=before, stride=stride)

    def store_for(self, store: Store) -> Store:
        return store.with_every_step()

    @property
    def starts(self) -> StartRule:
        return StartRule(stride=self.stride)

    def plan(self, store: Store, positions: Positions, options: SampleOptions) -> Plan:
        wanted = store.backend.arange(self.horizon)[None] - self.before
        offsets = _within_episode(store.backend, positions, wanted, self.before)
        plan = Plan(store, positions)
        plan.taken, plan.mask = positions.rows_at(offsets), offsets == wanted
        return plan


def _within_episode(backend: Backend, positions: Positions, offsets: Tensor, before: int) -> Tensor:
    """For each of the offsets, which begin at -`before`, that of the nearest step that is held."""
    offsets = backend.minimum(offsets, positions.left[:, None] - 1)
    return backend.maximum(offsets, -positions.before[:, None]) if before else offsets


@dataclasses.dataclass(frozen=True)
class SequenceSpan(Span):
    """See `rd.sequences`. An episode's last observation counts as a step, with zeros."""

    name, sample_class = "sequences", Step
    step_role = Role.TAKEN
    length: int
    stride: int = 1

    def __post_init__(self) -> None:
        length, stride = whole_number("length", self.length), whole_number("stride", self.stride)
        settle(self, length=length, stride=stride)

    @property
    def starts(self) -> StartRule:
        return StartRule(self.length - 1, self.stride)

    @property
    def noun(self) -> str:
        return f"sequences of {self.length:,} rows"

    def plan(self, store: Store, positions: Positions, options: SampleOptions) -> Plan:
        offsets = store.backend.arange(self.length)[None]
        return _sequence_plan(store, positions, offsets, positions.left[:, None] > offsets)


@dataclasses.dataclass(frozen=True)
class RowSequenceSpan(SequenceSpan):
    """Sequences that may start at a closing row: those across episodes, and those of one row."""

    across_episodes: bool = False

    def store_for(self, store: Store) -> Store:
        return store.with_every_row(self.across_episodes)

    def positions(self, store: Store, keys: Tensor) -> Positions:
        return store.positions(store.keys_from(keys, self.length))

    @property
    def starts(self) -> StartRule:
        return StartRule(self.length, self.stride)

    def plan(self, store: Store, positions: Positions, options: SampleOptions) -> Plan:
        return _sequence_plan(store, positions, 0, positions.is_step)


def _sequence_plan(store: Store, positions: Positions, offsets: Tensor, is_step: Tensor) -> Plan:
    masks = dict.fromkeys((Role.TAKEN, Role.NEXT), is_step)
    return Plan(store, positions, offsets, store.backend.cast(is_step, np.int64), masks)


@dataclasses.dataclass(frozen=True)
class GoalRule:
    """See `rd.goals`."""

    current: float
    future: float
    random: float
    gamma: float | None
    name: str

    def __post_init__(self) -> None:
        shares = {x: fraction(x, getattr(self, x)) for x in ("current", "future", "random")}
        if abs(sum(shares.values()) - 1) > 1e-6:
            raise ValueError(
                f"current, future and random must sum to 1, not {sum(shares.values()):g}. Give all "
                "three, such as current=0, future=1, random=0."
            )
        if not isinstance(self.name, str):
            raise TypeError(f"name must be text, not {self.name!r}.")
        settle(self, **shares, gamma=None if self.gamma is None else fraction("gamma", self.gamma))

    def plan(self, store: Store, keys: Tensor, rng: Any) -> tuple[Plan, Tensor]:
        """A plan whose observations are the goals, and the number of steps to each goal."""
        backend, size, positions = store.backend, len(keys), store.positions(keys)
        ahead = positions.observations_ahead
        kind, spread = rng.random((2, size))
        if self.gamma is None:
            skipped = spread * ahead
        elif 0 < self.gamma < 1:  # The inverse of the geometric distribution's function.
            skipped = backend.minimum(backend.log(1 - spread) / math.log(self.gamma), _FAR)
        else:
            skipped = spread * 0 + self.gamma * _FAR
        steps = backend.minimum(backend.cast(skipped, np.int64) + 1, ahead) * (kind < self.future)
        if not self.random:
            return Plan(store, positions, steps), steps
        is_random = kind >= self.future + self.current
        others = store.keys(backend.draw(rng, store.num_transitions, size))
        plan = Plan(store, store.positions(backend.where(is_random, others, keys)), steps)
        return plan, backend.where(is_random, -1, steps)
