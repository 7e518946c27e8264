import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import tree
from torch.utils.data import ConcatDataset, DataLoader, Subset

import rwrl_data as rd
from tests.support import assert_same, counter_values, counters, random_episodes, run_python


@pytest.mark.parametrize("seed", range(6))
def test_a_view_keeps_its_nesting_dtypes_and_values(seed):
    view = rd.transitions(rd.Episodes.from_episodes(random_episodes(seed)), extras="note")
    expected = view[:]
    for convert, kind in [(rd.to_torch, torch.Tensor), (rd.to_jax, jax.Array)]:
        with jax.enable_x64(True):
            found = convert(view)
        assert all(isinstance(x, kind) or x.dtype == object for x in tree.flatten(found))
        assert_same(found, expected)


def test_episodes_become_a_dict_each():
    expected = {"observation": {"x": [[0], [1]]}, "action": [[0.5]], "reward": [0.25]}
    expected |= {"discount": [1], "extras": {}}
    assert rd.to_lists(counters(1)) == [expected]
    for convert in (rd.to_torch, rd.to_jax):
        assert rd.to_lists(convert(counters(1, 2))[0]) == expected


@pytest.mark.filterwarnings("error")
def test_tensors_share_a_batch_but_stored_data_only_on_request():
    episodes = counters(3)
    batch, stored = rd.transitions(episodes)[:], episodes[0].reward
    assert rd.to_torch(batch).reward.data_ptr() == batch.reward.ctypes.data
    rd.to_torch(episodes)[0]["reward"].zero_()
    assert stored.tolist() == [0.25, 1.25, 2.25]
    assert rd.to_torch(episodes, share=True)[0]["reward"].data_ptr() == stored.ctypes.data
    assert rd.to_torch(np.arange(3)[::-1]).tolist() == [2, 1, 0]
    assert rd.to_torch(episodes, device="meta")[0]["reward"].device.type == "meta"


def test_a_table_converts_whole_and_by_batches():
    table = rd.Table({"a": {"b": np.arange(4)}})
    rd.to_torch(table)["a"]["b"].zero_()
    assert rd.to_lists(table) == rd.to_lists(rd.to_jax(table)) == {"a": {"b": [0, 1, 2, 3]}}
    assert rd.to_torch(table, share=True)["a"]["b"].data_ptr() == table["a:b"].ctypes.data
    for collate in (None, rd.to_torch):
        batches = DataLoader(table, 3, collate_fn=collate)
        assert [batch["a"]["b"].tolist() for batch in batches] == [[0, 1, 2], [3]]


def test_jax_never_truncates():
    assert rd.to_jax(np.int64([-(2**31)])).tolist() == [-(2**31)]
    for value in (np.int64(2**31), np.uint64(2**32), np.float64(1e300)):
        with pytest.raises(ValueError, match=r"'a:id'.*jax_enable_x64"):
            rd.to_jax({"a": {"id": value}})


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x, dtype=torch.bfloat16),
        lambda x: list(torch.tensor(x, requires_grad=True)),
        jnp.array,
        lambda x: jnp.array(x, jnp.bfloat16),
    ],
)
def test_tensors_are_accepted_as_values(make):
    episode = rd.Episode(make([0.0, 0.5, 1.0]), make([2.0, 3.0]), make([4.0, 5.0]), [1, 1])
    assert_same(episode.observation, np.float32([0, 0.5, 1]))
    collector, x = rd.Collector(num_envs=2), make([1.0, 2.0])
    collector.add(x, x, x, x, info={"value": x}, episode_info={"weight": x})
    second = collector.take()[1]
    assert second.reward == second.extras["value"] == second.info["weight"] == 2


@pytest.mark.parametrize("make", [torch.tensor, jnp.array])
def test_tensors_are_accepted_as_indices(make):
    view = rd.transitions(counters(3))
    assert view[make([2, -3])].reward.tolist() == [2.25, 0.25]
    assert view[make([False, True, False])].reward.tolist() == [1.25]
    assert view[make(1)].reward == 1.25


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("collate", [None, rd.to_torch])
@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_a_data_loader_gives_every_sample(start, collate):
    view = rd.windows(counters(4, 7), 2, pad=True, extras="timestep")
    workers = {"num_workers": 2 if start == "fork" else 1, "multiprocessing_context": start}
    batches = list(DataLoader(view, 4, collate_fn=collate, **(workers if start else {})))
    found = tree.map_structure(lambda *leaves: torch.cat(leaves), *batches)
    assert found.observation["x"][:, 0, 0].tolist() == counter_values(4, 7)
    assert_same(found, view[:])


@pytest.mark.parametrize("collate", [None, rd.to_torch])
def test_subsets_and_concatenations_work_and_a_batch_is_one_read(collate, monkeypatch):
    view = rd.transitions(counters(3))
    (joined,) = DataLoader(ConcatDataset([view, view]), 6, collate_fn=collate)
    assert joined.reward.tolist() == [0.25, 1.25, 2.25] * 2
    reads, read = [], view.read
    monkeypatch.setattr(view, "read", lambda indices: reads.append(indices) or read(indices))
    (part,) = DataLoader(Subset(view, [2, 0]), 2, collate_fn=collate)
    assert (part.reward.tolist(), len(reads)) == ([2.25, 0.25], 1)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_missing_framework_is_named(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=f"pip install {name}"):
        getattr(rd, f"to_{name}")([1])


def test_the_package_loads_no_framework():
    code = "import sys, rwrl_data as rd; rd.to_lists([1]); print({'torch', 'jax'} & {*sys.modules})"
    assert run_python(code) == "set()"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_manual_runs():
    text = (Path(__file__).resolve().parents[3] / "docs/guides/training.md").read_text()
    text = text.partition("## Converting arrays")[2]
    snippets = re.findall(r"^```(python|py)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert "py" in dict(snippets)
    exec("\n".join(code for _, code in snippets), {"__name__": "snippet", "np": np, "rd": rd})


def test_a_mixtures_keys_come_through_to_jax():
    sampler = rd.Prioritized(rd.transitions(rd.ReplayBuffer(counters(4), 10)))
    batch = rd.to_jax(next(rd.mix([sampler], [1], 64)))
    sampler.update(batch.extras["key"], batch.reward == batch.reward[0])
    assert set(sampler.sample(16)[0].reward.tolist()) == {float(batch.reward[0])}
