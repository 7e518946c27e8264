"""The options `keys`, `images` and `image_size`, for every format.

A format gives arrays, or `Frames` where it can leave its images encoded. All else happens here.
"""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rwrl_data.core.episode import decoded
from rwrl_data.files.frames import pictures
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.frames.resizing import Resize
from rwrl_data.formats.converting import ConvertingReader
from rwrl_data.formats.reader import Contents, Placed, Reader
from rwrl_data.formats.request import ReadOptions
from rwrl_data.store.layout import Layout, Leaf, select, select_paths
from rwrl_data.support import limits
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.errors import DataError
from rwrl_data.support.memory import check_pixels_fit
from rwrl_data.support.nests import Path, path_name
from rwrl_data.support.threads import decoding_threads, mapped

_DIGESTED_EPISODES = 32
_LABELS = re.compile("seg|mask|label", re.IGNORECASE)
_SMALLER = 'Pass images="encoded" to leave them in their files, cache=FOLDER to map them from disk'


def with_image_options(reader: Reader) -> Reader:
    options = reader.request.options
    is_plain = options.keys is None and options.image_size is None and options.images != "jpeg"
    return reader if is_plain and not reader.layout.encoded else ImageReader(reader)


def refuse_too_many_pixels(reader: Reader) -> None:
    if size := sum(leaf.nbytes for leaf in reader.layout.packed if len(leaf.shape) >= 2):
        remedy = f"{_SMALLER}, a smaller image_size=, or fewer keys=."
        check_pixels_fit(size * reader.least_rows(), f"The images of {reader.request.name}", remedy)


class ImageReader(ConvertingReader):
    """The episodes of `stored`, with the leaves that were asked for, in the form asked for."""

    def __init__(self, stored: Reader) -> None:
        super().__init__(stored)
        options = stored.request.options
        observed = stored.layout.under("observation")
        kept = select(observed, options.keys, flat=False)
        self._resizes = _resizes(kept, options)
        for path in self._resizes:
            if _LABELS.search(path[-1]) and not isinstance(options.image_size, Mapping):
                self.request.warn(
                    f"{self.request.name}: image_size blends neighbouring pixels, which spoils "
                    f"{path_name(path)!r} if it holds labels. Give image_size as a dict of the "
                    "cameras, or leave that leaf out with keys=."
                )
        leaves = [self._resized(x) for x in stored.layout.leaves if x in kept or x not in observed]
        self._images = options.images or stored.default_images
        encoded = {} if self._images == "decoded" else dict(stored.layout.encoded)
        self._to_jpeg: set[Path] = set()
        if self._images == "jpeg":
            fitting = {x.path for x in leaves if pictures.fits_jpeg(x.shape, x.dtype)}
            self._to_jpeg = fitting & {leaf.path for leaf in kept}
        self.layout = Layout(leaves, encoded | dict.fromkeys(self._to_jpeg, pictures.JPEG))
        self._decodes = bool(self._to_jpeg) or any(
            leaf.path in stored.layout.encoded for leaf in self.layout.packed
        )

    def converted(self, episodes: Iterator[Placed]) -> Iterator[Placed]:
        for number, place, (leaves, entry) in episodes:
            is_named = number < 0 or "episode " in place.rpartition(",")[2]
            of_frames = place if is_named else f"{place}, episode {number}"
            try:
                own = {
                    x.path: self._converted(x, leaves[x.path], of_frames)
                    for x in self.layout.leaves
                }
            except DataError as error:
                self.fault(error)
            else:
                yield Placed(number, place, (own, entry))

    @functools.cached_property
    def contents(self) -> Contents:
        if self._decodes and self.request.on_fault:  # Only decoding tells which are damaged.
            return super().contents
        contents, scale = (
            self._stored.contents,
            self.layout.row_bytes / self._stored.layout.row_bytes,
        )
        return contents._replace(sizes=np.ceil(contents.sizes * scale).astype(np.int64))

    def fingerprint(self) -> str:
        # Encoded episodes are small in memory, however long they take to read.
        return self.digest(_DIGESTED_EPISODES)

    def expected_rows(self) -> int:
        return self.least_rows()

    def _resized(self, leaf: Leaf) -> Leaf:
        resize = self._resizes.get(leaf.path)
        return dataclasses.replace(leaf, shape=resize.shape_for(leaf.shape)) if resize else leaf

    def _converted(self, leaf: Leaf, values: Any, place: str) -> Any:
        resize = self._resizes.get(leaf.path)
        if leaf.path in self._stored.layout.encoded and not isinstance(values, Frames):
            values = Frames.of_pixels(values)  # A pattern may match npz files beside HDF5.
        if isinstance(values, Frames):
            values = dataclasses.replace(values, place=f"{place}, {leaf.name!r}", resize=resize)
            if leaf.path not in self.layout.encoded:
                subject = f'{values.place}, decoded in place of images="encoded",'
                limits.RECORD_BYTES.check(values.decoded_bytes, subject)
                return decoded(values)
        elif resize:
            values = resize.of_frames(values, values.shape[1:])
        if leaf.path not in self._to_jpeg:
            return values
        pieces = values.in_pieces() if isinstance(values, Frames) else [values]
        contents = [x for piece in pieces for x in _as_jpeg(piece)]
        frames = Frames.of_pictures(contents, leaf.shape, leaf.dtype)
        return dataclasses.replace(frames, place=f"{place}, {leaf.name!r}")


def _as_jpeg(pixels: Array) -> list[bytes]:
    threads = decoding_threads()
    parts = np.array_split(pixels, threads)
    encoded = mapped(lambda part: list(map(pictures.encode_jpeg, part)), parts, threads)
    return [content for part in encoded for content in part]


def _resizes(observed: list[Leaf], options: ReadOptions) -> dict[Path, Resize]:
    """For each leaf that `image_size` changes."""
    sizes, asked = dict[Leaf, tuple[int, int]](), options.image_size
    if isinstance(asked, Mapping):
        possible = {x.path: x for x in observed if len(x.shape) >= 2 and x.dtype != TEXT}
        for name, size in asked.items():  # They are sorted, so a leaf's name follows its dict's.
            paths = select_paths([x.path for x in observed], name, "image_size") & possible.keys()
            if not paths:
                raise ValueError(f"image_size names {name!r}, which is no image.")
            sizes |= {possible[path]: size for path in paths}
    elif asked is not None:
        sizes = {leaf: asked for leaf in observed if leaf.is_image}
        if not sizes:
            raise ValueError(
                "image_size is for the observation's uint8 images, and there is none. For other "
                "leaves, pass a dict such as {'depth': (64, 64)}."
            )
    resizes = {leaf: Resize(*size, options.image_fit) for leaf, size in sizes.items()}
    return {leaf.path: x for leaf, x in resizes.items() if x.shape_for(leaf.shape) != leaf.shape}
