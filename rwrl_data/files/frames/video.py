"""Frames of an MP4 file, in any codec that FFmpeg decodes.

The packets are indexed once. A frame is then read by feeding a bare decoder from the key frame
before it. Each packet carries its frame's number through the decoder, so a frame that gets lost is
noticed, and its neighbour is never taken for it.
"""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, cast

import numpy as np

from rwrl_data.files.bad_content import refuse_lfs_pointer
from rwrl_data.files.frames.mp4_header import RemoteMp4
from rwrl_data.files.frames.track import ADDRESS, UINT8, Address, Size, Track, read_exactly
from rwrl_data.files.locations import Location
from rwrl_data.files.ranges import RemoteFile, fetch
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import require

# Row i describes the file's packet i: its bytes, and the number of the `frame` that it shows. It
# also describes frame i: its `packet`, and the packet of the `key` frame that decoding starts at.
PACKET = np.dtype(
    [("start", "<i8"), ("size", "<u4"), ("frame", "<i4"), ("packet", "<i4"), ("key", "<i4")]
)

_IDR_UNIT = 5
_PROBED_KEYS = 3
# SWS_BILINEAR, with colours at full resolution going in and out. From RGB, that is within 50 dB of
# Pillow. Scaling while converting would be quicker still, but can be as far off as 21 dB.
_BILINEAR = 0x2 | 0x2000 | 0x4000
_MOST_KINDS_OF_DECODER = 8
# By their settings. One that is in use isn't listed, so a forked child finds only whole ones.
_idle_decoders: dict[object, list[Any]] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class Video(Track):
    """An address has only a `start`: the frame's number, in the order in which frames are shown.

    Attributes:
        decoder: FFmpeg's name for it.
        parameters: what the file tells the decoder before the first packet, in hexadecimal.
        has_unchecked_keys: H.264 that was indexed by its header, so not all key frames may be IDR.
    """

    decoder: str
    parameters: str
    packets: Array = dataclasses.field(repr=False)
    has_unchecked_keys: bool = False

    def addresses(self, first: int, count: int) -> Array:
        addresses = np.zeros(count, ADDRESS)
        addresses["start"] = np.arange(first, first + count)
        return addresses

    def group_of(self, address: Address) -> int:
        return int(self.packets["key"][address[0]])

    def ranges_of(self, addresses: Sequence[Address]) -> Iterable[tuple[int, int]]:
        for key, group in itertools.groupby(addresses, self.group_of):
            yield from (row[:2] for row in self._fed(key, [number for number, _, _ in group]))

    def stored_sizes(self, addresses: Array) -> Array:
        return self.packets["size"][self.packets["packet"][addresses["start"]]]

    def packets_per_frame(self, addresses: Array) -> float:
        """How many packets it takes, on average, to decode one of these frames by itself."""
        rows = self.packets[addresses["start"]]
        return float(np.mean(rows["packet"] - rows["key"])) + 1

    def decode(
        self,
        file: BinaryIO,
        addresses: Sequence[Address],
        buffers: Sequence[Array | None],
        size: Size,
    ) -> Iterator[Array]:
        for key, group in itertools.groupby(addresses, self.group_of):
            wanted = [number for number, _, _ in group]
            fed = self._fed(self._idr_from(file, key) if self.has_unchecked_keys else key, wanted)
            with self._borrowed_decoder() as (decoder, converter, scaler):
                frames = _checked_frames(decoder, file, fed)
                for number in wanted:
                    frame = next(x for x in frames if x.pts == number)
                    if number == wanted[-1]:
                        for _ in frames:  # It may rest on frames that are shown after it.
                            pass
                    if (found := (frame.height, frame.width)) != self.shape[:2]:
                        raise ValueError(f"the frame is {list(found)}, not {list(self.shape[:2])}.")
                    frame = converter.reformat(frame, format="rgb24", threads=1)
                    if size:
                        frame = scaler.reformat(
                            frame, *size[::-1], interpolation=_BILINEAR, threads=1
                        )
                    pixels = frame.to_ndarray()
                    if number != wanted[-1]:
                        yield pixels
            yield pixels  # After the block, since the caller doesn't resume past the last frame.

    def _fed(self, key: int, numbers: list[int]) -> list[Any]:
        """The rows of the packets that it takes to decode these frames."""
        return self.packets[key : self.packets["packet"][numbers].max() + 1].tolist()

    def _idr_from(self, file: BinaryIO, key: int) -> int:
        """This key frame's packet, or the nearest one before it that stands alone."""
        while key:
            start, size, number, _, _ = self.packets.item(key)
            if _is_idr(memoryview(read_exactly(file, start, size)), bytes.fromhex(self.parameters)):
                break
            key = int(self.packets["key"][number - 1]) if number > 0 else 0
        return key

    @contextlib.contextmanager
    def _borrowed_decoder(self) -> Iterator[tuple[Any, Any, Any]]:
        """A decoder, a converter to RGB and a scaler. After an error they are not used again."""
        settings = self.decoder, self.parameters, self.shape
        if settings not in _idle_decoders and len(_idle_decoders) >= _MOST_KINDS_OF_DECODER:
            _idle_decoders.clear()
        idle = _idle_decoders.setdefault(settings, [])
        try:
            borrowed = idle.pop()
        except IndexError:
            reformatter = _av().video.reformatter.VideoReformatter
            borrowed = self._new_decoder(), reformatter(), reformatter()
        yield borrowed
        borrowed[0].flush_buffers()
        idle.append(borrowed)

    def _new_decoder(self) -> Any:
        decoder = _av().CodecContext.create(self.decoder, "r")
        decoder.extradata = bytes.fromhex(self.parameters) or None
        decoder.height, decoder.width = self.shape[:2]
        decoder.thread_count = 1  # Threads of its own would be gone after a fork.
        decoder.options = {"err_detect": "explode"}  # By default FFmpeg paints over damage.
        return decoder


def _checked_frames(decoder: Any, file: BinaryIO, packets: list[Any]) -> Iterator[Any]:
    """The frames of these rows of a packet table, of which the first is a key frame's."""
    av, first = _av(), packets[0][2]
    # In an open group of pictures, frames that are shown before the key frame rest on earlier ones.
    packets = [packet for packet in packets if packet[2] >= first]

    def decoded() -> Iterator[Any]:
        for start, size, number, _, _ in packets:
            packet = av.Packet(size)  # Unlike one made of bytes, it has the padding FFmpeg needs.
            packet.update(read_exactly(file, start, size))
            packet.pts = number
            yield from decoder.decode(packet)
        yield from decoder.decode(None)

    frames, numbers = decoded(), sorted(packet[2] for packet in packets)
    last = numbers[-1]
    for number in numbers:
        try:
            frame = next(frames, None)
        except av.FFmpegError:
            frame = None
        if frame is None or frame.pts != number or frame.is_corrupt:
            raise ValueError(f"the video is damaged between its frames {first:,} and {last:,}.")
        yield frame


def index_video(location: Location) -> tuple[Video, Array]:
    """The file's first video stream, and the time of each frame that the file holds whole."""
    if not location.is_local:
        with contextlib.suppress(_HeaderFallsShort):
            return _index(location, cast(BinaryIO, RemoteMp4(location)))
    return _index(location, location.open())


class _HeaderFallsShort(Exception):
    """Only reading a video's packets tells its key frames, or their times."""


def _index(location: Location, file: BinaryIO) -> tuple[Video, Array]:
    is_by_header = isinstance(file, RemoteMp4)
    # FFmpeg would otherwise read seconds of video on opening, and parse each packet.
    sparing = {"probesize": "32", "fflags": "+noparse+nofillin"} if is_by_header else {}
    with file:
        refuse_lfs_pointer("it", opening := file.read(64))
        if not opening:
            raise ValueError("it is empty.")
        # Opening is far quicker if it may decode nothing, but older codecs then lack their size.
        for options in ({"codec_whitelist": "none"}, {}):
            with _video_stream(file, options and options | sparing) as stream:
                context = stream.codec_context
                if context.height:
                    listed, time_base = _list_packets(stream, file), float(stream.time_base)
                    shape = context.height, context.width, 3
                    codec = context.codec.canonical_name, shape, UINT8, context.name
                    parameters = (context.extradata or b"").hex()
                    break
        else:
            raise ValueError("the size of its frames is unknown, so it is damaged.")
    limits.RECORD_BYTES.check(shape[0] * shape[1] * 3, "a frame")
    packets, times = _packet_table(listed, location.size())
    video = Video(location, *codec, parameters, packets, is_by_header and codec[0] == "h264")
    if video.has_unchecked_keys and not _has_idr_keys(location, video):
        raise _HeaderFallsShort
    return video, times * time_base


def _has_idr_keys(location: Location, video: Video) -> bool:
    """Going by a few. Reading at random would be slow if they mostly weren't."""
    keys = np.unique(video.packets["key"])[1:]
    probed = video.packets[keys[:: len(keys) // _PROBED_KEYS + 1]][["start", "size"]].tolist()
    probed = [(start, size) for start, size in probed if start + size <= location.size()]
    file = cast(BinaryIO, RemoteFile(location, fetch([(location, probed)])[0]))
    parameters = bytes.fromhex(video.parameters)
    return all(_is_idr(memoryview(read_exactly(file, *x)), parameters) for x in probed)


@contextlib.contextmanager
def _video_stream(file: BinaryIO, options: dict[str, str]) -> Iterator[Any]:
    av = _av()
    file.seek(0)
    try:  # Naming the format keeps FFmpeg from following a playlist to other files.
        with av.open(file, format="mp4", container_options=options) as container:
            if not container.streams.video or not container.streams.video[0].codec_context:
                raise ValueError("it has no video that FFmpeg decodes, or is cut short.")
            yield container.streams.video[0]
    except av.FFmpegError as error:
        raise ValueError(f"it is cut short, or no MP4 file ({error.strerror}).") from None


def _list_packets(stream: Any, file: BinaryIO) -> Array:
    """Each packet's offset, size and time, and whether it is a key frame or is never shown."""
    context, entries = stream.codec_context, stream.index_entries
    codec = context.codec.canonical_name
    # The file's header lists the packets with the times at which they are decoded. Only in AV1 are
    # those always the times at which they are shown.
    if codec == "av1" and len(entries) == stream.frames:
        facts = operator.attrgetter("pos", "size", "timestamp", "is_keyframe", "is_discard")
        return np.array(list(map(facts, entries)), np.int64).reshape(-1, 5)
    if is_by_header := isinstance(file, RemoteMp4):
        if len(entries) != stream.frames:  # It is in fragments, which have their own headers.
            raise _HeaderFallsShort
        cast(RemoteMp4, file).is_blank = True
    rows: list[tuple[int, ...]] = []
    for packet in stream.container.demux(stream):
        is_key = packet.is_keyframe
        if is_key and rows and codec == "h264" and not is_by_header:
            is_key = _is_idr(memoryview(packet), context.extradata)
        if packet.size and not packet.is_corrupt:  # The last one is empty, or cut short.
            rows.append((packet.pos, packet.size, packet.pts, is_key, packet.is_discard))
    return np.array(rows, np.int64).reshape(-1, 5)


def _is_idr(packet: memoryview, parameters: bytes) -> bool:
    """MP4 also calls H.264's recovery points key frames, but only an IDR frame stands alone."""
    at, width = 0, (parameters[4] & 3) + 1  # Each unit of the packet follows its length.
    while at + width < len(packet):
        if packet[at + width] & 31 == _IDR_UNIT:
            return True
        at += width + int.from_bytes(packet[at : at + width], "big")
    return False


def _packet_table(listed: Array, file_bytes: int) -> tuple[Array, Array]:
    starts, sizes, times, is_key, is_hidden = listed.T
    if not len(listed) or not is_key[0]:
        raise ValueError("it doesn't begin with a key frame, so it is cut short or damaged.")
    by_time = np.argsort(times, kind="stable")
    shown = by_time[is_hidden[by_time] == 0]
    hidden_before = int(is_hidden[by_time].argmin())  # A cut between key frames leaves those.
    table = np.zeros(len(listed), PACKET)
    table["start"], table["size"] = starts, sizes
    table["frame"][by_time] = np.arange(len(listed)) - hidden_before
    keys = np.flatnonzero(is_key)
    key_of = np.searchsorted(table["frame"][keys], np.arange(len(shown)), "right") - 1
    if (table["frame"][shown] != np.arange(len(shown))).any() or (key_of < 0).any():
        raise ValueError("it was edited without encoding it again, so its frames can't be counted.")
    table["packet"][: len(shown)], table["key"][: len(shown)] = shown, keys[key_of]
    # Where a file is cut short, the frames count up to the first that is lost.
    is_whole = (starts + sizes <= file_bytes)[shown]
    return table, times[shown][: len(shown) if is_whole.all() else is_whole.argmin()]


def _av() -> Any:
    return require("av", "lerobot", "Reading video")
