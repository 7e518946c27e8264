"""`loader.to_torch`, `loader.to_jax` and `shard="auto"`."""

import itertools
import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import tree
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import rwrl_data as rd
from tests import sources
from tests.support import assert_same, counter

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork", "ignore:.*set_vital", "ignore:.*will create"
)


def saved(path, numbers):
    """Episodes of 8 steps with a PNG and a text, whose actions tell their place."""
    listed = [counter(n, 8, extras={"task": np.full(8, f"task {n}")}) for n in numbers]
    pixels = np.zeros((9, 8, 8, 3), np.uint8)
    listed = [
        rd.Episode({"pixels": pixels + n}, x.action, x.reward, x.discount, extras=x.extras)
        for n, x in enumerate(listed)
    ]
    rd.save(sources.as_png(listed), path)
    return path


def chunks(episodes):
    return rd.chunks(episodes, 2, extras="task")


@pytest.fixture(params=["batches", "decoded", "stream", "mixture"])
def make(request, tmp_path):
    a, b = saved(tmp_path / "a", range(4)), saved(tmp_path / "b", range(4, 8))
    return {
        "batches": lambda **x: rd.batches(chunks(rd.load(a)), 4, **x),
        "decoded": lambda **x: rd.batches(chunks(rd.load(a, images="decoded")), 4, **x),
        "stream": lambda **x: rd.stream(a, 4, view=chunks, **x),
        "mixture": lambda shard=(0, 1), **x: rd.mix(
            [chunks(rd.load(a)), rd.stream(b, 3, view=chunks, shard=shard, **x)],
            [1, 1],
            4,
            shard=shard,
        ),
    }[request.param]


def actions(batches, count=None):
    return [x.action[:, 0, 0].tolist() for x in itertools.islice(batches, count)]


@pytest.mark.parametrize(("method", "kind"), [("to_torch", torch.Tensor), ("to_jax", jax.Array)])
def test_it_gives_the_same_batches_and_the_state_of_the_last(make, method, kind):
    plain, resumed = make(epochs=2), getattr(make(epochs=2), method)()
    with getattr(make(epochs=2), method)() as loader:
        for wanted in plain:
            resumed.set_state(loader.get_state())
            for batch in (next(loader), next(resumed)):
                assert isinstance(batch.action, kind) and batch.extras["task"][0].startswith("task")
                assert_same(tree.map_structure(np.asarray, batch), wanted)
            assert loader.get_state() == plain.get_state()
        assert next(loader, None) is None


def test_an_error_loses_no_batch(tmp_path):
    view, failures = chunks(rd.load(saved(tmp_path / "a", range(4)))), []

    def flaky(batch):
        if failures:
            raise failures.pop()
        return batch

    loader = rd.batches(view.map(flaky), 4).to_torch()
    found = actions(loader, 1)
    loader.close()
    failures.append(OSError("gone"))
    with pytest.raises(OSError, match="gone"):
        next(loader)
    assert found + actions(loader, 3) == actions(rd.batches(view, 4), 4)


def test_a_buffers_newest_steps_are_drawn():
    buffer = rd.ReplayBuffer(rd.Episodes.from_episodes([counter(0, 4)]), 4)
    loader = rd.batches(rd.transitions(buffer), 4).to_torch()
    next(loader)
    buffer.extend(rd.Episodes.from_episodes([counter(1, 4)]))
    assert next(loader).reward.min() > 10_000
    with pytest.raises(TypeError, match="num_workers=0"):
        next(iter(DataLoader(loader, batch_size=None, num_workers=1)))


def test_workers_divide_the_share(make):
    dataset = make(shard=(1, 2)).to_torch()
    assert isinstance(dataset, IterableDataset)
    found = np.ravel(actions(DataLoader(dataset, batch_size=None, num_workers=2), 4))
    assert len(set(found)) == 16 and set(found) <= set(np.ravel(actions(make(shard=(1, 2)), 8)))
    with pytest.raises(RuntimeError, match="StatefulDataLoader"):
        dataset.state_dict()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_dataloader_resumes(make, workers):
    first, second = (StatefulDataLoader(make().to_torch(), None, num_workers=workers) for _ in "12")
    batches = iter(first)
    for _ in range(3):
        next(batches)
    second.load_state_dict(first.state_dict())
    assert actions(second, 5) == [next(batches).action[:, 0, 0].tolist() for _ in range(5)]


def test_a_spawned_worker_and_a_second_pass(tmp_path):
    path = saved(tmp_path / "a", range(2))
    stream = rd.stream(path, 4, length=2, pad=True, epochs=1)
    mixture = rd.mix([rd.windows(rd.load(path), 2, pad=True), stream], [1, 1], 8)
    loader = DataLoader(mixture.to_torch(), None, num_workers=1, multiprocessing_context="spawn")
    assert actions(loader) == actions(mixture)
    validation = rd.batches(chunks(rd.load(path)), 4, epochs=1, shuffle=False).to_torch()
    assert len(actions(validation)) == len(actions(validation)) == 4


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_two_processes_through_a_kill_and_a_resume(framework, tmp_path):
    a, b = saved(tmp_path / "a", range(4)), saved(tmp_path / "b", range(4, 8))

    def run(last):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = [sys.executable, Path(__file__).with_name("ranks.py"), framework, tmp_path]
        jobs = [
            subprocess.Popen(
                [*command, *map(str, (rank, port, last))], stdout=subprocess.PIPE, text=True
            )
            for rank in (0, 1)
        ]
        logs = [job.communicate(timeout=200)[0].splitlines() for job in jobs]
        assert last or [job.returncode for job in jobs] == [0, 0]
        return [dict(json.loads(x) for x in log if x[:2] != "[G" and x[0] == "[") for log in logs]

    # Without its coordinator, JAX's other process would wait, so only PyTorch's are killed.
    before, after = (run(5), run(0)) if framework == "torch" else ([{}, {}], run(0))
    seen = []
    for rank in (0, 1):
        assert min(after[rank]) == (4 if before[rank] else 1)
        stream = rd.stream(b, 3, view=lambda x: rd.chunks(x, 2), shard=(rank, 2))
        wanted = actions(rd.mix([rd.chunks(rd.load(a), 2), stream], [1, 1], 4, shard=(rank, 2)), 8)
        assert list((before[rank] | after[rank]).values()) == wanted
        seen += np.ravel(wanted).tolist()
    assert len(set(seen)) == 64


def test_auto_before_the_process_group_warns(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="every process reads the same"):
        rd.batches(rd.transitions(rd.Episodes.example()), 2, shard="auto")


@pytest.mark.parametrize("convert", [rd.to_torch, rd.to_jax])
def test_a_normalizer_clips_in_each_framework(convert):
    normalizer = rd.Normalizer.fit(rd.Episodes.example(), method="minmax", clip=True)
    assert normalizer(convert(np.float32([-9, 3, 9]))).tolist() == [-1, 0.5, 1]


def test_a_batch_that_isnt_handed_out_doesnt_count(make, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    loader = make().to_torch()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "from_numpy", interrupted)
        next(loader)
    assert actions(loader, 2) == actions(make(), 2)


def test_a_state_with_another_seed_drops_what_was_read_ahead(make):
    first, second = (make(seed=None).to_torch() for _ in "12")
    next(first), next(second)
    second.set_state(first.get_state())
    assert actions(first, 3) == actions(second, 3)


@pytest.mark.parametrize("method", ["to_torch", "to_jax"])
def test_weighted_batches_of_two_axes_convert_and_resume(method, tmp_path):
    view = chunks(rd.load(saved(tmp_path / "a", range(4))))
    plain, loader = (rd.batches(view, (4, 3), weights="episode", epochs=1) for _ in "12")
    loader = getattr(loader, method)()
    for wanted in plain:
        assert_same(tree.map_structure(np.asarray, next(loader)), wanted)
        loader.set_state(plain.get_state())
    assert next(loader, None) is None


def test_workers_draw_apart_in_two_axes():
    view = rd.transitions(rd.Episodes.from_episodes([counter(0, 100), counter(1, 9)]))
    loader = rd.batches(view, (2, 8), weights="episode").to_torch()
    first, second = itertools.islice(DataLoader(loader, batch_size=None, num_workers=2), 2)
    assert first.reward.shape == (2, 8) and not torch.equal(first.reward, second.reward)
