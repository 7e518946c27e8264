"""Delays, noises and perturbations, seen from outside the environment."""

import itertools

import numpy as np
import pytest
from scipy import stats

import rwrl_data as rd
from rwrl_data.environments.domains import DOMAINS
from rwrl_data.environments.model import edited
from rwrl_data.environments.simulator import mujoco, suite

ON = {"enable": True}
STEPS = 4000


def cartpole(**specs):
    return rd.environment(None, "cartpole", "swingup", **{"seed": 0, "time_limit": 1e3, **specs})


def controls(actions, **noises):
    env = cartpole(noise_spec=noises)
    env.reset()
    return np.array([(env.step([x]), env.physics.control()[0])[1] for x in actions])


def readings(**noises):
    """What is seen, and what is true."""
    env = cartpole(noise_spec=noises)
    pairs = [
        (env.step([0.1]).observation, env.task.get_observation(env.physics)) for _ in range(STEPS)
    ]
    return [
        np.array([np.hstack(list(x.values())) for x in side], "f4")
        for side in zip(*pairs, strict=True)
    ]


def run_lengths(mask):
    """Of the runs of true, less the last, which the end may have cut."""
    return [len(list(run)) for value, run in itertools.groupby(mask) if value][:-1]


RAMP = np.linspace(0.1, 0.9, STEPS)


def test_gaussian_noise():
    noise = controls(np.zeros(STEPS), gaussian={**ON, "actions": 0.2})
    assert stats.kstest(noise, "norm", (0, 0.2)).pvalue > 0.01
    seen, true = readings(gaussian={**ON, "observations": 0.3})
    assert stats.kstest((seen - true).ravel(), "norm", (0, 0.3)).pvalue > 0.01
    assert (
        np.abs(np.corrcoef(np.c_[seen - true, np.roll(seen - true, 1, 0)].T) - np.eye(10)).max()
        < 0.06
    )


def test_actions_are_clipped_exactly_when_gaussian_noise_is_on():
    assert list(controls([3, -3], gaussian=ON)) == [1, -1]
    assert list(controls([3, -3])) == [3, -3]


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("fault", ["dropped", "stuck"])
@pytest.mark.parametrize("signal", ["actions", "observations"])
def test_dropped_and_stuck_runs(signal, fault, steps):
    noise = {fault: {**ON, f"{signal}_prob": 0.1, f"{signal}_steps": steps}}
    if signal == "actions":
        seen, true = controls(RAMP, **noise)[:, None], RAMP[:, None]
    else:
        seen, true = (x[:, 3:] for x in readings(**noise))
    hit = seen != true
    assert (seen[hit] == (0 if fault == "dropped" else np.roll(seen, 1, 0)[hit])).all()
    assert hit.mean() == pytest.approx(0.1 * steps / (0.9 + 0.1 * steps), rel=0.12)
    assert all(length % steps == 0 for length in run_lengths(hit[:, 0])[1:])
    if signal == "observations":
        assert abs(np.corrcoef(hit.T)[0, 1]) < 0.08


def test_repetition():
    applied = controls(RAMP, repetition={**ON, "actions_prob": 0.2, "actions_steps": 3})
    _, counts = np.unique(applied, return_counts=True)
    assert set(counts[:-1]) == {1, 3}
    assert (counts == 3).mean() == pytest.approx(0.2, abs=0.025)


def test_dummies_are_fresh_standard_normals():
    env = cartpole(dimensionality_spec={**ON, "num_random_state_observations": 2})
    steps = [env.step([0]).observation for _ in range(2000)]
    values = np.array([[x["dummy-0"], x["dummy-1"]] for x in steps]).ravel()
    assert stats.kstest(values, "norm").pvalue > 0.01
    assert len(set(values)) > 3990


@pytest.mark.parametrize(
    ("challenge", "zero", "repeated", "spread", "dummies"),
    [
        ("easy", 0.010, 0.010, 0.001, 10),
        ("medium", 0.208, 0.165, 0.007, 20),
        ("hard", 0.526, 0.249, 0.011, 50),
    ],
)
def test_the_suites_measured_shares(challenge, zero, repeated, spread, dummies):
    env = rd.environment(challenge, "walker", "walk", seed=0)
    actions = np.random.default_rng(0).uniform(-1, 1, (3003, 6))
    rows = np.array([np.hstack(list(env.step(x).observation.values())) for x in actions])
    assert rows.shape[1] == 24 + dummies
    rows = rows[100:, :24]
    assert (rows == 0).mean() == pytest.approx(zero, abs=2 * spread)
    assert ((rows[1:] == rows[:-1]) & (rows[1:] != 0)).mean() == pytest.approx(
        repeated, abs=2 * spread
    )


@pytest.mark.parametrize(("isolate", "applied"), [(False, 0.2), (True, 0.9)])
def test_delay_lines_carry_over_unless_episodes_are_isolated(isolate, applied):
    env = cartpole(delay_spec={**ON, "actions": 2}, time_limit=0.03, isolate_episodes=isolate)
    for action in (0, 0.1, 0.2, 0.3, 0, 0.9):  # Each 0 is a reset.
        env.step([action])
    assert env.physics.control()[0] == applied


def schedule(scheduler, resets=400, **options):
    spec = {
        **ON,
        "param": "pole_mass",
        "scheduler": scheduler,
        "start": 5,
        "min": 4,
        "max": 6,
        "std": 0.1,
    }
    env = cartpole(perturb_spec={**spec, **options})
    return np.array(
        [(env.reset(), env.physics.named.model.body_mass["pole_1"])[1] for _ in range(resets)]
    )


def test_constant_uniform_and_period():
    assert set(schedule("constant", 3)) == {5}
    assert set(schedule("constant", 3, start=9)) == {6}
    assert stats.kstest(schedule("uniform"), "uniform", (4, 2)).pvalue > 0.01
    values = schedule("uniform", 9, period=3).reshape(3, 3)
    assert (values == values[:, :1]).all() and len({5, *values[:, 0]}) == 4


@pytest.mark.parametrize(
    ("scheduler", "sign", "law"),
    [("random_walk", 1, "norm"), ("drift_pos", 1, "halfnorm"), ("drift_neg", -1, "halfnorm")],
)
def test_walks_and_drifts(scheduler, sign, law):
    moves = np.diff(schedule(scheduler, std=0.002), prepend=5)
    assert stats.kstest(sign * moves, law, (0, 0.002)).pvalue > 0.01
    clipped = schedule(scheduler, 60, std=1)
    assert clipped.min() >= 4 and clipped.max() <= 6 and 5 + sign in clipped


@pytest.mark.parametrize(("scheduler", "sign"), [("cyclic_pos", 1), ("cyclic_neg", -1)])
def test_cycles_go_back_to_the_start(scheduler, sign):
    away = sign * (schedule(scheduler) - 5)
    back = np.diff(away) < 0
    assert (away[1:][back] == 0).all() and away.min() == 0 and 0.95 < away.max() < 1
    assert back.sum() == pytest.approx(400 / 13.3, rel=0.15)  # A move averages 0.08.


def test_the_saw_wave_turns_at_both_ends():
    values = schedule("saw_wave")
    turns = values[1:-1][np.diff(np.sign(np.diff(values))) != 0]
    assert len(turns) > 10 and list(turns) == ([6, 4] * 20)[: len(turns)]


PARAMETERS = [(name, param) for name, domain in DOMAINS.items() for param in domain.parameters]


@pytest.mark.parametrize(("name", "param"), PARAMETERS)
def test_a_model_changed_in_place_is_the_freshly_compiled_one(name, param):
    assert len(PARAMETERS) == 18
    domain, task = DOMAINS[name], DOMAINS[name].tasks[0]
    env = rd.environment(
        None, name, task, seed=0, perturb_spec={**ON, "param": param, "scheduler": "uniform"}
    )
    env.reset(), env.reset()
    edits = domain.parameters[param].edits(env.perturbation[param])
    xml = edited(domain.model(getattr(suite, name), task), edits)
    fresh, live = mujoco.MjModel.from_xml_string(xml, suite.common.ASSETS), env.physics.model.ptr
    np.testing.assert_array_equal(live.tex_height, fresh.tex_height)
    states = []
    for model in (fresh, live):
        data = mujoco.MjData(model)
        data.qpos[:], data.ctrl[:] = env.physics.data.qpos, 0.5
        mujoco.mj_step(model, data, 300)
        states.append(data.qpos.copy())
    np.testing.assert_array_equal(*states)
