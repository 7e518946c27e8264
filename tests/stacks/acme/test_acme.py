import copy
import subprocess
import sys
from pathlib import Path

import acme
import numpy as np
import pytest
import reverb
import sonnet as snt
import tree
from acme import datasets
from acme.adders import reverb as adders
from acme.agents.tf import actors
from acme.agents.tf.crr import recurrent_learning
from acme.tf import networks, utils
from acme.utils import loggers

import rwrl_data as rd
from examples import acme_d4pg
from tests.support import assert_same, from_tf, stack


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    env = rd.environment("easy", "cartpole", "swingup", time_limit=0.2)
    return rd.record(env, "random", tmp_path_factory.mktemp("data"), episodes=3)


def changes_by(variables, step):
    before = [x.numpy() for x in variables]
    for _ in range(3):
        step()
    moved = sum(np.abs(x.numpy() - old).sum() for x, old in zip(variables, before, strict=True))
    return np.isfinite(moved) and moved > 0


def loop(env, policy, adder=None):
    actor = actors.FeedForwardActor(policy, adder=adder)
    return acme.EnvironmentLoop(env, actor, logger=loggers.NoOpLogger())


@pytest.mark.parametrize(("n_step", "flat"), [(1, False), (5, True)])
def test_d4pg_learns_from_our_batches_and_acts_in_our_environment(folder, n_step, flat):
    env = rd.environment_for(folder, flat=flat)
    samples = iter(rd.tf_dataset(folder, 8, n_step=n_step, flat=flat))
    assert type(next(samples)) is reverb.ReplaySample
    learner, policy = acme_d4pg.make_learner(acme.make_environment_spec(env), samples)
    assert changes_by(policy.variables, learner.step)
    assert loop(env, policy).run_episode()["episode_length"] == 20


def test_d4pg_learns_from_a_loader(folder):
    loader = rd.batches(rd.transitions(rd.load(folder), flat=True), 8)
    samples = iter(loader.to_tf().map(lambda batch: reverb.ReplaySample((), batch)))
    spec = acme.make_environment_spec(rd.environment_for(folder, flat=True))
    learner, policy = acme_d4pg.make_learner(spec, samples)
    assert changes_by(policy.variables, learner.step)


def test_crr_learns_from_our_sequences(folder):
    spec = acme.make_environment_spec(rd.environment_for(folder))
    policy = snt.DeepRNN(
        [networks.LayerNormMLP([16]), snt.GRU(8), networks.MultivariateNormalDiagHead(1)]
    )
    critic = networks.CriticDeepRNN(
        [networks.CriticMultiplexer(), snt.GRU(8), networks.DiscreteValuedHead(0.0, 100.0, 11)]
    )
    targets = copy.deepcopy((policy, critic))
    for network in (policy, targets[0]):
        utils.create_variables(network, [spec.observations])
    for network in (critic, targets[1]):
        utils.create_variables(network, [spec.observations, spec.actions])
    sequences = rd.tf_sequences(folder, 4, 3)
    assert sequences.element_spec._fields == adders.Step._fields
    learner = recurrent_learning.RCRRLearner(
        policy, critic, *targets, sequences, logger=loggers.NoOpLogger()
    )
    assert changes_by(policy.variables, learner.step)


@pytest.mark.parametrize("n_step", [1, 3, 7])
@pytest.mark.parametrize("last_discount", [0, 1])
def test_n_step_values_are_those_of_acmes_adder(n_step, last_discount):
    import dm_env

    rng = np.random.default_rng(0)
    discount = np.float32([1, 0.5, 1, 1, 0.9, 1, last_discount])
    episode = rd.Episode(
        {"x": rng.random((8, 2), "f4")}, rng.random((7, 1), "f4"), rng.random(7), discount
    )
    episodes = rd.Episodes.from_episodes([episode])
    server = reverb.Server(
        [reverb.Table.queue("priority_table", 99, signature=rd.table_signature(episodes))]
    )
    client = server.localhost_client()
    adder = adders.NStepTransitionAdder(client, n_step, 0.9, max_in_flight_items=0)
    adder.add_first(dm_env.restart({"x": episode.observation["x"][0]}))
    for t in range(7):
        kind = dm_env.StepType.LAST if t == 6 else dm_env.StepType.MID
        observation = {"x": episode.observation["x"][t + 1]}
        adder.add(
            episode.action[t], dm_env.TimeStep(kind, episode.reward[t], discount[t], observation)
        )
    count = client.server_info()["priority_table"].current_size
    items = client.sample(
        "priority_table", count, emit_timesteps=False, unpack_as_table_signature=True
    )
    theirs = rd.Transition(*stack([item.data for item in items][n_step - 1 :]))
    server.stop()
    assert count == 7 + n_step - 1
    assert_same(rd.transitions(episodes, n_step=n_step, gamma=0.9)[:], theirs, 1e-6)
    assert_same(
        from_tf(rd.tf_dataset(episodes, 9, n_step=n_step, gamma=0.9, epochs=1, shuffle=False)),
        theirs,
        1e-6,
    )


@pytest.mark.parametrize("flat", [False, True])
def test_actors_add_to_a_served_table_and_acme_reads_it(folder, flat):
    env = rd.environment_for(folder, flat=flat)
    with rd.serve(folder, flat=flat, n_step=2) as server:
        samples = iter(datasets.make_reverb_dataset(server.address, 8, num_parallel_calls=1))
        learner, policy = acme_d4pg.make_learner(acme.make_environment_spec(env), samples)
        client = reverb.Client(server.address)
        loop(
            env, policy, adders.NStepTransitionAdder(client, 2, 0.99, max_in_flight_items=0)
        ).run_episode()
        assert client.server_info()[server.table].current_size == 60 + 21
        assert changes_by(policy.variables, learner.step)
        assert tree.flatten(next(samples).data.observation)[0].shape[0] == 8
        del samples, learner


@pytest.mark.parametrize(("flags", "name"), [([], "CRR"), (["--learner", "d4pg"], "D4PG")])
def test_the_example_reports_a_return(folder, flags, name):
    command = [sys.executable, Path(acme_d4pg.__file__), folder, "--steps", "5", "--episodes", "2"]
    command += ["--seed", "1", *flags]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"{name} after 5 steps: mean return" in output
    assert "the dataset's mean return" in output
