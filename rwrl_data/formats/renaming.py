"""The option `rename=`, and the wording of advice that tells a user which option to pass."""

import re
import shlex
from collections.abc import Collection, Mapping

from rwrl_data.formats.request import Request
from rwrl_data.support.errors import unknown_name


def renamed(key: str, rename: Mapping[str, str] | None) -> str:
    """The key's new name. Renaming a group renames every key below it."""
    if not rename:
        return key
    old = max((x for x in rename if f"{key}/".startswith(f"{x}/")), key=len, default=None)
    return key if old is None else rename[old] + key[len(old) :]


def rename_keys(keys: Collection[str], rename: Mapping[str, str] | None) -> dict[str, str]:
    """Maps each new name to its stored key. Refuses unknown keys and colliding names."""
    for old in rename or ():
        if not any(f"{key}/".startswith(f"{old}/") for key in keys):
            raise unknown_name("key in rename", old, list(keys)[:20])
    found: dict[str, str] = {}
    for key in keys:
        if (other := found.setdefault(renamed(key, rename), key)) != key:
            raise ValueError(f"rename gives {other!r} and {key!r} the same name.")
    return found


def is_named(request: Request, key: str) -> bool:
    """Whether `rename=` says what the array is, so that no warning about its meaning is due."""
    return key in (request.options.rename or ())


def rename_advice(request: Request, key: str, new: str) -> str:
    """The user's `rename=` extended by `key` to `new`, for Python and for the command line."""
    rename = dict(request.options.rename or {})
    stored = next((old for old, name in rename.items() if name == key), key)
    rename[stored] = new
    flags = " ".join(f"--rename {shlex.quote(f'{old}={name}')}" for old, name in rename.items())
    return f"rename={rename!r} ({flags})"


def format_advice(name: str) -> str:
    return f"format={name!r} (--format {name}; for convert, --from {name})"


def squeezed(name: str) -> str:
    """In lower case and without punctuation, which is how names are compared."""
    return re.sub(r"[\W_]", "", name.lower())
