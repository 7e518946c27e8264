import numpy as np
import pytest
import torch
from sklearn.preprocessing import KBinsDiscretizer
from torch.utils.data import DataLoader

import rwrl_data as rd
from tests.support import assert_same, counters, join

DATA = np.random.default_rng(0).normal(size=(20_003, 4)) * [1, 10, 0.1, 3]


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
@pytest.mark.parametrize("num_bins", [7, 100])
def test_the_discretizer_agrees_with_scikit_learn(strategy, num_bins):
    theirs = KBinsDiscretizer(
        num_bins, encode="ordinal", strategy=strategy, quantile_method="linear", subsample=None
    ).fit(DATA)
    ours = rd.Discretizer.fit(DATA, num_bins=num_bins, strategy=strategy)
    np.testing.assert_allclose(ours.edges, np.stack(theirs.bin_edges_))
    values = 1.5 * DATA
    np.testing.assert_array_equal(tokens := ours.encode(values), theirs.transform(values))
    np.testing.assert_allclose(ours.decode(tokens), theirs.inverse_transform(tokens))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int32"])
@pytest.mark.parametrize("num_bins", [1, 100])
def test_tensors_get_the_bins_of_their_exact_values(dtype, num_bins):
    data = np.c_[DATA, DATA[:, 0].round(), np.full(len(DATA), 0.1)]
    discretizer = rd.Discretizer.fit(data, num_bins=num_bins, strategy="quantile")
    edges = discretizer.edges.T
    values = torch.tensor(np.stack([edges, edges * 9])).to(getattr(torch, dtype))
    if values.is_floating_point():
        values[1, 0], values[1, 1] = torch.inf, -torch.inf
    exact = values.double().numpy()
    expected = (exact[..., None] >= discretizer.edges[:, 1:-1]).sum(-1)
    assert_same(discretizer.encode(values).numpy(), expected)
    assert_same(discretizer.encode(exact), expected)
    assert_same(discretizer.encode(values[..., 1:3], columns=(1, 3)).numpy(), expected[..., 1:3])
    decoded = discretizer.decode(torch.tensor(expected, dtype=torch.uint8))
    assert_same(decoded.numpy(), discretizer.decode(expected))


def test_expectation_keeps_gradients_and_the_device():
    discretizer = rd.Discretizer.fit([[0, 0], [1, 4]], num_bins=2)
    probabilities = torch.tensor([[0.25, 0.75]], requires_grad=True)
    mean = discretizer.expectation(probabilities, columns=(1, 2))
    mean.backward()
    assert (mean.item(), mean.dtype) == (2.5, torch.float32)
    assert probabilities.grad.tolist() == [[1, 3]]
    assert discretizer.expectation(torch.ones(2, 2, device="meta")).device.type == "meta"


def test_bad_tensors_are_refused():
    discretizer = rd.Discretizer.fit([[0, 0], [1, 4]], num_bins=2)
    with pytest.raises(ValueError, match=r"values\[1\] is NaN"):
        discretizer.encode(torch.tensor([0, torch.nan]))
    with pytest.raises(ValueError, match="Token -1"):
        discretizer.decode(torch.tensor([0, -1]))
    with pytest.raises(TypeError, match="integers"):
        discretizer.decode(torch.zeros(2))


@pytest.mark.parametrize("options", [{}, {"collate_fn": rd.to_torch}])
def test_a_data_loader_gives_every_window(options):
    episodes = counters(9, 1, 6)
    view = rd.tokens(episodes, rd.Discretizer.fit(rd.join(episodes)), 3)
    loaded = list(DataLoader(view, batch_size=4, **options))
    assert loaded[0].inputs.dtype == torch.int64
    assert_same(join(loaded), view[:])
