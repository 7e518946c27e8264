"""Telling whether the files that a cache was made of are still the same."""

import collections
import contextlib
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rwrl_data.files.locations import Location
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.support.threads import mapped

_REQUESTS_AT_ONCE, _END_BYTES = 32, 4096
_LEAST_LISTED = 4  # A few files may lie among millions of others.
_DIGEST = re.compile("[0-9a-f]{32}")  # As in the ETags of object stores.


def digest_of_stamps(files: Sequence[Location]) -> str:
    """It also reveals a change that kept a file's size and its modification time."""
    local = [_local_stamp(file.path) for file in files if file.is_local]
    return fingerprint([local, _remote_stamps([x for x in files if not x.is_local])], [])


def _local_stamp(path: str) -> Any:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def _remote_stamps(files: Sequence[Location]) -> list[Any]:
    if not files:
        return []
    filesystem = files[0].filesystem
    threads = _REQUESTS_AT_ONCE if filesystem.async_impl else 0  # Others may share a connection.
    if not files[0].is_http:
        # An object store's client remembers a listing, which then answers for all its files.
        filesystem.invalidate_cache()
        counts = collections.Counter(file.parent for file in files)
        mapped(_list, [x for x, count in counts.items() if count >= _LEAST_LISTED], threads)
    return mapped(_remote_stamp, [Location(filesystem, file.path) for file in files], threads)


def _list(folder: Location) -> None:
    with contextlib.suppress(OSError):
        folder.filesystem.ls(folder.path)


def _remote_stamp(file: Location) -> Any:
    try:
        size, version, _ = file.current_stamp()
        if not size or _DIGEST.search(version):
            return size, version
        is_small = size <= 16 * _END_BYTES  # Then one request is quicker than two.
        ends = [(0, size)] if is_small else [(0, _END_BYTES), (size - _END_BYTES, size)]
        content = b"".join(file.filesystem.cat_file(file.path, start=x, end=y) for x, y in ends)
        return size, version, fingerprint("ends", [np.frombuffer(content, np.uint8)])
    except FileNotFoundError:
        return None
