"""What a format's writer is given.

A writer is a module with `write(content, target)`. It holds a few episodes at a time, writes whole
or not at all, and returns a sentence for each kind of thing that the format can't hold.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rwrl_data.files.locations import Location
from rwrl_data.files.staging import DatasetFiles, staged
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import Layout


class Content(NamedTuple):
    episodes: Iterator[RawEpisode]
    layout: Layout
    metadata: Mapping[str, Any]
    count_episodes: Callable[[], int] | None = None  # Without using them up.


@dataclasses.dataclass(frozen=True)
class Target:
    """Where to write, with the options of `rd.save`. `check_folder` may refuse the folder."""

    location: Location
    overwrite: bool = False
    num_shards: int | None = None
    compress: bool = False
    fps: float | None = None
    check_folder: Callable[[Location], object] = id

    def staged(self, dataset_files: DatasetFiles) -> contextlib.AbstractContextManager[Location]:
        """See `staging.staged`."""

        def checked_files(folder: Location) -> Sequence[Location]:
            self.check_folder(folder)
            return dataset_files(folder)

        return staged(self.location, self.overwrite, checked_files)

    def require_plain(self, format: str) -> None:
        if self.num_shards is not None or self.compress or not self.location.is_local:
            raise ValueError(
                f"The format {format!r} is written to a plain, local path, without num_shards "
                "and compress."
            )
