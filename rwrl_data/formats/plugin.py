"""`rd.Format`: a format that another package adds, and the reader that serves it."""

import abc
import functools
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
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
from rwrl_data.support.errors import warn
from rwrl_data.support.fingerprint import fingerprint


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
    metadata: dict[str, Any]
    _modules: ClassVar[tuple[Location, ...]] = ()  # Its own and its bases', pinned at import.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
        if file and os.path.isfile(file):
            cls._modules = (*cls._modules, Location.of(file).pinned())

    def __init__(self, path: Path) -> None:
        self.path, self.metadata = path, {}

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
            `DataError` that names the episode, and that `skip_damaged` skips. Build one of
            vector rewards with `reward_weights`; those given to `open_dataset` then replace them.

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
        walked = os.walk(self.path, followlinks=True)
        return sorted(Path(folder, name) for folder, _, names in walked for name in names)


@functools.cache
def reader_class(format: type[Format]) -> type[Reader]:
    """The reader by which a `Format` joins the built-in ones."""
    if not (isinstance(format, type) and issubclass(format, Format)):
        raise TypeError(f"{format!r} is no subclass of rd.Format.")
    if not isinstance(name := getattr(format, "name", None), str):
        raise TypeError(f"{format.__qualname__} needs a name, such as name = 'walks'.")
    facts = {"name": name, "title": name, "looks_like": f"by {format.__module__}"}
    return type(f"{format.__name__}Reader", (_PluginReader,), {**facts, "format": format})


def code_of(format: type) -> str:
    """Tells classes of one name apart, as a notebook's cell or a function makes them."""
    parts: list[object] = []
    for base in format.__mro__[: format.__mro__.index(Format)]:
        for name, member in vars(base).items():
            function = getattr(member, "__func__", member)
            if code := getattr(function, "__code__", None):
                cells = [cell.cell_contents for cell in function.__closure__ or ()]
                parts += [name, code.co_code, code.co_consts, code.co_names, cells]
            elif not name.startswith("_") and isinstance(member, str | int | float | tuple):
                parts += [name, member]
    # Addresses and a notebook's file names differ from one process to the next.
    return re.sub(r" at 0x[^>]*>", ">", repr([format, parts]))


class _PluginReader(DecodedReader):
    format: ClassVar[type[Format]]
    boundaries = "as the format gives them"

    @classmethod
    def claims(cls, request: Request) -> bool:
        if not _is_local_path(request):
            return False
        try:
            return bool(cls.format.recognises(Path(request.given.path)))
        except Exception as error:  # One broken plug-in must not stop the reading of other formats.
            warn(f"{cls.format.__qualname__}.recognises failed, so it is passed over: {error!r}")
            return False

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        if not _is_local_path(request):
            raise ValueError(f"{request.name}: {self.name!r} reads one local file or folder.")
        with wrap_errors(f"{request.name}, in the class {self.format.__qualname__}"):
            self._opened = self.format(Path(request.given.path))
            files, self.num_stored = list(self._opened.files()), len(self._opened)
            self.metadata = dict(getattr(self._opened, "metadata", {}))
        self.files = [Location.of(x).pinned() for x in files if not request.is_in_cache(Path(x))]
        if request.options.cache is not None:  # New code or a new file rebuilds the cache.
            folders = {x.parent for x in self.files if x.parent.path.startswith(request.given.path)}
            watched = (x for x in folders if Path(x.path).resolve() != request.cache_folder)
            self.sidecars = [*self.format._modules, *watched]
            if edited := [x for x in self.format._modules if x.current_stamp() != x.stamp]:
                raise RuntimeError(f"{edited[0]} has changed since its import. Reload it to cache.")
        self.code = fingerprint((code_of(self.format), [x.stamp for x in self.format._modules]), [])
        self._one_at_a_time = threading.Lock()
        self.layout = self.first_layout()

    @property
    def numbers(self) -> Array:
        return self.contents.numbers if self.request.on_fault else np.arange(self.num_stored)

    def reads_in_any_order(self) -> bool:
        return True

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
    return request.arrays is None and request.given.is_local and request.given.exists()
