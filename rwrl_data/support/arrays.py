"""What counts as a leaf's array."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

TEXT = np.dtype(object)
ALIGNMENT = 64  # A cache line, and what TensorFlow asks of memory that it shares.


def as_array(value: Any, name: str) -> Array:
    """Returns booleans, numbers or text as an array. Text is an object array of str.

    PyTorch tensors and JAX arrays count, wherever they are. Floats that NumPy lacks, such as
    bfloat16, become float32.
    """
    try:
        array = _numpy(value)
    except ValueError as error:
        raise ValueError(f"{name!r} is not a rectangular array: {error}") from None
    if array.dtype.kind in "biuf" and array.dtype.itemsize <= 8:
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind in "OSUT":
        # NumPy's fixed-width text drops trailing NULs, so the items come from `value` itself.
        items = np.asarray(value, TEXT).ravel().tolist()
        if set(map(type, items)) == {str}:  # The usual case, without a loop in Python.
            return np.array(items, TEXT).reshape(array.shape)
        if array.dtype != TEXT and not all(isinstance(item, str | bytes) for item in items):
            items = array.ravel().tolist()
        if all(isinstance(item, str | bytes) for item in items):
            return text_array(items).reshape(array.shape)
    raise TypeError(f"{name!r} must hold booleans, real numbers or text, not {array.dtype} values.")


def _numpy(value: Any) -> Array:
    # A tensor can exist only once PyTorch is loaded.
    if type(value) is not np.ndarray and (torch := sys.modules.get("torch")):
        value = _without_tensors(value, torch)
    array = np.asarray(value)
    if array.dtype.isbuiltin == 2 and array.dtype.type.__module__ == "ml_dtypes":  # JAX's types.
        if "float" in array.dtype.name:
            return array.astype(np.float32)
        if "int" in array.dtype.name:
            return array.astype(np.int8)
    return array


def _without_tensors(value: Any, torch: Any) -> Any:
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().resolve_conj().resolve_neg()
        if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
            tensor = tensor.float()
        return tensor.numpy()
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float, bool, str}:
        return [_without_tensors(item, torch) for item in value]
    return value


def text_array(items: list[Any]) -> Array:
    """Strings or their UTF-8 as a vector of str. Other bytes survive as surrogates."""
    return np.array(
        [i.decode("utf-8", "surrogateescape") if isinstance(i, bytes) else str(i) for i in items],
        dtype=TEXT,
    )


def text_bytes(array: Array) -> list[bytes]:
    """The inverse of `text_array`."""
    return [item.encode("utf-8", "surrogateescape") for item in array.ravel()]


def blank(dtype: np.dtype[Any]) -> str | int:
    """What fills a place that holds no data."""
    return "" if dtype == TEXT else 0


def read_only(array: Array) -> Array:
    """A view of `array` that can't be written through."""
    view = array.view()
    view.flags.writeable = False
    return view


def checked_indices(key: Any, size: int, noun: str) -> Array:
    """Integers (negative ones too), a slice or a mask, as indices within [0, size)."""
    if isinstance(key, slice):
        return np.arange(*key.indices(size))
    indices = _numpy(key)
    if indices.dtype == bool:
        if indices.shape != (size,):
            raise IndexError(f"A mask of {size:,} {noun} can't have the shape {indices.shape}.")
        return np.flatnonzero(indices)
    if indices.size == 0:
        return indices.astype(np.int64)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"Pick {noun} with integers, a slice or a mask, not {key!r}.")
    low, high = int(indices.min()), int(indices.max())
    if low < -size or high >= size:
        raise IndexError(f"Index {high if high >= size else low} is outside {size:,} {noun}.")
    indices = indices.astype(np.int64, copy=False)
    return indices % size if low < 0 else indices


def offsets(counts: Array) -> Array:
    """Where each of consecutive runs starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def ranges(starts: Array, counts: Array) -> Array:
    """`arange(start, start + count)` for each pair, joined."""
    bounds = offsets(counts)
    return np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], counts)


def rows_differ(first: Array, second: Array) -> Array:
    """A mask of the rows in which two arrays of one shape differ."""
    differs = first != second
    if not np.count_nonzero(differs):
        return np.zeros(len(first), bool)
    # Few values differ, so they are found at once, rather than by a reduction along each row.
    where = np.unravel_index(np.flatnonzero(differs), differs.shape)
    changed = where[0]
    if first.dtype.kind == "f":  # A dropped sensor's NaN is no break in the episode.
        changed = changed[~(np.isnan(first[where]) & np.isnan(second[where]))]
    rows = np.zeros(len(first), bool)
    rows[changed] = True
    return rows


def cast(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], name: str) -> Array:
    """`value` as an array of this shape and dtype, perhaps without a copy.

    Floats are rounded to a float dtype. Any other loss, such as a fraction or an overflow, is a
    `ValueError` that names the leaf.
    """
    array = (
        value
        if type(value) is np.ndarray and value.dtype == dtype != TEXT
        else as_array(value, name)
    )
    if array.shape != shape:
        raise ValueError(f"{name!r} must have the shape {list(shape)}, not {list(array.shape)}.")
    if array.dtype == dtype:
        return array
    if TEXT in (dtype, array.dtype):
        wanted, found = ("text", array.dtype) if dtype == TEXT else (dtype, "text")
        raise ValueError(f"{name!r} holds {wanted}, not {found}.")
    with np.errstate(all="ignore"):
        fitted: Array = array.astype(dtype)
    if dtype.kind == "f":
        lost = np.isinf(fitted)
        if not np.count_nonzero(lost):
            return fitted
        lost = lost & np.isfinite(array)
    else:  # The signs are compared too, since a wrap-around may survive a round trip.
        lost = (fitted.astype(array.dtype) != array) | ((fitted < 0) != (array < 0))
    if lost.any():
        raise ValueError(
            f"{name!r} holds {dtype}, which can't take the value {array[lost].flat[0]}."
        )
    return fitted
