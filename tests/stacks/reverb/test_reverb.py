import collections
import contextlib
import signal
import subprocess
import sys

import numpy as np
import pytest
import reverb
import tensorflow as tf
import tree

import rwrl_data as rd
from tests import sources
from tests.support import (
    assert_same,
    counter_values,
    counters,
    from_tf,
    run_python,
    stored_rows,
    write_with_tf,
)

EPISODES = counters(1, 7, 12)


@contextlib.contextmanager
def command(*arguments):
    line = [sys.executable, "-m", "rwrl_data", "serve", *map(str, arguments)]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


@pytest.mark.parametrize("batch_size", [None, 10, 4])
def test_the_client_gives_what_tf_dataset_gives(batch_size):
    episodes = EPISODES.replace(observation=lambda o: {**o, "word": o["x"][:, 0].astype(str)})
    options = {"n_step": 3, "gamma": 0.5, "extras": ["episode_index", "next_action"]}
    with rd.serve(episodes, batch_size=batch_size, **options) as server:
        dataset = rd.reverb_dataset(server.address, 10)
        assert dataset.element_spec == rd.tf_dataset(episodes, 10, **options).element_spec
        found = from_tf(dataset.take(60))
    values, first, counts = np.unique(found.observation["x"], return_index=True, return_counts=True)
    assert list(values) == counter_values(1, 7, 12)
    assert_same(
        tree.map_structure(lambda x: x[first], found), rd.transitions(episodes, **options)[:], 1e-6
    )
    assert batch_size is None or set(counts) == {30}


def test_keys_and_probabilities_are_the_tables():
    with rd.serve(EPISODES, priority_exponent=1) as server:
        sample = next(iter(rd.reverb_dataset(server.address, 4)))
        np.testing.assert_allclose(sample.info.probability, 1 / 20)
        key, value = int(sample.info.key.numpy()[0]), float(sample.data.reward[0])
        reverb.Client(server.address).mutate_priorities(server.table, {key: 81})
        sample = next(iter(rd.reverb_dataset(server.address, 500)))
    favoured = sample.info.key.numpy() == key
    assert set(sample.data.reward.numpy()[favoured]) == {value}
    assert favoured.mean() == pytest.approx(0.81, abs=0.1)
    np.testing.assert_allclose(sample.info.probability, np.where(favoured, 0.81, 0.01))


def test_a_table_of_the_users_own(tmp_path, monkeypatch):
    monkeypatch.setattr("rwrl_data.formats.reader.PIECE_BYTES", 1)
    rd.save(EPISODES, tmp_path)
    options = {"flat": True, "extras": "episode_index"}
    server = reverb.Server(
        [reverb.Table.queue("mine", 30, signature=rd.table_signature(tmp_path, **options))]
    )
    address = f"localhost:{server.port}"
    with pytest.raises(ValueError, match="Valid: mine"):
        rd.fill_table(tmp_path, address)
    with pytest.raises(ValueError, match="but these transitions have 'observation:x'"):
        rd.fill_table(tmp_path, address, table="mine")
    assert rd.fill_table(tmp_path, address, table="mine", **options) == 20
    items = server.localhost_client().sample(
        "mine", 20, emit_timesteps=False, unpack_as_table_signature=True
    )
    assert collections.Counter(int(x.data.extras["episode_index"]) for x in items) == {
        0: 1,
        1: 7,
        2: 12,
    }
    with pytest.raises(TimeoutError, match="rate limiter"):
        rd.fill_table(counters(40), address, table="mine", timeout=1, **options)
    server.stop()


def test_a_queue_of_batches_takes_no_transitions():
    with rd.serve(EPISODES, batch_size=4) as server, pytest.raises(ValueError, match="takes"):
        rd.fill_table(EPISODES, server.address)


def test_bad_arguments():
    with pytest.raises(ValueError, match="capacity must be at least 20"):
        rd.serve(EPISODES, capacity=19)
    with rd.serve(EPISODES) as server, pytest.raises(OSError, match="can't be used"):
        rd.serve(EPISODES, port=server.port)


def test_a_damaged_source_stops_the_queue_with_its_error(tmp_path):
    faulty = stored_rows(0, 3) | {"action": [0]}
    write_with_tf(tmp_path, [stored_rows(0, 3)] * 70 + [faulty])
    with pytest.raises(tf.errors.InvalidArgumentError, match="record 70"):
        rd.serve(tmp_path, batch_size=4).wait()


@pytest.mark.parametrize(
    ("number", "mode"), [(signal.SIGTERM, []), (signal.SIGINT, ["--batch-size", 4])]
)
def test_the_command_warns_and_stops_cleanly(tmp_path, number, mode):
    rd.save(EPISODES, tmp_path)
    with command(tmp_path, "--flat", *mode) as (process, address):
        assert (
            reverb.Client(address).server_info(10)["priority_table"].signature.observation.shape[-1]
            == 1
        )
        process.send_signal(number)
        output, errors = process.communicate(timeout=30)
    assert (process.returncode, output) == (0, "Stopped.\n")
    assert "every interface, without authentication" in errors and "Traceback" not in errors


def test_a_client_whose_server_is_gone_gets_an_error_and_can_exit(tmp_path):
    code = """
import os, sys, rwrl_data as rd, tensorflow as tf
samples = iter(rd.reverb_dataset(sys.argv[1], 4, timeout=2))
next(samples), os.kill(int(sys.argv[2]), 9)
for read in (lambda: all(samples), lambda: rd.reverb_dataset(sys.argv[1], 4, timeout=2)):
    try:
        read()
    except (tf.errors.OpError, ConnectionError) as error:
        print("doesn't answer" in str(error))
"""
    rd.save(EPISODES, tmp_path)
    with command(tmp_path) as (process, address):
        assert run_python(code, address, process.pid).split() == ["True", "True"]


def test_a_queue_streams_another_format_from_a_temporary_copy(tmp_path, monkeypatch):
    steps = np.arange(6, dtype=np.float32)
    arrays = {"observations": steps, "next_observations": steps + 1, "terminals": steps == 5}
    np.savez(tmp_path / "a.npz", actions=steps, rewards=steps, **arrays)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with rd.serve(tmp_path / "a.npz", batch_size=6) as server:
        assert list(scratch.glob("rwrl_data-*/episodes*"))
        found = from_tf(rd.reverb_dataset(server.address, 6).take(1))
    assert sorted(zip(found.observation, found.next_observation, strict=True)) == [
        (t, t + 1) for t in range(6)
    ]
    assert not list(scratch.glob("rwrl_data-*"))


def test_an_incomplete_set_is_served_only_on_request(tmp_path):
    rd.save(EPISODES, tmp_path, num_shards=3)
    (tmp_path / "episodes.tfrecord-00002-of-00003").unlink()
    with pytest.raises(rd.DataError, match="allow_missing"):
        rd.serve(tmp_path)
    with rd.serve(tmp_path, allow_missing=True) as server:
        assert rd.fill_table(tmp_path, server.address, allow_missing=True) == 8
        assert reverb.Client(server.address).server_info()[server.table].current_size == 16


@pytest.mark.parametrize("batch_size", [None, 5])
def test_another_format_from_a_dataset_and_a_cache(tmp_path, batch_size):
    rd.save(EPISODES.replace(observation=lambda o: o["x"]), path := tmp_path / "flat.hdf5")
    for source, cache in [(rd.open_dataset(path), None), (path, tmp_path / "cache")]:
        with rd.serve(source, cache=cache, batch_size=batch_size) as server:
            found = from_tf(rd.reverb_dataset(server.address, 10).take(60))
            if batch_size is None:
                assert rd.fill_table(source, server.address, cache=cache) == 20
        assert list(np.unique(found.observation)) == counter_values(1, 7, 12)
    assert any(cache.iterdir())


@pytest.mark.parametrize(
    "kind", [x for x in (*sources.IN_MEMORY, *sources.ON_DISK) if "buffer" not in x]
)
def test_every_kind_of_source_fills_a_table_and_is_served(kind, tmp_path):
    case = sources.case(kind, tmp_path)
    rewards = set(np.concatenate([episode.reward for episode in case.episodes]))
    with rd.serve(case.source) as server:  # It calls `table_signature` and `fill_table`.
        assert set(from_tf(rd.reverb_dataset(server.address, 600).take(1)).reward) == rewards
