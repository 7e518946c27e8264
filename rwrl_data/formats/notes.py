"""Notes that our writers leave in Minari and RLDS data, on what those formats have no place for.

The formats' own libraries pass over them. With them `rd.load` gives back the episodes as saved.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from rwrl_data.files.documents import versioned_document
from rwrl_data.store.catalog import Entry
from rwrl_data.support.json_values import from_json, parse_json, to_json
from rwrl_data.support.nests import Path

NOTES = "rwrl_data"  # Their key, in the dataset's metadata and in each episode.
_FORMAT, _VERSION = "rwrl_data.notes", 1


class DatasetNotes(NamedTuple):
    """What we note about a whole dataset, so that reading can undo what the format changed.

    Attributes:
        paths: for each array's path in the files, that of its leaf.
        per_step: the stored paths of the extras that have no row for the final observation.
    """

    paths: Mapping[Path, Path]
    per_step: Collection[Path]
    metadata: Mapping[str, Any]

    def encode(self) -> dict[str, Any]:
        leaves = [[stored, path, stored in self.per_step] for stored, path in self.paths.items()]
        metadata = to_json(self.metadata, "metadata")
        return {"format": _FORMAT, "version": _VERSION, "leaves": leaves, "metadata": metadata}

    @classmethod
    def within(cls, document: Mapping[str, Any], name: str) -> "DatasetNotes | None":
        if NOTES not in document:
            return None
        content = json.dumps(document[NOTES]).encode()
        with versioned_document(content, name, _FORMAT, _VERSION, "Save it again.") as notes:
            return cls(
                {tuple(stored): tuple(path) for stored, path, _ in notes["leaves"]},
                {tuple(stored) for stored, _, is_per_step in notes["leaves"] if is_per_step},
                dict(from_json(notes["metadata"])),
            )


class EpisodeNotes(NamedTuple):
    info: Mapping[str, Any]
    first_step: int
    has_final_observation: bool

    @classmethod
    def of(cls, entry: Entry) -> "EpisodeNotes":
        return cls(entry.info, entry.first_step, entry.has_final_observation)

    def encode(self) -> str:
        return json.dumps({**self._asdict(), "info": to_json(self.info, "info")})

    @classmethod
    def decode(cls, text: str | bytes) -> "EpisodeNotes":
        notes = parse_json(text.encode() if isinstance(text, str) else text, repr(NOTES))
        return cls(from_json(notes["info"]), notes["first_step"], notes["has_final_observation"])


def storable_paths(
    paths: Iterable[Path], forbidden: str, reserved: Collection[Path] = ()
) -> dict[Path, Path]:
    """Each path, with '_' for `forbidden` characters and after a name that is reserved or taken."""
    paths = list(paths)
    heads = sorted({path[:depth] for path in paths for depth in range(1, len(path) + 1)})
    taken = {*heads, *reserved}
    stored: dict[Path, Path] = {(): ()}
    for head in heads:
        parent, name = head[:-1], head[-1]
        name = "".join("_" if x in forbidden else x for x in name) if name.strip(".") else "_"
        if name != head[-1] or head in reserved:
            while (*parent, name) in taken:
                name += "_"
            taken.add((*parent, name))
        stored[head] = (*stored[parent], name)
    return {path: stored[path] for path in paths}
