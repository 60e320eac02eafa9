"""The decoding cases, their speed targets, their inputs and their right output."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# Among thousands of keys, one that is wrongly seen or hidden would pass for rounding. So the values
# on either side of the causal edge and of the length are this much larger.
_EDGE_VALUE_GAIN = 32


class DecodingInputs(NamedTuple):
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


@dataclasses.dataclass(frozen=True)
class DecodingCase:
    """The last `tokens` of each sequence attend to it, causally.

    The target is the fastest peer's time divided by ours.
    """

    name: str
    batch: int
    tokens: int
    capacity: int
    target: float | None = None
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

    @property
    def bytes_read(self) -> int:
        """Of the valid keys and values, once each."""
        per_token = 2 * self.kv_heads * self.head_dim * jnp.dtype(self.dtype).itemsize
        return per_token * sum(self.valid_lengths)

    def _positions(self, lengths: jax.Array) -> jax.Array:
        return lengths[:, None] - self.tokens + jnp.arange(self.tokens)

    def _visible(self, lengths: jax.Array) -> jax.Array:
        """bool [B, 1, T, S]"""
        return jnp.arange(self.capacity) <= self._positions(lengths)[:, None, :, None]

    def draw_inputs(self) -> DecodingInputs:
        """Normal inputs, padding included. Jit this to make them on the device."""

        def normal(seed: int, tokens: int, heads: int) -> jax.Array:
            shape = (self.batch, tokens, heads, self.head_dim)
            return jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(self.dtype)

        lengths = jnp.array(self.valid_lengths, jnp.int32)
        positions, slots = self._positions(lengths), jnp.arange(self.capacity)
        query = normal(0, self.tokens, self.heads)
        key, value = (normal(seed, self.capacity, self.kv_heads) for seed in (1, 2))
        value *= jnp.where(slots >= positions[:, :1], _EDGE_VALUE_GAIN, 1)[..., None, None]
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
        return DecodingInputs(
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

    def expected_output(self, inputs: DecodingInputs) -> jax.Array:
        """float32 [B, T, N, D], formed one KV head at a time."""
        grouped = inputs.query.reshape(self.batch, self.tokens, self.kv_heads, -1, self.head_dim)

        def one_group(head: jax.Array) -> jax.Array:
            query, key, value = (
                array[:, :, head].astype(jnp.float32)
                for array in (grouped, inputs.key, inputs.value)
            )
            products = jnp.einsum("btgd,bsd->bgts", query, key, precision="highest")
            scores = products / math.sqrt(self.head_dim)
            weights = jax.nn.softmax(scores, where=self._visible(inputs.lengths))
            return jnp.einsum("bgts,bsd->btgd", weights, value, precision="highest")

        groups = lax.map(one_group, jnp.arange(self.kv_heads))
        return jnp.moveaxis(groups, 0, 2).reshape(inputs.query.shape)


def _partly_filled(length_k: int, capacity_k: int) -> DecodingCase:
    """Shows whether a step's time follows the valid length or the capacity."""
    name = f"b4-{length_k}k-of-{capacity_k}k"
    return DecodingCase(
        name, 4, 1, 1024 * capacity_k, lengths=(1024 * length_k,) * 4, runs_peers=False
    )


DECODING_CASES = {
    case.name: case
    for case in (
        DecodingCase("b1-8k", 1, 1, 8192, 0.90),
        DecodingCase("b1-128k", 1, 1, 131072, 1.00),
        DecodingCase("b16-8k", 16, 1, 8192, 1.00),
        DecodingCase("b64-4k", 64, 1, 4096, 1.00),
        DecodingCase("ragged-b32-16k", 32, 1, 16384, 1.03, tuple(range(512, 16385, 512))),
        DecodingCase("draft-b1-32k", 1, 8, 32768, 1.25),
        DecodingCase("draft-b8-8k", 8, 8, 8192, 1.20),
        # Neighbours of those, which show whether speed depends on their round numbers.
        DecodingCase("b40-3000", 40, 1, 3072, lengths=(3000,) * 40),
        DecodingCase("g1-b4-8191", 4, 1, 8192, lengths=(8191,) * 4, kv_heads=32),
        DecodingCase("g7-b32-8k", 32, 1, 8192, heads=28, kv_heads=4),
        DecodingCase("g16-b64-8k", 64, 1, 8192, kv_heads=2),
        DecodingCase("fp16-b16-8k", 16, 1, 8192, dtype="float16"),
        _partly_filled(1, 16),
        _partly_filled(1, 128),
        _partly_filled(16, 16),
        _partly_filled(16, 128),
        _partly_filled(128, 128),
        DecodingCase("prefill-8k", 2, 8192, 8192, runs_peers=False),
    )
}
