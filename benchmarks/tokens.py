"""From a D4RL file of a million steps to batches of tokens."""

import collections
from pathlib import Path

import h5py
import numpy as np

import rwrl_data as rd
from benchmarks.measure import BATCH_SIZE, calls_per_second, report, samples_per_second

STEPS, EPISODE_STEPS, OBSERVATION, ACTION = 1_000_000, 1000, 17, 6
LENGTH, NUM_BINS, GAMMA = 10, 100, 0.99


def run(root: Path) -> None:
    path = root / "million_steps.hdf5"
    write(path)
    first_batch(path)
    batches(path)
    loading(path, "uncompressed")
    write(path, compression="gzip")
    loading(path, "gzipped as published")


def write(path: Path, compression: str | None = None) -> None:
    rng = np.random.default_rng(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays = {
        "observations": rng.standard_normal((STEPS, OBSERVATION), np.float32),
        "actions": np.tanh(rng.standard_normal((STEPS, ACTION), np.float32)),
        "rewards": rng.random(STEPS, np.float32),
        "terminals": np.zeros(STEPS, bool),
        "timeouts": np.arange(1, STEPS + 1) % EPISODE_STEPS == 0,
    }
    with h5py.File(path, "w") as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, compression=compression)


def read(path: Path) -> dict[str, np.ndarray]:
    with h5py.File(path) as file:
        return {key: file[key][:] for key in file}


def our_view(path: Path):
    episodes = rd.load(path)
    discretizer = rd.Discretizer.fit(rd.join(episodes, gamma=GAMMA), num_bins=NUM_BINS)
    return rd.tokens(episodes, discretizer, LENGTH, gamma=GAMMA)


class Usual:
    """Splits episodes in a loop, sums later rewards at each step, encodes windows on demand."""

    def __init__(self, path: Path) -> None:
        data = read(path)
        self.episodes, steps = [], collections.defaultdict(list)
        discounts = GAMMA ** np.arange(EPISODE_STEPS)
        for i in range(len(data["rewards"])):
            for key in ("observations", "actions", "rewards"):
                steps[key].append(data[key][i])
            if data["terminals"][i] or data["timeouts"][i]:
                fields = [np.array(rows) for rows in steps.values()]
                rewards, count = fields[-1], len(fields[-1])
                to_go = [
                    (rewards[t + 1 :] * discounts[: count - t - 1]).sum() for t in range(count)
                ]
                self.episodes.append(np.column_stack([*fields, np.array(to_go, np.float32)]))
                steps.clear()
        joined = np.concatenate(self.episodes)
        edges = np.linspace(joined.min(0), joined.max(0), NUM_BINS + 1, axis=1, dtype=np.float64)
        self.inner_edges = list(edges[:, 1:-1].copy())
        self.starts = [(e, t) for e, rows in enumerate(self.episodes) for t in range(len(rows) - 1)]

    def window(self, index: int) -> tuple[np.ndarray, ...]:
        episode, start = self.starts[index]
        rows = self.episodes[episode][start : start + LENGTH]
        tokens = np.zeros((LENGTH, rows.shape[1]), np.int64)
        for column, edges in enumerate(self.inner_edges):
            tokens[: len(rows), column] = np.digitize(rows[:, column], edges)
        flat = tokens.ravel()
        return flat[:-1], flat[1:], np.arange(1, flat.size) < rows.size

    def batch(self, indices: np.ndarray) -> list[np.ndarray]:
        return [np.stack(field) for field in zip(*map(self.window, indices), strict=True)]

    def sample(self, rng: np.random.Generator) -> list[np.ndarray]:
        return self.batch(rng.integers(len(self.starts), size=BATCH_SIZE))


def first_batch(path: Path) -> None:
    rng = np.random.default_rng(0)
    ways = {
        "ours": lambda: our_view(path).sample(BATCH_SIZE, rng=rng),
        "usual": lambda: Usual(path).sample(rng),
    }
    rates = calls_per_second(ways, rounds=3)
    report(
        "D4RL file to the first batch of tokens",
        rates["ours"],
        "a loop over steps, a sum for each",
        rates["usual"],
        at_least=20,
    )


def batches(path: Path) -> None:
    view, usual, rng = our_view(path), Usual(path), np.random.default_rng(0)
    indices = np.arange(EPISODE_STEPS - 50, EPISODE_STEPS + 50)
    for ours, theirs in zip(view[indices], usual.batch(indices), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    rates = samples_per_second(
        {"ours": lambda: view.sample(BATCH_SIZE, rng=rng), "usual": lambda: usual.sample(rng)}
    )
    report(
        f"Token windows of {LENGTH} steps",
        rates["ours"],
        "encoding column by column on demand",
        rates["usual"],
        at_least=100,
    )


def loading(path: Path, kind: str) -> None:
    rates = calls_per_second({"ours": lambda: rd.load(path), "h5py": lambda: read(path)})
    ours, theirs = 1000 / rates["ours"], 1000 / rates["h5py"]
    report(f"`rd.load`, a million D4RL steps, {kind}", ours, "h5py's read", theirs, "ms", at_most=2)
