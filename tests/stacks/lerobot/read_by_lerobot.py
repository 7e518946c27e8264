"""Has LeRobot open the dataset in FOLDER, and saves what it gives. Its environment runs this."""

import os
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import torch
from lerobot.datasets.dataset_tools import delete_episodes
from lerobot.datasets.lerobot_dataset import LeRobotDataset

folder = Path(sys.argv[1])
dataset = LeRobotDataset("local/test", folder, video_backend="torchcodec", return_uint8=True)
[batch] = torch.utils.data.DataLoader(dataset, len(dataset))
# Its tools merge the statistics of the episodes.
fewer = delete_episodes(dataset, [0], folder.with_name("fewer"), "local/fewer")
means = {"mean": dataset.meta.stats["action"]["mean"], "fewer": fewer.meta.stats["action"]["mean"]}
np.savez(folder.with_name("batch.npz"), **{key: np.asarray(x) for key, x in batch.items()}, **means)
