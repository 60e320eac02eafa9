"""What the lowering asks of a platform, and what it gets back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax.core import ShapedArray

from jax_gqa._attention.description import Description


@dataclasses.dataclass(frozen=True)
class Call:
    direction: str  # "forward" or "backward"
    operands: Mapping[str, ShapedArray]
    results: Mapping[str, ShapedArray]
    description: Description


@dataclasses.dataclass(frozen=True)
class Plan:
    """What one platform's handler needs beyond the call itself."""

    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    workspaces: Mapping[str, int] = dataclasses.field(default_factory=dict)  # floats per KV head
    token_major: bool = False  # keep the caller's [B, T, N, D] order in memory
