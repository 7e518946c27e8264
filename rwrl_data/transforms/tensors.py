"""Backends for JAX and PyTorch, and arithmetic on any framework's arrays. None is imported here."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rwrl_data.store.backend import Backend, State, Tensor, aligned
from rwrl_data.support.arrays import Array


class FrameworkBackend(Backend):
    """What the backends of frameworks share."""

    one = 1

    def common_value(self, counts: Tensor) -> int:
        return 0

    def affine(self, values: Tensor, shift: Array, factor: Array) -> Tensor:
        if "64" in str(values.dtype) and "64" in str((wide := self.cast(values, np.float64)).dtype):
            shifted = wide - self.constant(shift, values)
            return self.cast(shifted * self.constant(factor, values), np.float32)
        # Accelerators may lack float64. In two parts, a large shift keeps a small spread's digits.
        coarse = shift.astype(np.float32)
        terms = (np.asarray(x, np.float32) for x in (coarse, factor, (shift - coarse) * factor))
        first, scale, rest = (self.constant(term, values) for term in terms)
        return (self.cast(values, np.float32) - first) * scale - rest


class JaxBackend(FrameworkBackend):
    """Unless JAX has 64-bit types enabled, indices are int32 and sums are float32."""

    def __init__(self) -> None:
        self._jax = jax = sys.modules["jax"]
        self.take = functools.partial(jax.numpy.take, axis=0, mode="clip")
        self.minimum, self.maximum, self.where = (
            jax.numpy.minimum,
            jax.numpy.maximum,
            jax.numpy.where,
        )

    def arange(self, size: Tensor) -> Tensor:
        return self._jax.numpy.arange(size)

    def cast(self, values: Tensor, dtype: Any) -> Tensor:
        return values.astype(self._jax.dtypes.canonicalize_dtype(dtype))

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return self._jax.numpy.concatenate(parts, -1)

    def log(self, values: Tensor) -> Tensor:
        return self._jax.numpy.log(values)

    def is_array(self, value: object) -> bool:
        return isinstance(value, self._jax.Array | np.ndarray)

    def masked(self, values: Tensor, mask: Tensor) -> Tensor:
        return self.where(aligned(mask, values), values, np.zeros((), values.dtype))

    def loop(self, count: Tensor, step: Callable[[Tensor, State], State], state: State) -> State:
        return self._jax.lax.fori_loop(0, count, step, state)

    def search(self, bounds: Tensor, values: Tensor) -> Tensor:
        return self._jax.numpy.searchsorted(bounds, values, side="right", method="scan_unrolled")

    def draw(self, rng: "JaxDraws", size: int, count: int) -> Tensor:
        return self.draw_with_key(rng.next_key(), size, count)

    def draw_with_key(self, key: Any, size: int, count: int) -> Tensor:
        """`count` uniform integers below `size`."""
        jax = self._jax
        if size <= 2**16 or jax.config.jax_enable_x64:
            return jax.random.randint(key, (count,), 0, size)
        # Here `randint` would take 32 bits modulo `size`, which favours low numbers. This is
        # floor(size·u) for a fraction u of 64 bits, by long multiplication in base 2^16.
        high, low = divmod(size, 2**16)
        carry: Tensor = 0
        first, second = jax.random.bits(key, (2, count), np.uint32)
        for digit in (first & 0xFFFF, first >> 16, second & 0xFFFF, second >> 16):
            carry = digit * high + (carry >> 16) + ((digit * low + (carry & 0xFFFF)) >> 16)
        # The remainder changes nothing. With it, XLA's CPU code is a third faster.
        return jax.lax.rem(carry.astype(np.int32), np.int32(size))


class JaxDraws:
    """Gives a fresh JAX key for each draw, so that it can stand in for a generator."""

    def __init__(self, key: Any) -> None:
        self._key, self._used = key, 0

    def next_key(self) -> Any:
        self._used += 1
        return sys.modules["jax"].random.fold_in(self._key, self._used)

    def random(self, shape: tuple[int, ...]) -> Tensor:
        return sys.modules["jax"].random.uniform(self.next_key(), shape)


class TorchBackend(FrameworkBackend):
    """No operation reads a tensor's value, since that would wait for the device.

    So the n-step fold always runs for `most_steps`, the most that any transition spans.
    """

    def __init__(self, device: Any, most_steps: int | None = None) -> None:
        self._torch, self._device, self._most_steps = sys.modules["torch"], device, most_steps
        self.take = self._on_any_dtype(lambda values, rows: values[rows])
        self.minimum = lambda values, most: values.clamp(max=most)
        self.maximum = lambda values, least: values.clamp(min=least)
        self.where = self._torch.where

    def arange(self, size: Tensor) -> Tensor:
        return self._torch.arange(size, device=self._device)

    def upper_bound(self, steps: Tensor) -> Tensor:
        return self._most_steps

    def cast(self, values: Tensor, dtype: Any) -> Tensor:
        if np.dtype(dtype) == np.float64 and values.device.type == "mps":  # It has none.
            dtype = np.float32
        return values.to(getattr(self._torch, np.dtype(dtype).name))

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return self._torch.cat(parts, -1) if len(parts) > 1 else parts[0].contiguous()

    def log(self, values: Tensor) -> Tensor:
        return values.log()

    def constant(self, values: Array, like: Tensor) -> Tensor:
        return self._torch.tensor(values, device=like.device)

    def is_array(self, value: object) -> bool:
        return isinstance(value, self._torch.Tensor)

    def masked(self, values: Tensor, mask: Tensor) -> Tensor:
        return self._on_any_dtype(lambda x, keep: x.masked_fill(~aligned(keep, x), 0))(values, mask)

    def search(self, bounds: Tensor, values: Tensor) -> Tensor:
        return self._torch.searchsorted(bounds, values.contiguous(), right=True)

    def draw(self, rng: "TorchDraws", size: int, count: int) -> Tensor:
        return self._torch.randint(size, (count,), generator=rng.generator, device=self._device)

    def _on_any_dtype(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """PyTorch can hardly compute with wide unsigned types, but moving them needs no sign."""

        def moved(values: Tensor, other: Tensor) -> Tensor:
            name = str(values.dtype).removeprefix("torch.")
            if name not in ("uint16", "uint32", "uint64"):
                return function(values, other)
            return function(values.view(getattr(self._torch, name[1:])), other).view(values.dtype)

        return moved


class TorchDraws:
    """A PyTorch generator, or None for the global one, used as NumPy's is."""

    def __init__(self, generator: Any, device: Any) -> None:
        self.generator, self._device = generator, device

    def random(self, shape: tuple[int, ...]) -> Tensor:
        return sys.modules["torch"].rand(shape, generator=self.generator, device=self._device)


class TensorFlowArithmetic(FrameworkBackend):
    """What a normalizer needs of TensorFlow. The backend of the tf.data graph adds the rest."""

    minimum = staticmethod(lambda *pair: sys.modules["tensorflow"].minimum(*pair))
    maximum = staticmethod(lambda *pair: sys.modules["tensorflow"].maximum(*pair))

    def cast(self, values: Tensor, dtype: Any) -> Tensor:
        tf = sys.modules["tensorflow"]
        return values if values.dtype == tf.string else tf.cast(values, dtype)

    def masked(self, values: Tensor, mask: Tensor) -> Tensor:
        tf = sys.modules["tensorflow"]
        return tf.where(aligned(mask, values), values, tf.zeros([], values.dtype))

    def any(self, flags: Tensor, first_axis: int) -> Tensor:
        axes = list(range(first_axis, len(flags.shape)))
        return sys.modules["tensorflow"].reduce_any(flags, axes)


def framework_of(value: object) -> Backend | None:
    """The backend of a JAX, PyTorch or TensorFlow array, which exists only once that is loaded."""
    if type(value) is np.ndarray:
        return None
    jax, torch, tf = map(sys.modules.get, ("jax", "torch", "tensorflow"))
    if jax and isinstance(value, jax.Array):
        return JaxBackend()
    if torch and isinstance(value, torch.Tensor):
        return TorchBackend(value.device)
    return TensorFlowArithmetic() if tf and tf.is_tensor(value) else None
