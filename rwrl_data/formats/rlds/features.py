"""features.json as a list of fields, each of which finds its values in a record."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from rwrl_data.files.frames.pictures import PNG, decode_picture
from rwrl_data.files.tfrecord.example import Feature, kind_of
from rwrl_data.formats.rlds import library
from rwrl_data.support import limits
from rwrl_data.support.arrays import TEXT, Array, as_array, text_array
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.json_values import parse_dtype
from rwrl_data.support.nests import Path

Record: TypeAlias = Mapping[str, Feature]
Shape: TypeAlias = tuple[int | None, ...]
# An array, or where the parts differ in shape, a list of them.
Ragged: TypeAlias = Array | list["Ragged"]

CLASSES = {
    name: f"tensorflow_datasets.core.features.{module}.{name}"
    for name, module in {
        "ClassLabel": "class_label_feature",
        "Dataset": "dataset_feature",
        "FeaturesDict": "features_dict",
        "Image": "image_feature",
        "Scalar": "scalar",
        "Sequence": "sequence_feature",
        "Tensor": "tensor_feature",
        "Text": "text_feature",
    }.items()
}
_KINDS = {full: name for name, full in CLASSES.items()}


@dataclasses.dataclass(frozen=True)
class Field:
    """One leaf of the features. Its *items* are its values within all sequences around it.

    Attributes:
        lengths: of those sequences, from the outermost. None where it varies.
        shape, dtype: of an item.
        encoding: 'none', or how an item is one string of bytes: 'bytes', 'zlib' or 'image'.
        finish: what is left to do to each item.
        codec: of the images that are written.
    """

    path: Path
    lengths: Shape
    shape: Shape
    dtype: np.dtype[Any]
    encoding: str = "none"
    finish: Callable[[Any], Any] | None = None
    codec: str = PNG

    @property
    def key(self) -> str:
        return "/".join(self.path)

    @property
    def varies_within_a_row(self) -> bool:
        return None in self.lengths[1:] or (None in self.shape and self.encoding in _TENSOR_BYTES)

    @property
    def is_camera(self) -> bool:
        """Whether it has one picture in each row, and so can stay encoded."""
        return self.encoding == "image" and len(self.lengths) == 1 and len(self.shape) in (2, 3)

    def is_in(self, record: Record) -> bool:
        return self._values_key in record

    def count_rows(self, record: Record) -> int | None:
        """The length of the outermost sequence, where this field alone tells it."""
        if len(self.lengths) > 1:
            return len(self._stored(record, f"{self._stem}/ragged_row_lengths_0"))
        values = len(self._stored(record, self._values_key))
        if self.encoding != "none":
            return values
        if None in self.shape or not (width := math.prod(self.shape)):  # type: ignore[arg-type]
            return None
        if values % width:
            raise DataError(f"{self.key!r} has {counted(values, 'value')}, not {width:,} a row.")
        return int(values // width)

    def read(self, record: Record, rows: int | None = None) -> Ragged:
        """The values, with an axis for each sequence. Pass `rows` if `count_rows` gives None."""
        if not self.lengths:
            return self._items(record, 1)[0]
        splits = [
            np.asarray(self._stored(record, f"{self._stem}/ragged_row_lengths_{level}"), np.int64)
            for level in range(len(self.lengths) - 1)
        ]
        count = sum(splits[-1].tolist()) if splits else rows or self.count_rows(record) or 0
        values = self._items(record, count)
        for lengths in reversed(splits):
            values = self._grouped(values, lengths.tolist())
        return values

    @property
    def _has_stored_shape(self) -> bool:
        return self.encoding in _TENSOR_BYTES and self.shape.count(None) > 1

    @property
    def _stem(self) -> str:
        return f"{self.key}/value" if self._has_stored_shape else self.key

    @property
    def _values_key(self) -> str:
        return f"{self._stem}/ragged_flat_values" if len(self.lengths) > 1 else self._stem

    def _stored(self, record: Record, key: str) -> Feature:
        if key not in record:
            raise DataError(f"{key!r} is missing.")
        return record[key]

    def _items(self, record: Record, count: int) -> Ragged:
        values = self._stored(record, self._values_key)
        is_bytes = self.encoding != "none" or self.dtype == TEXT
        numbers = "float list" if self.dtype.kind == "f" else "int64 list"
        if len(values) and kind_of(values) != (wanted := "bytes list" if is_bytes else numbers):
            raise DataError(f"{self.key!r} is of the kind {kind_of(values)}, not {wanted}.")
        if count == 0 and not len(values):
            return np.zeros((0, *(size or 0 for size in self.shape)), self.dtype)
        if self.encoding == "none":
            items = self._plain(values, count)
            return items if self.finish is None else self._gathered(iter(items), count)
        if len(values) != count:
            raise DataError(f"{self.key!r} has {counted(len(values), 'value')}, not {count:,}.")
        if self.encoding == "bytes" and None not in self.shape:  # All at once is far quicker.
            width = self._decoded(values[0], self.shape).nbytes
            if all(len(item) == width for item in values):
                return as_array(self._decoded(b"".join(values), (count, *self.shape)), self.key)
        shapes: Any = itertools.repeat(self.shape)
        if self._has_stored_shape:
            key = self._values_key.replace(self._stem, f"{self.key}/shape", 1)
            shapes = np.reshape(self._stored(record, key), (count, len(self.shape))).tolist()
        return self._gathered(map(self._decoded, values, shapes), count)

    def _plain(self, values: Feature, count: int) -> Array:
        if self.dtype != TEXT:
            array = np.asarray(values).astype(self.dtype, copy=False)
        else:
            array = text_array(list(values)) if self.finish is None else np.array(values, object)
        try:
            return array.reshape(count, *(-1 if size is None else size for size in self.shape))
        except ValueError:
            raise DataError(
                f"{self.key!r} has {counted(len(values), 'value')}, which make no "
                f"{counted(count, 'item')} of the shape {list(self.shape)}."
            ) from None

    def _decoded(self, content: bytes, shape: Shape) -> Array:
        try:
            if self.encoding == "image":
                return decode_picture(content, shape, self.dtype)
            if self.encoding == "zlib":
                content = _inflated(content, repr(self.key))
            sizes = [-1 if size is None else size for size in shape]
            return np.frombuffer(content, self.dtype.newbyteorder("<")).reshape(sizes)
        except limits.LimitError:
            raise
        except (ValueError, OSError, zlib.error) as error:
            raise DataError(f"{self.key!r}: {error}") from error

    def _gathered(self, items: Iterator[Any], count: int) -> Ragged:
        arrays, size = [], 0
        for item in items:
            array = as_array(item if self.finish is None else self.finish(item), self.key)
            arrays.append(array)
            size += array.nbytes
            # Items of one shape tell the whole size at once.
            claimed = size if None in self.shape else array.nbytes * count
            instead = ' in place of images="encoded"' if self.is_camera else ""
            limits.RECORD_BYTES.check(claimed, f"{self.key!r}, once decoded{instead},")
        return np.stack(arrays) if len({x.shape for x in arrays}) == 1 else list(arrays)

    def _grouped(self, values: Ragged, lengths: list[int]) -> Ragged:
        if min(lengths, default=0) < 0 or sum(lengths) != len(values):
            raise DataError(
                f"the lengths of {self.key!r} don't add up to its {len(values):,} items."
            )
        if isinstance(values, np.ndarray) and len(set(lengths)) == 1:
            return values.reshape(len(lengths), lengths[0], *values.shape[1:])
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [values[start:stop] for start, stop in bounds]


_TENSOR_BYTES = ("bytes", "zlib")


def fields_of(feature: dict[str, Any], path: Path = (), lengths: Shape = ()) -> Iterator[Field]:
    """The leaves of features.json, or of a part of it."""
    kind = _KINDS.get(feature.get("pythonClassName", ""))
    if kind == "FeaturesDict" and "featuresDict" in feature:
        for name, child in sorted(feature["featuresDict"].get("features", {}).items()):
            yield from fields_of(child, (*path, name), lengths)
    elif kind in ("Sequence", "Dataset") and "sequence" in feature:
        length = int(feature["sequence"].get("length", 0))
        within = (*lengths, length if length > 0 else None)
        yield from fields_of(feature["sequence"]["feature"], path, within)
    elif (item := _usual_item(kind, feature)) is not None:
        yield Field(path, lengths, *item)
    else:
        yield from _fields_by_library(library.connector_of(feature), path, lengths)


def _usual_item(kind: str | None, feature: dict[str, Any]) -> tuple[Shape, Any, str] | None:
    """The shape, dtype and encoding, unless it takes the library to read them."""
    if kind in ("Text", "ClassLabel") and feature.keys() & {"text", "classLabel"}:
        return (), TEXT if kind == "Text" else np.dtype(np.int64), "none"
    stated = feature.get("image" if kind == "Image" else "tensor")
    if kind is None or stated is None:
        return None
    sizes = map(int, stated.get("shape", {}).get("dimensions", ()))
    shape = tuple(None if size < 0 else size for size in sizes)
    try:
        dtype = TEXT if stated["dtype"] in ("string", "str") else parse_dtype(stated["dtype"])
    except ValueError:
        return None
    encoding = "image" if kind == "Image" else stated.get("encoding", "").lower() or "none"
    if encoding == "image":  # Pillow would cut 16-bit colours to 8 bits.
        return (shape, dtype, encoding) if dtype == np.uint8 or shape[-1:] == (1,) else None
    if encoding == "none" or (encoding in _TENSOR_BYTES and dtype != TEXT):
        return shape, dtype, encoding
    raise DataError(f"{encoding!r} is no encoding of {stated['dtype']} values.")


def _fields_by_library(connector: Any, path: Path, lengths: Shape) -> Iterator[Field]:
    classes = library.feature_classes()
    if isinstance(connector, classes.FeaturesDict):
        for name, child in sorted(connector.items()):
            yield from _fields_by_library(child, (*path, name), lengths)
    elif isinstance(connector, classes.Sequence):
        yield from _fields_by_library(connector.feature, path, (*lengths, None))
    else:
        feature = connector.to_json()
        if item := _usual_item(_KINDS.get(feature.get("pythonClassName", "")), feature):
            yield Field(path, lengths, *item)
            return
        stored = connector.get_serialized_info()
        if isinstance(stored, dict):
            raise DataError(f"{'/'.join(path)!r} is a {type(connector).__name__}: it is not read.")
        dtype = np.dtype(stored.np_dtype)
        dtype = TEXT if dtype.kind in "OSU" else dtype
        yield Field(path, lengths, tuple(stored.shape), dtype, finish=connector.decode_example_np)


def _inflated(content: bytes, name: str) -> bytes:
    inflater = zlib.decompressobj()
    inflated = inflater.decompress(content, limits.RECORD_BYTES.value + 1)
    if len(inflated) > limits.RECORD_BYTES.value:
        raise limits.RECORD_BYTES.error(f"{name}, once inflated,")
    if not inflater.eof:
        raise ValueError("the compressed data is cut short.")
    return inflated
