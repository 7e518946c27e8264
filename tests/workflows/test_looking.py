"""`rd.show`, and what the report says of demonstrations."""

import html
import re

import av
import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from rwrl_data.files.frames import frames as frames_module

pytestmark = pytest.mark.filterwarnings("ignore::rwrl_data.DataWarning")


def demonstration(seed, steps=60):
    rng, time = np.random.default_rng(seed), np.arange(steps)
    camera = np.full((steps, 16, 24, 3), 60, np.uint8)
    camera[time, :, time // 3 % 24] = 250
    arm = np.sin(time[:, None] / 6 + rng.random(2))
    return {
        "observation": {"top": camera, "wrist": camera[..., ::-1, :] + np.uint8([0, 0, 5])},
        "action": np.float32(np.c_[arm, time > 30]),
        "extras": {
            "task": np.full(steps, "<b>lift</b> it"),
            "language": np.ones((steps, 512), "f4"),
        },
    }


def episode(fields):
    steps = len(fields["action"])
    return rd.Episode(
        **fields, reward=np.zeros(steps), discount=np.ones(steps), has_final_observation=False
    )


def report_of(listed, folder):
    rd.save(map(episode, listed), folder / "set", format="rlds")
    assert main(["report", str(folder / "set"), "--output", str(folder / "page.html")]) == 0
    page = (folder / "page.html").read_text()
    section = page.partition("stand out</h2>")[2].partition("<h2>")[0]
    cells = [html.unescape(x) for x in re.findall("<td[^>]*>(.*?)</td>", section)]
    return page, list(zip(map(int, cells[::3]), cells[2::3], strict=True))


def test_the_episodes_that_stand_out(tmp_path, monkeypatch):
    listed = [demonstration(n, 200 if n == 7 else 58 + n) for n in range(9)]
    listed[1]["observation"]["top"][:] = 0
    listed[2]["observation"]["wrist"][25:] = listed[2]["observation"]["wrist"][25]
    listed[3]["action"][:20] = listed[3]["action"][19]
    listed[4]["action"][-15:] = listed[4]["action"][-15]
    listed[5]["action"][33, 1] += 4
    decode, decoded = frames_module._decode_run, []
    monkeypatch.setattr(frames_module, "_decode_run", lambda x: decoded.extend(x[0]) or decode(x))
    page, rows = report_of(listed, tmp_path)
    wanted = [
        "top is black",
        "wrist is frozen from step 25 to 59",
        "idle start.* 20 steps",
        "idle end.* 15 steps",
        "dimension 1 jumps by .* at step 3[34]",
        "odd length: 200",
    ]
    assert [number for number, _ in rows] == [1, 2, 3, 4, 5, 7]
    assert all(re.search(x, why) for x, (_, why) in zip(wanted, rows, strict=True))
    assert len(decoded) == 2 * 8 * (9 + 3)
    assert "Episode 7</b> (longest)" in page and "Episode 0</b> (shortest)" in page
    assert page.count("<figcaption>extras:language") == 1


def test_what_is_wrong_with_every_episode_is_said_once(tmp_path):
    listed = [demonstration(n) for n in range(4)]
    for fields in listed:
        fields["observation"]["wrist"][:] = fields["action"][0] = 0
    page, rows = report_of(listed, tmp_path)
    assert "observation:wrist is black in every episode" in page and not rows
    assert "first action is zero" in page and "Episode 3</b> (last)" in page


def test_a_real_arm_has_no_faulty_camera_and_plays(real_data, tmp_path):
    path, page, video = str(real_data / "lerobot/cr5"), tmp_path / "a.html", tmp_path / "a.mp4"
    assert main(["report", path, "--output", str(page)]) == 0
    assert not re.search("is (black|frozen)", page.read_text())
    assert main(["show", path, "--episode", "3"]) == 1
    assert main(["show", path, "--output", str(video), "--image-size", "48", "64"]) == 0
    with av.open(video) as container:
        assert (container.streams.video[0].frames, container.streams.video[0].average_rate) == (
            197,
            10,
        )


def test_the_video_has_the_cameras_side_by_side_and_a_moving_cursor(tmp_path):
    fields = demonstration(0, 9)
    fields["observation"] = {
        "a": np.full((9, 16, 16, 3), [200, 0, 0], "u1"),
        "b": np.zeros((9, 3, 16, 16), "f4"),
    }
    fields["observation"]["b"][:, 2] = 1
    with av.open(rd.show(episode(fields), tmp_path / "a.mp4")) as container:
        frames = np.stack([x.to_ndarray(format="rgb24") for x in container.decode(video=0)])
    assert (
        len(frames) == 9
        and np.abs(frames[:, 160, [160, 480]] - np.array([[200, 0, 0], [0, 0, 255]])).max() < 9
    )
    cursors = frames[:, -150:-10].mean((1, 3)).argmax(1)
    np.testing.assert_allclose(cursors, np.linspace(8, 632, 9), atol=2)
    assert frames[0, 325:345, :120].max() > 200  # The instruction.
    with pytest.raises(TypeError, match=r"episodes\[0\]"):
        rd.show(rd.Episodes.example(), tmp_path / "a.mp4")
