"""Attention, forward and backward: its contenders, its reference and its cases."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import itertools
import logging
import math
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_gqa
from benchmarks import checking, driver
from benchmarks.driver import FORWARD, OURS, Checked, Results, UnsupportedError

DROPOUT_SEED = 2024
_MOST_ROWS_AT_ONCE = 2048
_MOST_SCORES_AT_ONCE = 2**24
_DROPOUT_OFFSETS_PER_HEAD = 64

# (query, key, value, lengths) -> output, and a case's bias, sinks and query_segment_ids, by name.
Attention = Callable[..., jax.Array]


class Inputs(NamedTuple):
    query: jax.Array  # [B, T, N, D]
    key: jax.Array  # [B, S, K, D]
    value: jax.Array  # [B, S, K, Dv]
    output_grad: jax.Array  # [B, T, N, Dv]
    lengths: jax.Array  # [B]; all T in a case without padding
    bias: jax.Array | None = None  # [1, N, T, S]
    sinks: jax.Array | None = None  # [N]
    segment_ids: jax.Array | None = None  # [B, T]

    @property
    def differentiable(self) -> dict[str, jax.Array]:
        names = ("query", "key", "value", "bias", "sinks")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def _shared_options(case: Case, lengths: jax.Array) -> dict[str, object]:
    """The case as keywords of `jax.nn.dot_product_attention`."""
    return {
        "is_causal": case.is_causal,
        "local_window_size": case.window,
        "query_seq_lengths": lengths if case.lengths else None,
        "key_value_seq_lengths": lengths if case.lengths else None,
    }


def _has_extras(case: Case) -> bool:
    return bool(case.softcap or case.sinks or case.documents > 1 or case.reproducible)


def _require_no_extras(case: Case) -> None:
    if _has_extras(case):
        raise UnsupportedError(
            "softcap, sinks, segments and reproducible are wired up for ours only"
        )


def ours(case: Case, implementation: str = "native", **options: Any) -> Attention:
    return lambda query, key, value, lengths, **arrays: jax_gqa.attention(
        query,
        key,
        value,
        dropout_rate=case.dropout_rate,
        dropout_seed=DROPOUT_SEED,
        softcap=case.softcap,
        reproducible=case.reproducible,
        implementation=implementation,
        **arrays,
        **options,
        **_shared_options(case, lengths),
    )


def _like_jax_nn(case: Case, function: Attention, implementation: str) -> Attention:
    return lambda query, key, value, lengths, bias=None: function(
        query, key, value, bias, implementation=implementation, **_shared_options(case, lengths)
    )


def _import_peer(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(f"{module} did not load: {error}") from error


def cudnn(case: Case) -> Attention:
    _require_no_extras(case)
    if not case.dropout_rate and not case.value_dim:
        return _like_jax_nn(case, jax.nn.dot_product_attention, "cudnn")
    if case.window or case.lengths or case.bias:
        raise UnsupportedError("dropout and Dv != D are wired up for plain and causal cases only")
    from jax._src.cudnn import fused_attention_stablehlo as fused  # jax.nn has neither

    return lambda query, key, value, lengths: fused.dot_product_attention(
        query,
        key,
        value,
        scale=1 / math.sqrt(case.head_dim),
        mask_type=fused.MaskType.CAUSAL if case.is_causal else fused.MaskType.NO_MASK,
        seed=DROPOUT_SEED,
        dropout_rate=case.dropout_rate,
    )


def import_flash_attention_3() -> ModuleType:
    return _import_peer("flash_attn3_jax")


def flash_attention_3(case: Case) -> Attention:
    """From the flash-attn3-jax wheel.

    It takes sequences of unequal length only packed end to end, so its time for a padded case
    includes packing and unpacking, with the advantage of lengths known at compile time.
    """
    _require_no_extras(case)
    if case.head_dim != 128 or case.value_dim or case.dropout_rate or case.bias:
        raise UnsupportedError("its wheel has D = 128 only, and no dropout or bias")
    flash_attn3_jax = import_flash_attention_3()
    options = {"is_causal": case.is_causal, "window_size": case.window or (-1, -1)}
    if not case.lengths:
        return lambda query, key, value, lengths: flash_attn3_jax.flash_mha(
            query, key, value, **options
        )

    starts = np.array([0, *itertools.accumulate(case.lengths)], np.int32)
    longest = max(case.lengths)

    def pack(array: jax.Array) -> jax.Array:
        return jnp.concatenate([array[b, :length] for b, length in enumerate(case.valid_lengths)])

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, lengths: Any) -> jax.Array:
        packed = flash_attn3_jax.flash_mha_varlen(
            *map(pack, (query, key, value)),
            jnp.asarray(starts),
            max_seqlen_q=longest,
            max_seqlen_k=longest,
            **options,
        )
        padded = [
            jnp.pad(rows, ((0, case.tokens - len(rows)), (0, 0), (0, 0)))
            for rows in jnp.split(packed, starts[1:-1])
        ]
        return jnp.stack(padded)

    return attend


def tokamax(case: Case, implementation: str) -> Attention:
    """One named kernel, because left to choose tokamax falls back to XLA without a word."""
    _require_no_extras(case)
    if case.dropout_rate:
        raise UnsupportedError("its public function has no dropout")
    return _like_jax_nn(case, _import_peer("tokamax").dot_product_attention, implementation)


def xla(case: Case) -> Attention:
    """Unblocked, so it stores the scores: `jax.nn`'s, or `jax.numpy` for options that it lacks."""
    needed = 4 * 4 * case.scores  # about four float32 copies
    if needed > (jax.devices()[0].memory_stats() or {}).get("bytes_limit", math.inf):
        raise MemoryError(f"it would run out of memory, needing about {needed / 2**30:.0f} GiB")
    if not (case.dropout_rate or case.value_dim or _has_extras(case)):
        return _like_jax_nn(case, jax.nn.dot_product_attention, "xla")

    def attend(
        query: jax.Array, key: jax.Array, value: jax.Array, lengths: jax.Array, **arrays: jax.Array
    ) -> jax.Array:
        grouped = query.reshape(*key.shape[:3], -1, case.head_dim)
        scores = jnp.einsum("btkgd,bskd->bkgts", grouped, key, preferred_element_type=jnp.float32)
        seen = jax.vmap(lambda n: case.visible(jnp.arange(case.tokens), n))(lengths)
        terms = arrays.get("bias"), arrays.get("sinks")
        weights = _weights(case, lax.collapse(scores, 1, 3), seen[:, None], *terms)
        weights = weights.reshape(scores.shape)
        if case.dropout_rate:
            keep = 1 - case.dropout_rate
            weights *= jax.random.bernoulli(jax.random.key(DROPOUT_SEED), keep, scores.shape) / keep
        output = jnp.einsum("bkgts,bskd->btkgd", weights.astype(value.dtype), value)
        return lax.collapse(output, 2, 4)

    return attend


def _weights(
    case: Case,
    products: jax.Array,
    seen: jax.Array,
    bias: jax.Array | None,
    sinks: jax.Array | None,
) -> jax.Array:
    """q . k [..., heads, rows, S] -> the attention weights before dropout. `sinks` is [heads]."""
    scores = products / math.sqrt(case.head_dim)
    if case.softcap:
        scores = case.softcap * jnp.tanh(scores / case.softcap)
    scores = jnp.where(seen, scores if bias is None else scores + bias, -1e30)
    log_total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    if sinks is not None:
        log_total = jnp.logaddexp(log_total, sinks[:, None, None])
    return jnp.where(seen, jnp.exp(scores - log_total), 0)


def _one_group(case: Case, index: jax.Array, group: Inputs) -> Results:
    """The output and gradients of KV head number `index` = b * K + k, by name.

    Queries are [T, G, D], keys and values [S, D], the bias [T, G, S] and the sinks [G].
    """
    group_size = case.heads // case.kv_heads
    blocks = -(-case.tokens // _MOST_ROWS_AT_ONCE)
    padded = blocks * -(-case.tokens // blocks)
    kept = jax_gqa.dropout_mask(
        (1, group_size, padded, case.key_tokens) if case.dropout_rate else (1, 1, padded, 1),
        case.dropout_rate,
        dropout_seed=DROPOUT_SEED,
        dropout_offset=_DROPOUT_OFFSETS_PER_HEAD * group_size * index,
    )[0]
    chance_to_be_kept = (int(255 * (1 - case.dropout_rate)) + 1) / 256

    def attend(rows: jax.Array, arrays: Results) -> jax.Array:
        products = jnp.einsum("tgd,sd->gts", arrays["query"], arrays["key"], precision="highest")
        bias = arrays["bias"].swapaxes(0, 1) if case.bias else None
        seen = case.visible(rows, group.lengths)
        undropped = _weights(case, products, seen, bias, arrays.get("sinks"))
        survives = lax.dynamic_slice_in_dim(kept, rows[0], len(rows), axis=1)
        dropped = jnp.where(survives, undropped / chance_to_be_kept, 0)
        return jnp.einsum("gts,sd->tgd", dropped, arrays["value"], precision="highest")

    def one_block(sums: Results, block: tuple[Any, ...]) -> tuple[Results, Results]:
        rows, cotangent, of_rows = block
        output, pullback = jax.vjp(lambda arrays: attend(rows, arrays), shared | of_rows)
        (grads,) = pullback(cotangent)
        sums = {name: total + grads.pop(name) for name, total in sums.items()}
        return sums, {"output": output, **grads}

    def in_blocks(array: jax.Array) -> jax.Array:
        array = jnp.pad(array.astype(jnp.float32), ((0, padded - case.tokens), (0, 0), (0, 0)))
        return array.reshape(blocks, -1, *array.shape[1:])

    shared = {name: array.astype(jnp.float32) for name, array in group.differentiable.items()}
    of_rows = {name: in_blocks(shared.pop(name)) for name in ("query", "bias") if name in shared}
    per_block = (jnp.arange(padded).reshape(blocks, -1), in_blocks(group.output_grad), of_rows)
    sums, stacked = lax.scan(one_block, jax.tree.map(jnp.zeros_like, shared), per_block)
    return sums | {name: lax.collapse(x, 0, 2)[: case.tokens] for name, x in stacked.items()}


def _output_and_gradients(case: Case, inputs: Inputs) -> Results:
    """In float32, and zero in padding."""
    batch, kv_heads = case.batch, case.kv_heads

    def split(array: jax.Array) -> jax.Array:
        """[B or 1, T, K * G, C] -> [B * K, T, G, C]"""
        array = jnp.broadcast_to(array, (batch, *array.shape[1:]))
        grouped = array.reshape(*array.shape[:2], kv_heads, -1, array.shape[-1])
        return lax.collapse(grouped.swapaxes(1, 2), 0, 2)

    def join(name: str, array: jax.Array) -> jax.Array:
        if name == "sinks":
            return array.reshape(batch, -1).sum(axis=0)
        grouped = array.reshape(batch, kv_heads, array.shape[1], -1, array.shape[-1])
        joined = lax.collapse(grouped.swapaxes(1, 2), 2, 4)
        return joined.sum(axis=0, keepdims=True).swapaxes(1, 2) if name == "bias" else joined

    groups = Inputs(
        query=split(inputs.query),
        key=split(inputs.key)[:, :, 0],
        value=split(inputs.value)[:, :, 0],
        output_grad=split(inputs.output_grad),
        lengths=jnp.repeat(inputs.lengths, kv_heads),
        bias=None if inputs.bias is None else split(inputs.bias.swapaxes(1, 2)),
        sinks=None
        if inputs.sinks is None
        else jnp.tile(inputs.sinks.reshape(kv_heads, -1), (batch, 1)),
    )
    # Short sequences go many at a time. A remainder would be compiled apart.
    count = batch * kv_heads
    most = min(max(_MOST_SCORES_AT_ONCE * count // case.scores, 1), count)
    at_once = next(size for size in range(most, 0, -1) if count % size == 0)
    items = jnp.arange(count), groups
    results = lax.map(lambda item: _one_group(case, *item), items, batch_size=at_once)
    grads = {f"d{name}": join(name, results[name]) for name in inputs.differentiable}
    return {"output": join("output", results["output"]), **grads}


@dataclasses.dataclass(frozen=True)
class Case(driver.Case):
    """One attention call. A case with a `baseline` measures what an option costs."""

    contenders: ClassVar = {
        OURS: ours,
        "cudnn": cudnn,
        "fa3": flash_attention_3,
        "tokamax/mosaic": functools.partial(tokamax, implementation="mosaic"),
        "tokamax/triton": functools.partial(tokamax, implementation="triton"),
        "xla": xla,
    }
    only_when_named = ("tokamax", "xla")
    passes = driver.PASSES

    name: str
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    targets: tuple[float | None, float | None] = (None, None)
    is_causal: bool = True
    dropout_rate: float = 0.0
    window: tuple[int, int] | None = None  # keys seen to the left and right, self not counted
    lengths: tuple[int, ...] | None = None
    keys: int | None = None  # if not `tokens`; every query then sees them all
    value_dim: int | None = None  # if not head_dim
    bias: bool = False  # shared by the batch, and with its gradient
    softcap: float | None = None
    sinks: bool = False  # with their gradient
    documents: int = 1  # of equal length in each sequence, told apart by segment ids
    reproducible: bool = False
    baseline: Case | None = None
    dtype: str = "bfloat16"
    reports_wall_time: bool = False

    def __post_init__(self) -> None:
        if self.keys and (self.is_causal or self.window or self.lengths or self.documents > 1):
            raise ValueError(f"{self.name}: the contenders align masks alike only if T = S")

    @property
    def key_tokens(self) -> int:
        return self.keys or self.tokens

    @property
    def scores(self) -> int:
        """Visible or not."""
        return self.batch * self.heads * self.tokens * self.key_tokens

    @property
    def valid_lengths(self) -> tuple[int, ...]:
        return self.lengths or (self.tokens,) * self.batch

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys a query sees to its left and to its right."""
        left, right = self.window or (self.tokens, self.tokens)
        return left, 0 if self.is_causal else right

    @property
    def document_tokens(self) -> int:
        return self.tokens // self.documents

    def visible(self, rows: jax.Array, length: jax.Array) -> jax.Array:
        """bool [rows, S]: the keys that each of `rows` sees in a sequence of `length` tokens."""
        if self.keys:
            return jnp.broadcast_to(rows[:, None] < length, (len(rows), self.keys))
        left, right = self.reach
        row, key = rows[:, None], jnp.arange(self.tokens)
        in_reach = (row - left <= key) & (key <= row + right)
        same_document = row // self.document_tokens == key // self.document_tokens
        return (row < length) & (key < length) & in_reach & same_document

    def flops(self, which_pass: str) -> float:
        """Counts visible scores only: two products forward, and five more backward."""
        left, right = self.reach
        scores = 0
        for length in self.valid_lengths:
            rows = np.arange(length)
            start = rows - rows % self.document_tokens
            end = np.minimum(start + self.document_tokens, length)
            seen = np.minimum(rows + right + 1, end) - np.maximum(rows - left, start)
            scores += length * self.keys if self.keys else int(seen.sum())
        of_keys, of_values = (1, 1) if which_pass == FORWARD else (4, 3)
        channels = of_keys * self.head_dim + of_values * (self.value_dim or self.head_dim)
        return 2.0 * scores * self.heads * channels

    def draw_inputs(self) -> Inputs:
        """Standard normal inputs, padding included."""

        def normal(seed: int, *shape: int, dtype: str = self.dtype) -> jax.Array:
            # Drawn in float32, because a 16-bit draw takes only a few hundred values.
            return jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(dtype)

        tokens, value_dim = (self.batch, self.tokens), self.value_dim or self.head_dim
        document = jnp.arange(self.tokens, dtype=jnp.int32) // self.document_tokens
        return Inputs(
            query=normal(0, *tokens, self.heads, self.head_dim),
            key=normal(1, self.batch, self.key_tokens, self.kv_heads, self.head_dim),
            value=normal(2, self.batch, self.key_tokens, self.kv_heads, value_dim),
            output_grad=normal(3, *tokens, self.heads, value_dim),
            lengths=jnp.array(self.valid_lengths, jnp.int32),
            bias=normal(4, 1, self.heads, self.tokens, self.key_tokens) if self.bias else None,
            sinks=normal(5, self.heads, dtype="float32") if self.sinks else None,
            segment_ids=jnp.broadcast_to(document, tokens) if self.documents > 1 else None,
        )

    def import_peers(self, names: Collection[str]) -> None:
        if "tokamax" in names:  # it adds to JAX's configuration
            with contextlib.suppress(Exception):  # compiling meets the error again, and reports it
                _import_peer("tokamax")
            logging.getLogger("absl").setLevel(logging.ERROR)  # or it logs each untuned shape

    def reference(self, inputs: Inputs) -> Results:
        return _output_and_gradients(self, inputs)

    def function(self, contender: Any, which_pass: str) -> Callable[[Inputs], Results]:
        attention = contender(self)

        def run(inputs: Inputs) -> Results:
            ids = {} if inputs.segment_ids is None else {"query_segment_ids": inputs.segment_ids}

            def attend(arrays: Results) -> jax.Array:
                return attention(**arrays, lengths=inputs.lengths, **ids)

            if which_pass == FORWARD:
                return {"output": attend(inputs.differentiable)}
            output, pullback = jax.vjp(attend, inputs.differentiable)
            (grads,) = pullback(inputs.output_grad)
            return {"output": output} | {f"d{name}": grad for name, grad in grads.items()}

        return run

    def check(self, name: str, program: Any, inputs: Inputs, expected: Results) -> Checked:
        """A peer may leave anything in padding, and draws a dropout mask of its own."""
        is_peer, verdicts = name not in (OURS, driver.BASELINE), {}
        lengths = np.array(self.valid_lengths)[:, None, None]
        for key, result in program(inputs).items():
            squares = checking.row_squares(result, expected[key])  # [2, B, T, heads], but for:
            if key == "dbias":
                squares = squares.swapaxes(2, 3)
            elif key == "dsinks":
                squares = squares.reshape(2, 1, 1, 1)
            if is_peer and self.lengths:
                _, batch, tokens, _ = squares.shape
                squares = np.where(np.arange(tokens)[:, None] < lengths[:batch], squares, 0)
            if is_peer and self.dropout_rate:
                verdicts[key] = checking.judge_other_mask(squares, self.dropout_rate)
            else:
                verdicts[key] = checking.judge_blocks(squares)
        return program, verdicts

    def figures(self, which_pass: str, ms: Mapping[str, float]) -> dict[str, float]:
        return {"TFLOP/s": self.flops(which_pass) / ms[OURS] / 1e9}


class BiasCase(Case):
    only_when_named = ("xla",)  # tokamax is the fastest peer


_LLAMA_1K = Case("llama-1k", 16, 1024, 32, 8, 128)
_LLAMA_8K = Case("llama-8k", 2, 8192, 32, 8, 128, (1.03, 1.18), reports_wall_time=True)


def _against(baseline: Case, name: str, target: float, **changes: Any) -> Case:
    """llama-8k with `changes`, which should keep `target` of the baseline's training speed."""
    changes |= {"name": name, "targets": (None, target), "reports_wall_time": False}
    return dataclasses.replace(_LLAMA_8K, baseline=baseline, **changes)


CASES = {
    case.name: case
    for case in (
        Case("llama-512", 32, 512, 32, 8, 128, (1.05, 1.25)),
        _LLAMA_1K,
        Case("llama-2k", 8, 2048, 32, 8, 128, (1.03, 1.12)),
        _LLAMA_8K,
        Case("llama-32k", 1, 32768, 32, 8, 128, (1.02, 1.12)),
        Case("full-8k", 2, 8192, 32, 8, 128, (1.02, 1.14), is_causal=False),
        Case("d64-4k", 4, 4096, 32, 8, 64, (1.05, 1.10)),
        Case("mqa-8k", 1, 8192, 32, 1, 128),
        Case("d96-4k", 4, 4096, 32, 8, 96),
        Case("d192-128-8k", 2, 8192, 16, 16, 192, (None, 1.15), value_dim=128),
        Case("d256-8k", 2, 8192, 16, 8, 256, (1.00, 1.25)),
        Case("drop-llama-8k", 2, 8192, 32, 8, 128, (1.70, 1.40), dropout_rate=0.1),
        Case("drop-gpt2", 16, 1024, 12, 12, 64, (1.70, 1.40), dropout_rate=0.1),
        Case("drop-bert", 32, 512, 16, 16, 64, (1.60, 1.40), is_causal=False, dropout_rate=0.1),
        Case("window-16k", 1, 16384, 32, 8, 128, (1.03, 1.15), window=(1023, 0)),
        Case("padded-4k", 8, 4096, 32, 8, 128, (1.60, 1.30), lengths=tuple(range(512, 4097, 512))),
        BiasCase("bias-2k", 8, 2048, 16, 16, 64, (1.10, 1.30), is_causal=False, bias=True),
        # Neighbours of the cases above, which show whether speed depends on their round numbers.
        Case("llama-3000", 5, 3000, 32, 8, 128),
        Case("b1-3000", 1, 3000, 32, 8, 128),
        Case("b1-8191", 1, 8191, 32, 8, 128),
        Case("g1-4k", 4, 4096, 32, 32, 128),
        Case("g7-4k", 4, 4096, 28, 4, 128),
        Case("g16-4k", 4, 4096, 32, 2, 128),
        Case("fp16-4k", 4, 4096, 32, 8, 128, dtype="float16"),
        _against(_LLAMA_8K, "softcap-8k", 0.88, softcap=50.0),
        _against(_LLAMA_8K, "sinks-8k", 0.98, sinks=True),
        _against(_LLAMA_8K, "reproducible-8k", 0.90, reproducible=True),
        _against(_LLAMA_8K, "llama-8191", 0.97, tokens=8191),
        _against(_LLAMA_1K, "packed-8k", 0.85, documents=8),
    )
}
