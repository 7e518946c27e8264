"""Discounted sums that stop at episode ends."""

import numpy as np

from rwrl_data.core.arrays import Array

_RUN = 32


def discounted_sums(rewards: Array, is_last: Array, gamma: float) -> Array:
    """G[t] = rewards[t] + γ·G[t + 1], the sum starting afresh where `is_last[t]`. Float64."""
    return _solve_backwards(rewards.astype(np.float64), np.where(is_last, 0.0, gamma))


def sums_by_row(rewards: Array, bounds: Array, gamma: float) -> Array:
    """`discounted_sums`, where episode e has the rows [bounds[e], bounds[e + 1])."""
    is_last = np.zeros(len(rewards), bool)
    is_last[bounds[1:] - 1] = True
    return discounted_sums(rewards, is_last, gamma)


def episode_returns(rewards: Array, bounds: Array, gamma: float) -> Array:
    """`sums_by_row` at each episode's first row, without the work for the other rows."""
    starts, sizes = bounds[:-1], np.diff(bounds)
    if not len(sizes):
        return np.zeros(0)
    totals: Array
    if gamma == 1:
        totals = np.add.reduceat(rewards, starts, dtype=np.float64)
        return totals
    powers = gamma ** np.arange(sizes.max(), dtype=np.float64)
    with np.errstate(invalid="ignore"):
        if sizes.min() == len(powers):
            totals = np.einsum("et,t->e", rewards.reshape(len(sizes), -1), powers)
        else:
            terms = np.concatenate([powers[:size] for size in sizes.tolist()])
            totals = np.add.reduceat(np.multiply(terms, rewards, out=terms), starts)
    # A weight of 0 must hide a reward that isn't finite, which a product doesn't.
    return totals if np.isfinite(totals).all() else sums_by_row(rewards, bounds, gamma)[starts]


def _solve_backwards(terms: Array, factors: Array) -> Array:
    """x[t] = terms[t] + factors[t]·x[t + 1] in linear time, for many short runs at once."""
    size = len(terms)
    sums, reach = (
        np.pad(x, (0, -size % _RUN)).reshape(-1, _RUN).T.copy() for x in (terms, factors)
    )
    for t in reversed(range(_RUN - 1)):
        sums[t] += _scaled(reach[t], sums[t + 1])
        reach[t] *= reach[t + 1]
    if size > _RUN:
        run_heads = _solve_backwards(sums[0], reach[0])
        sums[:, :-1] += _scaled(reach[:, :-1], run_heads[1:])
    solved: Array = sums.T.reshape(-1)[:size]
    return solved


def _scaled(factors: Array, values: Array) -> Array:
    # 0·NaN would carry one episode's NaN into the episode before it.
    scaled: Array = np.multiply(factors, values, out=np.zeros_like(factors), where=factors != 0)
    return scaled
