"""Views on views: a normalizer, a random shift and goals."""

from pathlib import Path

import numpy as np

import rwrl_data as rd
from benchmarks import data
from benchmarks.measure import BATCH_SIZE, report, samples_per_second


def run(_: Path) -> None:
    episodes = data.walker(1000)
    normalized(episodes)
    goals(episodes)
    shifted()


def normalized(episodes: rd.Episodes) -> None:
    normalizer = rd.Normalizer.fit(episodes[:100])
    for name, flat in {"flat": True, "nested": False}.items():
        view = rd.transitions(episodes, flat=flat)
        ours, plain = (rd.batches(x, BATCH_SIZE).__next__ for x in (view.map(normalizer), view))
        rates = samples_per_second({"ours": ours, "plain": plain})
        what = f"`rd.batches(view.map(normalizer))`, {name}"
        report(what, rates["ours"], "without it", rates["plain"], at_least=0.7)


def goals(episodes: rd.Episodes) -> None:
    view, rng = rd.transitions(episodes, flat=True), np.random.default_rng(0)
    table, size = view[:], len(view)
    last_steps = np.cumsum(episodes.transition_counts) - 1

    def usual_goal(picks: np.ndarray) -> np.ndarray:
        last = last_steps[np.searchsorted(last_steps, picks)]
        future = np.minimum(picks + rng.geometric(0.01, BATCH_SIZE), last)
        kinds, others = rng.random(BATCH_SIZE), rng.integers(size, size=BATCH_SIZE)
        return table.observation[
            np.where(kinds < 0.2, picks, np.where(kinds < 0.7, future, others))
        ]

    def usual() -> list[np.ndarray]:
        picks = rng.integers(size, size=BATCH_SIZE)
        return [*(field[picks] for field in table[:5]), usual_goal(picks), usual_goal(picks)]

    ours = rd.goals(rd.goals(view), name="subgoal")
    ways = {
        "`rd.batches`": rd.batches(ours, BATCH_SIZE).__next__,
        "`view.sample(256)`": lambda: ours.sample(BATCH_SIZE, rng=rng),
    }
    rates = samples_per_second({**ways, "usual": usual})
    for name in ways:
        report(f"Two goals, {name}", rates[name], "the usual NumPy way", rates["usual"], at_least=3)


def shifted() -> None:
    frames = np.random.default_rng(0).integers(256, size=(501, 84, 84, 3), dtype=np.uint8)
    episode = rd.Episode(frames, np.zeros((500, 6), np.float32), np.zeros(500), np.ones(500))
    stacked = rd.transitions(rd.Episodes.from_episodes([episode] * 40), frame_stack=3)
    views = {"shifted": rd.random_shift(stacked), "stacked": stacked}
    rates = samples_per_second({n: rd.batches(x, BATCH_SIZE).__next__ for n, x in views.items()})
    what = "Three 84×84×3 frames with `rd.random_shift`"
    report(what, rates["shifted"], "stacking alone", rates["stacked"], at_least=0.8)
