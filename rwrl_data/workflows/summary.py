"""What a dataset holds, found in one pass and in bounded memory."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.core.episodes import episode_store
from rwrl_data.core.instructions import instructions_of
from rwrl_data.core.statistics import statistics
from rwrl_data.files.frames.raw import RAW
from rwrl_data.formats.passes.parts import PartSize, cut_by_size
from rwrl_data.formats.passes.running import Pass
from rwrl_data.formats.reader import Reader
from rwrl_data.store.catalog import Ending
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Layout, Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.json_values import to_json
from rwrl_data.support.workers import Workers
from rwrl_data.workflows.report.distributions import TextCounts

_PART_SIZE = PartSize(least=32 * 2**20, decodes=False)


@dataclasses.dataclass
class CameraSizes:
    """An image leaf, over all episodes."""

    codecs: dict[str, None] = dataclasses.field(default_factory=dict)
    stored_bytes: int = 0
    decoded_bytes: int = 0

    @property
    def codec(self) -> str:
        return ", ".join(self.codecs)

    def add(self, store: EpisodeStore, leaf: Leaf) -> None:
        size = int(store.catalog.row_counts(per_observation=True).sum()) * leaf.nbytes
        self.decoded_bytes += size
        if leaf.path not in store.layout.encoded:
            self.codecs[RAW], self.stored_bytes = None, self.stored_bytes + size
        for frames in store.catalog.frames.get(leaf.path, ()):
            self.codecs[frames.track.codec] = None
            self.stored_bytes += frames.stored_bytes

    def include(self, other: "CameraSizes") -> None:
        self.codecs |= other.codecs
        self.stored_bytes += other.stored_bytes
        self.decoded_bytes += other.decoded_bytes


@dataclasses.dataclass(frozen=True)
class Summary:
    """The arrays have one item for each episode."""

    format: str
    boundaries: str
    warnings: list[str]
    shards: int
    bytes: int
    layout: Layout
    metadata: Mapping[str, Any]
    cameras: Mapping[str, CameraSizes]
    splits: Mapping[str, int | None]
    tasks: TextCounts  # Counts the episodes that have each.
    transitions: int
    lengths: Array
    returns: Array
    endings: Array

    @property
    def ending_counts(self) -> dict[str, int]:
        return {ending.value: int((self.endings == ending.value).sum()) for ending in Ending}

    def as_json(self) -> dict[str, Any]:
        leaves = (
            (x.path, {"shape": list(x.shape), "dtype": "text" if x.dtype == TEXT else x.dtype.name})
            for x in self.layout.leaves
        )
        return {
            "format": self.format,
            "boundaries": self.boundaries,
            "warnings": self.warnings,
            "shards": self.shards,
            "bytes": self.bytes,
            "episodes": len(self.lengths),
            "transitions": self.transitions,
            "endings": self.ending_counts,
            "lengths": _finite(statistics(self.lengths)),
            "returns": _finite(statistics(self.returns)),
            "spec": nests.unflatten(leaves),
            "cameras": {
                name: {
                    "codec": x.codec,
                    "stored_bytes": x.stored_bytes,
                    "decoded_bytes": x.decoded_bytes,
                }
                for name, x in self.cameras.items()
            },
            "splits": dict(self.splits),
            "tasks": dict(self.tasks.counts.most_common()),
            "metadata": to_json(self.metadata, "metadata"),
        }


class _PartSummary(NamedTuple):
    pieces: list[tuple[int, Array, Array, Array]]  # Transitions, lengths, returns and endings.
    cameras: dict[Leaf, CameraSizes]
    tasks: collections.Counter[str]


def _summarize_part(part: Reader, _: int) -> _PartSummary:
    cameras = {leaf: CameraSizes() for leaf in part.layout.under("observation") if leaf.is_image}
    pieces, tasks = [], collections.Counter[str]()
    for piece in part.pieces():
        pieces.append((piece.num_transitions, piece.lengths, piece.returns(), piece.endings))
        for leaf, camera in cameras.items():
            camera.add(episode_store(piece), leaf)
        for episode in map(episode_store(piece).episode, range(len(piece))):
            tasks.update(filter(None, dict.fromkeys(instructions_of(episode).tolist())))
    return _PartSummary(pieces, cameras, tasks)


def summarize(dataset: Reader, workers: Workers = None) -> Summary:
    pieces, cameras, tasks = (
        [],
        collections.defaultdict[Leaf, CameraSizes](CameraSizes),
        TextCounts(),
    )
    job = Pass[_PartSummary](dataset, cut_by_size(dataset, _PART_SIZE), workers, "Reading")
    for part in job.results(_summarize_part):
        pieces += part.pieces
        tasks.include(part.tasks)
        for leaf, camera in part.cameras.items():
            cameras[leaf].include(camera)
    transitions, *columns = zip(*pieces, strict=True)
    return Summary(
        dataset.title,
        dataset.boundaries,
        list(dataset.request.warnings),
        len(dataset.files),
        sum(file.size() for file in dataset.files),
        dataset.layout,
        dataset.metadata,
        {nests.path_name(leaf.path[1:]) or leaf.name: x for leaf, x in cameras.items()},
        dataset.splits,
        tasks,
        sum(transitions),
        *map(np.concatenate, columns),
    )


def _finite(figures: dict[str, float]) -> dict[str, float | None]:
    return {name: value if np.isfinite(value) else None for name, value in figures.items()}
