import copy
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import rwrl_data as rd
from tests.support import assert_same

SAFE = {"safety_spec": {"enable": True, "safety_coeff": 0.1}}
TASKS = [
    ("cartpole", "swingup"),
    ("walker", "walk"),
    ("quadruped", "run"),
    ("humanoid", "stand"),
    ("manipulator", "insert_peg"),
]
pytestmark = pytest.mark.filterwarnings("ignore:.*infinity")


def run(env, steps, reset=True):
    first = [env.reset().observation] if reset else []
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, *env.action_spec().shape))
    return first + [(step.observation, step.reward or 0.0) for step in map(env.step, actions)]


@pytest.mark.parametrize("domain, task", TASKS)
def test_it_passes_gymnasiums_check(domain, task):
    check_env(rd.to_gymnasium(rd.environment("easy", domain, task, **SAFE)), skip_render_check=True)


@pytest.mark.parametrize("domain, task", TASKS)
def test_reseeding_and_pickling_give_the_same_steps(domain, task):
    def make(seed):
        return rd.environment("hard", domain, task, seed=seed, time_limit=0.3, **SAFE)

    env = make(1)
    run(env, 5)
    env.reseed(7)
    assert_same(run(env, 13), run(make(7), 13))
    assert_same(run(pickle.loads(pickle.dumps(env)), 40, False), run(env, 40, False))


def test_a_datasets_environment_is_copied_with_its_history(tmp_path):
    recorded = rd.environment("easy", "cartpole", "swingup", time_limit=0.1)
    env = rd.environment_for(rd.record(recorded, "random", tmp_path, episodes=1), history=2)
    run(env, 3)
    assert_same(run(copy.deepcopy(env), 20, False), run(env, 20, False))


def test_registered_tasks_render_and_tell_their_cost():
    env = gym.make("rwrl_data/cartpole-swingup-v0", render_mode="rgb_array", time_limit=0.5, **SAFE)
    check_env(env.unwrapped)
    env.reset(seed=0)
    before, steps = env.render(), [env.step(np.float32([1])) for _ in range(50)]
    assert before.shape == (240, 320, 3) and (before != env.render()).any()
    assert [step[2:4] for step in steps] == [(False, False)] * 49 + [(False, True)]
    costs = [info["cost"] for *_, info in steps]
    assert costs == [(~observation["constraints"]).sum() for observation, *_ in steps]
    assert min(costs) < max(costs)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(np.float32([1]))


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_vector_of_tasks_is_seeded_as_single_ones_are(mode):
    envs = gym.make_vec("rwrl_data/cartpole-balance-v0", 2, mode, combined_challenge="easy")
    observations, _ = envs.reset(seed=3)
    envs.close()
    single = rd.environment("easy", "cartpole", "balance", seed=4).reset().observation
    assert_same({key: x[1] for key, x in observations.items()}, single)


def test_flattening_gives_the_columns_of_a_flat_dataset(tmp_path):
    folder = rd.record(
        rd.environment("easy", "walker", "walk"), "random", tmp_path, episodes=1, max_steps=1
    )
    env = gym.wrappers.FlattenObservation(rd.to_gymnasium(rd.environment_for(folder)))
    assert_same(env.reset(seed=2)[0], rd.environment_for(folder, flat=True, seed=2).reset()[3])


def test_a_discount_of_0_terminates():
    from dm_control import suite

    plain = suite.load("cartpole", "balance")
    plain.task.get_termination = lambda physics: 0.0
    env = rd.to_gymnasium(plain)
    assert_same(env.reset(seed=1)[0], env.reset(seed=1)[0])
    assert env.step([0.0])[2:4] == (True, False)


@pytest.mark.parametrize("level", [None, "easy", "hard"])
def test_a_challenges_specs_are_that_challenge(level):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        edited = rd.environment(None, "walker", "walk", seed=1, **rd.challenge(level, "walker"))
    assert_same(run(edited, 20), run(rd.environment(level, "walker", "walk", seed=1), 20))


def test_editing_one_knob_changes_no_other():
    specs = rd.challenge("easy", "cartpole")
    specs["noise_spec"]["dropped"]["observations_prob"] = 0.5
    assert specs["noise_spec"]["stuck"] == rd.challenge("easy", "cartpole")["noise_spec"]["dropped"]


@pytest.mark.parametrize(
    "specs, message",
    [
        ({"delay_spec": {"actions": 20}}, "delay_spec does nothing.*'enable'"),
        ({"noise_spec": {"stuck": {"actions_prob": 1}}}, "'stuck'. does nothing"),
        ({"perturb_spec": {"enable": True, "start": 5}}, "pole_length is set to 5.* 0.3 to 3"),
        ({"perturb_spec": {"enable": True, "start": 2, "scheduler": "uniform"}}, "'constant'"),
    ],
)
def test_a_setting_without_effect_gets_a_warning(specs, message):
    with pytest.warns(UserWarning, match=message):
        rd.environment(None, "cartpole", "swingup", **specs)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_setting_that_is_meant_gets_none():
    specs = {"perturb_spec": {"enable": True, "start": 5, "max": 5}}
    env = rd.environment(None, "cartpole", "swingup", delay_spec={"enable": False}, **specs)
    env.reset()
    assert env.perturbation == {"pole_length": 5}


def test_info_has_the_objectives_and_scalars_can_be_widened():
    objectives = {"enable": True, "objective": "safety", "observed": True}
    options = {"combined_challenge": "easy", "multiobj_spec": objectives, **SAFE}
    plain = gym.make("rwrl_data/walker-walk-v0", **options)
    wide = gym.make("rwrl_data/walker-walk-v0", widen_scalars=True, **options)
    plain.reset(seed=0), wide.reset(seed=0)
    (observation, *_, info), (widened, *_) = plain.step(np.ones(6)), wide.step(np.ones(6))
    assert_same(info["objectives"], observation["multiobj"])
    assert observation["dummy-0"].shape == ()
    assert_same(widened, {key: np.atleast_1d(x) for key, x in observation.items()})
    assert widened in wide.observation_space
