"""The names of `rl_unplugged.rwrl`. TensorFlow loads with the first call that needs it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rwrl_data.environments.domain import action_roc_constraint
from rwrl_data.environments.settings import environment
from rwrl_data.formats.files import PathLike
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
        seed: fixes the order. None draws one.
        allow_missing: read the shards that are there, though others are missing.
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
    """{key: FixedLenFeature([num_timesteps, width])} for a serialized episode. Eager only."""
    from rwrl_data.pipelines.tfdata import one_example

    return one_example.feature_description(example, num_timesteps)


def tf_example_to_reverb_sample(
    example: "tf.Tensor",
    feature_description: Mapping[str, Any],
    num_timesteps: int = DEFAULT_NUM_TIMESTEPS,
) -> "tf.data.Dataset":
    """One serialized episode's samples, in order, as `dataset` gives them."""
    from rwrl_data.pipelines.tfdata import one_example

    return one_example.episode_samples(example, feature_description, num_timesteps)


def tree_deflatten_with_delimiter(flat_dict: Mapping[str, Any], delimiter: str = DELIMITER) -> Nest:
    """{'a:b:c': 1} as {'a': {'b': {'c': 1}}}."""
    return nests.unflatten((tuple(key.split(delimiter)), x) for key, x in flat_dict.items())


def get_slice_of_nested(nested: Nest, start: int, end: int) -> Nest:
    """`leaf[start:end]` of each leaf."""
    from rwrl_data.pipelines.tfdata import one_example

    return one_example.slice_rows(nested, start, end)


def repeat_last_and_append_to_nested(nested: Nest) -> Nest:
    """Each leaf with its last row once more."""
    from rwrl_data.pipelines.tfdata import one_example

    return one_example.repeat_last_row(nested)
