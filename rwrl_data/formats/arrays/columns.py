"""Which array of a file or of an episode becomes which leaf."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rwrl_data.core.objectives import is_vector_reward
from rwrl_data.files.container import StoredArray, claimed_bytes, frames_of
from rwrl_data.files.frames.raw import RAW
from rwrl_data.formats.arrays.names import is_state, standard_name
from rwrl_data.formats.ending_keys import may_bear_on_endings
from rwrl_data.formats.renaming import rename_advice, rename_keys, renamed
from rwrl_data.formats.request import Request
from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.support import limits, nests
from rwrl_data.support.arrays import Array, as_array, rows_differ
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.nests import Path

NEXT = "next"  # In a path, where "observation" would be.
_NESTS = {"observations": "observation", "actions": "action", "next_observations": NEXT}
_SCALARS = {"rewards": REWARD, "discounts": DISCOUNT}
_FLOAT = np.dtype(np.float32)


class Columns:
    """Sorts arrays by their shapes and names, without reading them.

    Args:
        roles: for names at the top, after the user's renaming, what each is: 'observations',
            'next_observations' or 'actions', perhaps with '/' and a name within that; 'rewards'
            or 'discounts'; 'infos'; or the name of a flag or a fact that the format reads itself.
        flags: which roles are flags, of one value a row.
        required: the roles that must be there.
        final_rows: 1 if observations have a row more than actions. So may extras then.
        rename: in place of the user's.

    Attributes:
        rows: how many each array of steps has.
        counted: the stored key of one such array.
        longer: the stored keys of the arrays with a row for the final observation.
        paths: for the stored keys of the leaves and the next observations, where they go.
        by_role: the stored keys of all other arrays that have a role.
        in_place: the stored keys of the images that `read` gives as `Frames`.
        facts: the stored keys of the arrays that have neither a role nor a row for each step.
    """

    def __init__(
        self,
        arrays: Mapping[str, StoredArray],
        roles: Mapping[str, str],
        place: str,
        request: Request,
        flags: Collection[str] = (),
        required: Collection[str] = ("observations", "actions", "rewards"),
        final_rows: int = 0,
        rename: Mapping[str, str] | None = None,
    ) -> None:
        self.place, self._request, self._final_rows = place, request, final_rows
        rename = rename or request.options.rename
        self._names = {key: x for x, key in rename_keys(arrays, rename).items()}
        self._require(required, roles)
        self.paths: dict[str, Path] = {}
        self.by_role: dict[str, str] = {}
        self.facts: dict[str, Path] = {}
        self._unexplained: list[str] = []
        assigned = {key: _with_role(name, roles) for key, name in self._names.items()}
        self.counted = min(
            (key for key, path in assigned.items() if path and path[0] in ("rewards", "actions")),
            key=lambda key: assigned[key] != ("rewards",),
        )
        self.rows = (arrays[self.counted].shape or (0,))[0]
        for key, path in assigned.items():
            if path is None:
                self._add_other(key, arrays[key])
            else:
                self._add(key, path, arrays[key], flags)
        uses = collections.Counter(self.paths.values())
        for key, path in self.paths.items():  # `infos/x` gives way to `x`.
            if uses[path] > 1 and self._names[key].startswith("infos/"):
                self.paths[key] = ("extras", "infos", *path[1:])
        self._examples = {path: _no_rows(arrays[key], key) for key, path in self.paths.items()}
        self.longer = {key for key in self.paths if arrays[key].shape[0] > self.rows}
        self._check_next_observations()
        observed = {key: x[1:] for key, x in self.paths.items() if x[0] in ("observation", NEXT)}
        decoded = {
            x
            for key, x in observed.items()
            if not (request.takes_frames and frames_of(arrays[key]))
        }
        self.in_place = {key for key, inner in observed.items() if inner not in decoded}

    def leave_out_unread(self) -> None:
        """Obeys `keys=`."""
        unread = {path[1:] for path in self._request.unread(self.paths.values())}
        for key, path in list(self.paths.items()):
            if path[0] in ("observation", NEXT) and path[1:] in unread:
                del self.paths[key], self._examples[path]
                self.in_place.discard(key)
                self.longer.discard(key)

    @property
    def has_next_observations(self) -> bool:
        return any(path[0] == NEXT for path in self._examples)

    @property
    def losses(self) -> list[str]:
        is_rounded = REWARD in self._examples and self._examples[REWARD].dtype == np.float64
        return ["The float64 rewards are rounded to float32."] if is_rounded else []

    def keep_as_extras(self, arrays: Mapping[str, StoredArray], roles: Collection[str]) -> None:
        """Makes extras of these flags too."""
        for key in (self.by_role[role] for role in roles if role in self.by_role):
            if (path := ("extras", *self._names[key].split("/"))) not in self._examples:
                self.paths[key], self._examples[path] = path, _no_rows(arrays[key], key)

    def layout(self, per_observation: Collection[Path] = ()) -> Layout:
        """`per_observation` are the extras that have a row for the final observation."""
        leaves = [
            Leaf(path, x.shape[1:], x.dtype, path[0] == "observation" or path in per_observation)
            for path, x in self._examples.items()
            if path[0] in ("observation", "action", "extras")
        ]
        nests.unflatten((leaf.path, leaf) for leaf in leaves)  # It refuses a value that is a dict.
        scalars = [Leaf(path, self._step_shape(path), _FLOAT, False) for path in _SCALARS.values()]
        return Layout([*leaves, *scalars], {self.paths[key]: RAW for key in self.in_place})

    def read(self, arrays: Mapping[str, StoredArray], start: int, stop: int) -> dict[Path, Any]:
        """These rows of all `paths`. Rewards that aren't stored are 0, and discounts 1."""
        rows: dict[Path, Any] = {}
        for key, path in self.paths.items():
            frames = frames_of(arrays[key]) if key in self.in_place else None
            end = stop + (key in self.longer)
            rows[path] = frames(start, end) if frames else as_array(arrays[key][start:end], key)
        for path, default in ((REWARD, 0), (DISCOUNT, 1)):
            if path in rows:
                rows[path] = (
                    rows[path].reshape(-1, *self._step_shape(path)).astype(_FLOAT, copy=False)
                )
            else:
                rows[path] = np.full(stop - start, default, _FLOAT)
        return rows

    def read_facts(self, arrays: Mapping[str, StoredArray]) -> dict[str, Any]:
        """The arrays without a row for each step, as a nest. Scalars become Python values."""
        size = sum(claimed_bytes(arrays[key]) for key in self.facts)
        limits.RECORD_BYTES.check(size, f"{self.place}: the metadata")
        values = ((path, as_array(arrays[key][()], key)) for key, path in self.facts.items())
        return dict(nests.unflatten((p, x.item() if x.ndim == 0 else x.copy()) for p, x in values))

    def doubtful_keys(self) -> list[str]:
        """The keys that have no role, but whose names suggest one. Renamed keys don't count."""
        named = dict.fromkeys(self._request.options.rename or (), "\0")
        return [
            key
            for key in self._unexplained
            if renamed(key, named) == key
            and (may_bear_on_endings(key) or (standard_name(key) and not is_state(key)))
        ]

    def warn_of(
        self, keys: Collection[str], place: str, meanings: Mapping[str, str], otherwise: str = ""
    ) -> None:
        """`meanings` says, by the name that an array of steps could be given, when to give it.

        `otherwise` is the advice where none of them applies.
        """
        for key in keys:
            has_rows = key in self.paths
            group = "infos" if has_rows else "metadata"
            kept = rename_advice(self._request, key, f"{group}/{key.removeprefix('infos/')}")
            taken = {*self.by_role, *self._names.values()} - {key}
            uses = "".join(
                f" If it {condition}, pass {rename_advice(self._request, key, name)}."
                for name, condition in meanings.items()
                if has_rows and name not in taken and self._examples[self.paths[key]].ndim <= 2
            )
            self._request.warn(
                f"{place}: {key!r} may bear on the steps, their endings or their discounts, but is "
                f"only kept as {'an extra' if has_rows else 'metadata'}.{uses or otherwise} "
                f"If it is rightly left aside, pass {kept}."
            )

    def _step_shape(self, path: Path) -> tuple[int, ...]:
        """Of one reward or discount."""
        shape = self._examples[path].shape if path in self._examples else ()
        return shape[1:] if is_vector_reward(shape) else ()

    def _require(self, required: Collection[str], roles: Mapping[str, str]) -> None:
        tops = {name.partition("/")[0] for name in self._names.values()}
        found = {roles[name].partition("/")[0] for name in tops & roles.keys()}
        for role in required:
            if role not in found:
                listed = ", ".join(repr(name[:60]) for name in sorted(tops)[:20]) or "none"
                name = next((name for name in roles if roles[name] == role), role)
                raise DataError(
                    f"{self.place} has no {name!r}. Its keys are: {listed}. If one of them is "
                    f"that, put it for KEY in {rename_advice(self._request, 'KEY', name)}."
                )

    def _add(self, key: str, path: Path, array: StoredArray, flags: Collection[str]) -> None:
        role, *inner = path
        if role in _SCALARS or role in flags:
            is_plain = array.shape and array.shape[1:] in ((), (1,))
            is_vector = role == "rewards" and is_vector_reward(array.shape)
            if inner or not (is_plain or is_vector) or array.dtype.kind not in "biuf":
                found = "a group" if inner else f"{array.dtype}{list(array.shape)}"
                name = self._names[key].partition("/")[0]
                raise DataError(f"{self.place}: {name!r} must be [N] or [N, 1], not {found}.")
        more = {"observations": [self._final_rows], "infos": [0, self._final_rows]}.get(role, [0])
        fits = array.shape and array.shape[0] - self.rows in more
        if role in (*_NESTS, *_SCALARS, *flags, "infos") and not fits:
            found = counted(array.shape[0], "row") if array.shape else "no rows"
            raise DataError(
                f"{self.place}: {key!r} has {found}, but {self.counted!r} has {self.rows:,}."
                + " Observations need one more." * (more == [1])
            )
        if role in _NESTS:
            self.paths[key] = (_NESTS[role], *inner)
        elif role in _SCALARS:
            self.paths[key] = _SCALARS[role]
        elif role == "infos":
            self.paths[key] = ("extras", *inner)
            self._unexplained.append(key)
        else:
            self.by_role[role] = key

    def _add_other(self, key: str, array: StoredArray) -> None:
        top, *inner = self._names[key].split("/")
        if top == "metadata" and inner:
            self.facts[key] = tuple(inner)
        elif top == "infos" and inner:
            self._add(key, (top, *inner), array, ())
        else:
            self._unexplained.append(key)
            if array.shape[:1] in ((self.rows,), (self.rows + self._final_rows,)):
                self.paths[key] = ("extras", top, *inner)
            else:
                self.facts[key] = (top, *inner)

    def _check_next_observations(self) -> None:
        own, following = (
            {p[1:]: (x.shape, x.dtype.kind) for p, x in self._examples.items() if p[0] == field}
            for field in ("observation", NEXT)
        )
        if following and following != own:
            name = next(x.partition("/")[0] for x, path in self.paths.items() if path[0] == NEXT)
            raise DataError(
                f"{self.place}: the next observations and the observations differ in shape, kind "
                f"or names. To keep {name!r} as an extra instead, pass "
                f"{rename_advice(self._request, name, f'infos/{name}')}."
            )


def breaks_in(rows: Mapping[Path, Array]) -> Array:
    """The rows, but for the last, whose next observation isn't the next row's observation."""
    differs = np.zeros(1, bool)
    for path, following in rows.items():
        if path[0] == NEXT:
            own = rows[("observation", *path[1:])]
            narrower = min(own.dtype, following.dtype, key=lambda dtype: dtype.itemsize)
            pair = (np.asarray(x, narrower) for x in (following[:-1], own[1:]))
            differs = differs | rows_differ(*pair)
    return np.flatnonzero(differs)


def take_finals(rows: dict[Path, Array], last_rows: Array | slice) -> dict[Path, Array]:
    """Removes the next observations, and returns those of `last_rows` as observations."""
    finals = {}
    for path in [path for path in rows if path[0] == NEXT]:
        own = ("observation", *path[1:])
        final = rows.pop(path)[last_rows]
        finals[own] = final if final.dtype == rows[own].dtype else final.astype(rows[own].dtype)
    return finals


def _no_rows(array: StoredArray, key: str) -> Array:
    """An array with the shape and dtype that reading gives."""
    return as_array(np.empty((0, *array.shape[1:]), array.dtype), key)


def _with_role(name: str, roles: Mapping[str, str]) -> Path | None:
    top, *inner = name.split("/")
    return (*roles[top].split("/"), *inner) if top in roles else None
