"""Users' values as strict JSON and back. What JSON lacks is tagged, never pickled."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rwrl_data.support import limits
from rwrl_data.support.arrays import TEXT, as_array


def to_json(value: Any, name: str) -> Any:
    """`value` in JSON's types. `name` says where it is, for errors."""
    if isinstance(value, np.ndarray | np.number | np.bool_):
        array = as_array(value, name)
        values = to_json(array.ravel().tolist(), name)
        return {"$array": [array.dtype.name, list(array.shape), values]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, list):
        return [to_json(item, name) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": to_json(list(value), name)}
    if isinstance(value, Mapping):
        items = {key: to_json(item, f"{name}[{key!r}]") for key, item in value.items()}
        if all(isinstance(key, str) and not key.startswith("$") for key in items):
            return items
        return {"$dict": [[to_json(key, name), item] for key, item in items.items()]}
    raise TypeError(
        f"{name} is a {type(value).__name__}, which can't be saved. "
        "Use numbers, text, arrays, lists and dicts."
    )


def from_json(value: Any) -> Any:
    """The inverse of `to_json`. A NumPy scalar comes back as one."""
    match value:
        case {"$array": [str(dtype), list(shape), list(values)]}:
            kinds = str if parse_dtype(dtype) == TEXT else int | float
            items = from_json(values)
            if not all(isinstance(item, kinds) for item in items):
                raise ValueError(f"an array of {dtype} holds values of another kind")
            return np.array(items, dtype).reshape(shape)[()]
        case {"$float": str(text)}:
            return float(text)
        case {"$bytes": str(text)}:
            return bytes.fromhex(text)
        case {"$tuple": list(items)}:
            return tuple(from_json(items))
        case {"$dict": list(pairs)}:
            return {from_json(key): from_json(item) for key, item in pairs}
        case dict():
            return {key: from_json(item) for key, item in value.items()}
        case list():
            return [from_json(item) for item in value]
    return value


def parse_json(content: bytes, name: str) -> Any:
    """`json.loads`, within the limit on nesting."""
    try:
        document = json.loads(content)
    except RecursionError:
        raise limits.DEPTH.error(name) from None
    level = [document]
    for _ in range(limits.DEPTH.value + 1):
        nested = [x.values() if type(x) is dict else x for x in level if type(x) in (dict, list)]
        if not nested:
            return document
        level = [item for items in nested for item in items]
    raise limits.DEPTH.error(name)


def merge_metadata(mappings: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The items of all mappings, less those on which two differ."""
    items: dict[str, Any] = {}
    disputed = set()
    for mapping in mappings:
        for key, value in mapping.items():
            first = items.setdefault(key, value)
            if first is not value and to_json(first, key) != to_json(value, key):
                disputed.add(key)
    return {key: value for key, value in items.items() if key not in disputed}


_DTYPES = {np.dtype(code).name: np.dtype(code) for code in "?bhiqBHIQefd"} | {TEXT.name: TEXT}


def parse_dtype(name: str) -> np.dtype[Any]:
    """The dtype of that `name`, if a leaf may have it."""
    if name not in _DTYPES:
        raise ValueError(f"{name!r} is not one of the dtypes {', '.join(_DTYPES)}")
    return np.dtype(name)
