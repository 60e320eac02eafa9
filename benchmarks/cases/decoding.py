"""Attention over a cache: its contenders, its reference and its cases.

Ours is `attention`. A step is `cached_attention` with rotary and append, on a donated cache.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_gqa
from benchmarks import checking, driver
from benchmarks.cases.training import import_flash_attention_3
from benchmarks.driver import OURS, Checked, Results, UnsupportedError, compiled

STEP, PAGED = "step", "paged"
# Among thousands of keys, one that is wrongly seen or hidden would pass for rounding. So the values
# on either side of the causal edge and of the length are this much larger.
EDGE_VALUE_GAIN = 32


class Inputs(NamedTuple):
    """One problem, as `attention` takes it and as a step of `cached_attention` does."""

    query: jax.Array  # [B, T, N, D]
    key: jax.Array  # [B, S, K, D], the new tokens included
    value: jax.Array
    lengths: jax.Array  # [B], the new tokens included
    past_lengths: jax.Array  # [B], lengths - T
    query_lengths: jax.Array  # [B], all T
    new_query: jax.Array  # [B, T, N, D], which the rotation turns into `query`
    new_key: jax.Array  # [B, T, K, D], likewise
    new_value: jax.Array
    cos: jax.Array  # float32 [S, D / 2]
    sin: jax.Array
    causal_bias: jax.Array | None  # [B, 1, T, S], for a peer that cannot align causality itself


Cache = Any  # a KVCache or a PagedKVCache
Attend = Callable[[Inputs], jax.Array]


class Step(NamedTuple):
    """A contender that appends to a donated cache."""

    fill_cache: Callable[[Inputs], Cache]
    advance: Callable[[Cache, Inputs], tuple[jax.Array, Cache]]


_each_cache = functools.partial(jax.tree.map, is_leaf=lambda node: hasattr(node, "lengths"))


class RepeatedStep(jax.stages.Wrapped):
    """Hands donated caches from call to call, each time with the lengths that they began with.

    The lengths come from the host, so resetting them launches no kernel. The base class tells JAX's
    profiler not to wrap this in `jit`.
    """

    def __init__(self, advance: jax.stages.Compiled, caches: Any) -> None:
        """`caches` is a cache, or a list of them."""
        self._advance, self._caches = advance, caches
        self._lengths = _each_cache(lambda cache: np.array(cache.lengths), caches)
        self.as_text = advance.as_text

    def __call__(self, inputs: Any) -> Any:
        def rewind(cache: Cache, lengths: np.ndarray) -> Cache:
            return cache.replace(lengths=jax.device_put(lengths.copy()))

        rewound = _each_cache(rewind, self._caches, self._lengths)
        output, self._caches = self._advance(rewound, inputs)
        return output


def exact_output(
    query: jax.Array, key: jax.Array, value: jax.Array, visible: jax.Array
) -> jax.Array:
    """float32 [B, T, N, Dv], formed one KV head at a time. `visible` broadcasts to [B, 1, T, S]."""
    *rows, head_dim = query.shape
    grouped = query.reshape(*rows[:2], key.shape[2], -1, head_dim)

    def one_group(head: jax.Array) -> jax.Array:
        q, k, v = (array[:, :, head].astype(jnp.float32) for array in (grouped, key, value))
        products = jnp.einsum("btgd,bsd->bgts", q, k, precision="highest")
        weights = jax.nn.softmax(products / math.sqrt(head_dim), where=visible)
        return jnp.einsum("bgts,bsd->btgd", weights, v, precision="highest")

    groups = lax.map(one_group, jnp.arange(key.shape[2]))
    return jnp.moveaxis(groups, 0, 2).reshape(*rows, -1)


def ours(case: Case, **given: Any) -> Attend:
    def attend(inputs: Inputs) -> jax.Array:
        options: dict[str, Any] = {"is_causal": case.tokens > 1, **given}
        if not case.is_prefill:
            options["key_value_seq_lengths"] = inputs.lengths
            options["query_offset"] = inputs.past_lengths if case.tokens > 1 else 0
        return jax_gqa.attention(*inputs[:3], implementation="native", **options)

    return attend


def _advance(cache: Cache, inputs: Inputs) -> tuple[jax.Array, Cache]:
    return jax_gqa.cached_attention(
        inputs.new_query,
        inputs.new_key,
        inputs.new_value,
        cache,
        rotary=jax_gqa.Rotary(inputs.cos, inputs.sin),
        implementation="native",
    )


def _past(inputs: Inputs) -> list[jax.Array]:
    """Keys and values [B, K, S, D], with NaN wherever a step must write before it reads."""
    used = jnp.arange(inputs.key.shape[1])[:, None] < inputs.past_lengths[:, None, None, None]
    return [jnp.where(used, x.swapaxes(1, 2), jnp.nan) for x in (inputs.key, inputs.value)]


def contiguous_step(case: Case) -> Step:
    return Step(lambda inputs: jax_gqa.KVCache(*_past(inputs), inputs.past_lengths), _advance)


def paged_step(case: Case) -> Step:
    """The pages of all sequences lie shuffled in one pool."""
    order = np.random.default_rng(0).permutation(case.batch * case.capacity // case.page_size)

    def as_pool(array: jax.Array) -> jax.Array:
        pages = array.swapaxes(0, 1).reshape(case.kv_heads, -1, case.page_size, case.head_dim)
        return pages[:, order]

    def fill_cache(inputs: Inputs) -> Cache:
        key, value = map(as_pool, _past(inputs))
        table = jnp.asarray(np.argsort(order).reshape(case.batch, -1), jnp.int32)
        return jax_gqa.PagedKVCache(
            key=key, value=value, lengths=inputs.past_lengths, page_table=table
        )

    return Step(fill_cache, _advance)


def cudnn(case: Case, implementation: str = "cudnn") -> Attend:
    """JAX offers cuDNN's causal mask only top-left, so draft tokens get a ready-made bias."""
    return lambda inputs: jax.nn.dot_product_attention(
        *inputs[:3],
        bias=inputs.causal_bias,
        query_seq_lengths=inputs.query_lengths,  # or JAX launches a kernel to fill them in
        key_value_seq_lengths=inputs.lengths,
        implementation=implementation,
    )


def flash_attention_3(case: Case, splits: int) -> Attend:
    if case.head_dim != 128:
        raise UnsupportedError("its wheel has D = 128 only")
    attend = import_flash_attention_3().flash_mha_with_kvcache
    return lambda inputs: attend(
        *inputs[:3], cache_seqlens=inputs.lengths, is_causal=case.tokens > 1, num_splits=splits
    )


@dataclasses.dataclass(frozen=True)
class Case(driver.Case):
    """The last `tokens` of each sequence attend to it, causally."""

    contenders: ClassVar = {
        OURS: ours,
        STEP: contiguous_step,
        PAGED: paged_step,
        "cudnn": cudnn,
        **{f"fa3/{n}": functools.partial(flash_attention_3, splits=n) for n in (1, 4, 16)},
    }
    our_forms = (OURS, STEP, PAGED)

    name: str
    batch: int
    tokens: int
    capacity: int
    targets: tuple[float | None] = (None,)
    lengths: tuple[int, ...] | None = None  # the new tokens included
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 16
    dtype: str = "bfloat16"
    runs_peers: bool = True

    @property
    def valid_lengths(self) -> tuple[int, ...]:
        return self.lengths or (self.capacity,) * self.batch

    @property
    def is_prefill(self) -> bool:
        return self.tokens == self.capacity

    def _positions(self, lengths: jax.Array) -> jax.Array:
        return lengths[:, None] - self.tokens + jnp.arange(self.tokens)

    def _visible(self, lengths: jax.Array) -> jax.Array:
        """bool [B, 1, T, S]"""
        return jnp.arange(self.capacity) <= self._positions(lengths)[:, None, :, None]

    def draw_inputs(self) -> Inputs:
        """Normal inputs, padding included."""

        def normal(seed: int, tokens: int, heads: int) -> jax.Array:
            shape = (self.batch, tokens, heads, self.head_dim)
            return jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(self.dtype)

        lengths = jnp.array(self.valid_lengths, jnp.int32)
        positions, slots = self._positions(lengths), jnp.arange(self.capacity)
        query = normal(0, self.tokens, self.heads)
        key, value = (normal(seed, self.capacity, self.kv_heads) for seed in (1, 2))
        value *= jnp.where(slots >= positions[:, :1], EDGE_VALUE_GAIN, 1)[..., None, None]
        angles = slots[:, None] * 1e4 ** -(jnp.arange(0, self.head_dim, 2) / self.head_dim)
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def unrotate(array: jax.Array) -> jax.Array:
            a, b = jnp.split(array, 2, axis=-1)
            c, s = cos[positions][:, :, None], sin[positions][:, :, None]
            return jnp.concatenate([a * c + b * s, b * c - a * s], axis=-1).astype(self.dtype)

        new_rows = (jnp.arange(self.batch)[:, None], positions)
        causal_bias = None
        if self.runs_peers and self.tokens > 1:
            causal_bias = jnp.where(self._visible(lengths), 0, -3e4).astype(self.dtype)
        return Inputs(
            query=query,
            key=key,
            value=value,
            lengths=lengths,
            past_lengths=lengths - self.tokens,
            query_lengths=jnp.full_like(lengths, self.tokens),
            new_query=unrotate(query),
            new_key=unrotate(key[new_rows]),
            new_value=value[new_rows],
            cos=cos,
            sin=sin,
            causal_bias=causal_bias,
        )

    def reference(self, inputs: Inputs) -> Results:
        return {"output": exact_output(*inputs[:3], self._visible(inputs.lengths))}

    def compile(self, contender: Any, which_pass: str) -> Any:
        function, shapes, options = contender(self), self.input_shapes(), driver.NO_COMMAND_BUFFERS
        if not isinstance(function, Step):
            return compiled(function, shapes, options=options)
        cache = jax.eval_shape(function.fill_cache, shapes)
        return Step(
            compiled(function.fill_cache, shapes, options=driver.QUICK_COMPILE),
            compiled(function.advance, cache, shapes, options=options, donate=(0,)),
        )

    def check(self, name: str, program: Any, inputs: Inputs, expected: Results) -> Checked:
        """The second output shows that repeating a step does the same work again."""
        if isinstance(program, Step):
            program = RepeatedStep(program.advance, program.fill_cache(inputs))
        return program, {
            key: checking.judge_blocks(checking.row_squares(program(inputs), expected["output"]))
            for key in ("output", "second output")
        }

    def figures(self, which_pass: str, ms: Mapping[str, float]) -> dict[str, float]:
        figures = {}
        if not self.is_prefill:  # so that it reads each valid key and value once
            per_token = 2 * self.kv_heads * self.head_dim * jnp.dtype(self.dtype).itemsize
            figures["TB/s"] = per_token * sum(self.valid_lengths) / ms[OURS] / 1e9
        if STEP in ms:
            figures["step - ours"] = ms[STEP] - ms[OURS]
            if PAGED in ms:
                figures["step/paged"] = ms[STEP] / ms[PAGED]
        return figures


def _partly_filled(length_k: int, capacity_k: int) -> Case:
    """Shows whether a step's time follows the valid length or the capacity."""
    name = f"b4-{length_k}k-of-{capacity_k}k"
    return Case(name, 4, 1, 1024 * capacity_k, lengths=(1024 * length_k,) * 4, runs_peers=False)


CASES = {
    case.name: case
    for case in (
        Case("b1-8k", 1, 1, 8192, (1.00,)),
        Case("b1-128k", 1, 1, 131072, (1.00,)),
        Case("b16-8k", 16, 1, 8192, (1.00,)),
        Case("b64-4k", 64, 1, 4096, (1.00,)),
        Case("ragged-b32-16k", 32, 1, 16384, (1.03,), tuple(range(512, 16385, 512))),
        Case("draft-b1-32k", 1, 8, 32768, (1.25,)),
        Case("draft-b8-8k", 8, 8, 8192, (1.20,)),
        # Neighbours of those, which show whether speed depends on their round numbers.
        Case("b40-3000", 40, 1, 3072, (1.00,), lengths=(3000,) * 40),
        Case("g1-b4-8191", 4, 1, 8192, (1.00,), lengths=(8191,) * 4, kv_heads=32),
        Case("g7-b32-8k", 32, 1, 8192, (1.00,), heads=28, kv_heads=4),
        Case("g16-b64-8k", 64, 1, 8192, (1.00,), kv_heads=2),
        Case("fp16-b16-8k", 16, 1, 8192, (1.00,), dtype="float16"),
        _partly_filled(1, 16),
        _partly_filled(1, 128),
        _partly_filled(16, 16),
        _partly_filled(16, 128),
        _partly_filled(128, 128),
        Case("prefill-8k", 2, 8192, 8192, runs_peers=False),
    )
}
