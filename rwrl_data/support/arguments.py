"""Checks of the arguments that many functions share."""

import math
import numbers
import re
import secrets
from typing import Any

import numpy as np

from rwrl_data.support.ranks import automatic_share

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS |= {"KI": 2**10, "MI": 2**20, "GI": 2**30, "TI": 2**40}


def settle(options: object, **checked: Any) -> None:
    """Gives a frozen dataclass its checked values, from its `__post_init__`."""
    vars(options).update(checked)


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """Returns `value` as an int of at least `minimum`."""
    if type(value) is int and value >= minimum:
        return value
    if isinstance(value, float | np.floating) and float(value).is_integer():  # Such as 1e6.
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def flag(name: str, value: object) -> bool:
    """Returns `value` as a bool. Any text would count as true, even "no"."""
    if isinstance(value, str | bytes):
        raise TypeError(f"{name} must be True or False, not the text {value!r}.")
    return bool(value)


def optional_whole_number(name: str, value: object, minimum: int = 1) -> int | None:
    return None if value is None else whole_number(name, value, minimum)


def batch_shape(size: object) -> tuple[int, ...]:
    """A `batch_size` as a shape: (b,) for a number, and (a, b) for a batches of b."""
    if not isinstance(size, tuple | list):
        return (whole_number("batch_size", size),)
    if len(size) not in (1, 2):
        raise ValueError(f"batch_size must be a number, or a pair such as (20, 256), not {size!r}.")
    return tuple(whole_number("batch_size", length) for length in size)


def real_number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    """Returns `value` as a float within [low, high]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be within [{low:g}, {high:g}], not {value}.")
    return float(value)


def fraction(name: str, value: object) -> float:
    """Returns `value` as a float within [0, 1]."""
    return real_number(name, value, 0.0, 1.0)


def seed_or_drawn(seed: int | None) -> int:
    """Returns the seed, or a fresh one for None."""
    return secrets.randbits(32) if seed is None else whole_number("seed", seed, minimum=0)


def reader_share(shard: Any) -> tuple[int, int]:
    """(reader, number of readers), also from "auto" or a `tf.distribute.InputContext`."""
    if isinstance(shard, str) and shard == "auto":
        return automatic_share()
    if hasattr(shard, "input_pipeline_id"):
        shard = shard.input_pipeline_id, shard.num_input_pipelines
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(
            f"shard must be a pair (reader, number of readers) or 'auto', not {shard!r}."
        )
    reader = whole_number("shard's reader", shard[0], minimum=0)
    readers = whole_number("shard's number of readers", shard[1])
    if reader >= readers:
        raise ValueError(f"shard={tuple(shard)}: {readers} readers count from 0 to {readers - 1}.")
    return reader, readers


def parse_bytes(memory: str | int) -> int:
    """'1GB', '1.5 GiB' or a number of bytes."""
    if not isinstance(memory, str):
        return whole_number("memory", int(memory) if isinstance(memory, float) else memory)
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([KMGT]I?|)B?\s*", memory.upper())
    if not match:
        raise ValueError(
            f"memory must be like '1GB', '512 MiB' or a number of bytes, not {memory!r}."
        )
    return int(float(match[1]) * _UNITS[match[2]])
