import gymnasium
import numpy as np
import pytest

import rwrl_data as rd


class Walk(gymnasium.Env):
    """Seven steps. The reward is the action, and success is to be at 6, even if only in passing."""

    observation_space = action_space = gymnasium.spaces.Box(-99, 99, (1,))

    def __init__(self, key="success"):
        self.key = key

    def reset(self, *, seed=None, options=None):
        self.place, self.steps = np.zeros(1, "f4"), 0
        return self.place, {}

    def step(self, action):
        self.place, self.steps = self.place + action, self.steps + 1
        return self.place, action[0], False, self.steps == 7, {self.key: self.place == 6}


@pytest.mark.parametrize("num_envs", [None, 2])
def test_the_first_actions_of_each_run_are_played(num_envs):
    asked = []

    def policy(place):
        asked.append(place.flat[0])
        return np.broadcast_to(np.float32([[1], [2], [3], [50]]), (*place.shape[:-1], 4, 1))

    result = rd.evaluate(Walk(), policy, episodes=2, chunk=3, num_envs=num_envs)
    assert result.returns.tolist() == [13, 13] and asked == [0, 6, 12] * (1 if num_envs else 2)
    with pytest.raises(ValueError, match=r"chunk=5.*not \(4, 1\)"):
        rd.evaluate(Walk(), policy, chunk=5, num_envs=num_envs)


def test_a_run_without_the_option_and_the_option_without_a_run():
    with pytest.raises(ValueError, match=r"pass rd\.evaluate chunk="):
        rd.evaluate(Walk(), lambda _: np.ones((4, 1)))
    with pytest.raises(ValueError, match="at least so many actions"):
        rd.evaluate(Walk(), lambda _: np.ones(1), chunk=1)


@pytest.mark.parametrize(("key", "rate"), [("success", 0.75), ("is_success", 0.75), ("x", None)])
def test_the_success_rate(key, rate):
    strides = iter(np.repeat([1, 2, 3, 4], 7))
    result = rd.evaluate(Walk(key), lambda _: [next(strides)], episodes=4)
    assert result.success_rate == rate and ("success rate 75%" in str(result)) == bool(rate)


def test_other_forms_of_success():
    class Reporting(Walk):
        def __init__(self, success):
            self.key, self.success = "x", success

        def step(self, action):
            return *super().step(action)[:4], {"success": self.success}

    assert rd.evaluate(Reporting({"task": False}), "random", episodes=1).success_rate == 0
    with pytest.warns(UserWarning, match="neither true nor false"):
        assert rd.evaluate(Reporting(np.nan), "random", episodes=1).success_rate is None
