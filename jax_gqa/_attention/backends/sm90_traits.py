"""The traits of Hopper's 16-bit kernels, and the choice among those.

A trait reaches the kernel as a constant (`key_tile` as `kKeyTile`), and the kernel asserts that its
shared memory has the size worked out here. Each pass takes the first traits that fit, of a list
whose order docs/internals/hopper-kernels.md explains.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import ClassVar, TypeVar

from jax_gqa._attention.backends import gpu
from jax_gqa._attention.backends.gpu import Variant, padded_channels
from jax_gqa._jit import compiler, devices

WARPGROUP = 128  # threads
SHARED_LIMIT = 227 * 1024  # bytes for one block
_CONTROL_BYTES = 1024  # at most, for barriers and descriptions of work
_SHORT_ROW, _LONG_ROW = 1024, 4096  # tokens


def _tile_bytes(rows: int, channels: int) -> int:
    return 2 * rows * padded_channels(channels)


def is_wide(variant: Variant) -> bool:
    return max(variant.head_dim, variant.value_dim) > 128


def by_channels(variant: Variant) -> tuple[Variant, int]:
    """What one CTA takes of the channels, and how many CTAs then share them."""
    if max(variant.head_dim, variant.value_dim) <= gpu.HOPPER_SIZES[-1]:
        return variant, 1
    head_dim, value_dim = gpu.tile_channels(variant.head_dim // 2, variant.value_dim // 2)
    return dataclasses.replace(variant, head_dim=head_dim, value_dim=value_dim), 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    kernel: ClassVar[str]
    keys_are_rows: ClassVar[bool] = True

    variant: Variant
    query_tile: int
    key_tile: int
    query_stages: int
    bias_stages: int = 0  # with none, a bias is read where it lies
    held_channels: int = 0  # of its rows, which a consumer keeps in registers
    consumer_registers: int = 232
    producer_registers: int = 40
    section_megabytes: int = 0  # how much of L2 the heads that run together may fill
    batch_is_minor: bool = False  # in the order of the work
    ones_follow_values: bool = False  # in each stage, so that P V also sums the weights
    splits_keys: bool = False
    packed_heads: int = 1  # of a group, in one tile; more only if it splits keys
    # Among how many CTAs, a pair at most, each is divided. `variant` has one CTA's head sizes.
    channel_parts: int = 1
    key_parts: int = 1
    query_parts: int = 1

    @property
    def cluster_ctas(self) -> int:
        return self.channel_parts * self.key_parts * self.query_parts

    @property
    def row_tile(self) -> int:
        return self.key_tile if self.keys_are_rows else self.query_tile

    @property
    def column_block(self) -> int:
        return self.query_tile if self.keys_are_rows else self.key_tile

    @property
    def registers(self) -> list[int]:
        """For a thread of each warpgroup."""
        return [self.consumer_registers, self.consumer_registers, self.producer_registers]

    @property
    def threads(self) -> int:
        return WARPGROUP * len(self.registers)

    @property
    def row_term_floats(self) -> int:
        """The size of one query tile's RowTerms."""
        return 3 * self.query_tile + 4

    @property
    def shared_bytes(self) -> int:
        biases = self.bias_stages * 2 * 64 * self.column_block
        return -(-(self._buffer_bytes() + biases + _CONTROL_BYTES) // 1024) * 1024

    def _buffer_bytes(self) -> int:
        raise NotImplementedError

    def _pair_bytes(self, rows: int) -> int:
        """Keys with their values, or queries with their output gradients."""
        return _tile_bytes(rows, self.variant.head_dim) + _tile_bytes(rows, self.variant.value_dim)

    @property
    def label(self) -> str:
        tile = f"{self.query_tile}x{self.key_tile}{' long' * self.ones_follow_values}"
        return f"Hopper {self.kernel} {self.variant.label} {tile}"

    def build(self) -> compiler.Binary:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del fields["variant"], fields["section_megabytes"]  # only the handler needs the latter
        derived = ("keys_are_rows", "threads", "shared_bytes")
        constants = self.variant.constants() | fields | {x: getattr(self, x) for x in derived}
        source = f"attention/sm90/{self.kernel}.cu"
        generated = "#define JAX_GQA_PAIRED\n" * (self.cluster_ctas > 1) + self.variant.generated()
        return compiler.build(source, constants, devices.HOPPER, generated)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardTraits(Traits):
    kernel: ClassVar[str] = "forward"
    keys_are_rows: ClassVar[bool] = False

    key_stages: int
    dropout_stages: int = 2
    assistant_registers: int = 56  # of the warpgroup that draws dropout or dequantizes
    pair_slots: int = 2  # for the peer's partial scores; with one, the consumers share it

    @property
    def registers(self) -> list[int]:
        consumers = [self.consumer_registers] * (self.query_tile // 64)
        has_assistant = self.variant.dropout or bool(self.variant.cache_type)
        return [*consumers, self.producer_registers, *[self.assistant_registers] * has_assistant]

    def _buffer_bytes(self) -> int:
        # A tile's output is staged in the buffer that held its queries.
        queries = _tile_bytes(self.query_tile, max(self.variant.head_dim, self.variant.value_dim))
        keys = self._pair_bytes(self.key_tile)
        masks = self.variant.dropout * self.dropout_stages * self.query_tile * self.key_tile
        ones = _tile_bytes(16 + self.ones_follow_values * self.key_stages * self.key_tile, 64)
        ones *= self.variant.low_bits
        sizes = (self.variant.head_dim, self.variant.value_dim) if self.variant.cache_type else ()
        quantized = sum(_tile_bytes(self.key_tile, x // 2) + 4 * self.key_tile for x in sizes)
        partial_scores = (self.channel_parts - 1) * self.pair_slots * 4 * 64 * self.key_tile
        extras = masks + ones + quantized + partial_scores
        return self.query_stages * queries + self.key_stages * keys + extras


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardTraits(Traits):
    kernel: ClassVar[str] = "backward"

    output_grad_stages: int
    score_grad_stages: int
    clears_on_demand: bool  # the main kernel zeroes dQ's sums, not the one before it
    dropout_stages: int = 3
    # With wide heads, `consumer_registers` are those of the warpgroup that sums dV.
    key_grad_registers: int = 0
    query_grad_registers: int = 0
    held_value_channels: int = 0
    sum_stages: int = 1  # of half a chunk of dQ

    @property
    def registers(self) -> list[int]:
        if not is_wide(self.variant):
            return super().registers
        consumers = self.consumer_registers, self.key_grad_registers, self.query_grad_registers
        return [*consumers, self.producer_registers]

    def _buffer_bytes(self) -> int:
        fragment = 4 * 64 * 64  # of float32
        handed = fragment + self.sum_stages * fragment // 2  # P, and dQ on its way to the sum
        return (
            self._pair_bytes(self.key_tile // self.key_parts)
            + (self.key_parts - 1) * _tile_bytes(64, self.variant.head_dim // 2)  # the peer's keys
            + self.query_stages * _tile_bytes(self.query_tile, self.variant.head_dim)
            + self.query_stages * 4 * self.row_term_floats
            + self.output_grad_stages * _tile_bytes(self.query_tile, self.variant.value_dim)
            + self.score_grad_stages * _tile_bytes(self.key_tile, self.query_tile)
            + (self.channel_parts - 1) * fragment  # its partial scores or dP
            + is_wide(self.variant) * handed
            + self.variant.dropout * self.dropout_stages * self.key_tile * 16
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreGradTraits(Traits):
    kernel: ClassVar[str] = "score_grad"

    query_blocks: int  # of `query_tile` each, in a tile of the result

    def _buffer_bytes(self) -> int:
        mask = self.variant.dropout * self.key_tile * 16
        block = self._pair_bytes(self.query_tile) + 4 * self.row_term_floats + mask
        return self.query_stages * (self._pair_bytes(self.key_tile) + self.query_blocks * block)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TangentTraits(Traits):
    """Its held channels count through the queries and then their tangents."""

    kernel: ClassVar[str] = "tangent"
    keys_are_rows: ClassVar[bool] = False

    key_stages: int

    def _buffer_bytes(self) -> int:
        queries = self.query_stages * _tile_bytes(128, self.variant.head_dim)
        ones = _tile_bytes(16 + self.ones_follow_values * self.key_stages * self.key_tile, 64)
        return 2 * (queries + self.key_stages * self._pair_bytes(self.key_tile)) + ones


AnyTraits = TypeVar("AnyTraits", bound=Traits)


def _first_that_fits(candidates: Iterable[AnyTraits]) -> AnyTraits:
    return next(traits for traits in candidates if traits.shared_bytes <= SHARED_LIMIT)


def _has_spare_registers(variant: Variant) -> bool:
    """A mask_mod needs few, but not beside dropout."""
    return not (variant.has_score_features or (variant.mask_mod and variant.dropout))


def _holds_queries(variant: Variant) -> bool:
    """Segment ids leave the registers for it, and low bits then leave by TMA."""
    if variant.low_bits and not variant.dropout:
        variant = dataclasses.replace(variant, segments=False)
    return _has_spare_registers(variant)


def packed_heads_of(variant: Variant, group: int) -> int:
    """The options that read an array take a warp's rows to be adjacent tokens of one head."""
    if variant.mask_mod or dataclasses.replace(variant, softcap=False).has_score_features:
        return 1
    return max(heads for heads in range(1, 129) if group % heads == 0)


def _padded(length: int, tile: int) -> int:
    return -(-length // tile) * tile


def _least_padded(length: int | None, tiles: tuple[int, ...]) -> int:
    """The first of the tiles, unless another covers the length with a tenth less."""
    if length is None:
        return tiles[0]
    return min(tiles, key=lambda tile: _padded(length, tile) * (1 if tile == tiles[0] else 1.1))


def _section_megabytes(usual: int, length: int | None) -> int:
    """Short heads even out the load in small sections, and fill L2 with more than is counted."""
    return usual // 4 if length is not None and length <= _SHORT_ROW else usual


def _is_plain(variant: Variant) -> bool:
    """Such a kernel takes any tiles. A mask_mod, for one, reads its arrays 32 keys at a time."""
    return not (variant.has_score_features or variant.dropout or variant.tiles or variant.mask_mod)


def _key_tiles(variant: Variant, queries: int | None, keys: int | None) -> tuple[int, ...]:
    """They depend on neither low_bits nor max_logit, which must leave the output's bits alone."""
    if queries is None or keys is None or not _is_plain(variant):
        return 128, 64
    if not is_wide(variant):
        return _least_padded(keys, (128, 112, 96, 80)), 64
    # Past 192 channels, only blocks of 32 keys leave room for the next tile's queries.
    few_keys = 512 if variant.head_dim > 192 else 96
    return (32,) if queries > 64 and keys <= few_keys else (128, 64)


def _is_bound_by_l2(variant: Variant, queries: int | None, keys: int | None) -> bool:
    """For rows that straddle L2's sectors: whether 192 queries gain more than they are padded."""
    if queries is None or keys is None or keys <= 128 or not _is_plain(variant):
        return False
    return variant.head_dim == 80 and _padded(queries, 192) <= 1.15 * _padded(queries, 128)


def _suits_four(variant: Variant, queries: int | None, keys: int | None) -> bool:
    """Whether small heads fill tiles of 256 queries, and would pad those of 192."""
    if queries is None or keys is None or keys <= 128 or not _is_plain(variant):
        return False
    has_room = variant.head_dim <= 64 and not variant.sinks
    fills = _padded(queries, 256) == _padded(queries, 128)
    return has_room and fills and _least_padded(queries, (192, 128)) == 128


def _forward_candidates(
    variant: Variant,
    group: int | None,
    queries: int | None,
    keys: int | None,
    unaligned: bool,
    rectangular: bool,
) -> Iterator[ForwardTraits]:
    variant, parts = by_channels(variant)
    featured, packed_heads = variant.has_score_features, packed_heads_of(variant, group or 1)
    query_tile, consumer, producer, assistant = 128, 232, 40, 56
    wants_taller = unaligned and _is_bound_by_l2(variant, queries, keys)
    wants_four = rectangular and _suits_four(variant, queries, keys)
    # A bias that TMA copies takes few registers, and is bound by L2, which a taller tile spares.
    others = dataclasses.replace(variant, bias=gpu.FloatType.NONE)
    is_light = variant.copyable_bias and not (others.has_score_features or variant.tiles)
    has_room_for_three = variant.head_dim <= 64 and (is_light or not featured)
    wants_three = wants_taller or (has_room_for_three and _least_padded(queries, (192, 128)) == 192)
    if variant.dropout:
        consumer, producer, assistant = (216, 40, 40) if featured else (216, 24, 56)
    elif variant.cache_type:
        consumer, producer, assistant = 216, 40, 40
    elif parts > 1 and not (featured or variant.tiles):
        consumer, producer = 240, 24
    elif _is_plain(variant) and queries is not None and queries * packed_heads <= 64:
        query_tile = 64
    elif wants_four and not variant.max_logit:
        query_tile, consumer, producer = 256, 112, 32
    elif wants_three and not (group or variant.max_logit):
        query_tile, consumer, producer = 192, 160, 32
    # Beside wide heads its stages can halve the key tile, and whether it is copyable depends on S.
    copies_bias = variant.copyable_bias and not (variant.batch_invariant and is_wide(variant))
    copies_bias &= parts == 1
    # The ones take the place of a third tile of queries, which only short rows of keys need.
    has_long_rows = keys is not None and keys >= _LONG_ROW and not is_wide(variant)
    has_long_rows &= _is_plain(dataclasses.replace(variant, softcap=False))
    takes_64_keys = parts > 1 or wants_taller or wants_four
    for key_tile in (64,) if takes_64_keys else _key_tiles(variant, queries, keys):
        fragments = variant.value_dim // 2 + key_tile // 2 + key_tile // 4  # O, S and P
        spare = consumer - fragments - 28
        if spare < 0:
            continue
        spare = max(spare - 16 * variant.max_logit, 0)
        held = min(spare // 8 * 32, variant.head_dim) * _holds_queries(variant)  # 4 to a register
        if variant.cache_type or (variant.low_bits and (group or variant.traced_dropout)):
            held = min(held, 64)  # more would spill
        if parts > 1:  # the peer's scores need some too
            held = min(held, 96 if consumer == 240 else 32)
        stages = [(3, 4, 2), (3, 3, 2), (2, 3, 2), (3, 2, 2), (2, 2, 2), (1, 2, 2)]
        if group and held == variant.head_dim:  # the queries' buffer is then free at once
            stages = [(1, 4, 2), (1, 3, 2), (1, 2, 2)]
        if copies_bias and variant.head_dim <= 64:
            stages.insert(0, (2, 3, 4 if query_tile == 128 else 3))
        for query_stages, key_stages, bias_stages in stages:
            yield ForwardTraits(
                variant=variant,
                query_tile=query_tile,
                key_tile=key_tile,
                query_stages=query_stages,
                key_stages=key_stages,
                bias_stages=bias_stages * copies_bias,
                held_channels=held,
                consumer_registers=consumer,
                producer_registers=producer,
                assistant_registers=assistant,
                # Dropout is bound by arithmetic, not by L2.
                section_megabytes=16 if variant.dropout else _section_megabytes(16, keys),
                ones_follow_values=variant.low_bits and variant.head_dim == 128 and has_long_rows,
                splits_keys=bool(group),
                packed_heads=packed_heads,
                channel_parts=parts,
                pair_slots=1 if parts > 1 and variant.dropout else 2,
            )


def forward(
    variant: Variant,
    group: int | None = None,
    queries: int | None = None,
    keys: int | None = None,
    unaligned: bool = False,
    rectangular: bool = False,
) -> ForwardTraits:
    """With the size of a `group`, the form that splits keys. With lengths, tiles that suit them.

    A head is `unaligned` if its bytes are no multiple of 32. A call is `rectangular` if no
    diagonal bounds its keys, and its rows fill the card several times.
    """
    variant = dataclasses.replace(variant, reproducible=False)
    candidates = _forward_candidates(variant, group, queries, keys, unaligned, rectangular)
    return _first_that_fits(candidates)


def _held_key_channels(variant: Variant) -> int:
    """As many as the assembler finds registers for, in the variants that gain by it."""
    if variant.head_dim <= 64 or not _has_spare_registers(variant):
        return 0
    return 32 if variant.dropout or variant.reproducible else 48


def _wide_backward_candidates(variant: Variant) -> Iterator[BackwardTraits]:
    """A pair shares the keys, unless it must share the channels."""
    variant, channel_parts = by_channels(variant)
    key_parts = 2 // channel_parts
    producer = 40 if variant.dropout or variant.segments else 32
    of_key_grad, of_query_grad = 192 if channel_parts == 1 else 200, 72
    holds = channel_parts == 1 and _has_spare_registers(variant) and not variant.dropout
    stages = (2, 2, 4), (2, 2, 2), (1, 2, 2), (1, 1, 2), (1, 1, 1)
    for output_grad_stages, score_grad_stages, sum_stages in stages:
        yield BackwardTraits(
            variant=variant,
            query_tile=64,
            key_tile=64 * key_parts,
            query_stages=2,
            output_grad_stages=output_grad_stages,
            score_grad_stages=score_grad_stages,
            sum_stages=sum_stages,
            clears_on_demand=False,
            # In the registers that the sums of dV, and of dK, leave.
            held_channels=holds * min(variant.head_dim, 320 - variant.value_dim),
            held_value_channels=holds * min(variant.value_dim, 2 * (256 - variant.head_dim)),
            consumer_registers=512 - of_key_grad - of_query_grad - producer,
            key_grad_registers=of_key_grad,
            query_grad_registers=of_query_grad,
            producer_registers=producer,
            section_megabytes=32,
            channel_parts=channel_parts,
            key_parts=key_parts,
        )


def backward(variant: Variant, queries: int | None = None) -> BackwardTraits:
    if is_wide(variant):
        return _first_that_fits(_wide_backward_candidates(variant))
    has_busy_producers = any(
        (variant.dropout, variant.segments, variant.reproducible, variant.copyable_bias)
    )
    consumer, producer = (232, 40) if has_busy_producers else (240, 24)
    stages = (3, 3, 3), (3, 2, 3), (3, 3, 2), (3, 2, 2), (2, 2, 2)
    return _first_that_fits(
        BackwardTraits(
            variant=variant,
            query_tile=_least_padded(queries, (128, 64)) if variant.head_dim <= 64 else 64,
            key_tile=128,
            query_stages=query_stages,
            output_grad_stages=output_grad_stages,
            score_grad_stages=score_grad_stages,
            clears_on_demand=not (variant.dropout or variant.reproducible),
            held_channels=_held_key_channels(variant),
            bias_stages=2 if variant.copyable_bias else 0,
            consumer_registers=consumer,
            producer_registers=producer,
            section_megabytes=_section_megabytes(16 if variant.copyable_bias else 32, queries),
        )
        for query_stages, output_grad_stages, score_grad_stages in stages
    )


def score_grad(variant: Variant, queries: int | None = None) -> ScoreGradTraits:
    """With the number of `queries`, tiles that suit it."""
    variant = dataclasses.replace(variant, reproducible=False, tiles=False)
    has_room = variant.head_dim <= 64 and variant.bias != gpu.FloatType.FLOAT32
    has_room &= not variant.dropout  # which is bound by the warps that draw it, one for each stage
    is_tall = has_room and queries and _least_padded(queries, (128, 64)) == 128
    return _first_that_fits(
        ScoreGradTraits(
            variant=variant,
            query_tile=64,
            key_tile=128,
            query_stages=stages,
            query_blocks=2 if is_tall else 1,
            consumer_registers=216,
            producer_registers=72,
        )
        for stages in (4, 3, 2, 1)
    )


def tangent(variant: Variant, queries: int | None = None) -> TangentTraits:
    """For head sizes up to 128, with no dropout."""
    variant = dataclasses.replace(variant, reproducible=False, copyable_bias=False)
    is_plain = not (variant.has_score_features or variant.tiles)
    parts = 2 if is_plain and queries and _least_padded(queries, (256, 128)) == 256 else 1
    held = variant.head_dim * (2 if variant.head_dim < 128 else 1)
    return _first_that_fits(
        TangentTraits(
            variant=variant,
            query_tile=128 * parts,
            query_parts=parts,
            key_tile=64,
            query_stages=query_stages,
            key_stages=key_stages,
            held_channels=held * _has_spare_registers(variant),
            ones_follow_values=variant.value_dim == 128,
            section_megabytes=4,  # the handler counts no tangents
        )
        for query_stages, key_stages in ((2, 4), (1, 2))
    )
