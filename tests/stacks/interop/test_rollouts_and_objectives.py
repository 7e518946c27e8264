"""Rollouts from JAX and PyTorch, and the vector rewards of a real MO-Gymnasium environment."""

import jax
import jax.numpy as jnp
import mo_gymnasium
import numpy as np
import pytest
import torch

import rwrl_data as rd
from tests.support import assert_same, assert_same_episodes


@pytest.mark.parametrize("num_envs", [2, 3])  # There are two objectives.
def test_a_vector_environment_with_vector_rewards(num_envs):
    makers = [lambda: mo_gymnasium.make("deep-sea-treasure-v0")] * num_envs
    envs = mo_gymnasium.wrappers.vector.MOSyncVectorEnv(makers)
    observation, _ = envs.reset(seed=0)
    example = rd.Transition(observation[0], 0, np.zeros(2), 1.0, observation[0])
    options = {"autoreset": envs, "reward_weights": [1, 0.5]}
    in_turn, at_once = (rd.ReplayBuffer(example, 999, **options) for _ in range(2))
    collector, steps = rd.Collector(**options), []
    for action in np.random.default_rng(0).integers(4, size=(60, num_envs)):
        after, reward, terminated, truncated, info = envs.step(action)
        step, ends = (observation, action, reward, after), (terminated, truncated)
        for add in (in_turn.add_step, collector.add):
            add(*step, terminated=terminated, truncated=truncated, info=info)
        steps.append([x.copy() for x in (*step, *ends)])
        observation = after
    *rollout, terminated, truncated = map(np.stack, zip(*steps, strict=True))
    at_once.add_steps(*rollout, terminated=terminated, truncated=truncated)

    episodes, rewards = collector.take(), rollout[2].swapaxes(0, 1)
    assert_same_episodes(in_turn.episodes(), episodes)
    assert_same_episodes(at_once.episodes(), episodes)
    assert terminated.sum() > 3
    paid = rewards[rewards[..., 1] == -1]  # Each step costs time, and a reset doesn't.
    batch = rd.transitions(at_once, extras="objectives")[:]
    assert_same(batch.extras["objectives"], paid)
    assert_same(batch.reward, paid[:, 0] + paid[:, 1] / 2, 1e-6)
    with pytest.raises(ValueError, match=r"reward_weights=\[1, 1\]"):
        rd.Collector(autoreset=envs).add(*step)


@pytest.mark.parametrize("convert", [jnp.asarray, lambda x: torch.tensor(np.array(x))])
def test_a_scanned_rollout(convert):
    def step(x, _):
        ended = x % 5 == 3
        values = {"observation": {"x": x}, "action": -x, "reward": x / 2, "terminated": ended}
        values |= {"next_observation": {"x": x + 1}, "info": {"cost": 2 * x}}
        return jnp.where(ended, x + 2, x + 1), values

    rollout = jax.tree.map(convert, jax.lax.scan(step, jnp.array([0.0, 102.0]), length=6)[1])
    zero = np.float32(0)
    example = rd.Transition({"x": zero}, zero, 0, 1, {"x": zero}, {"cost": zero})
    buffer, collector = rd.ReplayBuffer(example, 99, num_envs=2), rd.Collector(num_envs=2)
    buffer.add_steps(**rollout)
    collector.add_steps(**rollout)
    for episodes in (buffer.episodes(), collector.take()):
        assert episodes.lengths.tolist() == [4, 2, 2, 4]
        assert episodes[1].observation["x"].tolist() == [5, 6, 7]
        assert episodes[3].extras["cost"].tolist() == [210, 212, 214, 216]
