"""Writing and checking files of named arrays."""

import ast
import re
import shlex

import h5py
import numpy as np

import rwrl_data as rd
from tests.support import assert_same_episodes


def store(path, arrays, **options):
    """In the kind of file that the name says. For a name that ends in .dict, the arrays."""
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".dict":
        return arrays
    if path.suffix == ".npz":
        (np.savez_compressed if options else np.savez)(path, **arrays)
        return path
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, **(options if np.ndim(values) else {}))
    return path


def load(path, **options):
    """`rd.load`, once iterating and indexing are seen to give the same episodes."""
    episodes = rd.load(path, **options)
    assert_same_episodes(list(rd.open_dataset(path, **options)), episodes)
    dataset = rd.open_dataset(path, **options)
    backwards = [dataset[number] for number in reversed(range(len(dataset)))]
    assert_same_episodes(backwards[::-1], episodes)
    assert_same_episodes(rd.load(dataset), episodes)
    return episodes


def outline(episodes):
    """'3 truncated, 3 terminated'."""
    return ", ".join(f"{len(episode)} {episode.ending}" for episode in episodes)


def advice_in(message):
    """Each renaming that the message offers: for Python, and for the command line."""
    found = re.findall(r"rename=(\{.*?\}) \((--rename .*?)\)", str(message))
    return [(ast.literal_eval(python), shlex.split(flags)) for python, flags in found]
