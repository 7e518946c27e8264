import json
import pickle

import numpy as np
import pytest
import tree

import rwrl_data as rd
from tests.support import assert_same, counter, counters, join, random_episodes


def rows_by_definition(episode, gamma):
    steps, r = len(episode), episode.reward.astype(float)
    leaves = [*tree.flatten(episode.observation), *tree.flatten(episode.action)]
    to_go = [sum(gamma**k * x for k, x in enumerate(r[t + 1 :])) for t in range(steps)]
    parts = [x[:steps].reshape(steps, -1).astype(np.float32) for x in leaves]
    return np.column_stack([*parts, r, to_go]).astype(np.float32)


def view_of(episodes, length=3, num_bins=100, **options):
    discretizer = rd.Discretizer.fit(rd.join(episodes), num_bins=num_bins)
    return rd.tokens(episodes, discretizer, length, **options)


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
@pytest.mark.parametrize("final", [True, False])
def test_reward_to_go_leaves_out_the_steps_own_reward(shape, final):
    episode = counter(0, 3, reward=np.reshape([1, 2, 3], shape), has_final_observation=final)
    found = rd.join(rd.Episodes.from_episodes([episode, episode]), gamma=0.5)
    assert found.tolist() == [[0, 0.5, 1, 3.5], [1, 1.5, 2, 3], [2, 2.5, 3, 0]] * 2


@pytest.mark.parametrize("seed", range(12))
def test_rows_and_windows_match_their_definition(seed):
    listed, length = random_episodes(seed, text=False), [1, 2, 5, 50][seed % 4]
    episodes = rd.Episodes.from_episodes(listed)
    joined = rd.join(episodes, gamma=0.9)
    assert_same(joined, np.vstack([rows_by_definition(x, 0.9) for x in listed]), 1e-5)
    discretizer = rd.Discretizer.fit(joined, strategy=["uniform", "quantile"][seed % 3 > 0])
    encoded = (joined[:, :, None].astype(float) >= discretizer.edges[:, 1:-1]).sum(-1)
    view, index = rd.tokens(episodes, discretizer, length, gamma=0.9), 0
    for rows in np.split(encoded, np.cumsum(episodes.lengths)[:-1]):
        for start in range(len(rows) - 1):
            real = rows[start : start + length].ravel()
            padded = np.pad(real, (0, length * rows.shape[1] - len(real)))
            expected = padded[:-1], padded[1:], np.arange(1, len(padded)) < len(real)
            assert_same(tuple(view[index]), expected)
            index += 1
    assert len(view) == index


def test_data_of_many_chunks():
    episodes = counters(70_000, 1, 50_000)
    joined, view = rd.join(episodes), view_of(episodes)
    assert joined[:, 0].tolist() == [*range(70_000), 10_000, *range(20_000, 70_000)]
    for column, edges in enumerate(view.discretizer.edges):
        assert (view.encoded[:, column] == np.digitize(joined[:, column], edges[1:-1])).all()


def test_the_mask_follows_the_target():
    batch = view_of(counters(2))[:]
    assert batch.loss_mask.tolist() == [[True] * 7 + [False] * 4]
    assert batch.targets.tolist() == [[0, 0, 99, 99, 99, 99, 0, 0, 0, 0, 0]]


@pytest.mark.parametrize(
    "num_bins, dtype", [(256, np.uint8), (257, np.uint16), (70_000, np.uint32)]
)
def test_tokens_are_kept_in_the_smallest_type(num_bins, dtype):
    view = view_of(counters(4), num_bins=num_bins)
    assert view.encoded.dtype == dtype and view[:].targets.max() == num_bins - 1


def test_keys_pick_leaves_and_columns_name_the_fields():
    observation = {"a": np.ones((3, 2)), "b": np.full(3, 2), "note": ["x"] * 3}
    episodes = rd.Episodes.from_episodes([rd.Episode(observation, [3, 3], [4, 5], [1, 1])])
    joined = rd.join(episodes, keys=["b", "a"])
    view = rd.tokens(episodes, rd.Discretizer.fit(joined), 2, keys=["a", "b"])
    found = {name: joined[0, part].tolist() for name, part in view.columns._asdict().items()}
    assert found == {"observation": [1, 1, 2], "action": [3], "reward": [4], "reward_to_go": [5]}
    with pytest.raises(ValueError, match="text"):
        rd.join(episodes)
    with pytest.raises(ValueError, match="6 columns, but a step has 5"):
        rd.tokens(episodes, view.discretizer, 2, keys="a")


def test_nan_is_placed():
    episodes = counters(4) + rd.Episodes.from_episodes([counter(1, 3, reward=[0, 0, np.nan])])
    with pytest.raises(ValueError, match=r"Episode 1, step 2: column 2 \(reward\) is NaN"):
        rd.tokens(episodes, view_of(counters(4)).discretizer, 2)


def test_episodes_without_windows_give_an_empty_view():
    discretizer = view_of(counters(4)).discretizer
    for episodes in (counters(1, 1), counters(4)[:0]):
        assert rd.tokens(episodes, discretizer, 3)[:].inputs.shape == (0, 11)


def test_batches_resume_and_refuse_other_data():
    view = view_of(counters(9, 1, 6))
    assert_same(join(list(rd.batches(view, 4, shuffle=False, epochs=1))), view[:])
    first, second = rd.batches(view, 4), rd.batches(pickle.loads(pickle.dumps(view)), 4)
    assert all(x.flags.c_contiguous and x.flags.writeable for x in next(first))
    second.set_state(state := json.loads(json.dumps(first.get_state())))
    assert_same(next(second), next(first))
    with pytest.raises(ValueError, match="data"):
        rd.batches(rd.tokens(counters(6, 1, 9), view.discretizer, 3), 4).set_state(state)


def test_the_cache_is_keyed_by_content_and_settings(tmp_path, monkeypatch):
    episodes = counters(5, 4)
    bins, other_bins = (view_of(episodes, num_bins=n).discretizer for n in (100, 50))
    cases = [
        (episodes, bins, 3, 0.99),
        (episodes, bins, 3, 0.5),
        (episodes, bins, 2, 0.99),
        (episodes, other_bins, 3, 0.99),
        (episodes.replace(reward=np.negative), bins, 3, 0.99),
    ]
    expected = [rd.tokens(*case, gamma=gamma)[:] for *case, gamma in cases]
    for _ in range(2):
        found = [rd.tokens(*case, gamma=gamma, cache=tmp_path)[:] for *case, gamma in cases]
        assert_same(found, expected)
        monkeypatch.setattr(
            "rwrl_data.store.kernel.host.digitize", None
        )  # The second round must encode nothing.
    assert len(list(tmp_path.iterdir())) == len(cases)


def test_a_damaged_cache_file_is_replaced(tmp_path):
    expected = view_of(counters(5, 4), cache=tmp_path / "a")[:]
    view_of(counters(4, 5), cache=tmp_path / "b")
    [path], [foreign] = ((tmp_path / name).iterdir() for name in "ab")
    good = path.read_bytes()
    for content in (b"", good[:-1], good + b"\0", good[:-1] + b"\7", foreign.read_bytes()):
        path.write_bytes(content)
        assert_same(view_of(counters(5, 4), cache=tmp_path / "a")[:], expected)
        assert path.read_bytes() == good
