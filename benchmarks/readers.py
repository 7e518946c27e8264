"""`rd.load` of each format of arrays, against reading all its arrays with h5py or NumPy."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import rwrl_data as rd
from benchmarks.measure import calls_per_second, report

STEPS, LENGTH = 1_000_000, 1000
RNG = np.random.default_rng(0)


def numbers(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return RNG.standard_normal(shape, dtype)


def frames(count: int, *shape: int) -> np.ndarray:
    """They compress about tenfold, as rendered ones do."""
    return np.repeat(RNG.integers(0, 64, (count, np.prod(shape) // 12), np.uint8), 12, 1).reshape(
        count, *shape
    )


def flat(steps: int = STEPS) -> dict[str, np.ndarray]:
    return {
        "observations": numbers(steps, 17),
        "actions": numbers(steps, 6),
        "rewards": numbers(steps),
    }


def ends() -> np.ndarray:
    return np.arange(STEPS) % LENGTH == LENGTH - 1


def write_hdf5(path: Path, arrays: Any) -> None:
    with h5py.File(path, "w") as file:
        for key, values in arrays:
            file[key] = values


def d3rlpy_flat(path: Path, **settings: Any) -> None:
    arrays = flat() | {"terminals": np.zeros(STEPS, "f4"), "episode_terminals": ends().astype("f4")}
    arrays["rewards"][::LENGTH] = 0
    write_hdf5(path, (arrays | settings).items())


def d3rlpy_2() -> Iterator[tuple[str, Any]]:
    yield from {"version": "2.1", "num_episodes": STEPS // LENGTH}.items()
    yield "columns", ["observations", "actions", "rewards", "terminated"]
    for number in range(STEPS // LENGTH):
        yield from ((f"{k}_{number}", x) for k, x in (flat(LENGTH) | {"terminated": False}).items())


def robomimic(demos: int, cameras: int) -> Iterator[tuple[str, Any]]:
    steps = 150
    for number in range(demos):
        seen = {f"sensor{n}": numbers(steps + 1, 7, dtype=np.float64) for n in range(11)}
        seen |= {f"camera{n}_image": frames(steps + 1, 84, 84, 3) for n in range(cameras)}
        arrays = {
            **{f"obs/{name}": x[:-1] for name, x in seen.items()},
            **{f"next_obs/{name}": x[1:] for name, x in seen.items()},
            "actions": numbers(steps, 7, dtype=np.float64),
            "states": numbers(steps, 45, dtype=np.float64),
            "rewards": np.zeros(steps),
            "dones": (np.arange(steps) >= steps - 5).astype(np.int64),
        }
        yield from ((f"data/demo_{number}/{key}", x) for key, x in arrays.items())


def ogbench(path: Path) -> None:
    widths = {"observations": 29, "actions": 8, "qpos": 15, "qvel": 14}
    np.savez_compressed(path, terminals=ends(), **{k: numbers(STEPS, n) for k, n in widths.items()})


def other_names(path: Path) -> None:
    observations, actions, rewards = flat().values()
    np.savez(path, obs=observations, action=actions, reward=rewards, episode_starts=ends()[::-1])


def episodes(folder: Path, count: int, observe: Callable[[int], dict[str, np.ndarray]]) -> None:
    folder.mkdir()
    for number in range(count):
        rows = LENGTH + 1
        arrays = {"action": numbers(rows, 6), "reward": numbers(rows, 1), **observe(rows)}
        arrays["action"][0] = 0
        np.savez_compressed(
            folder / f"episode_{number}", discount=np.ones((rows, 1), "f4"), **arrays
        )


def states(rows: int) -> dict[str, np.ndarray]:
    return {"observation": numbers(rows, 24), "physics": numbers(rows, 18, dtype=np.float64)}


CASES: dict[str, tuple[str, Callable[[Path], None]]] = {
    "d3rlpy 0.x": ("d3rlpy_0.h5", lambda path: d3rlpy_flat(path, create_mask=False)),
    "d3rlpy 1.x": ("d3rlpy_1.h5", lambda path: d3rlpy_flat(path, version="1.0")),
    "d3rlpy 2": ("d3rlpy_2.h5", lambda path: write_hdf5(path, d3rlpy_2())),
    "OGBench": ("ogbench.npz", ogbench),
    "Flat arrays under other names": ("other_names.npz", other_names),
    "robomimic, 200 demos of states": ("states.hdf5", lambda x: write_hdf5(x, robomimic(200, 0))),
    "robomimic, 50 with two cameras": ("images.hdf5", lambda x: write_hdf5(x, robomimic(50, 2))),
    "npz episodes, 1,000 of states": ("exorl", lambda path: episodes(path, 1000, states)),
    "npz episodes, 20 of images": (
        "dreamer",
        lambda path: episodes(path, 20, lambda rows: {"image": frames(rows, 64, 64, 3)}),
    ),
}


def read_arrays(path: Path) -> list[Any]:
    if path.is_dir():
        return [read_arrays(file) for file in sorted(path.iterdir())]
    if path.suffix == ".npz":
        with np.load(path) as archive:
            return list(archive.values())
    arrays = []
    with h5py.File(path, "r") as file:
        file.visititems(lambda _, x: arrays.append(x[()]) if isinstance(x, h5py.Dataset) else None)
    return arrays


def compare(what: str, path: Path) -> None:
    rates = calls_per_second({"ours": lambda: rd.load(path), "plain": lambda: read_arrays(path)})
    library = "h5py" if path.suffix in (".h5", ".hdf5") else "NumPy"
    report(what, 1e3 / rates["ours"], f"{library}'s read", 1e3 / rates["plain"], "ms", at_most=2)


def run(root: Path) -> None:
    warnings.filterwarnings("ignore", ".*has no rewards", rd.DataWarning)
    (folder := root / "readers").mkdir(parents=True, exist_ok=True)
    for what, (name, write) in CASES.items():
        if not (folder / name).exists():
            write(partial := folder / f"unfinished_{name}")
            partial.rename(folder / name)
        compare(what, folder / name)
