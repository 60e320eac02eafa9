"""The kernels for keys that all fit one tile: which calls they serve, and with which traits.

docs/internals/short-kernels.md explains the choices.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jax_gqa._attention.backends import portable
from jax_gqa._attention.backends.gpu import Call, Plan, Variant
from jax_gqa._attention.spec import LONGEST_DECODED_QUERY, MAX_LENGTH, CacheInputs, Inputs
from jax_gqa._jit import compiler
from jax_gqa._jit.targets import Target

_MOST_KEYS = 128
_MOST_CHANNELS = 256
_MOST_ROW_WAVES, _MOST_WAVES = 8, 12  # in a block; only the backward kernel has more than rows need
_MOST_CHANNEL_PARTS = 6
_LONG_TILE = 128  # the other kernels' rows
_MANY_TILES = 144  # of those, one for each multiprocessor
_MOST_SUMMED_ROUNDS = 2  # of blocks that write partial results; it bounds their workspace


def _rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShortTraits:
    kernel: str
    target: Target
    variant: Variant
    query_tile: int
    key_tile: int
    one_tile: bool  # each step has keys of its own
    holds_bias: bool  # in registers, since all of a block's steps have the same
    stages: int
    key_parts: int = 1  # each wave of the backward kernel sums one of these, by one of the next
    channel_parts: int = 1

    @property
    def waves(self) -> int:
        is_backward = self.kernel == "backward"
        return self.key_parts * self.channel_parts if is_backward else self.query_tile // 16

    @property
    def loops(self) -> bool:
        """Else a block takes one step, having nothing to carry over to another."""
        return self.stages > 1 or self.holds_bias or not self.one_tile

    @property
    def registers(self) -> int:
        """An estimate, for a lane."""
        variant, keys = self.variant, self.key_tile
        derivatives = keys * bool(variant.softcap or variant.score_mod)
        columns = keys * (1 + self.holds_bias)
        if self.kernel == "score_grad":
            columns += keys + derivatives + 16
        elif self.kernel == "backward":
            columns += keys + derivatives
            sums = (variant.head_dim + variant.value_dim) * keys // 16 // self.waves
            columns = max(columns, sums // 2) if self.one_tile else columns + sums
        reads = variant.mask, variant.segments, variant.dropout, variant.mods
        reads_arrays = any(reads) or bool(variant.bias and not self.holds_bias)
        of_wide_heads = (24 if self.kernel == "forward" else 8) * (variant.head_dim > 96)
        others = 56 + of_wide_heads + 24 * reads_arrays
        others += 24 * variant.float32 + 32 * variant.full_precision
        return 16 * columns // self.target.lanes + others

    def _tile_bytes(self, rows: int, *channels: int) -> int:
        swizzles = not (self.target.is_amd or self.variant.float32)
        size = self.variant.element_bytes
        return rows * sum(size * x + (0 if swizzles and x % 64 == 0 else 16) for x in channels)

    @property
    def shared_bytes(self) -> int:
        channels = self.variant.head_dim, self.variant.value_dim
        rows = self._tile_bytes(self.query_tile, *channels[: 1 + (self.kernel != "forward")])
        rows += 16 * self.query_tile * (self.kernel == "score_grad")
        keys = self._tile_bytes(self.key_tile, *channels)
        weights = 2 * self._tile_bytes(self.query_tile, self.key_tile) * (self.kernel == "backward")
        kept = 4 * self.key_tile * -(-self.query_tile // 32) if self.variant.dropout else 16
        keys *= self.stages if self.one_tile else 1
        return self.stages * rows + keys + _rounded(self.stages * kept, 128) + weights

    @property
    def resident_blocks(self) -> int:
        """On each multiprocessor, by its four register files and its shared memory. It may be 0."""
        waves = 4 * min(512 // _rounded(self.registers, 8), 8) * (self.registers <= 256)
        most_blocks = 32 if self.target.shared_kib > 99 else 16
        counts = range(min(waves // self.waves, most_blocks), 0, -1)
        return next((n for n in counts if self.shared_bytes <= self.target.shared_bytes(n)), 0)

    def for_handler(self) -> dict[str, int]:
        names = "query_tile", "key_tile", "one_tile", "loops", "shared_bytes", "resident_blocks"
        sizes = "head_dim", "value_dim", "element_bytes"
        return (
            {name: getattr(self, name) for name in names}
            | {name: getattr(self.variant, name) for name in sizes}
            | {"threads": self.waves * self.target.lanes}
        )

    def build(self) -> compiler.Binary:
        names = "holds_bias", "stages", "key_parts", "channel_parts"
        constants = self.variant.constants() | self.for_handler() | {"keys_are_rows": False}
        constants |= {name: getattr(self, name) for name in names}
        source = f"attention/short/{self.kernel}.cu"
        return compiler.build(source, constants, self.target.name, self.variant.generated())


def _packed_rows(call: Call) -> int:
    *_, group, queries = call.rows
    return queries if call.kind == "score_grad" else group * queries


def _candidates(call: Call, variant: Variant, target: Target, packed: int) -> Iterator[ShortTraits]:
    unused = "reproducible", "copyable_bias", "tiles", *["full_precision"] * target.is_amd
    variant = dataclasses.replace(variant, **dict.fromkeys(unused, False))  # type: ignore[arg-type]
    inputs, kernel, squares = call.operands, call.kind, -(-packed // 16)
    key_tile = _rounded(inputs.key.shape[-2], 16)
    is_shared = inputs.bias is not None and math.prod(inputs.bias.shape[:-4]) == 1
    shares = [(1, 1)]
    if kernel == "backward":
        divisors = [n for n in range(1, key_tile) if key_tile // 16 % n == 0]
        pairs = itertools.product(divisors, range(1, _MOST_CHANNEL_PARTS + 1))
        shares = [x for x in pairs if math.prod(x) <= _MOST_WAVES]
    for key_parts, parts in shares:
        head, value = (_rounded(x.shape[-1], 16 * parts) for x in (inputs.key, inputs.value))
        sized = dataclasses.replace(variant, head_dim=head, value_dim=value)
        most = key_parts * parts if kernel == "backward" else _MOST_ROW_WAVES
        for rows in range(min(most, squares), 0, -1):
            if variant.dropout and rows % 2 and 1 < rows < squares:  # it draws 32 queries at once
                continue
            one_tile = rows == squares or kernel == "score_grad"
            for stages in (1,) if target.is_amd else (2, 1):
                yield ShortTraits(
                    kernel=kernel,
                    target=target,
                    variant=sized,
                    query_tile=16 * rows,
                    key_tile=key_tile,
                    one_tile=one_tile,
                    holds_bias=kernel == "score_grad" or (one_tile and is_shared),
                    stages=stages,
                    key_parts=key_parts,
                    channel_parts=parts,
                )


def _merit(call: Call, traits: ShortTraits) -> float:
    """Roughly in proportion to speed."""
    rows, blocks = _packed_rows(call), traits.resident_blocks
    filled = _rounded(rows, 16) / _rounded(rows, traits.query_tile)
    filled *= _rounded(call.operands.key.shape[-1], 16) / traits.variant.head_dim
    busy = blocks * traits.query_tile // 16  # waves that have rows
    # While a block waits for its copies or at a barrier, the others work.
    is_hidden = traits.stages == 2 or (not traits.loops and blocks >= 3)
    merit = filled**0.7 * (1 - (0.2 if is_hidden else 0.35) / blocks**0.5)
    merit *= 1 + 0.05 * traits.one_tile + 0.02 * (not traits.loops) + traits.holds_bias
    if call.kind == "backward":
        down = traits.key_tile // 16 // traits.key_parts
        across = traits.variant.head_dim // 16 // traits.channel_parts
        loads = 1 / down + (1 + 0.5 * (across % 2)) / across  # an odd square is stored slowly
        return merit * min(busy, 8) ** 0.55 * min(busy, 16) ** 0.05 * (1 - 0.03 * loads)
    if call.kind == "score_grad":  # each tile reads the keys again
        merit *= traits.query_tile / (traits.query_tile + traits.key_tile)
    return merit * min(busy, 12) ** 0.4 * min(busy, 16) ** 0.05 * (1 - 0.15 / traits.waves)


def traits_of(call: Call, variant: Variant, target: Target) -> ShortTraits | None:
    """None if no tiles fit the target."""
    candidates = _candidates(call, variant, target, _packed_rows(call))
    fitting = (x for x in candidates if x.resident_blocks)
    return max(fitting, key=lambda x: _merit(call, x), default=None)


def _most_parts(call: Call, traits: ShortTraits) -> int:
    """Into which the handler may cut the steps of each place; see Split in params.h."""
    places, tiles = math.prod(call.rows[:-2]), -(-_packed_rows(call) // traits.query_tile)
    if call.kind == "score_grad":
        slices = math.prod(call.results.named()["score_grad"].shape[:-2])
        places, steps = slices * tiles, math.prod(call.rows[:-1]) // slices
    elif call.kind == "backward" and not traits.one_tile:
        steps = tiles
    else:
        return MAX_LENGTH  # nothing is summed, so any number will do
    if not isinstance(places, int):  # vmap has added a symbolic axis, so no bound would hold
        return 1
    slots = traits.resident_blocks * traits.target.most_multiprocessors
    most = max(_MOST_SUMMED_ROUNDS * slots // places, 1)
    return min(most, steps) if isinstance(steps, int) else most


def is_large_batch(inputs: Inputs) -> bool:
    """Of few keys. A smaller one takes microseconds either way, and needs no more kernels."""
    if isinstance(inputs, CacheInputs):
        return False
    *heads, queries, _ = inputs.query.shape
    if inputs.stream is not None and heads[-1] > 1:  # dropout is drawn for one head at a time
        return False
    tiles = math.prod(heads) * -(-queries // _LONG_TILE)
    return isinstance(tiles, int) and tiles >= _MANY_TILES and inputs.key.shape[-2] <= _MOST_KEYS


def traced_rows(inputs: Inputs) -> int:
    """For `Spec.short_rows`: the passes of a large batch count as such however each is sharded."""
    return math.prod(inputs.query.shape[-3:-1]) if is_large_batch(inputs) else 0


def _is_short(call: Call) -> bool:
    inputs = call.operands
    is_large = call.spec.short_rows > 0 or is_large_batch(inputs)  # never of a cache
    return is_large and max(inputs.key.shape[-1], inputs.value.shape[-1]) <= _MOST_CHANNELS


def _serves(call: Call, variant: Variant, has_wgmma: bool) -> bool:
    queries, keys = call.rows[-1], call.operands.key.shape[-2]
    if call.kind == "forward":
        decodes = queries <= LONGEST_DECODED_QUERY and keys > 4 * queries
        fills_tiles = keys > 64 and 4 * queries > 3 * _rounded(queries, _LONG_TILE)
        return not (decodes or variant.batch_invariant or (has_wgmma and fills_tiles))
    if call.kind == "backward":
        return call.spec.whole_softmax and not variant.traced_scale
    return call.kind == "score_grad" and -2 not in call.spec.summed_axes


def needs_no_low_bits(call: Call, variant: Variant, target: Target) -> bool:
    """Whether a forward call has low bits for a backward one that will not read them."""
    may_go_without = call.spec.short_rows and not call.spec.forward_mode
    if not (variant.low_bits and may_go_without and _is_short(call)):
        return False
    backward = dataclasses.replace(call, kind="backward")
    # It may be sharded otherwise than this pass. What fits both extremes fits all between.
    return _serves(backward, variant, False) and all(
        any(x.resident_blocks for x in _candidates(backward, variant, target, rows))
        for rows in (1, call.spec.short_rows)
    )


def plan(call: Call, variant: Variant, target: Target, has_wgmma: bool) -> Plan | None:
    """None for a call that other kernels serve."""
    serves = _is_short(call) and _serves(call, variant, has_wgmma)
    if not serves or (traits := traits_of(call, variant, target)) is None:
        return None
    parts, workspaces, scratch = _most_parts(call, traits), {}, {}
    if parts > 1 and call.kind == "score_grad":
        scratch["partials"] = parts * call.results.named()["score_grad"].size
    if parts > 1 and call.kind == "backward" and not traits.one_tile:
        channels = traits.variant.head_dim + traits.variant.value_dim
        workspaces["partials"] = parts * call.operands.key.shape[-2] * channels
    sizes = traits.for_handler() | {"most_parts": parts}
    attributes = traits.build().attributes() | {name: np.int32(x) for name, x in sizes.items()}
    omitted = ("tiles", "output", "low_bits") if call.kind == "backward" else ("tiles",)
    prepare = portable.with_segment_tables
    return Plan(f"short_{call.kind}", attributes, workspaces, scratch, prepare, omitted=omitted)
