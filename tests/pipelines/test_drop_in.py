"""`map` and `filter` of the drop-in give what TensorFlow's own do, whichever way they take."""

import collections

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.plain_loader import flatten_observations
from rwrl_data import rwrl
from rwrl_data.pipelines.tfdata.drop_in import SingleSamples
from tests.support import assert_same, stored_rows, write_with_tf

WEIGHTS = np.arange(6, dtype=np.float32).reshape(3, 2) / 7


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("root"), np.random.default_rng(0)
    episodes = [
        {**stored_rows(number, steps), "observation:v": rng.normal(size=(steps + 1, 3))}
        for number, steps in enumerate([1, 7, 30])
    ]
    write_with_tf(root / "combined_challenge_none/walker/walk/1_percent", episodes)
    return rwrl.dataset(root, None, "walker", "walk", "1_percent", seed=0)


def v(sample):
    return sample.data[0]["v"]


def branching(sample):
    if sample.data[2][0] > 20_020:
        return v(sample) * 2
    return -v(sample)


def reshaping_branch(sample):
    return tf.cond(v(sample)[0] > 1, lambda: tf.squeeze(sample.data[2]), lambda: v(sample)[1])


def in_place(sample):
    sample.data[0]["v"] *= 2
    return sample


def with_and(sample):
    return v(sample)[0] > 0 and not v(sample)[1] > 0


@tf.function
def inner(x):
    return tf.tanh(x) + 1


VECTORISED = {
    "the notebook's": flatten_observations,
    "unchanged": lambda s: s,
    "normalised": lambda s: tf.clip_by_value((v(s) - [1, 2, 3]) / 2.0, -1, 0.5),
    "squeezed": lambda s: (tf.squeeze(s.data[2]), tf.expand_dims(v(s), -1), v(s)[None, ::-1]),
    "reduced": lambda s: [tf.reduce_sum(v(s)), tf.norm(v(s)), tf.reduce_max(v(s), keepdims=True)],
    "constant": lambda s: {"one": 1.0, "fill": tf.ones_like(v(s)), "n": tf.shape(v(s))[0]},
    "ordered": lambda s: collections.OrderedDict(z=v(s), a=s.info.key),
    "discrete": lambda s: (
        tf.one_hot(tf.argmax(v(s)), 3) + tf.cast(tf.cast(v(s), "int32") % 2, "float32")
    ),
    "chosen": lambda s: tf.where(v(s) > 0, s.data[2], tf.gather(v(s), [2, 2, 0])),
    "linear": lambda s: tf.nn.softmax(tf.einsum("i,ij->j", v(s), WEIGHTS) + v(s)[None] @ WEIGHTS),
    "moved": lambda s: tf.pad(tf.roll(tf.tile(tf.cumsum(v(s)), [2]), 1, 0), [[1, 0]]),
    "stacked": lambda s: tf.transpose(tf.stack([*tf.split(v(s), 3), s.data[1]])),
    "nested": lambda s: inner(v(s)),
    "branching": branching,
    "in place": in_place,
}
SCALE = tf.Variable(2.0)
TENSORFLOWS_WAY = {
    "py_function": lambda s: tf.ensure_shape(tf.py_function(abs, [v(s)], tf.float32), [3]),
    "a variable": lambda s: v(s) * SCALE,
    "may fail": lambda s: tf.gather(v(s), tf.argmax(v(s))),
    "asserting": lambda s: tf.debugging.check_numerics(v(s), "v"),
    "a list as one tensor": lambda s: (v(s), [v(s)[0], v(s)[1]]),
    "a negative axis": lambda s: tf.roll(v(s), 1, -1),
    "a slice by data": lambda s: tf.slice(v(s), [tf.argmax(v(s))], np.int64([1])),
    "an index by data": lambda s: v(s)[tf.argmax(v(s))],
    "a cast that wraps": lambda s: tf.cast(v(s) * 200, tf.uint8),
    "text": lambda s: tf.strings.as_string(v(s)),
    "a reshaping branch": reshaping_branch,
    "a matmul in a branch that no row takes": lambda s: tf.cond(
        v(s)[0] > 99, lambda: v(s)[None] @ WEIGHTS, lambda: v(s)[None, :2]
    ),
}


def assert_same_datasets(ours, theirs, count=4):
    assert ours.element_spec == theirs.element_spec
    assert_same(*(list(x.take(count).as_numpy_iterator()) for x in (ours, theirs)), 1e-6)


@pytest.mark.parametrize("name", [*VECTORISED, *TENSORFLOWS_WAY])
def test_map(samples, name):
    function = {**VECTORISED, **TENSORFLOWS_WAY}[name]
    ours, theirs = samples.map(function), tf.data.Dataset.map(samples, function)
    assert isinstance(ours, SingleSamples) == (name in VECTORISED)
    assert_same_datasets(ours.batch(25), theirs.batch(25))


def test_random_and_ragged_results_are_made_for_each_sample(samples):
    noise = samples.map(lambda s: tf.random.uniform([])).batch(100)
    assert len(set(next(iter(noise)).numpy())) > 90
    for function in (lambda s: v(s)[v(s) > 0], lambda s: tf.RaggedTensor.from_tensor(v(s)[None])):
        ours, theirs = samples.map(function), tf.data.Dataset.map(samples, function)
        assert ours.element_spec == theirs.element_spec
        assert repr(list(ours.take(9))) == repr(list(theirs.take(9)))


@pytest.mark.parametrize(
    "predicate",
    [
        lambda s: v(s)[0] > 0,
        lambda s: s.data[0]["x"][0] == 10_003,  # Most chunks keep one sample or none.
        with_and,
        lambda s: True,
    ],
)
def test_filters_and_maps_in_a_chain(samples, predicate):
    def chain(dataset):
        pairs = dataset.prefetch(3).filter(predicate).map(lambda s: (v(s), s.data[2]), 2)
        return pairs.repeat().filter(lambda x, r: r[0] > 1).map(lambda x, r: x * tf.squeeze(r))

    ours, theirs = chain(samples), chain(samples.take(-1))
    assert isinstance(ours, SingleSamples) and not isinstance(theirs, SingleSamples)
    assert_same_datasets(ours, theirs, count=9)
    assert_same_datasets(ours.batch(np.int64(6), True), theirs.batch(6, True))


def test_a_function_that_fails_never_sees_what_was_filtered_out(samples):
    kept = samples.filter(lambda s: s.data[0]["x"][0] < 1)
    looked_up = kept.map(lambda s: tf.gather([7], tf.cast(s.data[0]["x"][0], tf.int32)))
    assert next(iter(looked_up.batch(3))).numpy().tolist() == [7] * 3


def test_errors_are_tensorflows_own(samples):
    with pytest.raises(KeyError, match="nothing"):
        samples.map(lambda s: s.data[0]["nothing"])
    with pytest.raises(TypeError, match="num_paralel_calls"):
        samples.map(v, num_paralel_calls=2)
    with pytest.raises(ValueError, match="scalar"):
        samples.filter(lambda s: v(s) > 0)


def test_a_checkpoint_restores_the_position_behind_a_map(samples, tmp_path):
    iterator = iter(samples.filter(lambda s: v(s)[0] > 0).map(v).batch(5))
    next(iterator)
    saved = tf.train.Checkpoint(data=iterator).write(str(tmp_path / "run"))
    expected = next(iterator)
    tf.train.Checkpoint(data=iterator).read(saved)
    assert_same(next(iterator).numpy(), expected.numpy())


def test_our_eager_iterator_is_still_in_use(samples):
    """It and `Wrapped._inputs` lean on TensorFlow's classes, which may change."""
    batches = samples.batch(2).prefetch(1).map(lambda sample: sample)
    assert batches.options() == tf.data.Options()  # TensorFlow walks `_inputs` for this.
    ours, theirs = iter(samples.batch(2).prefetch(1)), iter(batches)
    assert type(ours) is not type(theirs) and isinstance(ours, type(theirs))
    assert_same(*(tf.nest.map_structure(np.asarray, next(x)) for x in (ours, theirs)))
