"""A step of a cache as data. xla_ffi/cache_call.h is the other side of this contract.

A field declares those of its first axes that may be sharded. A pool's arrays lack "batch". Packed
tokens have a first axis of size 1 in its place.
"""

import dataclasses
import math
import string
from typing import Any

from jax import Array

from jax_gqa._attention.spec import Spec
from jax_gqa._core.operands import Operands, field

REFUSED = -1  # the number of queries in the bounds of a sequence whose step was refused
LONGEST_CIRCULAR = 2**30  # tokens of a sequence
STORED = ("key_cache", "value_cache", "key_scales", "value_scales")
PER_TOKEN = ("query", "key", "value", "positions", "output", "lse")
# A cache's public field, by the name that it has here.
FIELDS = {"key_cache": "key", "value_cache": "value"}
FIELDS |= {"key_scales": "key_scale", "value_scales": "value_scale"}
FIELDS |= {name: name for name in ("lengths", "oldest", "page_table")}

# The operands on whose values each part of the state depends. The output depends on all.
_COUNTS = ("new_lengths", "new_valid", "token_starts")
_ADMISSION = (*_COUNTS, "lengths", "oldest", "layer", "positions", "page_table", "window")
_OF_KEYS = (*_ADMISSION, "key", "packed", "rotary", "fixed_key_scale")
_OF_VALUES = (*_ADMISSION, "value", "packed", "fixed_value_scale")
_SOURCES = {"lengths": _ADMISSION, "oldest": _ADMISSION} | {
    name: (name, *(_OF_KEYS if "key" in name else _OF_VALUES)) for name in STORED
}


@dataclasses.dataclass(frozen=True)
class Rules:
    """The static half of what decides which sequences a step admits."""

    causal: bool = True
    rotary_positions: int | None = None  # how many are valid


@dataclasses.dataclass(frozen=True)
class StepSpec(Rules, Spec):
    value_dim: int = 0
    rotary: Any = None  # the structure of the pytree whose leaves are the step's `rotary`
    passes: tuple[str, ...] = ()  # what a read-only step returns, so that the next append waits
    batch_axes: tuple[int, ...] = ()  # that vmap has merged into B
    # Lowering fills these in.
    sharded: bool = False
    on_cpu: bool = False

    def unmerged(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that an array of the cache has outside vmap, and must have in kernel calls.

        XLA then cancels all its reshapes. It would copy a donated array to reshape it.
        """
        is_whole = (
            self.batch_axes and not self.sharded and shape[:1] == (math.prod(self.batch_axes),)
        )
        return (*self.batch_axes, *shape[1:]) if name in STORED and is_whole else shape


class Stored(Operands):
    key_cache: Array = field("batch heads", default=None)
    value_cache: Array | None = field("batch heads", default=None)  # None in a latent cache
    key_scales: Array | None = field("batch heads", default=None)  # float32, one for each row
    value_scales: Array | None = field("batch heads", default=None)


class State(Stored):
    lengths: Array = field("batch", default=None)  # int32 [B] or [B, L]
    oldest: Array | None = field("batch", default=None)  # likewise, in a circular cache


class Request(State):
    """A cache, and all that decides which sequences a step admits."""

    page_table: Array | None = field("batch", default=None)  # int32 [B, W], for a pool
    fixed_key_scale: Array | None = field("heads", default=None)  # float32 [K, 1] or [K, D]
    fixed_value_scale: Array | None = field("heads", default=None)
    layer: Array | None = field(default=None)  # int32 []
    new_lengths: Array = field("batch", default=None)  # int32 [B]
    token_starts: Array | None = field(default=None)  # int32 [B + 1]
    allowed: Array | None = field("batch", default=None)  # bool [B]; lowering adds it
    positions: Array | None = field("batch", default=None)  # int32 [B, T]
    window: Array | None = field(default=None)  # int32 [2], if it can hide a key

    @property
    def paged(self) -> bool:
        return self.page_table is not None

    @property
    def read_only(self) -> bool:
        return False

    @property
    def kv_heads(self) -> int:
        return self.key_cache.shape[0 if self.paged else 1]

    @property
    def capacity(self) -> int:
        pages = 1 if self.page_table is None else self.page_table.shape[-1]
        return pages * self.key_cache.shape[-2]

    @property
    def longest(self) -> int:
        """That a sequence may become."""
        return self.capacity if self.oldest is None else LONGEST_CIRCULAR

    def sharded_axes(self, name: str) -> tuple[str, ...]:
        axes = (Results if name in ("output", "lse") else Step).fields()[name].axes
        if self.token_starts is not None and name in PER_TOKEN:
            return ("all", *axes[1:])
        return axes[1:] if self.paged and name in STORED else axes


class Step(Request):
    query: Array = field("batch tokens heads", default=None)  # [B, T, N, D], unless packed
    key: Array | None = field("batch tokens heads", default=None)
    value: Array | None = field("batch tokens heads", default=None)
    packed: Array | None = field("batch", default=None)  # [B, T, N + 2K, D], in place of those
    new_valid: Array | None = field("batch", default=None)  # bool [B, T]
    rotary: tuple[Array, ...] = field(variadic=True, default=())
    scale: Array | None = field(default=None)  # []
    sinks: Array | None = field("heads", default=None)  # [N]
    slopes: Array | None = field("heads", default=None)
    # As in attention's operands, [B, K, G, ...], with a key for each slot.
    score_aux: tuple[Array, ...] = field("batch heads", broadcast=True, variadic=True, default=())
    mask_aux: tuple[Array, ...] = field("batch heads", broadcast=True, variadic=True, default=())
    tiles: Array | None = field("batch heads", broadcast=True, default=None)

    @property
    def read_only(self) -> bool:
        return self.key is None and self.packed is None

    @property
    def tokens(self) -> Array:
        return self.query if self.packed is None else self.packed

    @property
    def is_empty(self) -> bool:
        return self.tokens.size == 0 or self.lengths.size == 0

    @property
    def query_shape(self) -> tuple[int, ...]:
        batch, tokens, heads, channels = self.tokens.shape
        return batch, tokens, heads - 2 * self.kv_heads * (self.packed is not None), channels

    def unpacked(self) -> "Step":
        if (packed := self.packed) is None:
            return self
        heads, shared = self.query_shape[2], self.kv_heads
        parts = packed[:, :, :heads], packed[:, :, heads:-shared], packed[:, :, -shared:]
        return self.replace(packed=None, query=parts[0], key=parts[1], value=parts[2])

    def sources(self) -> dict[str, set[str]]:
        """For each array of the state, the operands on whose values its result depends."""
        fields = {name: name.rstrip(string.digits) for name in self.named()}
        return {
            state: {state} if self.read_only else {x for x in fields if fields[x] in sources}
            for state, sources in _SOURCES.items()
            if state in fields
        }

    def returned(self, spec: StepSpec) -> State:
        """The part of the state that has results."""
        if self.read_only:
            return State(**{name: getattr(self, name) for name in spec.passes})
        return State.of(self)


def may_be_shared(name: str) -> bool:
    """Whether that array of a step may have one entry for all sequences, or for all heads."""
    declared = Step.fields().get(name.rstrip(string.digits))
    return declared is not None and declared.broadcast


class Appended(State):
    """What an append gives to the attention call."""

    query: Array | None = field(default=None)  # rotated and scaled; None leaves the step's
    bounds: Array = field()  # int32 [B, K, 4]
    query_offset: Array = field()  # int32 [B, K]


class Results(State):
    output: Array = field("batch tokens heads")  # [B, T, N, Dv]
    lse: Array | None = field("batch tokens heads", default=None)  # [B, T, N]
