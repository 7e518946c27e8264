"""Drawing a view's samples by priority."""

import base64
import copy
import itertools
import math
from collections.abc import Mapping
from typing import Any, Generic, cast

import numpy as np

from rwrl_data.loading.loader import check_state
from rwrl_data.store.sum_tree import sum_tree
from rwrl_data.support import nests
from rwrl_data.support.arguments import batch_shape, real_number, whole_number
from rwrl_data.support.arrays import Array, as_array
from rwrl_data.support.errors import counted
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.support.interrupts import uninterrupted
from rwrl_data.support.threads import fork_safe_lock
from rwrl_data.views.keys import Rng, generator
from rwrl_data.views.view import Sample, View, changed_although_fixed, checked_view

# Marks an unused leaf of the tree, and a mixture's row from a source without priorities.
NO_KEY = -1

_ALGORITHM = "sum-tree-1"
# A key's low bits are a sample id. Its high bits identify the sampler, to refuse another's keys.
_ID_BITS, _MOST_SAMPLERS = 44, 2**19 - 1
_samplers = itertools.count()
_restored: set[int] = set()  # Samplers' numbers from loaded states, which no new one may take.
_LARGEST_MASS = 1e290  # Sums of these stay finite.


class Prioritized(Generic[Sample]):
    """Draws sample i of a view with the probability P(i) ∝ priority(i)^α, with replacement.

    A new sample has the largest priority so far, at first 1. On a buffer, the sampler follows what
    is added and evicted. Any threads may share it, and it can be a source of `rd.mix`.

    Args:
        view: any view of `Episodes`, a buffer or a table.
        alpha: α. 0 draws uniformly among the samples whose priority is above 0.

    Raises:
        TypeError: `view` is no view, or is a subclass of your own whose samples change.

    Example:
        >>> sampler = rd.Prioritized(rd.transitions(rd.Episodes.example()[:1]))
        >>> sampler.update(sampler.keys, [0, 0, 5, 0])
        >>> batch, keys, weights = sampler.sample(2)
        >>> batch.reward.tolist(), weights.tolist()
        ([4.0, 4.0], [1.0, 1.0])
    """

    def __init__(self, view: View[Sample], alpha: float = 0.6) -> None:
        self._view, self._alpha = checked_view(view), real_number("alpha", alpha, 0, 1e300)
        self._tracker = view._space.tracker()
        self._version: int | None = None
        numbers = (count % _MOST_SAMPLERS + 1 for count in _samplers)
        self._key_offset = next(x for x in numbers if x not in _restored) << _ID_BITS
        # By tree index. An index beyond the tree is clipped to the last item, which is no key.
        self._keys = np.append(np.full(max(self._tracker.capacity, 1), NO_KEY), 0)
        # A *mass* is priority^α, and 0 for an unused leaf.
        self._masses, self._largest_mass = sum_tree(self._tracker.capacity), 1.0
        self._prepare()
        with self._lock:
            self._catch_up()

    @property
    def view(self) -> View[Sample]:
        """What it draws from."""
        return self._view

    @property
    def keys(self) -> Array:
        """The keys of all samples, in the view's order: for setting every priority at once."""
        with self._lock:
            keys: Array = self._tracker.ids() + self._key_offset
        return keys

    def __len__(self) -> int:
        return len(self._view)

    def __repr__(self) -> str:
        return f"Prioritized({self._view!r}, alpha={self._alpha:g})"

    def sample(
        self, batch_size: int | tuple[int, int], beta: float = 0.4, rng: Rng = None
    ) -> tuple[Sample, Array, Array]:
        """Draws a batch.

        Args:
            batch_size: the number of samples; or (a, b) for a batches of b, as [a, b, ...].
            beta: β. The weights undo the bias of the draw wholly at 1, and not at all at 0.
            rng: a NumPy generator or a seed. None draws one.

        Returns:
            The batch; an int64 key for each row, to hand to `update`; and a float32 weight for each
            row's loss, which is (N·P(i))^−β over the batch's largest. For (a, b), keys and weights
            have that shape, and each of the a batches has its own largest.

        Raises:
            ValueError: the view is empty, or all its priorities are 0.

        Example:
            >>> sampler = rd.Prioritized(rd.transitions(rd.Episodes.example()[:1]))
            >>> batch, keys, weights = sampler.sample(32, beta=0.5, rng=0)
            >>> batch.reward.shape, keys.shape, weights.shape
            ((32,), (32,), (32,))
        """
        shape = batch_shape(batch_size)
        if len(shape) == 1:
            return self._sample(shape[0], beta, rng)
        drawn = self._sample(math.prod(shape), beta, rng, np.full(shape[0], shape[1]))
        return cast(tuple[Sample, Array, Array], nests.reshaped(drawn, shape))

    def update(self, keys: Any, priorities: Any) -> None:
        """Sets priorities. Those of evicted samples are ignored, as is a mixture's key −1.

        Args:
            keys: from `sample` or `keys`. Of one that comes twice, the last counts. If the view
                never changes, its indices will do too.
            priorities: a finite number ≥ 0 for each key, in the keys' shape, such as
                |TD error| + 1e-6. A sample with the priority 0 is never drawn.

        Raises:
            ValueError: a priority is negative, NaN or infinite, a key is not this sampler's, or
                their numbers differ. Nothing has then changed.

        Example:
            >>> sampler = rd.Prioritized(rd.transitions(rd.Episodes.example()[:1]))
            >>> batch, keys, _ = sampler.sample(32)
            >>> sampler.update(keys, batch.reward)
        """
        keys = _as_keys(keys)
        keys, masses = keys.reshape(-1), self._as_masses(priorities, keys)
        with self._lock:
            self._catch_up()
            tree_indices = keys & self._tracker.mask
            if np.count_nonzero(self._keys.take(tree_indices, mode="clip") != keys):
                is_held = self._keys.take(tree_indices, mode="clip") == self._own_keys(keys)
                tree_indices, masses = tree_indices[is_held], masses[is_held]
            largest = masses.item(masses.argmax()) if len(masses) else 0
            if largest <= self._largest_mass:
                self._masses.set(tree_indices, masses)
                return
            with uninterrupted():
                self._masses.set(tree_indices, masses)
                self._largest_mass = largest

    def get_state(self) -> dict[str, Any]:
        """The priorities, to save with a checkpoint.

        Returns:
            A dict of JSON's types, of about 11 bytes a sample. If another thread adds to the
            buffer, hold `buffer.lock` around this call and `buffer.save`.

        Example:
            >>> sampler = rd.Prioritized(rd.transitions(rd.Episodes.example()[:1]))
            >>> sampler.get_state()["alpha"]
            0.6
        """
        with self._lock:
            self._catch_up()
            ids = self._tracker.ids()
            masses = self._masses.values[ids & self._tracker.mask].astype("<f8")
            own = {
                "masses": base64.b64encode(masses.tobytes()).decode(),
                "largest": self._largest_mass,
                "sampler": self._key_offset >> _ID_BITS,
                "tickets": fingerprint("tickets", [ids]),
            }
            return {**self._identity(), "priorities": own}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores the priorities. The same `rng` then gives the same batches, keys and weights.

        Args:
            state: from `get_state`, on the same samples. A buffer must be as it was then. The keys
                of that sampler take the place of this one's.

        Raises:
            ValueError: the state is damaged, or of other samples or another α. Nothing has then
                changed.

        Example:
            >>> view = rd.transitions(rd.Episodes.example()[:1])
            >>> first, second = rd.Prioritized(view), rd.Prioritized(view)
            >>> first.update(first.keys, [0, 1, 0, 0])
            >>> second.set_state(first.get_state())
            >>> second.sample(1)[0].reward.tolist()
            [2.0]
        """
        rest = dict(state) if isinstance(state, Mapping) else {}
        own = rest.pop("priorities", None)
        with self._lock:
            check_state(rest, self._identity(), ())
            self._catch_up()
            ids = self._tracker.ids()
            try:
                masses = np.frombuffer(base64.b64decode(own["masses"], validate=True), "<f8")
                largest = real_number("largest", own["largest"], 1, _LARGEST_MASS)
                sampler = whole_number("sampler", own["sampler"])
                is_sound = sampler <= _MOST_SAMPLERS and ((masses >= 0) & (masses <= largest)).all()
                if len(masses) != len(ids) or not is_sound:
                    raise ValueError(f"they are not those of {counted(len(ids), 'sample')}")
                has_same_ids = own["tickets"] == fingerprint("tickets", [ids])
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f"The state's priorities are damaged: {error}") from None
            with uninterrupted():
                if has_same_ids:  # The keys that were drawn before the state was saved then hold.
                    self._key_offset = sampler << _ID_BITS
                    _restored.add(sampler)
                tree_indices = ids & self._tracker.mask
                self._keys[tree_indices], self._largest_mass = ids + self._key_offset, largest
                self._masses.set(tree_indices, masses.astype(np.float64))

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:  # Copies, since the caller reads them after the lock is gone.
            own = {"_keys": self._keys.copy(), "_masses": copy.deepcopy(self._masses)}
            return {**vars(self), **own, "_tracker": copy.copy(self._tracker), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    def _prepare(self) -> None:
        self._space = self._view._space
        self._lock = fork_safe_lock() if self._space.is_fixed else self._space.lock

    def _identity(self) -> dict[str, Any]:
        return {"algorithm": _ALGORITHM, "alpha": self._alpha, **self._view.identity()}

    def _sample(
        self, count: int, beta: float, rng: Rng, minibatches: Array | None = None
    ) -> tuple[Sample, Array, Array]:
        """`minibatches`: the sizes of consecutive runs, each with its own largest weight."""
        beta, rng = real_number("beta", beta, 0, 1e300), generator(rng)
        with self._lock:
            self._catch_up()
            tree_indices, masses = self._masses.find(rng.random(count))
            least = masses[masses.argmin()]
            if not least:
                cause = "has only priorities of 0" if len(self) else "is empty"
                raise ValueError(f"There is nothing to draw from: {self._view!r} {cause}.")
            keys = self._keys.take(tree_indices)
            batch = self._view._fetch(self._tracker.keys_of(keys - self._key_offset), rng)
        if minibatches is not None:
            sizes = minibatches[minibatches > 0]
            least = np.minimum.reduceat(masses, sizes.cumsum() - sizes).repeat(sizes)
        weights = ((least / masses) ** beta).astype(np.float32)
        return self._view._after_lock(batch, rng), keys, weights

    def _catch_up(self) -> None:
        """Follows the view. It runs before each update, so new samples get the largest so far."""
        if self._version == (version := self._space.version):
            return
        if self._space.is_fixed and self._version is not None:
            raise changed_although_fixed(self._view)
        with uninterrupted():
            gone, new = self._tracker.changes()
            if len(gone):
                self._assign(gone, np.full(len(gone), NO_KEY), 0.0)
            new = new[self._keys.take(new & self._tracker.mask) != new + self._key_offset]
            self._assign(new, new + self._key_offset, self._largest_mass)
            self._version = version

    def _assign(self, ids: Array, keys: Array, mass: float) -> None:
        tree_indices = ids & self._tracker.mask
        self._keys[tree_indices] = keys
        self._masses.set(tree_indices, np.full(len(tree_indices), mass))

    def _as_masses(self, priorities: Any, keys: Array) -> Array:
        given, count = as_array(priorities, "priorities"), keys.size
        fits = given.shape == keys.shape or given.shape in ((count,), (count, 1), (*keys.shape, 1))
        if not fits and (count, given.ndim) != (1, 0):
            shaped = f" of the shape {list(keys.shape)}" if keys.ndim > 1 else ""
            raise ValueError(
                f"{counted(count, 'key')}{shaped} need as many priorities, not the shape "
                f"{list(given.shape)}."
            )
        if given.dtype.kind not in "biuf":
            raise TypeError("priorities must be numbers, not text.")
        values = given.astype(np.float64).reshape(count)
        if not count:
            return values
        # argmin and argmax both find a NaN, if there is one.
        least, most = values.item(values.argmin()), values.item(values.argmax())
        if not 0 <= least <= most <= _LARGEST_MASS ** min(1, 1 / (self._alpha or 1)):
            bad = most if least >= 0 else least
            cause = "is too large" if 0 < bad < np.inf else "must be finite and at least 0"
            raise ValueError(f"A priority {cause}: found {bad}. None was changed.")
        return values**self._alpha if self._alpha else np.sign(values)

    def _own_keys(self, keys: Array) -> Array:
        """Turns a fixed view's indices into keys, and refuses the keys of another sampler."""
        if self._space.is_fixed:
            keys = np.where(
                (keys >= 0) & (keys < self._tracker.capacity), keys + self._key_offset, keys
            )
        is_own = (keys - self._key_offset >> _ID_BITS == 0) & (
            keys & self._tracker.mask < self._tracker.capacity
        )
        if self._space.is_fixed:
            is_own &= keys - self._key_offset < self._tracker.capacity
        if len(foreign := keys[~is_own & (keys != NO_KEY)]):
            hint = "In a mixture of two samplers, hand each its own rows, by label=."
            if abs(int(foreign[0])) < 2**32:
                hint = "Pass the keys with all their 64 bits: JAX cuts them to 32."
            raise ValueError(f"The key {foreign[0]} is not from this sampler. {hint}")
        return keys


def _as_keys(keys: Any) -> Array:
    given = as_array(keys, "keys")
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"keys must be the integers that sample() gave, not {given.dtype} values.")
    return given.astype(np.int64, copy=False)
