import numpy as np
import pytest

import rwrl_data as rd
from tests.support import assert_same_episodes


def test_parallel_environments_that_pay_1_and_100_are_never_summed():
    collector, zeros = rd.Collector(num_envs=2), np.zeros(2)
    for _ in range(4):
        collector.add(zeros, zeros, [1, 100], zeros)
    rewards = rd.transitions(collector.take(), n_step=2, gamma=1)[:].reward
    assert rewards.tolist() == [2, 2, 2, 1, 200, 200, 200, 100]


@pytest.mark.parametrize("seed", range(12))
def test_rounds_hold_exactly_the_oldest_steps_of_a_list_model(seed):
    rng = np.random.default_rng(seed)
    collector = rd.Collector(num_envs=3, expected_steps=[0, 7, 1000][seed % 3])
    x, timestep, waiting = np.arange(3) * 10**6, np.zeros(3, int), []
    for _ in range(150):
        active, (terminated, truncated, jump) = rng.random(3) < 0.7, rng.random((3, 3)) < 0.1
        collector.add(
            {"a": {"x": x}, "frame": np.tile(x[:, None], 200)},
            -x,
            x % 7,
            {"a": {"x": x + 1}, "frame": np.tile(x[:, None] + 1, 200)},
            terminated=terminated,
            truncated=truncated,
            active=active,
            info={"twice": 2 * x},
            policy_state=3 * x,
            next_policy_state=3 * x + 3,
        )
        for env in np.flatnonzero(active):
            v, last = x[env], terminated[env] or truncated[env]
            step = (v, -v, v % 7, not terminated[env], v + 1, timestep[env], last, 2 * v, 3 * v + 3)
            waiting.append(step)
            x[env] += 10 if last or jump[env] else 1
            timestep[env] = 0 if last or jump[env] else timestep[env] + 1
        if rng.random() < 0.2:
            count = int(rng.integers(len(waiting) + 1))
            episodes = collector.take(steps=count)
            names = ("timestep", "is_last", "twice", "next_policy_state")
            b = rd.transitions(episodes, extras=names)[:]
            columns = [b.observation["a"]["x"], b.action, b.reward, b.discount]
            columns += [b.next_observation["frame"][:, -1], *(b.extras[name] for name in names)]
            assert list(zip(*columns, strict=True)) == sorted(waiting[:count])
            assert all(e.info["environment"] == -e.action[0] // 10**6 for e in episodes)
            del waiting[:count]
        assert len(collector) == len(waiting)


def test_one_environment_keeps_endings_info_and_copies(tmp_path):
    collector, x, weights = rd.Collector(metadata={"gamma": 0.9}), np.zeros(1), np.ones(2)
    collector.add(x, 0, 1, x + 1, episode_info={"weights": weights}, info={"cost": 1})
    x += 1
    weights += 1
    collector.add(
        x, 1, 2, x + 1, terminated=True, truncated=True, info={"cost": 0.5, "why": "fell"}
    )
    collector.add([5], 2, 3, [np.nan], discount=0.5)
    collector.add([np.nan], 3, 4, [7], truncated=True)
    collector.add([7], 4, 5, [8])
    collector.reset()
    collector.add([8], 5, 6, [9], discount=0)
    episodes = collector.take()
    assert list(episodes.endings) == ["terminated", "truncated", "unfinished", "terminated"]
    assert episodes[0].observation.tolist() == [[0], [1], [2]]
    assert episodes[1].discount.tolist() == [0.5, 1]
    assert episodes.info[0]["weights"].tolist() == [1, 1]
    assert rd.to_lists(episodes[0].extras) == {
        "cost": [1, 0.5],
        "cost_present": [True, True],
        "why": ["", "fell"],
        "why_present": [False, True],
    }
    assert episodes.metadata == {"gamma": 0.9}
    rd.save(episodes, tmp_path / "data")
    assert_same_episodes(rd.load(tmp_path / "data"), episodes)


def test_an_example_gives_every_round_one_spec():
    extras = {"cost": np.float32(0), "cost_present": False}
    example = rd.Transition(np.float32(0), np.int8(0), 0, 1, np.float32(0), extras)
    collector = rd.Collector(example=example)
    empty = collector.take()
    collector.add(0.0, 1, 0, 0.1)
    first = collector.take()
    collector.add(0.1 + 1e-12, 2.0, 0, 0.2, info={"cost": 3})
    joined = empty + first + collector.take()
    assert [e.first_step for e in joined] == [0, 1]
    assert joined[1].observation.dtype == joined[1].extras["cost"].dtype == np.float32
    assert [e.extras["cost_present"].item() for e in joined] == [False, True]


def test_a_changed_policy_state_cuts_the_episode_and_loses_no_state():
    collector = rd.Collector()
    collector.add(0, 0, 0, 1, policy_state=10, next_policy_state=11)
    collector.add(1, 0, 0, 2, policy_state=50, next_policy_state=51)
    found = [(e.first_step, e.extras["policy_state"].tolist()) for e in collector.take()]
    assert found == [(0, [10, 11]), (1, [50, 51])]


def test_inactive_rows_may_hold_anything():
    collector = rd.Collector(num_envs=2)
    collector.add([0, 0], [0, 0], [0, 0], [1, 1])
    collector.add([1, np.nan], [1, 0.5], [1, 1e300], [2, np.inf], active=[True, False])
    assert collector.take().lengths.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation": {"x": [1, 1, 1]}}, r"'observation:x' must have the shape \[2\]"),
        ({"observation": {"x": (1, 1)}}, "'observation:x' is a tuple"),
        ({"next_observation": {}}, "'next_observation:x' is missing"),
        ({"next_observation": {"x": [2, 2], "y": [0, 0]}}, "'next_observation:y' is unexpected"),
        ({"action": [0, 0.5]}, "'action' holds uint8"),
        ({"action": [0, 256]}, "'action' holds uint8"),
        ({"reward": 1}, "'reward' must have the shape"),
        ({"terminated": [0, 2]}, "'terminated' holds bool"),
        ({"policy_state": [0, 0]}, "'policy_state' is unexpected"),
        ({"info": [{"new": 1}, {"cost": [1, 2]}]}, "'info:cost' must have the shape"),
        ({"info": [{"cost": {"a": 1}}, {}]}, "'cost' is both"),
        ({"info": [{"cost_present": 1}, {}]}, "'cost_present', is taken"),
        ({"info": {"policy_state": [1, 2]}}, "reserved"),
        ({"info": {"cost": 1}}, "'info:cost' needs a value for each"),
        ({"info": [{}]}, "1 dicts for 2"),
        ({"info": {"final_obs": [1, 2]}}, "same_step"),
        ({"episode_info": [{}, {"f": print}]}, r"episode_info\['f'\]"),
    ],
)
def test_a_bad_step_is_named_and_changes_nothing(change, message):
    def step(t):
        fields = {"action": np.uint8([t, t]), "reward": [t, t], "info": {"cost": [t, t]}}
        return {"observation": {"x": [t, t]}, "next_observation": {"x": [t + 1] * 2}, **fields}

    tried, clean = rd.Collector(num_envs=2), rd.Collector(num_envs=2)
    tried.add(**step(0))
    with pytest.raises((TypeError, ValueError), match=message):
        tried.add(**{**step(1), "truncated": True, **change})
    tried.add(**step(1))
    for t in range(2):
        clean.add(**step(t))
    assert_same_episodes(tried.take(), clean.take())


def test_a_failed_first_step_fixes_no_spec_and_too_many_steps_are_refused():
    collector = rd.Collector()
    with pytest.raises(ValueError, match="'next_observation' must have"):
        collector.add([0, 0], 0, 0, [1])
    with pytest.raises(ValueError, match="no step"):
        collector.take()
    collector.add(0, 0, 0, 1)
    with pytest.raises(ValueError, match="Can't take 2 steps"):
        collector.take(steps=2)
    assert collector.take().num_transitions == 1


def test_ended_episodes_reach_a_buffer_whole():
    collector, buffer = (
        rd.Collector(num_envs=2),
        rd.ReplayBuffer(rd.Transition(0.0, 0.0, 0, 1, 0.0), 99),
    )
    for t in range(12):
        x = np.array([t, 100.0 + t])
        collector.add(x, x, [1, 100], x + 1, truncated=[t % 4 == 3, t % 5 == 4])
        buffer.extend(collector.take(ended=True))
    assert list(buffer.episodes().returns()) == [4, 500, 4, 500, 4]
    assert buffer.episodes()[3].action.tolist() == [105, 106, 107, 108, 109]
    assert collector.take()[0].observation.tolist() == [110, 111, 112]
