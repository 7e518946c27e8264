"""What a graph reads from."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any, TypeAlias

from rwrl_data.core.episodes import Episodes
from rwrl_data.formats.dataset import Dataset
from rwrl_data.formats.files import Location, PathLike
from rwrl_data.formats.opening import open_dataset
from rwrl_data.formats.rwrl.reading import RwrlShards
from rwrl_data.formats.rwrl.record import RecordCodec
from rwrl_data.formats.rwrl.writing import write_dataset
from rwrl_data.pipelines.tfdata.gfile import tensorflow_location

GraphSource: TypeAlias = PathLike | Episodes | Dataset


def open_source(source: GraphSource | Location, **options: Any) -> Episodes | RwrlShards:
    """What a pipeline reads. `options` are those of `open_dataset`."""
    if not isinstance(source, Episodes | Dataset):
        location = source if isinstance(source, Location) else tensorflow_location(source)
        source = open_dataset(location, **options)
    if isinstance(source, RwrlShards) and source.on_fault:
        raise ValueError(
            "tf.data can't skip damaged records. Make a sound copy with `rwrl-data convert`."
        )
    # The graph parses only RWRL shards; any other format goes through memory.
    return source if isinstance(source, Episodes | RwrlShards) else source.read()


def graph_streams(dataset: Dataset) -> bool:
    """Whether a graph can read the files itself."""
    return isinstance(dataset, RwrlShards) and not dataset.on_fault


@contextlib.contextmanager
def streamable(source: Episodes | Dataset) -> Iterator[GraphSource]:
    """`source`, or a temporary copy as shards of what a graph would refuse or read into memory."""
    if isinstance(source, Episodes) or graph_streams(source):
        yield source
        return
    try:
        RecordCodec.for_writing(source.layout)
    except ValueError:  # Shards can't hold every name.
        yield source.read()
        return
    with tempfile.TemporaryDirectory(prefix="rwrl_data-") as folder:
        write_dataset(source.raw_episodes(), source.layout, {}, Location.of(folder))
        yield folder
