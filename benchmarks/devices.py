"""Drawing inside `jax.lax.scan`, on JAX's default device, against flashbax there."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import flashbax
import jax

import rwrl_data as rd
from benchmarks import data, peers
from benchmarks.measure import BATCH_SIZE, report, samples_per_second

STEPS = 200


def scanned(draw: Callable[[Any, Any], Any], source: Any) -> Callable[[], Any]:
    """Each batch becomes the loop's carry, so that the compiler can leave none of it out."""

    @jax.jit
    def train(source: Any, key: Any) -> Any:
        def step(before: Any, key: Any) -> tuple[Any, None]:
            return jax.tree.map(jax.numpy.maximum, before, draw(source, key)), None

        return jax.lax.scan(step, draw(source, key), jax.random.split(key, STEPS - 1))[0]

    return lambda: jax.block_until_ready(train(source, jax.random.key(0)))


def run(_: Path) -> None:
    episodes = data.walker(1000)
    view = rd.transitions(episodes, flat=True)
    arrays = peers.columns(view[:])
    buffer = flashbax.make_item_buffer(len(view), 1, BATCH_SIZE, add_batches=True)
    state = buffer.add(buffer.init({key: x[0] for key, x in arrays.items()}), arrays)
    ways = {
        "ours": scanned(lambda x, key: x.sample(BATCH_SIZE, rng=key), rd.to_device(view, "jax")),
        "flashbax": scanned(lambda x, key: buffer.sample(x, key).experience, state),
    }
    ours, theirs = (STEPS * rate for rate in samples_per_second(ways).values())
    report("`rd.to_device`, in `jax.lax.scan`", ours, "flashbax", theirs, at_least=1.3)
    for name, held in {"transitions": view, "windows of 20": rd.windows(episodes, 20)}.items():
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(rd.to_device(held, "jax")))
        report(
            f"Device memory, {name}",
            size / 1e6,
            "the data",
            episodes.nbytes / 1e6,
            "MB",
            at_most=1.1,
        )
