"""Reads a function into a Program, and leaves to JAX the operands that the kernel cannot compute.

Shapes are aligned at their last axes, as in NumPy, so a broadcast that keeps to that is no work.
"""

import contextlib
import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jax_gqa._codegen import emitting, number_types
from jax_gqa._codegen.program import FLOAT32, Builder, Custom, Node, Program, is_float
from jax_gqa._core import arguments, meshes
from jax_gqa._core.errors import NoKernelError

_IDENTITIES = ("copy", "name", "pvary")
_CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
_CASTS = ("convert_element_type",)
_CALLS = ("jit", "call", "closed_call", "eval_jaxpr", "remat2", "checkpoint")

# A custom rule may call its own function, so rules cannot be followed to the end.
ORDERS_OF_DERIVATIVE = 2

_LONGEST_NAME = 48
_UNNAMED = ("convert_element_type", "stop_gradient", "constant")
_WORDS = {"integer_pow": "pow", "select_n": "where", "logistic": "sigmoid", "result": "custom"}


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    aval: Any
    known: Any = None  # a literal, or an array or tracer that the function closes over
    is_constant: bool = False  # a scalar in the function's text, as opposed to data


class Step(NamedTuple):
    equation: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    label: str  # the name of the outermost call around it, if any

    @property
    def operation(self) -> str:
        return self.equation.primitive.name

    def bind(self, *arrays: Any) -> list[jax.Array]:
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            results = primitive.bind(*arrays, **primitive.get_bind_params(self.equation.params))
        return list(results) if primitive.multiple_results else [results]


def _callee(equation: JaxprEqn) -> Any:
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


def _label_of(equation: JaxprEqn) -> str:
    """The name of the function that an equation calls, or "" if there is none."""
    if equation.primitive.name in _CUSTOM_CALLS:
        name = _callee(equation).jaxpr.debug_info.func_name
    else:
        name = equation.params.get("name") if equation.primitive.name == "jit" else ""
    return name.strip("_") if re.fullmatch(r"_*[A-Za-z]\w*", name or "", re.ASCII) else ""


def _opens(equation: Any, keep_custom: bool) -> bool:
    if equation.primitive.name in _CUSTOM_CALLS:
        return not (keep_custom and any(is_float(x.aval.dtype) for x in equation.outvars))
    return equation.primitive.name in _CALLS


def flatten(
    closed: Any, inputs: Sequence[Value], keep_custom: bool, label: str = ""
) -> tuple[list[Step], list[Value]]:
    """The steps and results of a jaxpr. Opening a custom call loses its derivative rule."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, array in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        values[variable] = Value(variable.aval, array)

    def value_of(atom: Any) -> Value:
        if not isinstance(atom, Literal):
            return values[atom]
        is_constant = np.ndim(atom.val) == 0 and not isinstance(atom.val, jax.Array)
        return Value(atom.aval, atom.val, is_constant)

    steps: list[Step] = []
    for equation in jaxpr.eqns:
        operands = [value_of(atom) for atom in equation.invars]
        own_label = label or _label_of(equation)
        if _opens(equation, keep_custom):
            inner, results = flatten(_callee(equation), operands, keep_custom, own_label)
            steps += inner
        else:
            # The use of a mapped axis counts as an effect, but does nothing.
            if any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects):
                raise NoKernelError(f"{equation.primitive.name} has a side effect")
            results = [Value(variable.aval) for variable in equation.outvars]
            steps.append(Step(equation, operands, results, own_label))
        values.update(zip(equation.outvars, results, strict=True))
    return steps, [value_of(atom) for atom in jaxpr.outvars]


def of_floats(function: Callable, arguments: Sequence[Any]) -> tuple[Callable, list[Any]]:
    """`function` as one of its float arguments alone, and those arguments."""

    def partial(*floats: jax.Array) -> Any:
        remaining = iter(floats)
        return function(*(next(remaining) if is_float(x.dtype) else x for x in arguments))

    return partial, [x for x in arguments if is_float(x.dtype)]


def _trace_rule(step: Step, constants: Collection[int]) -> tuple[Any, list[int]]:
    """A custom rule's jaxpr, and which outputs are gradients of inputs smaller than the results.

    `Custom` gives its form. The inputs numbered in `constants` need no gradient, so the rule may
    give them what it likes.
    """
    avals, results = [x.aval for x in step.inputs], [x.aval for x in step.outputs]
    floats = {index: aval for index, aval in enumerate(avals) if is_float(aval.dtype)}

    def forward(inputs: list[jax.Array], tangents: list[jax.Array]) -> Any:
        function, primals = of_floats(step.bind, inputs)
        return jax.jvp(function, primals, tangents)

    def backward(inputs: list[jax.Array], cotangents: list[jax.Array]) -> Any:
        function, primals = of_floats(step.bind, inputs)
        outputs, pull_back = jax.vjp(function, *primals)
        return outputs, [
            np.zeros((), avals[index].dtype) if index in constants else gradient
            for index, gradient in zip(floats, pull_back(cotangents), strict=True)
        ]

    gradients = enumerate(floats.values(), start=len(results))
    summed = [index for index, aval in gradients if aval.shape != results[0].shape]
    try:
        if step.operation == "custom_jvp_call":
            return jax.make_jaxpr(forward)(avals, [*floats.values()]), []
        return jax.make_jaxpr(backward)(avals, results), summed
    except Exception as error:  # the function is still of use to those who never differentiate it
        cause = str(error).partition("\n")[0]
        raise NoKernelError(f"the rule raised {type(error).__name__}: {cause}") from error


def require_held(*values: Value) -> None:
    """Device code must be able to hold their types."""
    for value in values:
        number_types.code_of(value.aval.dtype)


def _keeps_elements_in_place(step: Step) -> bool:
    if step.operation == "broadcast_in_dim":
        before, after = step.inputs[0].aval.ndim, step.outputs[0].aval.ndim
        axes = step.equation.params["broadcast_dimensions"]
        return tuple(axes) == tuple(range(after - before, after))
    if step.operation == "reshard":  # `where` shards each input as the others are sharded
        splits = (meshes.explicit_split(x.aval) for x in (*step.inputs, *step.outputs))
        return all(old in ((), new) for old, new in zip(*splits, strict=True))
    return step.operation in _IDENTITIES


def _operation_of(step: Step) -> str:
    operation = "add" if step.operation == "add_any" else step.operation
    if not (step.inputs and emitting.supports(operation, step.inputs[0].aval.dtype)):
        where = f" (in {step.label})" if step.label not in ("", operation) else ""
        raise NoKernelError(
            f"{operation}{where} is not an elementwise operation that can be generated"
        )
    return operation


def require_elementwise(step: Step) -> None:
    if not (_keeps_elements_in_place(step) or step.operation in _CUSTOM_CALLS + _CASTS):
        _operation_of(step)
    shape = step.outputs[0].aval.shape
    if not all(arguments.broadcasts(x.aval.shape, shape) for x in step.inputs):
        raise NoKernelError(f"{step.label or step.operation} is not elementwise")


def _primitive(step: Step, inputs: tuple[int, ...]) -> Node:
    operation = _operation_of(step)
    require_held(*step.inputs, *step.outputs)
    source, dtype = step.inputs[0].aval.dtype, step.outputs[0].aval.dtype
    if operation == "bitcast_convert_type" and source.itemsize != dtype.itemsize:
        raise NoKernelError(f"{operation} to another width is not elementwise")
    kept = []
    for name, value in sorted(step.equation.params.items()):
        if name in emitting.KEPT_PARAMETERS and isinstance(value, int | np.integer | enum.Enum):
            kept.append((name, value))
        elif value is not None and name not in emitting.IGNORED_PARAMETERS:
            raise NoKernelError(f"{operation} with {name}={value} cannot be generated")
    return Node(operation, dtype, inputs, tuple(kept))


class Reader:
    """Custom derivative rules are kept for `orders` orders of derivative."""

    def __init__(self, orders: int) -> None:
        self.orders = orders
        self.builder = Builder()
        # A step that cannot be generated matters only if a result turns out to need it.
        self.places: dict[Value, int | NoKernelError] = {}

    def place_of(self, value: Value) -> int:
        if value not in self.places:
            self.places[value] = self.place_of_outsider(value)
        place = self.places[value]
        if isinstance(place, NoKernelError):
            raise place
        return place

    def place_of_outsider(self, value: Value) -> int:
        """For a value that no step has given."""
        if value.aval.shape or isinstance(value.known, jax.core.Tracer):
            raise NoKernelError("a rule closes over an array")
        return self.builder.constant(value.known, value.aval.dtype)

    def read(self, step: Step) -> None:
        try:
            self.translate(step)
        except NoKernelError as error:
            self.places.update(dict.fromkeys(step.outputs, error))

    def translate(self, step: Step) -> None:
        inputs = tuple(map(self.place_of, step.inputs))
        if _keeps_elements_in_place(step):
            places = list(inputs)
        elif step.operation in _CUSTOM_CALLS:
            places = self._custom(step, inputs)
        elif step.operation in _CASTS:
            places = [self.builder.cast(inputs[0], step.outputs[0].aval.dtype)]
            if self.builder.nodes[places[0]].constant is None:  # x64 mode has 64-bit literals
                require_held(*step.inputs, *step.outputs)
        else:
            places = [self.builder.add(_primitive(step, inputs))]
        self.places.update(zip(step.outputs, places, strict=True))

    def _custom(self, step: Step, inputs: tuple[int, ...]) -> list[int]:
        require_held(*step.inputs, *step.outputs)
        name, avals = step.label or step.operation, [value.aval for value in step.outputs]
        if step.equation.params["num_consts"]:
            raise NoKernelError(f"{name} has a custom derivative and closes over an array")
        if any(x.shape != avals[0].shape or not is_float(x.dtype) for x in avals):
            raise NoKernelError(f"{name} has a custom derivative and results of several kinds")
        body = read_jaxpr(_callee(step.equation), orders=0)
        constants = {i for i, x in enumerate(inputs) if self.builder.nodes[x].constant is not None}
        try:
            jaxpr, summed = _trace_rule(step, constants)
            custom = Custom(body, read_jaxpr(jaxpr, self.orders - 1, zeros=summed))
        except NoKernelError as error:
            raise NoKernelError(f"in the derivative of {name}, {error}") from None
        call = self.builder.add(Node(step.operation, FLOAT32, inputs, custom))
        results = (Node("result", x.dtype, (call,), i) for i, x in enumerate(avals))
        return [*map(self.builder.add, results)]


def read_jaxpr(jaxpr: Any, orders: int, zeros: Collection[int] = ()) -> Program:
    """The whole of a jaxpr. The outputs numbered in `zeros` must be zero."""
    reader = Reader(orders)
    values = [Value(aval) for aval in jaxpr.in_avals]
    inputs = [reader.builder.input(value.aval.dtype) for value in values]
    reader.places.update(zip(values, inputs, strict=True))
    steps, results = flatten(jaxpr, values, keep_custom=orders > 0)
    for step in steps:
        reader.read(step)
    outputs = [reader.place_of(result) for result in results]
    if any(reader.builder.nodes[outputs[index]].constant != 0 for index in zeros):
        raise NoKernelError("the gradient of a broadcast argument is not elementwise")
    return reader.builder.finish(inputs, outputs)


_Operand = tuple[Value, tuple[int, ...]]  # with the axes of y that it has


class _Partition(Reader):
    def __init__(self, first: Value) -> None:
        super().__init__(ORDERS_OF_DERIVATIVE)
        self.shape = first.aval.shape
        self.first = self.places[first] = self.builder.input(first.aval.dtype)
        self.operands: dict[_Operand, int] = {}
        self.labels: dict[int, str] = {}
        self._dependent = {first}
        self._constant: set[Value] = set()
        # JAX has to make these at full size, so it may as well make what follows from them.
        self._left_to_jax: set[Value] = set()

    def _operand(self, value: Value, axes: Iterable[int], rank: int) -> int:
        """`value` has these `axes` of an array of this `rank`."""
        key = value, tuple(axis + len(self.shape) - rank for axis in axes)
        if key not in self.operands:
            self.operands[key] = self.builder.input(value.aval.dtype)
        return self.operands[key]

    def place_of_outsider(self, value: Value) -> int:
        if value.is_constant:
            return self.builder.constant(value.known, value.aval.dtype)
        return self._operand(value, range(value.aval.ndim), value.aval.ndim)

    def translate(self, step: Step) -> None:
        super().translate(step)
        for place in map(self.place_of, step.outputs):
            if place not in map(self.place_of, step.inputs):
                self.labels.setdefault(place, step.label)

    def take(self, step: Step) -> None:
        if self._dependent.intersection(step.inputs):
            self._dependent.update(step.outputs)
            self.read(step)
        elif step.outputs:
            with contextlib.suppress(NoKernelError):
                self._take_independent(step)
            outside = (value for value in step.outputs if value not in self.places)
            self._left_to_jax.update(x for x in outside if x.aval.shape == self.shape)

    def _take_independent(self, step: Step) -> None:
        result = step.outputs[0]
        if all(value.is_constant or value in self._constant for value in step.inputs):
            super().translate(step)  # with no label
            self._constant.update(step.outputs)
        elif self._left_to_jax.intersection(step.inputs):
            return
        elif _keeps_elements_in_place(step):
            self.translate(step)
        elif step.operation == "broadcast_in_dim":
            axes = step.equation.params["broadcast_dimensions"]
            self.places[result] = self._operand(step.inputs[0], axes, result.aval.ndim)
        elif result.aval.shape == self.shape:
            self.translate(step)


def _check_types(first: ShapedArray, operands: Iterable[_Operand], result: ShapedArray) -> None:
    """The result must be what broadcasting the inputs against each other gives."""
    if result.shape != first.shape:
        raise NoKernelError(f"the result has the shape {result.shape}, not {first.shape}")
    split = meshes.explicit_split(first)
    for value, axes in operands:
        aval = value.aval
        for axis, size, names in zip(axes, aval.shape, meshes.explicit_split(aval), strict=True):
            # A function with a custom derivative can bring in anything as an argument.
            if axis < 0 or size not in (1, first.shape[axis]):
                raise NoKernelError(f"the shape {aval.shape} does not fit {first.shape}")
            split[axis] = split[axis] or names
    if split != meshes.explicit_split(result):
        raise NoKernelError("the result is sharded otherwise than the inputs")


def leading_to(wanted: Sequence[Value], steps: Sequence[Step]) -> list[Step]:
    needed = set(wanted)
    for step in reversed(steps):
        if needed.intersection(step.outputs):
            needed.update(step.inputs)
    return [step for step in steps if needed.intersection(step.outputs)]


def compute(
    steps: Sequence[Step], wanted: Sequence[Value], given: Mapping[Value, Any]
) -> list[Any]:
    """Runs, in JAX, only the steps that lead from known and given values to the wanted ones."""
    arrays = dict(given)
    for step in leading_to(wanted, steps):
        # Inside shard_map, what is given may vary over other mesh axes than what was traced.
        inputs = meshes.vary_alike([arrays.get(value, value.known) for value in step.inputs])
        as_traced = [value.aval.manual_axis_type.varying for value in step.inputs]
        if step.operation == "pvary":
            manual = jax.sharding.get_abstract_mesh().manual_axes
            axes = {*step.equation.params["axes"]}.intersection(manual) - meshes.varying(inputs[0])
            results = [lax.pcast(inputs[0], tuple(sorted(axes)), to="varying")]
        elif [*map(meshes.varying, inputs)] == as_traced:
            results = step.bind(*inputs)
        else:
            results = _retraced(step, jax.typeof(inputs[0]))(*inputs)
        arrays.update(zip(step.outputs, results, strict=True))
    return [arrays.get(value, value.known) for value in wanted]


def _replay(jaxpr: Any, *arrays: Any) -> list[jax.Array]:
    values = [Value(aval) for aval in jaxpr.in_avals]
    found = compute(*flatten(jaxpr, values, True), dict(zip(values, arrays, strict=True)))
    return [meshes.vary_as(x, arrays) for x in found]


def _retraced(step: Step, like: ShapedArray) -> Callable[..., Any]:
    """The step for inputs that all vary as `like` does, as must those of its inner functions."""

    def again(parameter: Any) -> Any:
        if type(parameter) is tuple:
            return tuple(map(again, parameter))
        if not isinstance(parameter, ClosedJaxpr):
            return parameter
        types = (meshes.typed_like(like, x.shape, x.dtype, 0) for x in parameter.in_avals)
        return jax.make_jaxpr(functools.partial(_replay, parameter))(*types)

    def jvp(inputs: Any, tangents: Any) -> Any:
        floats = (t for x, t in zip(inputs, tangents, strict=True) if is_float(x.dtype))
        outputs = _replay(_trace_rule(step, ())[0], *inputs, *floats)
        return outputs[: len(step.outputs)], outputs[len(step.outputs) :]

    if step.operation == "custom_jvp_call":
        function = jax.custom_jvp(lambda *inputs: _replay(_callee(step.equation), *inputs))
        function.defjvp(jvp)
        return function
    parameters = {name: again(x) for name, x in step.equation.params.items()}
    return step._replace(equation=step.equation.replace(params=parameters)).bind


def _name_of(steps: Iterable[tuple[str, str]], first: np.dtype, result: np.dtype) -> str:
    """For profilers to show. `steps` holds the operation and the label of each node, in order."""
    words = dict.fromkeys(
        label or _WORDS.get(operation, operation)
        for operation, label in steps
        if operation not in _UNNAMED
    )
    ending = f"_to_{result}" if result != first else ""
    name = "_".join(words)
    if len(name + ending) > _LONGEST_NAME:
        room = _LONGEST_NAME - len(ending)
        name = name[: room + 1].rpartition("_")[0] or name[:room]
    return (name + ending).strip("_")


def read_function(
    function: Callable[[jax.Array], Any], first: ShapedArray, rewrite: Callable[..., Any] = list
) -> tuple[str, Program, list[jax.Array]]:
    """The name and the program of the kernel's part of a function, and that part's operands."""
    jaxpr, returned = jax.make_jaxpr(function, return_shape=True)(first)
    if not isinstance(returned, jax.ShapeDtypeStruct):
        raise NoKernelError(f"the result is a {type(returned).__name__}, not one array")
    y = Value(first)
    require_held(y)
    steps, (result,) = flatten(jaxpr, [y], keep_custom=True)
    steps, partition = rewrite(steps), _Partition(y)
    for step in steps:
        partition.take(step)
    output = partition.place_of(result)
    require_held(result)

    needed = partition.builder.needed_by([output])
    operands = {key: place for key, place in partition.operands.items() if place in needed}
    _check_types(first, operands, jaxpr.out_avals[0])
    nodes, labels = partition.builder.nodes, partition.labels
    named = [(nodes[place].operation, labels[place]) for place in needed if place in labels]
    program = partition.builder.finish([partition.first, *operands.values()], [output])

    arrays = compute(steps, [value for value, _ in operands], {})
    expanded = [
        lax.expand_dims(jnp.asarray(array), [i for i in range(first.ndim) if i not in axes])
        for array, (_, axes) in zip(arrays, operands, strict=True)
    ]
    return _name_of(named, first.dtype, returned.dtype), program, expanded
