"""`rd.load` of the robot formats and of Atari and DMLab, against their containers' own reads."""

import gzip
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zarr
from PIL import Image

import rwrl_data as rd
from benchmarks.measure import calls_per_second, report
from benchmarks.readers import frames, numbers, read_arrays, write_hdf5
from rwrl_data.files.tfrecord.example import encode_example
from rwrl_data.files.tfrecord.records import write_record


def aloha(folder: Path) -> None:
    folder.mkdir()
    for number in range(10):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            for key in ("action", "observations/qpos", "observations/qvel"):
                file[key] = numbers(400, 14)
            pixels = frames(400, 240, 320, 3)
            file.create_dataset("observations/images/top", data=pixels, chunks=(1, 240, 320, 3))


def maniskill(path: Path) -> None:
    arrays = {"obs": numbers(101, 42), "actions": numbers(100, 8), "rewards": numbers(100)}
    arrays |= dict.fromkeys(["terminated", "truncated", "success"], np.arange(100) == 99)
    arrays |= {f"env_states/actors/{name}": numbers(101, 13) for name in ("cube", "goal", "table")}
    write_hdf5(path, ((f"traj_{n}/{key}", x) for n in range(1000) for key, x in arrays.items()))


def vd4rl(path: Path) -> None:
    types = np.tile(np.r_[0, np.ones(499), 2], 20)
    arrays = {"observation": frames(len(types), 3, 84, 84), "action": numbers(len(types), 6)}
    arrays |= {
        "reward": np.float32(types),
        "discount": np.ones(len(types), "f4"),
        "step_type": types,
    }
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, compression="gzip")


def pusht(path: Path) -> None:
    root, steps = zarr.open_group(path, mode="w", zarr_format=2), 5000
    arrays = {"img": np.float32(frames(steps, 96, 96, 3)), "state": numbers(steps, 5)}
    for key, values in (arrays | {"action": numbers(steps, 2)}).items():
        root.create_array(f"data/{key}", data=values, chunks=(161, *values.shape[1:]))
    root.create_array("meta/episode_ends", data=np.arange(125, steps + 1, 125))


def pixel_records(camera: str, shape: tuple[int, ...], *keys: str) -> Callable[[Path], None]:
    def png(pixels: np.ndarray) -> bytes:
        Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
        return content.getvalue()

    def write(folder: Path) -> None:
        folder.mkdir()
        features = {camera: list(map(png, frames(500, *shape))), "actions": np.zeros(500, np.int64)}
        record = encode_example(features | dict.fromkeys(keys, np.ones(500, "f4")))
        with gzip.open(folder / "run_1-00000-of-00001", "wb", 6) as file:
            for _ in range(40):
                write_record(file, record)

    return write


def read_zarr(path: Path) -> list[Any]:
    return [array[:] for _, array in zarr.open_group(path, mode="r")["data"].arrays()]


def read_records(folder: Path) -> list[Any]:
    import tensorflow as tf

    records = tf.data.TFRecordDataset(list(map(str, folder.iterdir())), "GZIP")
    return [tf.train.Example.FromString(x) for x in records.as_numpy_iterator()]


_DMLAB = "observations_action", "observations_reward", "rewards", "discounts"
CASES: dict[str, tuple[str, Callable[[Path], None], str, Callable[[Path], Any]]] = {
    "ALOHA": ("aloha", aloha, "h5py", read_arrays),
    "ManiSkill": ("maniskill.h5", maniskill, "h5py", read_arrays),
    "V-D4RL": ("vd4rl.hdf5", vd4rl, "h5py", read_arrays),
    "Zarr": ("pusht.zarr", pusht, "zarr", read_zarr),
    "Atari": (
        "atari",
        pixel_records("observations", (84, 84), "clipped_rewards", "discounts"),
        "TensorFlow",
        read_records,
    ),
    "DMLab": (
        "dmlab",
        pixel_records("observations_pixels", (72, 96, 3), *_DMLAB),
        "TensorFlow",
        read_records,
    ),
}


def compare(
    what: str, path: Path, library: str, read: Callable[[Path], Any], **options: Any
) -> None:
    rates = calls_per_second(
        {"ours": lambda: rd.load(path, **options), "plain": lambda: read(path)}
    )
    ours, plain = (1e3 / rates[name] for name in ("ours", "plain"))
    report(f"`rd.load` of {what}", ours, f"{library}'s read", plain, "ms", at_most=2)


def run(root: Path) -> None:
    (folder := root / "robot_readers").mkdir(parents=True, exist_ok=True)
    for what, (name, write, library, read) in CASES.items():
        if not (folder / name).exists():
            write(partial := folder / f"unfinished_{name}")
            partial.rename(folder / name)
        compare(what, folder / name, library, read)
    compare("ALOHA, decoded", folder / "aloha", "h5py", read_arrays, images="decoded")
