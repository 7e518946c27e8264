"""Single SARSA samples, in the shapes of the RL Unplugged loader."""

from typing import Any

import tensorflow as tf

from rwrl_data.core.nests import Nest
from rwrl_data.core.samples import Transition
from rwrl_data.formats.files import Location
from rwrl_data.loading.order import Order
from rwrl_data.pipelines.chunks import chunks
from rwrl_data.pipelines.graph import Wrapped, rebatch
from rwrl_data.pipelines.source import open_source
from rwrl_data.pipelines.transitions import TransitionSampler
from rwrl_data.views.fields import Fields

_ASSUMED_BATCH_SIZE = 512  # Only for the size of the blocks.


def sarsa_dataset(
    folder: Location, shuffle_buffer_size: int, seed: int | None, **options: Any
) -> tf.data.Dataset:
    """Endless and shuffled. `options` are those of `open_dataset`."""
    order = Order.checked(
        _ASSUMED_BATCH_SIZE, seed, shuffle=True, epochs=None, shard=(0, 1), drop_remainder=False
    )
    source = open_source(folder, **options)
    sampler = TransitionSampler(Fields(source.layout, extras="next_action"), _as_sarsa)
    return _Singles(chunks(source, sampler, order, shuffle_buffer_size))


def _as_sarsa(transition: Transition) -> tuple[Nest, ...]:
    sarsa = (*transition[:5], transition.extras["next_action"])
    return tuple(tf.nest.map_structure(lambda x: x[:, None] if x.shape.rank == 1 else x, sarsa))


class _Singles(Wrapped):
    """`chunks.unbatch()`, whose `batch` gives the same batches without making single samples."""

    def __init__(self, chunked: tf.data.Dataset) -> None:
        self._chunked = chunked
        super().__init__(chunked.prefetch(2).unbatch())

    def batch(self, batch_size: Any, drop_remainder: Any = False, *more: Any, **named: Any) -> Any:
        if type(batch_size) is int and batch_size > 0 and type(drop_remainder) is bool:
            return rebatch(self._chunked, batch_size, drop_remainder)
        return super().batch(batch_size, drop_remainder, *more, **named)
