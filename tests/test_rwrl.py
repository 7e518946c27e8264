"""The drop-in module, and all paths on the real shard."""

import collections

import numpy as np
import pytest
import tensorflow as tf
import tree

import rwrl_data as rd
from benchmarks.plain_loader import episode_transitions, feature_widths
from rwrl_data import rwrl
from tests.support import (
    assert_same,
    counter_values,
    from_tf,
    join,
    stored_rows,
    tf_example,
    write_with_tf,
)


def as_rows(sarsa):
    """Samples as sorted rows of numbers, to compare without their order."""
    return sorted(np.column_stack(tree.flatten(sarsa)).tolist())


@pytest.fixture(scope="module")
def real_sarsa(real_rwrl):
    """By TensorFlow's own parser."""
    [path] = map(str, real_rwrl.iterdir())
    [record] = tf.data.TFRecordDataset(path)
    transitions = episode_transitions(record, feature_widths(path, 1001), 1001)
    return next(transitions.batch(2000).as_numpy_iterator())


@pytest.fixture
def root(tmp_path):
    task = tmp_path / "combined_challenge_none/walker/walk"
    write_with_tf(
        task / "offline_rl_challenge_easy",
        [stored_rows(0, 1), stored_rows(1, 7), stored_rows(2, 1000)],
    )
    write_with_tf(task / "1_percent", [stored_rows(5, 1)], [stored_rows(5, 1)])
    return tmp_path


def test_the_real_episode_has_its_known_values(real_rwrl):
    episodes = rd.load(real_rwrl)
    first = rd.transitions(episodes, extras=["next_action"])[0]
    assert (list(episodes.lengths), episodes[0].ending) == ([1000], "truncated")
    assert episodes.returns()[0] == pytest.approx(664.7295, abs=1e-4)
    found = [*first.observation["velocity"], *first.action, first.reward, first.discount]
    assert found == pytest.approx([0.00155059, 0.00377897, 0.7784466, 1.5581652e-05, 1], rel=1e-5)
    assert first.extras["next_action"] == 1


def test_every_path_gives_the_real_transitions(real_data, real_rwrl, real_sarsa):
    drop_in = rwrl.dataset(real_data / "rwrl", None, "cartpole", "swingup", "1_percent")
    assert as_rows(from_tf(drop_in.take(1000).batch(300))) == as_rows(real_sarsa)
    view = rd.transitions(rd.load(real_rwrl), extras=["next_action"])
    assert as_rows(join(rd.batches(view, 256, epochs=1))) == as_rows(real_sarsa)
    dataset = rd.tf_dataset(real_rwrl, 256, epochs=1, extras=["next_action"])
    assert as_rows(from_tf(dataset)) == as_rows(real_sarsa)


def test_the_helpers_give_the_real_episode_in_order(real_rwrl, real_sarsa):
    records = tf.data.TFRecordDataset([str(path) for path in real_rwrl.iterdir()])
    description = rwrl.tf_example_to_feature_description(next(iter(records)))
    assert description["observation:position"] == tf.io.FixedLenFeature([1001, 3], tf.float32)
    assert description["step_type"].shape == [1001, 1]
    samples = records.interleave(lambda x: rwrl.tf_example_to_reverb_sample(x, description))
    assert_same(from_tf(samples.batch(64)), real_sarsa)


def test_samples_are_single_sarsa_tuples_without_end(root):
    dataset = rwrl.dataset(root, "none", "walker", "realworld_walk", "easy", 1, 10)
    vector = tf.TensorSpec([1], tf.float32)
    assert dataset.element_spec.data == (
        {"x": vector},
        vector,
        vector,
        vector,
        {"x": vector},
        vector,
    )
    sample = next(iter(dataset))
    assert type(sample.data) is tuple
    assert sample.info.probability == sample.info.priority == 1
    seen = from_tf(dataset.batch(1008).take(3))[0]["x"][:, 0]
    assert collections.Counter(seen) == dict.fromkeys(counter_values(1, 7, 1000), 3)


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_the_fast_batch_is_tensorflows_batch(root, drop_remainder):
    dataset = rwrl.dataset(root, None, "walker", "walk", "easy", seed=4)
    ours, theirs = dataset.batch(300, drop_remainder), dataset.take(9999).batch(300, drop_remainder)
    assert ours.element_spec == theirs.element_spec
    assert_same(from_tf(ours.take(8)), from_tf(theirs.take(8)))
    assert_same(from_tf(dataset.batch(tf.constant(300, tf.int64)).take(8)), from_tf(ours.take(8)))


def test_a_seed_fixes_the_order_and_none_draws_one(root):
    def order(seed):
        dataset = rwrl.dataset(root, None, "walker", "walk", "easy", seed=seed)
        return from_tf(dataset.batch(50).take(1))[2].tolist()

    assert order(1) == order(1) != order(2)
    assert order(None) != order(None)


def test_the_two_spellings_of_a_size_are_different_folders(root):
    sample = next(iter(rwrl.dataset(root, None, "walker", "walk", "1_percent")))
    assert sample.data[0]["x"] == 50_000


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("easy", "walker", "walk", "easy"), "combined_challenge='easy'.*holds: none"),
        ((None, "walkr", "walk", "easy"), "Did you mean 'walker'"),
        ((None, "walker", "run", "easy"), "task='run'.*holds: walk"),
        ((None, "walker", "walk", "hard"), "holds: 1_percent, easy"),
        ((None, "walker", "..", "easy"), "task='..'"),
        ((None, "walker", "walk", "1_percent", 15), "num_shards=2"),
    ],
)
def test_a_wrong_name_lists_what_is_on_disk(root, names, message):
    with pytest.raises(FileNotFoundError, match=message):
        rwrl.dataset(root, *names)


def test_the_feature_description_refuses_graphs_and_wrong_lengths():
    example = tf.constant(tf_example(stored_rows(0, 3)))
    with pytest.raises(AssertionError):
        tf.function(rwrl.tf_example_to_feature_description)(example, 4)
    with pytest.raises(ValueError, match="num_timesteps"):
        rwrl.tf_example_to_feature_description(example)


def test_the_nest_helpers():
    assert (rwrl.DELIMITER, rwrl.DEFAULT_NUM_TIMESTEPS) == (":", 1001)
    assert rwrl.tree_deflatten_with_delimiter({"a:b:c": 1, "d": 2}) == {
        "a": {"b": {"c": 1}},
        "d": 2,
    }
    assert rwrl.tree_deflatten_with_delimiter({"a/b": 1}, "/") == {"a": {"b": 1}}
    nested = {"a": {"b": tf.constant([[1], [2], [3]])}}
    assert rwrl.get_slice_of_nested(nested, 1, -1)["a"]["b"].numpy().tolist() == [[2]]
    longer = rwrl.repeat_last_and_append_to_nested(nested)
    assert longer["a"]["b"].numpy().tolist() == [[1], [2], [3], [3]]
