"""What a dataset holds, found in one pass and in bounded memory."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.core.statistics import statistics
from rwrl_data.formats.reader import Reader
from rwrl_data.store.catalog import Ending
from rwrl_data.store.layout import Layout
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.json_values import to_json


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
            "metadata": to_json(self.metadata, "metadata"),
        }


def summarize(dataset: Reader) -> Summary:
    pieces = [(p.num_transitions, p.lengths, p.returns(), p.endings) for p in dataset.pieces()]
    transitions, *columns = zip(*pieces, strict=True)
    return Summary(
        dataset.title,
        dataset.boundaries,
        list(dataset.request.warnings),
        len(dataset.files),
        sum(file.size() for file in dataset.files),
        dataset.layout,
        dataset.metadata,
        sum(transitions),
        *map(np.concatenate, columns),
    )


def _finite(figures: dict[str, float]) -> dict[str, float | None]:
    return {name: value if np.isfinite(value) else None for name, value in figures.items()}
