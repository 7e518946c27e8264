"""`reward_weights`, in each format whose rewards can be vectors."""

import dataclasses
import json
import pickle

import numpy as np
import pyarrow.parquet
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from tests import lerobot_files
from tests.formats.array_files import load, store
from tests.robot_files import zarr_store
from tests.support import assert_same_episodes, from_tf

pytestmark = pytest.mark.filterwarnings("ignore::rwrl_data.DataWarning")

# Two episodes of three steps. Step t has the action t + 1 and the objectives (t + 1, 10·(t + 1)).
ACTIONS = np.arange(1.0, 7)
VECTORS = np.stack([ACTIONS, 10 * ACTIONS], 1)
ENDS = np.array([0, 0, 1, 0, 0, 1])
HALVES = slice(0, 3), slice(3, 6)
WEIGHTS, FACTOR = [-2, 0.5], 3  # So each reward is 3 times its action.
FLAT = {"observations": ACTIONS, "actions": ACTIONS, "rewards": VECTORS, "terminals": ENDS}


def assert_weighted(episodes, factor=FACTOR):
    assert len(episodes) == 2
    for episode, steps in zip(episodes, HALVES, strict=True):
        assert np.ravel(episode.action).tolist() == ACTIONS[steps].tolist()
        assert episode.reward.tolist() == (factor * ACTIONS[steps]).tolist()
        assert episode.extras["objectives"].tolist() == VECTORS[steps].tolist()
        assert episode.reward.dtype == episode.extras["objectives"].dtype == np.float32


def padded(values, before):
    """Each episode with a row of zeros before or after it."""
    pad = [(before, 1 - before), *[(0, 0)] * (values.ndim - 1)]
    return np.concatenate([np.pad(values[steps], pad) for steps in HALVES])


def weighted(**options):
    return rd.Episodes.from_arrays(
        ACTIONS, ACTIONS, VECTORS, ACTIONS + 1, ENDS, ENDS, reward_weights=WEIGHTS, **options
    )


def robomimic(folder):
    arrays = {"obs/x": ACTIONS, "actions": ACTIONS, "rewards": VECTORS, "dones": ENDS}
    demos = {f"data/demo_{n}/{k}": x[HALVES[n]] for k, x in arrays.items() for n in (0, 1)}
    return store(folder / "demos.hdf5", demos)


def d3rlpy_0(folder):
    arrays = {"observations": np.arange(8.0), "actions": padded(ACTIONS, 0)}
    arrays |= {"rewards": padded(VECTORS, 1), "terminals": padded(ENDS, 1)}
    return store(folder / "d3.h5", arrays | {"create_mask": False, "discrete_action": False})


def vd4rl(folder):
    arrays = {"observation": np.zeros((8, 2, 2), np.uint8), "action": padded(ACTIONS, 1)}
    arrays |= {"reward": padded(VECTORS, 1), "discount": np.ones(8), "step_type": [0, 1, 1, 2] * 2}
    return store(folder / "v.hdf5", arrays)


def npz_episodes(folder, **arrays):
    arrays = {"observation": ACTIONS, "action": ACTIONS, "reward": VECTORS, **arrays}
    for n in (0, 1):
        store(folder / f"{n}.npz", {k: padded(x, 1)[4 * n :][:4] for k, x in arrays.items()})
    return folder


def zarr(folder):
    pytest.importorskip("zarr")
    return zarr_store(
        folder / "z.zarr", {"x": ACTIONS, "action": ACTIONS, "reward": VECTORS}, [3, 6]
    )


def minari(folder):
    arrays = {"actions": ACTIONS, "rewards": VECTORS, "terminations": ENDS, "truncations": 0 * ENDS}
    groups = {f"episode_{n}/{k}": x[HALVES[n]] for k, x in arrays.items() for n in (0, 1)}
    groups |= {f"episode_{n}/observations": np.arange(4.0) for n in (0, 1)}
    store(folder / "data/main_data.hdf5", groups)
    box = json.dumps({"type": "Box", "dtype": "float64", "shape": [], "low": 0, "high": 9})
    stated = {"observation_space": box, "action_space": box}
    stated |= {"data_format": "hdf5", "total_episodes": 2}
    (folder / "data/metadata.json").write_text(json.dumps(stated))
    return folder


def lerobot(folder):
    def with_vectors(table):
        table = table.drop_columns(["next.reward", "objectives"])
        return table.append_column("next.reward", pyarrow.array(VECTORS.tolist()))

    rd.save(weighted(), folder / "robot", format="lerobot", fps=10)
    [file] = (folder / "robot/data").rglob("*.parquet")
    lerobot_files.write_table(file, with_vectors(pyarrow.parquet.read_table(file)))
    return folder / "robot"


WRITERS = {
    "dict": lambda _: FLAT,
    "hdf5": lambda folder: store(folder / "flat.hdf5", FLAT),
    "npz": lambda folder: store(folder / "flat.npz", FLAT | {"next_observations": ACTIONS + 1}),
    **{x.__name__: x for x in (robomimic, d3rlpy_0, vd4rl, npz_episodes, zarr, minari, lerobot)},
}


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format(kind, tmp_path):
    path = WRITERS[kind](tmp_path)
    assert_weighted(load(path, reward_weights=WEIGHTS))
    for skips in (False, True):
        with pytest.raises(rd.DataError, match=r"reward_weights=\[1, 1\]") as raised:
            rd.open_dataset(path, skip_damaged=skips)
        assert "damaged" not in str(raised.value)
        with pytest.raises(ValueError, match="has 3 weights, but a reward has 2 values"):
            rd.open_dataset(path, skip_damaged=skips, reward_weights=[1, 1, 1])


@pytest.mark.parametrize("format", ["shards", "d4rl", "minari", "rlds", "lerobot"])
def test_a_copy_needs_no_weights_and_takes_others(format, tmp_path):
    path = tmp_path / ("copy.hdf5" if format == "d4rl" else "copy")
    options = {"fps": 10} if format == "lerobot" else {}
    rd.save(rd.open_dataset(FLAT, reward_weights=WEIGHTS), path, format=format, **options)
    assert_weighted(rd.load(path))
    assert_weighted(load(path, reward_weights=np.array([1, 1])), 11)


def test_a_format_of_ones_own(tmp_path):
    class Pairs(rd.Format):
        name, weights = "pairs", (1, 0)
        recognises = classmethod(lambda cls, path: False)

        def __len__(self):
            return 2

        def episode(self, index):
            steps = ACTIONS[HALVES[index]], VECTORS[HALVES[index]], np.ones(3)
            return rd.Episode(np.arange(4), *steps, reward_weights=self.weights)

    assert_weighted(load(tmp_path, format=Pairs), 1)
    assert_weighted(load(tmp_path, format=Pairs, reward_weights=WEIGHTS))
    Pairs.weights = None
    with pytest.raises(rd.DataError, match=r"rd.Episode is given weights.*reward_weights="):
        rd.load(tmp_path, format=Pairs, skip_damaged=True)


def test_episodes_in_memory():
    assert_weighted(episodes := weighted())
    assert_weighted(episodes.map(lambda x: dataclasses.replace(x, reward_weights=[0, 1])), 10)
    assert dataclasses.replace(episodes[0], reward=[0, 0, 1]).reward.tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="reward_weights="):
        rd.Episodes.from_arrays(ACTIONS, ACTIONS, VECTORS, ACTIONS + 1, ENDS, ENDS)
    with pytest.raises(ValueError, match="there is one already"):
        weighted(extras={"objectives": ACTIONS})


def test_objectives_with_a_row_for_each_observation(tmp_path):
    path = npz_episodes(tmp_path / "npz", reward=ACTIONS, objectives=VECTORS)
    assert_weighted(load(path, reward_weights=WEIGHTS))
    rd.save(rd.open_dataset(path), tmp_path / "shards")
    with pytest.raises(ValueError, match="a row for each step, and not for each observation"):
        rd.open_dataset(tmp_path / "shards", reward_weights=WEIGHTS)


@pytest.mark.parametrize(
    ("changes", "weights", "message"),
    [
        ({"rewards": ACTIONS}, WEIGHTS, "neither the reward nor an extra 'objectives'"),
        ({"infos/objectives/x": ACTIONS}, WEIGHTS, "there is one already.*rename="),
        (
            {"rewards": ACTIONS, "objectives": VECTORS, "objectives_present": ACTIONS < 6},
            WEIGHTS,
            "Some steps lack their 'objectives'",
        ),
        ({"rewards": np.ones((6, 2, 2))}, WEIGHTS, r"'rewards' must be \[N\]"),
        *(({}, x, "a finite number for each") for x in ([0, 0], [1, np.nan], "1,2", 1, [])),
    ],
)
def test_what_is_refused(changes, weights, message):
    with pytest.raises(ValueError, match=message):
        rd.load(FLAT | changes, reward_weights=weights, skip_damaged=True)


@pytest.mark.parametrize("is_cached", [False, True])
def test_selections_pickles_and_streams(is_cached, tmp_path):
    path, cache = store(tmp_path / "flat.npz", FLAT), tmp_path / "cache" if is_cached else None
    dataset = rd.open_dataset(path, reward_weights=WEIGHTS, cache=cache)
    assert_weighted(rd.load(pickle.loads(pickle.dumps(dataset[::-1])))[::-1])
    assert_weighted(rd.load(dataset[:], reward_weights=[1, 1]), 11)
    assert_same_episodes(rd.load(dataset.split(0.5)[1]), rd.load(dataset).split(0.5)[1])
    with pytest.raises(rd.DataError, match="reward_weights="):
        rd.load(path, cache=cache)
    with rd.stream(dataset, 4, extras=["objectives"]) as loader:
        batch, state = next(loader), loader.get_state()
    assert batch.reward.tolist() == (FACTOR * batch.extras["objectives"][:, 0]).tolist()
    other = rd.open_dataset(dataset, reward_weights=[1, 1])
    with rd.stream(other, 4, extras=["objectives"]) as loader, pytest.raises(ValueError):
        loader.set_state(state)


def test_a_graph_gets_the_new_rewards_of_shards(tmp_path):
    pytest.importorskip("tensorflow")
    rd.save(weighted(), tmp_path)
    dataset = rd.open_dataset(tmp_path, reward_weights=[1, 1])
    samples = from_tf(rd.tf_dataset(dataset, 3, epochs=1, shuffle=False))
    assert samples.reward.tolist() == (11 * ACTIONS).tolist()


def test_reweighted_returns_are_not_compared_with_the_environments(tmp_path):
    env = rd.environment(None, "cartpole", "swingup", time_limit=0.05)
    recorded = rd.load(rd.record(env, "random", tmp_path / "recorded", episodes=1))
    pairs = {"objectives": lambda t: np.stack([t.reward, t.discount], 1)}
    rd.save(recorded.relabel(extras=pairs), path := tmp_path / "pairs")
    assert rd.environment_for(path).dataset_mean is not None
    rd.save(dataset := rd.open_dataset(path, reward_weights=WEIGHTS), tmp_path / "copy")
    for source in (dataset, tmp_path / "copy"):
        assert rd.environment_for(source).dataset_mean is None


def test_validation_and_the_command_line(tmp_path, capsys):
    path = str(store(tmp_path / "flat.hdf5", FLAT | {"timeouts": 0 * ENDS}))
    assert "reward_weights=" in rd.validate(path)[0]
    assert not any("reward" in x for x in rd.validate(path, reward_weights=WEIGHTS, time_limit=9))
    assert main(["inspect", path]) == 1
    assert "--reward-weights" in capsys.readouterr().err
    assert main(["convert", path, "--reward-weights", "-2,.5", str(tmp_path / "shards")]) == 0
    assert_weighted(rd.load(tmp_path / "shards"))
    with pytest.raises(SystemExit):
        main(["inspect", path, "--reward-weights", "1;2"])
    assert "write numbers such as" in capsys.readouterr().err
