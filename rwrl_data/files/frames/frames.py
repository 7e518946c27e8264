"""`Frames`, an array of frames that are still encoded; and decoding any choice of them."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from rwrl_data.files.frames import pictures
from rwrl_data.files.frames.pictures import Pictures
from rwrl_data.files.frames.raw import RAW, RawFrames
from rwrl_data.files.frames.resizing import Resize
from rwrl_data.files.frames.track import ADDRESS, Address, Track
from rwrl_data.files.locations import ChangedError, Location
from rwrl_data.files.ranges import Piece, fetch
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError
from rwrl_data.support.limits import LimitError
from rwrl_data.support.threads import decoding_threads, mapped

_PIECE_BYTES = 2**28
_LEAST_BYTES_A_THREAD = 2**20  # Fewer pixels don't repay starting it.
_TASKS_A_THREAD = 4  # Several, so that a thread with cheap frames takes over from the others.


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Frames:
    """Stands in for an array of [frames, *frame_shape]. Indexing keeps it encoded.

    Attributes:
        addresses: of its frames in the track.
        place: for errors, such as "FILE, episode 3". They add the frame's index as the step.
        resize: what is done to each frame once it is decoded.
    """

    track: Track
    addresses: Array
    place: str = ""
    resize: Resize | None = None

    @classmethod
    def of_pictures(
        cls,
        contents: Sequence[bytes],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        kind: type[Pictures] = Pictures,
    ) -> "Frames":
        """Holds the pictures' bytes."""
        codec = pictures.codec_of(contents[0] if contents else b"")
        track = kind(b"".join(contents), codec, shape, dtype)
        return cls(track, pictures.addresses_of(contents))

    @classmethod
    def of_pixels(cls, pixels: Array) -> "Frames":
        """Holds a copy, for decoded frames that join encoded ones."""
        addresses, size = np.zeros(len(pixels), ADDRESS), pixels[0].nbytes
        addresses["start"], addresses["size"] = np.arange(len(pixels)) * size, size
        return cls(RawFrames(pixels.tobytes(), RAW, pixels.shape[1:], pixels.dtype), addresses)

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, key: slice | Array) -> "Frames":
        return Frames(self.track, self.addresses[key], self.place, self.resize)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self.decoded(range(len(self)))

    @property
    def shape(self) -> tuple[int, ...]:
        stored = self.track.shape
        return len(self), *(self.resize.shape_for(stored) if self.resize else stored)

    @property
    def ndim(self) -> int:
        return 1 + len(self.track.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.track.dtype

    @property
    def nbytes(self) -> int:
        """What it takes in memory now."""
        is_held = isinstance(self.track.source, bytes)
        return self.addresses.nbytes + (self.stored_bytes if is_held else 0)

    @property
    def stored_bytes(self) -> int:
        return int(self.track.stored_sizes(self.addresses).sum())

    @property
    def decoded_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def are_pictures(self) -> bool:
        """Whether each frame is stored as a JPEG or PNG of exactly its pixels."""
        return isinstance(self.track, Pictures) and not self.track.is_bgr and self.resize is None

    def signature(self) -> Array:
        """Tells these frames from others, without reading them."""
        is_padded = self.resize is not None and self.resize.fit == "pad"
        return np.append(self.track.signature(self.addresses).astype(np.int64), is_padded)

    def decoded(self, steps: Sequence[int]) -> Array:
        pixels = np.empty((len(steps), *self.shape[1:]), self.dtype)
        decode(zip(itertools.repeat(self), steps, pixels))
        return pixels

    def in_pieces(self) -> Iterator[Array]:
        """All frames decoded, in bounded memory."""
        size = max(_PIECE_BYTES * len(self) // max(self.decoded_bytes, 1), 1)
        return (self.decoded(range(len(self))[at : at + size]) for at in range(0, len(self), size))

    def as_pictures(self) -> list[bytes]:
        """Each frame's own JPEG or PNG. Any other frame is made a PNG, which loses nothing."""
        if not self.are_pictures:
            return [pictures.encode_png(frame) for piece in self.in_pieces() for frame in piece]
        assert isinstance(self.track, Pictures)
        contents: list[bytes] = []
        addresses = self.addresses.tolist()
        fetched = _fetched([[_Wanted(x, self, step, []) for step, x in enumerate(addresses)]])
        try:
            with self.track.opened(fetched.get(self.track, ())) as file:
                for address in addresses:
                    contents.append(self.track.content(file, address))
        except ValueError as error:
            raise _placed(error, self, min(len(contents), len(self) - 1)) from error
        return contents


def joined(first: Any, second: Any) -> Any:
    """`np.concatenate` for two arrays, or for two `Frames`."""
    if not isinstance(first, Frames):
        return np.concatenate([first, second])
    if second.track is not first.track:
        return Frames.of_pixels(np.concatenate([first, second]))
    return dataclasses.replace(first, addresses=np.concatenate([first.addresses, second.addresses]))


class _Wanted(NamedTuple):
    """One distinct frame, and all arrays that are to hold it."""

    address: Address
    frames: Frames
    step: int
    outputs: list[Array]


class _Run(NamedTuple):
    """Frames of one track and one size, in ascending order; and their bytes, if they are remote."""

    wanted: list[_Wanted]
    fetched: Sequence[Piece]


def decode(requests: Iterable[tuple[Frames, int, Array]]) -> None:
    """Writes `frames[step]` into `output`, for each such triple. No frame is decoded twice."""
    by_track: dict[object, dict[Address, _Wanted]] = {}
    total_bytes = 0
    for frames, step, output in requests:
        address = frames.addresses.item(step)
        of_track = by_track.setdefault((frames.track, frames.resize), {})
        if address in of_track:
            of_track[address].outputs.append(output)
        else:
            of_track[address] = _Wanted(address, frames, step, [output])
            total_bytes += output.nbytes
    runs = [[own[address] for address in sorted(own)] for own in by_track.values()]
    fetched = _fetched(runs)
    threads = min(decoding_threads(), total_bytes // _LEAST_BYTES_A_THREAD)
    if threads > 1:
        size = math.ceil(sum(map(len, runs)) / (threads * _TASKS_A_THREAD))
        runs = [part for run in runs for part in _split(run, size)]
    tasks = [_Run(run, fetched.get(run[0].frames.track, ())) for run in runs]
    if threads > 1:
        mapped(_decode_run, tasks, threads)
    else:
        for task in tasks:
            _decode_run(task)


def _fetched(runs: Sequence[list[_Wanted]]) -> dict[Track, list[Piece]]:
    """The bytes of all remote frames, which are asked for at once."""
    ranges: dict[Track, list[tuple[int, int]]] = {}
    remote = [run for run in runs if run and run[0].frames.track.is_remote]
    for run in remote:
        track = run[0].frames.track
        ranges.setdefault(track, []).extend(track.ranges_of([x.address for x in run]))
    wanted = [(cast(Location, track.source), own) for track, own in ranges.items()]
    try:
        return dict(zip(ranges, fetch(wanted), strict=True)) if wanted else {}
    except ChangedError as error:
        for first, *_ in remote:
            if error.args == ChangedError.of(first.frames.track.source).args:
                raise _placed(error, first.frames, first.step) from error
        raise


def _split(run: list[_Wanted], size: int) -> Iterator[list[_Wanted]]:
    """Parts of about `size` frames. Frames that share their decoding stay together."""
    track, part = run[0].frames.track, []
    for _, group in itertools.groupby(run, lambda wanted: track.group_of(wanted.address)):
        part += list(group)
        if len(part) >= size:
            yield part
            part = []
    if part:
        yield part


def _decode_run(task: _Run) -> None:
    run, fetched = task
    wanted = run[0]
    track, resize = wanted.frames.track, wanted.frames.resize
    buffers = [None if resize else x.outputs[0] for x in run]
    size = resize.scaled_size(*track.shape[:2]) if resize else None
    try:
        with track.opened(fetched) as file:
            decoded = track.decode(file, [x.address for x in run], buffers, size)
            for wanted in run:
                pixels, (first, *repeats) = next(decoded), wanted.outputs
                if resize:
                    resize.write(pixels, first)
                elif pixels is not first:
                    first[...] = pixels
                for output in repeats:
                    output[...] = first
    except (ImportError, MemoryError, ConnectionError, PermissionError):
        raise
    except Exception as error:  # Codecs meet bad content with errors of every type.
        raise _placed(error, wanted.frames, wanted.step) from error


def _placed(error: Exception, frames: Frames, step: int) -> DataError:
    place, cause, source = f"{frames.place}, step {step:,}", str(error), frames.track.source
    if isinstance(source, Location) and str(source) not in place + cause:
        place = f"{source} (for {frames.place}), step {step:,}"
    kind = type(error) if isinstance(error, ChangedError | LimitError) else DataError
    return kind(f"{place}: {cause or type(error).__name__}")
