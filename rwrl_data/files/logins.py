"""Keeping the `user:password@` of a URL out of what is stored."""

import re

from rwrl_data.files.locations import Location

_LOGIN = re.compile(r"(?<=://)[^/\s]*@")


def without_login(text: str) -> str:
    return _LOGIN.sub("", text)


def beside(url: Location, path: str) -> Location:
    """A path from `without_login`, with the file system and the login of `url`."""
    login = _LOGIN.search(url.path)
    return Location(url.filesystem, path.replace("://", f"://{login[0]}", 1) if login else path)
