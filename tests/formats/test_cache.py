import concurrent.futures
import copy
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.core.episodes import episode_store
from rwrl_data.datasets import cache as cache_module
from rwrl_data.store import fixed
from tests.support import (
    assert_same,
    assert_same_episodes,
    counter,
    counter_values,
    counters,
    http_server,
    random_episodes,
    run_python,
)


@pytest.fixture
def data(tmp_path):
    rd.save(counters(*[300] * 10), tmp_path / "data", num_shards=2)
    return tmp_path / "data"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def entries(cache):
    return sorted(path for path in cache.iterdir() if path.is_dir())


def identity(cache):
    return [(x.stat().st_ino, x.stat().st_mtime_ns) for x in sorted(cache.glob("*/*"))]


@pytest.mark.parametrize("seed", range(8))
def test_any_episodes_come_back_from_it_by_every_way(tmp_path, cache, seed, monkeypatch):
    monkeypatch.setattr("rwrl_data.formats.reader.PIECE_BYTES", 500)
    episodes = rd.Episodes.from_episodes(random_episodes(seed), metadata={"by": ["me", 1]})
    rd.save(episodes, tmp_path / "data")
    for _ in range(2):
        loaded = rd.load(tmp_path / "data", cache=cache)
        assert_same_episodes(loaded, episodes)
        assert loaded.metadata == episodes.metadata
    assert_same_episodes(rd.open_dataset(tmp_path / "data", cache=cache), episodes)
    assert_same_episodes(pickle.loads(pickle.dumps(loaded[::-1])), episodes[::-1])
    for mapped, held in ((loaded, episodes), (loaded[::-2], episodes[::-2])):
        assert_same(rd.transitions(mapped, n_step=3)[:], rd.transitions(held, n_step=3)[:])
        assert_same(rd.windows(mapped, 3, pad=True)[:], rd.windows(held, 3, pad=True)[:])
        assert_same(mapped.returns(gamma=0.9), held.returns(gamma=0.9))


def test_a_later_opening_maps_what_the_first_wrote(data, cache):
    rd.load(data, cache=cache)
    before = identity(cache)
    (data.parent / "link").symlink_to(data)
    for path in (data, data.parent / "link", data / "../data"):
        episodes = rd.load(path, cache=cache)
    assert identity(cache) == before
    with pytest.raises(ValueError, match="read-only"):
        episodes[0].reward[0] = 1


def test_selections_share_the_rows_and_pickle_as_a_path(data, cache):
    episodes = rd.load(data, cache=cache)
    for part in (episodes, episodes[[7, 2]], episodes[::3][1:], *episodes.split(0.5)):
        assert np.shares_memory(episode_store(part).slabs[0], episode_store(episodes).slabs[0])
        pickled = pickle.dumps(rd.transitions(part))
        assert len(pickled) < 3000
        assert_same(pickle.loads(pickled)[:], rd.transitions(part)[:])
        assert_same_episodes(copy.deepcopy(part), part)


def test_a_pickle_never_gives_other_episodes(data, cache):
    held = rd.load(data, cache=cache)
    pickled = pickle.dumps(held)
    rd.save([counter(5, 300)] * 10, data, num_shards=2, overwrite=True)
    assert rd.load(data, cache=cache)[0].reward[0] == 50_000.25
    assert_same_episodes(held, counters(*[300] * 10))
    with pytest.raises(rd.DataError, match="holds other episodes now"):
        pickle.loads(pickled)


def test_a_state_needs_no_pass_and_is_that_of_the_same_episodes_in_memory(data, cache, monkeypatch):
    in_memory = rd.batches(rd.transitions(rd.load(data)), 7)
    next(in_memory)
    state, episodes = in_memory.get_state(), rd.load(data, cache=cache)
    monkeypatch.setattr(fixed, "digest_of", None)
    mapped = rd.batches(rd.transitions(episodes), 7)
    mapped.set_state(json.loads(json.dumps(state)))
    assert_same(next(mapped), next(in_memory))
    first, second = (rd.batches(rd.transitions(x), 7).get_state() for x in episodes.split(0.5))
    assert first["data"] != second["data"]


def test_it_is_not_stale_though_size_and_time_are_as_before(tmp_path, cache):
    def write(reward):
        arrays = {"observations": np.arange(3.0), "actions": np.zeros(3), "terminals": [0, 0, 1]}
        np.savez(tmp_path / "flat.npz", **arrays, rewards=np.full(3, reward))
        os.utime(tmp_path / "flat.npz", (1e9, 1e9))

    for reward in (1.0, 2.0):
        write(reward)
        assert rd.load(tmp_path / "flat.npz", cache=cache).returns().tolist() == [3 * reward]
    assert len(entries(cache)) == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_follows_shards_that_come_and_go(data, cache):
    shard = data / "episodes.tfrecord-00001-of-00002"
    content = shard.read_bytes()
    assert len(rd.load(data, cache=cache)) == 10
    shard.unlink()
    with pytest.raises(rd.DataError, match="00001-of-00002"):
        rd.load(data, cache=cache)
    assert len(rd.load(data, cache=cache, allow_missing=True)) == 5
    shard.write_bytes(content)
    assert len(rd.load(data, cache=cache, allow_missing=True)) == 10


def test_it_follows_a_remote_file(data, cache):
    with http_server(data.parent) as server:
        for number in (0, 5):
            rd.save([counter(number, 300)] * 10, data, num_shards=2, overwrite=True)
            for _ in range(2):
                episodes = rd.load(f"{server.url}/data/", cache=cache)
                assert episodes[0].reward[0] == 10_000 * number + 0.25


def test_each_set_of_options_has_its_entry_and_its_warnings(tmp_path, cache):
    zeros = dict.fromkeys(["actions", "rewards", "terminals"], np.zeros(3000))
    np.savez(tmp_path / "flat.npz", observations=np.arange(3000.0), **zeros)
    for _ in range(2):
        with pytest.warns(rd.DataWarning, match="time_limit="):
            assert len(rd.load(tmp_path / "flat.npz", cache=cache)) == 1
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert len(rd.load(tmp_path / "flat.npz", cache=cache, time_limit=1000)) == 3
    assert len(entries(cache)) == 2


@pytest.mark.parametrize("name", ["slab0", "header.json"])
@pytest.mark.parametrize("kept", [None, 0, -1])
def test_an_entry_that_is_cut_short_is_rebuilt(data, cache, name, kept):
    rd.load(data, cache=cache)
    path = entries(cache)[0] / name
    content = path.read_bytes()
    path.unlink()
    if kept is not None:
        path.write_bytes(content[:kept])
    assert_same_episodes(rd.load(data, cache=cache), rd.load(data))
    assert path.read_bytes() == content


def test_an_entry_of_another_version_is_rebuilt(data, cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cache_module, "_VERSION", "0")
        rd.load(data, cache=cache)
    before = identity(cache)
    assert len(rd.load(data, cache=cache)) == 10
    assert identity(cache) != before


def test_one_of_several_processes_writes_it(data, cache):
    code = (
        "import os, sys, rwrl_data as rd; print(flush=True); input();"
        "episodes = rd.load(sys.argv[1], cache=sys.argv[2]);"
        "[slab] = {x.split()[4] for x in open('/proc/self/maps') if 'slab0' in x};"
        "print(slab, episodes.returns().sum())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-c", code, data, cache], **pipes) for _ in "123"]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    outputs = {child.communicate()[0].strip() for child in children}
    inode = (entries(cache)[0] / "slab0").stat().st_ino
    assert outputs == {f"{inode} {rd.load(data).returns().sum()}"}


def test_a_failed_write_leaves_no_entry(data, cache):
    shard = data / "episodes.tfrecord-00001-of-00002"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(rd.DataError, match="checksum"):
        rd.load(data, cache=cache)
    assert not entries(cache)
    for _ in range(2):
        with pytest.warns(rd.DataWarning, match="Skipped 1"):
            assert rd.load(data, cache=cache, skip_damaged=True).metadata["skipped_records"] == 1


@pytest.mark.parametrize("inner", [".", "cache", "a/b"])
def test_it_may_lie_in_the_datasets_folder(data, inner):
    rd.load(data, cache=data / inner)
    before = identity(data / inner)
    assert len(rd.load(data, cache=data / inner)) == 10
    assert identity(data / inner) == before


def test_a_stream_reads_it_and_resumes(data, cache):
    first, second = (rd.stream(data, 64, cache=cache, memory="100kB", epochs=1) for _ in "12")
    seen = [next(first) for _ in range(20)]
    second.set_state(first.get_state())
    values = np.concatenate([batch.observation["x"][:, 0] for batch in (*seen, *second)])
    assert sorted(values) == counter_values(*[300] * 10)


def test_what_is_no_local_folder_is_refused(data, tmp_path):
    for wrong in (True, "gs://bucket/cache"):
        with pytest.raises(TypeError, match="local folder"):
            rd.load(data, cache=wrong)
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="cache"):
        rd.load(data, cache=tmp_path / "file")


LIMITED = """
import resource, sys, numpy as np, rwrl_data as rd
name, limit = sys.argv[3:]
used = {"NOFILE": 0, "DATA": int(open("/proc/self/statm").read().split()[5]) * 4096}[name]
resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (used + int(limit),) * 2)
try:
    print(rd.transitions(rd.load(sys.argv[1], cache=sys.argv[2]))[-1].observation["x599"].sum())
except OSError as error:
    print(error.strerror)
"""


def test_it_opens_under_a_ulimit_and_a_failure_to_open_leaves_it(tmp_path, cache):
    observation = {f"x{n}": np.full((101, 300), n, np.float32) for n in range(600)}
    rd.save(
        [rd.Episode(observation, np.zeros(100), np.zeros(100), np.ones(100))], tmp_path / "wide"
    )
    assert run_python(LIMITED, tmp_path / "wide", cache, "NOFILE", 100) == "179700.0"
    [entry] = entries(cache)
    inode = entry.stat().st_ino
    assert run_python(LIMITED, tmp_path / "wide", cache, "DATA", 40 * 2**20) == "179700.0"
    assert run_python(LIMITED, tmp_path / "wide", cache, "NOFILE", 12) == "Too many open files"
    assert entry.stat().st_ino == inode
    assert_same_episodes(
        rd.open_dataset(tmp_path / "wide", cache=cache), rd.load(tmp_path / "wide")
    )


def test_distinct_texts_are_neither_held_while_writing_nor_on_opening(tmp_path, cache, monkeypatch):
    def episode(number):
        texts = [f"{number} {t} {'é' * 100}" * (t % 9 > 0) for t in range(501)]
        return rd.Episode(texts, np.zeros(500), np.zeros(500), np.ones(500))

    rd.save(map(episode, range(200)), tmp_path / "texts")
    monkeypatch.setattr("rwrl_data.formats.reader.PIECE_BYTES", 2**16)
    monkeypatch.setattr("rwrl_data.store.text_tables._REMEMBERED_BYTES", 2**16)
    monkeypatch.setattr("rwrl_data.store.mapped._DIGESTED_BYTES", 2**16)
    tracemalloc.start()
    dataset = rd.open_dataset(tmp_path / "texts", cache=cache)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 6 * 2**20  # The texts take 20 MB.
    assert_same_episodes([dataset[150], rd.load(dataset)[3]], [episode(150), episode(3)])


@pytest.mark.parametrize("lock", ["pass", "raise OSError(37, 'No locks available')"])
def test_writers_whose_lock_fails_or_excludes_no_one_make_one_sound_entry(data, cache, lock):
    code = f"""
import fcntl, os, sys, time, rwrl_data as rd, rwrl_data.datasets.cache as cache
def flock(*_): {lock}
def slowly(*arguments, write=cache.write_slab_files):
    write(*arguments)
    open(f"{{sys.argv[2]}}.{{os.getpid()}}", "w").close()
    while sum(x.startswith("cache.") for x in os.listdir(os.path.dirname(sys.argv[2]))) < 3:
        time.sleep(0.01)
fcntl.flock, cache.write_slab_files = flock, slowly
print(rd.load(sys.argv[1], cache=sys.argv[2]).fingerprint)
"""
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = set(pool.map(lambda _: run_python(code, data, cache), range(3)))
    assert found == {rd.load(data).fingerprint} and len(os.listdir(cache)) == 1


def test_what_a_killed_writer_left_is_removed(data, cache):
    code = (
        "import os, sys, rwrl_data as rd, rwrl_data.store.mapped as mapped;"
        "mapped.SlabFiles.digest = lambda _: os._exit(0); rd.load(sys.argv[1], cache=sys.argv[2])"
    )
    run_python(code, data, cache)
    assert any(x.is_dir() and x.name.endswith(".partial") for x in cache.iterdir())
    rd.load(data, cache=cache)
    assert len(os.listdir(cache)) == 1
