import pytest

from tests.docstrings import examples, run_example

EXAMPLES = examples("interop")


@pytest.mark.parametrize("name", EXAMPLES)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_example(name, EXAMPLES[name])
