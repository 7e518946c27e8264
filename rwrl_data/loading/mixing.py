"""Batches from several views or streams, by their weights."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.loading.batches import Batches, Draws, ViewLoader
from rwrl_data.loading.loader import Loader
from rwrl_data.loading.mixture import ByPriority, Mixture, nearest_counts
from rwrl_data.loading.order import Order
from rwrl_data.loading.prioritized import Prioritized
from rwrl_data.loading.stream import Stream
from rwrl_data.support import nests
from rwrl_data.support.arguments import flag, reader_share, real_number
from rwrl_data.support.errors import warn
from rwrl_data.support.nests import concatenated
from rwrl_data.transforms.transform import SampleSpec
from rwrl_data.views.view import View, checked_view


def mix(
    views: Sequence[View[Any] | Loader[Any] | Prioritized[Any]],
    weights: Sequence[float],
    batch_size: int | tuple[int, int],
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
        batch_size: the rows of all sources together. (a, b) gives a batches of b at once, as
            [a, b, ...]. Each of them has the sources' shares, and its own largest `weight`.
        seed: fixes the order. None draws one. A stream has its own.
        exact: every batch has the same number of rows from a source, the nearest to its weight.
            False draws those numbers, so that even tiny weights hold in the long run.
        shard: (i, n) gives reader i of n every n-th sample of each view that doesn't change. A
            stream must have been opened with the same. "auto" is as in `batches`.
        label: adds an extra of this name, which has the number of each row's source.
        beta: β of a prioritized source's weights; or a function that gives it from the number of
            batches drawn from that source so far. One of the shape (a, b) counts once.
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
    order = Order.of(batch_size, seed, shard=reader_share(shard))
    shares = np.array([real_number("A weight", weight, 0, 1e300) for weight in weights])
    if len(shares) != len(views) or not shares.sum():
        raise ValueError(f"{len(views)} views need as many weights, not all 0; not {weights}.")
    shares /= shares.sum()
    rows = order.minibatch_size or order.batch_size
    counts = nearest_counts(shares, rows)
    if flag("exact", exact) and ((counts == 0) & (shares > 0)).any():
        raise ValueError(
            f"With the weights {weights}, a view gets no row of {rows}. Pass "
            "exact=False to get those shares in the long run."
        )
    sizes = np.maximum(counts, 1) * (order.batch_size // rows)
    seeds = np.random.SeedSequence(order.seed).generate_state(len(views)).tolist()
    loaders = {
        number: _loader(views[number], sizes[number], seeds[number], order, beta, threads)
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
    if len(sums := {spec.sums for spec in specs if spec.n_step > 1}) > 1:
        warn(f"The mixed views differ in sums=: {sorted(sums)}. Give each of them the same.")
    flat = {tuple(leaf.name for leaf in x.leaves) for x in specs if x.flat and not x.is_mapped}
    flat.discard(("observation",))  # A bare array, such as a buffer's, doesn't name its columns.
    if len(flat) > 1:
        warn(f"The mixed views' flat observations are made of different leaves: {sorted(flat)}.")


def _loader(
    source: Any, batch_size: int, seed: int, order: Order, beta: Any, threads: int | None
) -> ViewLoader[Any] | Stream:
    if isinstance(source, Stream):
        if order.shard not in ((0, 1), source._order.shard):
            raise ValueError(f"Open each stream of this mixture with shard={order.shard} too.")
        return source
    if isinstance(source, Loader):
        raise TypeError(
            "rd.mix takes views, samplers and streams, but no other loader. To weight a source's "
            "samples, pass rd.Prioritized(view, alpha=1) with the weights as its priorities."
        )
    own = Order(batch_size, seed, is_seed_drawn=order.is_seed_drawn)
    if not isinstance(source, Prioritized) and checked_view(source).is_fixed:
        return Batches(source, dataclasses.replace(own, shard=order.shard), threads)
    # Every reader draws from all of it, each with a seed of its own.
    own = dataclasses.replace(own, seed=seed + (order.shard[0] << 32))
    return ByPriority(source, own, beta) if isinstance(source, Prioritized) else Draws(source, own)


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
