"""Telling whether the files that a cache or a job's parts were made of are still the same."""

import collections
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
    counts = collections.Counter(file.parent for file in files if not file.is_http)
    folders = [folder for folder, count in counts.items() if count >= _LEAST_LISTED]
    filesystem.invalidate_cache()  # A listing that it remembers would hide a change.
    stamps = {path: x for found in mapped(_listed, folders, threads) for path, x in found.items()}
    filesystem.invalidate_cache()  # It would search a whole listing for each other file.
    others = [Location(filesystem, file.path) for file in files if file.path not in stamps]
    stamps |= zip([x.path for x in others], mapped(_remote_stamp, others, threads), strict=True)
    return [stamps[file.path] for file in files]


def _listed(folder: Location) -> dict[str, Any]:
    """By their paths, the stamps that an object store gives for a whole folder in one reply."""
    try:
        infos = folder.filesystem.ls(folder.path, detail=True)
    except OSError:
        return {}
    return {
        info["name"]: (info["size"], info.get("generation"), info.get("ETag"))
        for info in infos
        if "generation" in info or _DIGEST.search(str(info.get("ETag")))
    }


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
