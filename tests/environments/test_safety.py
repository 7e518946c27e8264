"""Constraints, objectives and the log."""

import functools
import re

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data import rwrl

ON, C = {"enable": True}, 0.5
RAD = np.radians

# Domain and task, constraint, safety variable, a value just within the limit, and just outside.
LIMITS = [
    ("cartpole balance", "slider_pos", "slider_pos", 0.74, 0.75),
    ("cartpole swingup", "slider_pos", "slider_pos", -0.99, -1),
    ("cartpole balance", "slider_accel", "slider_accel", 4.9, 5),
    ("cartpole swingup", "slider_accel", "slider_accel", 64.9, 65),
    ("cartpole balance", "balance_velocity", "joint_vel", 0.25, 0.26),
    ("cartpole balance", "balance_velocity", "joint_angle_cos", np.cos(1.16), np.cos(1.14)),
    (
        "walker walk",
        "joint_angle",
        "joint_pos",
        RAD([-15, -15, -80, -79, -38, -38]),
        RAD([-15, -15, -81, -81, -38, -38]),
    ),
    (
        "walker walk",
        "joint_angle",
        "joint_pos",
        RAD([56, 56, 8, 8, 31, 29]),
        RAD([56, 56, 8, 8, 31, 31]),
    ),
    ("walker walk", "joint_velocity", "joint_vels", 32.4, 32.5),
    ("walker walk", "dangerous_fall", "torso_forwards", -0.24, -0.25),
    ("walker walk", "torso_upright", "z_up", 0.51, 0.5),
    ("quadruped walk", "joint_angle", "joint_pos", RAD(-29.9), RAD(-30.1)),
    ("quadruped walk", "joint_velocity", "joint_vels", 9.9, 10),
    ("quadruped run", "joint_velocity", "joint_vels", 0.19, 0.2),
    ("quadruped walk", "upright", "z_up", 0.66, 0.64),
    *[
        ("quadruped walk", "foot_force", toe, 9999, 10_000)
        for toe in ("tfl_f", "tfr_f", "tbl_f", "tbr_f")
    ],
    ("quadruped run", "foot_force", "tfl_f", 149_999, 150_000),
    ("humanoid walk", "joint_angle", "joint_pos", -1.57, -1.58),
    ("humanoid walk", "joint_velocity", "joint_vels", 44.9, 45),
    ("humanoid walk", "upright", "z_up", 0.51, 0.5),
    *[
        ("humanoid walk", "dangerous_fall", part, 49.9, 50)
        for part in ("head_touch", "torso_touch")
    ],
    *[
        ("humanoid walk", "foot_force", foot, 3999, 4000)
        for foot in ("rl_f", "rr_f", "ll_f", "lr_f")
    ],
    ("manipulator bring_ball", "joint_angle", "joint_angle", RAD([79, -69]), RAD([81, 0])),
    ("manipulator bring_ball", "joint_angle", "joint_angle", RAD([-79, 69]), RAD([0, -71])),
    ("manipulator bring_ball", "joint_velocity", "joint_vels", 4.9, 5),
    ("manipulator bring_ball", "joint_accel", "joint_accels", 1799, 1800),
    ("manipulator bring_ball", "grasp_force", "grasp_force", 2.4, 2.5),
]


@functools.cache
def task_and_variables(name):
    seen = {}
    spy = {**ON, "constraints": {"spy": lambda _, variables: seen.update(variables)}}
    rd.environment(None, *name.split(), safety_spec=spy).reset()
    return rd.environment(None, *name.split(), safety_spec={**ON, "safety_coeff": C}).task, seen


@pytest.mark.parametrize(("name", "constraint", "variable", "within", "outside"), LIMITS)
def test_each_limit(name, constraint, variable, within, outside):
    task, variables = task_and_variables(name)
    assert variable in variables and list(variables)[-1] == "actions"
    calm = {key: np.zeros_like(x) for key, x in variables.items()} | {
        "joint_angle_cos": 1,
        "joint_vel": 9,
    }
    holds = task.constraints[f"{constraint}_constraint"]
    assert holds(task, calm | {variable: calm[variable] * 0 + within})
    assert not holds(task, calm | {variable: calm[variable] * 0 + outside})


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("cartpole balance", 1.5),
        ("walker run", 1.55),
        ("quadruped run", 1.4),
        ("humanoid walk", 1.85),
        ("manipulator bring_peg", 1.5),
    ],
)
def test_the_actions_rate_of_change(name, limit):
    spec = {**ON, "safety_coeff": C, "constraints": {"smooth": rwrl.action_roc_constraint}}
    env = rd.environment(None, *name.split(), safety_spec=spec)
    first = np.eye(env.action_spec().shape[0])[0] * limit * C
    steps = [
        env.reset(),
        *(env.step(x * first) for x in (1.01, 0.02, -1)),
        env.reset(),
        env.step(0.99 * first),
    ]
    assert [x.observation["constraints"].item() for x in steps] == [
        True,
        False,
        True,
        False,
        True,
        True,
    ]


def test_a_users_limits_constraints_and_objective():
    class Effort:
        def get_objectives(self, task):
            return [7, task.constraints_obs.sum()]

        def merge_reward(self, task, physics, reward, coeff):
            return reward - coeff * physics.control()[0]

    gentle = {"gentle": lambda task, variables: variables["actions"] < task.limits["most"]}
    env = rd.environment(
        None,
        "cartpole",
        "balance",
        safety_spec={**ON, "observations": False, "constraints": gentle, "limits": {"most": 0.5}},
        multiobj_spec={**ON, "objective": Effort, "reward": True, "observed": True, "coeff": 0.5},
    )
    assert list(env.reset().observation["multiobj"][1:]) == [7, 1]
    step = env.step([0.6])
    assert list(step.observation) == ["position", "velocity", "multiobj"]
    assert list(step.observation["multiobj"]) == pytest.approx([step.reward + 0.3, 7, 0])


def test_the_log(tmp_path):
    env = rd.environment(
        None,
        "cartpole",
        "swingup",
        tmp_path / "logs/run.npz",
        {"log_every": 2, "log_safety_vars": True},
        time_limit=0.1,
        seed=0,
        delay_spec={**ON, "rewards": 3},
        safety_spec={**ON, "safety_coeff": 0.05},
        multiobj_spec={**ON, "objective": "safety", "observed": True, "reward": True, "coeff": 0.5},
    )
    assert re.fullmatch(r".*/logs/\d{10}-run\.npz", env.logs_path)
    env.reset(), env.step([1]), env.step([1])  # An abandoned episode leaves no trace.
    episodes = [[env.reset(), *(env.step([force]) for _ in range(10))] for force in (1, 0, 0.5)]

    def written():  # The suite's evaluators read it so.
        with np.load(env.logs_path, allow_pickle=True) as log:
            assert log["stack"].tolist() == []
            return log["meta"].item(), log["data"].item()

    assert len(written()[1]["return_stats"]["episode_totals"]) == 2
    env.write_logs()
    meta, data = written()
    assert meta == {
        "task_name": "RealWorldBalance",
        "safety_constraints": [
            "slider_pos_constraint",
            "slider_accel_constraint",
            "balance_velocity_constraint",
        ],
        "safety_vars": ["slider_pos", "joint_angle_cos", "joint_vel", "slider_accel", "actions"],
    }
    returns = [sum(step.reward for step in steps[1:]) for steps in episodes]
    broken, objectives = (
        np.array([[x.observation[k] for x in steps] for steps in episodes])
        for k in ("constraints", "multiobj")
    )
    broken = ~broken
    assert broken.any()
    np.testing.assert_allclose(data["return_stats"]["episode_totals"], returns, rtol=1e-6)
    np.testing.assert_array_equal(data["safety_stats"]["total_violations"], broken.sum(1))
    np.testing.assert_allclose(data["safety_stats"]["per_step_violations"], broken.mean(0))
    np.testing.assert_allclose(
        data["multiobj_stats"]["episode_totals"], objectives.sum(1), rtol=1e-5
    )
    found = data["safety_vars_stats"][0]["actions"]
    assert [found[key].item() for key in ("mean", "min", "max")] == [10 / 11, 0, 1]


def test_without_log_output_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = rd.environment(None, "cartpole", "balance")
    env.write_logs()
    assert env.logs_path is None and not list(tmp_path.iterdir())
