"""The episodes that stand out: by a camera, by their actions, or by their length."""

import collections
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import Leaf
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import counted

_BLACK, _CODEC_NOISE = 8, 2  # In levels of 255.
_THUMBNAIL_SIDE, _FROZEN_FRAMES = 32, 3
_IDLE_MOTION, _IDLE_STEPS, _IDLE_SHARE = 0.01, 10, 0.1
_JUMP_FACTOR, _JUMP_SHARE = 5, 0.25
_LENGTH_FACTOR, _LENGTH_DEVIATIONS = 1.5, 5


class Findings(NamedTuple):
    """Sentences about the whole dataset, and phrases for each episode that stands out."""

    general: list[str]
    by_episode: dict[int, list[str]]


class Standouts:
    """Give it every episode in order, and then ask for its `findings`."""

    def __init__(self) -> None:
        self._by_episode = collections.defaultdict[int, list[str]](list)
        self._all_black = collections.defaultdict[str, list[int]](list)
        self._lengths: list[int] = []
        # For each episode and dimension of the action: its range, its largest change, and where.
        self._motions: list[Array] = []
        self._zero_starts = self._zero_actions = 0

    def add(self, episode: RawEpisode, frames: Mapping[Leaf, tuple[Array, Array]]) -> None:
        """`frames` has some steps of each camera, and their pixels with the channels last."""
        leaves, entry = episode
        floats = [x for path, x in leaves.items() if path[0] == "action" and x.dtype.kind == "f"]
        columns = [x.reshape(entry.length, -1) for x in floats] or [np.zeros((entry.length, 0))]
        actions = np.nan_to_num(np.concatenate(columns, 1, dtype=np.float32), posinf=0, neginf=0)
        start, stop = self._add_actions(actions) if actions.size else (0, entry.length)
        for leaf, (steps, pixels) in frames.items():
            self._add_camera(leaf, steps, pixels, (start <= steps) & (steps <= stop))
        self._lengths.append(entry.length)

    def include(self, later: "Standouts") -> None:
        """Takes in the episodes that follow these."""
        first = len(self._lengths)
        self._by_episode.update({first + n: x for n, x in later._by_episode.items()})
        for name, episodes in later._all_black.items():
            self._all_black[name] += [first + n for n in episodes]
        self._lengths += later._lengths
        self._motions += later._motions
        self._zero_starts += later._zero_starts
        self._zero_actions += later._zero_actions

    def findings(self) -> Findings:
        count, general = len(self._lengths), []
        found = collections.defaultdict(list, {k: list(x) for k, x in self._by_episode.items()})
        for name, episodes in self._all_black.items():
            if len(episodes) == count:
                general.append(f"The camera {name} is black in every episode.")
            for episode in episodes if len(episodes) < count else ():
                found[episode].insert(0, f"{name} is black")
        if self._zero_starts == count > self._zero_actions:
            general.append("Every episode's first action is zero. It may be a placeholder.")
        for episode, phrase in (*self._jumps(), *self._odd_lengths()):
            found[episode].append(phrase)
        return Findings(general, dict(sorted(found.items())))

    def _note(self, phrase: str) -> None:
        self._by_episode[len(self._lengths)].append(phrase)

    def _add_actions(self, actions: Array) -> tuple[int, int]:
        """Returns the steps between the idle start and the idle end."""
        self._zero_starts += not actions[0].any()
        self._zero_actions += not actions.any()
        ranges, steps = np.ptp(actions, axis=0), len(actions)
        changes = np.abs(np.diff(actions, axis=0, prepend=actions[:1]))
        is_switch = ((actions == actions.min(axis=0)) | (actions == actions.max(axis=0))).all(
            axis=0
        )
        largest = np.where(is_switch, 0, changes.max(axis=0))
        self._motions.append(np.stack([ranges, largest, changes.argmax(axis=0)]))
        # A dimension that is all noise must not hide that the others rest.
        tolerance = _IDLE_MOTION * np.maximum(ranges, _IDLE_MOTION * ranges.max())
        first, last = (
            int(np.r_[(np.abs(rows - rows[0]) > tolerance).any(axis=1), True].argmax())
            for rows in (actions, actions[::-1])
        )
        least = max(_IDLE_STEPS, _IDLE_SHARE * steps)
        if first == steps >= _IDLE_STEPS:
            self._note("idle throughout: the action never changes")
        for end, idle in (("start", first), ("end", last)):
            if least <= idle < steps:
                self._note(f"idle {end}: the same action for {counted(idle, 'step')}")
        return (0, steps) if first == steps else (first - 1, steps - last)

    def _add_camera(self, leaf: Leaf, steps: Array, pixels: Array, is_moving: Array) -> None:
        is_bytes = leaf.dtype == np.uint8
        is_black = pixels[..., :3].reshape(len(pixels), -1).max(axis=1) <= _BLACK * is_bytes
        if is_black.all():
            self._all_black[leaf.name].append(len(self._lengths))
            return
        if is_black.any():
            self._note(f"{leaf.name} is black at step {steps[is_black][0]:,}")
        small = _thumbnails(pixels)
        differences = np.abs(np.diff(small, axis=0)).max(axis=(1, 2, 3), initial=0)
        is_still = (differences <= _CODEC_NOISE * is_bytes) & ~is_black[1:]
        is_still &= is_moving[1:] & is_moving[:-1]
        for are_still, run in itertools.groupby(range(len(is_still)), is_still.__getitem__):
            first, *rest = run
            if are_still and len(rest) + 2 >= _FROZEN_FRAMES:
                self._note(
                    f"{leaf.name} is frozen from step {steps[first]:,} to {steps[rest[-1] + 1]:,}"
                )
                break

    def _jumps(self) -> list[tuple[int, str]]:
        """A change far above the largest of a usual episode. A gripper's opening is none."""
        if not self._motions:
            return []
        ranges, largest, steps = np.stack(self._motions, axis=1)
        usual_range, usual = (
            np.quantile(x, 0.5, axis=0, method="lower") for x in (ranges, largest)
        )
        is_jump = (
            (largest > _JUMP_FACTOR * usual) & (largest > _JUMP_SHARE * usual_range) & (usual > 0)
        )
        found = []
        for episode in np.flatnonzero(is_jump.any(axis=1)).tolist():
            at = int(is_jump[episode].argmax())
            size, step = largest[episode, at], int(steps[episode, at])
            found.append(
                (episode, f"the action's dimension {at} jumps by {size:.3g} at step {step:,}")
            )
        return found

    def _odd_lengths(self) -> list[tuple[int, str]]:
        if len(self._lengths) < 3:
            return []
        median = np.median(self._lengths)
        distances = np.abs(np.log(np.divide(self._lengths, median)))
        is_odd = distances > max(np.log(_LENGTH_FACTOR), _LENGTH_DEVIATIONS * np.median(distances))
        return [
            (
                n,
                f"odd length: {counted(self._lengths[n], 'step')}; the median is {median:,.0f}",
            )
            for n in np.flatnonzero(is_odd).tolist()
        ]


def _thumbnails(pixels: Array) -> Array:
    """Means of blocks, in which a codec's noise cancels out."""
    count, height, width, channels = pixels.shape
    side = max(min(height, width) // _THUMBNAIL_SIDE, 1)
    blocks = pixels[:, : height // side * side, : width // side * side]
    blocks = blocks.reshape(count, height // side, side, width // side, side, channels)
    return np.nan_to_num(blocks.mean(axis=(2, 4), dtype=np.float32))
