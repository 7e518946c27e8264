"""Which feature each leaf becomes when LeRobot is written, and how its values are stored."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow

from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.frames.pictures import encode_png
from rwrl_data.formats.lerobot.names import leaf_paths
from rwrl_data.formats.notes import storable_paths
from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array

# LeRobot's own columns, which the writer fills in.
BOOKKEEPING = {
    "timestamp": np.float32,
    "frame_index": np.int64,
    "episode_index": np.int64,
    "index": np.int64,
    "task_index": np.int64,
}
_RESERVED = (*BOOKKEEPING, "task", "observation", "action", "reward", "discount", "is_terminal")
_LEAST_VIDEO_SIDE, _LEAST_IMAGE_SIDE, _MOST_AXES = 64, 8, 5


class Feature(NamedTuple):
    """`dtype` is LeRobot's: 'video', 'image', 'string', or the name of NumPy's."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    is_channels_first: bool = False

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("video", "image")

    def pixels(self, frames: Array | Frames) -> Iterator[Array]:
        """A camera's frames as [frames, height, width, channels], a few at a time."""
        for piece in frames.in_pieces() if isinstance(frames, Frames) else [frames]:
            piece = np.moveaxis(piece, 1, -1) if self.is_channels_first else piece
            yield piece.reshape(len(piece), *self.shape)

    def column(self, values: Array | Frames) -> Any:
        if self.dtype == "image":
            pictures = [encode_png(frame) for piece in self.pixels(values) for frame in piece]
            kind = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
            return pyarrow.array([{"bytes": content} for content in pictures], kind)
        column = pyarrow.array(
            np.ravel(values), pyarrow.string() if self.dtype == "string" else None
        )
        for size in () if self.shape == (1,) else self.shape[::-1]:
            column = pyarrow.ListArray.from_arrays(np.arange(0, len(column) + 1, size), column)
        return column


def table_of(columns: Mapping[Feature, Array | Frames]) -> Any:
    """The rows of a Parquet file, which has no video."""
    arrays = {x: x.column(values) for x, values in columns.items() if x.dtype != "video"}
    fields = [pyarrow.field(x.name, arrays[x].type, metadata=_extension(x)) for x in arrays]
    return pyarrow.table(list(arrays.values()), pyarrow.schema(fields))


def _extension(feature: Feature) -> dict[str, str] | None:
    """LeRobot's editing tools need the package datasets' mark on an array of several axes."""
    if feature.is_camera or (axes := len(feature.shape)) == 1:
        return None
    return {
        "ARROW:extension:name": f"datasets.features.features.Array{axes}DExtensionType",
        "ARROW:extension:metadata": json.dumps([feature.shape, feature.dtype]),
    }


def features_of(layout: Layout, is_from_lerobot: bool) -> tuple[dict[Leaf, Feature], list[str]]:
    """The leaves that are written, and a sentence for each that reading gives back otherwise."""
    made_anew = {("extras", name) for name in BOOKKEEPING if is_from_lerobot}
    leaves = [
        leaf
        for leaf in layout.leaves
        if leaf.path not in made_anew and (leaf.path, leaf.dtype) != (("extras", "task"), TEXT)
    ]
    losses = [f"{x.name!r} is left out: no feature is {x.describe()}." for x in leaves if _unfit(x)]
    leaves = [leaf for leaf in leaves if not _unfit(leaf)]
    reserved = {("extras", "next", "reward"), *(("extras", name) for name in _RESERVED)}
    paths = storable_paths([leaf.path for leaf in leaves], "/\\\0", reserved)
    paths |= {REWARD: ("next", "reward"), DISCOUNT: DISCOUNT}
    features: dict[Leaf, Feature] = {}
    for leaf in leaves:
        name = ".".join(paths[leaf.path][leaf.path[0] == "extras" :])
        while any(name == other.name for other in features.values()):
            name += "_"
        features[leaf] = _feature(name, leaf)
    cameras = [x.name for x in features.values() if x.is_camera]
    read_as = leaf_paths([x.name for x in features.values()], cameras, None)
    for leaf, feature in features.items():
        shape = () if feature.shape == (1,) else feature.shape
        if not feature.is_camera and shape[2:] == (3,) and min(shape[:2]) >= _LEAST_IMAGE_SIDE:
            losses.append(
                f"{leaf.name!r} is stored as numbers: a camera is uint8, and in the observation. "
                "Make it so with episodes.replace."
            )
        if (read_as[feature.name], shape) != (leaf.path, leaf.shape):
            losses.append(
                f"{leaf.name!r} {list(leaf.shape)} is the feature {feature.name!r}, which is read "
                f"as {nests.path_name(read_as[feature.name])!r} {list(shape)}."
            )
    return features, losses


def _unfit(leaf: Leaf) -> bool:
    return not leaf.width or len(leaf.shape) > _MOST_AXES or (leaf.dtype == TEXT and leaf.width > 1)


def _feature(name: str, leaf: Leaf) -> Feature:
    if leaf.dtype == TEXT:
        return Feature(name, "string", (1,))
    shape = leaf.shape
    is_channels_first = len(shape) == 3 and shape[0] in (1, 3) and shape[2] > 4
    shape = (*shape[1:], shape[0]) if is_channels_first else shape
    is_camera = leaf.is_image and leaf.path[0] == "observation" and shape[2:] in ((1,), (3,))
    if not is_camera or min(shape[:2]) < _LEAST_IMAGE_SIDE:
        return Feature(name, leaf.dtype.name, leaf.shape or (1,))
    # AV1 takes only even sides, and in a small image it would blur what matters.
    fits_video = shape[2] == 3 and all(x >= _LEAST_VIDEO_SIDE and x % 2 == 0 for x in shape[:2])
    return Feature(name, "video" if fits_video else "image", shape, is_channels_first)
