"""Serves a folder on loopback, and delays each reply: `slow_server.py FOLDER SECONDS`.

It shares the cores with what is measured, so it does as little as it can. It prints its port, and
/sent gives the bytes that it has sent, with their headers.
"""

import asyncio
import mmap
import re
import sys
from pathlib import Path

_RANGE = re.compile(rb"\r\nRange: bytes=(\d+)-(\d+)", re.IGNORECASE)


class Connection(asyncio.Protocol):
    sent = 0

    def __init__(self, files: dict[bytes, mmap.mmap], delay: float) -> None:
        self._files, self._delay, self._received = files, delay, b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        *requests, self._received = (self._received + data).split(b"\r\n\r\n")
        for request in requests:
            asyncio.get_running_loop().call_later(self._delay, self._answer, request)

    def _answer(self, request: bytes) -> None:
        method, path, _ = request.split(b" ", 2)
        content = b"%d" % Connection.sent if path == b"/sent" else self._files.get(path)
        if content is None:
            status, content = b"404 Not Found", b""
        elif asked := _RANGE.search(request):
            start, last = int(asked[1]), min(int(asked[2]), len(content) - 1)
            status = b"206 Partial\r\nContent-Range: bytes %d-%d/%d" % (start, last, len(content))
            content = content[start : last + 1]
        else:
            status = b"200 OK"
        reply = b'HTTP/1.1 %s\r\nETag: "1"\r\nContent-Length: %d\r\n\r\n' % (status, len(content))
        reply += content[:] if method == b"GET" else b""
        Connection.sent += len(reply)
        if not self._transport.is_closing():
            self._transport.write(reply)


async def serve(folder: Path, delay: float) -> None:
    files = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            name = f"/{path.relative_to(folder)}".encode()
            files[name] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(files, delay), "127.0.0.1", 0, backlog=1024
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), float(sys.argv[2])))
