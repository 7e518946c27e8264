"""Episodes in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from rwrl_data.core import flat_arrays
from rwrl_data.core.concatenation import concatenate
from rwrl_data.core.display import episodes_html
from rwrl_data.core.episode import Episode, encoded_episode_of, episode_of, raw_episode
from rwrl_data.core.objectives import RewardWeights, checked_reward_weights
from rwrl_data.core.relabelling import relabel, replacements
from rwrl_data.core.samples import Transition
from rwrl_data.core.statistics import Moments, moments, statistics
from rwrl_data.store.catalog import ENDINGS, UNFINISHED, RawEpisode
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Layout, Names, Spec
from rwrl_data.store.packing import Packer
from rwrl_data.store.store import Source
from rwrl_data.support import nests
from rwrl_data.support.arguments import fraction, seed_or_drawn, whole_number
from rwrl_data.support.arrays import Array, checked_indices
from rwrl_data.support.errors import counted, printable, warn
from rwrl_data.support.json_values import merge_metadata
from rwrl_data.support.nests import Nest

# In the metadata, where the data no longer is what its environment gives.
CHANGED_OBSERVATIONS, CHANGED_REWARDS = "changed_observations", "changed_rewards"


class Episodes(Source):
    """A read-only sequence of episodes with one spec. Make it with `from_episodes` or `rd.load`.

    An integer picks an `Episode`; a slice, a mask or an array of integers picks `Episodes`.
    `a + b` has the episodes of both.

    Attributes:
        metadata: a dict of facts about the whole set, which is saved with it.

    Example:
        >>> episodes = rd.Episodes.example()
        >>> len(episodes), episodes.num_transitions, len(episodes[episodes.returns() > 10])
        (2, 8, 2)
    """

    _store: EpisodeStore

    def __init__(self, store: EpisodeStore, metadata: Mapping[str, Any] | None = None) -> None:
        self._store, self.metadata = store, dict(metadata or {})

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Episode], *, metadata: Mapping[str, Any] | None = None
    ) -> "Episodes":
        """Copies episodes into one set, holding one of them at a time.

        Args:
            episodes: at least one. They must agree in their leaves' names, shapes and dtypes.
            metadata: facts about the whole set, such as "gamma" and "horizon".

        Returns:
            The `Episodes`.

        Raises:
            TypeError: an item is no `Episode`.
            ValueError: there is none, or one differs from the first.

        Example:
            >>> episode = rd.Episode([0.0, 1.0, 2.0], [0, 1], [1, 2], [1, 1])
            >>> rd.Episodes.from_episodes([episode] * 3).lengths.tolist()
            [2, 2, 2]
        """
        layout, checked = checked_episodes(episodes)
        packer = Packer(layout)
        for leaves, entry in checked:
            packer.append(leaves, entry)
        return cls(packer.finish(), metadata)

    @classmethod
    def example(cls) -> "Episodes":
        """Two equal episodes of four steps, to try things on. The docstrings' examples use them.

        Returns:
            The `Episodes`. Each has the observations 0 to 4, and is truncated.

        Example:
            >>> episode = rd.Episodes.example()[0]
            >>> episode.action.tolist(), episode.reward.tolist()
            ([0, 1, 0, 1], [1.0, 2.0, 4.0, 8.0])
        """
        episode = Episode(np.arange(5.0), np.arange(4) % 2, 2.0 ** np.arange(4), np.ones(4))
        return cls.from_episodes([episode, episode])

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
        reward_weights: RewardWeights | None = None,
    ) -> "Episodes":
        """Copies arrays or nests with one row for each transition, in time order.

        An episode terminates at `absorbing` and is truncated at `last` alone. It is unfinished at
        the final row, and where a row's next values aren't the next row's own.

        Args:
            observation, action, next_observation: nests of [N, ...].
            reward: [N], or with `reward_weights` [N, K].
            absorbing: [N] flags of the steps that terminate their episode.
            last: [N] flags of the steps that end their episode in any way.
            extras: a dict of further fields, or a list with an info dict for each row.
            next_extras: for extras that go with observations, their values after each step.
            info: a dict for each episode.
            metadata: facts about the whole set, such as "gamma" and "horizon".
            reward_weights: K numbers. A vector reward becomes the extra `objectives`, and the
                reward is that extra's weighted sum.

        Returns:
            The `Episodes`.

        Raises:
            ValueError: the arrays differ in their rows, or a flag is neither 0 nor 1.

        Example:
            >>> x, flags = np.arange(4.0), [0, 1, 0, 0]
            >>> rd.Episodes.from_arrays(x, x, x, x + 1, flags, flags).endings.tolist()
            ['terminated', 'unfinished']
        """
        rows = observation, action, reward, next_observation, absorbing, last
        weights = checked_reward_weights(reward_weights)
        return cls(flat_arrays.pack(*rows, extras, next_extras, info, weights), metadata)

    @classmethod
    def concatenate(cls, sets: Iterable["Episodes"]) -> "Episodes":
        """The episodes of several sets as one, copied once. `a + b` does the same for two.

        Args:
            sets: at least one. They must agree in their observations and actions. An extra that
                only some have is zero in the others, and gets a mask named KEY_present.

        Returns:
            New `Episodes`, with the metadata on which the sets don't disagree.

        Raises:
            ValueError: there is no set, or one differs from the first.

        Example:
            >>> episodes = rd.Episodes.example()
            >>> len(rd.Episodes.concatenate([episodes, episodes, episodes[:1]]))
            5
        """
        if not (listed := list(sets)):
            raise ValueError("At least one set of episodes is needed, to give the spec.")
        store = concatenate([episode_store(episodes) for episodes in listed])
        return cls(store, merge_metadata(episodes.metadata for episodes in listed))

    def to_arrays(self) -> dict[str, Nest]:
        """The transitions as new arrays, with one row for each.

        Returns:
            A dict under the names of `from_arrays`' arguments. `last` marks every episode's final
            row, except that of an unfinished one at the very end.

        Example:
            >>> np.flatnonzero(rd.Episodes.example().to_arrays()["last"]).tolist()
            [3, 7]
        """
        return flat_arrays.unpack(self._store)

    def __len__(self) -> int:
        return len(self._store.catalog)

    def __iter__(self) -> Iterator[Episode]:
        return map(self._episode, range(len(self)))

    def __repr__(self) -> str:
        sizes = f"{counted(len(self), 'episode')}, {counted(self.num_transitions, 'transition')}"
        leaves = "".join(
            f"\n  {printable(leaf.name)}: {leaf.describe()}" for leaf in self.layout.leaves
        )
        return f"Episodes({sizes}){leaves}"

    def _repr_html_(self) -> str:
        return episodes_html(self._store, self.metadata)

    @overload
    def __getitem__(self, key: int | np.integer[Any]) -> Episode: ...
    @overload
    def __getitem__(self, key: slice | Sequence[int] | Array) -> "Episodes": ...
    def __getitem__(self, key: Any) -> "Episode | Episodes":
        indices = episode_indices(key, len(self))
        if indices.ndim == 0:
            return self._episode(int(indices))
        selected = self._store.select(indices)
        is_run = isinstance(key, slice) and key.step in (None, 1) and len(indices)
        return Episodes(
            selected if is_run or selected.is_shared else selected.copy(), self.metadata
        )

    def __add__(self, other: "Episodes") -> "Episodes":
        """Both sets in a row, with the metadata on which they don't disagree.

        An extra that only one has is zero in the other, and gets a mask named KEY_present.
        """
        if not isinstance(other, Episodes):
            return NotImplemented
        return Episodes.concatenate([self, other])

    @property
    def spec(self) -> Spec:
        """The shapes and dtypes of one step."""
        return self.layout.spec()

    @property
    def lengths(self) -> Array:
        """Each episode's number of steps."""
        return self._store.catalog.lengths

    @property
    def endings(self) -> Array:
        """Each episode's ending: 'terminated', 'truncated' or 'unfinished'."""
        return np.array([ending.value for ending in ENDINGS])[self._store.catalog.endings]

    @property
    def complete(self) -> Array:
        """A mask of the episodes that have both their beginning and their end."""
        catalog = self._store.catalog
        return (catalog.first_steps == 0) & (catalog.endings != UNFINISHED)

    @property
    def info(self) -> tuple[Mapping[str, Any], ...]:
        """Each episode's info."""
        return self._store.catalog.all_info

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
        rows = self._store.index.first_rows[self._store.catalog.first_steps == 0]
        leaves = self.layout.under("observation")
        return nests.unflatten(
            (leaf.path[1:], self._store.values_at(leaf, rows)) for leaf in leaves
        )

    @property
    def nbytes(self) -> int:
        """The size of the steps in memory. Frames that stay in their files don't count."""
        return self._store.nbytes

    def returns(self, *, gamma: float = 1.0) -> Array:
        """Each episode's r[0] + γ·r[1] + γ²·r[2] + …. Stored discounts don't enter it.

        Args:
            gamma: γ, within [0, 1].

        Returns:
            A float64 for each episode.

        Example:
            >>> rd.Episodes.example().returns(gamma=0.5).tolist()
            [4.0, 4.0]
        """
        return self._store.returns(fraction("gamma", gamma))

    def statistics(self, *, gamma: float = 1.0) -> dict[str, Any]:
        """Figures of the episodes that have both their beginning and their end.

        Args:
            gamma: γ of the returns.

        Returns:
            Their `count`, and the min, median, mean and max of their `returns` and `lengths`.
            Those two dicts are empty if the count is 0.

        Example:
            >>> rd.Episodes.example().statistics()["returns"]["mean"]
            15.0
        """
        complete = self.complete
        return {
            "count": int(complete.sum()),
            "returns": statistics(self.returns(gamma=gamma)[complete]),
            "lengths": statistics(self.lengths[complete]),
        }

    def moments(self, *, keys: Names | None = None) -> Moments:
        """The mean and the standard deviation of each dimension of each field but text.

        Args:
            keys: the observation's leaves to measure. By default all, which decodes every frame.

        Returns:
            `Moments`, in float64. Each observation counts once, final ones included.

        Raises:
            ValueError: there are no episodes.

        Example:
            >>> float(rd.Episodes.example().moments().mean["observation"])
            2.0
        """
        return moments(self._store, keys)

    def split(self, validation: float, *, seed: int | None = 0) -> tuple["Episodes", "Episodes"]:
        """Draws whole episodes for a validation set. Both sides keep their order.

        Args:
            validation: that set's share of the episodes. Between 0 and 1, each side gets one.
            seed: fixes the draw. None draws one.

        Returns:
            (training, validation).

        Raises:
            ValueError: both sides need an episode, and there is only one.

        Example:
            >>> [len(side) for side in rd.Episodes.example().split(0.1)]
            [1, 1]
        """
        if self._store.numbers is not None:
            warn(
                "These episodes are one block of a stream. Each epoch deals other blocks, so "
                "validation episodes would leak into training. Use Dataset.split: train, "
                "validation = rd.open_dataset(path).split(0.1), and then rd.stream(train, ...)."
            )
        held_out = validation_mask(len(self), validation, seed)
        return self[~held_out], self[held_out]

    def replace(
        self,
        *,
        observation: Callable[[Nest], Nest] | None = None,
        action: Callable[[Nest], Nest] | None = None,
        reward: Callable[[Array], Array] | None = None,
    ) -> "Episodes":
        """A copy with whole fields transformed.

        Args:
            observation, action, reward: a function for that field. It is called once, with the
                field's rows of all episodes, and may change the nesting, shapes and dtypes.
                An encoded leaf that it returns untouched, under any name, stays encoded.

        Returns:
            New `Episodes`, with the same endings, info and metadata.

        Raises:
            ValueError: a function returns another number of rows.

        Example:
            >>> episodes = rd.Episodes.example()
            >>> episodes.replace(reward=lambda rewards: rewards / 10).returns().round(3).tolist()
            [1.5, 1.5]
        """
        functions = {"observation": observation, "action": action, "reward": reward}
        fields = replacements(self._store, functions)
        episode = self._store.episode
        return self._rebuilt(encoded_episode_of(episode(n), **x) for n, x in enumerate(fields))

    def map(self, function: Callable[[Episode], Episode]) -> "Episodes":
        """A copy with each episode transformed.

        Args:
            function: from an `Episode` to another, of any length. `dataclasses.replace` changes
                some fields, and keeps the others, such as `info` and `ending`.

        Returns:
            New `Episodes`, with the same metadata.

        Raises:
            TypeError, ValueError: a result is no `Episode`, or differs in its spec from the first.

        Example:
            >>> episodes = rd.Episodes.example()
            >>> import dataclasses
            >>> episodes.map(lambda x: dataclasses.replace(x, reward=-x.reward)).returns().tolist()
            [-15.0, -15.0]
        """
        return self._rebuilt(map(function, self)) if len(self) else self

    def relabel(
        self,
        *,
        reward: Callable[[Transition], Any] | None = None,
        extras: Mapping[str, Callable[[Transition], Any]] | None = None,
    ) -> "Episodes":
        """A copy with rewards or extras computed from the steps.

        Each function gets batches of one-step `Transition`s with the stored extras, and returns a
        value for each row. A last step without a next observation has its own in that place.
        An encoded leaf is decoded only if the function uses its values.

        Args:
            reward: gives the new rewards.
            extras: by name, gives an extra to add or to replace. It sees the old rewards.

        Returns:
            New `Episodes`, with the same endings, info and metadata.

        Raises:
            ValueError: there are no episodes, or a function returns another number of rows.

        Example:
            >>> episodes = rd.Episodes.example()
            >>> moved = episodes.relabel(reward=lambda t: t.next_observation - t.observation)
            >>> moved.returns().tolist()
            [4.0, 4.0]
        """
        if not len(self):
            raise ValueError("There are no episodes to transform.")
        functions: dict[nests.Path, Any] = {} if reward is None else {("reward",): reward}
        functions |= {("extras", name): function for name, function in (extras or {}).items()}
        return self._derived(relabel(self._store, functions))

    def _rebuilt(self, episodes: Iterable[Episode]) -> "Episodes":
        return self._derived(Episodes.from_episodes(episodes)._store)

    def _derived(self, store: EpisodeStore) -> "Episodes":
        """Changed versions of these episodes. The metadata notes what left the environment's."""
        derived = Episodes(store.numbered(self._store.numbers), self.metadata)
        if "environment" in self.metadata:
            old, new = (encoded_episode_of(x._store.episode(0)) for x in (self, derived))
            if _values_differ(old.observation, new.observation):
                derived.metadata[CHANGED_OBSERVATIONS] = True
            if _values_differ(self.returns(), derived.returns()):
                derived.metadata[CHANGED_REWARDS] = True
        return derived

    def _episode(self, index: int) -> Episode:
        return episode_of(self._store.episode(index))


def episode_indices(key: Any, size: int) -> Array:
    indices = checked_indices(key, size, "episodes")
    if indices.ndim > 1:
        raise IndexError(f"Episodes have one axis; the indices have the shape {indices.shape}.")
    return indices


def validation_mask(size: int, validation: float, seed: int | None) -> Array:
    """Which of `size` episodes a split holds out."""
    share = fraction("validation", validation)
    count = round(share * size)
    if 0 < share < 1:
        if size < 2:
            raise ValueError(f"Can't split {counted(size, 'episode')}: each side needs one.")
        count = min(max(count, 1), size - 1)
    return np.random.default_rng(seed_or_drawn(seed)).permutation(size) < count


def _values_differ(before: Nest, after: Nest) -> bool:
    """Compares only the floating-point leaves that both have, with the same shape."""
    old, new = nests.flatten(before), nests.flatten(after)
    pairs = ((old[path], new[path]) for path in old.keys() & new.keys())
    comparable = ((x, y) for x, y in pairs if x.shape == y.shape and x.dtype.kind == "f")
    return not all(np.allclose(x, y, 1e-3, 1e-6, equal_nan=True) for x, y in comparable)


def episode_store(episodes: object) -> EpisodeStore:
    if not isinstance(episodes, Episodes):
        raise TypeError(
            f"Expected Episodes, not a {type(episodes).__name__}. A view has .source, and a "
            "buffer .episodes()."
        )
    return episodes._store


def checked_episodes(episodes: Iterable[Episode]) -> tuple[Layout, Iterator[RawEpisode]]:
    """The first episode's layout, and an iterator that raises at an episode with another."""

    def checked() -> Iterator[Any]:
        layout = None
        for number, episode in enumerate(episodes):
            if not isinstance(episode, Episode):
                raise TypeError(f"Item {number} is a {type(episode).__name__}, not an rd.Episode.")
            if layout is None:
                yield (layout := episode.layout())
            elif difference := layout.difference(episode.layout()):
                raise ValueError(f"Episode {number} differs from episode 0: {difference}.")
            yield raw_episode(episode)
        if layout is None:
            raise ValueError("At least one episode is needed, to give the spec.")

    rest = checked()
    return next(rest), rest


def no_episodes(layout: Layout) -> Episodes:
    """An empty set with this spec."""
    return Episodes(EpisodeStore.empty(layout))
