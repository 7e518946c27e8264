"""Turning whatever is wrong with a file's content into a `DataError` that names the file."""

import contextlib
from collections.abc import Iterator
from typing import Any

from rwrl_data.files.locations import ChangedError, Location
from rwrl_data.support import limits
from rwrl_data.support.errors import DataError
from rwrl_data.support.json_values import parse_json

_LFS = b"version https://git-lfs"
_OPENINGS = {
    _LFS: "a Git LFS pointer. Run `git lfs pull` to fetch the data",
    b"PAR1": "a Parquet file, which is read only within a LeRobot or Minari dataset's folder",
    b"ARROW1": "an Arrow file, which is read only within a Minari dataset's folder",
    b"\x89HDF": "an HDF5 file. Give it a name that ends in .hdf5",
    b"\x93NUMPY": "a single NumPy array. Put all arrays into a dict, and pass that",
    **{
        bytes([0x80, protocol]): "a pickle, which is never loaded, since it can run any code"
        for protocol in range(2, 6)
    },
}


@contextlib.contextmanager
def wrap_errors(place: object, *passed_on: type[Exception]) -> Iterator[None]:
    """Libraries meet bad content with errors of every type. Here they become `DataError`s."""
    try:
        yield
    except (ImportError, MemoryError, PermissionError, ConnectionError, Warning):
        raise
    except (ChangedError, limits.LimitError):
        raise
    except passed_on:
        raise
    except KeyError as error:
        raise DataError(f"{place}: a key is missing: {error}") from error
    except Exception as error:
        raise DataError(f"{place}: {str(error) or type(error).__name__}") from error


def read_object(file: Location) -> dict[str, Any]:
    """A file that holds one JSON object."""
    limits.RECORD_BYTES.check(file.size(), str(file))
    with file.open() as stream:
        text = stream.read()
    refuse_lfs_pointer(file, text)
    try:
        content = parse_json(text, str(file))
    except limits.LimitError:
        raise
    except ValueError as error:
        raise DataError(f"{file} is cut short or is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise DataError(f"{file} holds a {type(content).__name__}, not a JSON object.")
    return content


def kind_of_file(file: Location) -> str | None:
    """What the file's first bytes show it to be, with advice. None if they show nothing."""
    with file.open() as stream:
        opening = stream.read(64)
    return next((words for start, words in _OPENINGS.items() if opening.startswith(start)), None)


def refuse_lfs_pointer(file: object, opening: bytes) -> None:
    if opening.startswith(_LFS):
        raise DataError(f"{file} is {_OPENINGS[_LFS]}.")
