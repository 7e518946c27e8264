"""Encoded frames that are read in place from an HTTP server, which also fails in many ways."""

import contextlib
import http.server
import itertools
import os
import pickle
import shutil
import signal
import threading
import urllib.parse
import zlib
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.files import ranges, retries
from rwrl_data.files.frames import video
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.locations import ChangedError, Location
from tests import lerobot_files as files
from tests.lerobot_files import decoded_from_the_start, videos_in
from tests.support import assert_same, http_server, run_python

pytestmark = pytest.mark.filterwarnings("error::rwrl_data.DataWarning")


class Store(http.server.SimpleHTTPRequestHandler):
    """Like an object store. `server.fault(handler)` may name what goes wrong with a request."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        path = Path(self.directory + urllib.parse.unquote(self.path))
        fault = self.server.fault(self)
        if isinstance(fault, int) or not path.is_file():
            return self.send_error(fault or 404)
        self.close_connection = fault in ("reset", "short")
        if fault == "reset":
            return None
        whole = content = path.read_bytes()
        asked = None if fault == "no ranges" else self.headers["Range"]
        self.send_response(206 if asked else 200)
        if asked:
            start, last = map(int, asked.removeprefix("bytes=").split("-"))
            content = whole[start : last + (fault != "less")]
            self.send_header("Content-Range", f"bytes {start}-{last}/{len(whole)}")
        versions = {
            "ETag": f'"{zlib.crc32(whole)}"',
            "Last-Modified": self.date_time_string(path.stat().st_mtime),
        }
        for name in self.server.tells(self):
            self.send_header(name, versions[name])
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.server.requests.append((self.command, path.name, len(content)))
        if self.command == "GET":
            self.wfile.write(content[: -1 if fault == "short" else None])
        return None

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "READING_PAUSES", [0.001] * 3)
    monkeypatch.setattr(retries, "OPENING_PAUSES", [0.001] * 3)
    with http_server(tmp_path, Store) as server:
        server.socket.listen(256)
        server.fault, server.tells = lambda _: None, lambda _: ["ETag", "Last-Modified"]
        server.dataset = f"{server.url}/set/meta/info.json"
        yield server


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return files.write(tmp_path_factory.mktemp("lerobot") / "set", lengths=(20, 14, 25, 9))


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "set")


def chunks(episodes):
    return rd.chunks(episodes, 3, extras=["index"])


def pixels(batch):
    return batch.observation["images"]["top"]


def true_frames(folder):
    return np.concatenate([decoded_from_the_start(x) for x in videos_in(folder)])


def fetched(server, suffix=""):
    """The size of each reply to a GET."""
    return [n for method, name, n in server.requests if method == "GET" and name.endswith(suffix)]


def replace_by_one_of_the_same_size(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, (0, path.stat().st_mtime + 5))


LOADERS = {
    "batches": lambda path: rd.batches(chunks(rd.load(path)), 5, seed=3),
    "no threads": lambda path: rd.batches(chunks(rd.load(path)), 5, threads=0),
    "stream": lambda path: rd.stream(path, 5, view=chunks, seed=3),
    "mix": lambda path: rd.mix([chunks(rd.load(path)), rd.stream(path, 2, view=chunks)], [2, 1], 6),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_batches_and_states_are_those_of_local_files(make, server, folder):
    truth = true_frames(folder)
    with make(folder) as local, make(server.dataset) as remote, make(server.dataset) as resumed:
        for _ in range(15):
            assert_same(batch := next(remote), next(local))
            assert_same(pixels(batch), truth[batch.extras["index"]])
        assert remote.get_state() == local.get_state()
        resumed.set_state(local.get_state())
        assert_same(next(resumed), next(local))


@pytest.mark.parametrize(
    "container", [{}, {"movflags": "faststart"}, {"movflags": "frag_keyframe"}]
)
@pytest.mark.parametrize("codec", files.CODECS)
def test_each_codec_and_layout(codec, container, server, tmp_path):
    files.write_video(path := tmp_path / "a.mp4", files.frames_of(0, 30), codec, **container)
    local, local_times = video.index_video(Location.of(path).pinned())
    remote, times = video.index_video(Location.of(f"{server.url}/a.mp4").pinned())
    assert_same([remote.packets.tolist(), times], [local.packets.tolist(), local_times])
    frames, truth = Frames(remote, remote.addresses(0, 30)), decoded_from_the_start(path)
    for steps in ([29], [17, 3], [8, 9, 16], list(range(30))):
        assert_same(frames.decoded(steps), truth[steps])


def test_key_frames_that_the_probe_misses_are_still_checked(server, tmp_path, monkeypatch):
    monkeypatch.setattr(video, "_has_idr_keys", lambda *_: True)
    files.write_video(path := tmp_path / "a.mp4", files.frames_of(0, 30), "h264, no second key")
    remote, _ = video.index_video(Location.of(f"{server.url}/a.mp4").pinned())
    assert len(set(remote.packets["key"])) > 1
    frames, truth = Frames(remote, remote.addresses(0, 30)), decoded_from_the_start(path)
    for step in (29, 17, 8, 0):
        assert_same(frames.decoded([step]), truth[[step]])


@pytest.mark.parametrize("container", [{}, {"movflags": "faststart"}])
@pytest.mark.parametrize("codec", ["av1", "h264", "h264, B-frames"])
def test_indexing_fetches_little_more_than_the_header(codec, container, server, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(60, 128, 192, 3), dtype=np.uint8)
    files.write_video(path := tmp_path / "a.mp4", noise, codec, **container)
    video.index_video(Location.of(f"{server.url}/a.mp4").pinned())
    assert sum(fetched(server)) < 150_000 < path.stat().st_size / 3 and len(fetched(server)) <= 6


def test_a_frame_costs_one_request_for_just_its_packets(server, folder):
    view = chunks(rd.load(server.dataset))
    server.requests.clear()
    view[[5, 40]]
    local = [video.index_video(Location.of(x).pinned())[0].packets for x in videos_in(folder)]
    own = [x["size"][x["key"][n] : n + 1].sum() for x, n in zip(local, (5, 40 - 34), strict=True)]
    assert sorted(fetched(server)) == sorted(own) and len(server.requests) == 2


def meeting(count, applies):
    """A fault that holds requests back until `count` are there at once; and whether they were."""
    arrived, met = itertools.count(1), threading.Event()

    def fault(request):
        if applies(request):
            if next(arrived) == count and not gave_up:
                met.set()
            if not gave_up and not met.wait(10):
                gave_up.append(True)

    gave_up = []
    return fault, met


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("suffix", [".mp4", ".parquet"])
def test_opening_asks_for_many_files_at_once(method, suffix, server, tmp_path):
    folder = files.write(tmp_path / "set", "v2.1", lengths=[2] * 7)
    server.fault, met = meeting(
        6, lambda x: x.command == method and x.path.endswith(suffix) and "000000" not in x.path
    )
    assert_same(pixels(chunks(rd.load(server.dataset))[:]), true_frames(folder))
    assert met.is_set()


def test_a_loader_fetches_for_more_batches_than_it_decodes(server, folder):
    view = chunks(rd.load(server.dataset)).subset([0, 8, 16, 24] * 64)  # 4 requests a chunk.
    with rd.batches(view, 64, threads=1, shuffle=False) as loader:
        next(loader)
        server.fault, met = meeting(16, lambda _: True)
        for _ in range(6):
            next(loader)
    assert met.is_set()


@pytest.mark.parametrize("fault", [500, 503, 429, "reset", "short", "less", "silence"])
def test_failed_requests_are_tried_again(fault, server, folder, monkeypatch):
    seen, over = set(), threading.Event()

    def first_try_fails(request):
        key = request.command, request.path, request.headers["Range"]
        if key in seen or (fault == "silence" and not request.path.endswith("000.mp4")):
            return None
        seen.add(key)
        if fault != "silence":
            return fault
        return over.wait(20) and "reset" if request.headers["Range"] else None

    if fault == "silence":
        monkeypatch.setattr(ranges, "_SILENT_SECONDS", 0.3)
    server.fault = first_try_fails
    try:
        batch = chunks(rd.load(server.dataset))[::7]
    finally:
        over.set()
    assert_same(pixels(batch), true_frames(folder)[::7])


@pytest.mark.parametrize(("fault", "cause"), [(503, "503"), ("reset", ""), ("less", "bytes")])
def test_an_outage_is_an_error_and_the_loader_goes_on_after_it(fault, cause, server, folder):
    with LOADERS["batches"](server.dataset) as remote, LOADERS["batches"](folder) as local:
        server.fault = lambda _: fault
        with pytest.raises(ConnectionError, match=rf"file-00.\.mp4 can't .* 4 tries: .*{cause}"):
            next(remote)
        server.fault = lambda _: None
        assert_same(next(remote), next(local))


def test_an_outage_is_not_skipped_as_damage(server, folder):
    server.fault = lambda x: (x.command == "GET" and x.path.endswith("001.mp4") and 500) or None
    with pytest.raises(ConnectionError, match=r"001\.mp4"):
        rd.load(server.dataset, skip_damaged=True)


def test_a_damaged_video_is_skipped_as_a_local_one_is(server, folder):
    (path := videos_in(folder)[1]).write_bytes(path.read_bytes()[:900])
    with pytest.raises(rd.DataError, match=r"episode 2.*001\.mp4.*cut short"):
        rd.load(server.dataset)
    with pytest.warns(rd.DataWarning, match="Skipped 2"):
        assert rd.load(server.dataset, skip_damaged=True).lengths.tolist() == [20, 14]


@pytest.mark.parametrize(
    "tells",
    [
        lambda _: ["ETag"],
        lambda _: ["Last-Modified"],
        lambda request: ["ETag"] if request.command == "HEAD" else [],
    ],
    ids=["ETag", "date", "only when asked"],
)
@pytest.mark.parametrize(
    "change", [replace_by_one_of_the_same_size, os.remove, lambda x: os.truncate(x, 3000)]
)
def test_a_changed_video_is_an_error(tells, change, server, folder):
    server.tells = tells
    view = chunks(rd.load(server.dataset))
    view[:]
    change(videos_in(folder)[1])
    with pytest.raises(ChangedError, match=r"episode 2.*step 0: .*001\.mp4 has changed"):
        view[[0, 34]]
    view[0]


def test_a_server_without_versions_gets_a_warning(server, folder):
    server.tells = lambda _: []
    with pytest.warns(rd.DataWarning, match="neither an ETag nor a date"):
        assert_same(pixels(chunks(rd.load(server.dataset))[:]), true_frames(folder))


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [("no ranges", ConnectionError, "ignores range requests"), (403, PermissionError, "403")],
)
def test_what_no_second_try_would_mend(fault, kind, message, server, folder):
    view, asked = chunks(rd.load(server.dataset)), []
    server.fault = lambda request: asked.append(request) or fault
    with pytest.raises(kind, match=rf"000\.mp4 .*{message}"):
        view[5]
    assert len(asked) == 1


def test_a_cache_holds_the_index_and_leaves_the_frames_remote(server, folder, tmp_path):
    rd.load(server.dataset, cache=tmp_path / "cache")
    view = chunks(rd.load(server.dataset, cache=tmp_path / "cache"))
    server.requests.clear()
    assert_same(pixels(view[[5, 40]]), true_frames(folder)[[5, 40]])
    assert len(server.requests) == len(fetched(server, ".mp4")) == 2
    replace_by_one_of_the_same_size(videos_in(folder)[1])
    with pytest.raises(ChangedError, match=r"001\.mp4 has changed"):
        view[40]


def test_after_a_fork_and_a_pickle(server, folder):
    view = chunks(rd.load(server.dataset))
    assert_same(pickle.loads(pickle.dumps(view))[:], view[:])
    code = """
import os, sys, rwrl_data as rd
loader = rd.batches(rd.chunks(rd.load(sys.argv[1]), 2), 64, threads=2)
next(loader)
child = os.fork()
total = sum(int(next(loader).observation["images"]["top"].sum()) for _ in range(12))
if child:
    os.wait()
print(total, flush=True)
if not child:
    os._exit(0)
"""
    of_child, of_parent = run_python(code, server.dataset).split()
    assert of_child == of_parent != "0"


@pytest.mark.parametrize("name", ["batches", "no threads", "stream"])
def test_ctrl_c_while_the_server_is_silent(name, server, folder):
    over, first, gave_up = threading.Event(), itertools.count(), []

    def silence(_):
        if not next(first):
            os.kill(os.getpid(), signal.SIGINT)
        if not over.wait(60):
            gave_up.append(True)

    before = set(threading.enumerate())
    with LOADERS[name](server.dataset) as remote, LOADERS[name](folder) as local:
        server.fault = silence
        with contextlib.ExitStack() as stack:
            stack.callback(over.set)
            handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # `&` ignores it.
            stack.callback(signal.signal, signal.SIGINT, handler)
            with pytest.raises(KeyboardInterrupt):
                next(remote)
            remote.close()
            assert not gave_up
            for thread in set(threading.enumerate()) - before:
                if thread.name == "rwrl_data":
                    thread.join(10)
                    assert not thread.is_alive()
        assert_same(next(remote), next(local))


def noisy_episodes():
    rng = np.random.default_rng(0)
    for _ in range(4):
        made = rng.integers(256, size=(9, 32, 32, 3), dtype=np.uint8)
        frames = Frames.of_pictures(list(map(files.picture, made)), (32, 32, 3), made.dtype)
        yield made, rd.Episode({"image": frames}, np.ones((8, 1)), np.zeros(8), np.ones(8))


@pytest.mark.parametrize(("format", "entry"), [("rlds", "dataset_info.json"), (None, "*-of-*")])
def test_pictures_in_records(format, entry, server, tmp_path):
    made, episodes = zip(*noisy_episodes(), strict=True)
    rd.save(episodes, folder := tmp_path / "set/1.0.0", format=format)
    url = f"{server.url}/set/1.0.0/{next(folder.glob(entry)).name}"
    [shard] = folder.glob("*-of-*")
    remote = rd.load(url, images="encoded")
    assert remote.nbytes < 5000
    server.requests.clear()
    assert_same(
        rd.chunks(remote, 1)[[1, 11]].observation["image"], np.stack([made[0][1], made[1][3]])
    )
    assert len(server.requests) == 2 and sum(fetched(server)) < 7000

    server.requests.clear()
    rd.load(url, images="decoded")
    for_records = set(fetched(server))
    server.requests.clear()
    assert len(rd.load(url, images="decoded", image_size=(8, 8))) == 4
    assert set(fetched(server)) <= for_records  # The frames in a record aren't fetched again.
    rd.save(remote, tmp_path / "copy")
    assert_same([x.observation["image"] for x in rd.load(tmp_path / "copy")], list(made))

    replace_by_one_of_the_same_size(shard)
    with pytest.raises(ChangedError):
        rd.chunks(remote, 1)[1]


@pytest.mark.parametrize(
    ("options", "is_in_place"),
    [({}, True), ({"chunks": (1, 64, 96, 3)}, True), ({"compression": "gzip"}, False)],
)
def test_aloha(options, is_in_place, server, tmp_path):
    made = files.frames_of(0, 12)
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["action"] = file["observations/qpos"] = np.ones((12, 2))
        file.create_dataset("observations/images/top", data=made, **options)
    remote = rd.load(f"{server.url}/episode_0.hdf5")
    server.requests.clear()
    assert_same(pixels(rd.chunks(remote, 1)[[7, 2]]), made[[7, 2]])
    assert fetched(server) == [made[0].nbytes] * 2 * is_in_place


@pytest.fixture
def memory(tmp_path):
    """A file system whose replies tell no version."""
    yield (filesystem := fsspec.filesystem("memory")), (root := f"/{tmp_path.name}")
    filesystem.rm(root, recursive=True)


def test_any_other_file_system(memory, folder):
    filesystem, root = memory
    filesystem.put(str(folder), root, recursive=True)
    view = chunks(rd.load(f"memory://{root}"))
    assert_same(pixels(view[::3]), true_frames(folder)[::3])
    replace_by_one_of_the_same_size(path := videos_in(folder)[0])
    filesystem.pipe_file(f"{root}/{path.relative_to(folder)}", path.read_bytes())
    with pytest.raises(ChangedError, match=r"000\.mp4"):
        view[::3]


def test_zarr(memory, tmp_path):
    import zarr

    (filesystem, root), made = memory, files.frames_of(0, 12)
    group = zarr.open_group(str(tmp_path / "set.zarr"), mode="w")
    group["data/action"], group["meta/episode_ends"] = np.ones((12, 2)), np.array([5, 12])
    camera = group["data"].zeros(name="img", shape=made.shape, chunks=(1, 64, 96, 3), dtype="u1")
    camera[:] = made
    filesystem.put(str(tmp_path / "set.zarr"), f"{root}/set.zarr", recursive=True)
    remote = rd.load(f"memory://{root}/set.zarr")
    view = rd.chunks(remote, 1)
    assert remote.nbytes < made[0].nbytes
    assert_same(view[:].observation["img"], made)
    filesystem.rm_file(filesystem.find(f"{root}/set.zarr/data/img")[3])
    with pytest.raises(ChangedError):
        view[:]
