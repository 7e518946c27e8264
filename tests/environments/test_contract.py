import copy
import os
import sys
import types
import unittest

import numpy as np
import pytest
import tree
from dm_env import test_utils

import rwrl_data as rd
from rwrl_data import rwrl
from rwrl_data.environments.domains import DOMAINS
from rwrl_data.environments.simulator import suite
from tests.support import assert_same, run_python

ON = {"enable": True}
SAFE = {"safety_spec": ON, "multiobj_spec": {**ON, "objective": "safety", "observed": True}}


def contract_test(domain, challenge):
    def make_object_under_test(self):
        specs = SAFE if challenge else {}
        return rd.environment(challenge, domain, DOMAINS[domain].tasks[0], time_limit=0.15, **specs)

    members = {"make_object_under_test": make_object_under_test, "__module__": __name__}
    return type(
        f"Test_{domain}_{challenge}", (test_utils.EnvironmentTestMixin, unittest.TestCase), members
    )


CONTRACTS = (contract_test(domain, challenge) for domain in DOMAINS for challenge in (None, "hard"))
globals().update({case.__name__: case for case in CONTRACTS})


def run(env, steps):
    return [env.step(np.full(env.action_spec().shape, 0.3)) for _ in range(steps)]


def test_there_are_13_tasks_and_an_episode_has_1000_steps():
    assert rd.environment is rwrl.environment
    assert sum(len(domain.tasks) for domain in DOMAINS.values()) == 13
    for name, domain in DOMAINS.items():
        env = rd.environment("none", name, f"realworld_{domain.tasks[-1]}")
        steps = run(env, 1001)
        assert [n for n, step in enumerate(steps) if step.last()] == [1000]
        specs = [env.observation_spec(), env.action_spec(), env.reward_spec(), env.discount_spec()]
        assert {x.dtype for x in tree.flatten([specs, steps[-1][1:]])} == {np.dtype(np.float32)}


def test_a_seed_fixes_everything_and_asking_for_specs_changes_nothing():
    first, second, other = (
        rd.environment("hard", "cartpole", "swingup", seed=s, time_limit=0.2) for s in (1, 1, 2)
    )
    second.observation_spec()
    expected = [step.observation for step in run(first, 50)]
    assert_same([step.observation for step in run(second, 50)], expected)
    assert run(other, 1)[0].observation["dummy-0"] != expected[0]["dummy-0"]


def test_challenges_leave_the_starting_states_to_the_seed():
    noisy, plain = (
        rd.environment("hard", "cartpole", "swingup", seed=3),
        suite.load("cartpole", "swingup", {"random": 3}),
    )
    for _ in range(3):
        noisy.reset(), plain.reset()
        assert_same(noisy.physics.get_state(), plain.physics.get_state())


def test_nothing_of_the_callers_is_changed():
    specs = {"delay_spec": {**ON, "actions": 2, "observations": 2}, **SAFE}
    specs["noise_spec"] = {
        "gaussian": {**ON, "actions": 1},
        "stuck": {**ON, "observations_prob": 0.5},
    }
    before, action = copy.deepcopy(specs), np.array([0.25])
    env, twin = (rd.environment(None, "cartpole", "balance", seed=0, **specs) for _ in range(2))
    steps = [env.step(action) for _ in range(9)]
    assert (specs, action[0]) == (before, 0.25)
    for (
        step
    ) in steps:  # Neither do we change what we returned, nor does the caller's change reach us.
        found = twin.step(action).observation
        assert_same(found, step.observation)
        for leaf in found.values():
            leaf[...] = 0


def test_the_flat_observation_is_in_the_order_of_making():
    options = {"seed": 0, **SAFE}
    nested = rd.environment("easy", "walker", "walk", **options).reset().observation
    env = rd.environment("easy", "walker", "walk", None, {"flat_observation": True}, **options)
    assert list(nested)[:5] == ["orientations", "height", "velocity", "constraints", "dummy-0"]
    assert_same(env.reset().observation, np.hstack(list(nested.values())))
    assert env.observation_spec().shape == (40,)


def test_domain_options():
    env = rd.environment(
        None, "cartpole", "balance", environment_kwargs={"n_sub_steps": 4}, time_limit=0.4
    )
    assert (env.control_timestep(), run(env, 11)[-1].last()) == (0.04, True)
    env = rd.environment(None, "manipulator", "bring_ball", fully_observable=False)
    assert list(env.observation_spec()) == ["arm_pos", "arm_vel", "touch"]
    with pytest.raises(TypeError, match=r"fully_observable.* must be True or False"):
        rd.environment(None, "manipulator", "bring_ball", fully_observable="false")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"domain": "hopper"}, "Valid: cartpole, walker, quadruped, humanoid, manipulator"),
        ({"task": "swingup"}, "Valid: stand, walk, run"),
        ({"combined_challenge": "extreme"}, "Valid: none, easy, medium, hard"),
        ({"delay": ON}, "Did you mean 'delay_spec'"),
        ({"delay_spec": {"action": 1}}, "Valid: enable, actions, observations, rewards"),
        ({"delay_spec": {**ON, "actions": -1}}, r"delay_spec\['actions'\] must be at least 0"),
        ({"delay_spec": {"enable": "no"}}, "True or False"),
        ({"noise_spec": ON}, "Valid: gaussian, dropped, stuck, repetition"),
        ({"noise_spec": {"stuck": {**ON, "actions_prob": 2}}}, r"within \[0, 1\]"),
        ({"perturb_spec": {**ON, "param": "pole_mass"}}, "Valid: thigh_length, torso_length"),
        ({"perturb_spec": {**ON, "scheduler": "sine"}}, "Valid: constant, random_walk"),
        ({"perturb_spec": {**ON, "min": 0.9}}, "min 0.9 is above its max 0.7"),
        ({"safety_spec": {**ON, "safety_coeff": 1.5}}, r"within \[0, 1\]"),
        ({"safety_spec": {**ON, "limits": {}}}, "needs 'joint_pos_constraint'"),
        ({"safety_spec": {**ON, "constraints": ["fall"]}}, "Valid: .*action_roc_constraint"),
        ({"safety_spec": {**ON, "constraints": [["fall"]]}}, "Valid: .*action_roc_constraint"),
        ({"multiobj_spec": ON}, "must be 'safety', or a class"),
        ({"multiobj_spec": SAFE["multiobj_spec"]}, "needs safety_spec"),
        ({"combined_challenge": "easy", "delay_spec": ON}, "sets delay_spec itself"),
        ({"environment_kwargs": {"n_sub_steps": 2}}, "Valid: flat_observation"),
        ({"time_limit": 0}, "above 0"),
        ({"backend": "gym"}, "Valid: rwrl_data, realworldrl_suite"),
    ],
)
def test_a_bad_argument_says_what_is_valid(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rd.environment(**{"combined_challenge": None, "domain": "walker", "task": "walk", **change})


@pytest.mark.parametrize("action", [0.5, [0, 0], [[0]], [np.nan], [np.inf], "left", None])
def test_a_bad_action_is_refused_and_changes_nothing(action):
    env, twin = (rd.environment("easy", "cartpole", "balance", seed=0) for _ in range(2))
    env.reset(), twin.reset()
    with pytest.raises(ValueError, match=r"finite numbers of the shape \(1,\)"):
        env.step(action)
    assert_same(run(env, 9)[-1].observation, run(twin, 9)[-1].observation)


def test_it_starts_silently_without_a_display_and_leaves_the_users_settings():
    code = """
import os, sys, warnings
os.dup2(1, 2), warnings.simplefilter("always", UserWarning)
import rwrl_data as rd
before = os.environ.get("MUJOCO_GL")
rd.environment("easy", "walker", "walk").reset()
assert os.environ.get("MUJOCO_GL") == before and "tensorflow" not in sys.modules
"""
    bare = {
        k: v
        for k, v in os.environ.items()
        if k not in ("DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")
    }
    assert (
        run_python(code, env=bare) == run_python(code, env={**bare, "MUJOCO_GL": "disable"}) == ""
    )


def test_the_original_suite_says_how_to_get_it():
    with pytest.raises(ImportError, match=r"pip install git\+https"):
        rd.environment(None, "cartpole", "balance", backend="realworldrl_suite")


def test_the_original_suite_is_called_and_wrapped(monkeypatch):
    # The package can't be installed from a registry, so dm_control stands in behind its signature.
    def load(
        domain_name, task_name, random, log_output, environment_kwargs, combined_challenge, **more
    ):
        assert (task_name, combined_challenge, more) == ("realworld_walk", None, {"delay_spec": ON})
        return suite.load(domain_name, "walk", {"random": random})

    package = types.SimpleNamespace(environments=types.SimpleNamespace(load=load))
    monkeypatch.setitem(sys.modules, "realworldrl_suite", package)
    env = rd.environment("none", "walker", "walk", backend="realworldrl_suite", delay_spec=ON)
    found = tree.flatten([run(env, 2)[-1][1:], env.observation_spec(), env.action_spec()])
    assert {x.dtype for x in found} == {np.dtype(np.float32)}
    assert env.physics.time() > 0
