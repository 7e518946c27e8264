"""RLDS folders that TensorFlow Datasets wrote, and ours as it reads them."""

import json
import sys
import warnings

import fsspec
import h5py
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils
from tensorflow_datasets.d4rl import dataset_utils as d4rl_builder
from tensorflow_datasets.rl_unplugged import atari_utils
from tensorflow_datasets.rl_unplugged.rlu_rwrl import rlu_rwrl
from tensorflow_datasets.robomimic import dataset_utils as robomimic_builder

import rwrl_data as rd
from tests.support import assert_same, assert_same_episodes, random_episodes, run_python

pytestmark = pytest.mark.filterwarnings("error::rwrl_data.DataWarning")

F = tfds.features
FLAGS = dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_)
FEATURES = F.FeaturesDict(
    {
        "steps": F.Dataset(
            {
                "observation": {
                    "camera": F.Image(shape=(4, 6, 3)),
                    "depth": F.Image(shape=(4, 6, 1), dtype=np.uint16),
                    "range": F.Image(shape=(4, 6, 1), dtype=np.float32),
                    "exact": F.Tensor(shape=(2,), dtype=np.float64, encoding="zlib"),
                    "words": F.Text(),
                },
                "action": {"arm": F.Tensor(shape=(2,), dtype=np.int32)},
                "reward": np.float32,
                "discount": np.float32,
                "note": np.int64,
                **FLAGS,
            }
        ),
        "about": {"robot": F.Text(), "number": np.int64, "tags": F.Sequence(F.Text())},
    }
)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)


def episode(rows, *, first=True, last=True, terminal=False, final_reward=0):
    steps = [
        {
            "observation": {
                "camera": np.full((4, 6, 3), t, np.uint8),
                "depth": np.full((4, 6, 1), 1000 * t, np.uint16),
                "range": np.full((4, 6, 1), t / 4, np.float32),
                "exact": np.array([t + 0.1, 0]),
                "words": f"é{t}\0",
            },
            "action": {"arm": np.array([t, -t], np.int32)},
            "reward": final_reward if t == rows - 1 else t + 1,
            "discount": 0.5,
            "note": t,
            "is_first": first and t == 0,
            "is_last": last and t == rows - 1,
            "is_terminal": terminal and t == rows - 1,
        }
        for t in range(rows)
    ]
    return {"steps": steps, "about": {"robot": "arm", "number": rows, "tags": ["a", "b"]}}


def write(root, splits, features=FEATURES, name="toy"):
    """One episode a shard."""
    folder = root / name / "1.0.0"
    folder.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(folder), "tests")
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=1)
    writer.initialize_splits(list(splits))
    writer.add_examples(splits)
    writer.close_all()
    return folder


def shard(folder, number):
    return sorted(folder.glob("*.tfrecord*"))[number]


def assert_survives_saving(episodes, tmp_path):
    rd.save(episodes, tmp_path / "shards")
    assert_same_episodes(rd.load(tmp_path / "shards"), episodes)


@pytest.mark.parametrize("path", ["rlds/bridge", "rlds/bridge/1.0.0"])
def test_real_folder(real_data, tmp_path, path):
    episodes = rd.load(real_data / path)
    [only] = episodes
    assert (len(only), only.ending, only.extras) == (2, "terminated", {})
    assert only.observation["image"].shape == (3, 480, 640, 3)
    assert isinstance(only.observation["natural_language_instruction"][0], str)
    assert only.action["world_vector"].shape == (2, 3)
    assert_survives_saving(episodes, tmp_path)


def test_no_tensorflow_device_is_started(tmp_path):
    # TensorFlow refuses to hide devices once it has started them. It is loaded for a rare feature.
    boxes = [F.BBox(0.0, 0.0, 1.0, 1.0)] * 2
    folder = write_columns(tmp_path, plain(2, box=boxes), box=F.BBoxFeature())
    code = """import sys, rwrl_data as rd
episodes = rd.load(sys.argv[1])
import tensorflow as tf
tf.config.set_visible_devices([], "CPU")
print(len(episodes))"""
    assert run_python(code, folder) == "1"


def test_rwrl_as_its_builder_converts_it(real_rwrl, tmp_path):
    [record] = tf.data.TFRecordDataset([str(file) for file in real_rwrl.glob("*.tfrecord*")])
    stored = rlu_rwrl.tf_example_to_feature_description(record)
    converted = tfds.as_numpy(rlu_rwrl.RluRwrl.tf_example_to_step_ds(None, record, stored))
    step = rlu_rwrl.tf_feature_to_tfds_feature(rlu_rwrl.tree_deflatten_with_delimiter(stored))
    del step["step_type"]
    features = F.FeaturesDict({"steps": F.Dataset({**step, **FLAGS}), "episode_return": np.float32})
    assert converted["steps"]["is_terminal"][-1]
    episodes = rd.load(write(tmp_path, {"train": [converted]}, features, "rlu_rwrl"))
    [found], [expected] = episodes, rd.load(real_rwrl, allow_missing=True)
    assert (len(found), found.ending) == (1000, "truncated")
    for name in ("observation", "action", "reward", "discount"):
        assert_same(getattr(found, name), getattr(expected, name))
    assert_survives_saving(episodes, tmp_path)


def test_alignment_and_fields(tmp_path):
    written = [episode(4, terminal=True, final_reward=7), episode(3)]
    folder = write(tmp_path, {"train": [*written, episode(2, first=False, last=False)]})
    with pytest.warns(rd.DataWarning, match="final_reward"):
        episodes = rd.load(folder)
    assert list(episodes.lengths) == [3, 2, 1]
    assert list(episodes.returns()) == [6, 3, 1]
    assert [e.ending for e in episodes] == ["terminated", "truncated", "unfinished"]
    assert [e.first_step for e in episodes] == [0, 0, 1]
    assert [e.info.get("final_reward") for e in episodes] == [7, None, None]
    first = episodes[0]
    assert first.discount.tolist() == [0.5, 0.5, 0]
    assert first.action["arm"][:, 1].tolist() == [0, -1, -2]
    assert_same(first.extras, {"note": np.arange(4)})
    assert (first.info["about"]["robot"], first.info["about"]["number"]) == ("arm", 4)
    assert list(first.info["about"]["tags"]) == ["a", "b"]
    for key, leaf in first.observation.items():
        expected = [step["observation"][key] for step in written[0]["steps"]]
        assert_same(leaf, np.array(expected, object if key == "words" else None))
    assert_survives_saving(episodes, tmp_path)


def test_splits(tmp_path):
    folder = write(tmp_path, {"test": [episode(2)], "train": [episode(3)]})
    assert list(rd.load(folder).lengths) == [2]
    assert list(rd.load(folder, split="test").lengths) == [1]
    assert list(rd.load(shard(folder, 0)).lengths) == [1]
    with pytest.raises(ValueError, match="Valid: test, train"):
        rd.load(folder, split="val")
    with pytest.raises(rd.DataError, match="several splits: a, b"):
        rd.load(write(tmp_path, {"a": [episode(2)], "b": [episode(2)]}, name="other"))
    assert len(rd.load(write(tmp_path, {"val": [episode(2)]}, name="single"))) == 1


def test_missing_shard(tmp_path):
    folder = write(tmp_path, {"train": [episode(2), episode(3)]})
    shard(folder, 0).unlink()
    with pytest.raises(rd.DataError, match="lacks 1 of its 2 shards"):
        rd.load(folder)
    assert list(rd.load(folder, allow_missing=True).lengths) == [2]


@pytest.mark.parametrize(("size", "cause"), [(99, "cut short"), (0, "holds 0 episodes")])
def test_truncated_shard_is_named_and_can_be_passed_over(tmp_path, size, cause):
    folder = write(tmp_path, {"train": [episode(2), episode(3)]})
    file = shard(folder, 0)
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(rd.DataError, match=f"{file.name}.*{cause}"):
        rd.load(folder)
    with pytest.raises(rd.DataError, match=f"{file.name}.*{cause}"):
        len(rd.open_dataset(folder))
    with pytest.warns(rd.DataWarning, match="Skipped 1 damaged record"):
        dataset = rd.open_dataset(folder, skip_damaged=True)
        assert (len(dataset), len(dataset[0])) == (1, 2)


@pytest.mark.parametrize("shortened", [True, False])
def test_missing_or_short_field(tmp_path, shortened):
    folder = write(tmp_path, {"train": [episode(3)]})
    example = tf.train.Example.FromString(FEATURES.serialize_example(episode(3)))
    if shortened:
        example.features.feature["steps/reward"].float_list.value.pop()
    else:
        del example.features.feature["steps/reward"]
    with tf.io.TFRecordWriter(str(shard(folder, 0))) as writer:
        writer.write(example.SerializeToString())
    with pytest.raises(rd.DataError, match=r"record 0: .*reward"):
        rd.load(folder)


def test_flag_inside_an_episode(tmp_path):
    odd = episode(4)
    odd["steps"][1]["is_last"] = True
    folder = write(tmp_path, {"train": [odd, episode(2)]})
    with pytest.warns(rd.DataWarning, match="'is_last' is set inside an episode"):
        rd.load(folder)
    found = rd.validate(folder)[-1]
    assert found.endswith("record 0: 'is_last' is set inside the episode, in row 1.")


def test_code_that_the_folder_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "own_feature.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    file = write(tmp_path, {"train": [episode(2)]}) / "features.json"
    file.write_text(
        json.dumps({**json.loads(file.read_text()), "pythonClassName": "own_feature.F"})
    )
    with pytest.raises(rd.DataError, match="custom feature"):
        rd.load(file.parent)
    assert "own_feature" not in sys.modules


def test_url(tmp_path):
    folder = write(tmp_path, {"train": [episode(3)]})
    fsspec.filesystem("memory").put(str(folder.parent), "/rlds", recursive=True)
    assert_same_episodes(rd.load("memory://rlds"), rd.load(folder))


def plain(rows, **changes):
    """The columns of a terminated episode that keeps to RLDS."""
    t = np.arange(rows)
    is_last = t == rows - 1
    steps = {"observation": np.float32(t), "is_first": t == 0, "is_last": is_last}
    steps |= {"action": np.float32(t + 1) * ~is_last, "reward": np.float32(~is_last)}
    steps |= {"discount": np.float32(~is_last), "is_terminal": is_last}
    return {key: values for key, values in (steps | changes).items() if values is not None}


def features_of(nest, axes):
    if isinstance(nest, dict):
        return {key: features_of(value, axes) for key, value in nest.items()}
    array = np.asarray(nest)
    encoding = "zlib" if array.dtype == np.float64 else "none"
    return F.Tensor(shape=array.shape[axes:], dtype=array.dtype, encoding=encoding)


def write_columns(root, *episodes, name="toy", **step_features):
    """Each episode is its columns, or has them under 'steps'."""
    episodes = [x if "steps" in x else {"steps": x} for x in episodes]
    first = dict(episodes[0])
    steps = {key: x for key, x in first.pop("steps").items() if key not in step_features}
    steps = F.Dataset({**features_of(steps, 1), **step_features})
    features = F.FeaturesDict({"steps": steps, **features_of(first, 0)})
    return write(root, {"train": episodes}, features, name)


@pytest.mark.parametrize("reward", [0, 1])
@pytest.mark.parametrize("rows", [2, 4])
def test_open_x_embodiment_demonstrations(tmp_path, rows, reward):
    ones, rewards = np.ones(rows, np.float32), np.float32([0] * (rows - 1) + [reward])
    folder = write_columns(
        tmp_path, plain(rows, action=ones, discount=ones, reward=rewards, n=ones)
    )
    with pytest.warns(rd.DataWarning, match='last_step="keep"'):
        assert rd.load(folder).lengths.tolist() == [rows - 1]
    episodes = rd.load(folder, last_step="keep")
    [found] = episodes
    assert (len(found), found.ending, found.info) == (rows, "terminated", {})
    assert found.discount.tolist() == [1] * (rows - 1) + [0]
    assert_same(rd.transitions(episodes)[:].reward, rewards)
    assert rd.validate(folder, last_step="keep") == []
    assert_survives_saving(episodes, tmp_path)


def test_keeping_a_row_of_placeholders(tmp_path):
    folder = write_columns(tmp_path, plain(3))
    assert rd.validate(folder) == []
    with pytest.warns(rd.DataWarning, match="only placeholders"):
        rd.load(folder, last_step="keep")


@pytest.mark.parametrize(
    "file", ["hopper_medium-v2", "hopper_medium", "halfcheetah_medium", "pen-human-v1"]
)
def test_d4rl_as_its_builder_converts_it(real_data, tmp_path, file):
    [source] = (real_data / "d4rl").rglob(f"{file}.hdf5")
    built = [x["steps"] for _, x in d4rl_builder.generate_examples(str(source))]
    folder = write_columns(tmp_path, *built, name="d4rl_mujoco_any")
    episodes = rd.load(folder)
    with warnings.catch_warnings(action="ignore"):
        expected = rd.load(source)
    for found, wanted in zip(episodes, expected, strict=True):
        assert (found.ending, found.has_final_observation) == (wanted.ending, False)
        assert_same(found.observation, wanted.observation[: len(wanted)])
        for name in ("action", "reward", "discount"):
            assert_same(getattr(found, name), getattr(wanted, name))
    assert rd.validate(folder) == []


def test_a_d4rl_timeout_does_not_bootstrap_from_the_appended_row(tmp_path):
    t = np.arange(6, dtype=np.float32)
    with h5py.File(tmp_path / "flat.hdf5", "w") as file:
        file.update(
            observations=t[:, None], next_observations=t[:, None] + 1, actions=t[:, None] + 1
        )
        file.update(rewards=t, terminals=t < 0, timeouts=t % 3 == 2)
    built = [x for _, x in d4rl_builder.generate_examples(str(tmp_path / "flat.hdf5"))]
    episodes = rd.load(write_columns(tmp_path, *built, name="d4rl_antmaze"))
    assert episodes.returns().tolist() == [3, 12]
    assert rd.transitions(episodes)[:].next_observation.ravel().tolist() == [1, 2, 4, 5]


def test_robomimic_as_its_builder_converts_it(real_data, tmp_path):
    with h5py.File(real_data / "robomimic/lift_low_dim.hdf5") as file:
        built = [robomimic_builder.build_episode(demo) for demo in file["data"].values()]
    folder = write_columns(tmp_path, *built, name="robomimic_ph")
    episodes = rd.load(folder)
    assert (episodes.lengths.tolist(), episodes.returns().tolist()) == ([59, 58], [5, 5])
    for found in episodes:
        assert found.discount.tolist() == [1] * (len(found) - 5) + [0] * 5
    assert rd.validate(folder) == []
    assert_survives_saving(episodes, tmp_path)


def test_no_reward(tmp_path):
    folder = write_columns(tmp_path, plain(3, reward=None, rewards=np.float32([1, 2, 0])))
    with pytest.warns(rd.DataWarning, match="every reward is 0.*rename=.*rewards"):
        episodes = rd.load(folder)
    assert episodes.returns().tolist() == [0]
    assert_survives_saving(episodes, tmp_path)
    assert rd.load(folder, rename={"rewards": "reward"}).returns().tolist() == [3]
    with pytest.raises(ValueError, match="Did you mean 'rewards'"):
        rd.load(folder, rename={"rewardz": "reward"})


@pytest.mark.parametrize("length", [None, 2])
def test_a_sequence_of_one_length_within_a_step(tmp_path, length):
    pairs = np.arange(12, dtype=np.int32).reshape(3, 2, 2)
    frames = np.arange(24, dtype=np.uint8).reshape(3, 2, 2, 2, 1)
    features = {
        "pairs": F.Sequence(F.Tensor(shape=(2,), dtype=np.int32), length=length),
        "frames": F.Sequence(F.Image(shape=(2, 2, 1)), length=length),
    }
    episodes = rd.load(write_columns(tmp_path, plain(3, pairs=pairs, frames=frames), **features))
    assert_same(episodes[0].extras, {"pairs": pairs, "frames": frames})


def test_sequences_of_several_lengths_are_padded(tmp_path):
    features = {
        "words": F.Sequence(F.Text()),
        "grid": F.Sequence(F.Sequence(np.int64)),
        "cloud": F.Tensor(shape=(None, 2), dtype=np.float32, encoding="bytes"),
    }
    one, two = np.ones((1, 2), np.float32), np.ones((2, 2), np.float32)
    first = plain(2, words=[[], []], grid=[[[1], []], []], cloud=[one, one])
    second = plain(2, words=[["a"], ["b", "c"]], grid=[[[2, 3, 4]], [[5]]], cloud=[two, one])
    with pytest.warns(rd.DataWarning, match="varies in length, so it is padded"):
        episodes = rd.load(write_columns(tmp_path, first, second, **features))
    first, second = (x.extras for x in episodes)
    assert (first["words"].tolist(), first["words_present"].any()) == ([["", ""]] * 2, False)
    assert second["words"].tolist() == [["a", ""], ["b", "c"]]
    assert second["words_present"].tolist() == [[True, False], [True, True]]
    assert second["grid"].tolist() == [[[2, 3, 4], [0, 0, 0]], [[5, 0, 0], [0, 0, 0]]]
    assert_same(second["grid_present"], second["grid"] > 0)
    assert_same(first["cloud_present"], first["cloud"].all(axis=2))
    assert_survives_saving(episodes, tmp_path)


def test_episodes_of_one_row_and_invalid_ones(tmp_path):
    rows_and_flags = [(1, False), (3, False), (4, True), (5, False)]
    written = [{"steps": plain(rows), "invalid": flag} for rows, flag in rows_and_flags]
    folder = write_columns(tmp_path, *written)
    with pytest.warns(rd.DataWarning):
        dataset = rd.open_dataset(folder)
        assert (len(dataset), len(dataset[1])) == (2, 4)
    one_row, invalid = dataset.warnings
    assert "one row are left out" in one_row
    assert "rename={'invalid': 'was_invalid'}" in invalid
    assert_survives_saving(rd.load(dataset), tmp_path)
    with pytest.warns(rd.DataWarning, match="one row"):
        assert rd.load(folder, rename={"invalid": "was_invalid"}).lengths.tolist() == [2, 3, 4]


def test_a_key_with_a_colon(tmp_path):
    episodes = rd.load(write_columns(tmp_path, plain(3, **{"tag:placed": np.arange(3) == 1})))
    assert episodes[0].extras["tag:placed"].tolist() == [False, True, False]
    assert_survives_saving(episodes, tmp_path)


@pytest.mark.parametrize(
    ("key", "values", "disagrees"),
    [
        ("done", [0, 0, 1, 1], False),
        ("done", [0, 1, 0, 0], True),
        ("is_truncated", [1, 0, 0, 0], True),
        ("discounts", [0.9, 0.9, 0.9, 0], True),
        ("episode_id", [7, 7, 7, 7], False),
        ("episode_id", [7, 7, 8, 8], True),
    ],
)
def test_other_fields_about_endings(tmp_path, key, values, disagrees):
    folder = write_columns(tmp_path, plain(4, **{key: np.float32(values)}))
    assert [f"{key!r} looks as if" in fault for fault in rd.validate(folder)] == [True] * disagrees
    assert rd.validate(folder, rename={key: f"{key}_info"}) == []


def test_rarer_features_and_the_earlier_form_of_features_json(tmp_path):
    box = F.BBox(0.0, 0.25, 0.5, 1.0)
    features = {"box": F.BBoxFeature(), "label": F.ClassLabel(num_classes=3)}
    folder = write_columns(tmp_path, plain(2, box=[box, box], label=[2, 1]), **features)
    assert_same(
        rd.load(folder)[0].extras, {"box": np.float32([box, box]), "label": np.int64([2, 1])}
    )

    def earlier(kind, content):
        return {"type": f"tensorflow_datasets.core.features.{kind}", "content": content}

    scalar = earlier("feature.Tensor", {"shape": [], "dtype": "float32"})
    step = dict.fromkeys(["observation", "action", "reward", "discount"], scalar)
    step = earlier("features_dict.FeaturesDict", step)
    steps = earlier("dataset_feature.Dataset", {"feature": step, "length": None})
    content = earlier("features_dict.FeaturesDict", {"steps": steps})
    (folder / "features.json").write_text(json.dumps(content))
    assert rd.load(folder)[0].observation.tolist() == [0, 1]


@pytest.mark.parametrize(
    "feature",
    [F.Image(shape=(500, 500, 1)), F.Tensor(shape=(500, 500, 1), dtype=np.uint8, encoding="zlib")],
)
@pytest.mark.parametrize("limit", ["100000", "300000"])
def test_small_records_that_decode_past_the_limit(tmp_path, monkeypatch, feature, limit):
    folder = write_columns(tmp_path, plain(2, x=np.zeros((2, 500, 500, 1), np.uint8)), x=feature)
    monkeypatch.setenv("RWRL_DATA_MAX_RECORD_BYTES", limit)
    with pytest.raises(rd.DataError, match=r"record 0: .*RWRL_DATA_MAX_RECORD_BYTES"):
        rd.load(folder, skip_damaged=True)


def read_by_tfds(folder):
    """Each episode, with its steps as columns and its text as str."""

    def as_ours(tensor):
        array = np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)
        return np.vectorize(bytes.decode, [object])(array) if array.dtype == object else array

    for found in tfds.builder_from_directory(folder).as_dataset(split="train"):
        columns = next(iter(found["steps"].batch(1000)))
        yield tf.nest.map_structure(as_ours, {**found, "steps": columns})


def test_tfds_reads_what_we_write(tmp_path):
    t, rng = np.arange(4), np.random.default_rng(0)
    observation = {
        "walker/arm": {"angle": t[:, None] / [3, 7], "is_open": t > 1, "gear": t, "time": t / 3},
        "camera": {str(n): rng.integers(0, 256, (4, 5, 6, n), np.uint8) for n in (1, 3, 4, 9)},
        "none": np.zeros((4, 0), np.float32),
        "words": np.array(["go", "", "größer", "a\0"], object),
    }
    extras, info = {"cost": t[1:] / 2, "state": t}, {"by": {"name": "me"}, "rate": 0.1, "n": [1, 2]}
    episodes = [
        rd.Episode(observation, t[1:], [1, 2, 4], x, extras=extras, info=info)
        for x in ([1, 1, 0], [1, 0.5, 1])
    ]
    rd.save(episodes, tmp_path / "My Set", format="rlds")
    for found, saved in zip(read_by_tfds(tmp_path / "My Set"), episodes, strict=True):
        is_terminated = saved.ending == "terminated"
        steps = {"observation": observation, "action": [1, 2, 3, 0], "state": t}
        steps |= {"reward": np.float32([1, 2, 4, 0]), "cost": [0.5, 1, 1.5, 0]}
        steps |= {"discount": np.float32([*saved.discount, not is_terminated])}
        steps |= {"is_first": t == 0, "is_last": t == 3, "is_terminal": (t == 3) & is_terminated}
        assert_same(
            found.pop("steps"),
            {k: x if k == "observation" else np.array(x) for k, x in steps.items()},
        )
        assert (found["by"]["name"], found["rate"], found["n"].tolist()) == ("me", 0.1, [1, 2])
    assert_same_episodes(rd.load(tmp_path / "My Set"), episodes)


@pytest.mark.parametrize("seed", range(1, 16, 2))
def test_tfds_reads_any_nesting_and_dtype(tmp_path, seed):
    episodes = random_episodes(seed)[:2]
    with warnings.catch_warnings(action="ignore"):
        rd.save(episodes, tmp_path, format="rlds")
    for found, saved in zip(read_by_tfds(tmp_path), episodes, strict=True):
        steps = found["steps"]
        assert_same(
            (steps["observation"], steps["state"]), (saved.observation, saved.extras["state"])
        )
        assert_same(tf.nest.map_structure(lambda x: x[:-1], steps["action"]), saved.action)
        assert_same((found["n"], found["weights"]), (saved.info["n"], saved.info["weights"]))


def test_our_notes_beside_others_records_are_not_trusted(tmp_path):
    rd.save([rd.Episode([0.0, 1.0], [0], [1], [1])], tmp_path / "ours", format="rlds")
    folder = write_columns(tmp_path, plain(2, reward=np.float32([0, 1])))
    (tmp_path / "ours/metadata.json").rename(folder / "metadata.json")
    assert rd.load(folder, last_step="keep").returns().tolist() == [1]


def test_saving_one_split_never_removes_the_others(tmp_path):
    folder = write(tmp_path, {"test": [episode(2)], "train": [episode(3), episode(4)]})
    with pytest.raises(FileExistsError, match="holds the splits test, train"):
        rd.save(rd.load(folder), folder, format="rlds", overwrite=True)
    assert len(rd.load(folder, split="test")) == 1


def test_a_folder_of_tfds_is_replaced(tmp_path):
    folder = write(tmp_path, {"train": [episode(3), episode(4)]})
    episodes = rd.load(folder)[:1]
    rd.save(episodes, folder, format="rlds", overwrite=True)
    assert len(list(folder.glob("*.tfrecord*"))) == 1
    assert_same_episodes(rd.load(folder), episodes)


@pytest.mark.parametrize(("last", "ending"), [(0, "terminated"), (1, "truncated")])
def test_atari_as_its_builder_converts_it(tmp_path, last, ending):
    frame = tf.io.encode_png(np.zeros((84, 84, 1), np.uint8)).numpy()
    example = tf.train.Example()
    features = example.features.feature
    for key, kind in atari_utils._feature_description().items():
        values = {"observations": [frame] * 4, "discounts": [1, 1, 1, last]}.get(key, [0, 0, 0, 1])
        stored = {tf.string: "bytes_list", tf.int64: "int64_list", tf.float32: "float_list"}
        is_single = isinstance(kind, tf.io.FixedLenFeature)
        getattr(features[key], stored[kind.dtype]).value.extend(values[: 1 if is_single else 4])
    converted = tfds.as_numpy(atari_utils.atari_example_to_rlds(example.SerializeToString()))
    columns = {key: x.astype(bool) if key in FLAGS else x for key, x in converted["steps"].items()}
    converted["steps"] = [{key: x[t] for key, x in columns.items()} for t in range(4)]
    folder = write(tmp_path, {"train": [converted]}, atari_utils.features_dict(), "rlu_atari")
    [found] = rd.load(folder)
    assert (found.reward.tolist(), found.discount.tolist()) == ([0, 0, 0, 1], [1, 1, 1, last])
    assert found.ending == ending


def test_a_last_action_without_any_end_flag_or_reward_is_warned_of(tmp_path):
    unflagged = episode(3, last=False)
    for step in unflagged["steps"]:
        step["reward"] = 0
    with pytest.warns(rd.DataWarning, match="last_step"):
        rd.load(write(tmp_path, {"train": [unflagged]}))


def test_a_16_bit_png_in_a_uint8_image_has_tensorflows_values(tmp_path):
    png = tf.io.encode_png(np.arange(24, dtype=np.uint16).reshape(4, 6, 1) * 2000 + 300).numpy()
    deep = episode(2)
    for step in deep["steps"]:
        step["observation"]["camera"] = png
    folder = write(tmp_path, {"train": [deep]})
    [theirs] = tfds.builder_from_directory(folder).as_dataset("train")
    expected = next(iter(theirs["steps"]))["observation"]["camera"].numpy()
    assert_same(rd.load(folder)[0].observation["camera"][0], expected)
    assert len(np.unique(expected)) == 24


def test_a_shard_without_its_json_is_named_as_rlds(tmp_path):
    folder = write(tmp_path, {"train": [episode(3)]})
    for file in folder.glob("*.json"):
        file.unlink()
    for path in (folder, shard(folder, 0)):
        with pytest.raises(rd.DataError, match=r"RLDS.*dataset_info\.json"):
            rd.load(path)
