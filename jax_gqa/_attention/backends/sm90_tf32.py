"""Hopper's kernels for float32 in TF32: their traits, and the plan of a call.

They take the portable kernels' arguments. docs/internals/tf32-kernels.md explains the design.
"""

import dataclasses
from typing import NamedTuple

from jax_gqa._attention.backends import portable
from jax_gqa._attention.backends.gpu import Call, Plan, Variant
from jax_gqa._jit import compiler, devices, targets
from jax_gqa._jit.targets import Target

WIDEST_HEAD = 128
_CONSUMER_ROWS = 64
_TARGET = targets.named(devices.HOPPER)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tf32Traits(portable.PortableTraits):
    """`waves` counts the consumers' warps, and `stages` those of the untransposed columns."""

    transposed_stages: int
    held_channels: int  # of each of a row's operands, in registers
    producer_registers: int

    @property
    def threads(self) -> int:
        return 32 * self.waves + 128

    @property
    def consumer_registers(self) -> int:
        at_launch = 65536 // self.threads // 8 * 8
        pool = at_launch * self.threads // 128 - self.producer_registers
        return pool // (self.waves // 4) // 8 * 8

    @property
    def shared_bytes(self) -> int:
        products, sums = 1 + (self.kernel != "forward"), 1 + self.keys_are_rows
        blocks = products * self.stages + sums * self.transposed_stages
        tiles = 4 * self.variant.head_dim * (products * self.row_tile + blocks * self.column_block)
        terms = self.keys_are_rows * self.transposed_stages * 16 * self.column_block
        kept_bits = self.variant.dropout * 2 * self.row_tile * self.column_block // 8
        return -(-(tiles + terms + kept_bits + 512) // 1024) * 1024  # with the barriers

    def build(self) -> compiler.Binary:
        source = f"attention/tf32/{self.kernel}.cu"
        return compiler.build(source, self.constants(), self.target.name, self.variant.generated())

    def for_handler(self) -> dict[str, int]:
        sections = {"section_megabytes": 32 if self.keys_are_rows else 16}
        return super().for_handler() | {"blocks_per_tile": 1, "persistent": 1} | sections

    def constants(self) -> dict[str, int]:
        own = "transposed_stages", "held_channels", "producer_registers", "consumer_registers"
        return {
            **super().constants(),
            **self._named(*own),
            "backward": self.kernel != "forward",
            "row_storage": portable.RowStorage.SHARED,  # these two for the shared headers
            "bias_stages": 0,
        }


class _Layout(NamedTuple):
    consumers: int
    column_block: int
    stages: int
    transposed_stages: int
    held_channels: int
    producer_registers: int


# Stages that take the total above 196 KiB leave L1 too little room for the producer's loads.
_LAYOUTS = {
    ("forward", 32): _Layout(4, 64, 3, 3, 0, 64),
    ("forward", 64): _Layout(4, 64, 3, 3, 0, 96),
    ("forward", 96): _Layout(2, 64, 2, 2, 48, 136),
    ("forward", 128): _Layout(2, 64, 2, 2, 0, 168),
    ("query_grad", 32): _Layout(3, 64, 2, 2, 0, 80),
    ("query_grad", 64): _Layout(2, 64, 2, 2, 64, 104),
    ("query_grad", 96): _Layout(2, 32, 2, 2, 64, 104),
    ("query_grad", 128): _Layout(2, 32, 1, 2, 64, 120),
    ("key_grad", 32): _Layout(3, 64, 2, 2, 0, 80),
    ("key_grad", 64): _Layout(2, 64, 1, 2, 32, 104),
    ("key_grad", 96): _Layout(2, 32, 1, 2, 32, 88),
    ("key_grad", 128): _Layout(2, 32, 1, 2, 0, 104),
}


def _needs_registers(variant: Variant) -> bool:
    return variant.has_score_features or any((variant.dropout, variant.mods, variant.max_logit))


def _layout(kernel: str, variant: Variant) -> _Layout:
    layout = _LAYOUTS[kernel, variant.head_dim]
    if not _needs_registers(variant):
        return layout
    if kernel != "forward":
        registers = max(layout.producer_registers, 104)
        return layout._replace(held_channels=0, producer_registers=registers)
    if variant.head_dim > 64:
        return _Layout(2, 32, 2, 2, 0, 120)
    if variant.segments or variant.mods:  # smaller tiles skip more
        return _Layout(2, 64, 3, 3, 0, 120)
    return _Layout(3, 64, 3, 3, 0, 104)


def traits_for(kernel: str, variant: Variant, target: Target = _TARGET) -> Tf32Traits:
    """`kernel` is forward, query_grad or key_grad."""
    layout = _layout(kernel, variant)._asdict()
    consumers = layout.pop("consumers")
    return Tf32Traits(
        kernel=kernel,
        target=target,
        variant=dataclasses.replace(variant, reproducible=False, copyable_bias=False),
        row_tile=consumers * _CONSUMER_ROWS,
        waves=4 * consumers,
        **layout,
    )


def serves(call: Call, variant: Variant) -> bool:
    if not variant.float32 or call.kind not in ("forward", "backward"):
        return False
    is_too_wide = max(variant.head_dim, variant.value_dim) > WIDEST_HEAD
    lacking = variant.full_precision, variant.cached, variant.batch_invariant, is_too_wide
    return not (any(lacking) or portable.decodes(call, variant, _TARGET))


def plan(call: Call, variant: Variant) -> Plan:
    size = max(call.operands.key.shape[-1], call.operands.value.shape[-1])
    if size <= 32 and not _needs_registers(variant):
        variant = dataclasses.replace(variant, head_dim=32, value_dim=32)
    streaming = portable.streaming_plan(call, variant, _TARGET, traits_for)
    return dataclasses.replace(streaming, handler=f"tf32_{call.kind}", scratch={"claimed": 1})
