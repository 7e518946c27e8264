import re
import subprocess
import sys
from pathlib import Path

from PIL import Image

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/td3_bc.py"


def test_a_small_study_learns_and_plots(tmp_path):
    sizes = ["--recorded", "20", "--seeds", "2", "--updates", "4000", "--episodes", "2"]
    result = subprocess.run(
        [sys.executable, EXAMPLE, *sizes], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    sweep = dict(re.findall(r"Action delay (\d+): mean return (\d+)", result.stdout))
    assert list(sweep) == ["0", "3", "6", "12", "20"]
    assert int(sweep["3"]) > 300  # A random policy stays far below.
    assert len(set(sweep.values())) > 1
    with Image.open(tmp_path / "td3_bc.png") as plot:
        assert plot.size == (600, 350)
