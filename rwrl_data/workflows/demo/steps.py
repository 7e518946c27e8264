"""Record, stream, learn and score, with nothing to download."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from rwrl_data.datasets.dataset import load
from rwrl_data.environments.making import environment
from rwrl_data.files.atomic import atomic_file
from rwrl_data.support.arrays import Array
from rwrl_data.workflows.rollouts.evaluation import evaluate
from rwrl_data.workflows.rollouts.matching import environment_for
from rwrl_data.workflows.rollouts.recording import record
from rwrl_data.workflows.timing import time_batches

_EPISODES, _NOISE, _STEPS, _BATCH_SIZE, _SCORED_EPISODES = 20, 0.3, 4000, 256, 5


def demo(folder: Path, seed: int, say: Callable[[str], None]) -> None:
    """Leaves a dataset and a plot in `folder`, and tells of its progress through `say`."""
    say(f"Recording {_EPISODES} cartpole swing-ups by a scripted policy with noise ...")
    cartpole = environment(None, "cartpole", "swingup")
    dataset = record(
        cartpole, "swingup", folder, episodes=_EPISODES, num_shards=4, noise=_NOISE, seed=seed
    )

    say("Streaming the shards through rd.tf_dataset ...")
    from rwrl_data.pipelines.tfdata.datasets import tf_dataset
    from rwrl_data.workflows.demo.cloning import clone

    batches = tf_dataset(dataset, _BATCH_SIZE, flat=True, seed=seed)
    rate = time_batches("", lambda: batches, _BATCH_SIZE, seconds=1).transitions_per_second
    say(f"Cloning the policy: {_STEPS:,} steps on batches of {_BATCH_SIZE} ...")
    policy, losses = clone(iter(batches), _STEPS, seed)

    say("Scoring in the environment ...")
    scored = environment_for(dataset, flat=True, seed=seed + 1)
    returns = {
        "random": evaluate(scored, "random", episodes=_SCORED_EPISODES, seed=seed).returns,
        "recording": load(dataset).returns(),
        "learned": evaluate(scored, policy, episodes=_SCORED_EPISODES).returns,
    }
    _plot(folder / "demo.png", losses, returns)
    say("\nMean return (at most 1,000)")
    for name, values in returns.items():
        say(f"  {name + ' policy':<18}{values.mean():6.1f}  over {len(values)} episodes")
    say(f"\nLoader:  {rate:,.0f} transitions a second")
    say(f"Dataset: {dataset}\nPlot:    {(folder / 'demo.png').resolve()}")


def _plot(path: Path, losses: Array, returns: Mapping[str, Array]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(np.arange(50, len(losses) + 1, 50), losses.reshape(-1, 50).mean(axis=1))
    left.set(title="Behaviour cloning", xlabel="step", ylabel="squared error of the action")
    right.bar_label(
        right.bar(list(returns), [x.mean() for x in returns.values()], alpha=0.5),
        fmt="%.0f",
        padding=10,
    )
    for position, values in enumerate(returns.values()):
        right.plot(position + np.linspace(-0.2, 0.2, len(values)), values, ".", color="black")
    right.set(title="Cartpole swing-up (a dot is an episode)", ylabel="return", ylim=(0, 1000))
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=120)
