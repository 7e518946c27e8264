"""Episodes in memory."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from rwrl_data.core import flat_arrays, nests
from rwrl_data.core.arguments import fraction, whole_number
from rwrl_data.core.arrays import Array, checked_indices, ranges, read_only
from rwrl_data.core.catalog import ENDINGS, UNFINISHED, Catalog
from rwrl_data.core.display import episodes_html
from rwrl_data.core.episode import Episode
from rwrl_data.core.errors import counted
from rwrl_data.core.fingerprint import fingerprint
from rwrl_data.core.joining import joined
from rwrl_data.core.json_values import agreed
from rwrl_data.core.layout import REWARD, Layout, Leaf, Spec
from rwrl_data.core.nests import Nest, Path
from rwrl_data.core.packing import packed
from rwrl_data.core.replacing import replacements
from rwrl_data.core.returns import episode_returns, sums_by_row
from rwrl_data.core.source import Places, Source
from rwrl_data.core.splitting import validation_mask
from rwrl_data.core.statistics import Moments, moments, of_complete


class Episodes(Source):
    """A read-only sequence of episodes with one spec. Make it with `from_episodes` or `rd.load`.

    An integer picks an `Episode`; a slice, a mask or an array of integers picks `Episodes`.
    `metadata` holds facts about the whole set, and is saved with it.
    """

    def __init__(
        self,
        layout: Layout,
        blocks: Sequence[Array],
        catalog: Catalog,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.layout = layout
        self.blocks = tuple(read_only(block) for block in blocks)
        self.catalog = catalog
        self.metadata = dict(metadata or {})
        self._returns_by_row: tuple[float, Array] | None = None

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Episode], *, metadata: Mapping[str, Any] | None = None
    ) -> "Episodes":
        """Copies episodes, which must agree in their leaves' names, shapes and dtypes."""
        return cls(*packed(episodes), metadata)

    @classmethod
    def from_arrays(
        cls,
        observation: Nest,
        action: Nest,
        reward: Any,
        next_observation: Nest,
        absorbing: Any,
        last: Any,
        *,
        extras: Mapping[str, Nest] | flat_arrays.Infos | None = None,
        next_extras: Mapping[str, Nest] | None = None,
        info: flat_arrays.Infos | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> "Episodes":
        """Copies arrays or nests with one row for each transition, in time order.

        An episode terminates at `absorbing` and is truncated at `last` alone. It is unfinished at
        the final row, and where a row's next values aren't the next row's own.

        Args:
            extras: a dict of further fields, or a list with an info dict for each row.
            next_extras: for extras that go with observations, their values after each step.
            info: a dict for each episode.
            metadata: facts about the whole set, such as "gamma" and "horizon".
        """
        rows = observation, action, reward, next_observation, absorbing, last
        return cls(*flat_arrays.pack(*rows, extras, next_extras, info), metadata)

    def to_arrays(self) -> dict[str, Nest]:
        """The transitions as new arrays, under the names of `from_arrays`' arguments.

        `last` marks every episode's final row, except that of an unfinished one at the very end.
        """
        return flat_arrays.unpack(self)

    def __len__(self) -> int:
        return len(self.catalog)

    def __iter__(self) -> Iterator[Episode]:
        return map(self._episode, range(len(self)))

    def __repr__(self) -> str:
        sizes = f"{counted(len(self), 'episode')}, {counted(self.num_transitions, 'transition')}"
        leaves = "".join(f"\n  {leaf.name}: {leaf.describe()}" for leaf in self.layout.leaves)
        return f"Episodes({sizes}){leaves}"

    def _repr_html_(self) -> str:
        return episodes_html(self)

    @overload
    def __getitem__(self, key: int | np.integer[Any]) -> Episode: ...
    @overload
    def __getitem__(self, key: slice | Sequence[int] | Array) -> "Episodes": ...
    def __getitem__(self, key: Any) -> "Episode | Episodes":
        indices = checked_indices(key, len(self), "episodes")
        if indices.ndim == 0:
            return self._episode(int(indices))
        if indices.ndim > 1:
            raise IndexError(f"Episodes have one axis; the indices have the shape {indices.shape}.")
        bounds = self.catalog.row_offsets
        rows: slice | Array
        if isinstance(key, slice) and key.step in (None, 1) and len(indices):
            rows = slice(bounds[indices[0]], bounds[indices[-1] + 1])
        else:
            rows = ranges(bounds[indices], self.lengths[indices] + 1)
        blocks = [block[rows] for block in self.blocks]
        return Episodes(self.layout, blocks, self.catalog.take(indices), self.metadata)

    def __add__(self, other: "Episodes") -> "Episodes":
        """Both sets in a row, with the metadata on which they don't disagree.

        An extra that only one has is zero in the other, and gets a mask named KEY_present.
        """
        if not isinstance(other, Episodes):
            return NotImplemented
        return Episodes(*joined(self, other), agreed([self.metadata, other.metadata]))

    @property
    def spec(self) -> Spec:
        """The shapes and dtypes of one step."""
        return self.layout.spec()

    @property
    def lengths(self) -> Array:
        """Each episode's number of steps."""
        return self.catalog.lengths

    @property
    def endings(self) -> Array:
        """Each episode's ending: 'terminated', 'truncated' or 'unfinished'."""
        names: Array = np.array([ending.value for ending in ENDINGS])[self.catalog.endings]
        return names

    @property
    def complete(self) -> Array:
        """A mask of the episodes that have both their beginning and their end."""
        mask: Array = (self.catalog.first_steps == 0) & (self.catalog.endings != UNFINISHED)
        return mask

    @property
    def info(self) -> tuple[Mapping[str, Any], ...]:
        """Each episode's info."""
        return self.catalog.info

    @property
    def gamma(self) -> float | None:
        """`metadata["gamma"]`, or None. It is information: nothing uses it unless it is passed."""
        value = self.metadata.get("gamma")
        return None if value is None else fraction("The metadata's gamma", value)

    @property
    def horizon(self) -> int | None:
        """`metadata["horizon"]`, the most steps an episode may take; None if absent or infinite."""
        value = self.metadata.get("horizon")
        return None if value in (None, np.inf) else whole_number("The metadata's horizon", value)

    @property
    def initial_observations(self) -> Nest:
        """The first observation of each episode that has its beginning."""
        rows = self.catalog.row_offsets[:-1][self.catalog.first_steps == 0]
        leaves = self.layout.under("observation")
        return nests.unflatten((leaf.path[1:], self._leaf_rows[leaf][rows]) for leaf in leaves)

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)

    def returns(self, *, gamma: float = 1.0) -> Array:
        """Each episode's r[0] + γ·r[1] + γ²·r[2] + …, as float64."""
        return episode_returns(self._rewards, self.catalog.row_offsets, fraction("gamma", gamma))

    def statistics(self, *, gamma: float = 1.0) -> dict[str, Any]:
        """The `count` of complete episodes, and min, median, mean and max of their `returns` and
        `lengths`. Those two dicts are empty if no episode is complete."""
        return of_complete(self, gamma)

    def moments(self) -> Moments:
        """The `mean` and the standard deviation `std` of each dimension of each field."""
        return moments(self)

    def split(self, validation: float, *, seed: int | None = 0) -> tuple["Episodes", "Episodes"]:
        """(training, validation), with that share of whole episodes drawn for the second."""
        held_out = validation_mask(len(self), validation, seed)
        return self[~held_out], self[held_out]

    def replace(
        self,
        *,
        observation: Callable[[Nest], Nest] | None = None,
        action: Callable[[Nest], Nest] | None = None,
        reward: Callable[[Array], Array] | None = None,
    ) -> "Episodes":
        """A transformed copy.

        Each function is called once, with that field's rows of all episodes joined, and returns as
        many rows. It may change the nesting, the shapes and the dtypes.
        """
        functions = {"observation": observation, "action": action, "reward": reward}
        rebuilt = (self._episode(i, **x) for i, x in enumerate(replacements(self, functions)))
        return Episodes.from_episodes(rebuilt, metadata=self.metadata)

    def leaves_of(self, index: int) -> dict[Path, Array]:
        """What `self[index].leaves()` gives, without making the episode."""
        entry, start = self.catalog.entry(index), self.catalog.row_offsets[index]
        return {
            leaf.path: rows[
                start : start + entry.length + (leaf.per_observation & entry.has_final_observation)
            ]
            for leaf, rows in self._leaf_rows.items()
        }

    @property
    def num_transitions(self) -> int:
        return int(self.catalog.transition_offsets[-1])

    @property
    def transition_counts(self) -> Array:
        return self.catalog.transition_counts

    def rows_of(self, transitions: Array) -> Array:
        if self._common_length:
            # A division costs less than a look-up that misses the cache.
            rows: Array = transitions + transitions // self._common_length
        else:
            rows = transitions + self._row_shifts.take(self._episodes_of(transitions))
        return rows

    def places_of(self, transitions: Array) -> Places:
        catalog, episodes = self.catalog, self._episodes_of(transitions).astype(np.int64)
        before = transitions - catalog.transition_offsets[episodes]
        return Places(
            episode_index=episodes,
            timestep=catalog.first_steps[episodes] + before,
            transitions_before=before,
            transitions_left=catalog.transition_counts[episodes] - before,
            episode_ended=catalog.endings[episodes] != UNFINISHED,
        )

    def returns_to_go(self, transitions: Array, gamma: float) -> Array:
        return self.returns_by_row(gamma).take(self.rows_of(transitions))

    def returns_by_row(self, gamma: float) -> Array:
        """The return to go at every row. Those of the latest γ are kept."""
        cached = self._returns_by_row
        if cached is None or cached[0] != gamma:
            sums = sums_by_row(self._rewards, self.catalog.row_offsets, gamma)
            cached = self._returns_by_row = gamma, sums.astype(np.float32)
        return cached[1]

    @functools.cached_property
    def fingerprint(self) -> str:
        catalog = self.catalog
        columns = (catalog.lengths, catalog.endings, catalog.first_steps, self.transition_counts)
        leaves = [(leaf.path, leaf.describe()) for leaf in self.layout.leaves]
        return fingerprint(leaves, [*columns, *self.blocks])

    @functools.cached_property
    def _leaf_rows(self) -> dict[Leaf, Array]:
        return {leaf: self.layout.view(self.blocks, leaf) for leaf in self.layout.leaves}

    @functools.cached_property
    def _rewards(self) -> Array:
        return np.ascontiguousarray(self._leaf_rows[self.layout.under(*REWARD)[0]])

    @functools.cached_property
    def _common_length(self) -> int:
        """T if every episode has T steps and T transitions, and otherwise 0."""
        length = int(self.lengths.max(initial=0))
        return length if (self.transition_counts == length).all() else 0

    @functools.cached_property
    def _row_shifts(self) -> Array:
        shifts: Array = self.catalog.row_offsets - self.catalog.transition_offsets
        return shifts

    @functools.cached_property
    def _episode_by_transition(self) -> Array:
        numbers = np.arange(len(self), dtype=np.min_scalar_type(len(self)))
        return np.repeat(numbers, self.transition_counts)

    def _episodes_of(self, transitions: Array) -> Array:
        return self._episode_by_transition.take(transitions)

    def _episode(self, index: int, **replaced: Nest) -> Episode:
        entry = self.catalog.entry(index)
        return Episode(
            **{**nests.unflatten(self.leaves_of(index).items()), **replaced},
            info=entry.info,
            ending=entry.ending,
            first_step=entry.first_step,
            has_final_observation=entry.has_final_observation,
        )


def no_episodes(layout: Layout) -> Episodes:
    """An empty set with this spec."""
    return Episodes(layout, layout.allocate(0), Catalog.of([]))
