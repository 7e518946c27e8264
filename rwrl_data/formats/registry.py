"""All formats, and which of them a path is."""

from rwrl_data.formats.d3rlpy import D3rlpy
from rwrl_data.formats.d4rl.reading import D4rl
from rwrl_data.formats.minari.reading import Minari
from rwrl_data.formats.npz_episodes import NpzEpisodes
from rwrl_data.formats.ogbench import Ogbench
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.request import Request
from rwrl_data.formats.rl_unplugged import RlUnplugged
from rwrl_data.formats.rlds.reading import Rlds
from rwrl_data.formats.robomimic import Robomimic
from rwrl_data.formats.rwrl.reading import RwrlShards
from rwrl_data.formats.unrecognised import no_dataset, warn_of_datasets_left_out
from rwrl_data.support.errors import unknown_name

# The first that claims a path reads it, so a format stands before any that it resembles.
FORMATS: tuple[type[Reader], ...] = (
    Rlds,
    Minari,
    NpzEpisodes,
    Robomimic,
    D3rlpy,
    Ogbench,
    D4rl,
    RlUnplugged,
    RwrlShards,
)
_OF_SOME_FORMATS = {"split", "rename", "time_limit", "last_step"}


def open_reader(request: Request) -> Reader:
    named, by_name = request.options.format, {kind.name: kind for kind in FORMATS}
    if named is not None and named not in by_name:
        raise unknown_name("format", named, by_name)
    kind = by_name[named] if named else next((x for x in FORMATS if x.claims(request)), None)
    if kind is None:
        raise no_dataset(request)
    for option in sorted(request.options.changed().keys() & (_OF_SOME_FORMATS - kind.takes)):
        cause = "has no splits" if option == "split" else f"takes no {option}="
        raise ValueError(f"{request.name} is {kind.title} data, which {cause}.")
    reader = kind(request)
    reader.verify()  # So the files and what was read beside them are of one time.
    if request.arrays is None and request.given.is_local:
        request.given.verify()
    if request.is_pattern:
        warn_of_datasets_left_out(request, reader.files, reader.title)
    return reader
