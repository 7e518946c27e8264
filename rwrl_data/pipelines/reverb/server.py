"""A Reverb server for a dataset."""

import atexit
import contextlib
import os
import socket
import sys
import tempfile
import threading
from typing import Any

import tensorflow as tf

from rwrl_data.core.episodes import Episodes
from rwrl_data.datasets.dataset import Dataset, obeys_reading_options, reader_of
from rwrl_data.files.locations import PathLike
from rwrl_data.pipelines.reverb.items import (
    DEFAULT_TABLE,
    fill_table,
    opened,
    pieces,
    table_signature,
    write_item,
)
from rwrl_data.pipelines.reverb_import import require_reverb
from rwrl_data.pipelines.tfdata.datasets import tf_dataset
from rwrl_data.pipelines.tfdata.source import GraphSource, copy_as_shards, needs_copy
from rwrl_data.support.arguments import real_number, whole_number

_ROOM_FOR_ACTORS = 1_000_000
_QUEUED_BATCHES = 64


@obeys_reading_options
def serve(
    source: GraphSource,
    *,
    port: int | None = None,
    table: str = DEFAULT_TABLE,
    priority_exponent: float | None = None,
    capacity: int | None = None,
    batch_size: int | None = None,
    seed: int | None = 0,
    shuffle_buffer_size: int = 100_000,
    cache: PathLike | None = None,
    split: str | None = None,
    allow_missing: bool = False,
    **options: Any,
) -> "Server":
    """Starts a Reverb server, which listens on every interface without authentication.

    By default the table gets one item for each transition, and actors may add more. With
    `batch_size` it is instead a queue of shuffled batches, refilled from the source without end:
    faster, and for data of any size, but it takes no actors' writes.

    Args:
        source: a path, a `Dataset` or `Episodes`.
        port: by default a free one.
        table: the table's name.
        priority_exponent: makes sampling prioritized; every item starts with priority 1.
        capacity: items before the oldest go. By default the dataset and a million more.
        batch_size: serve batches of this size.
        seed: for the order of the batches.
        shuffle_buffer_size: for their mixing, as in `tf_dataset`.
        cache, split, allow_missing: as in `load`.
        options: those of `transitions`, such as `n_step`, `gamma`, `flat`, `keys` and `extras`.

    Returns:
        The running `Server`.

    Raises:
        ImportError: Reverb doesn't load.
        OSError: the port is taken.

    Example:
        >>> with rd.serve(rd.Episodes.example(), n_step=2) as server:
        ...     server.table
        'priority_table'
    """
    reverb = require_reverb()
    source = opened(source, cache=cache, split=split, allow_missing=allow_missing)
    signature = table_signature(source, **options)
    if port is not None:
        _check_free(port)
    with contextlib.ExitStack() as scratch:
        batches = None
        if batch_size is None:
            made = _table_of_items(source, table, signature, priority_exponent, capacity)
        elif priority_exponent is not None or capacity is not None:
            raise ValueError(
                "A queue of batches has neither priorities nor a capacity. Leave them out."
            )
        else:
            order: dict[str, Any] = {"seed": seed, "shuffle_buffer_size": shuffle_buffer_size}
            batches = tf_dataset(_for_graph(source, scratch), batch_size, **order, **options)
            made = reverb.Table.queue(table, _QUEUED_BATCHES, signature=batches.element_spec.data)
        if port is not None:
            _check_free(port)  # Again, since preparing may have taken long.
        server = Server(reverb.Server([made], port=port), table)
        server._scratch = scratch.pop_all()
    print(
        f"Reverb listens on port {server.port} of every interface, without authentication: "
        "anyone who can reach it can read and change the table.",
        file=sys.stderr,
        flush=True,
    )
    try:
        if batches is None:
            fill_table(source, server.address, table=table, **options)
        else:
            server._feed(batches)
    except BaseException:
        server.stop()
        raise
    return server


def _for_graph(source: Episodes | Dataset, scratch: contextlib.ExitStack) -> Episodes | Dataset:
    """A copy that the graph made itself would last as long as the process, not the server."""
    if isinstance(source, Episodes) or not needs_copy(reader := reader_of(source)):
        return source
    folder = scratch.enter_context(tempfile.TemporaryDirectory(prefix="rwrl_data-"))
    return Dataset(copy_as_shards(reader.raw_episodes(), reader.layout, folder))


def _table_of_items(
    source: Episodes | Dataset,
    name: str,
    signature: Any,
    priority_exponent: float | None,
    capacity: int | None,
) -> Any:
    reverb, size = require_reverb(), sum(piece.num_transitions for piece in pieces(source))
    if capacity is None:
        capacity = size + _ROOM_FOR_ACTORS
    sampler = reverb.selectors.Uniform()
    if priority_exponent is not None:
        sampler = reverb.selectors.Prioritized(real_number("priority_exponent", priority_exponent))
    return reverb.Table(
        name,
        sampler,
        reverb.selectors.Fifo(),
        whole_number("capacity", capacity, max(size, 1)),
        reverb.rate_limiters.MinSize(1),
        signature=signature,
    )


class Server(contextlib.AbstractContextManager["Server"]):
    """A running Reverb server, as `rd.serve` gives one. Leaving its `with` block stops it.

    Attributes:
        address: for clients on this machine, such as 'localhost:8000'.
        port: its number.
        table: the table's name.

    Example:
        >>> with rd.serve(rd.Episodes.example()) as server:
        ...     server.address == f"localhost:{server.port}"
        True
    """

    def __init__(self, server: Any, table: str) -> None:
        self.port: int = server.port
        self.address, self.table = f"localhost:{self.port}", table
        self._server, self._stopping = server, threading.Event()
        self._feeder: threading.Thread | None = None
        self._failure: Exception | None = None
        self._scratch = contextlib.ExitStack()
        atexit.register(self.stop)  # This also keeps a server alive that nothing refers to.

    def _feed(self, batches: tf.data.Dataset) -> None:
        self._feeder = threading.Thread(target=self._write, args=[iter(batches)], daemon=True)
        self._feeder.start()

    def wait(self) -> None:
        """Blocks until `stop` is called.

        Raises:
            Exception: whatever reading the source raised. The server has then stopped.

        Example:
            >>> import threading
            >>> server = rd.serve(rd.Episodes.example())
            >>> threading.Timer(0.1, server.stop).start()
            >>> server.wait()
        """
        while not self._stopping.wait(0.2):  # In short waits, so that signals get through.
            pass
        self.__exit__()

    def stop(self) -> None:
        """Stops the server, and frees its table.

        Example:
            >>> rd.serve(rd.Episodes.example()).stop()
        """
        self._stopping.set()
        if self._feeder:
            self._feeder.join()
        atexit.unregister(self.stop)
        self._server.stop()
        self._scratch.close()

    def __exit__(self, *_: object) -> None:
        self.stop()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _write(self, samples: Any) -> None:
        reverb = require_reverb()
        writer = reverb.Client(self.address).trajectory_writer(num_keep_alive_refs=1)
        try:
            while not self._stopping.is_set():
                try:
                    writer.flush(block_until_num_items=8, timeout_ms=200)
                except reverb.DeadlineExceededError:  # The queue is full.
                    continue
                leaves = [leaf.numpy() for leaf in tf.nest.flatten(next(samples).data)]
                write_item(writer, self.table, 1.0, leaves)
        except Exception as error:
            # Learners must see the server go, rather than wait for batches that never come.
            print(f"The server stops, since its source failed: {error}", file=sys.stderr)
            self._failure = error
            self._stopping.set()
            writer.close()
            self._server.stop()
        else:
            writer.close()


def _check_free(port: int) -> None:
    """gRPC would share a port that another server has, and each client would get either."""
    real_number("port", whole_number("port", port), 1, 65535)
    try:
        socket.create_server(("", port)).close()
    except OSError as error:
        raise OSError(
            f"Port {port} can't be used ({os.strerror(error.errno or 0)}). Name another."
        ) from None
