"""The GPU kernels that find tiles. xla_ffi/gpu/launch/tiles.cc is the other side."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray

from jax_gqa._attention.backends.gpu import Buffers, Variant
from jax_gqa._codegen.mod import Mod
from jax_gqa._core import ffi
from jax_gqa._core.ffi import Buffer
from jax_gqa._jit import compiler, devices, targets

TILE = 64  # queries and keys

_STATES = ("G", "row_tile", "column_tile")


def build(kernel: str, mod: Mod | None, target: str, **traits: int) -> compiler.Binary:
    variant = Variant(True, 64, 64, mask_mod=mod, tiles=True)
    usual = {"query_tile": TILE, "key_tile": TILE, "keys_are_rows": False, "threads": 256}
    constants = variant.constants() | usual | {"shared_bytes": 0} | traits
    return compiler.build(f"attention/tiles/{kernel}.cu", constants, target, variant.generated())


def _call(
    handler: str,
    states: jax.Array,
    mod: Mod | None,
    aux: Sequence[jax.Array],
    results: Buffers,
    attributes: dict[str, Any],
) -> dict[str, jax.Array]:
    operands = {f"mask_aux{i}": Buffer(x, ("G", "L")) for i, x in enumerate(aux)}
    kinds = {} if mod is None else {"mask_aux_kinds": mod.letters}
    given = attributes | kinds | {"shared_bytes": 0}
    given = {name: np.int32(x) if type(x) is int else x for name, x in given.items()}
    return ffi.call(handler, {"tiles": Buffer(states, _STATES)} | operands, results, given)


def settled(
    states: jax.Array, mod: Mod, aux: Sequence[jax.Array], queries: int, keys: int, platform: str
) -> jax.Array:
    """The states, with each edge checked score by score."""
    target = targets.named(devices.target(platform))
    sizes = {"queries": queries, "keys": keys, "lanes": target.lanes}
    attributes = build("settle", mod, target.name).attributes() | sizes
    results = {"settled": Buffer(states, _STATES)}
    return _call("settle_tiles", states, mod, aux, results, attributes)["settled"]


def for_hopper(
    states: jax.Array,
    mod: Mod | None,
    aux: Sequence[jax.Array],
    lengths: tuple[int, int],
    traits: dict[str, Any],
    slots: int,
    orders: bool,
) -> Buffers:
    """`block_states`, `edge_bits` if a row has `slots` for them, and `tile_order` if it `orders`.

    `lengths` are those of queries and keys, and `traits` the kernel's tiles and `keys_are_rows`.
    """
    sides = [*zip(states.shape[-2:], (traits["query_tile"], traits["key_tile"]), strict=True)]
    of_rows, of_columns = sides[::-1] if traits["keys_are_rows"] else sides
    rows, blocks = (-(-count * TILE // size) for count, size in (of_rows, of_columns))

    def result(dtype: Any, **axes: int) -> Buffer:
        shape = (*states.shape[:-2], rows, *axes.values())
        return Buffer(ShapedArray(shape, dtype), ("G", "state_row", *axes))

    results = {"block_states": result(np.uint8, state_block=blocks), "lengths": result(np.int32)}
    if slots:
        results["edge_bits"] = result(np.uint32, edge_word=slots * 4 * of_rows[1])
    if orders:
        results["tile_order"] = result(np.int32)
    mod, aux = (mod, aux) if slots else (None, ())
    attributes = build("blocks", mod, devices.HOPPER, **traits).attributes() | {
        "queries": lengths[0],
        "keys": lengths[1],
        "row_tile": of_rows[1],
        "column_block": of_columns[1],
        "keys_are_rows": traits["keys_are_rows"],
        "slots": slots,
        "orders": orders,
    }
    arrays = _call("block_states", states, mod, aux, results, attributes)
    return {name: Buffer(arrays[name], x.axes) for name, x in results.items() if name != "lengths"}
