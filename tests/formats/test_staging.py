"""Writers beside other writers and other processes' files, and in folders of any name."""

import concurrent.futures
import errno
import itertools
import ntpath
import os
import subprocess
import sys
import threading
import types

import pytest

import rwrl_data as rd
from rwrl_data.files import atomic, locations
from rwrl_data.files.atomic_swap import hidden_behind_links
from rwrl_data.files.locations import Location
from rwrl_data.files.staging import staged
from tests.support import assert_same_episodes, counters

NEIGHBOUR = """
import itertools, os, select, sys
print("ready", flush=True)
for number in itertools.count():
    if select.select([sys.stdin], [], [], 0.0002)[0]:
        break
    with open(os.path.join(sys.argv[1], f"note{number}"), "x") as file:
        file.write(str(number))
print(number)
"""


def tree_of(folder):
    return {str(x.relative_to(folder)): x.read_text() for x in folder.rglob("*") if x.is_file()}


# Each save slows with the files that came during the last one, so a folder gets only two.
@pytest.mark.parametrize("attempt", range(5))
@pytest.mark.parametrize("place", ["{folder}", "{folder}/plots", "."])
def test_files_that_another_process_creates_during_overwrites_stay(tmp_path, place, attempt):
    folder = tmp_path / "data"
    rd.save(counters(2, 3), folder, num_shards=2)
    (folder / "plots").mkdir()
    command = [sys.executable, "-c", NEIGHBOUR, place.format(folder=folder)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, **pipes) as neighbour:
        neighbour.stdout.readline()
        for steps in (9, 10):
            rd.save(counters(steps, 3), folder, num_shards=2, overwrite=True)
        count = int(neighbour.communicate()[0])
    notes = {file.name: file.read_text() for file in folder.rglob("note*")}
    assert notes == {f"note{number}": str(number) for number in range(count)}
    assert os.listdir(tmp_path) == ["data"]
    assert_same_episodes(rd.load(folder), counters(10, 3))


def test_what_others_do_to_the_mirror_is_done_to_the_folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name in ("ours", "appended", "replaced", "renamed", "removed"):
        (folder / name).write_text("old")
    inode = folder.stat().st_ino
    with hidden_behind_links(str(folder)) as hidden:
        (hidden / "ours").unlink()
        assert (folder / "ours").exists()
        with (folder / "appended").open("a") as file:
            file.write("er")
        (folder / "draft").write_text("new")
        (folder / "draft").replace(folder / "replaced")
        (folder / "made/empty").mkdir(parents=True)
        (folder / "renamed").rename(folder / "made/moved")
        (folder / "removed").unlink()
    assert tree_of(folder) == {"appended": "older", "replaced": "new", "made/moved": "old"}
    assert (folder / "made/empty").is_dir() and folder.stat().st_ino == inode


@pytest.mark.parametrize("lacking", [(atomic, "exchange"), (os, "link"), (os, "rename")])
def test_a_file_system_that_cannot_swap_or_link(tmp_path, monkeypatch, lacking):
    def refuse(*_, **__):
        raise OSError(errno.EINVAL, "Invalid argument")

    rd.save(counters(2), tmp_path / "data")
    (tmp_path / "data/notes").write_text("mine")
    monkeypatch.setattr(*lacking, refuse)
    rd.save(counters(3), tmp_path / "data", overwrite=True)
    assert_same_episodes(rd.load(tmp_path / "data"), counters(3))
    assert (tmp_path / "data/notes").exists() and os.listdir(tmp_path) == ["data"]


@pytest.mark.parametrize(
    ("kind", "overwrite"),
    [*itertools.product(["absent", "empty", "in use"], [False, True]), ("url", False)],
)
def test_of_racing_writers_one_wins_whole(tmp_path, kind, overwrite):
    sets = [counters(2, 2, 2), counters(3, 3, 3), counters(4, 4, 4)]

    def write(number, path, finish):
        def episodes():
            yield from sets[number]
            finish.wait(60)

        try:
            rd.save(episodes(), path, overwrite=overwrite)
        except FileExistsError as error:
            assert kind == "url" or "overwrite=True" in str(error)
            return ()
        return (number,)

    for attempt in range(8):
        folder, finish = tmp_path / str(attempt), threading.Barrier(3)
        if kind in ("empty", "in use"):
            folder.mkdir()
        if kind == "in use":
            (folder / "notes").touch()
        path = f"memory://{folder}" if kind == "url" else folder
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            winners = sum(pool.map(write, range(3), [path] * 3, [finish] * 3), ())
        assert len(winners) == (3 if overwrite else 1)
        found = rd.load(path)
        assert_same_episodes(found, sets[found.lengths[0] - 2 if overwrite else winners[0]])
    assert not list(tmp_path.rglob(".*"))


def test_a_format_says_which_files_are_its_own_at_any_depth(tmp_path):
    def write(content):
        with staged(Location.of(tmp_path), True, own) as stage:
            for name, text in content.items():
                os.makedirs((stage / name).parent.path, exist_ok=True)
                with (stage / name).open("wb") as file:
                    file.write(text.encode())

    def own(folder):
        return [Location.of(file) for file in tmp_path.glob("data/part*")]

    write({"data/part0": "old", "data/part1": "old"})
    (tmp_path / "data/notes").write_text("mine")
    write({"data/part0": "new"})
    with pytest.raises(FileExistsError, match="notes of its own"):
        write({"data/part0": "newer", "data/notes": "theirs"})
    assert tree_of(tmp_path) == {"data/part0": "new", "data/notes": "mine"}


@pytest.mark.parametrize("name", ["数" * 80, "𠀀" * 63, "a" * 255, "back\\slash"])
def test_any_name_that_the_file_system_takes(tmp_path, name):
    rd.save(counters(2), tmp_path / name)
    rd.save(counters(3), tmp_path / name, overwrite=True)
    assert os.listdir(tmp_path) == [name]
    assert_same_episodes(rd.load(tmp_path / name), counters(3))


@pytest.mark.parametrize("root", ["C:\\runs", "\\\\server\\share"])
def test_a_windows_path_is_split_at_its_backslashes(monkeypatch, root):
    windows = types.SimpleNamespace(**{**vars(os), "path": ntpath, "sep": "\\"})
    monkeypatch.setattr(locations, "os", windows)
    location = Location.of(f"{root}\\walker\\data")
    assert (location.name, location.parent.name) == ("data", "walker")
    assert ntpath.normpath((location.parent / "x").path) == f"{root}\\walker\\x"


def test_dots_after_a_link_lead_where_the_system_says(tmp_path):
    (tmp_path / "far/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far/inner")
    rd.save(counters(2), tmp_path / "data")
    path = f"{tmp_path}/link/../data"
    rd.save(counters(3), path)
    rd.save(counters(4), path, overwrite=True)
    found = [rd.load(x).lengths[0] for x in (path, tmp_path / "far/data", tmp_path / "data")]
    assert found == [4, 4, 2]
    assert len(next(iter(rd.tf_dataset(path, 9, epochs=1))).data.reward) == 4
