"""What a dataset holds, found in one pass and in bounded memory."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.core.episodes import episode_store
from rwrl_data.core.instructions import instructions_of
from rwrl_data.core.statistics import statistics
from rwrl_data.files.frames.raw import RAW
from rwrl_data.formats.reader import Reader
from rwrl_data.store.catalog import Ending
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Layout, Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.json_values import to_json
from rwrl_data.workflows.report.distributions import TextCounts


@dataclasses.dataclass
class CameraSizes:
    """An image leaf, over all episodes."""

    codecs: dict[str, None] = dataclasses.field(default_factory=dict)
    stored_bytes: int = 0
    decoded_bytes: int = 0

    @property
    def codec(self) -> str:
        return ", ".join(self.codecs)

    def include(self, store: EpisodeStore, leaf: Leaf) -> None:
        size = int(store.catalog.row_counts(per_observation=True).sum()) * leaf.nbytes
        self.decoded_bytes += size
        if leaf.path not in store.layout.encoded:
            self.codecs[RAW], self.stored_bytes = None, self.stored_bytes + size
        for frames in store.catalog.frames.get(leaf.path, ()):
            self.codecs[frames.track.codec] = None
            self.stored_bytes += frames.stored_bytes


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


def summarize(dataset: Reader) -> Summary:
    cameras = {leaf: CameraSizes() for leaf in dataset.layout.under("observation") if leaf.is_image}
    pieces, tasks = [], TextCounts()
    for piece in dataset.pieces():
        pieces.append((piece.num_transitions, piece.lengths, piece.returns(), piece.endings))
        for leaf, camera in cameras.items():
            camera.include(episode_store(piece), leaf)
        for episode in map(episode_store(piece).episode, range(len(piece))):
            tasks.count(filter(None, dict.fromkeys(instructions_of(episode).tolist())))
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
