"""A traced `score_mod` or `mask_mod`: its form in plain JAX, and the programs that kernels run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jax_gqa._codegen import branching, function, negation, reading
from jax_gqa._codegen.aux_arrays import Analysis, Grid, Kind, positions
from jax_gqa._codegen.program import Builder, Node, Program, in_float32, is_float, simplified
from jax_gqa._codegen.splitting import Split
from jax_gqa._core.errors import NoKernelError


class DevicePrograms(NamedTuple):
    """Each takes the score, which a mask ignores, and then one input for each aux array.

    Floats are float32, and no Custom is left. An input of the kind TABLE is read only by a node
    "take", whose inputs are that and an int32 index which lies within the table.
    """

    value: Program
    derivative: Program | None = None  # by the score; None if that is always 1
    # This takes the value's cotangent last. For each of `targets` it gives two outputs: what to add
    # to the gradient of the aux array of that number, and for a table the index to add it at.
    aux_gradients: Program | None = None
    targets: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Mod:
    """It holds no arrays. Two that compile to the same code are equal."""

    kinds: tuple[Kind, ...]  # of its aux arrays
    program: Program | None = dataclasses.field(repr=False)  # `in_float32`
    # If it has no program: why, and the function of the score and of every aux array's entry.
    obstacle: str = ""
    jaxpr: Any = dataclasses.field(default=None, repr=False)

    @property
    def letters(self) -> str:
        """Its kinds, as a handler takes them."""
        return "".join(kind.name[0].lower() for kind in self.kinds)

    @property
    def device(self) -> DevicePrograms:
        if self.program is None:
            raise NoKernelError(self.obstacle)
        return _device_programs(self.program)

    @property
    def row_bias(self) -> int | None:
        """The number of an aux array of rows or heads, if all that is read of it and of the score
        is their sum.
        """
        nodes = self.program.nodes if self.program else ()
        for i, kind in enumerate(self.kinds):
            readers = [(x.operation, {*x.inputs}) for x in nodes if {0, i + 1} & {*x.inputs}]
            if kind in (Kind.HEAD, Kind.ROW) and readers == [("add", {0, i + 1})]:
                return i
        return None

    def at(self, score: Any, visible: Any, i: Any, j: Any, *aux: jax.Array, queries: int) -> Any:
        """For one score, with aux arrays [L]. No gradient leaves a score that is not `visible`."""

        def guarded(x: jax.Array) -> jax.Array:  # the function's derivative may be NaN there
            return jnp.where(visible, x, lax.stop_gradient(x)) if is_float(x.dtype) else x

        def entry(array: jax.Array, index: Any) -> jax.Array:
            index = lax.clamp(np.int32(0), index, np.int32(len(array) - 1))
            return guarded(lax.dynamic_index_in_dim(array, index, 0, False))

        index = {Kind.HEAD: np.int32(0), Kind.ROW: i, Kind.COLUMN: j}
        if Kind.DIAGONAL in self.kinds:
            index[Kind.DIAGONAL] = j - i + np.int32(queries - 1)
        pairs = zip(aux, self.kinds, strict=True)
        inputs = [guarded(score), *(entry(x, index[k]) if k in index else x for x, k in pairs)]
        if self.program is None:
            return _replayed(self.jaxpr, inputs)
        inputs = [*map(lax.convert_element_type, inputs, self.program.input_dtypes)]
        return function.run(self.program, *inputs, take=entry)[0]


def _replayed(jaxpr: Any, inputs: Sequence[jax.Array]) -> jax.Array:
    values = [reading.Value(aval) for aval in jaxpr.in_avals]
    try:
        steps, results = reading.flatten(jaxpr, values, keep_custom=True)
    except NoKernelError:  # it has a side effect, which must not be dropped
        return jaxpr_as_fun(jaxpr)(*inputs)[0]
    steps = [*map(branching.without_copies, negation.as_subtractions(steps))]
    return jnp.asarray(reading.compute(steps, results, dict(zip(values, inputs, strict=True)))[0])


def mapped(scalar_function: Callable[..., Any], rank: int, *arrays: Any) -> Any:
    """Maps a function over the arrays' first `rank` axes, where a size of 1 stands for all."""
    ones = [[axis for axis in range(rank) if x.shape[axis] == 1] for x in arrays]
    unmapped = [axis for axis in range(rank) if all(axis in each for each in ones)]
    for axis in reversed(range(rank)):
        if axis not in unmapped:
            in_axes = tuple(None if axis in each else 0 for each in ones)
            scalar_function = jax.vmap(scalar_function, in_axes)
    results = scalar_function(*map(lax.squeeze, arrays, ones))
    return jax.tree.map(lambda x: lax.expand_dims(x, unmapped), results)


def _widened(array: jax.Array) -> jax.Array:
    """As one of the three types that a kernel reads."""
    is_kept = array.dtype == np.uint32
    return array if is_kept else array.astype(np.float32 if is_float(array.dtype) else np.int32)


def _uncompiled(jaxpr: Any, grid: Grid, obstacle: str) -> tuple[Mod, list[jax.Array]]:
    """Its aux arrays are the four indices, and each captured array as a table."""
    captured = [jnp.asarray(x) for x in jaxpr.consts]
    shapes = [x.shape for x in captured]

    def of_entries(score: Any, b: Any, h: Any, query: Any, key: Any, *tables: Any) -> Any:
        arrays = [*map(jnp.reshape, tables, shapes)]
        return jax.core.eval_jaxpr(jaxpr.jaxpr, arrays, score, b, h, query, key)

    tables = [x.ravel() for x in captured]
    opened = jax.make_jaxpr(of_entries)(*jaxpr.in_avals, *tables)
    indices = [
        jnp.arange(grid.sequences, dtype=np.int32)[:, None, None],
        jnp.arange(grid.heads, dtype=np.int32)[None, :, None],
        grid.offset.reshape(-1, 1, 1) + positions(Kind.ROW, grid)[None, None],
        positions(Kind.COLUMN, grid)[None, None],
    ]
    kinds = (Kind.HEAD, Kind.HEAD, Kind.ROW, Kind.COLUMN, *[Kind.TABLE] * len(tables))
    return Mod(kinds, None, obstacle, opened), [*indices, *(x[None, None] for x in tables)]


def read(jaxpr: Any, grid: Grid, name: str) -> tuple[Mod, list[jax.Array]]:
    """From the jaxpr of a function of (score, b, h, q_idx, kv_idx), with its aux arrays.

    Each is [sequences or 1, heads or 1, L].
    """
    try:
        split = Split(analysis := Analysis(jaxpr, grid))
        program = in_float32(split.program)
        _device_programs(program)
    except NoKernelError as reason:
        return _uncompiled(jaxpr, grid, f"{name} cannot be compiled: {reason}")
    kinds = tuple(map(analysis.kind_of_aux, split.inputs))
    return Mod(kinds, program), [_widened(analysis.array(aux)) for aux in split.inputs]


def _rebuilt(program: Program, builder: Builder, inputs: Sequence[int], take: Any) -> list[int]:
    """Includes it, with take(node) in place of each lookup."""

    def add(node: Node, _: Node) -> int:
        return take(node) if node.operation == "take" else builder.add(node)

    return builder.include(program, inputs, add)


@functools.lru_cache(1024)
def _device_programs(program: Program) -> DevicePrograms:
    cheap, count = simplified(program, keep_custom=True), len(program.input_dtypes)
    value = simplified(cheap, keep_custom=False)
    if not is_float(value.nodes[value.outputs[0]].dtype):
        return DevicePrograms(value)

    # JAX differentiates it with each lookup as one more input.
    opened = Builder()
    inputs = [*map(opened.input, program.input_dtypes)]

    def as_input(node: Node) -> int:
        inputs.append(opened.input(node.dtype))
        return inputs[-1]

    outputs = _rebuilt(cheap, opened, inputs[:count], as_input)
    gradients = function.gradient_program(opened.finish(inputs, outputs))

    builder, lookups = Builder(), list[int]()
    inputs = [*map(builder.input, program.input_dtypes)]
    cotangent = builder.input(np.dtype(np.float32))

    def kept(node: Node) -> int:
        lookups.append(builder.add(node))
        return lookups[-1]

    _rebuilt(cheap, builder, inputs, kept)
    of_score = _rebuilt(gradients, builder, [*inputs, *lookups, builder.constant(1)], None)[0]
    derivative = simplified(builder.finish(inputs, [of_score]), keep_custom=False)

    zero = builder.constant(0, np.dtype(np.int32))
    entries = [*((x, zero) for x in inputs), *(builder.nodes[x].inputs for x in lookups)]
    grads = _rebuilt(gradients, builder, [*inputs, *lookups, cotangent], None)
    pairs = [(x, y) for x, y in zip(entries, grads, strict=True) if builder.nodes[y].constant != 0]
    pairs = [((array, index), grad) for (array, index), grad in pairs if array != inputs[0]]
    outputs = [place for (_, index), grad in pairs for place in (grad, index)]
    return DevicePrograms(
        value,
        None if derivative.nodes[derivative.outputs[0]].constant == 1 else derivative,
        simplified(builder.finish([*inputs, cotangent], outputs), False) if pairs else None,
        tuple(array - 1 for (array, _), _ in pairs),
    )
