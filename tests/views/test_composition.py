"""Views on views, against the oracle: on ragged episodes, a wrapped buffer and a stream."""

import itertools
import json
import pickle

import numpy as np
import pytest
import tree

import rwrl_data as rd
from tests import oracle
from tests.support import assert_same, counter_values, counters, join, random_episodes

PLACES = list(oracle.ORDERED_BY)


@pytest.fixture(params=["episodes", "buffer", "stream"])
def read_all(request, tmp_path):
    """A function from episodes and a maker of views to all samples, in time order."""

    def read(listed, make):
        if request.param == "stream":
            rd.save(listed, tmp_path, overwrite=True)
            return join(rd.stream(tmp_path, 7, view=make, shuffle=False, epochs=1))
        is_buffer = request.param == "buffer"
        view = make(
            (oracle.in_a_wrapped_buffer if is_buffer else rd.Episodes.from_episodes)(listed)
        )
        return view.draw(np.arange(len(view)), 0)

    return read


def doubled(batch):
    return batch._replace(reward=2 * batch.reward)


def noisy(batch, rng):
    return batch._replace(reward=rng.random(batch.reward.shape, np.float32))


@pytest.mark.parametrize("seed", range(24))
def test_history_windows_subset_and_map(read_all, seed):
    listed, make, expected = oracle.composed_case(seed)
    assert_same(read_all(listed, make), expected, 1e-6)
    found = read_all(listed, lambda x: make(x).map(doubled).subset(slice(None, None, -2)))
    assert_same(found, doubled(tree.map_structure(lambda x: x[::-2], expected)), 1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_goals_are_true_observations(read_all, seed):
    listed = random_episodes(seed, text=seed % 2 == 0) * 3
    form = {"history": [None, 2][seed // 2 % 2], "flat": seed % 2 == 1}

    def make(source):
        seen.append(source.episodes() if isinstance(source, rd.ReplayBuffer) else source)
        options = {"extras": PLACES, **form}
        view = (
            rd.windows(source, 2, pad=True, **options)
            if seed > 5
            else rd.transitions(source, **options)
        )
        return rd.goals(rd.goals(view, gamma=0.7), gamma=None, name="far")

    seen = []
    batch = read_all(listed, make)
    for name in ("goal", "far"):
        assert len(oracle.assert_true_goals(batch, list(seen[-1]), name, **form)) > 1


def test_goals_follow_their_distributions():
    view = rd.transitions(counters(200, 100)).subset([0])
    extras = rd.goals(view, gamma=0.5).sample(40_000, rng=0).extras
    shares = np.bincount(extras["goal_steps"] + 1)[:5] / 40_000
    assert shares == pytest.approx([0.3, 0.2, 0.25, 0.125, 0.0625], abs=0.01)
    assert set(extras["goal"]["x"][extras["goal_steps"] < 0, 0]) == set(counter_values(200, 100))
    short = rd.transitions(counters(4))
    for gamma, expected in [(None, [0.25] * 4), (0, [1, 0, 0, 0]), (1, [0, 0, 0, 1])]:
        future = rd.goals(short, current=0, future=1, random=0, gamma=gamma).subset([0])
        steps = future.sample(8000, rng=0).extras["goal_steps"]
        assert np.bincount(steps, minlength=5)[1:] / 8000 == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("side", [5, 20], ids=["sharing a slab", "with its own"])
@pytest.mark.parametrize("with_goals", [False, True])
@pytest.mark.parametrize("pad", [None, True, "edge"])
def test_a_random_shift_is_a_padded_crop(read_all, side, with_goals, pad):
    def plain(source):
        if pad is None:
            view = rd.transitions(source, frame_stack=2)
        else:
            view = rd.windows(source, 3, before=1, pad=pad, frame_stack=2)
        return rd.goals(view, current=1, future=0, random=0) if with_goals else view

    def images(batch):
        goals = [batch.extras["goal"]] if with_goals else []
        return [x["pixels"] for x in (batch.observation, batch.next_observation, *goals)]

    listed = oracle.pixel_episodes(side) * 4
    found, given = read_all(listed, lambda x: rd.random_shift(plain(x), 2)), read_all(listed, plain)
    offsets = np.array(
        [
            [oracle.offsets_that_explain(*pair, 2) for pair in zip(*both, strict=True)]
            for both in zip(images(found), images(given), strict=True)
        ]
    )
    assert offsets.shape[1:] == (40, 1, 2) and set(offsets.ravel()) == {-2, -1, 0, 1, 2}
    assert all((a != b).any() for a, b in itertools.combinations(offsets, 2))
    assert_same(found.observation["state"], given.observation["state"])


def test_channel_first_images_shift_along_their_last_axes():
    episodes = rd.Episodes.from_episodes(oracle.pixel_episodes(20))
    moved = episodes.replace(observation=lambda o: np.moveaxis(o["pixels"], -1, 1))
    last = rd.random_shift(rd.transitions(episodes), keys="pixels").sample(9, rng=0)
    first = rd.random_shift(rd.transitions(moved), axes=(-2, -1)).sample(9, rng=0)
    assert_same(np.moveaxis(first.observation, 1, -1), last.observation["pixels"])


def test_the_parts_combine_in_any_order():
    episodes = rd.Episodes.from_episodes(oracle.pixel_episodes(6))
    normalizer = rd.Normalizer.fit(episodes, keys="state")
    steps = [
        rd.scaled,
        rd.without_last_steps,
        lambda view: view.map(normalizer),
        lambda view: view.map(doubled),
        lambda view: rd.goals(view, current=1, future=0, random=0),
    ]
    batches = []
    for order in itertools.permutations(steps):
        view = rd.transitions(episodes)
        for step in order:
            view = step(view)
        batches.append(view[:])
    assert len(batches[0].reward) == 7
    assert_same(batches[0].extras["goal"], batches[0].observation)
    assert_same(batches, [batches[0]] * 120)
    pairs = rd.without_last_steps(rd.paired(rd.transitions(counters(3)))).sample(50, rng=0)
    assert set(pairs.first.reward) == set(pairs.second.reward) == {0.25, 1.25}


def test_a_subset_of_a_buffer_keeps_its_samples_until_they_are_evicted():
    buffer = rd.ReplayBuffer(counters(5), 6)
    view = rd.transitions(buffer).subset([4, 0, 1])
    buffer.extend(counters(1, 2)[1:])
    assert view[:].reward.tolist() == [4.25, 1.25]
    buffer.clear()
    buffer.extend(counters(6))
    assert len(view) == 0


class Squares(rd.View):
    def __len__(self):
        return 30

    def read(self, indices):
        return {"n": indices, "square": indices**2}


def test_a_view_of_ones_own_does_all_that_ours_do():
    view = Squares().subset(np.arange(30) % 2 == 0).map(lambda batch: batch["square"])
    shares = [join(rd.batches(view, 4, epochs=1, shard=(n, 2))) for n in range(2)]
    assert sorted(np.concatenate(shares)) == [n * n for n in range(0, 30, 2)]
    assert (view.spec.shape, view.spec.dtype) == ((), np.int64)
    mixture = rd.mix([Squares(), rd.Table(Squares()[:])], [1, 1], 4, label="source")
    state, expected = json.loads(json.dumps(mixture.get_state())), next(mixture)
    mixture.set_state(state)
    assert_same(next(mixture), expected)
    assert expected["source"].tolist() == [0, 0, 1, 1]


class Noise(Squares):
    def draw(self, indices, rng):
        return rng.random(len(indices))


@pytest.mark.parametrize("view", [Noise(), Noise().subset([1, 2, 3])])
def test_a_random_view_of_ones_own_gets_a_seeded_generator(view):
    first, again, other = (join(rd.batches(view, 4, epochs=1, seed=seed)) for seed in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()
    assert view.spec.shape == ()


def test_a_view_of_ones_own_must_give_every_row():
    class Short(Squares):
        def read(self, indices):
            return indices[:1]

    with pytest.raises(ValueError, match="Short gave 1 row where"):
        next(rd.batches(Short(), 4))


def test_mixing_flat_views_of_other_leaves_gets_a_warning():
    episode = rd.Episode({"a": [0, 1], "b": [2, 3]}, [0], [0], [1])
    views = [rd.transitions(rd.Episodes.from_episodes([episode]), flat=True, keys=x) for x in "ab"]
    with pytest.warns(UserWarning, match="made of different leaves"):
        rd.mix(views, [1, 1], 2)


def test_the_spec_describes_a_sample_and_a_composed_view_pickles():
    episodes = rd.Episodes.from_episodes(oracle.pixel_episodes(20))
    view = rd.goals(rd.random_shift(rd.windows(episodes, 2, history=2))).random_map(noisy)
    view = view.map(rd.Normalizer.fit(episodes, keys="state")).subset([1, 2])
    tree.map_structure(lambda spec, leaf: spec.validate(leaf), view.spec, view[0])
    assert_same(pickle.loads(pickle.dumps(view)).sample(5, rng=0), view.sample(5, rng=0))


@pytest.mark.parametrize("streams", [False, True])
def test_a_random_view_resumes_exactly_at_every_position(tmp_path, streams):
    episodes = counters(*[1, 7, 40] * 8)
    rd.save(episodes, tmp_path, num_shards=2)

    def make(function=noisy):
        def view(source):
            return rd.goals(rd.transitions(source)).random_map(function)

        if streams:
            return rd.stream(tmp_path, 5, view=view, memory=30_000, epochs=1)
        return rd.batches(view(episodes), 5, epochs=1)

    original, resumed = make(), make()
    states, batches = [original.get_state()], []
    for batch in original:
        batches.append(batch)
        states.append(json.loads(json.dumps(original.get_state())))
    assert len(set(join(batches).reward)) == 384
    for position, state in enumerate(states):
        resumed.set_state(state)
        assert_same(list(itertools.islice(resumed, 2)), batches[position : position + 2])
    with pytest.raises(ValueError, match="noisy"):
        make(lambda batch, rng: batch).set_state(states[0])


VIEW = rd.transitions(counters(3, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: VIEW.map(lambda b: b.reward[1:])[:], r"given 7 rows.*\[6\].*view.subset"),
        (lambda: VIEW.map(lambda b: b.reward.tolist())[:], "returned a list.*batch._replace"),
        (lambda: VIEW.map(lambda b: None)[:], "returned nothing"),
        (lambda: VIEW.map(3), "takes a function"),
        (lambda: rd.goals(VIEW, future=0.6), "sum to 1, not 1.1.*such as"),
        (lambda: rd.goals(rd.goals(VIEW)), "another name="),
        (lambda: rd.goals(Squares()), "transitions or windows"),
        (
            lambda: rd.goals(VIEW.map(lambda b: b._replace(observation=b.action))),
            r"changes the observation.*rd.goals\(view\).map",
        ),
        (lambda: rd.windows(counters(3), 2, pad="left"), "Unknown padding 'left'. Write pad=True"),
        (lambda: rd.windows(counters(3), 2, before=2), "below length"),
        (lambda: rd.transitions(counters(3), flat="no"), "True or False, not the text 'no'"),
        (lambda: rd.save(counters(3), "unwritten", overwrite="no"), "overwrite must be True or"),
        (lambda: rd.transitions(counters(3), history=2, frame_stack=2), "Pass one"),
        (lambda: rd.random_shift(VIEW), "no image"),
        (lambda: rd.stream("x", 2, view=rd.transitions, n_step=2), "within that function"),
        (lambda: rd.stream("x", 2, view=VIEW), "must be a function"),
    ],
)
def test_bad_input_says_what_to_write(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_whole_numbers_of_other_types_count():
    assert rd.ReplayBuffer(counters(2), capacity=1e6).capacity == 1_000_000
    size = np.uint64(100)
    for batch in (
        VIEW.sample(size),
        next(rd.batches(VIEW, size)),
        next(rd.mix([VIEW] * 3, [1] * 3, size)),
    ):
        assert len(batch.reward) == 100


def test_a_map_that_would_leave_goals_or_shifts_wrong_is_an_error():
    def clipped(batch):
        np.clip(batch.observation["x"], 0, 2, out=batch.observation["x"])
        return batch

    buffer = rd.ReplayBuffer(counters(1)[:0], 9)
    view = rd.goals(rd.transitions(buffer).map(clipped))
    buffer.extend(counters(5))
    with pytest.raises(ValueError, match="changes the observation"):
        view[:]
    frames = rd.transitions(rd.Episodes.from_episodes(oracle.pixel_episodes(5)), keys="pixels")
    turned = frames.map(
        lambda b: b._replace(observation={"pixels": b.observation["pixels"].swapaxes(1, 3)})
    )
    with pytest.raises(ValueError, match="random_shift first"):
        rd.random_shift(turned)[:]
