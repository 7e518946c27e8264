"""Reading RWRL shards."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.locations import ChangedError, Location
from rwrl_data.files.tfrecord.example import Feature, Features
from rwrl_data.files.tfrecord.shard_names import STEM, ShardName
from rwrl_data.formats.request import Request
from rwrl_data.formats.rwrl.manifest import MANIFEST, Manifest, head_of
from rwrl_data.formats.rwrl.published import names_of_folder
from rwrl_data.formats.rwrl.record import RecordCodec, count_rows
from rwrl_data.formats.sharded.reader import FirstRecord, ShardedReader, first_features, shard_files
from rwrl_data.formats.sharded.record_index import Shard
from rwrl_data.store.catalog import Entry, RawEpisode
from rwrl_data.support.errors import DataError, in_record
from rwrl_data.support.json_values import from_json, merge_metadata, parse_json

_PLAUSIBLE_ROW_BYTES = 2**22


class RwrlShards(ShardedReader):
    """Opening reads the manifest, or where there is none the first record."""

    name, title = "shards", "RWRL"
    looks_like, stands_for_folder = "TFRecord shards", MANIFEST
    writer, default_images = f"{__package__}.writing", "encoded"
    writes_in_parts = True

    @classmethod
    def claims(cls, request: Request) -> bool:
        return bool(shard_files(request))

    @classmethod
    def written_codec(cls, frames: Frames) -> str | None:
        return frames.track.codec if frames.are_pictures and frames.ndim == 4 else None

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        files, first = self.files, functools.partial(first_features, request)
        self.sidecars = [folder / MANIFEST for folder in dict.fromkeys(x.parent for x in files)]
        manifests = {folder: Manifest.of_folder(folder) for folder in {f.parent for f in files}}
        self.manifest_heads = {file: head_of(file) for file in self.sidecars}
        entries = {folder: x.entries_by_shard() for folder, x in manifests.items() if x}
        shards = self.shards = []
        described: list[tuple[Location, Manifest]] = []
        for file in files:
            shard, manifest = Shard(file, file.size()), manifests[file.parent]
            if manifest and (number := _number_in(manifest, file)) is not None:
                count = manifest.episodes_per_shard[number]
                shard = Shard(file, shard.size, count, entries[file.parent][number], MANIFEST)
                described.append((file.parent, manifest))
            shards.append(shard)
        self.metadata = merge_metadata(manifest.metadata for manifest in dict(described).values())
        self.codec = RecordCodec(described[0][1].layout) if described else _inferred_codec(first())
        self.layout = self.codec.layout
        for folder, manifest in dict(described).items():
            if difference := self.layout.difference(manifest.layout):
                raise DataError(f"{folder} differs from {described[0][0]}: {difference}.")
        # Readers allocate by the layout, so a record must bear out a manifest's wide rows first.
        if self.layout.row_bytes > _PLAUSIBLE_ROW_BYTES and any(x.num_episodes for x in shards):
            name, number, features = first()
            with in_record(name, number):
                self.codec.stored_rows(features, count_rows(features))

    def verify(self) -> None:
        super().verify()
        # A server may tell a file's age only to the second, or not at all.
        for file, head in self.manifest_heads.items():
            if not file.is_local and head_of(file) != head:
                raise ChangedError.of(self.request.name)

    def metadata_for_copy(self) -> Mapping[str, Any]:
        names = names_of_folder(self.files[0].parent)
        return {"environment": names, **self.metadata} if names else self.metadata

    def episode(self, features: Mapping[str, Feature], entry: Entry | None) -> RawEpisode:
        leaves, entry = self.codec.decode(features, entry)
        if isinstance(features, Features) and features.note and not entry.info:
            entry = entry._replace(info=_info_in(features.note))
        return leaves, entry


def keys_without_manifest(request: Request) -> Collection[str]:
    """The first record's keys, by which other formats know their shards. Empty for our own."""
    files = shard_files(request)
    is_foreign = files and not (files[0].parent / MANIFEST).exists()
    return first_features(request)[2] if is_foreign else ()


def _info_in(note: bytes) -> dict[str, Any]:
    try:
        return dict(from_json(parse_json(note, "the episode's info")))
    except (TypeError, ValueError) as error:
        raise DataError(f"the episode's info is damaged ({error}).") from None


def _inferred_codec(first: FirstRecord) -> RecordCodec:
    name, number, features = first
    with in_record(name, number):
        return RecordCodec.inferred(features)


def _number_in(manifest: Manifest, file: Location) -> int | None:
    """Which of the manifest's shards this is; None for a file of another name."""
    name = ShardName.parse(file.name)
    if name is None or name.stem != STEM:
        return None
    if name.total != len(manifest.episodes_per_shard):
        raise DataError(
            f"{file} is one of {name.total:,} shards, but the {MANIFEST} beside it describes "
            f"{len(manifest.episodes_per_shard):,}. They don't belong together: move one away."
        )
    return name.number
