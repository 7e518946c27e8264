import numpy as np
import pytest

import rwrl_data as rd
from tests import support
from tests.support import assert_same, counter


def numbered(size):
    return rd.Table({"n": np.arange(size), "deep": {"er": {"m": -np.arange(size)[:, None]}}})


def test_lookup_subset_and_sample():
    table = numbered(5)
    assert (len(table), table.keys(), "n" in table) == (5, ["deep", "n"], True)
    assert table["deep"]["er"]["m"][3] == table["deep:er:m"][3] == -3
    assert list(table.subset([4, 0])["n"]) == [4, 0]
    assert list(table.subset(table["n"] > 2)["n"]) == [3, 4]
    batch = table.sample(200, rng=0)
    assert set(batch["n"]) == set(range(5))
    assert_same(batch["deep"]["er"]["m"][:, 0], -batch["n"])
    with pytest.raises(KeyError, match="Unknown field 'x'"):
        table["x"]


def test_nothing_changes_a_table():
    values = np.arange(3)
    table = rd.Table({"n": values})
    values[0] = table[:]["n"][1] = 9
    with pytest.raises(ValueError, match="read-only"):
        table["n"][2] = 9
    assert list(table["n"]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"a": [1], "b": {"c": [1, 2]}}, "'b:c' has 2 rows"),
        ({"a": 1}, "'a' is a single"),
        ({}, "one"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        rd.Table(fields)


def test_batches_resume_on_the_same_data_only():
    first, second = (rd.batches(numbered(10), 4, epochs=1) for _ in range(2))
    head = next(first)
    second.set_state(first.get_state())
    assert sorted(support.join([head, *second])["n"]) == list(range(10))
    with pytest.raises(ValueError, match="data"):
        rd.batches(numbered(11).subset(slice(1, None)), 4, epochs=1).set_state(first.get_state())


def test_masks_are_zero_at_termination_only():
    episodes = rd.Episodes.from_episodes(
        [counter(0, 3, discount=[0, 0.5, 0]), counter(1, 1), counter(2, 1, ending="unfinished")]
    )
    table = rd.Table.from_episodes(episodes, flat=True)
    assert table.keys() == ["actions", "masks", "next_observations", "observations", "rewards"]
    assert_same(table["masks"], np.float32([1, 1, 0, 1, 1]))
    assert list(table["next_observations"][:, 0]) == [1, 2, 3, 10_001, 20_001]
    picked = rd.Table.from_episodes(episodes, steps=[3, 1], extras="timestep")
    assert (list(picked["rewards"]), list(picked["timestep"])) == ([10_000.25, 1.25], [0, 1])


@pytest.mark.parametrize("seed", range(6))
def test_stored_extras_come_along(seed):
    listed = support.random_episodes(seed)
    names = support.extras_of(listed)[len(support.EXTRAS) :]
    wanted = support.stack(
        [t for e in support.reference_transitions(listed, extras=names) for t in e]
    )
    table = rd.Table.from_episodes(rd.Episodes.from_episodes(listed))
    assert_same({name: table[name] for name in names}, wanted.extras)
    assert_same(table["observations"], wanted.observation)


def test_an_extra_never_hides_a_field():
    episodes = rd.Episodes.from_episodes([counter(0, 1, extras={"masks": [7], "timestep": [8]})])
    table = rd.Table.from_episodes(episodes)
    assert [table[name][0] for name in ("masks", "extras:masks", "extras:timestep")] == [1, 7, 8]
