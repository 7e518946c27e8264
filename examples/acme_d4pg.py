"""Trains Acme's D4PG offline, and scores it. It needs the `acme` stack.

python examples/acme_d4pg.py [DATASET] [--steps 5000]
"""

import argparse
import copy
import tempfile
from collections.abc import Iterator
from typing import Any

import acme
import numpy as np
import sonnet as snt
import tensorflow as tf
from acme.agents.tf import actors, d4pg
from acme.tf import networks, utils
from acme.utils import loggers

import rwrl_data as rd

GAMMA = 0.99


def make_learner(spec: acme.specs.EnvironmentSpec, samples: Iterator[Any]) -> tuple[Any, Any]:
    """A learner that reads `samples`, and the policy that it trains."""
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


def train_and_score(dataset: str, steps: int, episodes: int) -> None:
    environment = rd.environment_for(dataset, flat=True, seed=1)
    samples = iter(rd.tf_dataset(dataset, 256, n_step=5, gamma=GAMMA, flat=True))
    learner, policy = make_learner(acme.make_environment_spec(environment), samples)
    for _ in range(steps):
        learner.step()
    actor = actors.FeedForwardActor(policy)
    print(f"Dataset: mean return {np.mean(rd.load(dataset).returns()):,.1f}")
    print(
        f"D4PG after {steps:,} steps:",
        rd.evaluate(environment, actor.select_action, episodes=episodes),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "dataset", nargs="?", help="by default, noisy cartpole swing-ups are recorded"
    )
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--episodes", type=int, default=5, help="for scoring")
    arguments = parser.parse_args()
    tf.random.set_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        cartpole = rd.environment(None, "cartpole", "swingup")
        dataset = arguments.dataset or rd.record(
            cartpole, "swingup", scratch, episodes=40, noise=1.0
        )
        train_and_score(str(dataset), arguments.steps, arguments.episodes)


if __name__ == "__main__":
    main()
