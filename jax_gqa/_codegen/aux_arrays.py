"""Sorts a function's operations by the indices that they depend on, and computes its aux arrays.

The function is of (score, b, h, q_idx, kv_idx). What depends only on the head, the row, the column
or the diagonal is computed by XLA, into an array of linear size.
"""

import collections
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gqa._codegen import branching, negation, reading
from jax_gqa._codegen.program import FLOAT32, is_float
from jax_gqa._codegen.reading import Step, Value

_INT32 = np.dtype(np.int32)
_INDICES = ("b", "h", "q", "kv")
_OF_A_HEAD = frozenset(("data", "b", "h"))
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "convert_element_type": (1,), "pvary": (1,)}
LOOKUPS = ("dynamic_slice", "gather")
# Their derivatives are finite, whatever they are given.
_LINEAR = (*_SIGNS, *LOOKUPS, "slice", "squeeze", "broadcast_in_dim", "select_n")


class Kind(enum.IntEnum):
    """Which entry of an aux array [..., L] belongs to query i and key j, among T queries."""

    HEAD = 0  # the only one
    ROW = 1  # i
    COLUMN = 2  # j
    DIAGONAL = 3  # j - i + T - 1
    TABLE = 4  # the program says, by a "take" node


_KINDS = {(): Kind.HEAD, ("q",): Kind.ROW, ("kv",): Kind.COLUMN, ("diagonal",): Kind.DIAGONAL}


class Grid(NamedTuple):
    """The scores that a function is applied to."""

    sequences: int
    heads: int
    queries: int
    keys: int
    offset: jax.Array  # int32 [] or [sequences]: the q_idx of query 0


class Aux(NamedTuple):
    value: Value
    element: int | None  # of the flattened value; None for all, as a table
    fixed: tuple[tuple[int, "Aux"], ...] = ()  # (axis, index) where a head picks its part of one


def _widened(array: Any) -> jax.Array:
    array = jnp.asarray(array)
    wide = FLOAT32 if is_float(array.dtype) else _INT32
    return array.astype(wide) if array.dtype.itemsize < 4 else array


class _WideLookup(Step):
    """Looks up in a float32 copy, so that the table's gradient is not summed in 16 bits.

    Its indices have 32 bits too. XLA's scatter can wrap the table's size into a narrower type, and
    so drop part of the gradient.
    """

    def bind(self, *arrays: Any) -> list[jax.Array]:
        (entries,) = super().bind(*map(_widened, arrays))
        return [entries.astype(self.outputs[0].aval.dtype)]


def _with_wide_lookup(step: Step) -> Step:
    has_gradient = step.operation in LOOKUPS and is_float(step.outputs[0].aval.dtype)
    return _WideLookup(*step) if has_gradient else step


def _dependences(steps: Sequence[Step], roots: Mapping[Value, frozenset[str]]) -> Any:
    """For each value, a set of "score", indices, "diagonal" (kv - q) and "data" (an array)."""
    found = collections.defaultdict(frozenset[str], roots)
    named = {name: value for value, names in roots.items() for name in names}
    slopes = {named["q"]: np.array([1, 0]), named["kv"]: np.array([0, 1])}  # of sums of the two
    for step in steps:
        found.update({x: frozenset(["data"]) for x in step.inputs if _is_captured(x)})
        used = frozenset[str]().union(*(found[x] for x in step.inputs))
        is_linear = all(x in slopes or found[x] <= _OF_A_HEAD for x in step.inputs)
        is_int32 = all(x.aval.dtype == _INT32 and not x.aval.shape for x in step.outputs)
        slope = np.zeros(2, int)
        if step.operation in _SIGNS and is_linear and is_int32:
            terms = zip(_SIGNS[step.operation], step.inputs, strict=True)
            slope = slopes[step.outputs[0]] = slope + sum(n * slopes.get(x, 0) for n, x in terms)
        compares = step.operation in _COMPARISONS and {*step.inputs} == {named["q"], named["kv"]}
        if compares or slope[0] == -slope[1] != 0:
            used = used & _OF_A_HEAD | {"diagonal"}
        found.update(dict.fromkeys(step.outputs, used))
    return found


def _is_captured(value: Value) -> bool:
    return value.known is not None and not value.is_constant


def _without_repeats(steps: Sequence[Step], result: Value) -> tuple[list[Step], Value]:
    """So that `ids[q_idx]`, written twice, is one aux array."""
    first, same, kept = dict[Any, Step](), dict[Value, Value](), []
    for step in steps:
        step = step._replace(inputs=[same.get(x, x) for x in step.inputs])
        inputs = (
            (x.aval.dtype, np.asarray(x.known).tobytes()) if x.is_constant else x
            for x in step.inputs
        )
        key: Any = (step.equation.primitive, *inputs, *step.equation.params.items())
        if first.setdefault(key, step) is step:
            kept.append(step)
        same.update(zip(step.outputs, first[key].outputs, strict=True))
    return kept, same.get(result, result)


def _with_views(steps: Sequence[Step], counts: Mapping[Value, int]) -> tuple[list[Step], Any]:
    """Where b or h itself indexes a whole axis of a captured array, that axis is mapped instead.

    XLA would gather an array that is sharded along it. Gives the new steps, and for each value that
    now stands for such a part, the array and the axis of each index.
    """
    same, never, views, changed = {x: x for x in counts}, set(), {}, []
    for step in steps:
        first, *rest = step.inputs or step.outputs
        if step.operation == "lt" and first in same and rest[0].is_constant and rest[0].known == 0:
            never.add(step.outputs[0])
        elif step.operation == "select_n" and first in never and rest[0] in same:
            same[step.outputs[0]] = same[rest[0]]  # JAX's wrap of a negative index
        elif step.operation == "dynamic_slice" and _is_captured(first):
            shape, sizes = first.aval.shape, step.outputs[0].aval.shape
            starts = [(same[x], i) for i, x in enumerate(rest) if x in same and sizes[i] == 1]
            if axes := {x: axis for x, axis in starts if shape[axis] == counts[x]}:
                part = tuple(1 if i in axes.values() else size for i, size in enumerate(shape))
                views[view := Value(first.aval.update(shape=part))] = first.known, axes
                step = step._replace(inputs=[view, *rest])
        changed.append(step)
    return changed, views


class Analysis:
    """The steps that lead from `score` and the indices to `result`, and what each value `uses`."""

    def __init__(self, jaxpr: Any, grid: Grid) -> None:
        score, *indices = (Value(aval) for aval in jaxpr.in_avals)
        self._grid, self._indices = grid, dict(zip(_INDICES, indices, strict=True))
        steps, (result,) = reading.flatten(jaxpr, [score, *indices], keep_custom=True)
        steps, result = _without_repeats(negation.as_subtractions(steps), result)
        counts = dict(zip(indices, grid[:2], strict=False))
        self.steps, self._views = _with_views(reading.leading_to([result], steps), counts)
        roots = {x: frozenset([name]) for name, x in (self._indices | {"score": score}).items()}
        of_views = {
            view: frozenset(["data"]).union(*map(roots.__getitem__, axes))
            for view, (_, axes) in self._views.items()
        }
        self.uses = _dependences(self.steps, of_views | roots)
        self.score, self.result = score, result

    def kind(self, value: Value) -> Kind | None:
        """None if it differs from score to score."""
        return _KINDS.get(tuple(self.uses[value] - _OF_A_HEAD))

    def kind_of_aux(self, aux: Aux) -> Any:
        return Kind.TABLE if aux.element is None else self.kind(aux.value)

    def array(self, aux: Aux) -> jax.Array:
        """[sequences or 1, heads or 1, L]"""
        grid, kind = self._grid, self.kind_of_aux(aux)
        wanted = [aux.value, *(index.value for _, index in aux.fixed)]
        needed = reading.leading_to(wanted, self.steps)
        steps = [branching.without_copies(_with_wide_lookup(step)) for step in needed]
        used = frozenset().union(*(self.uses[x] for x in wanted))
        read = set(wanted).union(*(step.inputs for step in steps))
        views = [x for x in self._views if x in read]
        floats = (x for x in steps if is_float(x.outputs[0].aval.dtype))
        is_risky = any(
            "data" in self.uses[x.outputs[0]] and x.operation not in _LINEAR for x in floats
        )

        def of_head(b: Any, h: Any, offset: Any, parts: list[jax.Array]) -> jax.Array:
            def at(position: Any) -> jax.Array:
                query = offset + position if kind == Kind.ROW else offset
                given = dict(zip(self._indices.values(), (b, h, query, position), strict=True))
                given |= {x: y.reshape(x.aval.shape) for x, y in zip(views, parts, strict=True)}
                array, *indices = map(jnp.asarray, reading.compute(steps, wanted, given))
                for (axis, index), values in zip(aux.fixed, indices, strict=True):
                    array = _part(array, values.ravel()[index.element], axis)
                return array.ravel() if aux.element is None else array.ravel()[aux.element]

            if kind in (Kind.HEAD, Kind.TABLE):
                return at(None).ravel()
            along = jax.vmap(at)
            if is_risky and is_float(aux.value.aval.dtype):
                return _with_finite_gradient(along, positions(kind, grid))
            return along(positions(kind, grid))

        arguments: list[Any] = [np.int32(0), np.int32(0), grid.offset, []]
        mapped: dict[str, list[Any]] = {name: [None, None, None, []] for name in "bh"}
        if kind in (Kind.ROW, Kind.DIAGONAL) and grid.offset.ndim:
            used, mapped["b"][2] = used | {"b"}, 0
        for view in views:
            array, axes = self._views[view]
            order = [axes[x] for name in "bh" if (x := self._indices[name]) in axes]
            arguments[3].append(jnp.moveaxis(array, order, range(len(order))))
            for name in "bh":
                mapped[name][3].append(0 if self._indices[name] in axes else None)
        function = of_head
        for place, name in (1, "h"), (0, "b"):
            if name in used:
                arguments[place], mapped[name][place] = jnp.arange(grid[place], dtype=_INT32), 0
                function = jax.vmap(function, tuple(mapped[name]))
        return lax.expand_dims(function(*arguments), [i for i in (0, 1) if "bh"[i] not in used])


def _part(array: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    """The index is clamped here, because under vmap JAX drops the gradient of one out of range."""
    wide = array.astype(FLOAT32) if is_float(array.dtype) else array
    return lax.dynamic_index_in_dim(wide, jnp.clip(_widened(index), 0, array.shape[axis] - 1), axis)


def positions(kind: Kind, grid: Grid) -> jax.Array:
    """The i, the j or the j - i of each entry of a vector. It has at least one."""
    first = 1 - grid.queries if kind == Kind.DIAGONAL else 0
    end = grid.queries if kind == Kind.ROW else grid.keys
    return lax.iota(_INT32, max(end - first, 1)) + np.int32(first)


def _with_finite_gradient(function: Any, where: jax.Array) -> jax.Array:
    """A vector has entries that no visible score reads, such as log(q_idx - kv_idx) above the
    diagonal. Their cotangent of 0 times a derivative of NaN would spoil a shared parameter's.
    """
    values = lax.stop_gradient(function(where))
    finite = jnp.isfinite(values)
    safe = jnp.where(finite, where, where[0] + lax.argmax(finite, 0, _INT32))
    return jnp.where(finite, function(safe), values)
