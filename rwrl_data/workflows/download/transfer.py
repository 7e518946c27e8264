"""Copying one file to this machine: resumed where it stopped, and verified before it is named."""

import base64
import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c

from rwrl_data.files.atomic import flush_to_disk, partial_name, remove_partials
from rwrl_data.files.locations import Location
from rwrl_data.support.errors import DataError

_CHUNK = 2**20
_PAUSES = (0.5, 2.0, 5.0)  # Seconds before each further try, while none gets further.
# What the file systems call the things that change with a file's content.
_VERSION_KEYS = ("generation", "etag", "ETag", "Last-Modified", "LastModified", "mtime", "created")
_HASHES: dict[str, Callable[[], Any]] = {
    "crc32c": google_crc32c.Checksum,
    "md5": lambda: hashlib.md5(usedforsecurity=False),
    "sha-256": hashlib.sha256,
}


class SourceFile:
    """A file as its store describes it now."""

    def __init__(self, location: Location) -> None:
        info = location.info()
        self.location = location
        self.size: int | None = info.get("size")
        self.checksums = _checksums(info)
        marks = [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
        self.has_version = bool(marks or self.checksums)
        described = repr((str(location), self.size, marks, self.checksums))
        self.version = hashlib.sha256(described.encode()).hexdigest()[:16]

    def now(self) -> "SourceFile":
        self.location.filesystem.invalidate_cache(self.location.parent.path)
        return SourceFile(self.location)

    @contextlib.contextmanager
    def stream(self, start: int) -> Iterator[tuple[int, BinaryIO]]:
        """The content, and where it starts: at `start`, or at 0 if the server ignores ranges."""
        if not self.location.is_http:
            with self.location.open() as file:
                file.seek(start)
                yield start, file
            return
        import aiohttp

        headers = {"Accept-Encoding": "identity", **({"Range": f"bytes={start}-"} if start else {})}
        # aiohttp's default limits the whole transfer, which a slow line would exceed.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
        with self.location.filesystem.open(
            self.location.path, block_size=0, size=self.size, headers=headers, timeout=timeout
        ) as response:
            yield (start if response.r.status == 206 else 0), response

    def could_begin_with(self, path: Path) -> bool:
        """Whether `path` looks like this file or its beginning, by a sample.

        Sizes can't tell: all shards with as many episodes of one task are equally long.
        """
        size = path.stat().st_size
        if self.size is not None and size > self.size:
            return False
        # A shard's last bytes are the checksum of its last episode.
        with self.stream(max(size - 16, 0)) as (start, theirs), path.open("rb") as file:
            file.seek(start)
            ours = file.read(_CHUNK)
            while ours and (piece := theirs.read(len(ours))) and ours.startswith(piece):
                ours = ours[len(piece) :]
        return not ours

    def mismatch(self, path: Path) -> str | None:
        """How `path` differs from the store's size and checksum, if it does."""
        if self.size not in (None, size := path.stat().st_size):
            return f"it has {size:,} bytes, and the store announced {self.size:,}"
        for name, expected in self.checksums.items():
            digest = _HASHES[name]()
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    digest.update(chunk)
            if expected.lower() != digest.digest().hex() and (
                expected != base64.b64encode(digest.digest()).decode()
            ):
                return f"its {name} checksum is not the one that the store announced"
        return None


def fetch(
    source: SourceFile, target: Path, check: Callable[[Path], None], report: Callable[[int], None]
) -> None:
    """Copies `source` to `target`.

    `check` raises `DataError` for unsound content. `report` is told how many bytes are here.
    """
    for is_last_try in (False, True):
        # With the version in its name, a part of an older file is never continued.
        partial = target.with_name(partial_name(target.name, source.version))
        was_begun = source.has_version and partial.exists()
        if not was_begun:
            remove_partials(target)
            partial.touch()
        was_resumed = _complete(source, partial, report) or was_begun
        before, source = source, source.now()
        has_changed = source.version != before.version
        try:
            if fault := "it changed meanwhile" if has_changed else source.mismatch(partial):
                raise DataError(f"{fault}.")
            check(partial)
        except DataError as error:
            partial.unlink()
            if is_last_try or not (has_changed or was_resumed):
                cause = str(error).replace(str(partial), target.name)
                raise DataError(f"{source.location} was not kept: {cause}") from None
        else:
            flush_to_disk(partial)
            os.replace(partial, target)
            remove_partials(target)
            return


def _complete(source: SourceFile, partial: Path, report: Callable[[int], None]) -> bool:
    """Fetches the rest of `partial`. Returns whether that took several connections."""
    furthest, pauses, was_resumed = partial.stat().st_size, iter(_PAUSES), False
    while True:
        try:
            _append(source, partial, report)
            return was_resumed
        except _Interrupted as error:
            was_resumed = True
            if (size := partial.stat().st_size) > furthest:
                furthest, pauses = size, iter(_PAUSES)
            if (pause := next(pauses, None)) is None:
                raise ConnectionError(
                    f"{source.location} stopped after {size:,} bytes ({error}). "
                    "Run the same command again to resume."
                ) from error
            time.sleep(pause)


class _Interrupted(Exception):
    """A failure of the source, as opposed to one of this machine's disk."""


def _append(source: SourceFile, partial: Path, report: Callable[[int], None]) -> None:
    have = partial.stat().st_size if source.has_version else 0
    if source.size is not None and have >= source.size:
        return
    with partial.open("r+b") as file:
        for position, chunk in _chunks(source, have):
            file.seek(position)
            file.write(chunk)
            report(file.tell())
        # An unchanged file that ends early lost its connection without an error.
        if source.size and file.tell() < source.size and source.now().version == source.version:
            raise _Interrupted("the connection was closed")


def _chunks(source: SourceFile, start: int) -> Iterator[tuple[int, bytes]]:
    try:
        with source.stream(start) as (position, stream):
            while chunk := stream.read(_CHUNK):
                yield position, chunk
                position += len(chunk)
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # Each file system has errors of its own.
        raise _Interrupted(str(error) or type(error).__name__) from error


def _checksums(info: dict[str, Any]) -> dict[str, str]:
    """Google Cloud Storage's and HTTP's. An ETag need not be a checksum."""
    found = {"crc32c": info.get("crc32c"), "md5": info.get("md5Hash") or info.get("Content-MD5")}
    for part in info.get("Digest", "").split(","):
        name, _, value = part.strip().partition("=")
        found[name.lower()] = value
    return {name: value for name, value in found.items() if value and name in _HASHES}
