"""A short name for the content of arrays."""

import hashlib
from collections.abc import Iterable

import numpy as np

from rwrl_data.core.arrays import TEXT, Array


def fingerprint(description: object, arrays: Iterable[Array]) -> str:
    """A digest of `repr(description)` and of every value of the arrays."""
    digest = hashlib.sha256(repr(description).encode())
    for array in arrays:
        digest.update(repr((array.dtype.str, array.shape)).encode())
        if array.dtype == TEXT:
            digest.update(ascii(array.tolist()).encode())
        else:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]
