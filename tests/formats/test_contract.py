"""What every format must do. A new one needs a line in WRITERS."""

import concurrent.futures
import pickle
import shutil

import h5py
import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from rwrl_data.datasets.registry import FORMATS
from tests import lerobot_files, robot_files
from tests.support import assert_same, assert_same_episodes, join, write_with_tf

LENGTHS = (5, 2, 9, 4)
pytestmark = pytest.mark.filterwarnings("error::rwrl_data.DataWarning")


def episodes(offset):
    """Observation t of episode e is offset + 100·e + t; action t is that + 0.5, reward t + 0.25."""
    starts = (offset + 100 * e + np.arange(n + 1, dtype=np.float32) for e, n in enumerate(LENGTHS))
    return [
        rd.Episode(x[:, None], x[:-1, None] + 0.5, x[:-1] + 0.25, np.ones(len(x) - 1))
        for x in starts
    ]


def by_save(format, name):
    def write(folder, episodes):
        rd.save(episodes, folder / name, format=format)
        return folder / name

    return write


def padded(values, before):
    return np.concatenate([values[:1] * 0, values] if before else [values, values[:1] * 0])


def last_only(rows):
    return np.arange(rows) == rows - 1


def rl_unplugged(folder, episodes):
    import tensorflow as tf

    records = [
        {
            "observation/x": x.observation,
            "action": padded(x.action, before=False),
            "reward": np.r_[np.nan, x.reward],
            "discount": np.r_[np.nan, x.discount],
            "step_type": np.r_[0, np.ones(len(x) - 1), 2],
        }
        for x in episodes
    ]
    write_with_tf(folder / "data", records[:2], records[2:], options=tf.io.TFRecordOptions("GZIP"))
    return folder / "data"


def d3rlpy(folder, episodes):
    with h5py.File(folder / "data.h5", "w") as file:
        file["observations"] = np.concatenate([x.observation for x in episodes])
        file["actions"] = np.concatenate([padded(x.action, before=False) for x in episodes])
        file["rewards"] = np.concatenate([padded(x.reward, before=True) for x in episodes])
        file["episode_terminals"] = np.concatenate([last_only(len(x) + 1) for x in episodes])
        file["terminals"] = np.zeros(len(file["rewards"]))
        file["discrete_action"] = file["create_mask"] = False
    return folder / "data.h5"


def ogbench(folder, episodes):
    finals = np.concatenate([last_only(len(x) + 1) for x in episodes])
    np.savez(
        folder / "data.npz",
        observations=np.concatenate([x.observation for x in episodes]),
        actions=np.concatenate([padded(x.action, before=False) for x in episodes]),
        rewards=np.concatenate([padded(x.reward, before=False) for x in episodes]),
        terminals=finals | np.roll(finals, -1),
        valids=~finals,
        masks=np.ones(len(finals)),
    )
    return folder / "data.npz"


def robomimic(folder, episodes):
    with h5py.File(folder / "data.hdf5", "w") as file:
        for number, x in enumerate(episodes):
            demo = file.create_group(f"data/demo_{number * 4}")
            demo["obs/x"], demo["next_obs/x"] = x.observation[:-1], x.observation[1:]
            demo["actions"], demo["rewards"], demo["dones"] = x.action, x.reward, np.zeros(len(x))
    return folder / "data.hdf5"


def libero(folder, episodes):
    with h5py.File(folder / "data.hdf5", "w") as file:
        for number, x in enumerate(episodes):
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/x"], demo["dones"] = x.observation, np.zeros(len(x) + 1)
            demo["actions"], demo["rewards"] = (padded(y, True) for y in (x.action, x.reward))
    return rd.open_dataset(folder / "data.hdf5", format="libero")


def lerobot(folder, episodes):
    """It has no final observations, so each is one more step, which is no transition."""

    def columns(number, _):
        x = episodes[number]
        action, reward = (padded(y, before=False) for y in (x.action, x.reward))
        return {"observation.x": list(x.observation), "action": list(action), "next.reward": reward}

    lengths = [len(x) + 1 for x in episodes]
    return lerobot_files.write(folder / "data", lengths=lengths, columns=columns, cameras=())


def steps_of(episode):
    """For formats without final observations: each is one more step, which is no transition."""
    action, reward = (padded(x, before=False) for x in (episode.action, episode.reward))
    return {"x": episode.observation, "action": action, "reward": reward}


def aloha(folder, episodes):
    names = {"x": "observations/qpos"}
    arrays = [{names.get(k, k): x for k, x in steps_of(y).items()} for y in episodes]
    return robot_files.aloha(folder / "data", arrays)


def zarr(folder, episodes):
    arrays = join([steps_of(x) for x in episodes])
    ends = np.cumsum([len(x) + 1 for x in episodes])
    return robot_files.zarr_store(folder / "data.zarr", arrays, ends)


def maniskill(folder, episodes):
    arrays = [
        {
            "obs": x.observation,
            "actions": x.action,
            "rewards": x.reward,
            "truncated": last_only(len(x)),
        }
        for x in episodes
    ]
    return robot_files.maniskill(folder / "data.h5", arrays)


def vd4rl(folder, episodes):
    (folder / "data").mkdir()
    for number in (0, 2):
        robot_files.vd4rl(folder / f"data/shard_{number}.hdf5", episodes[number : number + 2])
    return folder / "data"


def pictures_of(episode):
    """The observation is in the first four pixels."""
    values = np.zeros((len(episode) + 1, 4, 8, 3), np.uint8)
    values[:, :, 0] = episode.observation.view(np.uint8)[..., None]
    return values


def rl_unplugged_atari(folder, episodes):
    records = [
        {
            "observations": [lerobot_files.picture(y[..., 0], "PNG") for y in pictures_of(x)],
            "actions": steps_of(x)["action"],
            "clipped_rewards": steps_of(x)["reward"],
            "discounts": np.ones(len(x) + 1),
        }
        for x in episodes
    ]
    return robot_files.pixel_records(folder / "data", records)


def rl_unplugged_dmlab(folder, episodes):
    records = [
        {
            "observations_pixels": [lerobot_files.picture(y, "PNG") for y in pictures_of(x)],
            **dict.fromkeys(
                ["observations_action", "observations_reward", "discounts"], np.ones(len(x) + 1)
            ),
            "actions": steps_of(x)["action"],
            "rewards": steps_of(x)["reward"],
        }
        for x in episodes
    ]
    return robot_files.pixel_records(folder / "data", records, gzipped=False)


def by_plugin(folder, episodes):
    (folder / "data").mkdir()
    (folder / "data/walks.txt").write_text(str(len(episodes)))
    for number, x in enumerate(episodes):
        np.save(folder / f"data/{number}.npy", x.observation)
    return rd.open_dataset(folder / "data", format=Walks)


class Walks(rd.Format):
    name = "plugin"

    @classmethod
    def recognises(cls, path):
        return (path / "walks.txt").exists()

    def __len__(self):
        return int((self.path / "walks.txt").read_text())

    def episode(self, index):
        x = np.load(self.path / f"{index}.npy")
        return rd.Episode(x, x[:-1] + 0.5, x[:-1] + 0.25, np.ones(len(x) - 1))


def npz_episodes(folder, episodes):
    (folder / "data").mkdir()
    for number, x in enumerate(episodes):
        np.savez_compressed(
            folder / f"data/episode_{number * 4}.npz",
            observation=x.observation,
            action=padded(x.action, before=True),
            reward=padded(x.reward, before=True),
            discount=np.ones(len(x) + 1),
        )
    return folder / "data"


WRITERS = {
    "shards": by_save("shards", "data"),
    "d4rl": by_save("d4rl", "data.hdf5"),
    "minari": by_save("minari", "data-v0"),
    "rlds": by_save("rlds", "data"),
    **{x.__name__: x for x in (rl_unplugged, d3rlpy, ogbench, robomimic, npz_episodes, lerobot)},
    **{x.__name__: x for x in (zarr, maniskill, vd4rl, rl_unplugged_atari, rl_unplugged_dmlab)},
    "aloha": aloha,
    # These must be named, so they give a `Dataset` in place of a path.
    "libero": libero,
    "plugin": by_plugin,
}


@pytest.fixture(params=[*(kind.name for kind in FORMATS), "plugin"])
def format(request):
    return request.param


@pytest.fixture
def write(format, tmp_path):
    def write(offset):
        shutil.rmtree(tmp_path / "set", ignore_errors=True)
        (tmp_path / "set").mkdir()
        return WRITERS[format](tmp_path / "set", episodes(offset))

    return write


def assert_true_transitions(batch, offset=0):
    expected = rd.transitions(rd.Episodes.from_episodes(episodes(offset)))[:]
    order = np.argsort(batch.reward)
    if (width := batch.observation.shape[1]) > 1:  # See `pictures_of`. Pixels come last.
        start, stride = (0, 8) if width == 32 else (2, 24)
        seen, following = (
            np.ascontiguousarray(batch[n][:, start::stride], "u1").view("f4") for n in (0, 4)
        )
        batch = batch._replace(
            observation=seen, action=batch.action[:, None], next_observation=following
        )
    assert_same(tuple(np.asarray(field)[order] for field in batch[:5]), expected[:5])


def test_it_is_recognised_and_read_rightly_without_a_warning(format, write, capsys):
    path = write(0)
    for dataset in (
        rd.open_dataset(path),
        rd.open_dataset(path, format=Walks if format == "plugin" else format),
    ):
        loaded = rd.load(dataset)
        assert (dataset.format, len(dataset), dataset.spec) == (format, 4, loaded.spec)
        assert loaded.transition_counts.tolist() == list(LENGTHS)
        assert set(loaded.endings) == {"truncated"}
        assert_true_transitions(rd.transitions(loaded, flat=True)[:])
    assert rd.validate(path) == dataset.warnings == []
    if not isinstance(path, rd.Dataset):
        assert main(["inspect", str(path)]) == 0
        assert "\ncut  " in capsys.readouterr().out


def test_every_way_gives_the_same_episodes(write, tmp_path):
    dataset = rd.open_dataset(write(0))
    loaded = rd.load(dataset)
    assert_same_episodes(dataset, loaded)
    assert_same_episodes(pickle.loads(pickle.dumps(dataset)), loaded)
    numbers = [3, 0, -2, 1] * 5
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert_same_episodes(pool.map(dataset.__getitem__, numbers), [loaded[n] for n in numbers])
    with pytest.raises(IndexError):
        dataset[4]
    rd.save(dataset, tmp_path / "copy")
    assert_same_episodes(rd.load(tmp_path / "copy"), loaded)


def test_it_streams_and_resumes(write):
    path = write(0)
    first, second = (rd.stream(path, 3, flat=True, epochs=1, memory="20kB") for _ in "12")
    seen = [next(first), next(first)]
    second.set_state(first.get_state())
    assert_true_transitions(join([*seen, *second]))


def test_tf_data_reads_it(write):
    batches = rd.tf_dataset(rd.open_dataset(write(0)), 7, flat=True, epochs=1)
    assert_true_transitions(join([sample.data for sample in batches.as_numpy_iterator()]))


def test_its_cache_is_never_stale(format, write, tmp_path):
    for offset in (0, 1000):
        path = write(offset)
        for _ in range(2):
            cached = rd.open_dataset(path, cache=tmp_path / "cache")
            assert cached.format == format and cached.metadata == rd.load(path).metadata
            assert_same_episodes(rd.load(cached), rd.load(path))
            assert_true_transitions(rd.transitions(rd.load(cached), flat=True)[:], offset)


@pytest.mark.parametrize("way", [rd.load, list, lambda x: [x[3]], pickle.dumps])
def test_it_never_gives_episodes_of_a_set_that_took_its_place(write, way):
    dataset = rd.open_dataset(write(0))
    assert dataset[0].reward[0] == 0.25
    write(1000)
    try:
        found = way(dataset)
        found = pickle.loads(found) if isinstance(found, bytes) else found
        assert max(episode.reward[0] for episode in found) == 300.25
    except rd.DataError as error:
        assert "has changed since" in str(error)


def test_a_selection_has_those_episodes(write):
    dataset = rd.open_dataset(write(0))
    for key in (slice(1, 3), [3, 0, 3, 1], np.array([True, False, False, True])):
        assert_same_episodes(rd.load(dataset[key]), rd.load(dataset)[key])
