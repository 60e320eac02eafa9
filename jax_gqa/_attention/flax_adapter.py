"""`jax_gqa.flax_attention`. It imports nothing from Flax."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gqa._attention import api, arguments

_LEVELS = ("default", "high", "highest")


def _matmul_precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    """`attention` follows the ambient precision. Of a pair, the finer is taken."""
    if precision is None:
        return contextlib.nullcontext()
    sides = precision if isinstance(precision, tuple | list) else (precision,)
    try:
        level = max(_LEVELS.index(lax.Precision(side).name.lower()) for side in sides)
    except ValueError:
        raise ValueError(
            "precision must be None, a jax.lax.Precision, the name of one or a pair of them; "
            f"got {arguments.describe(precision)}"
        ) from None
    return jax.default_matmul_precision(_LEVELS[level])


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
    is_causal: bool = False,
    input_positions: ArrayLike | None = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **options: Any,
) -> jax.Array:
    """`attention` as the `attention_fn` of Flax's NNX and Linen attention modules.

    It takes the arguments of Flax's `dot_product_attention`, and differs from it in two ways: a
    row that sees no key gives 0, and the dropout mask is that of `dropout_mask`.

    Warning:
        Flax's modules pass their own dropout settings, `mask`, `dtype` and `precision`, and NNX its
        own `is_causal`. These silently override values bound with `functools.partial`. Set them on
        the module or in its call, and bind causality as `local_window_size=(None, 0)`.

    Args:
        mask: Broadcastable to [B, N, T, S], of any type. A key is visible where it is not 0.
        deterministic: Turns dropout off.
        dtype: The type to compute in. Defaults to the common type of query, key and value.
        precision: Replaces `jax.default_matmul_precision` for this call. A
            `DotAlgorithmPreset` is refused.
        module: Flax passes it for `sow_weights=True`, which raises: the weights are never stored.
        input_positions: Must be None. They are for an `attention_fn` that rotates query and key.
        force_fp32_for_softmax: Ignored, because the softmax is never narrower than float32.
        qk_attn_weights_einsum: Must be None, as must `attn_weights_value_einsum`.
        **options: Passed on to `attention`. Bind them with `functools.partial`.

    Example:
        >>> windowed = functools.partial(flax_attention, local_window_size=(128, 0))  # causal
        >>> layer = flax.linen.MultiHeadDotProductAttention(num_heads=8, attention_fn=windowed)
    """
    if module is not None:
        raise ValueError(
            "sow_weights=True needs the attention weights, which jax_gqa never stores; "
            "use Flax's own attention_fn for that call"
        )
    for name, einsum in (
        ("qk_attn_weights_einsum", qk_attn_weights_einsum),
        ("attn_weights_value_einsum", attn_weights_value_einsum),
    ):
        if einsum is not None:
            raise ValueError(
                f"{name} must be None, because the fused kernel forms both products itself; "
                f"got {arguments.describe(einsum)}"
            )
    if input_positions is not None:
        raise ValueError(
            "input_positions must be None, because flax_attention applies no rotary embedding; "
            f"got {arguments.describe(input_positions)}. Wrap it in an attention_fn that rotates "
            "query and key first"
        )
    if options.get("return_residual"):
        raise ValueError("return_residual must be False, because Flax expects one array; got True")
    if mask is not None:
        mask = arguments.array_of("mask", mask, "bools or numbers", jnp.bool_, jnp.number)
        mask = mask.astype(bool)
    named = {"query": query, "key": key, "value": value}
    arrays = [arguments.float_array(name, array) for name, array in named.items()]
    dtype = jnp.result_type(*arrays) if dtype is None else dtype
    query, key, value = (array.astype(dtype) for array in arrays)
    with _matmul_precision(precision):
        return api.attention(
            query,
            key,
            value,
            bias,
            mask,
            is_causal=is_causal,
            dropout_rate=0.0 if arguments.flag("deterministic", deterministic) else dropout_rate,
            dropout_rng=dropout_rng,
            broadcast_dropout=broadcast_dropout,
            **options,
        )
