"""Unfused attention and its gradients in NumPy, one head at a time. It imports no product code.

In float64 this is the reference. In a narrower type it is the "plain attention in the same type"
of the accuracy bound, and rounds where jax.nn.dot_product_attention does.

An option belongs in one of three hooks: `_scores`, `_visible` or `_dropout_multiplier`.
"""

import dataclasses
import math

import numpy as np

from support import dropout_stream


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of jax_gqa.attention that the reference knows."""

    scale: float | None = None
    is_causal: bool = False
    query_offset: int | np.ndarray = 0
    local_window_size: int | tuple | None = None
    query_seq_lengths: np.ndarray | None = None
    key_value_seq_lengths: np.ndarray | None = None
    return_residual: bool = False
    dropout_rate: float = 0.0
    dropout_seed: int | None = None
    dropout_offset: int = 0
    broadcast_dropout: bool = False


@dataclasses.dataclass(frozen=True)
class Head:
    """One query head of one sequence, with the padding cut off."""

    sequence: int
    number: int  # b * N + n
    rows: int
    keys: int
    scale: float


def _of_sequence(value, sequence):
    return int(value if np.ndim(value) == 0 else value[sequence])


def valid_length(lengths, sequence, capacity):
    return capacity if lengths is None else min(max(_of_sequence(lengths, sequence), 0), capacity)


def _scores(products, head):
    """The scores, and a function from their gradient to that of the products q . k."""
    return head.scale * products, lambda scores_grad: head.scale * scores_grad


def _visible(options, head):
    offset = _of_sequence(options.query_offset, head.sequence)
    distance = np.arange(head.keys) - np.arange(head.rows)[:, None]
    window = options.local_window_size
    left, right = window if isinstance(window, tuple) else (window, window)
    visible = np.ones(distance.shape, bool)
    if options.is_causal:
        visible &= distance <= offset
    if left is not None:
        visible &= distance >= offset - left
    if right is not None:
        visible &= distance <= offset + right
    return visible


def _dropout_multiplier(options, head):
    if options.dropout_rate == 0:
        return np.float32(1)
    threshold, rescale = dropout_stream.threshold_and_rescale(options.dropout_rate)
    drawn = dropout_stream.head_bytes(
        options.dropout_seed,
        options.dropout_offset,
        0 if options.broadcast_dropout else head.number,
        np.arange(head.rows),
        np.arange(head.keys),
    )
    return (drawn <= threshold) * np.float32(rescale)


def _softmax(scores):
    """(weights, log-sum-exp), which are 0 and -inf in a row of -inf."""
    peak = scores.max(axis=1, keepdims=True)
    blind = peak == -np.inf
    weights = np.exp(scores - np.where(blind, 0, peak))
    total = np.where(blind, 1, weights.sum(axis=1, keepdims=True))
    return weights / total, (peak + np.log(total))[:, 0]


def _one_head(q, k, v, output_grad, lse_grad, options, head, rounded):
    scores, scores_pullback = _scores(q @ k.T, head)
    weights, lse = _softmax(np.where(_visible(options, head), scores, -np.inf))
    multiplier = _dropout_multiplier(options, head)
    dropped = rounded(weights * multiplier)
    output = dropped @ v

    weights_grad = rounded(output_grad @ v.T) * multiplier
    mean_grad = (weights * weights_grad).sum(axis=1) - lse_grad
    products_grad = scores_pullback(weights * (weights_grad - mean_grad[:, None]))

    # The squared size of what that subtraction starts from.
    mean_terms = np.square(output_grad * output).sum(axis=1, keepdims=True)
    terms = np.square(scores_pullback(weights)) * (np.square(weights_grad) + mean_terms)
    return {
        "output": output,
        "lse": lse,
        "query_grad": products_grad @ k,
        "key_grad": products_grad.T @ q,
        "value_grad": dropped.T @ output_grad,
        "query_grad_terms": terms @ np.square(k).mean(axis=1),
        "key_grad_terms": terms.T @ np.square(q).mean(axis=1),
    }


def attention(inputs, cotangents, options, dtype=np.float64):
    """(results, terms), both by name.

    `results` holds the output, the log-sum-exp if asked for, and each input's gradient. `terms`
    holds, for each row of a gradient that can cancel, the RMS of the terms that cancel in it.
    """
    options = Options(**options)
    wide = np.float64 if dtype == np.float64 else np.float32

    def rounded(array):
        return array.astype(dtype, copy=False).astype(wide, copy=False)

    query, key, value = (inputs[name] for name in ("query", "key", "value"))
    (batch, queries, heads, head_dim), (_, keys, kv_heads, _) = query.shape, key.shape
    scale = 1 / math.sqrt(head_dim) if options.scale is None else float(options.scale)
    lse_grad = cotangents.get("lse", np.zeros(query.shape[:-1]))
    sums = {
        "output": np.zeros(cotangents["output"].shape, wide),
        "lse": np.zeros(query.shape[:-1], wide),
        **{f"{name}_grad": np.zeros(array.shape, wide) for name, array in inputs.items()},
        "query_grad_terms": np.zeros(query.shape[:-1], wide),
        "key_grad_terms": np.zeros(key.shape[:-1], wide),
    }
    computed = np.zeros(query.shape[:-1], bool)
    for b, n in np.ndindex(batch, heads):
        rows = valid_length(options.query_seq_lengths, b, queries)
        columns = valid_length(options.key_value_seq_lengths, b, keys)
        if rows == 0 or columns == 0:
            continue
        at_query, at_key = np.s_[b, :rows, n], np.s_[b, :columns, n // (heads // kv_heads)]
        parts = _one_head(
            query[at_query].astype(wide),
            key[at_key].astype(wide),
            value[at_key].astype(wide),
            cotangents["output"][at_query].astype(wide),
            lse_grad[at_query].astype(wide),
            options,
            Head(b, b * heads + n, rows, columns, scale),
            rounded,
        )
        computed[at_query] = True
        for name, part in parts.items():
            sums[name][at_key if name.startswith(("key", "value")) else at_query] += part

    lse = np.where(computed, sums.pop("lse"), -np.inf)
    terms = {name: np.sqrt(sums.pop(f"{name}_terms")) for name in ("query_grad", "key_grad")}
    results = {name: rounded(array) for name, array in sums.items()}
    return {**results, "lse": lse} if options.return_residual else results, terms
