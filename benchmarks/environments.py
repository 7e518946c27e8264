"""Our environments against the same dm_control tasks, over whole episodes with their resets."""

import functools
import time
from pathlib import Path
from typing import Any

import numpy as np

import rwrl_data as rd
from benchmarks.measure import report
from rwrl_data.environments.simulator import suite

TASKS = {"cartpole": "swingup", "walker": "walk", "quadruped": "walk", "humanoid": "walk"}
EPISODES, TURN = 4, 50


def run(_: Path) -> None:
    for domain, task in TASKS.items():
        for challenge, target in (("none", 0.9), ("easy", 0.7)):
            ours = rd.environment(challenge, domain, task, seed=0)
            rates = steps_per_second([ours, suite.load(domain, task, {"random": 0})])
            what = f"{domain}, {'no' if challenge == 'none' else challenge} challenge"
            report(what, rates[0], "dm_control", rates[1], at_least=target)
    for domain, episodes in (("cartpole", 100), ("walker", 40)):
        evaluation(domain, episodes)


def evaluation(domain: str, episodes: int) -> None:
    """The time includes starting the second process."""
    env = rd.environment("easy", domain, TASKS[domain], seed=0)
    calls = {
        str(n): functools.partial(rd.evaluate, env, "random", episodes=episodes, workers=n)
        for n in (1, 2)
    }
    seconds = {name: [] for name in calls}
    for name in [*calls] * 3:
        began = time.perf_counter()
        calls[name]()
        seconds[name].append(time.perf_counter() - began)
    one, two = (episodes / np.median(found) for found in seconds.values())
    what = f"`rd.evaluate`, {episodes} {domain} episodes, `workers=2`"
    report(what, two, "one worker", one, at_least=1.6)


def steps_per_second(environments: list[Any]) -> list[float]:
    """They take short turns, or the machine's noise would swamp the ratio."""
    spec = environments[0].action_spec()
    size = (EPISODES * 1001, *spec.shape)  # A step after an episode's last one is the reset.
    actions = np.random.default_rng(0).uniform(spec.minimum, spec.maximum, size)
    seconds = [0.0] * len(environments)
    for start in range(0, len(actions), TURN):
        for number, environment in enumerate(environments):
            began = time.perf_counter()
            for action in actions[start : start + TURN]:
                environment.step(action)
            seconds[number] += time.perf_counter() - began
    return [len(actions) / spent for spent in seconds]
