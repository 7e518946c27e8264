"""The replay buffer at a million walker steps, against peers."""

import itertools
from pathlib import Path

import numpy as np

import rwrl_data as rd
from benchmarks import data, peers
from benchmarks.measure import (
    BATCH_SIZE,
    calls_per_second,
    in_fresh_process,
    report,
    report_copies,
    samples_per_second,
)

FRAMES = """
import numpy as np, rwrl_data as rd
frame = np.ones((84, 84, 3), np.uint8)
step = rd.Transition(frame, np.zeros(6, np.float32), 0.0, 1.0, frame)
before = peak()
buffer = rd.ReplayBuffer(step, 100_000)
for number in range(120_000):
    buffer.add(step, last=number % 250 == 0)
print((peak() - before) / 1e6, 100_000 * frame.nbytes / 1e6)
"""


def run(_: Path) -> None:
    episodes = data.walker(1000).replace(observation=lambda o: np.hstack(list(o.values())))
    buffer = rd.ReplayBuffer(episodes, episodes.num_transitions)
    table = rd.transitions(episodes)[:]
    sampling(buffer, table)
    windows(buffer, table)
    adding(buffer, episodes, table)
    returns(episodes)
    held, raw = in_fresh_process(FRAMES)
    report("100,000 frames of 84×84×3", held, "their bytes", raw, "MB", at_most=1.05)


def sampling(buffer: rd.ReplayBuffer, table: rd.Transition) -> None:
    others = peers.samplers(table)
    name, five_steps = "`buffer.sample(256)`", rd.transitions(buffer, n_step=5)
    ours = {name: lambda: buffer.sample(BATCH_SIZE), "n": lambda: five_steps.sample(BATCH_SIZE)}
    rates = samples_per_second({**ours, **others}, rounds=7)
    peers.report_against(name, rates[name], {peer: rates[peer] for peer in others}, 2)
    report("The same with `n_step=5`", rates["n"], "one step", rates[name], at_least=0.5)
    report_copies({name: (rates[name], ours[name]())})


def windows(buffer: rd.ReplayBuffer, table: rd.Transition) -> None:
    from torchrl.data import SliceSampler

    columns = {**peers.columns(table), "episode": np.arange(len(table.reward)) // data.STEPS}
    sampler = SliceSampler(slice_len=32, traj_key="episode", cache_values=True)
    theirs = peers.torchrl_buffer(columns, sampler=sampler, batch_size=32 * BATCH_SIZE)
    view, rng = rd.windows(buffer, 32), np.random.default_rng(0)
    rates = samples_per_second(
        {"ours": lambda: view.sample(BATCH_SIZE, rng=rng), "theirs": theirs.sample}
    )
    report("Windows of 32", rates["ours"], "TorchRL's slice sampler", rates["theirs"], at_least=3)
    report_copies({"Windows of 32": (rates["ours"], view.sample(BATCH_SIZE))})


def adding(buffer: rd.ReplayBuffer, episodes: rd.Episodes, table: rd.Transition) -> None:
    steps = list(rd.transitions(episodes[:3]))
    ours, theirs = itertools.cycle(steps), itertools.cycle(map(peers.columns, steps))
    ring = peers.cpprb_buffer(table, len(buffer))
    ring.add(**peers.columns(table))
    rates = calls_per_second(
        {"ours": lambda: buffer.add(next(ours)), "cpprb": lambda: ring.add(**next(theirs))}
    )
    report("`buffer.add`", rates["ours"], "cpprb", rates["cpprb"], at_least=1)


def returns(episodes: rd.Episodes) -> None:
    rewards = [episode.reward for episode in episodes]

    def loop() -> list[float]:
        totals = []
        for steps in rewards:
            total, weight = 0.0, 1.0
            for reward in steps:
                total, weight = total + weight * reward, weight * 0.99
            totals.append(total)
        return totals

    # A fresh slice has nothing that an earlier call could have kept.
    ways = {
        "first call": lambda: episodes[:].returns(gamma=0.99),
        "later calls": lambda: episodes.returns(gamma=0.99),
    }
    rates = calls_per_second({**ways, "loop": loop})
    for name in ways:
        report(
            f"Discounted returns of 1,000 episodes, {name}",
            rates[name],
            "a loop over steps",
            rates["loop"],
            at_least=50,
        )
