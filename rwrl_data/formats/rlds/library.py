"""TensorFlow Datasets, for the rarer features. It gets no path, and imports nothing for a file."""

import json
from collections.abc import Iterator
from typing import Any

from rwrl_data.support.errors import DataError, require


def feature_classes() -> Any:
    return require("tensorflow_datasets", "rlds", "Reading this kind of RLDS feature").features


def connector_of(feature: dict[str, Any]) -> Any:
    """The TensorFlow Datasets feature that a part of features.json describes."""
    base = feature_classes().FeatureConnector
    loaded = set(_names_of_subclasses(base))
    for name in _class_names(feature):
        if name not in loaded:  # The library would import its module.
            raise DataError(f"{name!r} is a custom feature, and its code is not imported.")
    return base.from_json(feature)


def _names_of_subclasses(feature_class: Any) -> Iterator[str]:
    """Every name under which features.json may list a class that is loaded already."""
    for known in feature_class.__subclasses__():
        yield f"{known.__module__}.{known.__name__}"
        yield from vars(known).get("ALIASES", ())
        yield from _names_of_subclasses(known)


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
