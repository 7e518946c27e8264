"""`Dataset`: episodes in files of any format, with the options by which they are read."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast, overload

import numpy as np

from rwrl_data.core.episode import Episode, episode_of
from rwrl_data.core.episodes import Episodes, episode_indices, validation_mask
from rwrl_data.core.objectives import RewardWeights
from rwrl_data.datasets.imaging import refuse_too_many_pixels
from rwrl_data.datasets.opening import has_files_by_leaf, open_path
from rwrl_data.datasets.selection import Selection
from rwrl_data.files.locations import ChangedError, Location, PathLike
from rwrl_data.formats.plugin import Format
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.request import ImageSize, ReadOptions
from rwrl_data.store.layout import Names, Spec
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import counted, printable, warn
from rwrl_data.support.workers import Workers, checked_workers

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Dataset:
    """Episodes in files, as `rd.open_dataset` gives them. It is accepted wherever a path is.

    `len(dataset)` counts the episodes, which for some formats takes a pass over them. Iterating
    and `dataset[i]` read one `Episode` at a time. If its files are replaced, reading is an error.
    A slice, a mask or an array of integers picks a `Dataset`, and reads no episode.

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
        return len(self._reader.numbers)

    def __iter__(self) -> Iterator[Episode]:
        return map(episode_of, self._reader.raw_episodes())

    @overload
    def __getitem__(self, key: int | np.integer[Any]) -> Episode: ...
    @overload
    def __getitem__(self, key: slice | Sequence[int] | Array) -> "Dataset": ...
    def __getitem__(self, key: Any) -> "Episode | Dataset":
        indices = episode_indices(key, len(self))
        if indices.ndim:
            return Dataset(Selection(self._reader, indices))
        [episode] = self._reader.episodes_at(indices.reshape(1))
        return episode_of(episode)

    def split(self, validation: float, *, seed: int | None = 0) -> tuple["Dataset", "Dataset"]:
        """Draws whole episodes for a validation set: the same ones as `Episodes.split`.

        Args:
            validation: that set's share of the episodes. Between 0 and 1, each side gets one.
            seed: fixes the draw. None draws one.

        Returns:
            (training, validation). No episode is read.

        Raises:
            ValueError: both sides need an episode, and there is only one.

        Example:
            >>> rd.save(rd.Episodes.example(), "shards")
            >>> training, validation = rd.open_dataset("shards").split(0.1)
            >>> len(training), next(rd.stream(validation, 4)).reward.shape
            (1, (4,))
        """
        held_out = validation_mask(len(self), validation, seed)
        return self[~held_out], self[held_out]

    def __repr__(self) -> str:
        request = self._reader.request
        options = {**request.options.changed(), "format": self.format}
        options.pop("storage_options", None)  # They may hold a password.
        shown = "".join(f", {name}={value!r}" for name, value in options.items())
        part = "" if self._reader.selected is None else f"[{counted(len(self), 'episode')}]"
        return printable(f"Dataset({request.name!r}{shown}){part}")

    def __reduce__(self) -> tuple[Any, ...]:
        reader, request = self._reader, self._reader.request
        return _reopened, (request.source, request.options, _versions(reader), reader.selected)


Readable: TypeAlias = PathLike | Dataset | Mapping[str, Any]


def obeys_reading_options(function: _Function) -> _Function:
    """For a function whose first argument is a source, and that has options of `open_dataset`.

    The function can't tell `skip_damaged=False` from its default. This wrapper can, and opens a
    `Dataset` anew with the options that the caller wrote.
    """
    first = next(iter(inspect.signature(function).parameters))

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        source = arguments[0] if arguments else keywords.get(first)
        if isinstance(source, Episodes) and keywords.get("split") is not None:
            raise ValueError("Episodes have no splits by name. Write rd.load(path, split=...).")
        if not isinstance(source, Dataset):
            return function(*arguments, **keywords)
        written = {k: x for k, x in keywords.items() if hasattr(ReadOptions, k) and x is not None}
        written.pop("keys", None)  # For most of these functions, it is an option of the samples.
        if not arguments:
            del keywords[first]
        reader = reopened(source._reader, checked_workers(keywords.get("workers")), **written)
        return function(Dataset(reader), *arguments[1:], **keywords)

    return cast(_Function, call)


@obeys_reading_options
def open_dataset(
    path: Readable,
    *,
    format: str | type[Format] | None = None,
    cache: PathLike | None = None,
    rename: Mapping[str, str] | None = None,
    time_limit: int | None = None,
    last_step: str = "drop",
    split: str | None = None,
    allow_missing: bool = False,
    skip_damaged: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    keys: Names | None = None,
    images: str | None = None,
    image_size: ImageSize | None = None,
    image_fit: str = "stretch",
    reward_weights: RewardWeights | None = None,
    workers: Workers = None,
) -> Dataset:
    """Opens a dataset of any format. Without `cache`, it reads little more than the spec.

    A file is read rightly, or with a `DataWarning` that says what was guessed or lost, or refused.

    Args:
        path: a folder, a file, a glob or an fsspec URL; a dict of flat arrays; or a `Dataset`,
            whose options stay unless they are given here.
        format: 'shards', 'rl_unplugged', 'rlds', 'lerobot', 'minari', 'd4rl', 'd3rlpy', 'ogbench',
            'robomimic', 'libero', 'npz_episodes', 'aloha', 'zarr', 'maniskill', 'vd4rl',
            'rl_unplugged_atari' or 'rl_unplugged_dmlab'; or an `rd.Format`, or its name. By default
            the files tell.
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
        keys: the observation's leaves to read; ':' separates levels. The others' files may be
            missing.
        images: 'decoded' holds pixels. 'encoded' leaves frames in their files, and decodes them for
            each batch; it is the default for LeRobot, ALOHA, Zarr, Atari and DMLab. 'jpeg', with
            `cache`, encodes each frame again at quality 95, which is lossy but far quicker to
            read than video.
        image_size: (height, width) for every uint8 image of the observation, or a dict by leaf.
        image_fit: 'stretch', or 'pad' to keep the aspect, as in `rd.resize`.
        reward_weights: a number for each objective. A vector reward needs it: the vector becomes
            the extra `objectives`, and the reward its weighted sum. A dataset that has that extra
            already gets its rewards from these weights.
        workers: a number of processes or a `concurrent.futures.Executor`, to write the cache. The
            result doesn't depend on it, and the `Dataset` doesn't keep it.

    Returns:
        The `Dataset`.

    Raises:
        FileNotFoundError: no dataset is there.
        DataError: a file is damaged, missing from its set, past a limit, or of unclear meaning.
        ValueError: the format doesn't take an option, or `reward_weights` doesn't fit the data.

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
        keys=keys,
        images=images,
        image_size=image_size,
        image_fit=image_fit,
        reward_weights=reward_weights,
    )
    reader = reader_of(path, checked_workers(workers), **vars(options))
    if workers is not None and reader.request.options.cache is None:
        warn("workers= has no effect here, since it only writes a cache. Pass cache=FOLDER too.")
    return Dataset(reader)


def load(path: Readable, **options: Any) -> Episodes:
    """Reads a dataset of any format into memory, verifying every checksum; or maps its cache.

    Args:
        path: a folder, a file, a glob or an fsspec URL; a dict of flat arrays; or a `Dataset`.
        options: those of `open_dataset`, such as `cache`, `workers`, `split` and `images`. With
            `skip_damaged`, the result's `metadata["skipped_records"]` counts what was left out.

    Returns:
        The `Episodes`.

    Raises:
        FileNotFoundError: no dataset is there.
        DataError: a file is damaged, missing from its set, past a limit, or unlike the others.
        MemoryError: the decoded images can't fit in memory. It is raised before they are read.

    Example:
        >>> rd.save(rd.Episodes.example(), "shards")
        >>> rd.load("shards").returns().tolist()
        [15.0, 15.0]
    """
    reader = reader_of(open_dataset(path, **options))
    if reader.request.options.cache is None:
        refuse_too_many_pixels(reader)
    episodes = reader.load()
    if reader.request.options.skip_damaged:
        episodes.metadata["skipped_records"] = reader.request.skipped.records
    return episodes


def reader_of(source: Readable | Location, workers: Workers = None, **options: Any) -> Reader:
    """Opens a path. A `Dataset` keeps its own options where `options` have the default."""
    asked = ReadOptions(**options)
    if isinstance(source, Dataset):
        return reopened(source._reader, workers, **asked.changed())
    return open_path(source, asked, workers=workers)


def reader_for_samples(
    source: Readable | Location, sample_keys: Names | None, **options: Any
) -> Reader:
    """`reader_of`, which lets the files be missing of leaves that the samples leave out.

    Other formats are read whole, since the order of their samples, and so saved states, rest on it.
    """
    if (
        sample_keys is not None
        and not isinstance(source, Dataset)
        and has_files_by_leaf(source, ReadOptions(**options))
    ):
        options["keys"] = sample_keys
    return reader_of(source, **options)


def reopened(reader: Reader, workers: Workers = None, **changes: Any) -> Reader:
    """The same episodes with other options; `reader` itself if they change nothing."""
    before = reader.request.options
    options = dataclasses.replace(before, **changes)
    differing = {name for name, value in vars(options).items() if value != getattr(before, name)}
    if not differing:
        return reader
    harmless = {"cache", "storage_options", "reward_weights"}
    if not options.skip_damaged and not options.allow_missing:
        harmless |= {"keys", "images", "image_size", "image_fit"}
    if reader.selected is not None and (names := differing - harmless):
        raise ValueError(
            f"{min(names)}= may change which episodes there are. Give it to rd.open_dataset "
            "before selecting or splitting."
        )
    other = open_path(reader.request.source, options, workers=workers)
    Reader.verify(reader)  # Checks the files, also where the rows are cached.
    return other if reader.selected is None else Selection(other, reader.selected)


def _versions(reader: Reader) -> list[Any]:
    return [file.stamp and file.stamp.portable for file in reader.files]


def _reopened(
    path: Any, options: ReadOptions, versions: list[Any], selected: Any = None
) -> Dataset:
    reader = open_path(path, options)
    if _versions(reader) != versions:
        raise ChangedError.of(reader.request.name)
    return Dataset(reader if selected is None else Selection(reader, selected))
