"""Trains Acme's CRR or D4PG offline, and scores it. It needs the `acme` stack.

python examples/acme_d4pg.py [DATASET] [--learner crr] [--steps 1500] [--seed 0]
"""

import argparse
import copy
import tempfile
from collections.abc import Iterator
from typing import Any

import acme
import sonnet as snt
import tensorflow as tf
from acme.agents.tf import d4pg
from acme.agents.tf.crr import recurrent_learning
from acme.tf import networks, utils
from acme.utils import loggers

import rwrl_data as rd

GAMMA = 0.99


def make_learner(spec: acme.specs.EnvironmentSpec, samples: Iterator[Any]) -> tuple[Any, Any]:
    """A D4PG learner that reads `samples`, and the policy that it trains."""
    policy = snt.Sequential(
        [
            networks.LayerNormMLP([256, 256, 256], activate_final=True),
            networks.NearZeroInitializedLinear(spec.actions.shape[0]),
            networks.TanhToSpec(spec.actions),
        ]
    )
    critic = snt.Sequential(
        [
            networks.CriticMultiplexer(),
            networks.LayerNormMLP([512, 512, 256], activate_final=True),
            networks.DiscreteValuedHead(0.0, 1 / (1 - GAMMA), 51),
        ]
    )
    utils.create_variables(policy, [spec.observations])
    utils.create_variables(critic, [spec.observations, spec.actions])
    learner = d4pg.D4PGLearner(
        policy,
        critic,
        copy.deepcopy(policy),
        copy.deepcopy(critic),
        discount=GAMMA,
        target_update_period=100,
        dataset_iterator=samples,
        logger=loggers.NoOpLogger(),
        checkpoint=False,
    )
    return learner, policy


def make_crr_learner(
    spec: acme.specs.EnvironmentSpec, sequences: tf.data.Dataset
) -> tuple[Any, Any]:
    """A CRR learner that reads `sequences`, and the mean action of the policy that it trains."""
    # Acme's CRR takes recurrent networks. These have no recurrent layer, so their state is empty.
    policy = snt.DeepRNN(
        [
            networks.LayerNormMLP([64, 64, 64], activate_final=True),
            networks.MultivariateNormalDiagHead(spec.actions.shape[0], fixed_scale=True),
        ]
    )
    critic = networks.CriticDeepRNN(
        [
            networks.CriticMultiplexer(),
            networks.LayerNormMLP([64, 64], activate_final=True),
            networks.DiscreteValuedHead(0.0, 1 / (1 - GAMMA), 21),
        ]
    )
    utils.create_variables(policy, [spec.observations])
    utils.create_variables(critic, [spec.observations, spec.actions])
    learner = recurrent_learning.RCRRLearner(
        policy,
        critic,
        copy.deepcopy(policy),
        copy.deepcopy(critic),
        sequences,
        policy_optimizer=snt.optimizers.Adam(2e-3),
        critic_optimizer=snt.optimizers.Adam(1e-3),
        discount=GAMMA,
        target_update_period=10,
        num_action_samples_policy_weight=2,
        logger=loggers.NoOpLogger(),
    )

    def mean_action(observations: tf.Tensor) -> tf.Tensor:
        distribution, _ = policy(observations, ())
        return tf.clip_by_value(distribution.mean(), spec.actions.minimum, spec.actions.maximum)

    return learner, mean_action


def train_and_score(dataset: str, name: str, steps: int, episodes: int, seed: int) -> None:
    tf.random.set_seed(seed)
    # Another seed than the recording's, so that scoring starts from other states.
    environment = rd.environment_for(dataset, flat=True, seed=seed + 100)
    spec = acme.make_environment_spec(environment)
    if name == "crr":
        sequences = rd.tf_sequences(dataset, 256, 2, flat=True, seed=seed)
        learner, policy = make_crr_learner(spec, sequences)
    else:
        samples = rd.tf_dataset(dataset, 256, n_step=5, gamma=GAMMA, flat=True, seed=seed)
        learner, policy = make_learner(spec, iter(samples))
    for _ in range(steps):
        learner.step()
    act = tf.function(lambda observation: policy(observation[None])[0])
    result = rd.evaluate(
        environment,
        lambda observation: act(observation).numpy(),
        episodes=episodes,
        dataset=dataset,
    )
    print(f"{name.upper()} after {steps:,} steps:", result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "dataset", nargs="?", help="by default, noisy cartpole swing-ups are recorded"
    )
    parser.add_argument("--learner", choices=["crr", "d4pg"], default="crr")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--episodes", type=int, default=10, help="for scoring")
    parser.add_argument("--seed", type=int, default=0, help="for recording, training and scoring")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cartpole = rd.environment(None, "cartpole", "swingup")
        dataset = arguments.dataset or rd.record(
            cartpole, "swingup", scratch, episodes=30, noise=0.8, seed=arguments.seed
        )
        train_and_score(
            str(dataset), arguments.learner, arguments.steps, arguments.episodes, arguments.seed
        )


if __name__ == "__main__":
    main()
