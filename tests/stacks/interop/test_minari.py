"""Datasets that the minari package wrote, and ours as it reads them."""

import dataclasses
import io
import json
import shutil
import warnings

import fsspec
import gymnasium as gym
import h5py
import minari
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import rwrl_data as rd
from tests.support import assert_same, assert_same_episodes, counter, random_episodes, run_python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::rwrl_data.DataWarning")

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


def test_collected_infos_that_are_int_at_a_reset_and_float_later(tmp_path, kind):
    env = gym.make("FrozenLake-v1", max_episode_steps=4)
    collector = minari.DataCollector(env, data_format=kind, record_infos=True)
    for seed in range(3):
        collector.reset(seed=seed)
        while not any(collector.step(1)[2:4]):
            pass
    collector.create_dataset("lake-v0")
    for episode in rd.load(tmp_path / "lake-v0"):
        np.testing.assert_allclose(episode.extras["prob"], [1] + [1 / 3] * len(episode))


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
    assert len(rd.validate(folder)) == 1
    with pytest.warns(rd.DataWarning, match="Skipped 1 damaged record"):
        assert rd.load(folder, skip_damaged=True).lengths.tolist() == [3, 1]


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


def test_url(tmp_path, kind):
    fsspec.filesystem("memory").put(str(write(tmp_path, kind)), f"/{kind}", recursive=True)
    assert_same_episodes(rd.load(f"memory://{kind}"), rd.load(tmp_path / "toy-v0"))


def with_infos(tmp_path, kind, *infos, **changes):
    """An episode of two steps for each."""
    episode = dataclasses.replace(buffer(2, False, True), **changes)
    return write(tmp_path, kind, [dataclasses.replace(episode, infos=x) for x in infos])


def test_infos_are_widened_and_masked(tmp_path, kind):
    folder = with_infos(
        tmp_path,
        kind,
        {"cost": [0, 1, 2]},
        {"cost": [0.5, 1.5, 2.5], "goal": {"xy": np.ones((3, 2), np.int8), "name": list("abc")}},
        None,
    )
    dataset = rd.open_dataset(folder)
    episodes = rd.load(dataset)
    costs = np.stack([episode.extras["cost"] for episode in episodes])
    assert_same(costs, np.array([[0, 1, 2], [0.5, 1.5, 2.5], [0, 0, 0]]))
    assert [x.extras["cost_present"].tolist() for x in episodes] == [[True] * 3] * 2 + [[False] * 3]
    assert [x.extras["goal"]["xy_present"].all() for x in episodes] == [False, True, False]
    assert episodes[0].extras["goal"]["name"].tolist() == ["", "", ""]
    assert_same_episodes([dataset[2]], [episodes[2]])
    assert rd.validate(folder) == []
    rd.save(dataset, tmp_path / "shards")
    assert_same_episodes(rd.load(tmp_path / "shards"), episodes)


def test_an_info_that_is_none_in_some_steps(tmp_path):
    [episode] = rd.load(with_infos(tmp_path, "parquet", {"a": [None, 2, 3], "b": [None] * 3}))
    assert_same(episode.extras, {"a": np.array([0, 2, 3]), "a_present": np.arange(3) > 0})


def test_infos_of_unlike_kinds_go_to_the_episode(tmp_path, kind):
    first = {"shape": np.ones((3, 2)), "kind": [1, 2, 3], "level": [1, 2, 3]}
    second = {"shape": np.ones((3, 4)), "kind": list("abc"), "level": {"a": [1, 2, 3]}}
    with pytest.warns(rd.DataWarning, match="is put in each episode's info") as caught:
        episodes = rd.load(with_infos(tmp_path, kind, first, second))
    assert len([x for x in caught if x.category is rd.DataWarning]) == 3
    assert [x["shape"].shape for x in episodes.info] == [(3, 2), (3, 4)]
    assert episodes[1].extras["level"]["a"].tolist() == [1, 2, 3]


def test_observations_are_widened_too(tmp_path):
    flags = [False, True]
    episodes = [
        EpisodeBuffer(None, None, None, values, np.arange(2), [0, 0], flags, flags)
        for values in (np.arange(3), np.arange(3) / 2)
    ]
    found = rd.load(write(tmp_path, "hdf5", episodes, spaces.Box(0, 9, ())))
    assert [x.observation.tolist() for x in found] == [[0, 1, 2], [0, 0.5, 1]]


def test_a_seed_of_none(tmp_path):
    folder = write(tmp_path, "hdf5")
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        file["episode_0"].attrs["seed"] = "None"
        file["episode_1"].attrs["seed"] = str(2**70)
    assert [info["seed"] for info in rd.load(folder).info] == [None, 2**70, 1]


def test_infos_about_endings(tmp_path, kind):
    agreeing = {"TimeLimit.truncated": [False, False, True], "discount": [1, 1, 1]}
    folder = with_infos(tmp_path, kind, agreeing, {**agreeing, "discount": [1, 0.5, 0.25]})
    with pytest.warns(rd.DataWarning, match="'infos/discount' looks as if .* rename="):
        assert rd.load(folder)[1].discount.tolist() == [1, 1]
    assert rd.load(folder, rename={"infos/discount": "discount"})[1].discount.tolist() == [
        0.5,
        0.25,
    ]
    plain = rd.load(folder, rename={"infos/discount": "infos/discount_info"})
    assert "discount_info" in plain[1].extras


def test_a_truncation_inside_an_episode(tmp_path):
    folder = with_infos(tmp_path, "hdf5", None, truncations=[True, False])
    with pytest.warns(rd.DataWarning, match="'truncations' is set inside an episode"):
        rd.load(folder)
    assert rd.validate(folder)[-1].endswith("inside the episode, at step 0.")


def test_a_cache_sees_an_episodes_new_metadata(tmp_path, kind):
    folder, cache = write(tmp_path, kind), tmp_path / "cache"
    rd.load(folder, cache=cache)
    minari.load_dataset("toy-v0").storage.update_episode_metadata([{"grade": 7}], [1])
    assert rd.load(folder, cache=cache).info[1]["grade"] == 7


def test_a_git_lfs_pointer(tmp_path, kind):
    folder = write(tmp_path, kind)
    next(folder.rglob(f"*.{kind}")).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(rd.DataError, match="git lfs pull"):
        rd.load(folder)


@pytest.mark.parametrize("kind", ["arrow", "parquet"])
@pytest.mark.parametrize("claim", ["nulls", "zeros", "text"])
def test_small_tables_that_inflate_past_the_limit(tmp_path, monkeypatch, kind, claim):
    folder = write(tmp_path, kind)
    values = {"nulls": pa.nulls(10**6), "zeros": [[0] * 10**6], "text": ["x" * 10**4] * 400}[claim]
    table, file = pa.table({"infos": values}), next(folder.rglob(f"*.{kind}"))
    if kind == "parquet":
        pa.parquet.write_table(table, file, compression="zstd")
    else:
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with pa.ipc.new_file(file, table.schema, options=options) as writer:
            writer.write(table)
    assert file.stat().st_size < 50_000
    monkeypatch.setenv("RWRL_DATA_MAX_RECORD_BYTES", "500000")
    with pytest.raises(rd.DataError, match=f"{file.name}.*RWRL_DATA_MAX_RECORD_BYTES"):
        rd.load(folder, skip_damaged=True)


def as_ours(nest):
    """Minari gives text as lists or as bytes."""
    if isinstance(nest, dict):
        return {key: as_ours(value) for key, value in nest.items()}
    if np.asarray(nest).dtype.kind not in "OSU":
        return nest
    items = [x.decode() if isinstance(x, bytes) else x for x in np.array(nest, object).flat]
    return np.array(items, object).reshape(np.shape(nest))


def test_minari_loads_what_we_write(tmp_path):
    t = np.arange(4)
    observation = {
        "arm": {"angle": t[:, None] / [3, 7], "is_open": t > 1, "gear": t},
        "camera": np.random.default_rng(0).integers(0, 256, (4, 32, 40, 3), np.uint8),
        "words": np.array(["go", "", "größer", "a\0b"], object),
    }
    extras = {"cost": t[:3] / 2, "state": {"name": observation["words"]}}
    episodes = [
        rd.Episode(observation, t[:3], [1, 2, 4], x, extras=extras, info={"seed": 5, "by": "me"})
        for x in ([1, 1, 0], [1, 0.5, 1])
    ]
    with pytest.warns(rd.DataWarning, match="'infos/discount'"):
        rd.save(episodes, tmp_path / "lab/arm/toy-v3", format="minari")
    assert list(minari.list_local_datasets()) == ["lab/arm/toy-v3"]
    theirs = minari.load_dataset("lab/arm/toy-v3")
    assert (theirs.spec.namespace, theirs.total_episodes, theirs.total_steps) == ("lab/arm", 2, 6)
    for found, saved in zip(theirs, episodes, strict=True):
        assert_same(as_ours(found.observations), observation)
        assert_same((found.actions, found.rewards), (saved.action, saved.reward))
        assert_same(as_ours(found.infos), {**extras, "discount": saved.discount})
        assert found.terminations.tolist() == [False, False, saved.ending == "terminated"]
        assert found.truncations.tolist() == [False, False, saved.ending == "truncated"]
    assert theirs.observation_space["words"].contains("größer")
    assert theirs.observation_space["camera"].contains(observation["camera"][0])
    [stated] = theirs.storage.get_episode_metadata([1])
    assert (stated["id"], stated["seed"], stated["by"]) == (1, 5, "me")


@pytest.mark.parametrize("seed", range(1, 24, 2))
def test_minari_reads_any_nesting_and_dtype(tmp_path, seed):
    episodes = random_episodes(seed, text=False)
    with warnings.catch_warnings(action="ignore"):
        rd.save(episodes, tmp_path / "any name", format="minari")
    theirs = minari.MinariDataset(tmp_path / "any name/data")
    assert theirs.spec.dataset_id == "any_name-v0"
    for found, saved in zip(theirs, episodes, strict=True):
        assert_same((found.observations, found.actions), (saved.observation, saved.action))
        assert_same({key: found.infos[key] for key in saved.extras}, saved.extras)


def test_a_dataset_of_minaris_is_replaced_and_can_grow(tmp_path, kind):
    folder = write(tmp_path, kind)
    episodes = rd.load(folder)
    rd.save(rd.open_dataset(folder), tmp_path / "copy-v0", format="minari")
    assert_same_episodes(rd.load(tmp_path / "copy-v0"), episodes)
    rd.save([counter(0, 2)], folder, format="minari", overwrite=True)
    assert sorted(x.name for x in (folder / "data").iterdir()) == [
        "main_data.hdf5",
        "metadata.json",
    ]
    more, flags = counter(1, 2), [False, True]
    fields = more.observation, more.action, list(more.reward), [False, False], flags
    minari.load_dataset("toy-v0").update_dataset_from_buffer(
        [EpisodeBuffer(None, None, None, *fields)]
    )
    assert rd.load(folder).returns().tolist() == [1.5, 20_001.5]


def test_a_grid_that_minari_0_5_3_stored_as_jpeg_is_warned_of(tmp_path):
    grids = np.random.default_rng(0).integers(11, size=(3, 7, 7, 3), dtype=np.uint8)
    own = dataclasses.replace(buffer(2, True, False), observations=grids)
    folder = write(tmp_path, "hdf5", [own], spaces.Box(0, 255, (7, 7, 3), np.uint8))
    assert_same(rd.load(folder)[0].observation, grids)
    with h5py.File(folder / "data/main_data.hdf5", "r+") as file:
        del file["episode_0/observations"]
        jpegs = file.create_dataset("episode_0/observations", (3,), h5py.vlen_dtype(np.uint8))
        for row, grid in enumerate(grids):
            PIL.Image.fromarray(grid).save(content := io.BytesIO(), format="JPEG")
            jpegs[row] = np.frombuffer(content.getvalue(), np.uint8)
    with pytest.warns(rd.DataWarning, match="values are damaged"):
        rd.load(folder)


@pytest.mark.parametrize(("side", "version"), [(7, "0.5.3"), (32, "0.5.4")])
def test_ours_states_the_oldest_version_that_can_read_it(tmp_path, side, version):
    pixels = np.random.default_rng(0).integers(256, size=(2, side, side, 3), dtype=np.uint8)
    rd.save([rd.Episode(pixels, [0], [0], [1])], tmp_path / "toy-v0", format="minari")
    dataset = minari.load_dataset("toy-v0")
    assert dataset.minari_version == version
    assert_same(dataset[0].observations, pixels)
