"""The portable kernels, decoding among them: their traits, the choice among those, and the plans.

A trait reaches the kernel as a constant, and the kernel asserts that its shared memory has the size
worked out here. Each kernel takes the first traits that fit the target, of a list whose order
docs/internals/portable-kernels.md explains.
"""

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jax_gqa._attention.backends import gpu
from jax_gqa._attention.backends.gpu import Call, Plan, Variant, padded_channels
from jax_gqa._attention.spec import LONGEST_DECODED_QUERY
from jax_gqa._codegen.aux_arrays import Kind
from jax_gqa._core.errors import KernelError, NoKernelError
from jax_gqa._jit import compiler
from jax_gqa._jit.targets import Target

_ALIGNMENT_BYTES = 512  # at most, with members that are switched off
_SUMMARY_TOKENS = 16  # as in the kernels' params.h
_QUERY_TERM_FLOATS = 4
_TABLE_FLOATS = 2048  # in shared memory, for the gradients of a score_mod's small tables
# A wave's rows, and the columns of a step.
_SHAPES = ((32, 64), (32, 32), (16, 64), (16, 32), (16, 16))
_LONGEST_ROW_TILE = 128
_WIDEST_SUMS = 256  # channels whose sums a wave can hold
_FEWEST_SPLIT_KEYS = 2048  # for more queries than a step of decoding has
# With fewer, halving the decoding blocks would leave a row too many parts to add up.
MANY_KV_HEADS = 64


class RowStorage(enum.IntEnum):
    """Where a wave keeps the operands of its own rows."""

    REGISTERS = 0
    SHARED = 1
    GLOBAL = 2  # read again at every step


def _parts(channels: int) -> int:
    return -(-channels // _WIDEST_SUMS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PortableTraits:
    kernel: str
    target: Target
    variant: Variant
    row_tile: int
    column_block: int
    waves: int
    stages: int
    resident_blocks: int = 1  # on each multiprocessor

    @property
    def label(self) -> str:
        halved = " halved" if self.resident_blocks == 3 else ""
        tile = f"{self.query_tile}x{self.key_tile}"
        return f"portable {self.kernel} {self.variant.label} {tile}{halved}"

    def build(self) -> compiler.Binary:
        folder = "decode" if self.kernel == "decode" else "portable"
        source = f"attention/{folder}/{self.kernel}.cu"
        return compiler.build(source, self.constants(), self.target.name, self.variant.generated())

    def attributes(self, prefix: str = "") -> dict[str, Any]:
        variant = self.variant
        sizes = self.for_handler() | {  # the handler holds its buffers to these
            "element_bytes": variant.element_bytes,
            "has_float8_cache": variant.cache_type == gpu.CacheType.FLOAT8_E4M3FN,
            "has_int8_cache": variant.cache_type == gpu.CacheType.INT8,
            "has_token_scales": variant.token_scales,
            "has_latent_cache": variant.latent,
            "has_token_starts": variant.varlen,
            "has_circular_cache": variant.circular,
        }
        return self.build().attributes(prefix) | {prefix + x: np.int32(sizes[x]) for x in sizes}

    @property
    def keys_are_rows(self) -> bool:
        return self.kernel in ("key_grad", "score_grad")

    @property
    def query_tile(self) -> int:
        return self.column_block if self.keys_are_rows else self.row_tile

    @property
    def key_tile(self) -> int:
        return self.row_tile if self.keys_are_rows else self.column_block

    @property
    def value_channels(self) -> int:
        """For each block."""
        return self.variant.value_dim // self.value_parts

    @property
    def value_parts(self) -> int:
        """The kernels of gradients need all of a value, for its product with the output's."""
        return 1 if self.kernel.endswith("_grad") else _parts(self.variant.value_dim)

    @property
    def threads(self) -> int:
        return self.waves * self.target.lanes

    @property
    def shared_bytes(self) -> int:
        return self._buffer_bytes() + _ALIGNMENT_BYTES

    def _buffer_bytes(self) -> int:
        raise NotImplementedError

    def _tile_bytes(self, rows: int, *channels: int) -> int:
        if not (self.target.is_amd or self.variant.float32):  # swizzled, not padded
            return 2 * rows * sum(map(padded_channels, channels))
        return rows * sum(self.variant.element_bytes * count + 16 for count in channels)

    def _column_bytes(self) -> int:
        """Keys with their values and scales, or queries with their output gradients."""
        variant = self.variant
        channels = (variant.head_dim, self.value_channels)[: 1 if variant.latent else 2]
        if not variant.cache_type:
            return self._tile_bytes(self.column_block, *channels)
        pitches = (x + 16 if self.target.is_amd else -(-x // 128) * 128 for x in channels)
        return self.column_block * (sum(pitches) + 8 * variant.token_scales)

    def _named(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def for_handler(self) -> dict[str, int]:
        tiles = self._named("query_tile", "key_tile", "value_parts")
        return tiles | self._named("threads", "shared_bytes", "resident_blocks")

    def constants(self) -> dict[str, int]:
        return {
            **self.variant.constants(),
            "value_dim": self.value_channels,
            "widest_sums": _WIDEST_SUMS,
            **PortableTraits.for_handler(self),
            **self._named("keys_are_rows", "waves", "stages"),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamTraits(PortableTraits):
    """Blocks of columns stream past a tile of rows, of which each wave owns a part."""

    row_storage: RowStorage
    blocks_per_tile: int = 1  # 2 gives the keys' and the values' gradient a block each

    @property
    def row_channels(self) -> tuple[int, ...]:
        """Of each operand that a row has."""
        head, value = self.variant.head_dim, self.variant.value_dim
        return {"forward": (head,), "tangent": (head, head)}.get(self.kernel, (head, value))

    @property
    def fragment_registers(self) -> int:
        """For a lane: the sums, a block's scores and their gradients, and rows that it holds."""
        head, value = (x // _parts(x) for x in (self.variant.head_dim, self.variant.value_dim))
        sums = {
            "forward": value,
            "tangent": value,
            "query_grad": head,
            "key_grad": head + value if self.blocks_per_tile == 1 else max(head, value),
            "score_grad": self.column_block,
            "aux_grad": 0,
        }[self.kernel]
        words = sums + len(self.row_channels) * self.column_block
        if self.row_storage == RowStorage.REGISTERS:
            words += sum(self.row_channels) * self.variant.element_bytes // 4
        return words * self.row_tile // self.threads

    def _buffer_bytes(self) -> int:
        rows = self._tile_bytes(self.row_tile, *self.row_channels)
        kept_bits = self.variant.dropout * 4 * self.key_tile * -(-self.query_tile // 32)
        terms = self.keys_are_rows * 16 * self.column_block
        stage = (1 + (self.kernel == "tangent")) * self._column_bytes() + kept_bits + terms
        return (self.row_storage == RowStorage.SHARED) * rows + self.stages * stage

    def for_handler(self) -> dict[str, int]:
        sections = {"section_megabytes": 32 if self.keys_are_rows else 16}
        return super().for_handler() | self._named("blocks_per_tile") | sections

    def constants(self) -> dict[str, int]:
        return super().constants() | self._named("row_storage", "blocks_per_tile")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuxGradTraits(StreamTraits):
    """It also sums in shared memory; see aux_sums.cuh."""

    @property
    def targets(self) -> dict[int, Kind]:
        """The aux arrays that have a gradient."""
        mod = self.variant.mods["score_mod"]
        return {target: mod.kinds[target] for target in mod.device.targets}

    @property
    def has_bands(self) -> bool:
        return not {Kind.COLUMN, Kind.DIAGONAL}.isdisjoint(self.targets.values())

    @property
    def table_floats(self) -> int:
        return _TABLE_FLOATS * (Kind.TABLE in self.targets.values())

    @property
    def fragment_registers(self) -> int:
        """Each score's code for a table is so long that many would take seconds to compile."""
        per_score = 4 if self.table_floats else len(self.targets) > 1
        scores = self.row_tile * self.column_block // self.threads
        return super().fragment_registers + per_score * scores

    def _buffer_bytes(self) -> int:
        rows = self.target.lanes // 4
        band = rows * (self.column_block + self.row_tile // self.waves - rows)
        floats = self.waves * band if self.has_bands else rows
        return super()._buffer_bytes() + 4 * (floats + self.table_floats)

    def for_handler(self) -> dict[str, int]:
        return super().for_handler() | {"targets": sum(1 << target for target in self.targets)}

    def constants(self) -> dict[str, int]:
        return super().constants() | self._named("has_bands", "table_floats")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeTraits(PortableTraits):
    """All waves share the rows, and each has a pipeline of its own blocks of keys."""

    kernel: str = "decode"
    blocks_per_multiprocessor: int = 1  # as launched

    @property
    def partial_floats(self) -> int:
        """The size of one row's Partial."""
        return self.value_channels + 8

    def _buffer_bytes(self) -> int:
        of_wave = max(self.stages * self._column_bytes(), 4 * self.row_tile * self.partial_floats)
        return self._tile_bytes(self.row_tile, self.variant.head_dim) + self.waves * of_wave

    def for_handler(self) -> dict[str, int]:
        return super().for_handler() | self._named(
            "partial_floats", "waves", "blocks_per_multiprocessor"
        )


def _essentials(variant: Variant, target: Target, *unused: str) -> Variant:
    """Leaves out what makes no difference, so that calls share a binary."""
    names = ["reproducible", "copyable_bias", *unused, *["full_precision"] * target.is_amd]
    return dataclasses.replace(variant, **dict.fromkeys(names, False))  # type: ignore[arg-type]


def _fragment_registers(kernel: str, variant: Variant, target: Target) -> int:
    """Of a lane's 255, what addresses, operands on their way and features leave."""
    if target.is_amd:  # which gathers a transposed operand element by element
        return 112
    # The assembler needs more for drawing the mask on these chips, and spills at 160.
    if target.name.startswith("sm_12") and kernel == "forward" and variant.dropout:
        return 144
    return 144 if variant.has_score_features or variant.float32 or variant.cache_type else 160


def _invariant_key_tile(variant: Variant) -> int:
    """With batch_invariant: the same for both kernels, whatever the options.

    It divides a circular cache's capacity, which is then a multiple of 64.
    """
    return 32 if max(variant.head_dim, variant.value_dim) * variant.element_bytes <= 256 else 16


def _stream_candidates(kernel: str, variant: Variant, target: Target) -> Iterator[StreamTraits]:
    # The sums of dK and dV, and the narrowest block's scores and their gradients.
    least = 16 * (variant.head_dim + variant.value_dim + 32) // target.lanes
    too_many = kernel == "key_grad" and least > _fragment_registers(kernel, variant, target)
    too_many |= kernel == "key_grad" and max(variant.head_dim, variant.value_dim) > _WIDEST_SUMS
    # On AMD a second stage gains nothing, and eight waves would halve each one's registers.
    all_stages, all_waves = ((1,), (4,)) if target.is_amd else ((2, 1), (4, 8))
    for storages in ((RowStorage.REGISTERS, RowStorage.SHARED), (RowStorage.GLOBAL,)):
        for waves_on_chip, stages, (rows, columns), storage, waves in itertools.product(
            (8, 4), all_stages, _SHAPES, storages, all_waves
        ):
            if variant.batch_invariant and columns != _invariant_key_tile(variant):
                continue
            if waves <= waves_on_chip and waves * rows <= _LONGEST_ROW_TILE:
                yield (AuxGradTraits if kernel == "aux_grad" else StreamTraits)(
                    kernel=kernel,
                    target=target,
                    variant=variant,
                    row_tile=waves * rows,
                    column_block=columns,
                    waves=waves,
                    stages=stages,
                    resident_blocks=waves_on_chip // waves,
                    row_storage=storage,
                    blocks_per_tile=2 if too_many else 1,
                )


def streaming(kernel: str, variant: Variant, target: Target) -> StreamTraits:
    """`kernel` is forward, tangent, query_grad, key_grad, score_grad or aux_grad."""
    variant = _essentials(variant, target)
    for traits in _stream_candidates(kernel, variant, target):
        fits = traits.shared_bytes <= target.shared_bytes(traits.resident_blocks)
        if fits and traits.fragment_registers <= _fragment_registers(kernel, variant, target):
            return traits
    raise NoKernelError(
        f"{target.name} has too little shared memory for the {kernel} kernel at these head sizes"
    )


def decode(variant: Variant, target: Target, rows: int, kv_heads: int = 1) -> DecodeTraits:
    """`rows` counts the queries of a KV head's group, and `kv_heads` those of all sequences.

    The traits do not fit if a latent cache's float32 queries and keys are too wide for the target.
    """
    variant = _essentials(variant, target, "cached", "paged", "tiles")
    narrow = variant.value_dim * variant.element_bytes <= 256
    sizes: tuple[tuple[int, int], ...]  # of waves and stages
    sizes = ((8, 1), (4, 1), (2, 1)) if target.is_amd else ((8, 2), (4, 3), (4, 2), (2, 2), (2, 1))
    key_bytes = variant.head_dim * (1 if variant.cache_type else variant.element_bytes)
    key_tile = 32 if key_bytes <= 128 else 16
    if variant.batch_invariant:  # a wave takes all the keys of its rows, in order
        sizes, key_tile = () if target.is_amd else ((1, 3), (1, 2)), _invariant_key_tile(variant)
    candidates = [
        DecodeTraits(
            target=target,
            variant=variant,
            row_tile=32 if rows > 16 and narrow else 16,
            column_block=key_tile,
            waves=waves,
            stages=stages,
        )
        for waves, stages in (*sizes, (1, 1))
    ]
    whole = next((x for x in candidates if x.shared_bytes <= target.shared_bytes()), candidates[-1])
    # With room for a third, no half waits while a collective holds some multiprocessors.
    half = dataclasses.replace(whole, waves=4, blocks_per_multiprocessor=2, resident_blocks=3)
    spills = variant.has_score_features or variant.float32 or rows > 16
    fits = narrow and not spills and half.shared_bytes <= target.shared_bytes(3)
    gains = whole.waves == 8 and kv_heads >= MANY_KV_HEADS and not target.is_amd
    if variant.cache_type:
        # Widening needs the third's registers. Two still fill each other's gaps between KV heads.
        half = dataclasses.replace(half, resident_blocks=2)
        gains &= kv_heads >= 2 * target.most_multiprocessors
    return half if fits and gains else whole


def decoding_plan(call: Call, variant: Variant, target: Target) -> Plan:
    *_, group, queries = call.rows
    rows = group * queries
    kv_heads = math.prod(x for x in call.operands.bounds.shape[:-1] if isinstance(x, int))
    traits = decode(variant, target, group if variant.varlen else rows, kv_heads)
    blocks = target.most_multiprocessors * traits.blocks_per_multiprocessor
    partials = 2 * blocks * min(rows, traits.row_tile) * traits.partial_floats
    scratch = {"partials": partials, "splits": 4 * blocks}
    return Plan("attention_decode", traits.attributes(), scratch=scratch, takes_bound_terms=True)


def with_segment_tables(buffers: gpu.Buffers) -> gpu.Buffers:
    """To these kernels' tables a row is a query, whichever way round the kernel works."""
    tiles = _SUMMARY_TOKENS, _SUMMARY_TOKENS
    return gpu.with_segment_tables(buffers, tiles, keys_are_rows=False)


def streaming_plan(
    call: Call,
    variant: Variant,
    target: Target,
    choose: Callable[[str, Variant, Target], PortableTraits] = streaming,
) -> Plan:
    if call.kind == "aux_grad" and variant.reproducible:
        raise KernelError(
            f"jax_gqa.{call.spec.function} cannot give the gradients of the arrays that score_mod "
            "captures, or of a bias of one column beside it, with reproducible=True, because a GPU "
            "sums them in no fixed order. Use jax.lax.stop_gradient on those arrays, or drop the "
            "option"
        )
    if call.kind == "backward":
        attributes = choose("query_grad", variant, target).attributes()
        attributes |= choose("key_grad", variant, target).attributes("key_grad_")
        workspaces = {"query_terms": _QUERY_TERM_FLOATS * math.prod(call.rows[-2:])}
    else:
        attributes, workspaces = choose(call.kind, variant, target).attributes(), {}
    return Plan(f"portable_{call.kind}", attributes, workspaces, prepare=with_segment_tables)


def _gains_by_splitting_keys(call: Call, variant: Variant, target: Target) -> bool:
    """Whether the keys are many, and the rows too few to give each multiprocessor a tile.

    The decoding kernel skips no keys but those outside the bounds of all queries.
    """
    rows, keys = math.prod(call.rows), call.operands.key.shape[-2]
    if variant.paged:
        keys *= call.operands.named()["page_table"].shape[-1]
    are_few = isinstance(rows, int) and rows <= 64 * target.most_multiprocessors
    are_many = keys >= max(_FEWEST_SPLIT_KEYS, 8 * call.rows[-1])
    return are_few and are_many and not (variant.batch_invariant or variant.tiles)


def after_decoding(longer: Plan, call: Call, variant: Variant, target: Target) -> Plan:
    """For packed tokens: the decoding kernel takes the sequences that bring few."""
    short = decoding_plan(call, variant, target)
    return dataclasses.replace(short, most_queries=LONGEST_DECODED_QUERY, longer=longer)


def decodes(call: Call, variant: Variant, target: Target) -> bool:
    """Whether the decoding kernel takes the call, or with packed tokens a part of it."""
    fits = decode(variant, target, 1).shared_bytes <= target.shared_bytes()
    may_decode = not (variant.dropout or variant.segments or variant.max_logit)
    if call.kind != "forward" or not (may_decode and fits):
        return False
    is_short = call.rows[-1] <= LONGEST_DECODED_QUERY
    return is_short or variant.varlen or _gains_by_splitting_keys(call, variant, target)


def plan(call: Call, variant: Variant, target: Target) -> Plan:
    if call.spec.precise_output:  # the other passes fall back with no warning of their own
        for kernel in ("key_grad", *["aux_grad"] * bool(variant.score_mod)):
            streaming(kernel, dataclasses.replace(variant, batch_invariant=False), target)
    if not decodes(call, variant, target):
        return streaming_plan(call, variant, target)
    if variant.varlen and call.rows[-1] > LONGEST_DECODED_QUERY:
        return after_decoding(streaming_plan(call, variant, target), call, variant, target)
    return decoding_plan(call, variant, target)
