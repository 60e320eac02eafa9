"""Which keys a query sees: the arguments, their operands, and the test in plain JAX.

Lengths, causality, windows and the query offset reduce to four bounds for each sequence. Query i
sees key j if i < queries, j < keys and low <= j - i <= high. They are operands, so one kernel
serves every combination.

Each is a sum, clipped to the arrays. Adding and stacking them takes a kernel of XLA's, which is a
few percent of a decoding call on a GPU. So the decoding kernel can also take the terms as they are.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gqa._attention import mods, sharding
from jax_gqa._attention.spec import MAX_LENGTH, BoundRule, Options, Sizes
from jax_gqa._core import arguments
from jax_gqa._core.arguments import AnyArray, is_integer, unwrapped

WindowSide = int | jax.Array | None

BOUND_TERMS = ("bound_queries", "bound_keys", "bound_low", "bound_high")
PADDING = ("query_seq_lengths", "key_value_seq_lengths", "query_segment_ids")  # what can mark it
_FARTHEST_SHIFT = 2**32  # takes any int32 past the limits
_DIGIT_BITS = 24
_QUERY_PADDING, _KEY_PADDING = -1, -2  # segment ids that differ, so padding never sees padding


def visible(options: Options, query: jax.Array, key: jax.Array) -> jax.Array:
    """bool [..., K, G, rows, keys], at these indices. Query ids are [..., K, 1, rows, 1] here."""
    queries, keys, low, high = (options.bounds[..., i, None, None, None] for i in range(4))
    last = jnp.where(query < queries, jnp.minimum(query + high, keys - 1), -1)
    # XLA would take four times as long to compile a softmax with this arithmetic inside.
    first, last = lax.optimization_barrier((query + low, last))
    seen = (first <= key) & (key <= last)
    if options.key_segments is not None:
        seen &= options.query_segments == options.key_segments[..., None, None, :]
    return seen if options.mask is None else seen & options.mask


def real_tokens(options: Options, tokens: int, *, of_keys: bool = False) -> jax.Array:
    """bool [..., K, tokens]: False for padding."""
    length = options.bounds[..., int(of_keys), None]
    index = lax.broadcasted_iota(np.int32, (*[1] * (length.ndim - 1), tokens), length.ndim - 1)
    ids = options.key_segments if of_keys else options.query_segments
    return index < length if ids is None else (index < length) & (ids >= 0)


def _is_window_side(side: Any) -> bool:
    is_traced = isinstance(side, jax.core.Tracer) and jnp.issubdtype(side.dtype, jnp.integer)
    return side.size == 1 if is_traced else side is None or is_integer(side)


def window_sides(value: Any) -> tuple[WindowSide, WindowSide]:
    """`local_window_size` as (left, right). A side is an array only if it is traced."""
    value = unwrapped(value)
    if isinstance(value, np.ndarray | jax.Array) and value.shape == (2,):
        sides = list(value if isinstance(value, jax.core.Tracer) else np.asarray(value))
    else:
        sides = list(value) if isinstance(value, tuple | list) else [value, value]
    sides = list(map(arguments.known_number, sides))
    if len(sides) != 2 or not all(map(_is_window_side, sides)):
        wanted = "an int or (left, right), each an integer scalar or None"
        raise arguments.wrong_type("local_window_size", wanted, value)
    left, right = (x.reshape(()) if isinstance(x, jax.Array) else x and int(x) for x in sides)
    if any(isinstance(side, int) and side < 0 for side in (left, right)):
        raise ValueError(
            f"local_window_size must have no negative side; got {(left, right)}. Use None, not -1, "
            "for an unbounded side, and query_offset to move the window"
        )
    return left, right


def nan_if_window_is_negative(results: Any, local_window_size: Any) -> Any:
    """A traced side cannot raise. This is a product, so that the gradients are NaN too."""
    negative = [side < 0 for side in window_sides(local_window_size) if isinstance(side, jax.Array)]
    if not negative:
        return results
    factor = jnp.where(negative[0] | negative[-1], np.nan, 1.0)
    return jax.tree.map(lambda x: x * factor.astype(x.dtype), results)


def needs_offset(sizes: Sizes, is_causal: Any, local_window_size: Any = None, **given: Any) -> bool:
    """Whether the place of a lone query matters. It is rarely meant to stand at the first key."""
    has_window = any(side is not None for side in window_sides(local_window_size))
    depends = arguments.flag("is_causal", is_causal) or given.get("alibi_slopes") is not None
    by_mod = (mods.uses_query_index(name, given.get(name)) for name in ("score_mod", "mask_mod"))
    is_lone = isinstance(sizes.keys, int) and sizes.queries == 1 < sizes.keys
    return is_lone and (depends or has_window or any(by_mod))


def checked_offset(sizes: Sizes, query_offset: Any, **given: Any) -> AnyArray:
    if query_offset is None and needs_offset(sizes, **given):
        raise ValueError(
            f"query_offset must be given for one query and {sizes.keys} keys with is_causal, "
            "local_window_size, alibi_slopes or a function of q_idx. Pass "
            f"query_offset={sizes.keys - 1} if the query is the last token, "
            "key_value_seq_lengths - 1 if the keys are padded, or 0 if it is the first"
        )
    offset = 0 if query_offset is None else query_offset
    return arguments.per_sequence_integers("query_offset", offset, sizes.batch)


def _digits(values: AnyArray) -> list[Any]:
    """Three int32 digits in base 2**24, highest first. Only a leading one can be negative."""
    values = values.astype(np.int32) if values.dtype.itemsize < 4 else values
    bits, mask = np.array([_DIGIT_BITS, 2**_DIGIT_BITS - 1], values.dtype)
    low, rest = values & mask, values >> bits
    return [digit.astype(np.int32) for digit in (rest >> bits, rest & mask, low)]


class Bound(NamedTuple):
    """clip(values + sign * side, low, high). The limits are within MAX_LENGTH of 0."""

    values: AnyArray
    sign: int
    side: int | jax.Array
    low: int
    high: int

    def clipped(self) -> AnyArray:
        """As int32, exact for any integer types."""
        if isinstance(self.side, int):
            return arguments.shift_and_clip(self.values, self.sign * self.side, self.low, self.high)
        total = jnp.zeros((), np.int32)
        # A total that gets this far stays past the limits whatever digits follow, and fits 32 bits.
        far = 2 * MAX_LENGTH >> _DIGIT_BITS
        for ours, theirs in zip(_digits(self.values), _digits(self.side), strict=True):
            total = jnp.clip(total, -far, far) * 2**_DIGIT_BITS + ours + self.sign * theirs
        return jnp.clip(total, self.low, self.high)


def checked_bounds(
    sizes: Sizes, offset: AnyArray, is_causal: Any, local_window_size: Any, **given: Any
) -> tuple[Bound, ...]:
    """(queries, keys, low, high)"""
    left, right = window_sides(local_window_size)

    def length(name: str, full: int) -> Bound:
        lengths = full if given[name] is None else given[name]
        return Bound(arguments.per_sequence_integers(name, lengths, sizes.batch), 1, 0, 0, full)

    def diagonal(sign: int, side: WindowSide, unbounded: int) -> Bound:
        values = np.asarray(unbounded) if side is None else offset
        return Bound(values, sign, 0 if side is None else side, -sizes.queries, sizes.keys)

    return (
        length("query_seq_lengths", sizes.queries),
        length("key_value_seq_lengths", sizes.keys),
        diagonal(-1, left, -sizes.queries),
        diagonal(1, 0 if arguments.flag("is_causal", is_causal) else right, sizes.keys),
    )


def bounds_table(sizes: Sizes, bounds: tuple[Bound, ...]) -> AnyArray:
    """int32 [..., K, 4]"""
    stacked = arguments.stack_fields(*(bound.clipped() for bound in bounds))
    return arguments.broadcast(stacked[..., None, :], (*sizes.batch, sizes.kv_heads, 4))


def bound_terms(
    sizes: Sizes, bounds: tuple[Bound, ...]
) -> tuple[tuple[BoundRule, ...], dict[str, AnyArray]]:
    """The same bounds as four rules and the int32 terms that they need, or else nothing."""
    rules, terms = [], {}
    for name, bound in zip(BOUND_TERMS, bounds, strict=True):
        values, is_known = bound.values, isinstance(bound.values, np.ndarray)
        if not isinstance(bound.side, int) or not (is_known or values.dtype == np.int32):
            return (), {}
        shift = min(max(bound.sign * bound.side, -_FARTHEST_SHIFT), _FARTHEST_SHIFT)
        if is_known:
            values, shift = bound.clipped(), 0
            if len(distinct := np.unique(values)) == 1:
                # A rule is static, so only values that follow from the shapes become one.
                if distinct[0] in (bound.low, bound.high):
                    rules.append(BoundRule(int(distinct[0])))
                    continue
                values = distinct.reshape(())
        rules.append(BoundRule(shift, alike_axes=1 + len(sizes.batch) - values.ndim))
        terms[name] = values[(..., *[None] * rules[-1].alike_axes)]
    return tuple(rules), terms


def per_score(name: str, array: AnyArray, sizes: Sizes) -> jax.Array:
    """Broadcastable to [..., N, T, S] -> [..., K, G, T, S], with 1 for the axes that it lacks."""
    full = (*sizes.batch, sizes.heads, sizes.queries, sizes.keys)
    if not sizes.batch and array.shape[:-3] == (1,):  # as jax.nn takes it with no batch axis
        array = array[0]
    array = arguments.with_rank_of(name, array, full, ", which is [batch, heads, queries, keys]")
    heads = (1, 1) if array.shape[-3] == 1 else (sizes.kv_heads, sizes.group)
    shape = (*array.shape[:-3], *heads, *array.shape[-2:])
    return jnp.reshape(sharding.ready_to_group(array, -3, sizes.kv_heads), shape)


def checked_shape(shape: Any, least: int = 0) -> tuple[int, ...]:
    """Of all the scores."""
    if not isinstance(shape, tuple | list) or not all(map(is_integer, shape)):
        raise arguments.wrong_type("shape", "a tuple of ints", shape)
    if len(shape) < 3 or min(shape) < least:
        wanted = f"(..., N, T, S) with no {'empty' if least else 'negative'} size"
        raise arguments.wrong_value("shape", wanted, shape)
    return tuple(map(int, shape))


def mask_array(mask: Any, sizes: Sizes) -> jax.Array:
    """Floats are refused, because in an additive mask it is 0 that means visible."""
    what = "bools or integers, nonzero or True where a key is visible"
    array = arguments.array_of("mask", mask, what, jnp.bool_, jnp.integer)
    return per_score("mask", array.astype(bool), sizes)


def _checked_ids(name: str, ids: Any, shape: tuple[int, ...]) -> AnyArray:
    array = arguments.array_of(name, ids, "integers", jnp.integer)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, [batch, tokens]; got {array.shape}")
    if isinstance(array, np.ndarray) and array.min(initial=0) < -1:
        return np.maximum(array, -1)  # padding must not wrap around when it is narrowed
    return array


def _fits_int32(ids: AnyArray) -> bool:
    if isinstance(ids, np.ndarray):
        return int(ids.max(initial=0)) < 2**31
    return jnp.iinfo(ids.dtype).max < 2**31


def _require_comparable(name: str, ids: AnyArray) -> None:
    """Without x64, JAX would wrap wide NumPy ids around, and so join different segments."""
    narrow = jax.dtypes.canonicalize_dtype(ids.dtype)
    if isinstance(ids, np.ndarray) and (ids.astype(narrow) != ids).any():
        raise ValueError(
            f"{name} must fit in {narrow} to be compared with ids in a JAX array; got ids from "
            f"{ids.min()} to {ids.max()}. Pass both as NumPy arrays, or enable x64"
        )


def _ranks(query_ids: AnyArray, key_ids: AnyArray) -> list[AnyArray]:
    """Small ids that are equal where the given ones are, and negative where they are."""
    xp = arguments.array_module(query_ids, key_ids)
    unsigned = np.uint64 if xp is np else jax.dtypes.canonicalize_dtype(np.uint64)
    both = [ids.astype(unsigned) for ids in (query_ids, key_ids)]
    ordered = xp.sort(xp.concatenate(both, axis=-1), axis=-1)
    search = xp.vectorize(xp.searchsorted, signature="(n),(m)->(m)")
    return [
        xp.where(ids < 0, -1, search(ordered, wide))
        for ids, wide in zip((query_ids, key_ids), both, strict=True)
    ]


def checked_segments(query_ids: Any, key_ids: Any, sizes: Sizes) -> list[AnyArray]:
    """[..., T] and [..., S], with values that JAX can hold."""
    if query_ids is None:
        raise ValueError("key_value_segment_ids needs query_segment_ids too; got None")
    if key_ids is None and sizes.queries != sizes.keys:
        raise ValueError(
            "key_value_segment_ids is needed when queries and keys differ in length; "
            f"got None with lengths {sizes.queries} and {sizes.keys}"
        )
    query_ids = _checked_ids("query_segment_ids", query_ids, (*sizes.batch, sizes.queries))
    if key_ids is None:
        key_ids = query_ids
    key_ids = _checked_ids("key_value_segment_ids", key_ids, (*sizes.batch, sizes.keys))
    if arguments.array_module(query_ids, key_ids) is np:
        fit = _fits_int32(query_ids) and _fits_int32(key_ids)
        return [query_ids, key_ids] if fit else _ranks(query_ids, key_ids)
    _require_comparable("query_segment_ids", query_ids)
    _require_comparable("key_value_segment_ids", key_ids)
    return [query_ids, key_ids]


def segment_tables(query_ids: Any, key_ids: Any, sizes: Sizes) -> dict[str, jax.Array]:
    """int32 [..., K, T] and [..., K, S]. A query sees a key exactly when their ids are equal."""
    query_ids, key_ids = checked_segments(query_ids, key_ids, sizes)
    if not (_fits_int32(query_ids) and _fits_int32(key_ids)):
        query_ids, key_ids = sharding.left_to_xla(_ranks, query_ids, key_ids)

    def table(ids: AnyArray, padding: int) -> jax.Array:
        marked = arguments.array_module(ids).where(ids < 0, np.int32(padding), ids.astype(np.int32))
        return jnp.broadcast_to(marked[..., None, :], (*sizes.batch, sizes.kv_heads, ids.shape[-1]))

    return {
        "query_segments": table(query_ids, _QUERY_PADDING),
        "key_segments": table(key_ids, _KEY_PADDING),
    }


def array_tables(
    sizes: Sizes, mask: Any, query_segment_ids: Any, key_value_segment_ids: Any, **_: Any
) -> dict[str, jax.Array]:
    """Those of the mask array and the segment ids that are given, by field."""
    tables = {} if mask is None else {"mask": mask_array(mask, sizes)}
    if query_segment_ids is not None or key_value_segment_ids is not None:
        tables |= segment_tables(query_segment_ids, key_value_segment_ids, sizes)
    return tables
