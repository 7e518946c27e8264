"""Datasets that the minari package wrote."""

import json
import shutil

import fsspec
import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import rwrl_data as rd
from rwrl_data.formats.dataset import reader_of
from tests.support import assert_same_episodes, run_python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OBSERVATION = spaces.Dict(
    arm=spaces.Dict(angle=spaces.Box(-1e6, 1e6, (2, 2))),
    pair=spaces.Tuple([spaces.Discrete(99), spaces.Text(9)]),
    camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


@pytest.fixture(params=["hdf5", "arrow", "parquet"])
def kind(request):
    return request.param


def buffer(steps, terminated, truncated):
    t, last = np.arange(steps + 1), np.arange(steps) == steps - 1
    return EpisodeBuffer(
        seed=steps,
        observations={
            "arm": {"angle": np.ones((2, 2), np.float32) * t[:, None, None].astype(np.float32)},
            "pair": (t, [f"é{n}" for n in t]),
            "camera": np.ones((32, 32, 3), np.uint8) * (40 * t[:, None, None, None]).astype("u1"),
        },
        actions=t[:-1] + 1,
        rewards=list(t[:-1] + 0.25),
        terminations=list(last & terminated),
        truncations=list(last & truncated),
        infos={"height": t / 2, "goal": {"xy": np.stack([t, -t], 1)}},
    )


def write(tmp_path, kind, buffers=None, observation=OBSERVATION, **options):
    minari.create_dataset_from_buffers(
        "toy-v0",
        buffers or [buffer(3, True, True), buffer(5, False, True), buffer(1, False, False)],
        observation_space=observation,
        action_space=spaces.Discrete(99),
        data_format=kind,
        **options,
    )
    return tmp_path / "toy-v0"


@pytest.mark.parametrize("jpeg", [True, False])
def test_spaces_endings_and_round_trip(tmp_path, kind, jpeg):
    episodes = rd.load(write(tmp_path, kind, jpeg_encoding=jpeg))
    assert list(episodes.lengths) == [3, 5, 1]
    assert [e.ending for e in episodes] == ["terminated", "truncated", "unfinished"]
    assert list(episodes.returns()) == [3.75, 11.25, 0.25]
    first = episodes[0]
    assert first.action.tolist() == [1, 2, 3]
    assert first.discount.tolist() == [1, 1, 0]
    assert first.observation["arm"]["angle"][:, 1, 1].tolist() == [0, 1, 2, 3]
    assert first.observation["pair"]["1"].tolist() == ["é0", "é1", "é2", "é3"]
    assert first.observation["camera"].dtype == np.uint8
    np.testing.assert_allclose(first.observation["camera"][:, 9, 9, 0], [0, 40, 80, 120], atol=jpeg)
    assert first.extras["height"].tolist() == [0, 0.5, 1, 1.5]
    assert first.extras["goal"]["xy"][-1].tolist() == [3, -3]
    assert first.info["seed"] == 3
    rd.save(episodes, tmp_path / "shards")
    assert_same_episodes(rd.load(tmp_path / "shards"), episodes)


def test_collected_episodes_equal_minaris_own(tmp_path, kind):
    env = minari.DataCollector(gym.make("CartPole-v1"), data_format=kind)
    for seed in range(3):
        env.reset(seed=seed)
        while not any(env.step(seed % 2)[2:4]):
            pass
    theirs = env.create_dataset("cart-v0")
    for ours, expected in zip(rd.load(tmp_path / "cart-v0/data"), theirs, strict=True):
        np.testing.assert_array_equal(ours.observation, expected.observations)
        np.testing.assert_array_equal(ours.action, expected.actions)
        np.testing.assert_array_equal(ours.reward, expected.rewards)
        assert ours.ending == "terminated"


def test_episode_longer_than_an_arrow_batch(tmp_path):
    t = np.arange(40_001)
    flags = list(t[1:] == 40_000)
    long = EpisodeBuffer(None, None, None, t, t[1:] % 9, list(t[1:] * 1.0), flags, flags)
    [episode] = rd.load(write(tmp_path, "arrow", [long], spaces.Discrete(50_000)))
    np.testing.assert_array_equal(episode.observation, t)


def test_hdf5_file_loads_without_tensorflow(tmp_path):
    code = (
        "import sys, rwrl_data as rd; print(len(rd.load(sys.argv[1])), 'tensorflow' in sys.modules)"
    )
    assert run_python(code, write(tmp_path, "hdf5") / "data/main_data.hdf5") == "3 False"


def test_truncated_file(tmp_path, kind):
    folder = write(tmp_path, kind)
    file = next(folder.rglob(f"*.{kind}"))
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(rd.DataError, match=file.name):
        rd.load(folder)


@pytest.mark.parametrize("key", ["rewards", "actions", "truncations", "observations/arm/angle"])
@pytest.mark.parametrize("shortened", [True, False])
def test_bad_episode_is_named_and_can_be_passed_over(tmp_path, key, shortened):
    folder = write(tmp_path, "hdf5")
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        if shortened:
            file["episode_1"][key].resize(2, axis=0)
        else:
            del file["episode_1"][key]
    with pytest.raises(rd.DataError, match=r"main_data.hdf5, episode 1: .*(rows|missing)"):
        rd.load(folder)
    dataset, faults = reader_of(folder), []
    dataset.request.on_fault = faults.append
    assert (list(dataset.load().lengths), len(faults)) == ([3, 1], 1)


def test_missing_episode_folder(tmp_path):
    folder = write(tmp_path, "arrow")
    shutil.rmtree(folder / "data/2")
    with pytest.raises(rd.DataError, match="episode 2: the episode's folder is missing"):
        rd.load(folder)


def test_no_environment_is_made_for_a_missing_space(tmp_path):
    file = write(tmp_path, "hdf5") / "data/metadata.json"
    stated = json.loads(file.read_text())
    del stated["action_space"]
    file.write_text(json.dumps({**stated, "env_spec": gym.spec("CartPole-v1").to_json()}))
    with pytest.raises(rd.DataError, match="lacks 'action_space'"):
        rd.load(file.parent)


@pytest.mark.parametrize("jpeg", [True, False])
def test_images_whose_encoding_is_not_stated(tmp_path, jpeg):
    file = write(tmp_path, "hdf5", jpeg_encoding=jpeg) / "data/metadata.json"
    expected, stated = rd.load(file.parent), json.loads(file.read_text())
    del stated["jpeg_encoding"]
    file.write_text(json.dumps(stated))
    assert_same_episodes(rd.load(file.parent), expected)


def test_url_is_refused(tmp_path):
    fsspec.filesystem("memory").put(str(write(tmp_path, "hdf5")), "/minari", recursive=True)
    with pytest.raises(ValueError, match="only local files"):
        rd.load("memory://minari")
