"""Codecs: each frame read by itself equals that of decoding from the start, or is an error."""

import io
import re

import numpy as np
import pytest
from PIL import Image

import rwrl_data as rd
from rwrl_data.files.frames import video as video_module
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.locations import Location
from tests import lerobot_files as files
from tests.lerobot_files import picture
from tests.support import assert_same

UINT8 = np.dtype(np.uint8)


def frames_in(path):
    video, times = video_module.index_video(Location.of(path).pinned())
    return Frames(video, video.addresses(0, len(times)), "episode 3")


@pytest.mark.parametrize("codec", files.CODECS)
@pytest.mark.parametrize("container", [{}, {"movflags": "frag_keyframe+empty_moov"}])
def test_any_frame_of_any_video(codec, container, tmp_path):
    files.write_video(path := tmp_path / "a.mp4", files.frames_of(0, 40), codec, **container)
    truth, frames = files.decoded_from_the_start(path), frames_in(path)
    order = np.random.default_rng(0).permutation(40)
    assert_same(np.concatenate([frames.decoded([step]) for step in order]), truth[order])
    assert_same(frames.decoded([*order, 5, 5]), truth[[*order, 5, 5]])


@pytest.mark.parametrize("codec", ["av1", "av1, few keys", "h264, B-frames", "hevc"])
@pytest.mark.parametrize("filler", [0, 255])
def test_a_destroyed_packet_gives_no_other_frame(codec, filler, tmp_path):
    files.write_video(path := tmp_path / "a.mp4", files.frames_of(0, 20), codec)
    truth, content = files.decoded_from_the_start(path), path.read_bytes()
    for start, size, lost, *_ in frames_in(path).track.packets[1:8].tolist():
        path.write_bytes(content[:start] + bytes([filler]) * size + content[start + size :])
        frames, refused = frames_in(path), set()
        for step in range(20):
            try:
                assert_same(frames.decoded([step])[0], truth[step])
            except rd.DataError as error:
                assert re.match(rf"{path} \(for episode 3\), step {step}: ", str(error))
                refused.add(step)
        assert lost in refused and 19 not in refused


def test_neighbours_share_their_decoding(tmp_path, monkeypatch):
    files.write(tmp_path, lengths=[8], codec="av1, few keys")
    view = rd.goals(rd.windows(rd.load(tmp_path), 4, frame_stack=2))
    read, starts = video_module.read_exactly, []
    monkeypatch.setattr(video_module, "read_exactly", lambda *x: starts.append(x[1]) or read(*x))
    view[[0, 3, 3]]
    assert len(starts) == len(set(starts)) == 8


def test_a_file_that_changes_under_a_reader(tmp_path):
    files.write_video(path := tmp_path / "a.mp4", files.frames_of(0, 9))
    frames = frames_in(path)
    for change in (lambda: files.write_video(path, files.frames_of(1, 9)), path.unlink):
        change()
        with pytest.raises(rd.DataError, match=r"episode 3, step 4: .*a.mp4 has changed"):
            frames.decoded([4])


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
def test_jpeg_is_decoded_as_pillow_does(mode, options):
    Image.fromarray(files.frames_of(0, 4)[3, :61, :93]).convert(mode).save(
        content := io.BytesIO(), "JPEG", **options
    )
    frames = Frames.of_pictures([content.getvalue()], (61, 93, 3), UINT8)
    assert_same(np.asarray(frames)[0], np.asarray(Image.open(content).convert("RGB")))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_damaged_picture(format):
    pixels = files.frames_of(0, 2)[1]
    sound = picture(pixels, format)
    others = picture(pixels[:32], format), picture(np.tile(pixels, (2, 1, 1)), format)
    for damaged in (
        sound[: len(sound) // 2],
        sound[: len(sound) * 3 // 4] + sound[-2:],
        b"",
        b"text",
        *others,
    ):
        with pytest.raises(rd.DataError, match="step 1: "):
            np.asarray(Frames.of_pictures([sound, damaged], pixels.shape, UINT8))


def test_a_webcams_padding_is_no_damage():
    sound = picture(pixels := files.frames_of(0, 2)[1], "JPEG")
    padded = [sound, sound[:-2] + bytes(40) + sound[-2:], sound + bytes(40)]
    decoded = np.asarray(Frames.of_pictures(padded, pixels.shape, UINT8))
    assert (decoded == decoded[0]).all()


def test_resize_is_pillows_bilinear():
    pixels = np.random.default_rng(0).integers(256, size=(2, 3, 30, 40, 4), dtype=np.uint8)

    def by_pillow(plane, size):
        return np.asarray(Image.fromarray(plane).resize(size[::-1], Image.BILINEAR))

    for channels in (1, 3, 4):
        found = rd.resize(pixels[..., :channels], (7, 50))
        assert found.shape == (2, 3, 7, 50, channels)
        assert_same(found[1, 2, ..., -1], by_pillow(pixels[1, 2, ..., channels - 1], (7, 50)))
    plane = pixels[0, 0, ..., 0]
    for given in (plane, np.stack([plane] * 3), np.float32(plane)):  # Grey, channel-first, depth.
        wanted = by_pillow(given.reshape(-1, 30, 40)[0], (9, 8))
        assert_same(rd.resize(given, (9, 8)).reshape(-1, 9, 8)[-1], wanted)
    assert_same(
        rd.resize(plane, (20, 20), fit="pad"), np.pad(by_pillow(plane, (15, 20)), [(2, 3), (0, 0)])
    )
    for size, fit in (224, "pad"), ((0, 3), "pad"), ((3, 3), "crop"):
        with pytest.raises(ValueError, match=r"size|fit"):
            rd.resize(plane, size, fit=fit)
