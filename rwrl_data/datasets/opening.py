"""From a path and options to a reader: of the files, or of their cached rows."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from rwrl_data.datasets.registry import FORMATS, format_of, open_reader
from rwrl_data.files.atomic import is_partial
from rwrl_data.files.locations import Location, PathLike
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.request import ReadOptions, Request
from rwrl_data.support.errors import DataError
from rwrl_data.support.workers import Workers


def open_path(
    path: PathLike | Location | Mapping[str, Any],
    options: ReadOptions,
    prepare: Callable[[Request], object] = id,
    from_files: bool = False,
    workers: Workers = None,
) -> Reader:
    """`prepare` may redirect the request's faults and warnings before anything is read.

    With `from_files`, it gives the episodes that a cache would hold, without making one.
    `workers` make the cache, if there is one to make.
    """
    if options.image_fit != "stretch" and options.image_size is None:
        raise ValueError("image_fit says how images get to image_size. Pass that too.")
    request = _request(path, options)
    is_path = isinstance(options.cache, str | os.PathLike)
    anywhere = dataclasses.replace(options, cache=request.cache_folder) if is_path else options
    request.reopen = functools.partial(open_path, request.source, anywhere)
    prepare(request)
    if options.cache is None:
        if options.images == "jpeg":
            raise ValueError(
                'images="jpeg" encodes every frame again, and so needs cache=FOLDER (--cache).'
            )
        return open_reader(request)
    if request.arrays is not None:
        raise ValueError("A dict is in memory already, and can't be cached. Leave out cache=.")
    from rwrl_data.datasets.cache import open_cached

    return open_cached(request, open_reader, from_files, workers)


def has_files_by_leaf(path: PathLike | Location | Mapping[str, Any], options: ReadOptions) -> bool:
    """Whether the path's format keeps some leaves in files of their own."""
    kind = format_of(_request(path, options))
    return kind is not None and kind.has_files_by_leaf


def _request(path: PathLike | Location | Mapping[str, Any], options: ReadOptions) -> Request:
    if isinstance(path, Mapping):
        return Request(Location.of("memory://the dict"), [], options, arrays=path)
    given = dataclasses.replace(Location.of(path, options.storage_options), stamp=None)
    if any(given.name == kind.stands_for_folder for kind in FORMATS):
        given = given.parent
    if _is_leftover(given):
        raise DataError(
            f"{given} is from a write that didn't finish, so it may not be whole. Read the "
            "dataset beside it, or write that again."
        )
    if given.is_local and given.exists():
        given = given.pinned()
    # A pattern such as '*/*' finds leftovers.
    return Request(given, [file for file in given.matches() if not _is_leftover(file)], options)


def _is_leftover(location: Location) -> bool:
    return is_partial(location.name) or is_partial(location.parent.name)
