"""`add_steps` against a loop of single steps, and vector rewards."""

import pickle
import warnings

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.support import nests
from tests.support import assert_same, assert_same_episodes

MODES = "disabled", "next_step", "same_step", "same_step_without_final"
EXAMPLE = rd.Transition(np.zeros(3, "f4"), 0, 0.0, 1.0, np.zeros(3, "f4"))


def held(store):
    return store.episodes() if isinstance(store, rd.ReplayBuffer) else store.take()


def add_step(store):
    return store.add_step if isinstance(store, rd.ReplayBuffer) else store.add


def stacked(steps):
    if isinstance(steps[0], dict):
        return {key: stacked([step[key] for step in steps]) for key in steps[0]}
    return np.stack(steps)


class World:
    """Random steps with ends, breaks, idle environments and changes of the policy's state."""

    def __init__(self, seed):
        rng = self.rng = np.random.default_rng(seed)
        self.mode, self.num_envs = MODES[seed % 4], [None, 1, 2, 5][seed // 4 % 4]
        self.shape = () if self.num_envs is None else (self.num_envs,)
        options = ["state", "text", "cost", "weights", "active", "discount", "notes", "listed"]
        options += ["limit"]
        self.has = {name: rng.random() < 0.35 for name in options}
        self.has["listed"] |= self.mode == "same_step" and self.num_envs is None
        self.rate = rng.choice([0, 0.02, 0.3])
        self.x, self.state = rng.random(self.shape), rng.random(self.shape)

    def observe(self, x):
        x = np.asarray(x)
        observation = {"x": np.stack([x, x * 2, x * np.nan], -1).astype("f4"), "y": x.copy()}
        return observation | ({"word": (x > 0.5).astype(str)} if self.has["text"] else {})

    def stores(self, kind):
        extras = {"cost": 0.0} if self.has["cost"] else {}
        extras |= {"policy_state": 0.0, "next_policy_state": 0.0} if self.has["state"] else {}
        example = rd.Transition(self.observe(0.0), np.int8(0), 0, 1, self.observe(0.0), extras)
        weights = [1, -0.5] if self.has["weights"] else None
        options = {"num_envs": self.num_envs, "autoreset": self.mode, "reward_weights": weights}
        capacity = self.rng.choice([5, 13, 400])
        for _ in range(2):
            if kind == "buffer":
                yield rd.ReplayBuffer(example, capacity, **options)
            else:
                yield rd.Collector(example=example, **options)

    def step(self):
        rng, shape = self.rng, self.shape
        terminated, truncated, jumps, cuts, zero, limit = rng.random((6, *shape)) < self.rate / 2
        x, self.x = np.where(jumps, rng.random(shape), self.x), np.asarray(rng.random(shape))
        step = {
            "observation": self.observe(x),
            "action": rng.integers(9, size=shape),
            "reward": rng.random((*shape, 2) if self.has["weights"] else shape),
            "next_observation": self.observe(self.x),
            "terminated": terminated,
            "truncated": truncated,
            "info": {"cost": rng.random(shape)} if self.has["cost"] else {},
        }
        if self.has["limit"]:
            step["info"]["TimeLimit.truncated"] = limit
        if self.mode == "same_step":
            final, ended = self.observe(rng.random(shape)), terminated | truncated
            if self.num_envs:
                infos = {"final_obs": final, "final_info": dict(step["info"])}
                step["info"] |= infos | {"_final_obs": ended, "_final_info": ended}
            elif ended:
                step["info"]["terminal_observation"] = final
        if self.has["active"]:
            step["active"] = rng.random(shape) < 0.8
        if self.has["discount"]:
            step["discount"] = np.where(zero, 0, 0.5)
        if self.has["state"]:
            step["policy_state"] = np.where(cuts, rng.random(shape), self.state)
            step["next_policy_state"] = self.state = rng.random(shape)
        if self.has["notes"]:
            masks = {"_note": rng.random(shape) < 0.3} if self.num_envs else {}
            step["episode_info"] = {"note": np.asarray(rng.integers(99, size=shape)), **masks}
        return step

    def rollout(self, steps):
        listed = ("info", "episode_info") if self.has["listed"] else ()
        columns = {key: [step[key] for step in steps] for key in steps[0]}
        return {key: x if key in listed else stacked(x) for key, x in columns.items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "seeds"), [("buffer", 48), ("collector", 16)])
def test_a_rollout_is_a_loop_of_steps(kind, seeds):
    for seed in range(seeds):
        world = World(seed)
        at_once, in_turn = world.stores(kind)
        for length in world.rng.choice([1, 2, 7, 35], 3):
            steps = [world.step() for _ in range(length)]
            at_once.add_steps(**world.rollout(steps))
            for step in steps:
                add_step(in_turn)(**step)
            if world.rng.random() < 0.3:
                step = world.step()
                for store in (at_once, in_turn):
                    add_step(store)(**step)
            if kind == "buffer" and len(in_turn):
                options = {"n_step": 3, "extras": ["timestep", "return_to_go", "next_action"]}
                assert_same(*(rd.transitions(x, **options)[:] for x in (at_once, in_turn)))
            found, expected = held(at_once), held(in_turn)
            assert_same_episodes(found, expected)
            assert found.info == expected.info


def rollout(length=4, envs=2):
    x = np.arange((length + 1) * envs * 3, dtype="f4").reshape(length + 1, envs, 3)
    numbers = np.ones((length, envs))
    return {"observation": x[:-1], "action": numbers, "reward": numbers, "next_observation": x[1:]}


def stores(**options):
    return rd.ReplayBuffer(EXAMPLE, 100, **options), rd.Collector(example=EXAMPLE, **options)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"action": np.ones((3, 2))}, r"'action' must have the shape \[4, 2\].*as many time steps"),
        ({"reward": np.ones((2, 4))}, r"'reward'.*swapaxes"),
        ({"reward": np.ones((4, 2, 3))}, r"reward_weights=\[1, 1, 1\]"),
        ({"terminated": np.ones(2, bool)}, r"'terminated' must have the shape \[4, 2\]"),
        ({"next_observation": np.ones((4, 2, 5))}, r"\[4, 2, 3\].*in a single step"),
        ({key: x.swapaxes(0, 1) for key, x in rollout().items()}, r"2 environments.*swapaxes"),
        ({key: x[0] for key, x in rollout().items()}, r"\[time, 2 environments, ...\]"),
        ({"action": np.array([[1, 1]] * 3 + [[1, 0.5]])}, "can't take the value 0.5"),
        ({"info": [{}] * 2}, "2 items for a rollout of 4 steps"),
        ({"episode_info": {"a": np.ones(2)}}, "'episode_info:a' has 2 rows"),
        ({"info": [{}] * 3 + [{"final_obs": np.ones((2, 3))}]}, "autoreset='same_step'"),
    ],
)
def test_a_bad_rollout_says_what_to_write_and_changes_nothing(change, words):
    for store in stores(num_envs=2):
        store.add_steps(**rollout())
        with pytest.raises(ValueError, match=words):
            store.add_steps(**rollout() | change)
        assert held(store).lengths.tolist() == [4, 4]


def test_empty_strided_and_idle_rollouts():
    for store in stores(num_envs=2):
        store.add_steps(**rollout(0))
        store.add_steps(**rollout(), active=False)
        assert len(store) == 0
        store.add_steps(**nests.map_leaves(np.asfortranarray, rollout()))
        assert_same(held(store)[1].observation, rollout(5)["observation"][:, 1])


def test_a_rollout_warns_of_resets_that_pass_for_steps():
    for store in stores(num_envs=2):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            store.add_steps(**rollout(1), truncated=True)
        later = {key: x[1:] for key, x in rollout().items()} | {"reward": np.zeros((3, 2))}
        with pytest.warns(UserWarning, match="autoreset=envs"):
            store.add_steps(**later)


def test_a_vector_reward_is_weighted_and_kept(tmp_path):
    buffer, collector = stores(num_envs=2, reward_weights=[1, -2])
    vectors = np.arange(16, dtype="f4").reshape(4, 2, 2)
    steps = rollout() | {"reward": vectors}
    for store in (buffer, collector):
        store.add_steps(**{key: x[:2] for key, x in steps.items()})
        add_step(store)(*(x[2] for x in steps.values()))
    buffer.save(tmp_path)
    copies = rd.ReplayBuffer.load(tmp_path), pickle.loads(pickle.dumps(buffer))
    observation, action, reward, following = (x[3] for x in steps.values())
    for store in copies:
        store.add(rd.Transition(observation, action, reward, [1, 1], following))
    collector = pickle.loads(pickle.dumps(collector))
    collector.add(observation, action, reward, following)
    for store in (*copies, collector):
        for env, episode in enumerate(held(store)):
            assert_same(episode.extras["objectives"], vectors[:, env])
            assert_same(episode.reward, vectors[:, env, 0] - 2 * vectors[:, env, 1])


def test_added_episodes_and_samples_get_the_buffers_weights():
    collector = rd.Collector(reward_weights=[1, 0])
    collector.add_steps([0.0, 1], [0, 0], [[1, 10], [2, 20]], [1.0, 2])
    episodes = collector.take()
    buffer = rd.ReplayBuffer(episodes, 9, reward_weights=[0, 1])
    buffer.extend(episodes)
    buffer.add(rd.transitions(episodes, extras="objectives")[0])
    assert rd.transitions(buffer)[:].reward.tolist() == [10, 20, 10, 20, 10]
    assert episodes[0].reward.tolist() == [1, 2]
    with pytest.raises(ValueError, match="3 weights"):
        rd.ReplayBuffer(episodes, 9, reward_weights=[1, 1, 1])
    with pytest.raises(ValueError, match="which these episodes lack"):
        buffer.extend(rd.Episodes.example())


def test_a_vector_needs_weights_and_weights_need_a_vector():
    step, example = [x[0] for x in rollout().values()], EXAMPLE._replace(reward=np.ones(2))
    for make in (
        lambda **x: rd.ReplayBuffer(example, 9, **x),
        lambda **x: rd.Collector(example=example, **x),
    ):
        make(reward_weights=[1, 1])
        for weights in ([1, 1, 1], [0, 0]):
            with pytest.raises(ValueError, match="reward_weights"):
                make(reward_weights=weights)
    with pytest.raises(ValueError, match="reward_weights"):
        rd.ReplayBuffer(example, 9)
    for store in stores(num_envs=2):
        with pytest.raises(ValueError, match=r"reward_weights=\[1, 1\]"):
            add_step(store)(*step[:2], np.ones((2, 2)), step[3])
    for store in stores(num_envs=2, reward_weights=[1, 1]):
        with pytest.raises(ValueError, match=r"'reward' must have the shape \[2, 2\], not \[2\]"):
            add_step(store)(*step)  # As many rewards as objectives, but one for each environment.
    with pytest.raises(ValueError, match="Leave that key out"):
        rd.Collector(reward_weights=[1]).add(0.0, 0, [1], 1.0, info={"objectives": 3})


def test_a_collector_without_weights_ignores_its_examples_reward():
    collector = rd.Collector(example=EXAMPLE._replace(reward=np.ones(2)))
    collector.add(EXAMPLE.observation, 0, 1.5, EXAMPLE.observation + 1)
    assert rd.transitions(collector.take())[:].reward.tolist() == [1.5]


def test_an_info_without_its_axis_of_environments_is_refused():
    collector, x = rd.Collector(num_envs=2), np.arange(8.0).reshape(4, 2)
    with pytest.raises(ValueError, match=r"'info:cost' has the shape \[4\].*\[4, 2, \.\.\.\]"):
        collector.add_steps(x, x, x, x + 2, info={"cost": np.arange(4.0)})
    assert len(collector) == 0


def test_a_buffer_weights_no_objectives_that_are_missing():
    collector = rd.Collector()
    for t in range(3):
        collector.add(t, 0, 5, t + 1, info={} if t == 1 else {"objectives": [2, 3]})
    with pytest.raises(ValueError, match="lack their 'objectives'"):
        rd.ReplayBuffer(collector.take(), 9, reward_weights=[1, 1])
