"""What both families of GPU kernels share: the variant of a call, and the forms of its operands."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_gqa._attention.spec import CacheInputs, Inputs, Spec
from jax_gqa._codegen import emitting
from jax_gqa._codegen.mod import Mod
from jax_gqa._core.errors import NoKernelError
from jax_gqa._core.ffi import Buffer
from jax_gqa._core.operands import Operands
from jax_gqa._jit import compiler

Buffers = dict[str, Buffer]
Precompiled = tuple[str, Callable[[], compiler.Binary], int]  # (label, build, shared bytes)

HOPPER_SIZES = (64, 96, 128, 192, 256)
HEAD_SIZES = (*HOPPER_SIZES, 384, 512)
LATENT_SIZES = (*HOPPER_SIZES, 320, 576), (*HOPPER_SIZES, 512)  # of the keys, and of the values
WIDEST_KEYS = 576  # with no derivative

# Outside this range, 0 and below included, the largest product need not be the largest score.
_FOLDABLE_SCALES = (2.0**-60, 2.0**60)
# The values of jax.default_matmul_precision under which XLA itself is no more precise on a GPU.
_MET_BY_TF32 = (None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32")


@dataclasses.dataclass(frozen=True)
class Call:
    kind: str  # "forward", "backward", "tangent", "score_grad" or "aux_grad"
    operands: Inputs
    results: Operands  # their types
    spec: Spec

    @property
    def rows(self) -> tuple[int, ...]:
        """[..., K, G, T]"""
        return (self.operands.named() | self.results.named())["row_max"].shape


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a handler needs beyond the call itself."""

    handler: str
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    workspaces: Mapping[str, int] = dataclasses.field(default_factory=dict)  # floats per KV head
    scratch: Mapping[str, int] = dataclasses.field(default_factory=dict)  # floats per device
    prepare: Callable[[Buffers], Buffers] = dict  # puts operands into the kernel's own forms
    token_major: bool = True  # keep the caller's [B, T, N, D] order in memory
    channel_multiple: int = 8  # GPU kernels move that many at a time, so head sizes are padded
    omitted: tuple[str, ...] = ()  # operands that it does not read, or the result `low_bits`
    takes_bound_terms: bool = False  # in place of `bounds`
    # With packed tokens, a second call may take the sequences that have more queries than that.
    most_queries: int | None = None
    longer: "Plan | None" = None


class FloatType(enum.IntEnum):
    NONE = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    FLOAT32 = 3
    FLOAT64 = 4


class CacheType(enum.IntEnum):
    AS_TOKENS = 0
    FLOAT8_E4M3FN = 1
    INT8 = 2


@dataclasses.dataclass(frozen=True)
class Variant:
    """What a call fixes about its kernels. Lengths, causality and windows are not among it."""

    bfloat16: bool  # else float16, or float32
    head_dim: int  # at least the arrays'; the rest is filled with zeros
    value_dim: int
    dropout: bool = False
    traced_dropout: bool = False  # its rate
    traced_scale: bool = False
    prescale: bool = False  # the scale cannot be folded into the exponent
    softcap: bool = False
    bias: FloatType = FloatType.NONE
    copyable_bias: bool = False  # TMA can fetch its tiles
    alibi: bool = False
    mask: bool = False
    segments: bool = False
    sinks: bool = False
    low_bits: bool = False  # the forward pass writes them
    max_logit: bool = False
    reproducible: bool = False
    cached: bool = False  # keys and values lie in a KV cache
    paged: bool = False
    float32: bool = False
    full_precision: bool = False  # else float32 may be multiplied as TF32
    float8: bool = False  # 16-bit arrays are rounded to it for both products
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    tiles: bool = False  # their states say which are empty, and which need no mask
    varlen: bool = False  # the sequences' queries are packed into one axis
    circular: bool = False
    latent: bool = False  # the values are the first channels of the keys
    batch_invariant: bool = False
    cache_type: CacheType = CacheType.AS_TOKENS  # the types above are the query's
    token_scales: bool = False  # each row of an 8-bit cache has a scale
    unaligned_rows: bool = False  # a cache's rows are no multiples of 16 bytes

    @property
    def element_bytes(self) -> int:
        return 4 if self.float32 else 2

    @property
    def has_score_features(self) -> bool:
        """Whether some option works on each score. Those need registers, so tiles get smaller.

        A mask_mod is not among them, because it leaves full tiles alone.
        """
        return any((self.softcap, self.bias, self.alibi, self.mask, self.segments, self.score_mod))

    @property
    def mods(self) -> dict[str, Mod]:
        """The user's functions, by name."""
        named = {"score_mod": self.score_mod, "mask_mod": self.mask_mod}
        return {name: mod for name, mod in named.items() if mod is not None}

    @property
    def label(self) -> str:
        options = [*["dropout"] * self.dropout, *["saving"] * self.low_bits, *self.mods]
        options += ["paged" if self.paged else "cached"] * self.cached
        return " ".join([f"bfloat16 D={self.head_dim}", *options])

    def constants(self) -> dict[str, int]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del fields["copyable_bias"]  # it only guides the traits
        flags = {f"has_{x}": bool(fields.pop(x)) for x in ("score_mod", "mask_mod", "tiles")}
        return fields | flags | {"aux_arrays": sum(len(x.kinds) for x in self.mods.values())}

    def generated(self) -> str:
        """The C++ of the user's functions, for `compiler.build`."""
        names = {"score_mod": "GeneratedScoreMod", "mask_mod": "GeneratedMaskMod"}
        return "".join(
            emitting.mod_struct(names[name], [kind.name for kind in mod.kinds], *mod.device)
            for name, mod in self.mods.items()
        )


def _head_sizes(latent: bool) -> tuple[tuple[int, ...], ...]:
    return LATENT_SIZES if latent else ((*HEAD_SIZES, WIDEST_KEYS), HEAD_SIZES)


def tile_channels(head_dim: int, value_dim: int, latent: bool = False) -> tuple[int, int]:
    """The head sizes of the kernel that serves arrays of these sizes."""
    head, value = (
        next(size for size in sizes if size >= given)
        for given, sizes in zip((head_dim, value_dim), _head_sizes(latent), strict=True)
    )
    if max(head, value) <= 128:
        return max(head, value), max(head, value)
    return (576 if latent and value == 512 else max(head, 128)), max(value, 128)


def require_support(dtype: DTypeLike, head_dim: int, value_dim: int, latent: bool = False) -> None:
    """Raises NoKernelError with the reason if no GPU kernel takes such arrays."""
    if np.dtype(dtype).itemsize > 4:
        raise NoKernelError(
            f"the GPU kernels take bfloat16, float16 and float32, not {np.dtype(dtype)}"
        )
    for given, sizes in zip((head_dim, value_dim), _head_sizes(latent), strict=True):
        if given > sizes[-1]:
            raise NoKernelError(
                f"the GPU kernels take a head size of up to {sizes[-1]}, not {given}"
            )


def variant_of(call: Call) -> Variant:
    inputs, spec = call.operands, call.spec
    key, bias, given = inputs.key, inputs.bias, inputs.named() | call.results.named()
    cached, latent = isinstance(inputs, CacheInputs), "value" not in given
    dtype = given["output" if cached else "key"].dtype
    head_dim, value_dim = key.shape[-1], given["output" if latent else "value"].shape[-1]
    require_support(dtype, head_dim, value_dim, latent)
    if head_dim > HEAD_SIZES[-1] and (spec.precise_output or call.kind != "forward"):
        raise NoKernelError(
            f"the GPU kernels differentiate a head size of up to {HEAD_SIZES[-1]}, not {head_dim}"
        )
    if cached and (head_dim % 8 or value_dim % 8):
        raise NoKernelError(
            "the GPU kernels read a cache whose head sizes are multiples of 8, "
            f"not {head_dim} and {value_dim}"
        )
    softcap, alibi, keys = bool(spec.softcap), inputs.slopes is not None, key.shape[-2]
    foldable = inputs.scale is None and _FOLDABLE_SCALES[0] <= spec.scale <= _FOLDABLE_SCALES[1]
    is_16_bit_bias = bias is not None and bias.dtype.itemsize == 2
    is_dense_bias = bias is not None and bias.shape[-2:] == (call.rows[-1], keys)
    return Variant(
        dtype.name == "bfloat16",
        *tile_channels(head_dim, value_dim, latent),
        dropout=inputs.stream is not None,
        traced_dropout=inputs.dropout_rule is not None,
        traced_scale=inputs.scale is not None,
        # Each of these features multiplies by the scale anyway.
        prescale=not (foldable or softcap or alibi or bias is not None or spec.score_mod),
        softcap=softcap,
        bias=FloatType["NONE" if bias is None else bias.dtype.name.upper()],
        copyable_bias=is_16_bit_bias and is_dense_bias and keys % 8 == 0,
        alibi=alibi,
        mask=inputs.mask is not None,
        segments=inputs.key_segments is not None,
        sinks=inputs.sinks is not None,
        low_bits="low_bits" in call.results.named(),
        max_logit="max_logit" in call.results.named(),
        reproducible=spec.reproducible,
        cached=cached,
        paged="page_table" in given,
        float32=dtype == np.float32,
        full_precision=dtype == np.float32 and spec.precision not in _MET_BY_TF32,
        score_mod=spec.score_mod,
        mask_mod=spec.mask_mod,
        tiles=inputs.tiles is not None,
        varlen="token_starts" in given,
        circular=spec.circular,
        latent=latent,
        batch_invariant=spec.batch_invariant and call.kind == "forward",
        cache_type=CacheType["AS_TOKENS" if key.dtype == dtype else key.dtype.name.upper()],
        token_scales="key_scales" in given,
        unaligned_rows=key.dtype.itemsize == 1 and bool(head_dim % 16 or value_dim % 16),
    )


def padded_channels(channels: int) -> int:
    """Tiles are stored in chunks of 64 channels."""
    return -(-channels // 64) * 64


def padded(array: jax.Array, length: int, mode: str = "constant") -> jax.Array:
    if length == array.shape[-1]:
        return array
    return jnp.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, length - array.shape[-1])], mode)


def in_tiles(array: jax.Array, tile: int) -> jax.Array:
    """[..., L] -> [..., tiles, tile], filled up with the last entry."""
    tiles = -(-array.shape[-1] // tile)
    return padded(array, tiles * tile, "edge").reshape(*array.shape[:-1], tiles, tile)


def with_segment_tables(buffers: Buffers, tiles: tuple[int, int], keys_are_rows: bool) -> Buffers:
    """For rows and columns: the ids filled up to whole tiles, and each tile's SegmentSummary."""
    if "query_segments" not in buffers:
        return buffers
    ids = [buffers.pop(name).array for name in ("query_segments", "key_segments")]
    if keys_are_rows:
        ids.reverse()
    for side, own, tile in zip(("row", "column"), ids, tiles, strict=True):
        tiled = in_tiles(own, tile)
        real = tiled >= 0
        hashed = (tiled.astype(np.uint32) * np.uint32(0x9E3779B1) >> 27).astype(np.int32)
        summary = (
            jnp.where(real, tiled, np.int32(2**31 - 1)).min(axis=-1),
            tiled.max(axis=-1),
            jnp.bitwise_or.reduce(jnp.where(real, np.int32(1) << hashed, 0), axis=-1),
            (~real).any(axis=-1).astype(np.int32),
        )
        buffers[f"{side}_ids"] = Buffer(jax.lax.collapse(tiled, -2), (f"padded_{side}",))
        buffers[f"{side}_summaries"] = Buffer(jnp.stack(summary, -1), (f"{side}_tile", "summary"))
    return buffers
