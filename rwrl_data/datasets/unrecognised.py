"""Advice for a path that no format claims, or of which one format claims only a part."""

import itertools
from collections.abc import Iterator, Sequence

from rwrl_data.files.bad_content import kind_of_file
from rwrl_data.files.locations import Location, listing
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.request import Request
from rwrl_data.support.errors import DataError

_MOST_LISTED, _MOST_SEARCHED, _DEEPEST = 8, 200, 6


def no_dataset(request: Request, formats: Sequence[type[Reader]]) -> Exception:
    known = f"The formats are: {'; '.join(f'{x.title} ({x.looks_like})' for x in formats)}."
    if request.files == [file := request.single]:
        return DataError(f"{file} is {kind_of_file(file) or 'of an unknown format'}. {known}")
    places = request.files if request.is_pattern or request.arrays else [request.given]
    found = [str(x) for x in itertools.islice(_datasets_below(places, formats), _MOST_LISTED + 1)]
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
