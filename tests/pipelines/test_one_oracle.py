"""The tf.data graph gives what the oracle's plain loops do."""

import itertools

import numpy as np
import pytest
import tree

import rwrl_data as rd
from tests import oracle
from tests.support import assert_same, extras_of, join, random_episodes, stack, with_costs

FORMS = [{}, {"flat": True}, {"frame_stack": 3}]


def case(seed, tmp_path):
    """Episodes, options, and a source: shards or memory."""
    form = FORMS[seed % 3]
    listed = with_costs(oracle.with_images(random_episodes(seed, text="flat" not in form)))
    listed = [x for x in listed if len(x) > 1 or x.has_final_observation]
    source = rd.Episodes.from_episodes([listed[-1], *listed])[1:]
    if seed % 4 < 2:
        source = rd.save(source, tmp_path, num_shards=2) or tmp_path
    return listed, {"gamma": 0.9, "extras": (*extras_of(listed), "costs_to_go"), **form}, source


def in_time_order(batches):
    found, decode = join(batches), np.frompyfunc(bytes.decode, 1, 1)
    keys = [found.extras[name].reshape(len(found.reward), -1)[:, 0] for name in oracle.ORDERED_BY]
    order = np.lexsort(keys)
    return tree.map_structure(lambda x: (decode(x) if x.dtype == object else x)[order], found)


@pytest.mark.parametrize("seed", range(100, 112))
def test_transitions(seed, tmp_path):
    listed, options, source = case(seed, tmp_path)
    options["n_step"] = [1, 2, 5, 100, 3][seed % 5]
    options["sums"] = ["costs"] if seed % 6 else []
    dataset = rd.tf_dataset(source, 7, epochs=1, shuffle_buffer_size=1, **options)
    found = in_time_order(sample.data for sample in dataset.as_numpy_iterator())
    assert_same(found, stack(itertools.chain(*oracle.transitions(listed, **options))), 1e-6)


@pytest.mark.parametrize("seed", range(200, 212))
def test_sequences(seed, tmp_path):
    listed, options, source = case(seed, tmp_path)
    options["length"] = min([1, 2, 3, 4, 8][seed % 5], max(map(len, listed)))
    options["stride"] = 1 + seed // 3 % 2
    dataset = rd.tf_sequences(source, 7, epochs=1, shuffle_buffer_size=1, **options)
    found = in_time_order(dataset.as_numpy_iterator())
    assert_same(found, stack(oracle.sequences(listed, **options)), 1e-6)


@pytest.mark.parametrize("seed", [1, 3, 5, 7, 9, 11])
def test_history(seed, tmp_path):
    listed, make, expected = oracle.composed_case(seed)
    rd.save(listed, tmp_path)
    dataset = rd.tf_dataset(tmp_path, 7, epochs=1, **make.keywords)
    assert_same(in_time_order(x.data for x in dataset.as_numpy_iterator()), expected, 1e-6)


@pytest.mark.parametrize("form", [{}, {"flat": True, "history": 2}])
def test_a_normalizer_is_a_map_of_the_graph(form):
    episodes = rd.Episodes.from_episodes(oracle.pixel_episodes(2))
    normalizer = rd.Normalizer.fit(episodes, fields=["observation", "action"])
    options = {"extras": [*oracle.ORDERED_BY, "next_action"], **form}
    dataset = rd.tf_dataset(episodes, 4, epochs=1, **options).map(normalizer)
    found = in_time_order(x.data for x in dataset.as_numpy_iterator())
    assert_same(found, rd.transitions(normalizer(episodes), **options)[:], 1e-5)
