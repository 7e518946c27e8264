"""RL Unplugged's Control Suite and Locomotion episodes.

They are RWRL records but for three things: '/' separates levels, some features are single values
or camera frames, and row t holds the action that is *taken at* observation t.

The sequence sets beside them have the same keys, but overlapping pieces that are aligned otherwise.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.files.tfrecord.example import Feature
from rwrl_data.formats.ending_keys import may_bear_on_endings
from rwrl_data.formats.request import Request
from rwrl_data.formats.rwrl.manifest import MANIFEST
from rwrl_data.formats.rwrl.reading import keys_without_manifest
from rwrl_data.formats.rwrl.record import FIRST, LAST, RecordCodec, count_rows
from rwrl_data.formats.sharded.reader import ShardedReader, first_features
from rwrl_data.formats.sharded.record_index import Shard
from rwrl_data.store.catalog import Entry, RawEpisode
from rwrl_data.store.layout import Layout, Leaf
from rwrl_data.support.arrays import text_array
from rwrl_data.support.errors import DataError, in_record
from rwrl_data.support.nests import DELIMITER

_FRAME = (64, 64, 3)
_STEP_FIELDS = ("observation", "action", "reward", "discount", "step_type")


class RlUnplugged(ShardedReader):
    name, title = "rl_unplugged", "RL Unplugged"
    looks_like = "TFRecord shards"

    @classmethod
    def claims(cls, request: Request) -> bool:
        return any(key.startswith("observation/") for key in keys_without_manifest(request))

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.metadata, self.sidecars = {}, [self.files[0].parent / MANIFEST]
        self.shards = [Shard(file, file.size()) for file in self.files]
        name, number, features = first_features(request)
        with in_record(name, number):
            steps, _ = _split(features)
            cameras = [key for key, values in steps.items() if isinstance(values, list)]
            numbers = RecordCodec.inferred({k: x for k, x in steps.items() if k not in cameras})
        frames = [
            Leaf(tuple(key.split(DELIMITER)), _FRAME, np.dtype(np.uint8), True) for key in cameras
        ]
        self.layout = Layout([*numbers.layout.leaves, *frames])
        self._codec = RecordCodec(self.layout, numbers.keys)

    def episode(self, features: Mapping[str, Feature], entry: Entry | None) -> RawEpisode:
        steps, info = _split(features)
        leaves, found = self._codec.decode(steps, None)
        for path in leaves:
            if path[0] == "extras" and may_bear_on_endings(key := "/".join(path[1:])):
                self.request.warn(
                    f"{self.request.name}: {key!r} may tell endings or discounts, but only "
                    "'step_type' and 'discount' decide them. It is kept among the extras, so that "
                    "episodes.map can apply it."
                )
        return leaves, found._replace(info=info)


def _split(features: Mapping[str, Feature]) -> tuple[dict[str, Feature], dict[str, Any]]:
    """The features of steps as an RWRL record would hold them, and the episode's single values."""
    rows, steps, info = count_rows(features), {}, {}
    _refuse_pieces(features)
    for key, values in features.items():
        field = key.split("/")[0]
        if field not in _STEP_FIELDS and len(values) == 1:
            info[key] = (text_array(values) if isinstance(values, list) else values).item()
        elif isinstance(values, list) and values and field != "observation":
            raise DataError(f"{key!r} is a list of bytes, but no camera of the observation.")
        elif any(values) if isinstance(values, list) else len(values):  # Some are empty.
            if field == "action" and not isinstance(values, list):
                values = np.roll(values, len(values) // rows)
            steps[key.replace("/", DELIMITER)] = values
    return steps, info


def _refuse_pieces(features: Mapping[str, Feature]) -> None:
    """No action has led to an episode's row 0, so its reward and discount are placeholders."""
    reward, discount, step_type = (
        features.get(key, []) for key in ("reward", "discount", "step_type")
    )
    if not all(isinstance(x, np.ndarray) and len(x) for x in (reward, discount)):
        return  # Decoding says what is missing.
    is_whole = len(step_type) > 0 and (step_type[0], step_type[-1]) == (FIRST, LAST)
    if not (np.isnan(reward[0]) or (is_whole and reward[0] == discount[0] == 0)):
        raise DataError(
            "row 0 has a reward, not NaN, so this is a piece from one of RL Unplugged's sequence "
            "sets (dm_control_suite/TASK, dm_locomotion/TASK/seq2 or seq40). Their pieces overlap, "
            "and can't be joined into episodes. Read dm_control_suite_episodes/TASK or "
            "dm_locomotion_episodes/TASK instead."
        )
