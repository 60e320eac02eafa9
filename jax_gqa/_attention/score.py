"""What changes a score: the scale, the softcap, a bias and ALiBi. Sinks join the softmax here too.

Each option has its check and operand, its term in `modify`, and its gradient in `gradients`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gqa._attention import mask, sharding
from jax_gqa._attention.spec import BackwardInputs, Gradients, Options, Sizes, Spec, Statistics
from jax_gqa._core import arguments, meshes
from jax_gqa._core.arguments import AnyArray, as_type, wrong_shape, wrong_type, wrong_value

# The options that have one number for each query head: the field, and the argument's name.
PER_HEAD = {"sinks": "sinks", "slopes": "alibi_slopes"}

_FARTHEST_OFFSET = 2**30  # so that a distance between positions fits in 32 bits


def modify(
    products: jax.Array, options: Options, spec: Spec, i: jax.Array, j: jax.Array, probe: Any
) -> jax.Array:
    """q.k [..., K, G, rows, keys] -> scores, in plain JAX. The kernels' ScoreMod is the same.

    i and j are each score's query and key index. A scale is given for each row. `probe` is None,
    or a bias of zeros whose gradient is score_grad's result.
    """
    scores = products * (spec.scale if options.scale is None else options.scale)
    if spec.softcap is not None:
        scores = spec.softcap * jnp.tanh(scores / spec.softcap)
    if options.bias is not None:
        scores += options.bias.astype(scores.dtype)
    if options.slopes is not None and options.query_offset is not None:
        offset = options.query_offset[..., None, None, None]
        distance = abs(i - j + offset).astype(scores.dtype)
        scores -= options.slopes[..., None, None] * distance
    if probe is not None:
        scores += -probe * distance if spec.of_slopes else probe
    return scores


def checked_softcap(softcap: Any) -> float | None:
    if softcap is None:
        return None
    cap = arguments.static_number("softcap", softcap)
    if cap != 0 and not 2.0**-60 <= cap <= 2.0**60:
        raise wrong_value("softcap", "positive (2**-60 to 2**60), or 0 or None for no cap", softcap)
    return cap or None


def checked_scale(scale: Any, query: jax.Array) -> tuple[float, AnyArray | None]:
    """(the static scale, a scalar that takes its place or None)

    In an eager call an array stays an operand, so that a new value compiles nothing.
    """
    default, scale = query.shape[-1] ** -0.5, arguments.unwrapped(scale)
    wide = arguments.wide_dtype(query.dtype)
    if scale is None:
        return default, None
    if isinstance(scale, jax.core.Tracer):
        if scale.size != 1 or not jnp.isdtype(scale.dtype, ("real floating", "integral")):
            raise wrong_type("scale", "a real scalar", scale)
        return default, as_type(scale.reshape(()), wide)
    number = arguments.static_number("scale", arguments.known_number(scale))
    if not arguments.is_concrete_array(scale) or arguments.is_staged(query):
        return number, None
    return default, as_type(np.array(number), wide)


def make_spec(
    function: str, query: jax.Array, scale: Any, softcap: Any, implementation: Any, **_: Any
) -> tuple[Spec, AnyArray | None]:
    """With the `scale` operand, if there is one."""
    static_scale, scale = checked_scale(scale, query)
    chosen = arguments.implementation_name(implementation)
    precision = jax.default_matmul_precision.value
    return Spec(function, chosen, precision, static_scale, checked_softcap(softcap)), scale


def per_head(sizes: Sizes, dtype: np.dtype, given: dict[str, Any]) -> dict[str, AnyArray]:
    """Those of PER_HEAD that are given, each [N], by field."""
    found = {}
    for field, name in PER_HEAD.items():
        if given.get(name) is not None:
            array = _real_array(name, given[name], "real numbers")
            if array.shape != (sizes.heads,):
                raise wrong_shape(name, f"shape ({sizes.heads},), one for each query head", array)
            found[field] = as_type(array, arguments.wide_dtype(dtype))
    return found


def _real_array(name: str, value: Any, what: str) -> AnyArray:
    array = arguments.array_of(name, value, what, jnp.floating, jnp.integer)
    return meshes.on_the_mesh(array) if isinstance(array, jax.core.Tracer) else array


def tables(
    sizes: Sizes, dtype: np.dtype, scale: AnyArray | None, offset: AnyArray, given: dict[str, Any]
) -> dict[str, AnyArray]:
    """By field. Those with a gradient get their full size only once they are split like k."""
    ones, wide = (1,) * len(sizes.batch), arguments.wide_dtype(dtype)
    found = {} if scale is None else {"scale": scale.reshape(*ones, 1)}
    for name, array in per_head(sizes, dtype, given).items():
        grouped = sharding.ready_to_group(array, -1, sizes.kv_heads)
        found[name] = grouped.reshape(*ones, sizes.kv_heads, sizes.group)
    if "slopes" in found:
        near = arguments.shift_and_clip(offset, 0, -_FARTHEST_OFFSET, _FARTHEST_OFFSET)
        found["query_offset"] = arguments.broadcast(near[..., None], (*sizes.batch, sizes.kv_heads))
    if given["bias"] is not None:
        bias = _real_array("bias", given["bias"], "floats or integers")
        if jnp.issubdtype(bias.dtype, jnp.integer) or bias.dtype.itemsize > wide.itemsize:
            bias = as_type(bias, wide)
        bias = mask.per_score("bias", bias, sizes)
        found["bias"] = bias.astype(jnp.bfloat16) if bias.dtype.itemsize == 1 else bias
    return found


def sink_for_empty_rows(lse: jax.Array, options: Options) -> jax.Array:
    """The kernels give -inf there. The gradient that a padding row brings must not reach a sink."""
    if options.sinks is None:
        return lse
    sinks, real = options.sinks[..., None], mask.real_tokens(options, lse.shape[-1])[..., None, :]
    is_empty = lse == -jnp.inf  # which also gives `real` the split of the sequence
    return jnp.where(is_empty, jnp.where(is_empty & real, sinks, jax.lax.stop_gradient(sinks)), lse)


def sink_terms(sinks: jax.Array, rows: Statistics, delta: Any) -> jax.Array:
    """[..., K, G, T]: each row's share of a sink's gradient; 0 for a row that sees no key."""
    sees_keys = rows.row_max != -jnp.inf
    logits = sinks[..., None] - jnp.where(sees_keys, rows.row_max, 0)
    return -jnp.exp(jnp.where(sees_keys, logits - rows.log_sum, -jnp.inf)) * delta


def needs_delta(options: Options, spec: Spec) -> bool:
    given = options.bias, options.sinks, options.slopes
    return any(x is not None for x in given) or bool(aux_with_gradient(options, spec))


def aux_with_gradient(options: Options, spec: Spec) -> set[int]:
    """Their numbers in `score_aux`."""
    if spec.score_mod is not None and spec.score_mod.program is not None:
        return set(spec.score_mod.device.targets)
    return {i for i, x in enumerate(options.score_aux) if jnp.issubdtype(x.dtype, jnp.floating)}


def gradients(
    saved: BackwardInputs, results: Gradients, score_grad: Callable[..., jax.Array]
) -> dict[str, jax.Array]:
    """By field. `score_grad(**spec_fields)` runs that pass; JAX drops any that nobody asks for."""
    grads = {}
    if results.scale_grad is not None:
        grads["scale"] = results.scale_grad.sum(axis=(-2, -1))
    of_sinks = None if saved.sinks is None else sink_terms(saved.sinks, saved, results.delta)
    if of_sinks is not None:
        grads["sinks"] = of_sinks.sum(axis=-1)
    if saved.slopes is not None:
        grads["slopes"] = score_grad(summed_axes=(-2,), of_slopes=True).sum(axis=(-2, -1))
    if (bias := saved.bias) is None:
        return grads
    shared = tuple(axis for axis in range(-bias.ndim, 0) if bias.shape[axis] == 1)
    if -1 in shared:  # raising a whole row moves only its log-sum-exp, and its share with the sink
        lse_grad = 0 if saved.lse_grad is None else saved.lse_grad
        of_rows = jnp.where(saved.row_max == -jnp.inf, 0, lse_grad)
        terms = (of_rows if of_sinks is None else of_rows - of_sinks)[..., None]
    elif -2 in shared:  # summing over heads too would leave the kernel too few pieces of work
        terms = score_grad(summed_axes=(-2,))
    else:
        return grads | {"bias": score_grad(summed_axes=shared)}
    return grads | {"bias": terms.sum(axis=shared, keepdims=True).astype(bias.dtype)}
