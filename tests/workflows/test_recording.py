import functools
import shutil
import signal
import subprocess
import sys
import threading
import time

import dm_env
import numpy as np
import pytest
import tensorflow as tf
from dm_env import specs
from scipy import stats

import rwrl_data as rd
from benchmarks.plain_loader import plain_loader
from rwrl_data import rwrl
from rwrl_data.cli.main import main
from tests.support import assert_same

ON = {"enable": True}
TASK = ["--domain", "cartpole", "--task", "swingup"]


def short(challenge=None, domain="cartpole", task="swingup", **options):
    return rd.environment(challenge, domain, task, time_limit=0.1, **options)


def contents(root):
    return {path.name: path.read_bytes() for path in root.rglob("*") if path.is_file()}


class Counting(dm_env.Environment):
    """It adds up its actions, terminates at 5, and reuses its observation's array."""

    def reset(self):
        self.total = np.zeros((), np.uint8)
        return dm_env.restart(({"total": self.total}, "go"))

    def step(self, action):
        self.total += np.uint8(action)
        make = dm_env.termination if self.total >= 5 else dm_env.transition
        return make(float(action), ({"total": self.total}, "on"))

    def observation_spec(self):
        return {"total": specs.Array((), np.uint8)}, specs.StringArray(())

    def action_spec(self):
        return specs.DiscreteArray(3)


def test_a_recording_is_what_the_environment_gave(tmp_path):
    def policy(observation):
        seen.append(observation["velocity"])
        return [len(seen) / 100]

    seen = []
    folder = rd.record(
        short("easy", safety_spec=ON), policy, tmp_path, episodes=3, num_shards=2, difficulty="easy"
    )
    assert folder == tmp_path / "combined_challenge_easy/cartpole/swingup/offline_rl_challenge_easy"
    batch = rd.transitions(rd.load(folder))[:]
    assert_same(batch.observation["velocity"], np.array(seen))
    assert_same(batch.action[:, 0], (np.arange(1, 31) / 100).astype(np.float32))
    assert rd.load(folder).complete.all()
    ours = next(iter(rwrl.dataset(tmp_path, "easy", "cartpole", "swingup", "easy").batch(4))).data
    theirs = next(
        iter(plain_loader(sorted(map(str, folder.glob("episodes*"))), 4, 10, rows=11))
    ).data
    assert tf.nest.map_structure(lambda x: x.shape, ours) == tf.nest.map_structure(
        lambda x: x.shape, theirs
    )


def test_any_dm_env(tmp_path):
    rd.record(Counting(), lambda _: 2, tmp_path / "a", episodes=2)
    episode = rd.load(tmp_path / "a")[1]
    assert_same(episode.observation["0"]["total"], np.array([0, 2, 4, 6], np.uint8))
    assert (episode.ending, list(episode.observation["1"])) == (
        "terminated",
        ["go", "on", "on", "on"],
    )
    episodes = rd.load(
        rd.record(lambda _: Counting(), "random", tmp_path / "b", episodes=20, max_steps=2)
    )
    assert set(episodes.endings) == {"truncated"}
    assert set(rd.transitions(episodes)[:].action) == {0, 1, 2}


def test_workers_and_machines_write_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_policy.py").write_text("import numpy as np\nact = lambda _: np.random.rand(1)")
    common = [*TASK, "--challenge", "easy", "--time-limit", "0.1", "--policy", "my_policy:act"]
    common += ["--episodes", "7", "--num-shards", "3", "--noise", "0.1"]
    assert (
        main(["record", "one", *common]) == main(["record", "two", *common, "--workers", "2"]) == 0
    )
    assert main(["record", "split", *common, "--shard", "1/2"]) == 0
    with pytest.raises(rd.DataError, match="lacks 2 of its 3 shards"):
        rd.load(tmp_path / "split/*/*/*/*")
    assert main(["record", "split", *common, "--shard", "0/2"]) == 0
    assert contents(tmp_path / "one") == contents(tmp_path / "two") == contents(tmp_path / "split")
    assert len(set(rd.load(tmp_path / "one/*/*/*/*").returns())) == 7


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_killed_job_is_finished_and_keeps_its_shards(tmp_path, workers):
    job = [*TASK, "--episodes", "8", "--num-shards", "8"]
    command = [
        sys.executable,
        "-m",
        "rwrl_data",
        "record",
        str(tmp_path / "a"),
        *job,
        "--workers",
        workers,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None and not list(tmp_path.rglob("episodes*")):
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
        process.communicate(timeout=60)  # It returns once no worker holds the pipe.
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("episodes*")}
    assert 0 < len(kept) < 8
    assert (
        main(["record", str(tmp_path / "a"), *job])
        == main(["record", str(tmp_path / "b"), *job])
        == 0
    )
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert all(path.stat().st_mtime_ns == written for path, written in kept.items())


def test_another_jobs_dataset_is_refused(tmp_path):
    rd.record(short(), "random", tmp_path, episodes=2)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="recorded with seed=0"):
        rd.record(short(), "random", tmp_path, episodes=2, seed=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "expert"}, "Valid: random, swingup, MODULE:FUNCTION"),
        ({"policy": "no_such_module:act"}, "Can't import"),
        ({"policy": "math:act"}, "no function 'act'"),
        ({"policy": lambda _: [0, 0]}, r"of the shape \(1,\)"),
        (
            {"policy": functools.partial(print, threading.Lock()), "workers": 2},
            "top level of a module",
        ),
        ({"policy": "swingup", "environment": Counting()}, "is for cartpole"),
        ({"environment": Counting(), "workers": 2}, "pass a function"),
        ({"difficulty": "../up"}, "names one folder"),
    ],
)
def test_a_bad_job_writes_no_shard(tmp_path, options, message):
    with pytest.raises((ValueError, ImportError), match=message):
        rd.record(
            **{
                "environment": short(),
                "policy": "random",
                "path": tmp_path,
                "episodes": 20,
                **options,
            }
        )
    assert not list(tmp_path.rglob("*episodes*"))


@pytest.mark.parametrize("with_manifest", [True, False])
@pytest.mark.parametrize("task", ["cartpole swingup", "humanoid walk", "manipulator bring_ball"])
def test_a_datasets_environment_has_its_specs_and_columns(tmp_path, task, with_manifest):
    folder = rd.record(short("medium", *task.split()), "random", tmp_path, episodes=1)
    if not with_manifest:
        (folder / "rwrl_data.json").unlink()
    spec, env = rd.load(folder).spec, rd.environment_for(folder, seed=5)
    assert env.observation_spec() == spec.observation
    assert specs.Array(env.action_spec().shape, env.action_spec().dtype) == spec.action
    assert spec.observation["dummy-19"].shape == (1,)
    observation = env.reset().observation
    stored = {key: np.stack([x, x]) for key, x in observation.items()}
    episodes = rd.Episodes.from_episodes([rd.Episode(stored, [0], [0], [1])])
    for keys in (None, ["dummy-2", "dummy-10"]):
        flat = rd.environment_for(folder, flat=True, keys=keys, seed=5)
        expected = rd.transitions(episodes, flat=True, keys=keys)[0].observation
        assert_same(flat.observation_spec().validate(flat.reset().observation), expected)


def test_the_environment_comes_from_metadata_or_from_folder_names(tmp_path, real_rwrl):
    assert rd.environment_for(real_rwrl).observation_spec() == rd.load(real_rwrl).spec.observation
    own = {**ON, "constraints": {"always": lambda *_: True}}
    moved = shutil.move(
        rd.record(short(safety_spec=own), "random", tmp_path, episodes=1), tmp_path / "moved"
    )
    with pytest.raises(ValueError, match="Pass safety_spec= again"):
        rd.environment_for(moved)
    with pytest.raises(rd.DataError, match="'observation:constraints'"):
        rd.environment_for(moved, safety_spec=None)
    env = rd.environment_for(moved, safety_spec=own)
    assert [env.step([0]).last() for _ in range(11)][-1]
    (moved / "rwrl_data.json").unlink()
    with pytest.raises(ValueError, match="Pass domain= and task="):
        rd.environment_for(moved)


def test_evaluation_gives_students_interval_and_violations():
    strict = {
        **ON,
        "constraints": {"still": lambda _, x: x["actions"][0] == 0, "fine": lambda *_: True},
    }
    result = rd.evaluate(short(task="balance", safety_spec=strict), "random", episodes=6)
    assert result.interval == pytest.approx(
        stats.t.interval(0.95, 5, result.returns.mean(), stats.sem(result.returns))
    )
    assert result.violations == {"still": 10, "fine": 0}
    assert (rd.evaluate(Counting(), lambda _: 2, episodes=1).mean, result.mean) == (
        6,
        result.returns.mean(),
    )


def test_the_scripted_policy_swings_up(capsys):
    assert (
        main(["evaluate", *TASK, "--policy", "swingup", "--noise", "0.3", "--episodes", "5"]) == 0
    )
    assert float(capsys.readouterr().out.split()[2]) > 800


def test_the_demo_learns(tmp_path, capsys):
    assert main(["demo", "--output", str(tmp_path)]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "policy  " in line]
    scores = {words[0]: float(words[2]) for words in lines}
    assert scores["random"] < 300 and scores["recording"] > 800 and scores["learned"] >= 800
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_an_unnamed_policy_must_reproduce_what_is_there(tmp_path):
    def job(force, **options):
        return rd.record(short(), lambda _: [force], tmp_path, episodes=2, num_shards=2, **options)

    job(0.5, shard=(0, 2))
    with pytest.raises(FileExistsError, match="resume=True"):
        job(-0.5)
    assert set(rd.transitions(rd.load(job(0.5)))[:].action[:, 0]) == {0.5}


def test_any_kind_of_seed_counts_and_a_datasets_environment_can_be_recorded(tmp_path):
    seeds = (0, np.int64(1), np.random.RandomState(1))
    folders = [
        rd.record(short(seed=x), "random", tmp_path / str(n), episodes=1)
        for n, x in enumerate(seeds)
    ]
    assert len({rd.load(folder).returns()[0] for folder in folders}) == 3
    again = rd.record(rd.environment_for(folders[0]), "random", tmp_path / "again", episodes=1)
    assert contents(again) == contents(folders[0])
