"""The training cases, their speed targets and their inputs."""

import dataclasses
from typing import Any, NamedTuple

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
    value: jax.Array  # [B, T, K, Dv]
    output_grad: jax.Array  # [B, T, N, Dv]
    lengths: jax.Array  # [B]; all T in a case without padding
    bias: jax.Array | None = None  # [1, N, T, T]
    sinks: jax.Array | None = None  # [N]
    segment_ids: jax.Array | None = None  # [B, T]

    @property
    def differentiable(self) -> dict[str, jax.Array]:
        """In the order of their gradients among a pass's results."""
        names = ("query", "key", "value", "bias", "sinks")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@dataclasses.dataclass(frozen=True)
class Case:
    """One self-attention call.

    A target is the fastest peer's time divided by ours. A case with a `baseline` measures what an
    option costs, so its only peer is our own run of that other case.
    """

    name: str
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    targets: tuple[float | None, float | None] = (None, None)  # in the order of PASSES
    is_causal: bool = True
    dropout_rate: float = 0.0
    window: tuple[int, int] | None = None  # keys seen to the left and right, self not counted
    lengths: tuple[int, ...] | None = None
    value_dim: int | None = None  # if not head_dim
    bias: bool = False  # shared by the batch, and with its gradient
    softcap: float | None = None
    sinks: bool = False  # with their gradient
    documents: int = 1  # of equal length in each sequence, told apart by segment ids
    reproducible: bool = False
    baseline: "Case | None" = None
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

    @property
    def document_tokens(self) -> int:
        return self.tokens // self.documents

    def flops(self, which_pass: str) -> float:
        """Counts visible scores only: two products forward, and five more backward."""
        left, right = self.reach
        scores = 0
        for length in self.valid_lengths:
            rows = np.arange(length)
            start = rows - rows % self.document_tokens
            end = np.minimum(start + self.document_tokens, length)
            scores += int(
                (np.minimum(rows + right + 1, end) - np.maximum(rows - left, start)).sum()
            )
        of_keys, of_values = (1, 1) if which_pass == FORWARD else (4, 3)
        channels = of_keys * self.head_dim + of_values * (self.value_dim or self.head_dim)
        return 2.0 * scores * self.heads * channels

    def draw_inputs(self) -> Inputs:
        """Standard normal inputs, padding included. Jit this to make them on the device."""

        def normal(seed: int, *shape: int, dtype: str = self.dtype) -> jax.Array:
            # Drawn in float32, because a 16-bit draw takes only a few hundred values.
            return jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(dtype)

        tokens, value_dim = (self.batch, self.tokens), self.value_dim or self.head_dim
        document = jnp.arange(self.tokens, dtype=jnp.int32) // self.document_tokens
        return Inputs(
            query=normal(0, *tokens, self.heads, self.head_dim),
            key=normal(1, *tokens, self.kv_heads, self.head_dim),
            value=normal(2, *tokens, self.kv_heads, value_dim),
            output_grad=normal(3, *tokens, self.heads, value_dim),
            lengths=jnp.array(self.valid_lengths, jnp.int32),
            bias=normal(4, 1, self.heads, self.tokens, self.tokens) if self.bias else None,
            sinks=normal(5, self.heads, dtype="float32") if self.sinks else None,
            segment_ids=jnp.broadcast_to(document, tokens) if self.documents > 1 else None,
        )

    def input_shapes(self) -> Inputs:
        return jax.eval_shape(self.draw_inputs)


_LLAMA_1K = Case("llama-1k", 16, 1024, 32, 8, 128)
_LLAMA_8K = Case("llama-8k", 2, 8192, 32, 8, 128, (1.03, 1.07), reports_wall_time=True)


def _against(baseline: Case, name: str, target: float, **changes: Any) -> Case:
    """llama-8k with `changes`, which should keep `target` of the baseline's training speed."""
    changes |= {"name": name, "targets": (None, target), "reports_wall_time": False}
    return dataclasses.replace(_LLAMA_8K, baseline=baseline, **changes)


TRAINING_CASES = {
    case.name: case
    for case in (
        Case("llama-512", 32, 512, 32, 8, 128, (1.05, 1.25)),
        _LLAMA_1K,
        Case("llama-2k", 8, 2048, 32, 8, 128, (1.03, 1.12)),
        _LLAMA_8K,
        Case("llama-32k", 1, 32768, 32, 8, 128, (1.02, 1.05)),
        Case("full-8k", 2, 8192, 32, 8, 128, (1.02, 1.05), is_causal=False),
        Case("d64-4k", 4, 4096, 32, 8, 64, (1.05, 1.10)),
        Case("mqa-8k", 1, 8192, 32, 1, 128),
        Case("d96-4k", 4, 4096, 32, 8, 96),
        Case("d192-128-8k", 2, 8192, 16, 16, 192, value_dim=128),
        Case("d256-8k", 2, 8192, 16, 8, 256, (1.00, 1.05)),
        Case("drop-llama-8k", 2, 8192, 32, 8, 128, (1.70, 1.40), dropout_rate=0.1),
        Case("drop-gpt2", 16, 1024, 12, 12, 64, (1.70, 1.40), dropout_rate=0.1),
        Case("drop-bert", 32, 512, 16, 16, 64, (1.60, 1.40), is_causal=False, dropout_rate=0.1),
        Case("window-16k", 1, 16384, 32, 8, 128, (1.03, 1.15), window=(1023, 0)),
        Case("padded-4k", 8, 4096, 32, 8, 128, (1.60, 1.30), lengths=tuple(range(512, 4097, 512))),
        Case("bias-2k", 8, 2048, 16, 16, 64, (1.20, 1.50), is_causal=False, bias=True),
        # Neighbours of the cases above, which show whether speed depends on their round numbers.
        Case("llama-3000", 5, 3000, 32, 8, 128),
        Case("b1-3000", 1, 3000, 32, 8, 128),
        Case("b1-8191", 1, 8191, 32, 8, 128),
        Case("g1-4k", 4, 4096, 32, 32, 128),
        Case("g7-4k", 4, 4096, 28, 4, 128),
        Case("g16-4k", 4, 4096, 32, 2, 128),
        Case("fp16-4k", 4, 4096, 32, 8, 128, dtype="float16"),
        _against(_LLAMA_8K, "softcap-8k", 0.85, softcap=50.0),
        _against(_LLAMA_8K, "sinks-8k", 0.98, sinks=True),
        _against(_LLAMA_8K, "reproducible-8k", 0.90, reproducible=True),
        _against(_LLAMA_8K, "llama-8191", 0.97, tokens=8191),
        _against(_LLAMA_1K, "packed-8k", 0.85, documents=8),
    )
}
