"""Robot datasets of real frames, repeated so that each step has bytes of its own."""

import json
import math
import os
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow
import pyarrow.parquet
import simplejpeg

import rwrl_data as rd
from rwrl_data.files.frames.frames import Frames

CAMERA, FPS = "observation.images.top", 10
_REPEATS_A_FILE, _FILES = 22, 4  # 60,456 steps, in videos of under LeRobot's 200 MB.


def real_arm() -> Path:
    default = Path(__file__).resolve().parents[2] / "shared/data"
    folder = Path(os.environ.get("RWRL_DATA_TEST_FILES", default)) / "lerobot/cr5"
    if not folder.is_dir():
        raise SystemExit(f"The real frames are not at {folder}. Set RWRL_DATA_TEST_FILES.")
    return folder


def rlds_folder(root: Path, times: float = 1) -> Path:
    """640 episodes of 100 steps with a 256×256 JPEG, as in Open X-Embodiment; or `times` that."""
    if not (folder := root / f"jpeg_{times}/1.0.0").exists():
        real = rd.chunks(rd.load(real_arm(), image_size=(256, 256)), 1)[:]
        jpegs = [
            simplejpeg.encode_jpeg(x, 95, "RGB", "420") for x in real.observation["images"]["top"]
        ]

        def episode(number: int) -> rd.Episode:
            rows = np.arange(100 * number, 100 * number + 101) % len(jpegs)
            frames = Frames.of_pictures([jpegs[x] for x in rows], (256, 256, 3), np.dtype("u1"))
            observation = {"image": frames, "state": real.observation["state"][rows]}
            return rd.Episode(observation, real.action[rows[:-1], 0], np.zeros(100), np.ones(100))

        rd.save(map(episode, range(round(640 * times))), folder, format="rlds")
    return folder


def lerobot_folder(root: Path, times: float = 1) -> Path:
    """LeRobot v3.0, with the real 640×480 AV1 packets."""
    if (folder := root / f"lerobot_{times}").exists():
        return folder
    tables = [pyarrow.parquet.read_table(x) for x in sorted(real_arm().glob("data/*/*.parquet"))]
    videos, episodes, parts = folder / f"videos/{CAMERA}/chunk-000", [], []
    for path in (videos, folder / "data/chunk-000", folder / "meta/episodes/chunk-000"):
        path.mkdir(parents=True)
    files = math.ceil(_FILES * times)
    repeats, rows = round(_REPEATS_A_FILE * _FILES * times / files), 0
    _join_videos(videos / "file-000.mp4", repeats)
    for file in range(files):
        if file:
            shutil.copy(videos / "file-000.mp4", videos / f"file-{file:03d}.mp4")
        first = rows
        for table in tables * repeats:
            steps = np.arange(len(table))
            counted = {
                "timestamp": np.float32(steps / FPS),  # LeRobot refuses the real ones.
                "episode_index": steps * 0 + len(episodes),
                "index": rows + steps,
            }
            parts.append(pyarrow.table({x: counted.get(x, table[x]) for x in table.column_names}))
            episodes.append(_listed(len(episodes), rows, len(table), file, rows - first))
            rows += len(table)
    write = pyarrow.parquet.write_table
    write(pyarrow.concat_tables(parts), folder / "data/chunk-000/file-000.parquet")
    write(pyarrow.Table.from_pylist(episodes), folder / "meta/episodes/chunk-000/file-000.parquet")
    write(
        pyarrow.table({"task_index": [0], "task": ["put the banana on the plate"]}),
        folder / "meta/tasks.parquet",
    )
    info = json.loads((real_arm() / "meta/info.json").read_text()) | {
        "codebase_version": "v3.0",
        "total_episodes": len(episodes),
        "total_frames": rows,
        "splits": {"train": f"0:{len(episodes)}"},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }
    del info["total_videos"], info["total_chunks"]
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def _listed(number: int, first_row: int, length: int, file: int, first_frame: int) -> dict:
    return {
        "episode_index": number,
        "tasks": ["put the banana on the plate"],
        "length": length,
        "dataset_from_index": first_row,
        "dataset_to_index": first_row + length,
        **{f"{x}/{y}_index": 0 for x in ("data", "meta/episodes") for y in ("chunk", "file")},
        f"videos/{CAMERA}/chunk_index": 0,
        f"videos/{CAMERA}/file_index": file,
        f"videos/{CAMERA}/from_timestamp": first_frame / FPS,
        f"videos/{CAMERA}/to_timestamp": (first_frame + length) / FPS,
    }


def _join_videos(path: Path, repeats: int) -> None:
    with av.open(path, "w", options={"movflags": "faststart"}) as joined:
        stream, frames = None, 0
        for source in sorted(real_arm().glob("videos/*/*/*.mp4")) * repeats:
            with av.open(source) as video:
                stream = stream or joined.add_stream_from_template(video.streams[0], opaque=True)
                for packet in video.demux():
                    if packet.size:
                        packet.stream, packet.time_base = stream, Fraction(1, FPS)
                        packet.pts, packet.dts, packet.duration = frames, frames, 1
                        joined.mux(packet)
                        frames += 1
