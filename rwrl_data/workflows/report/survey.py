"""What the report shows of a dataset, found in two passes and in bounded memory."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rwrl_data.core.episodes import Episodes, episode_store
from rwrl_data.core.statistics import RunningStatistics
from rwrl_data.formats.passes.parts import PartSize, cut_by_size
from rwrl_data.formats.passes.running import Pass
from rwrl_data.formats.reader import Reader
from rwrl_data.store.catalog import Entry
from rwrl_data.store.layout import FIELDS, Layout, Leaf
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.workers import Workers
from rwrl_data.workflows.cameras import channels_last, is_picture
from rwrl_data.workflows.report.distributions import Histograms, TextCounts
from rwrl_data.workflows.report.standouts import Findings, Standouts

MOST_HISTOGRAMS, MOST_CURVES, MOST_POINTS = 1000, 96, 500
MOST_FRAMES, MOST_PIXELS, MOST_STRIPS = 8, 128, 4
_VALUES_AT_ONCE, _SAMPLED_PIXELS = 2**18, 2**20
_PART_SIZE = PartSize(32 * 2**20, 4 * 2**30)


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
    standouts: Findings
    sampled: list[Leaf]  # The encoded leaves, of which only some frames are looked at.

    def dimensions(self, leaves: Iterable[Leaf] | None = None) -> dict[str, tuple[Histograms, int]]:
        """Each histogram by its title, with its column. By default those of all leaves."""
        chosen = {leaf: self.histograms[leaf] for leaf in leaves or self.histograms}
        return {
            dimension_name(leaf, n) if len(x.low) == leaf.width else f"{leaf.name}, pooled": (x, n)
            for leaf, x in chosen.items()
            for n in range(len(x.low))
        }


class _Shown:
    """The leaves of a layout, by how the report shows them."""

    def __init__(self, layout: Layout) -> None:
        leaves = [leaf for leaf in in_reading_order(layout.leaves) if leaf.width]
        self.numbers = [leaf for leaf in leaves if leaf.dtype != TEXT]
        self.texts = [leaf for leaf in leaves if leaf.dtype == TEXT]
        self.cameras = [x for x in leaves if is_picture(x) and x.path[0] == "observation"]
        self.sampled = [leaf for leaf in self.cameras if leaf.path in layout.encoded]
        self.curves = _share_curves(layout)
        self.strips = [*filter(is_picture, leaves), *self.texts][:MOST_STRIPS]


class _Outline:
    """What the first pass finds in a part, or in all parts so far."""

    def __init__(self, shown: _Shown, sampled_pixels: int, seed: int) -> None:
        self.transitions, self.columns = 0, list[tuple[Array, Array, Array]]()
        histograms = _empty_histograms(shown.numbers)
        self.histograms = {leaf: x for leaf, x in histograms.items() if leaf not in shown.sampled}
        self.texts = {leaf: TextCounts() for leaf in shown.texts}
        self.pixels = {x: RunningStatistics((), sampled_pixels, seed=seed) for x in shown.sampled}
        self.standouts = Standouts()

    @classmethod
    def of_part(cls, sampled_pixels: int, part: Reader, number: int) -> "_Outline":
        shown = _Shown(part.layout)
        outline = cls(shown, sampled_pixels, number)
        for piece in part.pieces():
            outline.add(piece, shown.cameras)
        return outline

    def add(self, piece: Episodes, cameras: list[Leaf]) -> None:
        self.transitions += piece.num_transitions
        with np.errstate(invalid="ignore"):
            self.columns.append((piece.lengths, piece.returns(), piece.endings))
        for leaf, found in self.histograms.items():
            for rows in _chunks(piece, leaf, len(found.low)):
                found.bound(rows)
        _count_texts(piece, self.texts)
        for episode in map(episode_store(piece).episode, range(len(piece))):
            frames = {leaf: _some_frames(episode[0][leaf.path]) for leaf in cameras}
            self.standouts.add(episode, frames)
            for leaf, running in self.pixels.items():
                running.add(frames[leaf][1][:, ::2, ::2].ravel())

    def include(self, later: "_Outline") -> None:
        self.transitions += later.transitions
        self.columns += later.columns
        self.standouts.include(later.standouts)
        for leaf, found in self.histograms.items():
            found.include(later.histograms[leaf])
        for leaf, texts in self.texts.items():
            texts.include(later.texts[leaf].counts)
        for leaf, running in self.pixels.items():
            running.include(later.pixels[leaf])


class _Tally(NamedTuple):
    """What the second pass finds in a part."""

    histograms: dict[Leaf, Histograms]
    texts: dict[Leaf, TextCounts]
    trajectories: list[Trajectory]


def survey(dataset: Reader, workers: Workers = None) -> Survey:
    shown, parts = _Shown(dataset.layout), cut_by_size(dataset, _PART_SIZE)
    outline, firsts = _Outline(shown, _SAMPLED_PIXELS, len(parts)), [0]
    # Parts keep a few times their share of the pixels' sample, since they differ in size.
    sampled_pixels = min(4 * _SAMPLED_PIXELS // len(parts) + 100, _SAMPLED_PIXELS)
    job = Pass[_Outline](dataset, parts, workers, "Reading")
    for own in job.results(functools.partial(_Outline.of_part, sampled_pixels)):
        outline.include(own)
        firsts.append(firsts[-1] + sum(len(lengths) for lengths, *_ in own.columns))
    lengths, returns, endings = map(np.concatenate, zip(*outline.columns, strict=True))

    chosen, trajectories = _choose(returns, lengths), dict[int, Trajectory]()
    bounds = {leaf: (x.low, x.high) for leaf, x in outline.histograms.items()}
    # A part can't know which texts come first in the dataset, so they are counted again.
    known = {leaf: list(x.counts) for leaf, x in outline.texts.items()}
    texts = {leaf: TextCounts(x) for leaf, x in known.items()}
    tally = functools.partial(_tally, bounds, known, chosen, np.array(firsts))
    for counted in Pass[_Tally](dataset, parts, workers, "Counting").results(tally):
        for leaf, found in counted.histograms.items():
            outline.histograms[leaf].include(found)
        for leaf, counts in counted.texts.items():
            texts[leaf].include(counts.counts, counts.others)
        trajectories |= {x.index: x for x in counted.trajectories}
    sampled = {leaf: Histograms.of(x.sample) for leaf, x in outline.pixels.items() if x.count}
    return Survey(
        transitions=outline.transitions,
        lengths=lengths,
        returns=returns,
        endings=endings,
        histograms=_empty_histograms(shown.numbers) | outline.histograms | sampled,
        texts=texts,
        curves=shown.curves,
        strips=shown.strips,
        trajectories=[trajectories[index] for index in chosen],
        standouts=outline.standouts.findings(),
        sampled=shown.sampled,
    )


def _tally(
    bounds: dict[Leaf, tuple[Array, Array]],
    known_texts: dict[Leaf, list[str]],
    chosen: dict[int, str],
    firsts: Array,
    part: Reader,
    number: int,
) -> _Tally:
    """`firsts` has the index of each part's first episode."""
    shown, first = _Shown(part.layout), int(firsts[number])
    tally = _Tally(
        {leaf: Histograms.within(*x, whole=leaf.dtype.kind != "f") for leaf, x in bounds.items()},
        {leaf: TextCounts(x) for leaf, x in known_texts.items()},
        [],
    )
    for piece in part.pieces():
        for leaf, found in tally.histograms.items():
            for rows in _chunks(piece, leaf, len(found.low)):
                found.count(rows)
        _count_texts(piece, tally.texts)
        for index, label in chosen.items():
            if 0 <= (place := index - first) < len(piece):
                entry = episode_store(piece).catalog.entry(place)
                thinned = _thinned(piece, place, shown.curves, shown.strips)
                tally.trajectories.append(Trajectory(label, index, entry, thinned))
        first += len(piece)
    return tally


def _count_texts(piece: Episodes, texts: dict[Leaf, TextCounts]) -> None:
    for leaf, counts in texts.items():
        for rows in _chunks(piece, leaf, 1):
            counts.count(rows.ravel())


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


def is_pooled(leaf: Leaf) -> bool:
    """Whether its single dimensions mean little, as in an image or an embedding."""
    is_named = leaf.width > 16 and "embed" in leaf.name.lower()
    is_embedding = is_named or (leaf.width >= 384 and leaf.width % 128 == 0)  # 384, 512, 768, …
    return is_picture(leaf) or is_embedding


def _empty_histograms(leaves: list[Leaf]) -> dict[Leaf, Histograms]:
    """A histogram a dimension, narrow leaves first. What is pooled or doesn't fit gets one."""
    columns, room = {}, MOST_HISTOGRAMS
    for leaf in sorted(leaves, key=lambda leaf: leaf.width):
        columns[leaf] = 1 if is_pooled(leaf) or leaf.width > room else leaf.width
        room -= columns[leaf]
    return {leaf: Histograms(columns[leaf], whole=leaf.dtype.kind != "f") for leaf in leaves}


def _share_curves(layout: Layout) -> dict[Leaf, int]:
    """Deals out the curves in turn, so that a wide observation doesn't crowd out the action."""
    leaves = [x for x in in_reading_order(layout.leaves) if x.dtype != TEXT and not is_pooled(x)]
    fields = ("reward", "action", *FIELDS)
    turns = sorted(
        (_dummy_number(leaf) >= 0, dimension, fields.index(leaf.path[0]), position)
        for position, leaf in enumerate(leaves)
        for dimension in range(min(leaf.width, MOST_CURVES))
    )
    shares = np.bincount([turn[-1] for turn in turns[:MOST_CURVES]], minlength=len(leaves))
    return dict(zip(leaves, shares.tolist(), strict=True))


def _choose(returns: Array, lengths: Array) -> dict[int, str]:
    """The episodes to draw, and why each. Demonstrations often all have one return."""
    finite = np.flatnonzero(np.isfinite(returns))
    if len(finite) < 2:
        return {0: "first"} if len(returns) else {}
    for values, labels in (
        (returns, ("highest return", "median return", "lowest return")),
        (lengths, ("longest", "median length", "shortest")),
        (-np.arange(len(lengths)), ("first", "middle", "last")),
    ):
        if np.ptp(values[finite]):
            order = finite[np.argsort(values[finite], kind="stable")].tolist()
            middle = {order[len(order) // 2]: labels[1]} if len(order) > 2 else {}
            break
    return {order[-1]: labels[0], **middle, order[0]: labels[2]}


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
        if is_picture(leaf):
            steps, values = _some_frames(rows)
        else:
            steps = _evenly_spaced(len(rows), MOST_POINTS if leaf in curves else MOST_FRAMES)
            values = np.asarray(rows[steps]).reshape(len(steps), -1)[:, : curves.get(leaf)].copy()
        kept[leaf] = steps + entry.first_step, values
    return kept


def _some_frames(frames: Array) -> tuple[Array, Array]:
    """Evenly spaced steps, and their frames at a small size. Only those are decoded."""
    steps = _evenly_spaced(len(frames), MOST_FRAMES)
    pixels = channels_last(frames[steps])
    stride = -(-max(pixels.shape[1:3]) // MOST_PIXELS)
    return steps, pixels[:, ::stride, ::stride].copy()


def _evenly_spaced(size: int, most: int) -> Array:
    return np.linspace(0, size - 1, min(size, most)).round().astype(np.int64)
