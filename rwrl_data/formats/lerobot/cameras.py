"""Pairing an episode's rows with the frames of a video.

Row t has frame t, by counting. The rows' timestamps are often the wall clock, so they aren't used.
Where the metadata and the video leave a doubt about a row's frame, the episode is refused.
"""

import collections
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from rwrl_data.files.bad_content import wrap_errors
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.frames.video import Video, index_video
from rwrl_data.files.locations import Location
from rwrl_data.formats.lerobot.description import Clip, Listed
from rwrl_data.formats.request import Request
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.threads import Job

_SLOW_PACKETS_PER_FRAME = 10
_MOST_KEPT_FRAMES = 2**20  # Of remote videos, whose index a later pass then needn't fetch again.


class Camera:
    """One video feature.

    Args:
        episodes: all that are listed, since those of one file are held against each other.
        present: the pinned files, by their paths.
    """

    def __init__(
        self,
        name: str,
        fps: float,
        episodes: Sequence[Listed],
        present: dict[str, Location],
        request: Request,
    ) -> None:
        self._name, self._fps, self._present, self._request = name, fps, present, request
        self._indexes: dict[str, tuple[Video, Array]] = {}  # By path, the oldest first.
        in_file = collections.defaultdict[str, list[Listed]](list)
        for episode in episodes:
            if name in episode.clips:
                in_file[episode.clips[name].file.path].append(episode)
        self._frames_before: dict[int, int] = {}  # By episode, going by the lengths in its file.
        self._totals: dict[str, int] = {}
        self._overlaps: dict[int, int] = {}
        for path, sharing in in_file.items():
            sharing.sort(key=lambda x: x.clips[name].start or 0)
            *firsts, self._totals[path] = itertools.accumulate(
                (x.length for x in sharing), initial=0
            )
            self._frames_before |= zip((x.episode_index for x in sharing), firsts, strict=True)
            self._note_overlaps(sharing)

    def frames(self, episode: Listed, rows: int, are_rows_consecutive: bool) -> Frames:
        """`are_rows_consecutive` is false if `frame_index` shows that some were removed."""
        if (clip := episode.clips.get(self._name)) is None:
            raise DataError(f"meta/ names no video of {self._name!r}, from step 0 on.")
        if clip.file.path not in self._present:
            raise DataError(
                f"{clip.file} is missing, so there is no frame for step 0. Fetch it, or name the "
                "other leaves in rd.open_dataset(path, keys=...) (--keys)."
            )
        with wrap_errors(f"{clip.file} gives no frame from step 0 on"):
            video, times = self._indexed(self._present[clip.file.path])
        first, count = (0, len(times)) if clip.start is None else self._span(episode, clip, times)
        found = (
            f"{clip.file} has {counted(count, 'frame')} for the episode's {counted(rows, 'row')}"
        )
        if count < rows:
            raise DataError(f"{found}, so it is cut short: there is no frame for step {count:,}.")
        if count > rows:
            rate = (count - 1) / (times[first + count - 1] - times[first])
            if not are_rows_consecutive or abs(rate - self._fps) * rows > self._fps:
                raise DataError(f"{found}, so from step 0 on it is unclear which frame a row has.")
            self._request.warn(f"{found}. Row t gets frame t, and the last frames are left out.")
        addresses = video.addresses(first, rows)
        self._warn_if_slow(video.packets_per_frame(addresses))
        return Frames(video, addresses)

    def indexing_jobs(self, episodes: Sequence[Listed]) -> list[Job[object]]:
        """Jobs that index the videos of these episodes, which are to be asked for next."""
        paths = {x.clips[self._name].file.path for x in episodes if self._name in x.clips}
        room = _MOST_KEPT_FRAMES
        for path, (_, times) in reversed(self._indexes.copy().items()):
            if (room := room - len(times)) < 0 and path not in paths:
                self._indexes.pop(path, None)
        files = (self._present[x] for x in paths if x in self._present and x not in self._indexes)
        return [functools.partial(self._indexed, file) for file in files]

    def _indexed(self, file: Location) -> tuple[Video, Array]:
        if (found := self._indexes.get(file.path)) is None:
            if file.is_local:  # Consecutive episodes share a file, so the latest is enough.
                self._indexes = {}
            elif file.stamp and not file.stamp.version:
                self._request.warn(
                    f"{self._request.name}: the server tells neither an ETag nor a date, so a "
                    "video that is replaced by one of the same size would go unnoticed."
                )
            found = self._indexes[file.path] = index_video(file)
        return found

    def _note_overlaps(self, sharing: Sequence[Listed]) -> None:
        reach, furthest = 0, sharing[0]
        for episode in sharing if len(sharing) > 1 else ():
            _, start, stop = episode.clips[self._name]
            if round((start or 0) * self._fps) < reach:
                self._overlaps[episode.episode_index] = furthest.episode_index
                self._overlaps[furthest.episode_index] = episode.episode_index
            if (end := round((stop or np.inf) * self._fps, 0)) > reach:
                reach, furthest = end, episode  # type: ignore[assignment]

    def _span(self, episode: Listed, clip: Clip, times: Array) -> tuple[int, int]:
        """The first frame and the number of frames, in a file that episodes share."""
        assert clip.start is not None and clip.stop is not None
        unclear = f"so from step 0 on it is unclear which frame of {clip.file} a row has."
        ends = np.array([clip.start, clip.stop])
        by_count = np.round(ends * self._fps).astype(np.int64)
        by_time = np.searchsorted(times - times[:1], ends - 0.5 / self._fps)
        first, stop = by_count.tolist()
        if self._totals[clip.file.path] == len(times):  # Then the lengths tell it too.
            before = self._frames_before[episode.episode_index]
            by_lengths = np.array([before, before + episode.length])
            if not ((by_lengths == by_count) | (by_lengths == by_time)).all():
                raise DataError(
                    f"its timestamps give it the frames from {first:,} up to {stop:,}, but the "
                    f"episodes' lengths those from {before:,} up to {by_lengths[1]:,}, {unclear}"
                )
            if (by_lengths != by_count).any():
                self._request.warn(
                    f"{clip.file} doesn't have {self._fps:g} frames a second throughout. It has "
                    "one frame for each row, so they are paired in order."
                )
            return before, episode.length
        if (other := self._overlaps.get(episode.episode_index)) is not None:
            raise DataError(f"meta/ gives episode {other} some of the same frames, {unclear}")
        if (by_time != np.minimum(by_count, len(times))).any():
            raise DataError(
                f"its timestamps are at frames {by_time[0]:,} and {by_time[1]:,}, not {first:,} "
                f"and {stop:,}, as if frames were lost, {unclear}"
            )
        if (rows := self._totals[clip.file.path]) < len(times):
            self._request.warn(
                f"{clip.file} has {counted(len(times), 'frame')}, but its episodes only "
                f"{counted(rows, 'row')}. Check that it is the right file."
            )
        return first, max(min(stop, len(times)) - first, 0)

    def _warn_if_slow(self, packets_per_frame: float) -> None:
        request = self._request
        is_read_in_place = request.options.images in (None, "encoded") and not request.is_validating
        if is_read_in_place and packets_per_frame > _SLOW_PACKETS_PER_FRAME:
            request.warn(
                f"{request.name}: the videos of {self._name!r} have few key frames, so reading at "
                'random is slow. For training, pass cache=FOLDER and images="jpeg" or "decoded".'
            )
