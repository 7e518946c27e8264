"""Data as PyTorch tensors, JAX arrays or plain lists. A framework loads when it is asked for."""

import importlib
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from rwrl_data.core.episode import Episode
from rwrl_data.core.episodes import Episodes
from rwrl_data.core.samples import Fetched
from rwrl_data.store.store import Source
from rwrl_data.support import nests
from rwrl_data.support.arguments import flag
from rwrl_data.support.arrays import TEXT, Array, as_array, cast
from rwrl_data.support.nests import Path

_SAMPLER_KEYS = ("key", "extras:key")  # They only go back to their sampler.


def to_torch(data: Any, *, device: Any = None, share: bool = False) -> Any:
    """`data` with a tensor for each array, of the same dtype. Text stays in NumPy.

    On the CPU a tensor shares the memory of a writable array, such as a batch's. Read-only arrays
    are copied, since PyTorch has no read-only tensors. Also a `collate_fn` for a `DataLoader`.

    Args:
        data: an array or a batch; a view or a table, which gives all its samples as one batch; an
            `Episode`, which gives a dict of its per-step fields; `Episodes`, a list of such dicts.
        device: where the tensors go. By default the CPU.
        share: don't copy read-only arrays. Writing to the tensors then alters the stored data.

    Returns:
        The same nesting.

    Raises:
        ImportError: PyTorch is not installed.

    Example:
        >>> rd.to_torch(rd.transitions(rd.Episodes.example())[:2]).reward
        tensor([1., 2.])
    """
    share = flag("share", share)
    torch = import_framework("torch", "rd.to_torch")
    on_cpu = device is None or torch.device(device).type == "cpu"

    def convert(array: Array, name: str) -> Any:
        if array.dtype == TEXT:
            return array
        odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
        if odd_strides or (on_cpu and not share and not array.flags.writeable):
            array = array.copy()
        if array.flags.writeable:
            tensor = torch.from_numpy(array)
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                tensor = torch.from_numpy(array)
        return tensor if on_cpu else tensor.to(device)

    return _converted(convert, data)


def to_jax(data: Any, *, device: Any = None) -> Any:
    """`data` with a JAX array for each array. Text stays in NumPy.

    Unless JAX has 64-bit types enabled, floats are rounded to 32 bits, and the `key` that `rd.mix`
    adds stays in NumPy too. JAX may share the memory of an array, so don't write to that
    afterwards.

    Args:
        data: an array or a batch; a view or a table, which gives all its samples as one batch; an
            `Episode`, which gives a dict of its per-step fields; `Episodes`, a list of such dicts.
        device: a device or a sharding. By default JAX's own.

    Returns:
        The same nesting.

    Raises:
        ImportError: JAX is not installed.
        ValueError: 32 bits can't hold a value.

    Example:
        >>> rd.to_jax(rd.transitions(rd.Episodes.example())[:2]).reward
        Array([1., 2.], dtype=float32)
    """
    jax = import_framework("jax", "rd.to_jax")

    def convert(array: Array, name: str) -> Any:
        if array.dtype == TEXT:
            return array
        try:
            fitted = cast(array, array.shape, jax.dtypes.canonicalize_dtype(array.dtype), name)
        except ValueError as error:
            if name in _SAMPLER_KEYS:
                return array
            raise ValueError(
                f"In JAX, {error} Allow 64 bits with jax.config.update('jax_enable_x64', True)."
            ) from None
        return jax.device_put(fitted, device)

    return _converted(convert, data)


def to_lists(data: Any) -> Any:
    """`data` with nested lists of Python's own values for each array.

    Args:
        data: an array or a batch; a view or a table, which gives all its samples as one batch; an
            `Episode`, which gives a dict of its per-step fields; `Episodes`, a list of such dicts.

    Returns:
        The same nesting.

    Example:
        >>> rd.to_lists(rd.Episodes.example()[0])["reward"]
        [1.0, 2.0, 4.0, 8.0]
    """
    return _converted(lambda array, name: array.tolist(), data)


def import_framework(module: str, function: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ImportError(
            f"{function} needs the package {module}. Install it with: pip install {module}"
        ) from error


def _converted(convert: Callable[[Array, str], Any], data: Any, path: Path = ()) -> Any:
    if isinstance(data, Mapping):
        return {key: _converted(convert, x, (*path, str(key))) for key, x in data.items()}
    if isinstance(data, tuple):
        names = getattr(data, "_fields", range(len(data)))
        fields = [_converted(convert, x, (*path, str(n))) for n, x in zip(names, data, strict=True)]
        return type(data)(*fields) if hasattr(data, "_fields") else tuple(fields)
    if isinstance(data, Fetched):
        return _converted(convert, data.batch, path)
    if isinstance(data, Episode):
        return _converted(convert, {"extras": {}, **nests.unflatten(data.leaves().items())}, path)
    if isinstance(data, Episodes):
        return [_converted(convert, episode, path) for episode in data]
    if hasattr(data, "__getitems__"):  # A view, which this layer can't import.
        is_table = hasattr(data, "keys")  # Its fields can be had without a copy.
        whole = dict(data) if is_table else data.__getitems__(range(len(data)))
        return _converted(convert, whole, path)
    if isinstance(data, Source):
        raise TypeError(f"Convert a view of the {type(data).__name__}: rd.transitions(source).")
    if isinstance(data, list) and data and isinstance(data[0], Mapping | tuple):
        # PyTorch's ConcatDataset hands its collate_fn single samples.
        return _converted(convert, _stacked(data), path)
    name = nests.path_name(path) or "data"
    return convert(as_array(data, name), name)


def _stacked(samples: list[Any]) -> Any:
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: _stacked([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        fields = [_stacked(list(column)) for column in zip(*samples, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    return np.stack([as_array(sample, "data") for sample in samples])
