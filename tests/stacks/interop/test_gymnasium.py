import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import rwrl_data as rd
from tests.support import assert_same


class Counting(gym.Env):
    """Episode e counts up from 100·e. Odd ones terminate, even ones meet a time limit."""

    observation_space = gym.spaces.Dict(x=gym.spaces.Box(0, 1e6, (1,)))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length):
        self.length, self.episode = length, -1

    def observe(self):
        return {"x": np.float32([100 * self.episode + self.t])}

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {"t": -1, "only_on_reset": True}

    def step(self, action):
        self.t += 1
        last, odd = self.t == self.length, self.episode % 2 == 1
        info = {"t": self.t, **({"end": {"why": "over"}} if last else {})}
        return self.observe(), self.length, last and odd, last and not odd, info


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_automatic_resets_stay_out_of_the_data(kind, mode):
    lengths = [1, 3, 4]
    envs = kind([functools.partial(Counting, n) for n in lengths], autoreset_mode=mode)
    collector = rd.Collector(num_envs=3, autoreset=envs.metadata["autoreset_mode"])
    example = rd.Transition({"x": np.float32([0])}, 0, 0, 1, {"x": [0]}, {"t": 0})
    buffer = rd.ReplayBuffer(example, 999, num_envs=3, autoreset=envs.metadata["autoreset_mode"])
    observation, _ = envs.reset()
    for _ in range(60):
        action = envs.action_space.sample()
        after, reward, terminated, truncated, info = envs.step(action)
        ends = {"terminated": terminated, "truncated": truncated}
        for add in (collector.add, buffer.add_step):
            add(observation, action, reward, after, info=info, **ends)
        observation, ended = after, terminated | truncated
        if mode == AutoresetMode.DISABLED and ended.any():
            observation, _ = envs.reset(options={"reset_mask": ended})
    envs.close()
    episodes = collector.take()
    assert_same(*(rd.transitions(x, n_step=3, extras="t")[:] for x in (buffer, episodes)))
    for env, n in enumerate(lengths):
        own = [episode for episode in episodes if episode.info["environment"] == env]
        assert len(own) == 60 // (n + (mode == AutoresetMode.NEXT_STEP))
        for e, episode in enumerate(own):
            assert episode.observation["x"][:, 0].tolist() == [100 * e + t for t in range(n + 1)]
            assert episode.reward.tolist() == [n] * n
            assert episode.ending == ("terminated" if e % 2 else "truncated")
            assert rd.to_lists(episode.extras) == {
                "t": list(range(1, n + 1)),
                "end": {"why": [""] * (n - 1) + ["over"], "why_present": [0] * (n - 1) + [1]},
            }


def test_episode_statistics_outlast_a_reset_in_the_same_step():
    envs = SyncVectorEnv([functools.partial(Counting, 2)], autoreset_mode=AutoresetMode.SAME_STEP)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    collector, (observation, _) = rd.Collector(num_envs=1, autoreset="same_step"), envs.reset()
    for _ in range(2):
        after, reward, _, truncated, info = envs.step([0])
        collector.add(observation, [0], reward, after, truncated=truncated, info=info)
        observation = after
    extras = collector.take()[0].extras
    assert (extras["episode"]["r"].tolist(), extras["t"].tolist()) == ([0, 4], [1, 2])


def test_a_manual_reset_takes_the_place_of_the_automatic_one():
    envs = SyncVectorEnv([functools.partial(Counting, 1)])
    collector = rd.Collector(num_envs=1, autoreset=envs.metadata["autoreset_mode"])
    for _ in range(2):
        observation, _ = envs.reset()
        collector.reset()
        after, reward, terminated, truncated, _ = envs.step([0])
        collector.add(observation, [0], reward, after, terminated=terminated, truncated=truncated)
    assert [e.observation["x"].tolist() for e in collector.take()] == [[[0], [1]], [[100], [101]]]
