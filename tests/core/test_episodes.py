import numpy as np
import pytest
from dm_env import specs
from hypothesis import given
from hypothesis import strategies as st

import rwrl_data as rd
from tests.support import assert_same_episodes, counter, counters, random_episodes

GOOD = {
    "observation": np.zeros((3, 2)),
    "action": np.zeros(2),
    "reward": [1, 2],
    "discount": [1, 1],
}


@given(st.integers(0, 10**6))
def test_episodes_come_back_as_they_went_in(seed):
    listed = random_episodes(seed)
    episodes = rd.Episodes.from_episodes(listed)
    mask = np.random.default_rng(seed).random(len(listed)) < 0.5
    assert_same_episodes(episodes, listed)
    assert_same_episodes([episodes[-1]], listed[-1:])
    assert_same_episodes(episodes[1:3], listed[1:3])
    assert_same_episodes(episodes[::-2], listed[::-2])
    assert_same_episodes(episodes[mask], [x for x, kept in zip(listed, mask, strict=True) if kept])
    assert_same_episodes(episodes[[0, 0]] + episodes[:0] + episodes, listed[:1] * 2 + listed)
    assert_same_episodes(episodes.replace(observation=lambda x: x, action=lambda x: x), listed)
    assert list(episodes.complete) == [episode.complete for episode in listed]
    for gamma in (1, 0.5, 0):
        expected = [sum(gamma**t * float(r) for t, r in enumerate(x.reward)) for x in listed]
        np.testing.assert_allclose(episodes.returns(gamma=gamma), expected, atol=1e-9)


def test_endings_and_counts():
    episodes = rd.Episodes.from_episodes(
        [
            counter(0, 3),
            counter(1, 3, discount=[1, 1, 0]),
            counter(2, 3, ending="unfinished"),
            counter(3, 3, first_step=4),
            counter(4, 3, has_final_observation=False),
            counter(5, 3, has_final_observation=False, discount=[1, 1, 0]),
        ]
    )
    assert list(episodes.endings[:3]) == ["truncated", "terminated", "unfinished"]
    assert list(episodes.complete) == [True, True, False, False, True, True]
    assert list(episodes.lengths) == [3] * 6
    assert episodes.num_transitions == 17
    assert episodes.returns()[4] == 120_003.75


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"observation": {"a": np.zeros(2)}}, ValueError, "'observation:a' has 2 rows.*needs 3"),
        ({"action": np.zeros(3)}, ValueError, "'action' has 3 rows.*needs 2"),
        ({"action": 1.0}, ValueError, "'action' is a single value"),
        ({"observation": {}}, ValueError, "'observation' is an empty dict"),
        ({"observation": {1: np.zeros(3)}}, TypeError, "keys must be strings"),
        ({"observation": [None] * 3}, TypeError, "'observation' must hold"),
        ({"reward": np.zeros((2, 2))}, ValueError, r"'reward' must have the shape \[T\]"),
        ({"reward": []}, ValueError, "at least one step"),
        ({"discount": [1]}, ValueError, "'discount' has 1 row"),
        ({"extras": {"k": [1]}}, ValueError, "'extras:k' has 1 row.*2 or 3"),
        ({"ending": "terminated"}, ValueError, "last discount is 1"),
        ({"ending": "done"}, ValueError, "terminated, truncated, unfinished"),
        ({"first_step": -1}, ValueError, "first_step"),
    ],
)
def test_a_faulty_episode_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        rd.Episode(**{**GOOD, **change})


def test_episodes_of_different_specs_are_refused():
    first, other = rd.Episode(**GOOD), rd.Episode(**{**GOOD, "action": np.zeros(2, np.float32)})
    with pytest.raises(ValueError, match=r"Episode 1 .*'action' is float32\[\], not float64"):
        rd.Episodes.from_episodes([first, other])
    with pytest.raises(ValueError, match="'action' is float32"):
        rd.Episodes.from_episodes([first]) + rd.Episodes.from_episodes([other])
    with pytest.raises(ValueError, match="At least one"):
        rd.Episodes.from_episodes([])


@pytest.mark.parametrize("key", [2, -3, [0, 2], [True], [[0]]])
def test_a_wrong_index_is_refused(key):
    with pytest.raises(IndexError):
        counters(1, 2)[key]


def test_the_data_is_copied_and_read_only():
    observation = np.zeros((3, 2))
    episodes = rd.Episodes.from_episodes([rd.Episode(**{**GOOD, "observation": observation})])
    observation += 1
    assert not episodes[0].observation.any()
    with pytest.raises(ValueError, match="read-only"):
        episodes[0].observation[0] = 1


def test_replace_sees_all_real_rows_at_once():
    episodes = counters(2, 1)
    changed = episodes.replace(
        reward=lambda r: r - r.mean(), observation=lambda o: o["x"][:, 0] > 1
    )
    assert changed.returns().sum() == pytest.approx(0, abs=1e-2)
    assert [list(x.observation) for x in changed] == [[False, False, True], [True, True]]
    assert list(episodes.returns()) == [1.5, 10_000.25]
    with pytest.raises(ValueError, match="given 3 rows, but returned 'action'"):
        episodes.replace(action=lambda a: a[1:])


def test_spec_and_images():
    observation = {"pixels": np.zeros((3, 84, 84, 3), np.uint8), "goal": ["a", "b", "c"]}
    episodes = rd.Episodes.from_episodes([rd.Episode(**{**GOOD, "observation": observation})])
    assert episodes.spec.observation["pixels"] == specs.Array((84, 84, 3), np.uint8)
    assert isinstance(episodes.spec.observation["goal"], specs.StringArray)
    assert episodes.spec.reward == specs.Array((), np.float32)
    assert episodes.nbytes < 1.01 * observation["pixels"].nbytes


def test_joined_sets_keep_only_the_metadata_they_agree_on():
    first = rd.Episodes.from_episodes([counter(0, 1)], metadata={"gamma": 0.9, "a": {"b": [1]}})
    second = rd.Episodes.from_episodes([counter(0, 1)], metadata={"gamma": 0.5, "a": {"b": [1]}})
    assert (first + second).metadata == {"a": {"b": [1]}}
