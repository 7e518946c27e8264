import itertools
import json
import threading
import tracemalloc

import numpy as np
import pytest
import tree

import rwrl_data as rd
from tests.support import assert_same, counter_values, counters, join

LENGTHS = (1, 7, 1000)
VIEW = rd.transitions(counters(*LENGTHS))


def values(batches):
    return [int(x) for batch in batches for x in batch.observation["x"][:, 0]]


def test_each_epoch_is_a_fresh_permutation_and_only_the_last_batch_is_short():
    batches = list(rd.batches(VIEW, 100, epochs=3))
    assert [len(batch.reward) for batch in batches] == [100] * 30 + [24]
    epochs = np.reshape(values(batches), (3, 1008)).tolist()
    assert all(sorted(epoch) == counter_values(*LENGTHS) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert values(rd.batches(VIEW, 7, epochs=1, seed=1)) not in epochs
    assert values(rd.batches(VIEW, 7, epochs=1)) == epochs[0]


def test_every_sample_is_as_likely_in_every_place():
    orders = np.reshape(values(rd.batches(rd.transitions(counters(4)), 1000, epochs=4800)), (-1, 4))
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 24
    assert ((counts - 200) ** 2 / 200).sum() < 50  # χ², 23 degrees of freedom.


def test_without_shuffle_the_order_is_time():
    assert_same(join(rd.batches(VIEW, 64, shuffle=False, epochs=1)), VIEW[:])
    windows = rd.windows(counters(5, 9), 3, pad=True, extras="timestep")
    assert_same(join(rd.batches(windows, 4, shuffle=False, epochs=1)), windows[:])


def test_an_endless_run_fills_batches_from_a_tiny_dataset():
    batch = next(rd.batches(rd.transitions(counters(3)), 300))
    assert sorted(values([batch])) == [0] * 100 + [1] * 100 + [2] * 100


@pytest.mark.parametrize("readers", [4, 5, 1100])
def test_readers_share_evenly_whatever_their_seeds(readers):
    shares = [
        values(rd.batches(VIEW, 8, epochs=1, seed=n, shard=(n, readers))) for n in range(readers)
    ]
    assert sorted(itertools.chain(*shares)) == counter_values(*LENGTHS)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_drop_remainder_gives_all_readers_as_many_batches():
    for reader in range(5):  # Three readers have 202 samples, and two have 201.
        batches = rd.batches(VIEW, 101, epochs=1, shard=(reader, 5), drop_remainder=True)
        assert [len(batch.reward) for batch in batches] == [101]


@pytest.mark.parametrize("seed", [3, None])
def test_resume_at_every_position(seed):
    def make():
        return rd.batches(rd.transitions(counters(5, 18)), 4, epochs=3, seed=seed, shard=(1, 2))

    original = make()
    states, batches = [original.get_state()], []
    for batch in original:
        batches.append(batch)
        states.append(original.get_state())
    for position, state in enumerate(states):
        resumed = make()
        next(resumed)
        resumed.set_state(json.loads(json.dumps(state)))
        assert values(resumed) == values(batches[position:])


def test_a_state_of_other_data_or_options_is_refused():
    episodes = counters(*LENGTHS)
    state = rd.batches(VIEW, 8).get_state()
    others = {
        "other data": rd.batches(rd.transitions(episodes.replace(reward=np.negative)), 8),
        "n_step=1": rd.batches(rd.transitions(episodes, n_step=2), 8),
        "view='transitions'": rd.batches(rd.windows(episodes, 1), 8),
        "batch_size=8": rd.batches(VIEW, 9),
        "seed=0": rd.batches(VIEW, 8, seed=1),
        r"shard=\[0, 1\]": rd.batches(VIEW, 8, shard=(0, 2)),
    }
    for message, iterator in others.items():
        with pytest.raises(ValueError, match=message):
            iterator.set_state(state)
    for damaged in ({**state, "algorithm": "x"}, {**state, "batches": -1}, {}, None):
        with pytest.raises(ValueError):
            rd.batches(VIEW, 8).set_state(damaged)


def test_batches_are_contiguous_writable_and_the_learners_own():
    iterator = rd.batches(VIEW, 16)
    first = next(iterator)
    for leaf in tree.flatten(first):
        assert leaf.flags.c_contiguous
        leaf[...] = -1
    assert all(x.min() >= 0 for x in tree.flatten(list(itertools.islice(iterator, 2000))))
    assert all((leaf == -1).all() for leaf in tree.flatten(first))


def test_memory_levels_off_over_twenty_epochs():
    iterator, held = rd.batches(rd.transitions(counters(*[1000] * 64)), 256), []
    tracemalloc.start()
    for _ in range(20):
        for _ in range(250):
            next(iterator)
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(held[10:]) < 1.1 * max(held[:10])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"epochs": 1.5}, "epochs"),
        ({"shard": (2, 2)}, "count from 0 to 1"),
        ({"shard": 1}, "pair"),
        ({"shard": (1500, 2000)}, "Reader 1500 of 2000 has no samples"),
        ({"view": counters(2)}, r"rd.transitions\(episodes\)"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rd.batches(**{"view": VIEW, "batch_size": 2, **options})


def test_threads_change_nothing_and_end_with_the_iterator():
    large = counters(*[1000] * 10).replace(observation=lambda o: {"x": np.tile(o["x"], 1000)})
    before = set(threading.enumerate())
    iterator = rd.batches(rd.transitions(large), 64, epochs=2)
    head = values(itertools.islice(iterator, 7))
    assert set(threading.enumerate()) > before
    state = iterator.get_state()
    tail = values(iterator)
    assert set(threading.enumerate()) == before
    assert head + tail == values(rd.batches(rd.transitions(counters(*[1000] * 10)), 64, epochs=2))
    iterator.set_state(state)
    assert values([next(iterator)]) == tail[:64]
    del iterator
    assert set(threading.enumerate()) == before


def test_a_random_view_draws_the_same_on_one_core_as_on_many(monkeypatch):
    large = counters(*[1000] * 10).replace(observation=lambda o: {"x": np.tile(o["x"], 1000)})
    view, found = rd.paired(rd.transitions(large)), []
    for cores in (1, 8):
        monkeypatch.setattr("os.cpu_count", lambda cores=cores: cores)
        found.append(values(x.second for x in itertools.islice(rd.batches(view, 8), 50)))
    assert found[0] == found[1]
