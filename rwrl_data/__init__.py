"""Offline reinforcement learning data: episodes in, learner-ready batches out.

The examples in the docstrings follow `import numpy as np`, `import rwrl_data as rd` and
`from rwrl_data import rwrl`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rwrl_data.core.episode import Episode
from rwrl_data.core.episodes import Episodes
from rwrl_data.core.samples import Chunk, Pair, Step, Transition, Window
from rwrl_data.core.statistics import Moments
from rwrl_data.datasets.dataset import Dataset, load, open_dataset
from rwrl_data.datasets.saving import save
from rwrl_data.environments.gym.to_gymnasium import register_tasks, to_gymnasium
from rwrl_data.environments.making import challenge, environment
from rwrl_data.files.frames.resizing import resize
from rwrl_data.formats.plugin import Format
from rwrl_data.loading.batches import batches
from rwrl_data.loading.devices import DeviceView, to_device
from rwrl_data.loading.loader import Loader
from rwrl_data.loading.mixing import mix
from rwrl_data.loading.prioritized import Prioritized
from rwrl_data.loading.stream import stream
from rwrl_data.replay.buffer import ReplayBuffer
from rwrl_data.replay.collector import Collector
from rwrl_data.replay.ring_table import RingTable
from rwrl_data.store.catalog import Ending
from rwrl_data.store.layout import Spec
from rwrl_data.support.errors import DataError, DataWarning
from rwrl_data.support.version import VERSION
from rwrl_data.transforms.discretizer import Discretizer
from rwrl_data.transforms.frameworks import to_jax, to_lists, to_torch
from rwrl_data.transforms.normalizer import Normalizer
from rwrl_data.views.augmentations import distracted, paired, random_shift, scaled
from rwrl_data.views.goals import goals
from rwrl_data.views.step_rows import join
from rwrl_data.views.steps import chunks, sequences, transitions, windows, without_last_steps
from rwrl_data.views.table import Table
from rwrl_data.views.tokens import Tokens, TokenWindow, tokens
from rwrl_data.views.view import View
from rwrl_data.workflows.rollouts.matching import environment_for
from rwrl_data.workflows.showing import show
from rwrl_data.workflows.validation import validate

if TYPE_CHECKING:
    from rwrl_data.pipelines.reverb.client import reverb_dataset
    from rwrl_data.pipelines.reverb.items import fill_table, table_signature
    from rwrl_data.pipelines.reverb.server import Server, serve
    from rwrl_data.pipelines.tfdata.datasets import tf_dataset, tf_sequences
    from rwrl_data.workflows.aggregation import Aggregate, aggregate
    from rwrl_data.workflows.rollouts.evaluation import Evaluation, evaluate
    from rwrl_data.workflows.rollouts.recording import record

__version__ = VERSION
register_tasks()

__all__ = [
    "Aggregate",
    "Chunk",
    "Collector",
    "DataError",
    "DataWarning",
    "Dataset",
    "DeviceView",
    "Discretizer",
    "Ending",
    "Episode",
    "Episodes",
    "Evaluation",
    "Format",
    "Loader",
    "Moments",
    "Normalizer",
    "Pair",
    "Prioritized",
    "ReplayBuffer",
    "RingTable",
    "Server",
    "Spec",
    "Step",
    "Table",
    "TokenWindow",
    "Tokens",
    "Transition",
    "View",
    "Window",
    "aggregate",
    "batches",
    "challenge",
    "chunks",
    "distracted",
    "environment",
    "environment_for",
    "evaluate",
    "fill_table",
    "goals",
    "join",
    "load",
    "mix",
    "open_dataset",
    "paired",
    "random_shift",
    "record",
    "resize",
    "reverb_dataset",
    "save",
    "scaled",
    "sequences",
    "serve",
    "show",
    "stream",
    "table_signature",
    "tf_dataset",
    "tf_sequences",
    "to_device",
    "to_gymnasium",
    "to_jax",
    "to_lists",
    "to_torch",
    "tokens",
    "transitions",
    "validate",
    "windows",
    "without_last_steps",
]

# These bring in a heavy package, so they load on first use.
_LAZY = {
    "Aggregate": "workflows.aggregation",
    "Evaluation": "workflows.rollouts.evaluation",
    "Server": "pipelines.reverb.server",
    "aggregate": "workflows.aggregation",
    "evaluate": "workflows.rollouts.evaluation",
    "fill_table": "pipelines.reverb.items",
    "record": "workflows.rollouts.recording",
    "reverb_dataset": "pipelines.reverb.client",
    "serve": "pipelines.reverb.server",
    "table_signature": "pipelines.reverb.items",
    "tf_sequences": "pipelines.tfdata.datasets",
    "tf_dataset": "pipelines.tfdata.datasets",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
