"""Files that every release must open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rwrl_data as rd
from tests.support import assert_same, assert_same_episodes

STORED = Path(__file__).parents[1] / "stored"
VALUES = {
    "bool": [True, False, True],
    "int8": [-128, 0, 127],
    "int16": [-32768, 1, 32767],
    "int32": [-(2**31), 2, 2**31 - 1],
    "int64": [-(2**63), 3, 2**63 - 1],
    "uint8": [0, 4, 255],
    "uint16": [0, 5, 65535],
    "uint32": [0, 6, 2**32 - 1],
    "uint64": [0, 7, 2**64 - 1],
    "float16": [-0.5, 8, 65504],
    "float32": [-1.5, 9, np.inf],
    "float64": [0.1, 1e300, np.nan],
    "object": ["größer", "", "a\0b"],
}
METADATA = {"task": "walk", "gamma": 0.99, "bounds": (-np.inf, 1)}


def episode(last_discount, ending, rows=3, **options):
    observation = {
        "kinds": {name: np.array(values[:rows], name) for name, values in VALUES.items()},
        "pixels": np.arange(12, dtype=np.uint8).reshape(3, 2, 2)[:rows],
    }
    extras = {"log_prob": np.float32([-1, -2]), "state": np.float32([10, 20, 30])}
    action = np.float32([[1, 2], [3, 4]])
    fields = observation, action, [0.5, -2], [1, last_discount]
    return rd.Episode(*fields, extras=extras, ending=ending, **options)


def expected_episodes():
    info = {"seed": 7, "tag": ("a", None), "raw": b"\xff", "goal": np.float32([1, 2]), "by": {1: 2}}
    return [
        episode(0, "terminated", info=info),
        episode(1, "truncated", first_step=5),
        episode(0.5, "unfinished"),
    ]


def test_dataset():
    episodes = rd.load(STORED / "dataset")
    assert_same_episodes(episodes, expected_episodes())
    assert episodes.metadata == METADATA


def test_a_normalizer_that_clips():
    normalizer = rd.Normalizer.load(STORED / "clipping_normalizer.json")
    assert normalizer([[3, 20], [9, -50]]).tolist() == [[0.5, 20], [1, -50]]


@pytest.mark.parametrize("name", ["minari-v0", "rlds"])
def test_our_notes_in_other_formats(name):
    episodes = rd.load(STORED / name)
    assert_same_episodes(episodes, expected_episodes())
    assert {key: episodes.metadata[key] for key in METADATA} == METADATA


def test_dataset_with_pictures():
    [episode] = episodes = rd.load(STORED / "pictures")
    assert episodes.layout.encoded and episode.action.tolist() == [5, 6]
    assert episode.observation["pixels"].tolist() == np.arange(54).reshape(3, 2, 3, 3).tolist()


def test_gzipped_dataset_without_final_observations():
    episodes = rd.load(STORED / "gzipped")
    assert [x.observation.tolist() for x in episodes] == [[1, 2], [3, 4]]
    assert [x.action.tolist() for x in episodes] == [[5, 6], [7, 8]]
    assert [x.reward.tolist() for x in episodes] == [[0.5, 1.5], [2.5, 3.5]]
    assert [x.ending for x in episodes] == ["terminated", "truncated"]
    assert not any(x.has_final_observation for x in episodes)


def test_buffer():
    buffer = rd.ReplayBuffer.load(STORED / "buffer")
    assert (len(buffer), buffer.capacity) == (4, 4)
    fields = [[1], [2], [3], [4]], [[-1], [-2], [-3], [-4]], [0.5, 1, 1.5, 2], [1, 0, 1, 1]
    expected = rd.Transition(*map(np.float32, fields), np.float32([[2], [3], [4], [5]]), ())
    assert_same(rd.transitions(buffer)[np.arange(4)], expected)
    assert [(x.first_step, x.ending) for x in buffer.episodes()] == [
        (1, "terminated"),
        (0, "unfinished"),
    ]


def test_buffer_with_lanes_and_its_priorities():
    buffer = rd.ReplayBuffer.load(STORED / "buffer_with_lanes")
    sampler = rd.Prioritized(rd.transitions(buffer), alpha=1)
    sampler.set_state(json.loads((STORED / "priorities.json").read_text()))
    batch, _, weights = sampler.sample(100, beta=1, rng=0)
    assert dict(zip(batch.observation, weights, strict=True)) == {1: 1, 2: 0.5, 12: 0.25}
    buffer.add_step([3.0, 13.0], [0, 0], [0, 0], [4.0, 50.0])  # The second environment resets.
    assert [(x.observation.tolist(), x.first_step, x.ending) for x in buffer.episodes()] == [
        ([2, 3, 4], 2, "unfinished"),
        ([11, 12, 13], 1, "terminated"),
    ]


def test_buffer_with_reward_weights():
    buffer = rd.ReplayBuffer.load(STORED / "buffer_with_weights")
    buffer.add_step(2.0, 0, [5, 6], 3.0)
    [episode] = buffer.episodes()
    assert episode.extras["objectives"].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert (buffer._weights, episode.reward.tolist()) == ((1, -0.25), [0.5, 2, 3.5])


def test_normalizer():
    normalizer = rd.Normalizer.load(STORED / "normalizer.json")
    assert_same(normalizer.mean, {"x": np.array([2.0, 20.0])})
    assert_same(normalizer.std, {"x": np.array([1.0, 10.0])})


def test_normalizer_of_both_fields():
    normalizer = rd.Normalizer.load(STORED / "field_normalizer.json")
    batch = normalizer(rd.Transition({"x": [1.0, 30.0]}, 4.0, 0, 1, {"x": [3.0, 10.0]}))
    assert (batch.observation["x"].tolist(), batch.action) == ([-1, 1], 0.5)
    assert normalizer.method == "minmax"


def test_discretizer():
    discretizer = rd.Discretizer.load(STORED / "discretizer.json")
    assert discretizer.edges.tolist() == [[0, 1, 2, 3, 4], [-8, -4, 0, 4, 8]]
    assert discretizer.encode(np.float32([[0.5, 7], [2.5, -3]])).tolist() == [[0, 3], [2, 1]]


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("dataset", rd.load),
        ("buffer", rd.ReplayBuffer.load),
        ("normalizer.json", rd.Normalizer.load),
        ("discretizer.json", rd.Discretizer.load),
    ],
)
def test_a_newer_version_is_refused_by_name(tmp_path, name, load):
    path = shutil.copytree(STORED, tmp_path / "stored", copy_function=shutil.copyfile) / name
    file = path / "rwrl_data.json" if path.is_dir() else path
    kind = json.loads(file.read_text())["format"]
    file.write_text(json.dumps({"format": kind, "version": 99}))
    with pytest.raises(rd.DataError, match=f"{name}.* version 99 of the format '{kind}'.*Upgrade"):
        load(path)
