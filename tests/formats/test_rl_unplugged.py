import numpy as np
import pytest
import tensorflow as tf

import rwrl_data as rd
from rwrl_data.cli.main import main
from tests.support import (
    assert_same,
    assert_same_episodes,
    from_tf,
    replay_errors,
    tf_example,
    write_with_tf,
)


def test_the_real_control_suite_episode(real_data, tmp_path):
    folder = real_data / "rl_unplugged/cartpole_swingup"
    episodes = rd.load(folder, split="train")
    assert (list(episodes.lengths), episodes[0].ending) == ([1000], "truncated")
    assert episodes.returns()[0] == pytest.approx(861.0359, abs=1e-4)
    assert episodes[0].info["episode_id"] == 8370590818351710209
    assert replay_errors(episodes[0]).max() < 0.002
    assert main(["validate", str(folder)]) == main(["convert", str(folder), str(tmp_path)]) == 0
    assert_same_episodes(rd.load(tmp_path), episodes)
    assert_same(
        from_tf(rd.tf_dataset(folder, 500, epochs=1, shuffle=False)), rd.transitions(episodes)[:]
    )


def test_locomotion(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), np.uint8)
    rows = {
        "observation/walker/height": [5, 6, 7],
        "action": [1, 2, 3, 4, 0, 0],
        "reward": [np.nan, 8, 9],
    }
    example = tf.train.Example.FromString(
        tf_example(
            {
                **rows,
                "discount": [np.nan, 1, 0],
                "step_type": [0, 1, 2],
                "observation/walker/none": [],
            }
        )
    )
    features = example.features.feature
    features["episode_id"].int64_list.value.append(-(2**62))
    features["observation/walker/egocentric_camera"].bytes_list.value.append(frames.tobytes())
    sound = example.SerializeToString()
    write_with_tf(tmp_path, [sound], options="GZIP")
    [episode] = rd.load(tmp_path)
    assert_same(
        episode.observation,
        {"walker": {"egocentric_camera": frames, "height": np.float32([[5], [6], [7]])}},
    )
    assert (episode.action.tolist(), episode.reward.tolist()) == ([[1, 2], [3, 4]], [8, 9])
    assert (episode.ending, episode.info) == ("terminated", {"episode_id": -(2**62)})

    features["observation/walker/egocentric_camera"].bytes_list.value[0] = frames[:2].tobytes()
    write_with_tf(tmp_path, [sound, example.SerializeToString()])
    with pytest.raises(rd.DataError, match=r"record 1: .*egocentric_camera' has 24,576 values"):
        rd.load(tmp_path)


@pytest.mark.parametrize(
    ("reward", "discount", "step_type"),
    [
        ([0.5, 0.25], [1, 1], [0, 1]),
        ([0, 0], [1, 1], [1, 1]),
        ([0, 0], [0, 0], [1, 2]),
        ([0, 1, 0], [1, 1, 0], [0, 1, 2]),
        ([1], [1], [2]),
    ],
)
@pytest.mark.parametrize("options", [{}, {"skip_damaged": True}, {"format": "rl_unplugged"}])
def test_sequence_sets_are_refused(tmp_path, reward, discount, step_type, options):
    rows = {"observation/position": reward, "action": reward, "reward": reward}
    write_with_tf(tmp_path, [tf_example({**rows, "discount": discount, "step_type": step_type})])
    with pytest.raises(rd.DataError, match=r"dm_control_suite_episodes.*dm_locomotion_episodes"):
        rd.load(tmp_path, **options)


def test_a_foreign_key_about_endings_is_not_passed_over(tmp_path):
    rows = {"observation/x": [5, 6, 7], "action": [1, 2, 0], "step_type": [0, 1, 2]}
    rows |= {"reward": [np.nan, 8, 9], "discount": [np.nan, 1, 1], "terminal": [0, 0, 1]}
    write_with_tf(tmp_path, [tf_example(rows)])
    with pytest.warns(rd.DataWarning, match="'terminal' may tell endings"):
        assert rd.load(tmp_path).returns().tolist() == [17]
