"""Attention in plain JAX: any platform, any order of derivative.

It takes the queries a block at a time and recomputes each block when differentiated, so memory is
linear in the length. docs/internals/plain-jax.md explains the design.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jax_gqa._attention import dropout, mask, mods, score
from jax_gqa._attention.backends import plain_steps as steps
from jax_gqa._attention.spec import (
    AuxGrad,
    BackwardInputs,
    Cotangents,
    Gradients,
    Inputs,
    Options,
    Outputs,
    ScoreGrad,
    ScoreGradInputs,
    Spec,
    Statistics,
    TangentInputs,
    Tangents,
)
from jax_gqa._core import meshes
from jax_gqa._core.arguments import wide_dtype
from jax_gqa._core.operands import field
from jax_gqa._core.recompute import recomputed

_SCORES_PER_ELEMENT = 3  # in a block, for each element of q, k and v
_MOST_SCORES = 2**28
_LEAST_ROWS = 128  # which overrules both
_MOST_PARTS = 16


class _Block(Inputs):
    """Some rows of a call. Each array with a query axis is [..., rows, C], as is the scale."""

    rows: Array = field(default=None)  # their indices
    wide_key: Array = field(default=None)  # these two carry the derivatives; see steps.widened
    wide_value: Array = field(default=None)
    row_max: Array | None = field(default=None)  # of the forward pass, once that has run
    log_sum: Array | None = field(default=None)
    probe: Array | None = field(default=None)  # see score.modify


def scores_of(
    products: Array, block: Options, spec: Spec, queries: int, rows: Array, first_key: Any = 0
) -> Array:
    """q.k [..., K, G, rows, keys] -> scores, -inf where hidden. The call has so many `queries`.

    `rows` [..., rows, 1] has their indices. The aux arrays count keys from `first_key`, and all
    other options from 0.
    """
    i = lax.broadcast_to_rank(rows, products.ndim)
    j = lax.broadcasted_iota(np.int32, (*[1] * (i.ndim - 1), products.shape[-1]), i.ndim - 1)
    scores = score.modify(products, block, spec, i, j, getattr(block, "probe", None))
    seen, place = mask.visible(block, i, j), (i, j + first_key)
    if spec.mask_mod is not None:
        unused = jnp.zeros_like(scores[..., :1, :1], np.float32)
        seen &= mods.applied(spec.mask_mod, block.mask_aux, queries, unused, unused == 0, *place)
    if spec.score_mod is not None:
        modified = functools.partial(mods.applied, spec.score_mod, block.score_aux, queries, scores)
        seen &= modified(seen, *place) != -np.inf  # where a derivative may be infinite
        scores = modified(seen, *place)
    return jnp.where(seen, scores, -np.inf)


def _attend_block(block: _Block, spec: Spec, queries: int) -> tuple[Array, ...]:
    """(the output, the row sums of exp(score - row_max), row_max)

    With saved statistics, whose weights need not add up to 1, it is (the output, their sums).
    """
    dtype, wide = block.query.dtype, wide_dtype(block.query.dtype)
    query, key = block.query.astype(wide), steps.widened(block.key, block.wide_key)
    scale = spec.scale if block.scale is None else block.scale
    products = steps.product("gtd,sd->gts", query, key, scale, dtype, spec.precision)
    unscaled = block.replace(scale=None), spec.replace(scale=1.0)
    scores = scores_of(products, *unscaled, queries, block.rows[:, None])
    threshold, rescale = dropout.rule_of(block, spec)

    def weighted_values(weights: Array, scale: float | Array) -> Array:
        if block.stream is not None:
            drawn = dropout.random_bytes(block.stream, block.rows, weights.shape[-1])
            weights *= jnp.where(drawn <= threshold, 1, 0).astype(wide)  # passes a bad rate's NaN
        # A delta from the output agrees with dP only if this product rounds no operand unseen.
        precision = "highest" if spec.precise_output and dtype == np.float32 else spec.precision
        value = steps.widened(block.value, block.wide_value)
        return steps.product("gts,sd->gtd", weights, value, scale, dtype, precision)

    # XLA drops the statistics unless they are used.
    row_max = block.row_max
    if row_max is None:
        row_max = lax.stop_gradient(scores).max(axis=-1, keepdims=True)
    shifted = scores - jnp.where(row_max == -np.inf, 0, row_max)
    terms = jnp.exp(shifted if block.log_sum is None else shifted - block.log_sum)
    total = terms.sum(axis=-1, keepdims=True)
    if block.log_sum is not None:  # rescaled here, so that dO reaches its product as it came
        return weighted_values(terms * jnp.asarray(rescale, wide), 1.0), total
    weights, unit = steps.softmax(scores, dtype), steps.weight_sum(dtype)
    output = weighted_values(weights, rescale / unit)
    if spec.precise_output and dtype != wide:
        output *= unit / lax.stop_gradient(weights).sum(axis=-1, keepdims=True)
    elif block.sinks is None:
        output = output.astype(dtype)
    # Through a slice alone, XLA would give the weights the output's layout, and then copy them.
    sees_nothing = lax.stop_gradient(weights[..., :2]).max(axis=-1, keepdims=True) < 0
    return jnp.where(sees_nothing, 0, output), total, row_max


def _parts(query: Array) -> int:
    """From how many equal parts of the sequence a block takes rows.

    On an Auto mesh XLA may have sharded the sequence, and cannot shard a loop over it.
    """
    mesh = jax.typeof(query).sharding.mesh
    devices = meshes.shards(mesh, mesh.auto_axes)
    fits = (n for n in range(_MOST_PARTS, 1, -1) if devices % n == 0)
    return next((n for n in fits if query.shape[-2] % (n * 2 * dropout.TILE) == 0), 1)


def _most_rows(inputs: Inputs) -> int:
    """Of a block. Each block reads k and v and adds to their gradients, so few blocks are best."""
    if jax.default_backend() == "cpu":  # whose caches gain more from small ones
        return _LEAST_ROWS
    *heads, queries, head_dim = inputs.query.shape
    keys, group = inputs.key.shape[-2], heads[-1]
    elements = group * queries * head_dim + keys * (head_dim + inputs.value.shape[-1])
    row_scores = keys * math.prod(x for x in heads if isinstance(x, int))
    most = min(_SCORES_PER_ELEMENT * elements // (group * keys), _MOST_SCORES // row_scores)
    return queries if queries <= most else 2 ** int(math.log2(max(most, _LEAST_ROWS)))


def _by_blocks(
    inputs: Inputs, spec: Spec, saved: Statistics | None = None, probe: Array | None = None
) -> list[Array]:
    """`_attend_block` of all rows. A scale has an entry for each."""
    dtype, queries, keys = inputs.query.dtype, inputs.query.shape[-2], inputs.key.shape[-2]
    blocks = -(-queries // _most_rows(inputs))
    parts = _parts(inputs.query) if blocks > 1 else 1
    tiles = -(-queries // (parts * blocks * dropout.TILE))
    rows = min(queries // parts, tiles * dropout.TILE)  # from each part
    blocks = -(-queries // parts // rows)

    def split(array: Array) -> Array:
        """[..., T, C] -> [blocks, ..., parts * rows, C]"""
        *leading, _, channels = array.shape
        padding = [*[(0, 0)] * len(leading), (0, parts * blocks * rows - queries), (0, 0)]
        cut = jnp.pad(array, padding).reshape(*leading, parts, blocks, rows, channels)
        return jnp.moveaxis(cut, -3, 0).reshape(blocks, *leading, parts * rows, channels)

    def join(array: Array) -> Array:
        cut = jnp.moveaxis(array.reshape(*array.shape[:-2], parts, rows, array.shape[-1]), 0, -3)
        return lax.collapse(cut, cut.ndim - 4, cut.ndim - 1)[..., :queries, :]

    whole = _Block.of(inputs, tiles=None, probe=probe, **dict.fromkeys(mask.BOUND_TERMS))
    if spec.may_have_padding:  # zeroed by a select, so that NaN there goes nowhere
        real = mask.real_tokens(inputs, queries)[..., None, :, None]
        real_keys = mask.real_tokens(inputs, keys, of_keys=True)[..., None]
        whole = whole.replace(
            query=jnp.where(real, inputs.query, 0),
            key=jnp.where(real_keys, inputs.key, 0),
            value=jnp.where(real_keys, inputs.value, 0),
        )
    # The gradients of what the blocks share add up in the wide type.
    for name, array in {"key": whole.key, "value": whole.value}.items():
        copies = {name: lax.stop_gradient(array), f"wide_{name}": array.astype(wide_dtype(dtype))}
        whole = whole.replace(**copies)
    by_row = {name: getattr(whole, name) for name in ("query", "bias", "mask", "probe")}
    by_row = {name: x for name, x in by_row.items() if x is not None and x.shape[-2] == queries}
    columns = {"scale": inputs.scale} | (Statistics.of(saved).named() if saved else {})
    by_row |= {name: x[..., None] for name, x in columns.items() if x is not None}
    if inputs.query_segments is not None:
        by_row["query_segments"] = inputs.query_segments[..., None, :, None]
    if whole.bias is not None and "bias" not in by_row:
        whole = whole.replace(bias=whole.bias.astype(wide_dtype(dtype)))
    cut = {name: split(array) for name, array in by_row.items()}
    indices = jnp.arange(parts * blocks * rows, dtype=np.int32).reshape(parts, blocks, rows)
    cut["rows"] = indices.swapaxes(0, 1).reshape(blocks, parts * rows)
    attend = functools.partial(_attend_block, spec=spec, queries=queries)
    by_block = lax.map(lambda x: recomputed(attend, whole.replace(**x)), cut)
    output, *columns_of_rows = map(join, by_block)
    return [output, *(x[..., 0] for x in columns_of_rows)]


def _with_row_scale(inputs: Any) -> Any:
    """Gives each row its own copy of a traced scale, as the kernels give it its own gradient."""
    if inputs.scale is None:
        return inputs
    rows = jnp.zeros_like(inputs.query[..., 0], inputs.scale.dtype)
    return inputs.replace(scale=inputs.scale[..., None, None] + rows)


def rounded_output(precise: Array, dtype: np.dtype, keep: bool, **statistics: Any) -> Outputs:
    """The output in `dtype`, with its low bits if that has 16 bits and they are to be kept.

    Where one key has most of a row's weight, dP - delta cancels, and a delta from the rounded
    output spoils dq and dk. So the forward pass also keeps bits 2 to 17 of the float32 output,
    divided by the sum of the weights as their product with the values rounds them. That lies within
    2^17 steps of float32 from the 16-bit output, so the two give it back. See also low_bits.h.
    """
    low_bits = None
    if keep and dtype.itemsize == 2:
        low_bits = ((lax.bitcast_convert_type(precise, np.uint32) + 2) >> 2).astype(np.uint16)
    return Outputs(output=precise.astype(dtype), low_bits=low_bits, **statistics)


def precise_output(outputs: Outputs) -> Array:
    """In float32 or wider. It has the derivative of the rounded output."""
    rounded = outputs.output.astype(outputs.row_max.dtype)
    if outputs.low_bits is None:
        return rounded
    fixed = lax.stop_gradient(rounded)
    bits = lax.bitcast_convert_type(fixed, np.int32)
    steps = ((outputs.low_bits.astype(np.int32) << 16) - (bits << 14)) >> 14
    missing = lax.bitcast_convert_type(bits + steps, np.float32) - fixed
    return rounded + jnp.where(jnp.isfinite(fixed) & (fixed != 0), missing, 0)


def _outputs(inputs: Inputs, spec: Spec, output: Array, total: Array, row_max: Array) -> Outputs:
    """From each row's output without a sink, and its sum of exp(score - row_max)."""
    sees_nothing = total == 0
    total = jnp.where(sees_nothing, 1, total)
    max_logit = row_max.astype(np.float32) if spec.returns_max_logit else None
    if inputs.sinks is not None:
        sinks = jnp.where(sees_nothing, 0, inputs.sinks[..., None])
        raised = lax.stop_gradient(jnp.maximum(row_max, sinks))
        of_keys = total * jnp.exp(row_max - raised)
        total = of_keys + jnp.exp(sinks - raised)
        output = jnp.where(sees_nothing[..., None], 0, output * (of_keys / total)[..., None])
        row_max = jnp.where(sees_nothing, row_max, raised)
    statistics = {"row_max": row_max, "log_sum": jnp.log(total), "max_logit": max_logit}
    return rounded_output(output, inputs.query.dtype, spec.precise_output, **statistics)


def normalised(
    inputs: Inputs, spec: Spec, weighted: Array, total: Array, row_max: Array
) -> Outputs:
    """The forward pass's outputs, from each row's sums of w @ value and of w."""
    sees_nothing = (total == 0)[..., None]
    output = jnp.where(sees_nothing, 0, weighted / jnp.where(sees_nothing, 1, total[..., None]))
    return _outputs(inputs, spec, output, total, row_max)


def forward(inputs: Inputs, spec: Spec) -> Outputs:
    """All of the log-sum-exp's derivative is in log_sum."""
    rows = _by_blocks(_with_row_scale(inputs), spec)
    if spec.checkpoint_name is not None:
        rows = checkpoint_name(rows, spec.checkpoint_name)
    return _outputs(inputs, spec, *rows)


def tangent(saved: TangentInputs, spec: Spec) -> Tangents:
    """From the inputs alone, so its own derivatives need none of the saved outputs'."""
    inputs, given = Inputs.of(saved), saved.named()
    moving = {name.replace("_tangent", ""): x for name, x in given.items() if "_tangent" in name}

    def results(arrays: dict[str, Array]) -> Tangents:
        outputs = forward(inputs.replace(**arrays), spec)
        return Tangents(output_tangent=outputs.output, lse_tangent=outputs.log_sum)

    at = {}
    for name, x in moving.items():  # vmap may have mapped only one of a bias and its tangent
        at[name], moving[name] = jnp.broadcast_arrays(given[name], x)
    return jax.jvp(results, (at,), (moving,))[1]


def delta_of(saved: Cotangents) -> Array:
    """What the softmax's derivative subtracts from each weight's gradient; 0 for an empty row."""
    sees_keys, output = saved.row_max != -jnp.inf, precise_output(saved)
    output_grad = jnp.where(sees_keys[..., None], saved.output_grad, 0).astype(output.dtype)
    delta = (output_grad * output).sum(axis=-1)
    return delta if saved.lse_grad is None else delta - jnp.where(sees_keys, saved.lse_grad, 0)


def _pull_back(saved: Any, spec: Spec, delta: Array, **wanted: Array | None) -> dict[str, Any]:
    """The gradients of the `wanted` inputs or probe, from the statistics as kernels take them."""

    def sums(wanted: dict[str, Any]) -> list[Array]:
        inputs = Inputs.of(saved).replace(**{k: x for k, x in wanted.items() if k != "probe"})
        precise = spec.replace(precise_output=True)
        return _by_blocks(inputs, precise, saved, wanted.get("probe"))

    output_grad = jnp.where((saved.row_max == -np.inf)[..., None], 0, saved.output_grad)
    # Normalising divides by the sum of the weights, and -delta is that sum's gradient.
    return jax.vjp(sums, wanted)[1]([output_grad.astype(delta.dtype), -delta])[0]


def backward(saved: BackwardInputs, spec: Spec) -> Gradients:
    if spec.short_rows:  # the forward pass may have written no low bits
        saved = saved.replace(
            **forward(Inputs.of(saved), spec.replace(precise_output=True)).named()
        )
    saved, delta = _with_row_scale(saved), delta_of(saved)
    wanted = {name: getattr(saved, name) for name in ("query", "key", "value", "scale")}
    grads = {f"{name}_grad": x for name, x in _pull_back(saved, spec, delta, **wanted).items()}
    return Gradients(**grads, delta=delta if spec.returns_delta else None)


def score_grad_type(inputs: Any, spec: Spec) -> tuple[tuple[int, ...], np.dtype]:
    """Sums over queries are summed further, so they stay wide."""
    full = (*inputs.query.shape[:-1], inputs.key.shape[-2])
    shape = tuple(1 if axis in spec.summed_axes else full[axis] for axis in range(-len(full), 0))
    return shape, wide_dtype(inputs.query.dtype) if -2 in spec.summed_axes else inputs.bias.dtype


def score_grad(saved: ScoreGradInputs, spec: Spec) -> ScoreGrad:
    shape, dtype = score_grad_type(saved, spec)
    # Made from an input, so that it is sharded and varies as they do.
    column = jnp.zeros_like(saved.delta)[..., None].sum(axis=spec.summed_axes, keepdims=True)
    probe = jnp.broadcast_to(column, shape)
    grads = _pull_back(_with_row_scale(saved), spec, saved.delta, probe=probe)
    return ScoreGrad(score_grad=grads["probe"].astype(dtype))


def aux_grad(saved: ScoreGradInputs, spec: Spec) -> AuxGrad:
    of_heads = jnp.zeros_like(saved.delta[..., :1])  # sharded and varying as the inputs are
    names = {i: f"score_aux{i}" for i in score.aux_with_gradient(saved, spec)}
    arrays = {name: saved.score_aux[i] for i, name in names.items()}
    wanted = {name: x + of_heads.astype(x.dtype) for name, x in arrays.items()}
    grads = _pull_back(_with_row_scale(saved), spec, saved.delta, **wanted)
    entries = range(len(saved.score_aux))
    return AuxGrad(score_aux_grad=tuple(grads[names[i]] if i in names else None for i in entries))
