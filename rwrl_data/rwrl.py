"""The names of `rl_unplugged.rwrl`. TensorFlow loads with the first call that needs it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rwrl_data.environments.domain import action_roc_constraint
from rwrl_data.environments.making import environment
from rwrl_data.files.locations import PathLike
from rwrl_data.formats.rwrl.published import find_folder
from rwrl_data.support import nests
from rwrl_data.support.nests import DELIMITER, Nest

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = [
    "DEFAULT_NUM_TIMESTEPS",
    "DELIMITER",
    "action_roc_constraint",
    "dataset",
    "environment",
    "get_slice_of_nested",
    "repeat_last_and_append_to_nested",
    "tf_example_to_feature_description",
    "tf_example_to_reverb_sample",
    "tree_deflatten_with_delimiter",
]

DEFAULT_NUM_TIMESTEPS = 1001


def dataset(
    path: PathLike,
    combined_challenge: str | None,
    domain: str,
    task: str,
    difficulty: str,
    num_shards: int | None = None,
    shuffle_buffer_size: int = 100_000,
    *,
    memory: str | int = "2GB",
    seed: int | None = None,
    allow_missing: bool = False,
) -> "tf.data.Dataset":
    """An endless, shuffled dataset of single `ReplaySample(info, data)`.

    `data` is (o_t, a_t, r_t, d_t, o_t+1, a_t+1). Scalars, the reward and the discount among them,
    have the shape (1,). An episode's last a_t+1 repeats its a_t.

    Args:
        path: the folder that holds the `combined_challenge_*` folders.
        combined_challenge: 'easy', or None or 'none'.
        domain: such as 'walker'.
        task: such as 'walk', with or without 'realworld_'.
        difficulty: 'easy', 'medium' or 'hard', or a folder such as '1_percent'.
        num_shards: the N of '-of-N'. Needed only where a folder holds several sets.
        shuffle_buffer_size: it mixes at least as well as `Dataset.shuffle` of this size.
        memory: the most that the graph holds, in bytes or as text such as '512MiB'. A warning says
            if that cuts the shuffle buffer.
        seed: fixes the order. None draws one.
        allow_missing: read the shards that are there, though others are missing.

    Returns:
        A `tf.data.Dataset`. Its `batch` works on many samples at once, and so do `map` and `filter`
        for a function that is stateless and vectorises.

    Raises:
        FileNotFoundError: there is no such set. The message lists what is there.
        DataError: a shard's first records are damaged. A later fault is TensorFlow's own error.

    Example:
        >>> env = rd.environment(None, "cartpole", "swingup", time_limit=0.1)
        >>> _ = rd.record(env, "random", "data", episodes=1)
        >>> samples = rwrl.dataset("data", None, "cartpole", "swingup", "100_percent")
        >>> next(iter(samples.map(lambda sample: sample.data[1]).batch(4))).shape.as_list()
        [4, 1]
    """
    from rwrl_data.pipelines.tfdata import drop_in, gfile
    from rwrl_data.pipelines.tfdata.budget import Budget

    root = gfile.tensorflow_location(path)
    folder = find_folder(root, combined_challenge, domain, task, difficulty)
    budget = Budget(memory, shuffle_buffer_size)
    return drop_in.sarsa_dataset(
        folder, budget, seed, num_shards=num_shards, allow_missing=allow_missing
    )


def tf_example_to_feature_description(
    example: "tf.Tensor", num_timesteps: int = DEFAULT_NUM_TIMESTEPS
) -> dict[str, Any]:
    """What `tf.io.parse_single_example` needs to parse an episode.

    Args:
        example: a serialized episode, as an eager tensor.
        num_timesteps: its number of rows, which is one more than its steps.

    Returns:
        {key: FixedLenFeature([num_timesteps, width])}.

    Raises:
        AssertionError: it runs in a graph.
        DataError: a feature has no whole number of values for each row.

    Example:
        >>> episode = rd.Episode(np.zeros(5, "f4"), np.zeros(4, "f4"), [1, 2, 4, 8], np.ones(4))
        >>> episodes = rd.Episodes.from_episodes([episode, episode])
        >>> episode = rd.Episode(np.zeros(5, "f4"), np.zeros(4, "f4"), [1, 2, 4, 8], np.ones(4))
        >>> rd.save([episode, episode], "shards")
        >>> import tensorflow as tf
        >>> [record, _] = tf.data.TFRecordDataset("shards/episodes.tfrecord-00000-of-00001")
        >>> rwrl.tf_example_to_feature_description(record, num_timesteps=5)["reward"].shape
        [5, 1]
    """
    from rwrl_data.pipelines.tfdata import one_example

    return one_example.feature_description(example, num_timesteps)


def tf_example_to_reverb_sample(
    example: "tf.Tensor",
    feature_description: Mapping[str, Any],
    num_timesteps: int = DEFAULT_NUM_TIMESTEPS,
) -> "tf.data.Dataset":
    """One serialized episode's samples. It also works in a graph, such as `interleave`'s.

    Args:
        example: the episode.
        feature_description: from `tf_example_to_feature_description`.
        num_timesteps: its number of rows, which is one more than its steps.

    Returns:
        A `tf.data.Dataset` of samples like those of `dataset`, in time order.

    Raises:
        ValueError: the description has another number of rows.

    Example:
        >>> episode = rd.Episode(np.zeros(5, "f4"), np.zeros(4, "f4"), [1, 2, 4, 8], np.ones(4))
        >>> episodes = rd.Episodes.from_episodes([episode, episode])
        >>> episode = rd.Episode(np.zeros(5, "f4"), np.zeros(4, "f4"), [1, 2, 4, 8], np.ones(4))
        >>> rd.save([episode, episode], "shards")
        >>> import tensorflow as tf
        >>> [record, _] = tf.data.TFRecordDataset("shards/episodes.tfrecord-00000-of-00001")
        >>> description = rwrl.tf_example_to_feature_description(record, 5)
        >>> len(list(rwrl.tf_example_to_reverb_sample(record, description, 5)))
        4
    """
    from rwrl_data.pipelines.tfdata import one_example

    return one_example.episode_samples(example, feature_description, num_timesteps)


def tree_deflatten_with_delimiter(flat_dict: Mapping[str, Any], delimiter: str = DELIMITER) -> Nest:
    """A dict whose keys are paths, as nested dicts.

    Args:
        flat_dict: that dict.
        delimiter: what separates the levels of a key.

    Returns:
        The nested dicts.

    Raises:
        ValueError: a key is both a value and a dict.

    Example:
        >>> rwrl.tree_deflatten_with_delimiter({"a:b": 1, "c": 2})
        {'a': {'b': 1}, 'c': 2}
    """
    return nests.unflatten((tuple(key.split(delimiter)), x) for key, x in flat_dict.items())


def get_slice_of_nested(nested: Nest, start: int, end: int) -> Nest:
    """Some rows of each leaf.

    Args:
        nested: tensors or arrays, in any nesting.
        start, end: the rows, as in a slice.

    Returns:
        The same nesting of `leaf[start:end]`.

    Example:
        >>> rwrl.get_slice_of_nested({"x": np.arange(4)}, 1, 3)
        {'x': array([1, 2])}
    """
    from rwrl_data.pipelines.tfdata import one_example

    return one_example.slice_rows(nested, start, end)


def repeat_last_and_append_to_nested(nested: Nest) -> Nest:
    """Each leaf with its last row once more.

    Args:
        nested: tensors or arrays, in any nesting.

    Returns:
        The same nesting of tensors.

    Example:
        >>> rwrl.repeat_last_and_append_to_nested({"x": np.arange(2)})["x"].numpy().tolist()
        [0, 1, 1]
    """
    from rwrl_data.pipelines.tfdata import one_example

    return one_example.repeat_last_row(nested)
