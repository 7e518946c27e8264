"""Writing an RLDS folder that TensorFlow Datasets reads, without that package."""

import collections
import dataclasses
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rwrl_data.files.frames.pictures import encode_png
from rwrl_data.files.locations import Location
from rwrl_data.files.tfrecord.example import Feature, check_key_depths, encode_example
from rwrl_data.files.tfrecord.records import write_record
from rwrl_data.formats.notes import NOTES, DatasetNotes, EpisodeNotes, storable_paths
from rwrl_data.formats.passes.parts import Part, PartSize, cut_by_size
from rwrl_data.formats.passes.resuming import PartFiles
from rwrl_data.formats.rlds import description
from rwrl_data.formats.rlds.description import FEATURES, INFO, METADATA, Description
from rwrl_data.formats.rlds.features import CLASSES, Field
from rwrl_data.formats.rlds.steps import SCALARS, STEPS
from rwrl_data.formats.writer import Content, Target, in_parts
from rwrl_data.store.catalog import Ending, RawEpisode
from rwrl_data.store.layout import DISCOUNT, Layout
from rwrl_data.support import limits, nests
from rwrl_data.support.arrays import TEXT, Array, as_array, blank, text_bytes
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.nests import Path

SHARD_BYTES = 128 * 2**20
_LEAST_PART_BYTES = 16 * 2**20
_SPLIT = "train"
_FLAGS = ("is_first", "is_last", "is_terminal")


def write(content: Content, target: Target) -> list[str]:
    target.require_plain("rlds")
    _, layout, metadata, _, reader = content
    encoder = _Encoder(layout)
    notes = encoder.dataset_notes(metadata).encode()
    name, version = _identity(target.location)
    part_size = PartSize(_LEAST_PART_BYTES, 64 * _LEAST_PART_BYTES, decodes=not layout.encoded)
    parts = cut_by_size(reader, part_size) if reader else [Part()]
    with in_parts(content, target, _dataset_files, parts, _write_part) as (stage, written):
        shards = [(files, own) for _, files in written for own in files.names]
        if not shards:
            raise ValueError("The dataset has no episodes, so there is nothing to write.")
        names = description.shard_names(name, _SPLIT, len(shards))
        for (files, own_name), shard in zip(shards, names, strict=True):
            files.place(own_name, stage / shard)
        counts = [count for result, _ in written for count in result["counts"]]
        size = sum(result["size"] for result, _ in written)
        for result, _ in written:
            encoder.include(result["learned"])
        split = {
            "name": _SPLIT,
            "filepathTemplate": description.SHARD_TEMPLATE,
            "numBytes": str(size),
            "shardLengths": [str(count) for count in counts],
        }
        info = {"name": name, "version": version, "fileFormat": "tfrecord", "splits": [split]}
        documents = {INFO: info, FEATURES: encoder.features(), METADATA: {NOTES: notes}}
        for file_name, document in documents.items():
            with (stage / file_name).open("wb") as file:
                file.write(json.dumps(document).encode())
    return encoder.losses()


def _identity(target: Location) -> tuple[str, str]:
    """The name and the version, which by convention are those of the folders: NAME/1.0.0."""
    has_version = description.VERSION.fullmatch(target.name)
    folder = target.parent if has_version else target
    name = re.sub(r"[^a-z0-9]+", "_", folder.name.lower()).lstrip("0123456789_")[:60].rstrip("_")
    return name or "episodes", target.name if has_version else "1.0.0"


def _dataset_files(folder: Location) -> list[Location]:
    if not (folder / INFO).exists():
        return []
    try:
        splits = Description.read(folder / INFO).splits
    except DataError:
        shards = [file.name for file in folder.children() if ".tfrecord-" in file.name]
    else:
        if len(splits) > 1:
            raise FileExistsError(
                f"{folder} holds the splits {', '.join(splits)}, and only one would be written. "
                "Name another folder, or remove this one first."
            )
        shards = [name for names in splits.values() for name in names]
    return [
        file for name in (INFO, FEATURES, METADATA, *shards) if (file := folder / name).exists()
    ]


def _write_part(content: Content, _: int, files: PartFiles) -> dict[str, Any]:
    encoder = _Encoder(content.layout)
    counts, size = _write_shards(map(encoder.record, content.episodes), files)
    return {"counts": counts, "size": size, "learned": encoder.learned()}


def _write_shards(records: Iterable[bytes], files: PartFiles) -> tuple[list[int], int]:
    """Into files named by their numbers. Returns each one's count, and the bytes of all records."""
    counts: list[int] = []
    size = 0

    def shard_of(record: bytes) -> int:
        nonlocal size
        before, size = size, size + len(record)
        return before // SHARD_BYTES

    for _, group in itertools.groupby(records, shard_of):
        with files.new(str(len(counts))).open("wb") as file:
            counts.append(0)
            for record in group:
                write_record(file, record)
                counts[-1] += 1
    return counts, size


class _Encoder:
    """Turns episodes into records, and learns from them which fields an episode has."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._paths = _step_paths(layout)
        self._steps = {
            leaf.path: _field((STEPS, *self._paths[leaf.path]), leaf.shape, leaf.dtype, (None,))
            for leaf in layout.leaves
        }
        for path, codec in layout.encoded.items():
            self._steps[path] = dataclasses.replace(
                self._steps[path], encoding="image", codec=codec
            )
        self._flags = {x: _field((STEPS, x), (), np.dtype(bool), (None,)) for x in _FLAGS}
        self._shared_info: dict[Path, Field] | None = None  # What all episodes so far have.
        self._info_keys: set[str] = set()
        self._lost: collections.Counter[str] = collections.Counter()

    def dataset_notes(self, metadata: Mapping[str, Any]) -> DatasetNotes:
        per_step = {
            self._paths[x.path] for x in self._layout.under("extras") if not x.per_observation
        }
        return DatasetNotes({new: old for old, new in self._paths.items()}, per_step, metadata)

    def record(self, episode: RawEpisode) -> bytes:
        leaves, entry = episode
        is_terminated = entry.ending == Ending.TERMINATED
        rows = entry.num_transitions + 1
        record: dict[str, Feature] = {}
        for leaf in self._layout.leaves:
            values = leaves[leaf.path]
            if leaf.path in self._layout.encoded:
                contents = values.as_pictures()
                record[self._steps[leaf.path].key] = contents + contents[-1:] * (
                    rows - len(contents)
                )
                continue
            limits.RECORD_BYTES.check(values.nbytes, f"Can't save an episode: its {leaf.name!r}")
            if len(values) < rows:
                filler = np.full_like(values[-1:], blank(leaf.dtype))
                if leaf.path == DISCOUNT and not is_terminated:
                    filler += 1  # Some learners take any 0 for a termination.
                values = np.concatenate([values, values[-1:] if leaf.per_observation else filler])
            record[self._steps[leaf.path].key] = _encoded(self._steps[leaf.path], values)
        row = np.arange(rows)
        for name, flags in {
            "is_first": (row == 0) & (entry.first_step == 0),
            "is_last": (row == rows - 1) & (entry.ending != Ending.UNFINISHED),
            "is_terminal": (row == rows - 1) & is_terminated,
        }.items():
            record[self._flags[name].key] = flags.astype(np.int64)
        record |= self._info_features(entry.info)
        record[NOTES] = [EpisodeNotes.of(entry).encode().encode()]
        limits.FEATURES.check(len(record), "Can't save an episode: its record")
        check_key_depths(record)
        lacks_final = not entry.has_final_observation
        losses = {
            "The terminal row of {} repeats the observation before it, since the final one is "
            "unknown.": lacks_final and is_terminated,
            "The last step of {} has no next observation, so it is in the last row, which RLDS "
            "takes for no step.": lacks_final and not is_terminated,
            "RLDS marks the beginning of {} as missing, but not how many steps are.": (
                entry.first_step > 1
            ),
        }
        self._lost.update(text for text, applies in losses.items() if applies)
        return encode_example(record)

    def learned(self) -> dict[str, Any]:
        """What the episodes so far have shown, in JSON's types."""
        shared = self._shared_info
        fields = (
            None if shared is None else [(x.path, x.shape, x.dtype.str) for x in shared.values()]
        )
        return {"fields": fields, "info_keys": sorted(self._info_keys), "lost": dict(self._lost)}

    def include(self, learned: Mapping[str, Any]) -> None:
        """Takes in what another encoder has `learned`."""
        self._info_keys.update(learned["info_keys"])
        self._lost.update(learned["lost"])
        if learned["fields"] is not None:
            fields = (_field(tuple(p), tuple(s), np.dtype(t), ()) for p, s, t in learned["fields"])
            own = self._shared_info
            self._shared_info = {x.path: x for x in fields if own is None or own.get(x.path) == x}

    def features(self) -> dict[str, Any]:
        """features.json. TensorFlow Datasets passes over what a record holds beyond these."""
        fields = [*self._steps.values(), *self._flags.values(), *(self._shared_info or {}).values()]
        nest = nests.unflatten((field.path, field) for field in fields)
        sequence = {"feature": _described(nest.pop(STEPS)), "length": "-1"}
        features = _described(nest)
        steps = {"pythonClassName": CLASSES["Dataset"], "sequence": sequence}
        features["featuresDict"]["features"][STEPS] = steps
        return features

    def losses(self) -> list[str]:
        losses = [text.format(counted(n, "episode")) for text, n in self._lost.items()]
        for leaf in self._layout.leaves:
            if self._paths[leaf.path] not in (leaf.path, leaf.path[1:]):
                losses.append(f"{leaf.name!r} is named {'/'.join(self._paths[leaf.path])!r}.")
        shared = {nests.path_name(path) for path in self._shared_info or ()}
        if hidden := sorted(self._info_keys - shared):
            more = f" and {len(hidden) - 10:,} more" if len(hidden) > 10 else ""
            losses.append(
                f"Only rd.load sees the info {', '.join(map(repr, hidden[:10]))}{more}: a field "
                "of RLDS is an array that all episodes have, with one shape and dtype."
            )
        return losses

    def _info_features(self, info: Mapping[str, Any]) -> dict[str, Feature]:
        fields, features = {}, {}
        for path, value in _info_leaves(info, ()).items():
            self._info_keys.add(nests.path_name(path))
            try:
                array = as_array(value, "info")
            except (TypeError, ValueError):
                continue
            field = _field(path, array.shape, array.dtype, ())
            is_shared = self._shared_info is None or self._shared_info.get(path) == field
            if (
                is_shared
                and path[0] not in (STEPS, NOTES)
                and all(x and "/" not in x for x in path)
            ):
                fields[path], features[field.key] = field, _encoded(field, array[None])
        self._shared_info = fields
        return features


def _info_leaves(value: Any, path: Path) -> dict[Path, Any]:
    """The info's leaves by their paths. A dict with a key that isn't text is one leaf."""
    if not isinstance(value, Mapping) or (path and not all(isinstance(x, str) for x in value)):
        return {path: value}
    return {p: x for key in value for p, x in _info_leaves(value[key], (*path, str(key))).items()}


def _step_paths(layout: Layout) -> dict[Path, Path]:
    """Each leaf's place in a step, where extras stand beside the fields that RLDS defines."""
    paths = [leaf.path for leaf in layout.leaves]
    reserved = {("extras", name) for name in ("observation", "action", *SCALARS)}

    def within_step(forbidden: str) -> dict[Path, Path]:
        stored = storable_paths(paths, forbidden, reserved)
        return {path: x[1:] if x[0] == "extras" else x for path, x in stored.items()}

    # A record joins the levels with '/', so a name may have one only while the keys stay apart.
    found = within_step("")
    keys = {"/".join(path) for path in found.values()}
    return found if len(keys) == len(paths) else within_step("/")


def _field(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any], lengths: Any) -> Field:
    if dtype == np.uint8 and len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) > 0:
        encoding = "image"
    elif dtype == np.float64 or (dtype == np.uint8 and shape) or (0 in shape and dtype != TEXT):
        encoding = "bytes"  # A record's own floats have 32 bits, and its integers are slow.
    else:
        encoding = "none"
    return Field(path, lengths, shape, dtype, encoding)


def _encoded(field: Field, items: Array) -> Feature:
    if field.dtype == TEXT:
        return text_bytes(items)
    if field.encoding == "image":
        return [encode_png(item) for item in items]
    if field.encoding == "bytes":
        return [item.tobytes() for item in items.astype(field.dtype.newbyteorder("<"))[:, None]]
    return items.astype(np.float32 if field.dtype.kind == "f" else np.int64).ravel()


def _described(nest: Field | Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(nest, Field):
        features = {name: _described(child) for name, child in nest.items()}
        return {"pythonClassName": CLASSES["FeaturesDict"], "featuresDict": {"features": features}}
    stated = {
        "shape": {"dimensions": [str(size) for size in nest.shape]},
        "dtype": "string" if nest.dtype == TEXT else nest.dtype.name,
    }
    if nest.encoding == "image":
        return {
            "pythonClassName": CLASSES["Image"],
            "image": {**stated, "encodingFormat": nest.codec},
        }
    return {"pythonClassName": CLASSES["Tensor"], "tensor": {**stated, "encoding": nest.encoding}}
