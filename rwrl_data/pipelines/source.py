"""What a graph reads from."""

from typing import Any, TypeAlias

from rwrl_data.core.episodes import Episodes
from rwrl_data.formats.dataset import Dataset
from rwrl_data.formats.files import Location, PathLike
from rwrl_data.formats.opening import open_dataset
from rwrl_data.formats.rwrl_shards import RwrlShards
from rwrl_data.pipelines.gfile import tensorflow_location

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
