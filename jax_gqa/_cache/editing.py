"""What the methods of a cache do to its arrays, in plain JAX. A donated cache is changed in place.

A compiled method cannot raise. A sequence that it cannot serve gets a length of -1, and so every
step refuses it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_gqa._cache import admission, op
from jax_gqa._cache.spec import STORED, Request, Rules, Stored
from jax_gqa._cache.storage import Index
from jax_gqa._core import compat, meshes

Changes = dict[str, Array]  # by the names of a Request's fields
Edit = Callable[..., Changes]

_LOST = -1
_BLOCK_SLOTS = 256


def _edit(function: Edit) -> Edit:
    """Jits it. Its indexing is left to XLA on an Explicit mesh, and each array keeps its split."""

    @jax.jit
    @functools.wraps(function)
    def edit(cache: Request, *arguments: Array) -> Changes:
        types = jax.tree.map(jax.typeof, (cache, *arguments))
        if not (mesh := meshes.mesh_of(types)).explicit_axes:
            return function(cache, *arguments)
        with meshes.no_mesh():
            names = jax.eval_shape(function, *jax.tree.map(meshes.bare, types))
        shardings = {x: meshes.sharding_of(mesh, meshes.split_of(getattr(cache, x))) for x in names}
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes)
            return automatic(cache, *arguments, out_sharding=shardings)

    return edit


@jax.jit
def after_drop(lengths: Array, counts: Array) -> Array:
    counts = meshes.split_like(jnp.expand_dims(counts, range(1, lengths.ndim)), lengths, axes=1)
    return lengths - jnp.maximum(jnp.minimum(counts, lengths), 0)


@functools.partial(jax.jit, static_argnums=1)
def admits(request: Request, rules: Rules) -> Array:
    request = op.beside_the_cache(request)
    request = request.replace(new_lengths=jnp.maximum(request.new_lengths, np.int32(0)))

    def in_layer(lengths: Array, oldest: Array | None) -> Array:
        layer = request.replace(lengths=lengths, oldest=oldest)
        holds = oldest is None or admission.holds_its_window(layer, oldest)
        return admission.admitted(layer, rules) & holds

    if request.lengths.ndim == 1:
        return in_layer(request.lengths, request.oldest)
    return jax.vmap(in_layer, 1)(request.lengths, request.oldest).all(axis=0)


@_edit
def keep(cache: Request, kept: Array) -> Changes:
    batch, count = kept.shape
    layers = 1 if cache.lengths.ndim == 1 else cache.lengths.shape[1]
    lengths = cache.lengths.reshape(batch, layers, 1)
    lengths = jnp.where((lengths >= 0) & (lengths <= cache.longest), lengths, 0)
    source = lengths - count + jnp.arange(count, dtype=np.int32)[None, None]  # [B, L, T]
    is_dropped = (source >= 0) & ~kept[:, None]
    target = source - jnp.cumsum(is_dropped, axis=2, dtype=np.int32)
    moves = kept[:, None] & (target < source)
    written = jnp.where(moves, target, cache.longest).min(axis=2, initial=cache.longest)

    remaining = cache.lengths.reshape(batch, layers) - is_dropped.sum(axis=2, dtype=np.int32)
    is_lost = jnp.zeros(batch, bool)
    if cache.oldest is not None:
        is_lost = (written < cache.oldest.reshape(batch, layers)).any(axis=1)
    if cache.paged:
        first = admission.first_key(cache, jnp.minimum(written, remaining).min(axis=1))
        _, is_lost = admission.page_faults(cache, first, written.min(1), lengths.max(axis=(1, 2)))
    remaining = jnp.where(is_lost[:, None], _LOST, remaining).reshape(cache.lengths.shape)

    if cache.lengths.ndim == 2:  # all layers' tokens are indexed as one row
        cache = cache.replace(layer=jnp.arange(layers, dtype=np.int32).repeat(count)[None])
    read, write = (Index.of(cache, lax.collapse(x, 1)) for x in (source, target))
    write = write.only(lax.collapse(moves, 1) & ~is_lost[:, None])
    stored = Stored.of(cache).named()
    moved = {name: write.write(x, read.read(x).swapaxes(1, 2)) for name, x in stored.items()}
    return moved | {"lengths": remaining}


def _permuted(array: Array, indices: Array, axis: int, end: Array) -> Array:
    """array[indices] below slot `end`, a block at a time, so that there is no second cache."""
    slots = array.shape[axis]
    size = min(_BLOCK_SLOTS, slots)

    def move(number: Array, array: Array) -> Array:
        start = jnp.minimum(number * size, slots - size)  # the last block overlaps the one before
        block = lax.dynamic_slice_in_dim(array, start, size, axis)
        is_new = lax.broadcasted_iota(np.int32, block.shape, axis) + start >= number * size
        block = jnp.where(is_new, block[indices], block)
        return lax.dynamic_update_slice_in_dim(array, block, start, axis)

    blocks = -(-jnp.clip(end, 0, slots) // size)
    in_place = functools.partial(lax.fori_loop, jnp.int32(0), blocks, move)
    on_a_cpu = (lambda x: x[indices]) if compat.cpu_widens(array.dtype) else in_place
    return lax.platform_dependent(array, cpu=on_a_cpu, default=in_place)


@_edit
def select(cache: Request, indices: Array) -> Changes:
    batch, arrays = cache.lengths.shape[0], cache.named()
    exists, indices = (indices >= 0) & (indices < batch), jnp.clip(indices, 0, batch - 1)
    changes = {x: arrays[x][indices] for x in arrays if cache.sharded_axes(x)[:1] == ("batch",)}
    if not cache.paged and indices.shape == (batch,):
        place = indices, cache.key_cache.ndim - 2, changes["lengths"].max(initial=0)
        changes |= {name: _permuted(arrays[name], *place) for name in STORED if name in arrays}
    exists = jnp.expand_dims(exists, range(1, cache.lengths.ndim))
    return changes | {"lengths": jnp.where(exists, changes["lengths"], _LOST)}


@_edit
def copy_pages(cache: Request, source: Array, target: Array) -> Changes:
    before = (slice(None),) * (cache.key_cache.ndim - 3)  # heads and layers
    target = jnp.where((source >= 0) & (source < cache.key_cache.shape[-3]), target, -1)

    def copied(array: Any) -> Array:
        pages = array.at[*before, source].get(mode="clip")
        return array.at[*before, target].set(pages, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(copied, Stored.of(cache).named())
