"""Which of a job's readers this process is. No framework is imported for that."""

import os
import sys
from typing import Any

from rwrl_data.support.errors import warn


def automatic_share() -> tuple[int, int]:
    """What `shard="auto"` means: the process's rank, and within that the DataLoader's worker."""
    worker = dataloader_worker()
    return part_of(_rank(), worker.id, worker.num_workers) if worker else _rank()


def part_of(share: tuple[int, int], part: int, parts: int) -> tuple[int, int]:
    """A share that has every `parts`-th item of `share`."""
    reader, readers = share
    return reader + readers * part, readers * parts


def dataloader_worker() -> Any:
    """PyTorch's `WorkerInfo`, or None outside a worker."""
    return getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)()


def _rank() -> tuple[int, int]:
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    # `jax.process_index` would start the back end, which takes a GPU that PyTorch may need.
    jax = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if jax and jax.client:
        return jax.process_id, jax.num_processes
    if (size := os.environ.get("WORLD_SIZE", "1")) != "1":
        warn(
            f'WORLD_SIZE is {size}, but no process group is started here, so with shard="auto" '
            "every process reads the same samples. Make the loader in the main process, after "
            "torch.distributed.init_process_group or jax.distributed.initialize."
        )
    return 0, 1
