"""An attention call as data: its sizes, its static half, and the operands of each pass.

Every array leads with the axes that may be sharded: any batch axes, then the KV head, K. A field
declares those that follow. xla_ffi/attention_call.h is the other side of this contract.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jax_gqa._codegen.aux_arrays import Kind
from jax_gqa._codegen.mod import Mod
from jax_gqa._core.arguments import flag, require_dtype, wrong_shape
from jax_gqa._core.meshes import Axes
from jax_gqa._core.operands import Operands, field

MAX_LENGTH = 2**29  # the kernels add two lengths in 32 bits
LONGEST_DECODED_QUERY = 16
NOT_INVARIANT = (
    "batch_invariant needs a native kernel, because XLA chooses the order of plain JAX's sums by "
    "the arrays' shapes"
)


@dataclasses.dataclass(frozen=True)
class Sizes:
    batch: tuple[int, ...]
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


def sizes_of(query: Any, key: Any, value: Any, *, any_length: bool = False) -> Sizes:
    """The sizes of a call, if the three arrays fit together. `any_length` allows symbolic ones."""
    if query.ndim < 3:
        raise ValueError(f"query must have shape [..., T, N, D]; got {query.shape}")
    for name, array in (("query", query), ("key", key), ("value", value)):
        if any(map(jax.export.is_symbolic_dim, array.shape[-3 + any_length :])):
            raise ValueError(
                f"{name} must have a fixed length, head count and head size, because only batch "
                f"axes may be symbolic; got shape {array.shape}. Export for a padded length, and "
                "pass the true lengths"
            )
        if array.ndim >= 3 and array.shape[-1] == 0:
            raise wrong_shape(name, "a head size of at least 1", array)
        if array.ndim >= 3 and isinstance(array.shape[-3], int) and array.shape[-3] > MAX_LENGTH:
            raise ValueError(f"{name} may have at most {MAX_LENGTH} tokens; got {array.shape[-3]}")
    *batch, queries, heads, head_dim = query.shape
    for name, array in (("key", key), ("value", value)):
        require_dtype(name, array, query.dtype, "query's")
        if array.ndim != query.ndim or array.shape[:-3] != query.shape[:-3]:
            raise wrong_shape(name, f"query's batch axes {tuple(batch)} and then [S, K, D]", array)
    keys, kv_heads, key_dim = key.shape[-3:]
    if key_dim != head_dim:
        raise wrong_shape("key", f"query's head size, {head_dim}", key)
    if value.shape[-3:-1] != (keys, kv_heads):
        raise wrong_shape("value", f"key's length and heads, {(keys, kv_heads)}", value)
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"query's {heads} heads must be a multiple of key's {kv_heads}; "
            f"got shapes {query.shape} and {key.shape}, which are read as [..., tokens, heads, D]"
        )
    return Sizes(tuple(batch), queries, keys, heads, kv_heads, head_dim)


class BoundRule(NamedTuple):
    """One of the four bounds is its term, if it has one, plus `shift`; see mask.py."""

    shift: int
    alike_axes: int = 0  # the term is constant along this many of its last axes


@dataclasses.dataclass(frozen=True)
class Spec:
    """What is fixed at trace time."""

    function: str
    implementation: str | None
    precision: str | None  # jax.default_matmul_precision at the call
    scale: float  # unused if there is a `scale` operand
    softcap: float | None
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    dropout_rate: float = 0.0  # unused if there is a `dropout_rule` operand
    returns_lse: bool = False
    returns_max_logit: bool = False
    checkpoint_name: str | None = None
    forward_mode: bool = False
    reproducible: bool = False
    batch_invariant: bool = False
    may_have_padding: bool = True  # if not, plain JAX need not copy q, k and v to zero it
    may_have_diagonals: bool = True  # from is_causal or a window; it only guides Hopper's tiles
    float8: bool = False  # the tokens are rounded to float8_e4m3fn; see float8.py
    circular: bool = False  # the keys lie in a cache of C slots, key j < 2C in slot j % C
    bound_rules: tuple[BoundRule, ...] = ()  # for each of the four terms, or for none
    chunk_axes: Axes | None = None  # over the last batch axis, if it counts chunks; see chunks.py

    whole_softmax: bool = False  # no sink and no other call's keys have a share in a row's weights
    # G * T before sharding, for a large batch of few keys. It may lack low bits; see short.py.
    short_rows: int = 0
    precise_output: bool = False  # for the forward pass: delta will be taken from it
    returns_delta: bool = False  # for the backward pass
    # For the score_grad pass, which sums the scores' gradient [..., K, G, T, S] over some axes.
    summed_axes: tuple[int, ...] = ()  # counted from the end; never the keys
    of_slopes: bool = False  # each term is first multiplied by -|p - j|

    replace = dataclasses.replace

    def invariant_if(self, batch_invariant: Any) -> Self:
        """Such a call never falls back to plain JAX."""
        if not flag("batch_invariant", batch_invariant):
            return self
        if self.implementation == "xla":
            raise ValueError(f"implementation must not be 'xla' here. {NOT_INVARIANT}")
        return self.replace(batch_invariant=True, implementation="native")

    @property
    def aux_kinds(self) -> dict[str, Kind]:
        """By the names of the operands."""
        mods = {"score_aux": self.score_mod, "mask_aux": self.mask_mod}
        return {f"{x}{i}": y for x, mod in mods.items() if mod for i, y in enumerate(mod.kinds)}

    @property
    def without_kernels(self) -> str | None:
        """Why plain JAX is no way out, if it is not."""
        return NOT_INVARIANT if self.batch_invariant else None


class Options(Operands):
    """The operands of the mask (mask.py), the scores (score.py) and dropout (dropout.py)."""

    bounds: Array = field("bound")
    bound_queries: Array | None = field(default=None)
    bound_keys: Array | None = field(default=None)
    bound_low: Array | None = field(default=None)
    bound_high: Array | None = field(default=None)
    mask: Array | None = field("G T S", broadcast=True, default=None)
    query_segments: Array | None = field("T", default=None)
    key_segments: Array | None = field("S", default=None)
    mask_aux: tuple[Array, ...] = field("G L", broadcast=True, variadic=True, default=())
    tiles: Array | None = field("G row_tile column_tile", broadcast=True, default=None)

    scale: Array | None = field(default=None)
    bias: Array | None = field("G T S", broadcast=True, default=None)
    slopes: Array | None = field("G", default=None)
    query_offset: Array | None = field(default=None)  # with slopes
    sinks: Array | None = field("G", default=None)
    score_aux: tuple[Array, ...] = field("G L", broadcast=True, variadic=True, default=())

    stream: Array | None = field("G word", default=None)
    dropout_rule: Array | None = field("rule_word", default=None)  # of a traced rate


class Inputs(Options):
    query: Array = field("G T D")
    key: Array = field("S D")
    value: Array = field("S Dv")


class CacheInputs(Inputs):
    """The forward pass may read a KV cache. These have the shapes in xla_ffi/cache_call.h."""

    key: Array = field("slot key_channel")
    value: Array = field("slot value_channel", default=None)  # None for a latent cache
    key_scales: Array | None = field("slot", default=None)  # of an 8-bit cache
    value_scales: Array | None = field("slot", default=None)
    token_starts: Array | None = field("start", default=None)  # the query's batch axis is then 1
    layer: Array | None = field(default=None)
    page_table: Array | None = field("page_entry", default=None)
    packed: Array | None = field("packed_head packed_channel", default=None)  # for the query


class Statistics(Operands):
    """The log-sum-exp in two parts, because their sum loses log_sum when scores are huge."""

    row_max: Array = field("G T")  # -inf for a row that sees no key, even with a sink
    log_sum: Array = field("G T")


class Outputs(Statistics):
    output: Array = field("G T Dv")
    low_bits: Array | None = field("G T Dv", default=None)  # see backends/plain.py
    max_logit: Array | None = field("G T", default=None)  # exact, where row_max may lag; no sink


class Cotangents(Outputs):
    output_grad: Array = field("G T Dv")
    lse_grad: Array | None = field("G T", default=None)


class BackwardInputs(Inputs, Cotangents):
    """Sinks count through the statistics, so the kernels are not given them."""


class Gradients(Operands):
    query_grad: Array = field("G T D")
    key_grad: Array = field("S D")
    value_grad: Array = field("S Dv")
    scale_grad: Array | None = field("G T", default=None)  # each row's share
    delta: Array | None = field("G T", default=None)  # rowsum(dO * O) - lse_grad


class TangentInputs(Inputs, Outputs):
    """Each option that is on has a tangent, but that of the bias or an aux array may be None."""

    query_tangent: Array = field("G T D")
    key_tangent: Array = field("S D")
    value_tangent: Array = field("S Dv")
    scale_tangent: Array | None = field(default=None)
    bias_tangent: Array | None = field("G T S", broadcast=True, default=None)
    slopes_tangent: Array | None = field("G", default=None)
    sinks_tangent: Array | None = field("G", default=None)
    score_aux_tangent: tuple[Any, ...] = field("G L", broadcast=True, variadic=True, default=())


class Tangents(Operands):
    output_tangent: Array = field("G T Dv")
    lse_tangent: Array = field("G T")


class ScoreGradInputs(Inputs, Statistics):
    output_grad: Array = field("G T Dv")
    delta: Array = field("G T")


class ScoreGrad(Operands):
    score_grad: Array = field("G T S", broadcast=True)


class AuxGrad(Operands):
    """Each head's share, for those of `score_aux` that have a gradient. The others are None."""

    score_aux_grad: tuple[Array | None, ...] = field("G L", variadic=True)


def group_heads(tokens: jax.Array, kv_heads: int) -> jax.Array:
    """[..., T, N, D] -> [..., K, G, T, D]"""
    *batch, length, heads, channels = tokens.shape
    grouped = tokens.reshape(*batch, length, kv_heads, heads // kv_heads, channels)
    return jnp.moveaxis(grouped, -4, -2)


def ungroup_heads(grouped: jax.Array) -> jax.Array:
    """[..., K, G, T, D] -> [..., T, N, D]"""
    *batch, kv_heads, group, length, channels = grouped.shape
    return jnp.moveaxis(grouped, -2, -4).reshape(*batch, length, kv_heads * group, channels)
