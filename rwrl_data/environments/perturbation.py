"""`perturb_spec`: a parameter of the model that moves between episodes."""

from typing import Any

import numpy as np

from rwrl_data.environments.domain import Domain
from rwrl_data.environments.options import Options
from rwrl_data.support.errors import warn

SCHEDULERS = (
    "constant",
    "random_walk",
    "drift_pos",
    "drift_neg",
    "cyclic_pos",
    "cyclic_neg",
    "uniform",
    "saw_wave",
)


class Schedule:
    """Decides the perturbed parameter's value in each episode."""

    def __init__(self, options: Options, domain: Domain, rng: np.random.Generator) -> None:
        self.param = options.choice("param", domain.parameters)
        self._scheduler = options.choice("scheduler", SCHEDULERS)
        self._period = options.count("period", default=1, minimum=1)
        defaults = domain.parameters[self.param]
        self._start, self._min, self._max, self._std = (
            options.number(key, getattr(defaults, key)) for key in ("start", "min", "max", "std")
        )
        if self._min > self._max:
            raise ValueError(
                f"perturb_spec's min {self._min:g} is above its max {self._max:g}. "
                f"For {self.param} they default to {defaults.min:g} and {defaults.max:g}."
            )
        if self._min == 0 and not self.param.endswith(("damping", "friction")):
            raise ValueError(f"{options.place('min')} must be above 0 for {self.param}.")
        self.value, self._rng, self._resets = self._start, rng, 0
        self._direction = -1 if self._scheduler.endswith("_neg") else 1
        self._is_start_given = options.get("start") is not None

    @classmethod
    def of(cls, spec: Any, domain: Domain, rng: np.random.Generator) -> "Schedule | None":
        keys = ("param", "scheduler", "period", "start", "min", "max", "std")
        options = Options.if_enabled("perturb_spec", spec, *keys)
        return cls(options, domain, rng) if options else None

    @property
    def has_memory(self) -> bool:
        return self._period > 1 if self._scheduler == "uniform" else self._scheduler != "constant"

    def warn_of_unused_start(self) -> None:
        bounds = f"{self._min:g} to {self._max:g}"
        if self._is_start_given and not self._min <= self._start <= self._max:
            warn(
                f"{self.param} is set to {self._start:g}, but is clipped to its range, {bounds}. "
                "To allow that value, give perturb_spec another 'min' or 'max'."
            )
        elif self._is_start_given and self._scheduler == "uniform" and self._min < self._max:
            warn(
                f"{self.param} is set to {self._start:g}, but the scheduler 'uniform' draws it "
                f"from {bounds}. To hold it at that value, use 'scheduler': 'constant'."
            )

    def advance(self) -> bool:
        """Called at each reset. Returns True if it set the value anew."""
        self._resets += 1
        if (self._resets - 1) % self._period:
            return False
        self.value = min(max(self._moved(), self._min), self._max)
        return True

    def _moved(self) -> float:
        if self._scheduler == "constant":
            return self.value
        if self._scheduler == "uniform":
            return float(self._rng.uniform(self._min, self._max))
        delta = float(self._rng.normal(0, self._std))
        if self._scheduler == "random_walk":
            return self.value + delta
        value = self.value + self._direction * abs(delta)
        at_end = value >= self._max if self._direction > 0 else value <= self._min
        if at_end and self._scheduler.startswith("cyclic"):
            return self._start
        if at_end and self._scheduler == "saw_wave":
            self._direction *= -1
        return value
