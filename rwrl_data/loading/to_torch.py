"""A loader of tensors, which is also a dataset for PyTorch's `DataLoader`."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from rwrl_data.loading.converted import ConvertedLoader
from rwrl_data.loading.loader import Loader, PositionedLoader
from rwrl_data.support import nests
from rwrl_data.support.errors import warn
from rwrl_data.transforms.frameworks import to_torch

_STATEFUL = (
    "Use it without workers, since it reads ahead on threads of its own; or save and load the "
    "state of torchdata's StatefulDataLoader."
)


class TorchLoader(ConvertedLoader, IterableDataset):  # type: ignore[misc]
    """See `Loader.to_torch`. A worker reads its part of the share, and has a position in that."""

    def __init__(self, loader: Loader[Any], device: Any) -> None:
        # What "cuda" means differs between threads.
        device = torch.empty(0, device="cpu" if device is None else device).device
        super().__init__(loader, device, device.type == "cpu")
        self._process, self._has_ended = os.getpid(), False
        self._worker_starts = torch.zeros((), dtype=torch.int64).share_memory_()

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {"_process": self._process, "_worker_starts": self._worker_starts}
        return TorchLoader, (self._loader, self._device), kept

    def get_state(self) -> dict[str, Any]:
        self._enter_worker()
        if get_worker_info() is None and self._worker_starts:
            raise RuntimeError(f"Only the DataLoader's workers know their positions. {_STATEFUL}")
        return super().get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._enter_worker(is_resuming=True)
        super().set_state(state)
        self._has_ended = False

    state_dict, load_state_dict = get_state, set_state

    def __iter__(self) -> "TorchLoader":
        """As with any dataset, a loop after the last batch begins anew."""
        self._enter_worker()
        if self._has_ended and isinstance(self._loader, PositionedLoader):
            self._loader._position, self._has_ended = self._loader._part()._position, False
            self._warn_of_repeat()
        return self

    def _next(self) -> Any:
        try:
            batch = super()._next()
        except StopIteration:
            self._has_ended = True
            raise
        if self._device.type == "cuda":  # Its memory must not be reused while the learner reads it.
            for tensor in filter(torch.is_tensor, nests.leaves_in(batch)):
                tensor.record_stream(torch.cuda.current_stream(self._device))
        return batch

    def _sender(self) -> Callable[[Any], Any]:
        if self._device.type == "cuda" and self._runs_ahead:
            return functools.partial(_sent_on, torch.cuda.Stream(self._device))
        return functools.partial(to_torch, device=self._device)

    def _enter_worker(self, is_resuming: bool = False) -> None:
        """In a worker's copy, keeps only that worker's part."""
        worker, loader = get_worker_info(), self._loader
        if worker is None or self._process == os.getpid():
            return
        if not isinstance(loader, PositionedLoader) or loader._is_live:
            raise TypeError("A worker has only a copy of a buffer or sampler. Pass num_workers=0.")
        own = loader._part(worker.id, worker.num_workers)
        if loader._position != own._position:
            raise RuntimeError(f"Workers can't go on from the loader's own position. {_STATEFUL}")
        self._loader, self._process = own, os.getpid()
        if worker.id == 0:
            if self._worker_starts and not is_resuming:
                self._warn_of_repeat()
            self._worker_starts += 1

    def _warn_of_repeat(self) -> None:
        if isinstance(self._loader, PositionedLoader) and self._loader._order.shuffle:
            warn(
                "Each pass over this loader repeats the same batches. To train, leave out epochs= "
                "and loop over it once. To validate, pass shuffle=False."
            )


def _sent_on(stream: Any, batch: Any) -> Any:
    """On a stream of its own, the copy overlaps the learner's work. Only this thread waits."""
    with torch.cuda.stream(stream):
        return to_torch(batch, device=stream.device)
