import json

import numpy as np
import pytest

import rwrl_data as rd
from tests.support import assert_same, run_python

STRATEGIES = ["uniform", "quantile"]


def by_definition(discretizer, values):
    pairs = zip(discretizer.edges, values.astype(np.float64).T, strict=True)
    return np.stack([np.searchsorted(e[1:-1], x, side="right") for e, x in pairs], axis=1)


@pytest.fixture
def fitted():
    return rd.Discretizer.fit([[0, 10, -4], [4, 50, 0]], num_bins=4)


def test_edges_go_up_and_outside_values_to_the_end_bins(fitted):
    values = [-np.inf, -1, 0, 0.99, 1, 2, 3.5, 4, 9, np.inf]
    found = fitted.encode(np.c_[values], columns=(0, 1))
    assert_same(found, np.c_[[0, 0, 0, 0, 1, 2, 3, 3, 3, 3]])
    assert fitted.decode([0, 1, 3]).tolist() == [0.5, 25, -0.5]


def test_ties_keep_values_apart_and_a_constant_comes_back():
    data = np.c_[[0] * 8 + [1, 2], [0.1] * 10]
    discretizer = rd.Discretizer.fit(data, num_bins=100, strategy="quantile")
    found = discretizer.encode(data)
    # The edge k lies at rank 9k/100, so those up to 77 are 0.
    assert found[[0, 8, 9]].tolist() == [[77, 99], [88, 99], [99, 99]]
    every = discretizer.decode(np.c_[:100, :100])
    assert np.isfinite(every).all() and (every[:, 1] == 0.1).all()
    uniform = rd.Discretizer.fit(data)
    assert (uniform.decode(uniform.encode(data))[:, 1] == 0.1).all()


@pytest.mark.parametrize("rows", [1, 2, 256, 5001])
def test_edges_are_numpys(rows):
    data = np.random.default_rng(0).normal(size=(rows, 3))
    found = rd.Discretizer.fit(data, num_bins=7, strategy="quantile").edges
    np.testing.assert_allclose(found, np.quantile(data, np.arange(8) / 7, axis=0).T)
    found = rd.Discretizer.fit(data, num_bins=7).edges
    np.testing.assert_allclose(found, np.linspace(data.min(0), data.max(0), 8).T)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("num_bins", [1, 2, 100, 256, 257])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_beside_every_edge_in_small_and_large_arrays(strategy, num_bins, dtype):
    x = np.random.default_rng(0).normal(size=9000)
    data = np.c_[x, x * 1e-42, x * 1e37, x * 1e-3 + 1e4, np.exp(9 * x), x.round(), x * 0 + 0.1]
    discretizer = rd.Discretizer.fit(data, num_bins=num_bins, strategy=strategy)
    on = discretizer.edges.T.astype(dtype)
    far = np.full_like(on, np.inf)
    beside = [on, np.nextafter(on, far), np.nextafter(on, -far), far[:1], -far[:1]]
    for values in (np.vstack(beside), np.vstack([*beside, data.astype(dtype)])):
        assert_same(discretizer.encode(values), by_definition(discretizer, values))


@pytest.mark.parametrize("columns", [slice(1, None), slice(-2, 3), range(1, 3), (1, 3)])
def test_a_range_of_columns(fitted, columns):
    assert fitted.encode([[[20, -4]]], columns=columns).tolist() == [[[1, 0]]]
    assert fitted.decode([1, 0], columns=columns).tolist() == [25, -3.5]
    probabilities = [[[0.5, 0, 0, 0.5], [0, 0.25, 0.75, 0]]]
    assert fitted.expectation(probabilities, columns=columns).tolist() == [[30, -1.75]]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("value, word", [(np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "inf")])
def test_fitting_names_a_value_that_is_not_finite(strategy, value, word):
    data = np.zeros((600, 3), np.float32)
    data[17, 2] = value
    with pytest.raises(ValueError, match=f"Row 17, column 2 is {word}"):
        rd.Discretizer.fit(data, strategy=strategy)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda d: d.encode([[0, 0, 0], [0, np.nan, 0]]), r"values\[1, 1\] is NaN"),
        (lambda d: d.encode([[0]]), r"ends in \[3\]"),
        (lambda d: d.encode(["a", "b", "c"]), "text"),
        (lambda d: d.encode([0], columns=(2, 4)), "outside 3 columns"),
        (lambda d: d.encode([0], columns=[0]), "a slice"),
        (lambda d: d.decode([0, 4, 0]), "Token 4 is outside"),
        (lambda d: d.decode([0, -1, 0]), "Token -1 is outside"),
        (lambda d: d.decode([0.0, 1, 0]), "integers"),
        (lambda d: d.expectation(np.ones((3, 5))), r"ends in \[3, 4\]"),
        (lambda d: d.fit(np.zeros((0, 2))), "at least one"),
        (lambda d: d.fit([1, 2]), "rows, columns"),
        (lambda d: d.fit([[1]], num_bins=0), "num_bins"),
        (lambda d: d.fit([[1]], strategy="quantiles"), "Did you mean 'quantile'"),
    ],
)
def test_bad_input_is_refused(fitted, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(fitted)


def test_saving_keeps_every_bit(tmp_path):
    data = np.random.default_rng(0).standard_normal((50, 2), np.float32)
    saved = rd.Discretizer.fit(data, strategy="quantile")
    saved.save(tmp_path / "bins.json")
    loaded = rd.Discretizer.load(tmp_path / "bins.json")
    assert_same(loaded.edges, saved.edges)
    assert loaded.decode([0, 0]).dtype == np.float32


def test_a_damaged_or_newer_file_is_refused(fitted, tmp_path):
    fitted.save(path := tmp_path / "bins.json")
    text = path.read_text()
    changes = [{"version": 2}, {"format": "x"}, {"edges": [[1, 0]]}, {"edges": 1}, {"dtype": "x"}]
    changed = [json.dumps(json.loads(text) | change) for change in changes]
    for content in ["", "[]", text[:-9], text.replace("20.0", "21.0"), *changed]:
        path.write_text(content)
        with pytest.raises(rd.DataError, match=r"bins\.json"):
            rd.Discretizer.load(path)


def test_the_numpy_path_leaves_pytorch_unloaded():
    code = """
import sys, rwrl_data as rd
d = rd.Discretizer.fit([[0], [1]], num_bins=1)
print(d.decode(d.encode([0])), d.expectation([[1]]), "torch" in sys.modules)
"""
    assert run_python(code) == "[0.5] [0.5] False"
