import itertools
import json

import numpy as np
import pytest

import rwrl_data as rd
from tests.support import assert_same, counter, counter_values, counters, join


def view(number, steps=50, **options):
    return rd.transitions(rd.Episodes.from_episodes([counter(number, steps)]), **options)


def test_small_weights_hold_in_the_long_run():
    views, weights = [view(n) for n in range(3)], [0.97, 0.025, 0.005]
    with pytest.raises(ValueError, match="exact=False"):
        rd.mix(views, weights, 64)
    batch = join(itertools.islice(rd.mix(views, weights, 64, exact=False, label="from"), 2000))
    assert (batch.extras["from"] == batch.reward // 10_000).all()
    assert np.bincount(batch.extras["from"]) / 128_000 == pytest.approx(weights, rel=0.1)
    rare = batch.observation["x"][batch.extras["from"] == 2, 0]
    assert sorted(rare[:50]) == list(range(20_000, 20_050))  # No row of an epoch is dropped.


def test_readers_share_each_view():
    shares = [next(rd.mix([view(0, 6), view(1, 6)], [1, 1], 6, shard=(n, 2))) for n in range(2)]
    assert sorted(join(shares).observation["x"][:, 0]) == counter_values(6, 6)


@pytest.mark.parametrize("exact", [True, False])
def test_streams_mix_and_resume_at_every_position(tmp_path, exact):
    rd.save(counters(*[9] * 10), tmp_path)

    def make():
        sources = [rd.stream(tmp_path, 7, memory=8000, seed=None), view(20)]
        return rd.mix(sources, [3, 1], 4, exact=exact, seed=None, label="from")

    with make() as original, make() as resumed:
        steps = [(json.dumps(original.get_state()), next(original)) for _ in range(45)]
        for state, batch in steps[::-1]:
            resumed.set_state(json.loads(state))
            assert_same(next(resumed), batch)
    batch = join(batch for _, batch in steps)
    streamed = batch.observation["x"][batch.extras["from"] == 0, 0]
    assert sorted(streamed[:90]) == counter_values(*[9] * 10)
    with pytest.raises(ValueError, match=r"shard=\(0, 2\) too"):
        rd.mix([rd.stream(tmp_path, 7)], [1], 4, shard=(0, 2))


def test_an_empty_buffer_costs_the_other_views_no_rows():
    buffer = rd.ReplayBuffer(counters(1)[:0], 9)
    mixture = rd.mix([view(1, 4), rd.transitions(buffer)], [2, 1], 3)
    for _ in range(3):
        with pytest.raises(ValueError, match="empty"):
            next(mixture)
    buffer.extend(counters(1))
    rewards = join(itertools.islice(mixture, 2)).reward
    assert sorted(rewards) == [0.25, 0.25, 10_000.25, 10_001.25, 10_002.25, 10_003.25]


@pytest.mark.parametrize("options", [{"n_step": 3}, {"gamma": 0.5}])
def test_other_returns_get_a_warning(options):
    with pytest.warns(UserWarning, match=r"differ in \(n_step, gamma\)"):
        rd.mix([view(0), view(1, **options)], [1, 1], 4)


def test_every_batch_has_the_wider_type():
    wide = rd.transitions(counters(5).replace(action=lambda action: action.astype(float) / 3))
    batches = list(itertools.islice(rd.mix([view(1), wide], [9, 1], 2, exact=False), 40))
    assert {batch.action.dtype for batch in batches} == {np.dtype(float)}
    assert 0.5 / 3 in join(batches).action
