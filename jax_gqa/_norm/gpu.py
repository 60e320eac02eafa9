"""Calls a norm kernel. xla_ffi/gpu/launch/norm.cc is the other side of the contract.

The kernels take arrays as [groups..., rows..., columns]. The rows of a group share whatever varies
by column, such as the scale. So an axis along which such a parameter varies becomes an axis of
groups. So does as much of each other axis as may be sharded, with a copy of the scale for each
group: XLA can shard a call only along axes that all its arrays have. No element of x moves, because
layouts keep the order in memory.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jax_gqa._core import ffi, meshes, native
from jax_gqa._core.errors import NoKernelError
from jax_gqa._core.op import Context, Out
from jax_gqa._jit import compiler, devices, targets
from jax_gqa._norm import kernels
from jax_gqa._norm.kernels import Operand, Traits, Variant, Varies
from jax_gqa._norm.spec import BackwardInputs, Inputs, Spec, summed_to

_MOST_AXES = 4  # kMostAxes
_MOST_COLUMNS = 2**29
# On an Auto mesh any axis may be sharded. This bounds the copies where the first could take it all.
_MOST_SHARDS_OF_A_LATER_AXIS = 64


def _possible_shards(x: ShapedArray, devices: int) -> list[int]:
    """For each axis but the last, a multiple of its count of shards."""
    if devices == 1 or any(map(jax.export.is_symbolic_dim, x.shape)):
        return [1] * (x.ndim - 1)
    if (mesh := x.sharding.mesh).are_all_axes_explicit:
        return [meshes.shards(mesh, names) for names in meshes.explicit_split(x)[:-1]]
    counts: list[int] = []
    for size in x.shape[:-1]:
        whole = math.gcd(size, devices)
        most = max(_MOST_SHARDS_OF_A_LATER_AXIS, devices // math.prod(counts))
        counts.append(max(n for n in range(1, min(whole, most) + 1) if whole % n == 0))
    return counts


class _Grouping:
    """Cuts each of x's `leading` axes into that many `groups` of rows."""

    def __init__(self, leading: tuple[int, ...], groups: list[int]) -> None:
        self.leading, self.groups = leading, groups
        cuts = ((("g", n), ("r", size // n)) for size, n in zip(leading, groups, strict=True))
        parts = [part for cut in cuts for part in cut if part[1] != 1]  # in memory's order
        self.order, self.sizes = "".join(kind for kind, _ in parts), [size for _, size in parts]
        self.group_shape, self.row_shape = ([n for kind, n in parts if kind == x] for x in "gr")
        self.groups_first = [*sorted(range(len(parts)), key=self.order.__getitem__), len(parts)]
        self.in_memory = np.argsort(self.groups_first).tolist()  # arranged axes, major to minor

    def buffer(self, array: Any, has_rows: bool) -> ffi.Buffer:
        rows = [f"rows{axis}" for axis in range(len(self.group_shape), array.ndim - 1)]
        return ffi.Buffer(array, (*rows, "columns"), self.in_memory[::-1] if has_rows else None)

    def operand(self, array: jax.Array, varies: Varies) -> ffi.Buffer:
        has_rows, last = varies in (Varies.BY_ELEMENT, Varies.BY_ROW), array.shape[-1]
        array = jnp.broadcast_to(array, (*(self.leading if has_rows else self.groups), last))
        array = array.reshape(*(self.sizes if has_rows else self.group_shape), last)
        return self.buffer(array.transpose(self.groups_first) if has_rows else array, has_rows)

    def result(self, like: ShapedArray, varies: Varies) -> ffi.Buffer:
        """The kernel sums a gradient in float32: over a group's rows, or else over a row."""
        has_rows = varies != Varies.BY_COLUMN
        shape = (*self.group_shape, *(self.row_shape if has_rows else ()), like.shape[-1])
        dtype = like.dtype if varies == Varies.BY_ELEMENT else np.float32
        return self.buffer(ShapedArray(shape, dtype), has_rows)

    def restored(self, array: jax.Array, like: ShapedArray, varies: Varies) -> jax.Array:
        """A result in its own shape. A gradient is summed over what `operand` had copied."""
        if varies == Varies.BY_COLUMN:
            return summed_to(array.reshape(*self.groups, like.shape[-1]), like)
        array = array.transpose(self.in_memory)
        return summed_to(array.reshape(*self.leading, like.shape[-1]), like)


def _variant(operands: Inputs, spec: Spec) -> Variant:
    is_backward = isinstance(operands, BackwardInputs)
    addends = spec.x_dtype, spec.residual_dtype
    return Variant(
        "backward" if is_backward else "forward",
        spec.centred,
        spec.sum_dtype,
        spec.post.output_dtype if spec.post else spec.x_dtype,
        has_residual=not operands.named().keys().isdisjoint(("residual", "sum_grad")),
        has_post=spec.post is not None,
        has_scale=operands.scale is not None,
        has_bias=operands.bias is not None,
        operands=tuple(
            Operand(array.dtype, Varies.of(array.shape, operands.x.shape), name in spec.wanted)
            for name, array in operands.parameters().items()
        ),
        addend_dtypes=None if addends[0] == addends[1] else addends,
        has_residual_grad="residual" in spec.wanted,
        has_epsilon_array=not is_backward and operands.epsilon is not None,
    )


def _attributes(traits: Traits, spec: Spec) -> dict[str, Any]:
    variant = traits.variant
    switches = ("has_residual", "has_residual_grad", "has_epsilon_array")
    sizes = ("width", "chunk_columns", "chunked", "threads", "resident_blocks", "shared_bytes")
    numbers = {
        **{name: getattr(variant, name) for name in switches},
        **{name: getattr(traits, name) for name in sizes},
        **{f"{name}_bytes": dtype.itemsize for name, dtype in variant.dtypes.items()},
        "statistics": spec.statistics,
        "operands": len(variant.operands),
        "teams": traits.threads // traits.team,
        "lanes": traits.target.lanes,
    }
    for index, operand in enumerate(variant.operands):
        numbers[f"operand{index}_bytes"] = operand.dtype.itemsize
        numbers[f"operand{index}_varies"] = operand.varies
        numbers[f"operand{index}_has_gradient"] = operand.has_gradient
    return {
        **{name: np.int32(number) for name, number in numbers.items()},
        **kernels.build(traits, spec.post).attributes(),
        "kernel": kernels.name_of(variant, spec.post),
        "epsilon": np.float32(spec.epsilon),
    }


def _scratch(traits: Traits, grouping: _Grouping, columns: int) -> ffi.Buffers:
    """A row of each sum by column for each block, of which the handler starts no more."""
    sums = traits.variant.gradients(Varies.BY_COLUMN)
    blocks = traits.target.most_multiprocessors * traits.resident_blocks
    if not jax.export.is_symbolic_dim(rows := math.prod(grouping.leading)):
        blocks = min(blocks, rows)
    like = ShapedArray((*[1] * len(grouping.group_shape), sums * blocks * columns), np.float32)
    return {"block_sums": ffi.Buffer(like, ("sums",), private=True)} if sums else {}


def call(operands: Inputs, types: Out, spec: Spec, context: Context) -> Out:
    """Gives results of those `types`. Raises NoKernelError with the reason if no kernel serves."""
    native.extension()
    target, x = targets.named(devices.target(str(context.platform))), context.types.x
    compiler.require(target.name)
    if jax.export.is_symbolic_dim(columns := x.shape[-1]) or columns > _MOST_COLUMNS:
        raise NoKernelError(f"rows must have a fixed length of at most 2^29; got {columns}")
    if meshes.shards(x.sharding.mesh, meshes.explicit_split(x)[-1]) > 1:
        raise NoKernelError("the last axis is sharded, and the kernels need whole rows")
    variant = _variant(operands, spec)
    traits = kernels.choose(variant, columns, target)

    varies = dict.fromkeys(operands.named() | types.named(), Varies.BY_ELEMENT)
    varies["epsilon"], renamed = Varies.BY_GROUP, {}
    groups = _possible_shards(x, context.free.devices)
    for index, (name, array) in enumerate(operands.parameters().items()):
        varies[name], renamed[name] = variant.operands[index].varies, f"operand{index}"
        if varies[name] == Varies.BY_COLUMN:
            groups = [n if array.shape[i] == 1 else x.shape[i] for i, n in enumerate(groups)]
    grouping = _Grouping(x.shape[:-1], groups)
    if len([*itertools.groupby(grouping.order)]) > 2 * _MOST_AXES:
        raise NoKernelError(f"shards or operands vary along too many axes of x, {x.shape}")

    suffix = "_grad" if variant.kind == "backward" else ""
    inputs = {
        renamed.get(name, name): grouping.operand(array, varies[name])
        for name, array in sorted(operands.named().items())
    }
    outputs = {
        renamed.get(name, name) + suffix: grouping.result(like, varies[name])
        for name, like in sorted(types.named().items())
    }
    results = ffi.call(
        f"norm_{variant.kind}",
        inputs,
        {**outputs, **_scratch(traits, grouping, columns)},
        {**_attributes(traits, spec), "order": grouping.order},
        shardable=context.free.devices > 1 and bool(grouping.group_shape),
    )
    return types.map(
        lambda k, like: grouping.restored(results[renamed.get(k, k) + suffix], like, varies[k])
    )
