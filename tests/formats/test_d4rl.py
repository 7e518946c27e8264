import os
import tracemalloc

import h5py
import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from tests.support import assert_same, assert_same_episodes, http_server

pytestmark = pytest.mark.filterwarnings("error::rwrl_data.DataWarning")

REAL = {
    "hopper_medium-v2": ([470, 441], "terminated terminated", [1465.184, 1412.730]),
    "hopper_medium": ([211, 313], "terminated terminated", [752.494, 967.531]),
    "hopper_medium_replay-v1": ([40, 9], "terminated terminated", [42.042, 6.204]),
    "halfcheetah_medium": ([899, 999], "terminated truncated", [3818.869, 4153.735]),
    "antmaze-medium-diverse-v0": ([65, 1, 1], "terminated terminated terminated", [1, 1, 1]),
    "door-human-v0": ([200, 100], "truncated terminated", [-50.850, 571.266]),
    "pen-human-v1": ([200, 200], "truncated truncated", [377.177, 9849.268]),
}


def rows(**changes):
    arrays = {
        "observations": np.float32([[0], [1], [2], [10], [11], [12]]),
        "next_observations": np.float32([[1], [2], [3], [11], [12], [13]]),
        "actions": np.arange(6.0),
        "rewards": np.ones((6, 1)),
        "terminals": np.float32([0, 0, 0, 0, 0, 1]),
        "timeouts": np.arange(6) == 2,
    }
    return {key: value for key, value in (arrays | changes).items() if value is not None}


@pytest.fixture(params=["dict", "npz", "hdf5"])
def stored(request, tmp_path):
    def store(arrays):
        path = tmp_path / f"data.{request.param}"
        if request.param == "npz":
            np.savez(path, **arrays)
        if request.param == "hdf5":
            with h5py.File(path, "w") as file:
                file.update(arrays)
        return arrays if request.param == "dict" else path

    return store


@pytest.mark.parametrize("name", REAL)
def test_real_files_load_and_survive_conversion(real_data, tmp_path, name):
    path, (lengths, endings, returns) = real_data / f"d4rl/{name}.hdf5", REAL[name]
    episodes = rd.load(path)
    assert (list(episodes.lengths), " ".join(episodes.endings)) == (lengths, endings)
    assert episodes.returns() == pytest.approx(returns, abs=2e-3)
    assert (
        main(["validate", str(path)]) == main(["convert", str(path), str(tmp_path / "shards")]) == 0
    )
    assert main(["convert", str(tmp_path / "shards"), str(tmp_path / "back.hdf5")]) == 0
    assert_same_episodes(rd.load(tmp_path / "shards"), episodes)
    assert_same(rd.load(tmp_path / "back.hdf5").metadata, episodes.metadata)
    with h5py.File(path) as original, h5py.File(tmp_path / "back.hdf5") as back:
        assert set(back) == set(original)
        for key in ["observations", "actions", *(f"infos/{x}" for x in original.get("infos", []))]:
            assert_same(back[key][:], original[key][:])
        if "next_observations" in original:
            assert_same(
                rd.transitions(episodes)[:].next_observation, original["next_observations"][:]
            )


def test_a_timeout_row_is_never_paired_with_the_next(stored):
    def pairs(arrays):
        batch = rd.transitions(rd.load(stored(arrays)))[:]
        return np.c_[batch.observation, batch.next_observation, batch.discount].tolist()

    middle = [[10, 11, 1], [11, 12, 1]]
    assert pairs(rows()) == [[0, 1, 1], [1, 2, 1], [2, 3, 1], *middle, [12, 13, 0]]
    assert pairs(rows(next_observations=None)) == [[0, 1, 1], [1, 2, 1], *middle, [12, 12, 0]]
    assert list(rd.load(stored(rows(next_observations=None))).returns()) == [3, 3]


def test_an_unflagged_break_starts_an_episode_and_is_reported(tmp_path, capsys):
    np.savez(tmp_path / "data.npz", **rows(timeouts=None, terminals=np.zeros(6)))
    episodes = rd.load(tmp_path / "data.npz")
    assert (list(episodes.lengths), set(episodes.endings)) == ([3, 3], {"unfinished"})
    assert main(["validate", str(tmp_path / "data.npz")]) == 1
    assert "data.npz, row 2: the next observation isn't" in capsys.readouterr().out


@pytest.mark.parametrize("read_bytes", [1, 100, 1000])
def test_episodes_dont_depend_on_how_much_is_read_at_once(monkeypatch, read_bytes):
    rng = np.random.default_rng(0)
    values, terminals, timeouts = (
        np.cumsum(1 + (rng.random(500) < 0.05)),
        *(rng.random((2, 500)) < 0.03),
    )
    arrays = {"observations": values, "next_observations": values + 1, "actions": values}
    expected = rd.Episodes.from_arrays(values, values, values, values + 1, terminals, timeouts)
    monkeypatch.setattr("rwrl_data.formats.arrays.flat._CACHED_BYTES", read_bytes)
    found = rd.load({**arrays, "rewards": values, "terminals": terminals, "timeouts": timeouts})
    assert_same_episodes(found, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": None}, "has no 'actions'"),
        ({"actions": np.zeros(5)}, "'actions' has 5 rows, but 'rewards' has 6"),
        ({"infos/qpos": np.zeros(7)}, "'infos/qpos' has 7 rows"),
        ({"rewards": np.zeros((6, 2))}, "each reward has 2 values.*reward_weights="),
        ({"terminals": np.full(6, 0.5)}, "row 0: 'terminals' is 0.5"),
        ({"next_observations": np.zeros((6, 2))}, "differ in shape"),
    ],
)
def test_faulty_arrays_are_refused(stored, changes, message):
    with pytest.raises(rd.DataError, match=f"(dict|data).*{message}"):
        rd.load(stored(rows(**changes)))


def test_truncated_pickled_and_unknown_files_are_refused(real_data, tmp_path):
    (tmp_path / "cut.hdf5").write_bytes(
        (real_data / "d4rl/hopper_medium.hdf5").read_bytes()[:30_000]
    )
    np.savez(tmp_path / "pickled.npz", **rows(actions=np.array([{}] * 6)))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "pickled.npz").read_bytes()[:500])
    (tmp_path / "data.pkl").write_bytes(b"\x80\x04" + bytes(99))
    with h5py.File(tmp_path / "outside.h5", "w") as file:
        file.update(rows(actions=None))
        file.create_dataset("actions", (6,), "u1", external=[(str(tmp_path / "data.pkl"), 0, 6)])
    causes = {
        "cut.hdf5": "truncated",
        "pickled.npz": "pickle",
        "cut.npz": "zip",
        "data.pkl": "a pickle, which is never loaded",
        "outside.h5": "another file",
    }
    for name, cause in causes.items():
        with pytest.raises(rd.DataError, match=f"{name}.*{cause}"):
            rd.load(tmp_path / name)


def test_a_url(real_data):
    with http_server(real_data / "d4rl") as server:
        assert list(rd.load(f"{server.url}/hopper_medium.hdf5").lengths) == [211, 313]


def test_next_observations_of_another_precision_make_no_false_breaks():
    values = np.arange(7) * 0.1
    arrays = rows(
        observations=values[:-1], next_observations=values[1:].astype("f4"), timeouts=None
    )
    assert list(rd.load(arrays).lengths) == [6]


def test_an_info_and_an_array_of_one_name_are_both_kept():
    extras = rd.load(rows(goal=np.zeros(6), infos={"goal": np.ones(6)}))[0].extras
    assert_same(extras, {"goal": np.zeros(3), "infos": {"goal": np.ones(3)}})
    assert list(rd.load(rows(infos={"rewards": np.ones(6)}))[0].extras) == ["rewards"]


def test_validation_goes_on_past_a_bad_flag(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", **rows(terminals=[0, 0, 2, 0, 0, 3], rewards=[np.nan] + [0] * 5))
    assert main(["validate", str(tmp_path / "a.npz")]) == 1
    assert capsys.readouterr().out.endswith("3 faults; 2 episodes read.\n")


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_an_npz_file_is_read_piece_by_piece(tmp_path, monkeypatch, write):
    rng, steps = np.random.default_rng(0), 20_000
    arrays = {
        "observations": rng.random((steps, 100), np.float32),
        "actions": np.asfortranarray(rng.random((steps, 2))),
        "rewards": rng.random(steps).astype(">f4"),
        "terminals": (rng.random(steps) < 0.02) & (np.arange(steps) > 700),
        "timeouts": np.zeros(steps, bool),
        "infos/name": np.arange(steps).astype(str),
        "metadata/weights": np.ones((3, 2)),
        "metadata/policy": np.array("expert"),
    }
    write(tmp_path / "a.npz", **arrays)
    monkeypatch.setattr("rwrl_data.formats.arrays.flat.PIECE_BYTES", 100_000)
    found, expected = rd.load(tmp_path / "a.npz"), rd.load(arrays)
    assert_same_episodes(found, expected)
    assert found.metadata["policy"] == "expert" and found.metadata["weights"].shape == (3, 2)
    tracemalloc.start()
    assert main(["validate", str(tmp_path / "a.npz")]) == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < arrays["observations"].nbytes / 2


@pytest.mark.parametrize(
    ("sound", "damaged"), [(b"(5000, 3)", b"(5000, 2)"), (b"\x01" * 9, b"\x02" * 9)]
)
def test_damage_inside_an_npz_file_is_found(tmp_path, sound, damaged):
    zeros, path = np.zeros(5000), tmp_path / "a.npz"
    pixels = np.ones((5000, 3), np.uint8)
    np.savez(
        path, timeouts=zeros, observations=pixels, actions=zeros, rewards=zeros, terminals=zeros
    )
    path.write_bytes(path.read_bytes().replace(sound, damaged, 1))
    with pytest.raises(rd.DataError, match=r"a\.npz can't be read.*observations\.npy"):
        rd.load(path)


def test_no_flipped_bit_in_an_npy_header_gives_other_data(tmp_path):
    zeros, path = np.zeros(2000), tmp_path / "a.npz"
    np.savez(
        path,
        observations=np.arange(2000.0),
        actions=zeros,
        rewards=zeros,
        terminals=zeros,
        timeouts=zeros,
    )
    sound = path.read_bytes()
    for place in range(start := sound.index(b"\x93NUMPY"), start + 80):
        damaged = bytearray(sound)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        with pytest.raises(rd.DataError, match=r"a\.npz"):
            rd.load(path)


def test_a_dict_takes_the_options_of_a_file():
    with pytest.raises(ValueError, match="no splits"):
        rd.load(rows(), split="train")
    with pytest.warns(UserWarning, match="Skipped 0 .* of The dict.*'terminals' is 3"):
        assert len(rd.load(rows(terminals=[0, 0, 0, 0, 0, 3]), skip_damaged=True)) == 2


def test_of_two_racing_writers_one_fails(tmp_path):
    def overtaken():
        yield rd.Episode(np.zeros(4), *np.ones((3, 3)))
        rd.save([rd.Episode(np.zeros(6), *np.ones((3, 5)))], tmp_path / "a.hdf5")

    with pytest.raises(FileExistsError, match=r"a\.hdf5 exists.*overwrite=True"):
        rd.save(overtaken(), tmp_path / "a.hdf5")
    assert os.listdir(tmp_path) == ["a.hdf5"]
    assert rd.load(tmp_path / "a.hdf5").lengths.tolist() == [5]


def test_any_iterable_is_written_in_bounded_memory_and_whole_or_not_at_all(tmp_path):
    def episodes(count, fails=False):
        reused = np.zeros((101, 1000), np.float32)
        for number in range(count):
            reused[:] = number
            yield rd.Episode(reused, np.zeros(100), np.zeros(100), np.ones(100))
        if fails:
            raise RuntimeError("The simulator crashed.")

    tracemalloc.start()
    rd.save(episodes(200), path := tmp_path / "a.hdf5")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3
    with pytest.raises(RuntimeError, match="crashed"):
        rd.save(episodes(30, fails=True), path, overwrite=True)
    assert os.listdir(tmp_path) == ["a.hdf5"]
    assert [episode.observation[0, 0] for episode in rd.open_dataset(path)] == list(range(200))
