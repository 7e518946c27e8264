"""Files of the robot formats, laid out as their own scripts write them."""

import io
import json

import h5py
import numpy as np
from PIL import Image

from tests.support import write_with_tf


def opencv_picture(rgb, kind="JPEG"):
    """What `cv2.imencode` gives for RGB pixels, which it takes for BGR."""
    Image.fromarray(np.ascontiguousarray(rgb[..., ::-1])).save(
        file := io.BytesIO(), kind, quality=95
    )
    return file.getvalue()


def aloha(folder, episodes, compress=False, **storage):
    """Each episode is a dict of T rows by key."""
    folder.mkdir()
    for number, arrays in enumerate(episodes):
        with h5py.File(folder / f"episode_{number * 4}.hdf5", "w") as file:
            file.attrs["sim"], file.attrs["compress"] = False, compress
            for key, rows in arrays.items():
                if compress and "images/" in key:
                    pictures = list(map(opencv_picture, rows))
                    size = max(map(len, pictures)) + 7
                    rows = np.array([list(x.ljust(size, b"\0")) for x in pictures], np.uint8)
                    file["compress_len"] = [list(map(len, pictures))]
                chunks = (1, *rows.shape[1:]) if "images/" in key else None
                file.create_dataset(key, data=rows, chunks=chunks, **storage)
    return folder


def maniskill(path, episodes):
    with h5py.File(path, "w") as file:
        for number, arrays in enumerate(episodes):
            for key, rows in arrays.items():
                compression = "gzip" if key.endswith("rgb") else None
                file.create_dataset(f"traj_{number * 4}/{key}", data=rows, compression=compression)
    listed = [{"episode_id": n * 4, "episode_seed": n} for n in range(len(episodes))]
    path.with_suffix(".json").write_text(
        json.dumps({"env_info": {"env_id": "Toy"}, "episodes": listed})
    )
    return path


def zarr_store(path, arrays, ends, chunk_rows=4, version=2, **options):
    """By the package zarr. A name that ends in .zip gives a zip file."""
    import zarr

    is_new = hasattr(zarr, "create_array")
    store = zarr.storage.ZipStore(path, mode="w") if path.suffix == ".zip" else str(path)
    root = zarr.open_group(store, mode="w", **{"zarr_format": version} if is_new else {})
    for key, rows in {
        **{f"data/{k}": x for k, x in arrays.items()},
        "meta/episode_ends": ends,
    }.items():
        rows = np.asarray(rows)
        own = {"config": {"write_empty_chunks": True}} if is_new else {}
        own |= {"chunks": (chunk_rows, *rows.shape[1:]), **(options if rows.ndim == 4 else {})}
        make = root.create_array if is_new else root.create_dataset
        make(key, shape=rows.shape, dtype=rows.dtype, **own)[:] = rows
    if path.suffix == ".zip":
        store.close()
    return path


def vd4rl(path, episodes):
    def arrivals(rows, first):
        return np.concatenate([np.full_like(rows[:1], first), rows])

    with h5py.File(path, "w") as file:
        for key, parts in {
            "observation": [x.observation for x in episodes],
            "action": [arrivals(x.action, 0) for x in episodes],
            "reward": [arrivals(x.reward, 0) for x in episodes],
            "discount": [arrivals(x.discount, 1) for x in episodes],
            "step_type": [np.r_[0, np.ones(len(x) - 1), 2] for x in episodes],
        }.items():
            file.create_dataset(key, data=np.concatenate(parts), compression="gzip")
    return path


def pixel_records(folder, records, gzipped=True):
    import tensorflow as tf

    def encoded(features):
        example = tf.train.Example()
        for key, values in features.items():
            if isinstance(values[0], bytes):
                example.features.feature[key].bytes_list.value.extend(values)
            else:
                example.features.feature[key].float_list.value.extend(np.ravel(values).tolist())
        return example.SerializeToString()

    options = tf.io.TFRecordOptions("GZIP" if gzipped else "")
    write_with_tf(folder, map(encoded, records), options=options)
    return folder
