"""Recording and scoring beside MO-Gymnasium, Minari and Stable-Baselines3."""

import re
from pathlib import Path

import gymnasium as gym
import minari
import mo_gymnasium as mo
import numpy as np
import pytest
import torch
from mo_gymnasium.wrappers import LinearReward

import rwrl_data as rd
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(gymnasium|minari)")


def test_a_vector_reward_is_weighted_as_mo_gymnasium_does(tmp_path):
    env, weights = mo.make("deep-sea-treasure-v0"), np.array([0.75, 0.25])
    with pytest.raises(ValueError, match="reward_weights"):
        rd.record(env, "random", tmp_path / "ours", episodes=5)
    ours = rd.record(env, "random", tmp_path / "ours", episodes=5, reward_weights=weights)
    linear = LinearReward(env, weights)
    theirs = rd.record(linear, "random", tmp_path / "theirs", episodes=5, info="vector_reward")
    assert len(set(rd.load(ours).returns())) > 1
    for found, expected in zip(rd.load(ours), rd.load(theirs), strict=True):
        assert_same(found.extras["objectives"], expected.extras["vector_reward"])
        assert_same(found.reward, expected.reward)
    returns = rd.evaluate(env, "random", reward_weights=weights).returns
    assert returns == pytest.approx(rd.evaluate(linear, "random").returns, abs=1e-5)


def test_the_normalized_score_is_minaris(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    collector = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=2))
    collector.reset(seed=0)
    collector.step(0), collector.step(1)
    theirs = collector.create_dataset("pole-v0", ref_min_score=5.0, ref_max_score=500.0)
    path = tmp_path / "pole-v0"
    for option in ("dataset", "reference"):
        for source in (path, rd.open_dataset(path), rd.load(path)):
            result = rd.evaluate(gym.make("CartPole-v1"), "random", **{option: source})
            expected = minari.get_normalized_score(theirs, result.returns).mean()
            assert result.normalized_score == pytest.approx(expected)
    result = rd.evaluate(gym.make("CartPole-v1"), "random", dataset=path, reference=(0, 1))
    assert result.normalized_score == result.mean


def test_stable_baselines3_trains_on_the_easy_challenge_as_the_manual_says(request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)  # More are slower, beside other tests.
    manual = (Path(__file__).parents[3] / "docs/reference/environments.md").read_text()
    [code] = re.findall(r"```py\n(from stable_baselines3.*?)```", manual, re.DOTALL)
    exec(code, names := {"gym": gym})
    assert names["model"]._n_updates > 0
    assert rd.evaluate(
        names["env"], lambda x: names["model"].predict(x)[0], episodes=1, max_steps=3
    ).returns.shape == (1,)
