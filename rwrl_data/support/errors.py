"""The library's own error, and the words that place it."""

import contextlib
import difflib
import importlib
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any


class DataError(ValueError):
    """Something is wrong with a file's content. The message names the place and the cause.

    Example:
        >>> import pathlib
        >>> _ = pathlib.Path("cut.npz").write_bytes(b"PK")
        >>> try:
        ...     rd.load("cut.npz")
        ... except rd.DataError as error:
        ...     "cut.npz" in str(error)
        True
    """

    records_lost: int | None = 1  # If reading goes on; None where that is unknown.
    _is_of_system = False  # The disk or the network failed, and the content may be sound.

    def __str__(self) -> str:
        return printable(super().__str__())


class DataWarning(UserWarning):
    """Reading or writing lost or guessed something. The message says what, and what settles it.

    To make each an error: `warnings.simplefilter("error", rd.DataWarning)`.

    Example:
        >>> import warnings
        >>> episode = rd.Episode([0.0, 1.0], [0], [1], discount=[0.5])
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always", rd.DataWarning)
        ...     rd.save([episode], "flat.hdf5")
        >>> "discounts of 1 episode are left out" in str(caught[0].message)
        True
    """


def printable(text: str) -> str:
    """With escapes for control characters, so that a file's key can't steer a terminal."""
    if text.isprintable():
        return text
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """A warning that points to the user's own line."""
    package, frame, level = os.path.dirname(os.path.dirname(__file__)), inspect.currentframe(), 1
    # "<string>" is where a dataclass's own __init__ is.
    while (
        frame
        and frame.f_back
        and frame.f_code.co_filename.startswith((package + os.sep, "<string>"))
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), category, stacklevel=level)


def record_place(path: str, number: int) -> str:
    """Names a record of a file. Records count from 0."""
    return f"{path}, record {number}"


@contextlib.contextmanager
def in_record(path: str, number: int) -> Iterator[None]:
    """Puts the file and the record before any `DataError` of the block."""
    try:
        yield
    except DataError as error:
        raise type(error)(f"{record_place(path, number)}: {error}") from None


def unknown_name(kind: str, name: object, valid: Iterable[object]) -> ValueError:
    """The error for a name that is none of `valid`."""
    names = [printable(str(choice)) for choice in valid]
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close and close[0] != name else ""
    return ValueError(f"Unknown {kind} {name!r}.{hint} Valid: {', '.join(names) or 'none'}.")


def counted(number: int, noun: str) -> str:
    """'1 row', '1,001 rows'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def require(module: str, extra: str, purpose: str) -> Any:
    """The module, or an `ImportError` that names the extra which brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {error.name or module} ({error}). In rwrl_data's folder, run "
            f'`pip install ".[{extra}]"`.'
        ) from error
