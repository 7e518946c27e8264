"""The format name and version that open each JSON document we write."""

import contextlib
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from rwrl_data.core.arguments import whole_number
from rwrl_data.core.errors import DataError


def check_version(document: Any, format_name: str, newest: int, name: str) -> None:
    """Refuses another kind of document, and one that a later release wrote."""
    found = document.get("format") if isinstance(document, dict) else None
    if found != format_name:
        raise DataError(f"{name} is not of the format {format_name!r}: it names {found!r}.")
    if whole_number("version", document["version"]) > newest:
        raise DataError(
            f"{name} has version {document['version']} of the format {format_name!r}, and this "
            f"release reads up to version {newest}. Upgrade rwrl_data."
        )


@contextlib.contextmanager
def saved_document(path: str | os.PathLike[str], format_name: str, newest: int) -> Iterator[Any]:
    """A JSON file's content. Whatever it makes fail in the block becomes a `DataError`."""
    content = pathlib.Path(path).expanduser().read_bytes()
    try:
        document = json.loads(content)
        check_version(document, format_name, newest, str(path))
        yield document
    except DataError:
        raise
    except (KeyError, ValueError, TypeError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise DataError(f"{path} is damaged: {cause}. Fit and save it again.") from None
