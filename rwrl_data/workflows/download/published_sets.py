"""Which sets a source offers, in the published folder layout."""

import dataclasses
import urllib.parse
from collections.abc import Mapping

from rwrl_data.files.locations import PUBLIC_BUCKET, Location, PathLike, listing
from rwrl_data.files.tfrecord.shard_names import ShardName
from rwrl_data.formats.rwrl.manifest import MANIFEST
from rwrl_data.formats.rwrl.published import CHALLENGE_PREFIX, LEVELS, PLAIN_NAME
from rwrl_data.support.errors import require, unknown_name

DEFAULT_SOURCE = f"{PUBLIC_BUCKET}/rwrl"

_CLIENTS = {"gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}


@dataclasses.dataclass(frozen=True)
class PublishedSet:
    """`parts` are its four folder names. Each of those and of the shards' names is a plain name."""

    parts: tuple[str, ...]
    folder: Location
    shards: Mapping[str, Location]
    manifest: Location | None

    @property
    def total(self) -> int:
        """How many shards there should be, going by their names."""
        return sum(total for _, total in {(x.stem, x.total) for x in self._names()})

    @property
    def present(self) -> int:
        return sum(name.number < name.total for name in self._names())

    def first_missing(self) -> str:
        names = self._names()
        neighbours = {x._replace(number=n) for x in names for n in (0, x.number + 1) if n < x.total}
        return str(min(neighbours - names))

    def size(self) -> int | None:
        """The set's size in bytes. None if the folder's listing doesn't tell."""
        listed = self.folder.filesystem.ls(self.folder.path, detail=True)
        sizes = {entry["name"]: entry.get("size") for entry in listed}
        known = [n for shard in self.shards.values() if (n := sizes.get(shard.path)) is not None]
        return sum(known) if len(known) == len(self.shards) else None

    def _names(self) -> set[ShardName]:
        return {name for text in self.shards if (name := ShardName.parse(text))}


def list_sets(
    *,
    source: PathLike | None = None,
    domain: str | None = None,
    task: str | None = None,
    challenge: str | None = None,
    size: str | None = None,
) -> list[PublishedSet]:
    """The sets that have these names; None takes all. A wrong name lists what exists."""
    source = DEFAULT_SOURCE if source is None else source
    scheme, is_url, _ = str(source).partition("://")
    if is_url and scheme in _CLIENTS:
        require(_CLIENTS[scheme], "download", f"Reading {source}")
    root = Location.of(source)
    top = _entries(root)
    found: dict[tuple[str, ...], Location] = {
        (name,): top[name] for name in top if name.startswith(CHALLENGE_PREFIX)
    }
    if not found:
        raise FileNotFoundError(
            f"{root} has no {CHALLENGE_PREFIX}* folder. It holds: {listing(top.values())}."
        )
    folders = _choose(found, "challenge", challenge)
    for level, name in {"domain": domain, "task": task, "size": size}.items():
        below = {
            (*parts, part): child
            for parts, folder in folders.items()
            for part, child in _entries(folder).items()
        }
        folders = _choose(below, level, name)
    sets = []
    for parts, folder in folders.items():
        files = _entries(folder)
        if shards := {name: file for name, file in files.items() if ShardName.parse(name)}:
            sets.append(PublishedSet(parts, folder, shards, files.get(MANIFEST)))
    if not sets:
        raise FileNotFoundError(f"{root} has no shards in CHALLENGE/DOMAIN/TASK/SIZE as chosen.")
    return sets


def _choose(
    folders: Mapping[tuple[str, ...], Location], level: str, name: str | None
) -> dict[tuple[str, ...], Location]:
    if name is None:
        return dict(folders)
    prefix = LEVELS[level]
    short = {parts: parts[-1].removeprefix(prefix) for parts in folders}
    if name.removeprefix(prefix) not in short.values():
        raise unknown_name(level, name, sorted(set(short.values())))
    return {parts: folders[parts] for parts in folders if short[parts] == name.removeprefix(prefix)}


def _entries(folder: Location) -> dict[str, Location]:
    """What lies directly in `folder` under a plain name."""
    try:
        children = folder.children()
    except NotADirectoryError:
        return {}
    except FileNotFoundError:
        raise FileNotFoundError(f"{folder}: nothing is there.") from None
    named = {urllib.parse.unquote(x.name) if x.is_http else x.name: x for x in children}
    return {
        name: child
        for name, child in named.items()
        if child.parent.path == folder.path and PLAIN_NAME.fullmatch(name)
    }
