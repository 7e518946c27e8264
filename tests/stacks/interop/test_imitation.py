import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/imitation.py"


def run(folder, *arguments):
    command = [sys.executable, EXAMPLE, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_it_learns_and_goes_on_from_its_checkpoint(tmp_path):
    run(tmp_path, "--steps", "20", "--seed", "7")
    output = run(tmp_path, "--steps", "400")
    errors = re.findall(r"validation error ([\d.]+); predicting the mean ([\d.]+)", output)
    assert "Going on from step 20" in output and len(errors) == 2
    assert all(float(own) < 0.7 * float(plain) for own, plain in errors)


def test_its_data_part_is_short():
    names = runpy.run_path(str(EXAMPLE))
    lines = [
        x for name in ("common", "views", "load") for x in inspect.getsourcelines(names[name])[0]
    ]
    assert len([x for x in lines if '"""' not in x]) <= 15
