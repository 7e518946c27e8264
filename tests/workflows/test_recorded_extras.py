"""Costs, objectives, infos and vector rewards in recordings."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*infinity")

ON = {"enable": True}
OBJECTIVES = {**ON, "objective": "safety"}


def pushed_left(task, variables):
    return variables["actions"][0] < 0


def never(task, variables):
    return False


def cartpole(**options):
    """A step costs 1, and 1 more if its force is to the right. So does the first state."""
    constraints = {"left": pushed_left, "never": never}
    safety = {**ON, "observations": False, "constraints": constraints}
    options = {"time_limit": 0.2, "safety_spec": safety, "seed": 0, **options}
    return rd.environment(None, "cartpole", "swingup", **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class Scripted(gym.Env):
    """Episodes of three steps. `infos(episode, t)` fills one dict, and the reward is (t, 10)."""

    observation_space = action_space = gym.spaces.Discrete(9)

    def __init__(self, infos=lambda episode, t: {}, is_vector=False):
        self.infos, self.is_vector, self.episode = infos, is_vector, -1
        self.info, self.reward = {}, np.array([0.0, 10])

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return 0, {"x": -1}

    def step(self, action):
        self.t = self.reward[0] = self.t + 1
        self.info.clear()
        self.info.update(self.infos(self.episode, self.t))
        return self.t, self.reward if self.is_vector else 1.0, False, self.t == 3, self.info


@pytest.mark.parametrize("way", ["dm_env", "gymnasium", "function", "dataset"])
@pytest.mark.parametrize("delay", [0, 2])
def test_cost_and_objectives_are_those_of_the_step(tmp_path, way, delay):
    delays = {**ON, "actions": delay, "observations": 3, "rewards": 4}
    env = cartpole(delay_spec=delays, multiobj_spec=OBJECTIVES)
    if way == "gymnasium":
        env = gym.wrappers.FlattenObservation(rd.to_gymnasium(env))
    elif way == "function":
        env = env.factory()
    elif way == "dataset":
        first = rd.record(env, "random", tmp_path / "first", episodes=1)
        safety = env.settings.specs["safety_spec"]
        env = rd.environment_for(first, flat=True, history=2, safety_spec=safety)
    [episode] = rd.load(rd.record(env, "random", tmp_path / "data", episodes=1))
    is_right = episode.action[np.maximum(np.arange(20) - delay, 0), 0] >= 0
    assert 0 < is_right.sum() < 20
    assert episode.extras.keys() == {"cost", "objectives"}
    assert_same(episode.extras["cost"], np.float32(1 + is_right))
    assert_same(episode.extras["objectives"][:, 1], np.float32(0.5 * ~is_right))
    assert_same(episode.extras["objectives"][:-4, 0], episode.reward[4:])


def test_the_cost_is_what_evaluate_counts_but_for_the_first_state(tmp_path):
    [episode] = rd.load(rd.record(cartpole(), lambda _: [1.0], tmp_path, episodes=1, info="cost"))
    assert episode.extras.keys() == {"cost"}
    assert "constraints" not in episode.observation
    result = rd.evaluate(cartpole(), lambda _: [1.0], episodes=1)
    assert (episode.extras["cost"].sum(), sum(result.violations.values())) == (40, 42)


@pytest.mark.parametrize("info, cost", [({"cost": 7}, 7), ({}, 2)])
def test_a_wrappers_cost_counts(tmp_path, info, cost):
    class Changed(gym.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], info

    folder = rd.record(Changed(rd.to_gymnasium(cartpole())), lambda _: [1.0], tmp_path, episodes=1)
    assert rd.load(folder)[0].extras["cost"].tolist() == [cost] * 20


def test_without_safety_there_is_no_cost(tmp_path):
    env = cartpole(safety_spec=None)
    for name, plain in enumerate([env, rd.to_gymnasium(env), Scripted(lambda *_: {"cost": 1})]):
        episodes = rd.load(rd.record(plain, "random", tmp_path / str(name), episodes=1))
        assert not episodes[0].extras
        assert not episodes.metadata["recording"].keys() & {"info", "reward_weights"}
    with pytest.raises(ValueError, match="'cost' with safety_spec"):
        rd.record(env, "random", tmp_path / "refused", episodes=1, info="cost")
    assert not (tmp_path / "refused").exists()
    with pytest.warns(UserWarning, match="always 0"):
        rd.record(rd.to_gymnasium(env), "random", tmp_path / "zeros", episodes=1, info="cost")


def test_an_older_versions_recording_is_finished_without_the_extras(tmp_path):
    folder = tmp_path / "combined_challenge_none/cartpole/swingup/100_percent"
    shutil.copytree(Path(__file__).parents[1] / "stored/half_recorded", folder)
    before = contents(folder)
    env = cartpole(time_limit=0.03, safety_spec=ON, multiobj_spec=OBJECTIVES)
    with pytest.warns(UserWarning, match="none of its shards has 'cost' or 'objectives'"):
        rd.record(env, "random", tmp_path, episodes=2, num_shards=2)
    assert before.items() < contents(folder).items()
    assert [episode.extras for episode in rd.load(folder)] == [{}, {}]


@pytest.mark.filterwarnings("error:An older version")
def test_parts_write_the_same_bytes_also_after_an_empty_shard(tmp_path):
    job = {"episodes": 2, "num_shards": 3, "info": "cost"}
    whole = rd.record(cartpole(), lambda _: [1.0], tmp_path / "whole", **job)
    for part in (2, 1, 0):
        parts = rd.record(cartpole(), lambda _: [1.0], tmp_path / "parts", shard=(part, 3), **job)
    assert contents(parts) == contents(whole)
    with pytest.raises(FileExistsError, match=r"info=\['cost'\]"):
        rd.record(cartpole(), lambda _: [1.0], tmp_path / "parts", **{**job, "info": None})


def test_a_policys_extra_of_the_same_name(tmp_path):
    def policy(_):
        return [1.0], {"cost": 9}

    with pytest.raises(ValueError, match="info= names 'cost', and the policy gives"):
        rd.record(cartpole(), policy, tmp_path, episodes=1, info=["cost"])
    with pytest.warns(UserWarning, match="the environment's is not recorded"):
        folder = rd.record(cartpole(), policy, tmp_path, episodes=1)
    assert rd.load(folder)[0].extras["cost"].tolist() == [9] * 20


def test_infos_become_extras_with_masks_where_steps_lack_them(tmp_path):
    def infos(episode, t):
        reused[:] = episode, t
        end = {"end": {"why": "over", "unasked": 1}} if t == 3 and episode == 1 else {}
        x = {"x": 0.5 if episode == 1 else t} if (episode, t) != (0, 1) else {"x": None}
        return {"place": {"xy": reused}, "unasked": object(), **end, **x}

    reused, keys = np.zeros(2, np.int16), ("x", "place", "end:why")
    folder = rd.record(Scripted(infos), "random", tmp_path, episodes=4, num_shards=2, info=keys)
    episodes = rd.load(folder)
    assert len(episodes) == 4
    for number, episode in enumerate(episodes):
        assert episode.extras["place"]["xy"].dtype == np.int16
        assert rd.to_lists(episode.extras) == {
            "x": {0: [0, 2, 3], 1: [0.5] * 3}.get(number, [1, 2, 3]),
            "x_present": [number != 0, True, True],
            "place": {"xy": [[number, t] for t in (1, 2, 3)]},
            "end": {"why": ["", "", "over" * (number == 1)], "why_present": [0, 0, number == 1]},
        }


@pytest.mark.parametrize(
    "infos, message",
    [
        (lambda e, t: {"x": 1.0} if e else {}, "No step of the first shard has 'x'"),
        (lambda e, t: {} if e else {"x": 1.0}, "An episode's infos lack 'x'"),
        (lambda e, t: {} if e and t == 2 else {"x": 1.0}, "Some steps' infos lack 'x'"),
        (lambda e, t: {"x": 0.5 if e else 0}, "'x' as float64.*int64.* can't hold"),
    ],
)
def test_an_example_settles_what_the_first_shard_cannot(tmp_path, infos, message):
    job = {"episodes": 2, "num_shards": 2}
    with pytest.raises(ValueError, match=f"{message}.*example"):
        rd.record(Scripted(infos), "random", tmp_path / "names", info="x", **job)
    folder = rd.record(Scripted(infos), "random", tmp_path / "example", info={"x": 0.0}, **job)
    assert [rd.to_lists(episode.extras) for episode in rd.load(folder)] == [
        {
            "x": [infos(e, t).get("x", 0) for t in (1, 2, 3)],
            "x_present": ["x" in infos(e, t) for t in (1, 2, 3)],
        }
        for e in (0, 1)
    ]


def test_a_vector_reward_needs_its_weights(tmp_path):
    def record(env, policy="random", **options):
        return rd.load(rd.record(env, policy, tmp_path, episodes=1, **options))[0]

    def evaluate(env, **options):
        return rd.evaluate(env, "random", episodes=1, **options)

    env = Scripted(is_vector=True)
    for run in (record, evaluate):
        with pytest.raises(ValueError, match=r"reward_weights=\[1, 1\]"):
            run(env)
        with pytest.raises(ValueError, match="has 3 weights, but a reward has 2 values"):
            run(env, reward_weights=[1, 2, 3])
        with pytest.raises(ValueError, match="Leave reward_weights out"):
            run(Scripted(), reward_weights=[1, 2])
    with pytest.raises(ValueError, match="Rename the policy's"):
        record(env, lambda _: (0, {"objectives": 1}), reward_weights=[1, 1])
    episode = record(env, reward_weights=[2, -0.5])
    assert episode.reward.tolist() == [-3, -1, 1]
    assert_same(episode.extras["objectives"], np.float32([[1, 10], [2, 10], [3, 10]]))
    assert evaluate(env, reward_weights=[2, -0.5], num_envs=1).mean == -3


def test_the_commands_weigh_objectives_and_normalize(tmp_path, capsys):
    settings = json.dumps({"safety_spec": ON, "multiobj_spec": OBJECTIVES})
    task = ["--domain", "cartpole", "--task", "balance", "--time-limit", "0.05", "--episodes", "1"]
    task += ["--settings", settings, "--reward-weights", "0,3"]
    main(["record", str(tmp_path), *task, "--info", "cost"])
    folder = capsys.readouterr().out.strip()
    [episode] = rd.load(folder)
    assert_same(episode.reward, 3 * episode.extras["objectives"][:, 1])
    assert rd.environment_for(folder).dataset_mean is None  # Its rewards are others.
    main(["evaluate", *task, "--reference", "5,25", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["mean"] > 10
    assert result["normalized_score"] == (result["mean"] - 5) / 20
