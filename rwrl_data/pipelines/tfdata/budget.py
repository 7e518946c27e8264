"""How a graph shares out its `memory`."""

import dataclasses

from rwrl_data.support.arguments import parse_bytes, settle, whole_number

# A block is held as records, in the parser's buffers, as leaves and as slabs, while the one before
# is still being read; and the allocator keeps some of what is freed.
_COPIES_OF_A_BLOCK = 7
_BLOCK_SHARE, _BATCH_SHARE = 0.85, 0.05
_BATCHES_HELD = 5  # At the least: the caller's, one ahead, and one in the making with its parts.
_MOST_PREFETCHED_BATCHES = 16
_MOST_CHUNK_BYTES = 2**21


@dataclasses.dataclass(frozen=True)
class Budget:
    """See `rd.tf_dataset`."""

    memory: str | int = "2GB"
    shuffle_buffer_size: int = 100_000
    bytes: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        size = whole_number("shuffle_buffer_size", self.shuffle_buffer_size)
        settle(self, bytes=parse_bytes(self.memory), shuffle_buffer_size=size)

    @staticmethod
    def enough_for(block_bytes: int, batch_bytes: int) -> float:
        """The inverse of `block_bytes`."""
        needed = block_bytes * _COPIES_OF_A_BLOCK
        return max(needed / _BLOCK_SHARE, needed + _BATCHES_HELD * batch_bytes)

    def block_bytes(self, batch_bytes: int) -> int:
        """The most that a block's episodes may take."""
        left = min(self.bytes * _BLOCK_SHARE, self.bytes - _BATCHES_HELD * batch_bytes)
        return int(max(left, 0) / _COPIES_OF_A_BLOCK)

    def chunk_size(self, sample_bytes: int) -> int:
        """How many samples are gathered at once."""
        return max(min(_MOST_CHUNK_BYTES, self.bytes // 100) // sample_bytes, 1)

    def prefetched(self, batch_bytes: int) -> int:
        fitting = int(self.bytes * _BATCH_SHARE) // max(batch_bytes, 1)
        return min(max(fitting, 1), _MOST_PREFETCHED_BATCHES)
