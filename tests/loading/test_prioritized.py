import json

import numpy as np
import pytest
from scipy import stats

import rwrl_data as rd
from tests.support import assert_same, counters


def numbers(size):
    return rd.Table({"x": np.arange(size)})


def drawn(sampler, count=500):
    return set(sampler.sample(count, rng=0)[0]["x"].tolist())


@pytest.mark.parametrize(("size", "alpha"), [(5, 1), (65, 0.6), (700, 0.6), (9, 0)])
def test_frequencies_and_weights_follow_the_priorities(size, alpha):
    sampler, rng = rd.Prioritized(numbers(size), alpha), np.random.default_rng(size)
    priorities = rng.uniform(0.1, 10, size) * (np.arange(size) % 4 > 0)
    sampler.update(sampler.keys, priorities)
    batch, keys, weights = sampler.sample(100_000, beta=0.7, rng=1)
    counts, chances = np.bincount(batch["x"], minlength=size), priorities**alpha * (priorities > 0)
    chances /= chances.sum()
    assert not counts[chances == 0].any()
    assert stats.chisquare(counts[chances > 0], 100_000 * chances[chances > 0]).pvalue > 0.01
    expected = (size * chances[batch["x"]]) ** -0.7
    assert_same(weights, (expected / expected.max()).astype(np.float32), 1e-6)
    assert_same(keys, sampler.keys[batch["x"]])


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf, -np.inf, 1e308])
def test_a_bad_priority_changes_nothing(bad):
    sampler = rd.Prioritized(numbers(3), alpha=1)
    before = sampler.get_state()
    with pytest.raises(ValueError, match="A priority"):
        sampler.update(sampler.keys, [5, bad, 0])
    with pytest.raises(ValueError, match="3 keys need as many priorities"):
        sampler.update(sampler.keys, [1, 2])
    assert sampler.get_state() == before


@pytest.mark.parametrize("grows", [False, True])
def test_keys_of_another_sampler_change_nothing(grows):
    view = rd.transitions(rd.ReplayBuffer(counters(5), 9) if grows else counters(5))
    sampler, other = rd.Prioritized(view), rd.Prioritized(view)
    before, key = sampler.get_state(), sampler.keys[0]
    for stranger in (other.keys[1], 99, -2, -(2**63), key + 12, *([0] if grows else [key + 8])):
        with pytest.raises(ValueError, match="not from this sampler"):
            sampler.update([key, stranger], [3, 3])
    with pytest.raises(TypeError, match="integers"):
        sampler.update([0.5], [1])
    assert sampler.get_state() == before


def test_indices_do_as_keys_on_fixed_data_and_the_last_of_two_counts():
    sampler = rd.Prioritized(numbers(4).map(lambda b: {"x": 2 * b["x"]}).subset([3, 3, 1]))
    sampler.update([0, 1, 2, 2], [0, 0, 0, 1])
    assert drawn(sampler) == {2}
    sampler.update(sampler.keys, np.zeros((3, 1)))
    with pytest.raises(ValueError, match="only priorities of 0"):
        sampler.sample(1)


def test_huge_priorities_leave_nothing_behind():
    sampler, rng = rd.Prioritized(numbers(300), alpha=1), np.random.default_rng(0)
    for _ in range(200):
        sampler.update(rng.integers(300, size=100), 10 ** rng.uniform(-100, 100, 100))
    sampler.update(np.arange(300), 1e-200 * (np.arange(300) % 100 == 7))
    assert drawn(sampler) == {7, 107, 207}


def test_a_ring_table_and_a_subset_of_a_buffer_are_followed():
    ring = rd.RingTable.from_table({"x": np.arange(3)}, 3)
    sampler = rd.Prioritized(ring, alpha=1)
    old = sampler.keys
    sampler.update(old, [1, 0, 4])
    ring.add({"x": 3})
    sampler.update(old[:1], [100])
    batch, _, weights = sampler.sample(100, beta=1, rng=0)
    assert set(batch["x"]) == {2, 3} and (weights == 1).all()
    ring.clear()
    ring.add({"x": 9})
    assert drawn(sampler) == {9}

    buffer = rd.ReplayBuffer(counters(4), 4)
    view = rd.transitions(buffer).map(lambda b: {"x": b.observation["x"][:, 0]})
    sampler = rd.Prioritized(view.subset([0, 2]))
    assert drawn(sampler) == {0, 2}
    buffer.extend(counters(1))
    assert drawn(sampler) == {2}


def test_a_state_restores_exactly_and_another_is_refused():
    first, second = rd.Prioritized(numbers(50)), rd.Prioritized(numbers(50))
    first.update(first.keys, np.random.default_rng(0).random(50))
    state = json.loads(json.dumps(first.get_state()))
    second.set_state(state)
    assert_same(second.sample(64, rng=3), first.sample(64, rng=3))
    for other, words in [((numbers(51),), "other data"), ((numbers(50), 1), "alpha=0.6")]:
        with pytest.raises(ValueError, match=words):
            rd.Prioritized(*other).set_state(state)
    for damage in ({"masses": "AAAA"}, {"largest": -1}, {"sampler": None}):
        with pytest.raises(ValueError, match="damaged"):
            second.set_state({**state, "priorities": {**state["priorities"], **damage}})
    assert second.get_state() == state


@pytest.mark.parametrize("exact", [True, False])
def test_keys_and_weights_come_through_a_mixture(exact):
    buffer = rd.ReplayBuffer(counters(6), 6)
    sampler = rd.Prioritized(rd.transitions(buffer), alpha=1)
    sampler.update(sampler.keys, [1, 2, 0, 0, 0, 4])
    options = {"exact": exact, "label": "source", "beta": lambda batches: 1 - min(batches, 1)}
    mixture = rd.mix([rd.transitions(counters(9)), sampler], [1, 1], 200, **options)
    batch = next(mixture)
    live, x = batch.extras["source"] == 1, batch.observation["x"][:, 0].astype(int)
    assert_same(batch.extras["key"], np.where(live, sampler.keys[x % 6], -1))
    expected = np.where(live, 1 / np.array([1, 2, 9, 9, 9, 4])[x % 6], 1)
    assert_same(batch.extras["weight"], expected.astype(np.float32))

    sampler.update(batch.extras["key"], x == 1)
    state, batch = json.loads(json.dumps(mixture.get_state())), next(mixture)
    assert set(batch.observation["x"][batch.extras["source"] == 1, 0]) == {1}
    sampler.update(sampler.keys, np.ones(6))
    mixture.set_state(state)
    assert_same(next(mixture), batch)
