import numpy as np
import pytest
import tree

import rwrl_data as rd
from tests.support import counter, counters, join, stored_rows, write_with_tf


def everything(source, length, **options):
    dataset = rd.tf_sequences(source, 4, length, epochs=1, shuffle=False, **options)
    return join(dataset.as_numpy_iterator())


@pytest.mark.parametrize("saved", [False, True])
def test_an_episode_gives_its_rows_and_a_last_one_of_zeros(tmp_path, saved):
    extras = {"note": [1, 2, 3], "state": [5, 6, 7, 8]}
    short = {"note": [1], "state": [5, 6]}
    source = rd.Episodes.from_episodes([counter(0, 3, extras=extras), counter(1, 1, extras=short)])
    if saved:
        source = rd.save(source, tmp_path) or tmp_path
    steps = everything(source, 3, flat=True, extras=["note", "state", "timestep"])
    assert tree.map_structure(lambda x: np.squeeze(x).tolist(), steps)._asdict() == {
        "observation": [[0, 1, 2], [1, 2, 3]],
        "action": [[0.5, 1.5, 2.5], [1.5, 2.5, 0]],
        "reward": [[0.25, 1.25, 2.25], [1.25, 2.25, 0]],
        "discount": [[1, 1, 1], [1, 1, 0]],
        "start_of_episode": [[True, False, False], [False, False, False]],
        "extras": {
            "note": [[1, 2, 3], [2, 3, 0]],
            "state": [[5, 6, 7], [6, 7, 8]],
            "timestep": [[0, 1, 2], [1, 2, 3]],
        },
    }


def test_stride_and_a_missing_final_observation(tmp_path):
    rd.save([counter(0, 6), counter(1, 5, has_final_observation=False)], tmp_path)
    steps = everything(tmp_path, 3, stride=2)
    assert steps.observation["x"][:, 0, 0].tolist() == [0, 2, 4, 10_000, 10_002]
    assert steps.observation["x"][-1, :, 0].tolist() == [10_002, 10_003, 10_004]
    assert steps.reward[-1].tolist() == [10_002.25, 10_003.25, 0]
    assert rd.tf_sequences(tmp_path, 4, 3).element_spec.action.shape == [4, 3, 1]


def test_an_endless_run_needs_an_episode_that_is_long_enough(tmp_path):
    write_with_tf(tmp_path, [stored_rows(0, 2)] * 70 + [stored_rows(1, 4)])
    assert next(iter(rd.tf_sequences(tmp_path, 1, 5))).observation["x"][0, 0] == 10_000
    for source in (tmp_path, counters(2, 4)):
        with pytest.raises(ValueError, match="no sequences of 6 rows"):
            rd.tf_sequences(source, 1, 6)
