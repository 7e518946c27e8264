"""For programs that import these names by module, as users of Bazel's `//:formats` do."""

from rwrl_data.datasets.dataset import Dataset, load, open_dataset

__all__ = ["Dataset", "load", "open_dataset"]
