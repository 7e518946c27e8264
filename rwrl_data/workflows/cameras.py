"""Which leaves are worth looking at as pictures, and their frames as RGB."""

from typing import Any

import numpy as np

from rwrl_data.store.layout import Leaf
from rwrl_data.support.arrays import TEXT, Array

_CHANNELS, _LEAST_SIDE = (1, 3, 4), 8


def is_picture(leaf: Leaf) -> bool:
    """Whether a leaf has two sides and 1, 3 or 4 channels, or is rows of bytes."""
    if leaf.dtype == TEXT or len(leaf.shape) not in (2, 3):
        return False
    if len(leaf.shape) == 2:
        return leaf.dtype == np.uint8 and min(leaf.shape) >= _LEAST_SIDE
    *sides, channels = leaf.shape[::-1] if _has_channels_first(leaf.shape) else leaf.shape
    return channels in _CHANNELS and min(sides) >= _LEAST_SIDE


def channels_last(frames: Any) -> Array:
    """Frames of such a leaf as [frames, height, width, channels]. It decodes `Frames`."""
    pixels = np.asarray(frames)
    if pixels.ndim == 3:
        return pixels[..., None]
    return np.moveaxis(pixels, 1, -1) if _has_channels_first(pixels.shape[1:]) else pixels


def as_rgb(pixels: Array, black: float, white: float) -> Array:
    """uint8 with three channels, from channels last. Of four channels it takes three."""
    pixels = pixels[..., :3]
    if pixels.dtype != np.uint8 or (black, white) != (0, 255):
        with np.errstate(invalid="ignore", over="ignore"):  # Halves can't overflow.
            levels = (pixels.astype(np.float64) / 2 - black / 2) / ((white / 2 - black / 2) or 1)
        pixels = (255 * np.nan_to_num(levels).clip(0, 1)).round().astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:-1], 3)))


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    return shape[0] in _CHANNELS and shape[-1] not in _CHANNELS
