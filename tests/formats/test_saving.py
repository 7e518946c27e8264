import itertools
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tree
from hypothesis import given, settings
from hypothesis import strategies as st

import rwrl_data as rd
from benchmarks.plain_loader import episode_transitions, feature_widths
from tests.support import (
    assert_same,
    assert_same_episodes,
    counter,
    counters,
    from_tf,
    random_episodes,
)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([None, 1, 3, 12]), st.booleans())
def test_round_trip(seed, num_shards, compress):
    listed = random_episodes(seed)
    with tempfile.TemporaryDirectory() as folder:
        rd.save(listed, folder, num_shards=num_shards, compress=compress)
        assert_same_episodes(rd.load(folder), listed)
        for path in Path(folder).glob("episodes*"):
            for record in tf.data.TFRecordDataset(str(path), "GZIP" * compress):
                assert "reward" in tf.train.Example.FromString(record.numpy()).features.feature


def test_metadata_survives_as_strict_json(tmp_path):
    metadata = {"a": [np.inf, b"\xff", (1, "é")], "$array": {3: np.float32(2)}, "b": np.eye(2) > 0}
    rd.save(rd.Episodes.from_episodes([counter(0, 2)], metadata=metadata), tmp_path)
    json.loads((tmp_path / "rwrl_data.json").read_text(), parse_constant=pytest.fail)
    assert_same(rd.load(tmp_path).metadata, metadata)


def test_the_plain_loader_reads_float32_data_and_sees_no_faked_transition(tmp_path):
    extras = {"log_prob": np.zeros(4, np.float32)}
    listed = [counter(0, 4, extras=extras, has_final_observation=False)]
    rd.save(listed, tmp_path)
    path = str(tmp_path / "episodes.tfrecord-00000-of-00001")
    [record] = tf.data.TFRecordDataset(path)
    features = tf.train.Example.FromString(record.numpy()).features.feature
    assert {feature.WhichOneof("kind") for feature in features.values()} == {"float_list"}
    [sarsa] = episode_transitions(record, feature_widths(path, 4), 4).batch(9).as_numpy_iterator()
    assert sarsa[0]["x"].tolist() == [[0], [1], [2]]
    assert sarsa[1].tolist() == [[0.5], [1.5], [2.5]]
    assert sarsa[4]["x"].tolist() == [[1], [2], [3]]
    assert list(rd.load(tmp_path).returns()) == [7]


def test_a_dataset_is_replaced_only_when_asked_and_other_files_stay(tmp_path):
    folder = tmp_path / "data"
    rd.save(counters(1, 2, 3), folder, num_shards=3)
    (folder / "plots").mkdir()
    (folder / "plots/.notes").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        rd.save(counters(4), folder)
    assert len(rd.load(folder)) == 3
    rd.save(counters(4), folder, overwrite=True)
    assert names(folder) == ["episodes.tfrecord-00000-of-00001", "plots", "rwrl_data.json"]
    assert (folder / "plots/.notes").read_text() == "mine"
    assert names(tmp_path) == ["data"]
    assert list(rd.load(folder).lengths) == [4]


def test_the_working_folder_can_be_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rd.save(counters(1, 2), ".", num_shards=2)
    rd.save(counters(3), ".", overwrite=True)
    assert list(rd.load(".").lengths) == [3]


def test_a_failed_save_leaves_what_was_there(tmp_path):
    rd.save(counters(2), tmp_path / "data")
    unsaveable = [counter(0, 3, info={"policy": object()})]
    for name in ("data", "new"):
        with pytest.raises(TypeError, match=r"info\['policy'\] is a object"):
            rd.save(unsaveable, tmp_path / name, overwrite=True)
    assert names(tmp_path) == ["data"]
    assert_same_episodes(rd.load(tmp_path / "data"), counters(2))


def test_a_url(tmp_path):
    url = f"memory://{tmp_path}/data [1]"
    rd.save(counters(1, 2, 3), url, num_shards=2)
    with pytest.raises(FileExistsError):
        rd.save(counters(4), url)
    assert_same_episodes(rd.load(url), counters(1, 2, 3))
    rd.save(counters(4), url, overwrite=True)
    assert_same_episodes(rd.load(url), counters(4))


def test_no_episodes(tmp_path):
    rd.save(counters(2)[:0], tmp_path)
    assert (len(rd.load(tmp_path)), rd.load(tmp_path).spec) == (0, counters(2).spec)


@pytest.mark.parametrize("read", [rd.load, lambda path: rd.tf_dataset(path, 2)])
def test_shards_that_disagree_with_their_manifest_are_refused(tmp_path, read):
    rd.save(counters(3, 3, 4, 4), tmp_path, num_shards=2)
    first, second = sorted(tmp_path.glob("episodes*"))
    content = first.read_bytes()
    for changed, message in [
        (content[: len(content) // 2], "record 1: the file ends here"),
        (b"", "record 0: the file ends here"),
        (content * 2, "record 2: .* only 2 episodes"),
        (second.read_bytes(), "record 0: .*manifest expects 4"),
    ]:
        first.write_bytes(changed)
        with pytest.raises(rd.DataError, match=message):
            read(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 4', "version 4 of the format.*Upgrade"),
        ('"leaves"', '"leafs"', "'leaves' is missing"),
        ("float32", "V8", "'V8' is not one of the dtypes"),
        ("truncated", "ended", "damaged"),
        ("}\n", "", "damaged"),
    ],
)
def test_a_faulty_manifest_is_refused(tmp_path, old, new, message):
    rd.save(counters(2), tmp_path)
    manifest = tmp_path / "rwrl_data.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(rd.DataError, match=f"rwrl_data.json.*{message}"):
        rd.load(tmp_path)


def test_checkpoints_and_other_splits_are_never_removed(tmp_path):
    rd.save(counters(2), tmp_path)
    tf.train.Checkpoint(weights=tf.Variable(1.0)).write(str(tmp_path / "model"))
    rd.save(counters(3), tmp_path, overwrite=True)
    assert "model.data-00000-of-00001" in names(tmp_path)
    assert list(rd.load(tmp_path).lengths) == [3]
    (tmp_path / "test.tfrecord").touch()
    with pytest.raises(FileExistsError, match=r"test\.tfrecord"):
        rd.save(counters(4), tmp_path, overwrite=True)
    with pytest.raises(rd.DataError, match=r"also test\.tfrecord"):
        rd.load(tmp_path)


@pytest.mark.parametrize("failing_move", range(2, 8))
def test_an_interrupted_overwrite_in_place_is_undone(tmp_path, monkeypatch, failing_move):
    monkeypatch.chdir(tmp_path)
    rd.save(counters(1, 2), ".", num_shards=2)
    before, replace, moves = names(tmp_path), os.replace, itertools.count()

    def interrupted(source, target):
        if next(moves) == failing_move:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rd.save(counters(3, 4), ".", num_shards=2, overwrite=True)
    assert names(tmp_path) == before
    assert_same_episodes(rd.load("."), counters(1, 2))


ODD_NAMES = ["tag:placed", ":", "", "a/b", "50%3A", "a\0", "é\n", "step_type", "`x'"]


@pytest.mark.parametrize(
    ("more", "version"),
    [({}, 1), ({"tag": {"placed": 20}, "50:": 21}, 2), ({"caf\udce9": 20}, 2)],
)
def test_any_key_comes_back(tmp_path, more, version):
    def nest(rows):
        numbers = {name: number for number, name in enumerate(ODD_NAMES)} | more
        return tree.map_structure(lambda x: np.arange(rows, dtype=np.float32) + 10 * x, numbers)

    extras = {"tag:placed": np.arange(2) > 0, "seen:at": np.arange(3)}
    episodes = [rd.Episode(nest(3), nest(2), [1, 2], [1, 1], extras=extras)]
    rd.save(episodes, tmp_path)
    assert json.loads((tmp_path / "rwrl_data.json").read_text())["version"] == version
    assert_same_episodes(rd.load(tmp_path), episodes)
    for options in ({"extras": list(extras)}, {"flat": True}, {"keys": ["a/b", ":"]}):
        graph = rd.tf_dataset(tmp_path, 2, epochs=1, shuffle=False, **options)
        assert_same(from_tf(graph), rd.transitions(rd.load(tmp_path), **options)[:])


def test_stored_shards_with_escaped_keys():
    [episode] = rd.load(Path(__file__).parents[1] / "stored/escaped_keys")
    expected = {"a:b": np.float32([1, 2]), "a": {"b": np.float32([3, 4])}}
    assert_same(episode.observation, expected)
