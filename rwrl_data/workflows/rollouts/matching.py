"""The environment that belongs to a dataset."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.episodes import CHANGED_OBSERVATIONS, CHANGED_REWARDS, Episodes, episode_store
from rwrl_data.datasets.dataset import Dataset, reader_of
from rwrl_data.environments.making import challenge, environment
from rwrl_data.environments.settings import Seed, Settings
from rwrl_data.files.locations import PathLike
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.rwrl.published import names_of_folder
from rwrl_data.store.catalog import UNFINISHED
from rwrl_data.store.layout import Leaf, Names, select
from rwrl_data.support import nests
from rwrl_data.support.arguments import flag, whole_number
from rwrl_data.support.errors import DataError, warn

_CODE = "<code>"  # Stands for a user's function or class in metadata.
_OFF = {"enable": False}
_MOST_READ_BYTES = 2**27  # The largest dataset that is read for its mean return, within a second.


def environment_for(
    path: PathLike | Dataset,
    *,
    flat: bool = False,
    keys: Names | None = None,
    history: int | None = None,
    seed: Seed = None,
    split: str | None = None,
    **changes: Any,
) -> Any:
    """The environment in which a dataset was recorded, with the dataset's specs.

    Args:
        path: the dataset. Its metadata says which environment, or else its folders' names do.
        flat: makes the observation one float32 vector, with the columns of `transitions`.
        keys: the observation's leaves to keep; ':' separates levels. By default all.
        history: gives each leaf an axis of so many steps, the newest last, as `transitions` does.
        seed: fixes the starting states and all noise.
        split: which part of the dataset, where it has several.
        changes: arguments of `environment`, in place of the recorded ones. A spec replaces that
            one of the recorded combined challenge, and the others stay.

    Returns:
        A `dm_env.Environment`.

    Raises:
        ValueError: the dataset doesn't say which environment it is from.
        DataError: a leaf of the dataset doesn't fit that environment.

    Example:
        >>> env = rd.environment(None, "cartpole", "swingup", time_limit=0.1)
        >>> path = rd.record(env, "random", "data", episodes=1)
        >>> rd.environment_for(path, flat=True).reset().observation.shape
        (5,)
    """
    from rwrl_data.environments.wrappers import Conformed, History

    reading = {} if isinstance(path, Dataset) else {"allow_missing": True}
    dataset, flat = reader_of(path, split=split, **reading), flag("flat", flat)
    made = environment(**_arguments(dataset, changes), seed=seed)
    specs = nests.flatten({"observation": made.observation_spec(), "action": made.action_spec()})
    stored = dataset.layout.under("observation")
    if parts := _parts_of_flat_observation(stored, specs, keys):
        stored, flat = parts, True
    leaves = select(stored, keys, flat)
    if dataset.metadata.get(CHANGED_OBSERVATIONS):
        warn(
            f"The observations of {dataset.request.name} differ from its environment's: they were "
            "normalized or otherwise changed. Do the same to the environment's before a policy "
            "sees them."
        )
    recording = dataset.metadata.get("recording")
    if isinstance(recording, Mapping) and (weights := recording.get("reward_weights")):
        warn(
            f"The rewards of {dataset.request.name} are weighted objectives, unlike this "
            f"environment's own. Give rd.evaluate reward_weights={weights} too."
        )
    _check_fit(
        dataset.request.name, [*leaves, *dataset.layout.under("action")], specs, made.settings
    )
    if keys is None and changes.keys() & {"dimensionality_spec", "combined_challenge"}:
        _warn_of_hidden_dummies(dataset.request.name, leaves, specs)
    conformed = Conformed(made, leaves, flat)
    if _are_returns_comparable(dataset.metadata, changes):
        conformed.dataset_mean = _mean_return_if_small(dataset)
    return (
        conformed if history is None else History(conformed, whole_number("history", history), flat)
    )


def mean_return(pieces: Iterable[Episodes]) -> float | None:
    """The mean over the episodes that have their beginning and end. None if there are none."""
    returns = [np.empty(0)]
    for piece in pieces:
        catalog = episode_store(piece).catalog
        returns.append(
            piece.returns()[(catalog.endings != UNFINISHED) & (catalog.first_steps == 0)]
        )
    whole = np.concatenate(returns)
    return float(whole.mean()) if len(whole) else None


def settings_as_metadata(settings: Settings) -> dict[str, Any]:
    """The arguments of `environment`, with `_CODE` in place of each function or class."""

    def without_code(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: without_code(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [without_code(item) for item in value]
        return _CODE if callable(value) else value

    return dict(without_code(settings.arguments()))


def _arguments(dataset: Reader, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `environment`: those that the dataset names, with the user's changes."""
    folder = dataset.files[0].parent if dataset.files else dataset.request.given
    stored = dataset.metadata.get("environment") or names_of_folder(folder) or {}
    if not isinstance(stored, Mapping) or {"log_output", "seed"} & stored.keys():
        raise DataError(f"{folder}: the metadata's 'environment' is not an environment's settings.")
    arguments = {"combined_challenge": None, **stored, **changes}
    if not {"domain", "task"} <= arguments.keys():
        recording = dataset.metadata.get("recording")
        if isinstance(recording, Mapping) and (made_in := recording.get("environment")):
            raise ValueError(
                f"{folder} was recorded in {made_in}, whose arguments and wrappers a dataset "
                "doesn't store. Make that environment again, and give it to rd.evaluate."
            )
        raise ValueError(
            f"{folder} doesn't say which environment it is from: it has no such metadata, and is "
            "not in combined_challenge_NAME/DOMAIN/TASK/SIZE. Pass domain= and task=. For "
            "another task, give rd.evaluate a Gymnasium environment."
        )
    for name, value in arguments.items():
        if name not in changes and repr(_CODE) in repr(value):
            raise ValueError(
                f"{folder} was recorded with a function or class of yours in {name}, which a "
                f"dataset doesn't store. Pass {name}= again."
            )
    if "combined_challenge" not in changes and arguments["combined_challenge"]:
        combined = challenge(arguments["combined_challenge"], arguments["domain"])
        if replaced := {name: changes[name] for name in combined if changes.get(name)}:
            _warn_of_dropped_knobs(combined, replaced)
            if replaced.get("noise_spec") == _OFF:  # noise_spec has no 'enable'; its parts do.
                replaced["noise_spec"] = {}
            return {**arguments, **combined, **replaced, "combined_challenge": None}
    return arguments


def _warn_of_dropped_knobs(combined: Mapping[str, Any], replaced: Mapping[str, Any]) -> None:
    """Replacing a spec to sweep one delay or noise also switches off the spec's other knobs."""
    for name in ("delay_spec", "noise_spec"):
        given = replaced.get(name)
        if not isinstance(given, Mapping) or not given.get("enable", True):
            continue
        if dropped := [key for key in combined[name] if key not in given]:
            warn(
                f"{name} replaces all of the recorded challenge's, which also sets "
                f"{', '.join(map(repr, dropped))}. To change one knob alone, edit the specs that "
                "rd.challenge gives, and pass those."
            )


def _warn_of_hidden_dummies(path: str, leaves: Sequence[Leaf], specs: Mapping[Any, Any]) -> None:
    hidden = specs.keys() - {leaf.path for leaf in leaves}
    if count := sum(str(leaf_path[-1]).startswith("dummy-") for leaf_path in hidden):
        warn(
            f"Observations keep the leaves of {path}, so the policy doesn't see {count} of the "
            "environment's dummies. To vary their number, record data with each."
        )


def _parts_of_flat_observation(
    stored: Sequence[Leaf], specs: Mapping[Any, Any], keys: Names | None
) -> list[Leaf]:
    """The environment's leaves that make up a flat stored observation, as in a D4RL export."""
    if [leaf.path for leaf in stored] != [("observation",)] or ("observation",) in specs:
        return []
    observed = sorted(path for path in specs if path[0] == "observation")
    parts = [Leaf(path, specs[path].shape, specs[path].dtype, True) for path in observed]
    for candidates in (parts, select(parts, keys, flat=True)):
        if stored[0].shape == (sum(leaf.width for leaf in candidates),):
            return list(candidates)
    return []


def _are_returns_comparable(metadata: Mapping[str, Any], changes: Mapping[str, Any]) -> bool:
    """Whether the dataset's episodes are as long as the environment's, and rewarded alike."""
    recording = metadata.get("recording")
    was_altered = isinstance(recording, Mapping) and any(
        recording.get(option) is not None for option in ("max_steps", "reward_weights")
    )
    is_other_task = changes.keys() & {"domain", "task", "time_limit", "multiobj_spec"}
    return not (was_altered or is_other_task or metadata.get(CHANGED_REWARDS))


def _mean_return_if_small(dataset: Reader) -> float | None:
    files = dataset.files
    if not all(x.is_local for x in files) or sum(x.size() for x in files) > _MOST_READ_BYTES:
        return None
    # Damage is no reason to refuse the environment. Loading the data reports it.
    with contextlib.suppress(DataError, OSError):
        return mean_return(dataset.pieces())
    return None


def _check_fit(
    path: str, leaves: Sequence[Leaf], specs: Mapping[Any, Any], settings: Settings
) -> None:
    for leaf in leaves:
        spec = specs.get(leaf.path)
        if spec is None or spec.generate_value().size != leaf.width:
            found = "no such leaf" if spec is None else f"it as {list(spec.shape)}"
            raise DataError(
                f"{path} has {leaf.name!r} as {leaf.describe()}, but {settings.domain} with these "
                f"settings has {found}. Pass the right settings, or name the leaves that the "
                "policy sees by keys=."
            )
