"""Writing one part of a LeRobot dataset: its videos, and drafts of its tables that count from 0."""

import collections
import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow
import pyarrow.ipc

from rwrl_data.core.instructions import instructions_of
from rwrl_data.files.frames.encoding import VideoWriter
from rwrl_data.formats.lerobot.features import BOOKKEEPING, table_of
from rwrl_data.formats.lerobot.plan import AV1, DATA, EPISODES, OWN, RENUMBERED, Plan
from rwrl_data.formats.lerobot.statistics import Statistics
from rwrl_data.formats.passes.resuming import PartFiles
from rwrl_data.formats.writer import Content
from rwrl_data.store.catalog import Ending, RawEpisode
from rwrl_data.support.threads import decoding_threads


def draft_part(plan: Plan, content: Content, number: int, files: PartFiles) -> dict[str, Any]:
    with _PartWriter(plan, number, files) as writer:
        for episode in content.episodes:
            writer.add(episode)
        return writer.finish()


class _Series(contextlib.ExitStack):
    """Numbered files, of which one is open. `open_file` gives a writer for a number."""

    def __init__(self, open_file: Callable[[int], Any], is_full: Callable[[Any], bool]) -> None:
        super().__init__()
        self._open_file, self._is_full = open_file, is_full
        self.count = 0
        self.writer: Any = None

    def begin_episode(self) -> int:
        """Goes on to the next file if need be. Returns the number of the open one."""
        if self.writer is None or self._is_full(self.writer):
            self.close()
            self.writer = self.enter_context(self._open_file(self.count))
            self.count += 1
        return self.count - 1


class _PartWriter(contextlib.ExitStack):
    def __init__(self, plan: Plan, number: int, files: PartFiles) -> None:
        super().__init__()
        self._plan, self._files = plan, files
        self._statistics = Statistics(plan.features, seed=2 * number + 1)
        self._series = {DATA: _Series(self._open_draft, self._is_draft_full)}
        for key in plan.videos:
            self._series[key] = _Series(functools.partial(self._open_video, key), self._is_full)
        for series in self._series.values():
            self.enter_context(series)
        self._listed = self.enter_context(files.new("episodes").open("wb"))
        self._tasks: dict[str, int] = {}
        self._num_episodes = self._num_steps = self._draft_bytes = 0
        self._lost: collections.Counter[str] = collections.Counter()
        self._info_keys: set[str] = set()

    def add(self, episode: RawEpisode) -> None:
        leaves, entry = episode
        steps, texts = np.arange(entry.length), instructions_of(episode).tolist()
        own = {
            "timestamp": steps / self._plan.fps,
            "frame_index": steps,
            "episode_index": np.full(entry.length, self._num_episodes),
            "index": self._num_steps + steps,
            "task_index": [self._tasks.setdefault(text, len(self._tasks)) for text in texts],
        }
        columns = {x: leaves[leaf.path][: entry.length] for leaf, x in self._plan.leaves.items()}
        columns |= {OWN[name]: np.asarray(x, BOOKKEEPING[name]) for name, x in own.items()}
        table = table_of(columns)
        self._schema = table.schema
        settled = {x: values for x, values in columns.items() if x.name not in RENUMBERED}
        listed = {
            "tasks": list(dict.fromkeys(texts)),
            "length": entry.length,
            "files": {key: series.begin_episode() for key, series in self._series.items()},
            **self._statistics.of_episode(settled),
        }
        self._series[DATA].writer.write_table(table)
        self._draft_bytes += table.nbytes
        for key, feature in self._plan.videos.items():
            video = self._series[key].writer
            listed[f"{key}/from_timestamp"] = video.num_frames / self._plan.fps
            for pixels in feature.pixels(columns[feature]):
                video.add(pixels)
            listed[f"{key}/to_timestamp"] = video.num_frames / self._plan.fps
        self._listed.write(f"{json.dumps(listed)}\n".encode())
        self._num_episodes, self._num_steps = self._num_episodes + 1, self._num_steps + entry.length
        self._note_losses(episode, own["timestamp"])

    def finish(self) -> dict[str, Any]:
        """What the merge needs, in JSON's types."""
        self._statistics.save(self._files.new("statistics").path)
        files = {key: series.count for key, series in self._series.items()}
        return {
            "episodes": self._num_episodes,
            "steps": self._num_steps,
            "files": {
                **files,
                EPISODES: -(-self._num_episodes // self._plan.limits.episodes_a_file),
            },
            "tasks": list(self._tasks),
            "rows": self._statistics.row_counts() | dict.fromkeys(RENUMBERED, self._num_steps),
            "lost": dict(self._lost),
            "info_keys": sorted(self._info_keys),
        }

    def _open_draft(self, number: int) -> Any:
        self._draft_bytes = 0
        path = self._files.new(self._plan.file_name(DATA, number)).path
        return pyarrow.ipc.new_stream(path, self._schema)

    def _is_draft_full(self, _: object) -> bool:
        return self._draft_bytes >= self._plan.limits.data_megabytes * 2**20

    def _open_video(self, key: str, number: int) -> VideoWriter:
        options = {name: str(value) for name, value in AV1.items()}
        if decoding_threads() == 1:  # The bytes are the same on any number of threads.
            options["svtav1-params"] = "lp=1"
        path = self._files.new(self._plan.file_name(key, number)).path
        return VideoWriter(path, self._plan.fps, self._plan.videos[key].shape, "libsvtav1", options)

    def _is_full(self, video: VideoWriter) -> bool:
        is_long = video.num_frames > self._plan.limits.video_seconds * self._plan.fps
        return is_long or video.expected_bytes >= self._plan.limits.video_megabytes * 2**20

    def _note_losses(self, episode: RawEpisode, timestamps: Any) -> None:
        leaves, entry = episode
        stored = timestamps
        if self._plan.is_from_lerobot:
            stored = leaves.get(("extras", "timestamp"), timestamps)
        losses = {
            "The final observation of {} is left out: LeRobot has no row for it.": (
                entry.has_final_observation
            ),
            "LeRobot doesn't mark that the beginning or the end of {} is missing.": (
                entry.first_step > 0 or entry.ending == Ending.UNFINISHED
            ),
            "The timestamps of {} are replaced by step / fps, by which LeRobot finds frames.": (
                not np.allclose(np.ravel(stored)[: entry.length], timestamps, 0, 1e-4)
            ),
        }
        self._lost.update(text for text, applies in losses.items() if applies)
        self._info_keys |= entry.info.keys()
