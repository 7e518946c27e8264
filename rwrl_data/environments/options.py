"""Reading a user's spec dict without changing it."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rwrl_data.support.arguments import real_number, whole_number
from rwrl_data.support.errors import unknown_name, warn


class Options:
    """A dict whose keys are among `keys`. Errors name the dict and the key."""

    def __init__(self, name: str, given: Mapping[str, Any] | None, keys: Collection[str]) -> None:
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"{name} must be a dict with some of {', '.join(keys)}, not {given!r}.")
        self.name, self._given = name, given or {}
        for key in self._given:
            if key not in keys:
                raise unknown_name(f"key of {name}", key, keys)

    @classmethod
    def if_enabled(cls, name: str, given: Any, *keys: str) -> "Options":
        """The options if their `enable` is true, and otherwise none."""
        options = cls(name, given, ("enable", *keys))
        return options if options.switch("enable") else cls(name, None, ())

    def __bool__(self) -> bool:
        return bool(self._given)

    def get(self, key: str, default: Any = None) -> Any:
        value = self._given.get(key)
        return default if value is None else value

    def switch(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, int | np.bool_) or value not in (0, 1):
            raise TypeError(f"{self.place(key)} must be True or False, not {value!r}.")
        return bool(value)

    def count(self, key: str, default: int = 0, minimum: int = 0) -> int:
        return whole_number(self.place(key), self.get(key, default), minimum)

    def number(self, key: str, default: float = 0, high: float = math.inf) -> float:
        value = real_number(self.place(key), self.get(key, default), 0, high)
        if math.isinf(value):
            raise ValueError(f"{self.place(key)} must be finite and at least 0.")
        return value

    def choice(self, key: str, valid: Collection[str]) -> str:
        """One of `valid`, by default the first."""
        value = self.get(key, next(iter(valid)))
        if not isinstance(value, str) or value not in valid:
            raise unknown_name(self.place(key), value, valid)
        return value

    def place(self, key: str) -> str:
        return f"{self.name}[{key!r}]"


def warn_of_specs_without_enable(specs: Mapping[str, Any]) -> None:
    """A spec without `enable` does nothing, as in the suite, so a sweep over it would be flat."""
    named = {name: spec for name, spec in specs.items() if name != "noise_spec"}
    named |= {f"noise_spec[{name!r}]": x for name, x in (specs.get("noise_spec") or {}).items()}
    for name, spec in named.items():
        if isinstance(spec, Mapping) and spec and spec.get("enable") is None:
            warn(
                f"{name} does nothing, since it has no 'enable'. Add 'enable': True; or False, "
                "which leaves it off without this warning."
            )
