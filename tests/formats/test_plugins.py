"""The manual's `rd.Format`, installed as a package of its own."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rwrl_data as rd
from tests.support import run_python

MANUAL = Path(__file__).parents[2] / "docs/reference/formats.md"
PROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "my-package"
version = "1"
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a process that has the package, and a broken entry point beside it."""
    section = MANUAL.read_text().partition("## A format of your own")[2]
    assert len(section.splitlines()) < 40
    code, entry_point = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    project, site = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("site")
    imports = "import numpy as np\nimport rwrl_data as rd\n"
    (project / "my_package.py").write_text(imports + code.partition("np.savetxt")[0])
    (project / "pyproject.toml").write_text(f'{PROJECT}{entry_point}lost = "no_such:Format"\n')
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, project], check=True)
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), *sys.path])}


def test_functions_and_commands_read_an_installed_format(installed, tmp_path):
    (tmp_path / "two.walks").write_text("0 1 3\n0 2 4 5\n")
    code = """
import warnings, rwrl_data as rd
from rwrl_data.cli.main import main
with warnings.catch_warnings(record=True) as caught:
    dataset = rd.open_dataset("two.walks", cache="cache")
assert "no_such:Format is left out" in str(caught[0].message)
assert main(["convert", "two.walks", "shards", "--from", "walks"]) == 0
print(dataset.format, rd.load(dataset).returns().tolist(), rd.load("shards").lengths.tolist())
"""
    assert run_python(code, cwd=tmp_path, env=installed).endswith("walks [4.0, 11.0] [2, 3]")


class Counted(rd.Format):
    name, calls = "counted", []

    @classmethod
    def recognises(cls, path):
        return False

    def __len__(self):
        return 50

    def episode(self, index):
        self.calls.append(index)
        return rd.Episode([0, 1], [0], [1 / (index - 7)], [1])


def test_only_the_episodes_asked_for_are_read_and_an_error_names_its_episode(tmp_path):
    (tmp_path / "data").touch()
    dataset = rd.open_dataset(tmp_path, format=Counted, cache=None)
    assert len(rd.load(dataset[10:].split(0.05)[1])) == 2 and len(Counted.calls) == 3
    with pytest.raises(rd.DataError, match="episode 7: division by zero"):
        rd.load(dataset)
    with pytest.warns(rd.DataWarning, match="Skipped 1"):
        assert len(rd.load(dataset, skip_damaged=True, cache=tmp_path / "cache")) == 49
    Counted.calls.clear()
    with pytest.warns(rd.DataWarning, match="Skipped 1"):
        rd.load(tmp_path, format=Counted, skip_damaged=True, cache=tmp_path / "cache")
    assert not Counted.calls


def test_a_cache_follows_the_formats_code(tmp_path, monkeypatch):
    def scaled_by(factor):
        class Scaled(Counted):
            def episode(self, index):
                return rd.Episode([0, 1], [0], [factor], [1])

        return Scaled

    def first_reward(format):
        return rd.open_dataset(tmp_path / "data", format=format, cache=tmp_path)[0].reward[0]

    (tmp_path / "data").touch()
    assert [first_reward(scaled_by(factor)) for factor in (1, 10, 1)] == [1, 10, 1]
    module = tmp_path / "edited.py"
    module.write_text(f"from {__name__} import Counted\nclass Own(Counted): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    own = importlib.import_module("edited").Own
    module.write_text("")
    with pytest.raises(RuntimeError, match="Reload"):
        first_reward(own)


@pytest.mark.parametrize("cache", ["", "sub", "sub/cache", "../cache"])
def test_a_cache_anywhere_follows_the_files_of_subfolders(tmp_path, cache):
    class Numbers(Counted):
        def __len__(self):
            return len(list(self.path.glob("sub/*.txt")))

        def episode(self, index):
            self.calls.append(index)
            return rd.Episode([0, 1], [0], [int((self.path / f"sub/{index}.txt").read_text())], [1])

    folder = tmp_path / "data"
    (folder / "sub").mkdir(parents=True)
    changes = [(0, 1, [1]), (0, 20, [20]), *[(1, 3, [20, 3])] * (cache != "sub")]
    for index, reward, expected in changes:
        (folder / f"sub/{index}.txt").write_text(str(reward))
        for _ in range(2):
            Numbers.calls.clear()
            found = rd.load(folder, format=Numbers, cache=folder / cache).returns().tolist()
        assert (found, Numbers.calls) == (expected, [])
