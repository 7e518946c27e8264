"""`rd.batches(weights=...)`."""

import collections
import itertools

import numpy as np
import pytest

import rwrl_data as rd
from tests.loading.test_batch_shapes import assert_resumes_everywhere
from tests.support import assert_same, counter, counters, join

EPISODES = counters(1, 4, 30, 2)
VIEW = rd.transitions(EPISODES)
WEIGHTS = np.arange(37) % 4


def first_values(batch):
    """10,000·episode + step, of the step at which each sample begins."""
    values = batch.observation["x"]
    return values.reshape(len(values), -1)[:, 0].astype(int).tolist()


def assert_drawn(batch, chances):
    counts = collections.Counter(first_values(batch))
    assert counts.keys() == chances.keys()
    for value, chance in chances.items():
        expected = chance * counts.total()
        assert abs(counts[value] - expected) < 5 * expected**0.5


def assert_episodes_equally_likely(view, batch):
    values = first_values(view[:])
    sizes = collections.Counter(x // 10_000 for x in values)
    assert_drawn(batch, {x: values.count(x) / sizes[x // 10_000] / len(sizes) for x in values})


@pytest.mark.parametrize("scale", [1, 1e307, 1e-320])
@pytest.mark.parametrize("shard", [(0, 1), (1, 2), (49, 50)])
def test_every_reader_draws_in_proportion(scale, shard):
    batch = next(rd.batches(VIEW, 20_000, weights=WEIGHTS * scale, shard=shard))
    pairs = zip(first_values(VIEW[:]), WEIGHTS / WEIGHTS.sum(), strict=True)
    assert_drawn(batch, {value: chance for value, chance in pairs if chance})


VIEWS = {
    "transitions": lambda x: rd.transitions(x, n_step=3),
    "windows": lambda x: rd.windows(x, 3, stride=2),
    "chunks": lambda x: rd.chunks(x, 3),
    "mapped subset": lambda x: rd.transitions(x).map(lambda b: b).subset([-1, 9, 2, 9, -9, 3]),
    "sequences": lambda x: rd.sequences(x, 3),
    "sequences across": lambda x: rd.sequences(x, 3, stride=2, across_episodes=True),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("capacity", [None, 34])
def test_episodes_are_equally_likely(name, capacity):
    view = VIEWS[name](rd.ReplayBuffer(EPISODES, capacity) if capacity else EPISODES)
    loader = rd.batches(view, 20_000, weights="episode")
    assert_episodes_equally_likely(view, next(loader))
    if capacity:
        view.source.extend(rd.Episodes.from_episodes([counter(4, 6)]))
        assert_episodes_equally_likely(view, next(loader))


@pytest.mark.parametrize("name", ["transitions", "sequences", "sequences across"])
def test_a_buffers_lanes_have_episodes_of_their_own(name):
    buffer = rd.ReplayBuffer(EPISODES[:0], 120, num_envs=3)
    loader = rd.batches(view := VIEWS[name](buffer), 20_000, weights="episode", shard=(1, 2))
    with pytest.raises(ValueError, match="is empty"):
        next(loader)
    buffer.extend(counters(9, 3, 18, 1, 14, 5, 12, 7))
    assert_episodes_equally_likely(view, next(loader))


def test_the_episodes_of_tokens_are_equally_likely():
    view = rd.tokens(counters(3, 300), rd.Discretizer.fit(rd.join(EPISODES), num_bins=5), 2)
    first = next(rd.batches(view, 4000, weights="episode")).inputs[:, 0] == view[0].inputs[0]
    assert first.mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("weights", [WEIGHTS, "episode"])
def test_an_epoch_is_as_many_draws_as_samples(weights):
    def values(size=5, **options):
        return first_values(join(rd.batches(VIEW, size, weights=weights, epochs=3, **options)))

    assert len(values()) == 111 and values()[:37] != values()[37:74]
    assert values() == values(threads=2) == values(64) != values(seed=1)
    first, second = (values(shard=(n, 2)) for n in range(2))
    assert (len(first), len(second)) == (57, 54) and first[:54] != second


@pytest.mark.parametrize(
    ("view", "weights"),
    [
        (VIEW, WEIGHTS),
        (VIEW, "episode"),
        (rd.transitions(rd.ReplayBuffer(EPISODES, 34)), "episode"),
    ],
)
@pytest.mark.parametrize("epochs", [None, 2])
def test_it_resumes_and_refuses_other_weights(monkeypatch, view, weights, epochs):
    monkeypatch.setattr("rwrl_data.loading.batches._CHUNK_BYTES", 2000)

    def make(weights=weights):
        return rd.batches(view, (3, 4), weights=weights, epochs=epochs, seed=None)

    assert_resumes_everywhere(make, 9)
    for other in [None, WEIGHTS[::-1] + 1] if view.is_fixed else [None]:
        for first, second in itertools.permutations([make(), make(other)]):
            with pytest.raises(ValueError, match="saved with weights="):
                first.set_state(second.get_state())


def test_the_weights_are_copied():
    weights = WEIGHTS.astype(float)
    loader = rd.batches(VIEW, 50, weights=weights)
    weights[:] = 1
    assert_same(next(loader), next(rd.batches(VIEW, 50, weights=WEIGHTS.tolist())))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (WEIGHTS - 1, r"weights\[0\] is -1, but each must be finite and at least 0"),
        (np.where(WEIGHTS == 2, np.nan, 1), r"weights\[2\] is nan"),
        (np.where(WEIGHTS == 3, np.inf, 1), r"weights\[3\] is inf"),
        (WEIGHTS * 0, "all 0"),
        ([1, 2, 3, 4], r"shape \[4\], but the view has 37 samples.*np.repeat"),
        (1, r"shape \[\]"),
        ("episodes", "or \"episode\", not 'episodes'"),
        (["1"] * 37, "not an array of text"),
        ([None] * 37, "this list holds other values"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rd.batches(VIEW, 4, weights=weights)


def test_weights_that_dont_suit_the_run_are_refused():
    with pytest.raises(ValueError, match="shuffle=False"):
        rd.batches(VIEW, 4, weights=WEIGHTS, shuffle=False)
    with pytest.raises(ValueError, match=r"rd\.Prioritized"):
        rd.batches(rd.transitions(rd.ReplayBuffer(EPISODES, 37)), 4, weights=WEIGHTS)
    with pytest.raises(ValueError, match="knows no episodes"):
        rd.batches(rd.Table({"x": np.arange(3)}), 4, weights="episode")
