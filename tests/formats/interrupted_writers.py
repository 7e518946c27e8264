"""Stops a writer at each of its file operations, or fills its disk, and checks what is left.

It forks, so test_faults.py runs it in a fresh interpreter, where TensorFlow has no threads.
"""

import contextlib
import functools
import io
import itertools
import os
import resource
import shutil
import sys
import traceback
from pathlib import Path
from unittest import mock

import dm_env
import numpy as np

import rwrl_data as rd
from rwrl_data.files import atomic
from rwrl_data.workflows.rollouts.recording import record
from tests.support import counter

_KILLED, _FAILED = 77, 78
_OPERATIONS = {"write", "flush", "close", "__exit__", "fsync", "open", "mkdir", "link"}
_OPERATIONS |= {"rename", "replace", "unlink", "rmdir"}
_HDF5_OPERATIONS = {"create_dataset", "resize"}


class Counting(dm_env.Environment):
    def __init__(self, seed):
        self._t, self._seed = 0, seed % 100

    def reset(self):
        self._t = 0
        return dm_env.restart(np.float32([self._seed]))

    def step(self, action):
        self._t += 1
        return (dm_env.termination if self._t == 3 else dm_env.transition)(
            1.0, np.float32([self._t])
        )

    def observation_spec(self):
        return dm_env.specs.Array((1,), np.float32)

    def action_spec(self):
        return dm_env.specs.BoundedArray((1,), np.float32, -1, 1)


def _episodes(first):
    listed = [counter(first + e, 30, info={"n": first + e}) for e in range(2)]
    return rd.Episodes.from_episodes(listed, metadata={"first": first})


def _write(writer, first, target):
    if writer == "record":
        record(Counting, "random", target, episodes=2, num_shards=2, seed=first)
    elif writer == "buffer":
        rd.ReplayBuffer(_episodes(first), 100).save(target)
    elif writer in ("convert", "hdf5"):
        rd.save(rd.open_dataset(target.parents[1] / f"source{first}"), target, overwrite=True)
    elif writer == "in place":  # A mount point can't be swapped, so files move one by one.
        target.mkdir(parents=True, exist_ok=True)
        with mock.patch("os.path.ismount", return_value=True):
            rd.save(_episodes(first), target, num_shards=2, overwrite=True)
    else:
        rd.save(_episodes(first), target, num_shards=2, overwrite=True)


def _files(*folders):
    return {x.name: x.read_bytes() for folder in folders for x in folder.glob("[er]*")}


def _content(path):
    """All that a reader finds, or None if it refuses."""
    try:
        episodes = rd.load(path)
    except (FileNotFoundError, rd.DataError):
        return None
    steps = [(x.action.tolist(), x.reward.tolist(), x.ending, dict(x.info)) for x in episodes]
    return steps, episodes.metadata


def _die_at(count):
    left = itertools.count(count, -1)

    def profile(frame, event, function):
        is_ours = event == "c_call" and function.__name__ in _OPERATIONS
        owner = getattr(function, "__self__", None) if is_ours else None
        is_file = isinstance(owner, io.IOBase) and not owner.closed and owner.writable()
        is_system = owner is sys.modules["posix"]
        is_hdf5 = event == "call" and frame.f_code.co_name in _HDF5_OPERATIONS
        is_swap = event == "call" and frame.f_code is atomic.exchange.__code__
        if (is_file or is_system or is_hdf5 or is_swap) and next(left) == 0:
            os._exit(_KILLED)

    sys.setprofile(profile)


def _fill_disk_at(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def _in_child(prepare, write):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 1
    try:
        prepare()
        write()
        status = 0
    except OSError:
        status = _FAILED
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def check(root, writer, has_old):
    """Returns how often the writer was killed, and how often its disk was full."""
    root = Path(root)
    folder, before = root / "work", root / "before"
    target = folder / ("data.hdf5" if writer == "hdf5" else "data")
    for first in (0, 5):
        rd.save(_episodes(first), root / f"source{first}", overwrite=True)
    write = functools.partial(_write, writer, 5, target)
    write()
    new = _content(target)
    shutil.rmtree(folder)
    folder.mkdir()
    if has_old:
        _write(writer, 0, target)
        (folder if writer == "hdf5" else target).joinpath("notes.txt").write_text("mine")
    old = _content(target)
    assert new and old != new and bool(old) == has_old
    folder.rename(before)

    def stops(prepare, stopped):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
        shutil.copytree(before, folder)
        status = _in_child(prepare, write)
        assert status in (0, stopped), (writer, prepare, status)
        allowed = {0: [new], _KILLED: [old, new], _FAILED: [old]}[status]
        if writer == "in place" and status == _KILLED and _content(target) is None:
            allowed = [None]
            waiting = _files(target, *target.glob(".replaced.*"))
            assert not has_old or waiting == _files(before / "data"), prepare
        assert _content(target) in allowed, (writer, prepare)
        if has_old:
            notes = (folder if writer == "hdf5" else target) / "notes.txt"
            assert notes.read_text() == "mine"
        leftovers = list(folder.rglob(".*"))
        assert not any(map(_content, leftovers)), (writer, prepare)
        assert status == _KILLED or not leftovers
        if writer != "hdf5":
            assert _content(folder / "*/episodes*") in allowed, (writer, prepare)
        if writer == "record":
            write()
            assert _content(target) == new
        return status == stopped

    kills = next(k for k in itertools.count() if not stops(functools.partial(_die_at, k), _KILLED))
    sizes = (4**k - 1 for k in itertools.count())
    full = itertools.takewhile(lambda n: stops(functools.partial(_fill_disk_at, n), _FAILED), sizes)
    counts = kills, len(list(full))
    shutil.rmtree(folder)
    shutil.rmtree(before)
    return counts
