"""What both writers promise, and what reading makes of their files, with neither package."""

import json
import shutil
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import fsspec
import h5py
import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from rwrl_data.formats.rlds import writing as rlds_writing
from tests.support import (
    assert_same,
    assert_same_episodes,
    counter,
    counters,
    http_server,
    join,
    random_episodes,
    run_python,
)

pytestmark = pytest.mark.filterwarnings("error::rwrl_data.DataWarning")


@pytest.fixture(params=["minari", "rlds"])
def format(request):
    return request.param


def losses_of_saving(episodes, path, format):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rd.save(episodes, path, format=format)
    return [str(x.message).removeprefix(f"{path}: ") for x in caught]


def data_file(folder):
    return next(x for x in sorted(folder.rglob("*")) if x.is_file() and x.suffix != ".json")


@pytest.mark.parametrize("seed", range(16))
def test_random_episodes_come_back(tmp_path, format, seed):
    episodes = random_episodes(seed)
    if format == "minari":
        episodes = [x for x in episodes if x.has_final_observation or x.ending == "terminated"]
    episodes = episodes or [counter(0, 1)]
    losses_of_saving(episodes, tmp_path, format)
    dataset = rd.open_dataset(tmp_path)
    assert (dataset.format, len(dataset)) == (format, len(episodes))
    assert_same_episodes(rd.load(dataset), episodes)
    assert_same_episodes([dataset[-1]], episodes[-1:])


def test_ordinary_episodes_lose_nothing(tmp_path, format):
    episodes = rd.Episodes.from_episodes(
        [
            counter(0, 3, discount=[1, 1, 0], info={"seed": 1, "robot": {"name": "é"}}),
            counter(1, 2, info={"seed": 2, "robot": {"name": "b"}}),
            counter(2, 1, ending="unfinished", info={"seed": 3, "robot": {"name": ""}}),
        ],
        metadata={"author": ("a", 1)},
    )
    rd.save(episodes, tmp_path / "shards")
    assert main(["convert", f"{tmp_path}/shards", f"{tmp_path}/out", "--format", format]) == 0
    assert losses_of_saving(episodes, tmp_path / "direct", format) == []
    for folder in (tmp_path / "out", tmp_path / "direct"):
        assert_same_episodes(found := rd.load(folder), episodes)
        assert found.metadata["author"] == ("a", 1)
        assert rd.validate(folder) == []


@pytest.mark.parametrize(
    ("format", "options", "loss"),
    [
        ("minari", {"discount": [1, 0.5]}, "no discounts but 0 and 1"),
        ("minari", {"first_step": 1}, "beginning of 1 episode is missing"),
        ("minari", {"info": {"a": None}}, "all of the info of 1 episode"),
        ("minari", {"info": {"seed": "lucky"}}, "all of the info of 1 episode"),
        ("minari", {"info": {"weights": np.zeros(20_000)}}, "all of the info of 1 episode"),
        ("minari", {"has_final_observation": False, "discount": [1, 0]}, "is repeated"),
        ("rlds", {"first_step": 7}, "not how many steps"),
        ("rlds", {"info": {"a": 1}}, "sees the info 'a'"),
        ("rlds", {"has_final_observation": False}, "takes for no step"),
        ("rlds", {"has_final_observation": False, "discount": [1, 0]}, "repeats the observation"),
    ],
)
def test_what_only_rd_load_gets_back_is_said(tmp_path, format, options, loss):
    episodes = [counter(0, 3, discount=[1, 1, 0]), counter(1, 2, **options)]
    [said] = losses_of_saving(episodes, tmp_path, format)
    assert loss in said
    assert_same_episodes(rd.load(tmp_path), episodes)


def test_minari_has_no_place_for_a_step_without_its_next_observation(tmp_path):
    episodes = [counter(e, steps, has_final_observation=False) for e, steps in enumerate([1, 3])]
    [said] = losses_of_saving(episodes, tmp_path, "minari")
    assert said.startswith("The last step of 2 episodes is left out")
    assert_same_episodes(rd.load(tmp_path), [counter(1, 2)])


def test_names_that_a_format_reserves(tmp_path, format):
    values = np.arange(3.0)
    observation = {"a/b": values, "a": {"b": values + 1}, "a_b": values + 2, ".": values + 3}
    names = ("reward", "reward_", "is_last", "discount", "done", "_index_0", "tag:placed", "{}")
    extras = {name: values[: 2 + n % 2] + n for n, name in enumerate(names)}
    info = {"steps": 1, "id": "x", "invalid": True, "rwrl_data": 2, "a/b": 3}
    episodes = [rd.Episode(observation, [0, 1], [1, 2], [0.5, 1], extras=extras, info=info)]
    assert any("'observation:a/b'" in x for x in losses_of_saving(episodes, tmp_path, format))
    assert_same_episodes(rd.load(tmp_path), episodes)


def test_a_folders_name_does_not_change_how_our_rlds_is_read(tmp_path):
    rd.save(counters(3), tmp_path / "d4rl_antmaze/2.0.0", format="rlds")
    found = rd.load(tmp_path / "d4rl_antmaze", last_step="keep")
    assert_same_episodes(found, counters(3))
    assert found.metadata["rlds"]["version"] == "2.0.0"


def test_overwriting_keeps_other_files_and_unties_readers(tmp_path, format):
    rd.save(counters(2, 2), tmp_path, format=format)
    notes = [tmp_path / "notes.txt", data_file(tmp_path).parent / "more.txt"]
    for file in notes:
        file.write_text("mine")
    opened = rd.open_dataset(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        rd.save(counters(3), tmp_path, format=format)
    new = [counter(5, 2), counter(6, 2)]
    rd.save(new, tmp_path, format=format, overwrite=True)
    assert [file.read_text() for file in notes] == ["mine", "mine"]
    assert_same_episodes(rd.load(tmp_path), new)
    with pytest.raises(rd.DataError, match="has changed"):
        list(opened)


@pytest.mark.parametrize("other", ["shards", "minari", "rlds"])
def test_one_format_never_hides_another(tmp_path, format, other):
    for number, (first, second) in enumerate(
        [(format, other), (other, format)] * (other != format)
    ):
        rd.save(counters(2), tmp_path / str(number), format=first)
        with pytest.raises(FileExistsError, match="Name another folder"):
            rd.save(counters(3), tmp_path / str(number), format=second, overwrite=True)


def test_a_failed_write_leaves_the_old_dataset(tmp_path, format):
    def failing():
        yield counter(1, 4)
        raise KeyboardInterrupt

    rd.save(counters(2), tmp_path / "old", format=format)
    for name in ("old", "new"):
        with pytest.raises(KeyboardInterrupt):
            rd.save(failing(), tmp_path / name, format=format, overwrite=True)
    assert [x.name for x in tmp_path.iterdir()] == ["old"]
    assert_same_episodes(rd.load(tmp_path / "old"), counters(2))


def test_of_two_racing_writers_one_fails(tmp_path, format):
    both_writing = threading.Barrier(2)

    def save(number):
        def episodes():
            yield counter(number, 2)
            both_writing.wait(60)

        rd.save(episodes(), tmp_path, format=format)

    with ThreadPoolExecutor(2) as pool:
        errors = [job.exception() for job in [pool.submit(save, number) for number in (0, 1)]]
    winner = errors.index(None)
    assert isinstance(errors[1 - winner], FileExistsError)
    assert_same_episodes(rd.load(tmp_path), [counter(winner, 2)])


def test_memory_is_bounded(tmp_path, format):
    def episodes(count):
        for _ in range(count):
            yield rd.Episode(np.zeros((11, 10_000), np.float32), *np.ones((3, 10)))

    def peak(name):
        tracemalloc.start()
        try:
            rd.save(episodes(60), tmp_path / name, format=format)
            assert sum(map(len, rd.open_dataset(tmp_path / name))) == 600
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # One round may also pay for imports, or for a table of Python's own that grows.
    assert min(map(peak, "abc")) < 6e6  # Of 26 MB.


def test_streams_and_urls(tmp_path, format, monkeypatch):
    monkeypatch.setattr(rlds_writing, "SHARD_BYTES", 1000)
    episodes = counters(*range(1, 9))
    rd.save(episodes, tmp_path, format=format)
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(tmp_path), url, recursive=True)
    with http_server(tmp_path) as server:
        for path in (tmp_path, url, server.url):
            found = join(list(rd.stream(path, 4, epochs=1, shuffle=False)))
            assert_same(found, rd.transitions(episodes)[:])


def test_neither_package_is_loaded(tmp_path, format):
    code = """import sys, rwrl_data as rd
rd.save([rd.Episode([0.0, 1.0], [0], [1], [1])], sys.argv[1], format=sys.argv[2])
print(len(rd.load(sys.argv[1])), {'minari', 'tensorflow'} & {*sys.modules})"""
    assert run_python(code, tmp_path, format) == "1 set()"


def test_a_cache_sees_a_shard_that_was_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(rlds_writing, "SHARD_BYTES", 1)
    rd.save(counters(1, 2, 3), tmp_path / "toy/1.0.0", format="rlds")
    shard = data_file(tmp_path / "toy")
    shard.rename(tmp_path / "aside")
    options = {"cache": tmp_path / "cache", "allow_missing": True}
    assert rd.load(tmp_path / "toy", **options).lengths.tolist() == [2, 3]
    assert rd.validate(tmp_path / "toy") == [f"{shard}: this shard is missing."]
    (tmp_path / "aside").rename(shard)
    assert rd.load(tmp_path / "toy", **options).lengths.tolist() == [1, 2, 3]
    assert rd.load(shard.parent / "*-0000[12]-of-*").lengths.tolist() == [2, 3]
    shutil.copytree(shard.parent, tmp_path / "toy/2.0.0")
    with pytest.raises(rd.DataError, match="several versions"):
        rd.load(tmp_path / "toy", **options)


def test_a_cache_sees_new_metadata(tmp_path):
    rd.save(counters(1), tmp_path / "toy", format="minari")
    rd.load(tmp_path / "toy", cache=tmp_path / "cache")
    file = tmp_path / "toy/data/metadata.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "author": ["me"]}))
    assert rd.load(tmp_path / "toy", cache=tmp_path / "cache").metadata["minari"]["author"] == [
        "me"
    ]


def test_git_lfs_pointers(tmp_path, format):
    rd.save(counters(2), tmp_path, format=format)
    for file in [data_file(tmp_path), *tmp_path.rglob("*.json")]:
        content = file.read_bytes()
        file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
        with pytest.raises(rd.DataError, match=f"{file.name}.*git lfs pull"):
            rd.load(tmp_path)
        file.write_bytes(content)


@pytest.mark.parametrize("key", ["infos/large", "observations/x", "rewards"])
def test_minari_arrays_that_claim_more_than_the_file_holds(tmp_path, key):
    rd.save(counters(2, 2), tmp_path, format="minari")
    with h5py.File(data_file(tmp_path), "a") as file:
        file["episode_1"].pop(key, None)
        file["episode_1"].create_dataset(key, (10**11,), "f4", chunks=(100,))
    with pytest.raises(rd.DataError, match=r"main_data.hdf5.*RWRL_DATA_MAX"):
        rd.load(tmp_path, skip_damaged=True)


@pytest.mark.parametrize("key", ["episode_0", "episode_0/rewards", "episode_0/observations"])
def test_minari_links_to_other_files_are_not_followed(tmp_path, key):
    for name in ("toy", "other"):
        rd.save(counters(2), tmp_path / name, format="minari")
    with h5py.File(data_file(tmp_path / "toy"), "a") as file:
        del file[key]
        file[key] = h5py.ExternalLink(data_file(tmp_path / "other"), key)
    with pytest.raises(rd.DataError, match="another file"):
        rd.load(tmp_path / "toy")
