"""What all parts of a LeRobot dataset that is being written share."""

from typing import NamedTuple

import numpy as np

from rwrl_data.formats.lerobot.description import EPISODE_FILES
from rwrl_data.formats.lerobot.features import BOOKKEEPING, Feature
from rwrl_data.store.layout import Leaf

# LeRobot's own defaults.
DATA_FILES = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_FILES = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
AV1 = {"g": 2, "crf": 30, "preset": 12}

OWN = {name: Feature(name, np.dtype(kind).name, (1,)) for name, kind in BOOKKEEPING.items()}
RENUMBERED = "episode_index", "index", "task_index"
# Series of files, by the prefix of their columns in meta/episodes. Each video is another.
DATA, EPISODES = "data", "meta/episodes"


class FileLimits(NamedTuple):
    files_a_chunk: int
    episodes_a_file: int  # Of meta/episodes.
    data_megabytes: int
    video_megabytes: int
    video_seconds: float


class Plan(NamedTuple):
    leaves: dict[Leaf, Feature]
    fps: float
    is_from_lerobot: bool
    limits: FileLimits

    @property
    def features(self) -> list[Feature]:
        return [*self.leaves.values(), *OWN.values()]

    @property
    def videos(self) -> dict[str, Feature]:
        return {f"videos/{x.name}": x for x in self.leaves.values() if x.dtype == "video"}

    def file_name(self, series: str, number: int) -> str:
        """Among a part's files. A camera's name might not suit."""
        return f"{[DATA, EPISODES, *self.videos].index(series)}-{number}"

    def place(self, series: str, number: int) -> dict[str, int]:
        """The columns of meta/episodes that name a file."""
        chunk, file = divmod(number, self.limits.files_a_chunk)
        return {f"{series}/chunk_index": chunk, f"{series}/file_index": file}

    def path(self, series: str, number: int) -> str:
        chunk, file = divmod(number, self.limits.files_a_chunk)
        if series == EPISODES:
            return EPISODE_FILES.format(chunk=chunk, file=file)
        template, camera = DATA_FILES if series == DATA else VIDEO_FILES, series.partition("/")[2]
        return template.format(video_key=camera, chunk_index=chunk, file_index=file)
