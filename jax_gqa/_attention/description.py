"""The static half of an attention call."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Description:
    """What is fixed at trace time. Everything else travels in the arrays of buffers.py."""

    scale: float
    dropout_rate: float = 0.0
    returns_lse: bool = False
    native_only: bool = False  # raise instead of falling back to plain JAX
    precision: str | None = None  # jax.default_matmul_precision at the call
