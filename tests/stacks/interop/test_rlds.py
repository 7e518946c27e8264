"""RLDS folders that TensorFlow Datasets wrote."""

import json
import sys

import fsspec
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils
from tensorflow_datasets.rl_unplugged.rlu_rwrl import rlu_rwrl

import rwrl_data as rd
from rwrl_data.formats.dataset import reader_of
from tests.support import assert_same, assert_same_episodes, run_python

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


def test_no_tensorflow_device_is_started(real_data):
    # TensorFlow refuses to hide devices once it has started them.
    code = """import sys, rwrl_data as rd
episodes = rd.load(sys.argv[1])
import tensorflow as tf
tf.config.set_visible_devices([], "CPU")
print(len(episodes))"""
    assert run_python(code, real_data / "rlds/bridge") == "1"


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
    episodes = rd.load(write(tmp_path, {"train": [*written, episode(2, first=False, last=False)]}))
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
    dataset, faults = reader_of(folder), []
    dataset.request.on_fault = faults.append
    assert (list(dataset.load().lengths), len(faults)) == ([2], 1)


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


def test_flag_inside_an_episode_is_an_oddity(tmp_path):
    odd = episode(4)
    odd["steps"][1]["is_last"] = True
    [found] = reader_of(write(tmp_path, {"train": [odd, episode(2)]})).tolerated_faults()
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
