"""`jax_gqa.flax_attention` and `flax_attention_with`. They import nothing from Flax."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gqa._attention import api, chunks, sharding
from jax_gqa._attention import mask as masks
from jax_gqa._attention.backends import plain
from jax_gqa._attention.derivatives import Results
from jax_gqa._attention.spec import Inputs, Sizes, Spec, group_heads, sizes_of, ungroup_heads
from jax_gqa._core import arguments, meshes

_LEVELS = ("default", "high", "highest")


def _matmul_precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    """`attention` follows the ambient precision. Of a pair, the finer is taken."""
    if precision is None:
        return contextlib.nullcontext()
    sides = precision if isinstance(precision, tuple | list) else (precision,)
    try:
        level = max(_LEVELS.index(lax.Precision(side).name.lower()) for side in sides)
    except ValueError:
        wanted = "None, a jax.lax.Precision, the name of one or a pair of them"
        raise arguments.wrong_value("precision", wanted, precision) from None
    return jax.default_matmul_precision(_LEVELS[level])


def _position_of_lone_query(mask: Any, lengths: Any, sizes: Sizes) -> ArrayLike:
    """The last key that the mask and the lengths show. While Flax decodes, that is the query's."""
    last: Any = sizes.keys - 1
    if lengths is not None:
        lengths = arguments.per_sequence_integers("key_value_seq_lengths", lengths, sizes.batch)
        last = arguments.shift_and_clip(lengths, -1, 0, last)
    if mask is None:
        return last
    positions = np.arange(sizes.keys, dtype=np.int32).reshape(*[1] * len(sizes.batch), -1)
    shown = masks.mask_array(mask, sizes).any(axis=(-4, -3, -2))  # [..., S or 1]
    shown &= positions <= jnp.broadcast_to(last, sizes.batch)[..., None]
    return jnp.broadcast_to(jnp.where(shown, positions, 0).max(axis=-1), sizes.batch)


@functools.partial(jax.jit, static_argnums=1)
def _softmax_of_scores(inputs: Inputs, spec: Spec) -> Results:
    """The output is [..., K, G, T, S], in at least float32."""
    queries, keys = inputs.query.shape[-2], inputs.key.shape[-2]
    wide = arguments.wide_dtype(inputs.query.dtype)
    # Padding is zeroed by a select, so that NaN there reaches no gradient.
    query = jnp.where(masks.real_tokens(inputs, queries)[..., None, :, None], inputs.query, 0)
    key = jnp.where(masks.real_tokens(inputs, keys, of_keys=True)[..., None], inputs.key, 0)
    block = inputs.replace(query=query.astype(wide), key=key.astype(wide))
    if block.scale is not None:  # these two as columns, [..., K, 1, 1 or T, 1]
        block = block.replace(scale=block.scale[..., None, None, None])
    if block.query_segments is not None:
        block = block.replace(query_segments=block.query_segments[..., None, :, None])
    products = jnp.einsum("...gtd,...sd->...gts", block.query, block.key)
    rows = jnp.arange(queries, dtype=np.int32)[:, None]
    scores = plain.scores_of(products, block, spec, queries, rows)
    row_max = lax.stop_gradient(scores.max(axis=-1, initial=-np.inf))
    weights = jnp.exp(scores - jnp.where(row_max == -np.inf, 0, row_max)[..., None])
    return Results(output=plain.normalised(block, spec, weights, weights.sum(-1), row_max).output)


def _attention_weights(*arrays: Any, **options: Any) -> jax.Array:
    """[..., N, T, S] of that call of `attention`, before dropout."""
    call = inspect.signature(api.attention).bind(*arrays, **options)
    call.apply_defaults()
    given = call.arguments | {"implementation": "xla", "dropout_rate": 0.0}
    tokens, sizes, finish = api.checked_tokens(given)
    tables, spec = api.checked_options("flax_attention", given, tokens, sizes)
    query, key = group_heads(tokens[0], sizes.kv_heads), tokens[1].swapaxes(-3, -2)
    over = sharding.sequence_axes(query)
    inputs = Inputs.of(sharding.align_options(tables, key, over), query=query, key=key, value=key)
    with meshes.in_mesh_of(query), jax.disable_jit(False):  # as in `attention`
        if over and query.size:
            results = chunks.run(_softmax_of_scores, inputs, spec, over)
        else:
            results = _softmax_of_scores(inputs, spec)
    return finish(Results(output=ungroup_heads(results.output))).swapaxes(-3, -2)


# Linen passes only the parameters that are named here. One left to **options would be lost.
def flax_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    module: Any = None,
    *,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
    input_positions: ArrayLike | None = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **options: Any,
) -> jax.Array:
    """`attention` as the `attention_fn` of Flax's NNX and Linen attention modules.

    It takes the arguments of Flax's `dot_product_attention`, but a row that sees no key gives 0,
    not the values' mean, and dropout draws the mask of `dropout_mask` from Flax's key.

    With T = 1 < S and no `query_offset`, the query stands at the last key that the mask and
    `key_value_seq_lengths` show. So causality, windows and ALiBi hold while a module decodes.

    Args:
        mask: Broadcastable to [B, N, T, S], of any type. A key is visible where it is not 0.
        deterministic: Turns dropout off.
        dtype: The type to compute in. Defaults to the common type of query, key and value.
        precision: Replaces `jax.default_matmul_precision` for this call. Of a pair, the finer is
            used. A `DotAlgorithmPreset` is refused.
        module: Flax passes it for `sow_weights=True`, and gets the "attention_weights" [B, N, T, S]
            from before dropout. Plain JAX computes them beside the kernel, in quadratic memory.
        promote_dtype: Called once, on (query, key, value) with `dtype=`. They then take one type.
        input_positions: Must be None. They are for an `attention_fn` that rotates query and key.
        force_fp32_for_softmax: Sows the weights uncast. The softmax is always at least float32.
        qk_attn_weights_einsum, attn_weights_value_einsum: Must be None: the kernel multiplies.
        **options: Passed on to `attention`. Bind them with `flax_attention_with`.

    Example:
        >>> flax.linen.MultiHeadDotProductAttention(num_heads=8, attention_fn=flax_attention)
    """
    multiplies = "the fused kernel forms both products itself"
    rotates = "only an attention_fn that wraps flax_attention can rotate query and key"
    for name, given, reason in (
        ("qk_attn_weights_einsum", qk_attn_weights_einsum, multiplies),
        ("attn_weights_value_einsum", attn_weights_value_einsum, multiplies),
        ("input_positions", input_positions, rotates),
    ):
        if given is not None:
            raise arguments.wrong_value(name, f"None, because {reason}", given)
    for name in ("return_residual", "return_max_logit"):
        if arguments.flag(name, options.get(name, False)):
            raise ValueError(f"{name} must be False, because Flax expects one array; got True")
    if mask is not None:
        mask = arguments.array_of("mask", mask, "bools or numbers", jnp.bool_, jnp.number)
        mask = mask.astype(bool)
    if promote_dtype is not None:
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
        dtype = None
    named = {"query": query, "key": key, "value": value}
    arrays = [arguments.float_array(name, array) for name, array in named.items()]
    dtype = jnp.result_type(*arrays) if dtype is None else dtype
    query, key, value = (array.astype(dtype) for array in arrays)
    sizes = sizes_of(query, key, value, any_length=module is None)
    if options.get("query_offset") is None and masks.needs_offset(sizes, is_causal, **options):
        lengths = options.get("key_value_seq_lengths")
        options["query_offset"] = _position_of_lone_query(mask, lengths, sizes)
    if not arguments.flag("deterministic", deterministic):
        options |= {"dropout_rate": dropout_rate, "dropout_rng": dropout_rng}
    options |= {"is_causal": is_causal, "broadcast_dropout": broadcast_dropout}
    with _matmul_precision(precision):
        output = api.attention(query, key, value, bias, mask, **options)
        if module is not None:
            weights = _attention_weights(query, key, value, bias, mask, **options)
            weights = weights if force_fp32_for_softmax else weights.astype(dtype)
            module.sow("intermediates", "attention_weights", weights)  # NNX's Intermediate
    return output


def _has_zero_rate(options: dict[str, Any]) -> bool:
    """A traced rate may be anything."""
    rate = arguments.known_number(options.get("dropout_rate"))
    return not isinstance(rate, jax.core.Tracer) and rate == 0


class _WithOptions:
    __signature__ = inspect.signature(flax_attention)  # Linen reads it

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def __call__(self, *arrays: Any, **passed: Any) -> jax.Array:
        options = self._options
        passed = self.__signature__.bind(*arrays, **passed).arguments
        passed |= passed.pop("options", {})
        has_no_dropout = passed.get("deterministic") and _has_zero_rate(passed)
        binds_dropout = "dropout_rate" in options and not _has_zero_rate(options)
        if has_no_dropout and binds_dropout and "deterministic" not in options:
            raise ValueError(
                f"dropout_rate={options['dropout_rate']} is bound, but the module's own is 0, so "
                "it never says whether it is training. Set dropout_rate on the module"
            )
        if options.get("dropout_seed") is not None:
            passed["dropout_rng"] = None
        return flax_attention(**passed | options)


def flax_attention_with(**options: Any) -> Callable[..., jax.Array]:
    """`flax_attention` with options that win over what Flax's module passes.

    With `functools.partial` the module's `mask`, `dtype` and `is_causal` would win.

    Args:
        **options: Arguments of `flax_attention` or `attention`. Arrays may be traced. A
            `dropout_rate` raises if the module's own is 0, because such a module never says whether
            it is training.

    Example:
        >>> causal = flax_attention_with(is_causal=True, local_window_size=(128, 0))
        >>> flax.linen.MultiHeadDotProductAttention(num_heads=8, attention_fn=causal)
    """
    known = {*_WithOptions.__signature__.parameters, *inspect.signature(api.attention).parameters}
    if unknown := options.keys() - (known - {"query", "key", "value", "options"}):
        raise TypeError(
            f"options must be those of flax_attention or attention; got {sorted(unknown)}"
        )
    return _WithOptions(options)
