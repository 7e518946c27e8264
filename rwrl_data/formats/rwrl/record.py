"""One episode as the features of an RWRL record, and back.

Row t of a record holds observation t, and the action, reward and discount that *led to* it. So
step t is in row t + 1, and row 0 is free. An episode whose last step has no next observation
has no row for that step, so that no reader can make a transition of it: the step goes in row 0.
An encoded leaf is a bytes list with a JPEG or PNG for each row.
"""

import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.files.tfrecord.example import Feature, check_key_depths, kind_of
from rwrl_data.files.tfrecord.pictures import frames_in
from rwrl_data.store.catalog import Ending, Entry
from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.support import limits, nests
from rwrl_data.support.arrays import TEXT, Array, blank, text_array, text_bytes
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.nests import DELIMITER, Path

STEP_TYPE = "step_type"
FIRST, MIDDLE, LAST = 0, 1, 2
# Each of these has one value a row, so where one is faulty the others outvote it.
ROW_COUNTERS = (STEP_TYPE, "reward", "discount")

_ALIGNED_EXTRAS = "observation_extras"
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # As in a file's name that isn't UTF-8.
_STEP_TYPE_BYTES = [np.float32(value).tobytes() for value in (FIRST, MIDDLE, LAST)]


class RecordCodec:
    """The features in which the leaves of one layout are stored."""

    def __init__(self, layout: Layout, keys: Mapping[Path, str] | None = None) -> None:
        self.layout = layout
        is_escaped = needs_escapes(layout)
        self.keys = {leaf.path: _key(leaf, is_escaped) for leaf in layout.leaves} | dict(keys or {})
        self._known = {STEP_TYPE, *self.keys.values()}
        self._described = [(x, x.path, self.keys[x.path], x.width, x.dtype) for x in layout.packed]
        self._encoded = [leaf for leaf in layout.leaves if leaf.path in layout.encoded]

    @classmethod
    def for_writing(cls, layout: Layout) -> "RecordCodec":
        codec = cls(layout)
        limits.FEATURES.check(len(codec._known), "Can't save an episode: its record")
        check_key_depths(codec._known)
        return codec

    @classmethod
    def inferred(cls, features: Mapping[str, Feature]) -> "RecordCodec":
        """For shards without a manifest: each leaf is a vector, and a foreign key an extra."""
        rows, leaves = count_rows(features), {}
        for key, values in features.items():
            if key != STEP_TYPE:
                leaves[key] = _inferred_leaf(key, values, rows)
        for field in ("observation", "action", *REWARD, *DISCOUNT):
            if not any(leaf.path[0] == field for leaf in leaves.values()):
                raise DataError(
                    f"there is no {field!r}, so this is no RWRL episode. "
                    f"The keys are: {', '.join(sorted(features)[:20])}."
                )
        try:
            nests.unflatten((leaf.path, None) for leaf in leaves.values())
        except ValueError as error:
            raise DataError(str(error)) from None
        return cls(Layout(leaves.values()), {leaf.path: key for key, leaf in leaves.items()})

    def encode(self, leaves: Mapping[Path, Any], entry: Entry) -> dict[str, Feature]:
        rows = entry.num_transitions + 1
        features: dict[str, Feature] = {}
        for leaf in self._encoded:
            contents = leaves[leaf.path].as_pictures()
            features[self.keys[leaf.path]] = contents + contents[-1:] * (rows - len(contents))
        for leaf in self.layout.packed:
            values = leaves[leaf.path]
            if len(values) < rows:
                filler = np.full_like(values[:1], blank(leaf.dtype))
                parts = (values, values[-1:]) if leaf.per_observation else (filler, values)
                values = np.concatenate(parts)
            elif not leaf.per_observation:
                values = np.roll(values, 1, axis=0)
            features[self.keys[leaf.path]] = _to_feature(values)
        step_types = np.full(rows, MIDDLE, np.float32)
        if entry.ending != Ending.UNFINISHED and rows > entry.length:
            step_types[-1] = LAST
        if entry.first_step == 0:
            step_types[0] = FIRST
        return {**features, STEP_TYPE: step_types}

    def decode(
        self, features: Mapping[str, Feature], entry: Entry | None
    ) -> tuple[dict[Path, Array], Entry]:
        """The episode's leaves and entry. `entry` is what the manifest says, if anything."""
        rows = count_rows(features)
        stored = self.stored_rows(features, rows)
        if not features.keys() <= self._known:
            raise DataError(
                f"{min(features.keys() - self._known)!r} is not among the dataset's features. "
                "All episodes must have the same keys."
            )
        step_types = _step_types(features, rows)
        entry = entry or _inferred_entry(step_types, stored[DISCOUNT])
        if rows != entry.num_transitions + 1:
            raise DataError(
                f"the episode has {counted(rows, 'row')}, but the manifest expects "
                f"{entry.num_transitions + 1:,}. The shards and the manifest don't belong together."
            )
        for leaf in self.layout.leaves:
            values = stored[leaf.path]
            if leaf.per_observation:
                values = values if entry.has_final_observation else values[: entry.length]
            else:
                values = values[1:] if rows > entry.length else np.roll(values, -1, axis=0)
            stored[leaf.path] = values
        if (stored[DISCOUNT].item(-1) == 0) != (entry.ending == Ending.TERMINATED):
            raise DataError(
                f"the last 'discount' is {stored[DISCOUNT][-1]:g}, but the manifest says "
                f"{entry.ending}. The shards and the manifest don't belong together."
            )
        return stored, entry

    def stored_rows(self, features: Mapping[str, Feature], rows: int) -> dict[Path, Any]:
        stored: dict[Path, Any] = {}
        for leaf in self._encoded:
            stored[leaf.path] = frames_in(
                features, self.keys[leaf.path], rows, leaf.shape, leaf.dtype
            )
        for leaf, path, key, width, dtype in self._described:
            values = features.get(key)
            # A stream's one reading thread comes here for every leaf, so the usual case is first.
            if type(values) is np.ndarray and values.dtype is dtype and len(values) == rows * width:
                stored[path] = values.reshape((rows, *leaf.shape))
            else:
                stored[path] = self._rows(features, leaf, rows)
        return stored

    def _rows(self, features: Mapping[str, Feature], leaf: Leaf, rows: int) -> Array:
        key = self.keys[leaf.path]
        if key not in features:
            raise DataError(f"{key!r} is missing. All episodes must have the same keys.")
        values = _from_feature(key, features[key], leaf.dtype)
        if len(values) != rows * leaf.width:
            raise DataError(
                f"{key!r} has {counted(len(values), 'value')}, which is not {leaf.width:,} "
                f"for each of the episode's {counted(rows, 'row')}. Fetch or write the shard again."
            )
        return values.reshape(rows, *leaf.shape)


def count_rows(features: Mapping[str, Feature]) -> int:
    counts = [len(features[key]) for key in ROW_COUNTERS if key in features]
    rows = sorted(counts)[len(counts) // 2] if counts else 0
    if rows == 0:
        raise DataError(
            "there are no values of 'reward', so this is no RWRL episode. "
            f"The keys are: {', '.join(sorted(features)[:20]) or 'none'}."
        )
    return rows


def stored_kind(dtype: np.dtype[np.generic]) -> str:
    """The kind of feature for a dtype. In a bytes list, numbers are raw and little-endian."""
    if dtype == np.float32:
        return "float list"
    return "int64 list" if dtype == np.int64 else "bytes list"


def needs_escapes(layout: Layout) -> bool:
    """Whether keys need escaping: two leaves would share one, or one isn't valid UTF-8."""
    keys = [_key(leaf, is_escaped=False) for leaf in layout.leaves]
    return len(set(keys)) < len(keys) or any(map(_SURROGATE.search, keys))


def _key(leaf: Leaf, is_escaped: bool) -> str:
    field, *names = leaf.path
    if field == "extras" and leaf.per_observation:
        field = _ALIGNED_EXTRAS
    if is_escaped:
        names = [urllib.parse.quote(name, safe="", errors="surrogatepass") for name in names]
    return nests.path_name((field, *names))


def _to_feature(values: Array) -> Feature:
    if values.dtype == TEXT:
        return text_bytes(values)
    if stored_kind(values.dtype) == "bytes list":
        return [values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()]
    return values


def _from_feature(key: str, values: Feature, dtype: np.dtype[np.generic]) -> Array:
    if not isinstance(values, list) and values.dtype == dtype:
        return values
    if len(values) and kind_of(values) != stored_kind(dtype):
        raise DataError(f"{key!r} is of the kind {kind_of(values)}, not {stored_kind(dtype)}.")
    if dtype == TEXT:
        return text_array(list(values))
    content = b"".join(values)
    if len(content) % dtype.itemsize:
        raise DataError(f"{key!r} has {len(content):,} bytes, no whole number of {dtype} values.")
    if dtype == np.bool_:
        return np.frombuffer(content, np.uint8) != 0
    return np.frombuffer(content, dtype.newbyteorder("<"))


def _inferred_leaf(key: str, values: Feature, rows: int) -> Leaf:
    path = tuple(key.split(DELIMITER))
    if path in (REWARD, DISCOUNT):
        return Leaf(path, (), np.dtype(np.float32), per_observation=False)
    if isinstance(values, list):
        raise DataError(
            f"{key!r} is a bytes list, whose dtype and shape only the manifest tells. "
            "Put the dataset's rwrl_data.json beside its shards."
        )
    if len(values) % rows:
        raise DataError(
            f"{key!r} has {counted(len(values), 'value')}, which is not a whole number for each "
            f"of the episode's {counted(rows, 'row')}. Fetch or write the shard again."
        )
    if path[0] == _ALIGNED_EXTRAS and path[1:]:
        path, per_observation = ("extras", *path[1:]), True
    elif path[0] in ("observation", "action") or (path[0] == "extras" and path[1:]):
        per_observation = path[0] == "observation"
    else:
        path, per_observation = ("extras", *path), True
    return Leaf(path, (len(values) // rows,), values.dtype, per_observation)


def _step_types(features: Mapping[str, Feature], rows: int) -> Array | None:
    values = features.get(STEP_TYPE)
    if values is None:
        return None
    step_types = _from_feature(STEP_TYPE, values, np.dtype(np.float32))
    if len(step_types) != rows:
        raise DataError(
            f"{STEP_TYPE!r} has {counted(len(step_types), 'value')} for {counted(rows, 'row')}."
        )
    # The usual case is settled on bytes, since NumPy would hand the GIL to another thread.
    first, middle, last = _STEP_TYPE_BYTES
    if step_types.tobytes() == first + middle * (rows - 2) + last:
        return step_types
    wrong = step_types != MIDDLE
    wrong[0] &= step_types[0] != FIRST
    wrong[-1] &= step_types[-1] != LAST
    if wrong.any():
        row = int(wrong.argmax())
        raise DataError(
            f"{STEP_TYPE!r} is {step_types[row]:g} in row {row:,} of {rows:,}. A record holds one "
            "episode: 0 may stand only in its first row, 2 only in its last, and 1 elsewhere."
        )
    return step_types


def _inferred_entry(step_types: Array | None, discounts: Array) -> Entry:
    if len(discounts) < 2:
        raise DataError(
            "the episode has one row, and so no step. Is the dataset's manifest missing?"
        )
    first, last = (FIRST, LAST) if step_types is None else (step_types.item(0), step_types.item(-1))
    ending = Ending.TRUNCATED if last == LAST else Ending.UNFINISHED
    return Entry(
        len(discounts) - 1,
        Ending.TERMINATED if discounts.item(-1) == 0 else ending,
        first_step=int(first != FIRST),
    )
