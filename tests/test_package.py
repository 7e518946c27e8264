import importlib

import rwrl_data as rd
from tests.support import run_python


def test_the_numpy_path_loads_no_heavy_package(tmp_path):
    code = """
import sys, numpy as np, rwrl_data as rd
from rwrl_data import rwrl
from rwrl_data.cli.main import main
heavy = {"tensorflow", "mujoco", "dm_control", "torch", "jax", "reverb", "matplotlib"}
assert not (heavy | {"dm_env", "tree"}) & set(sys.modules)
rd.save([rd.Episode(np.zeros((3, 2)), np.zeros(2), [1, 2], [1, 1])], sys.argv[1])
episodes = rd.load(sys.argv[1])
episodes.spec, next(rd.batches(rd.windows(episodes, 2), 4)), main(["inspect", sys.argv[1]])
print(sorted(heavy & set(sys.modules)))
"""
    assert run_python(code, tmp_path / "data").endswith("[]")


def test_every_public_name_is_documented_in_place():
    assert all(getattr(rd, name).__doc__ for name in rd.__all__)
    assert not hasattr(rd, "no_such_name")


# Users of a Bazel layer import by module, so a released name stays importable from where it was.
RELEASED_MODULES = {
    "core.episode": "Episode",
    "core.episodes": "Episodes",
    "core.samples": "Pair Step Transition Window",
    "core.statistics": "Moments",
    "environments.gym.to_gymnasium": "to_gymnasium",
    "environments.making": "challenge environment",
    "formats.dataset": "Dataset load open_dataset",
    "formats.saving": "save",
    "loading.batches": "batches",
    "loading.devices": "DeviceView to_device",
    "loading.loader": "Loader",
    "loading.mixing": "mix",
    "loading.prioritized": "Prioritized",
    "loading.stream": "stream",
    "pipelines.reverb.client": "reverb_dataset",
    "pipelines.reverb.items": "fill_table table_signature",
    "pipelines.reverb.server": "Server serve",
    "pipelines.tfdata.datasets": "tf_dataset tf_sequences",
    "replay.buffer": "ReplayBuffer",
    "replay.collector": "Collector",
    "replay.ring_table": "RingTable",
    "store.catalog": "Ending",
    "store.layout": "Spec",
    "support.errors": "DataError DataWarning",
    "transforms.discretizer": "Discretizer",
    "transforms.frameworks": "to_jax to_lists to_torch",
    "transforms.normalizer": "Normalizer",
    "views.augmentations": "distracted paired random_shift scaled",
    "views.goals": "goals",
    "views.step_rows": "join",
    "views.steps": "transitions windows without_last_steps",
    "views.table": "Table",
    "views.tokens": "TokenWindow Tokens tokens",
    "views.view": "View",
    "workflows.rollouts.evaluation": "Evaluation evaluate",
    "workflows.rollouts.matching": "environment_for",
    "workflows.rollouts.recording": "record",
    "workflows.validation": "validate",
}


def test_released_names_are_still_in_their_modules():
    for module, names in RELEASED_MODULES.items():
        for name in names.split():
            assert getattr(importlib.import_module(f"rwrl_data.{module}"), name) is getattr(
                rd, name
            )
