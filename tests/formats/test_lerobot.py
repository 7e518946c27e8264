"""LeRobot: real files, files that it wrote, wrong metadata, and damage."""

import json
import os
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from tests import lerobot_files as files
from tests.lerobot_files import TOP, decoded_from_the_start, videos_in
from tests.support import (
    RangeHandler,
    assert_same,
    assert_same_episodes,
    http_server,
    join,
    run_python,
)

pytestmark = pytest.mark.filterwarnings("error::rwrl_data.DataWarning")
VERSIONS = ["v2.0", "v2.1", "v3.0"]
CLIP = f"videos/{TOP}"


def frames(episodes, camera="top"):
    return rd.chunks(episodes, 1)[:].observation["images"][camera]


def true_frames(folder, camera=TOP):
    return np.concatenate([decoded_from_the_start(x) for x in videos_in(folder, camera)])


def assert_equals_lerobots_batch(folder):
    theirs = dict(np.load(folder / "batch.npz"))
    extras = ["task", "timestamp", "index", "return_to_go"]
    view = rd.chunks(rd.load(folder), 5, before=1, history=2, extras=extras, gamma=0)
    order = np.random.default_rng(0).permutation(len(view))
    ours = join([view[order[at : at + 3]] for at in range(0, len(view), 3)])
    theirs = {key: x[order] for key, x in theirs.items()}
    for camera, pixels in ours.observation["images"].items():
        wanted = np.moveaxis(theirs[f"observation.images.{camera}"], -3, -1)
        assert_same(
            pixels, wanted if wanted.dtype == np.uint8 else np.uint8((wanted * 255).round())
        )
    assert sorted(ours.observation["images"]) == ["top", "wrist"]
    for name in ("state", "grid"):
        assert_same(ours.observation[name], theirs[f"observation.{name}"])
    assert_same([ours.action, ours.mask], [theirs["action"], ~theirs["action_is_pad"]])
    assert_same(ours.extras["return_to_go"], theirs["next.reward"])
    for name in ("task", "timestamp", "index"):
        assert ours.extras[name].tolist() == theirs[name].tolist()


@pytest.mark.parametrize("codec", ["libsvtav1", "images"])
def test_batches_equal_lerobots_own(codec):
    assert_equals_lerobots_batch(Path(__file__).parent / "written_by_owners/lerobot" / codec)


def test_a_real_arm(real_data):
    folder = real_data / "lerobot/cr5"
    episodes = rd.load(folder)
    assert episodes.lengths.tolist() == [197, 215, 275] and episodes.nbytes < 100_000
    assert set(episodes.endings) == {"truncated"} and episodes.metadata["lerobot"]["fps"] == 10
    truth, seen = true_frames(folder), []
    for batch in rd.batches(rd.chunks(episodes, 50, extras=["index", "task"]), 16, epochs=1):
        assert np.array_equal(batch.observation["images"]["top"], truth[batch.extras["index"]])
        assert set(batch.extras["task"]) == {"put the banana on the plate"}
        seen += batch.extras["index"].tolist()
    assert sorted(seen) == list(range(687))
    last = pyarrow.parquet.read_table(folder / "data/chunk-000/episode_000002.parquet")["action"][
        -1
    ]
    assert rd.chunks(episodes, 1, keys="state")[-1].action.tolist() == [last.as_py()]


def test_a_real_simulation_with_few_key_frames(real_data):
    folder = real_data / "lerobot/gr00t"
    with pytest.warns(rd.DataWarning) as caught:
        episodes = rd.load(folder, split="train")
    said = " ".join(str(x.message) for x in caught)
    assert re.search(
        "names 100 episodes.*egoview' is declared, but has no files.*slow.*cache=", said
    )
    assert episodes.lengths.tolist() == [416, 470] and episodes.returns().tolist() == [1, 1]
    assert set(episodes.endings) == {"truncated"}
    truth, view = true_frames(folder, "observation.images.ego_view"), rd.chunks(episodes, 1)
    for indices in np.array_split(np.random.default_rng(0).permutation(886), 30):
        assert np.array_equal(view[indices].observation["images"]["ego_view"], truth[indices])
    assert len(rd.load(folder, keys="state")) == 2  # Without a warning.


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("codec", ["av1", "PNG"])
def test_each_version(version, codec, tmp_path):
    folder = files.write(tmp_path / "set", version, codec=codec)
    episodes = rd.load(folder)
    made = np.concatenate([files.frames_of(n, x) for n, x in enumerate((7, 4, 9))])
    assert_same(frames(episodes), made if codec == "PNG" else true_frames(folder))
    assert episodes[1].action[:, 0].tolist() == [100.5, 101.5, 102.5, 103.5]
    assert set(episodes[1].extras["task"]) == {"task 1"} and not episodes[1].has_final_observation
    assert episodes.info[2] == {"episode_index": 2, "tasks": ["task 0"]}
    assert rd.validate(folder) == [] and len(rd.open_dataset(folder / "meta/info.json")) == 3
    for images in ("decoded", "encoded"):
        assert_same_episodes(rd.load(folder, images=images, cache=tmp_path / "cache"), episodes)


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_over_http_and_then_from_the_cache(version, tmp_path):
    folder = files.write(tmp_path / "set", version)
    with http_server(tmp_path) as server:
        url = f"{server.url}/set/meta/info.json"
        assert_same(frames(rd.load(url)), true_frames(folder))
        cached = rd.load(url, cache=tmp_path / "cache")
        assert_same(frames(cached), true_frames(folder))


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [(401, PermissionError, "401"), (403, FileNotFoundError, "lists no folders")],
)
def test_a_refusal_is_named_and_the_password_is_not(tmp_path, status, error, cause):
    class Refusing(RangeHandler):
        def do_GET(self):
            self.send_error(status)

        do_HEAD = do_GET

    with http_server(tmp_path, Refusing) as server, pytest.raises(error, match=cause) as caught:
        rd.load(f"{server.url}/set".replace("://", "://bob:secret@"))
    assert "secret" not in str(caught.value)


def test_names(tmp_path):
    def columns(_, length):
        names = "state", "actions", "observation.x", "observation.x.y", "reward", "is_terminal"
        own = dict(zip(names, [np.arange(length, dtype=float)] * 5, strict=False))
        return own | {
            "is_terminal": np.arange(length) == length - 1,
            "notes": [[{"a": 1}]] * length,
        }

    with pytest.warns(rd.DataWarning, match="'notes' is left out"):
        episodes = rd.load(files.write(tmp_path, columns=columns, codec="PNG", cameras=["wrist"]))
    assert sorted(episodes.spec.observation) == ["state", "wrist", "x", "x.y"]
    assert set(episodes.endings) == {"terminated"} and episodes.returns().tolist() == [21, 6, 36]


def test_next_done_terminates_only_if_it_is_named_so(tmp_path):
    def columns(number, length):
        own = files.columns_of(number, length)
        return {
            "observation.state": own["action"],
            "action.arm": own["action"],
            "next.done": np.arange(length) > length - 3,
        }

    folder = files.write(tmp_path, columns=columns, cameras=())
    assert set(rd.load(folder).endings) == {"truncated"} and "arm" in rd.load(folder).spec.action
    assert set(rd.load(folder, rename={"next.done": "is_terminal"}).endings) == {"terminated"}


def test_splits_and_other_field_names(tmp_path):
    folder = files.write(tmp_path, "v2.1")
    changes = {
        "splits": {"train": "0:2", "val": "2:3"},
        "data_path": "data/chunk-{chunk_index:03d}/episode_{file_index:06d}.parquet",
    }
    files.edit_info(folder, lambda info: info.update(changes))
    assert [len(rd.load(folder, split=x)) for x in (None, "train", "val")] == [3, 2, 1]
    with pytest.raises(ValueError, match="Valid: train, val"):
        rd.load(folder, split="test")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codebase_version": "v1.6"}, "version v1.6"),
        ({"storage_format": "lance"}, "Lance"),
        ({"data_path": "../{file_index}.parquet"}, "leads out of"),
        ({"data_path": "{shard}.parquet"}, "the field 'shard'"),
        (
            {"features": {TOP: {"dtype": "video", "info": {"video.is_depth_map": True}}}},
            "depth video.*keys=",
        ),
        ({"fps": None}, "info.json"),
    ],
)
def test_what_is_refused_by_name(changes, message, tmp_path):
    files.edit_info(files.write(tmp_path), lambda info: info.update(changes))
    with pytest.raises(rd.DataError, match=message):
        rd.load(tmp_path)


@pytest.mark.parametrize("changes", [{"dataset_from_index": 0}, {"data/file_index": 0}])
def test_the_column_of_episodes_decides_the_rows(changes, tmp_path):
    truth = list(rd.load(folder := files.write(tmp_path)))
    files.edit_episode(folder, 2, changes)
    with pytest.warns(rd.DataWarning, match="The column decides"):
        assert_same_episodes(rd.load(folder), truth)


@pytest.mark.parametrize(
    ("number", "changes"),
    [
        (2, {f"{CLIP}/file_index": 0}),
        (2, {f"{CLIP}/file_index": 2}),
        (1, {f"{CLIP}/file_index": 1}),
        (1, {f"{CLIP}/from_timestamp": 0.6, f"{CLIP}/to_timestamp": 1.0}),
        (1, {f"{CLIP}/from_timestamp": 0.8, f"{CLIP}/to_timestamp": 1.2}),
        (0, {"length": 6}),
    ],
)
def test_a_doubt_about_a_rows_frame_is_refused(number, changes, tmp_path):
    truth = list(rd.load(folder := files.write(tmp_path, lengths=(7, 4, 7, 3, 5))))
    files.edit_episode(folder, number, changes)
    with warnings.catch_warnings(), pytest.raises(rd.DataError, match=r"episode \d.*step \d"):
        warnings.simplefilter("ignore")
        rd.load(folder)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sound = rd.load(folder, skip_damaged=True)
    assert_same_episodes(sound, [truth[x["episode_index"]] for x in sound.info])


def test_a_video_of_another_rate_with_one_frame_a_row(tmp_path):
    truth = list(rd.load(folder := files.write(tmp_path)))
    files.edit_info(folder, lambda info: info.update(fps=30))
    with pytest.warns(rd.DataWarning, match="paired in order"):
        assert_same_episodes(rd.load(folder), truth)


def test_a_frame_that_was_lost_within_a_shared_video(tmp_path):
    video = videos_in(files.write(tmp_path))[0]
    files.write_video(video, files.frames_of(0, 11), lost=3)
    with pytest.raises(rd.DataError, match=r"episode 0.*as if frames were lost"):
        rd.load(tmp_path)


def swap_rows(folder):
    first, second = (folder / f"data/chunk-000/episode_00000{n}.parquet" for n in (0, 1))
    first.write_bytes(second.read_bytes())


@pytest.mark.parametrize(
    ("version", "spoil", "message"),
    [
        ("v3.0", lambda x: shutil.copy(*videos_in(x)), "Check that it is the right file"),
        ("v2.1", swap_rows, "none was swapped"),
        ("v2.1", lambda x: os.remove(x / "meta/tasks.jsonl"), "no extra 'task'"),
        ("v2.1", lambda x: files.edit_info(x, lambda y: y.update(total_episodes=9)), "states 9"),
    ],
)
def test_what_may_be_another_or_an_incomplete_file_warns(version, spoil, message, tmp_path):
    spoil(files.write(tmp_path, version, lengths=(4, 4, 4)))
    with pytest.warns(rd.DataWarning, match=message):
        rd.load(tmp_path)


def test_more_frames_than_rows(tmp_path):
    video = videos_in(folder := files.write(tmp_path, "v2.1"))[1]
    files.write_video(video, files.frames_of(1, 5))
    with pytest.warns(rd.DataWarning, match="5 frames for the episode's 4 rows"):
        assert_same(frames(rd.load(folder)[1:2]), decoded_from_the_start(video)[:4])
    files.write_video(video, files.frames_of(1, 8), rate=20)
    with pytest.raises(rd.DataError, match="unclear which frame"):
        rd.load(folder)


@pytest.mark.parametrize(
    ("edit", "message"), [(list.reverse, "mixed up"), (lambda x: x.pop(0), "unclear which")]
)
def test_rows_that_were_moved_or_removed(edit, message, tmp_path):
    files.edit_rows(files.write(tmp_path, "v2.1") / "data/chunk-000/episode_000001.parquet", edit)
    with warnings.catch_warnings(), pytest.raises(rd.DataError, match=f"episode 1.*{message}"):
        warnings.simplefilter("ignore")
        rd.load(tmp_path)


def cut_short(video):
    files.write_video(video, files.frames_of(2, 9), movflags="faststart")
    video.write_bytes(video.read_bytes()[:-20])


DAMAGE = {
    "missing": (os.remove, 0),
    "empty": (lambda x: x.write_bytes(b""), 0),
    "a pointer": (lambda x: x.write_text("version https://git-lfs.github.com/spec/v1"), 0),
    "without its header": (lambda x: x.write_bytes(x.read_bytes()[:900]), 0),
    "cut short": (cut_short, 8),
    "too few frames": (lambda x: files.write_video(x, files.frames_of(2, 6)), 6),
}


@pytest.mark.parametrize("version", VERSIONS[1:])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_faulty_video(version, damage, tmp_path):
    video = videos_in(folder := files.write(tmp_path, version))[-1]
    spoil, step = DAMAGE[damage]
    spoil(video)
    place = rf"episode 2: {re.escape(str(video))}.* step {step}"
    with pytest.raises(rd.DataError, match=place):
        rd.load(folder)
    assert next(iter(rd.tf_dataset(folder, 2, keys="state"))).data.reward.shape == [2]
    [fault] = rd.validate(folder)
    assert re.search(place, fault) and len(rd.load(folder, keys="state")) == 3
    with pytest.warns(rd.DataWarning, match="Skipped 1"):
        assert len(rd.load(folder, skip_damaged=True)) == 2


def test_missing_files_by_choice(tmp_path):
    folder = files.write(tmp_path, "v2.1", cameras=(TOP, "observation.images.wrist"))
    os.remove(folder / "data/chunk-000/episode_000000.parquet")
    with pytest.raises(rd.DataError, match=r"episode_000000.parquet is missing.*allow_missing"):
        rd.load(folder)
    shutil.rmtree(videos_in(folder)[0].parent)
    dataset = rd.open_dataset(folder, allow_missing=True, keys=["images:wrist"])
    assert rd.load(dataset).lengths.tolist() == [4, 9]
    assert list(next(rd.stream(folder, 2, allow_missing=True, keys="state")).observation) == [
        "state"
    ]
    with pytest.warns(rd.DataWarning, match="top' is declared, but has no files"):
        assert list(rd.load(folder, allow_missing=True).spec.observation["images"]) == ["wrist"]


def test_inspect_shows_each_camera(real_data, capsys):
    assert main(["inspect", str(real_data / "lerobot/cr5")]) == 0
    assert "images:top: av1, 7.64 MB stored, 633.14 MB decoded" in capsys.readouterr().out
    assert main(["inspect", str(real_data / "rlds/bridge"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cameras"]["image"]["codec"] == "png"


def test_the_report_and_conversion_work_on_video(tmp_path):
    folder = files.write(tmp_path / "set")
    assert main(["report", str(folder), "--output", str(tmp_path / "page.html")]) == 0
    assert main(["convert", str(folder), str(tmp_path / "copy"), "--image-size", "8", "12"]) == 0
    assert_same(frames(rd.load(tmp_path / "copy")), frames(rd.load(folder, image_size=(8, 12))))


def test_many_videos_with_few_open_files_and_after_a_fork(tmp_path):
    files.write(tmp_path / "one", "v2.1", lengths=[4], codec="av1")
    shutil.copytree(tmp_path / "one", folder := tmp_path / "set")
    for first in [*folder.rglob("episode_000000.*")]:
        for number in range(1, 300):
            os.link(first, first.with_stem(f"episode_{number:06d}"))
    lines = (json.dumps({"episode_index": number, "length": 4}) for number in range(300))
    (folder / "meta/episodes.jsonl").write_text("\n".join(lines))
    code = """
import os, resource, sys, numpy as np, rwrl_data as rd
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
loader = rd.batches(rd.chunks(rd.load(sys.argv[1]), 2), 600, threads=2)
next(loader)
child = os.fork()
total = sum(int(next(loader).observation["images"]["top"].sum()) for _ in range(3))
if child:
    os.wait()
print(total, flush=True)
"""
    of_child, of_parent = run_python(code, folder).split()
    assert of_child == of_parent != "0"
