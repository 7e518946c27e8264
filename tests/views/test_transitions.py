import itertools

import numpy as np
import pytest
import tree
from hypothesis import given
from hypothesis import strategies as st

import rwrl_data as rd
from tests.support import (
    assert_same,
    counter,
    counters,
    extras_of,
    random_episodes,
    reference_transitions,
    stack,
)


@given(st.integers(0, 10**6), st.sampled_from([1, 2, 3, 7, 100]), st.booleans())
def test_transitions_follow_the_definition(seed, n_step, flat):
    listed = random_episodes(seed, text=not flat)
    options = {"n_step": n_step, "gamma": 0.9, "flat": flat, "extras": extras_of(listed)}
    view = rd.transitions(rd.Episodes.from_episodes(listed), **options)
    expected = stack(itertools.chain(*reference_transitions(listed, **options)))
    assert_same(view[:], expected, 1e-6)
    assert all(x.flags.c_contiguous and x.flags.writeable for x in tree.flatten(view[:]))


@given(st.integers(0, 10**6), st.integers(1, 8), st.integers(1, 3), st.booleans())
def test_windows_are_runs_of_transitions(seed, length, stride, pad):
    listed = random_episodes(seed)
    extras = extras_of(listed)
    view = rd.windows(
        rd.Episodes.from_episodes(listed), length, stride=stride, pad=pad, extras=extras
    )
    expected = []
    for steps in reference_transitions(listed, extras=extras):
        for start in range(0, len(steps) if pad else len(steps) - length + 1, stride):
            real = steps[start : start + length]
            zero = tree.map_structure(
                lambda x: np.full_like(x, "" if x.dtype == object else 0), real[0]
            )
            *fields, more = stack(real + [zero] * (length - len(real)))
            expected.append(rd.Window(*fields, np.arange(length) < len(real), more))
    assert len(view) == len(expected)
    if expected:
        assert_same(view[:], stack(expected), 1e-6)


def test_n_step_worked_example():
    episodes = rd.Episodes.from_episodes([counter(0, 4, reward=[1, 2, 4, 8])])
    batch = rd.transitions(episodes, n_step=3, gamma=0.5, extras=["next_action"])[:]
    assert list(batch.reward) == [3, 6, 8, 8]
    assert list(batch.discount) == [0.25, 0.25, 0.5, 1]
    assert list(batch.next_observation["x"][:, 0]) == [3, 4, 4, 4]
    assert list(batch.extras["next_action"][:, 0]) == [3.5] * 4


@pytest.mark.parametrize("later_reward", [100, np.nan])
def test_n_step_stops_at_a_time_limit(later_reward):
    listed = [counter(0, 2, reward=[1, 1]), counter(1, 1, reward=[later_reward])]
    first = rd.transitions(rd.Episodes.from_episodes(listed), n_step=3, gamma=0.5)[0]
    assert (first.reward, first.discount, first.extras) == (1.5, 0.5, ())


def test_keys_pick_leaves_and_flat_sorts_them():
    names = ["velocity", "position", *(f"dummy-{n}" for n in range(20))]
    observation = {name: np.full(2, n, np.float32) for n, name in enumerate(names)}
    observation["arm"] = {"b": np.full((2, 2, 1), 30, np.uint8), "a": [40, 40], "t": ["x", "y"]}
    episodes = rd.Episodes.from_episodes([rd.Episode(observation, [0], [0], [1])])

    def flat(keys):
        return list(rd.transitions(episodes, flat=True, keys=keys)[0].observation)

    assert flat(names) == [names.index(name) for name in sorted(names)]
    assert flat(["velocity", "arm:b", "arm:a"]) == [40, 30, 30, 0]
    assert set(rd.transitions(episodes, keys="arm")[0].observation["arm"]) == {"a", "b", "t"}
    with pytest.raises(ValueError, match="'observation:arm:t' is text"):
        flat(None)
    with pytest.raises(ValueError, match="Did you mean 'velocity'"):
        flat(["velocty"])


def test_indexing():
    view = rd.transitions(counters(2, 3))
    assert view[-1].observation["x"].tolist() == [10_002]
    assert view[[[0, 1], [2, 3]]].reward.tolist() == [[0.25, 1.25], [10_000.25, 10_001.25]]
    assert view[np.arange(5) > 3].action.tolist() == [[10_002.5]]
    assert view[[]].action.shape == (0, 1)
    assert len(list(view)) == 5
    with pytest.raises(IndexError, match="Index 5 is outside 5 samples"):
        view[[0, 5]]
    with pytest.raises(TypeError):
        view[[0.5]]


def test_sample_is_seeded_and_reaches_everything():
    view = rd.transitions(counters(2, 3))
    assert_same(view.sample(9, rng=1), view.sample(9, rng=np.random.default_rng(1)))
    assert len(set(view.sample(200, rng=0).reward)) == 5
    with pytest.raises(ValueError, match="nothing to draw"):
        rd.windows(counters(2), 3).sample(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_step": 0}, "n_step must be at least 1"),
        ({"n_step": 1.5}, "n_step must be a whole number"),
        ({"gamma": 1.1}, r"gamma must be within \[0, 1\]"),
        ({"gamma": float("nan")}, "gamma must be within"),
        ({"extras": ["return"]}, "Valid: .*return_to_go"),
        ({"keys": []}, "keys= is empty"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rd.transitions(counters(2), **options)
