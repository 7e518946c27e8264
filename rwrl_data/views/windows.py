"""Windows of consecutive transitions."""

from typing import Any

import numpy as np

from rwrl_data.core import nests
from rwrl_data.core.arguments import whole_number
from rwrl_data.core.arrays import Array, blank, offsets
from rwrl_data.core.samples import Window
from rwrl_data.core.selection import Names
from rwrl_data.core.source import Source
from rwrl_data.views.transitions import Transitions, transitions
from rwrl_data.views.view import View


def windows(
    source: Source,
    length: int,
    *,
    stride: int = 1,
    pad: bool = False,
    gamma: float = 0.99,
    flat: bool = False,
    keys: Names | None = None,
    extras: Names = (),
) -> "Windows":
    """A view of `Window`s: `length` consecutive transitions of one episode.

    A window starts at an episode's first transition and at every `stride`-th after it. One that
    would pass the episode's end is left out, or with `pad` filled up with zeros and masked.
    The other options are those of `transitions`; `gamma` is for `return_to_go` alone.
    """
    steps = transitions(source, gamma=gamma, flat=flat, keys=keys, extras=extras)
    return Windows(steps, whole_number("length", length), whole_number("stride", stride), bool(pad))


class Windows(View[Window]):
    """See `windows`."""

    def __init__(self, steps: Transitions, length: int, stride: int, pad: bool) -> None:
        self.source = steps.source
        self._steps, self._length, self._stride, self._pad = steps, length, stride, pad
        counts = self.source.transition_counts
        starts = np.maximum(counts - (0 if pad else length - 1), 0)
        self._window_offsets = offsets(-(-starts // stride))
        self._transition_offsets = offsets(counts)

    def __len__(self) -> int:
        return int(self._window_offsets[-1])

    def identity(self) -> dict[str, Any]:
        own = {"view": "windows", "length": self._length, "stride": self._stride, "pad": self._pad}
        return {**self._steps.identity(), **own}

    def read(self, indices: Array) -> Window:
        episodes = np.searchsorted(self._window_offsets, indices, side="right") - 1
        starts = (indices - self._window_offsets[episodes]) * self._stride
        steps = (self._transition_offsets[episodes] + starts)[:, None] + np.arange(self._length)
        last = self._transition_offsets[episodes + 1, None] - 1
        mask = steps <= last
        padding = None if mask.all() else np.nonzero(~mask)

        def shaped(rows: Array) -> Array:
            rows = rows.reshape(mask.shape + rows.shape[1:])
            if padding is not None:
                rows[padding] = blank(rows.dtype)
            return rows

        *fields, extras = nests.map_leaves(
            shaped, self._steps.read(np.minimum(steps, last).ravel())
        )
        return Window(*fields, mask=mask, extras=extras)  # type: ignore[misc]
