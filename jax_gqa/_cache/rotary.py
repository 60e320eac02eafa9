"""Rotary position embeddings."""

import dataclasses
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_gqa._cache import angles, checks, pytrees
from jax_gqa._core import arguments, meshes


@pytrees.register(released=3)
@dataclasses.dataclass(frozen=True, eq=False)
class Rotary:
    """A rotary embedding over the first R channels of a head. A pytree.

    At position p, channel pair i goes from (a, b) to (a cos - b sin, b cos + a sin), with
    cos = `cos[p, i]` and sin = `sin[p, i]`. Concrete tables that hold each pair's column twice, as
    Hugging Face stores them, raise ValueError. Traced ones cannot be read, so build it outside jit.
    `from_frequencies` needs no tables.

    Attributes:
        cos: [positions, R / 2], of any float type. float32 suits 16-bit heads too.
        sin: Like `cos`.
        interleaved: Pair i is channels (2i, 2i + 1), as in GPT-J. Otherwise it is (i, i + R / 2),
            as in Llama's Hugging Face checkpoints. It is static.
        inverse_frequencies, remainders, scale: What `from_frequencies` keeps in place of the
            tables, in float32: the frequencies, what rounding took from them, and the scale.
    """

    __module__ = "jax_gqa"

    cos: jax.Array
    sin: jax.Array
    interleaved: bool = dataclasses.field(default=False, metadata={"static": True})
    _: dataclasses.KW_ONLY
    inverse_frequencies: jax.Array | None = None
    remainders: jax.Array | None = None
    scale: jax.Array | None = None

    def __post_init__(self) -> None:
        require_one_column_per_pair("cos and sin", self.cos, self.sin)
        if arguments.is_concrete_array(self.interleaved):  # a static field must be hashable
            vars(self)["interleaved"] = arguments.flag("interleaved", self.interleaved)

    @classmethod
    def create(
        cls,
        num_positions: int,
        rotary_dim: int,
        base: float = 10000.0,
        *,
        interleaved: bool = False,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """The usual tables, in which pair i turns by `p * base ** (-2 * i / rotary_dim)`.

        They cover the positions p below `num_positions`. The angles are computed in float64.
        """
        rotary_dim = arguments.size("rotary_dim", rotary_dim, least=2)
        if rotary_dim % 2:
            raise ValueError(f"rotary_dim must be even; got {rotary_dim}")
        if arguments.static_number("base", base) <= 0:
            raise ValueError(f"base must be positive; got {base}")
        frequencies = float(base) ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
        angles = np.outer(np.arange(arguments.size("num_positions", num_positions)), frequencies)
        dtype = arguments.float_type("dtype", dtype)
        cos, sin = (jnp.asarray(f(angles), dtype) for f in (np.cos, np.sin))
        return cast(Self, unchecked(cos, sin, arguments.flag("interleaved", interleaved)))

    @classmethod
    def from_frequencies(
        cls, inverse_frequencies: ArrayLike, *, scale: ArrayLike = 1.0, interleaved: bool = False
    ) -> Self:
        """Pair i turns by `p * inverse_frequencies[i]`. There is no table, so no longest position.

        The angle is formed in fixed point, with no need for x64. Cosines and sines are float32,
        and within 1e-7 of the exact ones up to position 10^7 for frequencies up to 1. Hugging Face
        rounds the product to float32, which moves an angle by up to 2^-24 of itself: 0.004 at
        position 10^5 and 0.03 at 10^6. Pass its tables to `Rotary` to get those very numbers.

        Args:
            inverse_frequencies: [R / 2], in radians for each position. float64 from NumPy keeps 48
                bits. They may be traced, and have a gradient. An angle of 2^32 or more gives NaN.
            scale: Multiplies cosines and sines, as YaRN's attention factor does. It may be traced.
            interleaved: As in `Rotary`.

        Example:
            >>> rotary = Rotary.from_frequencies(500000.0 ** -(np.arange(0, 64, 2) / 64))
            >>> apply_rotary(jnp.ones((1, 8, 64)), rotary, 1_000_000).shape
            (1, 8, 64)
        """
        given = _finite_numbers("inverse_frequencies", inverse_frequencies)
        if given.ndim != 1 or given.size == 0:
            raise arguments.wrong_shape("inverse_frequencies", "shape [R/2], not empty", given)
        if (scale := _finite_numbers("scale", scale)).shape != ():
            raise ValueError(f"scale must be a scalar; got shape {scale.shape}")
        if isinstance(given, np.ndarray):
            _require_distinct_halves(given)
            rounded: Any = given.astype(np.float32).astype(given.dtype)
        else:  # XLA may drop a pair of casts
            rounded = lax.reduce_precision(given, exponent_bits=8, mantissa_bits=23)
        leaves = {"inverse_frequencies": rounded, "remainders": given - rounded, "scale": scale}
        arrays = {name: jnp.asarray(x.astype(np.float32)) for name, x in leaves.items()}
        return cast(
            Self, unchecked(None, None, arguments.flag("interleaved", interleaved), **arrays)
        )


def unchecked(cos: Any, sin: Any, interleaved: bool, **others: jax.Array) -> Rotary:
    """Reads no table, since that waits for a device."""
    rotary = object.__new__(Rotary)
    vars(rotary).update(cos=cos, sin=sin, interleaved=interleaved, **others)
    return rotary


def has_tables(rotary: Rotary) -> bool:
    return rotary.inverse_frequencies is None


def num_positions(rotary: Rotary) -> int:
    """Valid positions lie below it. Wider integers saturate at int32's largest, so that is not."""
    return rotary.cos.shape[0] if has_tables(rotary) else np.iinfo(np.int32).max


def _finite_numbers(name: str, value: Any) -> arguments.AnyArray:
    """As float32 or float64, and in NumPy if they can be read."""
    array = arguments.array_of(name, value, "real numbers", jnp.floating, jnp.integer)
    if not _is_readable(array):
        return array.astype(arguments.wide_dtype(array.dtype))
    if not (np.abs(array := np.asarray(array, np.float64)) <= np.finfo(np.float32).max).all():
        raise ValueError(f"{name} must be finite in float32; got {array}")
    return array


def _require_distinct_halves(frequencies: np.ndarray) -> None:
    half = len(frequencies) // 2
    if np.array_equal(frequencies[:half], frequencies[half:]) and np.ptp(frequencies):
        raise ValueError(
            "inverse_frequencies must have one entry for each pair of channels, but its second "
            f"half repeats the first. Pass inverse_frequencies[:{half}]"
        )


def _is_readable(table: Any) -> bool:
    if isinstance(table, jax.Array) and not isinstance(table, jax.core.Tracer):
        return table.is_fully_addressable or table.is_fully_replicated
    return isinstance(table, np.ndarray)


def require_one_column_per_pair(names: str, cos: Any, sin: Any) -> None:
    """Tables with a column for each channel would turn twice the channels, in the wrong pairs."""
    given = [arguments.unwrapped(table) for table in (cos, sin)]
    if not all(_is_readable(x) and x.ndim and x.size and x.shape[-1] % 2 == 0 for x in given):
        return
    tables = [x.reshape(-1, x.shape[-1]) for x in jax.device_get(given)]
    half = tables[0].shape[1] // 2
    # The columns that would be equal, and how to keep one of each.
    for one, other, kept in (
        (slice(half), slice(half, None), f"the first half, table[..., :{half}]"),
        (slice(0, None, 2), slice(1, None, 2), "every other column, table[..., ::2]"),
    ):
        parts = (*(x[-1:] for x in tables), *tables)  # the last row alone clears most tables
        repeats = all(np.array_equal(x[:, one], x[:, other]) for x in parts)
        # Constant tables, such as those of position 0 alone, show nothing.
        if repeats and any((x != x[0, 0]).any() for x in tables):
            raise ValueError(
                f"{names} must have one column for each pair of channels, but these hold each "
                f"column twice, as Hugging Face stores them. Pass {kept}, of both"
            )


def checked(rotary: Any, head_dim: int) -> Rotary:
    """With JAX arrays that fit heads of this size."""
    if not isinstance(rotary, Rotary):
        raise arguments.wrong_type("rotary", "a jax_gqa.Rotary", rotary)
    interleaved = arguments.flag("rotary.interleaved", rotary.interleaved)
    if has_tables(rotary):
        arrays, what = _checked_tables(rotary), "tables have a column"
    else:
        arrays, what = _checked_frequencies(rotary), "frequencies have an entry"
    if 2 * (shape := next(iter(arrays.values())).shape)[-1] > head_dim:
        raise ValueError(
            f"rotary's {what} for each pair of channels, so at most {head_dim // 2} "
            f"for a head size of {head_dim}; got shape {shape}"
        )
    return unchecked(arrays.pop("cos", None), arrays.pop("sin", None), interleaved, **arrays)


def _checked_tables(rotary: Rotary) -> dict[str, jax.Array]:
    cos = arguments.float_array("rotary.cos", rotary.cos)
    sin = arguments.float_array("rotary.sin", rotary.sin)
    if cos.ndim != 2 or cos.size == 0:
        raise arguments.wrong_shape("rotary.cos", "shape [positions, R/2], and not be empty", cos)
    if sin.shape != cos.shape:
        raise ValueError(f"rotary.sin must have rotary.cos's shape, {cos.shape}; got {sin.shape}")
    arguments.require_dtype("rotary.sin", sin, cos.dtype, "rotary.cos's")
    return {"cos": cos, "sin": sin}


def _checked_frequencies(rotary: Rotary) -> dict[str, jax.Array]:
    """A cast of a whole model to 16 bits would ruin them, and raises here."""
    if rotary.cos is not None or rotary.sin is not None:
        raise ValueError("rotary must have tables or frequencies, but it has both")
    arrays: dict[str, jax.Array] = {}
    sizes: dict[str, Any] = {}
    for name, axes in ("inverse_frequencies", ["R/2"]), ("remainders", ["R/2"]), ("scale", []):
        arrays[name] = arguments.float_array(label := f"rotary.{name}", getattr(rotary, name))
        arguments.require_dtype(label, arrays[name], np.dtype(np.float32), "its original")
        arguments.require_shape(label, arrays[name], axes, sizes)
    return arrays


def _rows_at(table: jax.Array, positions: jax.Array) -> jax.Array:
    """[..., pairs]. On an Explicit mesh they are split as the positions are."""
    sharding = jax.typeof(positions).sharding
    if not sharding.mesh.explicit_axes:
        sharding = jax.typeof(table).sharding.update(spec=PartitionSpec())
    wanted = sharding if sharding.mesh.explicit_axes else None
    return table.at[positions].get(mode="clip", out_sharding=wanted)


def tables_at(
    rotary: Rotary, positions: jax.Array, dtype: DTypeLike = np.float32
) -> tuple[jax.Array, jax.Array]:
    """cos and sin, [..., R / 2], of int32 positions [...]. One out of range gets another's."""
    if has_tables(rotary):
        cos, sin = _rows_at(rotary.cos, positions), _rows_at(rotary.sin, positions)
    else:
        cos, sin = _computed_rows(rotary, positions)
    return cos.astype(dtype), sin.astype(dtype)


@jax.jit  # so that a model's layers share one trace
def _computed_rows(rotary: Any, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    leaves = rotary.inverse_frequencies, rotary.remainders
    parts = [lax.broadcast_to_rank(x, positions.ndim + 1) for x in leaves]
    positions = jnp.maximum(positions, 0)[..., None]
    cos, sin = angles.cos_sin(positions, *parts)
    one = jnp.where(jnp.abs(positions.astype(np.float32) * parts[0]) < angles.LARGEST, 1, np.nan)
    # XLA would compute them again for each head: on a GPU but for the barrier, and on a CPU but
    # for the division, which it thinks costly.
    return lax.optimization_barrier((cos * rotary.scale / one, sin * rotary.scale / one))


def rotated(x: jax.Array, rotary: Rotary, positions: jax.Array) -> jax.Array:
    """x [..., T, H, D]. Its bits do not depend on the program around it, or on the shapes."""
    wide, positions = arguments.wide_dtype(x.dtype), meshes.split_like(positions, x, x.ndim - 2)
    cos, sin = (rows[..., None, :] for rows in tables_at(rotary, positions, wide))
    pairs, bits = cos.shape[-1], (jnp.finfo(wide).nexp, jnp.finfo(x.dtype).nmant)

    def times(a: jax.Array, b: jax.Array) -> jax.Array:
        """The select keeps a compiler from fusing the product into an FMA, as it may or may not."""
        return jnp.where(jnp.isnan(product := a * b), np.nan, product)

    # XLA may skip the rounding of a 16-bit x that it has just computed.
    turning = lax.reduce_precision(x[..., : 2 * pairs].astype(wide), *bits)
    pair_shape, axis = ((pairs, 2), -1) if rotary.interleaved else ((2, pairs), -2)
    a, b = jnp.unstack(turning.reshape(*x.shape[:-1], *pair_shape), axis=axis)
    turned = jnp.stack([times(a, cos) - times(b, sin), times(b, cos) + times(a, sin)], axis=axis)
    return jnp.concatenate([turned.reshape(turning.shape).astype(x.dtype), x[..., 2 * pairs :]], -1)


def apply_rotary(x: ArrayLike, rotary: Rotary, positions: ArrayLike) -> jax.Array:
    """Rotates queries or keys as `cached_attention` does. It is plain JAX, so it has a gradient.

    The arithmetic is in float32 (float64 for float64). Channels from R on pass through. A step of
    `cached_attention` with `batch_invariant` rotates to the same bits.

    Args:
        x: [B, T, H, D], with any number of batch axes.
        rotary: The tables or frequencies.
        positions: Integers broadcastable to [B, T]. A token whose position is negative or outside
            the tables becomes NaN.

    Example:
        >>> q = jnp.ones((2, 128, 8, 64), jnp.bfloat16)
        >>> apply_rotary(q, Rotary.create(4096, 64), jnp.arange(128)).shape
        (2, 128, 8, 64)
    """
    x = arguments.float_array("x", x)
    if x.ndim < 3:
        raise ValueError(f"x must have shape [..., T, H, D]; got {x.shape}")
    rotary = checked(rotary, x.shape[-1])
    positions = checks.positions_array(positions, x.shape[:-2])
    with jax.disable_jit(False):  # or debug_nans would stop at a NaN that is never selected
        return _rotated_or_nan(meshes.on_the_mesh(x), rotary, positions)


@jax.jit
def _rotated_or_nan(x: jax.Array, rotary: Rotary, positions: jax.Array) -> jax.Array:
    inside = meshes.split_like(
        (positions >= 0) & (positions < num_positions(rotary)), x, x.ndim - 2
    )
    return jnp.where(inside[..., None, None], rotated(x, rotary, positions), np.nan)
