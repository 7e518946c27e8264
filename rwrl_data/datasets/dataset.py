"""`Dataset`: episodes in files of any format, with the options by which they are read."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from rwrl_data.core.episode import Episode, episode_of
from rwrl_data.core.episodes import Episodes
from rwrl_data.datasets.opening import open_path
from rwrl_data.files.locations import ChangedError, Location, PathLike
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.request import ReadOptions
from rwrl_data.store.layout import Spec
from rwrl_data.support.arrays import checked_indices
from rwrl_data.support.errors import printable


class Dataset:
    """Episodes in files, as `rd.open_dataset` gives them. It is accepted wherever a path is.

    `len(dataset)` counts the episodes, which for some formats takes a pass over them. Iterating
    and `dataset[i]` read one `Episode` at a time. If its files are replaced, reading is an error.

    Example:
        >>> rd.save(rd.Episodes.example(), "shards")
        >>> dataset = rd.open_dataset("shards")
        >>> dataset.format, len(dataset), dataset[-1]
        ('shards', 2, Episode(4 steps, truncated, return 15))
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    @property
    def format(self) -> str:
        """Its name, as `format=` takes it."""
        return self._reader.name

    @property
    def spec(self) -> Spec:
        """The shapes and dtypes of one step."""
        return self._reader.layout.spec()

    @property
    def metadata(self) -> dict[str, Any]:
        """Facts about the whole set."""
        return dict(self._reader.metadata)

    @property
    def warnings(self) -> list[str]:
        """The `DataWarning`s that reading has given so far."""
        return list(self._reader.request.warnings)

    def __len__(self) -> int:
        return len(self._reader.contents.numbers)

    def __iter__(self) -> Iterator[Episode]:
        return map(episode_of, self._reader.raw_episodes())

    def __getitem__(self, index: int) -> Episode:
        if isinstance(index, slice | list | np.ndarray):
            raise TypeError("A Dataset gives one episode at a time. Select from rd.load(dataset).")
        [episode] = self._reader.episodes_at(
            checked_indices([operator.index(index)], len(self), "episodes")
        )
        return episode_of(episode)

    def __repr__(self) -> str:
        request = self._reader.request
        # They may hold a password.
        options = {**request.options.changed(), "format": self.format, "storage_options": None}
        shown = "".join(f", {name}={x!r}" for name, x in options.items() if x is not None)
        return printable(f"Dataset({request.name!r}{shown})")

    def __reduce__(self) -> tuple[Any, ...]:
        request = self._reader.request
        path = request.given if request.arrays is None else request.arrays
        return _reopened, (path, request.options, _versions(self._reader))


Readable: TypeAlias = PathLike | Dataset | Mapping[str, Any]


def open_dataset(
    path: Readable,
    *,
    format: str | None = None,
    cache: PathLike | None = None,
    rename: Mapping[str, str] | None = None,
    time_limit: int | None = None,
    last_step: str = "drop",
    split: str | None = None,
    allow_missing: bool = False,
    skip_damaged: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Opens a dataset of any format. Without `cache`, it reads little more than the spec.

    A file is read rightly, or with a `DataWarning` that says what was guessed or lost, or refused.

    Args:
        path: a folder, a file, a glob or an fsspec URL; or a dict of flat arrays.
        format: 'shards', 'rl_unplugged', 'rlds', 'minari', 'd4rl', 'd3rlpy', 'ogbench', 'robomimic'
            or 'npz_episodes'. By default the files tell.
        cache: a local folder. The first opening packs the episodes there, and later ones map them
            at once, sharing the memory among processes. It is rebuilt if the files change.
        rename: new names for a file's arrays, such as {"dones": "terminals"}.
        time_limit: truncates flat arrays' episodes after so many steps, where no flag does.
        last_step: 'keep' makes a step of an episode's last row, where the format has that row for
            the final observation alone, but the data has a real action and reward in it.
        split: which part to read, where the dataset has several.
        allow_missing: read the shards that are there, though others are missing.
        skip_damaged: leave damaged records out, with a warning.
        storage_options: for the URL's fsspec file system.

    Returns:
        The `Dataset`.

    Raises:
        FileNotFoundError: no dataset is there.
        DataError: a file is damaged, missing from its set, past a limit, or of unclear meaning.
        ValueError: the format doesn't take an option.

    Example:
        >>> arrays = {"observations": np.arange(6.0), "actions": np.zeros(6), "rewards": np.ones(6)}
        >>> np.savez("flat.npz", **arrays, terminals=np.zeros(6))
        >>> dataset = rd.open_dataset("flat.npz", time_limit=3, cache="cache")
        >>> rd.load(dataset).lengths.tolist()
        [3, 3]
    """
    options = ReadOptions(
        format=format,
        cache=cache,
        rename=rename,
        time_limit=time_limit,
        last_step=last_step,
        split=split,
        allow_missing=allow_missing,
        skip_damaged=skip_damaged,
        storage_options=storage_options,
    )
    return Dataset(reader_of(path, **vars(options)))


def load(path: Readable, **options: Any) -> Episodes:
    """Reads a dataset of any format into memory, verifying every checksum; or maps its cache.

    Args:
        path: a folder, a file, a glob or an fsspec URL; a dict of flat arrays; or a `Dataset`.
        options: those of `open_dataset`, such as `cache`, `split` and `time_limit`. With
            `skip_damaged`, the result's `metadata["skipped_records"]` counts what was left out.

    Returns:
        The `Episodes`.

    Raises:
        FileNotFoundError: no dataset is there.
        DataError: a file is damaged, missing from its set, past a limit, or unlike the others.

    Example:
        >>> rd.save(rd.Episodes.example(), "shards")
        >>> rd.load("shards").returns().tolist()
        [15.0, 15.0]
    """
    reader = reader_of(open_dataset(path, **options))
    episodes = reader.load()
    if reader.request.options.skip_damaged:
        episodes.metadata["skipped_records"] = reader.request.skipped.records
    return episodes


def reader_of(source: Readable | Location, **options: Any) -> Reader:
    """For the library's own parts. A `Dataset` is opened anew only if `options` add to its own."""
    asked = ReadOptions(**options)
    if not isinstance(source, Dataset):
        return open_path(source, asked)
    request = source._reader.request
    if (merged := ReadOptions(**{**vars(request.options), **asked.changed()})) == request.options:
        return source._reader
    reader = open_path(request.given if request.arrays is None else request.arrays, merged)
    Reader.verify(source._reader)  # Of the files, also where its rows are cached.
    return reader


def _versions(reader: Reader) -> list[Any]:
    return [file.stamp and file.stamp.portable for file in reader.files]


def _reopened(path: Any, options: ReadOptions, versions: list[Any]) -> Dataset:
    reader = open_path(path, options)
    if _versions(reader) != versions:
        raise ChangedError.of(reader.request.name)
    return Dataset(reader)
