"""`score_mod` and `mask_mod`: from a user's function to a Mod and its aux arrays, and plain JAX."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from jax_gqa._attention.spec import Sizes
from jax_gqa._codegen import mod as codegen
from jax_gqa._codegen.aux_arrays import Grid
from jax_gqa._codegen.mod import Mod
from jax_gqa._core import arguments, meshes
from jax_gqa._core.arguments import AnyArray

ScoreMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], Any]
MaskMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], Any]

_SIGNATURES = {"score_mod": "(score, b, h, q_idx, kv_idx)", "mask_mod": "(b, h, q_idx, kv_idx)"}


def _checked_result(name: str, result: Any, dtype: np.dtype) -> jax.Array:
    is_mask, kinds = name == "mask_mod", (jax.Array, np.ndarray, np.generic, bool, int, float)
    array = jnp.asarray(result) if isinstance(result, kinds) else None
    if array is None or not jnp.issubdtype(array.dtype, jnp.bool_ if is_mask else jnp.floating):
        wanted = "a bool, True where the key is visible" if is_mask else "a float, the new score"
        raise TypeError(f"{name} must return {wanted}; got {arguments.describe(result)}")
    if array.shape:
        raise ValueError(
            f"{name} must return a scalar, because it is given one score at a time; got "
            f"{arguments.describe(array)}. Index every axis of the arrays that it uses"
        )
    return array if is_mask else array.astype(dtype)


def _jaxpr(name: str, function: Any, dtype: np.dtype) -> Any:
    if not callable(function):
        raise arguments.wrong_type(name, f"a function of {_SIGNATURES[name]}", function)

    def traced(score: jax.Array, *indices: jax.Array) -> jax.Array:  # new, so that JAX caches none
        given = indices if name == "mask_mod" else (score, *indices)
        return _checked_result(name, function(*given), dtype)

    try:
        return jax.make_jaxpr(traced)(ShapedArray((), dtype), *[ShapedArray((), np.int32)] * 4)
    except jax.errors.TracerArrayConversionError as error:
        advice = "Its arguments are traced: use jax.numpy, and index jnp.asarray(a NumPy array)"
        raise TypeError(f"{name} hands an argument to NumPy. {advice}") from error
    except jax.errors.TracerBoolConversionError as error:
        advice = "Use &, |, ~ and jnp.where in place of and, or, not and if"
        raise TypeError(f"{name} branches on a traced value. {advice}") from error
    except Exception as error:
        error.add_note(f"jax_gqa called {name}{_SIGNATURES[name]} on scalars.")
        if "shard" in str(error).lower().replace("shard_map", ""):  # releases differ in its type
            error.add_note(
                "On an Explicit mesh JAX indexes no sharded axis. Let the function use "
                "jax.sharding.reshard(array, jax.P()), or make the call inside a shard_map."
            )
        raise


def uses_query_index(name: str, function: Any) -> bool:
    if function is None:
        return False
    jaxpr = _jaxpr(name, function, np.dtype(np.float32)).jaxpr
    return any(x is jaxpr.invars[3] for equation in jaxpr.eqns for x in equation.invars)


def _first_query(offset: AnyArray, queries: Any) -> jax.Array:
    """Its q_idx, as int32."""
    limits = np.iinfo(np.int32)
    first = arguments.shift_and_clip(offset, 0, limits.min, limits.max)
    most = limits.max - (max(queries - 1, 0) if isinstance(queries, int) else 0)
    if isinstance(offset, np.ndarray) and ((first != offset) | (first > most)).any():
        raise ValueError(
            f"query_offset must be from {limits.min} to {most}, for every q_idx to fit in int32; "
            f"got {offset}"
        )
    return meshes.replicated(first)


def _whole_if_partly_manual(arrays: Sequence[Any]) -> Sequence[Any]:
    """Inside such a shard_map, XLA may abort on a lookup or its transpose that Auto axes shard."""
    mesh = jax.sharding.get_abstract_mesh()
    if not (mesh.manual_axes and mesh.auto_axes):
        return arrays
    return lax.with_sharding_constraint(arrays, jax.P())


def traced(
    name: str, function: Any, sizes: Sizes, offset: AnyArray, dtype: np.dtype
) -> tuple[Mod | None, tuple[jax.Array, ...]]:
    """With its aux arrays [..., K, G, L], which have a size of 1 where they do not vary."""
    if function is None:
        return None, ()
    is_mask = name == "mask_mod"
    jaxpr = _jaxpr(name, function, arguments.wide_dtype(np.float32 if is_mask else dtype))
    first = _first_query(offset, sizes.queries)
    if any(isinstance(x, jax.ref.AbstractRef) for x in map(jax.typeof, jaxpr.consts)):
        raise TypeError(f"{name} uses a Ref. Read it first, and let the function use ref[...]")
    if any(type(effect).__name__ == "InternalMutableArrayEffect" for effect in jaxpr.effects):
        raise TypeError(f"{name} makes a Ref. Use an array, and array.at[index].set(value)")

    def grouped(array: jax.Array) -> jax.Array:
        batch = [1] * len(sizes.batch) if array.shape[0] == 1 else sizes.batch
        heads = (1, 1) if array.shape[1] == 1 else (sizes.kv_heads, sizes.group)
        array = lax.stop_gradient(array) if is_mask else array
        return meshes.on_the_mesh(array).reshape(*batch, *heads, array.shape[-1])

    counts = math.prod(sizes.batch), sizes.heads, sizes.queries, sizes.keys
    grid = Grid(*counts, first.ravel() if first.ndim else first)
    jaxpr = ClosedJaxpr(jaxpr.jaxpr, _whole_if_partly_manual(jaxpr.consts))
    with jax.debug_nans(False), jax.debug_infs(False):  # an entry that is never read may be either
        mod, arrays = codegen.read(jaxpr, grid, name)
        return mod, tuple(map(grouped, _whole_if_partly_manual(arrays)))


def after_row_bias(score_mod: ScoreMod, bias: jax.Array, sizes: Sizes, offset: AnyArray) -> Any:
    """`score_mod` of the score plus a bias [..., K, G, T or 1, 1].

    The score_grad pass does not sum over keys, as the gradient of such a bias then needs.
    """
    full = (*sizes.batch, sizes.kv_heads, sizes.group, bias.shape[-2], 1)
    bias = bias.astype(arguments.wide_dtype(bias.dtype))  # in which the heads' gradients add up
    rows = jnp.broadcast_to(meshes.replicated(bias), full).reshape(-1, sizes.heads, full[-2])
    first = jnp.broadcast_to(_first_query(offset, sizes.queries), sizes.batch).ravel()

    def modified(score: Any, b: Any, h: Any, query: Any, key: Any) -> Any:
        row = 0 if full[-2] == 1 else query - first[b]
        return score_mod(score + rows[b, h, row].astype(score.dtype), b, h, query, key)

    return modified if callable(score_mod) else score_mod


def applied(
    mod: Mod, aux: Sequence[jax.Array], queries: int, scores: Any, visible: Any, i: Any, j: Any
) -> jax.Array:
    """In plain JAX, on arrays [..., K, G, rows, keys] that broadcast together."""
    if mod.program is None and visible.shape[-2:] != (1, 1):
        aux, scores, i, j = _at_visible_scores(visible, aux, scores, i, j)
    if any(meshes.split_of(scores)):  # JAX types a lookup only if its array is sharded as its index
        aux = [_on_each_shard(x, scores) for x in aux]
    aux = _whole_if_partly_manual(aux)
    whole = [lax.expand_dims(x, range(x.ndim - 1, scores.ndim)) for x in aux]
    at = functools.partial(mod.at, queries=queries)
    return codegen.mapped(at, scores.ndim, scores, visible, i, j, *whole)


def _at_visible_scores(visible: jax.Array, aux: Sequence[jax.Array], *arrays: jax.Array) -> Any:
    """The score, i and j of each hidden score become those of a visible one of its head.

    A function may be NaN where it is hidden. One that is not compiled reads whole arrays, whose
    gradients no select on an entry could guard.
    """
    order = lax.broadcasted_iota(np.int32, visible.shape, visible.ndim - 2) * visible.shape[-1]
    order += lax.broadcasted_iota(np.int32, visible.shape, visible.ndim - 1)
    is_last = order == jnp.where(visible, order, -1).max(axis=(-2, -1), keepdims=True)
    shows = visible.any(axis=(-2, -1))[..., None]

    def moved(x: jax.Array) -> jax.Array:
        spare = jnp.where(is_last, lax.stop_gradient(x), 0).sum((-2, -1), x.dtype, keepdims=True)
        return jnp.where(visible, x, spare)

    floats = (jnp.issubdtype(x.dtype, jnp.floating) for x in aux)
    pairs = zip(aux, floats, strict=True)
    aux = [jnp.where(shows, x, lax.stop_gradient(x)) if is_float else x for x, is_float in pairs]
    return aux, *map(moved, arrays)


def _on_each_shard(array: jax.Array, scores: jax.Array) -> jax.Array:
    split = meshes.split_of(scores)[:-2]
    heads = (scores.shape[i] if names else array.shape[i] for i, names in enumerate(split))
    sharding = meshes.sharding_of(jax.typeof(scores).sharding.mesh, split)
    return jnp.broadcast_to(array, (*heads, array.shape[-1]), out_sharding=sharding)
