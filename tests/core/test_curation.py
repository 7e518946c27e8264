import dataclasses

import numpy as np
import pytest

import rwrl_data as rd
from tests.support import assert_same_episodes, counter, counters, random_episodes


@pytest.mark.parametrize("seed", range(6))
def test_map_relabel_and_concatenate_keep_all_else(seed):
    listed = random_episodes(seed)
    episodes = rd.Episodes.from_episodes([listed[0], *listed], metadata={"task": "a"})[1:]
    changed = [
        dataclasses.replace(x, reward=x.reward + x.discount, extras={**x.extras, "old": x.reward})
        for x in listed
    ]
    upcoming = iter(changed)
    for found in (
        episodes.map(lambda _: next(upcoming)),
        episodes.relabel(
            reward=lambda t: t.reward + t.discount, extras={"old": lambda t: t.reward}
        ),
    ):
        assert_same_episodes(found, changed)
        assert found.metadata == {"task": "a"}
        assert found.fingerprint == rd.Episodes.from_episodes(changed).fingerprint
    whole = rd.Episodes.concatenate(episodes[n : n + 1] for n in range(len(episodes)))
    assert_same_episodes(whole, listed)
    assert whole.metadata == {"task": "a"}


def test_an_extra_that_only_some_sets_have_gets_a_mask():
    noted = rd.Episodes.from_episodes([counter(0, 1, extras={"note": [7]})])
    whole = rd.Episodes.concatenate([counters(1), noted, counters(1)])
    assert [(*x.extras["note"], *x.extras["note_present"]) for x in whole] == [
        (0, 0),
        (7, 1),
        (0, 0),
    ]


def test_a_new_reward_where_the_last_step_has_no_next_observation(real_data):
    episodes = rd.load(real_data / "d4rl/halfcheetah_medium.hdf5")
    moved = episodes.relabel(reward=lambda t: (t.next_observation - t.observation)[:, :1])
    assert (moved.lengths.sum(), moved.num_transitions) == (1898, 1897)
    for episode in moved:
        assert episode.reward.tolist() == [*np.diff(episode.observation[:, 0]), 0]


def test_a_function_that_gives_other_rows_is_refused():
    with pytest.raises(ValueError, match=r"given 3 steps.*a value for each step"):
        counters(3).relabel(reward=lambda t: 1.0)
    with pytest.raises(TypeError, match=r"not an rd\.Episode"):
        counters(3).map(len)


def test_a_boolean_discount_looks_like_done():
    with pytest.warns(UserWarning, match=r"looks like `done`.*1.0 - terminated") as said:
        counter(0, 2, discount=np.array([False, True]))
    assert said[0].filename.endswith("support.py")
