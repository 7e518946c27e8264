"""What the graph holds, measured in a fresh process."""

import warnings

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data import rwrl
from tests.support import assert_same, counter_values, counters, from_tf, run_python

MEASURED = """
import sys, numpy as np, rwrl_data as rd, tensorflow as tf
megabytes = lambda name: int(open("/proc/self/status").read().split(name)[1].split()[0]) // 1000
tiny = rd.Episodes.from_episodes([rd.Episode([0, 1], [0], [0], [1])])
next(iter(rd.tf_dataset(tiny, 1)))  # TensorFlow's own start is not the graph's memory.
source = {source}
before = megabytes("VmRSS:")
print(sum(len(x.data.reward) for x in rd.tf_dataset(source, 256, epochs=1, {options})))
print(megabytes("VmHWM:") - before)
"""


def measured(path, options="", source="sys.argv[1]"):
    """The samples of an epoch, and the most megabytes that making them took."""
    return map(int, run_python(MEASURED.format(source=source, options=options), path).split())


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """60 episodes of 1,000 frames: 1.3 GB."""
    path, pixels = tmp_path_factory.mktemp("frames"), np.ones((1001, 84, 84, 3), np.uint8)
    episode = rd.Episode({"pixels": pixels}, np.zeros(1000), np.zeros(1000), np.ones(1000))
    rd.save([episode] * 60, path, num_shards=6)
    yield path
    for file in path.iterdir():
        file.unlink()


@pytest.mark.parametrize(
    ("options", "source", "most"),
    [
        ("", "sys.argv[1]", 2000),
        ("memory='600MB', frame_stack=2", "sys.argv[1]", 600),
        ("memory='300MB'", "rd.load(sys.argv[1])[1:]", 300),
    ],
)
def test_frames_stay_within_the_memory(frames, options, source, most):
    samples, megabytes = measured(frames, options, source)
    assert samples == (59_000 if "load" in source else 60_000)
    assert megabytes < most


def test_a_cache_is_mapped_and_not_copied(tmp_path):
    episode = rd.Episode(np.ones((1001, 1000), np.float32), *np.ones((3, 1000)))
    rd.save([episode] * 50, tmp_path / "data")
    rd.open_dataset(tmp_path / "data", cache=tmp_path / "cache")
    code = """
import sys, rwrl_data as rd
megabytes = lambda name: int(open("/proc/self/status").read().split(name)[1].split()[0]) // 1000
next(iter(rd.tf_dataset(rd.Episodes.from_episodes([rd.Episode([0, 1], [0], [0], [1])]), 1)))
before = megabytes("RssAnon:")
batches = iter(rd.tf_dataset(sys.argv[1] + "/data", 8, cache=sys.argv[1] + "/cache"))
next(batches)
print(megabytes("VmHWM:") - megabytes("RssFile:") - before)
"""
    assert int(run_python(code, tmp_path)) < 60  # Of 200.


def test_episodes_that_are_shared_give_the_same_samples():
    episodes, options = counters(5, 9, 30)[1:], {"epochs": 2, "extras": "return_to_go"}
    found = [from_tf(rd.tf_dataset(episodes, 4, memory=x, **options)) for x in (900, "2GB")]
    assert_same(*found)


def test_memory_does_not_grow_with_n(tmp_path):
    rd.save(counters(*[3000] * 4), tmp_path)
    (_, few), (samples, many) = (measured(tmp_path, f"n_step={n}") for n in (2, 1000))
    assert samples == 12_000 and many < few + 20


def test_one_warning_says_where_memory_cuts_the_shuffle_buffer(tmp_path):
    folder = tmp_path / "combined_challenge_none/walker/walk/1_percent"
    rd.save(counters(*[100] * 200), folder, num_shards=4)
    ways = [
        lambda **options: rwrl.dataset(tmp_path, None, "walker", "walk", "1_percent", **options),
        lambda **options: rd.tf_sequences(folder, 8, 2, **options),
        lambda **options: rd.tf_dataset(folder, 8, epochs=1, **options),
    ]
    for make in ways:
        with pytest.warns(
            UserWarning, match="'1MB' cuts the shuffle buffer.* asks for 200"
        ) as said:
            dataset = make(memory="1MB")
        [warning] = [x for x in said if "memory" in str(x.message)]
        assert warning.filename == __file__
    assert sorted(from_tf(dataset).observation["x"][:, 0]) == counter_values(*[100] * 200)
    advised = str(warning.message).split("Raise memory to ")[1].split(", or")[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "memory")
        for options in ({}, {"memory": advised}, {"memory": "1MB", "shuffle_buffer_size": 200}):
            ways[2](**options)
        ways[2](memory="1MB", shuffle=False)
    with pytest.warns(UserWarning, match="too small for one episode"):
        assert len(from_tf(ways[2](memory=1000)).reward) == 20_000
    with pytest.raises(ValueError, match="like '1GB'"):
        ways[2](memory="plenty")
