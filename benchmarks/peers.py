"""Other libraries' replay buffers, filled with the same transitions, each on its fast path."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import rwrl_data as rd
from benchmarks.data import STEPS
from benchmarks.measure import BATCH_SIZE, report


def columns(flat: rd.Transition) -> dict[str, np.ndarray]:
    return dict(zip(("obs", "act", "rew", "done", "next_obs"), flat[:5], strict=True))


def cpprb_buffer(flat: rd.Transition, capacity: int, kind: Any = None) -> Any:
    import cpprb

    shapes = {key: {"shape": x.shape[1:] or 1} for key, x in columns(flat).items()}
    return (kind or cpprb.ReplayBuffer)(capacity, shapes, default_dtype=np.float32)


def torchrl_buffer(arrays: dict[str, np.ndarray], **options: Any) -> Any:
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    size = len(arrays["obs"])
    buffer = ReplayBuffer(storage=LazyTensorStorage(size), **options)
    buffer.extend(TensorDict(arrays, batch_size=[size]))
    return buffer


def flashbax_sampler(arrays: dict[str, np.ndarray]) -> Callable[[], Any]:
    import flashbax

    buffer = flashbax.make_item_buffer(len(arrays["obs"]), 1, BATCH_SIZE, add_batches=True)
    state = buffer.add(buffer.init({key: x[0] for key, x in arrays.items()}), arrays)
    return jitted_draws(buffer, state)


def jitted_draws(buffer: Any, state: Any) -> Callable[[], Any]:
    """For any of flashbax's buffers."""
    import jax

    keys = [jax.random.key(0)]

    @jax.jit
    def draw(state: Any, key: Any) -> Any:
        key, used = jax.random.split(key)
        return buffer.sample(state, used).experience, key

    def sample() -> Any:
        batch, keys[0] = draw(state, keys[0])
        return jax.block_until_ready(batch)

    return sample


def rlox_sampler(flat: rd.Transition) -> Callable[[], Any]:
    from rlox import OfflineDatasetBuffer

    values = (x.ravel() for x in (flat.observation, flat.next_observation, flat.action))
    truncated = np.arange(1, len(flat.reward) + 1) % STEPS == 0
    flags = (x.astype(np.uint8) for x in (flat.discount == 0, truncated))
    buffer, seeds = OfflineDatasetBuffer(*values, flat.reward, *flags), itertools.count()
    return lambda: buffer.sample(BATCH_SIZE, next(seeds))


def samplers(flat: rd.Transition) -> dict[str, Callable[[], Any]]:
    arrays = columns(flat)
    ring = cpprb_buffer(flat, len(flat.reward))
    ring.add(**arrays)
    return {
        "cpprb": lambda: ring.sample(BATCH_SIZE),
        "TorchRL": torchrl_buffer(arrays, batch_size=BATCH_SIZE).sample,
        "flashbax": flashbax_sampler(arrays),
        "rlox": rlox_sampler(flat),
    }


def report_against(what: str, rate: float, peers: dict[str, float], target: float) -> None:
    """A row for each peer. The target holds for the fastest."""
    for name, theirs in peers.items():
        report(what, rate, name, theirs, at_least=target if theirs == max(peers.values()) else None)
