"""A whole offline RL study: record data, train TD3+BC in JAX, and vary the action delay.

    python examples/td3_bc.py [--seed 0] [--seeds 3] [--updates 8000] [--plot td3_bc.png]

It needs JAX and Optax. The data is noisy cartpole swing-ups under the easy challenge.
The settings were tuned on the default seeds, so pass another --seed for a fair score.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from scipy import stats

import rwrl_data as rd

GAMMA = 0.97
N_STEP = 10  # The challenge delays actions and rewards, so a critic needs long returns.
BATCH_SIZE = 256
HIDDEN_SIZES = (64, 64)
VALUE_WEIGHT = 10.0  # TD3+BC's α: how much the actor heeds the critic, against imitating the data.
TARGET_RATE = 0.005
TARGET_NOISE, TARGET_NOISE_LIMIT = 0.2, 0.5
LEARNING_RATE = 2e-3
DELAYS = (0, 3, 6, 12, 20)  # In steps. The data has 3.

Layers = list[tuple[jax.Array, jax.Array]]  # Each layer's weights and biases.


class Networks(NamedTuple):
    actor: Layers
    critics: tuple[Layers, Layers]


class State(NamedTuple):
    online: Networks
    target: Networks
    moments: optax.OptState


def make_layers(key: jax.Array, inputs: int, outputs: int) -> Layers:
    shapes = list(itertools.pairwise([inputs, *HIDDEN_SIZES, outputs]))
    initialize = jax.nn.initializers.lecun_uniform()
    return [
        (initialize(layer_key, shape), jnp.zeros(shape[1]))
        for layer_key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]


def forward(layers: Layers, x: jax.Array) -> jax.Array:
    for weights, biases in layers[:-1]:
        x = jax.nn.relu(x @ weights + biases)
    weights, biases = layers[-1]
    return x @ weights + biases


@jax.jit
def act(actor: Layers, observation: jax.Array) -> jax.Array:
    return jnp.tanh(forward(actor, observation))


def value(critic: Layers, observation: jax.Array, action: jax.Array) -> jax.Array:
    return forward(critic, jnp.concatenate([observation, action], axis=-1))[:, 0]


def critic_loss(
    critics: Sequence[Layers], target: Networks, batch: rd.Transition, key: jax.Array
) -> jax.Array:
    noise = TARGET_NOISE * jax.random.normal(key, batch.action.shape)
    noise = noise.clip(-TARGET_NOISE_LIMIT, TARGET_NOISE_LIMIT)
    next_action = (act(target.actor, batch.next_observation) + noise).clip(-1, 1)
    next_values = [value(critic, batch.next_observation, next_action) for critic in target.critics]
    # An n-step batch's discount holds all but one of the n factors of γ.
    wanted = batch.reward + GAMMA * batch.discount * jnp.minimum(*next_values)
    errors = [value(critic, batch.observation, batch.action) - wanted for critic in critics]
    return jnp.mean(jnp.stack(errors) ** 2)


def actor_loss(actor: Layers, critic: Layers, batch: rd.Transition) -> jax.Array:
    action = act(actor, batch.observation)
    values = value(critic, batch.observation, action)
    # Dividing by the values' size lets one weight suit any scale of reward.
    weight = VALUE_WEIGHT / jax.lax.stop_gradient(jnp.abs(values).mean())
    return jnp.mean((action - batch.action) ** 2) - weight * values.mean()


@jax.jit(static_argnames="updates")
def train(data: Any, key: jax.Array, updates: int) -> Layers:
    """The actor after the last update. Drawing and learning compile into one loop."""
    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, updates))

    def update(state: State, key: jax.Array) -> tuple[State, None]:
        batch_key, noise_key = jax.random.split(key)
        batch = data.sample(BATCH_SIZE, rng=batch_key)
        actor, critics = state.online
        gradients = Networks(
            actor=jax.grad(actor_loss)(actor, critics[0], batch),
            critics=jax.grad(critic_loss)(critics, state.target, batch, noise_key),
        )
        changes, moments = optimizer.update(gradients, state.moments)
        online = optax.apply_updates(state.online, changes)
        target = optax.incremental_update(online, state.target, TARGET_RATE)
        return State(online, target, moments), None

    example = data[0]
    observation_size, action_size = len(example.observation), len(example.action)
    updates_key, actor_key, *critic_keys = jax.random.split(key, 4)
    networks = Networks(
        actor=make_layers(actor_key, observation_size, action_size),
        critics=tuple(make_layers(key, observation_size + action_size, 1) for key in critic_keys),
    )
    start = State(networks, networks, optimizer.init(networks))
    end, _ = jax.lax.scan(update, start, jax.random.split(updates_key, updates))
    return end.online.actor


def as_policy(actor: Layers, normalizer: rd.Normalizer) -> Callable[[np.ndarray], np.ndarray]:
    return lambda observation: np.asarray(act(actor, normalizer(observation)))


def score(dataset: str, policy: Any, options: argparse.Namespace, **changes: Any) -> float:
    environment = rd.environment_for(dataset, flat=True, **changes)
    episodes, seed = options.episodes, options.seed
    return rd.evaluate(environment, policy, episodes=episodes, num_envs=episodes, seed=seed).mean


def plot(returns: np.ndarray, data_mean: float, path: Path) -> None:
    """`returns` is [delay, seed]. Seeds are the independent trials, so the interval is theirs."""
    margin = stats.t.ppf(0.975, returns.shape[1] - 1) * stats.sem(returns, axis=1)
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "action delay in steps", "ylabel": "return"})
    label = f"TD3+BC: mean of {returns.shape[1]} seeds, 95% interval"
    axes.errorbar(DELAYS, returns.mean(axis=1), margin, marker="o", capsize=3, label=label)
    axes.axhline(data_mean, color="gray", linestyle="--", label="the data's mean")
    axes.set(xticks=DELAYS, ylim=(0, None))
    axes.legend()
    figure.savefig(path)


def study(dataset: str, options: argparse.Namespace) -> None:
    recorded = rd.load(dataset)
    data_mean = float(recorded.returns().mean())
    print(f"Data: {len(recorded)} episodes, mean return {data_mean:.0f}")
    normalizer = rd.Normalizer.fit(recorded)
    view = rd.transitions(recorded, n_step=N_STEP, gamma=GAMMA, flat=True).map(normalizer)
    data = rd.to_device(view, "jax")

    policies = []
    for seed in range(options.seed, options.seed + options.seeds):
        actor = train(data, jax.random.key(seed), options.updates)
        policies.append(as_policy(actor, normalizer))
        mean = score(dataset, policies[-1], options)
        print(f"Seed {seed}: mean return {mean:.0f}, {mean / data_mean:.2f} times the data's")

    returns = np.zeros((len(DELAYS), options.seeds))
    for row, delay in zip(returns, DELAYS, strict=True):
        specs = rd.challenge("easy", "cartpole")
        specs["delay_spec"]["actions"] = delay
        row[:] = [score(dataset, policy, options, **specs) for policy in policies]
        print(f"Action delay {delay}: mean return {row.mean():.0f}")
    plot(returns, data_mean, options.plot)
    print(f"Wrote {options.plot}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recorded", type=int, default=100, help="episodes of data")
    parser.add_argument("--seed", type=int, default=0, help="of data, scoring and first learner")
    parser.add_argument("--seeds", type=int, default=3, help="two or more give an interval")
    parser.add_argument("--updates", type=int, default=8000)
    parser.add_argument("--episodes", type=int, default=10, help="for each score")
    parser.add_argument("--plot", type=Path, default="td3_bc.png")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cartpole = rd.environment("easy", "cartpole", "swingup", seed=options.seed)
        dataset = rd.record(
            cartpole, "swingup", scratch, episodes=options.recorded, noise=0.3, workers=2
        )
        study(str(dataset), options)


if __name__ == "__main__":
    main()
