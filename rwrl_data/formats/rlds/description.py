"""dataset_info.json: a folder's name, splits and shards."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rwrl_data.files.bad_content import read_object, wrap_errors
from rwrl_data.files.locations import Location
from rwrl_data.support import limits
from rwrl_data.support.errors import DataError

INFO = "dataset_info.json"
FEATURES = "features.json"
METADATA = "metadata.json"
VERSION = re.compile(r"\d+\.\d+\.\d+")
SHARD_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class Description(NamedTuple):
    """The content of dataset_info.json. Each split maps file names to episode counts."""

    name: str
    config: str
    version: str
    file_format: str
    splits: dict[str, dict[str, int]]

    @classmethod
    def read(cls, file: Location) -> "Description":
        stated = _camel_case(read_object(file))
        with wrap_errors(file):
            name, kind, splits = stated["name"], stated.get("fileFormat") or "tfrecord", {}
            if "tfrecord" in stated.get("alternativeFileFormats", ()):
                kind = "tfrecord"
            for split in map(_camel_case, stated.get("splits", ())):
                counts = [int(count) for count in split.get("shardLengths", ())]
                limits.SHARDS.check(len(counts), f"{file}: the split {split['name']!r}")
                template = split.get("filepathTemplate") or SHARD_TEMPLATE
                names = shard_names(name, split["name"], len(counts), template, kind)
                splits[split["name"]] = dict(zip(names, counts, strict=True))
                if len(splits[split["name"]]) < len(counts) or min(counts, default=0) < 0:
                    raise DataError(f"the shards of {split['name']!r} make no sense.")
            version = stated.get("version", "")
            return cls(name, stated.get("configName", ""), version, kind, splits)


def shard_names(
    dataset: str, split: str, total: int, template: str = SHARD_TEMPLATE, kind: str = "tfrecord"
) -> list[str]:
    digits = max(5, len(str(total)))
    names = []
    for number in range(total):
        name = template.replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}")
        for variable, value in {
            "{DATASET}": dataset,
            "{SPLIT}": split,
            "{FILEFORMAT}": kind,
            "{SHARD_INDEX}": f"{number:0{digits}}",
            "{NUM_SHARDS}": f"{total:0{digits}}",
        }.items():
            name = name.replace(variable, value)
        if posixpath.isabs(name) or ".." in re.split(r"[/\\]", name):
            raise DataError("it names a shard outside the folder.")
        names.append(posixpath.normpath(name))
    return names


def _camel_case(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The name in camelCase. Protocol buffers' JSON allows snake_case too."""
    return {re.sub("_(.)", lambda x: x[1].upper(), key): value for key, value in fields.items()}
