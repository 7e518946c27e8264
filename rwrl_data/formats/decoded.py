"""What Minari, RLDS and plug-ins share: whole episodes, which other code decodes one by one."""

import abc
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.core.episode import Episode, raw_episode
from rwrl_data.files.bad_content import wrap_errors
from rwrl_data.files.locations import ChangedError
from rwrl_data.files.tfrecord.records import Origin
from rwrl_data.formats.reader import Contents, Placed, Reader, Units
from rwrl_data.formats.renaming import rename_keys
from rwrl_data.formats.request import OnFault
from rwrl_data.store.layout import Layout
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError
from rwrl_data.support.nests import Path
from rwrl_data.support.progress import progress


class Encoded(NamedTuple):
    number: int
    place: str
    content: Any  # What `decode` needs to read the episode.
    origin: Origin | None = None  # Of a record.


class DecodedReader(Reader):
    """The first sound episode gives the layout, and every other one must have it."""

    num_stored: int

    @abc.abstractmethod
    def encoded(self, numbers: Array | None, on_fault: OnFault) -> Iterator[Encoded]:
        """These episodes, or all. An item's content is valid only until the next is taken."""

    @abc.abstractmethod
    def decode(self, stored: Encoded) -> Episode | None:
        """Returns None, after a warning, to leave the episode out. Any error counts as damage."""

    def undamaged_contents(self) -> Contents:
        """`contents`. A format that can tell it without decoding overrides this."""
        return super().contents

    @functools.cached_property
    def contents(self) -> Contents:
        # Only decoding tells which episodes are damaged.
        return super().contents if self.request.on_fault else self.undamaged_contents()

    def units(self) -> Units:
        return Units.of(np.ones(self.num_stored))

    def least_rows(self) -> int:
        some = itertools.islice(self._episodes(None, lambda _: None), 2)
        return self.num_stored * min(len(episode) for _, episode in some)

    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        if numbers is not None:
            yield from self._checked(self.encoded(numbers, self.fault))
            return
        with progress("Reading", self.num_stored, " episodes") as bar:
            for placed in self._checked(self.encoded(None, self.fault)):
                yield placed
                bar.update(1)

    def verify(self) -> None:
        super().verify()
        for file in self.sidecars:
            if file.is_local:
                file.verify()

    def first_layout(self, remedy: str = "") -> Layout:
        # Faults wait until reading, so that validation can report them all.
        faults: list[DataError] = []
        for _, episode in self._episodes(None, faults.append):
            return episode.layout()
        empty = DataError(f"{self.request.name} holds no episode with a step.{remedy}")
        raise faults[0] if faults else empty

    def _checked(self, encoded: Iterator[Encoded]) -> Iterator[Placed]:
        for (number, place, *_), episode in self._decoded(encoded, self.fault):
            if difference := self.layout.difference(episode.layout()):
                self.fault(self.unlike_first(place, difference))
            else:
                yield Placed(number, place, raw_episode(episode))

    def _episodes(
        self, numbers: Array | None, on_fault: OnFault
    ) -> Iterator[tuple[Encoded, Episode]]:
        return self._decoded(self.encoded(numbers, on_fault), on_fault)

    def _decoded(
        self, encoded: Iterator[Encoded], on_fault: OnFault
    ) -> Iterator[tuple[Encoded, Episode]]:
        for stored in encoded:
            episode = None
            with self.reporting(stored.place, on_fault):
                episode = self.decode(stored)
            if episode is not None:
                yield stored, episode

    @contextlib.contextmanager
    def reporting(self, place: str, on_fault: OnFault) -> Iterator[None]:
        """Hands whatever goes wrong in the block to `on_fault`, with the place."""
        try:
            with wrap_errors(place):
                yield
        except ChangedError:
            raise
        except limits.LimitError as error:
            raise limits.LimitError(f"{place}: {error}") from None
        except DataError as error:
            on_fault(error)


def renamed_paths(paths: Iterable[Path], rename: Mapping[str, str] | None) -> dict[Path, Path]:
    """Each path's new one. In `rename`, '/' separates the levels."""
    by_key = {"/".join(path): path for path in paths}
    return {
        by_key[old]: by_key[old] if new == old else tuple(new.split("/"))
        for new, old in rename_keys(by_key, rename).items()
    }
