"""Keeping two formats out of one folder, where one dataset would hide the other."""

from rwrl_data.formats.files import Location

_MARKS = {
    "shards": ("rwrl_data.json",),
    "rlds": ("dataset_info.json",),
    "minari": ("data/main_data.hdf5", "data/0/metadata.json", "main_data.hdf5", "0/metadata.json"),
}


def refuse_other_formats(folder: Location, own: str) -> None:
    for name, marks in _MARKS.items():
        if name != own and any((folder / mark).exists() for mark in marks):
            raise FileExistsError(
                f"{folder} holds a dataset of the format {name!r}, which one of {own!r} doesn't "
                "replace. Name another folder."
            )
