"""Batches of the shape (a, b)."""

import itertools
import json
import pickle

import numpy as np
import pytest
import tree

import rwrl_data as rd
from tests.support import assert_same, counter, counter_values, counters, join


def view(number, steps=50):
    return rd.transitions(rd.Episodes.from_episodes([counter(number, steps)]))


def buffer_view(number):
    return rd.transitions(rd.ReplayBuffer(view(number).source, 50))


def flat(batch):
    return tree.map_structure(lambda x: x.reshape(-1, *x.shape[2:]), batch)


def assert_resumes_everywhere(make, most=12):
    loader, resumed, steps = make(), make(), []
    for _ in range(most):
        state, copy = json.dumps(loader.get_state()), pickle.loads(pickle.dumps(loader))
        steps.append((state, copy, next(loader, None)))
    for state, copy, batch in steps[::-1]:
        resumed.set_state(json.loads(state))
        assert_same(next(resumed, None), batch)
        assert_same(next(copy, None), batch)


@pytest.mark.parametrize(
    "source",
    [view(0), buffer_view(0), rd.paired(view(0)), rd.windows(counters(9), 3, extras="timestep")],
)
def test_it_is_the_plain_batch_with_two_axes(source):
    for draw in (lambda n: source.sample(n, rng=1), lambda n: next(rd.batches(source, n))):
        batch = draw((3, 4))
        assert all(x.shape[:2] == (3, 4) and x.flags.c_contiguous for x in tree.flatten(batch))
        assert_same(flat(batch), draw(12))


@pytest.mark.parametrize("size", [(2, 3, 4), (), (0, 4), (2, 0.5), 0, True])
def test_a_bad_shape_is_refused(size):
    source = view(0)
    mix, sampler = (lambda n: rd.mix([source], [1], n)), rd.Prioritized(source)
    for call in (source.sample, sampler.sample, mix, lambda n: rd.batches(source, n)):
        with pytest.raises((TypeError, ValueError), match="batch_size must be"):
            call(size)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("episodes", "shapes"),
    [
        (1, [(1, 7)]),
        (8, [(3, 8)] * 2 + [(1, 8)]),
        (10, [(3, 8)] * 2 + [(2, 8), (1, 6)]),
        (11, [(3, 8)] * 3 + [(1, 5)]),
    ],
)
def test_a_run_that_ends_loses_no_sample(tmp_path, monkeypatch, streams, episodes, shapes):
    monkeypatch.setattr("rwrl_data.loading.batches._CHUNK_BYTES", 1)
    data = counters(*[7] * episodes)
    rd.save(data, tmp_path)

    def make(**options):
        if streams:
            return rd.stream(tmp_path, (3, 8), memory=12_000, epochs=1, **options)
        return rd.batches(rd.transitions(data), (3, 8), epochs=1, **options)

    batches = list(make())
    assert [batch.reward.shape for batch in batches] == shapes
    assert sorted(join(map(flat, batches)).observation["x"][:, 0]) == counter_values(
        *[7] * episodes
    )
    assert [x.reward.shape for x in make(drop_remainder=True)] == [(3, 8)] * shapes.count((3, 8))
    assert_resumes_everywhere(make, 5)


def test_readers_share_the_samples():
    readers = [rd.batches(view(0), (2, 4), epochs=1, shard=(n, 3)) for n in range(3)]
    found = join(map(flat, itertools.chain(*readers)))
    assert sorted(found.observation["x"][:, 0]) == counter_values(50)


def test_a_mixtures_batch_for_4_updates_of_8():
    batch = next(rd.mix([view(0), buffer_view(1)], [1, 1], (4, 8), label="source"))
    assert (batch.reward // 10_000).tolist() == [[0, 0, 0, 0, 1, 1, 1, 1]] * 4
    assert (batch.extras["source"] == batch.reward // 10_000).all()
    assert (batch.observation["x"][..., 0] + 0.25 == batch.reward).all()
    with pytest.raises(ValueError, match="no row of 8"):
        rd.mix([view(0), view(1)], [31, 1], (4, 8))


@pytest.mark.parametrize("exact", [True, False])
def test_every_kind_of_source_mixes(tmp_path, exact):
    rd.save([counter(1, 50)], tmp_path)
    sampler = rd.Prioritized(view(3), alpha=1)
    sampler.update(sampler.keys, np.arange(1, 51))
    wide = rd.transitions(counters(50).replace(action=lambda action: action.astype(float)))

    def make():
        sources = [wide, rd.stream(tmp_path, (2, 7)), buffer_view(2), sampler]
        return rd.mix(sources, [3, 2, 1, 2], (5, 8), exact=exact, label="source", beta=1)

    batches = list(itertools.islice(make(), 100))
    assert all(x.flags.c_contiguous for x in tree.flatten(batches[0]))
    assert {(x.action.shape, x.action.dtype.name) for x in batches} == {((5, 8, 1), "float64")}
    batch = join(batches)
    sources, steps = np.divmod(batch.observation["x"][..., 0].astype(int), 10_000)
    assert (batch.extras["source"] == sources).all() and (np.diff(sources) >= 0).all()
    for update in range(5):
        shares = np.bincount(sources[update::5].ravel()) / 100
        assert shares == pytest.approx([3, 2, 1, 2], abs=0 if exact else 0.45)
    assert (len(np.unique(sources, axis=0)) == 1) == exact
    for number in (0, 1):  # No row of an epoch is dropped.
        assert sorted(steps[sources == number][:50]) == list(range(50))
    priorities = np.where(sources == 3, steps + 1, np.inf)
    least = np.minimum(priorities.min(1, keepdims=True), 50)
    assert batch.extras["weight"] == pytest.approx(np.where(sources == 3, least / priorities, 1))
    assert (batch.extras["key"] == np.where(sources == 3, sampler.keys[steps], -1)).all()
    assert_resumes_everywhere(make, 4)


@pytest.mark.parametrize("other", [32, (8, 4)])
@pytest.mark.parametrize(
    "make", [lambda n: rd.batches(view(0), n), lambda n: rd.mix([view(0), view(1)], [1, 1], n)]
)
def test_a_state_of_another_shape_is_refused(make, other):
    for first, second in itertools.permutations([make((4, 8)), make(other)]):
        with pytest.raises(ValueError, match=r"batch_size=|such an iterator"):
            first.set_state(second.get_state())


def test_priorities_are_drawn_and_updated_in_that_shape():
    sampler = rd.Prioritized(view(0), alpha=1)
    sampler.update(sampler.keys, np.arange(1, 51))
    batch, keys, weights = sampler.sample((3, 4), beta=1, rng=0)
    steps = batch.observation["x"][..., 0].astype(int)
    assert (keys == sampler.keys[steps]).all()
    assert weights == pytest.approx((steps.min(1, keepdims=True) + 1) / (steps + 1))
    with pytest.raises(ValueError, match=r"shape \[3, 4\] need .* not the shape \[4, 3\]"):
        sampler.update(keys, weights.T)
    sampler.update(sampler.keys, np.zeros(50))
    sampler.update(keys, np.ones((3, 4, 1)))
    sampler.update(keys, steps == steps[2, 1])
    assert (sampler.sample(9)[1] == keys[2, 1]).all()


def test_tensorflow_knows_both_axes():
    mixture = rd.mix([view(0), rd.Prioritized(view(1))], [1, 1], (4, 8), label="source")
    dataset = mixture.to_tf()
    assert dataset.element_spec.action.shape == [4, 8, 1]
    assert next(iter(dataset)).extras["source"].numpy().tolist() == [[0] * 4 + [1] * 4] * 4
    finite = rd.batches(view(0), (4, 8), epochs=1).to_tf()
    assert finite.element_spec.action.shape.as_list() == [None, None, 1]
    assert [tuple(x.reward.shape) for x in finite] == [(4, 8), (2, 8), (1, 2)]
