"""Writing LeRobot v3.0, without that package. Row t has step t, and frame t of each camera.

A part can't know how many episodes, steps, tasks and files come before it. So it writes its videos,
and *drafts* of its tables that count from 0. A second, light pass renumbers those into Parquet.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rwrl_data.files.locations import Location
from rwrl_data.formats.lerobot.description import INFO
from rwrl_data.formats.lerobot.drafting import draft_part
from rwrl_data.formats.lerobot.features import Feature, features_of
from rwrl_data.formats.lerobot.merging import merge, summed
from rwrl_data.formats.lerobot.plan import AV1, DATA_FILES, VIDEO_FILES, FileLimits, Plan
from rwrl_data.formats.lerobot.statistics import Statistics
from rwrl_data.formats.passes.parts import Part, PartSize, cut_by_size
from rwrl_data.formats.rates import steps_per_second
from rwrl_data.formats.writer import Content, Target, in_parts
from rwrl_data.support.arguments import real_number
from rwrl_data.support.errors import counted

_PART_SIZE = PartSize(16 * 2**20, 8 * 2**30)
# LeRobot's own defaults.
_FILES_A_CHUNK, _DATA_MEGABYTES, _VIDEO_MEGABYTES = 1000, 100, 200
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
    _, layout, metadata, _, reader = content
    stated = target.fps or steps_per_second(metadata)
    fps, (leaves, changes) = stated or _GUESSED_FPS, features_of(layout, "lerobot" in metadata)
    source = metadata.get("lerobot") or {}
    limits = FileLimits(
        _FILES_A_CHUNK, _EPISODES_A_FILE, _DATA_MEGABYTES, _VIDEO_MEGABYTES, _VIDEO_SECONDS
    )
    plan = Plan(leaves, int(fps) if fps == int(fps) else float(fps), bool(source), limits)
    if plan.videos:
        real_number("For AV1 video, fps", plan.fps, 0.01, 240)
    parts = cut_by_size(reader, _PART_SIZE) if reader else [Part()]
    write_part = functools.partial(draft_part, plan)
    with in_parts(content, target, _dataset_files, parts, write_part) as (stage, written):
        written = [part for part in written if part.result["episodes"]]
        if not written:
            raise ValueError("The dataset has no episodes, so there is nothing to write.")
        results = [part.result for part in written]
        tasks = list(dict.fromkeys(task for result in results for task in result["tasks"]))
        statistics = merge(plan, written, tasks, stage, target.workers if written[1:] else None)
        _describe(plan, results, tasks, statistics, source, Path(stage.path))
    guess = f"The rate is unknown, so {_GUESSED_FPS} steps a second are stated. Pass fps= (--fps)."
    return [*_losses(plan, results, tasks), *changes, *[guess] * (stated is None)]


def _dataset_files(folder: Location) -> list[Location]:
    names = ("meta", "data", "videos") if (folder / INFO).exists() else ()
    return [x for name in names if (x := folder / name).exists()]


def _describe(
    plan: Plan,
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
        "data_path": DATA_FILES,
        "video_path": VIDEO_FILES if plan.videos else None,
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
    facts: dict[str, Any] = dict(zip(_CAMERA_AXES, feature.shape, strict=True)) | AV1
    facts |= {"codec": "av1", "pix_fmt": "yuv420p", "fps": fps}
    info = {f"video.{name}": value for name, value in facts.items()}
    return {**described, "info": {**info, "has_audio": False, "is_depth_map": False}}


def _losses(plan: Plan, results: Sequence[Mapping[str, Any]], tasks: list[str]) -> list[str]:
    lost = summed(result["lost"] for result in results)
    losses = [text.format(counted(n, "episode")) for text, n in lost.items()]
    if plan.videos:
        losses.append(
            f"{', '.join(repr(x.name) for x in plan.videos.values())} is encoded as AV1 video, "
            f"which is lossy (CRF {AV1['crf']}, colours at half resolution, as in LeRobot)."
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
