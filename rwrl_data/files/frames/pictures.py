"""Frames that are stored one by one, as JPEG or PNG."""

import io
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

from rwrl_data.files.frames.track import ADDRESS, UINT8, Address, Size, Track, read_exactly
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array, offsets

JPEG, PNG = "jpeg", "png"

_JPEG_OPENING = b"\xff\xd8"
_JPEG_QUALITY, _SMALL_SIDE = 95, 128
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# libjpeg's warnings of lost pixels. Stray bytes before a marker are a habit of webcams.
_JPEG_DAMAGE = re.compile(r"Premature end|Corrupt JPEG data: (?!\d+ extraneous)")
# A damaged picture may also end early, and leave many. A camera's padding is all zeros.
_STRAY_BYTES = re.compile(r"(\d\d+) extraneous bytes before marker 0xd9")


class Pictures(Track):
    is_bgr = False

    def decode(
        self,
        file: BinaryIO,
        addresses: Sequence[Address],
        buffers: Sequence[Array | None],
        size: Size,
    ) -> Iterator[Array]:
        for address, buffer in zip(addresses, buffers, strict=True):
            content = self.content(file, address)
            yield decode_picture(content, self.shape, self.dtype, buffer, self.is_bgr)

    def content(self, file: BinaryIO, address: Address) -> bytes:
        start, size, checksum = address
        content = read_exactly(file, start, size)
        if google_crc32c.value(content) != checksum:
            raise ValueError("the frame's bytes aren't those that were indexed, so it is damaged.")
        return content


class BgrPictures(Pictures):
    """Pictures with red and blue exchanged, as OpenCV writes them when it is given RGB."""

    is_bgr = True


def addresses_of(contents: Sequence[bytes], starts: Sequence[int] | None = None) -> Array:
    """For pictures at these offsets; by default, one after the other."""
    addresses = np.empty(len(contents), ADDRESS)
    addresses["size"] = list(map(len, contents))
    addresses["checksum"] = list(map(google_crc32c.value, contents))
    addresses["start"] = offsets(addresses["size"])[:-1] if starts is None else starts
    return addresses


def codec_of(content: bytes) -> str:
    return JPEG if content.startswith(_JPEG_OPENING) else PNG


def spec_of(content: bytes) -> tuple[tuple[int, int, int], np.dtype[Any]]:
    """The shape and dtype that hold a picture's values, from its header."""
    with _opened(content) as image:
        channels = 3 if image.mode in ("P", "CMYK") else len(image.getbands())
        dtype = np.dtype(np.uint16) if image.mode.startswith("I") else UINT8
        return (image.height, image.width, channels), dtype


def decode_picture(
    content: bytes,
    shape: tuple[int | None, ...],
    dtype: np.dtype[Any],
    buffer: Array | None = None,
    is_bgr: bool = False,
) -> Array:
    """`shape` is [height, width] or [height, width, channels], with None for any size.

    Beside uint8, one channel may be of uint16, or of float32 whose bytes are four channels.
    A colour JPEG goes straight into `buffer`, which is then returned.
    """
    if shape[2:] == (3,) and dtype == UINT8 and content.startswith(_JPEG_OPENING):
        import simplejpeg

        try:
            if buffer is None:  # Otherwise the buffer's size bounds what a header can ask for.
                height, width, *_ = simplejpeg.decode_jpeg_header(content)
                _check_size(height, width, 3, shape)
            pixels = simplejpeg.decode_jpeg(content, "BGR" if is_bgr else "RGB", buffer=buffer)
            if pixels.shape == shape:
                return pixels if buffer is None else buffer
        except ValueError as error:  # Pillow reads the rarer kinds, but passes over damage.
            if _shows_damage(str(error), content):
                raise
    pixels = _decoded_by_pillow(content, shape, dtype)
    return pixels[..., ::-1] if is_bgr else pixels


def encode_png(pixels: Array) -> bytes:
    """From uint8 [height, width], or [height, width, channels] with up to four channels."""
    from PIL import Image

    content = io.BytesIO()
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    image.save(content, format="PNG", compress_level=1)
    return content.getvalue()


def fits_jpeg(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return dtype == UINT8 and len(shape) >= 2 and shape[2:] in ((), (1,), (3,)) and 0 not in shape


def encode_jpeg(pixels: Array) -> bytes:
    import simplejpeg

    # Colours at half resolution make decoding faster, but blur a small image's details.
    sampling = "420" if min(pixels.shape[:2]) > _SMALL_SIDE else "444"
    colours, sampling = ("RGB", sampling) if pixels.shape[2:] == (3,) else ("GRAY", "Gray")
    planes = np.ascontiguousarray(pixels).reshape(*pixels.shape[:2], -1)
    return bytes(simplejpeg.encode_jpeg(planes, _JPEG_QUALITY, colours, sampling, fastdct=False))


def _shows_damage(complaint: str, content: bytes) -> bool:
    if stray := _STRAY_BYTES.search(complaint):
        return any(content[: content.rfind(b"\xff\xd9")][-int(stray[1]) :])
    return bool(_JPEG_DAMAGE.search(complaint))


def _opened(content: bytes) -> Any:
    from PIL import Image, UnidentifiedImageError

    try:  # Pillow would hand some other kinds to other programs.
        return Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "BMP", "GIF", "WEBP"))
    except UnidentifiedImageError:
        raise ValueError("the bytes are no JPEG or PNG image.") from None


def _check_size(height: int, width: int, channels: int, shape: tuple[int | None, ...]) -> None:
    if any(size not in (None, own) for size, own in zip(shape, (height, width), strict=False)):
        raise ValueError(f"an image is of the size {[height, width]}, not {list(shape[:2])}.")
    limits.RECORD_BYTES.check(height * width * channels, "an image")


def _decoded_by_pillow(
    content: bytes, shape: tuple[int | None, ...], dtype: np.dtype[Any]
) -> Array:
    from PIL import Image

    with _opened(content) as image:
        found = (image.height, image.width)
        _check_size(*found, len(image.getbands()), shape)
        if dtype == np.uint8:
            if image.mode.startswith("I"):  # Pillow clips 16 bits; TensorFlow keeps the high 8.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            channels = shape[2] if len(shape) > 2 else 1
            pixels = np.asarray(image.convert(_MODES[channels]) if channels else image)
        elif dtype == np.float32 and image.mode == "RGBA":
            pixels = np.asarray(image).view("<f4")
        elif dtype == np.uint16 and image.mode.startswith("I"):
            pixels = np.asarray(image)
        else:
            raise ValueError(f"an image of the mode {image.mode} holds no {dtype} values.")
    return pixels.astype(dtype, copy=False).reshape(*found, *([-1] if len(shape) > 2 else []))
