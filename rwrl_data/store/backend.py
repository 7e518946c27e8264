"""The few array operations that plans use, and the twins of the kernel's loops, written in them.

A twin says what its loop computes. It runs where the kernel is not built, and in other frameworks,
whose backends replace only the operations.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from rwrl_data.store.gather import Gather, Output
from rwrl_data.store.layout import Column
from rwrl_data.support.arrays import Array, blank
from rwrl_data.support.interrupts import uninterrupted

Tensor: TypeAlias = Any  # An array of the backend's framework.
State = TypeVar("State", bound=tuple[Any, ...])

Slabs: TypeAlias = tuple[Array, ...]
Columns: TypeAlias = tuple[Tensor, int, int]  # A slab, and the columns [start, stop) of it.


class Runs(NamedTuple):
    """Consecutive runs of numbers, such as each episode's transitions. A run may be empty."""

    ends: Tensor
    shifts: Tensor  # What `locate` adds to each run's numbers.
    common_length: int = 0  # Of all runs; 0 if they differ, or if that is not known.

    @classmethod
    def of(cls, backend: "Backend", counts: Tensor, firsts: Tensor = 0) -> "Runs":
        """Runs of so many numbers, which `locate` renumbers from each run's `firsts` on."""
        ends = backend.cumsum(counts)
        return cls(ends, firsts - (ends - counts), backend.common_value(counts))

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Runs":
        return Runs(move(self.ends), move(self.shifts), self.common_length)


class Rings(NamedTuple):
    """Rings of rows that fill one row at a time. Ring r is the `size` rows from r·`size` on."""

    counts: Array  # For each ring, the rows that it has had.
    heads: Array  # For each ring, the row to fill next.
    tags: Array  # For each ring, the number that its next rows are tagged with.
    row_tags: Array
    successors: Array
    size: int


PLAIN, PAUSES, SKIPPED = range(3)


class Queues(NamedTuple):
    """For each ring, the items that wait to be appended. An item is a row of some arrays."""

    order: Array  # Every item, by ring and then in turn.
    roles: Array  # For each item, a byte: PLAIN; PAUSES its queue; or SKIPPED, which also pauses.
    firsts: Array  # For each ring, where in `order` its next item is.
    stops: Array  # For each ring, where in `order` its items end.
    is_fresh: Array  # For each ring: its next item may start anywhere.


class Backend:
    """NumPy's operations. Indices are int64."""

    # NumPy takes longer to convert a 1 than to add it to a batch.
    one: Tensor = np.array(1, np.int64)
    take: Callable[[Tensor, Tensor], Tensor] = staticmethod(lambda x, rows: x.take(rows, 0))
    minimum: Callable[[Tensor, Tensor], Tensor] = staticmethod(np.minimum)
    maximum: Callable[[Tensor, Tensor], Tensor] = staticmethod(np.maximum)
    where: Callable[[Tensor, Tensor, Tensor], Tensor] = staticmethod(np.where)

    def arange(self, size: Tensor) -> Tensor:
        return np.arange(size, dtype=np.int64)

    def cumsum(self, counts: Tensor) -> Tensor:
        return np.cumsum(counts, dtype=np.int64)

    def sum(self, counts: Tensor) -> Tensor:
        return counts.sum()

    def upper_bound(self, steps: Tensor) -> Tensor:
        """A number that none of these step counts exceeds, and at least 1. Loops run up to it."""
        return steps.max(initial=1)

    def common_value(self, counts: Tensor) -> int:
        """The count that all have; 0 if they differ, or if that can't be known yet."""
        return int(counts[0]) if len(counts) and (counts == counts[0]).all() else 0

    def cast(self, values: Tensor, dtype: Any) -> Tensor:
        return values.astype(dtype, copy=False)

    def cut(self, values: Tensor, columns: Sequence[Column]) -> list[Tensor]:
        """Slices these columns from the last axis. They ascend and don't overlap."""
        return [values[..., start:stop] for _, start, stop in columns]

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        """Along the last axis, into a C-contiguous array."""
        return np.concatenate(parts, -1) if len(parts) > 1 else np.ascontiguousarray(parts[0])

    def unflatten(self, values: Tensor, shape: tuple[int, ...]) -> Tensor:
        """With `shape` in place of the last axis."""
        return values.reshape(tuple(values.shape[:-1]) + shape)

    def merge_last_axes(self, values: Tensor) -> Tensor:
        *leading, steps, width = values.shape
        return values.reshape((*leading, steps * width))

    def log(self, values: Tensor) -> Tensor:
        return np.log(values)

    def any(self, flags: Tensor, first_axis: int) -> Tensor:
        """Whether any value is true, over the given axis and all later ones."""
        for _ in flags.shape[first_axis:]:
            flags = flags.any(-1)
        return flags

    def constant(self, values: Array, like: Tensor) -> Tensor:
        """NumPy's `values` in a form that can be combined with `like`."""
        return values

    def is_array(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def masked(self, values: Tensor, mask: Tensor) -> Tensor:
        """Zeros, or empty text, where the mask of the leading axes is false."""
        return np.where(aligned(mask, values), values, np.array(blank(values.dtype), values.dtype))

    def loop(self, count: Tensor, step: Callable[[Tensor, State], State], state: State) -> State:
        """`state = step(number, state)` for each number below `count`."""
        for number in range(int(count)):
            state = step(number, state)
        return state

    def search(self, bounds: Tensor, values: Tensor) -> Tensor:
        """For each value, the number of the ascending bounds that it reaches."""
        return bounds.searchsorted(values, side="right")

    # The twins.

    def draw(self, rng: Any, size: int, count: int) -> Tensor:
        """Uniform numbers below `size`, with a bias of size / 2^53. `integers` is far slower."""
        return (rng.random(count) * size).astype(np.int64)

    def locate(self, runs: Runs, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The run that each number is in, and the number plus that run's shift."""
        common = runs.common_length
        found = numbers // common if common else self.search(runs.ends, numbers)
        return found, numbers + self.take(runs.shifts, found)

    def gather(
        self,
        gather: Gather,
        slabs: tuple[Tensor, ...],
        rows: tuple[Tensor, ...],
        masks: Sequence[Tensor | None] | None = None,
    ) -> list[Tensor]:
        """The outputs, as new arrays. A row array may have a mask, which is false for padding."""
        return self._gather_outputs(gather.outputs, slabs, rows, masks)

    def fold(
        self,
        slab: Tensor,
        rows: Tensor,
        steps: Tensor,
        gamma: float,
        successors: Tensor | None,
        summed: tuple[Columns, ...] = (),
    ) -> tuple[Tensor, ...]:
        """The reward and the discount of m = `steps` steps from each row t, summed in float64:

            r[t] + γ·d[t]·r[t+1] + γ²·d[t]·d[t+1]·r[t+2] + …   and   γ^(m-1)·d[t]·…·d[t+m-1]

        The slab's two columns are r and d. A row is followed by its successor, or else by the next.
        Then comes, as [rows, columns], the same sum of each of `summed` in place of r.
        """

        def read(rows: Tensor) -> tuple[Tensor, ...]:
            pairs = self.cast(self.take(slab, rows), np.float64)
            others = (self.take(x, rows)[:, start:stop] for x, start, stop in summed)
            return pairs[:, 1], pairs[:, 0], *(self.cast(x, np.float64) for x in others)

        def add_step(number: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            rows, discount, *sums = state
            goes_on = number + 1 < steps
            following = rows + 1 if successors is None else self.take(successors, rows)
            rows, weight = self.where(goes_on, following, rows), discount * gamma
            next_discount, *terms = read(rows)
            added = (
                self.where(aligned(goes_on, x), x + aligned(weight, x) * term, x)
                for x, term in zip(sums, terms, strict=True)
            )
            return rows, self.where(goes_on, weight * next_discount, discount), *added

        start = rows, *read(rows)
        _, discount, reward, *sums = self.loop(self.upper_bound(steps) - 1, add_step, start)
        return tuple(self.cast(x, np.float32) for x in (reward, discount, *sums))

    def discounted_sums(
        self, values: Columns, firsts: Tensor, lengths: Tensor, gamma: float
    ) -> Tensor:
        """x[t] + γ·x[t+1] + … to the end of its run, for each row of each run in turn.

        A run is `lengths[i]` rows from `firsts[i]`, at least one. It gives float32 [rows, columns].
        """
        return self.cast(self._sums_by_doubling(values, firsts, lengths, gamma), np.float32)

    def discounted_totals(self, slab: Array, firsts: Array, lengths: Array, gamma: float) -> Array:
        """`discounted_sums` of the rewards at each run's first row, as float64."""
        sums = self._sums_by_doubling((slab, 0, 1), firsts, lengths, gamma)
        return sums.take(self.cumsum(lengths) - lengths)

    def pack(
        self, copies: Gather, slabs: Slabs, rows: tuple[Array, ...], arrays: Sequence[Array]
    ) -> None:
        """The inverse of `gather`, for single leaves. A short array fills the first rows only."""
        for output, array in zip(copies.outputs, arrays, strict=True):
            pack_leaf(output, slabs, rows, array)

    def equal(
        self, copies: Gather, slabs: Slabs, rows: tuple[Array, ...], arrays: Sequence[Array]
    ) -> bool:
        """Whether the rows equal the arrays byte for byte. Texts must be the same objects."""
        held = self._gather_outputs(copies.outputs, slabs, rows, None)
        return all(x.tobytes() == y.tobytes() for x, y in zip(held, arrays, strict=True))

    def advance(self, rings: Rings, chosen: Array) -> Array:
        """Counts the row at each chosen ring's head, tags and links it, and gives the new heads."""
        rows = rings.heads[chosen]
        moved: Array = chosen * rings.size + (rows + 1) % rings.size
        rings.row_tags[rows], rings.successors[rows] = rings.tags[chosen], moved
        rings.counts[chosen] += 1
        rings.heads[chosen] = moved
        return moved

    def append(
        self, rings: Rings, chosen: Array, copies: Gather, slabs: Slabs, arrays: Sequence[Array]
    ) -> None:
        """Advances the rings, and packs into their old and their new heads: both or neither."""
        with uninterrupted():
            self.pack(copies, slabs, (rings.heads[chosen], self.advance(rings, chosen)), arrays)

    def append_queued(
        self,
        rings: Rings,
        queues: Queues,
        copies: Gather,
        links: int,
        slabs: Slabs,
        arrays: list[Array],
    ) -> tuple[list[int], list[int]]:
        """`append` for each ring's items, until one pauses its queue or is *broken*.

        The first `links` arrays are the items' starts, and the next `links` their ends, which go to
        the same columns of the new head. An item is broken, and stays in its queue, if its start
        has other bytes than the head. The copies fill whole rows.

        Returns:
            The rings that paused, and those whose next item is broken.
        """
        order, roles, firsts, stops, is_fresh = queues
        is_paused, is_broken = np.zeros((2, len(firsts)), bool)
        while len(chosen := np.flatnonzero((firsts < stops) & ~is_paused & ~is_broken)):
            items = order[firsts[chosen]]
            is_kept, differs = roles[items] != SKIPPED, np.zeros(len(items), bool)
            held = self._gather_outputs(copies.outputs[:links], slabs, (rings.heads[chosen],), None)
            for head, starts in zip(held, arrays, strict=False):
                differs |= (_bytes_by_row(head) != _bytes_by_row(starts[items])).any(1)
            differs &= is_kept & ~is_fresh[chosen]
            moving, moved = chosen[is_kept & ~differs], items[is_kept & ~differs]
            rows = rings.heads[moving], self.advance(rings, moving)
            self.pack(copies, slabs, rows, [x[moved] for x in arrays])
            is_broken[chosen], is_paused[chosen] = differs, ~differs & (roles[items] != PLAIN)
            is_fresh[moving] = False
            firsts[chosen] += ~differs
        return np.flatnonzero(is_paused).tolist(), np.flatnonzero(is_broken).tolist()

    def affine(self, values: Tensor, shift: Array, factor: Array) -> Tensor:
        """(values - shift)·factor as float32. Those two are float64, shaped as the last axes."""
        result: Array = (values.astype(np.float64) - shift) * factor
        return np.asarray(result, np.float32, order="C")

    def shift(self, images: Tensor, offsets: Tensor, rows: Tensor | None = None) -> Tensor:
        """Each sample's images, moved by its offset and filled with their own edge.

        Args:
            images: [N, planes, height, width, values of a pixel].
            offsets: [B, 2]. Pixel (y, x) comes from (y + offset[0], x + offset[1]).
            rows: [B, M], the images of each sample; -1 gives zeros. By default N = B, and M = 1.

        Returns:
            [B, M·planes, height, width, values of a pixel].
        """
        _, planes, height, width, depth = images.shape
        if rows is not None:
            images = self.masked(self.take(images, self.maximum(rows, 0)), rows >= 0)
            planes *= rows.shape[1]
            images = images.reshape((len(rows), planes, height, width, depth))
        ys, xs = (
            self.minimum(self.maximum(self.arange(size) + offsets[:, axis, None], 0), size - 1)
            for axis, size in enumerate((height, width))
        )
        samples, each = self.arange(len(offsets))[:, None, None, None], self.arange(planes)
        return images[samples, each[:, None, None], ys[:, None, :, None], xs[:, None, None, :]]

    def digitize(self, bounds: Array, values: Array, out: Array) -> None:
        """`search` for each column of floats, in its own row of `bounds`. None is NaN."""
        for column, own in enumerate(bounds):
            out[:, column] = own.searchsorted(values[:, column], side="right")

    def _gather_outputs(
        self,
        outputs: Sequence[Output],
        slabs: tuple[Tensor, ...],
        rows: tuple[Tensor, ...],
        masks: Sequence[Tensor | None] | None,
    ) -> list[Tensor]:
        wanted: dict[tuple[int, int], set[Column]] = collections.defaultdict(set)
        for output in outputs:
            for column in output.columns:
                wanted[output.rows, column.slab].add(column)
        parts = {}
        for (at, slab), columns in wanted.items():  # Each row is fetched once, and then cut up.
            taken = self.take(slabs[slab], rows[at])
            if masks and masks[at] is not None:
                taken = self.masked(taken, masks[at])
            ordered = sorted(columns)
            for column, part in zip(ordered, self.cut(taken, ordered), strict=True):
                parts[at, column] = part
        return [
            self.unflatten(
                self.concatenate([self.cast(parts[at, column], dtype) for column in columns]), shape
            )
            for at, columns, shape, dtype in outputs
        ]

    def _sums_by_doubling(
        self, values: Columns, firsts: Tensor, lengths: Tensor, gamma: float
    ) -> Tensor:
        slab, first, stop = values
        runs, places = Runs.of(self, lengths, firsts), self.arange(self.sum(lengths))
        found, rows = self.locate(runs, places)
        left, terms = self.take(runs.ends, found) - places, self.take(slab, rows)[:, first:stop]

        def double(_: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            sums, reach, factor = state
            further = self.take(sums, places + self.minimum(reach, left - 1))
            # 0·NaN would carry one episode's NaN into the episode before it.
            counts = (left > reach) & (factor != 0)
            return sums + factor * self.masked(further, counts), 2 * reach, factor * factor

        one = self.arange(2)[1]
        rounds = self.sum(self.cast(2 ** self.arange(62) < self.upper_bound(lengths), np.int64))
        start = self.cast(terms, np.float64), one, self.cast(one, np.float64) * gamma
        return self.loop(rounds, double, start)[0]


def aligned(leading: Tensor, like: Tensor) -> Tensor:
    """`leading` with axes of length 1 at its end, so that it broadcasts against `like`."""
    missing = len(getattr(like, "shape", ())) - len(leading.shape)
    return leading[(..., *[None] * missing)] if missing > 0 else leading


def _bytes_by_row(array: Array) -> Array:
    """Text stays as it is."""
    rows = np.ascontiguousarray(array).reshape(len(array), -1)
    return rows if rows.dtype.hasobject else rows.view(np.uint8)


def pack_leaf(output: Output, slabs: Slabs, rows: tuple[Array, ...], array: Array) -> None:
    [(slab, start, stop)], filled = output.columns, rows[output.rows][: len(array)]
    slabs[slab][filled, start:stop] = array.reshape(len(array), stop - start)
