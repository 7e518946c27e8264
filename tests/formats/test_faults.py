"""Damaged files, and writers that are stopped."""

import json
import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from rwrl_data.files.tfrecord.example import decode_example, encode_example
from tests.formats.fuzz_targets import TARGETS
from tests.support import assert_same_episodes, counter, run_python

# Of one length, so that only the info shows a manifest entry that has slipped.
EPISODES = [counter(number, 2, info={"n": number}) for number in range(6)]


def saved(folder, count=6, **options):
    rd.save(EPISODES[:count], folder, **options)
    return sorted(folder.glob("episodes*"))


def flip(shard, record, offset):
    """Damages one of a shard's three records."""
    content = bytearray(shard.read_bytes())
    content[len(content) // 3 * record + offset] ^= 1
    shard.write_bytes(content)


def numbers(episodes):
    """Which of EPISODES these are, each checked against its own info."""
    found = [episode.info["n"] for episode in episodes]
    for episode, number in zip(episodes, found, strict=True):
        assert episode.observation["x"].tobytes() == EPISODES[number].observation["x"].tobytes()
        for name in ("action", "reward", "discount"):
            assert getattr(episode, name).tobytes() == getattr(EPISODES[number], name).tobytes()
    return found


@pytest.mark.parametrize("compress", [False, True])
def test_every_cut_and_flips_throughout_give_a_placed_error_or_the_right_data(tmp_path, compress):
    [shard] = saved(tmp_path / "data", 2, compress=compress)
    whole = shard.read_bytes()
    cuts = [whole[:length] for length in range(len(whole))]
    flips = [
        whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole))
    ]
    for content in cuts + flips:
        shard.write_bytes(content)
        try:
            assert numbers(rd.load(shard)) == [0, 1]
            assert compress and len(content) == len(whole)  # Gzip has bits that mean nothing.
        except rd.DataError as error:
            assert str(error).startswith(f"{shard}, record ")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rd.DataWarning)
            rest = rd.load(shard, skip_damaged=True)
        assert len(set(numbers(rest))) + rest.metadata["skipped_records"] == 2


def test_skipping_counts_and_keeps_later_records_with_their_entries(tmp_path):
    first, second = saved(tmp_path / "data", num_shards=2)
    flip(first, 0, 40)
    flip(second, 1, 2)  # A length, without which the next record can't be found.
    with pytest.raises(rd.DataError, match="record 0"):
        rd.load(tmp_path / "data")
    with pytest.warns(UserWarning, match="Skipped 3 damaged records.*00000-of-00002, record 0"):
        episodes = rd.load(tmp_path / "data", skip_damaged=True)
    assert_same_episodes(episodes, EPISODES[1:4])
    assert episodes.metadata == {"skipped_records": 3}


def test_without_a_manifest_the_count_is_a_lower_bound(tmp_path):
    first, _ = saved(tmp_path / "data", num_shards=2)
    (tmp_path / "data/rwrl_data.json").unlink()
    flip(first, 0, 2)
    with pytest.warns(UserWarning, match="Skipped at least 1 damaged record "):
        assert len(rd.load(tmp_path / "data", skip_damaged=True)) == 3


@pytest.mark.filterwarnings("error::UserWarning")
def test_skipping_in_a_sound_dataset_is_silent(tmp_path):
    saved(tmp_path / "data")
    assert rd.load(tmp_path / "data", skip_damaged=True).metadata == {"skipped_records": 0}


def test_the_command_skips_only_when_asked_and_counts_a_record_once(tmp_path, capsys):
    flip(saved(tmp_path / "data", num_shards=2)[0], 1, 40)
    command = ["convert", str(tmp_path / "data"), str(tmp_path / "sound"), "--num-shards", "2"]
    assert main(command) == 1
    capsys.readouterr()
    assert main([*command, "--skip-damaged"]) == 0
    line, total = capsys.readouterr().err.splitlines()
    assert "record 1" in line and line.endswith("Skipped so far: 1 damaged record.")
    assert "Skipped 1 damaged record of" in total
    assert numbers(rd.load(tmp_path / "sound")) == [0, 2, 3, 4, 5]
    assert main(["inspect", str(tmp_path / "data"), "--skip-damaged"]) == 0
    assert "episodes     5 " in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:Unexpected end-group tag")
def test_a_stray_end_of_group_does_not_hide_the_features_after_it():
    with pytest.raises(rd.DataError, match=r"not a tf\.train\.Example"):
        decode_example(encode_example({"a": []}) + b"\x0c" + encode_example({"b": []}))


@pytest.mark.filterwarnings("ignore:Unexpected end-group tag")
@pytest.mark.parametrize("name", TARGETS)
def test_mutated_bytes_are_read_or_refused(name):
    (target, seeds), rng = TARGETS[name], random.Random(0)
    for _ in range(400):
        content = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at, source = rng.randrange(len(content)), rng.randrange(len(content))
            piece = rng.choice([rng.randbytes(1), content[source : source + rng.randrange(9)]])
            content[at : at + rng.choice([0, len(piece), 4])] = piece
        target(bytes(content))  # It holds the assertions.


def test_any_value_anywhere_in_a_manifest_is_read_or_refused():
    (target, seeds), rng = TARGETS["manifest"], random.Random(0)
    odd = [None, True, -1, 0, 10**30, 1.5, "", "extras", [], [[]], {}, [0, 10**18], [1] * 70]
    odd += [{"$array": ["object", [1], [{"$dict": [[{"$tuple": []}, 1]]}]]}, {"$dict": [[[], 1]]}]
    for _ in range(800):
        node = document = json.loads(seeds[0])
        while True:
            key = rng.choice(list(node)) if isinstance(node, dict) else rng.randrange(len(node))
            if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.2:
                break
            node = node[key]
        node[key] = rng.choice(odd)
        target(json.dumps(document).encode())


@pytest.mark.parametrize(
    ("writer", "has_old"),
    [
        ("save", False),
        ("save", True),
        ("in place", False),
        ("in place", True),
        ("record", False),
        ("convert", True),
        ("hdf5", True),
        ("buffer", True),
    ],
)
def test_a_kill_or_a_full_disk_leaves_the_old_or_the_new(tmp_path, writer, has_old):
    code = f"""
import sys
from tests.formats.interrupted_writers import check
print(*check(sys.argv[1], {writer!r}, {has_old}))
"""
    kills, full_disks = map(int, run_python(code, tmp_path, cwd=Path(__file__).parents[2]).split())
    assert kills >= 8 and full_disks >= 4


def test_a_leftover_folder_is_no_dataset(tmp_path):
    saved(tmp_path / "data")
    leftover = shutil.copytree(tmp_path / "data", tmp_path / ".data.0123abcd.partial")
    for path in (leftover, *leftover.iterdir()):
        with pytest.raises(rd.DataError, match="a write that didn't finish"):
            rd.load(path)
    assert len(rd.load(tmp_path / "*/episodes*")) == 6


def test_names_inside_a_file_never_become_paths(tmp_path, monkeypatch):
    (work := tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir(work)
    names = ["../../escaped", str(tmp_path / "absolute"), "..", "."]
    leaves = {name: np.zeros(3, np.float32) for name in names}
    episode = rd.Episode(leaves, np.zeros(2), [0, 0], [1, 1], info=dict.fromkeys(names, names[0]))
    metadata = {"environment": {"domain": names[0], "task": names[1]}}
    rd.save(rd.Episodes.from_episodes([episode], metadata=metadata), "data")
    assert main(["convert", "data", "copy"]) == 0
    rd.ReplayBuffer(rd.load("copy"), 5).save("buffer")
    assert_same_episodes(rd.load("copy"), [episode])
    files = ("", "episodes.tfrecord-00000-of-00001", "rwrl_data.json")
    written = {work / folder / file for folder in ("data", "copy", "buffer") for file in files}
    assert set(tmp_path.rglob("*")) == {work.parent, work, *written}
