"""RLDS folders of TensorFlow Datasets.

Row t holds observation t, the action taken there, and the reward and discount that follow. So an
episode of N rows has N - 1 steps.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rwrl_data.core.episode import Episode
from rwrl_data.formats.decoded import DecodedReader, OnFault, wrap_errors
from rwrl_data.formats.files import Location, listing
from rwrl_data.formats.request import Request
from rwrl_data.formats.rlds.features import FEATURES, INFO, describe
from rwrl_data.formats.tfrecord.records import RecordFile
from rwrl_data.formats.tfrecord.shard_names import lacking
from rwrl_data.store.catalog import Ending
from rwrl_data.support import nests
from rwrl_data.support.errors import DataError, counted, record_place, unknown_name

_VERSION = re.compile(r"\d+\.\d+\.\d+")


def _version_folder(given: Location) -> Location | None:
    """If `given` is a dataset's version folder, that folder's parent, or one of its files."""
    if ".tfrecord-" in given.name or given.name in (INFO, FEATURES):
        return given.parent if _is_described(given.parent) and given.exists() else None
    if _is_described(given):
        return given
    if not (given.exists() and given.is_folder()):
        return None
    versions = [x for x in given.children() if _VERSION.fullmatch(x.name) and _is_described(x)]
    if len(versions) > 1:
        raise DataError(f"{given} holds several versions: {listing(versions)}. Name one of them.")
    return versions[0] if versions else None


def _is_described(folder: Location) -> bool:
    return (folder / INFO).exists()


class Rlds(DecodedReader):
    name, title, boundaries = "rlds", "RLDS", "one a record"
    takes = frozenset({"split"})

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.arrays is None and _version_folder(request.single) is not None

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        if (folder := _version_folder(request.single)) is None:
            raise DataError(f"{request.name} is no RLDS dataset: it lacks {INFO}.")
        split, allow_missing = request.options.split, request.options.allow_missing
        only = request.single if ".tfrecord-" in request.single.name else None
        if not (folder / FEATURES).exists():
            raise DataError(f"{folder} has {INFO} but lacks {FEATURES}, which gives the fields.")
        facts, splits, self._decoder = describe(folder)
        if only and split is None:
            split = next((name for name in splits if only.name in splits[name]), None)
        split = _choose_split(folder, list(splits), split)
        self._counts = {folder / name: count for name, count in splits[split].items()}
        if only and only not in self._counts:
            raise DataError(f"{only} is not a shard of the split {split!r} in {INFO}.")
        self.files = [only] if only else _present(folder, list(self._counts), allow_missing)
        self.num_episodes = sum(self._counts[file] for file in self.files)
        self.metadata = {"rlds": {**facts, "split": split}}
        # This builder moves row 0's placeholder discount of 0 to the last row and derives
        # is_terminal from it, which marks every time limit as a termination.
        self._trusts_terminal = facts["name"] != "rlu_rwrl"
        self.layout = self.first_layout(folder)

    def encoded(self, on_fault: OnFault) -> Iterator[tuple[str, bytes]]:
        for location in self.files:
            with RecordFile(location) as file:
                for record in file.records(on_fault):
                    yield record_place(file.name, file.number - 1), record
            if not file.is_broken and file.number != self._counts[location]:
                on_fault(
                    DataError(
                        f"{location} holds {counted(file.number, 'episode')}, but {INFO} gives it "
                        f"{self._counts[location]:,}. Fetch it again."
                    )
                )

    def decode(self, stored: bytes) -> Episode:
        parsed = self._decoder.parse(stored)
        steps, info = self._decoder.steps(parsed), self._decoder.episode_fields(parsed)
        if not self._trusts_terminal:
            steps.pop("is_terminal", None)
        return _episode(steps, info)

    def tolerated_faults(self) -> Iterator[str]:
        # Faults proper are reported by reading.
        for place, record in self.encoded(lambda _: None):
            with contextlib.suppress(DataError), wrap_errors(place):
                steps = self._decoder.parse(record)["steps"]
                inner = {"is_first": (1, None), "is_last": (0, -1)}
                for key, (start, stop) in inner.items():
                    if len(rows := np.flatnonzero(np.ravel(steps.get(key, ()))[start:stop])):
                        row = rows[0] + start
                        yield f"{place}: {key!r} is set inside the episode, in row {row}."


def _choose_split(folder: Location, names: list[str], split: str | None) -> str:
    if split is not None:
        if split not in names:
            raise unknown_name(f"split of {folder}:", split, names)
        return split
    if len(names) == 1:
        return names[0]
    if "train" in names:
        return "train"
    if not names:
        raise DataError(f"{folder / INFO} lists no split.")
    raise DataError(f"{folder} holds several splits: {', '.join(names)}. Pick one by split=.")


def _present(folder: Location, files: list[Location], allow_missing: bool) -> list[Location]:
    there = {
        x for parent in {f.parent for f in files} if parent.exists() for x in parent.children()
    }
    missing = [file for file in files if file not in there]
    if missing and (not allow_missing or len(missing) == len(files)):
        raise lacking(folder, missing, len(files))
    return [file for file in files if file in there]


def _episode(steps: Mapping[str, Any], info: dict[str, Any]) -> Episode:
    extras = dict(steps)
    observation, action = extras.pop("observation"), extras.pop("action")
    rows = len(next(iter(nests.flatten(steps).values())))

    def scalars(key: str, default: float, dtype: type) -> Any:
        column = extras.pop(key, np.full(rows, default))
        if isinstance(column, dict) or column.size != rows:
            raise DataError(f"{key!r} must hold one number in each row.")
        return column.reshape(rows).astype(dtype)

    reward, discount = scalars("reward", 0, np.float32), scalars("discount", 1, np.float32)[:-1]
    is_first, is_last = scalars("is_first", True, bool), scalars("is_last", False, bool)
    discount[scalars("is_terminal", False, bool)[1:]] = 0
    # By RLDS no reward follows the last observation, yet some sets mark success there.
    if reward[-1] != 0 and not np.isnan(reward[-1]):
        key = "final_reward"
        while key in info:
            key += "_"
        info[key] = float(reward[-1])
    ending = Ending.TRUNCATED if is_last[-1] else Ending.UNFINISHED
    return Episode(
        observation,
        nests.map_leaves(lambda leaf: leaf[:-1], action),
        reward[:-1],
        discount,
        extras=extras,
        info=info,
        ending=Ending.TERMINATED if discount[-1] == 0 else ending,
        first_step=0 if is_first[0] else 1,
    )
