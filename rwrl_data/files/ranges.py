"""Fetching ranges of remote files, many at once. All bytes are of the version that was pinned."""

import asyncio
import bisect
import functools
import io
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from rwrl_data.files.retries import READING_PAUSES, NoRangesError, is_final, retried
from rwrl_data.support.threads import awaited, mapped, pause, waiting

CONNECTIONS = 100  # For each file system, as aiohttp has by default.
THREADS = 32  # Where a request takes one. They only hide the network's latency.

# Ranges that lie closer than a reply's headers are long are fetched as one, up to a size.
_SMALL_GAP, _MOST_JOINED_BYTES = 512, 2**22
_SILENT_SECONDS = 15  # After so long without a byte, a request has failed.
_GONE = (404, 410, 412, 416)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")
_THREAD = threading.local()  # What `remember` was given last.


class Pinned(Protocol):
    """A pinned `Location`."""

    @property
    def filesystem(self) -> Any: ...
    @property
    def path(self) -> str: ...
    @property
    def stamp(self) -> object: ...
    def size(self) -> int: ...
    def verify(self) -> None: ...
    def changed(self) -> Exception: ...
    def is_confirmed_by(self, size: int | None, etag: str | None, date: str | None) -> bool: ...


class Piece(NamedTuple):
    start: int
    content: bytes

    @property
    def stop(self) -> int:
        return self.start + len(self.content)


class _Request(NamedTuple):
    file: Pinned
    start: int
    stop: int


class _Reply(NamedTuple):
    content: bytes
    is_confirmed: bool  # Whether it told its file's version. Otherwise that is asked afterwards.


def tells_versions(filesystem: Any) -> bool:
    """Whether we see its replies' headers: true of HTTP and S3."""
    return type(filesystem).__name__ in _GETTERS


def remember(file: Pinned, piece: Piece) -> None:
    """Spares this thread a second fetch of what it has just read, until it remembers another.

    Converting or validating a record takes its frames next, and would fetch everything twice.
    """
    _THREAD.latest = (file, file.stamp), piece


def fetch(wanted: Sequence[tuple[Pinned, Iterable[tuple[int, int]]]]) -> list[list[Piece]]:
    """For each file, ascending pieces that cover the given (offset, length) pairs."""
    by_file = [list(_joined(file, ranges)) for file, ranges in wanted]
    requests = [x for own in by_file for x in own]
    replies = {n: reply for n, x in enumerate(requests) if (reply := _remembered(x))}
    failed: list[Pinned] = []

    def attempt() -> None:
        """Raises only if no request at all gets through."""
        while missing := {n: x for n, x in enumerate(requests) if n not in replies}:
            outcomes = _send(missing)
            errors = {n: x for n, x in outcomes.items() if isinstance(x, Exception)}
            replies.update({n: x for n, x in outcomes.items() if isinstance(x, _Reply)})
            for number, error in sorted(errors.items(), key=lambda x: not is_final(x[1])):
                if is_final(error) or len(errors) == len(outcomes):
                    failed.append(requests[number].file)
                    raise error
            if errors:  # The server may be asking for fewer requests.
                pause(READING_PAUSES[0])

    with waiting():
        retried(attempt, lambda: failed[-1])
        unsure = {id(x.file): x.file for n, x in enumerate(requests) if not replies[n].is_confirmed}
        _on_threads(lambda file: retried(file.verify, lambda: file), list(unsure.values()))
    contents = (replies[number].content for number in range(len(requests)))
    return [[Piece(x.start, next(contents)) for x in own] for own in by_file]


class RemoteFile(io.RawIOBase):
    """Reads from `pieces`. What they lack it fetches, with `ahead` bytes more."""

    def __init__(self, file: Pinned, pieces: Sequence[Piece] = (), ahead: int = 0) -> None:
        self._file, self._pieces, self._ahead = file, pieces, ahead
        self._latest, self._position, self.size = Piece(0, b""), 0, file.size()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._position, self.size)[whence]) < 0:
            raise OSError("Can't seek to before a file's start.")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self.size if size is None or size < 0 else min(start + size, self.size)
        content = self._held(start, stop)
        if (reached := start + len(content)) < stop:
            [[self._latest]] = fetch([(self._file, [(reached, stop - reached + self._ahead)])])
            content += self._latest.content[: stop - reached]
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        content = self.read(len(target))
        target[: len(content)] = content
        return len(content)

    def keep(self, size: int) -> None:
        """Reads so many bytes, and holds them from now on."""
        piece = Piece(self._position, self.read(size))
        self._pieces = sorted([*self._pieces, piece])

    def _held(self, start: int, stop: int) -> bytes:
        """As much of the range's beginning as one piece has."""
        at = bisect.bisect_right(self._pieces, start, key=lambda piece: piece.start)
        for piece in (*self._pieces[max(at - 1, 0) : at], self._latest):
            if piece.start <= start < piece.stop:
                return piece.content[start - piece.start : stop - piece.start]
        return b""


def _joined(file: Pinned, ranges: Iterable[tuple[int, int]]) -> Iterator[_Request]:
    first = last = 0
    for start, size in sorted(ranges):
        stop = min(start + size, file.size())
        if stop <= max(start, last):
            continue
        if not last or start > last + _SMALL_GAP or stop - first > _MOST_JOINED_BYTES:
            if last:
                yield _Request(file, first, last)
            first = start
        last = stop
    if last:
        yield _Request(file, first, last)


def _remembered(request: _Request) -> _Reply | None:
    file, start, stop = request
    known, piece = getattr(_THREAD, "latest", (None, Piece(0, b"")))
    if known == (file, file.stamp) and piece.start <= start < stop <= piece.stop:
        return _Reply(piece.content[start - piece.start : stop - piece.start], True)
    return None


def _send(requests: dict[int, _Request]) -> dict[int, _Reply | Exception]:
    """Tries each request at most once. In an outage most are left untried, so that it ends soon."""
    filesystem = next(iter(requests.values())).file.filesystem
    own = [(n, x) for n, x in requests.items() if x.file.filesystem is filesystem]
    left, outcomes = iter(own), dict[int, _Reply | Exception]()

    # Each of these takes one request after another, until one fails.
    def work(_: int) -> None:
        for number, request in left:
            try:
                outcomes[number] = _whole(request, _cat(request))
            except Exception as error:
                outcomes[number] = error
                return

    async def work_in_loop() -> None:
        for number, request in left:
            try:
                outcomes[number] = _whole(request, await get(filesystem, *request))
            except Exception as error:
                outcomes[number] = error
                return

    async def all_work() -> None:
        await asyncio.gather(*(work_in_loop() for _ in own[:CONNECTIONS]))

    if tells_versions(filesystem):
        get = _GETTERS[type(filesystem).__name__]
        awaited(asyncio.run_coroutine_threadsafe(all_work(), filesystem.loop))
    else:
        _on_threads(work, range(min(len(own), THREADS)))
    return outcomes


def _on_threads(function: Any, items: Sequence[Any]) -> None:
    mapped(function, items, THREADS if len(items) > 1 else 0)


def _whole(request: _Request, reply: _Reply) -> _Reply:
    if len(reply.content) != (size := request.stop - request.start):
        raise ConnectionError(f"a reply has {len(reply.content):,} bytes, not {size:,}")
    return reply


def _cat(request: _Request) -> _Reply:
    file, start, stop = request
    try:
        reply = _Reply(file.filesystem.cat_file(file.path, start=start, end=stop), False)
        return _whole(request, reply)
    except Exception:
        file.verify()  # A change is the better explanation.
        raise


async def _get_http(filesystem: Any, file: Pinned, start: int, stop: int) -> _Reply:
    """fsspec's `cat_file` would hide the headers, and take a whole file for the range."""
    options = dict(filesystem.kwargs)
    own = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    options["headers"] = {**options.get("headers", {}), **own}
    if "timeout" not in filesystem.client_kwargs:
        options.setdefault("timeout", _timeout(_SILENT_SECONDS))
    session = await filesystem.set_session()
    async with session.get(filesystem.encode_url(file.path), **options) as reply:
        status, header = reply.status, reply.headers.get
        if status in _GONE:
            raise file.changed()
        if status in (401, 403):
            raise PermissionError(f"{file} can't be read: {status} {reply.reason}.")
        if status not in (200, 206):
            raise ConnectionError(f"the server answers {status} {reply.reason}")
        first, size = _extent(header("Content-Range"))
        if first is None:
            first, size = 0, reply.content_length if status == 200 else None
        if first != start:
            raise NoRangesError(
                f"{file} can't be read in parts, since the server ignores range requests. Use one "
                "that answers them, such as nginx or S3, or copy the dataset to a local folder."
            )
        is_confirmed = file.is_confirmed_by(size, header("ETag"), header("Last-Modified"))
        return _Reply(await reply.content.readexactly(stop - start), is_confirmed)


async def _get_s3(filesystem: Any, file: Pinned, start: int, stop: int) -> _Reply:
    """s3fs's `cat_file` would hide the ETag."""
    bucket, key, version = filesystem.split_path(file.path)
    options = {**filesystem.req_kw, **({"VersionId": version} if version else {})}
    try:
        reply = await filesystem._call_s3(
            "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **options
        )
    except OSError as error:
        answer = getattr(error.__cause__, "response", None) or {}
        if answer.get("ResponseMetadata", {}).get("HTTPStatusCode") in _GONE:
            raise file.changed() from None
        if isinstance(error, PermissionError):
            raise PermissionError(f"{file} can't be read: {error}") from error
        raise
    try:
        _, size = _extent(reply.get("ContentRange"))
        is_confirmed = file.is_confirmed_by(size, reply.get("ETag"), None)
        return _Reply(await reply["Body"].read(), is_confirmed)
    finally:
        reply["Body"].close()


def _extent(content_range: str | None) -> tuple[int | None, int | None]:
    """Where a reply begins, and the size of its file."""
    if not (found := _CONTENT_RANGE.match(content_range or "")):
        return None, None
    return int(found[1]), None if found[2] == "*" else int(found[2])


@functools.cache
def _timeout(seconds: float) -> Any:
    import aiohttp

    return aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)


_GETTERS = {"HTTPFileSystem": _get_http, "S3FileSystem": _get_s3}
