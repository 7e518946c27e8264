import dataclasses
import json
import threading

import av
import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import rwrl_data as rd
from rwrl_data.cli.main import main
from tests.support import assert_same, assert_same_episodes, from_tf, run_python


def cartpole(challenge="easy", **options):
    safety = {"enable": True, "safety_coeff": 0.05}
    options = {"time_limit": 0.3, "safety_spec": safety, **options}
    return rd.environment(challenge, "cartpole", "swingup", **options)


def lean(observation):
    """For one observation or a batch."""
    return np.tanh(observation["velocity"][..., :1] + 0.5)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return rd.record(cartpole(), "swingup", tmp_path_factory.mktemp("data"), episodes=4)


def test_the_result_depends_neither_on_workers_nor_on_batches():
    env, results = cartpole(seed=1, time_limit=1), []
    for ways in ({"workers": 1}, {"workers": 3}, {"num_envs": 4}, {"workers": 2, "num_envs": 2}):
        result = rd.evaluate(env, lambda x: lean(x), episodes=7, noise=0.1, **ways)
        results.append((result.returns, result.episode_violations))
        assert_same(results[-1], results[0])
    assert len(set(result.returns)) == 7
    assert result.violations == {name: x.mean() for name, x in result.episode_violations.items()}
    assert max(result.violations.values()) > 0
    other = rd.evaluate(cartpole(seed=2, time_limit=1), lean, episodes=1, noise=0.1, workers=1)
    assert other.returns[0] != result.returns[0]


SCRIPT = """
import os, sys, threading, time
import rwrl_data as rd
lock = {lock}
def policy(observation):
    with lock or open(os.devnull), open(sys.argv[1], "a") as file:
        print(os.getpid(), file=file)
    # The first two calls may be probes. Wait until another process plays too.
    while has_played(os.getpid()) and sum(map(has_played, set(open(sys.argv[1])))) < 2:
        time.sleep(0.05)
    return [0.5]
def has_played(process):
    return list(map(int, open(sys.argv[1]))).count(int(process)) > 2
if {guard}:
    env = rd.environment("easy", "cartpole", "swingup", time_limit=0.2)
    ours, theirs = (rd.evaluate(env, policy, episodes=3, workers=n).returns for n in (2, 1))
    print((ours == theirs).all())
"""


@pytest.mark.parametrize(
    "lock, guard", [(None, True), ("threading.Lock()", "__name__=='__main__'")]
)
def test_a_scripts_own_function_reaches_a_worker(tmp_path, lock, guard):
    (tmp_path / "script.py").write_text(SCRIPT.format(lock=lock, guard=guard))
    code = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    assert run_python(code, tmp_path / "script.py", tmp_path / "pids") == "True"


def test_batches_keep_their_size_while_episodes_end():
    sizes = set()

    def policy(observations):
        sizes.add(observations.shape)
        return (observations[:, 2] > 0).astype(int)

    together = rd.evaluate(gym.make("CartPole-v1"), policy, episodes=5, num_envs=3)
    alone = rd.evaluate(gym.make("CartPole-v1"), lambda x: int(x[2] > 0), episodes=5, workers=1)
    assert sizes == {(3, 4)} and len(set(alone.returns)) > 2
    assert_same(together.returns, alone.returns)
    with pytest.raises(ValueError, match=r"shape \(3, 1\), not \(1,\)"):
        rd.evaluate(cartpole(), lambda _: [0.0], num_envs=3)


def test_gymnasium_environments_are_scored_as_by_their_own_loop():
    env, returns = gym.make("Pendulum-v1", max_episode_steps=20), []
    for seed in (5, None):
        env.reset(seed=seed)
        returns.append(sum(env.step(np.float32([1]))[1] for _ in range(20)))
    assert rd.evaluate(env, lambda _: [1], episodes=2, seed=5).returns.tolist() == returns
    with pytest.raises(TypeError, match="num_envs="):
        rd.evaluate(gym.make_vec("Pendulum-v1", 2), "random")


def test_ours_scores_the_same_through_gymnasium():
    direct = rd.evaluate(cartpole(), lean, episodes=2, workers=1)
    wrapped = rd.evaluate(rd.to_gymnasium(cartpole()), lean, episodes=2, workers=1)
    assert_same((direct.returns, direct.violations), (wrapped.returns, wrapped.violations))


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_gymnasium_environments_are_recorded_with_their_endings(tmp_path, name):
    def recorded(folder, **options):
        env = gym.make(name, max_episode_steps=15)
        return rd.load(rd.record(env, "random", folder, episodes=12, num_shards=2, **options))

    episodes = recorded(tmp_path / "one")
    assert episodes.metadata["recording"]["environment"] == name
    assert (episodes.endings[episodes.lengths < 15] == "terminated").all()
    assert ("truncated" in episodes.endings) or name != "CartPole-v1"
    for part in (1, 0):
        folder = rd.record(
            gym.make(name, max_episode_steps=15),
            "random",
            tmp_path / "two",
            episodes=12,
            num_shards=2,
            shard=(part, 2),
        )
    assert_same_episodes(rd.load(folder), episodes)


def test_what_copies_lose_is_said(tmp_path):
    drifting = cartpole(None, perturb_spec={"enable": True, "scheduler": "drift_pos"})
    with pytest.warns(UserWarning, match="schedule anew"):
        rd.evaluate(drifting, lean, episodes=1, workers=1)
    with pytest.warns(UserWarning, match="no log"):
        rd.evaluate(cartpole(log_output=tmp_path / "log.npz"), lean, episodes=1, num_envs=1)


def test_the_score_is_a_share_of_the_datasets_mean(recorded, capsys):
    mean = rd.load(recorded).returns().mean()
    result = rd.evaluate(rd.environment_for(recorded), lean, episodes=2)
    assert result.share_of_dataset == pytest.approx(result.mean / mean)
    assert "% of the dataset's mean return" in str(result)
    assert rd.evaluate(cartpole(), lean, episodes=1, dataset=recorded).dataset_mean == mean
    assert rd.evaluate(cartpole(), lean, episodes=1, dataset=-5).share_of_dataset is None
    assert rd.evaluate(rd.environment_for(recorded), lean, max_steps=2).dataset_mean is None
    assert main(["evaluate", "--dataset", str(recorded), "--num-envs", "5", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["dataset_mean"] == mean
    assert len(printed["episode_violations"]["slider_pos_constraint"]) == 10


def test_videos_run_in_real_time_and_change_no_score(tmp_path):
    plain = rd.evaluate(cartpole(seed=0), lean, episodes=2)
    for name in ("a.gif", "b/c.mp4"):
        filmed = rd.evaluate(cartpole(seed=0), lean, episodes=2, video=tmp_path / name)
        assert_same(filmed.returns, plain.returns)
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.n_frames, gif.info["duration"], gif.size) == (8, 40, (320, 240))
    with av.open(str(tmp_path / "b/c.mp4")) as mp4:
        assert [frame.time for frame in mp4.decode(video=0)] == pytest.approx(np.arange(8) / 25)
    with pytest.raises(ValueError, match=r"\.gif or an \.mp4"):
        rd.evaluate(cartpole(), lean, video=tmp_path / "a.avi")
    with pytest.raises(ValueError, match="render_mode='rgb_array'"):
        rd.evaluate(gym.make("CartPole-v1"), "random", video=tmp_path / "d.gif")


def test_a_recording_keeps_each_episodes_perturbation(tmp_path):
    made = []

    def make(seed):
        made.append(cartpole(seed=seed))
        return made[-1]

    def policy(_):
        return [0.0], {"pole": made[-1].physics.named.model.geom_size["pole_1", 1] * 2}

    episodes = rd.load(rd.record(make, policy, tmp_path, episodes=4, num_shards=2))
    lengths = [info["perturbation"]["pole_length"] for info in episodes.info]
    assert len(set(lengths)) == 4
    assert lengths == pytest.approx([episode.extras["pole"][0] for episode in episodes])


def test_tensorflow_reads_a_recording_with_infos(recorded):
    import tensorflow as tf

    episodes = rd.load(recorded)
    assert all(0.9 <= info["perturbation"]["pole_length"] <= 1.1 for info in episodes.info)
    records = tf.data.TFRecordDataset(list(map(str, recorded.glob("episodes*"))))
    parsed = tf.io.parse_example(
        next(iter(records.batch(4))), {"reward": tf.io.FixedLenFeature([31], tf.float32)}
    )
    assert_same(parsed["reward"].numpy()[:, 1:], np.stack([x.reward for x in episodes]))
    streamed = from_tf(rd.tf_dataset(recorded, 50, shuffle=False, epochs=1))
    assert_same(streamed.reward, rd.transitions(episodes)[:].reward)


def with_extras(observation):
    action = lean(observation)
    return action, {"log_prob": np.float32(2) * action[0], "head": {"mode": 3}}


def test_a_policys_extras_are_recorded_and_the_job_can_be_finished(tmp_path):
    for part in (0, 1):
        folder = rd.record(
            cartpole(), with_extras, tmp_path, episodes=4, num_shards=2, shard=(part, 2)
        )
    batch = rd.transitions(rd.load(folder), extras=["log_prob", "head"])[:]
    assert_same(batch.extras["log_prob"], 2 * batch.action[:, 0])
    assert (batch.extras["head"]["mode"] == 3).all() and not rd.validate(folder)
    assert len(rd.evaluate(cartpole(), with_extras, episodes=1).returns) == 1


@pytest.mark.parametrize("steps, message", [(5, "same keys at every step"), (30, "episode to")])
def test_extras_that_come_and_go_are_refused(tmp_path, steps, message):
    calls = iter(range(1000))
    with pytest.raises(ValueError, match=message):
        rd.record(
            cartpole(),
            lambda _: ([0.0], {"early": 1} if next(calls) < steps else {}),
            tmp_path,
            episodes=2,
        )


def test_a_workers_error_reaches_the_caller_and_no_thread_stays():
    before = set(threading.enumerate())
    with pytest.raises(ValueError, match="The policy gave"):
        rd.evaluate(cartpole(), lambda _: [np.nan], workers=2)
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


def test_the_command_tells_that_delay_lines_carry_over(tmp_path, capsys):
    task = ["--domain", "cartpole", "--task", "swingup", "--challenge", "easy"]
    for name, flags in {"suite": [], "isolated": ["--isolate-episodes"]}.items():
        command = ["record", str(tmp_path / name), *task, "--time-limit", "0.2", "--episodes", "2"]
        assert main([*command, *flags]) == 0
        printed = capsys.readouterr()
        first, second = (x.observation["position"] for x in rd.load(printed.out.strip()))
        assert ("--isolate-episodes" in printed.err) == (not flags)
        assert (second[0] == second[3]).all() == bool(flags)
        assert (first[0] == first[3]).all()


def test_the_environment_of_a_d4rl_export_has_its_columns(recorded, tmp_path):
    assert main(["convert", str(recorded), str(tmp_path / "flat.hdf5")]) == 0
    expected = rd.environment_for(recorded, flat=True, seed=1).reset().observation
    for flat in (True, False):
        env = rd.environment_for(tmp_path / "flat.hdf5", flat=flat, seed=1)
        assert_same(env.reset().observation, expected)


def test_the_environment_of_a_split(recorded, tmp_path):
    rd.save(rd.load(recorded), tmp_path / "data")
    [shard] = (tmp_path / "data").glob("episodes*")
    for split in ("train", "test"):
        (tmp_path / f"set-{split}.tfrecord-00000-of-00001").write_bytes(shard.read_bytes())
    names = {"combined_challenge": "easy", "domain": "cartpole", "task": "swingup"}
    env = rd.environment_for(tmp_path, split="test", keys="position", **names)
    assert env.reset().observation["position"].shape == (3,)


def test_one_spec_of_a_recorded_challenge_can_be_replaced(recorded):
    specs = rd.challenge("easy", "cartpole")
    specs["delay_spec"]["actions"] = 9
    results = [
        rd.evaluate(env, lean, episodes=1).returns
        for env in (
            rd.environment_for(recorded, seed=0, delay_spec=specs["delay_spec"]),
            cartpole(None, seed=0, **specs),
            cartpole(seed=0),
        )
    ]
    assert results[0] == results[1] != results[2]


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_environment_of_a_normalized_copy_comes_with_a_warning(recorded, tmp_path):
    episodes = rd.load(recorded)
    normalizer = rd.Normalizer.fit(episodes)
    rd.save(normalizer(episodes), tmp_path / "normalized")
    with pytest.warns(UserWarning, match="observations .* differ"):
        rd.environment_for(tmp_path / "normalized")
    restored = normalizer.inverse(normalizer(episodes))
    rd.save(restored.map(lambda x: dataclasses.replace(x, reward=2 * x.reward)), tmp_path / "same")
    assert rd.environment_for(tmp_path / "same").reset().first()


def test_an_evaluation_does_not_replay_the_recording(tmp_path):
    path = rd.record(cartpole(), "swingup", tmp_path, episodes=3, num_shards=3, noise=0.3)
    result = rd.evaluate(rd.environment_for(path), "swingup", episodes=3, noise=0.3, num_envs=3)
    assert not np.isclose(result.returns[:, None], rd.load(path).returns(), 1e-5, 0).any()


def test_a_policy_that_workers_would_import_with_other_weights_is_refused(tmp_path, monkeypatch):
    (tmp_path / "trained_agent.py").write_text(
        "import time\ngain = 0.0\n"
        "def policy(observation):\n    time.sleep(0.01)\n    return [gain]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import trained_agent

    trained_agent.gain = 1.0
    with pytest.raises(ValueError, match="acts differently in a worker"):
        rd.evaluate(cartpole(), trained_agent.policy, episodes=1000, workers=2)


def test_a_wrappers_state_does_not_pass_from_episode_to_episode():
    env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1", max_episode_steps=10))
    results = [rd.evaluate(env, lambda x: x[:, :1], episodes=4, num_envs=n) for n in (1, 2, 4)]
    assert_same(results[0].returns, results[1].returns)
    assert_same(results[0].returns, results[2].returns)


def test_an_environments_own_seed_counts_behind_gymnasium(tmp_path):
    def returns(seed, name):
        env = gym.make("rwrl_data/cartpole-swingup-v0", seed=seed, time_limit=0.1)
        found = [rd.evaluate(env, lean, episodes=1, workers=n).mean for n in (None, 1)]
        return np.array([*found, *rd.load(rd.record(env, lean, name, episodes=1)).returns()])

    assert (returns(1, tmp_path / "a") != returns(2, tmp_path / "b")).all()
    assert_same(returns(1, tmp_path / "c"), returns(1, tmp_path / "d"))


@pytest.mark.parametrize("safety", [{}, {"enable": True}])
def test_a_wrappers_cost_replaces_the_tasks_violations(safety):
    class Costly(gym.Wrapper):
        def step(self, action):
            *step, _ = self.env.step(action)
            return *step, {"cost": 7.0}

    env = Costly(rd.to_gymnasium(cartpole(safety_spec=safety)))
    assert rd.evaluate(env, lean, episodes=2).violations == {"cost": 7.0 * 30}


def test_returns_are_compared_only_with_like_returns(recorded, tmp_path):
    def known_mean(path, **changes):
        env = rd.to_gymnasium(rd.environment_for(path, **changes))
        return rd.evaluate(env, lean, episodes=1).dataset_mean

    episodes = rd.load(recorded)
    assert known_mean(recorded) == pytest.approx(episodes.returns().mean())
    assert known_mean(recorded, multiobj_spec={"enable": False}) is None
    assert known_mean(rd.record(cartpole(), lean, tmp_path / "a", episodes=1, max_steps=5)) is None
    rd.save(episodes.relabel(reward=lambda step: step.reward + 1), tmp_path / "b")
    assert known_mean(tmp_path / "b") is None


def test_a_normalized_copy_that_only_its_folders_name_is_warned_of(tmp_path):
    recorded = rd.load(rd.record(cartpole(None, safety_spec={}), lean, tmp_path, episodes=1))
    bare = rd.Episodes.from_episodes(recorded)
    folder = tmp_path / "copy/combined_challenge_none/cartpole/swingup/1_percent"
    rd.save(rd.Normalizer.fit(bare)(bare), folder)
    with pytest.warns(UserWarning, match="differ from its environment's"):
        rd.environment_for(folder)


def test_an_empty_spec_leaves_the_challenges_own(recorded):
    env = rd.environment_for(recorded, delay_spec=None, perturb_spec={"enable": False})
    assert env.settings.arguments()["delay_spec"] == rd.challenge("easy", "cartpole")["delay_spec"]


def test_a_policys_extras_may_be_text(tmp_path):
    path = rd.record(cartpole(), lambda _: ([0.0], {"skill": "wait"}), tmp_path, episodes=1)
    assert set(rd.load(path)[0].extras["skill"].tolist()) <= {"wait", b"wait"}


def test_a_sweep_that_moves_other_knobs_or_none_is_warned_of(recorded):
    with pytest.warns(UserWarning, match="also sets 'observations', 'rewards'"):
        rd.environment_for(recorded, delay_spec={"enable": True, "actions": 3})
    more = {"enable": True, "num_random_state_observations": 25}
    with pytest.warns(UserWarning, match="doesn't see 15 of the environment's dummies"):
        rd.environment_for(recorded, dimensionality_spec=more)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_challenges_own_specs_change_nothing_and_noise_can_be_switched_off(recorded):
    def returns(**changes):
        return rd.evaluate(rd.environment_for(recorded, seed=1, **changes), lean).returns.tolist()

    assert returns(**rd.challenge("easy", "cartpole")) == returns()
    assert returns(noise_spec={"enable": False}) != returns()


def test_a_seed_that_does_not_reach_the_environment_is_warned_of():
    with pytest.warns(UserWarning, match="doesn't reach the environment"):
        rd.evaluate(cartpole(seed=0), lean, episodes=1, seed=1)


def test_a_recording_of_some_flat_leaves_has_its_environment(recorded, tmp_path):
    keys = ["position", "velocity"]
    env = rd.environment_for(recorded, flat=True, keys=keys, seed=0)
    again = rd.environment_for(rd.record(env, "random", tmp_path, episodes=1), keys=keys, seed=0)
    assert_same(again.reset().observation, env.reset().observation)


def test_a_recording_through_gymnasium_is_not_taken_for_the_plain_task(tmp_path):
    env = gym.make("rwrl_data/cartpole-swingup-v0", combined_challenge="easy", time_limit=0.1)
    with pytest.raises(ValueError, match=r"recorded in rwrl_data/cartpole-swingup-v0.*again"):
        rd.environment_for(rd.record(env, "random", tmp_path, episodes=1))


def test_a_function_for_the_environment_must_take_a_seed():
    with pytest.raises(TypeError, match="must take a seed"):
        rd.evaluate(lambda: cartpole(), "random")


def test_the_command_picks_leaves(recorded, capsys):
    command = ["evaluate", "--dataset", str(recorded), "--episodes", "1", "--keys"]
    assert main([*command, "position", "velocity"]) == 0
    assert main([*command, "speed"]) != 0
    assert "speed" in capsys.readouterr().err
