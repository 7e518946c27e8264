"""Finding every fault of a dataset, in bounded memory."""

from collections.abc import Callable, Iterator

import numpy as np

from rwrl_data.formats.files import Location, PathLike
from rwrl_data.formats.opening import open_dataset
from rwrl_data.formats.tfrecord.shard_names import missing_shards
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import DISCOUNT
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError


def validate(path: PathLike, report: Callable[[str], None], *, split: str | None = None) -> int:
    """Calls `report` with each fault and its place. Returns the number of episodes read."""
    given, count = Location.of(path), 0
    try:
        dataset = open_dataset(
            given, split=split, allow_missing=True, on_fault=lambda x: report(str(x))
        )
        if list(dataset.files) != [given]:
            for missing in missing_shards(dataset.files):
                report(f"{missing}: this shard is missing.")
        for place, episode in dataset.placed_episodes():
            count += 1
            for cause in _faulty_values(episode):
                report(f"{place}: {cause}")
        for oddity in dataset.tolerated_faults():
            report(oddity)
    except DataError as error:
        report(f"{error} The rest was not checked.")
    return count


def _faulty_values(episode: RawEpisode) -> Iterator[str]:
    leaves, _ = episode
    for path, values in leaves.items():
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            for kind, found in (("NaN", np.isnan(values)), ("infinite", np.isinf(values))):
                yield from _at_steps(f"{nests.path_name(path)!r} is {kind}", found)
    discounts = leaves[DISCOUNT]
    yield from _at_steps("'discount' is outside [0, 1]", (discounts < 0) | (discounts > 1))
    yield from _at_steps("the episode goes on after a 'discount' of 0", discounts[:-1] == 0)


def _at_steps(cause: str, found: Array) -> Iterator[str]:
    steps = np.flatnonzero(found.any(axis=tuple(range(1, found.ndim))))
    if len(steps):
        more = f" and {len(steps) - 10:,} more" if len(steps) > 10 else ""
        yield f"{cause} at step {', '.join(map(str, steps[:10]))}{more}."
