"""RLDS folders of TensorFlow Datasets: which files there are, and their records by number."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from rwrl_data.core.episode import Episode, raw_episode
from rwrl_data.files.bad_content import read_object, wrap_errors
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.frames.pictures import PNG
from rwrl_data.files.locations import Location, listing
from rwrl_data.files.tfrecord.example import decode_example
from rwrl_data.files.tfrecord.records import RecordFile
from rwrl_data.files.tfrecord.shard_names import is_shard, lacking
from rwrl_data.formats.decoded import DecodedReader, Encoded
from rwrl_data.formats.foreign import refuse_foreign_format
from rwrl_data.formats.notes import NOTES, DatasetNotes
from rwrl_data.formats.reader import Contents, Placed, Units
from rwrl_data.formats.request import OnFault, Request
from rwrl_data.formats.rlds.description import FEATURES, INFO, METADATA, VERSION, Description
from rwrl_data.formats.rlds.features import fields_of
from rwrl_data.formats.rlds.steps import D4RL_LOSS, KEEP, STEPS, StepDecoder
from rwrl_data.formats.rwrl.reading import keys_without_manifest
from rwrl_data.formats.sharded.record_index import RecordIndex, Shard
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array, offsets
from rwrl_data.support.errors import DataError, counted, record_place, unknown_name

# TFDS's SequentialWriter names its shards so, without their total.
_SHARD_WITHOUT_TOTAL = re.compile(r"\w+-\w+\.tfrecord-\d{5}")


class Rlds(DecodedReader):
    name, title, boundaries = "rlds", "RLDS", "one a record"
    looks_like = f"a folder with {INFO}"
    writer = f"{__package__}.writing"
    writes_in_parts = True
    takes = frozenset({"split", "rename", "last_step"})

    @classmethod
    def claims(cls, request: Request) -> bool:
        if request.arrays is not None:
            return False
        return _version_folder(request) is not None or _has_rlds_records(request)

    @classmethod
    def suggested(cls, place: Location, names_within: Sequence[str]) -> Location | None:
        return place if INFO in names_within else None

    @classmethod
    def written_codec(cls, frames: Frames) -> str | None:
        if frames.ndim != 4:  # TensorFlow Datasets opens no image without an axis of channels.
            return None
        if frames.are_pictures:
            return frames.track.codec
        return PNG if frames.dtype == np.uint8 and frames.shape[-1] in (1, 3, 4) else None

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        if request.arrays is not None or (folder := _version_folder(request)) is None:
            raise DataError(
                f"{request.name} can't be read as RLDS: it lacks {INFO}. That file and {FEATURES} "
                "must lie beside the shards."
            )
        if not (folder / FEATURES).exists():
            refuse_foreign_format(request)
            raise DataError(f"{folder} has {INFO} but lacks {FEATURES}, which gives the fields.")
        info, features, metadata = (
            file.pinned() if file.exists() else file
            for file in (folder / INFO, folder / FEATURES, folder / METADATA)
        )
        description = Description.read(info)
        if description.file_format != "tfrecord":
            raise DataError(
                f"{info}: the files are {description.file_format!r}, and only 'tfrecord' is read. "
                "Build the set again with file_format='tfrecord'. Or read it with "
                "tfds.builder_from_directory(FOLDER).as_data_source(SPLIT), build an rd.Episode "
                "for each episode, and pass those to rd.save."
            )
        self.splits = {name: sum(x.values()) for name, x in description.splits.items()}
        split, counts = _chosen_shards(request, folder, description)
        self.files = [file.pinned() for file in _present(request, folder, list(counts))]
        self._counts = np.array([counts[file] for file in self.files], np.int64)
        self.num_stored = int(self._counts.sum())
        present = set(self.files)
        self.sidecars = [info, features, metadata, *(x for x in counts if x not in present)]
        self.sidecars += [x / INFO for x in _versions_among(request) if x != folder]
        self._notes = self._own_notes(metadata)
        self.first_reward_row = None if self._notes else 0
        facts = {name: getattr(description, name) for name in ("name", "config", "version")}
        saved = self._notes.metadata if self._notes else {}
        self.metadata = {**saved, "rlds": {**facts, "split": split}}
        self._decoder = self._step_decoder(features, description.name)
        self.losses = [D4RL_LOSS] if self._decoder.is_d4rl else []
        # Its `dones` mark success, which a demonstration may lose again.
        self.allows_inner_terminals = description.name.startswith("robomimic")
        self.layout = self.first_layout(f" If an episode's only row is a step, pass {KEEP}.")

    def encoded(self, numbers: Array | None, on_fault: OnFault) -> Iterator[Encoded]:
        if numbers is None:
            yield from self._in_one_pass(on_fault)
        elif self.request.on_fault:  # Past damage, only a pass finds the records.
            wanted = set(numbers.tolist())
            yield from (x for x in self._in_one_pass(on_fault) if x.number in wanted)
        else:
            records = self._index.records(numbers)
            for number, (shard, own, content) in zip(numbers.tolist(), records, strict=True):
                place = record_place(str(shard.location), own)
                yield Encoded(number, place, content, self._index.origin_of(number))

    def decode(self, stored: Encoded) -> Episode | None:
        record = decode_example(stored.content, stored.origin)
        is_episode = self._decoder.gives_episode(record)
        return self._decoder.episode(record, stored.place) if is_episode else None

    def undamaged_contents(self) -> Contents:
        index = self._index
        numbers = np.arange(self.num_stored) if self._notes else self._episode_numbers()
        columns = (index.lengths, index.shard_of, index.is_gzipped)
        stored, files, is_gzipped = (column[numbers] for column in columns)
        # Decoded images take far more memory than their records do, and encoded ones far less.
        sizes = np.ceil(stored * self._inflation).astype(np.int64)
        return Contents(numbers, sizes, files, is_gzipped)

    def units(self) -> Units:
        return Units.of([file.size() for file in self.files])

    def in_units(self, units: range) -> Iterator[Placed]:
        return self._checked(self._in_one_pass(self.fault, units))

    def least_rows(self) -> int:
        rows = size = 0
        for stored, episode in itertools.islice(self._episodes(None, _left_for_reading), 2):
            rows, size = rows + len(episode), size + len(stored.content)
        # Two thirds, since other episodes' pictures may well take more bytes.
        return sum(file.size() for file in self.files) * rows // size * 2 // 3

    def tolerated_faults(self) -> Iterator[str]:
        return iter(list(self._decoder.inner_flags))

    def _own_notes(self, metadata: Location) -> DatasetNotes | None:
        notes = metadata.stamp and DatasetNotes.within(read_object(metadata), str(metadata))
        # A program that makes new records may have copied the metadata from ours.
        for _, place, record, _ in self._in_one_pass(_left_for_reading) if notes else ():
            with self.reporting(place, _left_for_reading):
                return notes if NOTES in decode_example(record) else None
        return None

    def _step_decoder(self, features: Location, builder: str) -> StepDecoder:
        content = read_object(features)
        with wrap_errors(features):
            fields = list(fields_of(content))
        limits.FEATURES.check(len(fields), str(features))
        try:
            decoder = StepDecoder(self.request, builder, fields, self._notes)
        except DataError as error:
            raise DataError(f"{features}: {error}") from None
        if decoder.extents:  # Only a pass finds the longest of each sequence.
            for _, place, record, _ in self._in_one_pass(_left_for_reading):
                with self.reporting(place, _left_for_reading):
                    decoder.survey(decode_example(record))
        decoder.warn_of_fields()
        return decoder

    def _episode_numbers(self) -> Array:
        """The numbers of the records that give episodes. It decodes no image."""
        numbers = []
        for number, place, record, _ in self._in_one_pass(self.fault):
            with self.reporting(place, self.fault):
                if self._decoder.gives_episode(decode_example(record)):
                    numbers.append(number)
        return np.array(numbers, np.int64)

    @functools.cached_property
    def _inflation(self) -> float:
        """The first episode's bytes in memory, over those of its record."""
        for stored, episode in self._episodes(None, self.fault):
            if self.layout.encoded:
                return self._size_of(raw_episode(episode)) / len(stored.content)
            in_memory = (len(episode) + 1) * self.layout.row_bytes
            return max(1.0, in_memory / len(stored.content))
        return 1.0

    @functools.cached_property
    def _index(self) -> RecordIndex:
        index = RecordIndex([Shard(file, file.size()) for file in self.files])
        found = np.bincount(index.shard_of, minlength=len(self.files))
        for number in np.flatnonzero(found != self._counts).tolist():
            raise _miscounted(self.files[number], int(found[number]), int(self._counts[number]))
        return index

    def _in_one_pass(self, on_fault: OnFault, files: range | None = None) -> Iterator[Encoded]:
        firsts = offsets(self._counts)
        for number in files or range(len(self.files)):
            location, count, first = (
                self.files[number],
                self._counts.item(number),
                firsts.item(number),
            )
            with RecordFile(location) as file:
                for record in file.records(on_fault):
                    if (own := file.number - 1) < count:
                        place = record_place(file.name, own)
                        yield Encoded(first + own, place, record, file.origin_of(record))
            if not file.is_broken and file.number != count:
                on_fault(_miscounted(location, file.number, count))


def _left_for_reading(_: DataError) -> None:
    """Reading meets the fault again."""


def _miscounted(shard: Location, found: int, stated: int) -> DataError:
    error = DataError(
        f"{shard} holds {counted(found, 'episode')}, but {INFO} gives it {stated:,}. "
        "Fetch it again."
    )
    error.records_lost = abs(stated - found)
    return error


def _version_folder(request: Request) -> Location | None:
    """The version folder, if the path is that folder, its parent, or some of its files."""

    def find() -> Location | None:
        given = request.single
        if files := _named_files(request):
            return files[0].parent if (files[0].parent / INFO).exists() else None
        if (given / INFO).exists():
            return given
        versions = [x for x in _versions_among(request) if (x / INFO).exists()]
        if len(versions) > 1:
            raise DataError(f"{given} holds several versions: {listing(versions)}. Name one.")
        return versions[0] if versions else None

    return request.once("RLDS folder", find)


def _has_rlds_records(request: Request) -> bool:
    """For shards that were copied without the files that describe them."""
    if any(_SHARD_WITHOUT_TOTAL.fullmatch(file.name) for file in request.files):
        return True
    if not any(is_shard(file.name) for file in request.files):
        return False
    return any(key.startswith(f"{STEPS}/") for key in keys_without_manifest(request))


def _versions_among(request: Request) -> list[Location]:
    return [file for file in request.files if VERSION.fullmatch(file.name)]


def _named_files(request: Request) -> list[Location]:
    """The dataset's files that the path names, if it names files of one folder."""
    files = request.files
    if not (request.is_pattern or files == [request.given]) or len({x.parent for x in files}) != 1:
        return []
    return [x for x in files if ".tfrecord" in x.name or x.name in (INFO, FEATURES)]


def _chosen_shards(
    request: Request, folder: Location, description: Description
) -> tuple[str, dict[Location, int]]:
    """The split, and the number of episodes in each of its shards that is to be read."""
    splits, split, named = description.splits, request.options.split, _named_files(request)
    only = [] if folder / INFO in named else [x for x in named if ".tfrecord" in x.name]
    if only and split is None:
        split = next((name for name in splits if only[0].name in splits[name]), None)
    split = _choose_split(folder, list(splits), split)
    counts = {folder / name: count for name, count in splits[split].items()}
    for file in only:
        if file not in counts:
            raise DataError(f"{file} is not a shard of the split {split!r} in {INFO}.")
    return split, {file: counts[file] for file in only} or counts


def _choose_split(folder: Location, names: list[str], split: str | None) -> str:
    if split is not None:
        if split not in names:
            raise unknown_name(f"split of {folder}:", split, names)
        return split
    if len(names) == 1:
        return names[0]
    if "train" in names:
        return "train"
    if not names:
        raise DataError(f"{folder / INFO} lists no split.")
    raise DataError(f"{folder} holds several splits: {', '.join(names)}. Pick one by split=.")


def _present(request: Request, folder: Location, files: list[Location]) -> list[Location]:
    if request.given.is_http:  # A server need not list its folders.
        there = {file for file in files if file.exists()}
    else:
        parents = {file.parent for file in files}
        there = {x for parent in parents if parent.exists() for x in parent.children()}
    missing = [file for file in files if file not in there]
    if missing and len(missing) == len(files):
        raise DataError(f"{folder} lacks all its shards, such as {missing[0].name}. Fetch them.")
    if missing and not request.options.allow_missing:
        raise lacking(folder, missing, len(files))
    return [file for file in files if file in there]
