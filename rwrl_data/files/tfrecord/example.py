"""`tf.train.Example` without TensorFlow.

A packed float list has the wire form of `bytes`. Declared so, protobuf hands over all of a
feature's floats in one piece, which NumPy reads in place.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias, cast

import numpy as np
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from rwrl_data.files.tfrecord.records import Origin
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError

# A float32 vector, an int64 vector or a list of byte strings.
Feature: TypeAlias = Array | list[bytes]

_Field = descriptor_pb2.FieldDescriptorProto
_FLOAT = np.dtype("<f4")
# Protobuf builds every feature before we can count them. Up to this size that costs little.
_SMALL_RECORD_BYTES = 2**20
_NOTE_FIELD = 15  # Neither Example nor SequenceExample has it, so TensorFlow passes over it.


class Features(dict[str, Feature]):
    """`note` is what the record has beside them, for this library alone."""

    note = b""
    record, origin = b"", cast(Origin | None, None)  # For reading its pictures in place.


def _example_class(package: str, float_type: Any) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name=package, package=package, syntax="proto3")

    def message(name: str, *fields: tuple[str, Any], repeated: bool = False) -> Any:
        declared = file.message_type.add(name=name)
        for number, (field_name, kind) in enumerate(fields, start=1):
            label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            field = declared.field.add(name=field_name, number=number, label=label)
            if isinstance(kind, str):
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{package}.{kind}"
            else:
                field.type = kind
        return declared

    message("Bytes", ("value", _Field.TYPE_BYTES), repeated=True)
    message("Floats", ("value", float_type), repeated=True)
    message("Integers", ("value", _Field.TYPE_INT64), repeated=True)
    feature = message(
        "Feature", ("strings", "Bytes"), ("floats", "Floats"), ("integers", "Integers")
    )
    feature.oneof_decl.add(name="kind")
    for field in feature.field:
        field.oneof_index = 0
    # A list of entries has a map's wire form, and keeps its order, so output is reproducible.
    message("Entry", ("key", _Field.TYPE_BYTES), ("value", "Feature"))
    message("Features", ("feature", "Entry"), repeated=True)
    example = message("Example", ("features", "Features"), ("note", _Field.TYPE_BYTES))
    example.field[1].number = _NOTE_FIELD
    return message_factory.GetMessages([file])[f"{package}.Example"]


_Standard = _example_class("rwrl_data_standard", _Field.TYPE_FLOAT)
_Packed = _example_class("rwrl_data_packed", _Field.TYPE_BYTES)


def decode_example(record: bytes, origin: Origin | None = None) -> Features:
    """The features of a serialized example. The arrays are read-only."""
    features = _decoded(record)
    if origin:
        features.record, features.origin = record, origin
    return features


def _decoded(record: bytes) -> Features:
    try:
        if len(record) > _SMALL_RECORD_BYTES:
            check_feature_count(record)
        example = _Packed.FromString(record)
        limits.FEATURES.check(len(example.features.feature), "the record")
        features = _features(example)
        check_key_depths(features)
        if _known_bytes(example, features) == len(record):
            return features
        standard = _Standard()
        if standard.MergeFromString(record) != len(record):  # Protobuf 3 only warns of this.
            raise ValueError("it ends early")
        # Unpacked floats were passed over as unknown fields. Protobuf packs them when it writes.
        return _features(_Packed.FromString(standard.SerializeToString()))
    except limits.LimitError:
        raise
    except (DecodeError, ValueError) as error:
        raise DataError(f"this is not a tf.train.Example ({error}).") from None


def check_key_depths(keys: Collection[str]) -> None:
    """Refuses keys that nest too deeply. RWRL separates levels by ':', and RLDS by '/'."""
    most = limits.DEPTH.value
    for key in keys:
        if len(key) >= most and (depth := max(key.count(":"), key.count("/")) + 1) > most:
            raise limits.DEPTH.error(f"the key {key[:40]!r}…", f"{depth:,}")


def _features(example: Any) -> Features:
    features = Features({x.key.decode(): _values(x.value) for x in example.features.feature})
    features.note = example.note
    return features


def _known_bytes(example: Any, features: Mapping[str, Feature]) -> int:
    """How much of the record these features account for."""
    noted = len(encode_example({}, note)) if (note := example.note) else 0
    if all(getattr(values, "dtype", None) is _FLOAT for values in features.values()):
        return noted + _bytes_of_floats(tuple(features), tuple(map(len, features.values())))
    example.DiscardUnknownFields()
    entries = []
    for entry in example.features.feature:
        if isinstance(values := features[entry.key.decode()], list):  # Protobuf would copy them.
            strings = sum(map(field_bytes, map(len, values)))
            entries.append(field_bytes(len(entry.key)) + field_bytes(field_bytes(strings)))
        else:
            entries.append(entry.ByteSize())
    return noted + field_bytes(sum(map(field_bytes, entries)))


def field_bytes(size: int) -> int:
    """With the field's tag, and its length in groups of seven bits."""
    return 1 + (((size | 1).bit_length() + 6) // 7) + size


@functools.lru_cache(maxsize=1024)  # Measuring a message costs more than parsing it.
def _bytes_of_floats(keys: tuple[str, ...], sizes: tuple[int, ...]) -> int:
    return len(encode_example({k: np.zeros(n, _FLOAT) for k, n in zip(keys, sizes, strict=True)}))


def _values(feature: Any) -> Feature:
    pieces = feature.floats.value
    if len(pieces) == 1:
        return np.frombuffer(pieces[0], _FLOAT)
    if feature.HasField("strings"):
        return list(feature.strings.value)
    if feature.HasField("integers"):
        return np.array(feature.integers.value[:], np.int64)
    if any(len(piece) % _FLOAT.itemsize for piece in pieces):
        raise ValueError("a float is split")
    return np.frombuffer(b"".join(pieces), _FLOAT)


def encode_example(features: Mapping[str, Feature], note: bytes = b"") -> bytes:
    example = _Packed(note=note)
    for key, values in features.items():
        feature = example.features.feature.add(key=key.encode()).value
        if isinstance(values, list):
            feature.strings.value.extend(values)
            feature.strings.SetInParent()
        elif values.dtype == np.int64:
            feature.integers.value.extend(values.ravel().tolist())
            feature.integers.SetInParent()
        elif values.size:
            feature.floats.value.append(values.astype(_FLOAT, copy=False).tobytes())
        else:
            feature.floats.SetInParent()
    return example.SerializeToString()


def kind_of(values: Feature) -> str:
    """TensorFlow's name for this kind of feature."""
    if isinstance(values, list):
        return "bytes list"
    return "int64 list" if values.dtype == np.int64 else "float list"


def check_feature_count(record: bytes) -> None:
    """Hops from feature to feature, and stops at the limit. Stray fields count too."""
    fields = (
        field
        for number, start, stop in _fields(record, 0, len(record))
        for field in itertools.chain([None], _fields(record, start, stop) if number == 1 else ())
    )
    if list(itertools.islice(fields, limits.FEATURES.value + 1, limits.FEATURES.value + 2)):
        raise limits.FEATURES.error("the record")


def _fields(record: bytes, position: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The number of each field of a message, and the bounds of its content, if it has a length."""
    while position < stop:
        tag, position = _varint(record, position)
        wire_type, length = tag & 7, 0
        if wire_type == 2:
            length, position = _varint(record, position)
        elif wire_type == 0:
            _, position = _varint(record, position)
        elif wire_type in (1, 5):
            position += 8 if wire_type == 1 else 4
        else:
            raise ValueError(f"a field has the wire type {wire_type}")
        yield tag >> 3, position, position + length
        position += length


def _varint(record: bytes, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    value = 0
    for index, byte in enumerate(record[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number doesn't end")
