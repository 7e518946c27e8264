"""The environment that belongs to a dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

from rwrl_data.environments.making import environment
from rwrl_data.environments.settings import Seed, Settings
from rwrl_data.formats.dataset import Dataset, reader_of
from rwrl_data.formats.files import PathLike
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.rwrl.published import names_of_folder
from rwrl_data.store.layout import Leaf, Names, select
from rwrl_data.support import nests
from rwrl_data.support.arguments import flag, whole_number
from rwrl_data.support.errors import DataError

_CODE = "<code>"


def environment_for(
    path: PathLike | Dataset,
    *,
    flat: bool = False,
    keys: Names | None = None,
    history: int | None = None,
    seed: Seed = None,
    **changes: Any,
) -> Any:
    """The environment in which a dataset was recorded, with the dataset's specs.

    Args:
        path: the dataset. Its metadata says which environment, or else its folders' names do.
        flat: makes the observation one float32 vector, with the columns of `transitions`.
        keys: the observation's leaves to keep; ':' separates levels. By default all.
        history: gives each leaf an axis of so many steps, the newest last, as `transitions` does.
        seed: fixes the starting states and all noise.
        changes: arguments of `environment`, in place of the recorded ones.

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
    dataset, flat = reader_of(path, **reading), flag("flat", flat)
    made = environment(**_arguments(dataset, changes), seed=seed)
    leaves = select(dataset.layout.under("observation"), keys, flat)
    specs = nests.flatten({"observation": made.observation_spec(), "action": made.action_spec()})
    _check_fit(
        dataset.request.name, [*leaves, *dataset.layout.under("action")], specs, made.settings
    )
    conformed = Conformed(made, leaves, flat)
    return (
        conformed if history is None else History(conformed, whole_number("history", history), flat)
    )


def described(settings: Settings) -> dict[str, Any]:
    """Settings for a dataset's metadata. A user's function or class is only marked, not stored."""

    def without_code(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: without_code(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [without_code(item) for item in value]
        return _CODE if callable(value) else value

    return dict(without_code(settings.arguments()))


def _arguments(dataset: Reader, changes: Mapping[str, Any]) -> dict[str, Any]:
    folder = dataset.files[0].parent if dataset.files else dataset.request.given
    stored = dataset.metadata.get("environment") or names_of_folder(folder) or {}
    if not isinstance(stored, Mapping) or {"log_output", "seed"} & stored.keys():
        raise DataError(f"{folder}: the metadata's 'environment' is not an environment's settings.")
    arguments = {"combined_challenge": None, **stored, **changes}
    if not {"domain", "task"} <= arguments.keys():
        raise ValueError(
            f"{folder} doesn't say which environment it is from: it has no such metadata, and is "
            "not in combined_challenge_NAME/DOMAIN/TASK/SIZE. Pass domain= and task=."
        )
    for name, value in arguments.items():
        if name not in changes and repr(_CODE) in repr(value):
            raise ValueError(
                f"{folder} was recorded with a function or class of yours in {name}, which a "
                f"dataset doesn't store. Pass {name}= again."
            )
    return arguments


def _check_fit(
    path: str, leaves: Sequence[Leaf], specs: Mapping[Any, Any], settings: Settings
) -> None:
    for leaf in leaves:
        spec = specs.get(leaf.path)
        if spec is None or spec.generate_value().size != leaf.width:
            found = "no such leaf" if spec is None else f"it as {list(spec.shape)}"
            raise DataError(
                f"{path} has {leaf.name!r} as {leaf.describe()}, but {settings.domain} "
                f"with the challenge {settings.combined_challenge!r} has {found}. Pass the right "
                "settings, or leave the leaf out by keys=."
            )
