"""What the lowering asks of a platform, and what it gets back."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax.core import ShapedArray

from jax_gqa._attention.buffers import Arrays
from jax_gqa._attention.description import Description

LONGEST_DECODED_QUERY = 16


@dataclasses.dataclass(frozen=True)
class Call:
    kind: str  # "forward", "backward" or "score_grad"
    operands: Mapping[str, ShapedArray]
    results: Mapping[str, ShapedArray]
    description: Description


@dataclasses.dataclass(frozen=True)
class Plan:
    """What one platform's handler needs beyond the call itself."""

    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    handler: str | None = None  # if not the one named after the call's kind
    workspaces: Mapping[str, int] = dataclasses.field(default_factory=dict)  # floats per KV head
    scratch: Mapping[str, int] = dataclasses.field(default_factory=dict)  # floats per device
    token_major: bool = False  # keep the caller's [B, T, N, D] order in memory
    takes_bound_terms: bool = False  # in place of `bounds`

    # For kernels that want their arrays in another form: plain JAX to run before and after them,
    # and the types of the results that `after` gets, where they differ from the call's.
    before: Callable[[Arrays], Arrays] | None = None
    after: Callable[[Arrays], Arrays] | None = None
    results: Mapping[str, ShapedArray] = dataclasses.field(default_factory=dict)
