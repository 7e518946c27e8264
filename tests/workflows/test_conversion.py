import h5py
import numpy as np
import pytest
import tree

import rwrl_data as rd
from rwrl_data.cli.main import main
from tests.support import (
    assert_same,
    assert_same_episodes,
    counter,
    random_episodes,
    stored_rows,
    write_with_tf,
)


def run(*arguments):
    return main(list(map(str, arguments)))


def test_the_real_shard_goes_to_d4rl_and_keeps_its_environment(real_rwrl, tmp_path):
    assert (
        run("convert", real_rwrl, tmp_path / "a.hdf5")
        == run("convert", tmp_path / "a.hdf5", tmp_path / "b")
        == 0
    )
    assert_same(
        rd.transitions(rd.load(tmp_path / "b"))[:], rd.transitions(rd.load(real_rwrl), flat=True)[:]
    )
    assert run("convert", real_rwrl, tmp_path / "c") == 0
    assert rd.environment_for(tmp_path / "c").settings.task == "swingup"
    assert (
        run("convert", real_rwrl, tmp_path / "a.hdf5")
        == run("convert", real_rwrl, tmp_path / "c")
        == 1
    )


@pytest.mark.parametrize("seed", range(8))
def test_any_episodes_convert(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("rwrl_data.formats.d4rl.writing.PIECE_BYTES", 1000)
    listed = random_episodes(seed, text=False)
    rd.save(listed, tmp_path / "a")
    assert run("convert", tmp_path / "a", tmp_path / "b", "--num-shards", 3, "--compress") == 0
    assert_same_episodes(rd.load(tmp_path / "b"), listed)
    assert run("convert", tmp_path / "b", tmp_path / "c.h5") == 0
    # With next_observations, a last step that leads to no observation can't be written.
    has_next = listed[0].has_final_observation
    steps = [
        len(x) - (has_next and not x.has_final_observation and x.ending != "terminated")
        for x in listed
    ]
    kept = [(episode, count) for episode, count in zip(listed, steps, strict=True) if count]
    for found, (episode, count) in zip(rd.load(tmp_path / "c.h5"), kept, strict=True):
        expected = tree.map_structure(
            lambda x, n=count: x[:n], (episode.reward, episode.extras["note"])
        )
        assert_same((found.reward, found.extras["note"]), expected)


def test_what_d4rl_cant_hold_is_said(tmp_path, capsys):
    listed = [
        counter(0, 2, ending="unfinished", info={"a": 1}),
        counter(1, 3, has_final_observation=False, first_step=3),
        counter(2, 2, discount=[0.5, 1]),
    ]
    episodes = rd.Episodes.from_episodes(listed, metadata={"odd": [1, [2]]})
    rd.save(
        episodes.replace(observation=lambda o: {**o, "word": o["x"][:, 0].astype(str)}),
        tmp_path / "a",
    )
    assert run("convert", tmp_path / "a", tmp_path / "a.hdf5") == 0
    said = capsys.readouterr().out
    for words in (
        "'unfinished' of 1 episode",
        "info of 1",
        "last step of 1",
        "beginning of 1",
        "discounts of 1",
        "'odd'",
        "loses its names",
    ):
        assert words in said
    with h5py.File(tmp_path / "a.hdf5") as file:
        assert list(file["timeouts"]) == [False, True] * 3
        assert file["infos/observation/word"][1] == b"1.0"


def test_validation_reports_every_fault_with_its_place(tmp_path, capsys):
    sound = stored_rows(0, 3)
    changes = [
        {"action": [0, 1, np.nan, np.inf]},
        {"action": [0]},
        {"step_type": [0, 2, 0, 2]},
        {"discount": [0, 0, 7, 1]},
    ]
    paths = write_with_tf(
        tmp_path, [sound] * 3, [], [sound | x for x in changes], [sound] * 2, [], [sound]
    )
    content = bytearray(paths[0].read_bytes())
    content[20] ^= 1
    content[-20] ^= 1
    paths[0].write_bytes(content)
    paths[3].write_bytes(paths[3].read_bytes()[:-5])
    paths[1].unlink(), paths[4].unlink()
    assert run("validate", tmp_path) == 1
    *faults, total = capsys.readouterr().out.splitlines()
    expected = [
        "00001-of-00006: this shard is missing",
        "00004-of-00006: this shard is missing",
        "00000-of-00006, record 0: the record's checksum",
        "00000-of-00006, record 2: the record's checksum",
        "00002-of-00006, record 0: 'action' is NaN at step 1",
        "00002-of-00006, record 0: 'action' is infinite at step 2",
        "00002-of-00006, record 1: 'action' has 1 value",
        "00002-of-00006, record 2: 'step_type' is 2 in row 1",
        "00002-of-00006, record 3: 'discount' is outside [0, 1] at step 1",
        "00002-of-00006, record 3: the episode goes on after a 'discount' of 0 at step 0",
        "00003-of-00006, record 1: the record's length",
    ]
    assert all(words in fault for words, fault in zip(expected, faults, strict=True))
    assert total == "11 faults; 5 episodes read."


@pytest.mark.parametrize("path", ["d4rl/hopper_medium-v2.hdf5", "rl_unplugged/cartpole_swingup"])
def test_inspect_and_report_take_every_format(real_data, tmp_path, capsys, path):
    assert (
        run("inspect", real_data / path)
        == run("report", real_data / path, "--output", tmp_path / "a.html")
        == 0
    )
    assert rd.load(real_data / path).layout.leaves[0].describe() in capsys.readouterr().out
