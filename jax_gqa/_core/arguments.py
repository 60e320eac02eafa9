"""Checks of the caller's arguments. Each error names the argument, what came and what would do."""

import contextlib
import math
import numbers
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# NumPy while the values are known, so that they become constants and cost no device work.
AnyArray = np.ndarray | jax.Array

FLOAT_TYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """The type of sums and statistics. `jnp.promote_types` raises where promotion is strict."""
    return np.dtype(np.float64 if np.dtype(dtype) == np.float64 else np.float32)


def array_module(*arrays: AnyArray, shape: tuple[int, ...] = ()) -> ModuleType:
    """NumPy if it can handle all of `arrays` and make a result of `shape`, else jax.numpy."""
    symbolic = any(map(jax.export.is_symbolic_dim, shape))
    return jnp if symbolic or any(isinstance(array, jax.Array) for array in arrays) else np


@jax.jit  # so that a model's layers share one trace
def _stacked(*fields: AnyArray) -> jax.Array:
    # jnp.stack fails under a vmap over an Explicit mesh axis unless all its operands are mapped.
    return jnp.concatenate([field[..., None] for field in jnp.broadcast_arrays(*fields)], axis=-1)


def stack_fields(*fields: Any) -> AnyArray:
    """Broadcasts them together, along a new last axis."""
    is_known = array_module(*fields) is np
    return np.stack(np.broadcast_arrays(*fields), axis=-1) if is_known else _stacked(*fields)


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_concrete_array(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    return is_array and not isinstance(value, jax.core.Tracer)


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray | jax.Array):
        return f"{value.dtype}{list(value.shape)}"
    return repr(value) if len(repr(value)) < 60 else f"a {type(value).__name__}"


def wrong_type(name: str, wanted: str, value: Any) -> TypeError:
    return TypeError(f"{name} must be {wanted}; got {describe(value)}")


def wrong_value(name: str, wanted: str, value: Any, advice: str = "") -> ValueError:
    return ValueError(f"{name} must be {wanted}; got {describe(value)}{advice and '. '}{advice}")


def wrong_shape(name: str, wanted: str, array: Any) -> ValueError:
    return ValueError(f"{name} must have {wanted}; got shape {array.shape}")


def unwrapped(value: Any) -> Any:
    """The array inside an object that stands for one, such as Flax's `nnx.Param`."""
    unwrap = getattr(value, "__jax_array__", None)
    return value if unwrap is None else unwrap()


def known_number(value: Any) -> Any:
    """The Python number that a concrete array of size 1 holds, or else the value."""
    value = unwrapped(value)
    return value.item() if is_concrete_array(value) and value.size == 1 else value


def _listed(choices: Sequence[Any]) -> str:
    return f"{', '.join(map(str, choices[:-1]))} or {choices[-1]}".removeprefix(" or ")


def float_array(name: str, value: Any, types: Sequence[np.dtype] = FLOAT_TYPES) -> jax.Array:
    value = unwrapped(value)
    if not isinstance(value, np.ndarray | np.generic | jax.Array) or value.dtype not in types:
        raise wrong_type(name, f"a JAX or NumPy array of {_listed(types)}", value)
    return jnp.asarray(value)


def float_type(name: str, value: Any, types: Sequence[np.dtype] = FLOAT_TYPES) -> np.dtype:
    with contextlib.suppress(TypeError):
        if value is not None and np.dtype(value) in types:
            return np.dtype(value)
    raise wrong_type(name, _listed(types), value)


def require_dtype(name: str, array: Any, dtype: np.dtype, whose: str, advice: str = "") -> None:
    if array.dtype != dtype:
        raise TypeError(f"{name} must have {whose} type, {dtype}; got {array.dtype}{advice}")


def require_shape(name: str, array: Any, axes: Sequence[str], sizes: Any, why: str = "") -> None:
    """`sizes` has the sizes that are known, by the label of their axis. It gains the others."""
    found = dict(zip(axes, array.shape, strict=False))
    if array.ndim != len(axes) or any(sizes.get(x, size) != size for x, size in found.items()):
        wanted = ", ".join(f"{x}={sizes[x]}" if x in sizes else x for x in axes)
        raise ValueError(f"{name} must have shape [{wanted}]{why}; got {array.shape}")
    sizes.update(found)


def broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size in (1, whole) for size, whole in pairs)


def with_rank_of(name: str, array: Any, full: tuple[int, ...], note: str = "") -> Any:
    """With leading axes of size 1, if it broadcasts to `full`."""
    if not broadcasts(array.shape, full):
        raise ValueError(f"{name} must be broadcastable to {full}{note}; got {array.shape}")
    return array.reshape((*[1] * (len(full) - array.ndim), *array.shape))


def from_list(value: Any) -> Any:
    if isinstance(value, list | tuple):
        with contextlib.suppress(TypeError, ValueError):  # such as a ragged list; refused later
            return array_module(*jax.tree.leaves(value)).asarray(value)
    return value


def array_of(name: str, value: Any, what: str, *kinds: type) -> AnyArray:
    """An array, a scalar or nested lists, whose type is among `kinds`."""
    value = unwrapped(value)
    array = np.asarray(value) if isinstance(value, numbers.Real | np.generic) else from_list(value)
    if not isinstance(array, np.ndarray | jax.Array) or not any(
        jnp.issubdtype(array.dtype, kind) for kind in kinds
    ):
        raise wrong_type(name, f"an array of {what}", value)
    return array


def flag(name: str, value: Any) -> bool:
    if not isinstance(known := known_number(value), numbers.Integral) or known not in (0, 1):
        raise wrong_type(name, "True or False, and not traced", value)
    return bool(known)


def static_number(name: str, value: Any) -> float:
    """A finite real number that is known at trace time."""
    if isinstance(value := unwrapped(value), jax.core.Tracer):
        raise TypeError(f"{name} must be a Python number; got a traced {describe(value)}")
    number = known_number(value) if getattr(value, "shape", ()) == () else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise wrong_type(name, "a real number", value)
    if not math.isfinite(number):
        raise wrong_value(name, "finite", number)
    return float(number)


def shift_and_clip(values: AnyArray, shift: int, low: int, high: int) -> AnyArray:
    """clip(values + shift, low, high) as int32, exact for any integer type and any shift."""
    limits = jnp.iinfo(values.dtype)
    if low - shift > limits.max:
        return np.asarray(low, np.int32)
    if high - shift < limits.min:
        return np.asarray(high, np.int32)
    xp = array_module(values)
    edges = np.array([max(low - shift, limits.min), min(high - shift, limits.max)], values.dtype)
    # Both terms may wrap around in 32 bits. Their sum is in range, so the wraps cancel.
    wrapped_shift = np.array(shift % 2**32, np.uint32).astype(np.int32)
    return xp.add(xp.clip(values, *edges).astype(np.int32), wrapped_shift)


def one_of(name: str, value: Any, *choices: str | None) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        raise wrong_value(name, _listed([*map(repr, choices)]), value)
    return value


def implementation_name(value: Any) -> str | None:
    """None, "native" or "xla"."""
    name = one_of("implementation", value, None, "native", "cudnn", "xla")
    return "native" if name == "cudnn" else name


def _saturated(array: AnyArray, dtype: np.dtype) -> AnyArray:
    xp, limit = array_module(array), float(jnp.finfo(dtype).max)
    return xp.where(xp.isinf(array), array, xp.clip(array, -limit, limit)).astype(dtype)


_saturating_cast = jax.custom_jvp(_saturated, nondiff_argnums=(1,))


@_saturating_cast.defjvp
def _saturating_cast_jvp(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _saturating_cast(primals[0], dtype), tangents[0].astype(dtype)


def as_type(array: AnyArray, dtype: np.dtype) -> AnyArray:
    """A cast under which a finite number stays finite, and keeps its gradient.

    NumPy arrays are cast in NumPy, because without x64 JAX would narrow them as it reads them.
    """
    if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize <= dtype.itemsize:
        return array.astype(dtype)
    return (_saturated if isinstance(array, np.ndarray) else _saturating_cast)(array, dtype)


def per_sequence_integers(name: str, value: Any, batch: tuple[int, ...]) -> AnyArray:
    """One integer for the whole batch, or one for each sequence."""
    if is_integer(value := from_list(unwrapped(value))):
        return np.asarray(min(max(int(value), -(2**63)), 2**63 - 1), np.int64)
    if not isinstance(value, np.ndarray | jax.Array) or not (
        jnp.issubdtype(value.dtype, jnp.integer) or value.size == 0
    ):
        raise wrong_type(name, "an int or an integer array", value)
    if batch == () and value.shape == (1,):  # as jax.nn takes it for inputs with no batch axis
        return value.reshape(())
    if value.shape not in ((), batch):
        raise ValueError(f"{name} must be a scalar or have shape {batch}; got {value.shape}")
    return value if value.size else np.zeros(value.shape, np.int32)


def broadcast(array: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    return array_module(array, shape=shape).broadcast_to(array, shape)


def is_staged(array: jax.Array) -> bool:
    """Whether a call on it is part of a program, and not eager."""
    tracer = jax.core.Tracer
    return isinstance(array, tracer) and isinstance(jax.lax.iota(np.int32, 0), tracer)


def static_integer(name: str, value: Any, what: str = "a Python int") -> int:
    """An int, or a concrete array that holds just one."""
    if not is_integer(number := known_number(value)):
        raise wrong_type(name, what, value)
    return int(number)


def size(name: str, value: Any, least: int = 1) -> Any:
    if jax.export.is_symbolic_dim(value):
        return value
    if (value := static_integer(name, value, "an int, and not traced")) < least:
        raise wrong_value(name, f"at least {least}", value)
    return value
