"""Every kind of source, each holding the episodes that it is given. A new kind needs one line."""

import dataclasses
import pickle
from typing import Any, NamedTuple

import numpy as np

import rwrl_data as rd
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.frames.video import index_video
from rwrl_data.files.locations import Location
from tests.lerobot_files import picture, write_video


class Case(NamedTuple):
    source: Any
    episodes: list  # What went in.
    numbers: np.ndarray  # Their `episode_index`.


def true_episodes():
    """Random values, so a row from any other place shows. Every ending and a late start occur."""
    rng, listed = np.random.default_rng(0), []
    endings = ["truncated", "terminated", "unfinished", "terminated", "truncated", "truncated"]
    for number, (steps, ending) in enumerate(zip([5, 1, 3, 7, 2, 4], endings, strict=True)):
        observation = {
            "pixels": rng.integers(256, size=(steps + 1, 4, 5, 3), dtype=np.uint8),
            "state": rng.normal(size=(steps + 1, 2)).astype(np.float32),
        }
        action = rng.normal(size=(steps, 1)).astype(np.float32)
        discount = np.r_[np.ones(steps - 1), ending != "terminated"]
        extras = {"cost": rng.normal(size=steps).astype(np.float32)}
        facts = {"extras": extras, "ending": ending, "first_step": 2 * (number == 4)}
        listed.append(rd.Episode(observation, action, rng.normal(size=steps), discount, **facts))
    return listed


def decoy(episode):
    return dataclasses.replace(episode, reward=episode.reward + 100)


def interleaved(listed):
    """The episodes at the odd positions, among others."""
    return [x for episode in listed for x in (decoy(episode), episode)]


def for_a_split(listed):
    """Episodes whose `split(0.5)` has `listed` as its second part."""
    probe = heap([dataclasses.replace(listed[0], info={"n": n}) for n in range(2 * len(listed))])
    held_out, own = {info["n"] for info in probe.split(0.5)[1].info}, iter(listed)
    return [next(own) if n in held_out else decoy(listed[0]) for n in range(len(probe))]


def heap(listed):
    return rd.Episodes.from_episodes(listed)


def saved(listed, folder, cached=False, **options):
    rd.save(listed, folder / "data", num_shards=2, **options)
    return rd.open_dataset(folder / "data", cache=folder / "cache" if cached else None)


def cached(listed, folder):
    return rd.load(saved(listed, folder, cached=True))


def with_frames(listed, frames_of):
    """`frames_of` gives the `Frames` for episode n's pixels."""
    return [
        dataclasses.replace(
            x, observation={**x.observation, "pixels": frames_of(n, x.observation["pixels"])}
        )
        for n, x in enumerate(listed)
    ]


def as_png(listed):
    return heap(
        with_frames(
            listed, lambda _, x: Frames.of_pictures([picture(y) for y in x], x.shape[1:], x.dtype)
        )
    )


def in_a_video(listed, folder):
    """One lossless H.264 file with few key frames, which all episodes share."""
    frames = [x.observation["pixels"] for x in listed]
    write_video(folder / "all.mp4", np.concatenate(frames), "h264, lossless")
    video, _ = index_video(Location.of(folder / "all.mp4").pinned())
    firsts = np.cumsum([0, *map(len, frames)])
    return heap(with_frames(listed, lambda n, x: Frames(video, video.addresses(firsts[n], len(x)))))


def encoded(listed, folder, format=None, **options):
    rd.save(as_png(listed), folder / "data", format=format, compress=options.pop("compress", False))
    return rd.Episodes(rd.load(folder / "data", images="encoded", **options)._store)


def unpickled(source):
    return pickle.loads(pickle.dumps(source))


def block(listed, folder):
    blocks = []
    options = {"view": lambda x: blocks.append(x) or rd.transitions(x), "shard": (1, 2)}
    with rd.stream(saved(interleaved(listed), folder), 1, **options) as loader:
        next(loader)
    return blocks[-1]


def wrapped_buffer(listed, _):
    """Filled step by step, past its capacity. A late start can only come by `extend`."""
    buffer = rd.ReplayBuffer(heap(listed)[:0], sum(map(len, listed)))
    for episode in [*map(decoy, listed[:4]), *listed]:
        if episode.first_step:
            buffer.extend(heap([episode]))
            continue
        for t in range(len(episode)):
            now, then = ({k: x[at] for k, x in episode.observation.items()} for at in (t, t + 1))
            step = now, episode.action[t], episode.reward[t], then
            ends = {episode.ending.value: True} if t == len(episode) - 1 else {}
            ends.pop("unfinished", None)
            buffer.add_step(*step, info={"cost": episode.extras["cost"][t]}, **ends)
    return buffer


def odd(listed):
    return np.arange(2 * len(listed)) % 2 == 1


def unsorted(listed, make):
    order = np.array([3, 0, 5, 1, 4, 2])
    return make([listed[n] for n in order])[np.argsort(order)]


# Each is a function of the episodes and an empty folder.
IN_MEMORY = {
    "heap": lambda x, _: heap(x),
    "slice": lambda x, _: heap([decoy(x[0]), *x, decoy(x[1])])[1:-1],
    "selected": lambda x, _: heap(interleaved(x))[odd(x)],
    "split": lambda x, _: heap(for_a_split(x)).split(0.5)[1],
    "concatenated": lambda x, _: heap(x[:2]) + heap(x[2:]),
    "unpickled": lambda x, _: unpickled(heap([x[0], *x])[1:]),
    "cached": cached,
    "cached split": lambda x, at: cached(for_a_split(x), at).split(0.5)[1],
    "cached unsorted": lambda x, at: unsorted(x, lambda y: cached(y, at)),
    "cached unpickled": lambda x, at: unpickled(cached(interleaved(x), at)[1::2]),
    "encoded": encoded,
    "encoded RLDS slice": lambda x, at: encoded([x[3], *x], at, "rlds")[1:],
    "encoded and held, unpickled": lambda x, at: unpickled(encoded(x, at, compress=True)),
    "encoded cached unsorted": lambda x, at: unsorted(
        x, lambda y: encoded(y, at, compress=True, cache=at / "c")
    ),
    "encoded in part": lambda x, at: heap(x[:2]) + encoded(x[2:], at),
    "encoded video, selected": lambda x, at: in_a_video(interleaved(x), at)[odd(x)],
    "block": block,
    "wrapped buffer": wrapped_buffer,
    "unpickled buffer": lambda x, at: unpickled(wrapped_buffer(x, at)),
}
ON_DISK = {
    "dataset": saved,
    "encoded dataset split": lambda x, at: saved(as_png(for_a_split(x)), at).split(0.5)[1],
    "encoded cached dataset": lambda x, at: saved(as_png(x), at, cached=True),
    "cached dataset": lambda x, at: saved(x, at, cached=True),
    "dataset slice": lambda x, at: saved([decoy(x[0]), *x], at)[1:],
    "dataset selected twice": lambda x, at: saved([x[0], *interleaved(x)], at)[1:][odd(x)],
    "dataset split": lambda x, at: saved(for_a_split(x), at).split(0.5)[1],
    "gzipped dataset unsorted": lambda x, at: unsorted(x, lambda y: saved(y, at, compress=True)),
    "cached dataset split": lambda x, at: saved(for_a_split(x), at, cached=True).split(0.5)[1],
    "unpickled dataset slice": lambda x, at: unpickled(saved(interleaved(x), at)[1::2]),
}


def case(kind, folder):
    listed = true_episodes()
    numbers = np.flatnonzero(odd(listed)) if kind == "block" else np.arange(len(listed))
    return Case({**IN_MEMORY, **ON_DISK}[kind](listed, folder), listed, numbers)
