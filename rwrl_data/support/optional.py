"""Packages that only some parts need."""

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """The module, or an `ImportError` that names the extra which brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module} ({error}). In rwrl_data's folder, run "
            f'`pip install ".[{extra}]"`.'
        ) from error
