"""A case's output and gradients in float32, for every batch entry, head and row."""

import math

import jax
import jax.numpy as jnp
from jax import lax

import jax_gqa
from benchmarks.cases import DROPOUT_SEED, Case, Inputs

_MOST_ROWS_AT_ONCE = 2048
_DROPOUT_OFFSETS_PER_HEAD = 64


def visible(case: Case, rows: jax.Array, length: jax.Array) -> jax.Array:
    """bool [rows, T]: the keys that each of `rows` sees in a sequence of `length` tokens."""
    left, right = case.reach
    row, key = rows[:, None], jnp.arange(case.tokens)
    return (row < length) & (key < length) & (row - left <= key) & (key <= row + right)


def _one_group(case: Case, index: jax.Array, group: Inputs) -> tuple[jax.Array, ...]:
    """KV head number `index` = b * K + k. Queries are [T, G, D]; keys and values are [T, D]."""
    query, key, value, output_grad = (array.astype(jnp.float32) for array in group[:4])
    group_size = case.heads // case.kv_heads
    blocks = -(-case.tokens // _MOST_ROWS_AT_ONCE)
    while case.tokens % blocks:
        blocks += 1
    kept = jax_gqa.dropout_mask(
        (1, group_size, case.tokens, case.tokens) if case.dropout_rate else (1, 1, case.tokens, 1),
        case.dropout_rate,
        dropout_seed=DROPOUT_SEED,
        dropout_offset=_DROPOUT_OFFSETS_PER_HEAD * group_size * index,
    )[0]

    def attend(rows: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        seen = visible(case, rows, group.lengths)
        scores = jnp.einsum("tgd,sd->gts", query, key, precision="highest")
        weights = jax.nn.softmax(jnp.where(seen, scores / math.sqrt(case.head_dim), -1e30))
        survives = seen & lax.dynamic_slice_in_dim(kept, rows[0], len(rows), axis=1)
        weights = jnp.where(survives, weights / (1 - case.dropout_rate), 0)
        return jnp.einsum("gts,sd->tgd", weights, value, precision="highest")

    def one_block(
        sums: tuple[jax.Array, ...], block: tuple[jax.Array, ...]
    ) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
        rows, queries, cotangent = block
        output, pullback = jax.vjp(lambda *arrays: attend(rows, *arrays), queries, key, value)
        query_grad, key_grad, value_grad = pullback(cotangent)
        return (sums[0] + key_grad, sums[1] + value_grad), (output, query_grad)

    per_block = tuple(
        array.reshape(blocks, -1, *array.shape[1:])
        for array in (jnp.arange(case.tokens), query, output_grad)
    )
    sums, stacked = lax.scan(one_block, (jnp.zeros_like(key), jnp.zeros_like(value)), per_block)
    return *(array.reshape(query.shape) for array in stacked), *sums


def output_and_gradients(case: Case, inputs: Inputs) -> tuple[jax.Array, ...]:
    """(output, dq, dk, dv), all zero in padding. Dropout uses `jax_gqa.dropout_mask`."""
    batch, tokens, kv_heads, head_dim = inputs.key.shape

    def split(array: jax.Array) -> jax.Array:
        """[B, T, K * G, D] -> [B * K, T, G, D]"""
        grouped = array.reshape(batch, tokens, kv_heads, -1, head_dim).swapaxes(1, 2)
        return grouped.reshape(batch * kv_heads, tokens, -1, head_dim)

    def join(array: jax.Array) -> jax.Array:
        grouped = array.reshape(batch, kv_heads, tokens, -1, head_dim).swapaxes(1, 2)
        return grouped.reshape(batch, tokens, -1, head_dim)

    groups = Inputs(
        query=split(inputs.query),
        key=split(inputs.key)[:, :, 0],
        value=split(inputs.value)[:, :, 0],
        output_grad=split(inputs.output_grad),
        lengths=jnp.repeat(inputs.lengths, kv_heads),
    )
    results = lax.map(lambda item: _one_group(case, *item), (jnp.arange(batch * kv_heads), groups))
    return tuple(map(join, results))
