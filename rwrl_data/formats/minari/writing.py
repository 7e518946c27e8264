"""Writing a Minari dataset in HDF5, without that package."""

import collections
import contextlib
import json
import os
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from rwrl_data.files.hdf5 import new_hdf5
from rwrl_data.files.locations import Location
from rwrl_data.formats.minari import spaces
from rwrl_data.formats.minari.storage import ACTIONS, HDF5, INFOS, METADATA, OBSERVATIONS
from rwrl_data.formats.notes import NOTES, DatasetNotes, EpisodeNotes, storable_paths
from rwrl_data.formats.writer import Content, Target
from rwrl_data.store.catalog import Ending, RawEpisode
from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.support import limits
from rwrl_data.support.arrays import TEXT, Array, as_array, text_bytes
from rwrl_data.support.errors import counted
from rwrl_data.support.nests import Path

# Minari refuses a later version's dataset. Only raw images need 0.5.4, which added `jpeg_encoding`.
_VERSION, _VERSION_FOR_IMAGES = "0.5.3", "0.5.4"
_GROUPS = {"observation": OBSERVATIONS, "action": ACTIONS, "extras": INFOS}
_DESCRIPTIVE = (
    *("env_spec", "eval_env_spec", "requirements", "description", "algorithm_name"),
    *("ref_min_score", "ref_max_score", "num_episodes_average_score"),
    *("author", "author_email", "code_permalink"),
)
_MOST_ATTRIBUTE_BYTES = 60_000  # HDF5 keeps an attribute within 64 KiB.
_ID = re.compile(r"(?:[-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")


def write(content: Content, target: Target) -> list[str]:
    target.require_plain("minari")
    episodes, layout, metadata, *_ = content
    groups = _Groups(layout)
    groups.dataset_notes(metadata).encode()  # So that bad metadata is refused before the work.
    with target.staged(_dataset_files) as stage:
        folder = pathlib.Path(stage.path, "data")
        folder.mkdir()
        with new_hdf5(folder / HDF5, episodes) as (file, episodes):
            for episode in episodes:
                groups.add(file, episode)
            if not groups.count:
                raise ValueError("The dataset has no transitions, so there is nothing to write.")
            groups.fill_in_discounts(file)
        in_spaces = (*layout.under("observation"), *layout.under("action"))
        has_images = any(spaces.is_image(leaf.shape, leaf.dtype) for leaf in in_spaces)
        stated = {
            **_description(metadata),
            "dataset_id": _dataset_id(target.location),
            "minari_version": _VERSION_FOR_IMAGES if has_images else _VERSION,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "total_episodes": groups.count,
            "total_steps": groups.steps,
            "dataset_size": round((folder / HDF5).stat().st_size / 1e6, 1),
            "observation_space": groups.space(OBSERVATIONS),
            "action_space": groups.space(ACTIONS),
            NOTES: groups.dataset_notes(metadata).encode(),
        }
        (folder / METADATA).write_text(json.dumps(stated))
    return groups.losses()


def _description(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What Minari said of the dataset that the episodes came from, and still holds."""
    facts = metadata.get("minari")
    return {x: facts[x] for x in _DESCRIPTIVE if x in facts} if isinstance(facts, Mapping) else {}


def _dataset_id(target: Location) -> str:
    """Under Minari's root it is the folder's place there. Minari needs a valid one anywhere."""
    root = pathlib.Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    for resolve in (os.path.abspath, os.path.realpath):
        with contextlib.suppress(ValueError):
            place = pathlib.Path(resolve(target.path)).relative_to(resolve(root)).as_posix()
            if _ID.fullmatch(place):
                return place
    name = re.sub(r"[^-\w]", "_", target.name) or "episodes"
    return name if _ID.fullmatch(name) else f"{name}-v0"


def _dataset_files(folder: Location) -> list[Location]:
    if (folder / HDF5).exists() or (folder / "0" / METADATA).exists():
        raise FileExistsError(f"{folder} is the data folder of a Minari dataset. Name its parent.")
    data = folder / "data"
    if not (data.exists() and data.is_folder()):
        return []
    files = [file for file in data.children() if file.name in (METADATA, HDF5)]
    episodes = [x for x in data.children() if x.name.isdecimal() and (x / METADATA).exists()]
    is_alone = not episodes and files == [data / METADATA]
    if is_alone and b'"total_episodes"' not in pathlib.Path(files[0].path).read_bytes():
        raise FileExistsError(f"{files[0]} is not Minari's, and is kept. Name another folder.")
    for episode in episodes:
        own = [x for x in episode.children() if x.name == METADATA or x.name.startswith("part-")]
        files += [episode] if len(own) == len(os.listdir(episode.path)) else own
    return files


class _Groups:
    """Writes a group for each episode, and learns from them what the metadata must state."""

    def __init__(self, layout: Layout) -> None:
        self.count = self.steps = 0
        self._leaves = [leaf for leaf in layout.leaves if leaf.path[0] in _GROUPS]
        self._paths = _stored_paths(self._leaves)
        self._has_fractions = False
        self._characters = {leaf.path: set[str]() for leaf in self._leaves}
        self._longest = dict.fromkeys(self._characters, 1)
        self._lost: collections.Counter[str] = collections.Counter()

    def add(self, file: Any, episode: RawEpisode) -> None:
        leaves, entry = episode
        steps, lacks_final = entry.num_transitions, not entry.has_final_observation
        is_cut, discount = steps < entry.length, leaves[DISCOUNT][:steps]
        self._count("The last step of {} is left out, since it has no next observation.", is_cut)
        if not steps:
            return
        limits.RECORD_BYTES.check(sum(x.nbytes for x in leaves.values()), "Can't save: an episode")
        group = file.create_group(f"episode_{self.count}")
        for name in (OBSERVATIONS, ACTIONS):
            if (name,) not in self._paths.values():
                group.create_group(name)
        group.create_group(INFOS)
        for leaf in self._leaves:
            values = leaves[leaf.path][: steps + leaf.per_observation]
            if len(values) < steps + leaf.per_observation:
                values = np.concatenate([values, values[-1:]])
            stored = self._text(leaf, values) if leaf.dtype == TEXT else values
            group["/".join(self._paths[leaf.path])] = stored
        is_last = np.arange(steps) == steps - 1
        group["rewards"] = leaves[REWARD][:steps]
        group["terminations"] = discount == 0
        group["truncations"] = is_last & (entry.ending == Ending.TRUNCATED)
        key = "/".join(self._paths[DISCOUNT])
        if has_fractions := not np.isin(discount, (0, 1)).all():
            group[key] = discount
            self._has_fractions = True
        notes = EpisodeNotes.of(entry)._replace(has_final_observation=is_cut or not lacks_final)
        attributes, is_whole = _attributes(entry.info)
        own = {"id": self.count, "total_steps": steps, NOTES: notes.encode()}
        group.attrs.update({**attributes, **own})
        self.count, self.steps = self.count + 1, self.steps + steps
        for text, applies in {
            "Minari has no discounts but 0 and 1, and those of {} lie between. All are put in "
            f"{_braced(key)!r}, where rd.load finds them.": has_fractions,
            "The final observation of {} is unknown, so the one before it is repeated.": (
                lacks_final and not is_cut
            ),
            "Only rd.load sees that the beginning of {} is missing.": entry.first_step > 0,
            "Only rd.load sees all of the info of {}: Minari's is numbers, text and small "
            "arrays.": not is_whole,
        }.items():
            self._count(text, applies)

    def fill_in_discounts(self, file: Any) -> None:
        """If some episodes have discounts among their infos, gives all the others theirs too."""
        key = "/".join(self._paths[DISCOUNT])
        for number in range(self.count if self._has_fractions else 0):
            if key not in (group := file[f"episode_{number}"]):
                group[key] = (~group["terminations"][()]).astype(np.float32)

    def space(self, group: str) -> str:
        found = {}
        for leaf in self._leaves:
            if (stored := self._paths[leaf.path])[0] == group:
                characters = "".join(sorted(self._characters[leaf.path]))
                found[stored[1:]] = spaces.leaf_space(leaf, self._longest[leaf.path], characters)
        return spaces.serialize_spaces(found)

    def dataset_notes(self, metadata: Mapping[str, Any]) -> DatasetNotes:
        return DatasetNotes({new: old for old, new in self._paths.items()}, (), metadata)

    def losses(self) -> list[str]:
        losses = [text.format(counted(n, "episode")) for text, n in self._lost.items()]
        for leaf in self._leaves:
            if (stored := self._paths[leaf.path]) != (_GROUPS[leaf.path[0]], *leaf.path[1:]):
                losses.append(f"{leaf.name!r} is stored as {'/'.join(stored)!r}.")
        return losses

    def _count(self, text: str, applies: bool) -> None:
        if applies:
            self._lost[text] += 1

    def _text(self, leaf: Leaf, values: Array) -> Array:
        characters = set("".join(values.flat))
        self._characters[leaf.path] |= characters
        self._longest[leaf.path] = max(self._longest[leaf.path], *map(len, values.flat), 1)
        name, items = _braced(leaf.name), text_bytes(values)
        is_foreign = any("\udc80" <= x <= "\udcff" for x in characters)
        is_decoded = self._paths[leaf.path][0] != INFOS
        self._count(
            f"Minari can't read {name!r} of {{}}: it is not UTF-8.", is_foreign and is_decoded
        )
        if "\0" not in characters:
            return np.array(items, h5py.string_dtype()).reshape(values.shape)
        # Only text of a fixed length may hold this character, with which it is also padded.
        is_cut = any(item.endswith(b"\0") for item in items)
        self._count(f"{name!r} of {{}} loses the null characters at its end.", is_cut)
        return np.array(items, h5py.string_dtype(length=max(map(len, items)))).reshape(values.shape)


def _braced(name: str) -> str:
    """Escapes braces, for a text that `str.format` fills in later."""
    return name.replace("{", "{{").replace("}", "}}")


def _stored_paths(leaves: list[Leaf]) -> dict[Path, Path]:
    """Of the leaves, and of the discounts, which stand among the infos if they are needed."""
    # Minari's spaces have no arrays of text.
    moved = [x.path for x in leaves if x.path[0] != "extras" and x.dtype == TEXT and x.shape]
    wanted = {x.path: (_GROUPS[x.path[0]], *x.path[1:]) for x in leaves if x.path not in moved}
    taken = {path[1] for path in wanted.values() if path[0] == INFOS}
    for path in (*moved, DISCOUNT):
        name = path[0]
        while name in taken:
            name += "_"
        wanted[path] = (INFOS, name, *path[1:])
    storable = storable_paths(wanted.values(), "/\0")
    return {path: storable[stored] for path, stored in wanted.items()}


def _attributes(info: Mapping[str, Any], prefix: str = "") -> tuple[dict[str, Any], bool]:
    """What HDF5 can hold of the info, and whether that is all of it."""
    attributes: dict[str, Any] = {}
    is_whole = True
    for key, value in info.items():
        name = f"{prefix}{key}"
        if name in ("id", "total_steps") and isinstance(value, int | np.integer):
            continue  # Those of the Minari dataset that the episode came from.
        if name == "seed" and value is None:
            continue
        is_name = isinstance(key, str) and key.isprintable() and key and "/" not in key
        if not is_name or name in ("id", "total_steps", NOTES):
            is_whole = False
        elif isinstance(value, Mapping) and name != "seed":
            inner, is_inner_whole = _attributes(value, f"{name}/")
            attributes, is_whole = attributes | inner, is_whole and is_inner_whole
        elif (attribute := _attribute(value)) is None or (
            name == "seed" and not isinstance(value, int | np.integer)  # Minari would fail on it.
        ):
            is_whole = False
        else:
            attributes[name] = attribute
    return attributes, is_whole


def _attribute(value: Any) -> Any:
    try:
        array = as_array(value, "info")
    except (TypeError, ValueError):
        return None
    if array.dtype == TEXT:
        if "\0" in (text := "".join(array.flat)) or text.encode(errors="ignore").decode() != text:
            return None
        array = array.astype(h5py.string_dtype())
    return array if 2 * array.nbytes <= _MOST_ATTRIBUTE_BYTES else None
