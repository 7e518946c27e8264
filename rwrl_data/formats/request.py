"""What a user has asked to read: the place, the options, and where faults and warnings go."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

from rwrl_data.core.objectives import RewardWeights, checked_reward_weights
from rwrl_data.files.atomic import is_partial
from rwrl_data.files.frames.resizing import FITS, Resize
from rwrl_data.files.locations import Location, PathLike
from rwrl_data.store.layout import Names, as_names, select_paths
from rwrl_data.support import nests
from rwrl_data.support.arguments import flag, optional_whole_number, settle
from rwrl_data.support.errors import DataError, DataWarning, counted, printable, unknown_name, warn

Found = TypeVar("Found")
OnFault = Callable[[DataError], None]

ImageSize: TypeAlias = tuple[int, int] | Mapping[str, tuple[int, int]]

LAST_STEPS = ("drop", "keep")
IMAGES = ("decoded", "encoded", "jpeg")
CACHE_ENTRY = re.compile(r"\w*-[0-9a-f]{16}(\.lock)?")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """See `rd.open_dataset`. `num_shards` picks among a folder's sets, for `rwrl.dataset`."""

    format: str | type | None = None
    cache: PathLike | None = None
    rename: Mapping[str, str] | None = None
    time_limit: int | None = None
    last_step: str = "drop"
    split: str | None = None
    allow_missing: bool = False
    skip_damaged: bool = False
    storage_options: Mapping[str, Any] | None = None
    num_shards: int | None = None
    keys: Names | None = None
    images: str | None = None
    image_size: ImageSize | None = None
    image_fit: str = "stretch"
    reward_weights: RewardWeights | None = None

    def __post_init__(self) -> None:
        if self.last_step not in LAST_STEPS:
            raise unknown_name("last_step", self.last_step, LAST_STEPS)
        if self.images is not None and self.images not in IMAGES:
            raise unknown_name("images", self.images, IMAGES)
        if self.image_fit not in FITS:
            raise unknown_name("image_fit", self.image_fit, FITS)
        rename = {} if self.rename is None else self.rename
        if not isinstance(rename, Mapping) or not all(
            isinstance(name, str) for pair in rename.items() for name in pair
        ):
            raise TypeError(
                "rename must be a dict from the file's keys to new names, such as "
                f"{{'dones': 'terminals'}}, not {self.rename!r}."
            )
        settle(
            self,
            rename=dict(rename) or None,
            time_limit=optional_whole_number("time_limit", self.time_limit),
            allow_missing=flag("allow_missing", self.allow_missing),
            skip_damaged=flag("skip_damaged", self.skip_damaged),
            keys=None if self.keys is None else as_names("keys", self.keys),
            image_size=self._checked_size(self.image_size),
            reward_weights=checked_reward_weights(self.reward_weights),
        )

    def _checked_size(self, size: Any) -> Any:
        if isinstance(size, Mapping):
            return {
                name: self._checked_size(size[name]) for name in as_names("image_size", [*size])
            }
        return None if size is None else Resize.of("image_size", size, self.image_fit)[:2]

    def changed(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        defaults = vars(ReadOptions())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}


class Skipped:
    """Counts the records that `skip_damaged` leaves out. `report` gets a line for each fault."""

    def __init__(self) -> None:
        self.report: Callable[[str], object] = str
        # Each one's `records_lost`; by its message, since a job may read a dataset twice.
        self.faults: dict[str, int | None] = {}
        self.records = 0
        self._is_exact = True

    def __call__(self, error: DataError) -> None:
        if str(error) in self.faults:
            return
        self.faults[str(error)] = error.records_lost
        self.records += 1 if error.records_lost is None else error.records_lost
        self._is_exact &= error.records_lost is not None
        self.report(f"{error} Skipped so far: {self}.")

    def __str__(self) -> str:
        return f"{'' if self._is_exact else 'at least '}{counted(self.records, 'damaged record')}"


class Request:
    """One call to open a dataset. Each format is asked in turn whether it claims the request.

    Attributes:
        name: for messages.
        given: the path as the user named it. For a dict of arrays it is a name with nothing there.
        files: the file itself, the folder's content, or what the pattern matches.
        arrays: the dict, if one was given in place of a path.
        on_fault: if set, a damaged episode is reported to this and left out.
        is_validating: the files are only being checked, so advice on speed is no fault.
        default_images: that of the format, once it is known.
        warnings: all that were given so far.
        reopen: opens the same again, in any process: `reopen(prepare, from_files=False)`, with the
            arguments of `open_path`.
    """

    def __init__(
        self,
        given: Location,
        files: Sequence[Location],
        options: ReadOptions,
        arrays: Mapping[str, Any] | None = None,
    ) -> None:
        self.given, self.files, self.options, self.arrays = given, list(files), options, arrays
        self.name = str(given) if arrays is None else "The dict"
        self.skipped = Skipped()
        self.on_fault: OnFault | None = self.skipped if options.skip_damaged else None
        self.on_warning: Callable[[str], None] = _warn
        self.is_validating, self.default_images = False, "decoded"
        self.warnings: list[str] = []
        self.reopen: Any = None
        self._found: dict[object, Any] = {}

    @property
    def source(self) -> Location | Mapping[str, Any]:
        """What to open, to read the same data again."""
        return self.given if self.arrays is None else self.arrays

    @property
    def cache_folder(self) -> Path | None:
        cache = self.options.cache
        return None if cache is None else Path(cache).expanduser().resolve()

    def is_in_cache(self, file: Path) -> bool:
        """Whether the file belongs to a cache entry. The cache may lie in the dataset's folder."""
        places = () if self.options.cache is None else (file, *file.parents)
        entries = (x for x in places if CACHE_ENTRY.fullmatch(x.name) or is_partial(x.name))
        return any(entry.parent.resolve() == self.cache_folder for entry in entries)

    @property
    def single(self) -> Location:
        """`given`, or the one file that it matches as a pattern."""
        return self.files[0] if len(self.files) == 1 and self.is_pattern else self.given

    @property
    def is_pattern(self) -> bool:
        return self.once("is_pattern", lambda: bool(self.files) and not self.given.exists())

    @property
    def takes_frames(self) -> bool:
        """Whether a format that can give either pixels or `Frames` is to give `Frames`."""
        images = self.options.images or self.default_images
        return images != "decoded" or self.options.image_size is not None

    def unread(self, paths: Collection[nests.Path]) -> set[nests.Path]:
        """Those of a step's leaves that `keys=` leaves out, so that a format can pass over them."""
        observed = {path for path in paths if path[0] == "observation"}
        try:
            return observed - select_paths(observed, self.options.keys)
        except ValueError:  # It is raised again once all leaves are known.
            return set()

    def once(self, key: object, find: Callable[[], Found]) -> Found:
        """Calls `find` only once for each key. Several formats look at a file's keys, say."""
        if key not in self._found:
            self._found[key] = find()
        return cast(Found, self._found[key])

    def warn(self, message: str) -> None:
        """Says what reading guessed or lost, and which option settles it. Each text comes once."""
        if (message := printable(message)) not in self.warnings:
            self.on_warning(message)  # If it raises, it must do so again on the next try.
            self.warnings.append(message)


def _warn(message: str) -> None:
    warn(message, DataWarning)
