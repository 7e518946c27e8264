"""RLDS folders of TensorFlow Datasets."""

from rwrl_data.formats.dataset import Dataset
from rwrl_data.formats.files import Location


def find(given: Location, *, split: str | None, allow_missing: bool) -> Dataset | None:
    return None
