"""The observations and actions that a normalizer is fitted to, from any kind of data."""

import abc
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes, episode_store
from rwrl_data.core.statistics import CHUNK_VALUES, RunningStatistics
from rwrl_data.datasets.dataset import Dataset, reader_of, reopened
from rwrl_data.formats.reader import Reader
from rwrl_data.store.layout import Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import warn
from rwrl_data.support.workers import Workers, is_here
from rwrl_data.transforms.pieces import Pieces, add_piece
from rwrl_data.transforms.scaling import FIELDS
from rwrl_data.transforms.transform import SampleSpec


class Measured(abc.ABC):
    """`leaves` are those of one step's observation and action."""

    leaves: Sequence[Leaf]

    @staticmethod
    def of(source: Any, workers: Workers) -> "Measured":
        if isinstance(source, Episodes):
            return _Held(source)
        if isinstance(source, str | os.PathLike | Dataset):
            return _Stored(source, workers)
        if hasattr(source, "_all_samples"):  # A view, which this layer can't import.
            if not is_here(workers):
                warn("This process measures a view alone. workers= is for a path or a Dataset.")
            return _Samples(source)
        raise TypeError(
            "A normalizer is fitted to Episodes, a path, a Dataset, a view, or a list of those; "
            f"not to a {type(source).__name__}. For a buffer, pass rd.transitions(buffer), and for "
            "single episodes, rd.Episodes.from_episodes(episodes)."
        )

    @abc.abstractmethod
    def measure(self, found: Mapping[Leaf, RunningStatistics]) -> None:
        """Adds all rows of these leaves, piece by piece. It decodes no other image."""

    def num_values(self, leaves: Sequence[Leaf]) -> int:
        """How many values these leaves have; 0 if only reading them tells."""
        return 0


class _Held(Measured):
    """`Episodes` are one piece, whose sums can't be split without changing their last bits."""

    def __init__(self, episodes: Episodes) -> None:
        self._store = episode_store(episodes)
        self.leaves = [leaf for field in FIELDS for leaf in episodes.layout.under(field)]

    def measure(self, found: Mapping[Leaf, RunningStatistics]) -> None:
        add_piece(self._store, found)

    def num_values(self, leaves: Sequence[Leaf]) -> int:
        rows = self._store.catalog.row_counts
        return sum(int(rows(leaf.per_observation).sum()) * leaf.width for leaf in leaves)


class _Stored(Measured):
    def __init__(self, source: Any, workers: Workers) -> None:
        reader = reader_of(source, images=None if isinstance(source, Dataset) else "encoded")
        self.leaves = [leaf for field in FIELDS for leaf in reader.layout.under(field)]
        # The sums' last bits depend on the pieces, which so must not depend on what is read.
        row_bytes = reader.layout.decoded_row_bytes
        self._pieces_of = functools.cache(
            lambda leaves: Pieces(_narrowed(reader, leaves), row_bytes, workers)
        )

    def measure(self, found: Mapping[Leaf, RunningStatistics]) -> None:
        self._pieces_of(tuple(found)).measure(found)

    def num_values(self, leaves: Sequence[Leaf]) -> int:
        return sum(self._pieces_of(tuple(leaves)).num_rows(leaf) * leaf.width for leaf in leaves)


def _narrowed(reader: Reader, wanted: Sequence[Leaf]) -> Reader:
    """The same episodes, without reading the images that aren't wanted."""
    options, observed = reader.request.options, reader.layout.under("observation")
    unwanted = [x for x in observed if len(x.shape) >= 2 and x not in wanted]
    # Where episodes may be left out, other options could change which.
    may_differ = options.skip_damaged or options.allow_missing
    if options.cache or may_differ or not set(unwanted) & set(reader.layout.packed):
        return reader
    if options.image_size is not None or len(observed) == 1:
        return reopened(reader, images="encoded")
    kept = [x for x in observed if x in wanted] or [min(observed, key=lambda x: x.nbytes)]
    return reopened(reader, images="encoded", keys=[nests.path_name(x.path[1:]) for x in kept])


class _Samples(Measured):
    """A view's samples. Each step of a window or a chunk counts, unless it is padding."""

    def __init__(self, view: Any) -> None:
        self._view = view
        self._spec: SampleSpec | None = view._sample_spec
        if (first := next(view._all_samples(1, needs_images=False), None)) is None:
            raise ValueError(f"There is nothing to take a mean of: {view!r} is empty.")
        self._sample_values = sum(int(np.prod(x.shape)) for x in nests.leaves_in(first))
        self.leaves = list(self._steps_in(first))

    def measure(self, found: Mapping[Leaf, RunningStatistics]) -> None:
        needs_images = any(len(x.shape) >= 2 and x.path[0] == "observation" for x in found)
        for batch in self._view._all_samples(
            64 * CHUNK_VALUES // self._sample_values + 1, needs_images
        ):
            # By path, since `rd.scaled` gives images another dtype only if they are needed.
            steps = {leaf.path: x for leaf, x in self._steps_in(batch).items()}
            for leaf, running in found.items():
                values, index, mask = steps[leaf.path]
                values = np.asarray(values)[index]
                rows = (values if mask is None else values[mask]).reshape(-1, *leaf.shape)
                chunks = rows.size // CHUNK_VALUES + 1
                running.add_piece(functools.partial(np.array_split, rows, chunks))

    def _steps_in(self, batch: Any) -> dict[Leaf, tuple[Any, Any, Array | None]]:
        """For each leaf: its array, the index that gives one step of it, and the padding's mask."""
        fields = batch._asdict() if hasattr(batch, "_asdict") else batch
        if not isinstance(fields, Mapping) or not fields.keys() & set(FIELDS):
            raise TypeError(
                f"The samples of {self._view!r} have no 'observation' and no 'action'. Fit the "
                "normalizer before the map that renames them."
            )
        if "start_of_episode" in fields:
            raise TypeError(
                "Sequences have zeros for the action in an episode's last row, which would count "
                "as data. Fit the normalizer to the episodes, or to rd.transitions(buffer)."
            )
        spec, found = self._spec, dict[Leaf, tuple[Any, Any, Array | None]]()
        histories = {x.path: (spec.history, *x.shape) for x in spec.leaves} if spec else {}
        for path, values in nests.flatten({x: fields[x] for x in FIELDS if x in fields}).items():
            is_observed, mask = path[0] == "observation", fields.get("mask")
            has_steps = not is_observed or "reward" in fields  # A chunk has one observation.
            if mask is not None and mask.ndim > 2:
                raise ValueError(
                    f"The mask of {self._view!r} also marks padded dimensions, which would count "
                    "as data. Fit a normalizer to each robot before its actions are padded."
                )
            mask = (
                mask if has_steps and mask is not None and values.shape[:2] == mask.shape else None
            )
            shape, index = values.shape[1 if mask is None else 2 :], np.s_[...]
            if is_observed and spec and spec.flat and not spec.is_mapped:
                # The newest step of a history is at the end of the vector.
                start = shape[0] - sum(leaf.width for leaf in spec.leaves)
                for leaf in spec.leaves:
                    own = Leaf(leaf.path, leaf.shape, values.dtype, True)
                    found[own] = values, np.s_[..., start : start + leaf.width], mask
                    start += leaf.width
                continue
            if shape == histories.get(path):  # Unless a map has changed the leaf.
                shape, index = shape[1:], (..., -1, *[slice(None)] * len(shape[1:]))  # type: ignore[assignment]
            found[Leaf(path, shape, values.dtype, is_observed)] = values, index, mask
        return found
