"""The file that HDF5 is written through."""

import io
from pathlib import Path
from typing import Any


class ShieldedFile(io.FileIO):
    """Holds back a failed write until it is asked or closed, since HDF5 may crash on one."""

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
