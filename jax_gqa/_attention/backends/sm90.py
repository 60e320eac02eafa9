"""Hopper's 16-bit kernels: which calls they serve, in which form, and the plan of a call."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_gqa._attention.backends import gpu, sm90_traits, tiles
from jax_gqa._attention.backends.gpu import Buffers, Call, Plan, Variant, padded_channels
from jax_gqa._attention.backends.sm90_traits import Traits
from jax_gqa._attention.spec import LONGEST_DECODED_QUERY
from jax_gqa._codegen.aux_arrays import Kind
from jax_gqa._core.errors import NoKernelError
from jax_gqa._core.ffi import Buffer
from jax_gqa._jit import devices, targets

_ADDERS_PER_TILE = 8
_MULTIPROCESSORS = targets.named(devices.HOPPER).most_multiprocessors
_PLENTY_OF_TILES = 2 * _MULTIPROCESSORS
_MOST_WAVES, _PARTIAL_EXTRAS = 4, 8  # as in the kernel
_LONG_KEYS = 1024  # fewer do not repay the two more launches that split them
_MANY_TILES = 32  # of a head's rows, or blocks of its columns
_MOST_ORDERED = 2**15  # tiles of rows, since sorting them takes quadratic time
_MOST_SLOTS = 64
_LARGE_BIAS_BYTES = 16 << 20  # more does not stay in L2 beside the tokens
_NARROW_SIZES = (32, 64, 80, 96, 128)
_MANY_ROWS = 128 * _PLENTY_OF_TILES  # fewer do not repay compiling a kernel for their lengths


def _keys(call: Call) -> int:
    """Of a cache, as many as a kernel can address for one sequence."""
    table = call.operands.named().get("page_table")
    pages = 1 + call.spec.circular if table is None else table.shape[-1]
    return pages * call.operands.key.shape[-2]


def _splits_keys(call: Call, variant: Variant) -> bool:
    """For packed tokens, and where tiles of one head would be too few or mostly empty."""
    if variant.varlen:
        return True
    *leading, group, queries = call.rows
    if call.kind != "forward" or variant.dropout or variant.max_logit or _keys(call) < _LONG_KEYS:
        return False
    heads = sm90_traits.packed_heads_of(variant, group)
    # Packed heads get tiles of 64 rows too, so those are no reason to keep the heads apart.
    tile = max(sm90_traits.forward(variant, None, queries).query_tile, 128)
    own, packed = group * -(-queries // tile), group // heads * -(-queries // (128 // heads))
    kv_heads = math.prod(size for size in leading if isinstance(size, int))
    kv_heads = max(kv_heads // jax.device_count(), 1)
    # Three consumers are so much faster that tiles for two multiprocessors in three are enough.
    are_few = kv_heads * (packed if tile == 128 else 3 * own) < _PLENTY_OF_TILES
    may_split = are_few and _keys(call) >= 4 * queries and not variant.batch_invariant
    return may_split or 4 * packed * 128 <= 3 * own * tile


def _may_lack_work(call: Call, traits: Traits) -> bool:
    """Whether a device may get few tiles of keys. Only the handler sees a device's own shapes."""
    *leading, keys, _ = call.operands.key.shape
    heads = math.prod(size for size in leading if isinstance(size, int))
    plenty = _MULTIPROCESSORS * (3 if traits.cluster_ctas == 1 else 1)  # see `heads_per_item`
    return max(heads // jax.device_count(), 1) * keys < plenty * traits.key_tile


def _skips_by_head(call: Call, traits: Traits) -> bool:
    """Whether a group's heads may visit different blocks, which takes an item of work for each.

    In the backward pass such items add to dK and dV in no fixed order, and short ones do not pay.
    """
    if call.kind != "backward":
        return True
    states, is_long = call.operands.tiles, call.rows[-1] >= _MANY_TILES * traits.query_tile
    differ = states is not None and states.shape[-3] > 1
    return differ and is_long and not traits.variant.reproducible


def _workspaces(call: Call, traits: Traits) -> dict[str, int]:
    """32-bit words for each KV head."""
    if traits.splits_keys:
        return {"claimed": 1, "sequence_splits": 8}
    if call.kind != "backward":
        return {"claimed": 2 if call.kind == "forward" else 1}
    group, queries = call.rows[-2:]
    count = group * -(-queries // traits.query_tile)
    sizes = traits.variant.head_dim, traits.variant.value_dim
    channels, value_channels = (traits.channel_parts * padded_channels(x) for x in sizes)
    words = {
        "claimed": 1,
        "query_grad_sums": count * traits.query_tile * channels,
        "row_terms": count * traits.row_term_floats,
        "sum_states": count,
        "last_adders": count * _ADDERS_PER_TILE,
    }
    may_split = _may_lack_work(call, traits) or _skips_by_head(call, traits)
    if group > 1 and not traits.variant.reproducible and may_split:
        # Lets the handler split a group among blocks, which then add in no fixed order.
        keys = -(-call.operands.key.shape[-2] // traits.key_tile) * traits.key_tile
        words["key_grad_sums"] = keys * (channels + value_channels)
    return words


def _scratch(call: Call, traits: Traits) -> dict[str, int]:
    """Floats for each device."""
    if not traits.splits_keys or traits.variant.batch_invariant:
        return {}
    rows = min(traits.query_tile // traits.packed_heads, call.rows[-1]) * traits.packed_heads
    floats = traits.variant.value_dim + _PARTIAL_EXTRAS
    return {"partials": _MOST_WAVES * _MULTIPROCESSORS * rows * floats}


def _mask_bits(mask: jax.Array, traits: Traits) -> jax.Array:
    """uint32 [..., rows, blocks * 4]: a word for each lane of the quad that holds a row.

    Bit 2 * group + odd of lane l is column 8 * group + 2 * l + odd of the block. Spare bits are 1.
    """
    groups = traits.column_block // 8
    blocks = gpu.in_tiles(mask.mT if traits.keys_are_rows else mask, traits.column_block)
    hidden = ~blocks.reshape(*blocks.shape[:-1], groups, 4, 2)
    powers = np.uint32(1) << np.arange(2 * groups, dtype=np.uint32)
    bits = jax.lax.expand_dims(powers.reshape(groups, 1, 2), range(hidden.ndim - 3))
    words = ~jnp.where(hidden, bits, np.uint32(0)).sum(axis=(-3, -1), dtype=np.uint32)
    return words.reshape(*words.shape[:-2], 4 * words.shape[-2])


def _edge_slots(call: Call, traits: Traits, by_head: bool) -> int:
    """For how many blocks of a tile of rows a mask_mod is evaluated once, for all that share it.

    Their bits take at most as much memory as a quarter of 128 channels for each query.
    """
    states = call.operands.tiles
    if states is None or not traits.variant.mask_mod or (states.shape[-3] > 1 and not by_head):
        return 0
    if traits.variant.varlen:  # each sequence has states for all the tokens
        return 0
    sizes = zip(call.rows[:-1], states.shape, strict=False)
    sharers = math.prod(n for n, own in sizes if isinstance(n, int) and own == 1)
    blocks = -(
        -states.shape[-2 if traits.keys_are_rows else -1] * tiles.TILE // traits.column_block
    )
    return min(blocks, 4 * sharers, _MOST_SLOTS) if sharers > 1 else 0


def _blocks(call: Call, traits: Traits, buffers: Buffers, by_head: bool, slots: int) -> Buffers:
    """What takes the place of the buffer `tiles`."""
    states, mod = buffers.pop("tiles").array, traits.variant.mask_mod
    if not by_head:
        states = jnp.bitwise_or.reduce(states, axis=-3, keepdims=True)
    aux = [buffers[f"mask_aux{i}"].array for i in range(len(mod.kinds) if mod else 0)]
    rows = states.shape[-1 if traits.keys_are_rows else -2] * tiles.TILE // traits.row_tile
    orders = _MANY_TILES <= rows <= _MOST_ORDERED
    orders &= not (traits.variant.reproducible or traits.splits_keys)
    sizes = {x: getattr(traits, x) for x in ("query_tile", "key_tile", "keys_are_rows")}
    return tiles.for_hopper(states, mod, aux, (call.rows[-1], _keys(call)), sizes, slots, orders)


def _with_all_batch_axes_or_none(buffer: Buffer, batch: tuple[int, ...]) -> Buffer:
    """As SliceStrides needs it."""
    own, rest = buffer.array.shape[: len(batch)], buffer.array.shape[len(batch) :]
    if all(size == 1 for size in own):
        return buffer
    return dataclasses.replace(buffer, array=jnp.broadcast_to(buffer.array, (*batch, *rest)))


def _padded_aux(buffers: Buffers, traits: Traits, queries: int) -> Buffers:
    """With a margin at each end, those aux arrays that a ragged tile would read past."""
    of_columns, found = Kind.ROW if traits.keys_are_rows else Kind.COLUMN, {}
    margin = max(traits.query_tile, traits.key_tile)
    for function, mod in traits.variant.mods.items():
        for i, kind in enumerate(mod.kinds):
            name = f"{function.removesuffix('mod')}aux{i}"
            array = buffers[name].array
            ragged = kind == of_columns and array.shape[-1] % traits.column_block
            if kind == Kind.DIAGONAL:
                keys = array.shape[-1] - queries + 1
                ragged = queries % traits.query_tile or keys % traits.key_tile
            if ragged:
                wider = jnp.pad(array, [*[(0, 0)] * (array.ndim - 1), (margin, margin)])
                found[f"padded_{name}"] = Buffer(wider, ("G", "padded_entry"))
    return found


def _suits_pairs(call: Call, variant: Variant) -> bool:
    """For heads whose channels two CTAs share. Those read no cache, and do not split keys."""
    if variant.cached or variant.varlen or variant.batch_invariant:
        return False
    if call.kind == "forward":
        return call.rows[-1] >= 128 or not _splits_keys(call, variant)
    return call.kind == "backward"


def serves(call: Call, variant: Variant) -> bool:
    """Whether these kernels take the call, and are the best for it."""
    is_too_wide = variant.head_dim > gpu.HEAD_SIZES[-1]
    if variant.float32 or variant.latent or is_too_wide:
        return False
    if call.kind == "tangent":
        return not (sm90_traits.is_wide(variant) or variant.dropout)
    if sm90_traits.by_channels(variant)[1] > 1 and not _suits_pairs(call, variant):
        return False
    sizes = call.operands.key.shape[-1], call.operands.value.shape[-1]
    if variant.cache_type and (variant.batch_invariant or math.gcd(*sizes) % 16):
        return False  # the portable kernels agree with themselves, and decode 8 bits faster
    page_size = call.operands.key.shape[-2]
    if variant.batch_invariant:  # it must get the same kernel, and the same blocks, in every call
        multiple = (
            sm90_traits.forward(variant).key_tile if variant.circular else 8 if variant.paged else 1
        )
        if page_size % multiple:
            size = "a circular cache's capacity" if variant.circular else "the page size"
            raise NoKernelError(
                f"batch_invariant needs {size} to be a multiple of {multiple}, not {page_size}"
            )
        return True
    if (
        variant.paged or variant.circular
    ) and page_size % 8:  # TMA would copy a row or two at a time
        return False
    group, queries = call.rows[-2:]
    is_short = call.kind == "forward" and queries <= LONGEST_DECODED_QUERY
    if is_short and variant.cache_type:
        return False
    if is_short and not (
        variant.dropout or variant.segments or variant.varlen or variant.max_logit
    ):
        return sm90_traits.packed_heads_of(variant, group) * queries >= 64 and _splits_keys(
            call, variant
        )
    # Only the portable kernels sum the scores' gradient beside a user's function.
    return not (variant.mods and call.kind in ("score_grad", "aux_grad"))


def _traits(call: Call, variant: Variant) -> Traits:
    if sm90_traits.by_channels(variant)[1] == 1 and _splits_keys(call, variant):
        is_fixed = variant.varlen or variant.batch_invariant
        return sm90_traits.forward(variant, call.rows[-2], None if is_fixed else call.rows[-1])
    if variant.cached or variant.batch_invariant:
        return sm90_traits.forward(variant)
    queries = keys = None
    if (size := max(call.operands.key.shape[-1], call.operands.value.shape[-1])) <= 128:
        channels = next(x for x in _NARROW_SIZES if x >= size)
        variant = dataclasses.replace(variant, head_dim=channels, value_dim=channels)
    heads = math.prod(x for x in call.rows[:-1] if isinstance(x, int))
    if heads * max(call.rows[-1], _keys(call)) >= _MANY_ROWS:
        queries, keys = call.rows[-1], _keys(call)
    if call.kind == "forward":
        has_many_rounds = heads * call.rows[-1] >= 3 * _MANY_ROWS * jax.device_count()
        rectangular = has_many_rounds and not call.spec.may_have_diagonals
        return sm90_traits.forward(variant, None, queries, keys, size % 16 != 0, rectangular)
    if call.kind == "backward":
        return sm90_traits.backward(variant, queries)
    return (
        sm90_traits.tangent(variant, queries)
        if call.kind == "tangent"
        else sm90_traits.score_grad(variant, queries)
    )


def plan(call: Call, variant: Variant) -> Plan:
    return plan_for(call, _traits(call, variant))


def plan_for(call: Call, traits: Traits) -> Plan:
    variant, bias = traits.variant, call.operands.bias
    if bias is not None and traits.bias_stages and all(x == 1 for x in bias.shape[:-4]):
        is_large = bias.size * bias.dtype.itemsize > _LARGE_BIAS_BYTES
        traits = dataclasses.replace(traits, batch_is_minor=is_large and not traits.splits_keys)
    by_head = _skips_by_head(call, traits)
    slots = _edge_slots(call, traits, by_head)

    def prepare(buffers: Buffers) -> Buffers:
        if "mask" in buffers:
            bits = _mask_bits(buffers.pop("mask").array, traits)
            buffers["mask_bits"] = Buffer(bits, ("G", "mask_row", "mask_word"))
        for name in buffers:
            if name == "tiles" or "_aux" in name:
                batch = buffers["bounds"].array.shape[:-2]
                buffers[name] = _with_all_batch_axes_or_none(buffers[name], batch)
        buffers |= _padded_aux(buffers, traits, call.rows[-1])
        if traits.variant.tiles:
            buffers |= _blocks(call, traits, buffers, by_head, slots)
        sizes = traits.row_tile, traits.column_block
        return gpu.with_segment_tables(buffers, sizes, traits.keys_are_rows)

    names = ["threads", "shared_bytes", "query_tile", "key_tile", "bias_stages", "packed_heads"]
    names += "section_megabytes", "key_parts", "query_parts", "cluster_ctas"
    sizes = {name: getattr(traits, name) for name in names}
    sizes |= {"most_ctas": _MULTIPROCESSORS} if traits.splits_keys else {}
    if isinstance(traits, sm90_traits.ScoreGradTraits):
        sizes["query_blocks"] = traits.query_blocks
    for name in "head_dim", "value_dim":
        sizes[f"tile_{name}"] = traits.channel_parts * getattr(traits.variant, name)
    sizes |= {"cache_type": variant.cache_type, "token_scales": variant.token_scales}
    sizes |= {"edge_slots": slots} if traits.variant.tiles else {}
    attributes = traits.build().attributes() | {x: np.int32(sizes[x]) for x in sizes}
    memory = _workspaces(call, traits), _scratch(call, traits)
    return Plan(f"attention_{call.kind}", attributes, *memory, prepare=prepare)
