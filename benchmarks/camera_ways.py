"""Ways of reading camera data. Each runs as a process, which measures a turn when it is told to.

Run as `python camera_ways.py WAY PATH OPTIONS`. LeRobot's environment runs it too, so each way
imports what it needs. A way yields once its imports are done, and then yields batches.
"""

import ctypes
import json
import os
import queue
import sys
import threading
import time

import numpy as np

CAMERA = "observation.images.top"


def ours(path, batch_size, horizon, threads=None, to_tf=False, **reading):
    import av  # noqa: F401
    import pyarrow.compute
    import pyarrow.parquet  # noqa: F401
    import tqdm  # noqa: F401

    import rwrl_data as rd

    if to_tf:
        import tensorflow  # noqa: F401
    yield
    loader = rd.batches(rd.chunks(rd.load(path, **reading), horizon), batch_size, threads=threads)
    yield from loader.to_tf() if to_tf else loader


def octo(path, batch_size, horizon):
    """Whole episodes are parsed and chunked, frames are shuffled encoded, and then decoded."""
    import tensorflow as tf

    yield
    auto = tf.data.AUTOTUNE
    kinds = {
        "observation/image": ([], tf.string),
        "observation/state": ([6], tf.float32),
        "action": ([7], tf.float32),
    }
    features = {
        f"steps/{key}": tf.io.FixedLenSequenceFeature(*kind, True) for key, kind in kinds.items()
    }

    def chunked(record):
        steps = tf.io.parse_single_example(record, features)
        length = tf.shape(steps["steps/action"])[0]
        wanted = tf.range(length)[:, None] + tf.range(horizon)
        action = tf.gather(steps["steps/action"], tf.minimum(wanted, length - 1))
        return {**steps, "steps/action": action, "mask": wanted < length}

    def decoded(step):
        key = "steps/observation/image"
        return {**step, key: tf.io.decode_image(step[key], expand_animations=False)}

    files = tf.data.Dataset.list_files(f"{path}/*.tfrecord-*")
    episodes = files.interleave(tf.data.TFRecordDataset, num_parallel_calls=auto).repeat()
    steps = episodes.map(chunked, auto).interleave(
        tf.data.Dataset.from_tensor_slices, num_parallel_calls=auto
    )
    batches = steps.shuffle(100_000).map(decoded, auto).batch(batch_size).prefetch(auto)
    options = tf.data.Options()
    options.deterministic = False
    options.experimental_optimization.map_and_batch_fusion = True
    yield from batches.with_options(options)


def lerobot(path, batch_size, horizon, size=None):
    import torch
    import torchcodec  # noqa: F401
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from torchvision.transforms import v2

    yield
    dataset = LeRobotDataset(
        "local/benchmark",
        root=path,
        delta_timestamps={"action": [step / 10 for step in range(horizon)]},
        image_transforms=size and v2.Resize(size),
        video_backend="torchcodec",
        return_uint8=True,
    )
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, True, num_workers=2, persistent_workers=True
    )
    while True:
        yield from loader


def bare(path, batch_size, horizon, **reading):
    """The decoder alone, on two threads that each fill whole batches. Only the index is ours."""
    import rwrl_data as rd

    yield
    store = rd.load(path, **reading)._store
    [leaf] = [x for x in store.layout.leaves if x.is_image]
    column = store.catalog.frames.get(leaf.path, ())
    files = {x.track: os.open(x.track.source.path, os.O_RDONLY) for x in column}
    frames = [(files[x.track], x.track, *row[:2]) for x in column for row in x.addresses.tolist()]
    ready = queue.Queue(2)

    def work(seed):
        rng = np.random.default_rng(seed)
        decode = frames and {"av1": _av1_decoder, "jpeg": _jpeg_decoder}[column[0].track.codec](
            column[0].track
        )
        while True:
            if not frames:
                ready.put(store.leaf(leaf).take(rng.integers(store.num_rows, size=batch_size), 0))
                continue
            batch = np.empty((batch_size, *leaf.shape), np.uint8)
            for pixels, number in zip(
                batch, rng.integers(len(frames), size=batch_size).tolist(), strict=True
            ):
                decode(*frames[number], pixels)
            ready.put(batch)

    for seed in range(2):
        threading.Thread(target=work, args=[seed], daemon=True).start()
    while True:
        yield ready.get()


def _jpeg_decoder(_):
    import simplejpeg

    def decode(file, track, start, size, pixels):
        simplejpeg.decode_jpeg(os.pread(file, size, start), buffer=pixels)

    return decode


def _av1_decoder(video):
    import av

    decoder = av.CodecContext.create(video.decoder, "r")
    decoder.extradata, decoder.thread_count = bytes.fromhex(video.parameters), 1
    converter = av.video.reformatter.VideoReformatter()

    def decode(file, track, number, _, pixels):
        for start, size, *_ in track.packets[track.packets["key"][number] : number + 1].tolist():
            [frame] = decoder.decode(av.Packet(os.pread(file, size, start)))
        pixels[...] = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()

    return decode


def _status(name):
    with open("/proc/self/status") as file:
        return 1024 * int(file.read().split(f"{name}:")[1].split()[0])


def main(way, path, options):
    batches = globals()[way](path, **options)
    next(batches)
    began = time.perf_counter()
    next(batches)
    first = time.perf_counter() - began
    ctypes.CDLL(None).malloc_trim(0)
    print(json.dumps([first, _status("RssAnon")]), flush=True)
    for line in sys.stdin:
        next(batches)  # It may have been ready before the turn.
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < float(line):
            next(batches)
            count += options["batch_size"]
        print(json.dumps([count / (time.perf_counter() - began), _status("VmHWM")]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
