"""Keeping two formats out of one folder, where one dataset would hide the other."""

from rwrl_data.formats.files import Location
from rwrl_data.formats.minari.reading import Minari
from rwrl_data.formats.npz_episodes import NpzEpisodes
from rwrl_data.formats.request import ReadOptions, Request
from rwrl_data.formats.rlds.reading import Rlds
from rwrl_data.formats.rwrl.reading import RwrlShards
from rwrl_data.support.errors import DataError


def refuse_other_formats(folder: Location, own: str) -> None:
    request = Request(folder, folder.children() if folder.exists() else [], ReadOptions())
    # In the registry's order. Shards may stand beside the npz files that they were made from.
    kinds = (Rlds, Minari, RwrlShards, *(() if own == RwrlShards.name else [NpzEpisodes]))
    try:
        found = next((kind.name for kind in kinds if kind.claims(request)), own)
    except DataError:  # Shards that make no one set.
        found = RwrlShards.name
    if found != own:
        raise FileExistsError(
            f"{folder} holds a dataset of the format {found!r}, which one of {own!r} doesn't "
            "replace. Name another folder."
        )
