"""Users' own views and functions, around sources that change."""

import threading

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.store.backend import Backend
from tests.support import counters


class Rewards(rd.View):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def read(self, indices):
        return {"reward": self.inner.read(indices).reward}


class ChangingRewards(Rewards):
    is_fixed = False


LOADERS = [lambda view: rd.batches(view, 64), lambda view: rd.mix([view], [1], 64)]


@pytest.mark.parametrize("loader_of", LOADERS)
def test_a_users_view_of_a_buffer_shows_new_steps_or_names_is_fixed(loader_of):
    buffer = rd.ReplayBuffer(counters(20), 100)
    fixed, changing = (loader_of(x(rd.transitions(buffer))) for x in (Rewards, ChangingRewards))
    next(fixed), next(changing)
    buffer.extend(counters(1, 30)[1:])
    assert next(changing)["reward"].max() > 10_000
    with pytest.raises(RuntimeError, match="is_fixed"):
        next(fixed)


def test_a_users_view_takes_every_step_that_needs_no_store():
    view = Rewards(rd.transitions(counters(4))).subset([3, 1]).map(lambda x: x["reward"] * 4)
    assert view[:].tolist() == [13, 5]
    assert set(rd.paired(view).sample(40, rng=0).second) == {13, 5}
    assert set(rd.Prioritized(view).sample(40, rng=0)[0]) == {13, 5}


def test_priorities_on_a_subset_less_last_steps():
    view = rd.without_last_steps(rd.transitions(counters(4)).subset([3, 0, 1]))
    sampler = rd.Prioritized(view)
    assert set(sampler.sample(99, rng=0)[0].reward) == {0.25, 1.25} and len(sampler.keys) == 2


@pytest.mark.parametrize(
    "read",
    [
        lambda view: view.sample(2),
        lambda view: view[:2],
        lambda view: next(rd.batches(view, 2)),
        lambda view: next(rd.mix([view], [1], 2)),
        lambda view: rd.Prioritized(view).sample(2),
        lambda view: rd.paired(rd.goals(view.subset([0, 1]))).sample(2),
    ],
)
def test_a_map_never_holds_up_a_buffers_writer(read):
    buffer, finished = rd.ReplayBuffer(counters(5), 100), []

    def waits_for_a_step(batch):
        step = {"x": [0.0]}, [0.0], 0, {"x": [0.0]}
        writer = threading.Thread(target=buffer.add_step, args=step, daemon=True)
        writer.start()
        writer.join(20)
        finished.append(not writer.is_alive())
        return batch

    read(rd.transitions(buffer).map(waits_for_a_step))
    assert finished and all(finished)


def test_views_with_different_gammas_sum_the_rewards_once_each(monkeypatch):
    episodes, calls = counters(3), []
    backend = type(episodes._store.backend)
    assert issubclass(backend, Backend)
    summing = backend.discounted_sums
    monkeypatch.setattr(backend, "discounted_sums", lambda *x: calls.append(x) or summing(*x))
    views = [rd.transitions(episodes, gamma=x, extras="return_to_go") for x in (0, 1)]
    found = [view[0].extras["return_to_go"] for view in views * 3]
    assert np.array(found).tolist() == [0.25, 3.75] * 3 and len(calls) == 2


def test_a_pass_over_a_users_view_of_a_full_buffer_notices_a_new_step():
    buffer = rd.ReplayBuffer(counters(20), 20)
    loader = rd.batches(ChangingRewards(rd.transitions(buffer)), 4, epochs=1)
    next(loader)
    buffer.extend(counters(3))
    with pytest.raises(RuntimeError, match="changed during a pass"):
        next(loader)
