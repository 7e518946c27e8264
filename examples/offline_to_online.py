"""Trains TD3+BC on recorded cartpole swing-ups and on its own experience, half and half.

    python examples/offline_to_online.py [FOLDER] [--steps 5000]

FOLDER keeps the recorded data and a checkpoint. Run it again to go on from there.
"""

# ruff: noqa: B905 (in a tf.function, older TensorFlow's zip takes no strict=)

import argparse
import itertools
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import rwrl_data as rd

GAMMA, N_STEP, NUM_ENVS, BATCH_SIZE = 0.99, 3, 4, 256


class Network(tf.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        sizes = list(itertools.pairwise([inputs, 64, 64, outputs]))
        self.weights = [tf.Variable(tf.random.normal(x, stddev=x[0] ** -0.5)) for x in sizes]
        self.biases = [tf.Variable(tf.zeros(x[1])) for x in sizes]

    def __call__(self, *inputs: Any) -> Any:
        x = tf.concat(inputs, -1) @ self.weights[0] + self.biases[0]
        for weight, bias in zip(self.weights[1:], self.biases[1:]):
            x = tf.nn.relu(x) @ weight + bias
        return x


class Learner(tf.Module):
    """Its critic has two heads, and only the recorded actions are imitated."""

    def __init__(self, observed: int, actions: int) -> None:
        self.actor = Network(observed, actions)
        self.critic, self.target = Network(observed + actions, 2), Network(observed + actions, 2)
        self.optimizer = tf.keras.optimizers.Adam(1e-3)

    @tf.function
    def act(self, observation: Any) -> Any:
        return tf.tanh(self.actor(observation))

    @tf.function
    def learn(self, batch: rd.Transition) -> Any:
        """Gives each row's TD error."""
        noise = tf.clip_by_value(tf.random.normal(batch.action.shape, stddev=0.2), -0.5, 0.5)
        next_action = tf.clip_by_value(self.act(batch.next_observation) + noise, -1, 1)
        next_value = tf.reduce_min(self.target(batch.next_observation, next_action), -1)
        wanted = batch.reward + GAMMA * batch.discount * next_value
        is_recorded = tf.cast(batch.extras["source"] == 0, tf.float32)
        with tf.GradientTape(persistent=True) as tape:
            errors = self.critic(batch.observation, batch.action) - wanted[:, None]
            critic_loss = tf.reduce_mean(batch.extras["weight"][:, None] * errors**2)
            action = self.act(batch.observation)
            value = self.critic(batch.observation, action)[:, 0]
            imitation = tf.reduce_mean(is_recorded[:, None] * (action - batch.action) ** 2)
            scale = 10 / tf.stop_gradient(tf.reduce_mean(tf.abs(value)))
            actor_loss = imitation - scale * tf.reduce_mean(value)
        gradients = tape.gradient(critic_loss, self.critic.variables)
        gradients += tape.gradient(actor_loss, self.actor.variables)
        variables = self.critic.variables + self.actor.variables
        self.optimizer.apply_gradients(zip(gradients, variables))
        for slow, fast in zip(self.target.variables, self.critic.variables):
            slow.assign_add(0.02 * (fast - slow))
        return tf.reduce_max(tf.abs(errors), -1)


class Environments:
    """Several of the dataset's environment. One that has ended is reset at once."""

    def __init__(self, data: Path, seed: int) -> None:
        self._envs = [rd.environment_for(data, flat=True, seed=seed + n) for n in range(NUM_ENVS)]
        self.observation = np.stack([env.reset().observation for env in self._envs])

    def step(self, action: np.ndarray, buffer: rd.ReplayBuffer) -> None:
        steps = [env.step(own) for env, own in zip(self._envs, action, strict=True)]
        _, reward, discount, following = map(np.stack, zip(*steps, strict=True))
        last = np.array([step.last() for step in steps])
        buffer.add(rd.Transition(self.observation, action, reward, discount, following), last=last)
        for number in np.flatnonzero(last):
            following[number] = self._envs[number].reset().observation
        self.observation = following


def train(folder: Path, steps: int, recorded_episodes: int, save_every: int) -> None:
    cartpole = rd.environment(None, "cartpole", "swingup")
    data = rd.record(cartpole, "swingup", folder / "data", episodes=recorded_episodes, noise=1.0)
    recorded = rd.load(data)
    options = {"n_step": N_STEP, "gamma": GAMMA, "flat": True}
    offline = rd.transitions(recorded, **options)
    example = offline[0]

    # A checkpoint's state.json is written last, so one without it was cut short.
    saved = max(folder.glob("step-*/state.json"), default=None)
    if saved:
        buffer = rd.ReplayBuffer.load(saved.parent / "buffer")
    else:
        buffer = rd.ReplayBuffer(example, capacity=100_000, num_envs=NUM_ENVS)
    online = rd.Prioritized(rd.transitions(buffer, **options))
    mixture = rd.mix([offline, online], [0.5, 0.5], BATCH_SIZE, label="source")
    learner, done = Learner(len(example.observation), len(example.action)), 0
    networks = tf.train.Checkpoint(learner=learner)
    if saved:
        state = json.loads(saved.read_text())
        done = state["steps"]
        mixture.set_state(state["mixture"])  # It has the priorities too.
        networks.read(str(saved.parent / "learner")).expect_partial()
        buffer.reset()  # The environments start anew.
        print(f"Going on from step {done:,}, with {buffer}.")

    environments, rng = Environments(data, 1 + done * NUM_ENVS), np.random.default_rng(done)
    for step in range(done + 1, steps + 1):
        action = learner.act(environments.observation).numpy()
        environments.step(np.clip(action + rng.normal(0, 0.2, action.shape), -1, 1), buffer)
        batch = next(mixture)
        online.update(batch.extras["key"], learner.learn(batch).numpy() + 1e-3)
        if step % save_every == 0 or step == steps:
            older, new = list(folder.glob("step-*")), folder / f"step-{step:09}"
            buffer.save(new / "buffer")
            networks.write(str(new / "learner"))
            (new / "partial").write_text(
                json.dumps({"steps": step, "mixture": mixture.get_state()})
            )
            (new / "partial").replace(new / "state.json")
            for checkpoint in set(older) - {new}:
                shutil.rmtree(checkpoint)

    environment = rd.environment_for(data, flat=True, seed=0)
    score = rd.evaluate(environment, lambda x: learner.act(x[None])[0], episodes=3)
    print(f"Recorded data: mean return {recorded.returns().mean():,.1f}")
    print(f"After {max(steps, done):,} steps, with {buffer}: {score}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="offline_to_online")
    parser.add_argument("--steps", type=int, default=5000, help="of the learner, in all")
    parser.add_argument("--episodes", type=int, default=20, help="to record first")
    parser.add_argument("--save-every", type=int, default=2500)
    arguments = parser.parse_args()
    tf.random.set_seed(0)
    train(arguments.folder, arguments.steps, arguments.episodes, arguments.save_every)


if __name__ == "__main__":
    main()
