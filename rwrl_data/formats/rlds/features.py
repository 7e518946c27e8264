"""TensorFlow Datasets, held to what reading needs: no network, no foreign code and no GPU."""

import io
import json
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.formats.decoded import read_object, wrap_errors
from rwrl_data.formats.files import Location
from rwrl_data.support.arrays import as_array
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.nests import Nest, Path, flatten, path_name
from rwrl_data.support.optional import require

INFO = "dataset_info.json"
FEATURES = "features.json"


class Description(NamedTuple):
    """What a folder says of itself. A split has the number of episodes for each file's name."""

    facts: dict[str, str]
    splits: dict[str, dict[str, int]]
    decoder: "Decoder"


def describe(folder: Location) -> Description:
    contents = {name: read_object(folder / name) for name in (INFO, FEATURES)}
    if (kind := contents[INFO].get("fileFormat", "tfrecord")) != "tfrecord":
        raise DataError(f"{folder / INFO}: the files are {kind!r}, and only 'tfrecord' is read.")
    tfds = _library()
    loaded = set(_names_of_subclasses(tfds.features.FeatureConnector))
    with wrap_errors(folder / FEATURES):
        for name in _class_names(contents[FEATURES]):
            # The library imports the module of any class that it doesn't know.
            if name not in loaded:
                raise DataError(f"{name!r} is a custom feature, and its code is not imported.")
    # The library sees only a local copy, so a URL never reaches its own cloud clients. It asks its
    # bucket only about a folder that has no dataset_info.json.
    with tempfile.TemporaryDirectory() as copy, wrap_errors(folder):
        for name, content in contents.items():
            pathlib.Path(copy, name).write_text(json.dumps(content))
        info = tfds.builder_from_directory(copy).info
        splits = {
            name: {
                _within(copy, os.fspath(path)): int(length)
                for path, length in zip(split.filepaths, split.shard_lengths, strict=True)
            }
            for name, split in info.splits.items()
        }
        facts = {"name": info.name, "config": info.config_name or "", "version": str(info.version)}
        return Description(facts, splits, Decoder(info.features))


def _library(module: str = "") -> Any:
    return require(f"tensorflow_datasets{module}", "rlds", "Reading RLDS")


def _names_of_subclasses(feature_class: Any) -> Iterator[str]:
    """Every name under which features.json may list a class that is loaded already."""
    for known in feature_class.__subclasses__():
        yield f"{known.__module__}.{known.__name__}"
        yield from vars(known).get("ALIASES", ())
        yield from _names_of_subclasses(known)


def _within(folder: str, path: str) -> str:
    name = os.path.relpath(path, folder)
    if name.startswith(".."):
        raise DataError(f"{INFO} names a shard outside the folder.")
    return name


def _class_names(value: Any) -> Iterator[str]:
    """Every class that features.json names, in either of its forms and in JSON within it."""
    if isinstance(value, list):
        for item in value:
            yield from _class_names(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(item, str):
                yield from _class_names(item)
            elif key in ("pythonClassName", "python_class_name", "type"):
                yield item
            elif key in ("json", "content"):
                yield from _class_names(json.loads(item))


class Decoder:
    """Records to arrays, by the library's NumPy path, which starts no TensorFlow device."""

    def __init__(self, features: Any) -> None:
        self._kinds = _library().features
        steps = features["steps"] if "steps" in features.keys() else None  # noqa: SIM118
        if not isinstance(steps, self._kinds.Sequence):
            raise DataError(f"{FEATURES} has no sequence of 'steps', so this is not RLDS.")
        self._features, self._step = features, steps.feature
        for key in ("observation", "action", "reward"):
            if key not in self._step.keys():  # noqa: SIM118
                raise DataError(f"{FEATURES} lacks {key!r} among the fields of a step.")
        parsers = _library(".core.example_parser")
        self._parser = parsers.ExampleParserNp(features.get_serialized_info())

    def parse(self, record: bytes) -> dict[str, Any]:
        """The record's fields, with images still encoded."""
        parsed: dict[str, Any] = self._parser.parse_example(record)
        return parsed

    def steps(self, parsed: dict[str, Any]) -> dict[str, Any]:
        """Each field of a step, with as many rows as the others."""
        rows = None
        for path, column in flatten(parsed["steps"]).items():
            if column is None:
                raise DataError(f"{path_name(path)!r} is missing.")
            rows = rows or (path_name(path), len(column))
            if len(column) != rows[1]:
                raise DataError(
                    f"{path_name(path)!r} has {counted(len(column), 'row')}, "
                    f"but {rows[0]!r} has {rows[1]:,}."
                )
        if rows and rows[1] < 2:
            raise DataError(f"the episode has {counted(rows[1], 'row')}, and one step takes two.")
        steps: dict[str, Any] = self._column(self._step, parsed["steps"], ())
        return steps

    def episode_fields(self, parsed: dict[str, Any]) -> dict[str, Any]:
        return {k: self._value(self._features[k], x) for k, x in parsed.items() if k != "steps"}

    def _column(self, feature: Any, rows: Any, path: Path) -> Nest:
        if isinstance(feature, self._kinds.FeaturesDict):
            return {k: self._column(feature[k], x, (*path, k)) for k, x in rows.items()}
        with wrap_errors(repr(path_name(path))):
            if isinstance(rows, dict):  # A tensor that is stored with its shape.
                parts = zip(*rows.values(), strict=True)
                rows = [dict(zip(rows, part, strict=True)) for part in parts]
            elif rows.dtype.kind in "biuf" and isinstance(feature, self._kinds.Tensor):
                return rows
            return as_array(np.stack([self._array(feature, row) for row in rows]), path_name(path))

    def _value(self, feature: Any, stored: Any) -> Any:
        if isinstance(feature, self._kinds.FeaturesDict):
            return {key: self._value(feature[key], item) for key, item in stored.items()}
        if isinstance(feature, self._kinds.Sequence):
            return self._column(feature.feature, stored, ()) if len(stored) else []
        if stored is None:
            return None
        array = self._array(feature, stored)
        return as_array(array, "an episode field")[()]

    def _array(self, feature: Any, stored: Any) -> Any:
        if isinstance(feature, self._kinds.Image) and feature.np_dtype == np.uint16:
            # The library asks for OpenCV here, though Pillow reads 16-bit depth exactly.
            image = require("PIL.Image", "rlds", "Reading RLDS").open(io.BytesIO(stored))
            if image.mode.startswith("I"):
                return np.asarray(image, np.uint16)[..., None]
        value = feature.decode_example_np(stored)
        return np.asarray(value, object if isinstance(value, bytes | str) else None)
