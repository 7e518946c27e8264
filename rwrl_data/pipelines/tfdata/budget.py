"""How a graph shares out its `memory`."""

import dataclasses

from rwrl_data.support.arguments import parse_bytes, settle, whole_number

# A block is held in its parsed parts and whole, while the one before is still being read. The rest
# is for the records in hand, which may be most of a block, and for what the allocator keeps.
_COPIES_OF_A_BLOCK = 7
# TensorFlow itself takes this much to run any pipeline. A small budget can't cover it all.
_RUNTIME_BYTES, _RUNTIME_SHARE = 150_000_000, 0.4
_BATCH_SHARE = 0.05
_BATCHES_HELD = 5  # At the least: the caller's, one ahead, and one in the making with its parts.
_MOST_PREFETCHED_BATCHES = 16
_MOST_CHUNK_BYTES = 2**21


@dataclasses.dataclass(frozen=True)
class Budget:
    """The options `memory` and `shuffle_buffer_size`, and the sizes that follow from them."""

    memory: str | int = "2GB"
    shuffle_buffer_size: int = 100_000
    bytes: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        size = whole_number("shuffle_buffer_size", self.shuffle_buffer_size)
        settle(self, bytes=parse_bytes(self.memory), shuffle_buffer_size=size)

    @staticmethod
    def enough_for(block_bytes: int, batch_bytes: int) -> float:
        """The least `memory` that allows blocks of `block_bytes`."""
        needed = block_bytes * _COPIES_OF_A_BLOCK + _BATCHES_HELD * batch_bytes
        return min(needed / (1 - _RUNTIME_SHARE), needed + _RUNTIME_BYTES) / (1 - 2 * _BATCH_SHARE)

    def block_bytes(self, batch_bytes: int) -> int:
        """The most that a block's episodes may take."""
        runtime = min(self.bytes * _RUNTIME_SHARE, _RUNTIME_BYTES)
        batches = max(self.bytes * _BATCH_SHARE, _BATCHES_HELD * batch_bytes)
        return int(max(self.bytes - runtime - batches, 0) / _COPIES_OF_A_BLOCK)

    def chunk_size(self, sample_bytes: int) -> int:
        """How many samples are gathered at once."""
        return max(min(_MOST_CHUNK_BYTES, self.bytes // 100) // sample_bytes, 1)

    def prefetched(self, batch_bytes: int) -> int:
        fitting = int(self.bytes * _BATCH_SHARE) // max(batch_bytes, 1)
        return min(max(fitting, 1), _MOST_PREFETCHED_BATCHES)
