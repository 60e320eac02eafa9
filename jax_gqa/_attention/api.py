"""`jax_gqa.attention`: from its arguments to operands and a spec."""

import dataclasses
import functools
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_gqa._attention import (
    chunks,
    derivatives,
    dropout,
    float8,
    grouping,
    mods,
    op,
    score,
    sharding,
    symbolic,
    tiles,
)
from jax_gqa._attention import mask as masks
from jax_gqa._attention.backends import plain
from jax_gqa._attention.derivatives import Results
from jax_gqa._attention.mods import MaskMod, ScoreMod
from jax_gqa._attention.sharding import AxisName
from jax_gqa._attention.spec import (
    LONGEST_DECODED_QUERY,
    Inputs,
    Options,
    Sizes,
    Spec,
    group_heads,
    sizes_of,
    ungroup_heads,
)
from jax_gqa._core import arguments, meshes
from jax_gqa._core.errors import ShardingWarning

Tokens = tuple[jax.Array, ...]  # query, key and value, as the caller lays them out


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    implementation: Literal["native", "cudnn", "xla"] | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike | None = None,
    query_segment_ids: ArrayLike | None = None,
    key_value_segment_ids: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    dropout_rate: ArrayLike = 0.0,
    dropout_rng: ArrayLike | None = None,
    dropout_seed: ArrayLike | None = None,
    dropout_offset: ArrayLike = 0,
    broadcast_dropout: bool = False,
    batch_axis_name: AxisName | None = None,
    head_axis_name: AxisName | None = None,
    reproducible: bool = False,
    batch_invariant: bool = False,
    return_max_logit: bool = False,
    checkpoint_name: str | None = None,
    forward_mode: bool = False,
    compute_dtype: DTypeLike | None = None,
) -> Any:
    """Fused grouped-query attention: `dropout(softmax(scores)) @ value`.

    With p = i + query_offset, the score of query i and key j in head n is

        cap(scale * query[i] . key[j]) + bias[n, i, j] - alibi_slopes[n] * |p - j|

    where cap(x) = softcap * tanh(x / softcap). `score_mod` follows, and hidden keys are then left
    out. Neither the scores nor the dropout mask are stored; the backward pass regenerates both. A
    row that sees no key has output 0, gradients 0 and log-sum-exp -inf (or its sink).

    Options combine unless their entries say otherwise, and a visible key passes every one. Padding
    may hold anything: a NaN in its tokens or cotangents reaches no result, and its rows give their
    sink no gradient. A token that is only hidden, as by `mask`, is not padding. Beside narrower
    tokens, a float64 scale, bias, sink or slope is rounded to float32, and stays finite if it was.

    Args:
        query: [B, T, N, D], with any number of batch axes: bfloat16, float16, float32 or float64.
        key: [B, S, K, D]. N is a multiple of K, and head n reads KV head n // (N / K).
        value: [B, S, K, Dv]. All three have one type.
        bias: Floats or integers broadcastable to [B, N, T, S], and never expanded. -inf hides a
            key, but `finfo.min` is just a number. It has a gradient.
        mask: Bools or integers, shaped like `bias`. A key is visible where it is nonzero.
        scale: A finite number or an array of size 1, by default 1 / sqrt(D). If traced, it has a
            gradient. Outside `jit`, a new array compiles nothing.
        is_causal: Query i sees key j only if j <= p. It is static.
        query_seq_lengths: An int or [B], clamped to [0, T]. Later rows are padding.
        key_value_seq_lengths: Likewise for keys and values. Each may be given alone.
        local_window_size: (left, right) or one int for both: p - left <= j <= p + right. None
            leaves a side unbounded. A side may be a traced integer. A negative one raises, or if
            traced makes the output NaN.
        implementation: None runs a native kernel, or plain JAX with a `FallbackWarning`.
            "native" (or "cudnn") raises instead. "xla" is plain JAX.
        return_residual: Also return the log-sum-exp of the scores, [B, T, N], in float32
            (float64 for float64), with sinks and before dropout. It has a gradient.
        query_offset: An int or [B]: the key position of query 0, which may be negative. S - T
            aligns the last query with the last key. None means 0, but raises if T = 1 < S and
            `is_causal`, a window, ALiBi or a function of `q_idx` depends on it.
        query_segment_ids: [B, T] integers of any type, in any order. A query sees only keys of its
            own id. A negative id marks padding.
        key_value_segment_ids: [B, S]. Defaults to the query's ids when T = S.
        softcap: A static positive number that bounds the scaled products. 0 or None is no cap.
        sinks: [N] logits that join the softmax's denominator only. They have a gradient.
        alibi_slopes: [N]. They have a gradient.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` gives the new score, and -inf hides the
            key. It is written in `jax.numpy` on scalars, and compiled into the kernel. b counts
            the batch in row-major order, h the query heads, and q_idx is p. It may index any arrays
            that it closes over, and their floats have gradients. What cannot be compiled runs as
            plain JAX with a `FallbackWarning`.
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` is True where the key is visible. Likewise. Tiles
            of scores that it or `mask` hides are skipped; `mask_tiles` shows them.
        dropout_rate: At least 0 and below 1, in steps of 1/256. The mean stays as it is. At a
            static 0 the other dropout arguments are ignored. If traced, it has no gradient, and
            one that is out of range makes the output NaN.
        dropout_rng: A JAX key, typed or raw, and fresh each step. Give this or `dropout_seed`.
        dropout_seed: 64 bits: an int, an integer scalar (zero-extended) or uint32[2], low word
            first. Without x64, `jit` cuts a 64-bit NumPy argument to 32 bits, so pass uint32[2].
        dropout_offset: Where in the seed's stream to start, in the same forms. A call uses
            64 * B * N offsets. Key, seed and offset may be traced.
        broadcast_dropout: Use one mask for all of batch and heads, and for the shards along
            the axes that the next two arguments name.
        batch_axis_name: Inside `shard_map` or `pmap`, the axis that splits the (first) batch axis,
            or a tuple in the `PartitionSpec`'s order; name manual axes only. With these names
            dropout equals the unsharded call's. Without them, shards draw independent masks.
        head_axis_name: Likewise for the heads, which pair by their local shapes.
        reproducible: Make gradients bit-identical from run to run. The output always is.
        batch_invariant: A row's output has the same bits whatever else is in the call, and they
            are those of `cached_attention(..., batch_invariant=True)`. It needs a native kernel.
            Sums run in blocks from key 0, so a sequence must start there: segment ids raise, and
            padding belongs on the right.
        return_max_logit: Also return each row's largest visible score, float32 [B, T, N], as
            QK-Clip needs. It is -inf for a row that sees no key, ignores sinks and dropout, and
            has no gradient.
        checkpoint_name: The name under which a `jax.checkpoint` policy finds all that the backward
            pass needs from the forward pass. With None the kernels use two, "jax_gqa_output" and
            "jax_gqa_lse".
        forward_mode: Allow `jax.jvp`, on a fused kernel. `jax.grad` runs the same kernels either
            way. A tangent of an array that `score_mod` captures takes plain JAX, with a
            `FallbackWarning`.
        compute_dtype: `jnp.float8_e4m3fn` scales and rounds 16-bit tokens, and forms both products
            in float8. Expect a relative RMS error of about 5%, and more where scores are large.
            Differentiating the call raises, as does `batch_invariant`. Only Hopper has the kernel,
            for over 16 queries, head sizes up to 256 and no dropout. Any other call rounds the
            tokens alike and multiplies wider, on a GPU with a `FallbackWarning`.

    Returns:
        The output [B, T, N, Dv], or a tuple of it, the log-sum-exp and the largest scores, with
        those that were asked for.

    Example:
        >>> q = jnp.ones((2, 128, 8, 64), jnp.bfloat16)
        >>> k = v = jnp.ones((2, 128, 2, 64), jnp.bfloat16)
        >>> attention(q, k, v, is_causal=True, dropout_rate=0.1, dropout_seed=7).shape
        (2, 128, 8, 64)
    """
    given = dict(locals())
    tokens, sizes, finish = checked_tokens(given)
    if symbolic.has_symbolic_length(*tokens):
        return symbolic.results(tokens, given)
    if arguments.implementation_name(implementation) == "xla":
        tokens = (tokens[0], *grouping.repeated_kv(*tokens))
        sizes = dataclasses.replace(sizes, kv_heads=tokens[1].shape[-2])
    elif grouping.is_needed(*tokens[:2]):
        sizes = dataclasses.replace(sizes, kv_heads=1)
    options, spec = checked_options("attention", given, tokens, sizes)
    spec = float8.checked(spec.invariant_if(batch_invariant), compute_dtype, tokens[0].dtype)
    if spec.batch_invariant and options.query_segments is not None:
        raise ValueError(
            "batch_invariant takes no segment ids, because a document's bits would depend on where "
            "it starts in its row. Give each a row of its own, and pass query_seq_lengths and "
            "key_value_seq_lengths"
        )
    with jax.disable_jit(False):  # or jax.debug_infs would stop at the -inf of a hidden score
        return finish(_attend(tokens, options, spec, sizes.kv_heads))


def checked_tokens(given: dict[str, Any], in_ring: bool = False) -> tuple[Tokens, Sizes, Any]:
    """The tokens, sharded alike; their sizes; and what turns `Results` into the caller's."""
    query, key, value = (arguments.float_array(x, given[x]) for x in ("query", "key", "value"))
    sizes = sizes_of(query, key, value, any_length=not in_ring)
    _, head_names = sharding.checked_names(given["batch_axis_name"], given["head_axis_name"])
    sharding.require_paired_heads(key, value, head_names)
    tokens = sharding.align_tokens(query, key, value, keeps_sequence=not in_ring)

    def finish(results: Results) -> Any:
        results = masks.nan_if_window_is_negative(results, given["local_window_size"])
        results = results.map(lambda _, x: sharding.like_query(x, query))
        arrays = tuple(results.named().values())
        return arrays if len(arrays) > 1 else results.output

    return tokens, dataclasses.replace(sizes, kv_heads=tokens[1].shape[-2]), finish


def checked_options(
    function: str, given: dict[str, Any], tokens: Tokens, sizes: Sizes, ring: sharding.Names = ()
) -> tuple[Options, Spec]:
    """In a ring over these axes, `sizes` has the lengths of the whole sequence."""
    query = tokens[0]
    spec, scale = score.make_spec(function, **given | {"query": query})
    rate, name = dropout.checked_rate(given["dropout_rate"]), given["checkpoint_name"]
    if name is not None and not (isinstance(name, str) and name):
        raise arguments.wrong_type("checkpoint_name", "a string that is not empty, or None", name)
    spec = spec.replace(
        dropout_rate=rate if isinstance(rate, float) else 0.0,
        returns_lse=arguments.flag("return_residual", given["return_residual"]),
        returns_max_logit=arguments.flag("return_max_logit", given["return_max_logit"]),
        reproducible=arguments.flag("reproducible", given["reproducible"]),
        forward_mode=arguments.flag("forward_mode", given["forward_mode"]),
        checkpoint_name=name,
    )
    offset = masks.checked_offset(sizes, **given)
    bounds = masks.checked_bounds(sizes, offset, **given)
    tables: dict[str, Any] = score.tables(sizes, query.dtype, scale, offset, given)
    tables["bounds"] = masks.bounds_table(sizes, bounds)
    score_mod = given["score_mod"]
    has_row_bias = "bias" in tables and tables["bias"].shape[-1] == 1
    if score_mod is not None and has_row_bias and query.size != 0:
        score_mod = mods.after_row_bias(score_mod, tables.pop("bias"), sizes, offset)
    place = sizes, offset, query.dtype
    score_mod, tables["score_aux"] = mods.traced("score_mod", score_mod, *place)
    mask_mod, tables["mask_aux"] = mods.traced("mask_mod", given["mask_mod"], *place)
    spec = spec.replace(score_mod=score_mod, mask_mod=mask_mod)
    decodes = sizes.queries <= LONGEST_DECODED_QUERY and spec.implementation != "xla" and not ring
    if decodes and arguments.is_staged(query):  # an eager call would pay for each further operand
        rules, terms = masks.bound_terms(sizes, bounds)
        spec, tables = spec.replace(bound_rules=rules), tables | terms
    if not ring:
        tables |= masks.array_tables(sizes, **given)
        diagonals = bool(given["is_causal"]) or given["local_window_size"] is not None
        spec = spec.replace(may_have_diagonals=diagonals)
        if spec.implementation == "xla" or arguments.is_staged(query):  # else it would recompile
            spec = spec.replace(may_have_padding=any(given[x] is not None for x in masks.PADDING))
    if isinstance(rate, jax.Array):
        tables["dropout_rule"] = dropout.traced_rule(rate).reshape(*[1] * len(sizes.batch), 1, 2)
    if dropout.is_on(rate):
        heads = (*sizes.batch, sizes.kv_heads, sizes.group)
        tables["stream"] = dropout.make_stream(heads, ring_names=ring, tokens=tokens, **given)
    return Options.of(**tables), spec


def attend_to_nothing(query: jax.Array, value_dim: int, spec: Spec) -> Results:
    """For a grouped query, where it or the keys are empty."""
    rows = query[..., 0]
    output = jnp.broadcast_to(jnp.zeros_like(rows)[..., None], (*rows.shape, value_dim))
    lse = jnp.full_like(rows, -jnp.inf, arguments.wide_dtype(query.dtype))
    max_logit = lse.astype(jnp.float32) if spec.returns_max_logit else None
    return Results(output=output, lse=lse if spec.returns_lse else None, max_logit=max_logit)


def ungrouped_statistics(results: Results, options: Options) -> dict[str, jax.Array]:
    """Those that the caller gets, [..., K, G, T] -> [..., T, N], by field."""
    rows = {}
    if results.lse is not None:
        rows["lse"] = score.sink_for_empty_rows(results.lse, options)
    if results.max_logit is not None:
        rows["max_logit"] = jax.lax.stop_gradient(results.max_logit)
    return {name: ungroup_heads(x[..., None])[..., 0] for name, x in rows.items()}


def _call(inputs: Inputs, spec: Spec) -> Results:
    if spec.implementation == "xla" and not spec.float8:
        with meshes.in_mesh_of(inputs.query):
            return derivatives.results_of(plain.forward(inputs, spec), spec)
    found = tiles.for_kernels(inputs, spec, inputs.query.shape[-2], inputs.key.shape[-2])
    inputs = inputs.replace(tiles=found)
    if spec.float8:
        return derivatives.results_of(op.float8_forward(meshes.vary_alike(inputs), spec), spec)
    return derivatives.fused(inputs, spec)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _attend(tokens: Tokens, options: Options, spec: Spec, groups: int) -> Results:
    # On a GPU these transposes move nothing: the kernels' operand layouts undo them.
    query, key, value = group_heads(tokens[0], groups), *(x.swapaxes(-3, -2) for x in tokens[1:])
    over = sharding.sequence_axes(query)
    if over and (warning := chunks.obstacle(options, query.shape[-2], over)):
        warnings.warn(f"jax_gqa.attention {warning}", ShardingWarning, stacklevel=1)
        query, over = meshes.split_like(query, query, -2), None
    options = sharding.align_options(options, key[..., :groups, :, :], over)
    inputs = Inputs.of(options, query=query, key=key, value=value)
    if query.size == 0 or key.size == 0:
        results = attend_to_nothing(query, value.shape[-1], spec)
    else:
        results = chunks.run(_call, inputs, spec, over) if over else _call(inputs, spec)
    return Results(output=ungroup_heads(results.output), **ungrouped_statistics(results, options))
