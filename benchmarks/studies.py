"""Summed costs, sequences across episodes and several batches at once, at a million steps."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import rwrl_data as rd
from benchmarks import data, peers
from benchmarks.measure import BATCH_SIZE, calls_per_second, report, samples_per_second

LANES, LENGTH, UPDATES = 16, 64, 20


def run(_: Path) -> None:
    flat = data.walker(1008).replace(observation=lambda o: np.hstack(list(o.values())))
    episodes = flat.map(lambda x: dataclasses.replace(x, extras={"cost": x.reward.round()}))
    table = rd.transitions(flat)[:]
    summed_cost(episodes)
    for batch_size in (16, BATCH_SIZE):
        sequences(flat, table, batch_size)
    several_batches(flat, table)


def summed_cost(episodes: rd.Episodes) -> None:
    plain, summed = (rd.transitions(episodes, n_step=5, sums=x) for x in ((), "cost"))
    ways: dict[str, Callable[[Any], Callable[[], Any]]] = {
        "`rd.batches`": lambda view: rd.batches(view, BATCH_SIZE).__next__,
        "`view.sample(256)`": lambda view: lambda: view.sample(BATCH_SIZE),
    }
    for name, way in ways.items():
        rates = samples_per_second({"summed": way(summed), "plain": way(plain)}, rounds=9)
        what = f"{name} with `n_step=5` and a summed cost"
        report(what, rates["summed"], "without it", rates["plain"], at_least=0.85)


def sequences(episodes: rd.Episodes, table: rd.Transition, batch_size: int) -> None:
    """The peers get the same five fields, and like ours their sequences pass episodes' ends."""
    import flashbax
    from torchrl.data import SliceSampler

    size = len(table.reward)
    buffer = rd.ReplayBuffer(episodes, size, num_envs=LANES)
    view = rd.sequences(buffer, LENGTH, across_episodes=True)
    columns = {key: x for key, x in peers.columns(table).items() if key != "next_obs"}
    columns["first"] = np.arange(size) % data.STEPS == 0

    sampler = SliceSampler(slice_len=LENGTH, traj_key="lane", cache_values=True)
    lanes = {**columns, "lane": np.arange(size) // (size // LANES)}
    storage = peers.torchrl_buffer(lanes, sampler=sampler, batch_size=LENGTH * batch_size)

    theirs = flashbax.make_trajectory_buffer(
        LANES, batch_size, LENGTH, 1, LENGTH, max_length_time_axis=size // LANES
    )
    by_lane = {key: x.reshape(LANES, -1, *x.shape[1:]) for key, x in columns.items()}
    state = theirs.add(theirs.init({key: x[0] for key, x in columns.items()}), by_lane)
    with_flashbax = peers.jitted_draws(theirs, state)

    ours = {"ours": lambda: view.sample(batch_size)}
    others = {"TorchRL's slice sampler": storage.sample, "flashbax": with_flashbax}
    rates = {x: batch_size * y for x, y in calls_per_second(ours | others, rounds=7).items()}
    for peer, target in zip(others, (3, 1), strict=True):
        what = f"{batch_size} sequences of 64 across episodes, from 16 lanes"
        report(what, rates["ours"], peer, rates[peer], at_least=target)


def several_batches(episodes: rd.Episodes, table: rd.Transition) -> None:
    view, draw = rd.transitions(episodes), peers.rlox_sampler(table)
    shape, buffer = (UPDATES, BATCH_SIZE), rd.ReplayBuffer(episodes, len(view))
    ours = {
        "`view.sample((20, 256))`": lambda: view.sample(shape),
        "`buffer.sample((20, 256))`": lambda: buffer.sample(shape),
    }
    rates = samples_per_second({**ours, "rlox": lambda: [draw() for _ in range(UPDATES)]}, rounds=7)
    for name in ours:
        theirs = UPDATES * rates["rlox"]
        report(name, UPDATES * rates[name], "twenty draws of rlox", theirs, at_least=2)
