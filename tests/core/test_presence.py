import numpy as np
import pytest

from rwrl_data.core.presence import stack_infos
from tests.support import assert_same


def test_only_keys_that_some_steps_lack_get_a_mask():
    infos = [
        {"cost": 1, "arm": {"force": np.float32([1, 2])}, "note": None},
        {"cost": 2.5, "note": "fell"},
        {"cost": 3, "arm": {"force": np.float32([5, 6])}},
    ]
    expected = {
        "cost": np.array([1, 2.5, 3]),
        "arm": {
            "force": np.float32([[1, 2], [0, 0], [5, 6]]),
            "force_present": np.array([True, False, True]),
        },
        "note": np.array(["", "fell", ""], object),
        "note_present": np.array([False, True, False]),
    }
    assert_same(stack_infos(infos), expected)


def test_no_keys_give_no_extras():
    assert stack_infos([]) == stack_infos([{}, {"a": {}}, {"b": None}]) == {}


@pytest.mark.parametrize(
    ("infos", "message"),
    [
        ([{"a": {"b": [1]}}, {"a": {"b": [1, 2]}}], r"'a:b' is int64\[1\] at step 0, but .*step 1"),
        ([{"a": 1}, {"a": "one"}], "'a' is int64.* but text"),
        ([{"a": 1}, {"a": {"b": 1}}], "'a' is both a value and a dict"),
        ([{"a": 1, "a_present": 1}, {"a_present": 0}], "'a_present', is taken"),
        ([{"a": object()}], "'a' must hold"),
        ([{}, 3], "step 1 is a int"),
    ],
)
def test_bad_infos_are_refused_by_name(infos, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stack_infos(infos)
