import numpy as np
import pytest

import rwrl_data as rd
from tests import oracle
from tests.support import assert_same

BOTH = ("observation", "action")


@pytest.fixture(scope="module")
def episodes():
    listed = oracle.pixel_episodes(2, lengths=[30, 1, 200] * 3)
    return rd.Episodes.from_episodes(listed).replace(observation=lambda o: {"x": o["state"] ** 3})


@pytest.mark.parametrize("method", ["standard", "minmax", "quantile"])
def test_each_method_from_memory_and_from_a_path(episodes, method, tmp_path, monkeypatch):
    rd.save(episodes, tmp_path / "data")
    monkeypatch.setattr("rwrl_data.formats.reader.PIECE_BYTES", 2000)
    rd.Normalizer.fit(tmp_path / "data", fields=BOTH, method=method).save(tmp_path / "n.json")
    fitted = rd.Normalizer.fit(episodes, fields=BOTH, method=method)
    for normalizer in (fitted, rd.Normalizer.load(tmp_path / "n.json")):
        normalized = normalizer(episodes)
        for values in ([x.observation["x"] for x in normalized], [x.action for x in normalized]):
            rows = np.concatenate(values)
            figures = {
                "standard": [rows.mean(0) - rows.std(0), rows.mean(0) + rows.std(0)],
                "minmax": [rows.min(0), rows.max(0)],
                "quantile": np.quantile(rows, [0.01, 0.99], axis=0),
            }
            np.testing.assert_allclose(np.transpose(figures[method]) * [-1, 1], 1, 1e-5)
        batch = rd.transitions(episodes, extras="next_action")[:]
        assert_same(normalizer(batch), rd.transitions(normalized, extras="next_action")[:])
        assert_same(normalizer.inverse(normalizer(batch)), batch, 1e-5)
        assert_same(normalizer.inverse(normalizer(batch).action), batch.action, 1e-5)


def test_quantiles_of_too_many_values_come_from_a_sample(episodes, monkeypatch):
    exact = rd.Normalizer.fit(episodes, fields="action", method="quantile")
    monkeypatch.setattr("rwrl_data.transforms.fitting._MOST_SAMPLED_VALUES", 400)
    sampled = rd.Normalizer.fit(episodes, fields="action", method="quantile")
    assert sampled.std != exact.std and sampled.std == pytest.approx(exact.std, rel=0.25)


@pytest.mark.parametrize("method", ["standard", "minmax", "quantile"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_value_that_is_not_finite_is_refused(method, value):
    episode = rd.Episode([*range(999), value], np.zeros(999), np.zeros(999), np.ones(999))
    with pytest.raises(ValueError, match="not finite"):
        rd.Normalizer.fit(rd.Episodes.from_episodes([episode]), method=method)


@pytest.mark.parametrize("pad", [True, "edge"])
@pytest.mark.parametrize("form", [{}, {"flat": True, "history": 2}])
def test_padding_history_and_goals_are_as_from_normalized_episodes(episodes, pad, form):
    def view(source):
        return rd.goals(rd.windows(source, 4, before=2, pad=pad, **form))

    normalizer = rd.Normalizer.fit(episodes, fields=BOTH)
    expected = view(normalizer(episodes)).sample(999, rng=0)
    assert_same(view(episodes).map(normalizer).sample(999, rng=0), expected)
    assert_same(normalizer(view(episodes).sample(999, rng=0)), expected)


def test_values_that_fit_both_fields_need_the_name():
    episodes = rd.Episodes.from_episodes([rd.Episode([0.0, 2, 4], [10.0, 30], [0, 0], [1, 1])])
    normalizer = rd.Normalizer.fit(episodes, fields=BOTH)
    with pytest.raises(ValueError, match="field='action'"):
        normalizer.inverse(1.0)
    assert normalizer.inverse(1.0, field="action") == 30


@pytest.mark.parametrize(
    ("column", "num_bins"),
    [([0] * 995 + [1] * 5, 100), ([0] * 8 + [1, 2], 3), ([-5, *[0] * 50, 1e-30, 7], 5)],
)
def test_ties_leave_no_bin_idle_while_values_share_one(column, num_bins):
    values = np.float32(column)[:, None]
    discretizer = rd.Discretizer.fit(values, num_bins=num_bins, strategy="quantile")
    distinct = np.unique(values)[:, None]
    decoded = discretizer.decode(discretizer.encode(distinct))
    assert np.abs(decoded.astype(float) - distinct.T).argmin(1).tolist()[-1] == len(distinct) - 1
    assert len(np.unique(discretizer.encode(distinct))) == len(distinct)
    if len(distinct) < 4:
        assert np.abs(decoded - distinct.T).argmin(1).tolist() == list(range(len(distinct)))


def test_a_heavy_value_takes_one_bin_and_the_others_share_the_rest():
    values = np.r_[np.zeros(900), np.arange(1.0, 91)][:, None]
    tokens = rd.Discretizer.fit(values, num_bins=10, strategy="quantile").encode(values)
    assert np.bincount(tokens[:, 0]).tolist() == [900] + [10] * 9


def test_nothing_is_taken_for_history_or_a_goal_by_mistake():
    x, extras = np.arange(5.0), {"cost": np.ones((4, 2)), "cost_steps": np.arange(4)}
    episode = rd.Episode({"a": x, "b": 1000 + x}, x[1:], x[1:], np.ones(4), extras=extras)
    episodes = rd.Episodes.from_episodes([episode])
    normalizer = rd.Normalizer.fit(episodes)
    with pytest.raises(ValueError, match="same keys="):
        rd.transitions(episodes, flat=True, keys="a", history=2).map(normalizer)[0]
    with pytest.raises(ValueError, match=r"ends in \[2\]"):
        normalizer(np.ones(4))
    assert normalizer([2, 1002, 2, 1002], history=2).tolist() == [0] * 4
    assert (normalizer(rd.transitions(episodes, extras=[*extras])[:]).extras["cost"] == 1).all()


def test_a_warning_names_what_a_map_has_renamed(episodes):
    view = rd.goals(rd.transitions(episodes))
    view = view.map(lambda batch: {"observation": batch.observation, "goal": batch.extras["goal"]})
    with pytest.warns(UserWarning, match=r"leaves \['goal'\] as they are"):
        view.map(rd.Normalizer.fit(episodes))[0]


@pytest.mark.parametrize("pad", [True, "edge"])
def test_within_a_users_function_it_knows_how_the_view_pads(pad):
    episodes = rd.Episodes.from_episodes([rd.Episode([4.0, 0, 0], [1, 0], [0, 0], [1, 1])])
    normalizer, view = rd.Normalizer.fit(episodes), rd.windows(episodes, 3, pad=pad)
    found, wanted = view.map(lambda batch: normalizer(batch))[:], view.map(normalizer)[:]
    assert found.observation.tolist() == wanted.observation.tolist()
    assert (found.observation[1, 2] == 0) == (pad is True)
