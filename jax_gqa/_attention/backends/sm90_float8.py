"""Hopper's forward kernel with float8 products: its traits, and the plan of a call.

docs/internals/float8.md explains the design.
"""

import dataclasses
from typing import ClassVar

from jax_gqa._attention import float8
from jax_gqa._attention.backends import gpu, sm90, sm90_traits
from jax_gqa._attention.backends.gpu import Buffers, Call, Plan, Variant
from jax_gqa._attention.spec import LONGEST_DECODED_QUERY
from jax_gqa._core.errors import NoKernelError
from jax_gqa._core.ffi import Buffer

_KEY_TILE, _WIDEST = 128, 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Float8Traits(sm90_traits.ForwardTraits):
    kernel: ClassVar[str] = "float8"

    restores_center: bool
    overlaps_products: bool  # P V has registers of its own, so Q K^T need not wait for it

    def _buffer_bytes(self) -> int:
        head_dim, value_dim = self.variant.head_dim, self.variant.value_dim
        queries = 2 * self.query_tile * max(head_dim, value_dim)
        keys = self.key_tile * (2 * gpu.padded_channels(head_dim // 2) + value_dim + 8)
        return self.query_stages * queries + self.key_stages * keys


def traits_for(variant: Variant, restores_center: bool = False) -> Float8Traits:
    head_dim = gpu.padded_channels(variant.head_dim)
    value_dim = next(size for size in (64, 128, _WIDEST) if size >= variant.value_dim)
    variant = dataclasses.replace(
        variant, float8=True, reproducible=False, head_dim=head_dim, value_dim=value_dim
    )
    is_plain = not (variant.has_score_features or variant.mask_mod)
    consumer, producer = (240, 24) if is_plain else (232, 40)
    candidates = (
        Float8Traits(
            variant=variant,
            query_tile=128,
            key_tile=_KEY_TILE,
            query_stages=query_stages,
            key_stages=key_stages,
            bias_stages=2 if variant.copyable_bias else 0,
            consumer_registers=consumer,
            producer_registers=producer,
            section_megabytes=16,
            restores_center=restores_center,
            overlaps_products=is_plain and value_dim <= 128,
        )
        for query_stages, key_stages in ((2, 4), (2, 3), (2, 2), (1, 2))
    )
    return next(x for x in candidates if x.shared_bytes <= sm90_traits.SHARED_LIMIT)


def plan(call: Call, variant: Variant) -> Plan:
    """Raises NoKernelError with the reason if the kernel does not serve the call."""
    for lacks, what in (
        (variant.dropout, "dropout"),
        (max(variant.head_dim, variant.value_dim) > _WIDEST, f"head size above {_WIDEST}"),
        (call.rows[-1] <= LONGEST_DECODED_QUERY, f"form for up to {LONGEST_DECODED_QUERY} queries"),
    ):
        if lacks:
            raise NoKernelError(f"the float8 kernel has no {what}")
    traits = traits_for(variant, float8.restores_center(call.operands, call.spec))
    usual, sizes = sm90.plan_for(call, traits), traits.variant

    def prepare(buffers: Buffers) -> Buffers:
        names = {"bounds", "key_segments"} & buffers.keys()
        samples = float8.key_samples(call.operands.replace(**{x: buffers[x].array for x in names}))
        return usual.prepare(buffers) | {"key_samples": Buffer(samples, ("sample",))}

    blocks = -(-call.operands.key.shape[-2] // _KEY_TILE)
    words = {
        "key_center": sizes.head_dim,
        "rounded_keys": blocks * _KEY_TILE * sizes.head_dim // 4,
        "rounded_values": blocks * _KEY_TILE * sizes.value_dim // 4,
        "block_scales": 2 * blocks,
        "token_scales": 2 * blocks * _KEY_TILE // 4,
    }
    return Plan("float8_forward", usual.attributes, {**usual.workspaces, **words}, prepare=prepare)
