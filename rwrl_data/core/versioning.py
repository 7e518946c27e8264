"""The format name and version that open each JSON document we write."""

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
