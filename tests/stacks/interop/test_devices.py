"""Views on a device against the oracle. RWRL_DATA_TEST_DEVICE=cuda runs PyTorch's on a GPU."""

import itertools
import os

import jax
import numpy as np
import pytest
import torch
import tree

import rwrl_data as rd
from rwrl_data.transforms.tensors import JaxBackend
from tests import oracle, sources
from tests.support import assert_same, counters, random_episodes, row, stack, with_costs

DEVICES = {"jax": None, "torch": os.environ.get("RWRL_DATA_TEST_DEVICE")}


@pytest.fixture(params=DEVICES)
def put(request):
    with jax.enable_x64(True):
        yield lambda view: rd.to_device(view, request.param, device=DEVICES[request.param])


def on_host(batch):
    return tree.map_structure(lambda x: np.asarray(x.cpu() if hasattr(x, "cpu") else x), batch)


def doubled(batch):
    return batch._replace(reward=2 * batch.reward)


@pytest.mark.parametrize("seed", range(12))
def test_history_windows_subset_and_map(put, seed):
    listed, make, expected = oracle.composed_case(seed, text=False)
    in_buffer = seed % 4 < 2
    source = (
        oracle.in_a_wrapped_buffer(listed)
        if in_buffer
        else rd.Episodes.from_episodes([listed[0], *listed])[1:]
    )
    assert_same(on_host(put(make(source))[:]), expected, 1e-6)
    on_device = put(make(source).map(doubled).subset(slice(None, None, -2)))
    expected = doubled(tree.map_structure(lambda x: x[::-2], expected))
    assert len(on_device) == len(expected.reward)
    assert_same(
        on_host(on_device[[[0, -1]]]),
        tree.map_structure(lambda x: x[None, [0, -1]], expected),
        1e-6,
    )


@pytest.mark.parametrize("in_lanes", [False, True])
def test_sums_sequences_and_several_batches(put, in_lanes):
    listed = with_costs(oracle.as_a_buffer_holds(random_episodes(4, text=False)))
    source = rd.Episodes.from_episodes(listed)
    if in_lanes:
        source = rd.ReplayBuffer(source, 1000, num_envs=2)
    for view in (
        rd.transitions(source, n_step=3, sums="costs", extras=["costs_to_go", "return_to_go"]),
        rd.sequences(source, 2, extras="costs_to_go"),
        rd.sequences(source, 5, stride=2, across_episodes=True, history=2, extras="costs_to_go"),
        rd.sequences(source, 3, across_episodes=True).subset([4, 0]),
    ):
        assert_same(on_host(put(view)[:]), view[:], 1e-6)
    assert put(view).sample((2, 7), rng=0).reward.shape == (2, 7, 3)


@pytest.mark.parametrize("seed", range(3))
def test_goals_are_true_observations(put, seed):
    listed, form = random_episodes(seed, text=False), {"history": seed or None, "flat": seed == 2}
    view = rd.transitions(rd.Episodes.from_episodes(listed), extras=oracle.ORDERED_BY, **form)
    batch = on_host(put(rd.goals(view, gamma=0.5)).sample(3000, rng=0))
    assert oracle.assert_true_goals(
        tree.map_structure(lambda x: x[:60], batch), listed, **form
    ) == {-1, 0, 1}
    assert np.mean(batch.extras["goal_steps"] == -1) == pytest.approx(0.3, abs=0.03)


def test_random_shifts_scaling_and_a_normalizer(put):
    episodes = rd.Episodes.from_episodes(oracle.pixel_episodes(20))
    view = rd.windows(episodes, 2, pad=True, frame_stack=2)
    found = on_host(put(rd.random_shift(view, 2)).draw(slice(None), 0)).observation["pixels"]
    pairs = zip(found, view[:].observation["pixels"], strict=True)
    assert len({offset for [offset] in (oracle.offsets_that_explain(*x, 2) for x in pairs)}) > 4
    view = rd.scaled(view).map(
        rd.Normalizer.fit(episodes, keys="state", fields=["observation", "action"])
    )
    assert_same(on_host(put(view)[:]), view[:], 1e-5)


def test_what_cannot_run_there_is_refused_by_name(put):
    def sorted_by_numpy(batch):
        return np.sort(np.asarray(batch.observation["x"]))

    view = rd.transitions(rd.Episodes.from_episodes(oracle.pixel_episodes(4)))
    text = rd.Episodes.from_episodes([rd.Episode(["a", "b"], [0], [0], [1])])
    refused = {
        "paired": rd.paired(view),
        "distracted": rd.distracted(view, 1, 0),
        "random_map": view.random_map(lambda batch, rng: batch),
        "sorted_by_numpy": rd.transitions(counters(3)).map(sorted_by_numpy),
        "Table": rd.Table({"x": [1]}),
        "'observation' is text": rd.transitions(text),
    }
    for name, other in refused.items():
        with pytest.raises(TypeError, match=name):
            put(other)
    with pytest.raises(IndexError, match="outside 10 samples"):
        put(view)[[10]]


def test_for_jax_it_is_an_argument_that_holds_each_observation_once():
    episodes = counters(300, 20, 500).replace(observation=lambda o: np.tile(o["x"], 9))
    view = rd.windows(episodes, 20, pad="edge", extras="return_to_go")
    on_device = rd.to_device(view, "jax")
    assert sum(x.nbytes for x in jax.tree.leaves(on_device)) < 1.1 * episodes.nbytes

    def train(data, keys):
        return jax.lax.scan(lambda _, key: (0, data.sample(4, rng=key)), 0, keys)[1]

    keys = jax.random.split(jax.random.key(0), 50)
    assert sum(np.size(x) for x in jax.make_jaxpr(train)(on_device, keys).consts) < 100
    scanned = jax.jit(train)(on_device, keys)
    mapped = jax.vmap(lambda data, key: data.sample(4, rng=key), (None, 0))(on_device, keys)
    assert_same(on_host(scanned), on_host(mapped))
    assert len(np.unique(scanned.reward[:, :, 0])) > 150
    indexed = jax.jit(lambda data, indices: data[indices])(on_device, np.array([0, 310, -1]))
    assert_same(on_host(indexed), view[[0, 310, -1]], 1e-6)
    with pytest.raises(TypeError, match="need a key"):
        on_device.sample(4)


def test_a_normalizer_keeps_the_framework_and_the_digits():
    episodes = counters(5).replace(observation=lambda o: o["x"] / 3 + np.float32(10_000))
    normalizer = rd.Normalizer.fit(episodes)
    batch = rd.windows(episodes, 3, pad=True)[:]
    found = jax.jit(normalizer)(rd.to_jax(batch)), normalizer(rd.to_torch(batch))
    assert isinstance(found[0].observation, jax.Array) and torch.is_tensor(found[1].observation)
    assert_same(on_host(found), (normalizer(batch),) * 2, 1e-5)
    assert_same(on_host(normalizer.inverse(found[1])), batch, 1e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_large_offset_keeps_its_digits(put, dtype):
    clock = 10**9 + np.arange(5, dtype=dtype)
    episodes = rd.Episodes.from_episodes([rd.Episode(clock, *np.ones((3, 4)))])
    with pytest.warns(UserWarning, match="to survive float32"):
        view = rd.transitions(episodes).map(rd.Normalizer.fit(episodes))
    np.testing.assert_allclose(on_host(put(view)[:]).observation, np.arange(-2, 2) / 2**0.5, 1e-6)


@pytest.mark.parametrize("n_step", [3, 10**9])
def test_a_pytorch_draw_never_waits_for_a_value(n_step):
    episodes = rd.Episodes.from_episodes(oracle.pixel_episodes(4))
    view = rd.transitions(episodes, n_step=n_step, history=2, extras="return_to_go")
    assert_same(on_host(rd.to_device(view, "torch")[:]), view[:], 1e-6)
    view = rd.random_shift(rd.goals(view), 1).map(rd.Normalizer.fit(episodes, keys="state"))
    on_device = rd.to_device(view, "torch")
    with torch.profiler.profile() as profile:
        on_device.sample(8), on_device[[0, 1]]
    called = {event.name for event in profile.events()}
    assert "aten::index" in called and not called & {"aten::item", "aten::nonzero"}


@pytest.mark.parametrize("size", [2**16 + 1, 10**9, 2**31 - 1])
def test_jax_draws_evenly_from_many_samples(size):
    key = jax.random.key(0)
    drawn = np.asarray(JaxBackend().draw_with_key(key, size, 200_000))
    assert np.histogram(drawn, 10, (0, size))[0] == pytest.approx(20_000, rel=0.03)
    words = np.asarray(jax.random.bits(key, (2, 200_000), np.uint32)).T[:500].tolist()
    fractions = [low + (high << 32) for low, high in words]
    assert drawn[:500].tolist() == [fraction * size >> 64 for fraction in fractions]


@pytest.mark.parametrize("seed", range(6))
def test_chunks(put, seed):
    listed = oracle.with_images(random_episodes(seed, text=False))
    source = sources.as_png(listed) if seed % 2 else sources.heap(listed)
    options = {"horizon": 4, "before": seed % 3, "stride": 1 + seed // 4, "history": 2}
    view = rd.chunks(source, extras=oracle.CHUNK_EXTRAS, **options)
    expected = stack(oracle.chunks(listed, **options))
    assert_same(on_host(put(view)[:]), expected, 1e-6)
    assert_same(on_host(put(view.subset([-1, 0]))[0]), row(expected, -1), 1e-6)


@pytest.mark.parametrize("kind", sources.IN_MEMORY)
def test_every_kind_of_source_goes_to_a_device(put, kind, tmp_path):
    case = sources.case(kind, tmp_path)
    options = {"n_step": 2, "extras": ["return_to_go", "episode_index"]}
    expected = stack(itertools.chain(*oracle.transitions(case.episodes, **options)))
    expected.extras["episode_index"] = case.numbers[expected.extras["episode_index"]]
    assert_same(on_host(put(rd.transitions(case.source, **options))[:]), expected, 1e-6)
    if isinstance(case.source, rd.Episodes):
        for convert in (rd.to_jax, rd.to_torch):
            assert_same(np.asarray(convert(case.source)[3]["reward"]), case.episodes[3].reward)
