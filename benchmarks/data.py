"""Synthetic data with the published sets' shapes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import rwrl_data as rd
from rwrl_data.core.episodes import episode_store
from rwrl_data.files.locations import Location
from rwrl_data.formats.rwrl.writing import write
from rwrl_data.formats.writer import Content, Target

DUMMIES = {f"dummy-{number}": 1 for number in range(10)}
WALKER = {"height": 1, "orientations": 14, "velocity": 9, **DUMMIES}
HUMANOID = {
    "com_velocity": 3,
    "extremities": 12,
    "head_height": 1,
    "joint_angles": 21,
    "torso_vertical": 3,
    "velocity": 27,
}
STEPS = 1000


def episodes(count: int, widths: dict[str, int], actions: int) -> Iterator[rd.Episode]:
    """Random values. The action's first component is the episode's number, to measure mixing."""
    rng = np.random.default_rng(0)
    for number in range(count):
        action = rng.random((STEPS, actions), np.float32)
        action[:, 0] = number
        observation = {key: rng.random((STEPS + 1, w), np.float32) for key, w in widths.items()}
        yield rd.Episode(observation, action, rng.random(STEPS, np.float32), np.ones(STEPS))


def walker(count: int) -> rd.Episodes:
    return rd.Episodes.from_episodes(episodes(count, WALKER, 6))


def walker_folder(root: Path) -> Path:
    """2,000 episodes in 40 shards. Like the published sets, they have no manifest."""
    folder = root / "combined_challenge_easy/walker/walk/offline_rl_challenge_hard"
    if not folder.exists():
        rd.save(walker(2000), folder, num_shards=40)
        (folder / "rwrl_data.json").unlink()
    return folder


def humanoid_folder(root: Path, count: int, num_shards: int) -> Path:
    """Without a manifest. It is written episode by episode, from 50 different ones."""
    folder = root / f"humanoid_{count}"
    if not folder.exists():
        some = rd.Episodes.from_episodes(episodes(50, HUMANOID, 21))
        raw = (episode_store(some).episode(n % 50) for n in range(count))
        content = Content(raw, some.layout, {}, lambda: count)
        write(content, Target(Location.of(folder), num_shards=num_shards))
        (folder / "rwrl_data.json").unlink()
    return folder
