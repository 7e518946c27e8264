"""The notebooks run from top to bottom in a real kernel, and show what they promise."""

import json
import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

COLAB = Path(__file__).resolve().parents[3] / "colab"
ACME = COLAB / "acme_d4pg.ipynb"
OTHERS = sorted(set(COLAB.glob("*.ipynb")) - {ACME})


def execute(path, folder, monkeypatch):
    """Every output of a fresh run in `folder`, with this interpreter as the kernel."""
    kernel = folder / "jupyter/kernels/this"
    kernel.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": command, "display_name": "this", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", str(folder / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    NotebookClient(notebook, kernel_name="this", timeout=600).execute(cwd=str(folder))
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", {})]


def printed(outputs):
    return "".join(output.text for output in outputs if output.get("name") == "stdout")


def score(outputs, policy):
    return float(re.search(rf"{policy} policy: mean return ([\d.]+)", printed(outputs))[1])


@pytest.mark.parametrize("path", OTHERS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    outputs = execute(path, tmp_path, monkeypatch)
    assert shown(outputs, "image/png")
    if path.stem == "tour":
        assert len(shown(outputs, "image/png")) == 3
        assert "20 episodes, 20,000 transitions" in shown(outputs, "text/html")[0]
        assert score(outputs, "Random") < 300 and score(outputs, "Cloned") > 600
    if path.stem == "trajectory_transformer":
        before, after = map(float, re.findall(r"Held-out loss \w+: ([\d.]+)", printed(outputs)))
        assert after < 0.7 * before


def test_crr_reaches_its_datas_return_on_the_acme_stack(tmp_path, monkeypatch):
    outputs = execute(ACME, tmp_path, monkeypatch)
    assert "Learner steps: 1,500" in printed(outputs)
    share = float(re.search(r"Share of the dataset's mean return: ([\d.]+)", printed(outputs))[1])
    assert share >= 0.9
    # A share of poor data would prove nothing.
    assert score(outputs, "Random") < 300 and score(outputs, "CRR") > 500
    assert len(shown(outputs, "image/png")) == 1


@pytest.mark.parametrize("name", ["tour", "acme_d4pg", "trajectory_transformer"])
def test_the_install_cell_installs_a_source_and_never_a_name(name, monkeypatch, tmp_path):
    cells = nbformat.read(COLAB / f"{name}.ipynb", as_version=4).cells
    source, commands = next(cell.source for cell in cells if cell.cell_type == "code"), []
    with monkeypatch.context() as patch:
        patch.setattr("subprocess.run", lambda command, check: commands.append(command))
        patch.setattr("importlib.util.find_spec", lambda name: None)
        patch.setattr("os.environ", {})
        patch.setattr("sys.version_info", (3, 10, 0))
        patch.chdir(COLAB)
        exec(source, {})
        patch.chdir(tmp_path)
        with pytest.raises(FileNotFoundError, match="Set SOURCE"):
            exec(source, {})
    assert [command[-1].removesuffix("[acme]") for command in commands] == [str(COLAB.parent)]
