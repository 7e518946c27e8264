"""Streams and graphs from any format, from a `Dataset` and from a cache."""

import tracemalloc

import numpy as np
import pytest

import rwrl_data as rd
from tests.support import assert_same, counter, counters, from_tf, join

EPISODES = counters(*[30, 7, 50] * 8).replace(observation=lambda o: o["x"])
IN_ORDER = {"epochs": 1, "shuffle": False}
READERS = {
    "stream": lambda source, **options: join(rd.stream(source, 16, **IN_ORDER, **options)),
    "graph": lambda source, **options: from_tf(rd.tf_dataset(source, 16, **IN_ORDER, **options)),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*Pass cache=FOLDER")


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("name", ["shards", "flat.hdf5"])
def test_a_path_a_dataset_and_a_cache_give_the_same(tmp_path, read, name):
    rd.save(EPISODES, path := tmp_path / name)
    options = {"n_step": 2, "extras": "episode_index"}
    expected, cache = rd.transitions(rd.load(path), **options)[:], tmp_path / "cache"
    # In so little memory, a graph reads other formats from temporary shards.
    assert_same(read(path, memory="50kB", **options), expected, 1e-6)
    assert_same(read(rd.open_dataset(path), **options), expected, 1e-6)
    assert_same(read(rd.open_dataset(path), cache=cache, **options), expected, 1e-6)
    assert any(cache.iterdir())


def test_sequences_from_a_cached_dataset(tmp_path):
    rd.save(EPISODES, tmp_path / "data")
    dataset = rd.open_dataset(tmp_path / "data", cache=tmp_path / "cache")
    graphs = (rd.tf_sequences(source, 1000, 4, **IN_ORDER) for source in (dataset, EPISODES))
    assert_same(*(next(graph.as_numpy_iterator()) for graph in graphs))


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_readers_warning_reaches_the_user(tmp_path, read, is_cached):
    rd.save(EPISODES, tmp_path / "data")
    [shard] = tmp_path.glob("data/episodes*")
    shard.write_bytes(shard.read_bytes()[:-10])
    cache = tmp_path / "cache" if is_cached else None
    with pytest.warns(rd.DataWarning, match="Skipped 1 damaged record"):
        found = read(rd.open_dataset(shard.parent, skip_damaged=True), cache=cache)
    assert len(found.reward) == EPISODES.num_transitions - 50


def peak_megabytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def wide_episodes():
    """40 MB."""
    for number in range(100):
        episode = counter(number, 100)
        observation = np.tile(episode.observation["x"], 1000)
        yield rd.Episode(observation, episode.action, episode.reward, episode.discount)


@pytest.mark.parametrize("options", [{}, {"num_shards": 3}, {"compress": True}])
def test_a_generator_is_saved_in_bounded_memory(tmp_path, options):
    assert peak_megabytes(lambda: rd.save(wide_episodes(), tmp_path, **options)) < 5
    assert len(rd.open_dataset(tmp_path)) == 100


@pytest.mark.filterwarnings("ignore:memory=")
def test_another_format_is_read_in_bounded_memory(tmp_path):
    rd.save(wide_episodes(), path := tmp_path / "flat.hdf5")
    rd.tf_dataset(EPISODES, 1)  # Importing is no part of it.
    assert peak_megabytes(lambda: sum(1 for _ in rd.stream(path, 16, memory="25MB", epochs=1))) < 25
    assert peak_megabytes(lambda: rd.tf_dataset(path, 16, memory="25MB")) < 25


def test_a_large_file_is_copied_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    for steps, copies in ((9000, 1), (9000, 1), (9001, 2)):
        if len(list(scratch.glob("rwrl_data-*"))) < copies:
            rd.save(counters(*[steps] * 9), tmp_path / "flat.hdf5", overwrite=True)
        found = from_tf(rd.tf_dataset(tmp_path / "flat.hdf5", 999, memory="8MB", epochs=1))
        assert (len(found.reward), len(list(scratch.glob("rwrl_data-*")))) == (9 * steps, copies)
