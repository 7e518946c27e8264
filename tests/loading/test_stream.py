import gc
import http.server
import itertools
import json
import signal
import threading
import tracemalloc
import warnings

import numpy as np
import pytest
import tree

import rwrl_data as rd
from tests.support import (
    RangeHandler,
    assert_same,
    counter,
    counter_values,
    counters,
    extras_of,
    http_server,
    join,
    random_episodes,
    run_python,
)

LENGTHS = [1, 7, 40] * 20
SMALL = 30_000  # About ten blocks.


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "gzipped"])
def folder(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("shards")
    rd.save(counters(*LENGTHS), path, num_shards=6, compress=request.param)
    return path


def values(batches):
    return [int(x) for batch in batches for x in batch.observation["x"][:, 0]]


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("rwrl_data")]


@pytest.mark.parametrize("memory", [SMALL, "1GB"])
def test_each_epoch_gives_each_transition_once(folder, memory):
    batches = list(rd.stream(folder, 50, memory=memory, epochs=3))
    assert [len(batch.reward) for batch in batches] == [50] * 57 + [30]
    epochs = np.reshape(values(batches), (3, -1)).tolist()
    assert all(sorted(epoch) == counter_values(*LENGTHS) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert len({x // 100_000 for x in epochs[0][:200]}) >= 3  # Shards.
    assert values(rd.stream(folder, 50, memory=memory, epochs=1, shuffle=False)) == counter_values(
        *LENGTHS
    )
    assert len(list(rd.stream(folder, 50, memory=memory, epochs=1, drop_remainder=True))) == 19


@pytest.mark.parametrize("seed", range(8))
def test_it_agrees_with_the_views(tmp_path, seed):
    listed = random_episodes(seed, text=seed % 2 == 0) * 9
    rd.save(listed, tmp_path, num_shards=3)
    episodes, extras = rd.load(tmp_path), extras_of(listed)
    if seed % 2:
        options, view = {"n_step": 3}, rd.transitions(episodes, n_step=3, extras=extras)
    else:
        options, view = {"length": 4, "pad": True}, rd.windows(episodes, 4, pad=True, extras=extras)
    memory = 6 * 42 * (episodes.layout.row_bytes + 1500)
    found = join(rd.stream(tmp_path, 5, memory=memory, epochs=1, extras=extras, **options))
    keys = [
        found.extras[name].reshape(len(view), -1)[:, 0] for name in ("timestep", "episode_index")
    ]
    assert_same(tree.map_structure(lambda x: x[np.lexsort(keys)], found), view[:])


def test_readers_share_every_transition_once(folder):
    shares = [
        values(rd.stream(folder, 8, memory=SMALL, epochs=1, seed=n, shard=(n, 7))) for n in range(7)
    ]
    assert sorted(itertools.chain(*shares)) == counter_values(*LENGTHS)
    assert list(rd.stream(folder, 8, epochs=1, shard=(70, 71))) == []


@pytest.mark.parametrize("memory", [45_000, "1 MiB"])
def test_resume_at_every_position(folder, memory):
    def make():
        return rd.stream(folder, 90, memory=memory, epochs=2, seed=None)

    original = make()
    states, batches = [original.get_state()], []
    for batch in original:
        batches.append(batch)
        states.append(original.get_state())
    for position, state in enumerate(states):
        resumed = make()
        resumed.set_state(json.loads(json.dumps(state)))
        assert values(resumed) == values(batches[position:])
    assert len(json.dumps(states[-1])) < 500


def test_a_state_of_other_data_or_options_is_refused(folder, tmp_path):
    state = rd.stream(folder, 8).get_state()
    rd.save(counters(*LENGTHS).replace(reward=np.negative), tmp_path, num_shards=6)
    for message, other in {
        "other data": rd.stream(tmp_path, 8),
        "memory": rd.stream(folder, 8, memory=SMALL),
    }.items():
        with pytest.raises(ValueError, match=message):
            other.set_state(state)


def test_http(folder):
    with http_server(folder) as server:
        found = values(rd.stream(server.url, 64, memory=4 * SMALL, epochs=1))
    assert found == values(rd.stream(folder, 64, memory=4 * SMALL, epochs=1))


@pytest.mark.parametrize(
    ("batch_size", "options", "samples"),
    [(32, {}, 80_000), (70, {"length": 8, "stride": 8}, 10_000)],
)
def test_it_stays_within_its_budget(tmp_path, batch_size, options, samples):
    rd.save(counters(*[200] * 200).replace(observation=lambda o: np.tile(o["x"], 100)), tmp_path)
    tracemalloc.start()
    batches = rd.stream(tmp_path, batch_size, memory="4MB", epochs=2, **options)
    assert sum(len(batch.reward) for batch in batches) == samples
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6


def test_a_workers_error_reaches_the_caller_and_no_thread_stays(tmp_path):
    gc.collect()
    before = our_threads()
    rd.save(counters(*LENGTHS), tmp_path)
    dropped = rd.stream(tmp_path, 8, memory=SMALL)
    next(dropped)
    assert len(our_threads()) == len(before) + 1
    del dropped
    assert our_threads() == before

    [path] = tmp_path.glob("episodes*")
    sound = path.read_bytes()
    path.write_bytes(sound[:-20] + b"\xff" + sound[-19:])
    iterator, seen = rd.stream(tmp_path, 8, memory=SMALL, epochs=1), []
    with pytest.raises(rd.DataError, match="record 59: the record's checksum"):
        seen.extend(iterator)
    assert our_threads() == before
    path.write_bytes(sound)
    assert sorted(values([*seen, *iterator])) == counter_values(*LENGTHS)


def test_many_shards_few_descriptors_an_interrupt_and_an_exit(tmp_path):
    rd.save(counters(*[3] * 769), tmp_path, num_shards=769)
    code = """
import resource, signal, sys, threading, rwrl_data as rd
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
signal.signal(signal.SIGALRM, signal.default_int_handler)
print(sum(len(x.reward) for x in rd.stream(sys.argv[1], 9, epochs=1)), len(rd.load(sys.argv[1])))
try:
    for _ in rd.stream(sys.argv[1], 9, memory="100kB"):
        signal.getitimer(0)[0] or signal.setitimer(0, 0.05)
except KeyboardInterrupt:
    pass
print(threading.active_count(), "tensorflow" in sys.modules)
kept = rd.stream(sys.argv[1], 9, memory="100kB")
next(kept)
print(sum(len(x.data.reward) for x in rd.tf_dataset(sys.argv[1], 9, epochs=1)))
"""
    assert run_python(code, tmp_path).split() == ["2307", "769", "1", "False", "2307"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "lots"}, "like '1GB'"),
        ({"memory": 2000}, "episodes of .* and batches of 256 need at least"),
        ({"length": 41}, "no samples"),
        ({"length": 2, "n_step": 2}, "either"),
        ({"pad": True}, "need length"),
    ],
)
def test_a_bad_option_is_refused(folder, options, message):
    with pytest.raises(ValueError, match=message):
        next(rd.stream(folder, 4, **options))


@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS[1:]])
def test_a_dataset_that_is_replaced_meanwhile_is_refused(tmp_path, lengths):
    rd.save(counters(*LENGTHS), tmp_path)
    iterator = rd.stream(tmp_path, 8, memory=SMALL, epochs=1)
    rd.save(counters(*lengths).replace(reward=np.negative), tmp_path, overwrite=True)
    with pytest.raises(rd.DataError, match="has changed since"):
        next(iterator)


def test_large_blocks_that_share_memory_hold_their_own_episodes(tmp_path):
    # Large enough for the thread that touches fresh pages, which overwrites what it touches.
    lengths = [1, 999, 30, 2500] * 12
    wide = counters(*lengths).replace(observation=lambda o: np.repeat(o["x"][:, :1] + 0.1, 800, 1))
    rd.save(wide, tmp_path)
    assert rd.load(tmp_path).fingerprint == wide.fingerprint
    expected = np.float32(counter_values(*lengths)) + np.float32(0.1)
    batches = list(rd.stream(tmp_path, 500, memory="130MB", epochs=2))
    assert all((x.observation == x.observation[:, :1]).all() for x in batches)
    found = np.concatenate([x.observation[:, 0] for x in batches]).reshape(2, -1)
    assert (np.sort(found) == np.sort(expected)).all()


def test_a_forked_child_goes_on_where_its_parent_was(folder):
    code = """
import os, sys, rwrl_data as rd
stream = rd.stream(sys.argv[1], 8, memory=30_000, epochs=1)
next(stream)
child = os.fork()
if child:
    os.wait()
print(*[x for batch in stream for x in batch.observation["x"][:, 0]], flush=True)
"""
    child, parent = run_python(code, folder).splitlines()
    assert child == parent
    assert len(parent.split()) == sum(LENGTHS) - 8


def test_a_training_thread_may_outlive_the_main_one(tmp_path):
    wide = counters(*[1000] * 25).replace(observation=lambda o: np.tile(o["x"], 400))
    rd.save(wide, tmp_path)
    code = """
import sys, threading, rwrl_data as rd
begun = rd.stream(sys.argv[1], 100, memory="20MB", epochs=1)
first = [next(begun)]
def train():
    threading.main_thread().join()
    view = rd.transitions(rd.load(sys.argv[1]))
    runs = [*first, *begun], rd.stream(sys.argv[1], 100, epochs=1), rd.batches(view, 100, epochs=1)
    for batches in runs:
        print(sum(int(x.observation[:, -1].sum(dtype=float)) for x in batches))
threading.Thread(target=train).start()
"""
    assert run_python(code, tmp_path).split() == [str(sum(counter_values(*[1000] * 25)))] * 3


def test_an_outage_is_not_taken_for_a_missing_file(folder):
    class Failing(RangeHandler):
        def send_head(self):
            if self.server.broken not in self.path:
                return super().send_head()
            self.send_error(503)

    with http_server(folder, Failing) as server:
        server.broken = "rwrl_data.json"
        with pytest.raises(ConnectionError, match=r"rwrl_data\.json can't be read: 503"):
            rd.stream(server.url, 8)
        server.broken = "nothing"
        iterator = rd.stream(server.url, 8, epochs=1)
        server.broken = "episodes"
        with pytest.raises(ConnectionError, match=r"episodes.* can't be read: 503"):
            next(iterator)
        server.broken = "nothing"
        assert sorted(values(iterator)) == counter_values(*LENGTHS)


def test_a_server_without_the_dataset_says_so(tmp_path):
    with http_server(tmp_path / "absent") as server, pytest.raises(FileNotFoundError) as error:
        rd.stream(f"{server.url}/a/b", 8)
    assert str(error.value).startswith(f"{server.url}/a/b: nothing is there. If the server lists")


def test_ctrl_c_gets_through_while_a_read_has_stalled(folder):
    stalled, released = threading.Event(), threading.Event()

    class Stalling(RangeHandler):
        def send_head(self):
            if stalled.is_set():
                stalled.clear()
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                self.server.was_released = released.wait(60)
            return super().send_head()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with http_server(folder, Stalling) as server:
            iterator = rd.stream(server.url, 8, epochs=1)
            stalled.set()
            with pytest.raises(KeyboardInterrupt):
                next(iterator)
            released.set()
            assert sorted(values(iterator)) == counter_values(*LENGTHS)
    finally:
        signal.signal(signal.SIGINT, before)
    assert server.was_released


class Counting(RangeHandler):
    def copyfile(self, source, target):
        self.server.sent.append(len(content := source.read()))
        target.write(content)


def fetched_by_an_epoch(folder, **options):
    """The samples, and the bytes that the server sent for each one in the folder."""
    with http_server(folder, Counting) as server:
        server.sent = []
        samples = sum(len(x.reward) for x in rd.stream(server.url, 64, epochs=1, **options))
    return samples, sum(server.sent) / sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.parametrize(("episodes", "steps", "memory"), [(400, 1000, "10MB"), (150, 60, "300kB")])
def test_an_epoch_over_http_fetches_the_data_about_once(tmp_path, episodes, steps, memory):
    rng = np.random.default_rng(0)
    fields = (rng.random(x, np.float32) for x in [(steps + 1, 24), (steps, 6), steps, steps])
    rd.save([rd.Episode(*fields)] * episodes, tmp_path)
    samples, share = fetched_by_an_epoch(tmp_path, memory=memory)
    assert samples == episodes * steps and share < 1.1


def test_gzipped_shards_are_read_once_with_the_cache_that_a_warning_names(tmp_path):
    noise = np.random.default_rng(0).random
    noisy = counters(*[100] * 100).replace(observation=lambda o: noise((len(o["x"]), 30)))
    rd.save(noisy, tmp_path / "data", compress=True)
    with pytest.warns(UserWarning, match="gzip.*cache="):
        rd.stream(tmp_path / "data", 64, memory="1MB")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        rd.stream(tmp_path / "data", 64)  # One block holds it all.
        samples, share = fetched_by_an_epoch(tmp_path / "data", memory="1MB", cache=tmp_path / "c")
    assert samples == 10_000 and share < 1.1


def test_damage_over_http_is_placed(tmp_path):
    rd.save(counters(*LENGTHS), tmp_path)
    [path] = tmp_path.glob("episodes*")
    path.write_bytes(path.read_bytes()[:-20] + b"\xff" + path.read_bytes()[-19:])
    with http_server(tmp_path) as server, pytest.raises(rd.DataError, match=r"record 59: .*sum"):
        list(rd.stream(server.url, 8, memory=SMALL, epochs=1))


def test_small_shards_from_a_server_without_ranges(tmp_path):
    rd.save(counters(200, 200, 200), tmp_path)
    with http_server(tmp_path, http.server.SimpleHTTPRequestHandler) as server:
        found = values(rd.stream(server.url, 8, memory="60kB", epochs=1))
    assert sorted(found) == counter_values(200, 200, 200)


def test_costs_are_summed_as_the_reward_is(tmp_path):
    rd.save([counter(0, 5, extras={"cost": np.ones(5)})], tmp_path)
    options = {"n_step": 3, "gamma": 1, "sums": ["cost"], "extras": ["cost_to_go"]}
    extras = next(rd.stream(tmp_path, 5, shuffle=False, **options)).extras
    assert extras["cost"].tolist() == [3, 3, 3, 2, 1]
    assert extras["cost_to_go"].tolist() == [5, 4, 3, 2, 1]


def test_reward_weights_decide_the_reward_and_belong_to_the_state(tmp_path):
    rd.save([counter(0, 2, extras={"objectives": np.float32([[1, 2], [3, 4]])})], tmp_path)
    first, second = (rd.stream(tmp_path, 2, shuffle=False, reward_weights=[1, x]) for x in (10, 0))
    assert next(first).reward.tolist() == [21, 43]
    with pytest.raises(ValueError, match="other data"):
        second.set_state(first.get_state())
