"""Flat arrays are read rightly, or with a warning, or refused. Any other warning fails a test."""

import tracemalloc

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from rwrl_data.datasets.dataset import reader_of
from tests.formats.array_files import advice_in, load, outline, store
from tests.support import assert_same, assert_same_episodes

pytestmark = pytest.mark.filterwarnings("error::rwrl_data.DataWarning")

THIRD, LAST, NONE = np.eye(6)[2], np.eye(6)[5], np.zeros(6)


def steps(rows=6, **more):
    values = np.arange(rows, dtype=np.float32)
    arrays = {"observations": values[:, None], "actions": values + 10, "rewards": values + 20}
    return {key: x for key, x in (arrays | more).items() if x is not None}


@pytest.fixture(params=["dict", "npz", "hdf5"])
def stored(request, tmp_path):
    return lambda arrays: store(tmp_path / f"data.{request.param}", arrays)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"terminals": LAST, "episode_starts": [1, 0, 0, 1, 0, 0]}, "3 truncated, 3 terminated"),
        ({"terminals": THIRD, "episode_starts": [1, 0, 0, 1, 0, 0]}, "3 terminated, 3 unfinished"),
        ({"episode_starts": [1, 0, 0, 1, 0, 0]}, "3 truncated, 3 truncated"),
        ({"terminations": LAST, "Truncations": THIRD}, "3 truncated, 3 terminated"),
        ({"dones": THIRD + LAST, "timeouts": THIRD}, "3 truncated, 3 terminated"),
        ({"dones": LAST, "truncated": THIRD}, "3 truncated, 3 terminated"),
        ({"done": THIRD + LAST, "terminals": LAST}, "3 truncated, 3 terminated"),
        ({"terminals": THIRD, "timeouts": THIRD}, "3 terminated, 3 unfinished"),
        ({"terminals": LAST, "episode_terminals": THIRD + LAST}, "3 truncated, 3 terminated"),
    ],
)
def test_every_usual_flag_cuts(stored, flags, expected):
    episodes = load(stored(steps(**flags)))
    assert outline(episodes) == expected
    assert episodes[1].reward.tolist() == [23, 24, 25]


@pytest.mark.parametrize(
    "names",
    [
        "obs next_obs action Rewards terminated truncated",
        "states next_states ACTIONS reward Terminals time_outs",
        "Observation obs_next acts rews terminal timeout",
    ],
)
def test_other_names_are_read_as_d4rls(stored, names):
    arrays = steps(terminals=LAST, timeouts=THIRD)
    arrays["next_observations"] = arrays["observations"] + 1
    keys = "observations", "next_observations", "actions", "rewards", "terminals", "timeouts"
    renamed = {name: arrays[key] for name, key in zip(names.split(), keys, strict=True)}
    assert_same_episodes(load(stored(renamed)), rd.load(arrays))


def test_two_names_for_one_thing_are_refused_until_one_is_chosen(stored):
    path = stored(steps(observations=None, obs=NONE, states=LAST, terminals=LAST))
    with pytest.raises(rd.DataError, match="'obs' and 'states'") as caught:
        rd.load(path)
    episode = rd.load(path, rename=advice_in(caught.value)[0][0])[0]
    assert_same((episode.observation, episode.extras), (NONE, {"states": LAST}))


def test_a_simulators_states_and_flags_beside_d4rls_names_stay_extras():
    episode = rd.load(steps(terminals=LAST, states=NONE, next_states=LAST, dones=LAST))[0]
    assert sorted(episode.extras) == ["dones", "next_states", "states"]


@pytest.mark.parametrize("key", ["dones", "Done"])
def test_dones_alone_are_refused_with_advice_that_works(tmp_path, capsys, key):
    path = store(tmp_path / "a.npz", steps(actions=None, u=NONE, **{key: THIRD + LAST}))
    with pytest.raises(rd.DataError, match="termination from a time limit") as caught:
        rd.load(path, rename={"u": "actions"})
    endings = "terminated", "truncated"
    for (rename, flags), ending in zip(advice_in(caught.value), endings, strict=True):
        assert outline(load(path, rename=rename)) == f"3 {ending}, 3 {ending}"
        assert main(["validate", str(path), *flags]) == 0


def test_unmarked_time_limits_are_warned_of_and_settled(stored):
    path = stored(steps(3000, terminals=np.zeros(3000)))
    with pytest.warns(rd.DataWarning, match="time_limit=.*--time-limit"):
        assert outline(rd.load(path)) == "3000 unfinished"
    assert "time_limit=" in rd.validate(path)[0]
    assert outline(load(path, time_limit=1000)) == ", ".join(["1000 truncated"] * 3)


def test_a_time_limit_counts_from_each_episodes_start(stored):
    path = stored(steps(400, terminals=np.isin(np.arange(400), [29, 229])))
    with pytest.warns(rd.DataWarning, match="200 steps.*time_limit="):
        rd.load(path)
    expected = "30 terminated, 100 truncated, 100 terminated, 100 truncated, 70 unfinished"
    assert outline(load(path, time_limit=100)) == expected
    assert len(rd.load(path, time_limit=10**30)) == 3


@pytest.mark.parametrize("piece_bytes", [1, 60, 10**6])
def test_a_time_limit_counts_from_a_break_too(monkeypatch, piece_bytes):
    monkeypatch.setattr("rwrl_data.formats.arrays.flat._CACHED_BYTES", piece_bytes)
    arrays = steps(20, terminals=np.zeros(20))
    arrays["next_observations"] = arrays["observations"] + 1 + np.eye(20, dtype="f4")[:, 2:3]
    expected = "3 unfinished, 7 truncated, 7 truncated, 3 unfinished"
    assert outline(load(arrays, time_limit=7)) == expected


def test_ends_without_terminals_are_a_guess_unless_all_lengths_agree():
    with pytest.warns(rd.DataWarning, match="no episode is taken to terminate"):
        episodes = rd.load(steps(episode_starts=[1, 0, 1, 0, 0, 0]))
    assert outline(episodes) == "2 truncated, 4 unfinished"


@pytest.mark.parametrize(
    "key",
    [
        *("not_done", "valid", "is_last", "isFirst", "discounts", "traj_id", "resets", "ep_end"),
        *("absorbing", "step_type", "infos/TimeLimit.truncated", "truncations", "masks", "obs"),
    ],
)
def test_a_telling_key_is_never_passed_over(stored, key):
    path = stored(steps(terminals=LAST, timeouts=THIRD, **{key: NONE}))
    with pytest.warns(rd.DataWarning, match=repr(key)) as caught:
        assert len(rd.load(path)) == 2
    assert rd.load(path, rename=advice_in(caught[0].message)[-1][0]).spec.extras


def test_a_telling_key_of_another_length_is_not_passed_over_either():
    arrays = steps(terminals=LAST, episode_ends=[3, 6])
    with pytest.warns(rd.DataWarning, match="'episode_ends'.*metadata") as caught:
        rd.load(arrays)
    [(rename, _)] = advice_in(caught[0].message)
    assert rd.load(arrays, rename=rename).metadata["episode_ends"].tolist() == [3, 6]


def test_harmless_keys_and_our_own_extras_give_no_warning(tmp_path):
    harmless = dict.fromkeys(["end_effector_pos", "deterministic", "preset", "costs"], NONE)
    rd.load(steps(terminals=LAST, **harmless))
    episode = rd.Episode(np.arange(3.0), [0, 1], [0, 1], [1, 1], extras={"episode": [7, 7]})
    rd.save([episode], tmp_path / "a.hdf5")
    assert_same_episodes(rd.load(tmp_path / "a.hdf5"), [episode])


def test_discounts_are_taken_once_they_are_named():
    episodes = load(steps(timeouts=THIRD + LAST, d=[1, 0.5, 1, 1, 1, 0]), rename={"d": "discounts"})
    assert outline(episodes) == "3 truncated, 3 terminated"
    assert episodes[0].discount.tolist() == [1, 0.5, 1]


def test_rows_of_unknown_alignment_are_refused(tmp_path):
    arrays = {"observation": NONE, "action": NONE, "reward": NONE, "discount": NONE + 1}
    with pytest.raises(rd.DataError, match=r"'step_type'.*before its observation or after"):
        rd.load(store(tmp_path / "a.hdf5", arrays | {"step_type": [0, 1, 2] * 2}))


def test_a_wrong_rename_is_refused():
    with pytest.raises(ValueError, match=r"'terminal'.*Did you mean 'terminals'"):
        rd.load(steps(terminals=LAST), rename={"terminal": "timeouts"})
    with pytest.raises(ValueError, match="the same name"):
        rd.load(steps(terminals=LAST, dones=LAST), rename={"dones": "terminals"})


def test_keys_with_terminal_escapes_are_shown_as_text(tmp_path, capsys):
    key = "\x1b[2Jdone\x07"
    path = store(tmp_path / "a.hdf5", steps(terminals=LAST, **{key: NONE}))
    assert main(["convert", str(path), str(tmp_path / "b.hdf5")]) == 0
    with pytest.warns(rd.DataWarning) as warned:
        shown = repr(rd.load(path))
    with pytest.raises(rd.DataError) as refused:
        rd.load(store(path, {key: NONE}))
    for text in (capsys.readouterr().err, shown, str(warned[0].message), str(refused.value)):
        assert "\\x1b[2J" in text and "\x1b" not in text and "\x07" not in text


@pytest.mark.parametrize("name", ["a.npz", "a.hdf5", "folder/a.npz"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    with pytest.raises(rd.DataError, match=f"{name}.*git lfs pull"):
        rd.load(tmp_path / name.split("/")[0])


def test_a_glob_is_read_in_natural_order_and_no_episode_spans_two_files(tmp_path):
    for number in (10, 9):
        store(tmp_path / f"part{number}.hdf5", steps(rewards=NONE + number, terminals=THIRD))
    episodes = load(tmp_path / "*.hdf5")
    assert episodes.returns().tolist() == [27, 27, 30, 30]
    assert outline(episodes[:2]) == "3 terminated, 3 unfinished"
    with pytest.raises(FileNotFoundError, match="datasets below it"):
        rd.load(tmp_path)
    store(tmp_path / "part11.hdf5", steps(actions=np.zeros((6, 2)), terminals=LAST))
    with pytest.raises(rd.DataError, match=r"part11\.hdf5: 'action' is .*part9"):
        rd.load(tmp_path / "*.hdf5")
    store(tmp_path / "part11.hdf5", steps(terminals=LAST, create_mask=False))
    with pytest.raises(rd.DataError, match="Narrow the pattern"):
        rd.load(tmp_path / "*.hdf5")


def test_d3rlpy_0_has_each_reward_in_the_next_row(stored):
    arrays = steps(5, actions=[1, 2, 3, 9, 9], rewards=[0, 10, 20, 30, 0], create_mask=False)
    path = stored(arrays | {"terminals": [0, 0, 0, 1, 0], "episode_terminals": [0, 0, 0, 1, 1]})
    with pytest.warns(rd.DataWarning, match="1 episode of one row"):
        [episode] = load(path)
    assert (episode.action.tolist(), episode.reward.tolist()) == ([1, 2, 3], [10, 20, 30])
    assert (episode.discount.tolist(), len(episode.observation)) == ([1, 1, 0], 4)


@pytest.mark.parametrize(("key", "rewards"), [("create_mask", 5), ("discrete_action", 6)])
def test_d3rlpy_without_a_version_but_with_first_rewards_is_a_guess(key, rewards):
    with pytest.warns(rd.DataWarning, match="first rows.*format='d4rl'"):
        assert len(rd.load(steps(terminals=LAST, **{key: False}))[0]) == rewards


def test_the_real_d3rlpy_file(real_data):
    episodes = rd.load(path := real_data / "d3rlpy/pendulum_random.h5")
    assert (len(episodes), episodes.lengths[0], set(episodes.endings)) == (498, 200, {"truncated"})
    assert episodes.returns()[0] == pytest.approx(-1612.02, abs=0.01)
    batch = rd.transitions(episodes)[:]
    cos, sin, speed = batch.observation.T
    cost = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * batch.action[:, 0] ** 2
    assert np.abs(batch.reward + cost).max() < 1e-5
    assert rd.validate(path) == []


def test_the_real_stable_baselines_file(real_data):
    episodes = load(path := real_data / "stable_baselines/expert_pendulum.npz")
    assert outline(episodes) == ", ".join(["200 truncated"] * 100)
    assert episodes.returns() == pytest.approx(np.load(path)["episode_returns"], abs=1e-3)
    assert rd.validate(path) == []


@pytest.mark.parametrize("ends", ["terminals", "dones_float"])
def test_ogbenchs_masks_are_the_discounts(stored, ends):
    path = stored(steps(masks=[1, 0, 1, 1, 1, 0], **{ends: THIRD + LAST}))
    episodes = load(path)
    assert outline(episodes) == "3 truncated, 3 terminated"
    assert [episode.discount.tolist() for episode in episodes] == [[1, 0, 1], [1, 1, 0]]
    assert rd.validate(path) == []


def test_masks_of_actions_are_no_discounts():
    with pytest.warns(rd.DataWarning, match="'masks'"):
        assert outline(rd.load(steps(terminals=LAST, masks=np.ones((6, 4))))) == "6 terminated"


def test_ogbenchs_file_has_a_final_row_and_no_rewards(tmp_path):
    path = store(tmp_path / "a.npz", steps(rewards=None, terminals=THIRD + LAST))
    with pytest.warns(rd.DataWarning, match="no rewards, so they are 0"):
        dropped, kept = load(path), load(path, last_step="keep")
    assert (outline(dropped), outline(kept)) == tuple(
        f"{n} truncated, {n} truncated" for n in (2, 3)
    )
    assert dropped[1].observation.ravel().tolist() == [3, 4, 5]
    assert (dropped[1].action.tolist(), dropped.returns().tolist()) == ([13, 14], [0, 0])


@pytest.mark.parametrize("more", [{"timeouts": THIRD}, {"env_reward": NONE}])
def test_a_file_that_has_lost_its_rewards_is_not_taken_for_ogbench(more):
    with pytest.raises(rd.DataError, match="has no 'rewards'"):
        rd.load(steps(rewards=None, terminals=LAST, **more))


KINDS = [
    ("a.npz", {}, False),
    ("a.npz", {"compression": "gzip"}, True),
    ("a.hdf5", {}, False),
    ("a.hdf5", {"compression": "gzip"}, True),
]


@pytest.mark.parametrize(("name", "options", "is_sequential"), KINDS)
@pytest.mark.parametrize("kind", ["plain", "next observations", "d3rlpy 0.x"])
def test_any_episodes_are_read_by_number_in_bounded_memory(
    tmp_path, monkeypatch, name, options, is_sequential, kind
):
    for constant in ("PIECE_BYTES", "_CACHED_BYTES"):
        monkeypatch.setattr(f"rwrl_data.formats.arrays.flat.{constant}", 100_000)
    rng, rows = np.random.default_rng(0), 20_000
    seen = rng.random((rows + 1, 50), np.float32)
    ends = (rng.random(rows) < 0.05) & (np.arange(rows) % 2 == 1)
    arrays = steps(rows, observations=seen[:-1], terminals=ends)
    if kind == "d3rlpy 0.x":
        arrays |= {"create_mask": False, "rewards": arrays["rewards"] * ~np.roll(ends, 1)}
        arrays["rewards"][0] = 0
    else:
        arrays |= {"timeouts": np.zeros(rows, bool)}
    if kind == "next observations":
        arrays["next_observations"] = seen[1:] + (rng.random((rows, 1)) < 0.01)
    expected, path = rd.load(arrays), store(tmp_path / name, arrays, **options)
    assert_same_episodes(rd.load(path), expected)
    some = np.flatnonzero(rng.random(len(expected)) < 0.3)
    wanted = [expected[int(number)] for number in some]
    tracemalloc.start()
    reader = reader_of(path)
    for (leaves, _), episode in zip(reader.episodes_at(some), wanted, strict=True):
        assert all(np.array_equal(leaves[key], x) for key, x in episode.leaves().items())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < seen.nbytes / 2
    assert reader.contents.is_sequential.all() == is_sequential


@pytest.mark.parametrize("name", ["a.npz", "a.hdf5"])
def test_a_file_that_is_written_again_is_not_mixed_with_the_opened_one(tmp_path, name):
    dataset = rd.open_dataset(store(tmp_path / name, steps(terminals=THIRD + LAST)))
    store(tmp_path / "new" / name, steps(terminals=LAST)).replace(tmp_path / name)
    for read in (rd.load, list, lambda x: x[1]):
        with pytest.raises(rd.DataError, match="has changed"):
            read(dataset)
