"""rwrl_data.json: what the shards beside it can't say themselves."""

import dataclasses
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.files.documents import versioned_document
from rwrl_data.files.frames.pictures import JPEG, PNG
from rwrl_data.files.locations import Location
from rwrl_data.formats.rwrl.record import needs_escapes
from rwrl_data.store.catalog import Ending, Entry
from rwrl_data.store.layout import DISCOUNT, FIELDS, REWARD, Layout, Leaf
from rwrl_data.support import limits, nests
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.json_values import from_json, parse_dtype, to_json

MANIFEST = "rwrl_data.json"
HEAD_LINES = 4  # Up to the checksum.
_FORMAT = "rwrl_data.shards"
_PLAIN_KEYS, _ESCAPED_KEYS, _PICTURES = 1, 2, 3  # The versions. The lowest that fits is written.
_MOST_DIMENSIONS = 63 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 31  # Beside time.
_MOST_COUNTED = 2**31 - 1  # No record has more bytes, so no episode has more steps.


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The manifest's content.

    Attributes:
        entries: None where the records tell it all: complete episodes without info.
        checksum: of all records, to be written. It tells a dataset from another of the same shape.
    """

    layout: Layout
    episodes_per_shard: Sequence[int]
    entries: Sequence[Entry] | None
    metadata: Mapping[str, Any]
    checksum: str | None = None

    def entries_by_shard(self) -> list[Sequence[Entry] | None]:
        bounds = itertools.pairwise(itertools.accumulate(self.episodes_per_shard, initial=0))
        return [None if self.entries is None else self.entries[a:b] for a, b in bounds]

    def encode(self) -> bytes:
        version = _ESCAPED_KEYS if needs_escapes(self.layout) else _PLAIN_KEYS
        document = {
            "format": _FORMAT,
            "version": _PICTURES if self.layout.encoded else version,
            **({"checksum": self.checksum} if self.checksum else {}),
            "metadata": to_json(self.metadata, "metadata"),
            "leaves": _layout_to_json(self.layout),
            "episodes_per_shard": list(self.episodes_per_shard),
            "episodes": None if self.entries is None else entries_to_json(self.entries),
        }
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
        content = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
        self.decode(content, f"Can't save: {MANIFEST}")  # What is written must be readable.
        return content

    @classmethod
    def decode(cls, content: bytes, name: str) -> "Manifest":
        remedy = "Restore it from where the dataset came."
        limits.RECORD_BYTES.check(len(content), name)
        with versioned_document(content, name, _FORMAT, _PICTURES, remedy) as document:
            limits.SHARDS.check(len(document["episodes_per_shard"]), name)
            counts = [_count("a count", n, 0) for n in document["episodes_per_shard"]]
            listed = document["episodes"]
            entries = None if listed is None else entries_from_json(listed)
            if entries is not None and len(entries) != sum(counts):
                raise ValueError(f"it lists {len(entries):,} episodes of {sum(counts):,}")
            layout = _layout_from_json(document["leaves"], name)
            return cls(layout, counts, entries, dict(from_json(document["metadata"])))

    @classmethod
    def of_folder(cls, folder: Location) -> "Manifest | None":
        location = folder / MANIFEST
        if not location.exists():
            return None
        limits.RECORD_BYTES.check(location.size(), str(location))
        with location.open() as file:
            return cls.decode(file.read(), str(location))


def head_of(manifest: Location) -> list[bytes] | None:
    """The file's first lines, as TensorFlow reads them. None if the file is absent."""
    if not manifest.exists():
        return None
    with manifest.open(block_size=2**10) as file:
        lines = itertools.islice(file, HEAD_LINES)
        return [line.replace(b"\r", b"").removesuffix(b"\n") for line in lines]


def _layout_to_json(layout: Layout) -> list[dict[str, Any]]:
    codecs = {path: {"codec": codec} for path, codec in layout.encoded.items()}
    return [
        {**dataclasses.asdict(leaf), "dtype": leaf.dtype.name, **codecs.get(leaf.path, {})}
        for leaf in layout.leaves
    ]


def _layout_from_json(listed: Any, name: str) -> Layout:
    limits.FEATURES.check(len(listed), name)
    leaves = [
        Leaf(
            tuple(leaf["path"]),
            tuple(whole_number("a dimension", size, 0) for size in leaf["shape"]),
            parse_dtype(leaf["dtype"]),
            bool(leaf["per_observation"]),
        )
        for leaf in listed
    ]
    for leaf in leaves:
        limits.DEPTH.check(len(leaf.path), f"{name}: a leaf")
        if len(leaf.shape) > _MOST_DIMENSIONS:
            raise ValueError(f"a leaf has {len(leaf.shape):,} dimensions, more than NumPy allows")
        if math.prod(max(size, 1) for size in leaf.shape) > _MOST_COUNTED:
            raise ValueError(f"no record can hold a leaf of the shape {list(leaf.shape)}")
        field = leaf.path[0] if leaf.path and all(isinstance(p, str) for p in leaf.path) else None
        aligned = {"observation": True, "extras": leaf.per_observation}.get(field or "", False)
        if field not in FIELDS or leaf.per_observation != aligned or leaf.path == ("extras",):
            raise ValueError(f"no step has a leaf like {leaf.path}")
    fields = nests.unflatten((leaf.path, leaf) for leaf in leaves)
    for path in (REWARD, DISCOUNT):
        if fields[path[0]] != Leaf(path, (), np.dtype(np.float32), per_observation=False):
            raise ValueError(f"{path[0]!r} is not a float32 scalar")
    if not {"observation", "action"} <= fields.keys():
        raise ValueError("the observation or the action is missing")
    encoded = {leaf: x["codec"] for leaf, x in zip(leaves, listed, strict=True) if "codec" in x}
    for leaf, codec in encoded.items():
        if (
            codec not in (JPEG, PNG)
            or leaf.path[0] != "observation"
            or len(leaf.shape) not in (2, 3)
        ):
            raise ValueError(f"{leaf.name!r} can't be stored as {codec!r}")
    layout = Layout(leaves, {leaf.path: codec for leaf, codec in encoded.items()})
    limits.RECORD_BYTES.check(layout.decoded_row_bytes, f"{name}: one step")
    return layout


def entries_to_json(entries: Sequence[Entry], first_number: int = 0) -> dict[str, list[Any]]:
    columns = {name: [getattr(entry, name) for entry in entries] for name in Entry._fields}
    infos = enumerate(columns["info"], first_number)
    columns["info"] = [to_json(info, f"Episode {number}'s info") for number, info in infos]
    return columns


def entries_from_json(columns: Any) -> list[Entry]:
    rows = zip(*(columns[name] for name in Entry._fields), strict=True)
    return [
        Entry(
            _count("a length", length, 1),
            Ending(ending),
            int(np.int64(whole_number("a first step", first_step, 0))),
            bool(has_final_observation),
            dict(from_json(info)),
        )
        for length, ending, first_step, has_final_observation, info in rows
    ]


def _count(name: str, value: object, minimum: int) -> int:
    count = whole_number(name, value, minimum)
    if count > _MOST_COUNTED:
        raise ValueError(f"{name} of {count:,} is impossible")
    return count
