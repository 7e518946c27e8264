"""Test data whose values tell their place, and slow, obvious versions of the library's logic."""

import contextlib
import dataclasses
import functools
import http.server
import io
import os
import struct
import subprocess
import sys
import threading

import google_crc32c
import numpy as np
import tree

import rwrl_data as rd
from rwrl_data.store import kernel
from rwrl_data.store.backend import Backend

EXTRAS = ("next_action", "is_first", "is_last", "timestep", "episode_index", "return_to_go")


def backends():
    """The backends for NumPy arrays that are here, by name."""
    return {"twins": Backend(), **({"kernel": kernel.KernelBackend()} if kernel.compiled else {})}


def counter(number, steps, **options):
    """Observation t of episode e is 10,000·e + t; its action is that + 0.5, its reward + 0.25."""
    values = (10_000 * number + np.arange(steps + 1)).astype(np.float32)
    fields = {"reward": values[:-1] + 0.25, "discount": np.ones(steps)}
    observation = values[: steps + options.get("has_final_observation", True), None]
    return rd.Episode({"x": observation}, values[:-1, None] + 0.5, **{**fields, **options})


def counters(*lengths):
    return rd.Episodes.from_episodes(counter(e, steps) for e, steps in enumerate(lengths))


def counter_values(*lengths):
    return [10_000 * e + t for e, steps in enumerate(lengths) for t in range(steps)]


def random_values(rng, dtype, shape):
    if dtype == "text":
        return rng.choice(["", "go left", "größer", "a\0b", "<b>"], shape).astype(object)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=shape).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


DTYPES = ["float32"] * 3 + [
    "float64",
    "float16",
    "uint8",
    "int16",
    "uint32",
    "int64",
    "uint64",
    "bool",
]


def random_episodes(seed, *, text=True):
    """A list with random nesting, dtypes, lengths, endings, extras and info."""
    rng = np.random.default_rng(seed)
    shapes = [(), (1,), (3,), (2, 2), (20, 20, 3)]

    def spec(depth):
        if depth == 0 or rng.random() < 0.3:
            dtype = rng.choice(DTYPES + ["text"] * text)
            return [str(dtype), shapes[rng.integers(4 if dtype == "text" else 5)]]
        names = rng.choice(["a", "b", "a-1", "Z", "é", "x y"], rng.integers(1, 4), replace=False)
        return {str(name): spec(depth - 1) for name in names}

    def values(spec, rows):
        if isinstance(spec, dict):
            return {name: values(child, rows) for name, child in spec.items()}
        return random_values(rng, spec[0], (rows, *spec[1]))

    observation, action, note, state = spec(3), spec(1), spec(1), spec(1)
    has_state, episodes = seed % 2, []
    for number in range(rng.integers(1, 9)):
        steps = int(rng.choice([1, 2, 3, 7, 40])) + (number == 0)
        ending = str(rng.choice(["terminated", "truncated", "unfinished"]))
        discount = rng.choice([1, 1, 1, 0.5, 0], steps)
        discount[-1] = 0 if ending == "terminated" else 0.9
        has_final = bool(has_state or rng.random() < 0.5)
        extras = {"note": values(note, steps)}
        if has_state:
            extras["state"] = values(state, steps + 1)
        episodes.append(
            rd.Episode(
                values(observation, steps + has_final),
                values(action, steps),
                rng.normal(size=steps),
                discount,
                extras=extras,
                info={"n": number, "weights": rng.normal(size=2), "tag": ("<b>", None)},
                ending=ending,
                first_step=int(rng.choice([0, 0, 5])),
                has_final_observation=has_final,
            )
        )
    return episodes


def extras_of(episodes):
    aligned = ("state", "next_state") if "state" in episodes[0].extras else ()
    return (*EXTRAS, "note", *aligned)


def with_costs(episodes):
    """With the extra `costs`, whose leaves have several shapes and dtypes."""
    rng, kinds = np.random.default_rng(0), {"a": ("f4", ()), "b": ("f8", (2, 2)), "c": ("?", (3,))}

    def costs(steps):
        return {key: (rng.random((steps, *x)) * 3 // 1).astype(t) for key, (t, x) in kinds.items()}

    return [dataclasses.replace(x, extras={**x.extras, "costs": costs(len(x))}) for x in episodes]


def row(nest, index):
    return tree.map_structure(lambda x: x[min(index, len(x) - 1), ...], nest)


def reference_transitions(episodes, n_step=1, gamma=0.99, flat=False, extras=(), sums=()):
    """For each episode, a list of its transitions, by the definition."""

    def observe(episode, t):
        leaves = row(episode.observation, t)
        if not flat:
            return leaves
        return np.concatenate([x.ravel().astype(np.float32) for x in tree.flatten(leaves)])

    def summed(nest, t, weights):
        def total(x):
            terms = (w * x[t + k, ...].astype(float) for k, w in enumerate(weights))
            return np.asarray(sum(terms), np.float32)

        return tree.map_structure(total, nest)

    listed = []
    for index, episode in enumerate(episodes):
        count = len(episode) - (not episode.has_final_observation and episode.discount[-1] != 0)
        r, d = episode.reward.astype(float), episode.discount.astype(float)
        listed.append([])
        for t in range(count):
            m = min(n_step, count - t)
            known = {
                "next_action": row(episode.action, t + m),
                "is_first": np.bool_(episode.first_step + t == 0),
                "is_last": np.bool_(t == count - 1 and episode.ending != "unfinished"),
                "timestep": np.int64(episode.first_step + t),
                "episode_index": np.int64(index),
                "return_to_go": np.float32(sum(gamma**k * x for k, x in enumerate(r[t:]))),
                **row(episode.extras, t),
                "next_state": row(episode.extras.get("state", {}), t + m),
            }
            for name, values in episode.extras.items():
                if f"{name}_to_go" in extras:
                    known[f"{name}_to_go"] = summed(values, t, gamma ** np.arange(len(r) - t))
                if name in sums:
                    known[name] = summed(
                        values, t, [gamma**k * d[t : t + k].prod() for k in range(m)]
                    )
            transition = rd.Transition(
                observe(episode, t),
                row(episode.action, t),
                np.float32(sum(gamma**k * d[t : t + k].prod() * r[t + k] for k in range(m))),
                np.float32(gamma ** (m - 1) * d[t : t + m].prod()),
                observe(episode, t + m),
                {name: known[name] for name in (*extras, *sums)} or (),
            )
            listed[-1].append(transition)
    return listed


def stack(samples):
    return tree.map_structure(lambda *leaves: np.stack(leaves), *samples)


def join(batches):
    return tree.map_structure(lambda *leaves: np.concatenate(leaves), *batches)


def from_tf(dataset):
    """All the `data` of a finite tf.data dataset, as NumPy, with text as str."""
    decode = np.frompyfunc(bytes.decode, 1, 1)
    batches = (getattr(sample, "data", sample) for sample in dataset)
    joined = join([tree.map_structure(lambda x: x.numpy(), batch) for batch in batches])
    return tree.map_structure(lambda x: decode(x) if x.dtype == object else x, joined)


def assert_same(actual, expected, tolerance=0.0):
    """Equal nesting, shapes, dtypes and values."""
    tree.assert_same_structure(actual, expected)
    for (path, found), wanted in zip(
        tree.flatten_with_path(actual), tree.flatten(expected), strict=True
    ):
        found, wanted = np.asarray(found), np.asarray(wanted)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), path
        if tolerance and found.dtype == np.float32:
            np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=str(path))
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=str(path))


def assert_same_episodes(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        for name in ("observation", "action", "reward", "discount", "extras", "info"):
            assert_same(getattr(found, name), getattr(wanted, name))
        for name in ("ending", "first_step", "has_final_observation"):
            assert getattr(found, name) == getattr(wanted, name)


def stored_rows(number, steps):
    """The features in which the published files would hold `counter(number, steps)`."""
    values = 10_000 * number + np.arange(steps + 1.0)
    return {
        "observation:x": values,
        "action": np.r_[-1, values[:-1] + 0.5],
        "reward": np.r_[np.nan, values[:-1] + 0.25],
        "discount": np.r_[0, np.ones(steps)],
        "step_type": np.r_[0, np.ones(steps - 1), 2],
    }


def tf_example(features):
    import tensorflow as tf

    example = tf.train.Example()
    for key, values in features.items():
        example.features.feature[key].float_list.value.extend(np.ravel(values).tolist())
    return example.SerializeToString()


def write_with_tf(folder, *shards, options=None):
    """Each shard is a list of feature dicts. Returns the files."""
    import tensorflow as tf

    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"episodes.tfrecord-{n:05}-of-{len(shards):05}" for n in range(len(shards))]
    for path, shard in zip(paths, shards, strict=True):
        with tf.io.TFRecordWriter(str(path), options) as writer:
            for features in shard:
                writer.write(features if isinstance(features, bytes) else tf_example(features))
    return paths


def header(length):
    """A TFRecord header with a valid checksum."""
    crc = google_crc32c.value(struct.pack("<Q", length))
    return struct.pack("<QI", length, ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def replay_errors(episode):
    """Sets our cartpole to each observation, and compares the velocity after that step's action."""
    env, errors = rd.environment(None, "cartpole", "swingup"), []
    position, velocity = episode.observation["position"], episode.observation["velocity"]
    env.reset()
    for t, action in enumerate(episode.action):
        with env.physics.reset_context():
            env.physics.data.qpos[:] = position[t, 0], np.arctan2(position[t, 2], position[t, 1])
            env.physics.data.qvel[:] = velocity[t]
        errors.append(np.abs(env.step(action).observation["velocity"] - velocity[t + 1]).max())
    return np.array(errors)


def files_in(folder):
    """The bytes of every file below a folder, hidden ones too."""
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def without_keras(environment=os.environ):
    """Keras takes half of TensorFlow's import. This sends it to `tf_keras`, which is absent."""
    return {**environment, "TF_USE_LEGACY_KERAS": "1"}


def run_python(code, *arguments, **options):
    """The output of a fresh interpreter."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    options["env"] = without_keras(options.get("env", os.environ))
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.strip()


class RangeHandler(http.server.SimpleHTTPRequestHandler):
    """Python's file server, plus the range requests that every real one answers."""

    def send_head(self):
        self.server.requests.append((self.command, self.path, self.headers["Range"]))
        if not self.headers["Range"]:
            return super().send_head()
        start, _, stop = self.headers["Range"].removeprefix("bytes=").partition("-")
        with open(self.translate_path(self.path), "rb") as file:
            size = file.seek(0, 2)
            file.seek(int(start))
            content = file.read(int(stop) + 1 - int(start) if stop else -1)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{int(start) + len(content) - 1}/{size}")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return io.BytesIO(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def http_server(folder, handler=RangeHandler):
    """Serves a folder on loopback. The server has `url` and the list `requests`."""
    make = functools.partial(handler, directory=str(folder))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), make) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        server.handle_error = lambda *_: None
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
