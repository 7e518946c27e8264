"""Input past a limit is refused, quickly and by name."""

import gzip
import json
import os
import zipfile

import h5py
import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from rwrl_data.files.tfrecord.example import decode_example, encode_example
from rwrl_data.files.tfrecord.records import write_record
from tests.formats.array_files import store
from tests.support import counters, header, run_python

BYTES, DEPTH, FEATURES, SHARDS, EXPANSION = (
    f"RWRL_DATA_MAX_{name}" for name in ("RECORD_BYTES", "DEPTH", "FEATURES", "SHARDS", "EXPANSION")
)
SHARD = "episodes.tfrecord-00000-of-00001"

CAPPED = """
import json, resource, sys, time, rwrl_data as rd
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**28, held + 2**28))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for path in sys.argv[1:]:
    start = time.process_time()
    try:
        rd.load(path)
    except rd.DataError as error:
        print(json.dumps([str(error), time.process_time() - start]))
"""


def test_hostile_files_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    cases = {}

    def file(expected, name, content):
        rd.save(counters(3), folder := tmp_path / str(len(cases)))
        (folder / name).write_bytes(content)
        cases[folder] = expected
        return folder

    def record(expected, content):
        with (file(expected, SHARD, b"") / SHARD).open("wb") as shard:
            write_record(shard, content)

    def manifest(expected, **changes):
        file(expected, "rwrl_data.json", json.dumps(sound | changes).encode())

    def leaves(**changes):
        return [*sound["leaves"], {**sound["leaves"][0], "path": ["extras", "y"], **changes}]

    rd.save(counters(3), tmp_path / "sound")
    sound = json.loads((tmp_path / "sound/rwrl_data.json").read_text())
    file(BYTES, SHARD, gzip.compress(header(2**30)) + gzip.compress(bytes(2**20)) * 2**10)
    record(FEATURES, b"\x0a\x80\x80\x80\x10" + b"\x0a\x00" * 2**24)
    record(FEATURES, b"\x0a\x02\x0a\x00" * 2**21)
    record(FEATURES, encode_example({str(n): [] for n in range(10_001)}))
    record(DEPTH, encode_example({"observation" + ":a" * 10**5: []}))
    file(DEPTH, "rwrl_data.json", b"[" * 10**6)
    os.truncate(file(BYTES, "rwrl_data.json", b"") / "rwrl_data.json", 2**30)  # It is sparse.
    manifest(DEPTH, metadata={"a": json.loads("[" * 200 + "]" * 200)})
    manifest(DEPTH, leaves=leaves(path=["extras"] + ["a"] * 10**5))
    manifest(FEATURES, leaves=sound["leaves"] * 3_000)
    manifest(BYTES, leaves=leaves(shape=[2**30]))
    manifest("no record can hold", leaves=leaves(shape=[0, 10**18]))
    manifest("100 dimensions", leaves=leaves(shape=[1] * 100))
    manifest("'extras:y' is missing", leaves=leaves(shape=[10**8], per_observation=False))
    manifest("impossible", episodes=None, episodes_per_shard=[10**18])
    manifest("cut short", episodes=None, episodes_per_shard=[10**9])
    manifest("impossible", episodes=sound["episodes"] | {"length": [10**18]})
    manifest("expects 1,000,000,001", episodes=sound["episodes"] | {"length": [10**9]})
    (lone := tmp_path / "episodes.tfrecord-00000-of-999999999").touch()
    cases |= {lone: SHARDS, tmp_path: "lacks 10,000 or more"}

    lines = run_python(CAPPED, *cases).splitlines()
    for (path, expected), line in zip(cases.items(), lines, strict=True):
        message, seconds = json.loads(line)
        assert str(path) in message and expected in message and len(message) < 600
        assert seconds < 2


def nested(depth):
    return np.zeros(1001, np.float32) if depth == 0 else {"a": nested(depth - 1)}


@pytest.mark.parametrize(
    ("variable", "low", "enough"),
    [(BYTES, 20_000, 21_000), (DEPTH, 8, 9), (FEATURES, 4, 5), (SHARDS, 1, 2)],
)
def test_a_variable_reaches_every_reader_and_writer(
    tmp_path, monkeypatch, capsys, variable, low, enough
):
    episodes = [rd.Episode(nested(8), *np.ones((3, 1000), np.float32))] * 2
    monkeypatch.setenv(variable, str(enough))
    rd.save(episodes, data := tmp_path / "data", num_shards=2)
    assert len(rd.load(data)) == 2
    monkeypatch.setenv(variable, str(low))
    for refused in (
        lambda: rd.load(data),
        lambda: rd.load(data, skip_damaged=True),
        lambda: next(rd.stream(data, 4)),
        lambda: rd.save(episodes, tmp_path / "new", num_shards=2),
    ):
        with pytest.raises(rd.DataError, match=f"the limit is {low:,}.*{variable}"):
            refused()
    assert os.listdir(tmp_path) == ["data"]
    assert main(["inspect", str(data)]) == 1
    assert variable in capsys.readouterr().err


def test_deep_metadata_is_saved_only_within_the_limit(tmp_path, monkeypatch):
    episodes = counters(3)
    episodes.metadata["deep"] = json.loads("[" * 120 + "]" * 120)
    with pytest.raises(rd.DataError, match=f"Can't save.*{DEPTH}"):
        rd.save(episodes, tmp_path / "data")
    monkeypatch.setenv(DEPTH, "122")
    rd.save(episodes, tmp_path / "data")
    assert rd.load(tmp_path / "data").metadata == episodes.metadata


def test_a_large_record_may_have_just_as_many_features_as_the_limit(monkeypatch):
    record = encode_example({name: np.zeros(2**17, np.float32) for name in "abc"})
    monkeypatch.setenv(FEATURES, "3")
    assert list(decode_example(record)) == ["a", "b", "c"]
    for damaged in (record[:-1], record + b"\x80", record + b"\x0f"):
        with pytest.raises(rd.DataError, match=r"not a tf\.train\.Example"):
            decode_example(damaged)
    monkeypatch.setenv(FEATURES, "2")
    with pytest.raises(rd.DataError, match=FEATURES):
        decode_example(record)


def test_a_variable_that_is_no_number_is_named(tmp_path, monkeypatch):
    rd.save(counters(3), tmp_path / "data")
    monkeypatch.setenv(BYTES, "2GB")
    with pytest.raises(ValueError, match=f"^{BYTES} must be a whole number above 0, not '2GB'"):
        rd.load(tmp_path / "data")


def test_hostile_arrays_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    cases, sound = {}, {key: np.zeros(6) for key in ("actions", "rewards", "terminals")}
    other = store(tmp_path / "other.h5", {"group/x": np.zeros(6)})

    def hdf5(expected, arrays=sound):
        cases[path := store(tmp_path / f"{len(cases)}.hdf5", arrays)] = expected
        return h5py.File(path, "a")

    def npz(expected, shape, chunks=(), method=zipfile.ZIP_DEFLATED):
        cases[path := tmp_path / f"{len(cases)}.npz"] = expected
        with zipfile.ZipFile(store(path, sound), "a", method, compresslevel=1) as archive:
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            with archive.open("observations.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, header)
                member.writelines(chunks)

    with hdf5(EXPANSION, {}) as file:
        for key in ("observations", *sound):
            file.create_dataset(key, (10**11,), "f4", chunks=(1024,))
    with hdf5(EXPANSION, sound | {"observations": np.zeros(6)}) as file:
        file.create_dataset("metadata/weights", (10**11,), "f4", chunks=(1024,))
    with hdf5(EXPANSION, {}) as file:
        for key in ("obs/x", "actions"):
            file.create_dataset(f"data/demo_0/{key}", (10**11,), "f4", chunks=(1024,))
    with hdf5(BYTES) as file:
        chunked = {"maxshape": (None,), "chunks": (2**31,), "compression": "gzip"}
        file.create_dataset("observations", (6,), "u1", **chunked)
    with hdf5("another file", sound | {"observations": np.zeros(6)}) as file:
        file["timeouts"] = h5py.ExternalLink(other, "group/x")
    with hdf5("another file") as file:
        virtual = h5py.VirtualLayout((6,), "f8")
        virtual[:] = h5py.VirtualSource(other, "group/x", (6,))
        file.create_virtual_dataset("observations", virtual)
    with hdf5("too many links", {"data/demo_0/actions": np.zeros(6)}) as file:
        file["outside"] = h5py.ExternalLink(other, "group")
        file["data/demo_0/obs"] = h5py.SoftLink("/outside/x")
    with hdf5(DEPTH) as file:
        file["circle/again"] = file.create_group("circle")
    with hdf5(FEATURES) as file:
        file["circle/left"] = file["circle/right"] = file.create_group("circle")
    npz("size of observations.npy", (10**11,))
    npz(BYTES, (6, 2**28), [bytes(2**24)] * 96)
    npz("compressed in a way", (6,), [bytes(6)], zipfile.ZIP_BZIP2)

    lines = run_python(CAPPED, *cases).splitlines()
    for (path, expected), line in zip(cases.items(), lines, strict=True):
        message, seconds = json.loads(line)
        assert str(path) in message and expected in message and len(message) < 600
        assert seconds < 2


@pytest.mark.parametrize("name", ["a.hdf5", "a.npz"])
@pytest.mark.parametrize("has_next", [False, True])
def test_an_episode_of_flat_arrays_is_within_the_limit(tmp_path, monkeypatch, name, has_next):
    keys = ["observations", "actions", "rewards", "terminals", "timeouts"]
    keys += ["next_observations"] if has_next else []
    path = store(tmp_path / name, dict.fromkeys(keys, np.zeros(1000, np.float32)))
    monkeypatch.setattr("rwrl_data.formats.arrays.flat._CACHED_BYTES", 100)
    monkeypatch.setenv(BYTES, "15999")
    with pytest.raises(rd.DataError, match=f"{name}: the episode from row 0 .*{BYTES}"):
        rd.load(path, skip_damaged=True)
    assert len(rd.load(path, time_limit=500)) == 2
    monkeypatch.setenv(BYTES, "16000")
    assert len(rd.load(path)) == 1


def test_a_file_of_one_episode_is_within_the_limit(tmp_path, monkeypatch):
    store(
        tmp_path / "a.npz", dict.fromkeys(["image", "action", "reward", "discount"], np.zeros(99))
    )
    monkeypatch.setenv(BYTES, "3000")
    with pytest.raises(rd.DataError, match=rf"a\.npz has 3,168 bytes.*{BYTES}"):
        rd.load(tmp_path, skip_damaged=True)
