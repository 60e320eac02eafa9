"""A small decoder-only transformer with grouped-query attention, in plain JAX."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_gqa

VOCABULARY = 128  # ASCII

Weights = dict[str, Any]
# (query, key, value, dropout_rate, dropout_rng) -> output
Attention = Callable[[jax.Array, jax.Array, jax.Array, float, jax.Array | None], jax.Array]


def fused_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, rate: float, rng: jax.Array | None
) -> jax.Array:
    return jax_gqa.attention(query, key, value, is_causal=True, dropout_rate=rate, dropout_rng=rng)


def _as_given(tokens: jax.Array) -> jax.Array:
    return tokens


@dataclasses.dataclass(frozen=True)
class Transformer:
    """Weights stay in float32 outside this class; activations are in `dtype`."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    dtype: str
    head_dim: int = 64
    dropout_rate: float = 0.1
    attention: Attention = fused_attention
    # Puts anything [B, T] in the order, and on the devices, that `attention` expects.
    arrange: Callable[[jax.Array], jax.Array] = _as_given

    def initial_weights(self, rng: jax.Array) -> Weights:
        rngs = iter(jax.random.split(rng, 2 + 4 * self.layers))

        def matrix(rows: int, columns: int, gain: float = 1.0) -> jax.Array:
            return gain * rows**-0.5 * jax.random.normal(next(rngs), (rows, columns), jnp.float32)

        def layer() -> Weights:
            return {
                "qkv": matrix(self.width, (self.heads + 2 * self.kv_heads) * self.head_dim),
                "output": matrix(self.heads * self.head_dim, self.width, gain=0.5),
                "up": matrix(self.width, 4 * self.width),
                "down": matrix(4 * self.width, self.width, gain=0.5),
            }

        return {
            "embed": matrix(VOCABULARY, self.width, gain=VOCABULARY**0.5),
            "layers": [layer() for _ in range(self.layers)],
            "unembed": matrix(self.width, VOCABULARY, gain=0.1),
        }

    def logits(self, weights: Weights, tokens: jax.Array, rng: jax.Array | None) -> jax.Array:
        """[B, T] -> [B, T, VOCABULARY], as arranged. Without `rng` there is no dropout."""
        positions = self.arrange(jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape))
        x = weights["embed"][self.arrange(tokens)].astype(self.dtype)
        weights = jax.tree.map(lambda array: array.astype(self.dtype), weights)
        for index, layer in enumerate(weights["layers"]):
            layer_rng = None if rng is None else jax.random.fold_in(rng, index)
            x += self._attend(layer, _rms_norm(x), positions, layer_rng)
            x += jnp.square(jax.nn.relu(_rms_norm(x) @ layer["up"])) @ layer["down"]
        return (_rms_norm(x) @ weights["unembed"]).astype(jnp.float32)

    def loss(self, weights: Weights, tokens: jax.Array, rng: jax.Array | None) -> jax.Array:
        """The cross-entropy of each next token of [B, T + 1], in nats."""
        log_probabilities = jax.nn.log_softmax(self.logits(weights, tokens[:, :-1], rng))
        targets = self.arrange(tokens[:, 1:])
        return -jnp.take_along_axis(log_probabilities, targets[..., None], axis=-1).mean()

    def _attend(
        self, layer: Weights, x: jax.Array, positions: jax.Array, rng: jax.Array | None
    ) -> jax.Array:
        # Each KV head lies beside its query heads, so splitting the columns keeps them together.
        groups = (x @ layer["qkv"]).reshape(*x.shape[:2], self.kv_heads, -1, self.head_dim)
        query = groups[..., :-2, :].reshape(*x.shape[:2], self.heads, self.head_dim)
        key, value = groups[..., -2, :], groups[..., -1, :]
        rate = 0.0 if rng is None else self.dropout_rate
        output = self.attention(
            _rotate(query, positions), _rotate(key, positions), value, rate, rng
        )
        return output.reshape(*x.shape[:2], -1) @ layer["output"]


def _rms_norm(x: jax.Array) -> jax.Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(axis=-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + 1e-6)).astype(x.dtype)


def _rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotary position embedding of [B, T, heads, D]."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 10_000.0 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
