"""Transitions as the items of a Reverb table."""

import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import tree

from rwrl_data.core.episodes import Episodes, no_episodes
from rwrl_data.core.samples import Transition
from rwrl_data.datasets.dataset import Dataset, obeys_reading_options, reader_of
from rwrl_data.files.locations import PathLike
from rwrl_data.loading.to_tf import for_tensorflow
from rwrl_data.pipelines.reverb_import import require_reverb
from rwrl_data.pipelines.tfdata.source import GraphSource
from rwrl_data.support.arguments import real_number
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import unknown_name
from rwrl_data.support.progress import progress
from rwrl_data.views.steps import transitions

DEFAULT_TABLE = "priority_table"  # Acme's default.

_ITEMS_AT_ONCE = 256


@obeys_reading_options
def table_signature(
    source: GraphSource,
    *,
    cache: PathLike | None = None,
    split: str | None = None,
    allow_missing: bool = False,
    **options: Any,
) -> Transition:
    """The signature for a Reverb table of your own that holds a dataset's transitions.

    Args:
        source: a path, a `Dataset` or `Episodes`.
        cache: a local folder for the packed episodes, as in `open_dataset`.
        split: which set of shards to read, where a folder holds several.
        allow_missing: read the shards that are there, though others are missing.
        options: those of `transitions`, such as `n_step`, `gamma`, `flat`, `keys` and `extras`.

    Returns:
        A `Transition` of `tf.TensorSpec`s.

    Example:
        >>> rd.table_signature(rd.Episodes.example(), flat=True).observation.shape.as_list()
        [1]
    """
    source = opened(source, cache=cache, split=split, allow_missing=allow_missing)
    layout = (source if isinstance(source, Episodes) else reader_of(source)).layout
    no_samples = transitions(no_episodes(layout), **options)[:]
    signature: Transition = tree.map_structure_with_path(
        lambda path, x: tf.TensorSpec(x.shape[1:], tf.as_dtype(x.dtype), "/".join(map(str, path))),
        no_samples,
    )
    return signature


@obeys_reading_options
def fill_table(
    source: GraphSource,
    address: str,
    *,
    table: str = DEFAULT_TABLE,
    priority: float = 1.0,
    timeout: float = 30,
    cache: PathLike | None = None,
    split: str | None = None,
    allow_missing: bool = False,
    **options: Any,
) -> int:
    """Adds one item for each transition to a Reverb table, whose own rules decide what stays.

    Args:
        source: a path, a `Dataset` or `Episodes`.
        address: the server's, such as 'localhost:8000'.
        table: the table's name.
        priority: of every item.
        timeout: how many seconds the server may accept nothing.
        cache: a local folder for the packed episodes, as in `open_dataset`.
        split: which set of shards to read, where a folder holds several.
        allow_missing: read the shards that are there, though others are missing.
        options: those of `transitions`, such as `n_step`, `gamma`, `flat`, `keys` and `extras`.

    Returns:
        The number of items.

    Raises:
        ImportError: Reverb doesn't load.
        ValueError: the table's signature is another.
        TimeoutError: the server stopped taking items. The message says how far it got.

    Example:
        >>> episodes = rd.Episodes.example()
        >>> with rd.serve(episodes) as server:
        ...     rd.fill_table(episodes, server.address)
        8
    """
    reverb, priority = require_reverb(), real_number("priority", priority)
    source = opened(source, cache=cache, split=split, allow_missing=allow_missing)
    theirs, ours = (
        describe_table(address, table, timeout).signature,
        table_signature(source, **options),
    )
    if theirs is not None and (difference := _difference(ours, theirs)):
        raise ValueError(
            f"The table {table!r} takes {difference}. Check flat=, keys= and extras=; "
            "a queue of batches takes no transitions."
        )
    written, writer = 0, reverb.Client(address).trajectory_writer(num_keep_alive_refs=1)
    try:
        with progress("Filling the table", None, unit=" transitions") as bar:
            for columns in _columns(source, options):
                for leaves in zip(*columns, strict=True):
                    write_item(writer, table, priority, leaves)
                writer.flush(timeout_ms=int(1000 * timeout))
                written += len(columns[0])
                bar.update(len(columns[0]))
    except reverb.DeadlineExceededError:
        raise TimeoutError(
            f"The table {table!r} at {address} took {written:,} items and up to {_ITEMS_AT_ONCE} "
            "more, and then none for "
            f"{timeout:g} s. The server is gone, or the table's rate limiter waits for samplers."
        ) from None
    finally:
        writer.close()
    return written


def write_item(writer: Any, table: str, priority: float, leaves: Any) -> None:
    # A table keeps only the leaves; its signature gives them their nesting back.
    writer.append(list(leaves))
    writer.create_item(table, priority, [column[-1] for column in writer.history])


def describe_table(address: str, table: str, timeout: float) -> Any:
    """Reverb's `TableInfo`."""
    reverb = require_reverb()
    if not isinstance(address, str):
        raise TypeError(f"Expected an address, such as server.address, not {address!r}.")
    try:
        tables = reverb.Client(address).server_info(max(1, int(real_number("timeout", timeout))))
    except reverb.DeadlineExceededError:
        raise ConnectionError(
            f"The Reverb server at {address} doesn't answer. Is it running, and is that its port?"
        ) from None
    if table not in tables:
        raise unknown_name(f"table at {address}:", table, tables)
    return tables[table]


def opened(source: GraphSource, **options: Any) -> Episodes | Dataset:
    """Opens a source. Unlike in a tf.data graph, a path may be any fsspec URL."""
    return source if isinstance(source, Episodes) else Dataset(reader_of(source, **options))


def pieces(source: Episodes | Dataset) -> Iterator[Episodes]:
    return iter([source]) if isinstance(source, Episodes) else reader_of(source).pieces()


def _columns(source: Episodes | Dataset, options: dict[str, Any]) -> Iterator[list[Array]]:
    """The leaves of all transitions, a few hundred at a time."""
    episodes_before = 0
    for piece in pieces(source):
        view = transitions(piece, **options)
        for start in range(0, len(view), _ITEMS_AT_ONCE):
            batch = view[start : start + _ITEMS_AT_ONCE]
            if "episode_index" in batch.extras:
                batch.extras["episode_index"] += episodes_before
            yield [for_tensorflow(leaf) for leaf in tree.flatten(batch)]
        episodes_before += len(piece)


def _difference(ours: Any, theirs: Any) -> str | None:
    """The first leaf in which two signatures differ. The fields' own names may differ."""
    pairs = itertools.zip_longest(
        *map(tree.flatten_with_path, (ours, theirs)), fillvalue=((), None)
    )
    for (path, spec), (their_path, their_spec) in pairs:
        if (
            spec is None
            or their_spec is None
            or path[1:] != their_path[1:]
            or not spec.is_compatible_with(their_spec)
        ):
            return (
                f"{_leaf(their_path, their_spec)}, but these transitions have {_leaf(path, spec)}"
            )
    return None


def _leaf(path: tuple[Any, ...], spec: Any) -> str:
    name = ":".join(map(str, path))
    return (
        "no more leaves" if spec is None else f"{name!r} as {spec.dtype.name}{spec.shape.as_list()}"
    )
