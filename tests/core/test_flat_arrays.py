import numpy as np
import pytest

import rwrl_data as rd
from tests import support
from tests.support import assert_same, counter, counters


def rows(**changes):
    """A terminated episode of 2 steps, a truncated one of 1, and an unfinished one of 2."""
    return {
        "observation": {"arm": {"x": np.array([0.0, 1, 10, 20, 21])}},
        "action": np.arange(5),
        "reward": np.float32([1, 2, 4, 8, 16]),
        "next_observation": {"arm": {"x": np.array([1.0, 2, 11, 21, 22])}},
        "absorbing": np.array([0, 1, 0, 0, 0], bool),
        "last": np.array([0, 1, 1, 0, 0], bool),
        "extras": {"memory": np.array([0, 5, 0, 0, 7]), "cost": np.ones(5)},
        "next_extras": {"memory": np.array([5, 6, 9, 7, 8])},
        **changes,
    }


def test_rows_become_episodes_and_come_back(tmp_path):
    info = [{"theta": np.array([n, 0.5])} for n in range(3)]
    made = rd.Episodes.from_arrays(**rows(), info=info, metadata={"gamma": 0.5, "horizon": 2})
    rd.save(made[:1] + made[np.array([False, True, True])], tmp_path / "data")
    for episodes in (made, rd.load(tmp_path / "data")):
        assert list(episodes.endings) == ["terminated", "truncated", "unfinished"]
        assert [list(e.observation["arm"]["x"]) for e in episodes] == [
            [0, 1, 2],
            [10, 11],
            [20, 21, 22],
        ]
        assert [list(e.extras["memory"]) for e in episodes] == [[0, 5, 6], [0, 9], [0, 7, 8]]
        assert [list(e.discount) for e in episodes] == [[1, 0], [1], [1, 1]]
        assert (episodes.gamma, episodes.horizon) == (0.5, 2)
        assert list(episodes.returns()) == [3, 4, 24]
        assert_same(list(episodes.info), info)
        assert_same(episodes.to_arrays(), rows())
    assert made.fingerprint == rd.Episodes.from_episodes(made).fingerprint
    assert (counters(1).gamma, counters(1).horizon) == (None, None)


def test_a_jump_without_a_flag_is_never_paired():
    flags = np.zeros(4)
    episodes = rd.Episodes.from_arrays(
        [0, np.nan, 7, 8], flags, flags, [np.nan, 2, 8, 9], flags, flags
    )
    assert_same(
        [e.observation for e in episodes], [np.array([0, np.nan, 2]), np.array([7.0, 8, 9])]
    )
    assert list(episodes.endings) == ["unfinished", "unfinished"]
    assert list(episodes.to_arrays()["last"]) == [False, True, False, False]


@pytest.mark.parametrize("seed", range(12))
def test_arrays_hold_the_transitions_of_any_episodes(seed):
    listed = support.random_episodes(seed)
    arrays = rd.Episodes.from_episodes(listed).to_arrays()
    wanted = support.stack([t for e in support.reference_transitions(listed) for t in e])
    for found in (arrays, rd.Episodes.from_arrays(**arrays).to_arrays()):
        for name in ("observation", "action", "reward", "next_observation"):
            assert_same(found[name], getattr(wanted, name))


def test_info_dicts_get_presence_masks():
    infos = [{}, {"hit": 3}, {}, {}, {"hit": 4}]
    extras = rd.Episodes.from_arrays(**rows(extras=infos, next_extras=None)).to_arrays()["extras"]
    assert list(extras["hit"]) == [0, 3, 0, 0, 4]
    assert list(extras["hit_present"]) == [False, True, False, False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": np.zeros(4)}, "'action' has 4 rows"),
        ({"last": [0, 0.5, 0, 0, 0]}, "'last' holds bool"),
        ({"reward": np.zeros((5, 2))}, "'reward' must have the shape"),
        ({"next_observation": {"x": np.zeros(5)}}, "'next_observation:arm:x' is missing"),
        ({"next_extras": {"other": np.zeros(5)}}, "'next_extras:other' is unexpected"),
        ({"next_extras": {"memory": np.zeros((5, 2))}}, "'next_extras:memory' must have"),
        ({"info": [{}]}, "the rows make 3 episodes"),
    ],
)
def test_bad_rows_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        rd.Episodes.from_arrays(**rows(**changes))


def test_joining_masks_an_extra_that_one_set_lacks():
    plain = counters(1)
    costly = rd.Episodes.from_episodes([counter(1, 2, extras={"a": {"cost": [3, 4]}})])
    mixed = plain + costly
    for joined, cost in [
        (mixed, [0, 3, 4]),
        (mixed + plain, [0, 3, 4, 0]),
        (costly + mixed, [3, 4, 0, 3, 4]),
    ]:
        wanted = {"a": {"cost": np.array(cost), "cost_present": np.array(cost) > 0}}
        assert_same(joined.to_arrays()["extras"], wanted)
        assert joined.fingerprint == rd.Episodes.from_episodes(joined).fingerprint
    assert list(mixed.to_arrays()["next_observation"]["x"][:, 0]) == [1, 10_001, 10_002]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extras": {"h": [0.5, 1, 2]}}, "'extras:h' is float64"),
        ({"extras": {"h": {"x": [1, 2]}}}, "'extras:h' is both"),
        ({"extras": {"h_present": [1, 2]}}, "'extras:h_present', is taken"),
        ({"has_final_observation": False}, "'extras:h' has T"),
    ],
)
def test_extras_that_cannot_be_joined_are_named(options, message):
    first = rd.Episodes.from_episodes([counter(0, 2, extras={"h": [1, 2, 3]})])
    with pytest.raises(ValueError, match=message):
        first + rd.Episodes.from_episodes([counter(1, 2, **options)])
