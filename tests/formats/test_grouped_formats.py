"""Formats with arrays for each episode. Any warning that a test doesn't expect fails it."""

import json

import h5py
import numpy as np
import pytest

import rwrl_data as rd
from tests.formats.array_files import advice_in, load, outline, store
from tests.support import assert_same, assert_same_episodes, http_server

pytestmark = pytest.mark.filterwarnings("error::rwrl_data.DataWarning")


def rows_of(number, steps=3, **changes):
    """Row t has observation 100·number + t, and action and reward t and 10·t, which led to it."""
    t = np.arange(steps + 1, dtype=np.float32)[:, None]
    arrays = {"observation": 100 * number + t, "action": t, "reward": 10 * t, "discount": t * 0 + 1}
    return {key: x for key, x in (arrays | changes).items() if x is not None}


def write_folder(folder, *episodes):
    for number, arrays in enumerate(episodes):
        store(folder / f"episode_{number + 8}.npz", arrays, compression=True)
    return folder


def test_a_folder_or_glob_of_episodes(tmp_path):
    physics, ended = np.arange(4.0), np.float32([[1], [1], [0.5], [0]])
    write_folder(tmp_path, *(rows_of(n, physics=physics, discount=ended) for n in range(3)))
    (tmp_path / "notes.txt").touch()
    episodes = load(tmp_path)
    assert [episode.observation[0, 0] for episode in episodes] == [0, 100, 200]
    last = episodes[2]
    assert last.observation.ravel().tolist() == [200, 201, 202, 203]
    assert (last.action.ravel().tolist(), last.reward.tolist()) == ([1, 2, 3], [10, 20, 30])
    assert (last.discount.tolist(), last.ending) == ([1, 0.5, 0], "terminated")
    assert_same(last.extras, {"physics": physics})
    assert_same_episodes(load(tmp_path / "episode_*.npz"), episodes)
    assert_same_episodes(load(tmp_path / "episode_10.npz"), [last])
    assert_same_episodes(load(dict(np.load(tmp_path / "episode_10.npz"))), [last])
    assert rd.validate(tmp_path) == []


def test_dreamers_keys(tmp_path):
    image, flags = np.arange(48, dtype=np.uint8).reshape(4, 2, 2, 3), np.eye(4, dtype=bool)
    dreamer = {"observation": None, "discount": None, "image": image, "logprob": np.arange(4.0)}
    dreamer |= {"is_first": flags[0], "is_last": flags[3], "is_terminal": flags[3]}
    changes = {}, {"is_terminal": flags[0] & False}
    changes += (changes[1] | {"is_last": flags[0] & False},)
    episodes = load(write_folder(tmp_path / "a", *(rows_of(0, **dreamer | x) for x in changes)))
    assert outline(episodes) == "3 terminated, 3 truncated, 3 unfinished"
    assert_same(
        (episodes[0].observation, episodes[0].extras), (image, {"logprob": np.arange(1.0, 4)})
    )
    both = load(write_folder(tmp_path / "b", rows_of(0, **dreamer, height=np.zeros(4))))
    assert sorted(both[0].observation) == ["height", "image"]
    chunk = write_folder(tmp_path / "c", rows_of(0, **dreamer | {"is_first": flags[0] | flags[2]}))
    with pytest.raises(rd.DataError, match=r"episode_8\.npz.*isn't one episode"):
        rd.load(chunk)


@pytest.mark.parametrize(
    ("changes", "message", "options"),
    [
        ({"action": np.ones(4)}, "row 0 holds an action", {"format": "npz_episodes"}),
        ({"discount": None, "d": np.ones(4)}, "neither 'discount'", {"rename": {"d": "discount"}}),
        ({"done": np.zeros(4)}, "'done' may bear", {"rename": {"done": "infos/done"}}),
        (
            {"discount": [1, 1, 1, 0], "is_terminal": np.zeros(4)},
            "'is_terminal' isn't set",
            {"rename": {"discount": "infos/discount"}},
        ),
    ],
)
def test_a_guess_about_episode_files_is_said_once_and_settled(tmp_path, changes, message, options):
    write_folder(tmp_path, rows_of(0, **changes), rows_of(1, **changes))
    with pytest.warns(rd.DataWarning, match=message) as caught:
        rd.load(tmp_path)
    assert len(caught) == 1
    assert outline(rd.load(tmp_path, **options)) == "3 truncated, 3 truncated"


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("damage", ["cut", "rows", "bits"])
def test_a_damaged_episode_file_is_named_and_can_be_skipped(tmp_path, place, damage):
    path = write_folder(tmp_path, *map(rows_of, range(3))) / f"episode_{8 + place}.npz"
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:100])
    elif damage == "rows":
        store(path, rows_of(0, action=np.zeros((3, 1), "f4")))
    else:
        content = store(path, rows_of(0)).read_bytes()
        path.write_bytes(content.replace(np.float32(30).tobytes(), np.float32(31).tobytes()))
    with pytest.raises(rd.DataError, match=path.name) as caught:
        rd.load(tmp_path)
    assert str(caught.value).count("skip_damaged=True") == 1
    with pytest.warns(rd.DataWarning, match="Skipped 1 damaged"):
        episodes = load(tmp_path, skip_damaged=True)
    assert [episode.observation[0, 0] for episode in episodes] == [100 - 100 * place, 200]
    assert len(rd.validate(tmp_path)) == 1


def test_an_episode_file_of_another_spec_or_of_no_step(tmp_path):
    write_folder(tmp_path / "a", rows_of(0), rows_of(1, observation=np.zeros((4, 2), "f4")))
    with pytest.raises(rd.DataError, match=r"episode_9\.npz: 'observation' is float32\[2\]"):
        rd.load(tmp_path / "a")
    with pytest.warns(rd.DataWarning, match=r"episode_8\.npz holds no step"):
        assert len(load(write_folder(tmp_path / "b", rows_of(0, steps=0), rows_of(1)))) == 1


def test_a_file_that_goes_on_after_a_termination_is_warned_of(tmp_path):
    with pytest.warns(rd.DataWarning, match="steps follow a termination"):
        rd.load(write_folder(tmp_path, rows_of(0, discount=[1, 0, 1, 1])))


def test_the_folder_above_episode_files_names_all_of_them_as_one_dataset(tmp_path):
    write_folder(tmp_path / "buffer", rows_of(0), rows_of(1))
    with pytest.raises(FileNotFoundError, match=r"below it: \S*/buffer/\*\.npz\.$"):
        rd.load(tmp_path)


def test_shards_are_not_hidden_by_an_npz_file_beside_them(tmp_path):
    rd.save(rd.load(write_folder(tmp_path / "a", rows_of(0))), tmp_path / "b")
    assert rd.open_dataset(write_folder(tmp_path / "b", rows_of(1))).format == "shards"


def demos(path, *numbers, **changes):
    arrays = {"mask/train": np.array([b"demo_10", b"demo_2"]), "mask/valid": np.array([b"demo_1"])}
    for number in numbers:
        seen = np.arange(5.0) + 100 * number
        demo = {"obs/x": seen[:-1], "next_obs/x": seen[1:], "actions": np.arange(4.0)}
        demo |= {"rewards": np.ones(4), "dones": [0, 1, 0, 1], "states": np.zeros((4, 2))}
        arrays |= {
            f"data/demo_{number}/{k}": x for k, x in (demo | changes).items() if x is not None
        }
    return store(path, arrays)


def test_robomimics_splits(tmp_path):
    path = demos(tmp_path / "a.hdf5", 1, 2, 10)
    assert [x["demo"] for x in load(path).info] == ["demo_1", "demo_2", "demo_10"]
    train = load(path, split="train")
    assert [x.observation["x"][-1] for x in train] == [204, 1004]
    assert train[0].discount.tolist() == [1, 0, 1, 0]
    assert rd.validate(path) == []
    with pytest.raises(ValueError, match=r"'test'.*Valid: train, valid"):
        rd.load(path, split="test")
    demos(path, 2)
    with pytest.warns(rd.DataWarning, match="lacks 1 of the 2 demos.*'demo_10'.*allow_missing"):
        assert len(rd.load(path, split="train")) == 1
    assert len(rd.load(path, split="train", allow_missing=True)) == 1
    with pytest.raises(rd.DataError, match="lacks 1 of the 1 demo "):
        rd.load(path, split="valid")


def test_robomimic_without_next_observations_or_with_others(tmp_path):
    path = demos(tmp_path / "a.hdf5", 1, **{"next_obs/x": None, "dones": np.zeros(4)})
    assert (outline(episodes := load(path)), episodes.num_transitions) == ("4 truncated", 3)
    demos(path, 1, **{"next_obs/x": np.zeros(4)})
    with pytest.warns(rd.DataWarning, match="'next_obs' is not always") as caught:
        rd.load(path)
    assert "next_obs" in rd.load(path, rename=advice_in(caught[0].message)[0][0]).spec.extras


def test_a_demo_that_disagrees_with_its_count_is_a_fault(tmp_path):
    with h5py.File(path := demos(tmp_path / "a.hdf5", 1, 2), "a") as file:
        file["data/demo_2"].attrs["num_samples"] = 3
    with pytest.raises(rd.DataError, match=r"a\.hdf5, data/demo_2: 'num_samples' is 3"):
        rd.load(path)


def test_the_real_robomimic_file(real_data):
    episodes = load(path := real_data / "robomimic/lift_low_dim.hdf5")
    assert outline(episodes) == "59 terminated, 58 terminated"
    assert episodes.returns().tolist() == [5, 5]
    assert episodes[0].discount[-6:].tolist() == [1, 0, 0, 0, 0, 0]
    assert rd.validate(path) == []
    with h5py.File(path) as file:
        following = file["data/demo_1/next_obs/object"][:]
    assert_same(rd.transitions(episodes[1:])[:].next_observation["object"], following)
    with pytest.warns(rd.DataWarning, match="lacks 179 of the 180"):
        assert rd.load(path, split="train").lengths.tolist() == [58]
    with http_server(path.parent) as server:
        assert_same_episodes(rd.load(f"{server.url}/{path.name}"), episodes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_episodes": 10**12}, "'num_episodes' is 1,000,000,000,000, but it holds 1"),
        ({"version": "3.0"}, "version '3.0'"),
        ({"terminated_0": 2}, "episode 0: 'terminated' is 2"),
        ({"actions_0": np.zeros(2)}, "episode 0: 'actions' has 2 rows"),
    ],
)
def test_a_faulty_d3rlpy_2_file(tmp_path, changes, message):
    columns = ["observations", "actions", "rewards", "terminated"]
    arrays = {f"{column}_0": np.zeros(3) for column in columns} | {"terminated_0": True}
    arrays |= {"columns": columns, "num_episodes": 1, "version": "2.1"}
    assert outline(load(store(tmp_path / "a.h5", arrays))) == "3 terminated"
    with pytest.raises(rd.DataError, match=message):
        rd.load(store(tmp_path / "a.h5", arrays | changes))


def libero(path, instruction="open the drawer", width=2):
    """x += a from 0, stored as LIBERO's script does: each observation comes after its action."""
    demo = {"obs/x": [1.0, 3, 6], "actions": [1.0, 2, 3], "rewards": [0, 0, 1], "dones": [0, 0, 1]}
    demo |= {"states": np.tile([[0], [1], [3]], width), "robot_states": [1, 3, 6]}
    store(path, {f"data/demo_0/{key}": values for key, values in demo.items()})
    with h5py.File(path, "r+") as file:
        problem = json.dumps({"language_instruction": instruction})
        file["data"].attrs.update(bddl_file_name="task.bddl", problem_info=problem)
    return path


def test_libero_is_warned_of_and_can_be_realigned(tmp_path):
    path = libero(tmp_path / "drawer.hdf5")
    with pytest.warns(rd.DataWarning, match="format='libero'.*format='robomimic'"):
        rd.load(path)
    assert load(path, format="robomimic")[0].action.tolist() == [1, 2, 3]
    steps = rd.transitions(load(path, format="libero"), extras=["states", "robot_states"])[:]
    found = np.c_[steps.observation["x"], steps.action, steps.next_observation["x"]]
    assert found.tolist() == [[1, 2, 3], [3, 3, 6]]
    assert (steps.reward.tolist(), steps.discount.tolist()) == ([0, 1], [1, 0])
    assert steps.extras["states"][:, 0].tolist() == steps.extras["robot_states"].tolist() == [1, 3]


def test_a_glob_of_libero_files_keeps_each_instruction_and_name(tmp_path):
    libero(tmp_path / "a.hdf5", "open the drawer"), libero(tmp_path / "b.hdf5", "stack", width=5)
    infos = load(tmp_path / "*.hdf5", format="libero").info
    found = [(info["instruction"], info["file"], info["states"].shape) for info in infos]
    assert found == [("open the drawer", "a.hdf5", (2, 2)), ("stack", "b.hdf5", (2, 5))]
    assert infos[0]["states"][:, 0].tolist() == [1, 3]


def test_states_of_several_widths_go_to_the_info(tmp_path):
    path = demos(tmp_path / "demos.hdf5", 1, 2)
    with h5py.File(path, "r+") as file:
        del file["data/demo_2/states"]
        file["data/demo_2/states"] = np.ones((4, 5))
    assert [(x.info["states"].shape, x.extras) for x in load(path)] == [((4, 2), {}), ((4, 5), {})]


def test_robomimic_converted_from_d4rl_may_end_at_a_time_limit(tmp_path):
    path = demos(tmp_path / "d4rl.hdf5", 0, **{"next_obs/x": [1.0, 2, 3, 3], "dones": [0, 0, 0, 1]})
    with pytest.warns(rd.DataWarning, match="may be a time limit") as caught:
        rd.load(path)
    found = [outline(load(path, rename=rename)) for rename, _ in advice_in(caught[0].message)]
    assert found == ["4 truncated", "4 terminated"]


def test_a_dreamer_chunk_without_an_ending_is_refused(tmp_path):
    flags = {"is_first": np.arange(4) == 0, "is_last": np.zeros(4, bool)}
    chunk = rows_of(0, stepid=np.zeros((4, 20), np.uint8), is_terminal=flags["is_last"], **flags)
    with pytest.raises(rd.DataError, match="DreamerV3"):
        rd.load(write_folder(tmp_path, chunk))


@pytest.mark.parametrize("kept", [0, 2, 4])
def test_a_first_file_that_lacks_some_arrays_is_the_damaged_one(tmp_path, kept):
    episodes = [rows_of(number, physics=np.arange(4.0)) for number in range(4)]
    write_folder(tmp_path, dict(list(episodes[0].items())[:kept]), *episodes[1:])
    with pytest.raises(rd.DataError, match="episode_8"):
        rd.load(tmp_path)
    with pytest.warns(rd.DataWarning, match="Skipped 1 damaged"):
        assert len(load(tmp_path, skip_damaged=True)) == 3
