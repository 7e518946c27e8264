"""Against runs of the original suite, and against real episodes."""

import json

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.environments.simulator import mujoco
from tests.support import replay_errors


@pytest.fixture(scope="module")
def traces(real_data):
    folder = real_data / "environment_traces"
    cases = json.loads((folder / "cases.json").read_text())
    assert len(cases) == 57
    return list(cases.items()), np.load(folder / "traces.npz")


def mismatch(name, case, arrays):
    """The largest error, in units of 1 + |value|."""
    trace = {key.split("|")[1]: arrays[key] for key in arrays if key.startswith(f"{name}|")}
    env = rd.environment(None, case["domain"], case["task"], seed=case["seed"], **case["kwargs"])
    worst = 0
    for row, step_type in enumerate(trace["step_type"]):
        step = env.reset() if step_type == 0 else env.step(trace["action"][row])
        assert step.step_type == step_type
        assert list(step.observation) == list(env.observation_spec()) == case["observation_order"]
        found = {f"observation:{key}": value for key, value in step.observation.items()}
        if step_type != 0:
            found.update(reward=step.reward, discount=step.discount)
        for key, value in found.items():
            expected = trace[key][row].astype(float)
            assert value.shape == expected.shape
            worst = max(worst, np.max(np.abs(value - expected) / (1 + np.abs(expected))))
    return worst


@pytest.mark.parametrize("domain", ["cartpole", "walker", "quadruped", "humanoid", "manipulator"])
def test_the_suites_traces_are_met(traces, domain):
    cases, arrays = traces
    errors = {
        name: mismatch(name, case, arrays) for name, case in cases if case["domain"] == domain
    }
    missed = [name for name, error in errors.items() if not error <= 1e-4]
    if mujoco.__version__.startswith("3."):  # There the suite itself misses two of these.
        assert len(missed) <= 2
        missed = [name for name in missed if "insert_peg" not in name]
    assert errors and not missed, errors


def test_the_real_episode_replays(real_rwrl):
    episodes = rd.load(real_rwrl)
    errors = replay_errors(episodes[0])
    assert errors.max() < 0.008
    assert np.median(errors) < 0.0005
    assert replay_errors(episodes.replace(action=lambda a: np.roll(a, 1))[0]).max() > 0.2
