"""Buffers of parallel environments, against lists of what was added."""

import copy
import itertools
import json
import multiprocessing
import pickle
import sys
import tempfile
import threading
import warnings

import numpy as np
import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st

import rwrl_data as rd
from tests.support import assert_same, assert_same_episodes, counter, counters

EXAMPLE = rd.Transition(np.float64(0), np.float64(0), 0.0, 1.0, np.float64(0))


def steps(x, discount=1.0):
    """Every value tells which step it is of."""
    x = np.asarray(x, float)
    return rd.Transition(x, x + 0.5, x % 64 / 4, np.broadcast_to(discount, x.shape), x + 1)


def assert_true_steps(batch):
    assert_same(batch.next_observation, batch.observation + 1)
    assert_same(batch.action, batch.observation + 0.5)
    assert_same(batch.reward, (batch.observation % 64 / 4).astype(np.float32))


VIEWS = {
    "steps": lambda x: rd.transitions(x, n_step=3, gamma=0.5, extras=["return_to_go", "timestep"]),
    "history": lambda x: rd.transitions(x, history=3, extras=["is_last", "episode_index"]),
    "windows": lambda x: rd.windows(x, 3, before=1),
    "strides": lambda x: rd.windows(x, 2, stride=2),
    "padded": lambda x: rd.windows(x, 3, before=1, pad=True, gamma=0.5, extras="return_to_go"),
    "without last steps": lambda x: rd.without_last_steps(rd.transitions(x)),
}
PRIORITIZED = {"steps": lambda b: b.observation, "windows": lambda b: b.observation[:, 1]}
PRIORITIZED |= {"strides": lambda b: b.observation[:, 0]}


class LanesAgainstLists(stateful.RuleBasedStateMachine):
    """The model has a list of (value, timestep, episode, ending) for each lane, and priorities."""

    @stateful.initialize(lanes=st.integers(1, 4), spare=st.integers(0, 20))
    def start(self, lanes, spare):
        self.buffer = rd.ReplayBuffer(EXAMPLE, lanes + spare, num_envs=lanes)
        self.room = [(spare + lane) // lanes + 1 for lane in range(lanes)]
        self.lanes, self.x = [[] for _ in range(lanes)], np.arange(lanes) * 10_000.0
        self.timesteps, self.episodes = [0] * lanes, [0] * lanes
        self.samplers = self.new_samplers()
        self.priorities = {name: {} for name in PRIORITIZED}
        self.largest = dict.fromkeys(PRIORITIZED, 1.0)
        self.old_keys = {name: [] for name in PRIORITIZED}

    def new_samplers(self):
        return {name: rd.Prioritized(VIEWS[name](self.buffer), alpha=1) for name in PRIORITIZED}

    def note(self, lane, ending):
        step = self.x[lane], self.timesteps[lane], self.episodes[lane], ending
        self.lanes[lane] = [*self.lanes[lane], step][-self.room[lane] :]
        self.x[lane] += 1
        self.timesteps[lane] += 1
        if ending != "unfinished":
            self.restart(lane)

    def restart(self, lane):
        self.timesteps[lane], self.episodes[lane] = 0, self.episodes[lane] + 1

    @stateful.rule(seed=st.integers(0, 999), way=st.sampled_from(["add", "add_step", "extend"]))
    def add(self, seed, way):
        rng, count = np.random.default_rng(seed), len(self.lanes)
        active, (terminal, last, jump) = rng.random(count) < 0.8, rng.random((3, count)) < 0.1
        for lane in np.flatnonzero(jump):
            self.x[lane] += 5
            self.restart(lane)
        step = steps(self.x.copy(), 1.0 - terminal)
        endings = np.where(terminal, "terminated", np.where(last, "truncated", "unfinished"))
        if way == "add":
            self.buffer.add(step, last=last, active=active)
        elif way == "add_step":
            ends = {"terminated": terminal, "truncated": last}
            self.buffer.add_step(*step[:3], step.next_observation, active=active, **ends)
        elif active.any():
            pieces = [
                self.episode([(self.x[lane], self.timesteps[lane], 0, endings[lane])], lane)
                for lane in np.flatnonzero(active).tolist()
            ]
            self.buffer.extend(rd.Episodes.from_episodes(pieces))
        for lane in np.flatnonzero(active):
            self.note(lane, endings[lane])

    @stateful.rule(lane=st.integers(0, 3))
    def reset(self, lane):
        lane %= len(self.lanes)
        self.buffer.reset(mask=np.arange(len(self.lanes)) == lane)
        self.restart(lane)

    @stateful.rule(really=st.integers(0, 3))
    def clear(self, really):
        if really == 3:
            self.buffer.clear()
            for lane, own in enumerate(self.lanes):
                own.clear()
                self.restart(lane)

    @stateful.rule(way=st.sampled_from(["files", "pickle"]))
    def restore(self, way):
        if way == "pickle":
            self.buffer, self.samplers = pickle.loads(pickle.dumps((self.buffer, self.samplers)))
            return
        states = json.dumps({name: x.get_state() for name, x in self.samplers.items()})
        with tempfile.TemporaryDirectory() as folder:
            self.buffer.save(folder)
            self.buffer = rd.ReplayBuffer.load(folder)
        self.samplers = self.new_samplers()
        for name, state in json.loads(states).items():
            self.samplers[name].set_state(state)

    @stateful.rule(name=st.sampled_from(["steps", "windows"]), seed=st.integers(0, 999))
    def update(self, name, seed):
        """Also with keys from earlier, of which some are evicted by now."""
        sampler, rng = self.samplers[name], np.random.default_rng(seed)
        self.old_keys[name] += zip(sampler.keys, PRIORITIZED[name](sampler.view[:]), strict=True)
        for at in rng.permutation(len(self.old_keys[name]))[:4]:
            (key, value), priority = self.old_keys[name][at], float(rng.integers(5))
            sampler.update([key], [priority])
            if value in self.priorities[name]:
                self.priorities[name][value] = priority
                self.largest[name] = max(self.largest[name], priority)

    @staticmethod
    def episode(own, lane):
        x = np.array([*(step[0] for step in own), own[-1][0] + 1])
        step = steps(x[:-1], [float(step[3] != "terminated") for step in own])
        options = {"ending": str(own[-1][3]), "first_step": own[0][1]}
        return rd.Episode(x, *step[1:4], info={"environment": lane}, **options)

    @stateful.invariant()
    def agrees(self):
        listed = [
            self.episode([step for step in own if step[2] == number], lane)
            for lane, own in enumerate(self.lanes)
            for number in dict.fromkeys(step[2] for step in own)
        ]
        assert len(self.buffer) == sum(map(len, self.lanes))
        if not listed:
            self.priorities = {name: {} for name in PRIORITIZED}
            return
        expected = rd.Episodes.from_episodes(listed)
        assert_same_episodes(self.buffer.episodes(), expected)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of episodes of one step.
            for make in VIEWS.values():
                assert_same(make(self.buffer)[:], make(expected)[:])
            for name, value_of in PRIORITIZED.items():
                self.check_draws(name, value_of, value_of(VIEWS[name](expected)[:]))

    def check_draws(self, name, value_of, held):
        known = {x: self.priorities[name].get(x, self.largest[name]) for x in held}
        self.priorities[name] = known
        if not any(known.values()):
            with pytest.raises(ValueError, match="nothing to draw"):
                self.samplers[name].sample(1)
            return
        batch, _, weights = self.samplers[name].sample(2000, beta=1, rng=0)
        assert set(value_of(batch)) == {x for x, priority in known.items() if priority}
        priorities = np.array([known[x] for x in value_of(batch)])
        np.testing.assert_allclose(weights, priorities.min() / priorities, rtol=1e-6)


TestLanesAgainstLists = LanesAgainstLists.TestCase
TestLanesAgainstLists.settings = settings(max_examples=25, stateful_step_count=50)


@pytest.mark.parametrize("capacity", [8, 9, 11])
def test_active_lanes_hold_exactly_the_newest_transitions(capacity):
    buffer = rd.ReplayBuffer(EXAMPLE, capacity, num_envs=4)
    for t in range(7):
        buffer.add(steps(np.arange(4) * 100 + t))
    order = [lane * 100 + t for t in range(7) for lane in range(4)]
    assert sorted(rd.transitions(buffer)[:].observation) == sorted(order[-capacity:])


def collect(buffer):
    collector = rd.Collector(num_envs=8)
    for t in range(6):
        x = np.arange(8) * 100.0 + t
        collector.add(x, x, np.ones(8), x + 1)
        buffer.extend(collector.take())
    return rd.transitions(buffer, n_step=3, gamma=1)[:]


@pytest.mark.filterwarnings("error")
def test_a_collectors_pieces_go_on_in_their_lanes():
    batch = collect(rd.ReplayBuffer(EXAMPLE, 100, num_envs=8))
    assert batch.reward.tolist() == [3, 3, 3, 3, 2, 1] * 8
    with pytest.raises(ValueError, match="environment 4, but the buffer has num_envs=4"):
        collect(rd.ReplayBuffer(EXAMPLE, 100, num_envs=4))


def test_parallel_environments_in_one_lane_get_a_warning():
    with pytest.warns(UserWarning, match="num_envs"):
        collect(rd.ReplayBuffer(EXAMPLE, 100))
    buffer = rd.ReplayBuffer(EXAMPLE, 100)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for t in range(40):
            buffer.add(steps(t % 4 * 100 + t // 4))
        buffer.sample(4)
    with pytest.warns(UserWarning, match="n-step returns and windows stop.*num_envs"):
        rd.transitions(buffer, n_step=3).sample(4)


def test_recorded_episodes_are_dealt_to_the_lanes():
    buffer = rd.ReplayBuffer(counters(4, 2, 3, 2), 12, num_envs=2)
    found = [(x.info["environment"], len(x)) for x in buffer.episodes()]
    assert found == [(0, 4), (0, 2), (1, 2), (1, 3)]
    with pytest.warns(UserWarning, match="holds only 6 of these 10"):
        rd.ReplayBuffer(counters(10), 12, num_envs=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation": np.zeros(3)}, r"'observation' must have the shape \[2\], not \[3\]"),
        ({"next_observation": 0.0}, r"'next_observation' must have the shape \[2\]"),
        ({"reward": 1.0}, r"'reward' must have the shape \[2\]"),
        ({"truncated": [True] * 3}, r"'truncated' must have the shape \[2\]"),
        ({"active": [True]}, r"'active' must have the shape \[2\]"),
        ({"info": [{"cost": 1}, {}]}, "'info:cost' is missing.*'cost_present'"),
        ({"info": {"cost": [1, 1], "final_observation": [0, 0]}}, "autoreset='same_step'"),
        ({"info": [{"cost": 1}, {"cost": 1, "terminal_observation": 0}]}, "autoreset='same_step'"),
        ({"policy_state": [0, 0]}, "'policy_state' is unexpected"),
    ],
)
def test_a_bad_step_changes_nothing(change, message):
    example = EXAMPLE._replace(extras={"cost": 0.0})
    buffer = rd.ReplayBuffer(example, 10, num_envs=2, autoreset="next_step")

    def step(t):
        x = np.array([t, 100.0 + t])
        sound = {"observation": x, "action": x, "reward": x, "next_observation": x + 1}
        return {**sound, "info": {"cost": x}}

    buffer.add_step(**step(0))
    with pytest.raises(ValueError, match=message):
        buffer.add_step(**{**step(1), "terminated": True, **change})
    buffer.add_step(**step(1))
    assert [x.extras["cost"].tolist() for x in buffer.episodes()] == [[0, 1], [100, 101]]


def as_episodes(kind, add, **options):
    """What a collector and a buffer make of the same calls."""
    target = rd.Collector(**options)
    if kind == "buffer":
        extras = {"lives": 0, "episode": {"r": 0.0, "r_present": False}}
        target = rd.ReplayBuffer(EXAMPLE._replace(extras=extras), 10, **options)
    add(target.add if kind == "collector" else target.add_step)
    return target.take() if kind == "collector" else target.episodes()


GYMNASIUM = {
    "final_info": {"lives": np.array([0, 2]), "_lives": np.array([False, True])},
    "_final_info": np.array([False, True]),
    "lives": np.array([3, 99]),
    "episode": {"r": np.array([0, 7.0])},
    "_episode": np.array([False, True]),
}
FINAL = np.array([None, np.float64(11)]), np.array([False, True])
SAME_STEP_INFOS = {
    "Gymnasium 1": {**GYMNASIUM, "final_obs": FINAL[0], "_final_obs": FINAL[1]},
    "Gymnasium 0.29": {
        **GYMNASIUM,
        "final_observation": FINAL[0],
        "_final_observation": FINAL[1],
        "final_info": np.array([None, {"lives": 2}]),
    },
    "Stable-Baselines3": [
        {"lives": 3},
        {"lives": 2, "terminal_observation": 11.0, "episode": {"r": 7.0}},
    ],
}


@pytest.mark.parametrize("kind", ["collector", "buffer"])
@pytest.mark.parametrize("info", SAME_STEP_INFOS.values(), ids=SAME_STEP_INFOS)
def test_same_step_takes_each_librarys_final_observation(kind, info):
    after = np.array([1.0, -5.0])

    def add(method, ends=(False, True)):
        method([0.0, 10.0], [0.0, 0.0], [1, 1], after, truncated=list(ends), info=info)

    found = as_episodes(kind, add, num_envs=2, autoreset="same_step")
    assert [x.observation.tolist() for x in found] == [[0, 1], [10, 11]] and after[1] == -5
    assert [rd.to_lists(x.extras) for x in found] == [
        {"lives": [3], "episode": {"r": [0], "r_present": [False]}},
        {"lives": [2], "episode": {"r": [7], "r_present": [True]}},
    ]
    for mode in ("next_step", "disabled"):
        with pytest.raises(ValueError, match="autoreset='same_step'"):
            as_episodes(kind, add, num_envs=2, autoreset=mode)
    with pytest.raises(ValueError, match="environment 1, whose episode goes on"):
        as_episodes(kind, lambda x: add(x, [False, False]), num_envs=2, autoreset="same_step")


@pytest.mark.parametrize("kind", ["collector", "buffer"])
def test_stable_baselines_dones_keep_their_time_limits(kind):
    def add(method):
        info = [{"terminal_observation": 1, "TimeLimit.truncated": x, "lives": 1} for x in (0, 1)]
        method([0.0, 0.0], [0.0, 0.0], [1, 1], [9.0, 9.0], terminated=[True, True], info=info)

    found = as_episodes(kind, add, num_envs=2, autoreset="same_step")
    assert [(x.ending, x.discount[0]) for x in found] == [("terminated", 0), ("truncated", 1)]


def test_a_pending_reset_policy_states_and_episode_infos_are_saved(tmp_path):
    example = EXAMPLE._replace(extras={"policy_state": 0, "next_policy_state": 0})
    buffer = rd.ReplayBuffer(example, 10, num_envs=2, autoreset="next_step")

    def add(x, state, **options):
        x, states = np.array(x, float), np.full(2, state)
        buffer.add_step(
            x, x, x, x + 1, policy_state=states, next_policy_state=states + 1, **options
        )

    add([0, 10], 0, terminated=[False, True], episode_info=[{"seed": 1}, {"seed": 2}])
    buffer.save(tmp_path)
    buffer = rd.ReplayBuffer.load(tmp_path)
    add([1, 11], 1)
    add([2, 50], 7)
    assert [(x.observation.tolist(), x.first_step, x.info) for x in buffer.episodes()] == [
        ([0, 1, 2], 0, {"environment": 0, "seed": 1}),
        ([2, 3], 2, {"environment": 0}),
        ([10, 11], 0, {"environment": 1, "seed": 2}),
        ([50, 51], 0, {"environment": 1}),
    ]


@pytest.mark.parametrize("gamma", [0, 0.9, 1])
def test_returns_to_go_of_long_episodes_that_wrap_and_grow(gamma):
    buffer, rng = rd.ReplayBuffer(EXAMPLE, 2100, num_envs=3), np.random.default_rng(0)
    view = rd.transitions(buffer, gamma=gamma, extras="return_to_go")
    for t in range(2000):
        reward = rng.random(3) * [1, 1, np.nan if t % 500 == 250 else 1]
        buffer.add(steps([t] * 3)._replace(reward=reward), last=[False, t % 601 == 0, t % 99 == 0])
        if t % 333 == 0:
            fixed = rd.transitions(buffer.episodes(), gamma=gamma, extras="return_to_go")
            found, expected = (x[:].extras["return_to_go"] for x in (view, fixed))
            np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_state_reads_few_rows_and_still_tells_buffers_apart():
    buffer = rd.ReplayBuffer(counters(*[1000] * 50), 50_000)
    loader = rd.batches(rd.transitions(buffer), 4)
    state = loader.get_state()
    # It can't have read this row, or it would now give another state.
    buffer._store.slabs[0][17] += 1
    assert loader.get_state() == state
    buffer.extend(counters(1))
    with pytest.raises(ValueError, match="other data"):
        loader.set_state(state)


def _draw(results):
    results.put(FORKED.sample(50).observation["x"].tolist())


FORKED = rd.ReplayBuffer(counters(100), 100)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_children_draw_different_batches():
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    FORKED.sample(1)
    children = [context.Process(target=_draw, args=(results,)) for _ in range(2)]
    for child in children:
        child.start()
    assert results.get(timeout=60) != results.get(timeout=60)
    for child in children:
        child.join()


def test_every_row_is_true_under_threads_that_add_sample_update_and_save(tmp_path):
    buffer = rd.ReplayBuffer(EXAMPLE, 200, num_envs=4)
    sampler, windows = rd.Prioritized(rd.transitions(buffer)), rd.windows(buffer, 2)
    three_steps, done, errors = rd.transitions(buffer, n_step=3), threading.Event(), []
    times = {0: 0, 1: 0}

    def add(half):
        t, times[half] = times[half], times[half] + 1
        x, lengths = np.arange(4) * 1e7 + t, np.array([2, 7, 2, 1000])
        buffer.add(steps(x), last=(t + 1) % lengths == 0, active=np.arange(4) // 2 == half)

    def sample():
        assert_true_steps(buffer.sample(3000))
        pair = windows.sample(100)
        assert_true_steps(pair)
        assert (np.diff(pair.observation) == 1).all()
        batch = three_steps.sample(100)
        assert set(batch.next_observation - batch.observation) <= {1, 2, 3}

    def prioritize():
        batch, keys, _ = sampler.sample(3000)
        assert_true_steps(batch)
        sampler.update(keys, batch.reward + 1)

    def save():
        with buffer.lock:
            buffer.save(tmp_path)
            state = sampler.get_state()
        restored = rd.Prioritized(rd.transitions(rd.ReplayBuffer.load(tmp_path)))
        restored.set_state(state)
        for copied in (restored, copy.deepcopy(sampler)):
            assert_true_steps(copied.sample(100)[0])

    def repeat(work, *arguments, count=None):
        try:
            while not done.is_set() and count != 0:
                work(*arguments)
                count = count and count - 1
        except BaseException as error:
            errors.append(error)
            done.set()

    for half in (0, 1, 0, 1):
        add(half)
    adders = [threading.Thread(target=repeat, args=(add, half)) for half in (0, 1)]
    jobs = [(sample, 50), (prioritize, 50), (prioritize, 50), (save, 5)]
    readers = [threading.Thread(target=repeat, args=[x], kwargs={"count": n}) for x, n in jobs]
    for thread in (*adders, *readers):
        thread.start()
    for thread in readers:
        thread.join()
    done.set()
    for thread in adders:
        thread.join()
    assert errors == [] and min(times.values()) > 2


@pytest.mark.parametrize("collects", [False, True])
def test_a_reset_that_is_stored_as_a_step_gets_a_warning(collects):
    def feed(start, reward):
        buffer = rd.ReplayBuffer(rd.Transition(0.0, 0, 0.0, 1.0, 0.0), 100, num_envs=2)
        add = rd.Collector(num_envs=2).add if collects else buffer.add_step
        add([1.0, 1.0], [0, 0], [1, 1], [2.0, 2.0], truncated=[False, True])
        add([2.0, start], [0, 0], [1, reward], [3.0, 0.5])

    with pytest.warns(UserWarning, match="autoreset="):
        feed(start=2.0, reward=0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        feed(start=0.0, reward=0)
        feed(start=2.0, reward=1)


def test_threads_share_a_mixture_while_another_holds_the_buffers_lock():
    buffer = rd.ReplayBuffer(counters(9, 9), 100)
    sampler = rd.Prioritized(rd.transitions(buffer))
    mixture, sizes = rd.mix([rd.transitions(counters(5)), sampler], [1, 1], 8), []

    def draw():
        sizes.extend(len(next(mixture).reward) for _ in range(400))

    threads = [threading.Thread(target=draw, daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    for _ in range(50):
        with buffer.lock:
            mixture.set_state(mixture.get_state())
    for thread in threads:
        thread.join()
    assert sizes == [8] * 1200


def test_a_capacity_beyond_the_address_space_is_named():
    with pytest.raises(MemoryError, match="Lower the capacity"):
        rd.ReplayBuffer(rd.Transition(0.0, 0, 0.0, 1.0, 0.0), 10**16)


@pytest.mark.parametrize("collected_by, lanes", [(2, 16), (8, 4)])
def test_whole_episodes_fill_all_lanes_whoever_collected_them(collected_by, lanes):
    made = (counter(n, 10, info={"environment": n % collected_by}) for n in range(64))
    buffer = rd.ReplayBuffer(rd.Episodes.from_episodes(made), 640, num_envs=lanes)
    assert len(buffer) == 640


def test_pieces_of_unnamed_environments_get_a_warning():
    buffer = rd.ReplayBuffer(rd.Transition(0.0, 0, 0.0, 1.0, 0.0), 100, num_envs=2)
    collectors = {start: rd.Collector() for start in (0.0, 50.0)}
    with pytest.warns(UserWarning, match="one collector for all"):
        for t in range(2):
            for start, collector in collectors.items():
                collector.add(start + t, 0, 1.0, start + t + 1)
                buffer.extend(collector.take())


@pytest.mark.parametrize("extends", [False, True])
def test_an_interrupt_at_any_line_leaves_only_true_transitions(extends):
    def interrupt(frame, event, _):
        if event == "line" and "/replay/ring" in frame.f_code.co_filename and next(lines) == line:
            raise KeyboardInterrupt
        return interrupt

    line = -1
    while True:
        line += 1
        buffer, lines = rd.ReplayBuffer(counters(6), 4), itertools.count()
        step, episodes = rd.transitions(counters(1, 1))[1], counters(1, 3)[1:]
        sys.settrace(interrupt)
        try:
            buffer.extend(episodes) if extends else buffer.add(step)
            break
        except KeyboardInterrupt:
            held = rd.transitions(buffer)[:]
        finally:
            sys.settrace(None)
        assert (held.next_observation["x"] == held.observation["x"] + 1).all()
        assert (held.action == held.observation["x"] + 0.5).all()
    assert line > 20
