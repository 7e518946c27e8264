"""Whatever changes files or shared state happens whole or not at all, wherever Ctrl-C lands."""

import itertools
import os
import shutil
import signal
import sys
import threading

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.support.interrupts import uninterrupted
from tests.interrupts import interrupt_each_line
from tests.support import assert_same, assert_same_episodes, counters, join, run_python

OLD, NEW = counters(2, 3), counters(4, 1)
WRITERS = {
    "data": lambda episodes, path: rd.save(episodes, path, num_shards=2, overwrite=True),
    "buffer": lambda episodes, path: rd.ReplayBuffer(episodes, 9).save(path),
    "minari-v0": lambda episodes, path: rd.save(episodes, path, format="minari", overwrite=True),
    "rlds": lambda episodes, path: rd.save(episodes, path, format="rlds", overwrite=True),
    "flat.hdf5": lambda episodes, path: rd.save(episodes, path, overwrite=True),
}


def steps_of(source):
    return [x.tolist() for x in rd.transitions(source, flat=True)[:][:5]]


@pytest.mark.filterwarnings("ignore::rwrl_data.DataWarning")
@pytest.mark.parametrize("name", WRITERS)
def test_an_overwrite_leaves_the_old_or_the_new_dataset(tmp_path, name):
    WRITERS[name](OLD, tmp_path / "old" / name)
    path, found = tmp_path / "work" / name, set()
    allowed = [steps_of(OLD), steps_of(NEW)]

    def prepare():
        shutil.rmtree(path.parent, ignore_errors=True)
        shutil.copytree(tmp_path / "old", path.parent)

    def check(*_):
        found.add(allowed.index(steps_of(rd.load(path))))
        assert list(path.parent.rglob(".*")) == []

    interrupt_each_line(prepare, lambda _: WRITERS[name](NEW, path), check, repeats=1)
    assert found == {0, 1}


def test_a_small_file_and_a_cache_are_whole_or_absent(tmp_path):
    rd.save(OLD, tmp_path / "data")

    def write(_):
        rd.Normalizer.fit(rd.load(tmp_path / "data", cache=tmp_path / "out")).save(file)

    def check(*_):
        assert_same_episodes(rd.load(tmp_path / "data", cache=tmp_path / "out"), OLD)
        assert not file.exists() or rd.Normalizer.load(file).mean == rd.Normalizer.fit(OLD).mean

    file = tmp_path / "out/normalizer.json"
    interrupt_each_line(lambda: shutil.rmtree(tmp_path / "out", True), write, check, repeats=1)


def step(store, value, **options):
    x = np.float32([value, value + 100])
    add = store.add_step if isinstance(store, rd.ReplayBuffer) else store.add
    add(x, x + 0.5, x + 0.25, x + 1, **options)


def filled(kind):
    example = rd.Transition(np.float32(0), np.float32(0), 0, 1, np.float32(0))
    options = {"num_envs": 2, "autoreset": "next_step"}
    store = rd.ReplayBuffer(example, 6, **options) if kind == "buffer" else rd.Collector(**options)
    for value in range(5):
        step(store, value, terminated=[value % 2 == 0, False])
    return store


def future_of(store):
    """All that it holds during some more steps, of which many are whole episodes."""
    seen = []
    for value in range(5, 25):
        if value < 8 or value % 3 == 0:  # A lane keeps each row for three steps at least.
            episodes = store.episodes() if isinstance(store, rd.ReplayBuffer) else store.take()
            seen.append((steps_of(episodes), episodes.endings.tolist(), episodes.info))
        step(store, value, truncated=value > 6)
    return seen


MORE = rd.Episodes.from_episodes(
    rd.Episode(np.arange(n + 1, dtype="f4"), np.zeros(n, "f4"), np.ones(n), np.ones(n))
    for n in (2, 1, 1)
)
ROLLOUT = np.float32([[5, 105], [6, 106], [7, 200]])
CHANGES = {
    "step": lambda store: step(store, 5),
    "one-step episodes": lambda store: step(store, 50, terminated=True, episode_info={"a": [1, 2]}),
    "rollout": lambda store: store.add_steps(*[ROLLOUT] * 3, ROLLOUT + 1, truncated=ROLLOUT == 6),
    "reset": lambda store: store.reset(),
    "extend": lambda buffer: buffer.extend(MORE),
    "clear": lambda buffer: buffer.clear(),
    "take": lambda collector: collector.take(steps=3),
}


KINDS, TWICE = ["buffer", "collector"], [False, True]


@pytest.mark.parametrize(
    ("kind", "change", "twice"),
    [
        *itertools.product(KINDS, ["step", "one-step episodes", "reset"], TWICE),
        *itertools.product(KINDS, ["rollout"], [False]),
        *itertools.product(["buffer"], ["extend", "clear"], TWICE),
        *itertools.product(["collector"], ["take"], TWICE),
    ],
)
def test_a_buffer_or_a_collector_changes_whole_or_not_at_all(kind, change, twice):
    CHANGES[change](changed := filled(kind))
    allowed = [future_of(filled(kind)), *([] if change == "take" else [future_of(changed)])]

    def check(store, _):
        assert future_of(store) in allowed

    assert interrupt_each_line(lambda: filled(kind), CHANGES[change], check, twice=twice)


def test_a_ring_table_takes_all_columns_or_none():
    def check(ring, _):
        assert ring["x"].tolist() == ring["y"].tolist() and ring["x"].tolist() in ([0, 1], [1, 2])

    def prepare():
        return rd.RingTable.from_table({"x": [0, 1], "y": [0, 1]}, 2)

    interrupt_each_line(prepare, lambda ring: ring.add({"x": 2, "y": 2}), check)
    interrupt_each_line(prepare, lambda ring: ring.extend({"x": [2], "y": [2]}), check)


@pytest.mark.parametrize("change", ["sample", "update", "set_state"])
def test_a_sampler_gives_true_samples_and_keeps_whole_priorities(change):
    def prepare():
        sampler = rd.Prioritized(rd.transitions(buffer := filled("buffer")))
        sampler.update(sampler.keys, np.arange(1, 7))
        step(buffer, 5)
        return sampler

    def call(sampler):
        if change == "update":
            return sampler.update(sampler.keys, np.arange(11, 17))
        return sampler.sample(8) if change == "sample" else sampler.set_state(saved)

    def outcome(sampler):
        batch, _, weights = sampler.sample(200, rng=0)
        assert (batch.next_observation == batch.observation + 1).all()
        return batch.reward.tolist(), weights.tolist(), sampler.get_state()["priorities"]["largest"]

    saved, changed = rd.Prioritized(prepare().view).get_state(), prepare()
    call(changed)
    allowed = [outcome(prepare()), outcome(changed)]
    interrupt_each_line(prepare, call, lambda sampler, _: allowed.index(outcome(sampler)))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that a few batches reach the end of what was read ahead."""
    monkeypatch.setattr(sys.modules["rwrl_data.loading.batches"], "_CHUNK_BYTES", 300)


def stream(path):
    return rd.stream(path, 7, memory=20_000, flat=True)


LOADERS = {
    "batches": lambda path: rd.batches(rd.transitions(OLD).random_map(lambda b, rng: b), 3),
    "draws": lambda path: rd.batches(rd.transitions(filled("buffer")), 3),
    "stream": stream,
    "mix": lambda path: rd.mix(
        [
            stream(path),
            rd.transitions(OLD, flat=True),
            rd.transitions(rd.ReplayBuffer(OLD, 9), flat=True),
        ],
        [2, 1, 1],
        12,
    ),
}


@pytest.mark.parametrize("skipped", [0, 3])
@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_neither_repeats_nor_loses_a_batch(tmp_path, name, skipped):
    rd.save(counters(*[10] * 12), tmp_path)
    reference = LOADERS[name](tmp_path)
    expected = [(reference.get_state(), next(reference)) for _ in range(skipped + 3)][skipped:]

    def prepare():
        loader = LOADERS[name](tmp_path)
        for _ in range(skipped):
            next(loader)
        return loader

    def check(loader, batch):
        for state, following in expected[batch is not None :]:
            assert loader.get_state() == state
            assert_same(next(loader), following)
        loader.close()

    interrupt_each_line(prepare, next, check, repeats=1)


def test_a_mixture_resumes_all_its_sources_or_none(tmp_path):
    rd.save(counters(*[10] * 12), tmp_path)
    reference = LOADERS["mix"](tmp_path)
    allowed = [(reference.get_state(), next(reference)) for _ in range(4)][::3]

    def check(mixture, _):
        [following] = [batch for state, batch in allowed if state == mixture.get_state()]
        assert_same(next(mixture), following)

    resume = lambda mixture: mixture.set_state(allowed[1][0])  # noqa: E731
    interrupt_each_line(lambda: LOADERS["mix"](tmp_path), resume, check, repeats=1)


def test_a_read_error_in_a_mixed_stream_loses_no_row(tmp_path):
    rd.save(counters(*[10] * 12), tmp_path)
    calls = itertools.count()

    def view(episodes):
        if next(calls) in failing:
            raise OSError("The disk hiccups.")
        return rd.transitions(episodes)

    def rows():
        source = rd.stream(tmp_path, 3, memory=20_000, view=view, epochs=1)
        mixture = rd.mix([source], [1], 40)
        while True:
            try:
                yield next(mixture)
            except OSError:
                continue
            except StopIteration:
                return

    failing = {2, 4}
    found = join(list(rows()))
    assert next(calls) > 4
    assert_same(found, join(list(rows())))


def test_a_killed_forked_writer_leaves_no_lock_behind(tmp_path):
    code = """
import os, signal, sys, tqdm, rwrl_data as rd
from tests.support import counters
rd.save(counters(2), f"{sys.argv[1]}/first")
if not os.fork():
    tqdm.tqdm._get_free_pos = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # It holds the lock.
    rd.save(counters(2), f"{sys.argv[1]}/killed")
print(os.wait()[1])
signal.alarm(60)
rd.save(counters(2), f"{sys.argv[1]}/second")
"""
    assert run_python(code, tmp_path) == str(int(signal.SIGKILL))


def test_a_users_handler_runs_after_the_block_and_other_threads_need_none():
    events = []

    def change():
        with uninterrupted(), uninterrupted():
            if threading.current_thread() is threading.main_thread():
                os.kill(os.getpid(), signal.SIGTERM)
            events.append("changed")

    before = signal.signal(signal.SIGTERM, lambda *_: events.append("handled"))
    try:
        change()
        (thread := threading.Thread(target=change)).start()
        thread.join()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert events == ["changed", "handled", "changed"]
