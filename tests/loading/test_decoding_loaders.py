"""Loaders on encoded frames: `threads=`, resuming, and `to_tf`."""

import itertools
import threading
import time

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.files.frames import frames
from tests import lerobot_files
from tests.support import assert_same, from_tf, join


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return lerobot_files.write(tmp_path_factory.mktemp("set"), lengths=[30, 9, 41, 17, 25, 33])


def augmented(episodes):
    return rd.random_shift(rd.goals(rd.chunks(episodes, 4, history=2, extras="task")))


LOADERS = {
    "batches": lambda x, **options: rd.batches(augmented(rd.load(x)), 7, shard=(1, 2), **options),
    "stream": lambda x, **options: rd.stream(x, 7, view=augmented, memory=2_640_000, **options),
    "mix": lambda x, **options: rd.mix(
        [augmented(y) for y in rd.load(x).split(0.5)], [1, 2], 7, label="set", **options
    ),
}


def taken(loader, count):
    return join(list(itertools.islice(loader, count)))


@pytest.mark.parametrize("kind", LOADERS)
def test_batches_dont_depend_on_threads_and_resume(kind, folder):
    truth = taken(LOADERS[kind](folder, threads=0), 50)
    for threads in (None, 1, 5):
        first, second = LOADERS[kind](folder, threads=threads), LOADERS[kind](folder, threads=2)
        given = taken(first, 23)
        second.set_state(first.get_state())
        assert_same(join([given, taken(second, 27)]), truth)
    with pytest.raises(ValueError, match="threads"):
        LOADERS[kind](folder, threads=-1)


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_no_more_threads_decode_than_were_allowed(threads, folder, monkeypatch):
    loader = rd.batches(rd.chunks(rd.load(folder), 2), 150, threads=threads)
    decode, used = frames._decode_run, set()
    monkeypatch.setattr(
        frames, "_decode_run", lambda x: used.add(threading.current_thread()) or decode(x)
    )
    taken(loader, 12)
    assert 1 <= len(used) <= max(threads, 1)
    assert (threading.current_thread() in used) == (not threads)


def test_a_state_of_other_frames_is_refused(folder, tmp_path):
    def loader(**options):
        return rd.batches(rd.chunks(rd.load(folder, **options), 2), 4)

    state = loader(image_size=(8, 8)).get_state()
    loader(image_size=(8, 8), cache=tmp_path).set_state(state)
    with pytest.raises(ValueError, match="other data"):
        loader(image_size=(8, 8), image_fit="pad").set_state(state)


@pytest.mark.parametrize("kind", LOADERS)
def test_to_tf_gives_the_loaders_batches(kind, folder):
    loader, twin = LOADERS[kind](folder), LOADERS[kind](folder)
    next(loader), next(twin)
    dataset, truth = loader.to_tf(), taken(twin, 3)
    assert dataset.element_spec.observation["images"]["top"].shape == (7, 2, 64, 96, 3)
    assert_same(from_tf(dataset.take(3)), truth)
    batches = iter(dataset)
    assert_same(from_tf([next(batches)]), next(twin))
    time.sleep(0.2)  # If tf.data read ahead, it would have by now.
    assert loader.get_state() == twin.get_state()
    next(twin)
    loader.set_state(twin.get_state())
    assert_same(from_tf(dataset.take(1)), next(twin))


def test_to_tf_repeats_a_loader_that_ends():
    loader = rd.batches(rd.transitions(rd.Episodes.example()), 3, epochs=1, shuffle=False)
    dataset = loader.to_tf()
    assert len(next(iter(dataset)).reward) == 3
    assert [len(x.reward) for x in dataset.repeat(2)] == [3, 3, 2] * 2
    next(iter(dataset))
    loader.set_state(loader.get_state())
    assert [len(x.reward) for x in dataset] == [3, 2]
    with pytest.warns(UserWarning, match="repeats one order"):
        list(rd.batches(rd.transitions(rd.Episodes.example()), 3, epochs=1).to_tf().repeat(2))


def test_a_batch_that_is_kept_is_never_overwritten():
    pixels = np.arange(40, dtype=np.uint8)[:, None, None] * np.ones((256, 256), np.uint8)
    source = rd.Episodes.from_episodes(
        [rd.Episode(pixels, np.arange(39), np.ones(39), np.ones(39))]
    )
    loader = rd.batches(rd.chunks(source, 1), 32, threads=2)
    kept = [(x.observation[3:5, 7], x.action[3:5]) for x in itertools.islice(loader, 30)]
    assert all((row == action).all() for row, action in kept)


def test_to_tf_on_a_mixture_with_priorities():
    episodes = rd.Episodes.example()
    view = rd.chunks(rd.ReplayBuffer(episodes, 99), 2)
    mixture = rd.mix([rd.Prioritized(view), view], [1, 1], 4)
    assert sorted(next(iter(mixture.to_tf())).extras) == ["key", "weight"]


def test_a_demonstrations_last_action():
    x = np.array([1.0, 2.0, 3.0])
    episodes = rd.Episodes.from_episodes(
        [rd.Episode(x, x, x * 0, x**0, has_final_observation=False)]
    )
    chunks = rd.chunks(episodes, 2)[:]
    assert chunks.action.tolist() == [[1, 2], [2, 3], [3, 3]] and chunks.mask[:, 1].tolist() == [
        1,
        1,
        0,
    ]
    normalizer = rd.Normalizer.fit(episodes, fields=["observation", "action"], method="minmax")
    for scaled in (normalizer(chunks), rd.chunks(episodes, 2).map(normalizer)[:]):
        assert scaled.action[-1].tolist() == [1, 1] and scaled.observation.tolist() == [-1, 0, 1]
