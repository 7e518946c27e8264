"""For programs that import these names by module, as users of Bazel's `//:formats` do."""

from rwrl_data.datasets.saving import save

__all__ = ["save"]
