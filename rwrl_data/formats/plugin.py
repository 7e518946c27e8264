"""`rd.Format`: a format that another package adds, and the reader that serves it."""

import abc
import functools
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rwrl_data.core.episode import Episode
from rwrl_data.files.bad_content import wrap_errors
from rwrl_data.files.locations import Location
from rwrl_data.formats.decoded import DecodedReader, Encoded
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.request import OnFault, Request
from rwrl_data.support.arrays import Array


class Format(abc.ABC):
    """A format of your own. Subclass it, and write `name`, `recognises`, `__len__` and `episode`.

    Pass the class as `format=`, or name it in an entry point of the group "rwrl_data.formats".
    Caching, streaming, splitting, validation and conversion then work on its files.

    Args:
        path: the local file or folder to read.

    Attributes:
        name: what `format=` and `Dataset.format` call it.
        metadata: facts about the whole set, in JSON's types and arrays. Set it in `__init__`.

    Example:
        >>> class Walks(rd.Format):
        ...     name = "walks"
        ...     recognises = classmethod(lambda cls, path: path.suffix == ".walks")
        ...     def __len__(self):
        ...         return len(np.loadtxt(self.path))
        ...     def episode(self, index):
        ...         x = np.loadtxt(self.path)[index]
        ...         return rd.Episode(x, np.diff(x), reward=x[1:], discount=np.ones(len(x) - 1))
        >>> np.savetxt("two.walks", [[0, 1, 3], [0, 2, 4]])
        >>> rd.load("two.walks", format=Walks).returns().tolist()
        [4.0, 6.0]
    """

    name: ClassVar[str]
    metadata: Mapping[str, Any] = {}

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    @abc.abstractmethod
    def recognises(cls, path: Path) -> bool:
        """Whether a path is of this format. It is asked before the built-in formats are.

        Args:
            path: a local file or folder that exists.

        Returns:
            True only for this format's own data. It should be quick: a name, or a few bytes.

        Example:
            >>> recognises = classmethod(lambda cls, path: (path / "walks.json").exists())
        """

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of episodes."""

    @abc.abstractmethod
    def episode(self, index: int) -> Episode:
        """Reads one episode. Calls come in any order, but never two at once.

        Args:
            index: within [0, len(self)).

        Returns:
            An `Episode` in new arrays, with the same spec as every other. An exception becomes a
            `DataError` that names the episode, and that `skip_damaged` skips.

        Example:
            >>> def episode(self, index):
            ...     return rd.Episode(**np.load(self.path / f"{index}.npz"))
        """

    def files(self) -> Sequence[Path]:
        """The files that the episodes depend on. If one changes, a cache is rebuilt.

        Returns:
            By default the file itself, or every file below the folder.

        Example:
            >>> def files(self):
            ...     return sorted(self.path.glob("*.npz"))
        """
        if not self.path.is_dir():
            return [self.path]
        return sorted(file for file in self.path.rglob("*") if file.is_file())


@functools.cache
def reader_class(format: type[Format]) -> type[Reader]:
    """The reader by which a `Format` joins the built-in ones."""
    if not (isinstance(format, type) and issubclass(format, Format)):
        raise TypeError(f"{format!r} is no subclass of rd.Format.")
    if not isinstance(name := getattr(format, "name", None), str):
        raise TypeError(f"{format.__qualname__} needs a name, such as name = 'walks'.")
    facts = {"name": name, "title": name, "looks_like": f"by {format.__module__}"}
    return type(f"{format.__name__}Reader", (_PluginReader,), {**facts, "format": format})


class _PluginReader(DecodedReader):
    format: ClassVar[type[Format]]
    boundaries = "as the format gives them"

    @classmethod
    def claims(cls, request: Request) -> bool:
        if not _is_local_path(request):
            return False
        with wrap_errors(f"{request.name}: {cls.format.__qualname__}.recognises"):
            return bool(cls.format.recognises(Path(request.single.path)))

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        if not _is_local_path(request):
            raise ValueError(f"{request.name}: {self.name!r} reads one local file or folder.")
        with wrap_errors(request.name):
            self._opened = self.format(Path(request.single.path))
            files = self._opened.files()
            self.num_stored, self.metadata = len(self._opened), dict(self._opened.metadata)
        listed = {file.name for file in request.files}
        own = (x for x in map(Path, files) if _is_listed(x, Path(request.single.path), listed))
        self.files = [Location.of(file).pinned() for file in own]
        # With the format's code among the sidecars, changing that code rebuilds a cache.
        code = getattr(sys.modules.get(self.format.__module__), "__file__", None)
        self.sidecars = [Location.of(code)] if code else []
        self._one_at_a_time = threading.Lock()
        self.layout = self.first_layout()

    @property
    def numbers(self) -> Array:
        return self.contents.numbers if self.request.on_fault else np.arange(self.num_stored)

    def encoded(self, numbers: Array | None, on_fault: OnFault) -> Iterator[Encoded]:
        self.verify()
        for number in range(self.num_stored) if numbers is None else numbers.tolist():
            yield Encoded(number, f"{self.request.name}, episode {number}", None)

    def decode(self, stored: Encoded) -> Episode:
        with self._one_at_a_time:
            episode = self._opened.episode(stored.number)
        if not isinstance(episode, Episode):
            raise TypeError(f"episode() returned a {type(episode).__name__}, not an rd.Episode.")
        return episode


def _is_local_path(request: Request) -> bool:
    return request.arrays is None and request.single.is_local and request.single.exists()


def _is_listed(file: Path, folder: Path, names: set[str]) -> bool:
    """False for what the folder's listing leaves out: hidden files, and a cache that lies in it."""
    return folder not in file.parents or file.relative_to(folder).parts[0] in names
