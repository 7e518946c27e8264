"""Stacks, windows, chunks and sequences as defined, in plain loops over `rd.Episode`s."""

import functools
import itertools

import numpy as np
import tree

import rwrl_data as rd
from tests.support import extras_of, random_episodes, reference_transitions, row, stack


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


def sequences(episodes, length, stride=1, across_episodes=False, **options):
    """Episodes need a transition each."""
    runs = []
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
        runs.append(rows)
    found, openings = [], set(itertools.accumulate(map(len, runs)))
    for rows in [list(itertools.chain(*runs))] if across_episodes else runs:
        for t in range(0, len(rows) - length + 1, stride):
            found.append(stack(rows[t : t + length]))
            found[-1].start_of_episode[1:] |= [
                across_episodes and at in openings for at in range(t + 1, t + length)
            ] or False
    return found


def observation_at(episode, t, history=None, flat=False):
    """Observation t, or the last that is stored, in a view's form."""
    steps = [row(episode.observation, max(t - back, 0)) for back in reversed(range(history or 1))]
    if flat:
        return np.concatenate([x.ravel().astype(np.float32) for x in tree.flatten(steps)])
    return stack(steps) if history else steps[0]


def with_history(episodes, history, flat=False, **options):
    """For each episode, a list of its transitions."""
    listed = reference_transitions(episodes, **options)
    for episode, steps in zip(episodes, listed, strict=True):
        for t, step in enumerate(steps):
            later = min(t + options.get("n_step", 1), len(steps))
            steps[t] = step._replace(
                observation=observation_at(episode, t, history, flat),
                next_observation=observation_at(episode, later, history, flat),
            )
    return listed


def chunks(episodes, horizon, before=0, stride=1, history=None, flat=False):
    """With the extras of ORDERED_BY, and `is_last`."""
    found = []
    for number, episode in enumerate(episodes):
        for t in range(0, len(episode), stride):
            covered = range(t - before, t - before + horizon)
            actions = [row(episode.action, min(max(at, 0), len(episode) - 1)) for at in covered]
            extras = {
                "timestep": np.int64(episode.first_step + t),
                "episode_index": np.int64(number),
            }
            extras["is_last"] = np.bool_(t == len(episode) - 1 and episode.ending != "unfinished")
            mask = np.array([0 <= at < len(episode) for at in covered])
            found.append(
                rd.Chunk(observation_at(episode, t, history, flat), stack(actions), mask, extras)
            )
    return found


CHUNK_EXTRAS = ("timestep", "episode_index", "is_last")


def windows_around(listed, length, before, stride, pad):
    """From each episode's list of transitions."""
    found = []
    for steps in listed:
        for t in range(0, len(steps), stride):
            covered = range(t - before, t - before + length)
            mask, window = np.array([0 <= at < len(steps) for at in covered]), []
            for at, is_real in zip(covered, mask, strict=True):
                step = steps[min(max(at, 0), len(steps) - 1)]
                edge = step._replace(reward=np.float32(0), discount=np.float32(0))
                window.append(step if is_real else edge if pad == "edge" else zeros_like(step))
            if pad or mask.all():
                *fields, extras = stack(window)
                found.append(rd.Window(*fields, mask, extras))
    return found


def assert_true_goals(batch, episodes, name="goal", **form):
    """The batch needs the extras `episode_index` and `timestep`, and windows `before=0`."""
    everything = [observation_at(x, t, **form) for x in episodes for t in range(len(x))]
    size, kinds = len(batch.reward), set()
    numbers, times = (np.reshape(batch.extras[x], (size, -1))[:, 0] for x in ORDERED_BY[::-1])
    for at, steps in enumerate(np.asarray(batch.extras[f"{name}_steps"]).tolist()):
        episode, goal = episodes[numbers[at]], row(batch.extras[name], at)
        t = times[at] - episode.first_step
        assert -1 <= steps <= len(episode) - (not episode.has_final_observation) - t
        possible = everything if steps == -1 else [observation_at(episode, t + steps, **form)]
        assert any(is_close(goal, other) for other in possible)
        kinds.add(np.sign(steps))
    return kinds


ORDERED_BY = ("timestep", "episode_index")


def is_close(found, expected):
    pairs = zip(tree.flatten(found), tree.flatten(expected), strict=True)
    return all(np.array_equal(x, np.asarray(y, np.asarray(x).dtype)) for x, y in pairs)


def offsets_that_explain(found, images, pad):
    """Every (dy, dx) by which padding and cropping [..., height, width, channels] gives `found`."""
    height, width = images.shape[-3:-1]
    padded = np.pad(images, [(0, 0)] * (images.ndim - 3) + [(pad, pad)] * 2 + [(0, 0)], "edge")
    return [
        (y - pad, x - pad)
        for y in range(2 * pad + 1)
        for x in range(2 * pad + 1)
        if np.array_equal(found, padded[..., y : y + height, x : x + width, :])
    ]


def pixel_episodes(side, lengths=(3, 1, 6)):
    rng = np.random.default_rng(0)
    return [
        rd.Episode(
            {"pixels": rng.integers(256, size=(n + 1, side, side + 1, 3), dtype=np.uint8),
             "state": rng.normal(size=(n + 1, 2)).astype(np.float32)},
            rng.normal(size=(n, 1)).astype(np.float32),
            rng.normal(size=n),
            np.ones(n),
        )
        for n in lengths
    ]  # fmt: skip


def as_a_buffer_holds(listed):
    """A buffer keeps only the steps that are transitions, and no info."""
    held = []
    for episode in listed:
        fields = {**vars(episode), "info": {}, "has_final_observation": True}
        if not episode.has_final_observation and episode.ending == "terminated":
            repeated = tree.map_structure(lambda x: np.r_[x, x[-1:]], episode.observation)
            fields["observation"] = repeated
        elif not episode.has_final_observation:
            for name in ("action", "reward", "discount", "extras"):
                fields[name] = tree.map_structure(lambda x: x[:-1], fields[name])
            if not len(fields["reward"]):
                continue
            fields["ending"] = episode.ending if fields["discount"][-1] else "terminated"
        held.append(rd.Episode(**fields))
    return held


def in_a_wrapped_buffer(listed):
    episodes = rd.Episodes.from_episodes(listed)
    buffer = rd.ReplayBuffer(episodes, episodes.num_transitions)
    for number in [0, 0, *range(len(episodes))]:
        buffer.extend(episodes[number : number + 1])
    return buffer


def composed_case(seed, text=True):
    """Episodes, a function from them to a view of history and windows, and its samples."""
    rng = np.random.default_rng(seed)
    listed = as_a_buffer_holds(random_episodes(seed, text=text and seed % 3))
    extras = extras_of(listed)
    options = {"history": [None, 1, 3][rng.integers(3)], "flat": seed % 3 == 0, "extras": extras}
    if seed % 2:
        expected = itertools.chain(*with_history(listed, n_step=3, **options))
        return listed, functools.partial(rd.transitions, n_step=3, **options), stack(expected)
    length, pad = int(rng.integers(1, 6)), [False, True, "edge"][rng.integers(3)]
    length = length if pad else min(length, len(listed[0]))
    before = int(rng.integers(length))
    span = {"length": length, "before": before, "stride": 2 if pad else 1, "pad": pad}
    expected = windows_around(with_history(listed, **options), **span)
    return listed, functools.partial(rd.windows, **span, **options), stack(expected)
