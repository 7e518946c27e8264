"""`tf_sequences`: runs of steps in the form that Acme's recurrent learners take."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rwrl_data.core.arguments import whole_number
from rwrl_data.core.samples import Step
from rwrl_data.core.selection import Names
from rwrl_data.loading.order import Order
from rwrl_data.pipelines.block import Alignment, Block, gather
from rwrl_data.pipelines.chunks import batched, chunks
from rwrl_data.pipelines.graph import Tensor
from rwrl_data.pipelines.source import GraphSource, open_source
from rwrl_data.pipelines.transitions import computed_extras, stored_extras
from rwrl_data.views.fields import Fields


def tf_sequences(
    source: GraphSource,
    batch_size: int,
    length: int,
    *,
    stride: int = 1,
    shuffle_buffer_size: int = 100_000,
    gamma: float = 0.99,
    flat: bool = False,
    keys: Names | None = None,
    extras: Names = (),
    seed: int | None = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    shard: tuple[int, int] = (0, 1),
    drop_remainder: bool = False,
    split: str | None = None,
    allow_missing: bool = False,
) -> tf.data.Dataset:
    """Bare batches with the fields of Acme's `Step`, each [B, length, ...], unpadded.

    An episode supplies T + 1 rows, the last holding its final observation and zeros. A sequence
    starts at every `stride`-th row from which it fits, so a stride above 1 may miss an episode's
    last steps. The other options are those of `tf_dataset`.
    """
    order = Order.checked(batch_size, seed, shuffle, epochs, shard, drop_remainder)
    opened = open_source(source, split=split, allow_missing=allow_missing)
    fields = Fields(opened.layout, gamma=gamma, flat=flat, keys=keys, extras=extras)
    sampler = _SequenceSampler(
        fields, whole_number("length", length), whole_number("stride", stride)
    )
    return batched(chunks(opened, sampler, order, shuffle_buffer_size), order)


class _SequenceSampler:
    def __init__(self, fields: Fields, length: int, stride: int) -> None:
        self.fields, self.rows_per_sample, self._stride = fields, length, stride
        self.noun = f"sequences of {length:,} rows"

    def counts(self, transitions: Tensor) -> Tensor:
        spare_rows = tf.cast(transitions, tf.int64) + 1 - self.rows_per_sample
        return tf.maximum(spare_rows // self._stride + 1, 0)

    def reader(self, block: Block, alignment: Alignment) -> Callable[[Tensor, Tensor], Step]:
        fields, computed = self.fields, computed_extras(block, alignment, self.fields)

        def read(numbers: Tensor, sequences: Tensor) -> Step:
            episodes = gather(block.table, numbers[:, None])
            steps = sequences[:, None] * self._stride + tf.range(
                self.rows_per_sample, dtype=tf.int64
            )
            rows, is_step = alignment.step_rows(episodes, steps), steps < episodes.transitions

            def zero_at_the_end(values: Tensor) -> Tensor:
                mask = is_step[(..., *[None] * (values.shape.rank - 2))]
                return tf.where(mask, values, tf.zeros_like(values))

            following = tf.minimum(steps + 1, episodes.transitions)
            extras: dict[str, Any] = {
                **stored_extras(block, alignment, fields, episodes, steps, following),
                **computed(episodes, steps),
            }
            for name in extras.keys() - self._extras_of_observations():
                extras[name] = tf.nest.map_structure(zero_at_the_end, extras[name])
            taken = gather((block.action, block.reward, block.discount), rows)
            return Step(
                gather(block.observation, episodes.start + steps),
                *tf.nest.map_structure(zero_at_the_end, taken),
                start_of_episode=episodes.first_step + steps == 0,
                extras=extras or (),
            )  # type: ignore[misc]

        return read

    def _extras_of_observations(self) -> set[str]:
        """Those that have a value in an episode's last row too."""
        aligned = (
            name
            for name, stored in self.fields.stored_extras.items()
            if not stored.at_next and all(leaf.per_observation for leaf in stored.leaves)
        )
        return {"is_first", "timestep", "episode_index", *aligned}
