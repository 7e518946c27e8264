"""Locks for data that threads share and that a forked child inherits."""

import contextlib
import os
import threading
import weakref
from typing import Any, TypeAlias

Lock: TypeAlias = contextlib.AbstractContextManager[Any]

_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet()
_REGISTRY = threading.RLock()
_held_for_fork: list[Any] = []


def fork_safe_lock() -> Lock:
    """A reentrant lock. A child has only the forking thread, so a fork waits for all others."""
    lock = threading.RLock()
    with _REGISTRY:
        _LOCKS.add(lock)
    return lock


def _before_fork() -> None:
    # Waiting for one lock while holding another could deadlock with a thread that needs both.
    while True:
        _REGISTRY.acquire()
        _held_for_fork.append(_REGISTRY)
        for lock in list(_LOCKS):
            if not lock.acquire(timeout=0.1):
                break
            _held_for_fork.append(lock)
        else:
            return
        _after_fork()
        with lock:
            pass


def _after_fork() -> None:
    # Once the registry is released, another thread's fork may fill the list.
    held, _held_for_fork[:] = _held_for_fork[::-1], []
    for lock in held:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
