"""Writing an HDF5 file. The library may crash, or go on with wrong values, if a write raises."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from rwrl_data.support.interrupts import uninterrupted

Item = TypeVar("Item")


@contextlib.contextmanager
def new_hdf5(path: Path, items: Iterable[Item]) -> Iterator[tuple[Any, Iterator[Item]]]:
    """Yields an `h5py.File`, and the items to write. Errors and Ctrl-C come between those."""
    import h5py

    with uninterrupted() as hold, _ShieldedFile(path) as raw, h5py.File(raw, "w") as file:

        def checked() -> Iterator[Item]:
            for item in hold.between(items):
                yield item
                raw.raise_failure()

        yield file, checked()


class _ShieldedFile(io.FileIO):
    """Holds back a failed write until `raise_failure`, or until it is closed."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._failure: OSError | None = None

    def write(self, content: Any) -> int:
        whole = left = memoryview(content).cast("B")
        try:
            while len(left) and not self._failure:
                left = left[super().write(left) :]
        except OSError as error:
            self._failure = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error.with_traceback(None)
            return 0

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def __exit__(self, *_: object) -> None:
        self.close()
        self.raise_failure()
