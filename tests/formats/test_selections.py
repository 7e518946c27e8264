"""Parts of a `Dataset`, a stream's blocks, and the options by which a `Dataset` is read."""

import dataclasses

import h5py
import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.formats.rwrl.reading import RwrlShards
from tests.support import counters, join


@pytest.fixture
def folder(tmp_path):
    rd.save(counters(*[5] * 40), tmp_path / "data", num_shards=2)
    return tmp_path / "data"


def test_selecting_decodes_no_episode(folder, monkeypatch):
    dataset = rd.open_dataset(folder)
    monkeypatch.setattr(RwrlShards, "decode", None)
    training, validation = dataset[5:][np.arange(35) < 20].split(0.25)
    assert (len(training), len(validation)) == (15, 5) and "[5 episodes]" in repr(validation)


def test_no_epoch_of_a_training_stream_has_a_validation_episode(folder):
    found = [
        set(join(list(rd.stream(part, 7, memory="10kB", epochs=3))).reward // 10_000)
        for part in rd.open_dataset(folder).split(0.25)
    ]
    assert [len(x) for x in found] == [30, 10] and not found[0] & found[1]


def test_splitting_a_block_warns(folder):
    with pytest.warns(UserWarning, match=r"Dataset\.split"):
        next(rd.stream(folder, 4, view=lambda x: rd.transitions(x.map(lambda y: y).split(0)[0])))


def test_a_selection_is_validated_alone(tmp_path):
    first, second = counters(2, 2)
    rd.save([first, dataclasses.replace(second, reward=[0, np.nan])], tmp_path)
    dataset = rd.open_dataset(tmp_path)
    assert rd.validate(dataset[:1]) == [] and "record 1" in rd.validate(dataset[1:])[0]


@pytest.mark.filterwarnings("ignore::rwrl_data.DataWarning")
def test_an_option_at_its_default_counts_on_a_dataset(folder):
    shard = min(folder.glob("*-of-*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    lenient = rd.open_dataset(folder, skip_damaged=True)
    assert len(rd.load(lenient)) == 39
    with pytest.raises(rd.DataError, match="skip_damaged=True"):
        rd.load(lenient, skip_damaged=False)
    with pytest.raises(ValueError, match="before selecting"):
        rd.open_dataset(path=lenient[:5], skip_damaged=False)
    shard.unlink()
    with pytest.raises(rd.DataError, match="missing"):
        rd.stream(rd.open_dataset(folder, allow_missing=True), 4, allow_missing=False)


def test_episodes_have_no_named_split():
    with pytest.raises(ValueError, match="split"):
        rd.tf_dataset(counters(3), 2, split="train")


@pytest.mark.parametrize("key", ["rewards", "actions"])
def test_a_streams_state_is_refused_if_any_episode_differs(tmp_path, key):
    for name in ("first.hdf5", "second.hdf5"):
        rd.save(counters(*[5] * 40).replace(observation=lambda x: x["x"]), tmp_path / name)
    state = rd.stream(tmp_path / "first.hdf5", 4).get_state()
    rd.stream(tmp_path / "second.hdf5", 4).set_state(state)
    with h5py.File(tmp_path / "second.hdf5", "r+") as file:
        file[key][12] += 1
    with pytest.raises(ValueError, match="other data"):
        rd.stream(tmp_path / "second.hdf5", 4).set_state(state)
