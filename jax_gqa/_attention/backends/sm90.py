"""Hopper's kernels: their traits, the choice among those, and the plan of a call.

A trait reaches the kernel as a constant (`key_tile` as `kKeyTile`), and the kernel asserts that its
shared memory has the size worked out here. Each pass takes the first traits that fit, of a list
whose order docs/internals/hopper-kernels.md explains.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_gqa._attention.backends import gpu, tiles
from jax_gqa._attention.backends.gpu import Buffers, Call, Plan, Variant, padded_channels
from jax_gqa._attention.spec import LONGEST_DECODED_QUERY
from jax_gqa._codegen.aux_arrays import Kind
from jax_gqa._core.errors import NoKernelError
from jax_gqa._core.ffi import Buffer
from jax_gqa._jit import compiler, devices, targets

WARPGROUP = 128  # threads
SHARED_LIMIT = 227 * 1024  # bytes for one block
_CONTROL_BYTES = 1024  # at most, for barriers and descriptions of work
_ADDERS_PER_TILE = 8
_MULTIPROCESSORS = targets.named(devices.HOPPER).most_multiprocessors
_PLENTY_OF_TILES = 2 * _MULTIPROCESSORS
_MOST_WAVES, _PARTIAL_EXTRAS = 4, 8  # as in the kernel
_LONG_KEYS = 1024  # fewer do not repay the two more launches that split them
_MANY_TILES = 32  # of a head's rows, or blocks of its columns
_MOST_ORDERED = 2**15  # tiles of rows, since sorting them takes quadratic time
_MOST_SLOTS = 64
_SHORT_ROW, _LONG_ROW = 1024, 4096  # tokens
_LARGE_BIAS_BYTES = 16 << 20  # more does not stay in L2 beside the tokens
_NARROW_SIZES = (32, 64, 80, 96, 128)
_MANY_ROWS = 128 * _PLENTY_OF_TILES  # fewer do not repay compiling a kernel for their lengths


def _tile_bytes(rows: int, channels: int) -> int:
    return 2 * rows * padded_channels(channels)


def _is_wide(variant: Variant) -> bool:
    return max(variant.head_dim, variant.value_dim) > 128


def _by_channels(variant: Variant) -> tuple[Variant, int]:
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
        return f"Hopper {self.kernel} {self.variant.label}"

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
        if not _is_wide(self.variant):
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
            + _is_wide(self.variant) * handed
            + self.variant.dropout * self.dropout_stages * self.key_tile * 16
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreGradTraits(Traits):
    kernel: ClassVar[str] = "score_grad"

    def _buffer_bytes(self) -> int:
        return self.query_stages * (
            self._pair_bytes(self.key_tile)
            + self._pair_bytes(self.query_tile)
            + 4 * self.row_term_floats
            + self.variant.dropout * self.key_tile * 16
        )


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


def _packed_heads(variant: Variant, group: int) -> int:
    """The options that read an array take a warp's rows to be adjacent tokens of one head."""
    if variant.mask_mod or dataclasses.replace(variant, softcap=False).has_score_features:
        return 1
    return max(heads for heads in range(1, 129) if group % heads == 0)


def _least_padded(length: int | None, tiles: tuple[int, ...]) -> int:
    """The first of the tiles, unless another covers the length with a tenth less."""
    if length is None:
        return tiles[0]
    return min(tiles, key=lambda tile: -(-length // tile) * tile * (1 if tile == tiles[0] else 1.1))


def _section_megabytes(usual: int, length: int | None) -> int:
    """Short heads even out the load in small sections, and fill L2 with more than is counted."""
    return usual // 4 if length is not None and length <= _SHORT_ROW else usual


def _forward_candidates(
    variant: Variant, group: int | None, queries: int | None, keys: int | None
) -> Iterator[ForwardTraits]:
    variant, parts = _by_channels(variant)
    featured = variant.has_score_features
    query_tile, consumer, producer, assistant = 128, 232, 40, 56
    # A bias that TMA copies takes few registers, and is bound by L2, which a taller tile spares.
    others = dataclasses.replace(variant, bias=gpu.FloatType.NONE)
    is_light = variant.copyable_bias and not (others.has_score_features or variant.tiles)
    has_room_for_three = variant.head_dim <= 64 and (is_light or not featured)
    has_room_for_three &= not (group or variant.max_logit)
    if variant.dropout:
        consumer, producer, assistant = (216, 40, 40) if featured else (216, 24, 56)
    elif variant.cache_type:
        consumer, producer, assistant = 216, 40, 40
    elif parts > 1 and not (featured or variant.tiles):
        consumer, producer = 240, 24
    elif has_room_for_three and _least_padded(queries, (192, 128)) == 192:
        query_tile, consumer, producer = 192, 160, 32
    # Beside wide heads its stages can halve the key tile, and whether it is copyable depends on S.
    copies_bias = variant.copyable_bias and not (variant.batch_invariant and _is_wide(variant))
    copies_bias &= parts == 1
    takes_any_tile = not (featured or variant.dropout or variant.tiles)
    longest = _least_padded(keys if takes_any_tile else None, (128, 112, 96, 80))
    # The ones take the place of a third tile of queries, which only short rows of keys need.
    has_long_rows = takes_any_tile and keys is not None and keys >= _LONG_ROW
    for key_tile in (longest, 64) if parts == 1 else (64,):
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
                section_megabytes=_section_megabytes(16, keys),
                ones_follow_values=variant.low_bits and variant.head_dim == 128 and has_long_rows,
                splits_keys=bool(group),
                packed_heads=_packed_heads(variant, group or 1),
                channel_parts=parts,
                pair_slots=1 if parts > 1 and variant.dropout else 2,
            )


def forward(
    variant: Variant, group: int | None = None, queries: int | None = None, keys: int | None = None
) -> ForwardTraits:
    """With the size of a `group`, the form that splits keys. With lengths, tiles that suit them."""
    variant = dataclasses.replace(variant, reproducible=False)
    return _first_that_fits(_forward_candidates(variant, group, queries, keys))


def _held_key_channels(variant: Variant) -> int:
    """As many as the assembler finds registers for, in the variants that gain by it."""
    if variant.head_dim <= 64 or not _has_spare_registers(variant):
        return 0
    return 32 if variant.dropout or variant.reproducible else 48


def _wide_backward_candidates(variant: Variant) -> Iterator[BackwardTraits]:
    """A pair shares the keys, unless it must share the channels."""
    variant, channel_parts = _by_channels(variant)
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
    if _is_wide(variant):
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
            section_megabytes=_section_megabytes(32, queries),
        )
        for query_stages, output_grad_stages, score_grad_stages in stages
    )


def score_grad(variant: Variant) -> ScoreGradTraits:
    variant = dataclasses.replace(variant, reproducible=False, tiles=False)
    return _first_that_fits(
        ScoreGradTraits(
            variant=variant,
            query_tile=64,
            key_tile=128,
            query_stages=stages,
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


def _keys(call: Call) -> int:
    """Of a cache, as many as a kernel can address for one sequence."""
    table = call.operands.named().get("page_table")
    pages = 1 + call.spec.circular if table is None else table.shape[-1]
    return pages * call.operands.key.shape[-2]


def _splits_keys(call: Call, variant: Variant) -> bool:
    """For packed tokens, and where tiles of one head would be too few or mostly empty."""
    if variant.varlen:
        return True
    *leading, group, queries = call.rows
    if call.kind != "forward" or variant.dropout or variant.max_logit or _keys(call) < _LONG_KEYS:
        return False
    heads = _packed_heads(variant, group)
    tile = forward(variant, None, queries).query_tile
    own, packed = group * -(-queries // tile), group // heads * -(-queries // (128 // heads))
    kv_heads = math.prod(size for size in leading if isinstance(size, int))
    kv_heads = max(kv_heads // jax.device_count(), 1)
    # Three consumers are so much faster that one tile for each multiprocessor is enough.
    are_few = kv_heads * (packed if tile == 128 else 2 * own) < _PLENTY_OF_TILES
    may_split = are_few and _keys(call) >= 4 * queries and not variant.batch_invariant
    return may_split or 4 * packed * 128 <= 3 * own * tile


def _may_lack_work(call: Call, traits: Traits) -> bool:
    """Whether a device may get few tiles of keys. Only the handler sees a device's own shapes."""
    *leading, keys, _ = call.operands.key.shape
    heads = math.prod(size for size in leading if isinstance(size, int))
    plenty = _PLENTY_OF_TILES // traits.cluster_ctas
    return max(heads // jax.device_count(), 1) * keys < plenty * traits.key_tile


def _skips_by_head(call: Call, traits: Traits) -> bool:
    """Whether a group's heads may visit different blocks, which takes an item of work for each.

    In the backward pass such items add to dK and dV in no fixed order, and short ones do not pay.
    """
    if call.kind != "backward":
        return True
    states, is_long = call.operands.tiles, call.rows[-1] >= _MANY_TILES * traits.query_tile
    differ = states is not None and states.shape[-3] > 1
    return differ and is_long and not traits.variant.reproducible


def _workspaces(call: Call, traits: Traits) -> dict[str, int]:
    """32-bit words for each KV head."""
    if traits.splits_keys:
        return {"claimed": 1, "sequence_splits": 8}
    if call.kind != "backward":
        return {"claimed": 2 if call.kind == "forward" else 1}
    group, queries = call.rows[-2:]
    count = group * -(-queries // traits.query_tile)
    sizes = traits.variant.head_dim, traits.variant.value_dim
    channels, value_channels = (traits.channel_parts * padded_channels(x) for x in sizes)
    words = {
        "claimed": 1,
        "query_grad_sums": count * traits.query_tile * channels,
        "row_terms": count * traits.row_term_floats,
        "sum_states": count,
        "last_adders": count * _ADDERS_PER_TILE,
    }
    may_split = _may_lack_work(call, traits) or _skips_by_head(call, traits)
    if group > 1 and not traits.variant.reproducible and may_split:
        # Lets the handler split a group among blocks, which then add in no fixed order.
        keys = -(-call.operands.key.shape[-2] // traits.key_tile) * traits.key_tile
        words["key_grad_sums"] = keys * (channels + value_channels)
    return words


def _scratch(call: Call, traits: Traits) -> dict[str, int]:
    """Floats for each device."""
    if not traits.splits_keys or traits.variant.batch_invariant:
        return {}
    rows = min(traits.query_tile // traits.packed_heads, call.rows[-1]) * traits.packed_heads
    floats = traits.variant.value_dim + _PARTIAL_EXTRAS
    return {"partials": _MOST_WAVES * _MULTIPROCESSORS * rows * floats}


def _mask_bits(mask: jax.Array, traits: Traits) -> jax.Array:
    """uint32 [..., rows, blocks * 4]: a word for each lane of the quad that holds a row.

    Bit 2 * group + odd of lane l is column 8 * group + 2 * l + odd of the block. Spare bits are 1.
    """
    groups = traits.column_block // 8
    blocks = gpu.in_tiles(mask.mT if traits.keys_are_rows else mask, traits.column_block)
    hidden = ~blocks.reshape(*blocks.shape[:-1], groups, 4, 2)
    powers = np.uint32(1) << np.arange(2 * groups, dtype=np.uint32)
    bits = jax.lax.expand_dims(powers.reshape(groups, 1, 2), range(hidden.ndim - 3))
    words = ~jnp.where(hidden, bits, np.uint32(0)).sum(axis=(-3, -1), dtype=np.uint32)
    return words.reshape(*words.shape[:-2], 4 * words.shape[-2])


def _edge_slots(call: Call, traits: Traits, by_head: bool) -> int:
    """For how many blocks of a tile of rows a mask_mod is evaluated once, for all that share it.

    Their bits take at most as much memory as a quarter of 128 channels for each query.
    """
    states = call.operands.tiles
    if states is None or not traits.variant.mask_mod or (states.shape[-3] > 1 and not by_head):
        return 0
    if traits.variant.varlen:  # each sequence has states for all the tokens
        return 0
    sizes = zip(call.rows[:-1], states.shape, strict=False)
    sharers = math.prod(n for n, own in sizes if isinstance(n, int) and own == 1)
    blocks = -(
        -states.shape[-2 if traits.keys_are_rows else -1] * tiles.TILE // traits.column_block
    )
    return min(blocks, 4 * sharers, _MOST_SLOTS) if sharers > 1 else 0


def _blocks(call: Call, traits: Traits, buffers: Buffers, by_head: bool, slots: int) -> Buffers:
    """What takes the place of the buffer `tiles`."""
    states, mod = buffers.pop("tiles").array, traits.variant.mask_mod
    if not by_head:
        states = jnp.bitwise_or.reduce(states, axis=-3, keepdims=True)
    aux = [buffers[f"mask_aux{i}"].array for i in range(len(mod.kinds) if mod else 0)]
    rows = states.shape[-1 if traits.keys_are_rows else -2] * tiles.TILE // traits.row_tile
    orders = _MANY_TILES <= rows <= _MOST_ORDERED
    orders &= not (traits.variant.reproducible or traits.splits_keys)
    sizes = {x: getattr(traits, x) for x in ("query_tile", "key_tile", "keys_are_rows")}
    return tiles.for_hopper(states, mod, aux, (call.rows[-1], _keys(call)), sizes, slots, orders)


def _with_all_batch_axes_or_none(buffer: Buffer, batch: tuple[int, ...]) -> Buffer:
    """As SliceStrides needs it."""
    own, rest = buffer.array.shape[: len(batch)], buffer.array.shape[len(batch) :]
    if all(size == 1 for size in own):
        return buffer
    return dataclasses.replace(buffer, array=jnp.broadcast_to(buffer.array, (*batch, *rest)))


def _padded_aux(buffers: Buffers, traits: Traits, queries: int) -> Buffers:
    """With a margin at each end, those aux arrays that a ragged tile would read past."""
    of_columns, found = Kind.ROW if traits.keys_are_rows else Kind.COLUMN, {}
    margin = max(traits.query_tile, traits.key_tile)
    for function, mod in traits.variant.mods.items():
        for i, kind in enumerate(mod.kinds):
            name = f"{function.removesuffix('mod')}aux{i}"
            array = buffers[name].array
            ragged = kind == of_columns and array.shape[-1] % traits.column_block
            if kind == Kind.DIAGONAL:
                keys = array.shape[-1] - queries + 1
                ragged = queries % traits.query_tile or keys % traits.key_tile
            if ragged:
                wider = jnp.pad(array, [*[(0, 0)] * (array.ndim - 1), (margin, margin)])
                found[f"padded_{name}"] = Buffer(wider, ("G", "padded_entry"))
    return found


def _suits_pairs(call: Call, variant: Variant) -> bool:
    """For heads whose channels two CTAs share. Those read no cache, and do not split keys."""
    if variant.cached or variant.varlen or variant.batch_invariant:
        return False
    if call.kind == "forward":
        return call.rows[-1] >= 128 or not _splits_keys(call, variant)
    return call.kind == "backward"


def serves(call: Call, variant: Variant) -> bool:
    """Whether these kernels take the call, and are the best for it."""
    is_too_wide = variant.head_dim > gpu.HEAD_SIZES[-1]
    if variant.float32 or variant.latent or is_too_wide:
        return False
    if call.kind == "tangent":
        return not (_is_wide(variant) or variant.dropout)
    if _by_channels(variant)[1] > 1 and not _suits_pairs(call, variant):
        return False
    sizes = call.operands.key.shape[-1], call.operands.value.shape[-1]
    if variant.cache_type and (variant.batch_invariant or math.gcd(*sizes) % 16):
        return False  # the portable kernels agree with themselves, and decode 8 bits faster
    page_size = call.operands.key.shape[-2]
    if variant.batch_invariant:  # it must get the same kernel, and the same blocks, in every call
        multiple = forward(variant).key_tile if variant.circular else 8 if variant.paged else 1
        if page_size % multiple:
            size = "a circular cache's capacity" if variant.circular else "the page size"
            raise NoKernelError(
                f"batch_invariant needs {size} to be a multiple of {multiple}, not {page_size}"
            )
        return True
    if (
        variant.paged or variant.circular
    ) and page_size % 8:  # TMA would copy a row or two at a time
        return False
    group, queries = call.rows[-2:]
    is_short = call.kind == "forward" and queries <= LONGEST_DECODED_QUERY
    if is_short and variant.cache_type:
        return False
    if is_short and not (
        variant.dropout or variant.segments or variant.varlen or variant.max_logit
    ):
        return _packed_heads(variant, group) * queries >= 64 and _splits_keys(call, variant)
    # Only the portable kernels sum the scores' gradient beside a user's function.
    return not (variant.mods and call.kind in ("score_grad", "aux_grad"))


def _traits(call: Call, variant: Variant) -> Traits:
    if _by_channels(variant)[1] == 1 and _splits_keys(call, variant):
        return forward(variant, call.rows[-2])
    if variant.cached or variant.batch_invariant:
        return forward(variant)
    queries = keys = None
    if (size := max(call.operands.key.shape[-1], call.operands.value.shape[-1])) <= 128:
        size = next(x for x in _NARROW_SIZES if x >= size)
        variant = dataclasses.replace(variant, head_dim=size, value_dim=size)
        heads = math.prod(x for x in call.rows[:-1] if isinstance(x, int))
        if heads * max(call.rows[-1], _keys(call)) >= _MANY_ROWS:
            queries, keys = call.rows[-1], _keys(call)
    if call.kind == "forward":
        return forward(variant, None, queries, keys)
    if call.kind == "backward":
        return backward(variant, queries)
    return tangent(variant, queries) if call.kind == "tangent" else score_grad(variant)


def plan(call: Call, variant: Variant) -> Plan:
    return plan_for(call, _traits(call, variant))


def plan_for(call: Call, traits: Traits) -> Plan:
    variant, bias = traits.variant, call.operands.bias
    if bias is not None and traits.bias_stages and all(x == 1 for x in bias.shape[:-4]):
        is_large = bias.size * bias.dtype.itemsize > _LARGE_BIAS_BYTES
        traits = dataclasses.replace(traits, batch_is_minor=is_large and not traits.splits_keys)
    by_head = _skips_by_head(call, traits)
    slots = _edge_slots(call, traits, by_head)

    def prepare(buffers: Buffers) -> Buffers:
        if "mask" in buffers:
            bits = _mask_bits(buffers.pop("mask").array, traits)
            buffers["mask_bits"] = Buffer(bits, ("G", "mask_row", "mask_word"))
        for name in buffers:
            if name == "tiles" or "_aux" in name:
                batch = buffers["bounds"].array.shape[:-2]
                buffers[name] = _with_all_batch_axes_or_none(buffers[name], batch)
        buffers |= _padded_aux(buffers, traits, call.rows[-1])
        if traits.variant.tiles:
            buffers |= _blocks(call, traits, buffers, by_head, slots)
        sizes = traits.row_tile, traits.column_block
        return gpu.with_segment_tables(buffers, sizes, traits.keys_are_rows)

    names = ["threads", "shared_bytes", "query_tile", "key_tile", "bias_stages", "packed_heads"]
    names += "section_megabytes", "key_parts", "query_parts", "cluster_ctas"
    sizes = {name: getattr(traits, name) for name in names}
    sizes |= {"most_ctas": _MULTIPROCESSORS} if traits.splits_keys else {}
    for name in "head_dim", "value_dim":
        sizes[f"tile_{name}"] = traits.channel_parts * getattr(traits.variant, name)
    sizes |= {"cache_type": variant.cache_type, "token_scales": variant.token_scales}
    sizes |= {"edge_slots": slots} if traits.variant.tiles else {}
    attributes = traits.build().attributes() | {x: np.int32(sizes[x]) for x in sizes}
    memory = _workspaces(call, traits), _scratch(call, traits)
    return Plan(f"attention_{call.kind}", attributes, *memory, prepare=prepare)
