"""The graph on TensorFlow's own engines: the tf.data service, tf.distribute and checkpoints."""

import collections
import concurrent.futures
import contextlib
import itertools
import json
import socket
import subprocess
import sys

import pytest
import tensorflow as tf

import rwrl_data as rd
from tests.support import counter_values, counters, run_python, without_keras

LENGTHS = [3 + n % 5 for n in range(140)]
WORKER = """
import sys, tensorflow as tf
service = tf.data.experimental.service
worker = service.WorkerServer(service.WorkerConfig(sys.argv[1], heartbeat_interval_ms=100))
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("shards")
    rd.save(counters(*LENGTHS), path, num_shards=130)
    return path


def values(samples):
    return [int(x) for sample in samples for x in sample.data.observation["x"].numpy()[:, 0]]


def test_the_data_service(folder):
    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    command = [sys.executable, "-c", WORKER, dispatcher.target.split("://")[1]]

    def distributed(**options):
        dataset = rd.tf_dataset(folder, 16, shuffle_buffer_size=10, **options)
        return dataset.apply(service.distribute(service.ShardingPolicy.DYNAMIC, dispatcher.target))

    with contextlib.ExitStack() as stack:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": without_keras()}
        workers = [stack.enter_context(subprocess.Popen(command, **options)) for _ in range(2)]
        for worker in workers:
            stack.callback(worker.kill)
        assert [worker.stdout.readline() for worker in workers] == [b"ready\n"] * 2
        assert sorted(values(distributed(epochs=1))) == counter_values(*LENGTHS)

        endless = iter(distributed())
        next(endless)
        workers[0].kill()
        assert set(values(itertools.islice(endless, 400))) == set(counter_values(*LENGTHS))
        del endless


def test_input_contexts_share_out_the_data(folder):
    contexts = [tf.distribute.InputContext(3, number, 3) for number in range(3)]
    shares = [values(rd.tf_dataset(folder, 8, epochs=1, shard=context)) for context in contexts]
    assert sorted(itertools.chain(*shares)) == counter_values(*LENGTHS)


def test_a_strategy_with_two_replicas(folder):
    code = """
import sys, tensorflow as tf, rwrl_data as rd
[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
samples = iter(strategy.distribute_datasets_from_function(
    lambda given: rd.tf_dataset(sys.argv[1], given.get_per_replica_batch_size(20), shard=given)
))
step = tf.function(lambda: strategy.run(lambda x: x.data.observation["x"][:, 0], [next(samples)]))
print([x.numpy().tolist() for _ in range(35) for x in strategy.experimental_local_results(step())])
"""
    batches = json.loads(run_python(code, folder))
    assert collections.Counter(map(len, batches)) == {10: 70}
    assert sorted(itertools.chain(*batches)) == counter_values(*LENGTHS)


def test_a_strategy_with_two_workers_shares_out_a_whole_dataset(folder):
    code = """
import json, os, sys
folder, index, *addresses = sys.argv[1:]
task = {"type": "worker", "index": int(index)}
os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
import tensorflow as tf, rwrl_data as rd
strategy = tf.distribute.MultiWorkerMirroredStrategy()
def share(source, **options):
    dataset = rd.tf_dataset(source, 64, epochs=3, **options)
    batches = strategy.experimental_distribute_dataset(dataset)
    own = (strategy.experimental_local_results(x.data.observation["x"])[0] for x in batches)
    return [x for batch in own for x in batch.numpy()[:, 0].tolist()]
print(json.dumps([share(folder), share(rd.load(folder)), share(folder, shard=(int(index), 2))]))
"""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        addresses = [f"127.0.0.1:{free.getsockname()[1]}" for free in (a, b)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        outputs = pool.map(lambda n: json.loads(run_python(code, folder, n, *addresses)), (0, 1))
        shares = list(zip(*outputs, strict=True))
    for first, second in shares:
        assert sorted(first + second) == sorted(counter_values(*LENGTHS) * 3)
    assert [list(map(len, pair)) for pair in shares[:2]] == [[1050, 1050]] * 2


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_checkpoint_restores_the_position(folder, tmp_path, in_memory):
    def make():
        source = rd.load(folder) if in_memory else folder
        return iter(rd.tf_dataset(source, 48, shuffle_buffer_size=10, epochs=2, n_step=2))

    iterator, saved, batches = make(), [], []
    for number in range(30):
        saved.append(tf.train.Checkpoint(data=iterator).write(str(tmp_path / str(number))))
        batches.append(next(iterator))
    restored = make()
    for position in (0, 1, 7, 14, 15, 29):
        tf.train.Checkpoint(data=restored).read(saved[position]).assert_consumed()
        assert values(restored) == values(batches[position:])


@pytest.mark.parametrize("module", ["raise OSError('undefined symbol')", "unrelated = True"])
def test_without_a_working_reverb_the_rest_works(folder, tmp_path, module):
    (tmp_path / "reverb.py").write_text(module)
    code = """
import sys, rwrl_data as rd
sys.path.insert(0, sys.argv[2])
print(len(next(iter(rd.tf_dataset(sys.argv[1], 4))).info))
from rwrl_data.cli.main import main
sys.stderr = sys.stdout
main(["serve", sys.argv[1]])
"""
    fields, message = run_python(code, folder, tmp_path).splitlines()
    assert fields == "5" and 'pip install ".[reverb]"' in message
