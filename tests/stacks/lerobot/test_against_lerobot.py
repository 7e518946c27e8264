"""Batches equal LeRobot's own, on files that it has just written, and on ours."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rwrl_data as rd
from tests.formats.test_lerobot import assert_equals_lerobots_batch
from tests.formats.test_lerobot_writer import assert_same_frames, demonstrations
from tests.support import assert_same

HERE = Path(__file__).resolve().parent


@pytest.mark.filterwarnings("error::rwrl_data.DataWarning")
@pytest.mark.parametrize("codec", ["libsvtav1", "h264", "hevc", "images"])
def test_batches_equal_lerobots(codec, tmp_path):
    python, script = HERE.parents[2] / ".venv-lerobot/bin/python", HERE / "by_lerobot.py"
    environment = {**os.environ, "HF_HOME": str(tmp_path / "hub")}
    subprocess.run([python, script, tmp_path, "40", codec], check=True, env=environment)
    assert len(list(tmp_path.glob("*/data/*/*.parquet"))) > 1
    assert_equals_lerobots_batch(tmp_path / codec)


@pytest.mark.filterwarnings("ignore::rwrl_data.DataWarning")
def test_lerobot_opens_what_we_write(tmp_path, monkeypatch):
    for name, value in {
        "_VIDEO_SECONDS": 0.6,
        "_DATA_MEGABYTES": 1e-6,
        "_EPISODES_A_FILE": 2,
    }.items():
        monkeypatch.setattr(f"rwrl_data.formats.lerobot.writing.{name}", value)
    rd.save(demonstrations(), tmp_path / "set", format="lerobot", fps=10)
    command = [
        HERE.parents[2] / ".venv-lerobot/bin/python",
        HERE / "read_by_lerobot.py",
        tmp_path / "set",
    ]
    subprocess.run(command, check=True, env={**os.environ, "HF_HOME": str(tmp_path / "hub")})
    theirs, episodes = np.load(tmp_path / "batch.npz"), rd.Episodes.from_episodes(demonstrations())
    truth = rd.chunks(episodes, 1, extras=["task", "note"])[:]
    top, small = (np.moveaxis(theirs[f"observation.images.{x}"], 1, -1) for x in ("top", "small"))
    assert_same(top, rd.chunks(rd.load(tmp_path / "set"), 1)[:].observation["images"]["top"])
    assert_same_frames(top, truth.observation["images"]["top"])
    assert_same(
        np.uint8(np.round(small * (255 if small.dtype.kind == "f" else 1))),
        truth.observation["images"]["small"],
    )
    for key in ("state", "grid"):
        assert_same(theirs[f"observation.{key}"], truth.observation[key])
    assert {key: theirs[key].tolist() for key in truth.extras} == rd.to_lists(truth.extras)
    assert_same(theirs["action"], actions := truth.action[:, 0])
    assert_same(theirs["next.reward"], np.concatenate([x.reward for x in episodes]))
    np.testing.assert_allclose(
        [theirs["mean"], theirs["fewer"]], [actions.mean(0), actions[5:].mean(0)], 1e-5
    )
