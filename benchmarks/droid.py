"""A cache at DROID's shape: 75,000 episodes, 27 million steps and three cameras.

It is simulated: every video file is a hard link to one video of real 640×480 frames.
"""

import json
import os
import shutil
import time
from pathlib import Path

import av
import numpy as np
import pyarrow
import pyarrow.parquet

import rwrl_data as rd
from benchmarks.camera_data import FPS, lerobot_folder
from benchmarks.measure import in_fresh_process, report

EPISODES, STEPS, TASKS = 75_000, 360, 50_000
CAMERAS = [f"observation.images.{name}" for name in ("exterior_1", "exterior_2", "wrist")]
_VIDEOS_A_TABLE = 12

# The kernel keeps no peak of anonymous memory, so a thread watches it.
FIRST_BATCH = """
import sys, threading, time
began, seen = time.perf_counter(), []
def watch():
    while True:
        seen.append(int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]))
        time.sleep(0.01)
threading.Thread(target=watch, daemon=True).start()
import rwrl_data as rd
episodes = rd.load(sys.argv[1], cache=sys.argv[2])
loader = rd.batches(rd.chunks(episodes, 16, extras=["task"]), 32)
next(loader)
first = time.perf_counter()
loader.close()
before = time.perf_counter()
episodes.split(0.1)
print(first - began, max(seen) * 1024 / 1e6, time.perf_counter() - before)
"""


def run(root: Path, episodes: int = EPISODES) -> None:
    folder, cache = droid_folder(root, episodes), root / f"droid_cache_{episodes}"
    began = time.perf_counter()
    rd.open_dataset(folder, cache=cache, workers=2)
    opening = time.perf_counter() - began
    runs = [in_fresh_process(FIRST_BATCH, folder, cache) for _ in range(3)]
    seconds, memory, splitting = np.median(runs, 0)
    what = "At DROID's shape, simulated"
    report(f"{what}: imports and a first batch of 32", seconds, "the target", 3, "s", at_most=1)
    report(f"{what}: the process's own memory", memory, "the target", 1000, "MB", at_most=1)
    report(f"{what}: `split`", splitting, "the first batch", seconds, "s")
    if opening > 10 * seconds:  # Otherwise an earlier run had written the cache.
        report(f"{what}: writing the cache, two workers", opening, "the first batch", seconds, "s")


def droid_folder(root: Path, episodes: int) -> Path:
    """LeRobot v3.0. The count is rounded up to whole videos."""
    if ((folder := root / f"droid_{episodes}") / "meta/info.json").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    for path in ("data", "meta/episodes", *(f"videos/{camera}" for camera in CAMERAS)):
        (folder / path / "chunk-000").mkdir(parents=True)
    real = lerobot_folder(root)
    video = shutil.copy(next(real.glob("videos/*/*/file-000.mp4")), folder / "shared.mp4")
    with av.open(video) as opened:
        frames = opened.streams.video[0].frames
    starts = np.arange(0, frames, STEPS)
    videos = -(-episodes // len(starts))
    for number in range(videos):
        for camera in CAMERAS:
            os.link(video, folder / f"videos/{camera}/chunk-000/file-{number:03d}.mp4")
    lengths = np.tile(np.diff(starts, append=frames), videos)
    numbers, stops = np.arange(len(lengths)), lengths.cumsum()
    files = numbers // len(starts) // _VIDEOS_A_TABLE
    for file in range(files[-1] + 1):
        own = files == file
        table = _steps(numbers[own], lengths[own], (stops - lengths)[own])
        pyarrow.parquet.write_table(table, folder / f"data/chunk-000/file-{file:03d}.parquet")
    tasks = [f"put the object number {n} into the bowl on the left" for n in range(TASKS)]
    listed = {
        "episode_index": numbers,
        "tasks": [[tasks[n % TASKS]] for n in numbers],
        "length": lengths,
        "dataset_from_index": stops - lengths,
        "data/chunk_index": numbers * 0,
        "data/file_index": files,
    }
    for camera in CAMERAS:
        listed |= {
            f"videos/{camera}/chunk_index": numbers * 0,
            f"videos/{camera}/file_index": numbers // len(starts),
            f"videos/{camera}/from_timestamp": np.tile(starts, videos) / FPS,
            f"videos/{camera}/to_timestamp": (np.tile(starts, videos) + lengths) / FPS,
        }
    write = pyarrow.parquet.write_table
    write(pyarrow.table(listed), folder / "meta/episodes/chunk-000/file-000.parquet")
    write(pyarrow.table({"task_index": range(TASKS), "task": tasks}), folder / "meta/tasks.parquet")
    info = json.loads((real / "meta/info.json").read_text()) | {
        "total_episodes": len(lengths),
        "total_frames": int(stops[-1]),
        "splits": {"train": f"0:{len(lengths)}"},
        "features": {camera: {"dtype": "video"} for camera in CAMERAS},
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def _steps(episodes: np.ndarray, lengths: np.ndarray, firsts: np.ndarray) -> pyarrow.Table:
    episode = episodes.repeat(lengths)
    index = firsts[0] + np.arange(len(episode))
    step = index - firsts.repeat(lengths)
    vectors = pyarrow.FixedSizeListArray.from_arrays(np.float32(step).repeat(8), 8)
    return pyarrow.table(
        {
            "observation.state": vectors,
            "action": vectors,
            "timestamp": np.float32(step / FPS),
            "frame_index": step,
            "episode_index": episode,
            "index": index,
            "task_index": episode % TASKS,
        }
    )
