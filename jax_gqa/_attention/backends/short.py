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
from jax_gqa._attention.spec import LONGEST_DECODED_QUERY, CacheInputs
from jax_gqa._jit import compiler
from jax_gqa._jit.targets import Target

MOST_KEYS = 128
_MOST_CHANNELS = 256
_MOST_WAVES = 8  # in a block
_REGISTERS = 256
_LONG_TILE = 128  # the other kernels' rows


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
    holds_bias: bool
    stages: int
    grad_keys: int  # of which a wave holds the weights' gradient at once
    key_parts: int = 1  # each wave of the backward kernel sums one of these, by one of the next
    channel_parts: int = 1

    @property
    def waves(self) -> int:
        is_backward = self.kernel == "backward"
        return self.key_parts * self.channel_parts if is_backward else self.query_tile // 16

    @property
    def registers(self) -> int:
        """An estimate, for a lane."""
        variant = self.variant
        fragments = 1 + (self.kernel == "score_grad") + self.holds_bias
        fragments += self.kernel != "forward" and bool(variant.softcap or variant.score_mod)
        columns = fragments * self.key_tile + self.grad_keys
        if self.kernel == "backward":
            sums = (variant.head_dim + variant.value_dim) * self.key_tile // 16 // self.waves
            columns = max(columns, sums // 2) if self.one_tile else columns + sums
        reads_arrays = (
            variant.mask
            or variant.segments
            or variant.dropout
            or variant.mods
            or (variant.bias and not self.holds_bias)
        )
        others = (
            56
            + 8 * (variant.head_dim > 96)
            + 24 * bool(reads_arrays)
            + 24 * variant.float32
            + 32 * variant.full_precision
        )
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
        waves = 4 * min(512 // _rounded(self.registers, 8), 8) * (self.registers <= _REGISTERS)
        counts = range(min(waves // self.waves, 16 + 16 * (self.target.shared_kib > 99)), 0, -1)
        return next((n for n in counts if self.shared_bytes <= self.target.shared_bytes(n)), 0)

    def for_handler(self) -> dict[str, int]:
        names = "query_tile", "key_tile", "one_tile", "shared_bytes"
        sizes = "head_dim", "value_dim", "element_bytes"
        return (
            {name: getattr(self, name) for name in names}
            | {name: getattr(self.variant, name) for name in sizes}
            | {"threads": self.waves * self.target.lanes}
        )

    def build(self) -> compiler.Binary:
        names = "holds_bias", "grad_keys", "stages", "key_parts", "channel_parts", "resident_blocks"
        constants = self.variant.constants() | self.for_handler() | {"keys_are_rows": False}
        constants |= {name: getattr(self, name) for name in names}
        source = f"attention/short/{self.kernel}.cu"
        return compiler.build(source, constants, self.target.name, self.variant.generated())


def _candidates(call: Call, variant: Variant, target: Target) -> Iterator[ShortTraits]:
    *_, group, queries = call.rows
    inputs, kernel = call.operands, call.kind
    squares = -(-queries * (1 if kernel == "score_grad" else group) // 16)
    key_tile = _rounded(inputs.key.shape[-2], 16)
    is_shared = inputs.bias is not None and math.prod(inputs.bias.shape[:-4]) == 1
    shares = [(1, 1)]
    held = {"forward": [0], "score_grad": [16], "backward": [key_tile, *[32] * (key_tile > 32)]}[
        kernel
    ]
    if kernel == "backward":
        divisors = [n for n in range(1, key_tile) if key_tile // 16 % n == 0]
        shares = [(n, parts) for n in divisors for parts in range(1, 7) if n * parts <= 12]
    for key_parts, parts in shares:
        head, value = (_rounded(x.shape[-1], 16 * parts) for x in (inputs.key, inputs.value))
        sized = dataclasses.replace(variant, head_dim=head, value_dim=value)
        most = key_parts * parts if kernel == "backward" else _MOST_WAVES
        for rows in range(min(most, squares), 0, -1):
            if variant.dropout and rows % 2 and 1 < rows < squares:  # it draws 32 queries at once
                continue
            one_tile = rows == squares or kernel == "score_grad"
            for stages, grad_keys in itertools.product((1,) if target.is_amd else (2, 1), held):
                yield ShortTraits(
                    kernel=kernel,
                    target=target,
                    variant=sized,
                    query_tile=16 * rows,
                    key_tile=key_tile,
                    one_tile=one_tile,
                    holds_bias=kernel == "score_grad" or (one_tile and is_shared),
                    stages=stages,
                    grad_keys=grad_keys,
                    key_parts=key_parts,
                    channel_parts=parts,
                )


def _work(call: Call, traits: ShortTraits) -> tuple[int, int]:
    """(places, the steps of each), as in the kernels' Split."""
    *batch, kv_heads, group, queries = call.rows
    if call.kind == "score_grad":
        slices = math.prod(call.results.named()["score_grad"].shape[:-2])
        return slices * -(-queries // traits.query_tile), math.prod(call.rows[:-1]) // slices
    if traits.one_tile:
        return kv_heads, math.prod(batch)
    return math.prod(batch) * kv_heads, -(-group * queries // traits.query_tile)


def _merit(call: Call, traits: ShortTraits) -> float:
    rows = call.rows[-1] * (1 if call.kind == "score_grad" else call.rows[-2])
    filled = _rounded(rows, 16) / _rounded(rows, traits.query_tile)
    filled *= _rounded(call.operands.key.shape[-1], 16) / traits.variant.head_dim
    busy = min(traits.resident_blocks * traits.query_tile // 16, 16)
    overlap = 1 - (0.15 if traits.stages == 2 else 0.5) / traits.resident_blocks**0.5
    across = traits.variant.head_dim // 16 // traits.channel_parts
    loads = 1 / across + traits.key_parts / (traits.key_tile // 16) + 0.5 * (across % 2) / across
    loads *= call.kind == "backward"
    if call.kind == "score_grad":  # each tile reads the keys again
        overlap *= traits.query_tile / (traits.query_tile + traits.key_tile)
    else:
        overlap *= (1 + 0.1 * traits.one_tile + traits.holds_bias) * (1 - 0.1 / traits.waves)
    overlap *= 0.88 if call.kind == "backward" and traits.grad_keys < traits.key_tile else 1
    return busy**0.4 * filled**0.7 * overlap * (1 - 0.05 * loads)


def _traits(call: Call, variant: Variant, target: Target) -> ShortTraits | None:
    unused = "reproducible", "copyable_bias", "tiles", *["full_precision"] * target.is_amd
    variant = dataclasses.replace(variant, **dict.fromkeys(unused, False))  # type: ignore[arg-type]
    fitting = (x for x in _candidates(call, variant, target) if x.resident_blocks)
    return max(fitting, key=lambda x: _merit(call, x), default=None)


def _parts(call: Call, traits: ShortTraits) -> int:
    """The count with which the card is done soonest, if a block's start and end cost some steps."""
    places, steps = _work(call, traits)
    slots = traits.resident_blocks * 132
    if traits.one_tile:
        return max(min(slots // places, steps), 1)
    ends = traits.key_tile / traits.query_tile * 2 + 1

    def cost(parts: int) -> float:
        partials = ends * 2 * (parts > 1 and call.kind == "backward")
        return -(-places * parts // slots) * (-(-steps // parts) + ends + partials)

    return min(range(1, min(steps, slots) + 1), key=cost)


def _fills_the_card(call: Call, target: Target) -> bool:
    tiles = math.prod(call.rows[:-1]) * -(-call.rows[-1] // _LONG_TILE)
    return isinstance(tiles, int) and tiles >= target.most_multiprocessors


def _is_short(call: Call, variant: Variant, target: Target) -> bool:
    inputs = call.operands
    if isinstance(inputs, CacheInputs) or (variant.dropout and call.rows[-2] > 1):
        return False
    channels = max(inputs.key.shape[-1], inputs.value.shape[-1])
    return (
        _fills_the_card(call, target)
        and inputs.key.shape[-2] <= MOST_KEYS
        and channels <= _MOST_CHANNELS
    )


def _backward_traits(call: Call, variant: Variant, target: Target) -> ShortTraits | None:
    """Of the backward pass that belongs to a forward or backward call."""
    if not call.spec.whole_softmax or variant.traced_scale:
        return None
    variant = dataclasses.replace(variant, low_bits=False, max_logit=False)
    return _traits(dataclasses.replace(call, kind="backward"), variant, target)


def plan(call: Call, variant: Variant, target: Target) -> Plan | None:
    """None for a call that other kernels serve."""
    if not _is_short(call, variant, target):
        return None
    spec, queries, keys = call.spec, call.rows[-1], call.operands.key.shape[-2]
    traits, omitted = None, ["tiles"]
    if call.kind == "forward":
        decodes = queries <= LONGEST_DECODED_QUERY and keys > 4 * queries
        if not spec.forward_mode and _backward_traits(call, variant, target):
            variant = dataclasses.replace(variant, low_bits=False)
            omitted.append("low_bits")
        traits = None if decodes or spec.batch_invariant else _traits(call, variant, target)
    elif call.kind == "backward":
        traits = _backward_traits(call, variant, target)
        omitted += "output", "low_bits"
    elif call.kind == "score_grad" and -2 not in spec.summed_axes:
        traits = _traits(call, variant, target)
    if traits is None:
        return None
    parts, workspaces, scratch = _parts(call, traits), {}, {}
    if parts > 1 and call.kind == "score_grad":
        scratch["partials"] = parts * call.results.named()["score_grad"].size
    if parts > 1 and call.kind == "backward" and not traits.one_tile:
        workspaces["partials"] = parts * keys * (traits.variant.head_dim + traits.variant.value_dim)
    sizes = traits.for_handler() | {"parts": parts}
    attributes = traits.build().attributes() | {name: np.int32(x) for name, x in sizes.items()}
    return Plan(
        f"short_{call.kind}",
        attributes,
        workspaces,
        scratch,
        portable.with_segment_tables,
        omitted=tuple(omitted),
    )
