"""Saying what a path is, where no format claims it."""

import itertools
import re
from collections.abc import Iterator, Sequence

from rwrl_data.formats.files import Location, listing
from rwrl_data.formats.request import Request
from rwrl_data.formats.tfrecord.shard_names import is_shard
from rwrl_data.support.errors import DataError

_READ = (
    "The formats are: folders of TFRecord shards (RWRL, RL Unplugged, RLDS); Minari; .hdf5, .h5 "
    "and .npz files of D4RL, d3rlpy, OGBench, robomimic or other flat arrays; and folders of one "
    ".npz an episode."
)
_OPENINGS = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the data",
    b"PAR1": "a Parquet file, which is read only within a Minari dataset's folder",
    b"ARROW1": "an Arrow file, which is read only within a Minari dataset's folder",
    b"\x89HDF": "an HDF5 file. Give it a name that ends in .hdf5",
    b"\x93NUMPY": "a single NumPy array. Put all arrays into a dict, and pass that",
    **{
        bytes([0x80, protocol]): "a pickle, which is never loaded, since it can run any code"
        for protocol in range(2, 6)
    },
}
_MOST_LISTED, _MOST_SEARCHED, _DEEPEST = 8, 200, 6


def no_dataset(request: Request) -> Exception:
    if request.files == [file := request.single]:
        return DataError(f"{file} is {kind_of_file(file) or 'of an unknown format'}. {_READ}")
    places = request.files if request.is_pattern or request.arrays else [request.given]
    found = [str(x) for x in itertools.islice(_datasets_below(places), _MOST_LISTED + 1)]
    more = " and more" if len(found) > _MOST_LISTED else ""
    hint = f"Name one of the datasets below it: {', '.join(found[:_MOST_LISTED])}{more}."
    return FileNotFoundError(
        f"{request.given} holds no dataset, only: {listing(request.files)}. "
        f"{hint if found else _READ}"
    )


def warn_of_datasets_left_out(request: Request, read: Sequence[Location], title: str) -> None:
    """A pattern may match datasets of several formats, of which one is read."""
    used = {x.path for file in read for x in (file, file.parent, file.parent.parent)}
    others = [file for file in request.files if file.path not in used]
    if other := next(_datasets_below(others), None):
        request.warn(
            f"{request.name} is read as {title} data, so {other}, which it matches too, is left "
            "out. Narrow the pattern."
        )


def kind_of_file(file: Location) -> str | None:
    """What its first bytes show it to be, and what to do about that."""
    with file.open() as stream:
        opening = stream.read(64)
    return next((words for start, words in _OPENINGS.items() if opening.startswith(start)), None)


def _datasets_below(files: list[Location]) -> Iterator[Location]:
    """By their names alone, and from a bounded search."""
    waiting = [(file, 1) for file in reversed(files)]
    for _ in range(_MOST_SEARCHED):
        if not waiting:
            return
        place, depth = waiting.pop()
        try:
            children = place.children() if depth <= _DEEPEST and place.is_folder() else []
        except OSError:
            continue
        names = [child.name for child in children]
        if place.name.lower().endswith((".hdf5", ".h5", ".npz")) or any(
            is_shard(name) or name in ("main_data.hdf5", "dataset_info.json") for name in names
        ):
            yield place
        elif _is_series([name for name in names if name.endswith(".npz")]):
            yield place / "*.npz"  # One of them may be a single episode.
        else:
            waiting += [(child, depth + 1) for child in reversed(children)]


def _is_series(names: list[str]) -> bool:
    """Whether they differ only in their numbers, which may be hexadecimal."""
    return len(names) > 1 and len({re.sub("[0-9a-f]", "", name) for name in names}) == 1
