"""Priorities and parallel environments at a million walker steps, against peers."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import rwrl_data as rd
from benchmarks import data, peers
from benchmarks.measure import BATCH_SIZE, calls_per_second, report, samples_per_second

ENVS, ROLLOUT = 64, 32
PRIORITIES = np.random.default_rng(0).random((101, BATCH_SIZE), np.float32) + np.float32(1e-3)
Call = Callable[[], Any]


def run(_: Path) -> None:
    episodes = data.walker(1000).replace(observation=lambda o: np.hstack(list(o.values())))
    table, size = rd.transitions(episodes)[:], episodes.num_transitions
    steps = parallel_steps(table)
    one_lane, lanes = rd.ReplayBuffer(episodes, size), full_lanes(steps, size)

    name, others = "A prioritized draw of 256 and its update", prioritized_peers(table)
    rates = samples_per_second({name: draw_and_update(one_lane), **others}, rounds=7)
    for peer in others:
        report(name, rates[name], peer, rates[peer], at_least=2.5 if peer == "cpprb" else 1)

    others = adding_peers(table, steps)
    ours = {"`add` of 64 environments": add(lanes, steps), "add_step": add_step(lanes, steps)}
    rates = {x: ENVS * rate for x, rate in calls_per_second({**ours, **others}, rounds=7).items()}
    name = next(iter(ours))
    peers.report_against(name, rates[name], {peer: rates[peer] for peer in others}, 1)
    report("`add_step`, with float64 rewards", rates["add_step"], "`add`", rates[name])

    rollouts(table)

    draws = {"lanes": lambda: lanes.sample(BATCH_SIZE), "one": lambda: one_lane.sample(BATCH_SIZE)}
    rates = samples_per_second(draws, rounds=7)
    report("`sample` with 64 lanes", rates["lanes"], "one lane", rates["one"], at_least=0.85)

    growth(steps, lanes)
    long_episodes(table)
    drift()


def parallel_steps(
    table: rd.Transition, length: int = data.STEPS
) -> list[tuple[rd.Transition, np.ndarray]]:
    """One episode's time of 64 environments whose episodes end at different steps."""
    starts, offsets = np.arange(ENVS) * data.STEPS, np.arange(ENVS) * 15
    times = [(offsets + t) % length for t in range(length)]
    return [(rd.Transition(*(x[starts + t] for x in table[:5])), t == length - 1) for t in times]


def full_lanes(steps: list[Any], capacity: int) -> rd.ReplayBuffer:
    example = rd.Transition(*(x[0] for x in steps[0][0][:5]))
    buffer = rd.ReplayBuffer(example, capacity, num_envs=ENVS)
    warmed(add(buffer, steps), capacity)
    return buffer


def warmed(adding: Call, capacity: int) -> Call:
    """Full, so that no page is new, and back at the first of the steps."""
    for _ in range(-(-capacity // ENVS // data.STEPS) * data.STEPS + data.STEPS):
        adding()
    return adding


def add(buffer: rd.ReplayBuffer, steps: list[Any]) -> Call:
    cycle = itertools.cycle(steps)

    def call() -> None:
        step, last = next(cycle)
        buffer.add(step, last=last)

    return call


def add_step(buffer: rd.ReplayBuffer, steps: list[Any]) -> Call:
    cycle = itertools.cycle((x, x.reward.astype(float), x.discount == 0, y) for x, y in steps)

    def call() -> None:
        x, reward, terminated, truncated = next(cycle)
        ends = {"terminated": terminated, "truncated": truncated}
        buffer.add_step(x.observation, x.action, reward, x.next_observation, info={}, **ends)

    return call


def draw_and_update(buffer: rd.ReplayBuffer) -> Call:
    sampler, priorities = rd.Prioritized(rd.transitions(buffer)), itertools.cycle(PRIORITIES)
    return lambda: sampler.update(sampler.sample(BATCH_SIZE)[1], next(priorities))


def prioritized_peers(table: rd.Transition) -> dict[str, Call]:
    import cpprb
    import flashbax
    import jax
    import rlox
    import torch
    from torchrl.data import PrioritizedSampler

    arrays, size = peers.columns(table), len(table.reward)
    singles, doubles = itertools.cycle(PRIORITIES), itertools.cycle(PRIORITIES.astype(float))
    tensors, seeds = itertools.cycle(torch.from_numpy(PRIORITIES)), itertools.count()

    ring = peers.cpprb_buffer(table, size, cpprb.PrioritizedReplayBuffer)
    ring.add(**arrays)

    sampler = PrioritizedSampler(size, alpha=0.6, beta=0.4)
    storage = peers.torchrl_buffer(arrays, sampler=sampler, batch_size=BATCH_SIZE)

    rust = rlox.PrioritizedReplayBuffer(size, table.observation.shape[1], table.action.shape[1])
    for observation, action, reward, _, following in zip(*table[:5], strict=True):
        rust.push(observation, action, float(reward), False, False, following)

    items = flashbax.make_prioritised_item_buffer(size, 1, BATCH_SIZE, add_batches=True)
    first = {key: x[0] for key, x in arrays.items()}
    held = [jax.jit(items.add)(items.init(first), arrays), jax.random.key(0)]

    def jax_step(state: Any, key: Any, priorities: Any) -> Any:
        key, used = jax.random.split(key)
        drawn = items.sample(state, used)
        return items.set_priorities(state, drawn.indices, priorities), key, drawn

    jax_step, on_device = jax.jit(jax_step, donate_argnums=0), jax.numpy.asarray(PRIORITIES[0])

    def with_flashbax() -> None:
        *held[:], drawn = jax_step(*held, on_device)
        jax.block_until_ready(drawn)

    return {
        "cpprb": lambda: ring.update_priorities(ring.sample(BATCH_SIZE)["indexes"], next(singles)),
        "TorchRL": lambda: storage.update_priority(
            storage.sample(return_info=True)[1]["index"], next(tensors)
        ),
        "flashbax": with_flashbax,
        "rlox": lambda: rust.update_priorities(
            rust.sample(BATCH_SIZE, next(seeds))["indices"], next(doubles)
        ),
    }


def adding_peers(table: rd.Transition, steps: list[Any]) -> dict[str, Call]:
    import flashbax
    import jax
    import rlox
    from tensordict import TensorDict

    size, dicts = len(table.reward), [peers.columns(step) for step, _ in steps]
    ring, for_cpprb = peers.cpprb_buffer(table, size), itertools.cycle(dicts)

    storage = peers.torchrl_buffer(peers.columns(table))
    for_torchrl = itertools.cycle(TensorDict(x, batch_size=[ENVS]) for x in dicts)

    rust = rlox.ReplayBuffer(size, table.observation.shape[1], table.action.shape[1])
    for_rlox = itertools.cycle(
        (
            *(values.ravel() for values in (x.observation, x.next_observation, x.action, x.reward)),
            *(flags.astype(np.uint8) for flags in (x.discount == 0, last)),
        )
        for x, last in steps
    )

    # Its flat buffer stores each observation once, as ours does.
    flat = flashbax.make_flat_buffer(size, 1, BATCH_SIZE, add_batch_size=ENVS)
    on_device = [jax.device_put({k: x for k, x in d.items() if k != "next_obs"}) for d in dicts]
    state = [flat.init({key: x[0] for key, x in on_device[0].items()})]
    jax_add, for_flashbax = jax.jit(flat.add, donate_argnums=0), itertools.cycle(on_device)

    def with_flashbax() -> None:
        state[0] = jax.block_until_ready(jax_add(state[0], next(for_flashbax)))

    return {
        "cpprb": warmed(lambda: ring.add(**next(for_cpprb)), size),
        "TorchRL": lambda: storage.extend(next(for_torchrl)),
        "flashbax": warmed(with_flashbax, size),
        "rlox": warmed(lambda: rust.push_batch(*next(for_rlox)), size),
    }


def rollouts(table: rd.Transition) -> None:
    """32 steps of 64 environments in one call. About two episodes end in each."""
    import flashbax
    import jax
    import rlox
    from tensordict import TensorDict

    size, count = len(table.reward), ROLLOUT * ENVS
    steps = parallel_steps(table, data.STEPS // ROLLOUT * ROLLOUT)
    cut = [steps[at : at + ROLLOUT] for at in range(0, len(steps), ROLLOUT)]
    stacked = [
        (
            rd.Transition(*map(np.stack, zip(*(x[:5] for x, _ in part), strict=True))),
            np.stack([last for _, last in part]),
        )
        for part in cut
    ]
    buffer = rd.ReplayBuffer(rd.Transition(*(x[0] for x in table[:5])), size, num_envs=ENVS)
    for_us = itertools.cycle((x, x.discount == 0, last) for x, last in stacked)

    def add_steps() -> None:
        x, terminated, truncated = next(for_us)
        buffer.add_steps(*x[:3], x.next_observation, terminated=terminated, truncated=truncated)

    # The peers that know no environments take the rollout as so many transitions.
    dicts = [
        {key: values.reshape(count, *values.shape[2:]) for key, values in peers.columns(x).items()}
        for x, _ in stacked
    ]
    ring, for_cpprb = peers.cpprb_buffer(table, size), itertools.cycle(dicts)

    storage = peers.torchrl_buffer(peers.columns(table))
    for_torchrl = itertools.cycle(TensorDict(x, batch_size=[count]) for x in dicts)

    rust = rlox.ReplayBuffer(size, table.observation.shape[1], table.action.shape[1])
    for_rlox = itertools.cycle(
        (
            *(values.ravel() for values in (x.observation, x.next_observation, x.action, x.reward)),
            *(flags.ravel().astype(np.uint8) for flags in (x.discount == 0, last)),
        )
        for x, last in stacked
    )

    flat = flashbax.make_flat_buffer(size, 1, BATCH_SIZE, add_sequences=True, add_batch_size=ENVS)
    on_device = [
        jax.device_put({key: y for key, y in peers.columns(x).items() if key != "next_obs"})
        for x, _ in stacked
    ]

    def jax_add(state: Any, rollout: Any) -> Any:
        return flat.add(state, jax.tree.map(lambda x: x.swapaxes(0, 1), rollout))

    state = [flat.init({key: x[0, 0] for key, x in on_device[0].items()})]
    jax_add, for_flashbax = jax.jit(jax_add, donate_argnums=0), itertools.cycle(on_device)

    def with_flashbax() -> None:
        state[0] = jax.block_until_ready(jax_add(state[0], next(for_flashbax)))

    name = f"`add_steps` of {ROLLOUT} × {ENVS}"
    calls: dict[str, Call] = {
        name: add_steps,
        "cpprb": lambda: ring.add(**next(for_cpprb)),
        "TorchRL": lambda: storage.extend(next(for_torchrl)),
        "flashbax": with_flashbax,
        "rlox": lambda: rust.push_batch(*next(for_rlox)),
    }
    for call in calls.values():  # Full, so that no page is new.
        for _ in range(size // count + 1):
            call()
    rates = {x: count * rate for x, rate in calls_per_second(calls, rounds=7).items()}
    peers.report_against(name, rates.pop(name), rates, 1)


def growth(steps: list[Any], million: rd.ReplayBuffer) -> None:
    """Both sizes are far beyond the processor's caches."""

    def calls(buffer: rd.ReplayBuffer) -> dict[str, Call]:
        sampler, priorities = rd.Prioritized(rd.transitions(buffer)), itertools.cycle(PRIORITIES)
        keys = itertools.cycle(sampler.sample(BATCH_SIZE)[1] for _ in range(4000))
        for _ in range(4000):
            next(keys)
        return {
            "a uniform draw": lambda: buffer.sample(BATCH_SIZE),
            "a prioritized draw": lambda: sampler.sample(BATCH_SIZE),
            "an update": lambda: sampler.update(next(keys), next(priorities)),
            "`add`": add(buffer, steps),
        }

    large, small = calls(full_lanes(steps, 10 * million.capacity)), calls(million)
    limit = round(math.log(10 * million.capacity) / math.log(million.capacity), 2)
    for name in large:
        rates = calls_per_second({"large": large[name], "small": small[name]}, 0.25, 9)
        times = 1e6 / rates["large"], 1e6 / rates["small"]
        report(f"Ten million steps: {name}", times[0], "a million", times[1], "µs", at_most=limit)


def long_episodes(table: rd.Transition) -> None:
    """A call after each step of an episode that has had so many already."""
    step = rd.Transition(*(x[0] for x in table[:4]), table.observation[0])

    def calls(length: int) -> dict[str, Call]:
        buffer, collector = rd.ReplayBuffer(step, length), rd.Collector()
        view = rd.transitions(buffer, extras="return_to_go")
        for _ in range(length):
            buffer.add(step)
            collector.add(*step[:3], step.next_observation)
        return {
            "A step, and a draw with `return_to_go`": lambda: (buffer.add(step), view.sample(256)),
            "`take(ended=True)`": lambda: collector.take(ended=True),
        }

    long, short = calls(100_000), calls(10_000)
    for name in long:
        rates = calls_per_second({"long": long[name], "short": short[name]}, 0.25)
        times = 1e6 / rates["long"], 1e6 / rates["short"]
        report(f"{name}, in an episode of 100,000 steps", times[0], "10,000", times[1], "µs")


def drift() -> None:
    view, rng = rd.Table({"x": np.zeros(10**5)}), np.random.default_rng(0)
    sampler, fresh = rd.Prioritized(view), rd.Prioritized(view)
    for _ in range(10**4):
        sampler.update(rng.integers(len(view), size=10**4), 10 ** rng.uniform(-12, 12, 10**4))
    fresh.set_state(sampler.get_state())
    same = (sampler.sample(10**6, rng=0)[1] == fresh.sample(10**6, rng=0)[1]).sum()
    what = "After 10⁸ updates, draws that equal those of a tree summed afresh"
    report(what, same, "all draws", 10**6, "", at_least=1)
