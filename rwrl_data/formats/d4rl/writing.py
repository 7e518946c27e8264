"""Writing D4RL's HDF5, with an account of what it can't hold."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rwrl_data.files.atomic import atomic_path
from rwrl_data.files.hdf5 import new_hdf5
from rwrl_data.formats.d4rl.reading import OWN_MARK
from rwrl_data.formats.reader import PIECE_BYTES
from rwrl_data.formats.writer import Content, Target
from rwrl_data.store.catalog import Ending, RawEpisode
from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array, as_array, text_bytes
from rwrl_data.support.errors import counted


def write(content: Content, target: Target) -> list[str]:
    target.require_plain("d4rl")
    file = target.location
    taken = f"{file} exists. Name another file, or pass overwrite=True (--overwrite)."
    if file.exists() and not target.overwrite:
        raise FileExistsError(taken)
    try:
        with atomic_path(file.path, target.overwrite) as partial:
            return _write_file(content, partial)
    except FileExistsError as error:
        if error.filename and file.exists():  # Another writer was sooner.
            raise FileExistsError(taken) from None
        raise


def _write_file(content: Content, path: Path) -> list[str]:
    rows = _Rows(content.layout)
    with new_hdf5(path, content.episodes) as (file, episodes):
        file.attrs[OWN_MARK] = True
        pending: list[dict[str, Array]] = []
        size = 0
        for episode in episodes:
            arrays = rows.of(episode)
            if not len(arrays["rewards"]):
                continue
            if pending and not (pending[-1]["terminals"][-1] or pending[-1]["timeouts"][-1]):
                pending[-1]["timeouts"][-1] = True
                rows.lost["The ending 'unfinished' of {} is written as a timeout."] += 1
            if size > PIECE_BYTES // 4:
                _append(file, pending)
                pending, size = [], 0
            # The caller may write to its arrays again for the next episode.
            pending.append({key: array.copy() for key, array in arrays.items()})
            size += sum(array.nbytes + 128 for array in arrays.values())
        if not pending:
            raise ValueError("The dataset has no transitions, so there is nothing to write.")
        _append(file, pending)
        unwritten = _write_metadata(file, content.metadata)
    notes = [
        *rows.notes,
        *(text.format(counted(n, "episode")) for text, n in rows.lost.items() if n),
    ]
    if unwritten:
        notes.append(f"The metadata {', '.join(unwritten)} is left out.")
    return notes


class _Rows:
    """Turns episodes into D4RL's arrays."""

    def __init__(self, layout: Layout) -> None:
        self.notes: list[str] = []
        self.lost: collections.Counter[str] = collections.Counter()
        self._has_next: bool | None = None
        self._infos = {"/".join(("infos", *x.path[1:])): x for x in layout.under("extras")}
        self._observation = self._main_leaves(layout.under("observation"))
        self._action = self._main_leaves(layout.under("action"))
        for key, leaf in self._infos.items():
            if leaf.per_observation:
                self.notes.append(f"{key!r} lacks {leaf.name!r} after each episode's last step.")

    def of(self, episode: RawEpisode) -> dict[str, Array]:
        leaves, entry = episode
        if self._has_next is None:
            self._has_next = entry.has_final_observation
        steps = entry.num_transitions if self._has_next else entry.length
        observations, is_last = _joined(self._observation, leaves), np.arange(steps) == steps - 1
        arrays = {
            "observations": observations[:steps],
            "actions": _joined(self._action, leaves)[:steps],
            "rewards": leaves[REWARD][:steps],
            "terminals": is_last & (entry.ending == Ending.TERMINATED),
            "timeouts": is_last & (entry.ending == Ending.TRUNCATED),
            **{key: leaves[leaf.path][:steps] for key, leaf in self._infos.items()},
        }
        if self._has_next:
            arrays["next_observations"] = observations.take(np.arange(1, steps + 1), 0, mode="clip")
        has_final = entry.has_final_observation
        losses = {
            "The last step of {} is left out, since it has no next observation.": steps
            < entry.length,
            "The final observation of {} is left out: the first has none.": has_final
            and not self._has_next,
            "The discounts of {} are left out: only a final 0 can be stored.": (
                leaves[DISCOUNT][:steps] != ~arrays["terminals"]
            ).any(),
            "The info of {} is left out.": bool(entry.info),
            "The missing beginning of {} is not marked.": entry.first_step > 0,
        }
        self.lost.update(text for text, applies in losses.items() if applies)
        return arrays

    def _main_leaves(self, leaves: Sequence[Leaf]) -> Sequence[Leaf]:
        """The leaves that are joined into a field's array. Text and images go to `infos/`."""
        if len(leaves[0].path) == 1:
            return leaves
        numbers = [leaf for leaf in leaves if leaf.dtype != TEXT]
        main = [x for x in numbers if not x.is_image] or numbers[:1] or leaves[:1]
        names = ", ".join(nests.path_name(leaf.path[1:]) for leaf in main)
        self.notes.append(f"The {leaves[0].path[0]} loses its names, and is one array of: {names}.")
        if len({leaf.dtype for leaf in main}) > 1:
            common = np.result_type(*(leaf.dtype for leaf in main))
            self.notes.append(f"Those leaves all become {common}, which may round large integers.")
        for leaf in leaves:
            if leaf not in main:
                self._infos["/".join(("infos", *leaf.path))] = leaf
                self.notes.append(f"{leaf.name!r} is moved to {'/'.join(('infos', *leaf.path))!r}.")
        return main


def _joined(chosen: Sequence[Leaf], leaves: Mapping[Any, Array]) -> Array:
    if len(chosen) == 1:
        return leaves[chosen[0].path]
    return np.hstack([leaves[x.path].reshape(len(leaves[x.path]), x.width) for x in chosen])


def _append(file: Any, episodes: Sequence[Mapping[str, Array]]) -> None:
    for key in episodes[0]:
        rows = _storable(np.concatenate([arrays[key] for arrays in episodes]))
        if key not in file:
            shape = rows.shape[1:]
            chunk = (max(2**18 // max(rows[:1].nbytes, 1), 1), *(max(n, 1) for n in shape))
            limits = (None, *(n or None for n in shape))
            file.create_dataset(key, (0, *shape), rows.dtype, maxshape=limits, chunks=chunk)
        stored = file[key]
        stored.resize(len(stored) + len(rows), axis=0)
        stored[-len(rows) :] = rows


def _storable(array: Array) -> Array:
    if array.dtype != TEXT:
        return array
    return np.array(text_bytes(array), h5py.string_dtype()).reshape(array.shape)


def _write_metadata(file: Any, metadata: Mapping[str, Any]) -> list[str]:
    """Returns the names of what is no array, and so can't be written."""
    unwritten = []
    for key, value in metadata.items():
        try:
            leaves = nests.flatten(value, ("metadata", key)).items()
            arrays = {"/".join(p): _storable(as_array(x, key)) for p, x in leaves if x is not None}
            for name, array in arrays.items():
                file.create_dataset(name, data=array)
        except (TypeError, ValueError):
            unwritten.append(repr(key))
    return unwritten
