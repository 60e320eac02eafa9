"""Dropout's arguments, and the mask that they select. The kernels' philox.h is the same stream."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_gqa._attention import mask, sharding
from jax_gqa._attention.spec import Options, Spec
from jax_gqa._core import arguments, meshes
from jax_gqa._core.arguments import AnyArray, wrong_type

TILE = 32  # masks are drawn in squares of this many queries and keys

_ROUNDS = 7
_FACTORS = (np.uint32(0xD2511F53), np.uint32(0xCD9E8D57))
_KEY_STEPS = (np.uint32(0x9E3779B9), np.uint32(0xBB67AE85))
_SEED_STEP = np.uint32(0x9E3779B1)  # odd, so every shard's multiple of it differs
_RESCALES = (256 / np.arange(1, 257)).astype(np.float32)  # by threshold


def _multiply(word: jax.Array, factor: np.uint32) -> tuple[jax.Array, jax.Array]:
    """The high and low halves of the 64-bit product."""
    # From 16-bit pieces, because jax 0.10.2 cannot compile lax.mulhi in a sharded program.
    word_high, word_low = word >> 16, word & 0xFFFF
    factor_high, factor_low = factor >> 16, factor & 0xFFFF
    first = word_high * factor_low + (word_low * factor_low >> 16)
    second = word_low * factor_high + (first & 0xFFFF)
    return word_high * factor_high + (first >> 16) + (second >> 16), word * factor


def philox(words: list[jax.Array], seed_low: jax.Array, seed_high: jax.Array) -> list[jax.Array]:
    """Philox4x32-7 of four uint32 counter words, all broadcast together."""
    for _ in range(_ROUNDS):
        high0, low0 = _multiply(words[0], _FACTORS[0])
        high2, low2 = _multiply(words[2], _FACTORS[1])
        words = [high2 ^ words[1] ^ seed_low, low2, high0 ^ words[3] ^ seed_high, low0]
        seed_low, seed_high = seed_low + _KEY_STEPS[0], seed_high + _KEY_STEPS[1]
    return words


def random_bytes(stream: jax.Array, rows: jax.Array, keys: int) -> jax.Array:
    """uint8 [..., rows, keys] for heads `stream` [..., 6]. `rows` lists them in whole tiles."""
    # One Philox call for each [..., row tile, bit 3 of the row, key].
    seed_low, seed_high, counter_low, counter_high, row_origin, column_origin = (
        stream[..., word, None, None, None] for word in range(6)
    )

    def along(axis: int, size: int) -> jax.Array:
        shape = [1] * seed_low.ndim
        shape[axis] = size
        return jnp.arange(size, dtype=np.uint32).reshape(shape)

    key = along(-1, keys)
    low = counter_low + key % TILE + TILE * along(-2, 2)
    high = counter_high + (low < counter_low).astype(np.uint32)
    firsts = lax.broadcast_to_rank(rows[::TILE, None, None], seed_low.ndim).astype(np.uint32)
    row_tile = row_origin + firsts // TILE
    words = philox([low, high, row_tile, column_origin + key // TILE], seed_low, seed_high)

    # A row's bits, high to low: tile, which word pair, bit 3, which word, which byte.
    pairs = jnp.stack([jnp.stack(words[:2], axis=-2), jnp.stack(words[2:], axis=-2)], axis=-4)
    shifts = lax.broadcast(np.arange(0, 32, 8, dtype=np.uint32)[:, None], (1,) * (pairs.ndim - 1))
    tiles = (pairs[..., None, :] >> shifts).astype(np.uint8)
    return lax.collapse(tiles, stream.ndim - 1, -1)[..., : len(rows), :]


def checked_rate(dropout_rate: Any) -> float | jax.Array:
    """An array only if it is traced."""
    if isinstance(traced := arguments.unwrapped(dropout_rate), jax.core.Tracer):
        if traced.size != 1 or not jnp.isdtype(traced.dtype, ("real floating", "integral")):
            raise wrong_type("dropout_rate", "a real scalar", traced)
        return meshes.replicated(traced.reshape(()).astype(np.float32))
    rate = arguments.static_number("dropout_rate", dropout_rate)
    if not (0 <= rate < 1 and np.float32(rate) < 1):
        raise ValueError(f"dropout_rate must be at least 0 and below 1 in float32; got {rate}")
    return rate


def is_on(rate: float | jax.Array) -> bool:
    return isinstance(rate, jax.Array) or rate > 0


def keep_rule(rate: float) -> tuple[int, float]:
    """(threshold, rescale): keep an entry whose byte is <= threshold, and multiply by rescale.

    The rescale is the inverse of the true chance to be kept, so the mean does not change.
    """
    threshold = int(np.floor((np.float32(1) - np.float32(rate)) * np.float32(255)))
    return threshold, float(_RESCALES[threshold])


def traced_rule(rate: jax.Array) -> AnyArray:
    """`keep_rule` as uint32 [2]. A rate out of range cannot raise, so it rescales by NaN."""
    is_valid = (rate >= 0) & (rate < 1)
    threshold = jnp.floor((1 - jnp.where(is_valid, rate, 1)) * 255).astype(np.uint32)
    # Looked up, because a GPU's division may round otherwise.
    rescale = jnp.where(is_valid, jnp.asarray(_RESCALES).at[threshold].get(mode="clip"), np.nan)
    return arguments.stack_fields(threshold, lax.bitcast_convert_type(rescale, np.uint32))


def rule_of(options: Options, spec: Spec) -> tuple[Any, Any]:
    """(threshold, rescale), which broadcast to [..., K, G, T, S]."""
    if options.dropout_rule is None:
        threshold, rescale = keep_rule(spec.dropout_rate)
        return np.uint8(threshold), rescale
    first, second = (options.dropout_rule[..., i, None, None, None] for i in range(2))
    return first.astype(np.uint8), lax.bitcast_convert_type(second, np.float32)


def _two_words(name: str, value: Any) -> AnyArray:
    """A 64-bit seed or offset as uint32 [2], low word first."""
    value = arguments.unwrapped(value)
    if isinstance(value, int) and not isinstance(value, bool):
        if not 0 <= value < 2**64:
            raise ValueError(f"{name} must be at least 0 and below 2**64; got {value}")
        return np.array([value % 2**32, value >> 32], np.uint32)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        xp = jnp if isinstance(value, jax.Array) else np
        if value.shape == (2,) and value.dtype == np.uint32:
            return xp.asarray(value)
        if value.shape == () and jnp.issubdtype(value.dtype, jnp.integer):
            bits = value.astype(f"uint{8 * value.dtype.itemsize}")
            high = bits >> 32 if bits.dtype == np.uint64 else xp.zeros_like(bits)
            return arguments.stack_fields(bits, high).astype(np.uint32)
    raise wrong_type(name, "an int, an integer scalar or uint32[2]", value)


def _seed_words(dropout_rng: Any, dropout_seed: Any) -> AnyArray:
    if (dropout_rng is None) == (dropout_seed is None):
        raise ValueError(
            "a dropout_rate that is above 0 or traced needs exactly one of dropout_rng and "
            f"dropout_seed; got {'neither' if dropout_rng is None else 'both'}"
        )
    if dropout_rng is None:
        return _two_words("dropout_seed", dropout_seed)
    try:
        return jax.random.bits(arguments.unwrapped(dropout_rng), (2,), np.uint32)
    except (TypeError, ValueError) as error:
        wanted = "one JAX key, such as jax.random.key(0)"
        raise wrong_type("dropout_rng", wanted, dropout_rng) from error


def _global_head_index(
    heads: tuple[int, ...], batch_names: sharding.Names, head_names: sharding.Names
) -> AnyArray:
    """uint32 [..., K, G]: b * N + n, counted over all the shards."""
    batch_shard, _ = sharding.position(batch_names)
    head_shard, head_shards = sharding.position(head_names)
    xp = arguments.array_module(batch_shard, head_shard, shape=heads)

    def count(shard: Any, shape: tuple[int, ...]) -> AnyArray:
        size = math.prod(shape)
        return shard * xp.asarray(size, np.uint32) + xp.arange(size, dtype=np.uint32).reshape(shape)

    all_heads = xp.asarray(head_shards * math.prod(heads[-2:]), np.uint32)
    of_head = count(head_shard, (*[1] * len(heads[:-2]), *heads[-2:]))
    return count(batch_shard, (*heads[:-2], 1, 1)) * all_heads + of_head


def make_stream(
    heads: tuple[int, ...],
    *,
    dropout_rng: Any,
    dropout_seed: Any,
    dropout_offset: Any,
    broadcast_dropout: Any,
    batch_axis_name: Any = None,
    head_axis_name: Any = None,
    ring_names: sharding.Names = (),
    tokens: Sequence[jax.Array] = (),
    **_: Any,
) -> AnyArray:
    """uint32 [*heads, 6]: each head's seed, first counter, and row and column origins in tiles.

    `heads` is [..., K, G]. The table is sharded with the queries, which is what makes a head's mask
    independent of the device that computes it. Named axes split the first batch axis and the heads.
    Along any other axis that splits `tokens`, each shard gets a seed of its own.
    """
    batch_names, head_names = sharding.checked_names(batch_axis_name, head_axis_name)
    seed = _seed_words(dropout_rng, dropout_seed)
    named = (*batch_names, *head_names, *ring_names)
    all_named = batch_axis_name is not None or head_axis_name is not None
    unnamed = sharding.unnamed_axes(tokens, seed, named, all_named) if tokens else ()
    seed_high = seed[1] ^ (sharding.position(unnamed)[0] * _SEED_STEP)
    offset = _two_words("dropout_offset", dropout_offset)
    if arguments.flag("broadcast_dropout", broadcast_dropout):
        index = arguments.array_module(shape=heads).zeros(heads, np.uint32)
    else:
        index = _global_head_index(heads, batch_names, head_names)
    low = offset[0] + (index << 6)
    high = offset[1] + (index >> 26) + (low < offset[0]).astype(np.uint32)
    origin = np.uint32(0)
    return arguments.stack_fields(seed[0], seed_high, low, high, origin, origin)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw_mask(stream: AnyArray, queries: int, keys: int, rate: ArrayLike) -> jax.Array:
    threshold, rescale = traced_rule(jnp.asarray(rate))
    is_valid = ~jnp.isnan(lax.bitcast_convert_type(rescale, np.float32))
    drawn = random_bytes(jnp.asarray(stream), jnp.arange(queries, dtype=np.int32), keys)
    return (drawn <= threshold.astype(np.uint8)) & is_valid


def dropout_mask(
    shape: Sequence[int],
    dropout_rate: ArrayLike,
    *,
    dropout_rng: ArrayLike | None = None,
    dropout_seed: ArrayLike | None = None,
    dropout_offset: ArrayLike = 0,
    broadcast_dropout: bool = False,
) -> jax.Array:
    """The mask that `attention` applies when given the same dropout arguments.

    `attention` never builds this array; it is for tests and reference implementations. It keeps a
    weight with probability c = (floor(255 * (1 - dropout_rate)) + 1) / 256, and divides it by c.
    Inside `shard_map` or `pmap`, it is the whole mask of a call that names its axes.

    Args:
        shape: (B, N, T, S), with as many batch axes as the attention call has.
        dropout_rate: If it is traced and out of range, nothing is kept.

    Returns:
        A bool array of that shape, True where the weight is kept.

    Example:
        >>> dropout_mask((2, 8, 128, 128), 0.1, dropout_seed=7).shape
        (2, 8, 128, 128)
    """
    given = dict(locals())
    shape = mask.checked_shape(shape)
    rate = checked_rate(dropout_rate)
    if not is_on(rate):
        return jnp.ones(shape, bool)
    stream = make_stream((*shape[:-2], 1), **given)
    return _draw_mask(stream[..., 0, :], *shape[-2:], jnp.float32(rate))
