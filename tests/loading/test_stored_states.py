"""States that a release saved, with the batches that followed them there."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import tree

import rwrl_data as rd
from tests.support import counters, random_episodes

STORED = Path(__file__).parents[1] / "stored"


def ragged():
    return counters(*[1, 7, 40] * 5)


def wrapped_buffer():
    buffer = rd.ReplayBuffer(counters(3, 9), 30)
    buffer.extend(counters(2, 11, 1, 5, 8))
    return buffer


def stream(**options):
    return rd.stream(STORED / "ragged", 8, memory=30_000, **options)


def tokens():
    return rd.tokens(ragged(), rd.Discretizer.fit(rd.join(ragged()), num_bins=50), 3)


def ring_table():
    return rd.RingTable.from_table({"x": np.arange(50)}, 20)


ITERATORS = {
    "batches": lambda: rd.batches(rd.transitions(ragged(), n_step=3, flat=True), 8, seed=5),
    "batches of every dtype": lambda: rd.batches(rd.transitions(rd.load(STORED / "dataset")), 2),
    "batches of wide leaves": lambda: rd.batches(
        rd.transitions(rd.Episodes.from_episodes(random_episodes(3)), extras="note"), 4
    ),
    "batches with a drawn seed": lambda: rd.batches(rd.transitions(ragged()), 8, seed=None),
    "batches of a reader": lambda: rd.batches(rd.transitions(ragged()), 8, shard=(1, 3), epochs=2),
    "batches of windows": lambda: rd.batches(rd.windows(ragged(), 4, stride=2, pad=True), 8),
    "batches without last steps": lambda: rd.batches(
        rd.without_last_steps(rd.transitions(ragged())), 8
    ),
    "batches of pairs": lambda: rd.batches(rd.scaled(rd.paired(rd.transitions(ragged()))), 8),
    "batches of tokens": lambda: rd.batches(tokens(), 2),
    "batches of a table": lambda: rd.batches(rd.Table.from_episodes(ragged()), 8),
    "batches of a ring table": lambda: rd.batches(ring_table(), 8),
    "batches of a buffer": lambda: rd.batches(rd.transitions(wrapped_buffer(), n_step=2), 8),
    "batches of a buffer's windows": lambda: rd.batches(rd.windows(wrapped_buffer(), 3), 4),
    "passes over a buffer": lambda: rd.batches(rd.transitions(wrapped_buffer()), 8, epochs=4),
    "stream": lambda: stream(n_step=2, extras="episode_index"),
    "stream of windows": lambda: stream(length=3, stride=2, seed=None),
    "mix": lambda: rd.mix([rd.transitions(ragged()), rd.transitions(wrapped_buffer())], [3, 1], 8),
}


def composed():
    return rd.transitions(ragged(), history=2).map(negated).subset(slice(None, None, -2))


def negated(batch):
    return batch._replace(reward=-batch.reward)


COMPOSED = {
    "a map and a subset": lambda: rd.batches(composed(), 8),
    "a normalizer": lambda: rd.batches(composed().map(rd.Normalizer.fit(ragged())), 8),
    "goals": lambda: rd.batches(
        rd.goals(composed(), current=1, future=0, random=0).subset([5, 1, 9]).map(negated), 2
    ),
    "a stream of HDF5": lambda: rd.stream(STORED / "flat.hdf5", 8, memory=30_000),
    "a labelled mixture": lambda: rd.mix([composed()] * 2, [3, 1], 8, exact=False, label="source"),
}


def following(iterator):
    """The next batches' values as text. A pair's second sample is a draw, which may differ."""
    batches = (getattr(batch, "first", batch) for batch in itertools.islice(iterator, 3))
    return [
        repr(leaf.reshape(len(leaf), -1)[:, :4].tolist())
        for batch in batches
        for leaf in tree.flatten(batch)
    ]


@pytest.mark.parametrize("name", ITERATORS)
def test_a_stored_state_resumes_with_the_same_samples(name):
    saved, iterator = json.loads((STORED / "states.json").read_text())[name], ITERATORS[name]()
    iterator.set_state(saved["state"])
    assert following(iterator) == saved["following"]


@pytest.mark.parametrize("name", COMPOSED)
def test_a_stored_state_of_a_composed_view_resumes(name):
    saved, iterator = json.loads((STORED / "composed.json").read_text())[name], COMPOSED[name]()
    iterator.set_state(saved["state"])
    assert following(iterator) == saved["following"]
