"""RL Unplugged's Atari and DMLab episodes: a record each, with a PNG for each observation.

Every row is a step, and a last discount of 0 terminates. The final observation isn't stored.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from rwrl_data.core.episode import Episode, raw_episode
from rwrl_data.files.bad_content import wrap_errors
from rwrl_data.files.frames.pictures import BgrPictures, Pictures
from rwrl_data.files.frames.track import UINT8
from rwrl_data.files.tfrecord.example import Feature
from rwrl_data.files.tfrecord.pictures import frames_in
from rwrl_data.formats.request import Request
from rwrl_data.formats.rwrl.manifest import MANIFEST
from rwrl_data.formats.rwrl.reading import keys_without_manifest
from rwrl_data.formats.sharded.reader import ShardedReader, first_features
from rwrl_data.formats.sharded.record_index import Shard
from rwrl_data.store.catalog import Entry, RawEpisode
from rwrl_data.store.layout import DISCOUNT, REWARD
from rwrl_data.support import nests
from rwrl_data.support.arrays import text_array
from rwrl_data.support.errors import DataError, counted, record_place
from rwrl_data.support.nests import Path


class _PixelEpisodes(ShardedReader):
    """A format says where each feature of the steps goes. Any other goes to the episode's info.

    Attributes:
        camera: the feature with the pictures.
        track: how those are decoded.
    """

    looks_like, default_images = "TFRecord shards", "encoded"
    paths: ClassVar[Mapping[str, Path]]
    camera: ClassVar[str]
    channels: ClassVar[int]
    track: ClassVar[type[Pictures]] = Pictures

    @classmethod
    def claims(cls, request: Request) -> bool:
        return {cls.camera, "actions", "discounts"} <= set(keys_without_manifest(request))

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.metadata, self.sidecars = {}, [self.files[0].parent / MANIFEST]
        self.shards = [Shard(file, file.size()) for file in self.files]
        name, number, features = first_features(request)
        with wrap_errors(record_place(name, number)):
            self.layout = self._episode(features).layout()

    def episode(self, features: Mapping[str, Feature], entry: Entry | None) -> RawEpisode:
        with wrap_errors("it is no episode", DataError):
            episode = self._episode(features)
        if difference := self.layout.difference(episode.layout()):
            raise DataError(f"{difference}, unlike in the first episode.")
        return raw_episode(episode)

    def _episode(self, features: Mapping[str, Feature]) -> Episode:
        rows, leaves = len(features.get("actions", ())), dict[Path, Any]()
        for key, path in self.paths.items():
            values = features.get(key)
            if key == self.camera and rows:
                shape = (None, None, self.channels)
                leaves[path] = frames_in(features, key, rows, shape, UINT8, self.track)
            elif isinstance(values, np.ndarray) and rows and len(values) and not len(values) % rows:
                leaves[path] = values if len(values) == rows else values.reshape(rows, -1)
            elif values is not None or path[0] != "extras":
                raise DataError(f"{key!r} lacks a value for each of {counted(rows, 'action')}.")
        others = {key: x for key, x in features.items() if key not in self.paths}
        arrays = {k: text_array(x) if isinstance(x, list) else x for k, x in others.items()}
        info: dict[str, Any] = {key: x.item() if len(x) == 1 else x for key, x in arrays.items()}
        return Episode(
            **nests.unflatten(leaves.items()),
            info=info,
            first_step=info.get("start_idx", 0),
            has_final_observation=False,
        )


class Atari(_PixelEpisodes):
    name, title, camera, channels = "rl_unplugged_atari", "RL Unplugged Atari", "observations", 1
    paths: ClassVar[Mapping[str, Path]] = {
        "observations": ("observation",),
        "actions": ("action",),
        "clipped_rewards": REWARD,
        "discounts": DISCOUNT,
        "unclipped_rewards": ("extras", "unclipped_reward"),
    }

    @classmethod
    def claims(cls, request: Request) -> bool:
        if {"o_t", "o_tp1"} <= set(keys_without_manifest(request)):
            raise DataError(
                f"{request.name} holds RL Unplugged's Atari transitions (o_t, o_tp1), which are "
                "shuffled, and can't be joined into episodes. Read the same game and run from "
                "atari_episodes_ordered/ instead."
            )
        return super().claims(request)


class DmLab(_PixelEpisodes):
    name, title = "rl_unplugged_dmlab", "RL Unplugged DMLab"
    camera, channels, track = "observations_pixels", 3, BgrPictures
    paths: ClassVar[Mapping[str, Path]] = {
        "observations_pixels": ("observation", "pixels"),
        "observations_action": ("observation", "last_action"),
        "observations_reward": ("observation", "last_reward"),
        "actions": ("action",),
        "rewards": REWARD,
        "discounts": DISCOUNT,
        "discounted_rewards": ("extras", "discounted_reward"),
    }
