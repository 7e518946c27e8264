"""All formats, which of them a path is, and advice for a path that is none."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from rwrl_data.datasets.imaging import with_image_options
from rwrl_data.datasets.weighting import with_reward_weights
from rwrl_data.files.bad_content import kind_of_file
from rwrl_data.files.locations import Location, listing
from rwrl_data.formats.aloha import Aloha
from rwrl_data.formats.d3rlpy import D3rlpy
from rwrl_data.formats.d4rl.reading import D4rl
from rwrl_data.formats.foreign import refuse_foreign_format
from rwrl_data.formats.lerobot.reading import LeRobot
from rwrl_data.formats.maniskill import ManiSkill
from rwrl_data.formats.minari.reading import Minari
from rwrl_data.formats.npz_episodes import NpzEpisodes
from rwrl_data.formats.ogbench import Ogbench
from rwrl_data.formats.plugin import reader_class
from rwrl_data.formats.reader import NoDatasetError, Reader
from rwrl_data.formats.request import ReadOptions, Request
from rwrl_data.formats.rl_unplugged import RlUnplugged
from rwrl_data.formats.rl_unplugged_pixels import Atari, DmLab
from rwrl_data.formats.rlds.reading import Rlds
from rwrl_data.formats.robomimic import Libero, Robomimic
from rwrl_data.formats.rwrl.reading import RwrlShards
from rwrl_data.formats.vd4rl import Vd4rl
from rwrl_data.formats.zarr import Zarr
from rwrl_data.support.errors import DataError, unknown_name, warn

_ENTRY_POINTS = "rwrl_data.formats"
# The first that claims a path reads it, so a format stands before any that it resembles.
FORMATS: tuple[type[Reader], ...] = (
    LeRobot,
    Rlds,
    Minari,
    Zarr,
    NpzEpisodes,
    Aloha,
    ManiSkill,
    Vd4rl,
    Robomimic,
    Libero,
    D3rlpy,
    Ogbench,
    D4rl,
    RlUnplugged,
    Atari,
    DmLab,
    RwrlShards,
)
_OF_SOME_FORMATS = {"split", "rename", "time_limit", "last_step"}
_MOST_LISTED, _MOST_SEARCHED, _DEEPEST = 8, 200, 6


@functools.cache
def all_formats() -> tuple[type[Reader], ...]:
    """Installed plug-ins come first, since one may read a particular kind of HDF5 or npz file."""
    from importlib.metadata import entry_points

    formats = {kind.name: kind for kind in FORMATS}
    for entry in entry_points(group=_ENTRY_POINTS):
        try:
            kind = reader_class(entry.load())
            if kind.name in formats:
                raise ValueError(f"Another format has the name {kind.name!r}.")
            formats = {kind.name: kind, **formats}
        except Exception as error:  # One broken package must not stop all reading.
            warn(f"The format {entry.value} is left out. {type(error).__name__}: {error}")
    return tuple(formats.values())


def open_reader(request: Request) -> Reader:
    kind = format_of(request)
    if kind is None:
        raise no_dataset(request, all_formats())
    for option in sorted(request.options.changed().keys() & (_OF_SOME_FORMATS - kind.takes)):
        cause = "has no splits" if option == "split" else f"takes no {option}="
        raise ValueError(f"{request.name} is {kind.title} data, which {cause}.")
    request.default_images = kind.default_images
    try:
        reader = kind(request)
    except NoDatasetError:
        raise no_dataset(request, all_formats()) from None
    reader.verify()  # So the files and what was read beside them are of one time.
    if request.arrays is None and request.given.is_local:
        request.given.verify()
    if request.is_pattern:
        warn_of_datasets_left_out(reader, all_formats())
    return with_reward_weights(with_image_options(reader))


def format_of(request: Request) -> type[Reader] | None:
    named, by_name = request.options.format, {kind.name: kind for kind in all_formats()}
    if named is None:
        return next((kind for kind in by_name.values() if kind.claims(request)), None)
    if not isinstance(named, str):
        return reader_class(named)
    if named not in by_name:
        raise unknown_name("format", named, by_name)
    return by_name[named]


def refuse_other_formats(folder: Location, written: type[Reader]) -> None:
    """Keeps two formats out of one folder, where one dataset would hide the other."""
    request = Request(folder, folder.children(), ReadOptions())
    found = written
    for kind in all_formats():
        try:
            if kind.claims(request) and written.name not in kind.yields_to:
                found = kind
                break
        except DataError:  # Files of this kind that make no dataset, unless a later one reads them.
            found = kind
    if found is not written:
        raise FileExistsError(
            f"{folder} holds a dataset of the format {found.name!r}, which one of "
            f"{written.name!r} doesn't replace. Name another folder."
        )


def no_dataset(request: Request, formats: Sequence[type[Reader]]) -> Exception:
    known = f"The formats are: {'; '.join(f'{x.title} ({x.looks_like})' for x in formats)}."
    if request.files == [file := request.single]:
        if (kind := kind_of_file(file)) is None:
            refuse_foreign_format(request)
        return DataError(f"{file} is {kind or 'of an unknown format'}. {known}")
    refuse_foreign_format(request, only_sure=True)
    places = request.files if request.is_pattern or request.arrays else [request.given]
    found = [str(x) for x in itertools.islice(_datasets_below(places, formats), _MOST_LISTED + 1)]
    if not found:
        refuse_foreign_format(request)
    more = " and more" if len(found) > _MOST_LISTED else ""
    hint = f"Name one of the datasets below it: {', '.join(found[:_MOST_LISTED])}{more}."
    return FileNotFoundError(
        f"{request.given} holds no dataset, only: {listing(request.files)}. "
        f"{hint if found else known}"
    )


def warn_of_datasets_left_out(reader: Reader, formats: Sequence[type[Reader]]) -> None:
    """A pattern may match datasets of several formats, of which one is read."""
    request = reader.request
    used = {x.path for file in reader.files for x in (file, file.parent, file.parent.parent)}
    others = [file for file in request.files if file.path not in used]
    if other := next(_datasets_below(others, formats), None):
        request.warn(
            f"{request.name} is read as {reader.title} data, so {other}, which it matches too, is "
            "left out. Narrow the pattern."
        )


def _datasets_below(files: list[Location], formats: Sequence[type[Reader]]) -> Iterator[Location]:
    """By their names alone, and from a bounded search."""
    waiting = [(file, 1) for file in reversed(files)]
    for _ in range(_MOST_SEARCHED):
        if not waiting:
            return
        place, depth = waiting.pop()
        try:
            children = place.children() if depth <= _DEEPEST and place.is_folder() else []
        except OSError:
            continue
        names = [child.name for child in children]
        if found := [path for kind in formats if (path := kind.suggested(place, names))]:
            yield min(found, key=lambda path: len(path.path))  # A folder before a pattern in it.
        else:
            waiting += [(child, depth + 1) for child in reversed(children)]
