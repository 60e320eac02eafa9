"""A step in plain JAX, for any platform: an append, and attention that reads the cache."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_gqa._attention import score
from jax_gqa._attention.backends import plain
from jax_gqa._attention.spec import CacheInputs, Outputs, group_heads
from jax_gqa._cache import admission, rotary, storage
from jax_gqa._cache.admission import Rows
from jax_gqa._cache.spec import Appended, State, Step, StepSpec, Stored, may_be_shared
from jax_gqa._cache.storage import Index
from jax_gqa._core import meshes
from jax_gqa._core.arguments import wide_dtype

_BLOCK_KEYS = 128
OF_THE_CACHE = ("key", "value", "key_scales", "value_scales", "layer", "page_table")


def positions_of(step: Step) -> Array:
    """int32 [B, T]: the tokens' rotary positions."""
    if step.positions is not None:
        return step.positions
    rows = Rows.of(step, step.query_shape[1])
    return rows.spread(admission.offset_of(admission.one_layer(step))) + rows.token


def rotary_start(step: Step, tables: rotary.Rotary) -> int:
    """The first channel that turns. In a latent cache the values come first, and the rest turn."""
    pairs = jax.tree.leaves(tables)[0].shape[-1]
    return step.query_shape[-1] - 2 * pairs if step.value_cache is None else 0


def rotated(step: Step, spec: StepSpec) -> Step:
    """With the query and the key rotated, each in its own type."""
    if not step.rotary:
        return step
    tables, positions = spec.rotary.unflatten(step.rotary), positions_of(step)
    start = rotary_start(step, tables)

    def turned(name: str, x: Array) -> Array:
        if name not in ("query", "key"):
            return x
        return jnp.concatenate(
            [x[..., :start], rotary.rotated(x[..., start:], tables, positions)], 3
        )

    return step.map(turned).replace(rotary=(), positions=None)


def append(step: Step, spec: StepSpec) -> Appended:
    step, dtype, stored = step.unpacked(), step.tokens.dtype, step.key_cache.dtype
    request, rows = admission.one_layer(step), Rows.of(step, step.query_shape[1])
    goes_on = admission.admitted(request, spec)
    added, factors = jnp.where(goes_on, request.new_lengths, 0), storage.fixed_factors(step)
    # What is scaled afterwards is rounded only then.
    widened = ["key", "value"] * (stored != dtype) + ["query"] * ("query_factors" in factors)
    step = rotated(step.map(lambda name, x: x.astype(np.float32) if name in widened else x), spec)
    query, state = step.query, State.of(step).named()
    if "query_factors" in factors:
        query *= factors["query_factors"].repeat(query.shape[2] // step.kv_heads, 0)[None, None]

    index = Index.of(step, rows.spread(request.lengths) + rows.token, rows.owner)
    index = index.only(rows.are_among(added))
    for name in filter(step.named().__contains__, ("key", "value")):
        new = getattr(step, name)
        if factors:
            new = storage.rounded(new * factors[f"{name}_factors"][None, None], stored)
        elif stored != dtype:
            new, scales = storage.with_own_scales(new, stored)
            state[f"{name}_scales"] = index.write(state[f"{name}_scales"], scales)
        state[f"{name}_cache"] = index.write(state[f"{name}_cache"], new)
    if not step.read_only:
        added = jnp.where(admission.is_layer(step), added[:, None], 0)
        state["lengths"] += added.reshape(step.lengths.shape)

    bounds, offset = (
        jnp.broadcast_to(x[:, None], (x.shape[0], step.kv_heads, *x.shape[1:]))
        for x in admission.bounds_of(request, spec, goes_on)
    )
    return Appended(**state, query=query.astype(dtype), bounds=bounds, query_offset=offset)


def attention_inputs(step: Step, appended: Appended, spec: StepSpec) -> CacheInputs:
    """Of the call that reads the cache once the new tokens are in it. They lead with [B, K]."""
    leading, stored = appended.query_offset.shape, Stored.of(appended).named()
    if spec.sharded:  # a reader may take a finer split than the cache has, which must not move it
        stored = jax.tree.map(meshes.forward_only, stored)
    query = step.query if appended.query is None else appended.query
    tables = {name: x for name, x in step.named().items() if name in score.PER_HEAD}
    tables = {name: x.reshape(step.kv_heads, -1) for name, x in tables.items()}
    if step.fixed_key_scale is not None:
        scale = spec.scale if step.scale is None else step.scale
        tables["scale"] = scale * step.fixed_key_scale.max(axis=1)
    elif step.scale is not None:
        tables["scale"] = step.scale
    return CacheInputs.of(
        **{name: jnp.broadcast_to(x, (*leading, *x.shape[1:])) for name, x in tables.items()},
        **{name.removesuffix("_cache"): x for name, x in stored.items()},
        query=None if query is None else group_heads(query, step.kv_heads),
        packed=step.packed if query is None else None,
        token_starts=step.token_starts,
        layer=step.layer,
        page_table=step.page_table,
        bounds=appended.bounds,
        score_aux=step.score_aux,
        mask_aux=step.mask_aux,
        tiles=step.tiles,
        query_offset=None if step.slopes is None else appended.query_offset,
    )


def _attend(
    step: Step, inputs: CacheInputs, spec: StepSpec, first_row: Array, owner: Array | None = None
) -> Outputs:
    """Reads a block of keys at a time, from each sequence's first visible key, and stops at the
    longest sequence's end. So its time follows the valid lengths, and no cache is gathered whole.

    The query's rows are those from `first_row` on, of the sequences `owner`. Both are [B, 1].
    """
    wide, block_keys = wide_dtype(inputs.query.dtype), min(_BLOCK_KEYS, step.capacity)
    count, end, low, _ = jnp.unstack(inputs.bounds[:, :1], axis=-1)  # [B, 1]
    first = jnp.maximum(low + first_row, 0)
    blocks = jnp.where(count > first_row, (end - first + block_keys - 1) // block_keys, 0).max()
    query = inputs.query if inputs.key.dtype == inputs.query.dtype else inputs.query.astype(wide)

    def product(axes: str, left: Array, right: Array) -> Array:
        return jnp.einsum(axes, left, right, precision=spec.precision, preferred_element_type=wide)

    def read(index: Index, cache: Array, scales: Array | None) -> Array:
        tokens = index.read(cache).astype(query.dtype)
        return tokens if scales is None else tokens * index.read(scales)[..., None]

    def add_block(number: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        weighted, total, row_max = sums  # w @ value, the sum of w, and the maximum in w
        start = first + number * block_keys
        keys = start + jnp.arange(block_keys, dtype=np.int32)[None]
        index = Index.of(step, keys, owner)
        key = value = read(index, inputs.key, inputs.key_scales)
        if inputs.value is not None:
            value = read(index, inputs.value, inputs.value_scales)
        # A weight of 0 would not stop NaN in an unused slot.
        value = jnp.where((keys < end)[:, None, :, None], value[..., : spec.value_dim], 0)
        block = inputs.replace(  # as a call of its own, whose keys are numbered from 0
            bounds=inputs.bounds - start[..., None] * np.array([[[0, 1, 1, 1]]], np.int32),
            query_offset=None if inputs.query_offset is None else inputs.query_offset - start,
            scale=None if inputs.scale is None else inputs.scale[..., None, None, None],
        )
        row, column = (x[..., None, None, None] for x in (first_row, start))
        row += lax.broadcasted_iota(np.int32, (1, 1, 1, query.shape[-2], 1), 3)
        products = product("bkgtd,bksd->bkgts", query, key)
        scores = plain.scores_of(products, block, spec, step.query_shape[1], row, column)
        new_max = jnp.maximum(row_max, scores.max(axis=-1))
        reference = jnp.where(new_max == -np.inf, 0, new_max)
        weights, shrink = jnp.exp(scores - reference[..., None]), jnp.exp(row_max - reference)
        added = product("bkgts,bksd->bkgtd", weights.astype(value.dtype), value)
        return weighted * shrink[..., None] + added, total * shrink + weights.sum(axis=-1), new_max

    rows = query.shape[:-1]
    weighted = jnp.zeros((*rows, spec.value_dim), wide)
    nothing = weighted, jnp.zeros(rows, wide), jnp.full(rows, -np.inf, wide)
    return plain.normalised(inputs, spec, *lax.fori_loop(jnp.int32(0), blocks, add_block, nothing))


def _attend_packed(step: Step, inputs: CacheInputs, spec: StepSpec, starts: Array) -> Outputs:
    """Each sequence's rows are cut into tiles of the mean count, which makes at most 2B tiles.

    Those are attended to as a batch, so memory and time follow the tokens, and not B x tokens.
    """
    batch, tokens, counts = step.lengths.shape[0], step.query_shape[1], jnp.diff(starts)
    size = -(-tokens // batch) if isinstance(batch, int) else min(tokens, _BLOCK_KEYS)
    first_tiles = jnp.cumulative_sum(-(-counts // size), dtype=np.int32, include_initial=True)
    tiles = Rows.of(step.replace(token_starts=first_tiles), batch + tokens // size)
    assert tiles.owner is not None
    owner, first_row = tiles.owner.T, tiles.token.T * size  # [tiles, 1]

    def of_tiles(name: str, array: Array) -> Array:
        if name == "query":
            taken = starts[owner] + first_row + jnp.arange(size, dtype=np.int32)[None]
            return jnp.moveaxis(jnp.take(array[0], taken, axis=2, mode="clip"), 2, 0)
        is_shared = name in OF_THE_CACHE or (may_be_shared(name) and array.shape[0] == 1)
        return array if is_shared else array[owner[:, 0]]

    inputs = inputs.replace(token_starts=None, tiles=None).map(of_tiles)
    outputs, rows = _attend(step, inputs, spec, first_row, owner), Rows.of(step, tokens)
    tile, is_real = rows.spread(first_tiles) + rows.token // size, rows.are_among(counts)

    def of_rows(name: str, array: Array) -> Array:
        taken = array.at[tile, :, :, rows.token % size].get(mode="clip")  # [1, T, K, G, ...]
        real = lax.expand_dims(is_real, range(2, taken.ndim))
        return jnp.moveaxis(jnp.where(real, taken, -np.inf if name == "row_max" else 0), 1, 3)

    return outputs.map(of_rows)


def run(step: Step, spec: StepSpec) -> tuple[Appended, Outputs]:
    appended = append(step, spec)
    inputs = attention_inputs(step, appended, spec)
    if step.token_starts is None:
        outputs = _attend(step, inputs, spec, jnp.zeros((1, 1), np.int32))
    else:
        outputs = _attend_packed(step, inputs, spec, step.token_starts)
    refused = admission.refused_rows(step, appended.bounds)[..., None]
    return appended, outputs.replace(output=jnp.where(refused, np.nan, outputs.output))
