"""A record's list of JPEG or PNG pictures as `Frames`, which stay in the shard if they can."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.files import ranges
from rwrl_data.files.frames import pictures
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.locations import Location, Stamp
from rwrl_data.files.tfrecord.example import Feature, Features, field_bytes
from rwrl_data.support.errors import DataError


def frames_in(
    features: Mapping[str, Feature],
    key: str,
    rows: int,
    shape: tuple[Any, ...],
    dtype: np.dtype[Any],
    kind: type[pictures.Pictures] = pictures.Pictures,
) -> Frames:
    """Where `shape` has None, the first picture gives the size."""
    contents = features.get(key)
    if not isinstance(contents, list) or len(contents) != rows:
        raise DataError(f"{key!r} is not a list with a picture for each of the {rows:,} rows.")
    if None in shape:
        found, _ = pictures.spec_of(contents[0])
        shape = tuple(
            own if size is None else size for size, own in zip(shape, found, strict=False)
        )
    if not isinstance(features, Features) or features.origin is None:
        return Frames.of_pictures(contents, shape, dtype, kind)
    (file, offset), record, starts, end = features.origin, features.record, [], 0
    for content in contents:
        start = end + field_bytes(len(content)) - len(content)  # If it follows the one before it.
        start = start if record.startswith(content, start) else record.index(content)
        starts.append(offset + start)
        end = start + len(content)
    if not file.is_local:
        ranges.remember(file, ranges.Piece(offset, record))
    track = _track(kind, file, file.stamp, pictures.codec_of(contents[0]), shape, dtype)
    return Frames(track, pictures.addresses_of(contents, starts))


@functools.lru_cache(maxsize=256)
def _track(
    kind: type[pictures.Pictures], file: Location, stamp: Stamp, *facts: Any
) -> pictures.Pictures:
    """One for all episodes of a shard, so that a batch opens the shard once."""
    return kind(file, *facts)
