"""Vector rewards of a real MO-Gymnasium environment, as Minari and RLDS store them."""

import gymnasium as gym
import minari
import mo_gymnasium
import numpy as np
import pyarrow.parquet
import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

import rwrl_data as rd

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::rwrl_data.DataWarning")

WEIGHTS = [1, -0.5]  # Of the treasure and of the time penalty.


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)


class VectorInInfo(gym.Wrapper):
    """Minari wants the same keys in every info, and `LinearReward` adds none on a reset."""

    def reset(self, **options):
        return self.env.reset(**options)[0], {"vector_reward": np.zeros(2, np.float32)}

    def step(self, action):
        *step, info = self.env.step(action)
        return *step, {"vector_reward": info["vector_reward"]}


def played(env):
    """Each episode's vector rewards, as the environment gave them."""
    env.action_space.seed(0)
    episodes = []
    for seed in range(6):
        env.reset(seed=seed)
        vectors, is_over = [], False
        while not is_over:
            _, reward, terminated, truncated, info = env.step(env.action_space.sample())
            vectors.append(np.copy(info.get("vector_reward", reward)))
            is_over = terminated or truncated
        episodes.append(np.array(vectors))
    return episodes


def collected(folder, kind, is_scalar=False):
    env = mo_gymnasium.make("deep-sea-treasure-v0")
    env = VectorInInfo(mo_gymnasium.wrappers.LinearReward(env, np.ones(2))) if is_scalar else env
    collector = minari.DataCollector(env, data_format=kind, record_infos=is_scalar)
    truth = played(collector)
    collector.create_dataset("treasure-v0")
    return folder / "treasure-v0", truth


def assert_weighted(episodes, truth):
    assert len({len(vectors) for vectors in truth}) > 1
    for episode, vectors in zip(episodes, truth, strict=True):
        np.testing.assert_array_equal(episode.extras["objectives"], vectors)
        np.testing.assert_allclose(episode.reward, vectors @ WEIGHTS, rtol=1e-6)


def test_minaris_hdf5(tmp_path):
    path, truth = collected(tmp_path, "hdf5")
    with pytest.raises(rd.DataError, match=r"reward_weights=\[1, 1\]"):
        rd.load(path, skip_damaged=True)
    assert_weighted(episodes := rd.load(path, reward_weights=WEIGHTS), truth)
    assert rd.validate(path, reward_weights=WEIGHTS) == []
    rd.save(episodes, tmp_path / "copy-v0", format="minari")
    for theirs, ours in zip(minari.load_dataset("copy-v0"), episodes, strict=True):
        np.testing.assert_array_equal(theirs.rewards, ours.reward)


@pytest.mark.parametrize("kind", ["hdf5", "arrow"])
def test_vectors_among_minaris_infos(kind, tmp_path):
    path, truth = collected(tmp_path, kind, is_scalar=True)
    rename = {"infos/vector_reward": "infos/objectives"}
    assert_weighted(rd.load(path, rename=rename, reward_weights=WEIGHTS), truth)


def test_a_column_of_vectors_in_minaris_tables(tmp_path):
    """Minari's own writer fails on vectors there, so they replace the column that it wrote."""
    path, truth = collected(tmp_path, "parquet", is_scalar=True)
    for number, vectors in enumerate(truth):
        [file] = (path / f"data/{number}").glob("*.parquet")
        table = pyarrow.parquet.read_table(file).drop_columns("rewards")
        column = pyarrow.array([*vectors.tolist(), [0, 0]])
        pyarrow.parquet.write_table(table.append_column("rewards", column), file)
    assert_weighted(rd.load(path, reward_weights=WEIGHTS), truth)


@pytest.mark.parametrize("field", ["reward", "objectives"])
def test_rlds(field, tmp_path):
    def steps_of(vectors):
        for t, vector in enumerate([*vectors, np.zeros(2, np.float32)]):
            flags = {"is_first": t == 0, "is_last": t == len(vectors), "is_terminal": False}
            yield {"observation": t, "action": 0, "reward": 0, field: vector, **flags}

    truth = played(mo_gymnasium.make("deep-sea-treasure-v0"))
    step = {"observation": np.int64, "action": np.int64, "reward": np.float32}
    step |= dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_)
    step[field] = tfds.features.Tensor(shape=(2,), dtype=np.float32)
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)})
    identity = tfds.core.DatasetIdentity("sea", tfds.core.Version("1.0.0"), str(tmp_path), "tests")
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=4)
    writer.initialize_splits(["train"])
    writer.add_examples({"train": [{"steps": list(steps_of(vectors))} for vectors in truth]})
    writer.close_all()
    assert_weighted(rd.load(tmp_path, reward_weights=WEIGHTS), truth)
