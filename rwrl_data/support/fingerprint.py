"""A short name for the content of arrays."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.support.arrays import TEXT, Array


class Pieces(NamedTuple):
    """An array that is too large to make whole, as runs of its rows."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    pieces: Iterable[Array]


def fingerprint(description: object, arrays: Iterable[Array | Pieces]) -> str:
    """A digest of `repr(description)` and of every value of the arrays."""
    digest = hashlib.sha256(repr(description).encode())
    for array in arrays:
        digest.update(repr((array.dtype.str, array.shape)).encode())
        pieces = array.pieces if isinstance(array, Pieces) else [array]
        if array.dtype == TEXT:
            # The digest of one list of all rows, without holding that list.
            listed = (ascii(piece.tolist())[1:-1] for piece in pieces if len(piece))
            digest.update(b"[")
            for number, rows in enumerate(listed):
                digest.update(f"{', ' * (number > 0)}{rows}".encode())
            digest.update(b"]")
            continue
        for piece in pieces:
            digest.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]
