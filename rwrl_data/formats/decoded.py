"""Datasets whose episodes another library decodes, one at a time."""

import abc
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from rwrl_data.core.episode import Episode, raw_episode
from rwrl_data.formats.files import ChangedError, Location
from rwrl_data.formats.reader import Placed, Reader
from rwrl_data.store.layout import Layout
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError
from rwrl_data.support.limits import LimitError
from rwrl_data.support.progress import progress

OnFault: TypeAlias = Callable[[DataError], None]


class DecodedReader(Reader):
    """The first sound episode gives the layout, and every other one must have it."""

    num_episodes: int

    @abc.abstractmethod
    def encoded(self, on_fault: OnFault) -> Iterator[tuple[str, Any]]:
        """Each episode's place, and what `decode` needs to read it."""

    @abc.abstractmethod
    def decode(self, stored: Any) -> Episode:
        """Whatever this raises is taken for a fault of the file."""

    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        with progress("Reading", self.num_episodes, " episodes") as bar:
            for number, (place, episode) in enumerate(self._episodes(self.fault)):
                if difference := self.layout.difference(episode.layout()):
                    self.fault(DataError(f"{place}: {difference}, unlike in the first episode."))
                elif numbers is None or number in numbers:
                    yield Placed(number, place, raw_episode(episode))
                bar.update(1)

    def first_layout(self, folder: Location) -> Layout:
        # Faults wait until reading, so that validation can report them all.
        faults: list[DataError] = []
        for _, episode in self._episodes(faults.append):
            return episode.layout()
        raise faults[0] if faults else DataError(f"{folder} holds no episode.")

    def _episodes(self, on_fault: OnFault) -> Iterator[tuple[str, Episode]]:
        for place, stored in self.encoded(on_fault):
            try:
                with wrap_errors(place):
                    episode = self.decode(stored)
            except DataError as error:
                on_fault(error)
            else:
                yield place, episode


@contextlib.contextmanager
def wrap_errors(place: object, *passed_on: type[Exception]) -> Iterator[None]:
    """Libraries meet bad content with errors of every type. Here they become `DataError`s."""
    try:
        yield
    except (ImportError, MemoryError, PermissionError, ChangedError, LimitError, Warning):
        raise
    except passed_on:
        raise
    except KeyError as error:
        raise DataError(f"{place}: a key is missing: {error}") from error
    except Exception as error:
        raise DataError(f"{place}: {str(error) or type(error).__name__}") from error


def read_object(file: Location) -> dict[str, Any]:
    """A file that holds one JSON object."""
    with file.open() as stream:
        text = stream.read()
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file} is cut short or is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise DataError(f"{file} holds a {type(content).__name__}, not a JSON object.")
    return content
