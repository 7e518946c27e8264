"""Sets of files named STEM-00003-of-00015."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rwrl_data.files.locations import Location, listing
from rwrl_data.support.errors import DataError, counted, unknown_name

STEM = "episodes.tfrecord"

_MOST_COUNTED = 10_000
# NAME.data-00000-of-00001 is a TensorFlow checkpoint.
_NUMBERED = re.compile(r"([^.].*)(?<!\.data)-(\d{5,9})-of-(\d{5,9})(?:\.gz)?", re.ASCII)
_UNNUMBERED = re.compile(r"[^.].*\.tfrecords?(?:\.gz)?")


class ShardName(NamedTuple):
    stem: str
    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.stem}-{self.number:05}-of-{self.total:05}"

    @classmethod
    def parse(cls, name: str) -> "ShardName | None":
        match = _NUMBERED.fullmatch(name)
        return cls(match[1], int(match[2]), int(match[3])) if match else None

    @property
    def split(self) -> str:
        """'train' in 'train-…' and in TensorFlow Datasets' 'NAME-train.tfrecord-…'."""
        return self.stem.split(".")[0].rpartition("-")[2]


def is_shard(name: str) -> bool:
    """Whether a file of this name is part of a dataset, and not litter or half a download."""
    return bool(_NUMBERED.fullmatch(name) or _UNNUMBERED.fullmatch(name))


def choose_shards(
    given: Location,
    files: Sequence[Location],
    *,
    split: str | None = None,
    num_shards: int | None = None,
    allow_missing: bool = False,
) -> list[Location]:
    """The shards among `files`, which `given` stands for: one whole set from each folder."""
    named = [(file, name) for file in files if (name := ShardName.parse(file.name))]
    if split is not None:
        if split not in (splits := sorted({name.split for _, name in named})):
            raise unknown_name(f"split of {given}:", split, splits)
        named = [(file, name) for file, name in named if name.split == split]
    if not named:
        return [file for file in files if file == given or is_shard(file.name)]
    if split is None and (loose := [x for x in files if _UNNUMBERED.fullmatch(x.name)]):
        raise DataError(
            f"{given} holds numbered shards and also {listing(loose, 3)}. "
            f"Pick one kind by a pattern, such as {named[0][1].stem}-*."
        )
    if num_shards is not None:
        if num_shards not in (totals := sorted({name.total for _, name in named})):
            raise FileNotFoundError(
                f"{given} has no shards ending in -of-{num_shards:05}. Pass num_shards="
                f"{' or '.join(map(str, totals))}, or leave it out."
            )
        named = [(file, name) for file, name in named if name.total == num_shards]
    for folder, group in itertools.groupby(named, lambda pair: pair[0].parent):
        names = [name for _, name in group]
        _check_one_set(folder, names)
    chosen = [file for file, _ in named]
    if not allow_missing and list(files) != [given]:
        _check_none_missing(chosen)
    return chosen


def missing_shards(files: Sequence[Location]) -> Iterator[Location]:
    """What the sets of these files lack on disk. A pattern may leave shards out on purpose."""
    return (file for file, is_there in _members(files) if not is_there)


def whole_sets(files: Sequence[Location]) -> Iterator[Location]:
    """All shards of the sets of these files."""
    return (file for file, _ in _members(files))


def count_in_sets(files: Sequence[Location]) -> int:
    return sum(first.total for _, first in _sets(files))


def lacking(folder: Location, missing: Sequence[Location], total: int) -> DataError:
    """The error for a set that isn't whole."""
    count = f"{len(missing):,}{' or more' * (len(missing) == _MOST_COUNTED)}"
    return DataError(
        f"{folder} lacks {count} of its {counted(total, 'shard')}: {listing(missing, 3)}. "
        "Fetch what is missing, or read what is there with allow_missing=True (--allow-missing on "
        "the command line). If the dataset is being written or replaced, wait for that."
    )


def _sets(files: Sequence[Location]) -> list[tuple[Location, ShardName]]:
    """The folder and the first shard's name of each set among the files."""
    names = ((file.parent, ShardName.parse(file.name)) for file in files)
    return list(dict.fromkeys((f, name._replace(number=0)) for f, name in names if name))


def _members(files: Sequence[Location]) -> Iterator[tuple[Location, bool]]:
    for folder, first in _sets(files):
        present = {ShardName.parse(file.name): file for file in folder.children()}
        for number in range(first.total):
            name = first._replace(number=number)
            yield present.get(name) or folder / str(name), name in present


def _check_one_set(folder: Location, names: Sequence[ShardName]) -> None:
    sets = sorted({f"{name.stem}-*-of-{name.total:05}" for name in names})
    if len(sets) > 1:
        raise DataError(
            f"{folder} holds several sets of shards: {', '.join(sets)}. "
            "Pick one by split=, by such a pattern as the path, or in rwrl.dataset by num_shards=."
        )
    for name, following in itertools.pairwise([*sorted(names), None]):
        if name == following:
            raise DataError(f"{folder} holds {name} twice, plain and gzipped. Remove one.")
        if name and name.number >= name.total:
            raise DataError(f"{folder / str(name)}: shards count from 0, so this one can't be.")


def _check_none_missing(files: Sequence[Location]) -> None:
    missing = list(itertools.islice(missing_shards(files), _MOST_COUNTED))
    if missing:
        raise lacking(missing[0].parent, missing, int(missing[0].name.rpartition("-")[2]))
