"""Readers of a folder whose dataset is replaced give the old set, the new set or an error."""

import contextlib
import itertools
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import rwrl_data as rd
from rwrl_data import rwrl
from tests.support import RangeHandler, counter_values, counters, from_tf, http_server

LENGTHS = [5] * 280
OLD = counters(*LENGTHS)
# Every shard begins as before, and the manifest describes the same episodes.
NEW = OLD.replace(reward=lambda r: np.where(r > 2_790_000, -r, r))
WRITER = """
import itertools, os, select, sys, numpy as np, rwrl_data as rd
if sys.argv[2] == "in place":
    os.path.ismount = lambda path: True
for n in itertools.cycle([1, 2]):
    episode = rd.Episode(np.full(4, n), np.zeros(3), np.full(3, n), np.ones(3), info={"n": n})
    rd.save([episode] * 8, sys.argv[1], num_shards=4, overwrite=True)
    print(flush=True)
    if select.select([sys.stdin], [], [], 0.01)[0]:
        break
"""


def changed():
    return pytest.raises(tf.errors.InvalidArgumentError, match="has changed since")


@contextlib.contextmanager
def rewritten(folder, how):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, folder, how], **pipes) as writer:
        writer.stdout.readline()
        yield
        writer.communicate()
    assert writer.returncode == 0


@pytest.mark.parametrize("how", ["swapped", "in place"])
def test_python_readers_in_a_race(tmp_path, how):
    folder = tmp_path / "data"

    def loaded(path):
        return [x for episode in rd.load(path) for x in (*episode.reward[1:], episode.info["n"])]

    def streamed(path):
        return [x for batch in rd.stream(path, 4, memory=9000, epochs=1) for x in batch.reward]

    readings = list(itertools.product([loaded, streamed], [folder, folder / "episodes*"]))
    with rewritten(folder, how):
        for read, path in readings * 40:
            try:
                values = read(path)
            except (rd.DataError, FileNotFoundError) as error:
                assert how == "in place" or "has changed since" in str(error)
            else:
                assert values in ([1] * 24, [2] * 24)


def test_a_server_that_tells_no_age(tmp_path):
    class Ageless(RangeHandler):
        def send_header(self, name, value):
            if name != "Last-Modified":
                super().send_header(name, value)

    rd.save(OLD, tmp_path, num_shards=2)
    with http_server(tmp_path, Ageless) as server:
        dataset = rd.open_dataset(server.url)
        rd.save(NEW, tmp_path, num_shards=2, overwrite=True)
        for read in (rd.load, lambda dataset: rd.stream(dataset, 8)):
            with pytest.raises(rd.DataError, match="has changed since"):
                read(dataset)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_graphs_that_were_built_before(tmp_path, has_manifest):
    folder = (root := tmp_path / "run [1]") / "combined_challenge_none/walker/walk/1_percent"
    rd.save(OLD, folder, num_shards=2)
    if not has_manifest:
        (folder / "rwrl_data.json").unlink()
    graphs = [
        rwrl.dataset(root, None, "walker", "walk", "1_percent"),
        rd.tf_sequences(folder, 8, 2),
    ]
    for graph in graphs:
        next(iter(graph))
    for num_shards in (2, 3):
        rd.save(NEW, folder, num_shards=num_shards, overwrite=True)
        for graph in graphs:
            with changed():
                next(iter(graph))


@pytest.mark.parametrize(("epochs", "shuffle_buffer_size"), [(1, 10), (200, 100_000)])
def test_a_graph_between_two_blocks_or_epochs(tmp_path, epochs, shuffle_buffer_size):
    rd.save(OLD, tmp_path, num_shards=70)
    options = {"epochs": epochs, "shuffle_buffer_size": shuffle_buffer_size, "shuffle": False}
    batches = iter(rd.tf_dataset(tmp_path, 5, **options))
    seen = [next(batches)]
    rd.save(NEW, tmp_path, num_shards=70, overwrite=True)
    with changed():
        seen.extend(batches)
    with contextlib.suppress(tf.errors.InvalidArgumentError):  # Nor does trying again get past it.
        seen.extend(batches)
    assert (from_tf(seen).reward > 0).all()


def test_a_graph_outlives_a_save_of_the_same_data_but_not_shards_copied_over(tmp_path):
    rd.save(OLD, tmp_path / "data")
    graph = rd.tf_dataset(tmp_path / "data", 100, epochs=1, shuffle=False)
    rd.save(OLD, tmp_path / "data", overwrite=True)
    assert from_tf(graph).observation["x"][:, 0].tolist() == counter_values(*LENGTHS)
    rd.save(OLD.replace(reward=np.negative), tmp_path / "other")
    shutil.copy(*(tmp_path / "other").glob("episodes*"), tmp_path / "data")
    with changed():
        next(iter(graph))
