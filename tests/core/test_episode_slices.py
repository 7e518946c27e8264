"""`episode[start:stop]`, and text that NumPy would cut."""

import numpy as np
import pytest

import rwrl_data as rd
from tests.support import counter


def test_a_slice_has_its_steps_their_observations_and_the_right_ending():
    extras = {"state": np.arange(6), "cost": np.arange(5)}
    episode = counter(0, 5, first_step=10, extras=extras, info={"n": 1})
    part = episode[1:3]
    assert part.observation["x"][:, 0].tolist() == part.extras["state"].tolist() == [1, 2, 3]
    assert (part.reward.tolist(), part.extras["cost"].tolist()) == ([1.25, 2.25], [1, 2])
    assert (part.first_step, part.ending, part.info) == (11, "unfinished", {"n": 1})
    assert (episode[-2:].first_step, episode[-2:].ending) == (13, "truncated")


def test_a_slice_before_the_end_has_a_final_observation():
    episode = counter(0, 4, has_final_observation=False, discount=[1, 0, 1, 0])
    found = [(x.has_final_observation, x.ending) for x in (episode[:1], episode[:2], episode[2:])]
    assert found == [(True, "unfinished"), (True, "terminated"), (False, "terminated")]


@pytest.mark.parametrize("key", [0, slice(2, 2), slice(None, None, 2), slice(None, None, -1)])
def test_anything_but_consecutive_steps_is_refused(key):
    with pytest.raises((TypeError, ValueError), match="steps"):
        counter(0, 4)[key]


def test_numpy_still_takes_an_episode_for_one_object():
    listed = [counter(0, 2), counter(1, 2)]
    assert np.random.default_rng(0).choice(listed) in listed


def test_bytes_that_end_in_nul_are_kept(tmp_path):
    values = [b"a\0", b"\0", b"b\0\0"]
    buffer, collector = rd.ReplayBuffer(rd.Transition(b"", 0, 0, 1, b""), 9), rd.Collector()
    for t in range(2):
        buffer.add_step(values[t], 0, 0, values[t + 1])
        collector.add(values[t], 0, 0, values[t + 1])
    rd.save([rd.Episode(values, [0, 0], [0, 0], [1, 1])], tmp_path)
    for episodes in (buffer.episodes(), collector.take(), rd.load(tmp_path)):
        assert episodes[0].observation.tolist() == ["a\0", "\0", "b\0\0"]
