"""A cache's texts. Other tables have their numbers, and each is decoded when it is first used."""

import functools
import json
import struct
from typing import Any

import numpy as np

from rwrl_data.store.tables import Tables, TableWriter
from rwrl_data.support.arrays import TEXT, Array, read_only

TEXTS, _BYTES = "texts", "text_bytes"
TEXT_NUMBER = np.dtype([(TEXTS, "<i8")])
TEXT_SCHEMA = {TEXTS: np.dtype([(_BYTES, "<i8"), ("size", "<i8")]), _BYTES: np.dtype(np.uint8)}

_REMEMBERED_BYTES = 2**24  # Of recent texts, whose repeats are stored only once.


class TextWriter:
    def __init__(self, tables: TableWriter) -> None:
        self._tables, self._remembered_bytes = tables, 0
        self._numbers: dict[str, int] = {}

    def number_of(self, text: str) -> int:
        if (number := self._numbers.get(text)) is None:
            if self._remembered_bytes > _REMEMBERED_BYTES:
                self._numbers, self._remembered_bytes = {}, 0
            content = text.encode("utf-8", "surrogatepass")
            span = struct.pack("<qq", self._tables.append(_BYTES, content), len(content))
            number = self._numbers[text] = self._tables.append(TEXTS, span)
            self._remembered_bytes += len(content) + 200  # With Python's own objects.
        return number

    def number_of_json(self, value: Any) -> int:
        return self.number_of(json.dumps(value))


class Texts:
    def __init__(self, tables: Tables) -> None:
        self._tables, self._spans = tables, tables.mapped(TEXTS)

    def json_at(self, number: int) -> Any:
        return json.loads(self._text_at(number))

    def read(self, numbers: Array) -> Array:
        """The strings with these numbers, in their shape."""
        distinct, inverse = np.unique(numbers, return_inverse=True)
        texts = np.array([self._text_at(number) for number in distinct.tolist()], TEXT)
        return texts.take(inverse).reshape(numbers.shape)

    def remembered(self, numbers: Array) -> Array:
        """`read`, which is quick for the texts that it has given before."""
        texts, is_known = self._memory
        if not (known := is_known.take(numbers)).all():
            new = np.unique(numbers[~known])
            texts[new] = self.read(new)
            is_known[new] = True  # Last, since other threads read meanwhile.
        return texts.take(numbers)

    @functools.cached_property
    def _memory(self) -> tuple[Array, Array]:
        return np.empty(len(self._spans), TEXT), np.zeros(len(self._spans), bool)

    def _text_at(self, number: int) -> str:
        content = self._tables.read(_BYTES, *self._spans.item(number))
        return content.tobytes().decode("utf-8", "surrogatepass")


class TextRows:
    """Stands in for an array of strings. Indexing and `take` give real arrays."""

    dtype = TEXT

    def __init__(self, numbers: Array, texts: Texts) -> None:
        self.numbers, self.texts = numbers, texts
        self.shape, self.size = numbers.shape, numbers.size

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, key: Any) -> Any:
        found = self.texts.remembered(np.asarray(self.numbers[key]))
        return found if isinstance(found, str) else read_only(found)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self.texts.remembered(self.numbers)

    def ravel(self) -> Array:
        return np.ravel(np.asarray(self))

    def take(self, rows: Array, axis: int, out: Array | None = None, mode: Any = "raise") -> Array:
        found = self.texts.remembered(self.numbers.take(rows, axis, mode=mode))
        if out is not None:
            out[...] = found
        return found
