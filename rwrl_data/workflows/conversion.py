"""Any format to our shards or to D4RL's HDF5, episode by episode."""

from pathlib import Path

from rwrl_data.formats.d4rl.reading import HDF5_SUFFIXES
from rwrl_data.formats.dataset import Dataset
from rwrl_data.formats.files import Location, PathLike
from rwrl_data.formats.rwrl.published import names_of_folder
from rwrl_data.formats.rwrl.writing import even_counts, write_dataset


def convert(
    dataset: Dataset,
    destination: PathLike,
    *,
    num_shards: int | None = None,
    overwrite: bool = False,
    compress: bool = False,
) -> list[str]:
    """Writes HDF5 if `destination` ends in .hdf5 or .h5, and otherwise a folder of shards.

    It returns a sentence for each kind of thing that the result doesn't hold.
    """
    target, metadata = Location.of(destination), dict(dataset.metadata)
    if dataset.files and (names := names_of_folder(dataset.files[0].parent)):
        metadata.setdefault("environment", names)  # The new place may not tell it.
    if target.name.lower().endswith(HDF5_SUFFIXES):
        from rwrl_data.formats.d4rl.writing import write_d4rl

        if num_shards is not None or compress or not target.is_local:
            raise ValueError("HDF5 is written as one plain, local file.")
        if target.exists() and not overwrite:
            raise FileExistsError(f"{target} exists. Name another file, or pass --overwrite.")
        lost = write_d4rl(dataset.raw_episodes(), dataset.layout, metadata, Path(target.path))
        return [*dataset.losses, *lost]
    if target.name.lower().endswith(".npz"):
        raise ValueError(f"{target}: npz is only read. Name a folder for shards, or an .hdf5 file.")
    counts = None
    if num_shards is not None:
        counts = even_counts(sum(1 for _ in dataset.raw_episodes()), num_shards)
    write_dataset(
        dataset.raw_episodes(),
        dataset.layout,
        metadata,
        target,
        episodes_per_shard=counts,
        overwrite=overwrite,
        compress=compress,
    )
    return list(dataset.losses)
