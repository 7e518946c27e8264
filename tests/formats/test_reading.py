"""Shards that TensorFlow wrote, clean and faulty, on the NumPy and the tf.data path."""

import gzip
import struct

import numpy as np
import pytest
import tensorflow as tf

import rwrl_data as rd
from rwrl_data.files.tfrecord.example import decode_example
from tests.support import (
    assert_same_episodes,
    counter_values,
    counters,
    from_tf,
    header,
    http_server,
    stored_rows,
    tf_example,
    write_with_tf,
)


def through_numpy(path, **options):
    return rd.transitions(rd.load(path, **options), extras="next_action")[:]


def through_tf(path, **options):
    return from_tf(
        rd.tf_dataset(path, 64, epochs=1, shuffle=False, extras="next_action", **options)
    )


@pytest.fixture(params=[through_numpy, through_tf])
def read(request):
    return request.param


def values(batch):
    return batch.observation["x"][:, 0].tolist()


@pytest.fixture
def shards(tmp_path):
    return write_with_tf(
        tmp_path, *([stored_rows(2 * n, 5), stored_rows(2 * n + 1, 5)] for n in range(3))
    )


def test_row_t_holds_what_led_to_observation_t(tmp_path, read):
    rows = {"observation": [0, 1, 2, 3], "action": [9, 10, 11, 12], "reward": [9, 1, 2, 3]}
    write_with_tf(tmp_path, [{**rows, "discount": [0, 1, 1, 1]}])
    batch = read(tmp_path)
    sarsa = np.column_stack([*batch[:5], batch.extras["next_action"]]).tolist()
    assert sarsa == [[0, 10, 1, 1, 1, 11], [1, 11, 2, 1, 2, 12], [2, 12, 3, 1, 3, 12]]
    assert rd.load(tmp_path)[0].ending == "truncated"


def test_colons_nest(tmp_path, read):
    rows = stored_rows(0, 2)
    rows["observation:arm:joint:angle"] = rows.pop("observation:x")
    write_with_tf(tmp_path, [rows])
    assert read(tmp_path).observation["arm"]["joint"]["angle"].tolist() == [[0], [1]]


def test_ragged_episodes_in_one_shard(tmp_path, read):
    write_with_tf(tmp_path, [stored_rows(0, 1), stored_rows(1, 7), stored_rows(2, 1000)])
    assert values(read(tmp_path)) == counter_values(1, 7, 1000)
    assert_same_episodes(rd.load(tmp_path), counters(1, 7, 1000))


def test_step_types_and_discounts_give_the_endings(tmp_path):
    changes = [{"discount": [0, 1, 0]}, {"step_type": [0, 1, 1]}, {"step_type": [1, 1, 2]}]
    write_with_tf(tmp_path, [stored_rows(0, 2) | change for change in changes])
    episodes = rd.load(tmp_path)
    assert list(episodes.endings) == ["terminated", "unfinished", "truncated"]
    assert list(episodes.complete) == [True, False, False]


def test_a_foreign_key_is_kept_as_an_extra(tmp_path):
    write_with_tf(tmp_path, [stored_rows(0, 2) | {"cost": [5, 6, 7]}])
    assert rd.load(tmp_path)[0].extras["cost"].tolist() == [[5], [6], [7]]


def test_a_missing_shard_is_refused_on_opening(tmp_path, shards, read):
    shards[1].unlink()
    for path in (tmp_path, tmp_path / "episodes*"):
        with pytest.raises(rd.DataError, match=r"-00001-of-00003.*allow_missing=True"):
            read(path)
    assert len(read(tmp_path, allow_missing=True).reward) == 20


def test_a_file_or_a_pattern_picks_shards(tmp_path, shards, read):
    assert values(read(shards[0])) == counter_values(5, 5)
    assert values(read(tmp_path / "*-0000[01]-of-*")) == counter_values(5, 5, 5, 5)


def test_several_sets_in_a_folder_need_a_choice(tmp_path, shards):
    (tmp_path / "test-00000-of-00001").write_bytes(shards[0].read_bytes())
    with pytest.raises(rd.DataError, match="several sets"):
        rd.load(tmp_path)
    assert len(rd.load(tmp_path, split="test")) == 2
    with pytest.raises(ValueError, match="Valid: episodes, test"):
        rd.load(tmp_path, split="train")


def flip(content, position):
    return content[:position] + bytes([content[position] ^ 4]) + content[position + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:4d", "0: .*Git LFS"),
        (lambda _: b"\n<!DOCTYPE html><html>Sign in</html>", "0: .*HTML"),
        (lambda content: content[:-9], "1: .*cut short"),
        (lambda content: content + b"\0", "2: .*cut short"),
        (lambda content: flip(content, 50), "0: .*checksum"),
        (lambda content: flip(content, 3), "0: .*checksum of the record's length"),
        (lambda content: header(2**60) + content[12:], "0: .*1,152,921,504,606,846,976 bytes"),
        (lambda content: gzip.compress(header(2**60) + content[12:]), "0: .*1,152,921"),
        (lambda content: gzip.compress(content)[:-20], r"\d: .*gzip"),
    ],
)
def test_damage_is_named_with_its_place(tmp_path, shards, read, damage, message):
    shards[1].write_bytes(damage(shards[1].read_bytes()))
    with pytest.raises(rd.DataError, match=f"00001-of-00003, record {message}"):
        read(tmp_path)


def test_gzip_an_empty_shard_and_litter_read_as_the_clean_dataset(tmp_path, read, monkeypatch):
    folder = tmp_path / "my data [1]" / "a~b"
    paths = write_with_tf(folder, [stored_rows(0, 4)], [], [stored_rows(1, 6)])
    paths[2].write_bytes(gzip.compress(paths[2].read_bytes()))
    for name in (".DS_Store", f"{paths[0].name}_.gstmp", f"._{paths[0].name}", "README"):
        (folder / name).write_bytes(b"junk")
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in (folder, "~/my data [1]/a~b", f"{folder}/*", f"file://{folder}"):
        assert values(read(path)) == counter_values(4, 6)


def test_a_plain_record_whose_length_looks_like_gzip(tmp_path, read):
    rows = stored_rows(0, 1700)
    candidates = (tf_example(rows | {"p" * n: np.zeros(0)}) for n in range(1400, 1600))
    [path] = write_with_tf(tmp_path, [next(x for x in candidates if len(x) == 0x8B1F)])
    assert path.read_bytes()[:2] == b"\x1f\x8b"
    assert values(read(tmp_path)) == counter_values(1700)


@pytest.mark.parametrize("record", [1, 70])
@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("observation:x", None),
        ("observation:x", lambda x: x[:-1]),
        ("observation:x", lambda x: np.r_[x, x]),
        ("action", lambda x: x[:-1]),
        ("reward", lambda x: x[:-1]),
        ("step_type", lambda x: x[:-1]),
        ("step_type", lambda _: [0, 2, 0, 2]),
    ],
)
def test_a_faulty_later_episode_names_shard_record_and_key(tmp_path, read, record, key, change):
    faulty = stored_rows(0, 3)
    faulty.update({key: change(faulty[key])}) if change else faulty.pop(key)
    write_with_tf(tmp_path, [stored_rows(0, 3)], [stored_rows(0, 3)] * record + [faulty])
    message = f"00001-of-00002, record {record}: .{key}"
    with pytest.raises((rd.DataError, tf.errors.InvalidArgumentError), match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ([b"\xff\xff"], "not a tf.train.Example"),
        ([{"image": [1]}], "no RWRL episode"),
        ([stored_rows(0, 2) | {"observation": [1, 2, 3]}], "both a value and a dict"),
        ([stored_rows(0, 2) | {"action": [1, 2]}], "'action' has 2 values.*not a whole number"),
        ([stored_rows(0, 2), stored_rows(0, 2) | {"new": [1, 2, 3]}], "record 1: 'new' is not"),
        ([], "no other shard holds an episode"),
    ],
)
def test_foreign_content_is_refused(tmp_path, read, shard, message):
    write_with_tf(tmp_path, shard)
    with pytest.raises(rd.DataError, match=message):
        read(tmp_path)


def test_a_wrong_path_says_what_is_there(tmp_path, read):
    (tmp_path / "walker").mkdir()
    for path in (tmp_path, tmp_path / "walkr" / "walk", tmp_path / "*.tfrecord"):
        with pytest.raises(FileNotFoundError, match="walker"):
            read(path)


def test_floats_may_be_unpacked_or_in_pieces():
    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    def packed(*floats):
        return field(1, struct.pack(f"<{len(floats)}f", *floats))

    def unpacked(value):
        return b"\x0d" + struct.pack("<f", value)

    for floats in (
        unpacked(1) + unpacked(2) + unpacked(3),
        packed(1) + packed(2, 3),
        packed(1) + unpacked(2) + packed(3),
        packed(1, 2) + unpacked(3),
    ):
        record = field(1, field(1, field(1, b"k") + field(2, field(2, floats))))
        theirs = tf.train.Example.FromString(record).features.feature["k"].float_list.value
        assert list(decode_example(record)["k"]) == list(theirs) == [1, 2, 3]


def test_http(tmp_path):
    rd.save(counters(3, 4, 5), tmp_path / "set v1.2", num_shards=2)
    with http_server(tmp_path) as server:
        assert_same_episodes(rd.load(f"{server.url}/set v1.2"), counters(3, 4, 5))
        first = f"{server.url}/set v1.2/episodes.tfrecord-00000-of-00002"
        assert_same_episodes(rd.load(first), counters(3, 4))
