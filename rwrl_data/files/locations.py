"""Finding the files that a path, a glob or a URL stands for."""

import contextlib
import dataclasses
import functools
import glob
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeAlias, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rwrl_data.files import ranges, retries
from rwrl_data.support.errors import DataError, printable
from rwrl_data.support.threads import mapped, pause

PathLike: TypeAlias = str | os.PathLike[str]

PUBLIC_BUCKET = "gs://rl_unplugged"
_NOT_THERE = (403, 404, 410)  # Stores that allow no listing answer 403 for a missing file.
# What file systems call the things that change with a file's content.
_VERSION_KEYS = ("ETag", "etag", "generation", "Last-Modified", "mtime", "LastModified", "created")
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_BLOCK_BYTES = 5 * 2**20  # How far a remote file is read ahead, as in fsspec.


class ChangedError(DataError):
    """A file isn't the one that was opened. It is not damaged, so it is never skipped."""

    @classmethod
    def of(cls, name: object) -> "ChangedError":
        return cls(f"{name} has changed since the dataset was opened. Open it again.")


class Stamp(NamedTuple):
    """A file's size, version and inode. If the content changes, so does the stamp."""

    size: int
    version: str
    inode: int = 0

    @property
    def portable(self) -> tuple[int, str]:
        """The part of the stamp that is the same on another machine."""
        return self.size, self.version


@dataclasses.dataclass(frozen=True)
class Location:
    """A file or folder of some file system. It prints as a user would write it, less any login.

    Once it is `pinned`, it opens only the content that it had then.
    """

    _filesystem: fsspec.AbstractFileSystem
    path: str
    stamp: Stamp | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(
        cls, path: "PathLike | Location", storage_options: Mapping[str, Any] | None = None
    ) -> "Location":
        if isinstance(path, Location):
            return path
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"Expected a path or a URL, not a {type(path).__name__}.")
        text = os.fspath(path)
        if "://" not in text:
            return cls(LocalFileSystem(), _absolute(text))
        # Otherwise the client looks for cloud credentials, which the bucket doesn't need.
        anonymous = {"token": "anon"} if f"{text}/".startswith(f"{PUBLIC_BUCKET}/") else {}
        options: dict[str, Any] = {**anonymous, **(storage_options or {})}
        if text.startswith(("s3://", "s3a://")) and "::" not in text:
            configured = {**fsspec.config.conf.get("s3", {}), **options}.get("config_kwargs") or {}
            # The default of 10 would bound the frames that arrive in each round trip.
            options["config_kwargs"] = {"max_pool_connections": ranges.CONNECTIONS, **configured}
        filesystem, inner = fsspec.core.url_to_fs(text, **options)
        return cls(filesystem, inner.rstrip("/") or inner)

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        url = str(self._filesystem.unstrip_protocol(self.path))
        return without_login(url) if self.is_http else url

    def __truediv__(self, name: str) -> "Location":
        return Location(self._filesystem, posixpath.join(self.path, name))

    @property
    def filesystem(self) -> fsspec.AbstractFileSystem:
        """In a forked process, a new one: connections and their event loop don't survive a fork."""
        own = self._filesystem
        if own.async_impl and own._pid != os.getpid():
            return _made_anew(own, os.getpid())
        return own

    @property
    def is_local(self) -> bool:
        return isinstance(self._filesystem, LocalFileSystem)

    @property
    def is_http(self) -> bool:
        return "http" in self._filesystem.protocol

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        is_host = self.is_http and self.path.count("/") <= 2
        return self if is_host else Location(self._filesystem, posixpath.dirname(self.path))

    def info(self) -> dict[str, Any]:
        for seconds in retries.OPENING_PAUSES:
            with contextlib.suppress(ConnectionError):
                return self._info()
            pause(seconds)
        return self._info()

    def _info(self) -> dict[str, Any]:
        with self._telling_outages():
            return dict(self.filesystem.info(self.path))

    def exists(self) -> bool:
        if not self.is_http:
            return bool(self.filesystem.exists(self.path))
        try:
            return bool(self.info())
        except FileNotFoundError:
            return False

    def is_folder(self) -> bool:
        if self.is_http:  # There, isdir would download the file.
            return self.info().get("mimetype") == "text/html" and "-of-" not in self.name
        return bool(self.filesystem.isdir(self.path))

    def size(self) -> int:
        return (self.stamp or self.current_stamp()).size

    def current_stamp(self) -> Stamp:
        if self.is_local:
            return _local_stamp(os.stat(self.path))
        if self.stamp:  # A listing that the file system remembers would hide a change.
            self.filesystem.invalidate_cache(self.path)
        info = self.info()
        if hasattr(date := info.get("LastModified"), "microsecond"):  # Only listings have those.
            info["LastModified"] = cast(Any, date).replace(microsecond=0)
        return Stamp(int(info["size"]), " ".join(str(info[x]) for x in _VERSION_KEYS if x in info))

    def pinned(self) -> "Location":
        return self if self.stamp else dataclasses.replace(self, stamp=self.current_stamp())

    def verify(self) -> None:
        """Raises if a pinned file has changed. Call it after opening the file by its path."""
        try:
            is_same = self.stamp is None or self.stamp == self.current_stamp()
        except FileNotFoundError:
            is_same = False
        if not is_same:
            raise self.changed()

    def changed(self) -> ChangedError:
        self.filesystem.invalidate_cache(self.path)  # Opening it again must find the new file.
        return ChangedError.of(self)

    def is_confirmed_by(self, size: int | None, etag: str | None, date: str | None) -> bool:
        """Whether a reply's headers show that it is of the pinned file. Raises if it is not."""
        assert self.stamp
        version = self.stamp.version
        if size not in (None, self.stamp.size):
            raise self.changed()
        # A version holds an ETag, in quotes, and a date, as far as the server gave those.
        for told, mark in (etag and etag.removeprefix("W/"), '"'), (date, "GMT"):
            if told and mark in told and mark in version:
                if told not in version:
                    raise self.changed()
                return True
        return size is not None and not version

    def open(self, mode: str = "rb", **options: Any) -> BinaryIO:
        if mode == "rb" and self.stamp and ranges.tells_versions(self._filesystem):
            ahead = options.get("block_size", _BLOCK_BYTES)
            return cast(BinaryIO, ranges.RemoteFile(self, ahead=ahead))
        with contextlib.ExitStack() as unless_sound:
            try:
                file = unless_sound.enter_context(self._open(mode, options))
            except FileNotFoundError:
                self.verify()
                raise
            if not self.is_local:
                self.verify()
            elif self.stamp and self.stamp != _local_stamp(os.fstat(file.fileno())):
                raise ChangedError.of(self)
            unless_sound.pop_all()
        return file

    def move_to(self, target: "Location") -> None:
        if self.is_local:
            os.replace(self.path, target.path)
        else:  # fsspec's own mv takes brackets in a name for a pattern.
            self.filesystem.cp_file(self.path, target.path)
            self.filesystem.rm_file(self.path)

    def children(self, hidden: bool = False) -> list["Location"]:
        """What this folder holds, by name."""
        self.filesystem.invalidate_cache(self.path)
        paths = {path.rstrip("/") for path in self.filesystem.ls(self.path, detail=False)}
        found = (Location(self._filesystem, path) for path in sorted(paths - {self.path}))
        return [child for child in found if hidden or not child.name.startswith(".")]

    def matches(self) -> list["Location"]:
        """This file, this folder's content, or what this pattern matches."""
        if self.exists():
            return self.children() if self.is_folder() else [self]
        # What exists as it is spelt, such as a folder 'run[1]', is no pattern.
        known = self.parent
        while known != known.parent and not known.exists():
            known = known.parent
        rest = self.path[len(known.path) :]
        if glob.has_magic(rest) and (paths := self.filesystem.glob(glob.escape(known.path) + rest)):
            found = [Location(self._filesystem, path) for path in sorted(paths)]
            return [x for match in found if not match.name.startswith(".") for x in match.matches()]
        is_listed = known.exists() and known.is_folder()
        there = f" {known} holds: {listing(known.children())}." if is_listed else ""
        if self.is_http and not is_listed:
            there = " If the server lists no folders, name a file, such as meta/info.json."
        raise FileNotFoundError(f"{self}: nothing is there.{there}")

    def _open(self, mode: str, options: dict[str, Any]) -> BinaryIO:
        if self.is_local:  # fsspec's wrapper costs as much as reading a small episode.
            return cast(BinaryIO, open(self.path, mode))
        with self._telling_outages():
            return cast(BinaryIO, self.filesystem.open(self.path, mode, **options))

    @contextlib.contextmanager
    def _telling_outages(self) -> Iterator[None]:
        """fsspec takes any failed HTTP request for a missing file, and so would hide a manifest."""
        try:
            yield
        except FileNotFoundError as error:
            cause = error.__cause__
            if not self.is_http or cause is None or getattr(cause, "status", 0) in _NOT_THERE:
                raise
            kind = PermissionError if getattr(cause, "status", 0) == 401 else ConnectionError
            raise kind(f"{self} can't be read: {str(cause) or repr(cause)}") from cause


def without_login(text: str) -> str:
    """A URL's `user:password@` is neither shown nor stored."""
    return _LOGIN.sub("", text)


def beside(url: Location, path: str) -> Location:
    """A path from `without_login`, with the file system and the login of `url`."""
    login = _LOGIN.search(url.path)
    return Location(url.filesystem, path.replace("://", f"://{login[0]}", 1) if login else path)


def pinned_if_there(files: Sequence[Location]) -> list[Location | None]:
    """Each file pinned, or None if it is missing. Remote ones are asked for many at once."""

    def pin(file: Location) -> Location | None:
        try:
            return file.pinned()
        except FileNotFoundError:
            return None

    return mapped(pin, files, ranges.THREADS if len(files) > 1 and not files[0].is_local else 0)


@functools.cache  # It also keeps the parent's alive, whose finalizer would close shared sockets.
def _made_anew(filesystem: fsspec.AbstractFileSystem, process: int) -> fsspec.AbstractFileSystem:
    return type(filesystem)(*filesystem.storage_args, **filesystem.storage_options)


def _absolute(path: str) -> str:
    """The absolute path, with '/' on every system. Links are resolved only before a '..'."""
    path = os.path.expanduser(path)
    parts = path.replace(os.sep, "/").split("/")
    if ".." in parts:
        depth = len(parts) - parts[::-1].index("..")
        path = os.path.join(os.path.realpath("/".join(parts[:depth])), *parts[depth:])
    return os.path.abspath(path).replace(os.sep, "/")


def _local_stamp(status: os.stat_result) -> Stamp:
    if stat.S_ISDIR(status.st_mode):  # Other files may come and go in it.
        return Stamp(0, "", status.st_ino)
    return Stamp(status.st_size, str(status.st_mtime_ns), status.st_ino)


def listing(locations: Iterable[Location], most: int = 12) -> str:
    """Some names, for an error."""
    names = [printable(location.name) for location in locations]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more or "nothing"
