"""Plans: which rows a sample is made of. This is all that n-step, windows and frame stacks mean.

A plan is integers and masks of fixed shape, made by a backend's few operations. So the same code
runs on NumPy and inside a tf.data graph.
"""

import abc
import dataclasses
import enum
from typing import Any, ClassVar

from rwrl_data.core.samples import Step, Transition, Window
from rwrl_data.store.backend import Backend, Runs, Tensor, aligned
from rwrl_data.store.store import Places, Store
from rwrl_data.support.arguments import settle, whole_number
from rwrl_data.views.options import SampleOptions


@dataclasses.dataclass(frozen=True)
class StartRule:
    """Samples start at every `stride`-th transition of an episode that has `needed` from there."""

    needed: int = 1
    stride: int = 1

    def counts(self, backend: Backend, transitions: Tensor) -> Tensor:
        """The number of samples in episodes with so many transitions."""
        return backend.maximum(transitions - self.needed + self.stride, 0) // self.stride

    def locate(self, backend: Backend, samples: Runs, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's episode, and the step at which it starts. `samples` has the `counts`."""
        episodes, numbers = backend.locate(samples, indices)
        return episodes, numbers if self.stride == 1 else numbers * self.stride

    def admits(self, places: Places) -> Tensor:
        """Whether a sample starts at each of these transitions."""
        return (places.left >= self.needed) & (places.before % self.stride == 0)


class Role(enum.IntEnum):
    """What rows are read for."""

    NOW = 0  # The observation, and by default all else of the step.
    TAKEN = enum.auto()  # The action, the reward and so on, where their mask is another.
    NEXT = enum.auto()
    FRAMES = enum.auto()  # A stack that ends at NOW.
    NEXT_FRAMES = enum.auto()


class Plan:
    """For one batch.

    Attributes:
        places: of the transitions that the samples' keys name.
        offsets: from there to each step of the sample: 0, or [B, length].
        steps: from each step to its next observation: 1, or an array.
        masks: for the roles that have padding; false there.
    """

    def __init__(
        self,
        store: Store,
        places: Places,
        offsets: Tensor = 0,
        steps: Tensor = 1,
        masks: dict[Role, Tensor] | None = None,
    ) -> None:
        self.store, self.places, self.masks = store, places, masks
        self.offsets, self.steps = offsets, steps
        self.now = places.rows if type(offsets) is int else places.rows_at(offsets)

    def rows(self, frames: int | None) -> tuple[Tensor, ...]:
        """For each `Role` in turn; those of stacks only with `frames`."""
        now, offsets, steps = self.now, self.offsets, self.steps
        if type(steps) is int:
            following = self.store.following(now)
        else:
            following = self.places.rows_at(steps if type(offsets) is int else offsets + steps)
        if frames is None:
            return now, now, following
        newest = offsets + now * 0
        return now, now, following, self._stack(newest, frames), self._stack(newest + steps, frames)

    def computed_extra(self, name: str, gamma: float) -> Tensor:
        places, offsets = self.places, self.offsets
        if name == "return_to_go":
            return places.returns_to_go(offsets, gamma)
        if name == "episode_index":
            return aligned(places.episode_index, offsets) + offsets * 0
        if name == "is_last":
            is_final = aligned(places.left, offsets) - offsets == 1
            return is_final & aligned(places.episode_ended, offsets)
        timestep = aligned(places.timestep, offsets) + offsets
        return timestep == 0 if name == "is_first" else timestep

    def _stack(self, newest: Tensor, frames: int) -> Tensor:
        """The newest last. Before the episode's first frame that is held, that frame repeats."""
        backend = self.store.backend
        offsets = newest[..., None] + (backend.arange(frames) - (frames - 1))
        return self.places.rows_at(backend.maximum(offsets, aligned(-self.places.before, offsets)))


class Span(abc.ABC):
    """Which steps of its episode a sample covers."""

    sample_class: ClassVar[Any]
    step_role: ClassVar[Role] = Role.NOW  # For what belongs to the step, not to its observation.
    length: int

    @property
    @abc.abstractmethod
    def starts(self) -> StartRule: ...

    @property
    @abc.abstractmethod
    def noun(self) -> str:
        """What the samples are called in an error."""

    @abc.abstractmethod
    def plan(self, store: Store, places: Places, options: SampleOptions) -> Plan: ...


@dataclasses.dataclass(frozen=True)
class TransitionSpan(Span):
    """One step, which leads m = min(n_step, transitions left in the episode) steps on."""

    sample_class = Transition
    length = 1
    starts = StartRule()
    noun = "transitions"

    def plan(self, store: Store, places: Places, options: SampleOptions) -> Plan:
        if options.n_step == 1:
            return Plan(store, places)
        return Plan(store, places, steps=store.backend.minimum(places.left, options.n_step))


@dataclasses.dataclass(frozen=True)
class WindowSpan(Span):
    """See `rd.windows`."""

    sample_class = Window
    length: int
    stride: int = 1
    pad: bool = False

    def __post_init__(self) -> None:
        length, stride = whole_number("length", self.length), whole_number("stride", self.stride)
        settle(self, length=length, stride=stride, pad=bool(self.pad))

    @property
    def starts(self) -> StartRule:
        return StartRule(1 if self.pad else self.length, self.stride)

    @property
    def noun(self) -> str:
        return f"windows of {self.length:,} steps"

    def plan(self, store: Store, places: Places, options: SampleOptions | None = None) -> Plan:
        backend = store.backend
        wanted = backend.arange(self.length)[None]
        if not self.pad:
            return Plan(store, places, wanted)
        offsets = backend.minimum(wanted, places.left[:, None] - 1)
        return Plan(store, places, offsets, masks=dict.fromkeys(Role, offsets == wanted))


@dataclasses.dataclass(frozen=True)
class SequenceSpan(Span):
    """See `rd.tf_sequences`. An episode's last observation counts as a step, with zeros."""

    sample_class = Step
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

    def plan(self, store: Store, places: Places, options: SampleOptions) -> Plan:
        offsets = store.backend.arange(self.length)[None]
        steps = store.backend.minimum(places.left[:, None] - offsets, 1)
        return Plan(
            store, places, offsets, steps, dict.fromkeys((Role.TAKEN, Role.NEXT), steps > 0)
        )
