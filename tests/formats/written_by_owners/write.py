"""Has a format's own package write a tiny file, and the transitions that it reads from that.

Run it in this folder, as `python write.py NAME`, with the package installed. See README.md.
"""

import argparse
import importlib
import importlib.util
import json
import sys
import tempfile
import types

import h5py
import numpy as np

ROWS = np.arange(12, dtype=np.float32)
OBSERVATIONS, ACTIONS = np.c_[ROWS, -ROWS], ROWS[:, None] / 16 + 0.03125
ENDS, TERMINALS = np.isin(ROWS, [3, 8, 11]).astype("f4"), (ROWS == 8).astype("f4")


def without_init(package):
    """Its learners need an old PyTorch or torchvision, and its data modules don't."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def save_transitions(name, rows):
    fields = "observation", "action", "reward", "discount", "next_observation"
    np.savez(f"{name}.expected.npz", **{x: [row[n] for row in rows] for n, x in enumerate(fields)})


def d3rlpy_flat(name):
    without_init("d3rlpy")
    dataset = importlib.import_module("d3rlpy.dataset").MDPDataset
    is_old = name == "d3rlpy_0"
    rewards = (ROWS + 100) * (1 - np.roll(ENDS, 1) * is_old)
    dataset(OBSERVATIONS, ACTIONS, rewards, TERMINALS, ENDS).dump(f"{name}.h5")
    steps = [step for episode in dataset.load(f"{name}.h5") for step in episode]
    reward = "next_reward" if is_old else "reward"  # The one that its learners use.
    rows = [
        (x.observation, x.action, getattr(x, reward), 1 - x.terminal, x.next_observation)
        for x in steps
    ]
    save_transitions(name, rows)


def d3rlpy_2(name):
    from d3rlpy import dataset

    observations = [OBSERVATIONS, ROWS[:, None] * 2] if name.endswith("tuple") else OBSERVATIONS
    written = dataset.MDPDataset(observations, ACTIONS, ROWS + 100, TERMINALS, ENDS - TERMINALS)
    with open(f"{name}.h5", "w+b") as file:
        written.dump(file)
    with open(f"{name}.h5", "rb") as file:
        read = dataset.ReplayBuffer.load(file, dataset.InfiniteBuffer())
    steps = [read.transition_picker(*read.buffer[n]) for n in range(read.transition_count)]
    flat = np.hstack
    rows = [
        (flat(x.observation), x.action, x.reward[0], 1 - x.terminal, flat(x.next_observation))
        for x in steps
    ]
    save_transitions(name, rows)


def ogbench(name):
    import ogbench

    task = "pointmaze-medium-navigate-singletask-task1-v0"
    env = ogbench.make_env_and_datasets(task, env_only=True)
    env.reset()
    positions = OBSERVATIONS - 50
    positions[[1, 7]] = np.add(env.unwrapped.cur_goal_xy, [[0.1], [0.2]])
    raw = {"observations": positions, "actions": ACTIONS, "terminals": ENDS > 0, "qpos": positions}
    np.savez_compressed(f"{name}.npz", **raw)
    np.savez(f"{name}_goals.npz", **ogbench.load_dataset(f"{name}.npz"))
    compact = ogbench.load_dataset(f"{name}.npz", compact_dataset=True)
    np.savez(f"{name}_goals_compact.npz", **compact)
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("", "-val"):
            np.savez(f"{folder}/a{suffix}.npz", **raw)
        options = {"dataset_path": f"{folder}/a.npz", "dataset_only": True, "cur_env": env}
        for suffix, is_compact in (("_compact", True), ("", False)):
            data, _ = ogbench.make_env_and_datasets(task, compact_dataset=is_compact, **options)
            np.savez(f"{name}_task{suffix}.npz", **data)
    keys = "observations", "actions", "rewards", "masks", "next_observations"
    save_transitions(name, [[data[key][row] for key in keys] for row in range(len(data["masks"]))])


class Counter:
    """Stands in for robosuite. The state counts steps, and from 3 on the task is solved."""

    def reset(self):
        pass

    def reset_to(self, state):
        self.state = float(state["states"][0])
        return {"x": np.array([self.state]), "image": np.full((2, 2, 3), self.state, np.uint8)}

    def step(self, action):
        return self.reset_to({"states": [self.state + 1]}), None, None, None

    def get_reward(self):
        return self.state * 10

    def is_success(self):
        return {"task": self.state >= 3}

    def serialize(self):
        return {"env_name": "Counter"}


def robomimic(name):
    without_init("robomimic")
    learners = types.SimpleNamespace(algo_factory=None, RolloutPolicy=None)
    sys.modules["robomimic.algo"] = learners
    script = importlib.import_module("robomimic.scripts.dataset_states_to_obs")
    script.EnvBase = Counter
    script.EnvUtils.create_env_for_data_processing = lambda **_: Counter()
    script.EnvUtils.is_robosuite_env = lambda _: False
    with h5py.File(f"{name}_raw.hdf5", "w") as file:
        for number, steps in ((2, 2), (10, 4)):
            demo = file.create_group(f"data/demo_{number}")
            demo.update(states=ROWS[:steps, None], actions=ACTIONS[:steps])
            demo.attrs["num_samples"] = steps
        file["data"].attrs["env_args"] = json.dumps(Counter().serialize())
    script.FileUtils.create_hdf5_filter_key(f"{name}_raw.hdf5", ["demo_10"], "train")
    unused = "n shaped camera_names camera_height camera_width copy_rewards copy_dones"
    options = dict.fromkeys([*unused.split(), "exclude_next_obs"])
    options.update(dataset=f"{name}_raw.hdf5", output_name=f"{name}.hdf5", done_mode=0)
    script.dataset_states_to_obs(argparse.Namespace(compress=True, **options))


if __name__ == "__main__":
    writers = {
        "d3rlpy_0": d3rlpy_flat,
        "d3rlpy_1": d3rlpy_flat,
        "d3rlpy_2": d3rlpy_2,
        "d3rlpy_2_tuple": d3rlpy_2,
        "ogbench": ogbench,
        "robomimic": robomimic,
    }
    writers[sys.argv[1]](sys.argv[1])
