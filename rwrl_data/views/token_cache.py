"""Encoded tokens on disk: a digest of the key and the tokens, then the tokens' bytes."""

from pathlib import Path

from rwrl_data.core.arrays import Array
from rwrl_data.core.atomic import atomic_file
from rwrl_data.core.fingerprint import fingerprint


def read_cached(folder: Path, key: str, out: Array) -> bool:
    """Fills `out` from the key's file. False if that is absent, damaged or another key's."""
    try:
        with _path(folder, key).open("rb") as file:
            digest = file.readline(100)
            whole = file.readinto(out.reshape(-1).data) == out.nbytes and not file.read(1)
    except FileNotFoundError:
        return False
    return whole and digest == _digest(key, out)


def write_cached(folder: Path, key: str, tokens: Array) -> None:
    with atomic_file(_path(folder, key)) as file:
        file.write(_digest(key, tokens))
        file.write(tokens.reshape(-1).data)


def _path(folder: Path, key: str) -> Path:
    return folder / f"{key}.tokens"


def _digest(key: str, tokens: Array) -> bytes:
    return f"{fingerprint(key, [tokens])}\n".encode()
