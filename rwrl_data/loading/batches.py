"""Batches from a view, in a true shuffle, with exact resume."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rwrl_data.loading.loader import (
    Loader,
    PositionedLoader,
    Threads,
    check_state,
    read_batches,
    sample_bytes,
)
from rwrl_data.loading.order import DRAWS, LazyPermutation, Order
from rwrl_data.loading.prioritized import Prioritized
from rwrl_data.loading.weights import Weights, checked_weights
from rwrl_data.support.arguments import optional_whole_number, reader_share
from rwrl_data.support.arrays import Array
from rwrl_data.support.threads import Job, ReadAhead, fork_safe_lock, usable_cores
from rwrl_data.views.view import (
    Sample,
    View,
    changed_although_fixed,
    checked_draw,
    checked_view,
    example_batch,
    record_of,
)

# Several batches are read at once, as a *chunk*, to spread Python's cost. One fits a CPU's cache.
_CHUNK_BYTES = 640_000
# On data too large for the CPU's caches, a gather mostly waits for memory, so two threads help.
_LARGE_VIEW_BYTES = 64 * 2**20
_LARGE_CHUNK_BYTES = 2_600_000
# Threads contend for the GIL mostly between chunks, so those of images are larger.
_IMAGE_BYTES, _IMAGE_CHUNK_BYTES = 2**14, 20_000_000
_DECODED_CHUNK_SAMPLES = 64  # The first batch waits for its whole chunk.
_AHEAD_BYTES = 2**30  # With more cores than this holds batches, several decode each batch.
_LAZILY_SHUFFLED_SAMPLES = 2**21  # Fewer are sorted in a blink.


def batches(
    view: View[Sample],
    batch_size: int | tuple[int, int],
    *,
    seed: int | None = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    shard: tuple[int, int] | str = (0, 1),
    drop_remainder: bool = False,
    threads: int | None = None,
    weights: Any = None,
) -> Loader[Sample]:
    """An iterator of batches. Each epoch is a fresh permutation of all the reader's samples.

    A store that grows has no epochs. There an endless, shuffled run of one reader draws each batch
    afresh; any other run is an error once the store changes.

    Args:
        view: any view, such as `transitions` or `windows` gives.
        batch_size: samples in each of this reader's batches. A batch may span two epochs. (a, b)
            gives a batches of b at once, as [a, b, ...]. A run that ends then gives the full ones
            that are left as [fewer, b, ...], and any other samples as [1, fewer, ...].
        seed: with the epoch, it fixes the order. None draws one.
        shuffle: False gives time order.
        epochs: how often each sample comes, the last batch short. None is endless.
        shard: (i, n) gives reader i of n every n-th sample, whatever the seeds. "auto" is the rank
            in `torch.distributed` or JAX, where the program has started one, and within it the
            `DataLoader`'s worker.
        drop_remainder: only full batches, and equally many for every reader.
        threads: how many decode frames and read ahead; 0 leaves that to the caller's own. By
            default as many as the process may use. The batches don't depend on it.
        weights: a number ≥ 0 for each sample, in proportion to which it is drawn, with replacement.
            Or "episode", also on a buffer: all episodes that have a sample are equally likely, and
            so are the samples within one. An epoch is then `len(view)` draws. Readers divide that
            number, and each draws from all the samples.

    Returns:
        A `Loader`, which can save and resume its position.

    Raises:
        TypeError: `view` is no view.
        ValueError: an option is out of its range, an endless run has no samples, or `weights` are
            negative, not finite, all 0, or not one for each sample.

    Example:
        >>> episodes = rd.Episodes.example()
        >>> [len(batch.reward) for batch in rd.batches(rd.transitions(episodes), 3, epochs=1)]
        [3, 3, 2]
        >>> next(rd.batches(rd.transitions(episodes), (20, 4), weights="episode")).reward.shape
        (20, 4)
    """
    if isinstance(view, Prioritized):
        raise TypeError("For batches by priority, use rd.mix([sampler], [1], batch_size).")
    order = Order.of(batch_size, seed, shuffle, epochs, reader_share(shard), drop_remainder)
    optional_whole_number("threads", threads, minimum=0)
    if weights is not None and not order.shuffle:
        raise ValueError("weights draw at random, so leave out either them or shuffle=False.")
    checked = None if weights is None else checked_weights(weights, checked_view(view))
    draws_from_all = order.shuffle and (order.shard[1] == 1 or checked is not None)
    if not checked_view(view).is_fixed and order.epochs is None and draws_from_all:
        return Draws(view, order, checked)
    return Batches(view, order, threads, checked)


class ViewLoader(PositionedLoader[Sample]):
    """Its position is the number of batches that it has given."""

    def __init__(self, view: View[Sample], order: Order, weights: Weights | None) -> None:
        self._view, self._order, self._weights, self._position = view, order, weights, 0
        self._sample_spec, self._decodes = view._sample_spec, view._decodes
        self._is_live = not view.is_fixed

    def get_state(self) -> dict[str, Any]:
        return {**self._identity(self._order), "batches": self._position}

    def set_state(self, state: Mapping[str, Any]) -> None:
        order = self._order.resuming(state)
        expected, record = self._identity(order), record_of(self._view)
        if record.span and isinstance(state, Mapping):
            saved = state.get("data")
            # A cache or a buffer has a cheap digest. States of the same steps in memory, and older
            # states of a buffer, have the full one.
            if saved != expected["data"] and saved == record.source.fingerprint:
                expected["data"] = saved
        [delivered] = check_state(state, expected, ("batches",))
        self.close()
        self._order, self._position = order, delivered
        self._restores += 1

    def close(self) -> None:
        """By default nothing is read ahead."""

    def _identity(self, order: Order) -> dict[str, Any]:
        weights = {} if self._weights is None else {"weights": self._weights.identity}
        return {**order.identity(), **self._view.identity(), **weights}

    def _example_batch(self) -> Sample:
        return example_batch(self._view)


class Draws(ViewLoader[Any]):
    """Each batch is drawn afresh, from what the view has then."""

    def __init__(self, view: View[Any], order: Order, weights: Weights | None = None) -> None:
        super().__init__(view, order, weights)
        self._turn = fork_safe_lock()

    def _arguments(self, part: int, parts: int) -> tuple[Any, ...]:
        return self._view, self._order.part(part, parts), self._weights

    def _take(self, position: int) -> tuple[int, int]:
        return position, position + 1

    def _finish(self, taken: int) -> Any:
        batch = self._draw(taken, self._order.batch_size)
        return super()._finish(batch) if self._order.minibatch_size else batch

    def _draw(self, number: int, count: int) -> Any:
        """The loader's batch `number`, with `count` rows."""
        view, rng = self._view, self._generator(number)
        if self._weights is None:
            return view.sample(count, rng=rng)
        with view._space.lock:
            batch = view._fetch(view._space.at(self._weights.indices(rng.random(count))), rng)
        return view._after_lock(batch, rng)

    def _generator(self, number: int) -> np.random.Generator:
        return np.random.default_rng(self._order.entropy(DRAWS, number))


class Batches(ViewLoader[Sample]):
    """Passes over a view. See `batches`."""

    def __init__(
        self,
        view: View[Sample],
        order: Order,
        threads: int | None = None,
        weights: Weights | None = None,
    ) -> None:
        super().__init__(view, order, weights)
        reader, readers = order.shard
        self._asked_threads = threads
        self._version, self._share = view.version, len(range(reader, len(view), readers))
        # A user's view may say that it is fixed only because that is the default.
        self._may_change = not view.is_fixed or record_of(view).span is None
        order.refuse_empty_share(self._share if weights is None else len(view), "samples")
        self._end = None if order.epochs is None else self._share * order.epochs
        if order.epochs is not None and order.drop_remainder:
            least = len(view) // readers * order.epochs
            self._end = least - least % order.batch_size
        self._leftover = order.leftover(self._end or 0)
        if self._end is not None:
            self._end -= self._leftover
        size = sample_bytes(view)
        # A random view's draws go by the chunk, so its size must not depend on the machine.
        is_large = view.is_fixed and size * len(view) > _LARGE_VIEW_BYTES
        chunk_bytes = _LARGE_CHUNK_BYTES if is_large else _CHUNK_BYTES
        if view._decodes:
            chunk_bytes = min(_IMAGE_CHUNK_BYTES, _DECODED_CHUNK_SAMPLES * size)
        elif is_large and size >= _IMAGE_BYTES:
            chunk_bytes = _IMAGE_CHUNK_BYTES
        self._batches_per_chunk = max(1, chunk_bytes // (size * order.batch_size))
        if threads is None and not view._decodes:
            threads = 2 if is_large and usable_cores() > 1 else None
        chunk_bytes = self._batches_per_chunk * order.batch_size * size
        most_ahead = max(_AHEAD_BYTES // chunk_bytes, 2) if view.is_fixed else 0
        self._threads = Threads.of(threads, view._decodes, most_ahead)
        ahead = self._threads.ahead
        self._chunks: ReadAhead[Iterator[Sample]] = ReadAhead(ahead, ahead + 1, self._threads.spare)
        self._orders: ReadAhead[Array] = ReadAhead(int(ahead > 0 and not view._decodes), depth=1)
        self._ready: dict[int, Sample] = {}  # By position.
        self._epoch: tuple[int, Array | LazyPermutation] | None = None

    def close(self) -> None:
        self._ready, self._epoch = {}, None
        self._chunks.close()
        self._orders.close()

    def _arguments(self, part: int, parts: int) -> tuple[Any, ...]:
        return self._view, self._order.part(part, parts), self._asked_threads, self._weights

    def _take(self, position: int) -> tuple[Sample, int]:
        if self._may_change:
            self._check_unchanged()
        if position not in self._ready:
            ready = self._read_around(position)
            self._check_unchanged()  # Another thread may have added a step meanwhile.
            self._ready = ready
            if position not in self._ready:
                self.close()
                raise StopIteration
        return self._ready.pop(position), position + 1

    def _read_around(self, position: int) -> dict[int, Sample]:
        """The batches of the chunk that has this position, by position."""
        end = self._end or 0
        if self._leftover and position == -(-end // self._order.batch_size):
            indices, entropy = self._indices(end, self._leftover), self._order.entropy(DRAWS)
            return {position: checked_draw(self._view, indices, entropy)}
        number = position // self._batches_per_chunk
        chunk = self._chunks.result(number, self._chunk_job) or ()
        return dict(enumerate(chunk, number * self._batches_per_chunk))

    def _check_unchanged(self) -> None:
        if self._view.version == self._version:
            return
        if self._view.is_fixed:
            raise changed_although_fixed(self._view)
        raise RuntimeError("The store changed during a pass over it. Start a new pass.")

    def _chunk_job(self, number: int) -> Job[Iterator[Sample]] | None:
        size = self._batches_per_chunk * self._order.batch_size
        count = size if self._end is None else min(size, self._end - number * size)
        if count <= 0:
            return None
        indices = self._indices(number * size, count)
        entropy = self._order.entropy(DRAWS, number)
        return self._threads.job(read_batches, self._view, indices, self._order.batch_size, entropy)

    def _indices(self, start: int, count: int) -> Array:
        if self._weights is not None:
            return self._weights.indices(self._order.fractions(start, count))
        parts = []
        while count:
            epoch, position = divmod(start, self._share)
            parts.append(self._epoch_order(epoch)[position : position + count])
            start, count = start + len(parts[-1]), count - len(parts[-1])
        indices = parts[0] if len(parts) == 1 else np.concatenate(parts)
        reader, readers = self._order.shard
        return indices if readers == 1 else indices * readers + reader

    def _epoch_order(self, epoch: int) -> Array | LazyPermutation:
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = None  # Frees the old order before another is made.
            if self._decodes and self._order.shuffle and self._share >= _LAZILY_SHUFFLED_SAMPLES:
                self._epoch = epoch, LazyPermutation(self._order, self._share, epoch)
            else:
                order = self._orders.result(epoch, self._order_job)
                assert order is not None
                self._epoch = epoch, order
        return self._epoch[1]

    def _order_job(self, epoch: int) -> Job[Array] | None:
        is_due = self._order.epochs is None or epoch < self._order.epochs
        return functools.partial(self._order.permutation, self._share, epoch) if is_due else None
