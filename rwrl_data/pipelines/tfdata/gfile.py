"""Paths as TensorFlow reads them, so that opening sees the files that the graph will."""

import os
import posixpath
from typing import Any

import fsspec
import tensorflow as tf

from rwrl_data.files.locations import Location, PathLike


def tensorflow_location(path: PathLike) -> Location:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a path, a Dataset or Episodes, not a {type(path).__name__}.")
    text = os.fspath(path)
    if "://" not in text or text.startswith("file://"):
        return Location.of(text)
    try:
        tf.io.gfile.exists(text)
    except tf.errors.UnimplementedError:
        raise ValueError(
            f"TensorFlow has no file system for {text}. Copy the shards to a local folder, "
            "or pass rd.open_dataset(path) or rd.load(path) in the path's place."
        ) from None
    return Location(_GFileSystem(), text.rstrip("/"))


def is_read_by_tensorflow(file: Location) -> bool:
    return file.is_local or isinstance(file.filesystem, _GFileSystem)


class _GFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Reading through `tf.io.gfile`. Its paths keep their scheme."""

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.rstrip("/")

    def unstrip_protocol(self, name: str) -> str:
        return name

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if "://" not in path or not tf.io.gfile.exists(path):
            raise FileNotFoundError(path)
        if tf.io.gfile.isdir(path):
            return {"name": path, "type": "directory", "size": 0}
        status = tf.io.gfile.stat(path)
        return {"name": path, "type": "file", "size": status.length, "mtime": status.mtime_nsec}

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        paths = [posixpath.join(path, name.strip("/")) for name in tf.io.gfile.listdir(path)]
        return [self.info(child) for child in paths] if detail else paths

    def cat_file(self, path: str, start: int = 0, end: int | None = None, **_: Any) -> bytes:
        with tf.io.gfile.GFile(path, "rb") as file:
            file.seek(start)
            return bytes(file.read(-1 if end is None else end - start))

    def _open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        return fsspec.spec.AbstractBufferedFile(self, path, mode, block_size=2**18)
