"""Saving by parts: any workers give the same files, and a job goes on after a kill."""

import concurrent.futures
import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.datasets.dataset import reader_of
from rwrl_data.formats.passes import resuming
from rwrl_data.formats.passes.parts import PartReader, PartSize, cut_by_size
from rwrl_data.formats.passes.running import Pass
from rwrl_data.formats.rlds import writing as rlds_writing
from rwrl_data.formats.rwrl import writing
from tests.formats.test_contract import WRITERS, episodes
from tests.support import assert_same_episodes, counter, counters, files_in


class Inline(concurrent.futures.Executor):
    """Runs each task `times` times, and breaks once it has run `most`."""

    def __init__(self, times=1, most=None):
        self.times, self.most, self.tasks = times, most, 0

    def submit(self, function, *arguments):
        future = concurrent.futures.Future()
        try:
            if self.tasks == self.most:
                raise concurrent.futures.BrokenExecutor("The cluster is gone.")
            self.tasks += 1
            first, *_ = [function(*arguments) for _ in range(self.times)]
            future.set_result(first)
        except Exception as error:
            future.set_exception(error)
        return future


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Twelve episodes in six shards, which every writer cuts into several parts."""
    listed = [counter(n, 40 + n, info={"n": n, **({"odd": 1} if n % 2 else {})}) for n in range(12)]
    rd.save(listed, tmp_path / "source", num_shards=6)
    monkeypatch.setattr(writing, "SHARD_BYTES", 2000)
    monkeypatch.setattr(rlds_writing, "_LEAST_PART_BYTES", 2000)
    return rd.open_dataset(tmp_path / "source")


def first_rewards(part, _):
    return [leaves["reward",][0] for leaves, _ in part.raw_episodes()]


@pytest.mark.filterwarnings("ignore::rwrl_data.DataWarning")
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_is_cut_into_parts_that_hold_each_episode_once(name, tmp_path):
    dataset = rd.open_dataset(WRITERS[name](tmp_path, episodes(0)))
    for each in (dataset, dataset[[3, 0, 0]]):
        reader = reader_of(each)
        job = Pass(reader, cut_by_size(reader, PartSize(least=1)), Inline(), "")
        assert sum(job.results(first_rewards), []) == [x.reward[0] for x in each]  # noqa: RUF017


@pytest.mark.filterwarnings("ignore:.*Only rd.load sees")
@pytest.mark.parametrize("options", [{}, {"num_shards": 5, "compress": True}, {"format": "rlds"}])
@pytest.mark.parametrize("held", [False, True])
def test_the_files_do_not_depend_on_the_workers(source, tmp_path, options, held):
    source, twice = rd.load(source) if held else source, Inline(times=2)
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        for number, workers in enumerate([None, 1, twice, threads]):
            rd.save(source, tmp_path / str(number) / "copy", workers=workers, **options)
            assert files_in(tmp_path / str(number)) == files_in(tmp_path / "0")
    assert twice.tasks > 2
    assert_same_episodes(rd.load(tmp_path / "0/copy"), source)


def test_one_file_of_frames_is_cut_where_they_are_decoded(tmp_path):
    listed = [rd.Episode(np.full((3, 8, 8, 3), n, "u1"), [0, 0], [n, n], [1, 1]) for n in range(4)]
    rd.save(listed, tmp_path / "arm", format="rlds")
    reader = reader_of(rd.open_dataset(tmp_path / "arm", images="encoded"))
    assert len(cut_by_size(reader, PartSize(least=1, decodes=False))) == 1
    job = Pass(reader, cut_by_size(reader, PartSize(least=1)), Inline(), "")
    assert list(job.results(first_rewards)) == [[0], [1], [2], [3]]


def test_a_worker_opens_only_the_shards_of_its_part(source, monkeypatch):
    from rwrl_data.files.tfrecord.records import RecordFile

    opened, init = [], RecordFile.__init__
    monkeypatch.setattr(
        RecordFile, "__init__", lambda s, x, **k: opened.append(x) or init(s, x, **k)
    )
    reader = reader_of(source)
    part = cut_by_size(reader, PartSize(least=1))[4]
    list(Pass(reader, [part], Inline(), "").results(first_rewards))
    assert opened == [reader.files[4]]


def test_a_job_goes_on_from_its_finished_parts(source, tmp_path):
    rd.save(source, tmp_path / "a/copy", workers=(whole := Inline()))
    with pytest.raises(concurrent.futures.BrokenExecutor):
        rd.save(source, tmp_path / "b/copy", workers=Inline(most=2))
    assert not (tmp_path / "b/copy").exists()
    rd.save(rd.open_dataset(tmp_path / "source"), tmp_path / "b/copy", workers=(rest := Inline()))
    assert rest.tasks == whole.tasks - 2
    assert files_in(tmp_path / "b") == files_in(tmp_path / "a")


def test_parts_of_other_data_or_options_are_never_used(source, tmp_path):
    with pytest.raises(concurrent.futures.BrokenExecutor):
        rd.save(source, tmp_path / "b/copy", workers=Inline(most=2))
    negated = rd.load(source).replace(reward=np.negative)
    rd.save(negated, tmp_path / "source", num_shards=6, overwrite=True)
    rd.save(rd.open_dataset(tmp_path / "source"), tmp_path / "b/copy")
    assert_same_episodes(rd.load(tmp_path / "b/copy"), negated)
    assert os.listdir(tmp_path / "b") == ["copy"]


def test_parts_of_another_selection_are_never_used(source, tmp_path, monkeypatch):
    with monkeypatch.context() as killed:  # Its one part stays, as after a kill in the merge.
        killed.setattr(resuming, "_remove", lambda folder: None)
        rd.save(source[:1], tmp_path / "copy", workers=Inline())
    shutil.rmtree(tmp_path / "copy")
    rd.save(source[1:2], tmp_path / "copy", workers=Inline())
    assert rd.load(tmp_path / "copy").info[0]["n"] == 1


def test_finished_parts_outlast_a_failing_disk(source, tmp_path, monkeypatch):
    stored = PartReader.stored

    def failing(part, numbers):
        if part._part.units.start:
            raise rd.DataError("Unreadable.") from OSError(errno.ESTALE, "Stale file handle")
        return stored(part, numbers)

    rd.save(source, tmp_path / "a/copy", workers=(whole := Inline()))
    with monkeypatch.context() as broken, pytest.raises(rd.DataError, match="Unreadable"):
        broken.setattr(PartReader, "stored", failing)
        rd.save(source, tmp_path / "b/copy")
    rd.save(source, tmp_path / "b/copy", workers=(rest := Inline()))
    assert rest.tasks == whole.tasks - 1
    assert files_in(tmp_path / "b") == files_in(tmp_path / "a")


def test_a_part_that_lost_its_file_does_not_block_the_job(source, tmp_path):
    with pytest.raises(concurrent.futures.BrokenExecutor):
        rd.save(source, tmp_path / "copy", workers=Inline(most=2))
    next(tmp_path.glob(".copy.*.partial/0-*")).unlink()
    with pytest.raises(FileNotFoundError):
        rd.save(source, tmp_path / "copy")
    rd.save(source, tmp_path / "copy")
    assert_same_episodes(rd.load(tmp_path / "copy"), source)


def test_parts_of_another_job_at_a_url_are_named(source, tmp_path):
    url = f"memory://{tmp_path.name}/copy"
    with pytest.raises(concurrent.futures.BrokenExecutor):
        rd.save(source, url, workers=Inline(most=2))
    with pytest.warns(UserWarning, match=r"partial holds parts of another job"):
        rd.save(source, url, compress=True)


def test_a_long_name(source, tmp_path):
    rd.save(source, tmp_path / ("x" * 200), workers=Inline())
    assert_same_episodes(rd.load(tmp_path / ("x" * 200)), source)


def test_without_workers_the_open_dataset_is_saved(source, tmp_path):
    cached, wanted = rd.open_dataset(tmp_path / "source", cache=tmp_path / "cache"), list(source)
    shutil.rmtree(tmp_path / "source")
    rd.save(cached, tmp_path / "copy", num_shards=3)
    assert_same_episodes(rd.load(tmp_path / "copy"), wanted)


def test_a_resumed_job_still_counts_what_was_skipped(source, tmp_path, monkeypatch):
    shard = tmp_path / "source/episodes.tfrecord-00000-of-00006"
    shard.write_bytes(shard.read_bytes()[:-9])
    stored = PartReader.stored

    def interrupted(part, numbers):
        if part._part.units.start:
            raise KeyboardInterrupt
        return stored(part, numbers)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(PartReader, "stored", interrupted)
        rd.save(rd.open_dataset(tmp_path / "source", skip_damaged=True), tmp_path / "copy")
    assert list(tmp_path.glob(".copy.*.partial/0.json"))
    with pytest.warns(rd.DataWarning, match="Skipped 1 damaged record"):
        rd.save(rd.open_dataset(tmp_path / "source", skip_damaged=True), tmp_path / "copy")


def test_damage_arrives_as_itself_or_is_skipped_as_without_workers(source, tmp_path):
    shard = tmp_path / "source/episodes.tfrecord-00003-of-00006"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(rd.DataError, match=f"{shard}, record 1"):
        rd.save(rd.open_dataset(tmp_path / "source"), tmp_path / "a/copy", workers=2)
    assert os.listdir(tmp_path / "a") == []
    dataset = rd.open_dataset(tmp_path / "source", skip_damaged=True)
    with pytest.warns(rd.DataWarning, match="Skipped 1 damaged record"):
        rd.save(dataset, tmp_path / "copy", workers=Inline(times=2))
    assert [info["n"] for info in rd.load(tmp_path / "copy").info] == [*range(7), *range(8, 12)]


def test_a_path_that_workers_cannot_see_is_named(source, tmp_path):
    rd.save(source, "memory://passes/source", overwrite=True)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.raises(FileNotFoundError, match=r"can't see memory://.*source"):
            rd.save(rd.open_dataset("memory://passes/source"), tmp_path / "a/copy", workers=pool)
        with pytest.raises(FileNotFoundError, match=r"can't see memory://.*copy"):
            rd.save(source, "memory://passes/copy", workers=pool)
    assert os.listdir(tmp_path / "a") == []
    assert not reader_of("memory://passes/source").files[0].filesystem.find("/passes/copy")


def test_wrong_workers_are_refused_and_unused_ones_are_warned_of(tmp_path):
    for workers, error in ((0, ValueError), ("2", TypeError), (True, TypeError)):
        with pytest.raises(error, match="workers must be"):
            rd.save(counters(3), tmp_path / "copy", workers=workers)
    with pytest.warns(UserWarning, match="writes alone"):
        rd.save(counters(3), tmp_path / "flat.hdf5", workers=2)


MORTAL = """
import os, signal, sys, numpy as np, pathlib, rwrl_data as rd

class Counting(rd.Format):
    name = "counting"
    recognises = staticmethod(lambda path: True)
    def __init__(self, path): self.path = path
    def files(self): return [self.path / "data"]
    def __len__(self): return 6
    def episode(self, number):
        with open(self.path / "log", "a") as log:
            log.write(f"{number} ")
        if number == 4 and (self.path / "fuse").exists():
            (self.path / "fuse").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return rd.Episode(np.full(3, number), [0, 0], [1, 2], [1, 1])

if __name__ == "__main__":
    folder, workers = pathlib.Path(sys.argv[1]), int(sys.argv[2]) or None
    dataset = rd.open_dataset(folder, format=Counting)
    rd.save(dataset, folder.parent / "out/copy", num_shards=6, workers=workers)
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_a_killed_job_goes_on_and_a_killed_worker_does_no_harm(tmp_path, workers):
    (folder := tmp_path / "in").mkdir()
    for name in ("data", "fuse"):
        (folder / name).touch()
    (tmp_path / "job.py").write_text(MORTAL)
    command = [sys.executable, tmp_path / "job.py", folder, str(workers)]
    assert subprocess.run(command).returncode == (0 if workers else -signal.SIGKILL)
    if not workers:
        assert not (tmp_path / "out/copy").exists()
        (folder / "log").unlink()
        subprocess.run(command, check=True)
        assert not {"2", "3"} & set((folder / "log").read_text().split())
    assert [x.observation[0] for x in rd.load(tmp_path / "out/copy")] == [*range(6)]
    assert os.listdir(tmp_path / "out") == ["copy"]
