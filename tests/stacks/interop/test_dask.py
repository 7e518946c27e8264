"""A real Dask scheduler and worker processes, on loopback."""

import os
import signal
import socket
import threading
import time

import distributed
import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.cli import workers as command_workers
from rwrl_data.cli.main import main
from tests.support import counters, files_in

pytestmark = pytest.mark.filterwarnings("ignore::rwrl_data.DataWarning")


@pytest.fixture(scope="module")
def client():
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


def test_a_worker_is_killed_during_a_conversion_and_the_result_is_the_serial_one(client, tmp_path):
    frames = np.zeros((41, 192, 256, 3), np.uint8) + np.arange(41, dtype="u1")[:, None, None, None]
    steps = np.zeros((40, 2)), np.arange(40), np.ones(40)
    rd.save([rd.Episode({"top": frames + n}, *steps) for n in range(12)], tmp_path / "source")
    source, options = rd.open_dataset(tmp_path / "source"), {"format": "lerobot", "fps": 10}
    killed, pids = [], client.run(os.getpid)

    def kill_a_busy_worker():
        while not list((tmp_path / "dask").glob(".*/*-*-*")):  # A part is being written.
            time.sleep(0.005)
        killed.append(next(worker for worker, tasks in client.processing().items() if tasks))
        os.kill(pids[killed[0]], signal.SIGKILL)

    threading.Thread(target=kill_a_busy_worker, daemon=True).start()
    rd.save(source, tmp_path / "dask/copy", workers=client.get_executor(), **options)
    assert killed and killed[0] not in client.nthreads()
    rd.save(source, tmp_path / "serial/copy", **options)
    assert files_in(tmp_path / "dask") == files_in(tmp_path / "serial")


def test_the_other_jobs_give_what_one_process_does(client, tmp_path, capsys):
    rd.save(
        counters(9, 3, 7).replace(reward=lambda x: np.where(x > 2e4, np.nan, x)),
        tmp_path / "a",
        num_shards=3,
    )
    path, workers = tmp_path / "a", client.get_executor()
    assert rd.validate(path, workers=workers) == rd.validate(path) != []
    assert rd.Normalizer.fit(path, workers=workers).std == rd.Normalizer.fit(path).std
    cached = rd.load(path, cache=tmp_path / "cache", workers=workers)
    assert cached.fingerprint == rd.load(path).fingerprint
    assert (
        main(["convert", str(path), str(tmp_path / "b"), "--scheduler", client.scheduler.address])
        == 0
    )
    assert rd.load(tmp_path / "b").fingerprint == cached.fingerprint


def test_recording_and_evaluating_take_an_executor(client, tmp_path):
    env = rd.environment(None, "cartpole", "swingup", time_limit=0.1)
    for name, workers in (("one", 1), ("dask", client.get_executor())):
        rd.record(env, "random", tmp_path / name, episodes=3, num_shards=3, workers=workers)
    assert files_in(tmp_path / "dask") == files_in(tmp_path / "one")
    first, second = (
        rd.evaluate(env, lambda _: np.random.rand(1), episodes=3, workers=workers).returns.tolist()
        for workers in (1, client.get_executor())
    )
    assert first == second


def test_an_error_in_a_worker_arrives_as_itself(client, tmp_path):
    rd.save(counters(9, 3, 7), tmp_path / "a", num_shards=3)
    shard = tmp_path / "a/episodes.tfrecord-00002-of-00003"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(rd.DataError, match=f"{shard}, record 0"):
        rd.save(rd.open_dataset(tmp_path / "a"), tmp_path / "b", workers=client.get_executor())
    assert os.listdir(tmp_path) == ["a"]
    with pytest.raises(TypeError, match=r"client.get_executor\(\)"):
        rd.save(counters(3), tmp_path / "b", workers=client)


def test_a_worker_of_another_version_is_named(client, tmp_path):
    def set_version(version):
        import rwrl_data

        rwrl_data.__version__ = version

    client.run(set_version, "0.0.1")
    try:
        with pytest.raises(ImportError, match=r"has rwrl_data .*0\.0\.1.*Install the same version"):
            rd.save(counters(3), tmp_path / "copy", workers=client.get_executor())
    finally:
        client.run(set_version, rd.__version__)
    assert os.listdir(tmp_path) == []


def test_an_unreachable_scheduler_is_one_line(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command_workers, "_CONNECTING_SECONDS", 0.3)
    rd.save(counters(3), tmp_path / "a")
    with socket.socket() as closed:  # Ours, and not listening.
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert (
            main(["convert", str(tmp_path / "a"), str(tmp_path / "b"), "--scheduler", address]) == 1
        )
    [line] = capsys.readouterr().err.splitlines()
    assert f"No Dask scheduler answers at {address}" in line
    assert os.listdir(tmp_path) == ["a"]
