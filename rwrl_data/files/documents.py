"""The JSON documents that we write, each of which opens with a format name and a version."""

import contextlib
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from rwrl_data.files.atomic import atomic_file
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.errors import DataError
from rwrl_data.support.json_values import parse_json


@contextlib.contextmanager
def versioned_document(
    content: bytes, name: str, format_name: str, newest: int, remedy: str, *other_names: str
) -> Iterator[Any]:
    """The parsed content. Whatever it makes fail in the block becomes a `DataError`."""
    try:
        document = parse_json(content, name)
        if isinstance(document, dict) and document.get("format") in other_names:
            format_name = document["format"]
        _check_version(document, format_name, newest, name)
        yield document
    except DataError:
        raise
    except (KeyError, ValueError, TypeError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise DataError(f"{name} is damaged: {cause}. {remedy}") from None


def save_document(
    path: str | os.PathLike[str], format_name: str, version: int, **items: Any
) -> None:
    """Writes one JSON file, whole or not at all."""
    with atomic_file(path) as file:
        file.write(
            json.dumps({"format": format_name, "version": version, **items}).encode() + b"\n"
        )


def saved_document(
    path: str | os.PathLike[str], format_name: str, newest: int, *other_names: str
) -> contextlib.AbstractContextManager[Any]:
    """`versioned_document` for the file of something that was fitted to data."""
    content = pathlib.Path(path).expanduser().read_bytes()
    return versioned_document(
        content, str(path), format_name, newest, "Fit and save it again.", *other_names
    )


def _check_version(document: Any, format_name: str, newest: int, name: str) -> None:
    """Refuses another kind of document, and one that a later release wrote."""
    found = document.get("format") if isinstance(document, dict) else None
    if found != format_name:
        raise DataError(f"{name} is not of the format {format_name!r}: it names {found!r}.")
    if whole_number("version", document["version"]) > newest:
        raise DataError(
            f"{name} has version {document['version']} of the format {format_name!r}, and this "
            f"release reads up to version {newest}. Upgrade rwrl_data."
        )
