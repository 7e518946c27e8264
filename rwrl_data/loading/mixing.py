"""Batches from several views or streams, by their weights."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from rwrl_data.loading.batches import Batches, Draws, ViewLoader
from rwrl_data.loading.loader import Loader, PositionedLoader, check_state
from rwrl_data.loading.order import DRAWS, Order
from rwrl_data.loading.prioritized import NO_KEY, Prioritized
from rwrl_data.loading.stream import Stream
from rwrl_data.support import nests
from rwrl_data.support.arguments import flag, reader_share, real_number
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import warn
from rwrl_data.support.interrupts import uninterrupted
from rwrl_data.support.nests import concatenated
from rwrl_data.support.threads import fork_safe_lock
from rwrl_data.transforms.transform import SampleSpec
from rwrl_data.views.view import View, checked_view

_PRIORITIES = "key", "weight"


def mix(
    views: Sequence[View[Any] | Loader[Any] | Prioritized[Any]],
    weights: Sequence[float],
    batch_size: int,
    *,
    seed: int | None = 0,
    exact: bool = True,
    shard: tuple[int, int] | str = (0, 1),
    label: str | None = None,
    beta: float | Callable[[int], float] = 0.4,
    threads: int | None = None,
) -> Loader[Any]:
    """Batches with rows from each source, in the sources' order.

    Each view is read as `batches` reads it, so one of a replay buffer shows what was added later.
    The batches go on without end, unless a stream has `epochs`: they then end with the last one
    that it can fill.

    With a `Prioritized` source, a batch has the extras `key` and `weight`, as its `sample` gives
    them. Other sources' rows have the key −1, which `update` ignores, and the weight 1.

    Args:
        views: views, `Prioritized` samplers, or what `stream` gives, with any batch size. Their
            samples must have one structure; a leaf that differs in precision gets the wider type.
        weights: one for each source.
        batch_size: the rows of all sources together.
        seed: fixes the order. None draws one. A stream has its own.
        exact: every batch has the same number of rows from a source, the nearest to its weight.
            False draws those numbers, so that even tiny weights hold in the long run.
        shard: (i, n) gives reader i of n every n-th sample of each view that doesn't change. A
            stream must have been opened with the same. "auto" is as in `batches`.
        label: adds an extra of this name, which has the number of each row's source.
        beta: β of a prioritized source's weights; or a function that gives it from the number of
            batches drawn from that source so far.
        threads: for each view, as in `batches`. A stream has its own.

    Returns:
        A `Loader`, which can save and resume its position.

    Raises:
        ValueError: the samples differ, or with `exact` a weight above 0 is too small to get a row.

    Example:
        >>> view = rd.transitions(rd.Episodes.example())
        >>> mixture = rd.mix([view, view], [3, 1], batch_size=4, label="source")
        >>> next(mixture).extras["source"].tolist()
        [0, 0, 0, 1]
    """
    order = Order(batch_size, seed, shard=reader_share(shard))
    shares = np.array([real_number("A weight", weight, 0, 1e300) for weight in weights])
    if len(shares) != len(views) or not shares.sum():
        raise ValueError(f"{len(views)} views need as many weights, not all 0; not {weights}.")
    shares /= shares.sum()
    counts = _nearest_counts(shares, order.batch_size)
    if flag("exact", exact) and ((counts == 0) & (shares > 0)).any():
        raise ValueError(
            f"With the weights {weights}, a view gets no row of {order.batch_size}. Pass "
            "exact=False to get those shares in the long run."
        )
    seeds = np.random.SeedSequence(order.seed).generate_state(len(views)).tolist()
    loaders = {
        number: _loader(views[number], max(counts[number], 1), seeds[number], order, beta, threads)
        for number in np.flatnonzero(shares).tolist()
    }
    no_rows = _widest_types({number: x._example_batch() for number, x in loaders.items()})
    _warn_of_differences([x._sample_spec for x in loaders.values() if x._sample_spec])
    return Mixture(loaders, shares[shares > 0], order, exact, no_rows, label)


def _warn_of_differences(specs: Sequence[SampleSpec]) -> None:
    """Of samples that have the same structure, but not the same meaning."""
    if len(returns := {(spec.n_step, spec.gamma) for spec in specs}) > 1:
        warn(
            f"The mixed views differ in (n_step, gamma): {sorted(returns)}. A batch's rewards and "
            "discounts then mean different things from row to row."
        )
    flat = {tuple(leaf.name for leaf in x.leaves) for x in specs if x.flat and not x.is_mapped}
    flat.discard(("observation",))  # A bare array, such as a buffer's, doesn't name its columns.
    if len(flat) > 1:
        warn(f"The mixed views' flat observations are made of different leaves: {sorted(flat)}.")


def _nearest_counts(shares: Array, total: int) -> Array:
    counts: Array = (shares * total).astype(int)
    counts[np.argsort(counts - shares * total, kind="stable")[: total - counts.sum()]] += 1
    return counts


def _loader(
    source: Any, batch_size: int, seed: int, order: Order, beta: Any, threads: int | None
) -> ViewLoader[Any] | Stream:
    if isinstance(source, Stream):
        if order.shard not in ((0, 1), source._order.shard):
            raise ValueError(f"Open each stream of this mixture with shard={order.shard} too.")
        return source
    own = Order(batch_size, seed, is_seed_drawn=order.is_seed_drawn)
    if not isinstance(source, Prioritized) and checked_view(source).is_fixed:
        return Batches(source, dataclasses.replace(own, shard=order.shard), threads)
    # Every reader draws from all of it, each with a seed of its own.
    own = dataclasses.replace(own, seed=seed + (order.shard[0] << 32))
    return _ByPriority(source, own, beta) if isinstance(source, Prioritized) else Draws(source, own)


class _ByPriority(Draws):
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

    def _draw(self, number: int, count: int) -> Any:
        beta = self._beta(number) if callable(self._beta) else self._beta
        return self._sampler.sample(count, beta, self._generator(number))


def _widest_types(examples: Mapping[int, Any]) -> Any:
    """A batch of no rows with each leaf's widest dtype; None if all agree."""
    import tree

    leaves = {
        number: {nests.path_name(tuple(map(str, p))): x for p, x in tree.flatten_with_path(batch)}
        for number, batch in examples.items()
    }
    first, *_ = leaves

    def described(number: int, name: str) -> str:
        leaf = leaves[number].get(name)
        return "missing" if leaf is None else f"{leaf.dtype}{list(leaf.shape[1:])}"

    for number, own in leaves.items():
        for name in sorted(own.keys() | leaves[first].keys()):
            pair = own.get(name), leaves[first].get(name)
            if len({x is not None and (x.dtype.kind, x.shape[1:]) for x in pair}) > 1:
                raise ValueError(
                    f"{name!r} is {described(first, name)} in view {first}, but "
                    f"{described(number, name)} in view {number}."
                )
    kinds = [[x.dtype for x in own.values()] for own in leaves.values()]
    if all(dtypes == kinds[0] for dtypes in kinds):
        return None
    return nests.map_leaves(lambda rows: rows[:0], concatenated(list(examples.values())))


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
        self._counts = _nearest_counts(shares, order.batch_size) if exact else None
        self._delivered = 0
        self._decodes = any(loader._decodes for loader in loaders.values())
        self._is_live = any(loader._is_live for loader in loaders.values())
        self._drawn = [n for n, x in enumerate(loaders.values()) if isinstance(x, Draws)]
        if self._drawn:
            self._turn = fork_safe_lock()
        self._has_priorities = any(isinstance(x, _ByPriority) for x in loaders.values())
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
        added = self._keys_and_weights([[]] * len(examples), np.zeros(len(examples), int))
        return self._with_extras(batch, added if self._has_priorities else {}, self._numbers)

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
            counts = rng.multinomial(self._order.batch_size, self._shares)
        each = zip(self._parts, starts, counts.tolist(), strict=True)
        found = [part.take(start, count) for part, start, count in each]
        return ([pieces for pieces, _ in found], counts), (number + 1, [end for _, end in found])

    def _finish(self, taken: Any) -> Any:
        taken, counts = taken
        for number in self._drawn:
            loader, count = cast(Draws, self._parts[number].loader), counts.item(number)
            taken[number] = [loader._draw(taken[number], count)] if count else []
        added = self._keys_and_weights(taken, counts) if self._has_priorities else {}
        pieces = [piece for own in taken for piece in own]
        batch = concatenated(pieces if self._no_rows is None else [self._no_rows, *pieces])
        labels = None if self._label is None else self._numbers.repeat(counts)
        return self._with_extras(batch, added, labels)

    def _with_extras(self, batch: Any, added: dict[str, Array], labels: Any) -> Any:
        if self._label is not None:
            added[self._label] = labels
        if not added:
            return batch
        if isinstance(batch, dict):
            return {**batch, **added}
        return batch._replace(extras={**dict(batch.extras), **added})

    def _parts_suffice(self) -> bool:
        """True if the sources' own states are enough to resume from."""
        return self._counts is not None and all(
            isinstance(x.loader, ViewLoader) for x in self._parts
        )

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
            if isinstance(part.loader, _ByPriority) and count:
                own[0], keys[stop - count : stop], weights[stop - count : stop] = own[0]
        return dict(zip(_PRIORITIES, (keys, weights), strict=True))


def _check_names(added: Sequence[str], batch: Any) -> None:
    taken = batch if isinstance(batch, dict) else getattr(batch, "extras", None)
    for name in added:
        if taken is None or name in taken or added.count(name) > 1:
            what = "a prioritized source" if name in _PRIORITIES else "label="
            raise ValueError(
                f"For {what}, the mixture adds the extra {name!r}. That needs dicts, or samples "
                "with extras, without that name."
            )
