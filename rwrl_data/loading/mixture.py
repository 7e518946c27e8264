"""The loader that `rd.mix` gives: it takes rows from its sources' loaders, and joins them."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from rwrl_data.loading.batches import Draws, ViewLoader
from rwrl_data.loading.loader import PositionedLoader, check_state
from rwrl_data.loading.order import DRAWS, Order
from rwrl_data.loading.prioritized import NO_KEY, Prioritized
from rwrl_data.loading.stream import Stream
from rwrl_data.support import nests
from rwrl_data.support.arguments import real_number
from rwrl_data.support.arrays import Array, ranges
from rwrl_data.support.interrupts import uninterrupted
from rwrl_data.support.nests import concatenated
from rwrl_data.support.threads import fork_safe_lock

_PRIORITIES = "key", "weight"


def nearest_counts(shares: Array, total: int) -> Array:
    counts: Array = (shares * total).astype(int)
    counts[np.argsort(counts - shares * total, kind="stable")[: total - counts.sum()]] += 1
    return counts


class ByPriority(Draws):
    """Yields a sampler's (batch, keys, weights). Its state includes the priorities."""

    def __init__(self, sampler: Prioritized[Any], order: Order, beta: Any) -> None:
        super().__init__(sampler.view, order)
        self._sampler, self._is_live = sampler, True
        self._beta = beta if callable(beta) else real_number("beta", beta)

    def _arguments(self, part: int, parts: int) -> tuple[Any, ...]:
        return self._sampler, self._order.part(part, parts), self._beta

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "sampler": self._sampler.get_state()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state({name: x for name, x in state.items() if name != "sampler"})
        self._sampler.set_state(state.get("sampler", {}))

    def _draw(self, number: int, count: int, minibatches: Array | None = None) -> Any:
        beta = self._beta(number) if callable(self._beta) else self._beta
        return self._sampler._sample(count, beta, self._generator(number), minibatches)


class _Rows:
    """Hands out a loader's rows in any number, whatever the loader's batch size.

    Its position is the loader's position, and the number of rows already used of the batch there.
    """

    def __init__(self, loader: ViewLoader[Any] | Stream) -> None:
        self.loader, self.used = loader, 0
        self._latest: tuple[Any, Any, Any] = None, None, None  # (position, batch, next one)

    def take(self, position: tuple[Any, int], count: int) -> tuple[Any, tuple[Any, int]]:
        """Pieces of batches with `count` rows in all, and the position after them.

        For a buffer this returns only the draw's number: `Mixture._finish` draws, outside the turn.
        """
        at, used = position
        if isinstance(self.loader, Draws):
            return at, (at + (count > 0), 0)
        pieces = []
        while count:
            if self._latest[0] != at:
                self._latest = at, *self.loader._take(at)
            _, batch, following = self._latest
            size = nests.num_rows(batch)
            rows = slice(min(used, size), min(used + count, size))
            is_whole = rows == slice(0, size)
            pieces.append(batch if is_whole else nests.map_leaves(operator.itemgetter(rows), batch))
            count -= rows.stop - rows.start
            at, used = (following, 0) if rows.stop == size else (at, rows.stop)
        return pieces, (at, used)

    def get_state(self) -> dict[str, Any]:
        return {**self.loader.get_state(), **({"rows": self.used} if self.used else {})}

    def set_state(self, state: Any) -> None:
        own = dict(state) if isinstance(state, Mapping) else {}
        used = own.pop("rows", 0)
        if type(used) is not int or used < 0:
            raise ValueError(f"The state is damaged: its rows is {used!r}.")
        self.loader.set_state(own)
        self.used, self._latest = used, (None, None, None)


class Mixture(PositionedLoader[Any]):
    """See `mix`. Its position is the number of batches given, and each source's position."""

    def __init__(
        self,
        loaders: Mapping[int, ViewLoader[Any] | Stream],
        shares: Array,
        order: Order,
        exact: bool,
        no_rows: Any,
        label: str | None,
    ) -> None:
        self._parts, self._numbers = [_Rows(x) for x in loaders.values()], np.array(list(loaders))
        self._shares, self._order, self._no_rows, self._label = shares, order, no_rows, label
        # Each source's rows: [sources], or [a, sources] for batches of the shape (a, b).
        *minibatches, rows = order.shape_of(order.batch_size)
        self._counts = np.tile(nearest_counts(shares, rows), (*minibatches, 1)) if exact else None
        self._delivered = 0
        self._decodes = any(loader._decodes for loader in loaders.values())
        self._is_live = any(loader._is_live for loader in loaders.values())
        self._drawn = [n for n, x in enumerate(loaders.values()) if isinstance(x, Draws)]
        if self._drawn:
            self._turn = fork_safe_lock()
        self._has_priorities = any(isinstance(x, ByPriority) for x in loaders.values())
        added = [
            *([] if label is None else [label]),
            *(_PRIORITIES if self._has_priorities else ()),
        ]
        _check_names(added, next(iter(loaders.values()))._example_batch())

    @property
    def _position(self) -> tuple[int, list[tuple[Any, int]]]:
        return self._delivered, [(part.loader._position, part.used) for part in self._parts]

    @_position.setter
    def _position(self, position: tuple[int, list[tuple[Any, int]]]) -> None:
        with uninterrupted():
            self._delivered, own = position
            for part, (at, used) in zip(self._parts, own, strict=True):
                part.loader._position, part.used = at, used

    def close(self) -> None:
        with self._turn:
            for part in self._parts:
                part.loader.close()

    def get_state(self) -> dict[str, Any]:
        with self._all_locks():
            parts = [part.get_state() for part in self._parts]
            own = {**self._identity(self._order), "batches": self._delivered}
        return {"parts": parts, **({} if self._parts_suffice() else {"mixture": own})}

    def set_state(self, state: Mapping[str, Any]) -> None:
        saved = state.get("parts") if isinstance(state, Mapping) else None
        if not isinstance(saved, list) or len(saved) != len(self._parts):
            raise ValueError("This is not what get_state() of such a mixture returned.")
        order, delivered = self._order.resuming(state.get("mixture")), 0
        if "mixture" in state or not self._parts_suffice():
            [delivered] = check_state(state.get("mixture"), self._identity(order), ("batches",))
        with self._all_locks():
            before = self.get_state()["parts"]
            self.close()
            with uninterrupted():
                try:
                    self._set_parts(saved)
                except ValueError:
                    self._set_parts(before)
                    raise
                self._order, self._delivered = order, delivered
                self._restores += 1

    def _arguments(self, part: int, parts: int) -> tuple[Any, ...]:
        own = (rows.loader._part(part, parts) for rows in self._parts)
        loaders, is_exact = (
            dict(zip(self._numbers.tolist(), own, strict=True)),
            self._counts is not None,
        )
        order = self._order.part(part, parts)
        return loaders, self._shares, order, is_exact, self._no_rows, self._label

    def _example_batch(self) -> Any:
        examples = [part.loader._example_batch() for part in self._parts]
        batch = nests.map_leaves(lambda rows: rows[:0], concatenated(examples))
        added = self._added_extras([[]] * len(examples), np.zeros(len(examples), int))
        return _with_extras(batch, added)

    def _set_parts(self, states: Sequence[Any]) -> None:
        for part, state in zip(self._parts, states, strict=True):
            part.set_state(state)

    def _all_locks(self) -> contextlib.ExitStack:
        """Takes the buffers' locks before the turn, in the order of a caller that holds one."""
        drawn = (cast(Draws, self._parts[number].loader) for number in self._drawn)
        with contextlib.ExitStack() as held:
            for lock in (*sorted((x._view._space.lock for x in drawn), key=id), self._turn):
                held.enter_context(lock)
            return held.pop_all()

    def _take(self, position: tuple[int, list[tuple[Any, int]]]) -> tuple[Any, Any]:
        (number, starts), counts = position, self._counts
        if counts is None:
            rng = np.random.default_rng(self._order.entropy(DRAWS, number))
            *minibatches, rows = self._order.shape_of(self._order.batch_size)
            counts = rng.multinomial(rows, self._shares, minibatches or None)
        totals = counts if counts.ndim == 1 else counts.sum(0)
        each = zip(self._parts, starts, totals.tolist(), strict=True)
        found = [part.take(start, count) for part, start, count in each]
        taken = [pieces for pieces, _ in found], counts, totals
        return taken, (number + 1, [end for _, end in found])

    def _finish(self, taken: Any) -> Any:
        taken, counts, totals = taken
        for number in self._drawn:
            loader, count = cast(Draws, self._parts[number].loader), totals.item(number)
            if counts.ndim > 1 and isinstance(loader, ByPriority) and count:
                taken[number] = [loader._draw(taken[number], count, counts[:, number])]
            else:
                taken[number] = [loader._draw(taken[number], count)] if count else []
        added = self._added_extras(taken, totals)
        if counts.ndim == 1:
            return _with_extras(self._joined(taken), added)
        if self._counts is None:
            return _dealt(_with_extras(self._joined(taken), added), counts)
        # With equal counts, the rows go to their places in one copy.
        sources = [own[0] if len(own) == 1 else concatenated(own) for own in taken]
        batch = nests.side_by_side(sources, len(counts))
        return _with_extras(batch, _dealt(added, counts)) if added else batch

    def _joined(self, taken: list[list[Any]]) -> Any:
        pieces = [piece for own in taken for piece in own]
        return concatenated(pieces if self._no_rows is None else [self._no_rows, *pieces])

    def _added_extras(self, taken: list[list[Any]], totals: Array) -> dict[str, Array]:
        """The mixture's own extras, for one source's rows after another's."""
        added = self._keys_and_weights(taken, totals) if self._has_priorities else {}
        if self._label is not None:
            added[self._label] = self._numbers.repeat(totals)
        return added

    def _parts_suffice(self) -> bool:
        """True if the sources' own states are enough to resume from."""
        is_plain = self._counts is not None and not self._order.minibatch_size
        return is_plain and all(isinstance(x.loader, ViewLoader) for x in self._parts)

    def _identity(self, order: Order) -> dict[str, Any]:
        return {
            **order.identity(),
            "weights": self._shares.tolist(),
            "exact": self._counts is not None,
        }

    def _keys_and_weights(self, taken: list[list[Any]], counts: Array) -> dict[str, Array]:
        """Unpacks each (batch, keys, weights) in `taken`, and leaves only the batch there."""
        size = self._order.batch_size
        keys, weights = np.full(size, NO_KEY, np.int64), np.ones(size, np.float32)
        for part, own, stop, count in zip(self._parts, taken, counts.cumsum(), counts, strict=True):
            if isinstance(part.loader, ByPriority) and count:
                own[0], keys[stop - count : stop], weights[stop - count : stop] = own[0]
        return dict(zip(_PRIORITIES, (keys, weights), strict=True))


def _dealt(batch: Any, counts: Array) -> Any:
    """Deals one source's rows after another's into minibatches. `counts` is [a, sources]."""
    by_source = counts.T.ravel()
    starts = (by_source.cumsum() - by_source).reshape(-1, len(counts)).T
    rows = ranges(starts.ravel(), counts.ravel()).reshape(len(counts), -1)
    return nests.map_leaves(lambda leaf: leaf.take(rows, 0), batch)


def _with_extras(batch: Any, added: dict[str, Array]) -> Any:
    if not added:
        return batch
    if isinstance(batch, dict):
        return {**batch, **added}
    return batch._replace(extras={**dict(batch.extras), **added})


def _check_names(added: Sequence[str], batch: Any) -> None:
    taken = batch if isinstance(batch, dict) else getattr(batch, "extras", None)
    for name in added:
        if taken is None or name in taken or added.count(name) > 1:
            what = "a prioritized source" if name in _PRIORITIES else "label="
            raise ValueError(
                f"For {what}, the mixture adds the extra {name!r}. That needs dicts, or samples "
                "with extras, without that name."
            )
