"""Batches equal LeRobot's own, on files that it has just written."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.formats.test_lerobot import assert_equals_lerobots_batch

HERE = Path(__file__).resolve().parent


@pytest.mark.filterwarnings("error::rwrl_data.DataWarning")
@pytest.mark.parametrize("codec", ["libsvtav1", "h264", "hevc", "images"])
def test_batches_equal_lerobots(codec, tmp_path):
    python, script = HERE.parents[2] / ".venv-lerobot/bin/python", HERE / "by_lerobot.py"
    environment = {**os.environ, "HF_HOME": str(tmp_path / "hub")}
    subprocess.run([python, script, tmp_path, "40", codec], check=True, env=environment)
    assert len(list(tmp_path.glob("*/data/*/*.parquet"))) > 1
    assert_equals_lerobots_batch(tmp_path / codec)
