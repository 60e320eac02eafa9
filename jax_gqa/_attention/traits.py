"""How the Hopper kernels are laid out for a call: tiles, warps, stages, registers, shared memory.

Every field reaches the kernel as a constant (`key_tile` as `kKeyTile`), and the kernel asserts
that its shared memory has the size worked out here. docs/hopper-kernels.md gives the reasons.
"""

import dataclasses
from typing import ClassVar

WARPGROUP = 128  # threads
SHARED_LIMIT = 227 * 1024  # bytes for one block
REGISTER_FILE = 64 * 1024
_CONTROL_BYTES = 768  # at most, for barriers and the work ring


def padded_channels(channels: int) -> int:
    """Tiles are stored in chunks of 64 channels."""
    return -(-channels // 64) * 64


def _tile_bytes(rows: int, channels: int) -> int:
    return 2 * rows * padded_channels(channels)


@dataclasses.dataclass(frozen=True)
class Variant:
    """What a call fixes about its kernels. Lengths, causality and windows are not among it."""

    bfloat16: bool  # else float16
    head_dim: int
    value_dim: int
    dropout: bool = False
    prescale: bool = False  # the scale cannot be folded into the exponent


@dataclasses.dataclass(frozen=True)
class Traits:
    source: ClassVar[str]

    variant: Variant
    query_tile: int
    key_tile: int
    query_stages: int
    key_stages: int
    mask_stages: int
    consumer_registers: int
    producer_registers: int
    section_megabytes: int  # how much of L2 the heads that run together may fill

    @property
    def registers(self) -> list[int]:
        """For a thread of each warpgroup."""
        raise NotImplementedError

    @property
    def buffer_bytes(self) -> int:
        raise NotImplementedError

    @property
    def threads(self) -> int:
        return WARPGROUP * len(self.registers)

    @property
    def shared_bytes(self) -> int:
        return -(-(self.buffer_bytes + _CONTROL_BYTES) // 1024) * 1024

    def _pair_bytes(self, rows: int) -> int:
        """Keys with their values, or queries with their output gradients."""
        return _tile_bytes(rows, self.variant.head_dim) + _tile_bytes(rows, self.variant.value_dim)

    def constants(self) -> dict[str, int]:
        fields = dataclasses.asdict(self)
        del fields["section_megabytes"]  # only the handler needs it
        variant = fields.pop("variant")
        return {**variant, **fields, "threads": self.threads, "shared_bytes": self.shared_bytes}


@dataclasses.dataclass(frozen=True)
class ForwardTraits(Traits):
    source: ClassVar[str] = "hopper/forward.cu"

    mask_registers: int

    @property
    def registers(self) -> list[int]:
        consumers = [self.consumer_registers] * (self.query_tile // 64)
        return [*consumers, self.producer_registers, *[self.mask_registers] * self.variant.dropout]

    @property
    def buffer_bytes(self) -> int:
        # A tile's output is staged in the buffer that held its queries.
        queries = _tile_bytes(self.query_tile, max(self.variant.head_dim, self.variant.value_dim))
        keys = self._pair_bytes(self.key_tile)
        masks = self.variant.dropout * self.mask_stages * self.query_tile * self.key_tile
        return self.query_stages * queries + self.key_stages * keys + masks


@dataclasses.dataclass(frozen=True)
class BackwardTraits(Traits):
    source: ClassVar[str] = "hopper/backward.cu"

    output_grad_stages: int

    @property
    def registers(self) -> list[int]:
        return [*[self.consumer_registers] * 2, self.producer_registers]

    @property
    def row_term_floats(self) -> int:
        """The size of one query tile's RowTerms."""
        return 3 * self.query_tile + 4

    @property
    def buffer_bytes(self) -> int:
        return (
            self.key_stages * self._pair_bytes(self.key_tile)
            + self.query_stages * _tile_bytes(self.query_tile, self.variant.head_dim)
            + self.query_stages * 4 * self.row_term_floats
            + self.output_grad_stages * _tile_bytes(self.query_tile, self.variant.value_dim)
            + 2 * _tile_bytes(self.key_tile, self.query_tile)  # dS
            + self.variant.dropout * self.mask_stages * self.key_tile * 16
        )


def forward_traits(variant: Variant) -> ForwardTraits:
    three_consumers = variant.head_dim == 64 and not variant.dropout
    consumer, producer = (
        (160, 32) if three_consumers else (216, 24) if variant.dropout else (232, 40)
    )
    return ForwardTraits(
        variant,
        query_tile=192 if three_consumers else 128,
        key_tile=128,
        query_stages=2 if variant.dropout and variant.head_dim > 64 else 3,
        key_stages=2 if variant.head_dim > 64 else 4,
        mask_stages=2,
        consumer_registers=consumer,
        producer_registers=producer,
        mask_registers=56,
        section_megabytes=16,
    )


def backward_traits(variant: Variant) -> BackwardTraits:
    return BackwardTraits(
        variant,
        query_tile=128 if variant.head_dim == 64 else 64,
        key_tile=128,
        query_stages=3,
        output_grad_stages=3,
        key_stages=1,
        mask_stages=3,
        consumer_registers=232,
        producer_registers=40,
        section_megabytes=16,
    )
