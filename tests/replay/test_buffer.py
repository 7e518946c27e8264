import copy
import itertools
import tempfile
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, stateful
from hypothesis import strategies as st

import rwrl_data as rd
from tests.support import (
    assert_same,
    assert_same_episodes,
    counter,
    counters,
    extras_of,
    random_episodes,
    reference_transitions,
    stack,
)


def step(value, following=None, discount=1.0):
    following = value + 1 if following is None else following
    observations = [{"x": np.float32([x])} for x in (value, following)]
    return rd.Transition(
        observations[0], np.float32([value + 0.5]), value + 0.25, discount, observations[1]
    )


def filled(capacity, values):
    buffer = rd.ReplayBuffer(step(0), capacity)
    for value in values:
        buffer.add(step(value))
    return buffer


def xs(observation):
    return observation["x"][..., 0].tolist()


def test_a_full_buffer_counts_and_draws_its_newest():
    buffer = filled(5, range(5))
    batch = buffer.sample(200, rng=0)
    assert len(buffer) == 5 and set(xs(batch.observation)) == {0, 1, 2, 3, 4}
    assert_same(batch.next_observation["x"], batch.observation["x"] + 1)


@pytest.mark.parametrize("last", [True, False])
def test_a_time_limit_keeps_its_own_next_observation(last):
    buffer = filled(5, [7])
    buffer.add(step(8), last=last)
    buffer.add(step(100))
    found = rd.transitions(buffer, n_step=2)[1]
    assert (xs(found.next_observation), found.discount) == (9, 1)
    assert list(buffer.episodes().endings) == ["truncated" if last else "unfinished", "unfinished"]


def test_n_steps_never_join_the_newest_to_the_oldest():
    batch = rd.transitions(filled(5, range(7)), n_step=3, gamma=1)[:]
    assert (xs(batch.observation), xs(batch.next_observation)) == ([2, 3, 4, 5, 6], [5, 6, 7, 7, 7])
    assert batch.reward[-1] == 6.25


def test_every_window_start_occurs_equally_often():
    starts = rd.windows(filled(5, range(5)), 3).sample(3000, rng=0).observation["x"][:, 0, 0]
    assert np.bincount(starts.astype(int)) == pytest.approx([1000] * 3, rel=0.1)


def test_windows_count_up_through_uneven_adds_and_wrap_arounds():
    buffer, rng, value = filled(23, []), np.random.default_rng(0), 0
    view = rd.windows(buffer, 4)
    for _ in range(200):
        for _ in range(rng.integers(1, 9)):
            buffer.add(step(value), last=rng.random() < 0.1)
            value += 1
        if len(view):
            for batch in (view[:], view.sample(8, rng=rng)):
                assert (np.diff(xs(batch.observation)) == 1).all()
                assert np.min(xs(batch.observation)) >= value - 23


def test_save_load_and_go_on(tmp_path):
    filled(5, [9]).save(tmp_path / "buffer")
    filled(5, range(3)).save(tmp_path / "buffer")
    buffer = rd.ReplayBuffer.load(tmp_path / "buffer")
    buffer.add(step(3))
    assert (buffer.capacity, list(buffer.episodes().lengths)) == (5, [4])
    assert xs(rd.transitions(buffer)[:].observation) == [0, 1, 2, 3]
    rd.save(counters(2), tmp_path / "data")
    with pytest.raises(FileExistsError):
        buffer.save(tmp_path / "data")
    with pytest.raises(rd.DataError, match="no saved buffer"):
        rd.ReplayBuffer.load(tmp_path / "data")


def test_a_terminal_step_in_the_first_slot():
    buffer = filled(3, range(3))
    buffer.add(step(3, 50, discount=0))
    buffer.add(step(50))
    batch = rd.transitions(buffer, n_step=5, extras="is_first")[:]
    assert xs(batch.next_observation) == [50, 50, 51]
    assert (list(batch.discount), list(batch.extras["is_first"])) == (
        [0, 0, 1],
        [False, False, True],
    )


def test_frames_take_one_byte_a_value_once():
    frame = np.zeros((32, 32, 3), np.uint8)
    tracemalloc.start()
    buffer = rd.ReplayBuffer(rd.Transition(frame, 0, 0, 1, frame), 2000)
    for number in range(5000):
        buffer.add(rd.Transition(frame, 0, 0, 1, frame), last=number % 100 == 0)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1.05 * 2000 * frame.nbytes
    assert buffer.sample(2).observation.dtype == np.uint8


def test_a_draw_does_no_more_work_in_a_large_buffer():
    def allocated(episodes):
        block = counters(*[10] * 1000)
        buffer = rd.ReplayBuffer(step(0), 10 * episodes)
        for _ in range(episodes // 1000):
            buffer.extend(block)
        views = [
            buffer,
            rd.windows(buffer, 4),
            rd.transitions(buffer, n_step=3, extras="return_to_go"),
        ]
        buffer.add(step(0))
        tracemalloc.start()
        for view in views:
            view.sample(32, rng=0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert allocated(50_000) < 1.5 * allocated(1000)


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 60))
def test_any_episodes_keep_their_newest_transitions_through_a_save(seed, capacity):
    listed = random_episodes(seed)
    extras = [
        x for x in extras_of(listed) if x not in ("episode_index", "return_to_go", "next_action")
    ]
    buffer = rd.ReplayBuffer(rd.Episodes.from_episodes(listed), capacity)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("rwrl_data.replay.buffer.PIECE_BYTES", 3 * buffer.layout.row_bytes)
        buffer.save(folder)
        loaded = rd.ReplayBuffer.load(folder)
    assert_same_episodes(loaded.episodes(), buffer.episodes())
    assert loaded.fingerprint == buffer.fingerprint
    expected = list(itertools.chain(*reference_transitions(listed, 3, extras=extras)))[-capacity:]
    found, expected = rd.transitions(buffer, n_step=3, extras=extras)[:], stack(expected)
    for batch in (found, expected):  # A cut at a discount of 0 makes an episode terminated.
        batch.extras["is_last"] &= batch.discount != 0
    assert_same(found, expected, 1e-6)


class AgainstAList(stateful.RuleBasedStateMachine):
    """The model is a list of steps, each [value, discount, timestep, episode, ended]."""

    @stateful.initialize(capacity=st.integers(1, 12))
    def start(self, capacity):
        self.buffer, self.steps, self.value, self.episode = filled(capacity, []), [], 0, 0
        self.timestep = None

    def note(self, discount, ends):
        if self.timestep is None:
            self.episode, self.timestep = self.episode + 1, 0
        self.steps.append((self.value, discount, self.timestep, self.episode, ends))
        self.steps = self.steps[-self.buffer.capacity :]
        self.value, self.timestep = self.value + 1, None if ends else self.timestep + 1

    @stateful.rule(end=st.sampled_from(["", "", "", "last", "terminal", "jump"]))
    def add(self, end):
        if end == "jump":
            self.value, self.timestep = self.value + 5, None
        self.buffer.add(step(self.value, discount=float(end != "terminal")), last=end == "last")
        self.note(float(end != "terminal"), end in ("last", "terminal"))

    @stateful.rule(length=st.integers(1, 15), finished=st.booleans(), goes_on=st.booleans())
    def extend(self, length, finished, goes_on):
        self.timestep = self.timestep if goes_on else None
        x = np.arange(self.value, self.value + length + 1.0)[:, None]
        ending = "truncated" if finished else "unfinished"
        episode = rd.Episode(
            {"x": x},
            x[:-1] + 0.5,
            x[:-1] + 0.25,
            np.ones(length),
            ending=ending,
            first_step=self.timestep or 0,
        )
        self.buffer.extend(rd.Episodes.from_episodes([episode]))
        for t in range(length):
            self.note(1.0, finished and t == length - 1)

    @stateful.rule()
    def clear(self):
        self.buffer.clear()
        self.steps, self.timestep = [], None

    @stateful.rule(by_file=st.booleans())
    def restore(self, by_file):
        with tempfile.TemporaryDirectory() as folder:
            self.buffer.save(folder)
            self.buffer = rd.ReplayBuffer.load(folder) if by_file else copy.deepcopy(self.buffer)

    @stateful.invariant()
    def agrees(self):
        assert len(self.buffer) == len(self.steps)
        names = ["timestep", "is_last", "return_to_go", "next_action"]
        batch = rd.transitions(self.buffer, n_step=2, gamma=1, extras=names)[:]
        windows = []
        for at, (value, _, timestep, episode, ends) in enumerate(self.steps):
            rest = [x for x in self.steps[at:] if x[3] == episode]
            assert xs(batch.observation)[at] == value
            assert xs(batch.next_observation)[at] == rest[:2][-1][0] + 1
            assert batch.reward[at] == sum(x[0] + 0.25 for x in rest[:2])
            assert batch.discount[at] == rest[:2][-1][1]
            expected = [timestep, ends, sum(x[0] + 0.25 for x in rest), rest[:3][-1][0] + 0.5]
            assert [batch.extras[name][at] for name in names] == expected
            windows += [[x[0] for x in rest[:3]]] * (len(rest) >= 3)
        assert xs(rd.windows(self.buffer, 3)[:].observation) == windows
        assert_same(
            rd.transitions(self.buffer.episodes(), n_step=2, gamma=1, extras=names)[:], batch
        )


TestAgainstAList = AgainstAList.TestCase
TestAgainstAList.settings = settings(max_examples=40, stateful_step_count=50)

EXAMPLE = rd.Transition({"x": np.zeros(2, "f4"), "n": np.uint8(0)}, 0, 0, 1, {"x": [0, 0], "n": 0})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"next_observation": {"x": [0], "n": 0}},
            r"'next_observation:x' must have the shape \[2\]",
        ),
        ({"observation": {"x": [0, 0]}}, "'observation:n' is missing"),
        ({"observation": {"x": [0, 0], "n": 0, "y": 0}}, "'observation:y' is unexpected"),
        ({"observation": np.zeros(2)}, "'observation:n' is missing"),
        ({"next_observation": {"x": [0, 0], "n": 256}}, "'next_observation:n' holds uint8"),
        ({"next_observation": {"x": [0, 0], "n": -1}}, "'next_observation:n' holds uint8"),
        ({"action": 0.5}, "'action' holds int64"),
        ({"reward": [1, 2]}, "'reward' must have the shape"),
        ({"extras": {"a": 1}}, "'extras:a' is unexpected"),
    ],
)
def test_a_bad_step_names_the_leaf_and_changes_nothing(change, message):
    buffer = rd.ReplayBuffer(EXAMPLE, 1)
    buffer.add(EXAMPLE._replace(reward=7))
    before = buffer.episodes()
    with pytest.raises(ValueError, match=message):
        buffer.add(EXAMPLE._replace(**change))
    with pytest.raises(ValueError, match="'observation:n' is missing"):
        buffer.extend(counters(2))
    assert_same_episodes(buffer.episodes(), before)


def test_float64_is_rounded_and_compared_after_casting():
    buffer = filled(5, [])
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    for start, end in ((0.0, 0.1), (0.1 + 1e-12, np.nan), (np.nan, 0.3)):
        buffer.add(rd.Transition({"x": [start]}, np.array([0.1]), np.float64(1), 1, {"x": [end]}))
    assert list(buffer.episodes().lengths) == [3]


def test_a_policys_state_is_stored_once_and_text_is_kept():
    steps = [step(t)._replace(extras={"h": t, "next_h": t + 1, "word": "ab"[t]}) for t in range(2)]
    buffer = rd.ReplayBuffer(steps[0], 4)
    for transition in steps:
        buffer.add(transition)
    assert {k: x.tolist() for k, x in buffer.episodes()[0].extras.items()} == {
        "h": [0, 1, 2],
        "word": ["a", "b"],
    }
    assert set(buffer.sample(1).extras) == {"h", "next_h", "word"}


def test_batches_and_mixtures_see_what_is_added_later():
    buffer, offline = filled(4, []), rd.transitions(rd.Episodes.from_episodes([counter(1, 7)]))
    mixture = rd.mix([offline, rd.transitions(buffer)], [0.7, 0.3], 10)
    for value in range(6):
        buffer.add(step(value))
        batch = xs(next(mixture).observation)
        assert sorted(batch[:7]) == list(range(10_000, 10_007))
        assert all(value - 4 < x <= value for x in batch[7:]) and len(batch) == 10
    state, expected = mixture.get_state(), next(mixture)
    mixture.set_state(state)
    assert_same(next(mixture), expected)

    one_pass = rd.batches(rd.transitions(buffer), 2, epochs=1)
    next(one_pass), buffer.add(step(6))
    with pytest.raises(RuntimeError, match="changed during a pass"):
        next(one_pass)
    with pytest.raises(ValueError, match="observation' is missing in view 0"):
        rd.mix([offline, rd.transitions(buffer, flat=True)], [1, 1], 10)


def test_look_alike_environments_are_never_joined(tmp_path):
    def piece(environment, reward, first_step):
        options = {
            "ending": "unfinished",
            "first_step": first_step,
            "info": {"environment": environment},
        }
        return rd.Episode(np.zeros(3), np.zeros(2), [reward] * 2, [1, 1], **options)

    pieces = [piece(0, 1, 0), piece(1, 100, 2), piece(1, 100, 4)]
    rd.ReplayBuffer(rd.Episodes.from_episodes(pieces), 9).save(tmp_path)
    loaded = rd.ReplayBuffer.load(tmp_path)
    assert list(rd.transitions(loaded, n_step=2, gamma=1)[:].reward) == [2, 1, 200, 200, 200, 100]


def test_samples_and_copies_are_true_while_another_thread_adds():
    buffer, done = filled(50, range(3)), threading.Event()

    def add():
        for value in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            buffer.add(step(value % 1000), last=value % 2)

    thread = threading.Thread(target=add)
    thread.start()
    try:
        for _ in range(100):
            for batch in (buffer.sample(2000), rd.transitions(copy.deepcopy(buffer))[:]):
                assert_same(batch.next_observation["x"], batch.observation["x"] + 1)
                assert_same(batch.reward, batch.observation["x"][:, 0] + np.float32(0.25))
    finally:
        done.set()
        thread.join()
