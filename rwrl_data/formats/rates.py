"""How many steps a second a dataset has, where its metadata tells."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any


def steps_per_second(metadata: Mapping[str, Any]) -> float | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        if "lerobot" in metadata:
            rate = float(metadata["lerobot"]["fps"])
        else:
            rate = float(
                json.loads(metadata["robomimic"]["env_args"])["env_kwargs"]["control_freq"]
            )
        return rate if 0 < rate < float("inf") else None
    return None
