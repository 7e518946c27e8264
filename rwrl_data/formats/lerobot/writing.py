"""Writing LeRobot v3.0, without that package. Row t has step t, and frame t of each camera.

A part can't know how many episodes, steps, tasks and files come before it. So it writes its videos,
and *drafts* of its tables that count from 0. A second, light pass renumbers those into Parquet.
"""

import collections
import contextlib
import functools
import itertools
import json
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from rwrl_data.core.instructions import instructions_of
from rwrl_data.files.frames.encoding import VideoWriter
from rwrl_data.files.locations import Location
from rwrl_data.formats.lerobot.description import EPISODE_FILES, INFO
from rwrl_data.formats.lerobot.features import BOOKKEEPING, Feature, features_of, table_of
from rwrl_data.formats.lerobot.statistics import Statistics
from rwrl_data.formats.passes.parts import Part, PartSize, cut_by_size
from rwrl_data.formats.passes.resuming import PartFiles, Written
from rwrl_data.formats.rates import steps_per_second
from rwrl_data.formats.writer import Content, Target, in_parts
from rwrl_data.store.catalog import Ending, RawEpisode
from rwrl_data.store.layout import Leaf
from rwrl_data.support.arguments import real_number
from rwrl_data.support.errors import counted
from rwrl_data.support.threads import decoding_threads
from rwrl_data.support.workers import Workers, results_of

_PART_SIZE = PartSize(16 * 2**20, 8 * 2**30)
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
_OWN = {name: Feature(name, np.dtype(kind).name, (1,)) for name, kind in BOOKKEEPING.items()}
_RENUMBERED = "episode_index", "index", "task_index"
# Series of files, by the prefix of their columns in meta/episodes. Each video is another.
_DATA, _EPISODES = "data", "meta/episodes"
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


class _Plan(NamedTuple):
    """What all parts share."""

    leaves: dict[Leaf, Feature]
    fps: float
    is_from_lerobot: bool

    @property
    def features(self) -> list[Feature]:
        return [*self.leaves.values(), *_OWN.values()]

    @property
    def videos(self) -> dict[str, Feature]:
        return {f"videos/{x.name}": x for x in self.leaves.values() if x.dtype == "video"}

    def file_name(self, series: str, number: int) -> str:
        """Among a part's files. A camera's name might not suit."""
        return f"{[_DATA, _EPISODES, *self.videos].index(series)}-{number}"


class _Start(NamedTuple):
    """The numbers in the whole dataset of a part's first episode, step and files, and its tasks."""

    episode: int
    step: int
    files: Mapping[str, int]
    tasks: list[int]


def write(content: Content, target: Target) -> list[str]:
    target.require_plain("lerobot")
    _, layout, metadata, _, reader = content
    stated = target.fps or steps_per_second(metadata)
    fps, (leaves, changes) = stated or _GUESSED_FPS, features_of(layout, "lerobot" in metadata)
    plan = _Plan(leaves, int(fps) if fps == int(fps) else float(fps), bool(metadata.get("lerobot")))
    if plan.videos:
        real_number("For AV1 video, fps", plan.fps, 0.01, 240)
    parts = cut_by_size(reader, _PART_SIZE) if reader else [Part()]
    write_part = functools.partial(_write_part, plan)
    with in_parts(content, target, _dataset_files, parts, write_part) as (stage, written):
        written = [part for part in written if part.result["episodes"]]
        if not written:
            raise ValueError("The dataset has no episodes, so there is nothing to write.")
        results = [part.result for part in written]
        tasks = list(dict.fromkeys(task for result in results for task in result["tasks"]))
        statistics = _merge(plan, written, tasks, stage, target.workers if written[1:] else None)
        _describe(plan, results, tasks, statistics, metadata.get("lerobot") or {}, Path(stage.path))
    guess = f"The rate is unknown, so {_GUESSED_FPS} steps a second are stated. Pass fps= (--fps)."
    return [*_losses(plan, results, tasks), *changes, *[guess] * (stated is None)]


def _dataset_files(folder: Location) -> list[Location]:
    names = ("meta", "data", "videos") if (folder / INFO).exists() else ()
    return [x for name in names if (x := folder / name).exists()]


def _write_part(plan: _Plan, content: Content, number: int, files: PartFiles) -> dict[str, Any]:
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
    def __init__(self, plan: _Plan, number: int, files: PartFiles) -> None:
        super().__init__()
        self._plan, self._files = plan, files
        self._statistics = Statistics(plan.features, seed=2 * number + 1)
        self._series = {_DATA: _Series(self._open_draft, self._is_draft_full)}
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
        columns |= {_OWN[name]: np.asarray(x, BOOKKEEPING[name]) for name, x in own.items()}
        table = table_of(columns)
        self._schema = table.schema
        settled = {x: values for x, values in columns.items() if x.name not in _RENUMBERED}
        listed = {
            "tasks": list(dict.fromkeys(texts)),
            "length": entry.length,
            "files": {key: series.begin_episode() for key, series in self._series.items()},
            **self._statistics.of_episode(settled),
        }
        self._series[_DATA].writer.write_table(table)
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
            "files": {**files, _EPISODES: -(-self._num_episodes // _EPISODES_A_FILE)},
            "tasks": list(self._tasks),
            "rows": self._statistics.row_counts() | dict.fromkeys(_RENUMBERED, self._num_steps),
            "lost": dict(self._lost),
            "info_keys": sorted(self._info_keys),
        }

    def _open_draft(self, number: int) -> Any:
        self._draft_bytes = 0
        path = self._files.new(self._plan.file_name(_DATA, number)).path
        return pyarrow.ipc.new_stream(path, self._schema)

    def _is_draft_full(self, _: object) -> bool:
        return self._draft_bytes >= _DATA_MEGABYTES * 2**20

    def _open_video(self, key: str, number: int) -> VideoWriter:
        options = {name: str(value) for name, value in _AV1.items()}
        if decoding_threads() == 1:  # The bytes are the same on any number of threads.
            options["svtav1-params"] = "lp=1"
        path = self._files.new(self._plan.file_name(key, number)).path
        return VideoWriter(path, self._plan.fps, self._plan.videos[key].shape, "libsvtav1", options)

    def _is_full(self, video: VideoWriter) -> bool:
        is_long = video.num_frames > _VIDEO_SECONDS * self._plan.fps
        return is_long or video.expected_bytes >= _VIDEO_MEGABYTES * 2**20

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


def _merge(
    plan: _Plan, written: Sequence[Written], tasks: list[str], stage: Location, workers: Workers
) -> Statistics:
    """Puts all files of data, videos and meta/episodes in their places."""
    starts = list(_starts([part.result for part in written], tasks))
    rows = _summed(part.result["rows"] for part in written)
    jobs = [
        functools.partial(_renumber, plan, number, part.files, start, rows)
        for number, (part, start) in enumerate(zip(written, starts, strict=True))
    ]
    statistics = Statistics(plan.features)
    with contextlib.closing(results_of(jobs, workers)) as outcomes:
        for (result, drafts), start, (tables, own) in zip(written, starts, outcomes, strict=True):
            statistics.include(own)
            for key, count in result["files"].items():
                files = drafts if key in plan.videos else tables
                for number in range(count):
                    path = _path(key, start.files[key] + number)
                    files.place(plan.file_name(key, number), stage / path)
    for draft in Path(stage.path).glob(f"{written[0].files.prefix}*"):  # A lone part's are here.
        os.remove(draft)
    return statistics


def _starts(results: Sequence[Mapping[str, Any]], tasks: list[str]) -> Iterator[_Start]:
    numbers = {task: number for number, task in enumerate(tasks)}
    episode, step, files = 0, 0, dict.fromkeys(results[0]["files"], 0)
    for result in results:
        yield _Start(episode, step, files, [numbers[task] for task in result["tasks"]])
        episode, step = episode + result["episodes"], step + result["steps"]
        files = _summed([files, result["files"]])


def _renumber(
    plan: _Plan, number: int, drafts: PartFiles, start: _Start, rows: Mapping[str, int]
) -> tuple[PartFiles, Statistics]:
    """Writes a part's Parquet files, under names of their own, since it may run twice."""
    files = PartFiles(drafts.folder, f"{drafts.prefix}{secrets.token_hex(4)}-")
    statistics = Statistics(plan.features, seed=2 * number + 2)
    statistics.restore(drafts["statistics"].path)
    listed = _renumbered_episodes(plan, drafts, files, start, statistics)
    for own in itertools.count():
        if not (some := list(itertools.islice(listed, _EPISODES_A_FILE))):
            break
        place = _place(_EPISODES, start.files[_EPISODES] + own)
        table = pyarrow.Table.from_pylist([row | place for row in some])
        pyarrow.parquet.write_table(table, files.new(plan.file_name(_EPISODES, own)).path)
    statistics.thin_for(rows)
    return files, statistics


def _renumbered_episodes(
    plan: _Plan, drafts: PartFiles, files: PartFiles, start: _Start, statistics: Statistics
) -> Iterator[dict[str, Any]]:
    """Writes the files of data, and meanwhile yields the rows of meta/episodes."""
    tasks = np.array(start.tasks, np.int64)
    with open(drafts["episodes"].path, "rb") as lines:
        for own, rows in itertools.groupby(map(json.loads, lines), lambda x: x["files"][_DATA]):
            name, done = plan.file_name(_DATA, own), 0
            with pyarrow.OSFile(drafts[name].path) as source:
                draft = pyarrow.ipc.open_stream(source).read_all()
            with pyarrow.parquet.ParquetWriter(files.new(name).path, draft.schema) as writer:
                for row in rows:
                    table, done = draft.slice(done, row["length"]), done + row["length"]
                    episodes, steps, own_tasks = (table[x].to_numpy() for x in _RENUMBERED)
                    values = episodes + start.episode, steps + start.step, tasks[own_tasks]
                    columns = dict(zip(map(_OWN.__getitem__, _RENUMBERED), values, strict=True))
                    for feature, column in columns.items():
                        at = table.schema.get_field_index(feature.name)
                        table = table.set_column(at, table.field(at), feature.column(column))
                    writer.write_table(table)
                    listed = {
                        "episode_index": int(values[0][0]),
                        "dataset_from_index": int(values[1][0]),
                        "dataset_to_index": int(values[1][-1]) + 1,
                    }
                    for key, file in row.pop("files").items():
                        listed |= _place(key, start.files[key] + file)
                    yield listed | row | statistics.of_episode(columns)


def _place(series: str, number: int) -> dict[str, int]:
    chunk, file = divmod(number, _FILES_A_CHUNK)
    return {f"{series}/chunk_index": chunk, f"{series}/file_index": file}


def _path(series: str, number: int) -> str:
    chunk, file = divmod(number, _FILES_A_CHUNK)
    if series == _EPISODES:
        return EPISODE_FILES.format(chunk=chunk, file=file)
    template = _DATA_FILES if series == _DATA else _VIDEO_FILES
    return template.format(video_key=series.partition("/")[2], chunk_index=chunk, file_index=file)


def _summed(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total = collections.Counter[str]()
    for own in counts:
        total.update(own)
    return total


def _describe(
    plan: _Plan,
    results: Sequence[Mapping[str, Any]],
    tasks: list[str],
    statistics: Statistics,
    source: Mapping[str, Any],
    folder: Path,
) -> None:
    """Writes the rest of meta/. `source` is what a LeRobot dataset that was read had said."""
    episodes, steps = (sum(x[name] for x in results) for name in ("episodes", "steps"))
    columns = {"task_index": list(range(len(tasks))), "task": tasks}
    table = pyarrow.table(columns, metadata=_TASKS_AS_INDEX)
    pyarrow.parquet.write_table(table, str(folder / "meta/tasks.parquet"))
    (folder / "meta/stats.json").write_text(json.dumps(statistics.of_dataset(steps)))
    names = source.get("names") or {}
    info = {
        "codebase_version": "v3.0",
        "fps": plan.fps,
        "robot_type": source.get("robot_type"),
        "total_episodes": episodes,
        "total_frames": steps,
        "total_tasks": len(tasks),
        "chunks_size": _FILES_A_CHUNK,
        "data_files_size_in_mb": _DATA_MEGABYTES,
        "video_files_size_in_mb": _VIDEO_MEGABYTES,
        "splits": {"train": f"0:{episodes}"},
        "data_path": _DATA_FILES,
        "video_path": _VIDEO_FILES if plan.videos else None,
        "features": {x.name: _described(x, names.get(x.name), plan.fps) for x in plan.features},
    }
    (folder / INFO).write_text(json.dumps(info, indent=2))


def _described(feature: Feature, names: Any, fps: float) -> dict[str, Any]:
    if isinstance(names, list) and len(names) != feature.shape[-1]:  # The leaf was replaced.
        names = None
    names = _CAMERA_AXES if feature.is_camera else names
    described = {"dtype": feature.dtype, "shape": feature.shape, "names": names}
    if feature.dtype != "video":
        return described
    facts: dict[str, Any] = dict(zip(_CAMERA_AXES, feature.shape, strict=True)) | _AV1
    facts |= {"codec": "av1", "pix_fmt": "yuv420p", "fps": fps}
    info = {f"video.{name}": value for name, value in facts.items()}
    return {**described, "info": {**info, "has_audio": False, "is_depth_map": False}}


def _losses(plan: _Plan, results: Sequence[Mapping[str, Any]], tasks: list[str]) -> list[str]:
    lost = _summed(result["lost"] for result in results)
    losses = [text.format(counted(n, "episode")) for text, n in lost.items()]
    if plan.videos:
        losses.append(
            f"{', '.join(repr(x.name) for x in plan.videos.values())} is encoded as AV1 video, "
            f"which is lossy (CRF {_AV1['crf']}, colours at half resolution, as in LeRobot)."
        )
    if absent := sorted({"action", "observation.state"} - {x.name for x in plan.features}):
        losses.append(
            f"LeRobot's policies look for {' and '.join(absent)}, which no leaf is. Rename one "
            "on reading, as in --rename observations/qpos=observations/state for ALOHA."
        )
    if tasks == [""]:
        losses.append("No instruction was found, so the task is empty.")
    info_keys = {key for result in results for key in result["info_keys"]}
    if keys := sorted(info_keys - {"episode_index", "tasks", "instruction"}):
        losses.append(f"The episodes' info is left out: {', '.join(map(repr, keys[:10]))}.")
    return losses
