"""Frame stacks, windows and sequences by their definitions, in plain loops over `rd.Episode`s."""

import numpy as np
import tree

import rwrl_data as rd
from tests.support import reference_transitions, row, stack


def zeros_like(sample):
    return tree.map_structure(lambda x: np.full_like(x, "" if x.dtype == object else 0), sample)


def is_image(leaf):
    return leaf.dtype == np.uint8 and leaf.ndim >= 3


def with_images(episodes):
    """The same episodes with an image beside their observation."""
    rng = np.random.default_rng(0)

    def observation(episode):
        frames = rng.integers(256, size=(len(tree.flatten(episode.observation)[0]), 3, 4))
        return {"own": episode.observation, "pixels": frames.astype(np.uint8)}

    return [rd.Episode(**{**vars(x), "observation": observation(x)}) for x in episodes]


def stacked(episode, frames):
    """The episode with a stack in place of each image."""

    def leaf(rows):
        if not frames or not is_image(rows):
            return rows
        steps = [[max(t - back, 0) for back in reversed(range(frames))] for t in range(len(rows))]
        return rows[np.array(steps)]

    return tree.map_structure(leaf, episode.observation)


def transitions(episodes, frame_stack=None, **options):
    """For each episode, a list of its transitions."""
    listed = reference_transitions(episodes, **options)
    for episode, steps in zip(episodes, listed if frame_stack else (), strict=False):
        observation, n_step = stacked(episode, frame_stack), options.get("n_step", 1)
        for t, step in enumerate(steps):
            later = min(t + n_step, len(steps))
            if later == len(tree.flatten(observation)[0]):  # No final one: the last repeats.
                following = tree.map_structure(
                    lambda x, own: np.stack([*x[-1][1:], own[-1]]) if is_image(own) else x[-1, ...],
                    observation,
                    episode.observation,
                )
            else:
                following = row(observation, later)
            steps[t] = step._replace(observation=row(observation, t), next_observation=following)
    return listed


def windows(episodes, length, stride=1, pad=False, **options):
    found = []
    for steps in transitions(episodes, **options):
        for start in range(0, len(steps) if pad else len(steps) - length + 1, stride):
            real = steps[start : start + length]
            *fields, extras = stack(real + [zeros_like(real[0])] * (length - len(real)))
            found.append(rd.Window(*fields, np.arange(length) < len(real), extras))
    return found


def sequences(episodes, length, stride=1, **options):
    """Episodes need a transition each."""
    found = []
    for episode, steps in zip(episodes, transitions(episodes, **options), strict=True):
        last, extras = steps[-1], zeros_like(steps[-1].extras)
        own = {"timestep": last.extras["timestep"] + 1, "state": last.extras.get("next_state")}
        own["episode_index"] = last.extras["episode_index"]
        extras |= {name: value for name, value in own.items() if name in extras}
        closing = zeros_like(last)._replace(observation=last.next_observation, extras=extras)
        rows = [
            rd.Step(*x[:4], np.bool_(episode.first_step + t == 0), x.extras)
            for t, x in enumerate([*steps, closing])
        ]
        found += [stack(rows[t : t + length]) for t in range(0, len(rows) - length + 1, stride)]
    return found
