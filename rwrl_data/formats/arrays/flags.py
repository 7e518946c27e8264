"""Reading arrays that hold a 0 or a 1 for each row."""

from collections.abc import Callable, Iterator

import numpy as np

from rwrl_data.files.container import StoredArray
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError

_ROWS_AT_ONCE = 2**18


def scan(array: StoredArray) -> Iterator[tuple[int, Array]]:
    """An array of one number a row, in pieces, each with its first row."""
    for start in range(0, array.shape[0], _ROWS_AT_ONCE):
        yield start, array[start : min(start + _ROWS_AT_ONCE, array.shape[0])].reshape(-1)


def first_values(array: StoredArray) -> Array | None:
    """Enough of them to tell what kind they are. None unless the array has one number a row."""
    is_plain = array.shape and array.shape[1:] in ((), (1,)) and array.dtype.kind in "biuf"
    return next((values for _, values in scan(array)), None) if is_plain else None


def flagged_rows(
    array: StoredArray, key: str, place: str, fault: Callable[[DataError], None], value: bool = True
) -> Array:
    """The rows whose flag has this value. Any other number is a fault, and then counts as set."""
    found = [np.zeros(0, np.int64)]
    for start, values in scan(array):
        is_set = values != 0
        set_rows = np.flatnonzero(is_set)
        for row in set_rows[values[set_rows] != 1].tolist():
            error = DataError(f"{place}, row {start + row}: {key!r} is {values[row]}, not 0 or 1.")
            error.records_lost = 0
            fault(error)
        found.append(start + (set_rows if value else np.flatnonzero(~is_set)))
    return np.concatenate(found)
