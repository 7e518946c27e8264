"""Small LeRobot datasets, laid out as LeRobot's source describes. Nothing here uses rwrl_data."""

import io
import itertools
import json
import os

import av
import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

FPS, TOP = 10, "observation.images.top"
CODECS = {
    "av1": ("libsvtav1", {"g": "2"}),
    "av1, few keys": ("libsvtav1", {"g": "16"}),
    "h264": ("libx264", {"g": "2"}),
    "h264, B-frames": ("libx264", {"x264-params": "keyint=15:bframes=3:b-adapt=0:scenecut=0"}),
    "h264, open groups": ("libx264", {"x264-params": "keyint=8:open-gop=1:bframes=3:b-adapt=0"}),
    "h264, no second key": ("libx264", {"x264-params": "keyint=8:intra-refresh=1"}),
    "h264, lossless": ("libx264rgb", {"crf": "0", "g": "5"}),
    "hevc": ("libx265", {"x265-params": "keyint=10:bframes=3:b-adapt=0:log-level=none"}),
    "mpeg4": ("mpeg4", {"g": "6", "bf": "2"}),
}
os.environ["SVT_LOG"] = "0"


def frames_of(episode, count):
    """A moving pattern, whose corner tells the episode and the step apart from all others."""
    y, x, t = np.arange(64)[:, None], np.arange(96), np.arange(count)[:, None, None]
    planes = np.broadcast_arrays(x * 2 + 9 * t + 0 * y, y * 3 + 50 * episode + 0 * t, (x + y) * t)
    frames = np.stack(planes, -1).astype(np.uint8)
    frames[:, :16, :16] = (t * 5 % 256)[..., None]
    return frames


def write_video(path, frames, codec="h264", rate=FPS, lost=None, **container):
    path.parent.mkdir(parents=True, exist_ok=True)
    encoder, options = CODECS[codec]
    with av.open(path, "w", options=container) as file:
        stream = file.add_stream(encoder, rate, options=options)
        stream.height, stream.width, stream.pix_fmt = (
            *frames.shape[1:3],
            "rgb24" if "rgb" in encoder else "yuv420p",
        )
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = number
            file.mux(stream.encode(frame) if number != lost else [])
        file.mux(stream.encode())


def decoded_from_the_start(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def picture(pixels, format="PNG"):
    Image.fromarray(pixels).save(content := io.BytesIO(), format)
    return content.getvalue()


def columns_of(episode, length):
    x = (100 * episode + np.arange(length, dtype=np.float32))[:, None] + np.float32([0, 0.25])
    return {"observation.state": list(x), "action": list(x + 0.5)}


def write(
    folder, version="v3.0", lengths=(7, 4, 9), codec="h264", columns=columns_of, cameras=(TOP,)
):
    """In v3.0 two episodes share a file. `codec` may be PNG or JPEG, for images in the rows."""
    is_v3, is_video = version == "v3.0", codec in CODECS
    tables, listed, firsts = [], [], list(itertools.accumulate(lengths, initial=0))
    for episode, length in enumerate(lengths):
        steps = np.arange(length)
        own = {
            "timestamp": np.float32(steps / FPS),
            "frame_index": steps,
            "index": firsts[episode] + steps,
        }
        own |= {"episode_index": steps * 0 + episode, "task_index": steps * 0 + episode % 2}
        for camera in () if is_video else cameras:
            own[camera] = [
                {"bytes": picture(x, codec), "path": ""} for x in frames_of(episode, length)
            ]
        tables.append(pyarrow.table(own | columns(episode, length)))
        listed.append(
            {"episode_index": episode, "tasks": [f"task {episode % 2}"], "length": length}
        )
    info = {
        "codebase_version": version,
        "fps": FPS,
        "chunks_size": 1000,
        "total_episodes": len(lengths),
        "splits": {"train": f"0:{len(lengths)}"},
        "features": {
            x: {"dtype": "video" if is_video else "image", "shape": [3, 64, 96]} for x in cameras
        },
    }
    name = (
        "chunk-{chunk_index:03d}/file-{file_index:03d}" if is_v3 else "episode_{episode_index:06d}"
    )
    chunk = "" if is_v3 else "chunk-{episode_chunk:03d}/"
    info |= {
        "data_path": f"data/{chunk}{name}.parquet",
        "video_path": f"videos/{chunk}{{video_key}}/{name}.mp4",
    }
    together = 2 if is_v3 else 1
    for file, first in enumerate(range(0, len(lengths), together)):
        members = range(first, min(first + together, len(lengths)))
        numbers = {"chunk_index": 0, "episode_chunk": 0, "file_index": file, "episode_index": first}
        write_table(
            folder / info["data_path"].format(**numbers),
            pyarrow.concat_tables(tables[x] for x in members),
        )
        for camera in cameras if is_video else ():
            frames = np.concatenate([frames_of(x, lengths[x]) for x in members])
            write_video(
                folder / info["video_path"].format(video_key=camera, **numbers), frames, codec
            )
        for x in members if is_v3 else ():
            listed[x] |= {
                "data/chunk_index": 0,
                "data/file_index": file,
                "dataset_from_index": firsts[x],
            }
            start, stop = ((firsts[y] - firsts[first]) / FPS for y in (x, x + 1))
            clip = {
                "chunk_index": 0,
                "file_index": file,
                "from_timestamp": start,
                "to_timestamp": stop,
            }
            listed[x] |= {
                f"videos/{camera}/{key}": value
                for camera in cameras
                if is_video
                for key, value in clip.items()
            }
    tasks = [{"task_index": x, "task": f"task {x}"} for x in range(2)]
    (folder / "meta").mkdir()
    (folder / "meta/info.json").write_text(json.dumps(info))
    for table, rows in ("episodes", listed), ("tasks", tasks):
        if is_v3:
            stem = "episodes/chunk-000/file-000" if table == "episodes" else table
            write_table(folder / f"meta/{stem}.parquet", pyarrow.Table.from_pylist(rows))
        else:
            (folder / f"meta/{table}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path)


def videos_in(folder, camera=TOP):
    return sorted(x for x in folder.rglob("*.mp4") if camera in x.parts)


def edit_info(folder, edit):
    edit(info := json.loads((folder / "meta/info.json").read_text()))
    (folder / "meta/info.json").write_text(json.dumps(info))


def edit_rows(path, edit):
    """`edit` changes a list with a dict for each row."""
    edit(rows := pyarrow.parquet.read_table(path).to_pylist())
    write_table(path, pyarrow.Table.from_pylist(rows))


def edit_episode(folder, number, changes):
    edit_rows(
        folder / "meta/episodes/chunk-000/file-000.parquet", lambda x: x[number].update(changes)
    )
