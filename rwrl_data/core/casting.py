"""Fitting a caller's value to a leaf that is already laid out."""

from typing import Any

import numpy as np

from rwrl_data.core.arrays import TEXT, Array, as_array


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
        lost = lost & np.isfinite(array) if lost.any() else lost
    else:  # The signs are compared too, since a wrap-around may survive a round trip.
        lost = (fitted.astype(array.dtype) != array) | ((fitted < 0) != (array < 0))
    if lost.any():
        raise ValueError(
            f"{name!r} holds {dtype}, which can't take the value {array[lost].flat[0]}."
        )
    return fitted
