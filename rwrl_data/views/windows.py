"""Windows of consecutive transitions."""

import numpy as np

from rwrl_data.core import nests
from rwrl_data.core.arguments import whole_number
from rwrl_data.core.arrays import Array, blank
from rwrl_data.core.samples import Window
from rwrl_data.core.selection import Names
from rwrl_data.core.source import Source
from rwrl_data.views.from_starts import FromStarts
from rwrl_data.views.starts import Starts
from rwrl_data.views.transitions import Transitions, transitions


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
    frame_stack: int | None = None,
) -> "Windows":
    """A view of `Window`s: `length` consecutive transitions of one episode.

    A window starts at an episode's first transition and at every `stride`-th after it. One that
    would pass the episode's end is left out, or with `pad` filled up with zeros and masked.
    The other options are those of `transitions`; `gamma` is for `return_to_go` alone.
    """
    steps = transitions(
        source, gamma=gamma, flat=flat, keys=keys, extras=extras, frame_stack=frame_stack
    )
    return Windows(steps, whole_number("length", length), whole_number("stride", stride), bool(pad))


class Windows(FromStarts[Window]):
    """See `windows`."""

    def __init__(self, steps: Transitions, length: int, stride: int, pad: bool) -> None:
        starts = Starts(steps.source, 1 if pad else length, stride)
        super().__init__(steps, starts, view="windows", length=length, stride=stride, pad=pad)
        self._ahead, self._pad = np.arange(length), pad

    def _read_from(self, firsts: Array) -> Window:
        steps = firsts[:, None] + self._ahead
        mask, padding = np.ones(steps.shape, bool), None
        if self._pad:
            mask = self._ahead < self.source.places_of(firsts).transitions_left[:, None]
            steps, padding = np.where(mask, steps, firsts[:, None]), np.nonzero(~mask)

        def shaped(rows: Array) -> Array:
            rows = rows.reshape(mask.shape + rows.shape[1:])
            if padding is not None:
                rows[padding] = blank(rows.dtype)
            return rows

        *fields, extras = nests.map_leaves(shaped, self._steps.read(steps.ravel()))
        return Window(*fields, mask=mask, extras=extras)  # type: ignore[misc]
