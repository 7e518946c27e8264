"""What the report shows of a dataset, found in two passes and in bounded memory."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

import numpy as np

from rwrl_data.core.episodes import Episodes, episode_store
from rwrl_data.formats.reader import Reader
from rwrl_data.store.catalog import Entry
from rwrl_data.store.layout import FIELDS, Layout, Leaf
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.workflows.report.distributions import Histograms, TextCounts

MOST_HISTOGRAMS, MOST_CURVES, MOST_POINTS = 1000, 96, 500
MOST_FRAMES, MOST_PIXELS, MOST_STRIPS = 8, 128, 4
_VALUES_AT_ONCE = 2**18


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """One episode, thinned out: for each leaf shown, some steps and its values at those."""

    label: str
    index: int
    entry: Entry
    leaves: dict[Leaf, tuple[Array, Array]]


@dataclasses.dataclass(frozen=True)
class Survey:
    """The arrays have an item for each episode. `curves` counts each leaf's dimensions drawn."""

    transitions: int
    lengths: Array
    returns: Array
    endings: Array
    histograms: dict[Leaf, Histograms]
    texts: dict[Leaf, TextCounts]
    curves: dict[Leaf, int]
    strips: list[Leaf]
    trajectories: list[Trajectory]

    def dimensions(self, leaves: Iterable[Leaf] | None = None) -> dict[str, tuple[Histograms, int]]:
        """Each histogram by its title, with its column. By default those of all leaves."""
        chosen = {leaf: self.histograms[leaf] for leaf in leaves or self.histograms}
        return {
            dimension_name(leaf, n) if len(x.low) == leaf.width else f"{leaf.name}, pooled": (x, n)
            for leaf, x in chosen.items()
            for n in range(len(x.low))
        }


def survey(dataset: Reader) -> Survey:
    leaves = [leaf for leaf in in_reading_order(dataset.layout.leaves) if leaf.width]
    histograms = _empty_histograms([leaf for leaf in leaves if leaf.dtype != TEXT])
    texts = {leaf: TextCounts() for leaf in leaves if leaf.dtype == TEXT}
    transitions, columns = 0, []
    for piece in dataset.pieces():
        transitions += piece.num_transitions
        with np.errstate(invalid="ignore"):
            columns.append((piece.lengths, piece.returns(), piece.endings))
        for leaf, found in histograms.items():
            for rows in _chunks(piece, leaf, len(found.low)):
                found.bound(rows)
        for leaf, counts in texts.items():
            for rows in _chunks(piece, leaf, 1):
                counts.count(rows.ravel())
    lengths, returns, endings = map(np.concatenate, zip(*columns, strict=True))

    curves = _share_curves(dataset.layout)
    strips = [leaf for leaf in leaves if is_picture(leaf) or leaf.dtype == TEXT][:MOST_STRIPS]
    chosen, trajectories, first = _choose(returns), {}, 0
    for piece in dataset.pieces():
        for leaf, found in histograms.items():
            for rows in _chunks(piece, leaf, len(found.low)):
                found.count(rows)
        for index, label in chosen.items():
            if 0 <= (place := index - first) < len(piece):
                thinned = _thinned(piece, place, curves, strips)
                trajectories[index] = Trajectory(
                    label, index, episode_store(piece).catalog.entry(place), thinned
                )
        first += len(piece)
    ordered = [trajectories[index] for index in chosen]
    return Survey(
        transitions, lengths, returns, endings, histograms, texts, curves, strips, ordered
    )


def in_reading_order(leaves: Iterable[Leaf]) -> list[Leaf]:
    """The challenges' `dummy-*` leaves are pure noise, so they come last, by their numbers."""
    return sorted(leaves, key=_dummy_number)


def dimension_name(leaf: Leaf, column: int) -> str:
    if leaf.width == 1:
        return leaf.name
    return f"{leaf.name}{[int(i) for i in np.unravel_index(column, leaf.shape)]}"


def _dummy_number(leaf: Leaf) -> int:
    """The N of a leaf named dummy-N, and −1 for any other leaf."""
    found = re.fullmatch(r"dummy-([0-9]{1,9})", leaf.path[-1])
    return int(found[1]) if found else -1


def is_picture(leaf: Leaf) -> bool:
    """Whether a leaf looks like [height, width, 1, 3 or 4 channels], or like rows of bytes."""
    if leaf.dtype == TEXT or min(leaf.shape[:2], default=0) < 8:
        return False
    if len(leaf.shape) == 2:
        return leaf.dtype.name == "uint8"
    return leaf.shape[2:] in ((1,), (3,), (4,))


def _empty_histograms(leaves: list[Leaf]) -> dict[Leaf, Histograms]:
    """A histogram a dimension, narrow leaves first. Images, and what doesn't fit, get one each."""
    columns, room = {}, MOST_HISTOGRAMS
    for leaf in sorted(leaves, key=lambda leaf: leaf.width):
        columns[leaf] = 1 if is_picture(leaf) or leaf.width > room else leaf.width
        room -= columns[leaf]
    return {leaf: Histograms(columns[leaf], whole=leaf.dtype.kind != "f") for leaf in leaves}


def _share_curves(layout: Layout) -> dict[Leaf, int]:
    """Deals out the curves in turn, so that a wide observation doesn't crowd out the action."""
    leaves = [x for x in in_reading_order(layout.leaves) if x.dtype != TEXT and not is_picture(x)]
    fields = ("reward", "action", *FIELDS)
    turns = sorted(
        (_dummy_number(leaf) >= 0, dimension, fields.index(leaf.path[0]), position)
        for position, leaf in enumerate(leaves)
        for dimension in range(min(leaf.width, MOST_CURVES))
    )
    shares = np.bincount([turn[-1] for turn in turns[:MOST_CURVES]], minlength=len(leaves))
    return dict(zip(leaves, shares.tolist(), strict=True))


def _choose(returns: Array) -> dict[int, str]:
    """The episodes to draw, and why each."""
    finite = np.flatnonzero(np.isfinite(returns))
    if len(finite) < 2:
        return {0: "first"} if len(returns) else {}
    order = finite[np.argsort(returns[finite], kind="stable")].tolist()
    middle = {order[len(order) // 2]: "median return"} if len(order) > 2 else {}
    return {order[-1]: "highest return", **middle, order[0]: "lowest return"}


def _chunks(piece: Episodes, leaf: Leaf, columns: int) -> Iterator[Array]:
    """A leaf's values without the padding rows, few enough at a time to widen to float64."""
    for values in episode_store(piece).values_of(leaf, _VALUES_AT_ONCE):
        # NumPy reduces narrow arrays far faster when each column is contiguous.
        yield np.asfortranarray(values.reshape(-1, columns))


def _thinned(
    piece: Episodes, index: int, curves: dict[Leaf, int], strips: list[Leaf]
) -> dict[Leaf, tuple[Array, Array]]:
    """Evenly spaced steps of an episode. They are copies, so that the piece can be freed."""
    (stored, entry), kept = episode_store(piece).episode(index), {}
    for leaf in [*curves, *strips]:
        rows = stored[leaf.path]
        count = min(len(rows), MOST_POINTS if leaf in curves else MOST_FRAMES)
        steps = np.linspace(0, len(rows) - 1, count).round().astype(np.int64)
        if is_picture(leaf):
            stride = -(-max(leaf.shape[:2]) // MOST_PIXELS)
            values = np.asarray(rows[steps])[:, ::stride, ::stride].copy()
        else:
            values = np.asarray(rows[steps]).reshape(count, -1)[:, : curves.get(leaf)].copy()
        kept[leaf] = steps + entry.first_step, values
    return kept
