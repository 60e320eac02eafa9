"""`jax_gqa.ring_attention`, and the token order that evens out its causal work."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gqa._attention import api, derivatives, dropout, grouping, sharding
from jax_gqa._attention import mask as masks
from jax_gqa._attention.backends import plain
from jax_gqa._attention.derivatives import Results
from jax_gqa._attention.mods import MaskMod, ScoreMod
from jax_gqa._attention.sharding import AxisName, Names
from jax_gqa._attention.spec import MAX_LENGTH, Options, Sizes, Spec, group_heads, ungroup_heads
from jax_gqa._core import arguments, meshes
from jax_gqa._ring import passes
from jax_gqa._ring.route import Route

ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: None = None,
    mask: None = None,
    *,
    axis_name: AxisName,
    layout: Literal["contiguous", "zigzag"] = "contiguous",
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    implementation: Literal["native", "cudnn", "xla"] | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike | None = None,
    query_segment_ids: ArrayLike | None = None,
    key_value_segment_ids: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    dropout_rate: ArrayLike = 0.0,
    dropout_rng: ArrayLike | None = None,
    dropout_seed: ArrayLike | None = None,
    dropout_offset: ArrayLike = 0,
    broadcast_dropout: bool = False,
    batch_axis_name: AxisName | None = None,
    head_axis_name: AxisName | None = None,
    reproducible: bool = False,
    batch_invariant: bool = False,
    return_max_logit: bool = False,
    checkpoint_name: str | None = None,
    forward_mode: bool = False,
    compute_dtype: DTypeLike | None = None,
) -> Any:
    """`attention` over a sequence that is split across devices, inside `shard_map` or `pmap`.

    Each shard keeps its queries while the keys and values pass round a ring, so its memory is
    linear in its own length. The result is this shard's part of what `attention` gives on the whole
    sequence. That includes the dropout mask, if the call names the axes that split batch and heads.

    Args:
        query, key, value: This shard's [B, T, N, D], [B, S, K, D] and [B, S, K, Dv]. `shard_map`
            raises if one is not split. `pmap`, `vmap` and `check_vma=False` cannot tell, and take
            the copies for parts of a longer sequence.
        bias, mask: Must be None, because each shard's part would grow with the whole length.
        axis_name: The mapped axis that splits the sequence, or a tuple of a `shard_map`'s axes,
            major first. A named `vmap` axis runs the ring on one device.
        layout: With "contiguous", shard r of n holds the r-th part of the sequence. With "zigzag"
            it holds chunks r and 2n - 1 - r of 2n, which evens out causal work; see `zigzag`.
            With dropout, a part or chunk must be a multiple of 32 tokens: pad, and pass lengths.
        implementation: In reverse mode "xla" keeps every step, so memory follows the whole length.
        batch_invariant: Must be False, because the shards decide where a row's sums are split.
        compute_dtype: Must be None, because a ring has no float8 steps.

    The other arguments are those of `attention`. Lengths, windows and `query_offset` count tokens
    of the whole sequence in its true order, as do `q_idx` and `kv_idx`, so the arrays that a
    `score_mod` or `mask_mod` indexes are whole. Segment ids are sharded and ordered as tokens are.

    Example:
        >>> ring = functools.partial(ring_attention, axis_name="tokens", is_causal=True)
        >>> split = jax.P(None, "tokens")
        >>> output = jax.shard_map(ring, mesh=mesh, in_specs=split, out_specs=split)(q, k, v)
    """
    given = dict(locals())
    _refuse_per_score_arrays(bias, mask)
    if arguments.flag("batch_invariant", batch_invariant):
        raise ValueError(
            "ring_attention cannot be batch_invariant, because the shards decide where a row's "
            "sums are split. Use jax_gqa.attention on gathered keys and values"
        )
    if compute_dtype is not None:
        raise ValueError(
            "ring_attention takes no compute_dtype, because a ring has no float8 steps. Use "
            "jax_gqa.attention, whose queries may be sharded along the sequence"
        )
    (query, *kv), local, finish = api.checked_tokens(given, in_ring=True)
    tokens = (query, *grouping.repeated_kv(query, *kv))
    local = dataclasses.replace(local, kv_heads=tokens[1].shape[-2])
    other_axes = sum(sharding.checked_names(batch_axis_name, head_axis_name), ())
    route = _checked_route(axis_name, layout, other_axes)
    _require_split(route, tokens)
    whole = _whole_sizes(route, local, dropout.is_on(dropout.checked_rate(dropout_rate)))
    options, spec = api.checked_options("ring_attention", given, tokens, whole, route.names)
    ids = []  # traced ones stay as they came, so that shards agree on them
    if query_segment_ids is not None or key_value_segment_ids is not None:
        ids = masks.checked_segments(query_segment_ids, key_value_segment_ids, local)
    route = _shortened(route, whole, given)
    with jax.disable_jit(False):  # as in `attention`
        return finish(_attend(tokens, [*map(jnp.asarray, ids)], options, spec, route))


def _refuse_per_score_arrays(bias: Any, mask: Any) -> None:
    for name, given, instead in (
        ("bias", bias, "alibi_slopes or score_mod"),
        ("mask", mask, "is_causal, local_window_size, lengths, segment ids or mask_mod"),
    ):
        if given is not None:
            raise ValueError(
                f"ring_attention takes no {name}, which would grow with the whole sequence on "
                f"every shard; got {arguments.describe(given)}. Use {instead}, or "
                "jax_gqa.attention on gathered keys and values"
            )


def _checked_route(axis_name: Any, layout: Any, other_axes: Names) -> Route:
    """The route that visits every shard."""
    arguments.one_of("layout", layout, "contiguous", "zigzag")
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not names or not all(map(sharding.is_bound, names)):
        raise ValueError(
            "axis_name must name the axis of an enclosing shard_map or pmap that splits the "
            f"sequence; got {axis_name!r}"
        )
    if len({*names, *other_axes}) != len(names) + len(other_axes):
        raise ValueError(
            "axis_name, batch_axis_name and head_axis_name may name each axis only once; "
            f"got {axis_name!r} for the sequence and {other_axes!r} for the others"
        )
    if len(names) > 1 and not set(names) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        raise ValueError(f"axis_name may hold several axes only of a shard_map; got {axis_name!r}")
    sizes = tuple(lax.axis_size(name) for name in names)
    return Route(names, sizes, zigzag=layout == "zigzag", lags=range(math.prod(sizes)))


def _require_split(route: Route, tokens: api.Tokens) -> None:
    """Refuses an array that every shard holds whole, which the ring would take for n parts."""
    for argument, array in zip(("query", "key", "value"), tokens, strict=True):
        for name in route.names:
            if sharding.is_replicated(array, name):
                raise ValueError(
                    f"{argument} must be split along its tokens over axis_name {name!r}; got "
                    f"{arguments.describe(array)} that is the same on every shard. Name that axis "
                    f"in its in_specs, or use jax.lax.pcast(x, {name!r}, to='varying') if the "
                    "sequence really repeats"
                )


def _whole_sizes(route: Route, local: Sizes, with_dropout: bool) -> Sizes:
    """The sizes with the whole sequence's lengths, if the shard's lengths suit the route."""
    for name, tokens in (("query", local.queries), ("key", local.keys)):
        if with_dropout and tokens % (route.chunks * dropout.TILE):
            raise ValueError(
                f"with dropout and this layout, {name} must have a multiple of "
                f"{route.chunks * dropout.TILE} tokens on each shard; got {tokens}. Pad the "
                "sequence, and pass its lengths"
            )
        if tokens % route.chunks:
            raise ValueError(
                f"with layout='zigzag', {name} must have an even number of tokens on each shard; "
                f"got {tokens}"
            )
        if tokens * route.shards > MAX_LENGTH:
            raise ValueError(
                f"{name} may have at most {MAX_LENGTH} tokens in all; "
                f"got {tokens} on each of {route.shards} shards"
            )
    return dataclasses.replace(
        local, queries=local.queries * route.shards, keys=local.keys * route.shards
    )


def _shortened(route: Route, whole: Sizes, given: dict[str, Any]) -> Route:
    """Without the transfers that are known at trace time to bring no visible key to any shard."""
    offset = masks.checked_offset(whole, **given)
    diagonals = masks.checked_bounds(whole, offset, **given)[2:]
    is_known = isinstance(offset, np.ndarray) and offset.ndim == 0
    if not (is_known and all(isinstance(x.side, int) for x in diagonals)):
        return route
    if whole.queries != whole.keys or not whole.keys:
        return route
    return route.within_reach(whole.keys // route.shards, *(int(x.clipped()) for x in diagonals))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _attend(
    tokens: api.Tokens, ids: list[jax.Array], options: Options, spec: Spec, route: Route
) -> Results:
    (query, key, value), axis = tokens, tokens[0].ndim - 3
    arrays = {"query": query, "key": key, "value": value}
    if ids:
        key_ids = ids[1][..., None, None] + jnp.zeros_like(key[..., :1], ids[1].dtype)
        arrays |= {"query_ids": ids[0], "key_ids": key_ids}
    for name, x in arrays.items():
        chunks = route.chunks, x.shape[axis] // route.chunks
        arrays[name] = x.reshape(*x.shape[:axis], *chunks, *x.shape[axis + 1 :])
    options = sharding.align_options(options, key.swapaxes(-3, -2))
    options = options.map(
        lambda name, x: jnp.stack([x] * (1 if "_aux" in name else route.chunks), axis)
    )
    shard = meshes.vary_alike(passes.Shard.of(options, **arrays, index=lax.axis_index(route.names)))
    if query.size == 0 or key.size == 0:
        grouped = group_heads(shard.query, key.shape[-2])
        results = api.attend_to_nothing(grouped, value.shape[-1], spec)
        results = results.replace(output=ungroup_heads(results.output))
    elif spec.implementation == "xla":
        results = derivatives.results_of(passes.forward(shard, spec, route, plain.forward), spec)
    else:
        results = derivatives.differentiable(shard, spec, passes.RingPasses(route))
    own_rows: Options = shard
    if spec.returns_lse:
        own_rows = next(passes.calls(route, shard, shard, 0, spec)).replace(sinks=shard.sinks)
    rows = api.ungrouped_statistics(results, own_rows)
    output = results.output.reshape(*query.shape[:-1], value.shape[-1])
    return Results(output=output, **{name: x.reshape(query.shape[:-1]) for name, x in rows.items()})


@functools.cache  # so that jit sees the same function again
def _rearranger(shards: int, axis: int, inverse: bool) -> Callable[[Any], list[Any]]:
    order = np.stack([np.arange(shards), 2 * shards - 1 - np.arange(shards)], axis=1).ravel()
    # JAX remembers this array's type, also if x64 is then switched.
    order = (np.argsort(order) if inverse else order).astype(np.int32)

    def rearrange(x: Any) -> list[Any]:
        # A gather, because jax 0.10.2 can partition a flip along a sharded axis wrongly.
        chunk = x.shape[axis] // len(order)
        chunks = x.reshape(*x.shape[:axis], len(order), chunk, *x.shape[axis + 1 :])
        return [chunks.take(order, axis, mode="clip").reshape(x.shape)]

    return rearrange


def _rearranged(x: Any, shards: int, axis: int, inverse: bool) -> Any:
    x = arguments.unwrapped(x)
    if not isinstance(x, np.ndarray | jax.Array):
        raise arguments.wrong_type("x", "a JAX or NumPy array", x)
    shards = arguments.size("shards", arguments.static_integer("shards", shards))
    axis = arguments.static_integer("axis", axis)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis must be an axis of x, which has shape {x.shape}; got {axis}")
    if x.shape[axis] % (2 * shards):
        wanted = f"a multiple of 2 * shards = {2 * shards} tokens along axis {axis}"
        raise arguments.wrong_shape("x", wanted, x)
    rearrange = _rearranger(shards, axis % x.ndim, inverse)
    return (rearrange(x) if isinstance(x, np.ndarray) else sharding.left_to_xla(rearrange, x))[0]


def zigzag(x: ArrayT, shards: int, axis: int = 1) -> ArrayT:
    """Reorders a whole sequence for `ring_attention(..., layout="zigzag")`.

    Cuts `axis` into 2 * shards chunks, and orders them so that an even split gives shard r the
    chunks r and 2 * shards - 1 - r. Apply it once, before sharding, to tokens, targets, positions
    and segment ids. A NumPy array stays one, and on an Explicit mesh the sharding is kept.

    Example:
        >>> zigzag(np.arange(8), 2, axis=0)
        array([0, 1, 6, 7, 2, 3, 4, 5])
    """
    return _rearranged(x, shards, axis, inverse=False)


def unzigzag(x: ArrayT, shards: int, axis: int = 1) -> ArrayT:
    """The inverse of `zigzag`."""
    return _rearranged(x, shards, axis, inverse=True)
