"""Feeds decoded steps to LeRobot's own writer, and prints the seconds. Its environment runs this.

Run as `python lerobot_writer.py FOLDER_OF_ARRAYS TARGET MODE`, with the mode default or streaming.
"""

import sys
import time

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

folder, target, mode = sys.argv[1:]
names = {"observation.image": "image", "observation.state": "state", "action": "action"}
arrays = {key: np.load(f"{folder}/{name}.npy") for key, name in names.items()}
features = {
    key: {"dtype": "float32", "shape": x.shape[1:], "names": None} for key, x in arrays.items()
}
features["observation.image"] |= {"dtype": "video", "names": ["height", "width", "channels"]}
# Streaming drops frames once its queue is full, so that must hold an episode.
options = (
    {"streaming_encoding": True, "encoder_queue_maxsize": 200}
    if mode == "streaming"
    else {"image_writer_threads": 2}
)

if __name__ == "__main__":
    began = time.perf_counter()
    dataset = LeRobotDataset.create("local/benchmark", 10, features, target, **options)
    for step in range(len(arrays["action"])):
        dataset.add_frame({**{key: rows[step] for key, rows in arrays.items()}, "task": "move"})
        if step % 100 == 99:
            dataset.save_episode()
    dataset.finalize()
    print(time.perf_counter() - began)
