"""ALOHA, Zarr, ManiSkill, V-D4RL, Atari and DMLab; and folders of formats that aren't read."""

import json
import pickle
import re
import shutil

import h5py
import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from tests import robot_files
from tests.lerobot_files import frames_of
from tests.support import assert_same, assert_same_episodes, counter

pytestmark = pytest.mark.filterwarnings("error::rwrl_data.DataWarning")


def red_frames(count):
    frames = np.zeros((count, 32, 48, 3), np.uint8)
    frames[..., 0] = 100 + 20 * np.arange(count)[:, None, None]
    return frames


def aloha(folder, compress, **storage):
    arrays = [
        {
            "observations/qpos": np.full((n, 14), 0.5 + n),
            "observations/images/top": red_frames(n),
            "action": np.arange(n)[:, None] + np.zeros(14),
            "base_action": np.zeros((n, 2)),
        }
        for n in (3, 1, 5, 4)
    ]
    return robot_files.aloha(folder / "set", arrays, compress, **storage)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_aloha_has_every_action_and_true_colours(compress, compression, tmp_path):
    path = aloha(tmp_path, compress, compression=compression)
    episodes = rd.load(path)
    assert episodes.lengths.tolist() == [3, 1, 5, 4] and episodes.nbytes < 10_000
    assert episodes.info[3]["file"] == "episode_12.hdf5" and list(episodes[0].extras) == [
        "base_action"
    ]
    batch = rd.chunks(episodes[2:3], 1)[:]
    assert batch.action[:, 0, 0].tolist() == [0, 1, 2, 3, 4]
    assert abs(np.int16(batch.observation["images"]["top"]) - red_frames(5)).max() <= 2 * compress
    rd.save(episodes, tmp_path / "shards")
    for other in (
        rd.load(path, images="decoded"),
        rd.load(path / "episode_*", cache=tmp_path / "cache"),
        pickle.loads(pickle.dumps(episodes)),
        rd.load(tmp_path / "shards"),
    ):
        assert_same_episodes(other, episodes)


def test_aloha_at_a_url_and_in_rlds_keeps_its_colours(tmp_path):
    import fsspec

    path = aloha(tmp_path, True)
    fsspec.filesystem("memory").put(str(path), f"/{tmp_path.name}", recursive=True)
    assert_same_episodes(rd.load(f"memory://{tmp_path.name}"), rd.load(path))
    with pytest.warns(rd.DataWarning, match="The last step"):
        rd.save(rd.open_dataset(path), tmp_path / "rlds", format="rlds")
    assert_same_episodes(rd.load(tmp_path / "rlds"), rd.load(path))


def test_a_damaged_aloha_file_or_frame(tmp_path):
    path = aloha(tmp_path, True)
    with h5py.File(path / "episode_8.hdf5", "r+") as file:
        file["observations/images/top"][3, 300:] = 0
    [fault] = rd.validate(path)
    assert re.search("episode_8.hdf5.*step 3", fault)
    (path / "episode_0.hdf5").write_bytes(b"\x89HDF")
    with pytest.raises(rd.DataError, match=r"episode_0.hdf5.*skip_damaged"):
        rd.load(path)
    with pytest.warns(rd.DataWarning, match="Skipped 1"):
        assert len(rd.load(path, skip_damaged=True)) == 3


def test_real_pusht(real_data, tmp_path):
    import zarr

    path = real_data / "zarr/pusht.zarr"
    episodes = rd.load(path)
    assert episodes.lengths.tolist() == [161, 118, 141, 159]
    assert episodes[0].action[0].tolist() == [233, 71]
    batch, truth = rd.chunks(episodes, 1)[:], zarr.open(str(path), mode="r")["data"]
    assert_same(
        {**batch.observation, "action": batch.action[:, 0]}, {x: truth[x][:] for x in truth}
    )
    zipped = shutil.make_archive(str(tmp_path / "pusht.zarr"), "zip", path.parent, path.name)
    assert_same_episodes(rd.load(zipped), episodes)


STEPS = {"state": np.arange(1.0, 10), "action": np.arange(11.0, 20)}


@pytest.mark.parametrize("name", ["a.zarr", "a.zarr.zip", "plain"])
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_of_either_version(name, version, tmp_path):
    path = robot_files.zarr_store(tmp_path / name, STEPS, [4, 4, 9], version=version)
    assert [x.action.tolist() for x in rd.load(path)] == [[11, 12, 13, 14], [15, 16, 17, 18, 19]]


def test_umi_with_jpeg_xl_and_without_actions(tmp_path):
    from imagecodecs import numcodecs

    numcodecs.register_codecs(verbose=False)
    poses = {
        f"robot0_{x}": np.full((5, n), n, "f4") for x, n in [("eef_pos", 3), ("gripper_width", 1)]
    }
    arrays, codec = {"camera0_rgb": frames_of(0, 5), **poses}, numcodecs.Jpegxl(lossless=True)
    path = robot_files.zarr_store(tmp_path / "a.zarr.zip", arrays, [2, 5], 1, compressors=codec)
    with pytest.warns(rd.DataWarning, match="no 'action', so as in UMI"):
        episodes = rd.load(path)
    assert episodes.nbytes < 1000 and episodes[0].action[0].tolist() == [3, 3, 3, 1]
    assert_same(rd.chunks(episodes, 1)[:].observation["camera0_rgb"], frames_of(0, 5))


def test_faults_of_a_zarr_store(tmp_path):
    for number, (ends, message) in enumerate(
        [([4, 12], "episode 1 ends at 12"), ([5, 3], "ascend")]
    ):
        with pytest.raises(rd.DataError, match=message):
            rd.load(robot_files.zarr_store(tmp_path / f"{number}.zarr", STEPS, ends))
    path = robot_files.zarr_store(tmp_path / "a.zarr", STEPS, [9])
    (path / "data/action/1").unlink()
    with pytest.raises(rd.DataWarning, match="'data/action' lacks 1 chunk"):
        rd.load(path)
    assert rd.load(path, allow_missing=True)[0].action[4] == 0
    (path / "data/action/0").write_bytes(b"damaged")
    with pytest.raises(rd.DataError, match=r"a\.zarr"):
        rd.load(path, allow_missing=True)
    described = path / "data/state/.zarray"
    described.write_text(
        json.dumps(json.loads(described.read_text()) | {"filters": [{"id": "pickle"}]})
    )
    with pytest.raises(rd.DataError, match="pickles, which are never loaded"):
        rd.load(path)
    shutil.rmtree(path / "meta")
    shutil.rmtree(path / "data/state")
    with pytest.raises(rd.DataError, match="lacks meta/episode_ends"):
        rd.load(path)


def trajectory(terminated, truncated):
    steps = np.arange(len(terminated) + 1.0)
    flags = {"terminated": terminated, "truncated": truncated, "success": terminated}
    observed = {"obs/agent/qpos": steps, "env_states/actors/cube": -steps}
    return {**observed, "actions": steps[:-1] + 0.5, **{k: np.bool_(x) for k, x in flags.items()}}


def test_maniskill(tmp_path):
    flags = [([0, 1, 0, 1], [0, 1, 1, 1]), ([0, 0], [0, 1]), ([0, 0, 0], [0, 0, 0])]
    arrays = [trajectory(*x) for x in flags]
    episodes = rd.load(robot_files.maniskill(tmp_path / "a.h5", arrays))
    assert episodes.endings.tolist() == ["terminated", "truncated", "unfinished"]
    assert episodes[0].discount.tolist() == [1, 0, 1, 0] and episodes.info[2]["episode_seed"] == 2
    assert episodes[1].extras["env_states"]["actors"]["cube"].tolist() == [0, -1, -2]
    assert episodes.metadata == {"maniskill": {"env_info": {"env_id": "Toy"}}}
    assert rd.load(tmp_path / "a.h5", rename={"success": "rewards"}).returns().tolist() == [2, 0, 0]
    arrays[2]["obs/agent/qpos"] = arrays[2]["env_states/actors/cube"] = np.zeros(6)
    with pytest.raises(rd.DataError, match=r"traj_8: .* has 6 rows"):
        rd.load(robot_files.maniskill(tmp_path / "b.h5", arrays))
    del arrays[0]["obs/agent/qpos"]
    with pytest.raises(rd.DataWarning, match="'env_states' are the observations"):
        rd.load(robot_files.maniskill(tmp_path / "c.h5", arrays[:1]))
    assert list(rd.load(tmp_path / "c.h5", rename={"env_states": "obs"})[0].observation) == [
        "actors"
    ]


def test_vd4rl_terminates_by_its_discount_and_doubts_a_first_reward(tmp_path):
    episodes = [counter(0, 3, discount=[1, 1, 0]), counter(1, 2)]
    episodes = list(rd.Episodes.from_episodes(episodes).replace(observation=lambda x: x["x"]))
    assert_same_episodes(rd.load(robot_files.vd4rl(tmp_path / "a.hdf5", episodes)), episodes)
    with h5py.File(tmp_path / "a.hdf5", "r+") as file:
        file["reward"][4] = 1
    with pytest.raises(rd.DataWarning, match="first row holds a reward"):
        rd.load(tmp_path / "a.hdf5")


@pytest.mark.parametrize(
    ("name", "key", "facts"),
    [("atari/Asterix", "observations", (310, 17)), ("dmlab", "observations_pixels", (181, -14))],
)
def test_real_rl_unplugged_pixels(name, key, facts, real_data):
    import tensorflow as tf

    path = real_data / "rl_unplugged_pixels" / name
    [episode] = rd.load(path)
    assert (len(episode), episode.reward.sum(), episode.ending) == (*facts, "terminated")
    [record] = tf.data.TFRecordDataset(list(map(str, path.iterdir())), "GZIP")
    features = tf.train.Example.FromString(record.numpy()).features.feature
    assert episode.action.tolist() == features["actions"].int64_list.value
    pixels = np.stack([tf.io.decode_png(x) for x in features[key].bytes_list.value])
    if name == "dmlab":
        assert_same(episode.observation["last_action"][1:].argmax(1), episode.action[:-1])
        assert_same(episode.observation["last_reward"][1:], episode.reward[:-1])
    assert_same(
        episode.observation["pixels"] if name == "dmlab" else episode.observation, pixels[..., ::-1]
    )


def test_loose_atari_transitions_are_refused(tmp_path):
    path = robot_files.pixel_records(tmp_path / "a", [{"o_t": [b""], "o_tp1": [b""], "a_t": [1.0]}])
    with pytest.raises(rd.DataError, match=r"Atari transitions.*atari_episodes_ordered"):
        rd.load(path)


@pytest.mark.parametrize(
    ("names", "what"),
    [
        (["shard-000.tar"], "WebDataset"),
        (["metadata.yaml", "run_0.db3"], "ROS bag"),
        (["ep_start_end_ids.npy", "episode_01.npz", "episode_02.npz"], "CALVIN"),
        (["dataset_info.json", "state.json", "data-00000-of-00001.arrow"], "Hugging Face"),
        (["demo_0.pkl"], "pickled"),
    ],
)
def test_a_foreign_folder_is_refused_by_name(names, what, tmp_path):
    for name in names:
        with open(tmp_path / name, "wb") as file:
            np.savez(file, rgb_static=[0])
    with pytest.raises(rd.DataError, match=rf"{what}.*rd\.save"):
        rd.load(tmp_path)


def test_each_dataset_that_an_error_suggests_opens(tmp_path):
    aloha(tmp_path, True)
    robot_files.zarr_store(tmp_path / "a.zarr", STEPS, [9])
    robot_files.zarr_store(tmp_path / "b.zarr.zip", STEPS, [9])
    with pytest.raises(FileNotFoundError) as error:
        rd.load(tmp_path)
    suggested = str(error.value).partition("below it: ")[2].removesuffix(".").split(", ")
    assert [rd.open_dataset(x).format for x in suggested] == ["zarr", "zarr", "aloha"]


def test_renaming_a_robomimic_camera_renames_its_next_observations(real_data):
    path = real_data / "robomimic/lift_low_dim.hdf5"
    renamed = rd.load(path, rename={"obs/object": "obs/things"})
    assert_same(renamed[1].observation["things"], rd.load(path)[1].observation["object"])
    assert "object" not in rd.load(path, rename={"obs/object": "infos/object"})[0].observation


def test_rlds_in_array_records_and_tfrecords(tmp_path, capsys):
    episode = counter(0, 2, extras={"language_instruction": np.array(["lift it"] * 2)})
    rd.save([episode] * 3, tmp_path, format="rlds")
    info = json.loads((tmp_path / "dataset_info.json").read_text()) | {"fileFormat": "array_record"}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    with pytest.raises(rd.DataError, match="as_data_source"):
        rd.load(tmp_path)
    info["alternativeFileFormats"] = ["tfrecord"]
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    assert main(["inspect", str(tmp_path)]) == 0
    assert re.search(
        r"splits +train \(3\).*task +lift it \(3 episodes\)", capsys.readouterr().out, re.S
    )


def test_a_zarr_chunk_that_is_gone_is_no_black_frame(tmp_path):
    arrays = {"camera": frames_of(0, 9), **STEPS}
    view = rd.chunks(rd.load(robot_files.zarr_store(tmp_path / "a.zarr", arrays, [4, 9], 1)), 1)
    (tmp_path / "a.zarr/data/camera/6.0.0.0").unlink()
    assert_same(view[5].observation["camera"], arrays["camera"][5])
    with pytest.raises(rd.DataError, match=r"step 2: .*6\.0\.0\.0 has changed"):
        view[6]
