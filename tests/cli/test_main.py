import json
import os
import pty
import subprocess
import sys

import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from tests.support import counters, run_python


def test_inspect(real_rwrl, capsys):
    assert main(["inspect", str(real_rwrl)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "episodes 1 (1 truncated) cut one a record transitions 1,000" in text
    assert "mean 664.7295" in text
    assert "observation position float32[3] velocity float32[2]" in text


def test_inspect_as_json(tmp_path, capsys):
    rd.save(counters(1, 2), tmp_path, num_shards=2)
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["shards"], found["episodes"], found["transitions"]) == (2, 2, 3)
    assert (found["returns"]["min"], found["returns"]["max"]) == (0.25, 20_001.5)
    assert found["spec"]["observation"] == {"x": {"shape": [1], "dtype": "float32"}}


def test_bench_times_every_way(tmp_path, capsys):
    rd.save(counters(300), tmp_path)
    assert main(["bench", str(tmp_path), "--seconds", "0", "--json"]) == 0
    ways = {timing["way"] for timing in json.loads(capsys.readouterr().out)}
    assert {"rd.load", "rd.batches, flat", "rd.stream, flat", "rd.tf_dataset, nested"} <= ways


@pytest.mark.parametrize("command", ["inspect", "bench"])
def test_an_error_is_one_line(tmp_path, capsys, command):
    (tmp_path / "episodes.tfrecord-00000-of-00001").write_text("<html>Not found</html>")
    assert main([command, str(tmp_path)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("rwrl-data: error: ") and "record 0" in line


def test_long_work_shows_a_bar_on_a_terminal_alone():
    code = """
import time
from rwrl_data.support.progress import progress
with progress("Reading", 2) as bar:
    time.sleep(1.1), bar.update()
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""
    screen, terminal = pty.openpty()
    subprocess.run(
        [sys.executable, "-c", code],
        stderr=terminal,
        env={**os.environ, "TQDM_NROWS": "24", "TQDM_NCOLS": "80"},
        check=True,
    )
    os.close(terminal)
    assert b"Reading:  50%" in os.read(screen, 1000)
    os.close(screen)


@pytest.mark.parametrize("name", ["out.hdf5", "out"])
@pytest.mark.parametrize("size", [0, 3000, 100_000, 2_000_000])
def test_a_full_disk_is_one_line_that_names_the_target(tmp_path, name, size):
    rd.save(counters(*[5000] * 40), tmp_path / "data")
    code = f"""
import resource, sys
from rwrl_data.cli.main import main
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))
sys.exit(main(["convert", *sys.argv[1:]]))
"""
    line = [sys.executable, "-c", code, tmp_path / "data", tmp_path / name]
    result = subprocess.run(line, capture_output=True, text=True)
    [message] = result.stderr.splitlines()
    assert result.returncode == 1 and message.endswith(f"File too large: '{tmp_path / name}'")
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGHUP", 129)])
def test_a_signal_leaves_no_partial_file(tmp_path, name, status):
    rd.save(counters(5, 5), tmp_path / "data")
    code = f"""
import signal, sys
from rwrl_data.cli.main import main
signal.signal(signal.{name}, signal.SIG_DFL)
def on_call(frame, event, _):
    if event == "call" and frame.f_code.co_name == "write_record":
        signal.raise_signal(signal.{name})
sys.setprofile(on_call)
print(main(["convert", *sys.argv[1:]]))
"""
    assert int(run_python(code, tmp_path / "data", tmp_path / "out")) == status
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
