"""`keys`, `images` and `image_size`, on every format that can hold a camera."""

import json
import os
import pickle

import h5py
import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.files.frames import frames as frames_module
from rwrl_data.files.frames.frames import Frames
from tests import lerobot_files, robot_files, sources
from tests.lerobot_files import frames_of, picture
from tests.support import assert_same, assert_same_episodes, from_tf, join

pytestmark = pytest.mark.filterwarnings("error::rwrl_data.DataWarning")
LENGTHS = (5, 2, 9)
FRAME_BYTES = 64 * 96 * 3


def episodes():
    return [
        rd.Episode(
            {"pixels": frames_of(e, n + 1), "state": np.float32(np.arange(n + 1) + 100 * e)},
            np.ones((n, 1), "f"),
            np.arange(n) + 100 * e,
            np.ones(n),
        )
        for e, n in enumerate(LENGTHS)
    ]


def as_jpeg():
    def frames(_, x):
        return Frames.of_pictures([picture(y, "JPEG") for y in x], x.shape[1:], x.dtype)

    return sources.heap(sources.with_frames(episodes(), frames))


def by_save(make=episodes, **options):
    return lambda path: rd.save(make(), path, **options)


def robomimic(**storage):
    def write(path):
        with h5py.File(path, "w", userblock_size=512) as file:
            for number, x in enumerate(episodes()):
                demo = file.create_group(f"data/demo_{number}")
                for key, rows in x.observation.items():
                    own = storage if key == "pixels" else {}
                    demo.create_dataset(f"obs/{key}", data=rows[:-1], **own)
                    demo.create_dataset(f"next_obs/{key}", data=rows[1:], **own)
                demo["actions"], demo["rewards"], demo["dones"] = x.action, x.reward, x.reward * 0

    return write


def flat(has_next):
    def write(path):
        arrays = rd.Episodes.from_episodes(episodes()).to_arrays()
        with h5py.File(path, "w") as file:
            for key in ("pixels", "state"):
                for field in ["observation", "next_observation"][: 1 + has_next]:
                    file[f"{field}s/{key}"] = arrays[field][key]
            file["actions"], file["rewards"] = arrays["action"], arrays["reward"]
            file["terminals"], file["timeouts"] = arrays["absorbing"], arrays["last"]

    return write


def npz(path):
    path.mkdir()
    for number, x in enumerate(episodes()):
        rows = {"action": np.r_[[[0]], x.action], "reward": np.r_[0, x.reward]}
        np.savez(path / f"{number}.npz", **x.observation, **rows, discount=np.ones(len(x) + 1))


def lerobot(path):
    def columns(number, length):
        return {
            "observation.state": np.arange(length),
            "action": np.arange(length),
            "reward": np.arange(length) + 100 * number,
        }

    lerobot_files.write(path, lengths=LENGTHS, columns=columns, cameras=["observation.pixels"])


def steps_of(episode, prefix=""):
    observed = {prefix + key: rows[:-1] for key, rows in episode.observation.items()}
    return {**observed, "action": episode.action}


def aloha(path):
    robot_files.aloha(
        path, [steps_of(x, "observations/") | {"observations/qpos": x.reward} for x in episodes()]
    )


def maniskill(path):
    observed = [{f"obs/{k}": rows for k, rows in x.observation.items()} for x in episodes()]
    arrays = [{**own, "actions": x.action} for own, x in zip(observed, episodes(), strict=True)]
    robot_files.maniskill(path, arrays)


def zarr(path):
    arrays = join([steps_of(x) for x in episodes()])
    robot_files.zarr_store(path, arrays, np.cumsum(LENGTHS), chunk_rows=1)


# By the path's name: its writer, and whether its frames can stay in the files.
WRITERS = {
    "shards": (by_save(), False),
    "shards of JPEG": (by_save(as_jpeg), True),
    "gzipped shards of JPEG": (by_save(as_jpeg, compress=True), False),
    "rlds": (by_save(format="rlds"), True),
    "rlds of JPEG": (by_save(as_jpeg, format="rlds"), True),
    "minari-v0": (by_save(format="minari"), True),
    "robomimic.hdf5": (robomimic(), True),
    "chunked.hdf5": (robomimic(chunks=(1, 64, 96, 3)), True),
    "compressed.hdf5": (robomimic(compression="gzip"), True),
    "flat.hdf5": (flat(has_next=False), True),
    "flat with next.hdf5": (flat(has_next=True), True),
    "npz": (npz, False),
    "lerobot": (lerobot, True),
    "aloha": (aloha, True),
    "maniskill.h5": (maniskill, True),
    "folder.zarr": (zarr, True),
    "file.zarr.zip": (zarr, True),
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    WRITERS[request.param][0](tmp_path / request.param)
    return tmp_path / request.param


@pytest.fixture
def decoded_frames(monkeypatch):
    """Grows by an item for each frame that is decoded."""
    decode, steps = frames_module._decode_run, []
    monkeypatch.setattr(frames_module, "_decode_run", lambda x: steps.extend(x[0]) or decode(x))
    return steps


def samples(episodes):
    return rd.windows(episodes, 3, pad=True, frame_stack=2)[:]


def test_encoded_and_decoded_are_the_same(path, tmp_path):
    truth = rd.load(path, images="decoded")
    assert not truth.layout.encoded
    for cache in (None, tmp_path / "cache", tmp_path / "cache"):
        dataset = rd.open_dataset(path, images="encoded", cache=cache)
        loaded = pickle.loads(pickle.dumps(rd.load(dataset)))
        assert dataset.spec == truth.spec
        assert_same_episodes([*dataset, *dataset[[2, 0]]], [*truth, truth[2], truth[0]])
        assert_same(samples(loaded), samples(truth))
    if WRITERS[path.name][1]:
        assert loaded.nbytes < 2000
        assert sum(x.stat().st_size for x in cache.rglob("*")) < 15_000
    streamed = join(list(rd.stream(path, 4, images="encoded", shuffle=False, epochs=1)))
    assert_same(streamed, rd.transitions(truth)[:])
    assert rd.validate(path, images="encoded") == []


@pytest.mark.parametrize("fit", ["stretch", "pad"])
def test_image_size_is_resize(path, fit, tmp_path):
    def resized(x):
        return {**x, "pixels": rd.resize(x["pixels"], (20, 20), fit=fit)}

    truth = rd.load(path).replace(observation=resized)
    if path.name == "lerobot":  # FFmpeg scales video.
        exact, truth = truth, rd.load(path, image_size=(20, 20), image_fit=fit)
        found, wanted = (samples(x).observation["pixels"] for x in (truth, exact))
        assert np.mean((np.float32(found) - wanted) ** 2) < 255**2 / 10**5
    for images, size in ("decoded", (20, 20)), ("encoded", {"pixels": [20, 20]}):
        for cache in (None, tmp_path / "cache"):
            options = {"images": images, "image_size": size, "image_fit": fit, "cache": cache}
            assert_same_episodes(rd.load(path, **options), truth)


def test_a_jpeg_cache(path, tmp_path):
    options = {"image_size": (32, 48), "cache": tmp_path / "cache"}
    found, truth = (samples(rd.load(path, images=x, **options)) for x in ("jpeg", "decoded"))
    error = np.float32(found.observation.pop("pixels")) - truth.observation.pop("pixels")
    assert 0 < np.mean(error**2) < 255**2 / 10**3.3
    assert_same(found[:4], truth[:4])


def test_keys(path, decoded_frames):
    truth = rd.load(path).replace(observation=lambda x: {"state": x["state"]})
    decoded_frames.clear()
    assert_same_episodes(rd.load(path, keys="state"), truth)
    assert not decoded_frames and list(rd.open_dataset(path, keys=["pixels"]).spec.observation) == [
        "pixels"
    ]
    with pytest.raises(ValueError, match="Did you mean 'pixels'"):
        rd.load(path, keys=["state", "pixel"])


def test_pixels_that_cant_fit_are_refused_before_reading(path, monkeypatch, tmp_path):
    monkeypatch.setenv("RWRL_DATA_MAX_PIXEL_BYTES", str(5 * FRAME_BYTES))
    with pytest.raises(
        MemoryError, match=r'The images of .* GB.*images="encoded".*cache=.*image_size=.*keys='
    ):
        rd.load(path, images="decoded")
    assert len(rd.load(path, images="decoded", image_size=(8, 8))) == 3


@pytest.mark.parametrize(
    "name", [name for name, (_, is_in_place) in WRITERS.items() if is_in_place]
)
def test_the_limit_on_an_episode_counts_only_decoded_frames(name, tmp_path, monkeypatch):
    WRITERS[name][0](path := tmp_path / name)
    monkeypatch.setenv(
        "RWRL_DATA_MAX_RECORD_BYTES", str(9 * FRAME_BYTES - 1 + FRAME_BYTES * ("minari" in name))
    )
    assert len(rd.chunks(rd.load(path, images="encoded"), 2)[:].mask) == sum(LENGTHS)
    with pytest.raises(rd.DataError, match="RWRL_DATA_MAX_RECORD_BYTES"):
        rd.load(path, images="decoded")


def test_a_pattern_of_hdf5_and_npz(tmp_path):
    flat(has_next=False)(tmp_path / "b.hdf5")
    with h5py.File(tmp_path / "b.hdf5") as file:
        keys = (
            "observations/pixels",
            "observations/state",
            "actions",
            "rewards",
            "terminals",
            "timeouts",
        )
        np.savez(tmp_path / "a.npz", **{key: file[key][()] for key in keys})
    assert_same(*(samples(rd.load(tmp_path / "*", images=x)) for x in ("encoded", "decoded")))


def test_what_needs_no_pixels_decodes_none(tmp_path, decoded_frames):
    rd.save(as_jpeg(), tmp_path / "set", format="rlds")
    loaded = rd.load(tmp_path / "set", images="encoded")
    changed = (loaded[[2, 0]] + loaded.split(0.5)[0]).relabel(
        reward=lambda x: x.next_observation["state"]
    )
    changed = rd.Normalizer.fit(changed, keys="state")(changed.replace(action=np.negative))
    changed = changed.replace(observation=lambda x: {"camera": x["pixels"], "state": x["state"]})
    changed = pickle.loads(pickle.dumps(changed))
    assert changed.moments(keys="state").mean["observation"]["state"] == pytest.approx(0, abs=1e-5)
    rd.batches(rd.chunks(changed, 4, keys="state"), 2).get_state()
    rd.save(changed, tmp_path / "copy")
    assert not decoded_frames
    assert_same(changed[0].observation["camera"], loaded[2].observation["pixels"])
    brightness = loaded.relabel(reward=lambda x: (x.observation["pixels"] / 2).mean((1, 2, 3)))
    assert brightness[1].reward[1] == pytest.approx(loaded[1].observation["pixels"][1].mean() / 2)


def test_two_observations_and_sixteen_actions_read_two_images(decoded_frames):
    view = rd.chunks(as_jpeg(), 16, history=2)
    assert view[[3, 12]].action.shape == (2, 16, 1) and len(decoded_frames) == 4
    view[[3, 4, 3]]
    assert len(decoded_frames) == 4 + 3


@pytest.mark.parametrize("format", ["shards", "rlds"])
def test_saving_keeps_the_bytes(format, tmp_path):
    rd.save(as_jpeg(), tmp_path / "first", format="rlds")
    rd.save(rd.open_dataset(tmp_path / "first", images="encoded"), tmp_path / "copy", format=format)
    content = b"".join(x.read_bytes() for x in tmp_path.glob("copy/*.tfrecord*"))
    assert all(picture(y, "JPEG") in content for x in episodes() for y in x.observation["pixels"])
    assert_same_episodes(rd.load(tmp_path / "copy"), as_jpeg())


def test_only_shards_with_pictures_have_the_new_version(tmp_path):
    lerobot(tmp_path / "video")
    rd.save(as_jpeg(), tmp_path / "jpeg")
    rd.save(rd.load(tmp_path / "jpeg", images="decoded"), tmp_path / "decoded")
    rd.save(rd.load(tmp_path / "jpeg", image_size=(4, 4)), tmp_path / "resized")
    rd.save(rd.load(tmp_path / "video"), tmp_path / "of video")
    versions = {
        x.parent.name: json.loads(x.read_text())["version"]
        for x in tmp_path.glob("*/rwrl_data.json")
    }
    assert versions == {"jpeg": 3, "decoded": 1, "resized": 1, "of video": 1}


def test_a_frame_that_is_damaged_after_indexing(tmp_path):
    rd.save(as_jpeg(), tmp_path / "set", format="rlds")
    loaded, [shard] = rd.load(tmp_path / "set", images="encoded"), tmp_path.glob("set/*.tfrecord*")
    before, content = shard.stat(), bytearray(shard.read_bytes())
    content[content.index(picture(frames_of(2, 5)[4], "JPEG")) + 900] ^= 1
    shard.write_bytes(content)
    with pytest.raises(rd.DataError, match=f"{shard}.*episode 2.*step 4: .*has changed"):
        rd.chunks(loaded, 1)[11]
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))  # As a disk's fault would be.
    with pytest.raises(rd.DataError, match=f"{shard}.*episode 2.*step 4: .*damaged"):
        next(rd.batches(rd.chunks(loaded, 1), 16))


def test_validate_decodes_every_frame(tmp_path):
    def frames(number, x):
        contents = [picture(y, "JPEG") for y in x]
        contents[2] = contents[2][: 800 if number == 1 else None]
        return Frames.of_pictures(contents, x.shape[1:], x.dtype)

    rd.save(sources.heap(sources.with_frames(episodes(), frames)), tmp_path)
    [fault] = rd.validate(tmp_path)
    assert "episode 1, 'observation:pixels', step 2" in fault
    with pytest.warns(rd.DataWarning, match="Skipped 1"):
        assert len(rd.open_dataset(tmp_path, images="decoded", skip_damaged=True)) == 2


@pytest.mark.parametrize("memory", ["2GB", "1kB"])
def test_tf_dataset_writes_no_decoded_copy(memory, tmp_path, monkeypatch):
    lerobot(tmp_path / "set")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    for options in ({"frame_stack": 2, "n_step": 2}, {"flat": True, "history": 2}):
        found = rd.tf_dataset(
            tmp_path / "set", 4, memory=memory, shuffle=False, epochs=1, **options
        )
        assert_same(from_tf(found), rd.transitions(rd.load(tmp_path / "set"), **options)[:], 1e-6)
    assert sum(x.stat().st_size for x in scratch.rglob("*") if x.is_file()) < FRAME_BYTES


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": "jpeg"}, "needs cache="),
        ({"images": "png"}, "Valid: decoded, encoded, jpeg"),
        ({"image_size": 224}, r"must be \(height, width\)"),
        ({"image_size": {"state": (2, 2)}}, "'state', which is no image"),
        ({"image_size": {"pixel": (2, 2)}}, "Did you mean 'pixels'"),
        ({"image_size": (2, 2), "keys": "state"}, "there is none"),
        ({"image_fit": "crop"}, "Valid: stretch, pad"),
    ],
)
def test_bad_options(options, message, tmp_path):
    rd.save(episodes(), tmp_path)
    with pytest.raises(ValueError, match=message):
        rd.load(tmp_path, **options)


def test_resizing_labels_is_warned_of(tmp_path):
    rd.save(as_jpeg().replace(observation=lambda x: {"segmentation": x["pixels"]}), tmp_path)
    with pytest.raises(rd.DataWarning, match="blends"):
        rd.load(tmp_path, image_size=(8, 8))
    assert len(rd.load(tmp_path, image_size={"segmentation": (8, 8)})) == 3
