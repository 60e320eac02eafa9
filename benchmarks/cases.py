"""The training cases, their speed targets and their inputs."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

FORWARD = "forward"
FORWARD_BACKWARD = "forward+backward"
PASSES = (FORWARD, FORWARD_BACKWARD)

DROPOUT_SEED = 2024


class Inputs(NamedTuple):
    query: jax.Array  # [B, T, N, D]
    key: jax.Array  # [B, T, K, D]
    value: jax.Array  # [B, T, K, D]
    output_grad: jax.Array  # [B, T, N, D]
    lengths: jax.Array  # [B]; all T in a case without padding


@dataclasses.dataclass(frozen=True)
class Case:
    """One self-attention call. A target is the fastest peer's time divided by ours."""

    name: str
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    targets: tuple[float, float] = (1.0, 1.0)  # in the order of PASSES
    is_causal: bool = True
    dropout_rate: float = 0.0
    window: tuple[int, int] | None = None  # keys seen to the left and right, self not counted
    lengths: tuple[int, ...] | None = None
    dtype: str = "bfloat16"
    reports_wall_time: bool = False

    @property
    def valid_lengths(self) -> tuple[int, ...]:
        return self.lengths or (self.tokens,) * self.batch

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys a query sees to its left and to its right."""
        left, right = self.window or (self.tokens, self.tokens)
        return left, 0 if self.is_causal else right

    def flops(self, which_pass: str) -> float:
        """Counts visible scores only: two products forward, and five more backward."""
        left, right = self.reach
        scores = 0
        for length in self.valid_lengths:
            rows = np.arange(length)
            scores += int((np.minimum(rows + right + 1, length) - np.maximum(rows - left, 0)).sum())
        products = 2 if which_pass == FORWARD else 7
        return 2.0 * products * scores * self.heads * self.head_dim

    def draw_inputs(self) -> Inputs:
        """Standard normal inputs, padding included. Jit this to make them on the device."""
        # Drawn in float32, because a 16-bit draw takes only a few hundred values.
        arrays = (
            jax.random.normal(
                jax.random.key(seed), (self.batch, self.tokens, heads, self.head_dim), jnp.float32
            ).astype(self.dtype)
            for seed, heads in enumerate((self.heads, self.kv_heads, self.kv_heads, self.heads))
        )
        return Inputs(*arrays, lengths=jnp.array(self.valid_lengths, jnp.int32))

    def input_shapes(self) -> Inputs:
        return jax.eval_shape(self.draw_inputs)


TRAINING_CASES = {
    case.name: case
    for case in (
        Case("llama-512", 32, 512, 32, 8, 128, (1.05, 1.25)),
        Case("llama-2k", 8, 2048, 32, 8, 128, (1.03, 1.12)),
        Case("llama-8k", 2, 8192, 32, 8, 128, (1.03, 1.07), reports_wall_time=True),
        Case("llama-32k", 1, 32768, 32, 8, 128, (1.02, 1.05)),
        Case("full-8k", 2, 8192, 32, 8, 128, (1.02, 1.05), is_causal=False),
        Case("d64-4k", 4, 4096, 32, 8, 64, (1.05, 1.10)),
        Case("drop-llama-8k", 2, 8192, 32, 8, 128, (1.70, 1.40), dropout_rate=0.1),
        Case("drop-gpt2", 16, 1024, 12, 12, 64, (1.70, 1.40), dropout_rate=0.1),
        Case("drop-bert", 32, 512, 16, 16, 64, (1.60, 1.40), is_causal=False, dropout_rate=0.1),
        Case("window-16k", 1, 16384, 32, 8, 128, (1.03, 1.15), window=(1023, 0)),
        Case("padded-4k", 8, 4096, 32, 8, 128, (1.60, 1.30), lengths=tuple(range(512, 4097, 512))),
    )
}
