"""What a policy's mean return is compared with: a dataset's, a random policy's and an expert's."""

import contextlib
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes
from rwrl_data.datasets.dataset import Dataset, reader_of
from rwrl_data.support.arguments import real_number
from rwrl_data.workflows.rollouts.matching import mean_return

_MINARI_KEYS = ("ref_min_score", "ref_max_score")


def dataset_returns(dataset: Any) -> tuple[float | None, tuple[float, float] | None]:
    """The mean return of `dataset=`, and the reference returns that it states, if any."""
    if isinstance(dataset, numbers.Real):
        return real_number("dataset", dataset, -math.inf), None
    source = dataset if isinstance(dataset, Episodes) else reader_of(dataset)
    pieces = [source] if isinstance(source, Episodes) else source.pieces()
    return mean_return(pieces), _stated(source.metadata)


def reference_returns(reference: Any) -> tuple[float, float]:
    """`reference=` as the returns of a random policy and of an expert."""
    if not isinstance(reference, str | os.PathLike | Dataset | Episodes):
        return _checked(reference)
    source = reference if isinstance(reference, Episodes) else reader_of(reference)
    if stated := _stated(source.metadata):
        return stated
    raise ValueError(
        f"The dataset given as reference states no usable {' and '.join(_MINARI_KEYS)}, as some "
        "Minari sets do. Pass the two returns, as in reference=(random, expert)."
    )


def _stated(metadata: Mapping[str, Any]) -> tuple[float, float] | None:
    if isinstance(facts := metadata.get("minari"), Mapping):
        with contextlib.suppress(ValueError):
            return _checked([facts.get(key) for key in _MINARI_KEYS])
    return None


def _checked(pair: Any) -> tuple[float, float]:
    values = pair.tolist() if isinstance(pair, np.ndarray) else pair
    is_pair = isinstance(values, tuple | list) and len(values) == 2
    if not (
        is_pair
        and all(isinstance(x, numbers.Real) and math.isfinite(x) for x in values)
        and values[0] < values[1]
    ):
        raise ValueError(
            "reference must be a Minari dataset, or (random, expert): two finite mean returns, the "
            f"lower one first; not {pair!r}."
        )
    return float(values[0]), float(values[1])
