"""What is written as LeRobot. tests/stacks/lerobot has LeRobot itself open it."""

import json
import os
import tracemalloc

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from tests import robot_files
from tests.lerobot_files import frames_of
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::rwrl_data.DataWarning")


def demonstrations(lengths=(5, 2, 9, 1, 4)):
    rng = np.random.default_rng(0)
    for number, steps in enumerate(lengths):
        observation = {
            "images": {
                "top": frames_of(number, steps),
                "small": frames_of(number, steps)[:, :9, :11],
            },
            "state": rng.normal(size=(steps, 3)).astype("f4"),
            "grid": rng.integers(9, size=(steps, 2, 2)),
        }
        extras = {"task": np.array([f"täsk {(number + t // 3) % 3}" for t in range(steps)])}
        extras["note"] = np.array([f"step {t}" for t in range(steps)])
        discount = np.arange(steps) < steps - number % 2
        fields = observation, rng.random((steps, 2), "f4"), rng.random(steps), np.float32(discount)
        yield rd.Episode(*fields, extras=extras, has_final_observation=False)


def decibels(found, wanted):
    """Of each frame."""
    return 10 * np.log10(255**2 / (np.mean((np.float32(found) - wanted) ** 2, (1, 2, 3)) + 1e-9))


def assert_same_frames(found, wanted):
    """Sharp edges between colours suffer from the codec. But each frame is nearest to its own."""
    assert [decibels(x, wanted).argmax() for x in found] == list(range(len(wanted)))
    assert decibels(found, wanted).min() > 22


def assert_same_but_for_the_codec(path, episodes):
    found = rd.load(path)
    assert found.endings.tolist() == [x.ending for x in episodes]
    options = {"horizon": 2, "extras": ["task", "note", "return_to_go"]}
    own, truth = (rd.chunks(x, **options)[:] for x in (found, rd.Episodes.from_episodes(episodes)))
    assert_same_frames(*(x.observation["images"].pop("top") for x in (own, truth)))
    assert_same(own, truth)


def test_it_comes_back_but_for_the_codecs_loss(tmp_path, monkeypatch):
    for name, value in {
        "_VIDEO_SECONDS": 0.6,
        "_DATA_MEGABYTES": 0,
        "_EPISODES_A_FILE": 2,
        "_FILES_A_CHUNK": 2,
    }.items():
        monkeypatch.setattr(f"rwrl_data.formats.lerobot.writing.{name}", value)
    with pytest.warns(rd.DataWarning) as caught:
        rd.save(demonstrations(), tmp_path, format="lerobot", fps=10)
    [loss] = caught
    assert "'observation.images.top' is encoded as AV1 video, which is lossy" in str(loss.message)
    assert len(list(tmp_path.glob("videos/*/*/*.mp4"))) == 3 and rd.validate(tmp_path) == []
    assert_same_but_for_the_codec(tmp_path, list(demonstrations()))


def test_the_statistics(tmp_path):
    rd.save(demonstrations(), tmp_path, format="lerobot")
    stats = json.loads((tmp_path / "meta/stats.json").read_text())
    steps = rd.chunks(rd.Episodes.from_episodes(demonstrations()), 1)[:]
    actions = np.float64(steps.action[:, 0])
    for name, wanted in {
        "mean": actions.mean(0),
        "std": actions.std(0),
        "min": actions.min(0),
        "q99": np.quantile(actions, 0.99, 0),
        "count": [21],
    }.items():
        assert stats["action"][name] == pytest.approx(wanted)
    colours = steps.observation["images"]["top"].mean((0, 1, 2))[:, None, None] / 255
    assert stats["observation.images.top"]["mean"] == pytest.approx(colours, abs=1e-4)


def test_each_loss_is_named(tmp_path):
    observation = {"a/../b": np.zeros((3, 1)), "planes": np.zeros((3, 3, 64, 64), "u1")}
    extras = {"index": [7, 8], "words": np.full((2, 2), "a")}
    episode = rd.Episode(
        observation, [0, 1], [0, 0], [1, 1], extras=extras, info={"seed": 1}, first_step=1
    )
    with pytest.warns(rd.DataWarning) as caught:
        rd.save([episode], tmp_path, format="lerobot")
    text = " ".join(str(x.message) for x in caught)
    for words in (
        "final observation",
        "beginning",
        "'seed'",
        "'index_'",
        "'extras:words' is left out",
        "[64, 64, 3]",
        "fps=",
    ):
        assert words in text
    assert rd.load(tmp_path)[0].extras["index_"].tolist() == [7, 8]


def test_it_writes_whole_or_not_at_all(tmp_path):
    def failing():
        yield from demonstrations()
        raise OSError("gone")

    rd.save(demonstrations([2]), tmp_path / "set", format="lerobot")
    with pytest.raises(FileExistsError, match="overwrite"):
        rd.save(demonstrations(), tmp_path / "set", format="lerobot")
    with pytest.raises(OSError, match="gone"):
        rd.save(failing(), tmp_path / "set", format="lerobot", overwrite=True)
    assert len(rd.load(tmp_path / "set")) == 1 and len(list(tmp_path.iterdir())) == 1
    rd.save(
        rd.open_dataset(tmp_path / "set")[[0, 0]],
        tmp_path / "set",
        format="lerobot",
        overwrite=True,
    )
    assert len(rd.load(tmp_path / "set")) == 2


def test_aloha_to_lerobot_to_rlds_in_bounded_memory(tmp_path, monkeypatch):
    frames = np.tile(frames_of(0, 10), (100, 1, 1, 1))
    arrays = {
        "observations/qpos": np.zeros((1000, 2)),
        "action": np.arange(2000.0).reshape(1000, 2),
    }
    source = robot_files.aloha(
        tmp_path / "aloha", [arrays | {"observations/images/top": frames}], True
    )
    monkeypatch.setattr("rwrl_data.files.frames.frames._PIECE_BYTES", frames.nbytes // 40)
    for most in (np.inf, frames.nbytes / 2):  # The first round makes the imports.
        tracemalloc.start()
        assert (
            main(
                [
                    "convert",
                    str(source),
                    str(tmp_path / "a"),
                    "--format",
                    "lerobot",
                    "--fps",
                    "50",
                    "--overwrite",
                ]
            )
            == 0
        )
        assert tracemalloc.get_traced_memory()[1] < most
        tracemalloc.stop()
    assert main(["convert", str(tmp_path / "a"), str(tmp_path / "b"), "--format", "rlds"]) == 0
    [episode] = rd.load(tmp_path / "b")
    assert_same(episode.action, arrays["action"])
    assert decibels(episode.observation["images"]["top"], frames).min() > 22


def test_real_sets(real_data, tmp_path):
    source = rd.load(real_data / "robomimic/lift_low_dim.hdf5")
    rd.save(source, tmp_path / "lift", format="lerobot")
    copy = rd.load(tmp_path / "lift")
    assert copy.returns().tolist() == [5, 5]
    assert_same(rd.chunks(copy, 2)[:], rd.chunks(source, 2)[:])
    arm = rd.load(real_data / "lerobot/cr5", image_size=(64, 64))[:1]
    with pytest.warns(rd.DataWarning, match="timestamps of 1 episode are replaced"):
        rd.save(arm, tmp_path / "arm", format="lerobot")
    copy = rd.load(tmp_path / "arm")
    assert copy.metadata["lerobot"]["fps"] == 10
    assert copy.spec == arm.spec and copy.info[0]["tasks"] == ["put the banana on the plate"]


def test_the_encoder_leaves_the_callers_priority_alone(tmp_path):
    before = os.sched_getscheduler(0)
    rd.save(demonstrations([2]), tmp_path, format="lerobot")
    assert os.sched_getscheduler(0) == before
