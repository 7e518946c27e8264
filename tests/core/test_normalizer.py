import numpy as np
import pytest

import rwrl_data as rd
from tests.support import assert_same


@pytest.fixture
def episodes():
    """`a` has mean 2 and std 1; `b:c` has the means 10 and 7, and the stds 10 and 0."""
    observation = {"a": [1, 3, 1, 3], "b": {"c": [[0, 7], [0, 7], [20, 7], [20, 7]]}}
    return rd.Episodes.from_episodes([rd.Episode(observation, [1, 2, 3], [1, 1, 1], [1, 1, 1])])


def test_live_observations_nested_and_flat(episodes):
    normalizer = rd.Normalizer.fit(episodes)
    wanted = {"a": np.float32(3), "b": {"c": np.float32([2, 1])}}
    assert_same(normalizer({"a": 5, "b": {"c": [30, 8]}}), wanted)
    assert_same(normalizer([[5, 30, 8]]), np.float32([[3, 2, 1]]))
    assert_same(normalizer.std, {"a": np.float64(1), "b": {"c": np.array([10.0, 0])}})


@pytest.mark.parametrize("flat", [False, True])
def test_batches_agree_with_normalized_episodes(episodes, flat):
    normalizer = rd.Normalizer.fit(episodes)
    assert list(normalizer(episodes)[0].observation["a"]) == [-1, 1, -1, 1]
    for view in (
        lambda x: rd.transitions(x, flat=flat),
        lambda x: rd.windows(x, 2, pad=True, flat=flat),
        lambda x: rd.Table.from_episodes(x, flat=flat),
    ):
        for key in (slice(None), 2):
            assert_same(normalizer(view(episodes)[key]), view(normalizer(episodes))[key])


def test_text_and_unpicked_leaves_pass_unchanged():
    observation = {"observation": [0, 4], "pixels": np.uint8([1, 2]), "task": ["a", "b"]}
    episodes = rd.Episodes.from_episodes([rd.Episode(observation, [0], [0], [1])])
    found = rd.Normalizer.fit(episodes, keys=["observation", "task"])(episodes[0].observation)
    assert_same(found, {**episodes[0].observation, "observation": np.float32([-1, 1])})


def test_a_bare_matrix_may_come_flat():
    observation = np.stack([np.zeros((2, 2)), np.full((2, 2), 4)])
    normalizer = rd.Normalizer.fit(
        rd.Episodes.from_episodes([rd.Episode(observation, [0], [0], [1])])
    )
    assert normalizer(np.full((2, 2), 6)).tolist() == [[2, 2], [2, 2]]
    assert normalizer(np.full(4, 6)).tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"a": 1}, "'observation:b:c' is missing"),
        ({"a": 1, "b": {"c": [1, 2]}, "d": 1}, "'observation:d' is unexpected"),
        ({"a": 1, "b": {"c": [1]}}, r"'observation:b:c' must have a shape that ends in \[2\]"),
        ([1, 2], r"ends in \[3\]"),
    ],
)
def test_a_wrong_observation_is_named(episodes, observation, message):
    with pytest.raises(ValueError, match=message):
        rd.Normalizer.fit(episodes)(observation)


def test_data_that_is_not_finite_is_refused(episodes):
    with pytest.raises(ValueError, match="'observation:a' has values that are not finite"):
        rd.Normalizer.fit(episodes.replace(observation=lambda x: {"a": x["a"] * np.nan}))


def test_saving_is_exact_and_bad_files_are_refused(episodes, tmp_path):
    path, normalizer = tmp_path / "normalizer.json", rd.Normalizer.fit(episodes, keys="b")
    normalizer.save(path)
    loaded = rd.Normalizer.load(path)
    assert_same((loaded.mean, loaded.std), (normalizer.mean, normalizer.std))
    assert_same(loaded({"a": 5, "b": {"c": [30, 8]}}), {"a": 5, "b": {"c": np.float32([2, 1])}})
    text = path.read_text()
    for content, message in [
        (text[:60], "damaged"),
        (text.replace('"std"', '"other"'), "'std' is missing"),
        (text.replace("7.0", "NaN"), "not finite"),
        (text.replace("[2]", "[3]"), "damaged"),
        (text.replace('"version": 1', '"version": 2'), "Upgrade"),
        ("[]", "not of the format"),
    ]:
        path.write_text(content)
        with pytest.raises(rd.DataError, match=message):
            rd.Normalizer.load(path)
