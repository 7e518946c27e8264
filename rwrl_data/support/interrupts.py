"""How a change to files or shared state survives Ctrl-C.

Such a change has two parts. The first checks and prepares, and changes nothing that others see, so
it may be interrupted anywhere. The second is short, can't fail on bad input, and runs within
`with uninterrupted():`.
"""

# `signal.signal` turns its result into an enum, which takes as long as adding a step to a buffer.
import _signal
import signal
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")

# Ctrl-C, and the signals by which a cluster or a closed terminal ends a job.
_SIGNALS = [int(x) for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class uninterrupted:
    """Puts off the signals' Python handlers, and so a `KeyboardInterrupt`, until the block ends."""

    __slots__ = ("_arrived", "_handlers", "_is_holding")

    def __enter__(self) -> "uninterrupted":
        self._handlers: dict[int, Any] = {}
        self._arrived: list[tuple[int, Any]] = []
        self._is_holding = True
        try:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._receive)
        except ValueError:  # This is not the main thread, so no handler runs on it.
            self._handlers.clear()
        except BaseException:  # A signal came before it was put off.
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for number, handler in self._handlers.items():
                _signal.signal(number, handler)
        finally:  # If one signal cuts the loop short, `_receive` passes the others on from now.
            self._release()

    def between(self, items: Iterable[Item]) -> Iterator[Item]:
        """The items. Signals get through while each is being made, which may take long."""
        try:
            self._release()
            for item in items:
                self._is_holding = True
                yield item
                self._release()
        finally:
            self._is_holding = True

    def _receive(self, number: int, frame: Any) -> None:
        if self._is_holding:
            self._arrived.append((number, frame))
        else:
            self._handlers[number](number, frame)

    def _release(self) -> None:
        self._is_holding = False
        while self._arrived:
            self._receive(*self._arrived.pop(0))
