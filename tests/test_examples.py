import subprocess
import sys
from pathlib import Path

import rwrl_data as rd

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def test_offline_to_online_goes_on_from_its_checkpoint(tmp_path):
    def run(steps):
        command = [sys.executable, EXAMPLES / "offline_to_online.py", tmp_path, "--episodes", "1"]
        result = subprocess.run([*command, "--steps", str(steps)], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "UserWarning: The mixed" not in result.stderr
        return result.stdout

    assert "ReplayBuffer(20 of" in run(5)
    assert "Going on from step 5" in run(8)
    [checkpoint] = tmp_path.glob("step-*")
    assert list(rd.ReplayBuffer.load(checkpoint / "buffer").episodes().lengths) == [5, 3] * 4
