"""A view whose data and plan are on a JAX or PyTorch device."""

import abc
import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from rwrl_data.core.episodes import Episodes, episode_store
from rwrl_data.store.backend import Backend, Runs, Tensor
from rwrl_data.store.fixed import EpisodeStore, FixedStore
from rwrl_data.support import nests
from rwrl_data.support.arguments import batch_shape
from rwrl_data.support.arrays import TEXT, Array, checked_indices
from rwrl_data.support.errors import unknown_name
from rwrl_data.transforms.frameworks import import_framework, to_jax, to_torch
from rwrl_data.transforms.tensors import JaxBackend, JaxDraws, TorchBackend, TorchDraws
from rwrl_data.views.keys import ChosenKeys, Starts
from rwrl_data.views.plans import StartRule
from rwrl_data.views.record import ViewReader, ViewRecord
from rwrl_data.views.view import RecordView, View, record_of


def to_device(view: View[Any], framework: str, *, device: Any = None) -> "DeviceView":
    """Puts a view's packed rows on a device, each observation once, and reads samples there.

    Args:
        view: transitions, windows, chunks or sequences, with any of `subset`, `goals`,
            `random_shift`, `scaled`, and a `map` whose function takes the framework's arrays. A
            buffer is copied as it is now, and encoded frames are decoded.
        framework: "jax" or "torch".
        device: the framework's. By default JAX's own, or PyTorch's CPU.

    Returns:
        A `DeviceView`. For JAX it is a pytree: pass it as an argument to `jit`, `scan` and `vmap`.

    Raises:
        TypeError: a part of the view can't run there. The message names it.
        ValueError: the view is empty, or a value doesn't fit JAX's 32 bits.

    Example:
        >>> import jax
        >>> on_device = rd.to_device(rd.transitions(rd.Episodes.example(), n_step=2), "jax")
        >>> draw = jax.jit(lambda data, key: data.sample(32, rng=key))
        >>> draw(on_device, jax.random.key(0)).reward.shape
        (32,)
    """
    kinds: dict[str, Any] = {"jax": _OnJax, "torch": _OnTorch}
    if framework not in kinds:
        raise unknown_name("framework", framework, kinds)
    view = _decoded(view)
    record = record_of(view)
    program, arrays = _Program.of(view)
    on_device: DeviceView = kinds[framework].put(program, arrays, device)
    for count, transform in enumerate(record.transforms, 1):
        shorter = program.reading(record._replace(transforms=record.transforms[:count]))
        try:
            type(on_device)(shorter, on_device._arrays)._dry_run()
        except Exception as error:
            raise TypeError(
                f"{transform.name} doesn't run on the arrays of {framework}. Write it with "
                f"operators or that framework's functions. {type(error).__name__}: {error}"
            ) from error
    return on_device


def _decoded(view: View[Any]) -> View[Any]:
    """The view on a copy of its source that holds the pixels which it reads."""
    record = record_of(view)
    if not (view._decodes and view._sample_spec):
        return view
    store = episode_store(record.source).decoded(view._sample_spec.leaves)
    return RecordView(record._replace(source=Episodes(store)))


class _Program:
    """A device's view without its arrays, which JAX must be handed as arguments.

    In place of each array, the program has the array's index in the list that `run` is given.
    """

    def __init__(self, reader: ViewReader, record: ViewRecord) -> None:
        self._reader, self.size = reader, len(reader.space)
        self.draws = bool(record.goals) or any(x.draws for x in record.transforms)
        longest = int(reader.store.transition_counts.max())
        self.most_steps = min(record.options.n_step, longest)
        self._store: FixedStore
        self._chosen: int | None = None
        self._starts: tuple[StartRule, Runs, int] | None = None

    @classmethod
    def of(cls, view: View[Any]) -> tuple["_Program", list[Array]]:
        """The program, and the arrays to put on the device."""
        record = record_of(view)
        if record.span is None:
            raise TypeError(
                f"{record.source!r} can't go to a device; transitions, windows and chunks can."
            )
        for transform in record.transforms:
            if not transform.runs_on_devices:
                raise TypeError(
                    f"{transform.name} can't run on a device. Apply it to the batches there."
                )
        reader = ViewReader(record, on_host=False)
        for leaf in reader.samples.fields.leaves:
            if leaf.dtype == TEXT:
                raise TypeError(f"{leaf.name!r} is text, which can't go to a device.")
        with reader.space.lock:
            if not len(view):
                raise ValueError(f"There is nothing to put on a device: {view!r} is empty.")
            program = cls(reader, record)
            return program, program._collect_arrays(record.source)

    def _collect_arrays(self, source: Any) -> list[Array]:
        arrays: list[Array] = []

        def listed(array: Array) -> int:
            arrays.append(array)
            return len(arrays) - 1

        space, samples = self._reader.space, self._reader.samples
        whole = episode_store(source if isinstance(source, Episodes) else source.episodes())
        compact = EpisodeStore(
            whole.layout, whole.compact_slabs(), whole.catalog, None, whole.numbers
        )
        store = cast(EpisodeStore, samples.span.store_for(compact))
        samples.prepare(store)
        self._store = store.moved(store.backend, listed, samples.slabs)
        if isinstance(space, ChosenKeys):  # In the copy, a key is a transition's number.
            held = self._reader.store.keys(np.arange(store.num_transitions))
            order = np.argsort(held, kind="stable")
            self._chosen = listed(order[held[order].searchsorted(space.all_keys())])
        elif isinstance(space, Starts):
            starts, firsts = space.runs()
            self._starts = space.rule, starts.moved(listed), listed(firsts)
        return arrays

    def reading(self, record: ViewRecord) -> "_Program":
        """A copy that reads the same arrays with another record's transforms."""
        other = copy.copy(self)
        other._reader = ViewReader(record, on_host=False)
        return other

    def run(self, backend: Backend, arrays: Sequence[Tensor], indices: Tensor, rng: Any) -> Any:
        keys = indices
        if self._chosen is not None:
            keys = backend.take(arrays[self._chosen], indices)
        elif self._starts is not None:
            rule, starts, firsts = self._starts
            episodes, steps = rule.locate(backend, starts.moved(arrays.__getitem__), indices)
            keys = backend.take(arrays[firsts], episodes) + steps
        store = self._store.moved(backend, arrays.__getitem__, self._reader.samples.slabs)
        batch = self._reader.samples.read_keys(store, keys, rng)
        return self._reader.transform(batch, rng, backend)


class DeviceView(abc.ABC):
    """What `rd.to_device` gives. `len` and indexing are those of the view, in a framework's arrays.

    Indices that JAX traces can't be checked: as in JAX itself, they are clamped to the view.

    Example:
        >>> rd.to_device(rd.transitions(rd.Episodes.example()), "torch")[[0, 3]].reward
        tensor([1., 8.])
    """

    def __init__(self, program: _Program, arrays: Sequence[Tensor]) -> None:
        self._program, self._arrays = program, tuple(arrays)

    def __len__(self) -> int:
        return self._program.size

    def __repr__(self) -> str:
        return f"DeviceView({len(self):,} samples)"

    def __getitem__(self, indices: Any) -> Any:
        return self.draw(indices, None)

    def draw(self, indices: Any, rng: Any) -> Any:
        """`on_device[indices]`, with the randomness of a view that has any taken from `rng`.

        Args:
            indices: an integer, integers of any shape, a slice or a mask.
            rng: as for `sample`.

        Returns:
            The samples.

        Raises:
            IndexError: an index is outside the view.

        Example:
            >>> on_device = rd.to_device(rd.goals(rd.transitions(rd.Episodes.example())), "jax")
            >>> on_device.draw([0, 1], rng=0).extras["goal"].shape
            (2,)
        """
        checked = self._indices(indices)
        return _reshaped(self._draw(checked.reshape(-1), rng), tuple(checked.shape))

    def sample(self, batch_size: int | tuple[int, int], *, rng: Any = None) -> Any:
        """A batch drawn uniformly, with replacement.

        Args:
            batch_size: the number of samples; or (a, b), for a batches of b.
            rng: a seed; for JAX a key; for PyTorch a generator on the device, or None for the
                global one.

        Returns:
            The batch, on the device.

        Raises:
            TypeError: JAX gets no `rng`.

        Example:
            >>> episodes = rd.Episodes.example()
            >>> rd.to_device(rd.transitions(episodes), "torch").sample(32, rng=0).reward.shape
            torch.Size([32])
        """
        shape = batch_shape(batch_size)
        return _reshaped(self._sample(math.prod(shape), rng), shape)

    def _indices(self, indices: Any) -> Tensor:
        return checked_indices(indices, len(self), "samples")

    @abc.abstractmethod
    def _draw(self, indices: Tensor, rng: Any) -> Any: ...

    @abc.abstractmethod
    def _sample(self, batch_size: int, rng: Any) -> Any: ...

    def _dry_run(self) -> None:
        self._sample(2, 0)


def _reshaped(batch: Any, shape: tuple[int, ...]) -> Any:
    if len(shape) == 1:
        return batch
    return nests.map_leaves(lambda x: x.reshape(shape + tuple(x.shape[1:])), batch)


class _OnJax(DeviceView):
    @classmethod
    def put(cls, program: _Program, arrays: Sequence[Array], device: Any) -> DeviceView:
        _jax()
        return cls(program, [to_jax(array, device=device) for array in arrays])

    def _indices(self, indices: Any) -> Tensor:
        jax = _jax()
        if not isinstance(indices, jax.core.Tracer):
            return super()._indices(indices)
        if not jax.numpy.issubdtype(indices.dtype, np.integer):
            raise TypeError(f"Traced indices must be integers, not {indices.dtype}.")
        indices = indices.astype(int)
        return jax.numpy.where(indices < 0, indices + len(self), indices).clip(0, len(self) - 1)

    def _draw(self, indices: Tensor, rng: Any) -> Any:
        return _compiled()(self, indices, self._key(rng) if self._program.draws else None, None)

    def _sample(self, batch_size: int, rng: Any) -> Any:
        return _compiled()(self, None, self._key(rng), batch_size)

    def _dry_run(self) -> None:
        _jax().eval_shape(lambda on_device: on_device._sample(2, 0), self)

    def _run(self, indices: Tensor, key: Any, batch_size: int | None) -> Any:
        backend = JaxBackend()
        if batch_size is not None:
            indices = backend.draw_with_key(key, len(self), batch_size)
        return self._program.run(backend, self._arrays, indices, JaxDraws(key))

    @staticmethod
    def _key(rng: Any) -> Any:
        if rng is None:  # A key drawn here would be a constant under jit, and repeat its draws.
            raise TypeError(
                "JAX draws need a key: write sample(batch_size, rng=key) or draw(indices, key)."
            )
        return _jax().random.PRNGKey(rng) if isinstance(rng, int | np.integer) else rng


@functools.cache
def _jax() -> Any:
    jax = import_framework("jax", "rd.to_device")
    jax.tree_util.register_pytree_node(_OnJax, lambda x: (x._arrays, x._program), _OnJax)
    return jax


@functools.cache
def _compiled() -> Any:
    return _jax().jit(_OnJax._run, static_argnums=3)


class _OnTorch(DeviceView):
    @classmethod
    def put(cls, program: _Program, arrays: Sequence[Array], device: Any) -> DeviceView:
        import_framework("torch", "rd.to_device")
        return cls(program, [to_torch(x, device=device, share=True) for x in arrays])

    def _draw(self, indices: Tensor, rng: Any) -> Any:
        device = self._arrays[0].device
        backend = TorchBackend(device, self._program.most_steps)
        placed = to_torch(indices, device=device)
        return self._program.run(backend, self._arrays, placed, self._draws(rng))

    def _sample(self, batch_size: int, rng: Any) -> Any:
        backend = TorchBackend(self._arrays[0].device, self._program.most_steps)
        draws = self._draws(rng)
        return self._program.run(
            backend, self._arrays, backend.draw(draws, len(self), batch_size), draws
        )

    def _draws(self, rng: Any) -> TorchDraws:
        device = self._arrays[0].device
        if isinstance(rng, int | np.integer):
            rng = import_framework("torch", "rd.to_device").Generator(device).manual_seed(int(rng))
        return TorchDraws(rng, device)
