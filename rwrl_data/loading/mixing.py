"""Batches from several views, in a fixed ratio."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.loading.batches import batches
from rwrl_data.loading.chunks import concatenated
from rwrl_data.loading.loader import Loader
from rwrl_data.support import nests
from rwrl_data.support.arguments import real_number, seed_or_drawn, whole_number
from rwrl_data.views.view import Sample, View


def mix(
    views: Sequence[View[Sample]],
    weights: Sequence[float],
    batch_size: int,
    *,
    seed: int | None = 0,
) -> Loader[Sample]:
    """Endless batches, each with the same number of rows from each view, in the views' order.

    Each view is read as `batches` reads it, so one of a replay buffer shows what was added later.

    Args:
        views: whose samples have one structure.
        weights: one for each view. Their rows are the nearest numbers that fill a batch.
        batch_size: the rows of all views together.
        seed: fixes the order. None draws one.

    Returns:
        A `Loader`, which can save and resume its position.

    Raises:
        ValueError: the views' samples differ, or a weight above 0 is too small to get a row.

    Example:
        >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
        >>> episodes = rd.Episodes.from_episodes([episode, episode])
        >>> view = rd.transitions(episodes)
        >>> next(rd.mix([view, view], [0.75, 0.25], batch_size=8)).reward.shape
        (8,)
    """
    shares = np.array([real_number("A weight", weight, 0, 1e300) for weight in weights])
    if len(shares) != len(views) or not shares.sum():
        raise ValueError(f"{len(views)} views need as many weights, not all 0; not {weights}.")
    exact = shares / shares.sum() * whole_number("batch_size", batch_size)
    counts = exact.astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: batch_size - counts.sum()]] += 1
    if ((counts == 0) & (shares > 0)).any():
        raise ValueError(f"With the weights {weights}, a view gets no row of {batch_size}.")
    seeds = np.random.SeedSequence(seed_or_drawn(seed)).generate_state(len(views)).tolist()
    parts = [
        batches(view, int(count), seed=None if seed is None else own)
        for view, count, own in zip(views, counts, seeds, strict=True)
        if count
    ]
    kinds = [_kinds(view.read(np.empty(0, np.intp))) for view in views]
    for number, kind in enumerate(kinds):
        for name in sorted(kind.keys() | kinds[0].keys()):
            if kind.get(name) != kinds[0].get(name):
                raise ValueError(
                    f"{name!r} is {kinds[0].get(name, 'missing')} in view 0, but "
                    f"{kind.get(name, 'missing')} in view {number}."
                )
    return Mixture(parts, [view for view, count in zip(views, counts, strict=True) if count])


class Mixture(Loader[Sample]):
    """See `mix`."""

    def __init__(self, parts: Sequence[Loader[Sample]], views: Sequence[View[Sample]]) -> None:
        self._parts, self._views = parts, views

    def __next__(self) -> Sample:
        for view in self._views:
            if not len(view):  # Found before any part moves on, so that none loses a batch.
                raise ValueError(f"There is nothing to draw from: {view!r} is empty.")
        batch: Sample = concatenated([next(part) for part in self._parts])
        return batch

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def get_state(self) -> dict[str, Any]:
        return {"parts": [part.get_state() for part in self._parts]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        saved = state.get("parts") if isinstance(state, Mapping) else None
        if not isinstance(saved, list) or len(saved) != len(self._parts):
            raise ValueError("This is not what get_state() of such a mixture returned.")
        before = self.get_state()
        try:
            for part, own in zip(self._parts, saved, strict=True):
                part.set_state(own)
        except ValueError:
            self.set_state(before)
            raise


def _kinds(batch: Any) -> dict[str, str]:
    import tree

    leaves = tree.flatten_with_path(batch)
    return {nests.path_name(tuple(map(str, p))): f"{x.dtype}{list(x.shape[1:])}" for p, x in leaves}
