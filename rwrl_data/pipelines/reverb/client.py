"""Batches from a Reverb table."""

import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from rwrl_data.core.samples import Transition
from rwrl_data.pipelines.reverb.items import DEFAULT_TABLE, describe_table
from rwrl_data.pipelines.reverb_import import require_reverb
from rwrl_data.pipelines.tfdata.budget import Budget
from rwrl_data.pipelines.tfdata.graph import Wrapped, rebatch, traced
from rwrl_data.support.arguments import real_number, whole_number


def reverb_dataset(
    address: str, batch_size: int, *, table: str = DEFAULT_TABLE, timeout: float = 30
) -> tf.data.Dataset:
    """Endless batches like `tf_dataset`'s, from a Reverb table of transitions or of their batches.

    Args:
        address: the server's, such as 'localhost:8000'.
        batch_size: samples in each batch.
        table: the table's name.
        timeout: if the server goes away, the iterator raises within so many seconds; at least 2.

    Returns:
        A `tf.data.Dataset` of `ReplaySample(info, Transition)`. `info` holds each item's true key
        and probability; in a queue of batches, the batch's.

    Raises:
        ImportError: Reverb doesn't load.
        ConnectionError: the server doesn't answer.
        ValueError: it has no such table, or one of other items.

    Example:
        >>> with rd.serve(rd.Episodes.example()) as server:
        ...     next(iter(rd.reverb_dataset(server.address, 4))).data.reward.shape.as_list()
        [4]
    """
    reverb, batch_size = require_reverb(), whole_number("batch_size", batch_size)
    timeout = real_number("timeout", timeout, low=2)
    signature = describe_table(address, table, timeout).signature
    if getattr(signature, "_fields", None) != Transition._fields:
        raise ValueError(f"The table {table!r} has no signature of transitions, but {signature}.")
    holds_batches = signature.reward.shape.rank == 1
    items = reverb.TrajectoryDataset.from_table_signature(
        address,
        table,
        max_in_flight_samples_per_worker=8 if holds_batches else 2 * batch_size,
        get_signature_timeout_secs=int(timeout),
    )

    @traced
    def arranged(sample: Any) -> Any:
        info = sample.info
        if holds_batches:
            info = tf.nest.map_structure(lambda x: tf.fill(signature.reward.shape, x), info)
        return reverb.ReplaySample(info, Transition(*sample.data))

    if holds_batches:
        batches = rebatch(items.map(arranged), batch_size, True, Budget())
    else:
        batches = Wrapped(items.batch(batch_size, drop_remainder=True).map(arranged))
    return _watched(batches, timeout / 3, lambda: describe_table(address, table, timeout / 2))


def _watched(
    batches: tf.data.Dataset, patience: float, probe: Callable[[], Any]
) -> tf.data.Dataset:
    """Reverb waits for ever for a server that is gone, so a thread does the waiting.

    After `patience` seconds without a batch, `probe` raises unless the server still answers.
    """
    specs = tf.nest.flatten(batches.element_spec)

    def generate() -> Iterator[tuple[Any, ...]]:
        ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        room, closed = threading.Semaphore(2), threading.Event()

        def fetch() -> None:
            try:
                iterator = iter(batches)
                while room.acquire() and not closed.is_set():
                    ready.put(tuple(leaf.numpy() for leaf in tf.nest.flatten(next(iterator))))
            except Exception as error:
                ready.put(error)

        threading.Thread(target=fetch, daemon=True).start()
        try:
            while True:
                try:
                    batch = ready.get(timeout=patience)
                except queue.Empty:
                    probe()
                    continue
                if isinstance(batch, Exception):
                    raise ConnectionError(f"Reading from Reverb failed: {batch}")
                room.release()
                yield batch
        finally:
            closed.set()
            room.release()

    flat = tf.data.Dataset.from_generator(
        generate, tuple(x.dtype for x in specs), tuple(x.shape for x in specs)
    )
    return Wrapped(flat.map(traced(lambda *xs: tf.nest.pack_sequence_as(batches.element_spec, xs))))
