"""Applying a normalizer's figures: finding the observations and actions in whatever it is given."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.episodes import CHANGED_OBSERVATIONS, CHANGED_REWARDS, Episodes
from rwrl_data.store import kernel
from rwrl_data.store.backend import Tensor
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array, as_array
from rwrl_data.support.errors import unknown_name, warn
from rwrl_data.support.nests import Nest, Path, check_paths
from rwrl_data.transforms.tensors import framework_of
from rwrl_data.transforms.transform import RUNNING_SPEC, SampleSpec

FIELDS = ("observation", "action")
# What a batch or a table calls the values of each field.
_NAMES = {
    "observation": ("observation", "next_observation", "observations", "next_observations"),
    "action": ("action", "actions", "next_action"),
}
_KNOWN_NAMES = {*_NAMES["observation"], *_NAMES["action"], "reward", "discount", "mask", "extras"}
# Dividing by less would blow up the first live value that differs from the data's.
LEAST_SPREAD = 1e-8


class Scaling:
    """One direction of a normalizer.

    `figures` has each leaf's centre and spread. `bounds` has, for all leaves or none, the size
    that no result exceeds.
    """

    def __init__(
        self,
        figures: Mapping[Path, tuple[Array, Array]],
        untouched: Sequence[Path],
        is_inverse: bool,
        bounds: Mapping[Path, Array] = {},
    ) -> None:
        self._untouched, self._is_inverse = set(untouched), is_inverse
        # For each field that is measured, and each of its leaves: (x - shift)·factor, and a bound.
        self._terms: dict[str, dict[Path, Sequence[Array]]] = {}
        for path, (centre, spread) in figures.items():
            spread = np.where(spread < LEAST_SPREAD, 1.0, spread)
            shift, factor = (-centre / spread, spread) if is_inverse else (centre, 1 / spread)
            terms = [np.array(x, np.float64, order="C") for x in (shift, factor)]
            terms += [np.asarray(bounds[path], np.float32)] if bounds else []
            self._terms.setdefault(path[0], {})[path] = terms
        self._flat_terms = {
            field: [np.concatenate(list(map(np.ravel, x))) for x in zip(*own.values(), strict=True)]
            for field, own in self._terms.items()
        }

    def of(
        self, data: Any, field: str | None, spec: SampleSpec | None = None, history: int = 1
    ) -> Any:
        if field is not None:
            if field not in self._terms:
                raise unknown_name("fitted field", field, self._terms)
            return self._field(field, data, history=history)
        if isinstance(data, Episodes):
            scaled = data.replace(**{x: functools.partial(self._field, x) for x in self._terms})
            for name, mark in (("observation", CHANGED_OBSERVATIONS), ("reward", CHANGED_REWARDS)):
                if name in self._terms and self._is_inverse:
                    scaled.metadata.pop(mark, None)
                elif name in self._terms:
                    scaled.metadata[mark] = True
            return scaled
        if isinstance(data, tuple) and hasattr(data, "observation"):
            return data._replace(**self._batch(data._asdict(), spec))  # type: ignore[attr-defined]
        if isinstance(data, tuple) and getattr(data, "_fields", ()) == ("info", "data"):
            return nests.rebuilt(data, (data[0], self.of(data[1], None)))  # A ReplaySample.
        if isinstance(data, tuple) and data and all(hasattr(x, "observation") for x in data):
            return nests.rebuilt(data, (self.of(part, None, spec) for part in data))  # A pair.
        if hasattr(data, "sample") or (
            isinstance(data, list) and any(isinstance(x, tuple) for x in data[:1])
        ):
            raise TypeError(
                f"Normalize a batch or Episodes, not a {type(data).__name__}. For a view, write "
                "view.map(normalizer)."
            )
        if isinstance(data, Mapping) and self._is_batch(data):
            if spec and (unknown := [key for key in data if key not in _KNOWN_NAMES]):
                warn(
                    f"The normalizer leaves {unknown} as they are: it knows observations and "
                    "actions only by those names. Apply it before the map that makes the dict."
                )
            return {**data, **self._batch(data, spec)}
        return self._field(
            self._field_of(data) if history == 1 else "observation", data, history=history
        )

    def _is_batch(self, data: Mapping[str, Any]) -> bool:
        # An observation may itself have a key "observation", as goal-conditioned ones do.
        own = {path[1:2] for paths in (*self._terms.values(), self._untouched) for path in paths}
        names = (name for field in self._terms for name in _NAMES[field])
        return any(name in data and (name,) not in own for name in names)

    def _batch(self, batch: Mapping[str, Any], spec: SampleSpec | None) -> dict[str, Nest]:
        """The fields that change."""
        fields = {name: field for field in self._terms for name in _NAMES[field] if name in batch}
        mask, history = self._mask(batch, spec), self._history(spec)
        changed = {
            name: self._field(field, batch[name], mask, history) for name, field in fields.items()
        }
        if isinstance(extras := batch.get("extras"), Mapping):
            changed["extras"] = extras = dict(extras)
            if "action" in self._terms and "next_action" in extras:
                extras["next_action"] = self._field("action", extras["next_action"], mask)
            goals = spec.goals if spec else [name for name in extras if _is_goal(name, batch)]
            for name in goals if "observation" in self._terms else ():
                if name in extras:
                    extras[name] = self._field("observation", extras[name], history=history)
        return changed

    def _history(self, spec: SampleSpec | None) -> int | None:
        """How many steps a batch's flat observation has. None: its width must tell."""
        if not spec or spec.is_mapped or not spec.flat or "observation" not in self._terms:
            return None
        if [leaf.path for leaf in spec.leaves] != list(self._terms["observation"]):
            names = ", ".join(map(nests.path_name, self._terms["observation"]))
            raise ValueError(
                f"A flat observation must hold exactly {names}. Give both the same keys=."
            )
        return spec.history or 1

    def _mask(self, batch: Mapping[str, Any], spec: SampleSpec | None) -> Any:
        """For windows, false at padding of zeros, which stays zero."""
        spec = spec or RUNNING_SPEC.get()
        if "mask" not in batch or "reward" not in batch or (spec and spec.pad is not True):
            return None
        mask = batch["mask"]
        if spec:
            return mask
        # Without a view to ask, padding that holds anything is taken for a repeated step.
        names = [x for x in ("observation", "next_observation", "action") if x in batch]
        leaves = [x for name in names for x in nests.leaves_in(batch[name]) if _is_numeric(x)]
        backend = framework_of(mask) or kernel.host
        filled = (backend.any(backend.cast(x, np.float32) != 0, len(mask.shape)) for x in leaves)
        return functools.reduce(operator.or_, filled, mask)

    def _field_of(self, values: Nest) -> str:
        """Which field bare values are of, by the most specific shape that they fit."""
        if len(self._terms) == 1:
            return next(iter(self._terms))
        fits = {field: self._fit(field, values) for field in FIELDS}
        if self._is_inverse and all(fits.values()):
            raise ValueError("These values fit both fields. Pass field='action' or 'observation'.")
        return max(FIELDS, key=fits.__getitem__)

    def _fit(self, field: str, values: Nest) -> int:
        terms = self._terms[field]
        if isinstance(values, Mapping):
            return int(nests.flatten(values, (field,)).keys() - self._untouched == terms.keys())
        shape = tuple(values.shape if hasattr(values, "shape") else np.shape(values))
        own = terms[(field,)][0] if (field,) in terms else self._flat_terms[field][0]
        return 1 + own.ndim if _ends_with(shape, own.shape) else 0

    def _field(self, field: str, values: Nest, mask: Any = None, history: int | None = 1) -> Nest:
        root, terms = (field,), self._terms[field]
        if not isinstance(values, Mapping):
            array = _as_tensor(values, root)
            if root not in terms or not _ends_with(array.shape, terms[root][0].shape):
                return _scaled(array, root, self._flat(field, array, history), mask)
        measured: list[Path] = []

        def scaled(node: Nest, path: Path) -> Nest:
            if path in terms and (type(node) is np.ndarray or not isinstance(node, Mapping)):
                measured.append(path)
                return _scaled(_as_tensor(node, path), path, terms[path], mask)
            if isinstance(node, Mapping):
                return {key: scaled(node[key], (*path, key)) for key in sorted(node)}
            if path not in self._untouched:
                measured.append(path)
            return node

        result = scaled(values, root)
        if measured != list(terms):
            try:
                check_paths(measured, terms)
            except ValueError as error:
                raise ValueError(f"{error} Pass the leaves that the fitted data had.") from None
        return result

    def _flat(self, field: str, array: Tensor, history: int | None) -> Sequence[Array]:
        """The terms for a flat vector, which with `history` holds several steps."""
        terms, width = self._flat_terms[field], array.shape[-1] if len(array.shape) else 0
        if history is None:  # With leaves that were left out, a wider vector might hold those.
            history = 1 if self._untouched else width // max(len(terms[0]), 1)
        is_repeated = field == "observation" and history > 1
        return [np.tile(term, history) for term in terms] if is_repeated else terms


def _is_goal(name: str, batch: Mapping[str, Any]) -> bool:
    """Guesses whether an extra is a goal: it has an observation's shape, and NAME_steps exists."""
    extras = batch["extras"]
    if "int" not in str(getattr(extras.get(f"{name}_steps"), "dtype", "")):
        return False
    first = len(extras[f"{name}_steps"].shape)  # 0 in a single sample.
    own = {path: tuple(x.shape[first:]) for path, x in nests.flatten(extras[name]).items()}
    is_window = "mask" in batch and "reward" in batch  # A chunk has one observation.
    observation, first = nests.flatten(batch.get("observation", {})), first + is_window
    return own == {path: tuple(x.shape[first:]) for path, x in observation.items()}


def _is_numeric(array: Tensor) -> bool:
    return getattr(array.dtype, "name", "") not in (TEXT.name, "string")


def _as_tensor(value: Any, path: Path) -> Tensor:
    if type(value) is np.ndarray and value.dtype.char in "fd":
        return value
    return value if framework_of(value) else as_array(value, nests.path_name(path))


def _ends_with(shape: Sequence[int], last: tuple[int, ...]) -> bool:
    return len(shape) >= len(last) and tuple(shape[len(shape) - len(last) :]) == last


def _scaled(array: Tensor, path: Path, terms: Sequence[Array], mask: Any) -> Tensor:
    shift = terms[0]
    backend = framework_of(array) or kernel.host
    if backend is kernel.host and array.dtype == TEXT:
        raise ValueError(f"{nests.path_name(path)!r} must hold numbers, not text.")
    if not _ends_with(array.shape, shift.shape):
        raise ValueError(
            f"{nests.path_name(path)!r} must have a shape that ends in {list(shift.shape)}, "
            f"not {list(array.shape)}."
        )
    scaled = backend.affine(array, shift, terms[1])
    if len(terms) > 2:
        bound = backend.constant(terms[2], scaled)
        scaled = backend.minimum(backend.maximum(scaled, -bound), bound)
    return scaled if mask is None else backend.masked(scaled, mask)
