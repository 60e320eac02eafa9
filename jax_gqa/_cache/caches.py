"""`KVCache` and `PagedKVCache`.

A cache's fields are a stored format. The constructors check nothing, because JAX also builds
pytrees from shardings, shapes and None; `cached_attention` and the methods check the fields.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec, Sharding
from jax.typing import ArrayLike, DTypeLike

from jax_gqa._cache import allocation, checks, editing, pytrees
from jax_gqa._cache import rotary as rotary_tables
from jax_gqa._cache.rotary import Rotary
from jax_gqa._cache.spec import FIELDS, Rules
from jax_gqa._core import arguments

Window = ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None


class _Cache:
    """The methods of both kinds of cache."""

    def replace(self, **fields: Any) -> Self:
        """A cache with these fields swapped, integers as int32. It shares the others' memory."""
        for name in fields.keys() & {"lengths", "page_table", "oldest"}:  # a carry keeps its types
            dtype = fields[name].dtype if isinstance(fields[name], np.ndarray | jax.Array) else bool
            if isinstance(fields[name], list) or jnp.issubdtype(dtype, jnp.integer):
                fields[name] = checks.int32_array(name, fields[name])
        return pytrees.replaced(self, **fields)

    def _with(self, arrays: Mapping[str, jax.Array]) -> Self:
        """By the names that a step gives the fields."""
        return self.replace(**{FIELDS[name]: array for name, array in arrays.items()})

    def drop(self, counts: ArrayLike) -> Self:
        """The cache without each sequence's last tokens, in every layer. It shares the memory.

        A circular cache may by then have overwritten keys that the next step needs, which refuses
        the sequence. Dropping tokens of the last step alone is always safe.

        Args:
            counts: An int or [B], clamped to [0, the sequence's length].
        """
        lengths = checks.lengths_array(self)
        counts = checks.counts_array("counts", counts, lengths.shape[:1])
        return self.replace(lengths=editing.after_drop(lengths, counts))

    def keep(self, kept: ArrayLike, *, local_window_size: Window = None) -> Self:
        """The cache with only the marked ones of each sequence's last T tokens, closed up.

        It acts on every layer. Keys move as they were rotated, so give a draft tree's tokens their
        depths as `positions`. Under `jit` a donated cache is changed in place.

        A sequence whose tokens cannot move gets a length of -1, which every step refuses, and
        nothing of it is written. That is if a page that they move in is missing or holds another
        sequence's tokens too, or if a circular cache has already overwritten their places. Unlike
        a step, it counts the pages of idle sequences, so set a finished one's length to 0.

        Args:
            kept: bool [B, T]. Column T - 1 is a sequence's last token, and columns before its first
                are ignored. A row of True leaves a sequence as it is.
            local_window_size: The steps' window, if pages behind it have been given away.
        """
        stored = checks.stored_arrays(self)
        kept = checks.marks_array("kept", kept, {"B": stored.lengths.shape[0]})
        stored = stored.replace(window=checks.window_array(local_window_size))
        return self._with(editing.keep(stored, kept)) if kept.size else self

    def select(self, indices: ArrayLike) -> Self:
        """The cache of these sequences, in this order, as for beam search.

        A `KVCache` copies their tokens: under `jit` in place, if it is donated and keeps its batch
        size. A `PagedKVCache` copies only rows of its table. Steps then refuse to write a page that
        two active sequences share, until `copy_pages` has given each its own.

        Args:
            indices: [n], from 0 to B - 1, and they may repeat. In a JAX array, any other gives a
                sequence of length -1, which every step refuses.
        """
        stored = checks.stored_arrays(self)
        indices = checks.indices_array("indices", indices, 0, stored.lengths.shape[0])
        return self._with(editing.select(stored, indices))

    def admits(
        self,
        new_lengths: ArrayLike,
        *,
        rotary: Rotary | None = None,
        local_window_size: Window = None,
    ) -> jax.Array:
        """bool [B]: whether every layer has room and pages for a step of `cached_attention`.

        It is False for the sequences that the step would refuse.

        Args:
            new_lengths: An int or [B]: the tokens that each sequence would add. 0 leaves it idle.
            rotary: The step's tables, if a sequence could outgrow them at its default positions.
            local_window_size: The step's window, if pages behind it have been given away. A
                circular cache needs it.
        """
        stored, positions = checks.stored_arrays(self), None
        checks.require_window_fits(stored, local_window_size, tokens=1)
        if rotary is not None:
            rotary = rotary_tables.checked(rotary, stored.key_cache.shape[-1])
            positions = rotary_tables.num_positions(rotary)
        request = stored.replace(
            new_lengths=checks.counts_array("new_lengths", new_lengths, stored.lengths.shape[:1]),
            window=checks.window_array(local_window_size),
        )
        return editing.admits(request, Rules(rotary_positions=positions))


@pytrees.register(released=3)
@dataclasses.dataclass(frozen=True, eq=False)
class KVCache(_Cache):
    """The keys and values of B sequences, with room for C tokens each. A pytree.

    Slots from a sequence's length on may hold anything, so `drop` only lowers a length, and
    setting it to 0 frees the sequence. The fields from `key_scale` on are None unless they apply.
    A cache can be donated only if `key` and `value` are separate arrays, as `create` makes them.

    Attributes:
        key: [B, K, C, D], or [B, K, L, C, D] for L layers. Keys are stored rotated.
        value: [B, K, C, Dv], or [B, K, L, C, Dv]. None in a latent cache.
        lengths: int32 [B], or [B, L]: how many tokens each sequence has.
        key_scale: In an 8-bit cache, float32: a key is `key * key_scale`. It has the shape of `key`
            less the last axis, or if it is fixed, [K, 1] or [K, D].
        value_scale: Likewise.
        value_head_dim: In a latent cache, Dv. It is static.
        oldest: In a circular cache, int32 like `lengths`: earlier tokens have been overwritten.
            Token j is in slot `j % C`.
    """

    __module__ = "jax_gqa"

    key: jax.Array
    value: jax.Array
    lengths: jax.Array
    _: dataclasses.KW_ONLY
    key_scale: jax.Array | None = None
    value_scale: jax.Array | None = None
    value_head_dim: int | None = dataclasses.field(default=None, metadata={"static": True})
    oldest: jax.Array | None = None

    @classmethod
    def create(
        cls,
        batch: int,
        capacity: int,
        kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        *,
        value_head_dim: int | None = None,
        layers: int | None = None,
        sharding: Sharding | PartitionSpec | None = None,
        key_scale: ArrayLike | None = None,
        value_scale: ArrayLike | None = None,
        latent: bool = False,
        circular: bool = False,
    ) -> Self:
        """An empty cache.

        Args:
            dtype: The tokens' type, or `float8_e4m3fn` or `int8` for tokens of 16 or 32 bits. Those
                are rounded as they are appended, each token and head with a scale of its own.
            value_head_dim: Defaults to `head_dim`.
            layers: Holds this many layers, of which `cached_attention(..., layer=)` picks one.
            sharding: Of the keys and values, over their first two axes: batch and KV heads. The
                other fields follow.
            key_scale, value_scale: Fix the scales of an 8-bit cache, for all layers: a positive
                scalar, [K] or [K, D]. What exceeds 448 or 127 times its scale saturates.
            latent: The values are the first `value_head_dim` channels of the keys, as in multi-head
                latent attention. They are stored once, and share the keys' scale.
            circular: For a window layer: the oldest slots are reused, and `lengths` keeps counting.
                The capacity must hold the window's left side and a step's tokens.
        """
        given = dict(locals())
        layer_axis, batch = allocation.layer_axis(layers), arguments.size("batch", batch, least=0)
        capacity = arguments.size("capacity", capacity)
        rows = (batch, arguments.size("kv_heads", kv_heads), *layer_axis, capacity)
        circular = arguments.flag("circular", circular)
        checks.require_addressable(capacity * (1 + circular))
        place = allocation.Place.of(sharding, paged=False)
        fields = allocation.empty_fields(rows, place, **given)
        for name in ("lengths", "oldest")[: 1 + circular]:
            fields[name] = place.zeros((batch, *layer_axis), np.int32, "batch")
        return cls(**fields)


@pytrees.register(released=4)
@dataclasses.dataclass(frozen=True, eq=False)
class PagedKVCache(_Cache):
    """A pool of P pages of keys and values, which a table hands out to B sequences. A pytree.

    Token j of sequence b is in slot `j % page_size` of page `page_table[b, j // page_size]`.
    Entries that a step neither writes nor reads may hold anything: those past the sequence's end,
    those wholly behind its window, and all of an idle sequence's. Sequences may share a page that
    none of them writes to: a step refuses one that would write a page which it, or another active
    sequence, needs elsewhere.

    Attributes:
        key: [K, P, page_size, D], or [K, L, P, page_size, D] for L layers. Keys are stored rotated.
        value: [K, P, page_size, Dv], or [K, L, P, page_size, Dv]. None in a latent cache.
        lengths: int32 [B], or [B, L]: how many tokens each sequence holds.
        page_table: int32 [B, pages per sequence]. All layers use the same table.
        key_scale, value_scale, value_head_dim: As in `KVCache`.
    """

    __module__ = "jax_gqa"

    key: jax.Array
    value: jax.Array
    lengths: jax.Array
    page_table: jax.Array
    _: dataclasses.KW_ONLY
    key_scale: jax.Array | None = None
    value_scale: jax.Array | None = None
    value_head_dim: int | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def create(
        cls,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        *,
        page_table: ArrayLike,
        value_head_dim: int | None = None,
        layers: int | None = None,
        sharding: Sharding | PartitionSpec | None = None,
        key_scale: ArrayLike | None = None,
        value_scale: ArrayLike | None = None,
        latent: bool = False,
    ) -> Self:
        """An empty cache, with its own copy of `page_table`.

        Args:
            sharding: Of the keys and values, over their first axis: the KV heads. Every device
                holds the lengths and the table.
            dtype, value_head_dim, layers, key_scale, value_scale, latent: As in `KVCache.create`.
        """
        given = dict(locals())
        layer_axis = allocation.layer_axis(layers)
        pool = arguments.size("num_pages", num_pages), arguments.size("page_size", page_size)
        rows = (arguments.size("kv_heads", kv_heads), *layer_axis, *pool)
        place = allocation.Place.of(sharding, paged=True)
        table = place.copy_of(checks.page_table_array("page_table", page_table, {}))
        checks.require_addressable(table.shape[1] * pool[1], pool[0] * pool[1])
        lengths = place.zeros((table.shape[0], *layer_axis), np.int32)
        fields = allocation.empty_fields(rows, place, **given)
        return cls(**fields, lengths=lengths, page_table=table)

    def copy_pages(self, source: ArrayLike, target: ArrayLike) -> Self:
        """The cache with these pages copied in every layer, for copy-on-write.

        All are read before any is written. The table is left as it is. Under `jit` a donated cache
        is changed in place.

        Args:
            source: A page's id, or [n] of them. A pair with -1 is padding and copies nothing, as
                does one with any id out of range in a JAX array.
            target: As many, and all different.
        """
        stored = checks.stored_arrays(self)
        source, target = (
            checks.indices_array(name, ids, -1, stored.key_cache.shape[-3])
            for name, ids in (("source", source), ("target", target))
        )
        if source.shape != target.shape:
            raise arguments.wrong_shape("target", f"source's shape, {source.shape}", target)
        if arguments.array_module(source, target) is np:
            written = target[(source >= 0) & (target >= 0)]
            if len(set(written)) < len(written):
                raise ValueError(f"target must name no page twice; got {target}")
        return self._with(editing.copy_pages(stored, source, target))
