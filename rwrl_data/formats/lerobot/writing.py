"""Writing LeRobot v3.0, without that package. Row t has step t, and frame t of each camera."""

import collections
import contextlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from rwrl_data.core.instructions import instructions_of
from rwrl_data.files.frames.encoding import VideoWriter
from rwrl_data.files.locations import Location
from rwrl_data.formats.lerobot.description import EPISODE_FILES, INFO
from rwrl_data.formats.lerobot.features import BOOKKEEPING, Feature, features_of, table_of
from rwrl_data.formats.lerobot.statistics import Statistics
from rwrl_data.formats.rates import steps_per_second
from rwrl_data.formats.writer import Content, Target
from rwrl_data.store.catalog import Ending, RawEpisode
from rwrl_data.store.layout import Layout
from rwrl_data.support.arguments import real_number
from rwrl_data.support.errors import counted

# LeRobot's own defaults.
_DATA_FILES = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_FILES = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FILES_A_CHUNK, _DATA_MEGABYTES, _VIDEO_MEGABYTES = 1000, 100, 200
_AV1 = {"g": 2, "crf": 30, "preset": 12}
# LeRobot finds a frame by a float32 time, to within 0.1 ms. Beyond 1,024 s that is too coarse.
_VIDEO_SECONDS = 500
_EPISODES_A_FILE = 500
_GUESSED_FPS = 30
_CAMERA_AXES = "height", "width", "channels"
# LeRobot has pandas read the tasks, and expects their text as the index.
_TASKS_AS_INDEX = {
    "pandas": json.dumps(
        {
            "index_columns": ["task"],
            "columns": [
                {
                    "name": "task_index",
                    "field_name": "task_index",
                    "pandas_type": "int64",
                    "numpy_type": "int64",
                },
                {
                    "name": "task",
                    "field_name": "task",
                    "pandas_type": "unicode",
                    "numpy_type": "object",
                },
            ],
        }
    )
}


def write(content: Content, target: Target) -> list[str]:
    target.require_plain("lerobot")
    episodes, layout, metadata, *_ = content
    fps = target.fps or steps_per_second(metadata)
    with (
        target.staged(_dataset_files) as stage,
        _Writer(Path(stage.path), layout, metadata, fps or _GUESSED_FPS) as writer,
    ):
        for episode in episodes:
            writer.add(episode)
        writer.finish()
    guess = f"The rate is unknown, so {_GUESSED_FPS} steps a second are stated. Pass fps= (--fps)."
    return [*writer.losses(), *[guess] * (fps is None)]


def _dataset_files(folder: Location) -> list[Location]:
    names = ("meta", "data", "videos") if (folder / INFO).exists() else ()
    return [x for name in names if (x := folder / name).exists()]


class _Series(contextlib.ExitStack):
    """Numbered files, of which one is open. `open_file` gives a writer for a path."""

    def __init__(
        self, folder: Path, template: str, open_file: Callable[[str], Any], key: str
    ) -> None:
        super().__init__()
        self._folder, self._template, self._open_file, self._key = folder, template, open_file, key
        self._number = -1
        self.writer: Any = None

    def begin_episode(self, megabytes: int, is_full: bool = False) -> dict[str, int]:
        """Goes on to the next file if need be. Returns the numbers of the open one."""
        if self.writer is None or is_full or self._path().stat().st_size >= megabytes * 2**20:
            self.close()
            self._number += 1
            self._path().parent.mkdir(parents=True, exist_ok=True)
            self._path().touch()
            self.writer = self.enter_context(self._open_file(str(self._path())))
        return self._numbers()

    def _numbers(self) -> dict[str, int]:
        chunk, file = divmod(self._number, _FILES_A_CHUNK)
        return {"chunk_index": chunk, "file_index": file}

    def _path(self) -> Path:
        return self._folder / self._template.format(video_key=self._key, **self._numbers())


class _Writer(contextlib.ExitStack):
    def __init__(
        self, folder: Path, layout: Layout, metadata: Mapping[str, Any], fps: float
    ) -> None:
        super().__init__()
        self._folder, self._fps = folder, int(fps) if fps == int(fps) else float(fps)
        self._source: Mapping[str, Any] = metadata.get("lerobot") or {}
        self._leaves, self._changes = features_of(layout, "lerobot" in metadata)
        self._own = {x: Feature(x, np.dtype(kind).name, (1,)) for x, kind in BOOKKEEPING.items()}
        self._features = [*self._leaves.values(), *self._own.values()]
        self._statistics = Statistics(self._features)
        self._data = self.enter_context(_Series(folder, _DATA_FILES, self._open_table, ""))
        self._videos = {x: self._video_series(x) for x in self._features if x.dtype == "video"}
        self._tasks: dict[str, int] = {}
        self._listed: list[dict[str, Any]] = []  # The rows of meta/episodes that aren't written.
        self._num_episodes = self._num_steps = 0
        self._lost: collections.Counter[str] = collections.Counter()
        self._info_keys: set[str] = set()

    def add(self, episode: RawEpisode) -> None:
        leaves, entry = episode
        steps, texts = np.arange(entry.length), instructions_of(episode).tolist()
        own = {
            "timestamp": steps / self._fps,
            "frame_index": steps,
            "episode_index": np.full(entry.length, self._num_episodes),
            "index": self._num_steps + steps,
            "task_index": [self._tasks.setdefault(text, len(self._tasks)) for text in texts],
        }
        columns = {x: leaves[leaf.path][: entry.length] for leaf, x in self._leaves.items()}
        columns |= {self._own[name]: np.asarray(x, BOOKKEEPING[name]) for name, x in own.items()}
        table = table_of(columns)
        self._schema = table.schema
        listed = {
            "episode_index": self._num_episodes,
            "tasks": list(dict.fromkeys(texts)),
            "length": entry.length,
            "dataset_from_index": self._num_steps,
            "dataset_to_index": self._num_steps + entry.length,
            **_within("data", self._data.begin_episode(_DATA_MEGABYTES)),
            **self._statistics.of_episode(columns),
        }
        self._data.writer.write_table(table)
        for feature in self._videos:
            listed |= _within(f"videos/{feature.name}", self._add_clip(feature, columns[feature]))
        self._listed.append(listed)
        self._num_episodes, self._num_steps = self._num_episodes + 1, self._num_steps + entry.length
        if len(self._listed) == _EPISODES_A_FILE:
            self._write_listed()
        self._note_losses(episode, own["timestamp"])

    def finish(self) -> None:
        if not self._num_episodes:
            raise ValueError("The dataset has no episodes, so there is nothing to write.")
        self._write_listed()
        tasks = {"task_index": list(self._tasks.values()), "task": list(self._tasks)}
        table = pyarrow.table(tasks, metadata=_TASKS_AS_INDEX)
        pyarrow.parquet.write_table(table, str(self._folder / "meta/tasks.parquet"))
        (self._folder / "meta/stats.json").write_text(json.dumps(self._statistics.of_dataset()))
        info = {
            "codebase_version": "v3.0",
            "fps": self._fps,
            "robot_type": self._source.get("robot_type"),
            "total_episodes": self._num_episodes,
            "total_frames": self._num_steps,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_A_CHUNK,
            "data_files_size_in_mb": _DATA_MEGABYTES,
            "video_files_size_in_mb": _VIDEO_MEGABYTES,
            "splits": {"train": f"0:{self._num_episodes}"},
            "data_path": _DATA_FILES,
            "video_path": _VIDEO_FILES if self._videos else None,
            "features": {feature.name: self._described(feature) for feature in self._features},
        }
        (self._folder / INFO).write_text(json.dumps(info, indent=2))

    def losses(self) -> list[str]:
        losses = [text.format(counted(n, "episode")) for text, n in self._lost.items()]
        if self._videos:
            losses.append(
                f"{', '.join(repr(x.name) for x in self._videos)} is encoded as AV1 video, "
                f"which is lossy (CRF {_AV1['crf']}, colours at half resolution, as in LeRobot)."
            )
        if absent := sorted({"action", "observation.state"} - {x.name for x in self._features}):
            losses.append(
                f"LeRobot's policies look for {' and '.join(absent)}, which no leaf is. Rename one "
                "on reading, as in --rename observations/qpos=observations/state for ALOHA."
            )
        if list(self._tasks) == [""]:
            losses.append("No instruction was found, so the task is empty.")
        if keys := sorted(self._info_keys - {"episode_index", "tasks", "instruction"}):
            losses.append(f"The episodes' info is left out: {', '.join(map(repr, keys[:10]))}.")
        return [*losses, *self._changes]

    def _open_table(self, path: str) -> Any:
        return pyarrow.parquet.ParquetWriter(path, self._schema)

    def _video_series(self, feature: Feature) -> _Series:
        real_number("For AV1 video, fps", self._fps, 0.01, 240)

        def open_video(path: str) -> VideoWriter:
            options = {name: str(value) for name, value in _AV1.items()}
            return VideoWriter(path, self._fps, feature.shape, "libsvtav1", options)

        return self.enter_context(_Series(self._folder, _VIDEO_FILES, open_video, feature.name))

    def _add_clip(self, feature: Feature, frames: Any) -> dict[str, float]:
        series = self._videos[feature]
        is_long = (
            series.writer is not None and series.writer.num_frames > _VIDEO_SECONDS * self._fps
        )
        numbers = series.begin_episode(_VIDEO_MEGABYTES, is_long)
        first = series.writer.num_frames
        for pixels in feature.pixels(frames):
            series.writer.add(pixels)
        stop = series.writer.num_frames
        return {**numbers, "from_timestamp": first / self._fps, "to_timestamp": stop / self._fps}

    def _write_listed(self) -> None:
        if not self._listed:
            return
        chunk, file = divmod((self._num_episodes - 1) // _EPISODES_A_FILE, _FILES_A_CHUNK)
        path = self._folder / EPISODE_FILES.format(chunk=chunk, file=file)
        path.parent.mkdir(parents=True, exist_ok=True)
        place = _within("meta/episodes", {"chunk_index": chunk, "file_index": file})
        rows, self._listed = [row | place for row in self._listed], []
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), str(path))

    def _described(self, feature: Feature) -> dict[str, Any]:
        names = (self._source.get("names") or {}).get(feature.name)
        if isinstance(names, list) and len(names) != feature.shape[-1]:  # The leaf was replaced.
            names = None
        names = _CAMERA_AXES if feature.is_camera else names
        described = {"dtype": feature.dtype, "shape": feature.shape, "names": names}
        if feature not in self._videos:
            return described
        facts: dict[str, Any] = dict(zip(_CAMERA_AXES, feature.shape, strict=True)) | _AV1
        facts |= {"codec": "av1", "pix_fmt": "yuv420p", "fps": self._fps}
        info = {f"video.{name}": value for name, value in facts.items()}
        return {**described, "info": {**info, "has_audio": False, "is_depth_map": False}}

    def _note_losses(self, episode: RawEpisode, timestamps: Any) -> None:
        leaves, entry = episode
        stored = leaves.get(("extras", "timestamp"), timestamps) if self._source else timestamps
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


def _within(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
