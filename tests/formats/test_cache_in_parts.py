"""Caches that are written part by part, of remote data, and of many episodes."""

import concurrent.futures
import functools
import gc
import os
import pickle

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from rwrl_data.datasets import cache as cache_module
from rwrl_data.files.frames.frames import Frames
from rwrl_data.formats.passes.parts import PartSize
from rwrl_data.loading.order import LazyPermutation, Order
from rwrl_data.store import tables
from rwrl_data.store.text_tables import Texts
from tests import lerobot_files
from tests.formats.test_passes import Inline
from tests.support import assert_same, assert_same_episodes, files_in, http_server

COUNT = 8


def episode(number, length=None):
    length = length or 3 + number
    rng = np.random.default_rng(number)
    observation = {
        "camera": rng.integers(256, size=(length + 1, 16, 16, 3), dtype=np.uint8),
        "words": [[f"{number}é{t}", ""] for t in range(length + 1)],
    }
    steps, extras = rng.random((2, length)), {"task": [f"task {number % 3}"] * length}
    return rd.Episode(observation, *steps, np.ones(length), extras=extras, info={"n": number})


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(cache_module, "PartSize", functools.partial(PartSize, 1, 1))
    monkeypatch.setattr(tables, "_BYTES_A_TASK", 1000)


@pytest.fixture
def data(tmp_path):
    rd.save(map(episode, range(COUNT)), tmp_path / "data", num_shards=COUNT)
    return tmp_path / "data"


@pytest.fixture
def robot(tmp_path):
    return lerobot_files.write(tmp_path / "robot", lengths=(6, 4, 5))


def true_frames(folder):
    videos = lerobot_files.videos_in(folder)
    return np.concatenate([lerobot_files.decoded_from_the_start(x) for x in videos])


def frames(episodes):
    return rd.chunks(episodes, 1)[:].observation["images"]["top"]


@pytest.mark.parametrize(("images", "workers"), [("decoded", 2), ("jpeg", Inline(times=2))])
def test_it_does_not_depend_on_the_workers(data, tmp_path, images, workers):
    alone = rd.load(data, cache=tmp_path / "a", images=images)
    dataset = rd.open_dataset(data)
    dataset = rd.open_dataset(dataset, cache=tmp_path / "b", images=images, workers=workers)
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")
    assert "workers=" not in repr(dataset) and len(pickle.loads(pickle.dumps(dataset))) == COUNT
    assert alone.fingerprint == rd.Episodes.concatenate([alone]).fingerprint
    assert alone.info == tuple({"n": n} for n in range(COUNT))
    if images == "decoded":
        assert alone.fingerprint == rd.load(data).fingerprint
        assert_same_episodes(dataset, list(map(episode, range(COUNT))))
    else:
        assert len(list((tmp_path / "a").glob("*/content*"))) == COUNT
        for number, found in enumerate(alone):
            errors = found.observation["camera"] - np.int16(episode(number).observation["camera"])
            assert np.abs(errors).mean() < 10


@pytest.mark.parametrize("most", [3, COUNT + 2])  # While writing the parts, and while joining.
def test_it_goes_on_from_what_is_finished(data, tmp_path, most):
    rd.load(data, cache=tmp_path / "a", workers=(whole := Inline()))
    with pytest.raises(concurrent.futures.BrokenExecutor):
        rd.load(data, cache=tmp_path / "b", workers=Inline(most=most))
    assert all(name.startswith(".") for name in os.listdir(tmp_path / "b"))
    rd.load(data, cache=tmp_path / "b", workers=(rest := Inline()))
    assert rest.tasks == whole.tasks - min(most, COUNT)
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")


@pytest.mark.parametrize("name", ["slab0", "7-*-rows0"])
def test_unfinished_files_that_were_cut_short_are_never_used(data, tmp_path, name):
    with pytest.raises(concurrent.futures.BrokenExecutor):
        rd.load(data, cache=tmp_path / "b", workers=Inline(most=COUNT + 2))
    [file] = (tmp_path / "b").glob(f".*/{name}")
    os.truncate(file, 10)
    with pytest.raises(rd.DataError, match="cut short"):
        rd.load(data, cache=tmp_path / "b")
    assert_same_episodes(rd.load(data, cache=tmp_path / "b"), rd.load(data))


def test_a_file_of_frames_that_is_cut_short_is_rebuilt(data, tmp_path):
    rd.load(data, cache=tmp_path / "a", images="jpeg")
    before = files_in(tmp_path / "a")
    os.truncate(*(tmp_path / "a").glob("*/content5"), 10)
    rd.load(data, cache=tmp_path / "a", images="jpeg")
    assert files_in(tmp_path / "a") == before


def test_its_texts_serve_wherever_those_in_memory_do(data, tmp_path):
    def uses(episodes):
        buffer = rd.ReplayBuffer(episodes, 100)
        buffer.extend(episodes)
        yield from (episodes + episodes, buffer.episodes())
        yield episodes.relabel(reward=lambda x: x.extras["task"] == "task 1")
        yield episodes.replace(observation=lambda x: x["words"][:, 0])

    mapped, held = (rd.load(data, cache=x)[[5, 1, 1]] for x in (tmp_path / "a", None))
    assert mapped.fingerprint == held.fingerprint
    assert_same(mapped.to_arrays(), held.to_arrays())
    for found, wanted in zip(uses(mapped), uses(held), strict=True):
        assert_same_episodes(found, wanted)


def test_workers_need_a_cache_and_commands_have_them(data, tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="workers= has no effect.*cache="):
        rd.load(data, workers=2)
    with pytest.raises(ValueError, match="workers"):
        rd.load(data, cache=tmp_path / "a", workers=0)
    asked = []
    monkeypatch.setattr(
        cache_module,
        "_write",
        lambda *x, write=cache_module._write: write(*x[:2], asked.append(x[2])),
    )
    main(["inspect", str(data), "--cache", str(tmp_path / "a"), "--workers", "1"])
    assert asked == [1]


def test_remote_frames_stay_at_the_url_and_its_login_is_not_stored(robot, tmp_path):
    with http_server(tmp_path) as server:
        url = f"{server.url}/robot/meta/info.json".replace("://", "://me:sesame@")
        rd.load(url, cache=tmp_path / "a")
        stored = b"".join(files_in(tmp_path / "a").values())
        assert b"sesame" not in stored and not list((tmp_path / "a").glob("*/content*"))
        server.requests.clear()
        episodes = rd.load(url, cache=tmp_path / "a")
        assert len(server.requests) <= 2 * len(files_in(robot)) + 8
        for each in (episodes, pickle.loads(pickle.dumps(episodes))):
            assert_same(frames(each), true_frames(robot))
            [[first, *_]] = each._store.catalog.frames.values()
            assert "me:sesame@" in first.track.source.path


def test_a_first_batch_touches_only_its_own_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "PartSize", PartSize)
    rd.save((episode(n, 2) for n in range(60)), tmp_path / "data")
    rd.load(tmp_path / "data", cache=tmp_path / "a", images="jpeg")

    def count_frames():
        gc.collect()
        return sum(type(x) is Frames for x in gc.get_objects())

    read, text_at, before = [], Texts._text_at, count_frames()
    monkeypatch.setattr(Texts, "_text_at", lambda self, n: read.append(n) or text_at(self, n))
    episodes = rd.load(tmp_path / "data", cache=tmp_path / "a", images="jpeg")
    view = rd.chunks(episodes.split(0.5)[0][10:], 2, extras=["task"])
    assert len(view[[0, 30]].extras["task"]) == 2
    assert len(read) < 20 and count_frames() - before < 5


@pytest.mark.parametrize("size", [1, 20, 70_001])
def test_a_lazy_permutation_is_the_whole_one(size):
    order, found = Order(4, seed=3, shard=(1, 2)), []
    lazy = LazyPermutation(order, size, 7)
    while len(found) < size:
        found += lazy[len(found) : len(found) + 1000].tolist()
    assert found == order.permutation(size, 7).tolist()
    for start in (size // 2, 0, size - 1):
        assert lazy[start : start + 1].tolist() == [found[start]]


def test_batches_do_not_depend_on_whether_their_order_is_lazy(robot, monkeypatch):
    view = rd.chunks(rd.load(robot), 1, extras=["index"])
    whole = list(rd.batches(view, 4, epochs=3))
    monkeypatch.setitem(rd.batches.__globals__, "_LAZILY_SHUFFLED_SAMPLES", 1)
    assert_same(list(rd.batches(view, 4, epochs=3)), whole)
