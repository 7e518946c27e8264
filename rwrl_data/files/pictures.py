"""Frames that are stored as PNG or JPEG."""

import io
from typing import Any

import numpy as np

from rwrl_data.support import limits
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import require

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def decode_picture(content: bytes, shape: tuple[int | None, ...], dtype: np.dtype[Any]) -> Array:
    """`shape` is [height, width] or [height, width, channels], with None for any size.

    Beside uint8, one channel may be of uint16, or of float32 whose bytes are four channels.
    """
    pillow = require("PIL.Image", "rlds", "Reading encoded images")
    # Pillow would hand some other kinds to other programs.
    with pillow.open(io.BytesIO(content), formats=("PNG", "JPEG", "BMP", "GIF", "WEBP")) as opened:
        image = opened
        found = (image.height, image.width)
        if any(size not in (None, own) for size, own in zip(shape, found, strict=False)):
            raise ValueError(f"an image is of the size {list(found)}, not {list(shape[:2])}.")
        limits.RECORD_BYTES.check(image.height * image.width * len(image.getbands()), "an image")
        if dtype == np.uint8:
            if image.mode.startswith("I"):  # Pillow clips 16 bits; TensorFlow keeps the high 8.
                image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            channels = shape[2] if len(shape) > 2 else 1
            pixels = np.asarray(image.convert(_MODES[channels]) if channels else image)
        elif dtype == np.float32 and image.mode == "RGBA":
            pixels = np.asarray(image).view("<f4")
        elif dtype == np.uint16 and image.mode.startswith("I"):
            pixels = np.asarray(image)
        else:
            raise ValueError(f"an image of the mode {image.mode} holds no {dtype} values.")
    return pixels.astype(dtype, copy=False).reshape(*found, *([-1] if len(shape) > 2 else []))


def encode_png(pixels: Array) -> bytes:
    """From uint8 [height, width, 1, 3 or 4]."""
    pillow = require("PIL.Image", "rlds", "Writing images")
    content = io.BytesIO()
    image = pillow.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.save(content, format="PNG", compress_level=1)
    return content.getvalue()
