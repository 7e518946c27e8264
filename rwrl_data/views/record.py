"""The record that defines a view, and how a batch is read from it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from rwrl_data.core.deferred import DeferredPixels
from rwrl_data.store import kernel
from rwrl_data.store.backend import Backend, Tensor
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Leaf
from rwrl_data.store.store import store_of
from rwrl_data.support.arrays import Array
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.transforms.images import Shift
from rwrl_data.transforms.transform import Pairing, SampleSpec, Transform, UsersFunction
from rwrl_data.views.decoding import decode_batch
from rwrl_data.views.keys import ChosenKeys, KeySpace, starts_in
from rwrl_data.views.options import SampleOptions
from rwrl_data.views.plans import GoalRule, Span
from rwrl_data.views.reader import SampleReader


class Subset(NamedTuple):
    keys: Array
    transforms_before: int  # How many transforms preceded it. Only `identity` needs this.


class ViewRecord(NamedTuple):
    """All that defines a view. A function from a view to a view replaces some of these fields.

    Attributes:
        source: `Episodes` or a buffer. Or, with no `span`, a `View` that reads its own samples: a
            table, tokens, or a user's.
        span: which steps a sample covers.
        options: which of their fields it has.
        goals: they are gathered with the sample, so every transform sees them.
        subsets: each is within the one before, so the last has the view's keys.
        transforms: in the order in which they run.
    """

    source: Any
    span: Span | None = None
    options: SampleOptions = SampleOptions()
    goals: tuple[GoalRule, ...] = ()
    subsets: tuple[Subset, ...] = ()
    transforms: tuple[Transform, ...] = ()

    @property
    def chosen_keys(self) -> Array | None:
        """None if the view has all of its source's samples."""
        return self.subsets[-1].keys if self.subsets else None

    def with_subset(self, keys: Array) -> "ViewRecord":
        return self._replace(subsets=(*self.subsets, Subset(keys, len(self.transforms))))

    def with_transform(self, transform: Transform) -> "ViewRecord":
        return self._replace(transforms=(*self.transforms, transform))


class ViewReader:
    """Reads a record's batches in two halves.

    `gather` copies samples out of the source, under the store's lock. `transform` then changes that
    copy without the lock, so a slow `map` never holds up a buffer's writer.

    Args:
        defers: frames are decoded only if a transform or the caller uses their values.

    Attributes:
        space: the view's samples.
        decodes: whether a batch has frames to decode.
        spec: describes them after all transforms. None if the record has no span.
    """

    def __init__(self, record: ViewRecord, on_host: bool = True, defers: bool = False) -> None:
        self._record, self._has_span, self._defers = record, record.span is not None, defers
        self.spec: SampleSpec | None = None
        self._shifted_slabs: dict[Leaf, Array] = {}
        if record.span is None:
            self._whole: KeySpace = record.source._space
            self.decodes: bool = record.source._decodes
        else:
            self._prepare_steps(record.span, on_host)
        self.space = self._space_of(record.chosen_keys)
        pairings = [x for x in record.transforms if isinstance(x, Pairing)]
        self._partners = [self._space_of(pairing.among) for pairing in reversed(pairings)]
        self._stages: list[tuple[Any, SampleSpec | None]] = []
        for transform in record.transforms:
            if self.spec and isinstance(transform, UsersFunction):
                self.spec = self.spec._replace(is_mapped=True)
            self._stages.append((transform, self.spec))
        self._shift = self._stages.pop(0) if self._shifted_slabs else None

    def gather(self, keys: Array, rng: np.random.Generator) -> Any:
        for partners in self._partners:  # Each `Pairing` later cuts the batch in half again.
            keys = np.concatenate([keys, partners.draw(len(keys), rng)])
        if not self._has_span:
            return self._record.source._fetch(keys, rng)
        batch = self.samples.read_keys(self.store, keys, rng)
        if self.decodes:  # Only fixed stores have encoded leaves, so this holds up no writer.
            store, encoded = cast(EpisodeStore, self.store), self.samples.encoded
            pixels_at = functools.partial(_deferred, store) if self._defers else store.pixels_at
            batch = decode_batch(batch, self._gathered_spec, encoded, pixels_at, kernel.host)
        if self._shift is None:
            return batch
        shift, spec = self._shift
        return shift.apply(batch, rng, spec, kernel.host, self._shifted_slabs)

    def transform(self, batch: Any, rng: Any, backend: Backend | None = None) -> Tensor:
        for transform, spec in self._stages:
            batch = transform.apply(batch, rng, spec, backend or kernel.host)
        return batch

    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with."""
        record = self._record
        parts = [transform.identity() for transform in record.transforms]
        for keys, position in reversed(record.subsets):
            # A buffer's keys change when it is saved and loaded, so there only their number counts.
            space = self._space_of(keys)
            digest = fingerprint("keys", [keys]) if space.is_fixed else len(space)
            parts.insert(position, {"subset": digest})
        parts = [{"goals": dict(vars(rule))} for rule in record.goals] + parts
        if record.span is None:
            own: dict[str, Any] = record.source.identity()
        else:
            with self.store.lock:
                data = self.store.state_digest()
            own = {**record.span.identity(), "data": data, **self.samples.fields.identity()}
        return {**own, "augmentations": [*own.get("augmentations", []), *parts]} if parts else own

    def _prepare_steps(self, span: Span, on_host: bool) -> None:
        source, _, options, goals, _, transforms = self._record
        self.store = span.store_for(store_of(source))
        self._whole, layout = starts_in(self.store, span.starts), self.store.layout
        # A shift that comes first moves each image while copying it from its slab: one pass less.
        if on_host and transforms and isinstance(transforms[0], Shift):
            for leaf in transforms[0].images:
                column = layout.columns.get(leaf.path)
                if column and layout.widths[column.slab] == leaf.width:
                    self._shifted_slabs[leaf] = self.store.slabs[column.slab]
        self.samples = SampleReader(layout, options, span, goals, self._shifted_slabs)
        self.spec = self._gathered_spec = self.samples.spec
        self.decodes = bool(self.samples.encoded)

    def _space_of(self, keys: Array | None) -> KeySpace:
        return self._whole if keys is None else ChosenKeys(self._whole, keys)


def _deferred(store: EpisodeStore, wanted: Sequence[tuple[Leaf, Array]]) -> list[Any]:
    return [DeferredPixels(store, leaf, rows) for leaf, rows in wanted]
