"""A loader's batches as another framework's arrays, which a thread makes ahead of use."""

import abc
import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

from rwrl_data.loading.loader import Loader, PositionedLoader
from rwrl_data.support.interrupts import uninterrupted
from rwrl_data.support.threads import Job, ReadAhead
from rwrl_data.transforms.frameworks import to_jax


class ConvertedLoader(Loader[Any]):
    """The position stays that of `_loader`. The thread runs ahead on a copy of that loader."""

    def __init__(self, loader: Loader[Any], device: Any, is_on_host: bool) -> None:
        if isinstance(loader, ConvertedLoader):
            raise TypeError("This loader's batches are converted already. Convert the NumPy one.")
        self._loader, self._device = loader, device
        # On the host, handing small batches between threads would cost more than making them.
        is_worthwhile = loader._decodes or not is_on_host
        self._runs_ahead = (
            isinstance(loader, PositionedLoader) and is_worthwhile and not loader._is_live
        )
        self._jobs, self._number = ReadAhead[Any](threads=1, depth=1), 0
        self._job: Job[Any] | None = None
        self._copy: Any = None
        self._due: Any = None  # What the thread's next result is for; None if nothing.

    @abc.abstractmethod
    def _sender(self) -> Callable[[Any], Any]:
        """A function from a NumPy batch to the framework's. It must not refer to this loader."""

    def get_state(self) -> dict[str, Any]:
        return self._loader.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._loader.set_state(state)

    def close(self) -> None:
        self._due = None
        self._jobs.close()
        for loader in filter(None, (self._copy, self._loader)):
            loader.close()

    def __next__(self) -> Any:
        loader, start = self._loader, getattr(self._loader, "_position", None)
        try:
            return self._next()
        except BaseException:  # No batch was handed out, so none counts.
            if isinstance(loader, PositionedLoader) and not loader._is_live:
                loader._position = start
            raise

    def _next(self) -> Any:
        loader: Any = self._loader
        if not self._runs_ahead:
            return self._sender()(next(loader))
        due, self._due = self._due, None  # After any error, it starts from the position again.
        if due != (loader._position, loader._restores, os.getpid()):
            self._start(loader)
        batch, position = cast(Any, self._jobs.result(self._number, lambda _: self._job))
        with uninterrupted():
            loader._position, self._number = position, self._number + 1
            self._due = position, loader._restores, os.getpid()
        return batch

    def _start(self, loader: PositionedLoader[Any]) -> None:
        self.close()
        self._copy, self._number = loader._part(), 0
        self._copy._position = loader._position
        self._job = functools.partial(_next_with_position, self._copy, self._sender())


def _next_with_position(loader: PositionedLoader[Any], send: Callable[[Any], Any]) -> Any:
    return send(next(loader)), loader._position


class JaxLoader(ConvertedLoader):
    def __init__(self, loader: Loader[Any], device: Any) -> None:
        super().__init__(loader, device, sys.modules["jax"].default_backend() == "cpu")

    def _sender(self) -> Callable[[Any], Any]:
        # `jax.default_device` holds only for the thread that set it.
        device = self._device or sys.modules["jax"].config.jax_default_device
        return functools.partial(to_jax, device=None if isinstance(device, str) else device)
