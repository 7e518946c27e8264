import numpy as np
import pytest

import rwrl_data as rd
from tests.support import assert_same


def record(n):
    return {"a": {"x": np.float32([n, -n])}, "name": str(n), "z": np.uint8(n)}


@pytest.mark.parametrize("capacity", [1, 5])
def test_it_holds_what_a_list_would(capacity):
    ring, model, rng = rd.RingTable(record(0), capacity), [], np.random.default_rng(0)
    for _ in range(60):
        new = rng.integers(200, size=rng.choice([1, 1, 1, 3, 5, 12]))
        if len(new) == 1:
            ring.add(record(new[0]))
        else:
            ring.extend({"a": {"x": np.c_[new, -new]}, "name": new.astype(str), "z": new})
        model = [*model, *new][-capacity:]
        assert list(ring["z"]) == list(ring[:]["a"]["x"][:, 0]) == model
        assert [(type(x), x) for x in ring["name"]] == [(str, str(n)) for n in model]
        assert set(ring.sample(200, rng=rng)["z"]) == set(model)
    ring.clear()
    with pytest.raises(ValueError, match="empty"):
        ring.sample(1)


def test_it_starts_from_a_table_and_its_reads_are_copies():
    table = rd.Table({"n": np.arange(3)})
    assert list(rd.RingTable.from_table(table, 2)["n"]) == [1, 2]
    ring = rd.RingTable.from_table(table, 3)
    column, subset, identity = ring["n"], ring.subset(slice(None)), ring.identity()
    ring.add({"n": 3})
    assert list(ring["n"]) == [1, 2, 3]
    assert list(column) == list(subset["n"]) == [0, 1, 2]
    assert ring.identity() != identity


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({**record(9), "z": 256}, "'z' holds uint8"),
        ({**record(9), "z": 0.5}, "'z' holds uint8"),
        ({**record(9), "a": {"x": [1]}}, "'a:x' must have the shape"),
        ({**record(9), "a": {}}, "'a:x' is missing"),
        ({**record(9), "b": 1}, "'b' is unexpected"),
    ],
)
def test_a_failed_add_changes_nothing(bad, message):
    ring = rd.RingTable(record(0), 1)
    ring.add(record(1))
    before = ring[:]
    with pytest.raises(ValueError, match=message):
        ring.add(bad)
    with pytest.raises(ValueError, match="'z' holds uint8"):
        ring.extend({"a": {"x": [[9, 9]]}, "name": ["9"], "z": [-1]})
    assert_same(ring[:], before)
