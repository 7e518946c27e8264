"""Training from, and saving to, a real S3 server on loopback: SeaweedFS, from .venv-s3."""

import concurrent.futures
import contextlib
import json
import os
import secrets
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import s3fs
import torch
import zarr

import rwrl_data as rd
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.locations import ChangedError
from rwrl_data.formats.rwrl import writing
from tests import lerobot_files as files
from tests.formats.test_passes import Inline
from tests.support import assert_same, assert_same_episodes, counter

WEED = Path(__file__).resolve().parents[3] / ".venv-s3/bin/weed"
SERVICES = ("master", "volume", "filer", "s3")
START_SECONDS = 120


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [x.getsockname()[1] for x in held]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """The `storage_options` of a server with the bucket 'data'."""
    if not WEED.exists():
        pytest.skip(f"{WEED} is missing; `make test-interop` installs it")
    home, key, secret = tmp_path_factory.mktemp("s3"), secrets.token_hex(8), secrets.token_hex(16)
    user = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}]}
    (home / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    names = [f"{service}.{port}" for service in SERVICES for port in ("port", "port.grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [WEED, "server", "-dir=.", "-s3", "-s3.config=s3.json", "-master.telemetry=false"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"]
    command += ["-s3.port.iceberg=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += ["-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=32"]
    command += ["-volume.minFreeSpace=0", *(f"-{name}={port}" for name, port in ports.items())]
    options = {"key": key, "secret": secret, "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}"}
    with pytest.MonkeyPatch.context() as patch, open(home / "log", "wb") as log:
        for name in [x for x in os.environ if x.startswith("AWS_")]:
            patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, os.devnull)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("no_proxy", "127.0.0.1")
        own = {"HOME": str(home), "AWS_EC2_METADATA_DISABLED": "true"}
        with subprocess.Popen(command, cwd=home, env=own, stdout=log, stderr=log) as server:
            try:
                deadline = time.monotonic() + START_SECONDS
                while not is_listening(ports["s3.port"]):
                    is_starting = server.poll() is None and time.monotonic() < deadline
                    assert is_starting, (home / "log").read_text()[-2000:]
                    time.sleep(0.1)
                s3fs.S3FileSystem(**options).mkdir("data")
                yield options
            finally:
                server.kill()
                for service in SERVICES:  # No option moves these.
                    name = f"seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock"
                    Path("/tmp", name).unlink(missing_ok=True)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def bucket(options):
    """Another client than the library's, as that of whoever fills the bucket."""
    return s3fs.S3FileSystem(**options, use_listings_cache=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return files.write(tmp_path_factory.mktemp("lerobot") / "set", lengths=(20, 14, 25, 9))


@pytest.fixture
def url(request):
    return f"s3://data/{request.node.name}"


def chunks(episodes):
    return rd.chunks(episodes, 3, extras=["index"])


def assert_true_frames(batches, folder):
    truth = np.concatenate([files.decoded_from_the_start(x) for x in files.videos_in(folder)])
    indices = [np.asarray(batch.extras["index"]) for batch in batches]
    for batch, own in zip(batches, indices, strict=True):
        assert_same(np.asarray(batch.observation["images"]["top"]), truth[own])
    assert sorted(np.concatenate(indices)) == list(range(len(truth)))


def test_video_gives_the_batches_of_local_files(options, bucket, folder, url, tmp_path):
    bucket.put(str(folder), url, recursive=True)
    local = list(rd.batches(chunks(rd.load(folder)), 8, epochs=1))
    assert_true_frames(local, folder)
    for cache in (None, tmp_path, tmp_path):
        view = chunks(rd.load(url, storage_options=options, cache=cache))
        assert_same(list(rd.batches(view, 8, epochs=1)), local)
    streamed = rd.stream(url, 8, view=chunks, epochs=1, storage_options=options)
    assert_true_frames(list(streamed), folder)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_workers_of_a_dataloader(options, bucket, folder, url):
    bucket.put(str(folder), url, recursive=True)
    view = chunks(rd.load(url, storage_options=options))
    before = view[:8]
    loader = rd.batches(view, 8, epochs=1).to_torch()
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    assert_true_frames(list(torch.utils.data.DataLoader(loader, None, **workers)), folder)
    assert_same(view[:8], before)


def test_an_object_that_is_replaced_or_removed(options, bucket, folder, url):
    bucket.put(str(folder), url, recursive=True)
    view = chunks(rd.load(url, storage_options=options))
    first, second = (f"{url}/{x.relative_to(folder)}" for x in files.videos_in(folder))
    bucket.pipe_file(first, bucket.cat_file(first).replace(b"Lavf", b"lavf"))  # Of the same size.
    with pytest.raises(ChangedError, match=r"step 3: .*file-000\.mp4 has changed"):
        view[3]
    assert_true_frames([chunks(rd.load(url, storage_options=options))[:]], folder)
    bucket.rm_file(second)
    with pytest.raises(ChangedError, match=r"file-001\.mp4 has changed"):
        view[40]


def test_a_wrong_secret(options, bucket, folder, url):
    bucket.put(str(folder), url, recursive=True)
    with pytest.raises(PermissionError):
        rd.load(url, storage_options=options | {"secret": "wrong"})


def test_pictures_in_shards(options, url):
    made = files.frames_of(0, 9)
    frames = Frames.of_pictures(list(map(files.picture, made)), made.shape[1:], made.dtype)
    episode = rd.Episode({"image": frames}, np.ones((8, 1)), np.zeros(8), np.ones(8))
    rd.save([episode] * 3, url, storage_options=options)
    remote = rd.load(url, storage_options=options)
    assert remote.nbytes < 2000
    assert_same(rd.chunks(remote, 1)[[1, 11, 23]].observation["image"], made[[1, 3, 7]])


def test_zarr(options, bucket, url, tmp_path):
    made, group = files.frames_of(0, 6), zarr.open_group(str(tmp_path), mode="w")
    group["data/action"], group["meta/episode_ends"] = np.ones((6, 2)), np.array([2, 6])
    group["data"].zeros(name="img", shape=made.shape, chunks=(1, 64, 96, 3), dtype="u1")[:] = made
    bucket.put(str(tmp_path), f"{url}.zarr", recursive=True)
    remote = rd.load(f"{url}.zarr", storage_options=options)
    assert remote.nbytes < made[0].nbytes
    assert_same(rd.chunks(remote, 1)[:].observation["img"], made)
    chunks = bucket.find(f"{url}.zarr/data/img/c")
    bucket.cp_file(chunks[0], chunks[3])
    with pytest.raises(ChangedError, match="step 1"):
        rd.chunks(remote, 1)[:]


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Six shards, which saving cuts into several parts."""
    monkeypatch.setattr(writing, "SHARD_BYTES", 2000)
    rd.save([counter(number, 40) for number in range(12)], tmp_path / "source", num_shards=6)
    return rd.open_dataset(tmp_path / "source")


def stored(bucket, url):
    return {x.rpartition("/")[2]: bucket.cat_file(x) for x in bucket.find(url)}


def test_saving_on_workers_and_overwriting(options, bucket, source, url, tmp_path):
    rd.save(source, url, workers=2, storage_options=options)
    assert len(shards := stored(bucket, url)) > 2
    rd.save(source, tmp_path / "copy")
    assert shards == {x.name: x.read_bytes() for x in (tmp_path / "copy").iterdir()}
    with pytest.raises(FileExistsError):
        rd.save(source[:4], url, storage_options=options)
    assert stored(bucket, url) == shards
    rd.save(source[:4], url, workers=Inline(), overwrite=True, storage_options=options)
    assert_same_episodes(rd.load(url, storage_options=options), rd.load(source[:4]))
    rd.save(source[:4], tmp_path / "fewer")
    assert stored(bucket, url).keys() == set(os.listdir(tmp_path / "fewer"))


def test_saving_goes_on_after_a_failure(options, bucket, source, url):
    rd.save(source, f"{url}/whole", workers=(whole := Inline()), storage_options=options)
    with pytest.raises(concurrent.futures.BrokenExecutor):
        rd.save(source, f"{url}/copy", workers=Inline(most=2), storage_options=options)
    with pytest.raises((FileNotFoundError, rd.DataError)):
        rd.load(f"{url}/copy", storage_options=options)
    rd.save(source, f"{url}/copy", workers=(rest := Inline()), storage_options=options)
    assert rest.tasks == whole.tasks - 2
    assert stored(bucket, f"{url}/copy") == stored(bucket, f"{url}/whole")
