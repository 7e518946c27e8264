"""Every public docstring is enough by itself, and its example runs."""

import inspect
import re
import typing

import pytest

import rwrl_data as rd
from tests.docstrings import examples, public_objects, run_example

PUBLIC, EXAMPLES = public_objects(), examples()
# The library makes these, so their constructors' arguments are not for users.
MADE_FOR_USERS = {"Episodes", "Normalizer", "Tokens", "DeviceView", "Server", "Ending", "DataError"}
MADE_FOR_USERS |= {"Dataset", "DataWarning"}


@pytest.mark.parametrize("name", PUBLIC)
def test_it_has_each_argument_the_result_and_an_example(name):
    item, text = PUBLIC[name], inspect.getdoc(PUBLIC[name])
    assert text
    if isinstance(item, property):
        return
    assert "Example:\n" in text
    if name in MADE_FOR_USERS:
        return
    signature = inspect.signature(item)
    described = re.findall(r"\w+", " ".join(re.findall(r"^    ([\w, ]+):", text, re.MULTILINE)))
    assert [x for x in signature.parameters if x not in ("self", *described)] == []
    assert inspect.isclass(item) or signature.return_annotation is None or "Returns:" in text


@pytest.mark.parametrize("name", EXAMPLES)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_example(name, EXAMPLES[name])


def test_every_type_of_ours_that_a_function_returns_is_exported():
    functions = [x for x in map(PUBLIC.get, rd.__all__) if inspect.isfunction(x)]
    hints = [typing.get_type_hints(function)["return"] for function in functions]
    classes = {typing.get_origin(x) or x for hint in hints for x in (hint, *typing.get_args(hint))}
    ours = {x.__name__ for x in classes if inspect.isclass(x) and "rwrl_data" in x.__module__}
    assert ours and ours <= set(rd.__all__)


def test_internals_are_off_the_public_classes():
    episodes = rd.Episodes.from_episodes([rd.Episode([0, 1], [0], [0], [1])])
    for source in (episodes, rd.ReplayBuffer(episodes, 1)):
        assert not {"rows_of", "blocks", "catalog", "places_of", "leaves_of"} & set(dir(source))
