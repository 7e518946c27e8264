"""Views whose samples start at some transitions only."""

import abc
from typing import Any

import numpy as np

from rwrl_data.core.arguments import whole_number
from rwrl_data.core.arrays import Array
from rwrl_data.core.samples import Transition
from rwrl_data.views.starts import Starts
from rwrl_data.views.transitions import Transitions
from rwrl_data.views.view import Rng, Sample, View


def without_last_steps(view: Transitions) -> View[Transition]:
    """A view from `transitions`, less the last transition that is held of each episode."""
    if not isinstance(view, Transitions):
        raise TypeError(f"Expected a view from rd.transitions, not a {type(view).__name__}.")
    return _WithoutLast(view, Starts(view.source, needed=2, stride=1), view="without_last_steps")


class FromStarts(View[Sample]):
    def __init__(self, steps: Transitions, starts: Starts, /, **options: Any) -> None:
        self.source, self.is_fixed = steps.source, steps.is_fixed
        self.stored_leaves = steps.stored_leaves
        self._steps, self._starts, self._options = steps, starts, options

    @abc.abstractmethod
    def _read_from(self, firsts: Array) -> Sample:
        """The samples that start at these transitions."""

    def __len__(self) -> int:
        return len(self._starts)

    @property
    def version(self) -> int:
        return self.source.version

    def identity(self) -> dict[str, Any]:
        return {**self._steps.identity(), **self._options}

    def read(self, indices: Array) -> Sample:
        return self._read_from(self._starts.transitions(indices))

    def sample(self, batch_size: int, *, rng: Rng = None) -> Sample:
        firsts = self._starts.draw(
            whole_number("batch_size", batch_size), np.random.default_rng(rng)
        )
        return self._read_from(firsts) if len(firsts) else super().sample(batch_size)


class _WithoutLast(FromStarts[Transition]):
    def _read_from(self, firsts: Array) -> Transition:
        return self._steps.read(firsts)
