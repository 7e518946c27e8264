"""Minari datasets."""

from rwrl_data.formats.dataset import Dataset
from rwrl_data.formats.files import Location


def find(given: Location) -> Dataset | None:
    return None
