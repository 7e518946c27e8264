"""What a format's writer is given.

A writer is a module with `write(content, target)`. It holds a few episodes at a time, writes whole
or not at all, and returns a sentence for each kind of thing that the format can't hold. One that
writes `in_parts` gets workers, and goes on after a kill.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rwrl_data.core.episode import decoded
from rwrl_data.files.locations import Location
from rwrl_data.files.staging import DatasetFiles, check_target, staged
from rwrl_data.formats.passes.parts import Part
from rwrl_data.formats.passes.resuming import PartFiles, Written, written_parts
from rwrl_data.formats.passes.running import Pass
from rwrl_data.formats.reader import Reader
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import Layout
from rwrl_data.support.workers import Workers


class Content(NamedTuple):
    episodes: Iterator[RawEpisode]
    layout: Layout
    metadata: Mapping[str, Any]
    count_episodes: Callable[[], int] | None = None  # Without using them up.
    reader: Reader | None = None  # Of the same episodes, unless they can be read only once.

    def with_frames_only_for(self, layout: Layout) -> "Content":
        """With the leaves decoded that `layout` doesn't have as encoded."""
        episodes = (
            (
                {path: x if path in layout.encoded else decoded(x) for path, x in leaves.items()},
                entry,
            )
            for leaves, entry in self.episodes
        )
        return self._replace(episodes=episodes, layout=layout)


@dataclasses.dataclass(frozen=True)
class Target:
    """Where to write, with the options of `rd.save`. `check_folder` may refuse the folder."""

    location: Location
    overwrite: bool = False
    num_shards: int | None = None
    compress: bool = False
    fps: float | None = None
    check_folder: Callable[[Location], object] = id
    workers: Workers = None

    def staged(self, dataset_files: DatasetFiles) -> contextlib.AbstractContextManager[Location]:
        """See `staging.staged`."""
        return staged(self.location, self.overwrite, self._checked(dataset_files))

    def _checked(self, dataset_files: DatasetFiles) -> DatasetFiles:
        def checked_files(folder: Location) -> Sequence[Location]:
            self.check_folder(folder)
            return dataset_files(folder)

        return checked_files

    def require_plain(self, format: str) -> None:
        if self.num_shards is not None or self.compress or not self.location.is_local:
            raise ValueError(
                f"The format {format!r} is written to a plain, local path, without num_shards "
                "and compress."
            )


# From a part's episodes, its number and its files, to what the merge needs, in JSON's types.
ContentWriter = Callable[[Content, int, PartFiles], Any]


@contextlib.contextmanager
def in_parts(
    content: Content,
    target: Target,
    dataset_files: DatasetFiles,
    parts: Sequence[Part],
    write: ContentWriter,
) -> Iterator[tuple[Location, list[Written]]]:
    """Writes each part. Yields the stage of `Target.staged` and the parts, for the block to merge.

    `parts` are of `content.reader`. `write` must pickle.
    """
    reader = content.reader
    if reader is None or (len(parts) == 1 and target.workers is None):
        with target.staged(dataset_files) as stage:
            files = PartFiles(stage, "0-")
            yield stage, [Written(write(content, 0, files), files)]
        return
    location = check_target(target.location, target.overwrite, target._checked(dataset_files))
    job = Pass[Any](reader, parts, target.workers, "Writing")
    settings = [
        getattr(write, "func", write).__module__,
        target.num_shards,
        target.compress,
        target.fps,
    ]
    own = functools.partial(_write_part, write, content.layout)
    with (
        written_parts(job, own, location, settings) as written,
        target.staged(dataset_files) as stage,
    ):
        yield stage, written


def _write_part(
    write: ContentWriter, layout: Layout, part: Reader, number: int, files: PartFiles
) -> Any:
    content = Content(part.raw_episodes(), part.layout, part.metadata_for_copy(), None, part)
    return write(
        content.with_frames_only_for(layout) if part.layout.encoded else content, number, files
    )
