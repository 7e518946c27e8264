import numpy as np
import pytest
import tree

import rwrl_data as rd
from tests.support import counter, counters, random_episodes


def test_statistics_count_complete_episodes_only():
    episodes = rd.Episodes.from_episodes(
        [
            counter(0, 2, reward=[1, 2]),
            counter(1, 1, reward=[100], ending="unfinished"),
            counter(2, 1, reward=[100], first_step=3),
            counter(3, 1, reward=[3], discount=[0]),
            counter(4, 3, reward=[4, 8, 8]),
        ]
    )
    assert episodes.statistics(gamma=0.5) == {
        "count": 3,
        "returns": {"min": 2, "median": 3, "mean": 5, "max": 10},
        "lengths": {"min": 1, "median": 2, "mean": 2, "max": 3},
    }
    assert episodes[1:3].statistics() == {"count": 0, "returns": {}, "lengths": {}}
    assert list(episodes.initial_observations["x"][:, 0]) == [0, 10_000, 30_000, 40_000]


@pytest.mark.parametrize("seed", range(12))
def test_moments_are_those_of_the_episodes_own_rows(seed):
    listed = random_episodes(seed, text=False)
    found = rd.Episodes.from_episodes(listed).moments()
    for field in ("observation", "action", "reward", "discount", "extras"):
        parts = zip(*(tree.flatten(getattr(e, field)) for e in listed), strict=True)
        figures = tree.flatten(found.mean[field]), tree.flatten(found.std[field])
        for leaves, mean, std in zip(parts, *figures, strict=True):
            rows = np.concatenate(leaves).astype(np.float64)
            margin = 1e-12 * np.abs(rows).max()
            np.testing.assert_allclose(mean, rows.mean(axis=0), atol=margin)
            np.testing.assert_allclose(std, rows.std(axis=0), atol=margin)


def test_a_large_offset_costs_no_precision():
    observation = np.tile([[1e9 - 1, 0.1], [1e9 + 1, 0.1]], (100_000, 1))
    steps = np.ones(len(observation) - 1)
    mean, std = rd.Episodes.from_episodes([rd.Episode(observation, steps, steps, steps)]).moments()
    assert (list(mean["observation"]), list(std["observation"])) == ([1e9, 0.1], [1, 0])


def test_a_split_is_a_seeded_partition():
    episodes = counters(*range(1, 21))

    def lengths(share, seed=0):
        return [list(side.lengths) for side in episodes.split(share, seed=seed)]

    training, validation = lengths(0.25)
    assert len(validation) == 5 and sorted(training + validation) == list(range(1, 21))
    assert lengths(0.25) == [training, validation] != lengths(0.25, seed=1)
    assert [len(lengths(share)[1]) for share in (0, 0.001, 0.999, 1)] == [0, 1, 19, 20]
    with pytest.raises(ValueError, match="Can't split 1 episode"):
        episodes[:1].split(0.5)


@pytest.mark.parametrize("lengths", [(4, 4, 4), (1, 70, 3)])
@pytest.mark.parametrize("gamma", [0, 0.9, 1])
def test_returns_equal_a_loop(lengths, gamma):
    episodes = counters(*lengths)
    wanted = [sum(gamma**t * r for t, r in enumerate(e.reward.tolist())) for e in episodes]
    np.testing.assert_allclose(episodes.returns(gamma=gamma), wanted, rtol=1e-12)


def test_a_reward_without_weight_is_ignored():
    episodes = rd.Episodes.from_episodes([counter(0, 2, reward=[3, np.nan])])
    assert list(episodes.returns(gamma=0)) == [3]
