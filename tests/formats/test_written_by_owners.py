"""We read the transitions that a format's own package reads, from files that it wrote."""

from pathlib import Path

import numpy as np
import pytest

import rwrl_data as rd
from tests.formats.array_files import load, outline

pytestmark = pytest.mark.filterwarnings("error::rwrl_data.DataWarning")

FILES = Path(__file__).parent / "written_by_owners"


def assert_transitions(episodes, name, fields=rd.Transition._fields[:5], has_all_next=True):
    batch, expected = (
        rd.transitions(episodes, flat=True)[:],
        np.load(FILES / f"{name}.expected.npz"),
    )
    for field in fields:
        # For a terminal step without a next observation, each library makes one up.
        rows = slice(None) if has_all_next or field != "next_observation" else batch.discount != 0
        np.testing.assert_array_equal(getattr(batch, field)[rows], expected[field][rows], field)


@pytest.mark.parametrize("name", ["d3rlpy_0", "d3rlpy_1", "d3rlpy_2", "d3rlpy_2_tuple"])
def test_d3rlpy(name):
    episodes = load(path := FILES / f"{name}.h5")
    assert episodes.endings.tolist() == ["truncated", "terminated", "truncated"]
    assert_transitions(episodes, name, has_all_next=name == "d3rlpy_0")
    assert (rd.open_dataset(path).format, rd.validate(path)) == ("d3rlpy", [])


@pytest.mark.parametrize("name", ["ogbench_task", "ogbench_task_compact"])
def test_ogbench_with_a_task(name):
    episodes = load(dict(np.load(FILES / f"{name}.npz")))
    assert outline(episodes) == "3 truncated, 4 terminated, 2 truncated"
    assert_transitions(episodes, "ogbench")


@pytest.mark.parametrize("name", ["ogbench", "ogbench_goals", "ogbench_goals_compact"])
def test_ogbench_without_rewards(name):
    with pytest.warns(rd.DataWarning, match="no rewards"):
        episodes = load(FILES / f"{name}.npz")
    assert outline(episodes) == "3 truncated, 4 truncated, 2 truncated"
    assert_transitions(episodes, "ogbench", ["observation", "action", "next_observation"])


def test_robomimic():
    path = FILES / "robomimic.hdf5"
    assert outline(load(path)) == "2 truncated, 4 terminated"
    [episode] = episodes = load(path, split="train")
    assert episode.observation["x"].ravel().tolist() == [0, 1, 2, 3, 4]
    assert episode.observation["image"][:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4]
    assert (episode.reward.tolist(), episode.discount.tolist()) == ([10, 20, 30, 40], [1, 1, 0, 0])
    assert "Counter" in episodes.metadata["robomimic"]["env_args"]


def test_robomimic_before_its_observations_are_extracted():
    with pytest.warns(rd.DataWarning, match="has no '(obs|rewards|dones)'") as caught:
        episodes = rd.load(FILES / "robomimic_raw.hdf5")
    assert len(caught) == 3
    assert episodes[1].observation.ravel().tolist() == [0, 1, 2, 3]
