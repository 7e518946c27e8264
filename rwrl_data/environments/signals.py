"""What `delay_spec` and `noise_spec` do to actions, observations and rewards, in order."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.environments.options import Options
from rwrl_data.environments.stages import Chain, Clip, Delay, Drop, Gaussian, Repeat, Stage, Stick

_DELAYED = ("actions", "observations", "rewards")
_RUN_KEYS = ("observations_prob", "observations_steps", "actions_prob", "actions_steps")


class Signals(NamedTuple):
    action: Stage
    observation: Stage
    reward: Stage
    has_delay: bool


def signals(
    delay_spec: Any,
    noise_spec: Any,
    action_spec: Any,
    observation_size: int,
    rngs: Iterator[np.random.Generator],
) -> Signals:
    delays = Options.if_enabled("delay_spec", delay_spec, *_DELAYED)
    noises = Options("noise_spec", noise_spec, ("gaussian", "dropped", "stuck", "repetition"))

    def noise(name: str, *keys: str) -> Options:
        return Options.if_enabled(noises.place(name), noises.get(name), *keys)

    gaussian = noise("gaussian", "actions", "observations")
    dropped, stuck = noise("dropped", *_RUN_KEYS), noise("stuck", *_RUN_KEYS)
    repetition = noise("repetition", "actions_prob", "actions_steps")
    sizes = {"actions": action_spec.shape[0], "observations": observation_size}

    def delay(signal: str) -> Stage | None:
        return Delay(steps) if (steps := delays.count(signal)) else None

    # Each stage takes a generator even if it is off, so that it doesn't change the others' noise.
    def add_noise(signal: str) -> Stage | None:
        std, rng = gaussian.number(signal), next(rngs)
        return Gaussian(std, sizes[signal], rng) if std else None

    def runs(stage: Any, options: Options, signal: str, *size: int) -> Stage | None:
        probability, rng = options.number(f"{signal}_prob", high=1), next(rngs)
        steps = options.count(f"{signal}_steps", default=1, minimum=int(probability > 0))
        return stage(probability, steps, *size, rng) if probability else None

    def faults(signal: str) -> list[Stage | None]:
        return [
            runs(Drop, dropped, signal, sizes[signal]),
            runs(Stick, stuck, signal, sizes[signal]),
        ]

    return Signals(
        action=Chain(
            delay("actions"),
            add_noise("actions"),
            Clip(action_spec.minimum, action_spec.maximum) if gaussian else None,
            *faults("actions"),
            runs(Repeat, repetition, "actions"),
        ),
        observation=Chain(
            add_noise("observations"), *faults("observations"), delay("observations")
        ),
        reward=Chain(delay("rewards")),
        has_delay=any(map(delays.count, _DELAYED)),
    )
