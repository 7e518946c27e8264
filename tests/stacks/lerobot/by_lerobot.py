"""Has LeRobot write datasets, and saves its own batches beside them. Its environment runs this.

    .venv-lerobot/bin/python tests/stacks/lerobot/by_lerobot.py FOLDER STEPS CODEC...

`make test-lerobot` compares against fresh ones. tests/formats/written_by_owners/lerobot holds what
STEPS=3 gives for libsvtav1 and images.
"""

import os
import sys
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "SVT_LOG": "0"}

import numpy as np
import torch
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset

FPS, CAMERAS = 30, ("observation.images.top", "observation.images.wrist")


def write(folder, steps, codec):
    kind = "image" if codec == "images" else "video"
    features = {
        **{
            x: {"dtype": kind, "shape": (64, 64, 3), "names": ["height", "width", "channels"]}
            for x in CAMERAS
        },
        "observation.state": {"dtype": "float32", "shape": (3,), "names": None},
        "observation.grid": {"dtype": "float32", "shape": (2, 2), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
    }
    # LeRobot fails to read its own HEVC where a group of pictures is open.
    closed = {"x265-params": "open-gop=0"} if codec == "hevc" else {}
    settings = {"vcodec": codec, "g": 2 if "av1" in codec else 12, "extra_options": closed}
    encoder = None if kind == "image" else RGBEncoderConfig(**settings)
    # So small that the files roll over.
    sizes = {"video_files_size_in_mb": 0.0007 * steps, "data_files_size_in_mb": 0.012}
    dataset = LeRobotDataset.create(
        "local/test", FPS, features, folder, rgb_encoder=encoder, **sizes
    )
    rng = np.random.default_rng(0)
    for episode in range(4):
        for step in range(steps + episode % 3):
            blocks = {x: rng.integers(256, size=(2, 2, 3), dtype=np.uint8) for x in CAMERAS}
            frame = {x: blocks[x].repeat(32, 0).repeat(32, 1) for x in CAMERAS}
            frame |= {
                x: rng.random(y["shape"], np.float32)
                for x, y in features.items()
                if x not in CAMERAS
            }
            dataset.add_frame({**frame, "task": f"task {(episode + step // 2) % 3}"})
        dataset.save_episode()
    dataset.finalize()


def save_batch(folder):
    deltas = {x: [-1 / FPS, 0] for x in (*CAMERAS, "observation.state", "observation.grid")}
    deltas["action"] = [step / FPS for step in range(-1, 4)]
    dataset = LeRobotDataset(
        "local/test", folder, delta_timestamps=deltas, video_backend="torchcodec", return_uint8=True
    )
    [batch] = torch.utils.data.DataLoader(dataset, len(dataset))
    np.savez_compressed(folder / "batch.npz", **{key: np.asarray(x) for key, x in batch.items()})


if __name__ == "__main__":
    for codec in sys.argv[3:]:
        write(folder := Path(sys.argv[1]) / codec, int(sys.argv[2]), codec)
        save_batch(folder)
