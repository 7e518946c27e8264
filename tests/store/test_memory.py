"""Data is held once, stays as it was given, and never moves under a reader."""

import copy
import cProfile
import pickle
import pstats

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.core.episode import raw_episode
from rwrl_data.core.episodes import episode_store
from rwrl_data.store.packing import Packer
from tests.support import assert_same, assert_same_episodes, counter, counters, run_python


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_holds_the_data_once_and_is_read_only(duplicate):
    episodes = counters(*[1000] * 20)
    view = rd.transitions(episodes, extras="return_to_go")
    episodes[0], episodes.returns(), view[:], episodes.fingerprint
    for held in (episodes, view, episodes[3:5]):
        size = getattr(held, "nbytes", episodes.nbytes)
        assert size < len(pickle.dumps(held)) < 1.1 * size
    copied = duplicate(episodes)
    assert_same_episodes(copied, episodes)
    assert_same(duplicate(view)[:], view[:])
    for array in (copied[0].reward, copied[1].observation["x"], copied.lengths):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


@pytest.mark.parametrize("collect", [iter, list])
def test_each_episode_keeps_the_info_that_it_had(collect):
    def generate():
        weights, nested = np.zeros(2), {"seen": []}
        for number in range(3):
            weights += 1
            nested["seen"].append(number)
            yield counter(number, 2, info={"weights": weights, "nested": nested})

    episodes = rd.Episodes.from_episodes(collect(generate()))
    assert [info["weights"][0] for info in episodes.info] == [1, 2, 3]
    assert [info["nested"]["seen"] for info in episodes.info] == [[0], [0, 1], [0, 1, 2]]
    episodes[0].info["weights"][0] = 9
    assert episodes.info[0]["weights"][0] == 1


def test_each_of_a_buffers_episodes_has_an_info_of_its_own():
    first, second = rd.ReplayBuffer(counters(2, 2), 9).episodes().info
    first["note"] = 1
    assert second == {}


def test_ten_times_the_keys_take_ten_times_the_work():
    def calls(count):
        observation = {f"k{n}": np.zeros(2, np.float32) for n in range(count)}
        extras = {name: [0] for name in observation}
        episodes = rd.Episodes.from_episodes(
            [rd.Episode(observation, [0], [0], [1], extras=extras)]
        )
        profile = cProfile.Profile()
        profile.runcall(lambda: rd.transitions(episodes, keys=[*extras], extras=[*extras])[0])
        return pstats.Stats(profile).total_calls

    assert calls(3000) < 11 * calls(300)


def test_a_packer_uses_memory_again_only_once_no_one_reads_it():
    def refill(number):
        return packer.refill([raw_episode(counter(number, 50))], np.arange(1))

    packer = Packer(counter(0, 1).layout(), 10)
    kept = rd.Episodes(refill(1))[0].reward
    address = refill(2).slabs[0].ctypes.data
    assert refill(3).slabs[0].ctypes.data == address
    assert kept[0] == 10_000.25


def test_slabs_stay_aligned_as_they_grow():
    episodes = counters(*range(1, 200))
    assert [slab.ctypes.data % 64 for slab in episode_store(episodes).slabs] == [0, 0]
    assert_same_episodes(episodes, (counter(n, n + 1) for n in range(199)))


def test_a_buffer_of_frames_takes_their_bytes_and_little_more():
    code = """
import numpy as np, rwrl_data as rd
held = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
frame = np.ones((84, 84, 3), np.uint8)
step, before = rd.Transition(frame, 0, 0, 1, frame), held()
buffer = rd.ReplayBuffer(step, 10_000)
for number in range(25_000):
    buffer.add(step, last=number % 100 == 0)
print((held() - before) / (10_000 * frame.nbytes))
"""
    assert 0.95 < float(run_python(code)) < 1.05
