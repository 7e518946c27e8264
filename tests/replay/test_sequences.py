"""Sequences and strided priorities on lanes that wrap, against each lane's own episodes."""

import numpy as np
import pytest

import rwrl_data as rd
from tests import oracle
from tests.support import EXTRAS, assert_same, join, stack

EXAMPLE = rd.Transition(np.float32(0), 0, 0.0, 1.0, np.float32(0), {"cost": 0.0})


def filling(seed, lanes=3, capacity=31):
    """Yields the buffer after each few steps. No two observations are alike."""
    rng, buffer = np.random.default_rng(seed), rd.ReplayBuffer(EXAMPLE, capacity, num_envs=lanes)
    now = 10_000 * np.arange(lanes, dtype=np.float32)
    for step in range(70):
        last, active = rng.random((2, lanes)) < [[[0.05, 0.3, 1][seed % 3]], [0.8]]
        values = rng.random((2, lanes))
        transition = now, np.full(lanes, step), values[0], np.ones(lanes), now + 1
        buffer.add(rd.Transition(*transition, {"cost": values[1]}), last=last, active=active)
        now = now + active * (1 + last).astype(np.float32)
        if step == 40 and seed % 2:
            buffer.clear()
        if rng.random() < 0.4:
            yield buffer


def by_lane(buffer):
    listed = list(buffer.episodes())
    return [[x for x in listed if x.info["environment"] == n] for n in range(buffer.num_envs)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("span", [(1, 2, False), (3, 1, False), (4, 1, True), (5, 3, True)])
def test_sequences_stay_in_their_lane_and_stop_at_its_newest_row(seed, span):
    options = dict(zip(("length", "stride", "across_episodes"), span, strict=True), gamma=0.9)
    options["extras"], view = (*EXTRAS, "cost", "cost_to_go"), None
    for buffer in filling(seed):
        view = rd.sequences(buffer, **options) if view is None else view
        expected, earlier = [], 0
        for episodes in by_lane(buffer):
            for sequence in oracle.sequences(episodes, **options):
                sequence.extras["episode_index"] += earlier
                expected.append(sequence)
            earlier += len(episodes)
        assert len(view) == len(expected)
        if expected:
            assert_same(view[:], truth := stack(expected), 1e-6)
            drawn = view.sample(300, rng=0).observation
            assert set(map(tuple, drawn)) <= set(map(tuple, truth.observation))


def test_every_row_is_as_likely_to_start_a_sequence():
    *_, buffer = filling(4)
    view = rd.sequences(buffer, 3, across_episodes=True)
    starts, counts = np.unique(view.sample(100_000, rng=0).observation[:, 0], return_counts=True)
    assert starts.tolist() == view[:].observation[:, 0].tolist()
    assert counts.max() / counts.min() < 1.15


VIEWS = {
    "windows": lambda x: rd.windows(x, 2, stride=3),
    "windows around": lambda x: rd.windows(x, 4, stride=2, before=3),
    "padded windows": lambda x: rd.windows(x, 3, stride=4, pad=True),
    "rows": lambda x: rd.sequences(x, 1, stride=2),
    "across": lambda x: rd.sequences(x, 3, across_episodes=True),
    "across, strided": lambda x: rd.sequences(x, 3, stride=4, across_episodes=True),
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", VIEWS)
def test_a_sampler_draws_just_the_samples_that_the_view_has(seed, name):
    sampler = None
    for buffer in filling(seed):
        sampler = rd.Prioritized(VIEWS[name](buffer)) if sampler is None else sampler
        if len(sampler):
            batch, keys, _ = sampler.sample(2000, rng=0)
            assert set(keys) == set(sampler.keys) and len(set(keys)) == len(sampler)
            places = [sampler.keys.tolist().index(key) for key in keys[:50]]
            assert_same(batch.observation[:50], sampler.view[places].observation)


def test_a_step_changes_as_few_strided_samples_in_an_episode_ten_times_as_long(monkeypatch):
    def work(length):
        buffer, ids = rd.ReplayBuffer(rd.Transition(0, 0, 0, 1, 0), length), []
        for t in range(length + 1):
            buffer.add_step(t, 0, 0, t + 1)
        sampler = rd.Prioritized(rd.windows(buffer, 4, stride=4))
        sampler.update(sampler.keys, np.arange(len(sampler)) == 10)
        changes = sampler._tracker.changes
        monkeypatch.setattr(sampler._tracker, "changes", lambda: ids.append(changes()) or ids[-1])
        for t in range(length + 1, length + 9):
            buffer.add_step(t, 0, 0, t + 1)
            drawn = sampler.sample(200, rng=0)[0].observation[:, 0]
            assert set(drawn[drawn < length - 8] // 4) == {10}  # It has kept its priority.
        return len(join([x for pair in ids for x in pair]))

    assert work(1000) == work(100)


def test_a_normalizer_and_goals_say_why_they_take_no_sequences():
    view = rd.sequences(rd.Episodes.example(), 2)
    with pytest.raises(TypeError, match="Fit the normalizer to the episodes"):
        rd.Normalizer.fit(view)
    with pytest.raises(TypeError, match="transitions or windows"):
        rd.goals(view)


def test_lanes_that_are_too_short_say_so():
    with pytest.raises(ValueError, match="No lane is that long yet"):
        rd.sequences(next(filling(0)), 64, across_episodes=True).sample(1)
