"""Writing frames as an MP4 or a GIF."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from rwrl_data.files.atomic import atomic_file
from rwrl_data.files.locations import PathLike
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import require

_THREADS = "/proc/self/task"
_MOST_PENDING_FRAMES = 1000  # More than an encoder holds back, on any number of threads.
_GUESSED_COMPRESSION = 20


class VideoWriter(contextlib.ExitStack):
    """An MP4 of RGB frames with even sides. It is complete when its `with` block ends."""

    def __init__(
        self, file: Any, rate: float, shape: tuple[int, ...], codec: str, options: Mapping[str, str]
    ) -> None:
        super().__init__()
        os.environ.setdefault(
            "SVT_LOG", "1"
        )  # The AV1 encoder has no other switch for its chatter.
        self._av = av = _av()
        self._container = self.enter_context(av.open(file, "w", format="mp4"))
        exact_rate = Fraction(rate).limit_denominator(1001)
        self._stream = stream = self._container.add_stream(codec, exact_rate, dict(options))
        stream.height, stream.width, stream.pix_fmt = *shape[:2], "yuv420p"
        with _keeping_priority():
            stream.codec_context.open()
        self._converter = av.video.reformatter.VideoReformatter()
        self.num_frames = 0
        self._packet_sizes: list[int] = []
        self.callback(self._encode, None)

    @property
    def expected_bytes(self) -> float:
        """Of the frames so far. Unlike the file's size, it doesn't depend on threads' timing."""
        settled = self._packet_sizes[: max(self.num_frames - _MOST_PENDING_FRAMES, 0)]
        guess: float = 3 * self._stream.height * self._stream.width / _GUESSED_COMPRESSION
        return self.num_frames * (sum(settled) / len(settled) if settled else guess)

    def add(self, frames: Iterable[Array]) -> None:
        for pixels in frames:
            frame = self._av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24")
            frame = self._converter.reformat(frame, format="yuv420p", threads=1)
            frame.pts, self.num_frames = self.num_frames, self.num_frames + 1
            self._encode(frame)

    def _encode(self, frame: Any) -> None:
        packets = self._stream.encode(frame)
        self._packet_sizes += [packet.size for packet in packets]
        self._container.mux(packets)


@contextlib.contextmanager
def _keeping_priority() -> Iterator[None]:
    """Run as root, the AV1 encoder gives real-time priority to the caller and its own threads."""
    if sys.platform != "linux":
        yield
        return
    policy, parameters, before = (
        os.sched_getscheduler(0),
        os.sched_getparam(0),
        os.listdir(_THREADS),
    )
    try:
        yield
    finally:
        for thread in (0, *map(int, set(os.listdir(_THREADS)) - set(before))):
            with contextlib.suppress(OSError):  # It has ended, or nothing could be changed.
                os.sched_setscheduler(thread, policy, parameters)


def checked_clip_path(path: PathLike) -> Path:
    """Checks the suffix and the encoder, and makes the folder, before any frame is drawn."""
    path = Path(path).expanduser().absolute()
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"video must be the path of a .gif or an .mp4 file, not {str(path)!r}.")
    if path.suffix.lower() == ".mp4":
        _av()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_clip(path: Path, frames: Iterable[Array], rate: float) -> None:
    """A video to watch, of the kind that its suffix says. It is written whole or not at all."""
    from PIL import Image

    first = next(rest := iter(frames))
    with atomic_file(path) as file:
        if path.suffix.lower() == ".gif":
            options = {"append_images": map(Image.fromarray, rest), "duration": 1000 / rate}
            Image.fromarray(first).save(file, "GIF", save_all=True, loop=0, **options)
            return
        height, width = (side - side % 2 for side in first.shape[:2])
        with VideoWriter(file, rate, (height, width), "libx264", {"preset": "veryfast"}) as video:
            video.add(frame[:height, :width] for frame in itertools.chain([first], rest))


def _av() -> Any:
    return require("av", "video", "Writing an MP4")
