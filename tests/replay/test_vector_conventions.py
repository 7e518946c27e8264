"""What different vector environments mean by their flags and infos."""

import warnings

import gymnasium as gym
import numpy as np
import pytest

import rwrl_data as rd

EXAMPLE, ZEROS = rd.Transition(0.0, 0.0, 0.0, 1.0, 0.0), np.zeros(2)


@pytest.fixture(params=["buffer", "collector"])
def make(request):
    """Gives a function that adds a step of two environments, and one that gives the episodes."""

    def make(autoreset="disabled"):
        if request.param == "collector":
            collector = rd.Collector(num_envs=2, autoreset=autoreset)
            return collector.add, collector.take
        buffer = rd.ReplayBuffer(EXAMPLE, 99, num_envs=2, autoreset=autoreset)
        return buffer.add_step, buffer.episodes

    return make


def test_an_inactive_row_with_discount_0_announces_a_reset():
    buffer = rd.ReplayBuffer(EXAMPLE, 9, num_envs=2, autoreset="next_step")
    for t in range(3):
        step = rd.Transition(ZEROS + t, ZEROS, ZEROS + t, np.array([1, t]), ZEROS + t + 1)
        buffer.add(step, active=[True, t > 0])
    assert [x.reward.tolist() for x in buffer.episodes()] == [[0, 1, 2], [2]]


def run_without_final_observations(add, ending):
    """Environment 0 goes 0, 1, 2, and its third step returns the reset's observation, 50."""
    seen = [[0.0, 10.0], [1.0, 11.0], [2.0, 12.0], [50.0, 13.0], [51.0, 14.0]]
    for t in range(4):
        add(seen[t], ZEROS, ZEROS + t + 1, seen[t + 1], **{ending: [t == 2, False]})


def test_a_truncation_that_leads_to_the_resets_observation_gets_a_warning(make):
    add, _ = make()
    with pytest.warns(UserWarning, match="was the reset's.*same_step_without_final"):
        for _ in range(2):
            run_without_final_observations(add, "truncated")
    with pytest.raises(ValueError, match="same_step_without_final"):
        run_without_final_observations(make("same_step")[0], "truncated")


@pytest.mark.parametrize(
    ("ending", "wanted"),
    [
        ("truncated", [(0, 1, 1), (1, 1, 2), (50, 1, 51)]),
        ("terminated", [(0, 1, 1), (1, 1, 2), (2, 0, 2), (50, 1, 51)]),
    ],
)
def test_an_episode_can_be_stored_without_its_final_observation(make, ending, wanted):
    add, episodes = make("same_step_without_final")
    run_without_final_observations(add, ending)
    episodes = episodes()
    steps = rd.transitions(episodes[:2])[:]
    assert (
        list(zip(steps.observation, steps.discount, steps.next_observation, strict=True)) == wanted
    )
    assert episodes.endings.tolist() == [ending, "unfinished", "unfinished"]
    assert episodes.lengths[2] == 4


def test_true_resets_by_hand_get_no_warning(make):
    add, _ = make()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for t in range(6):
            add(ZEROS + t % 2, ZEROS, ZEROS, ZEROS + t % 2 + 1, truncated=t % 2 == 1)


def test_a_single_value_in_the_info_holds_for_all_environments(make):
    add, episodes = make("same_step")
    info = {"reconfigure": False, "log": {"x": 0.25}}
    add(ZEROS, ZEROS, ZEROS, ZEROS + 1, info=info)
    final = {"final_obs": ZEROS + 2, "_final_obs": np.ones(2, bool), "final_info": info}
    add(ZEROS + 1, ZEROS, ZEROS, ZEROS, truncated=True, info={**info, **final})
    for episode in episodes():
        assert episode.observation.tolist() == [0, 1, 2]
        assert not episode.extras or episode.extras["log"]["x"].tolist() == [0.25, 0.25]


def test_a_buffer_doesnt_look_at_info_that_it_doesnt_keep():
    buffer = rd.ReplayBuffer(EXAMPLE._replace(extras={"cost": 0.0}), 9, num_envs=2)
    info = {"cost": [1, 2], "joints": np.zeros(7), "episode": {"r": np.ones(1)}}
    buffer.add_step(ZEROS, ZEROS, ZEROS, ZEROS, terminated=[True, False], info=info)
    assert [x.extras["cost"].tolist() for x in buffer.episodes()] == [[1], [2]]


@pytest.mark.parametrize("autoreset", ["disabled", "next_step", "same_step_without_final"])
@pytest.mark.parametrize(
    "info",
    [
        [{"TimeLimit.truncated": True}, {}],
        {"TimeLimit.truncated": np.array([True, False]), "_TimeLimit.truncated": [True, False]},
    ],
)
def test_old_gyms_time_limit_is_a_truncation(make, autoreset, info):
    add, episodes = make(autoreset)
    add(ZEROS, ZEROS, ZEROS, ZEROS + 1)
    add(ZEROS + 1, ZEROS, ZEROS, ZEROS + 2, terminated=[True, True], info=info)
    assert episodes().endings.tolist() == ["truncated", "terminated"]


def test_a_vector_environment_tells_its_own_mode_though_another_shares_its_metadata():
    def vector(mode):
        pole = [lambda: gym.make("CartPole-v1", max_episode_steps=3)] * 2
        return gym.vector.SyncVectorEnv(pole, autoreset_mode=mode)

    for mode, other in (("NextStep", "SameStep"), ("SameStep", "NextStep")):
        envs = vector(mode)
        envs.metadata = vector(other).metadata  # As in Gymnasium 1.1 and 1.2.
        envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
        collector = rd.Collector(num_envs=2, autoreset=envs)
        observation, _ = envs.reset(seed=0)
        for _ in range(8):
            after, reward, terminated, truncated, info = envs.step(np.zeros(2, int))
            ends = {"terminated": terminated, "truncated": truncated}
            collector.add(observation, [0, 0], reward, after, info=info, **ends)
            observation = after
        assert collector.take(ended=True).returns().tolist() == [3] * 4


def test_a_truncated_step_without_its_final_observation_keeps_its_episode_info(make):
    add, episodes = make("same_step_without_final")
    add(ZEROS, ZEROS, ZEROS, ZEROS + 1)
    add(ZEROS + 1, ZEROS, ZEROS, ZEROS, truncated=True, episode_info={"success": [True, False]})
    assert [info["success"] for info in episodes().info] == [True, False]
