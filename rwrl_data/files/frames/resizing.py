"""What `image_size` and `rd.resize` mean."""

from typing import Any, NamedTuple

import numpy as np

from rwrl_data.support.arguments import whole_number
from rwrl_data.support.arrays import TEXT, Array, as_array
from rwrl_data.support.errors import unknown_name

FITS = ("stretch", "pad")

_MOST_CHANNELS = 16


def resize(images: Any, size: tuple[int, int], *, fit: str = "stretch") -> Array:
    """Images at another size, as `image_size` gives them: for a policy's live frames.

    The filter is antialiased bilinear, as in Pillow and torchvision.

    Args:
        images: [..., height, width, channels] with up to 16 channels. Otherwise the last two axes
            are the height and the width, as in grey and channel-first images.
        size: (height, width).
        fit: "stretch" fills the size. "pad" keeps the aspect, with black bars on both sides.

    Returns:
        A new array of the same dtype.

    Raises:
        ValueError: `images` has fewer than two axes, or `size` or `fit` is not as above.

    Example:
        >>> frame = np.full((480, 640, 3), 200, np.uint8)
        >>> rd.resize(frame, (8, 8), fit="pad")[:, 0, 0].tolist()
        [0, 200, 200, 200, 200, 200, 200, 0]
    """
    wanted, array = Resize.of("size", size, fit), as_array(images, "images")
    if array.ndim < 2 or array.dtype == TEXT or 0 in array.shape[-2:]:
        raise ValueError(
            f"images must be numbers of the shape [..., height, width, channels], not "
            f"{array.dtype}{list(array.shape)}."
        )
    return wanted.of_frames(array, array.shape[-3:])


class Resize(NamedTuple):
    height: int
    width: int
    fit: str

    @classmethod
    def of(cls, option: str, size: Any, fit: str) -> "Resize":
        if fit not in FITS:
            raise unknown_name("fit", fit, FITS)
        if isinstance(size, str) or np.shape(size) != (2,):
            raise ValueError(f"{option} must be (height, width), such as (224, 224), not {size!r}.")
        height, width = (whole_number(f"A side of {option}", side) for side in size)
        return cls(height, width, fit)

    def shape_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """What a frame of this shape becomes."""
        if _has_channels_last(shape):
            return (*shape[:-3], self.height, self.width, shape[-1])
        return (*shape[:-2], self.height, self.width)

    def scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """What an image of this size is scaled to, before any bars are added."""
        if self.fit != "pad":
            return self.height, self.width
        scale = min(self.height / height, self.width / width)
        return max(round(height * scale), 1), max(round(width * scale), 1)

    def of_frames(self, frames: Array, frame_shape: tuple[int, ...]) -> Array:
        """For any leading axes before those of `frame_shape`."""
        leading = frames.shape[: frames.ndim - len(frame_shape)]
        result = np.empty((*leading, *self.shape_for(frame_shape)), frames.dtype)
        for index in np.ndindex(leading):
            self.write(frames[index], result[index])
        return result

    def write(self, frame: Array, result: Array) -> None:
        if not _has_channels_last(frame.shape):
            frame, result = frame[..., None], result[..., None]
        height, width = self.scaled_size(*frame.shape[-3:-1])
        if self.fit == "pad":
            top, left = (self.height - height) // 2, (self.width - width) // 2
            result[...] = 0
            result = result[..., top : top + height, left : left + width, :]
        for index in np.ndindex(frame.shape[:-3]):
            image, scaled = frame[index], result[index]
            if image.shape == scaled.shape:
                scaled[...] = image
            elif image.dtype == np.uint8 and image.shape[2] == 3:
                scaled[...] = _bilinear(image, height, width)
            else:  # Pillow would take a fourth channel for opacity, and weigh the others by it.
                for channel in range(image.shape[2]):
                    scaled[..., channel] = _bilinear(image[..., channel], height, width)


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 3 and shape[-1] <= _MOST_CHANNELS and not shape[-3] <= 4 < shape[-1]


def _bilinear(image: Array, height: int, width: int) -> Array:
    from PIL import Image

    given = Image.fromarray(image if image.dtype == np.uint8 else image.astype(np.float32))
    scaled = np.asarray(given.resize((width, height), Image.BILINEAR))  # type: ignore[attr-defined]
    return scaled if image.dtype.kind == "f" or image.dtype == np.uint8 else scaled.round()
