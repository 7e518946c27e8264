import itertools

import numpy as np
import pytest
import tensorflow as tf
import tree

import rwrl_data as rd
from tests.support import (
    assert_same,
    counter,
    counter_values,
    counters,
    extras_of,
    from_tf,
    random_episodes,
    run_python,
    stored_rows,
    write_with_tf,
)


def values(dataset):
    return [int(x) for sample in dataset for x in sample.data.observation["x"].numpy()[:, 0]]


@pytest.fixture(params=["shards", "memory"])
def source_of(request, tmp_path):
    def source(episodes, num_shards=3):
        if request.param == "memory":
            return episodes
        rd.save(episodes, tmp_path, num_shards=num_shards)
        return tmp_path

    return source


@pytest.mark.parametrize("seed", range(12))
def test_it_agrees_with_the_numpy_path(source_of, seed):
    flat = seed % 3 == 0
    listed = random_episodes(seed, text=not flat)
    episodes = rd.Episodes.from_episodes(listed)
    options = {"n_step": [1, 3, 1, 50][seed % 4], "gamma": 0.9, "extras": extras_of(listed)}
    source = source_of(episodes)
    found = from_tf(rd.tf_dataset(source, 7, shuffle_buffer_size=1, epochs=1, flat=flat, **options))
    order = np.lexsort((found.extras["timestep"], found.extras["episode_index"]))
    in_order = tree.map_structure(lambda x: x[order], found)
    assert_same(in_order, rd.transitions(episodes, flat=flat, **options)[:], 1e-6)


def test_n_step_worked_examples(source_of):
    rewards = [[1, 2, 4, 8], [1, 1], [100], [np.nan]]
    episodes = rd.Episodes.from_episodes(counter(0, len(r), reward=r) for r in rewards)
    batch = from_tf(
        rd.tf_dataset(source_of(episodes), 4, n_step=3, gamma=0.5, epochs=1, shuffle=False)
    )
    assert list(batch.reward[:7]) == [3, 6, 8, 8, 1.5, 1, 100]
    assert list(batch.discount[:7]) == [0.25, 0.25, 0.5, 1, 0.5, 1, 1]
    assert batch.extras == ()


def test_each_epoch_is_a_fresh_permutation_and_only_the_last_batch_is_short(source_of):
    lengths = [1, 7, 50] * 10
    source = source_of(counters(*lengths))
    dataset = rd.tf_dataset(source, 32, epochs=3, shuffle_buffer_size=10)
    assert [len(sample.data.reward) for sample in dataset] == [32] * 54 + [12]
    epochs = np.reshape(values(dataset), (3, -1)).tolist()
    assert all(sorted(epoch) == counter_values(*lengths) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert values(rd.tf_dataset(source, 32, epochs=1, shuffle_buffer_size=10, seed=1)) not in epochs


def test_shapes_are_static_and_info_is_constant(source_of):
    source = source_of(counters(3), 1)
    for options, size in [
        ({}, 8),
        ({"epochs": 3}, None),
        ({"epochs": 3, "drop_remainder": True}, 8),
    ]:
        dataset = rd.tf_dataset(source, 8, **options)
        assert dataset.element_spec.data.observation["x"].shape.as_list() == [size, 1]
        assert dataset.element_spec.data.reward == tf.TensorSpec([size], tf.float32)
        info = next(iter(dataset)).info
        assert info.probability.numpy().tolist() == info.priority.numpy().tolist() == [1] * 8
        assert info.key.dtype == tf.uint64
    assert len(list(dataset)) == 1


@pytest.mark.parametrize(("shards", "readers"), [(3, 4), (4, 2), (17, 2)])
def test_readers_share_every_transition_once(source_of, shards, readers):
    lengths = range(1, 20)
    source = source_of(counters(*lengths), shards)
    shares = [
        values(rd.tf_dataset(source, 8, epochs=1, seed=n, shard=(n, readers)))
        for n in range(readers)
    ]
    assert all(shares)
    assert sorted(itertools.chain(*shares)) == counter_values(*lengths)


def test_shards_without_a_manifest_are_shared_and_numbered(tmp_path):
    write_with_tf(tmp_path, [stored_rows(0, 2)], [], [stored_rows(n, 2) for n in range(1, 6)])
    for reader in range(4):
        batch = from_tf(
            rd.tf_dataset(tmp_path, 8, epochs=1, shard=(reader, 4), extras="episode_index")
        )
        assert set(batch.extras["episode_index"]) == set(range(reader, 6, 4))
        assert list(batch.extras["episode_index"]) == list(batch.observation["x"][:, 0] // 10_000)


def test_a_reader_without_episodes_ends_or_is_refused(source_of):
    source = source_of(counters(3, 3), 2)
    assert values(rd.tf_dataset(source, 2, epochs=2, shard=(2, 3))) == []
    with pytest.raises(ValueError, match="Reader 2 of 3 has no transitions"):
        rd.tf_dataset(source, 2, shard=(2, 3))


def test_the_order_is_the_same_with_1_thread_and_with_8(source_of):
    dataset = rd.tf_dataset(
        source_of(counters(*[20] * 90), 70), 16, shuffle_buffer_size=40, epochs=2
    )
    orders = []
    for threads in (1, 8):
        options = tf.data.Options()
        options.threading.private_threadpool_size = threads
        options.threading.max_intra_op_parallelism = threads
        orders.append(values(dataset.with_options(options)))
    assert orders[0] == orders[1] == values(dataset)
    assert sorted(orders[0]) == sorted(counter_values(*[20] * 90) * 2)


@pytest.mark.parametrize("buffer_size", [50, 500, 5000])
def test_it_mixes_as_well_as_a_sliding_buffer(tmp_path, buffer_size):
    def distinct(batches):
        return np.mean([len(set(np.ravel(batch) // 10_000)) for batch in batches])

    rd.save(counters(*[50] * 800), tmp_path, num_shards=20)
    ours = rd.tf_dataset(tmp_path, 200, shuffle_buffer_size=buffer_size, epochs=1)
    sliding = tf.data.Dataset.from_tensor_slices(counter_values(*[50] * 800)).shuffle(
        buffer_size, 0
    )
    assert distinct(s.data.observation["x"] for s in ours) >= distinct(sliding.batch(200))
    first = next(iter(ours)).data.observation["x"].numpy()
    assert len(set(first[:, 0] // 400_000)) >= 10  # Shards.


def test_the_graph_holds_no_python_and_runs_in_a_function(source_of):
    dataset = rd.tf_dataset(source_of(counters(5, 6)), 4, epochs=1, extras="return_to_go")
    variant = tf.data.experimental.to_variant(dataset)
    assert b"PyFunc" not in tf.raw_ops.DatasetToGraphV2(input_dataset=variant).numpy()
    iterator = iter(dataset)
    captured, passed = tf.function(lambda: next(iterator)), tf.function(lambda x: next(x))
    assert values([captured(), next(iterator), passed(iterator)]) == values(dataset)
    assert next(iterator, None) is None


def test_a_path_that_only_tensorflow_reads(tmp_path):
    rd.save(counters(3, 4), tmp_path, num_shards=2)
    tf.io.gfile.makedirs(f"ram://{tmp_path.name}")
    for path in tmp_path.iterdir():
        with tf.io.gfile.GFile(f"ram://{tmp_path.name}/{path.name}", "wb") as file:
            file.write(path.read_bytes())
    assert sorted(values(rd.tf_dataset(f"ram://{tmp_path.name}", 4, epochs=1))) == counter_values(
        3, 4
    )
    with pytest.raises(ValueError, match=r"no file system.*rd.load"):
        rd.tf_dataset("memory://data", 4)


def test_a_late_checksum_failure_is_tensorflows_error_and_load_locates_it(tmp_path):
    [path] = write_with_tf(tmp_path, [stored_rows(n, 3) for n in range(100)])
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)
    with pytest.raises(tf.errors.DataLossError):
        list(rd.tf_dataset(tmp_path, 4, epochs=1))
    with pytest.raises(rd.DataError, match="record 99"):
        rd.load(tmp_path)


def test_memory_levels_off_over_twenty_epochs(tmp_path):
    wide = counters(*[1000] * 50).replace(observation=lambda o: np.tile(o["x"], 100))  # 20 MB.
    rd.save(wide, tmp_path, num_shards=5)
    code = """
import resource, sys, rwrl_data as rd
for n, _ in enumerate(rd.tf_dataset(sys.argv[1], 1000, epochs=20), start=1):
    if n % 500 == 0:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""
    after_ten, after_twenty = map(int, run_python(code, tmp_path).split())
    assert after_twenty - after_ten < 100


def test_a_late_cut_within_a_header_is_found_on_opening(tmp_path):
    [path] = write_with_tf(tmp_path, [stored_rows(n, 3) for n in range(100)])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 100 * 80 + 5])
    with pytest.raises(rd.DataError, match=r"record 80: .*cut short"):
        rd.tf_dataset(tmp_path, 4)


def test_an_empty_leaf_and_a_stored_field_with_a_fixed_name(source_of):
    listed = [counter(0, 2, extras={"next_action": [7, 8], "none": np.zeros((2, 0), np.float32)})]
    source, extras = (
        source_of(rd.Episodes.from_episodes(listed)),
        ["next_action", "extras:next_action", "none"],
    )
    found = from_tf(rd.tf_dataset(source, 4, epochs=1, shuffle=False, extras=extras)).extras
    assert [found[name].tolist() for name in extras] == [[[1.5], [1.5]], [7, 8], [[], []]]
