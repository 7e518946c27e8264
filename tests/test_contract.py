"""Every public operation on every kind of source, against the episodes that went in.

A new kind of source is one line in tests/sources.py. A new operation is one function here, whose
decorator says what it takes and which public names it covers.
"""

import dataclasses
import itertools

import numpy as np
import pytest
import tree
from PIL import Image

import rwrl_data as rd
from tests import oracle, sources
from tests.support import EXTRAS, assert_same, assert_same_episodes, from_tf, join, stack

SOURCES, DATASETS = [*sources.IN_MEMORY], [*sources.ON_DISK]
EPISODES = [kind for kind in SOURCES if "buffer" not in kind]
CHECKS, COVERED = [], set()


def on(kinds, covers):
    def add(check):
        CHECKS.extend(pytest.param(check, x, id=f"{check.__name__}, {x}") for x in kinds)
        COVERED.update(covers.split())

    return add


def expected(case, samples=None, **options):
    """The oracle's transitions, or `samples`, as a batch with the case's episode numbers."""
    batch = stack(samples or itertools.chain(*oracle.transitions(case.episodes, **options)))
    if "episode_index" in batch.extras:
        numbers = case.numbers[batch.extras["episode_index"]]
        batch.extras["episode_index"] = numbers * getattr(batch, "mask", 1)
    return batch


def rows(batch, key):
    return tree.map_structure(lambda x: x[key], batch)


def assert_true_rows(batch, truth):
    """Each row is a true one. The first reward of a sample identifies it."""
    rewards = batch.reward.reshape(len(batch.reward), -1)[:, :1]
    places = abs(rewards - truth.reward.reshape(len(truth.reward), -1)[:, 0]).argmin(1)
    assert_same(batch, rows(truth, places), 1e-6)
    return sorted(places)


def assert_holds(case, episodes, wanted=None, numbers=None):
    """The episodes have these values, and views of them these numbers."""
    assert_same_episodes(episodes, case.episodes if wanted is None else wanted)
    if numbers is not None:
        found = rd.transitions(episodes, extras="episode_index")[:].extras["episode_index"]
        assert found.tolist() == np.repeat(numbers, episodes.lengths).tolist()


# ---- Views, and all that takes a view


@on(SOURCES, "transitions windows without_last_steps")
def views(case, _):
    options = {"gamma": 0.9, "extras": (*EXTRAS, "cost", "cost_to_go"), "frame_stack": 2}
    view = rd.transitions(case.source, n_step=3, sums=["cost"], **options)
    truth = expected(case, n_step=3, sums=["cost"], **options)
    assert_same(view[:], truth, 1e-6)
    goes_on = np.diff(truth.extras["episode_index"], append=-1) == 0
    assert_same(rd.without_last_steps(view)[:], rows(truth, goes_on), 1e-6)
    span = {"length": 3, "stride": 2, "pad": True}
    truth = expected(case, oracle.windows(case.episodes, **span, **options))
    assert_same(rd.windows(case.source, **span, **options)[:], truth, 1e-6)


@on(SOURCES, "sequences")
def sequences(case, _):
    for across_episodes in (False, True):
        options = {"length": 3, "across_episodes": across_episodes, "frame_stack": 2}
        options["extras"] = (*EXTRAS, "cost", "cost_to_go")
        view = rd.sequences(case.source, **options)
        truth = expected(case, oracle.sequences(case.episodes, **options))
        assert_same(view[:], truth, 1e-6)
        assert_same(sources.unpickled(view.subset([6, 2]))[:], rows(truth, [6, 2]), 1e-6)
        assert_same(rd.random_shift(view, 1)[:].action, truth.action)
        sampler = rd.Prioritized(view)
        sampler.update(sampler.keys, np.arange(len(view)) == 5)
        assert_same(sources.unpickled(sampler).sample(1)[0], rows(truth, [5]), 1e-6)


@on(SOURCES, "")
def shaped_and_weighted_batches(case, _):
    view, truth = rd.transitions(case.source), expected(case)
    loaders = rd.batches(view, (2, 30), weights="episode"), rd.mix([view, view], [1, 1], (2, 30))
    for batch in (view.sample((2, 30)), *map(next, loaders)):
        assert batch.reward.shape == (2, 30)
        assert_true_rows(rows(batch, 1), truth)
    if isinstance(case.source, rd.Episodes):
        drawn = next(rd.batches(view, 9, weights=np.arange(len(view)) == 4))
        assert assert_true_rows(drawn, truth) == [4] * 9


@on(SOURCES, "chunks")
def chunks(case, _):
    options = {"horizon": 3, "before": 1, "history": 2}
    view = rd.chunks(case.source, extras=oracle.CHUNK_EXTRAS, **options)
    truth = stack(oracle.chunks(case.episodes, **options))
    truth.extras["episode_index"] = case.numbers[truth.extras["episode_index"]]
    assert_same(view[:], truth)
    assert_same(from_tf(rd.batches(view, 5, shuffle=False, epochs=1).to_tf()), truth)


@on(SOURCES, "View goals paired scaled random_shift distracted")
def views_of_views(case, _):
    view, truth = rd.transitions(case.source), expected(case)
    chained = view.subset([7, 0, 3]).map(lambda x: x._replace(reward=-x.reward)).subset([2, 0])
    for each in (chained, sources.unpickled(view.subset([3, 7]))):
        found = each[:]
        assert_same(
            found._replace(reward=abs(found.reward)),
            rows(truth._replace(reward=abs(truth.reward)), [3, 7]),
        )
    for half in rd.paired(view).sample(50, rng=0):
        assert_true_rows(half, truth)
    pixels = truth.observation["pixels"]
    np.testing.assert_allclose(rd.scaled(view)[:].observation["pixels"], pixels / 255, 1e-6)
    for found, image in zip(rd.random_shift(view, 1)[:].observation["pixels"], pixels, strict=True):
        assert oracle.offsets_that_explain(found, image, 1)
    pixels[:, :2, :2] = 7
    assert_same(rd.distracted(view, 2, 7, position=(0, 0))[:].observation["pixels"], pixels)
    batch = rd.goals(rd.transitions(case.source, extras=oracle.ORDERED_BY)).sample(60, rng=0)
    batch.extras["episode_index"] = case.numbers.searchsorted(batch.extras["episode_index"])
    assert oracle.assert_true_goals(batch, case.episodes) == {-1, 0, 1}


@on(SOURCES, "batches mix Prioritized Loader")
def loaders(case, _):
    view, truth = rd.transitions(case.source, n_step=2), expected(case, n_step=2)
    first, second = (rd.batches(view, 4, epochs=1) for _ in range(2))
    given = next(first)
    second.set_state(first.get_state())
    assert assert_true_rows(join([given, *second]), truth) == list(range(len(view)))
    assert_true_rows(next(rd.mix([view, view.subset([1, 2])], [1, 1], 16)), truth)
    sampler = rd.Prioritized(view)
    sampler.update(sampler.keys, np.arange(len(view)) % 9 == 0)
    assert set(assert_true_rows(sampler.sample(99, rng=0)[0], truth)) == {0, 9, 18}


@on(SOURCES, "num_transitions transition_counts layout fingerprint")
def facts_of_a_source(case, _):
    lengths = [len(episode) for episode in case.episodes]
    assert case.source.transition_counts.tolist() == lengths
    assert case.source.num_transitions == sum(lengths)
    assert case.source.layout == case.episodes[0].layout()
    assert case.source.fingerprint == sources.unpickled(case.source).fingerprint


@on([kind for kind in SOURCES if kind not in EPISODES], "")
def a_buffers_own(case, folder):
    assert_holds(case, case.source.episodes(), numbers=case.numbers)
    case.source.save(folder / "buffer")
    assert_holds(case, rd.ReplayBuffer.load(folder / "buffer").episodes())
    assert_true_rows(case.source.sample(50), expected(case, extras=["cost"]))


# ---- Episodes


@on(
    EPISODES, "lengths endings complete info initial_observations nbytes returns statistics moments"
)
def figures(case, _):
    episodes, listed = case.source, case.episodes
    assert episodes.lengths.tolist() == [len(x) for x in listed]
    assert episodes.endings.tolist() == [x.ending for x in listed]
    assert episodes.complete.tolist() == [x.complete for x in listed]
    assert episodes.info == ({},) * len(listed)
    assert episodes.layout.encoded or episodes.nbytes == sources.heap(listed).nbytes
    starts = [x.observation["state"][0] for x in listed if not x.first_step]
    assert_same(episodes.initial_observations["state"], np.stack(starts))
    assert episodes.returns() == pytest.approx([x.reward.sum() for x in listed], abs=1e-5)
    assert episodes.statistics()["lengths"]["max"] == 7
    states = np.concatenate([x.observation["state"] for x in listed])
    assert episodes.moments().std["observation"]["state"] == pytest.approx(states.std(0), 1e-5)


@on(EPISODES, "map replace relabel concatenate Episodes")
def changed_copies(case, _):
    episodes, listed, numbers = case.source, case.episodes, case.numbers
    negated = [dataclasses.replace(x, reward=-x.reward) for x in listed]
    for changed in (
        episodes.map(lambda x: dataclasses.replace(x, reward=-x.reward)),
        episodes.replace(reward=np.negative),
        episodes.relabel(reward=lambda steps: -steps.reward),
    ):
        assert_holds(case, changed, negated, numbers)
    is_block = numbers[0] > 0  # Only a block's episodes keep their numbers.
    for key in (slice(1, 4), [4, 0, 4], episodes.lengths > 3):
        picked = np.arange(len(listed))[key]
        own = numbers[picked] if is_block else np.arange(len(picked))
        assert_holds(case, episodes[key], [listed[n] for n in picked], own)
    assert_holds(case, episodes[:2] + episodes[2:], numbers=numbers)
    assert_holds(case, rd.Episodes.concatenate([episodes, sources.heap(listed)]), listed * 2)
    assert_holds(case, sources.unpickled(episodes), numbers=numbers)


@on(EPISODES + DATASETS, "split")
def split(case, _):
    for found, wanted in zip(
        case.source.split(0.3, seed=1), sources.heap(case.episodes).split(0.3, seed=1), strict=True
    ):
        assert_same_episodes(found, wanted)


@on(EPISODES, "to_arrays from_arrays Table RingTable to_lists")
def tables(case, _):
    truth, arrays = expected(case), case.source.to_arrays()
    assert_same(rd.transitions(rd.Episodes.from_arrays(**arrays))[:], truth)
    table = rd.Table.from_episodes(case.source)
    for columns in (table[:], rd.RingTable.from_table(table, 99)[:]):
        assert_same([columns["actions"], columns["rewards"]], [truth.action, truth.reward])
    assert rd.to_lists(case.source)[3]["reward"] == case.episodes[3].reward.tolist()


@on(EPISODES, "join Discretizer tokens Tokens")
def tokens(case, _):
    def windows(episodes):
        episodes = episodes.replace(observation=lambda x: x["state"])
        return rd.tokens(episodes, rd.Discretizer.fit(rd.join(episodes), num_bins=9), 2)[:]

    assert_same(rd.join(case.source), rd.join(sources.heap(case.episodes)))
    assert_same(windows(case.source), windows(sources.heap(case.episodes)))


@on(EPISODES, "ReplayBuffer")
def into_a_buffer(case, _):
    buffer = rd.ReplayBuffer(case.source, 99)
    buffer.extend(case.source)
    assert_holds(case, buffer.episodes(), case.episodes * 2)


# ---- Episodes and datasets


@on(EPISODES + DATASETS, "save spec metadata gamma horizon")
def saving(case, folder):
    assert_holds(case, case.source)
    assert case.source.spec == sources.heap(case.episodes).spec and case.source.metadata == {}
    rd.save(case.source, folder / "copy", num_shards=3)
    assert_holds(case, rd.load(folder / "copy"))


@on(EPISODES + DATASETS, "Normalizer")
def normalizing(case, _):
    states = np.concatenate([x.observation["state"] for x in case.episodes])
    normalizer = rd.Normalizer.fit(case.source, keys="state")
    view = rd.transitions(sources.heap(case.episodes), keys="state").map(normalizer)
    wanted = (expected(case).observation["state"] - states.mean(0)) / states.std(0)
    np.testing.assert_allclose(view[:].observation["state"], wanted, atol=5e-3)


@on(SOURCES, "")
def normalizing_a_view(case, _):
    view = rd.chunks(case.source, 3, history=2).map(lambda x: x._replace(action=2 * x.action))
    normalizer = rd.Normalizer.fit([view, view], keys="state", fields=["observation", "action"])
    truth = stack(oracle.chunks(case.episodes, horizon=3, before=0, history=2))
    assert_same(normalizer.mean["state"], truth.observation["state"][:, -1].mean(0, float), 1e-6)
    assert abs(view.map(normalizer)[:].action[truth.mask].mean(0)).max() < 1e-5


@on(EPISODES + DATASETS, "show")
def for_lerobot_and_for_watching(case, folder):
    with pytest.warns(rd.DataWarning):
        rd.save(case.source, folder / "copy", format="lerobot")
    for found, wanted in zip(rd.load(folder / "copy"), case.episodes, strict=True):
        assert_same(found.observation, rows(wanted.observation, slice(len(wanted))))
        assert_same([found.reward, found.discount], [wanted.reward, wanted.discount])
    with Image.open(rd.show(case.source[1], folder / "episode.gif")) as video:
        assert video.n_frames == len(case.episodes[1])


@on(EPISODES + DATASETS, "tf_dataset tf_sequences")
def tf_data(case, _):
    options = {"n_step": 2, "sums": ["cost"], "extras": ["episode_index", "cost_to_go"]}
    found = from_tf(rd.tf_dataset(case.source, 5, epochs=1, **options))
    assert assert_true_rows(found, expected(case, **options)) == list(range(22))
    found = join(list(rd.tf_sequences(case.source, 5, 2, epochs=1).as_numpy_iterator()))
    assert sorted(found.reward[:, 0]) == sorted(expected(case).reward)


@on(DATASETS, "Dataset open_dataset load stream validate format warnings")
def datasets(case, folder):
    dataset, listed = case.source, case.episodes
    assert (len(dataset), dataset.format, rd.validate(dataset)) == (len(listed), "shards", [])
    assert_holds(case, rd.load(dataset), numbers=case.numbers)
    assert_holds(case, rd.load(dataset, cache=folder / "another"), numbers=case.numbers)
    assert_holds(case, [dataset[n] for n in range(-len(listed), 0)])
    assert_holds(case, sources.unpickled(dataset[[4, 0, 4]]), [listed[n] for n in (4, 0, 4)])
    assert len(rd.load(dataset[:0])) == 0
    options = {"n_step": 2, "sums": ["cost"], "extras": ["episode_index", "cost_to_go"]}
    first, second = (rd.stream(dataset, 4, epochs=1, memory="12kB", **options) for _ in range(2))
    given = next(first)
    second.set_state(first.get_state())
    assert assert_true_rows(join([given, *second]), expected(case, **options)) == list(range(22))
    with pytest.raises(ValueError, match="other data"):
        rd.stream(dataset[::-1], 4, epochs=1, memory="12kB", **options).set_state(first.get_state())


@pytest.mark.filterwarnings(
    "ignore:.*can be read only from the start", "ignore:.*one block", "ignore:.*RLDS marks"
)
@pytest.mark.parametrize(("check", "kind"), CHECKS)
def test_an_operation_gives_what_went_in(check, kind, tmp_path):
    check(sources.case(kind, tmp_path), tmp_path)


def test_every_public_operation_on_a_source_is_covered():
    take_no_source = """Chunk resize Collector DataError DataWarning Ending Episode Evaluation
        Format Moments Pair Spec Step TokenWindow Transition Window challenge environment record
        to_gymnasium example from_episodes environment_for evaluate aggregate Aggregate"""
    # These need packages of their own, and meet every kind of source in tests/stacks.
    in_other_stacks = """DeviceView to_device to_jax to_torch
        Server serve reverb_dataset fill_table table_signature"""
    members = {x for x in (*dir(rd.Episodes), *dir(rd.Dataset)) if not x.startswith("_")}
    assert {*rd.__all__, *members} - COVERED == {*take_no_source.split(), *in_other_stacks.split()}
