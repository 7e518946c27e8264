"""Downloads from folders, and from servers on loopback. Every call names its source."""

import argparse
import base64
import hashlib
import io
import os
import shutil
import sys
import time

import fsspec
import google_crc32c
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import rwrl_data as rd
from rwrl_data.cli.download import download as command
from rwrl_data.files.locations import Location
from rwrl_data.formats.rwrl.published import find_folder
from rwrl_data.workflows.download import published_sets, transfer
from rwrl_data.workflows.download.fetching import _alone_in, download
from tests.support import RangeHandler, assert_same_episodes, counter, counters, http_server

SET = "combined_challenge_none/cartpole/swingup/1_percent"
OTHER = "combined_challenge_easy/walker/walk/offline_rl_challenge_easy"
FIRST, SECOND = (f"episodes.tfrecord-0000{n}-of-00002" for n in range(2))
CUT = 3000


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(published_sets, "DEFAULT_SOURCE", str(tmp_path / "no source was named"))
    monkeypatch.setattr(transfer, "_PAUSES", (0,))


@pytest.fixture
def source(tmp_path):
    rd.save(counters(200, 200, 200, 200), tmp_path / "source" / SET, num_shards=2)
    rd.save(counters(3), tmp_path / "source" / OTHER, num_shards=1)
    return tmp_path / "source"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


def get(root, source, **options):
    return download(root, source=source, domain="cartpole", **options)


def content(folder):
    return {path.name: path.read_bytes() for path in (folder / SET).iterdir()}


def ranges(server, name=FIRST):
    return [r for method, path, r in server.requests if method == "GET" and path.endswith(name)]


def save_other_episodes(folder):
    """As many bytes, and the same manifest."""
    episodes = rd.Episodes.from_episodes(counter(n, 200) for n in range(5, 9))
    rd.save(episodes, folder / SET, num_shards=2, overwrite=True)
    os.utime(folder / SET / FIRST, (1e9, 1e9))


def flip(path, position=100):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


class Dropping(RangeHandler):
    """Sends no byte of a shard past CUT while `server.drops` lasts."""

    def copyfile(self, file, output):
        if "-of-" not in self.path or not self.server.drops:
            return super().copyfile(file, output)
        self.server.drops -= 1
        output.write(file.read(0 if self.headers["Range"] else CUT))
        time.sleep(0.2)  # The client discards what it hasn't read when the connection breaks.


class WithoutRanges(Dropping):
    def send_head(self):
        del self.headers["Range"]
        return super().send_head()


def interrupt(root, server):
    server.drops = 99
    with pytest.raises(ConnectionError, match=f"{FIRST} stopped after 3,000 bytes.*resume"):
        get(root, server.url)
    server.drops = 0
    server.requests.clear()


def test_a_set_arrives_where_the_loader_looks_with_its_manifest_first(source, root):
    with http_server(source) as server:
        assert get(root, server.url) == [root / SET]
    fetched = [path for method, path, _ in server.requests if method == "GET" and "." in path]
    assert fetched == [f"/{SET}/{name}" for name in ("rwrl_data.json", FIRST, SECOND)]
    assert content(root) == content(source)
    folder = find_folder(Location.of(root), None, "cartpole", "swingup", "1_percent")
    assert_same_episodes(rd.load(folder.path), counters(200, 200, 200, 200))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({}, [OTHER, SET]),
        ({"size": "easy"}, [OTHER]),
        ({"size": "offline_rl_challenge_easy"}, [OTHER]),
        ({"size": "1_percent"}, [SET]),
        ({"challenge": "none", "task": "realworld_swingup"}, [SET]),
    ],
)
def test_names_select_sets(source, root, names, expected):
    (source / "combined_challenge_none/README").write_text("litter")
    assert download(root, source=source, **names) == [root / x for x in expected]


def test_wrong_names_list_what_exists(source, root):
    with pytest.raises(ValueError, match=r"Did you mean 'walker'\? Valid: cartpole, walker"):
        download(root, source=source, domain="waker")
    with pytest.raises(ValueError, match=r"Unknown size '\.\.'\. Valid: 1_percent"):
        get(root, source, size="..")
    with pytest.raises(FileNotFoundError, match="It holds: cartpole"):
        get(root, source / "combined_challenge_none")
    with pytest.raises(ValueError, match="local folder"):
        get("memory://root", source)
    assert not root.exists()


def test_the_command_lists_and_fetches(source, root, capsys):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    (source / SET / SECOND).unlink()
    command.run(parser.parse_args(["--source", str(source)]))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:3] == [
        "easy walker walk easy 1 0.0",
        "none cartpole swingup 1_percent 1 of 2 0.0",
    ]
    command.run(parser.parse_args([str(root), "--source", str(source), "--size", "easy"]))
    assert capsys.readouterr().out == f"{root / OTHER}\n"


def test_a_dropped_connection_is_resumed_at_once(source, root):
    with http_server(source, Dropping) as server:
        server.drops = 1
        get(root, server.url)
    assert ranges(server) == [None, f"bytes={CUT}-"]
    assert content(root) == content(source)


@pytest.mark.parametrize(
    ("handler", "expected"), [(Dropping, [f"bytes={CUT}-"]), (WithoutRanges, [None])]
)
def test_half_a_file_is_no_shard_and_the_next_run_finishes_it(source, root, handler, expected):
    with http_server(source, handler) as server:
        interrupt(root, server)
        assert [name for name in content(root) if name[0] != "."] == ["rwrl_data.json"]
        get(root, server.url)
        assert ranges(server) == expected
        assert get(root, server.url) == [root / SET]
    assert content(root) == content(source)


def test_a_file_that_changed_meanwhile_starts_over(source, root):
    with http_server(source, Dropping) as server:
        interrupt(root, server)
        save_other_episodes(source)
        get(root, server.url)
    assert ranges(server) == [None]
    assert content(root) == content(source)


def test_a_damaged_partial_file_starts_over(source, root):
    with http_server(source, Dropping) as server:
        interrupt(root, server)
        flip(next((root / SET).glob(".*.partial")))
        get(root, server.url)
    assert ranges(server) == [f"bytes={CUT}-", None]
    assert content(root) == content(source)


@pytest.mark.parametrize("position", [9, 100], ids=["length", "record"])
def test_a_damaged_source_is_not_kept(source, root, position):
    flip(source / SET / SECOND, position)
    with pytest.raises(rd.DataError, match=f"not kept: {SECOND}, record 0.*checksum"):
        get(root, source)
    assert set(content(root)) == {"rwrl_data.json", FIRST}


def test_a_source_cut_between_records_is_not_kept(source, root):
    data = (source / SET / FIRST).read_bytes()
    (source / SET / FIRST).write_bytes(data[: 16 + int.from_bytes(data[:8], "little")])
    with pytest.raises(rd.DataError, match=r"1 episode, and rwrl_data\.json lists 2"):
        get(root, source)


@pytest.mark.parametrize("key", ["crc32c", "md5Hash", "Content-MD5", "Digest"])
def test_the_checksum_of_the_store_is_verified(source, root, tmp_path, monkeypatch, key):
    info, salt = MemoryFileSystem.info, b"x"

    def with_checksum(self, path, **options):
        found = info(self, path, **options)
        if found["type"] == "file":
            make = {"crc32c": google_crc32c.Checksum, "Digest": hashlib.sha256}.get(
                key, hashlib.md5
            )
            text = base64.b64encode(make(self.cat_file(path) + salt).digest()).decode()
            found[key] = f"SHA-256={text}" if key == "Digest" else text
        return found

    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{url}/{SET}/{k}": v for k, v in content(source).items()})
    monkeypatch.setattr(MemoryFileSystem, "info", with_checksum)
    with pytest.raises(rd.DataError, match="checksum is not the one that the store announced"):
        get(root, url)
    assert content(root) == {}
    salt = b""
    get(root, url)
    assert content(root) == content(source)


@pytest.mark.parametrize("harm", [flip, os.remove, lambda path: os.truncate(path, CUT)])
def test_only_unsound_shards_are_fetched_again(source, root, harm):
    shutil.copytree(source, root)
    harm(root / SET / SECOND)
    with http_server(source) as server:
        get(root, server.url)
    assert ranges(server) == [f"bytes={(root / SET / FIRST).stat().st_size - 16}-"]
    assert content(root) == content(source)


def test_missing_shards_are_reported(source, root):
    (source / SET / FIRST).unlink()
    with pytest.raises(rd.DataError, match=f"lacks 1 of its 2 shards, first {FIRST}"):
        get(root, source)
    assert not root.exists()
    get(root, source, allow_missing=True)
    assert content(root) == content(source)


@pytest.mark.parametrize(
    "save",
    [
        save_other_episodes,
        lambda root: rd.save(counters(2, 2), root / SET, num_shards=2),
        lambda root: rd.save(counters(2), root / SET, num_shards=1),
    ],
)
def test_a_different_dataset_is_left_alone(source, root, save):
    save(root)
    before = content(root)
    with pytest.raises(FileExistsError, match="different dataset"):
        get(root, source)
    assert content(root) == before


def test_a_listing_does_not_lead_outside(source, root, tmp_path):
    class OddLinks(RangeHandler):
        def list_directory(self, path):
            odd = ["../", f"../../{FIRST}", f"x%2F..%2F..%2F{FIRST}", f"x\\..\\{FIRST}", "%2E%2E/"]
            page = "".join(f'<a href="{name}">x</a>' for name in [*os.listdir(path), *odd])
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            return io.BytesIO(page.encode())

    before = set(tmp_path.rglob("*"))
    with http_server(source, OddLinks) as server:
        download(root, source=server.url, challenge="none")
    added = {path for path in set(tmp_path.rglob("*")) - before if path.is_file()}
    assert added == {root / SET / name for name in content(source)}


def test_one_download_at_a_time_writes_to_a_folder(source, root):
    (root / SET).mkdir(parents=True)
    with _alone_in(root / SET), pytest.raises(BlockingIOError, match="Another download"):
        get(root, source)


def test_a_missing_client_names_the_extra(source, root, monkeypatch):
    for module in ("gcsfs", "aiohttp"):
        monkeypatch.setitem(sys.modules, module, None)
    # Were the check to fail, the test would end here and not on a network.
    monkeypatch.setattr(Location, "of", None)
    for url, module in {"gs://example": "gcsfs", "http://127.0.0.1": "aiohttp"}.items():
        with pytest.raises(ImportError, match=rf"needs {module}.*\[download\]"):
            get(root, url)


def test_it_says_how_much_it_will_fetch_before_it_starts(root, source):
    rd.save(counters(*[40_000] * 4), source / SET, num_shards=2, overwrite=True)
    mebibytes, said = (source / SET / FIRST).stat().st_size / 2**20, []

    def announce(amount):
        said.append((amount, len(list(root.rglob("episodes*")))))

    get(root, source, announce=announce)
    (root / SET / FIRST).unlink()
    get(root, source, announce=announce)
    assert said == [
        (f"To fetch: {2 * mebibytes:.1f} MiB, in 2 shards of 1 set.", 0),
        (f"To fetch: {mebibytes:.1f} MiB, in 1 shard of 1 set.", 1),
    ]
