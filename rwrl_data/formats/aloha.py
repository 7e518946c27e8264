"""ALOHA and ACT: an HDF5 file for each episode. Its rows are steps, without rewards or flags."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from rwrl_data.files.bad_content import wrap_errors
from rwrl_data.files.container import Container, OpenCvPictures, StoredArray
from rwrl_data.files.locations import Location
from rwrl_data.formats.arrays.columns import Columns
from rwrl_data.formats.arrays.grouped import Group, GroupedEpisodes, Opened, ending_of
from rwrl_data.formats.arrays.names import standard_name
from rwrl_data.formats.arrays.reader import Hdf5FolderReader, Part, top_names
from rwrl_data.formats.arrays.sources import ArraySource, is_folder
from rwrl_data.formats.renaming import format_advice
from rwrl_data.formats.request import Request
from rwrl_data.store.catalog import Entry, RawEpisode
from rwrl_data.store.layout import DISCOUNT

_ROLES = {"observations": "observations", "action": "actions", "reward": "rewards"}
_EPISODE_FILE = re.compile(r"episode_?\d+\.(hdf5|h5)")


class Aloha(Hdf5FolderReader):
    name, title, boundaries = "aloha", "ALOHA", "one a file"
    looks_like = "a folder of episode_N.hdf5"
    default_images = "encoded"

    @classmethod
    def recognises(cls, source: ArraySource, names: Collection[str]) -> bool:
        if not {"observations", "action"} <= set(source.names):
            return False
        with source.open() as container:
            # With rewards and plain pixels, the arrays are D4RL's.
            is_flat = "rewards" in map(standard_name, names) and not container.attributes().get(
                "compress"
            )
            return "qpos" in container.names("observations") and not is_flat

    @classmethod
    def _claims_file(cls, source: ArraySource, request: Request) -> bool:
        # A folder is never D4RL's, so there rewards don't matter.
        return cls.recognises(source, () if is_folder(request) else top_names(source, request))

    @classmethod
    def suggested(cls, place: Location, names_within: Sequence[str]) -> Location | None:
        return place if any(map(_EPISODE_FILE.fullmatch, names_within)) else None

    def check_kinds(self, sources: Sequence[ArraySource]) -> None:
        """There may be thousands. Each is checked when it is read."""

    def parts_of(self, sources: Sequence[ArraySource]) -> Sequence[Part]:
        return [_Files(self, self.request.name, [Group(source, "") for source in sources])]


class _Files(GroupedEpisodes):
    def arrays_of(self, container: Container, group: Group) -> Mapping[str, StoredArray]:
        arrays = container.arrays()
        arrays.pop("compress_len", None)  # A JPEG tells where it ends.
        for key, array in arrays.items():
            if key.startswith("observations/images/") and _holds_bytes(array):
                with wrap_errors(f"{key!r} at step 0"):
                    arrays[key] = OpenCvPictures(array)
                if not (self.request.options.format or container.attributes().get("compress")):
                    self.request.warn(
                        f"{self.name}: the cameras' rows are pictures, but the attribute "
                        "'compress' isn't set. They are taken to be OpenCV's, so red and blue are "
                        "exchanged. Check that with rwrl-data show. If the colours are right, pass "
                        f"{format_advice('aloha')}."
                    )
        return arrays

    def columns_of(self, arrays: Mapping[str, StoredArray], place: str) -> Columns:
        required = ("observations", "actions")
        columns = Columns(arrays, _ROLES, place, self.request, required=required)
        columns.warn_of(columns.doubtful_keys(), self.name, {"reward": "holds the rewards"})
        return columns

    def read(self, episode: Opened) -> RawEpisode:
        group, container, arrays, columns, rows = episode
        leaves = columns.read(arrays, 0, rows)
        info = container.attributes() | columns.read_facts(arrays)
        if group.source.file:
            info["file"] = group.source.file.name
        return leaves, Entry(rows, ending_of(leaves[DISCOUNT]), 0, False, info)


def _holds_bytes(array: StoredArray) -> bool:
    is_padded = len(array.shape) == 2 and array.dtype == np.uint8
    return (is_padded or (len(array.shape) == 1 and array.dtype.kind in "SO")) and array.shape[
        0
    ] > 0
