"""A call whose intermediate values are never saved, under any policy or order of derivative.

jax.checkpoint does not promise that: an outer policy overrules it, and its forward half is inlined
by the first derivative. Here each derivative is another opaque call, on the operands alone.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

Results = TypeVar("Results")

_call = Primitive("jax_gqa_recomputed")
_call.multiple_results = True


def recomputed(function: Callable[..., Results], *operands: Any) -> Results:
    """function(*operands). It must close over no traced value, and return only floats."""
    body, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
    results = _call.bind(*jax.tree.leaves(operands), body=body, pull=None)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


class _Pull(NamedTuple):
    """The transpose of a call that is linear in all but its first operands."""

    fixed: int  # their number
    function: Callable[[Sequence[jax.Array], Sequence[jax.Array]], list[jax.Array]]


def linear(push: Callable[..., Results], pull: Callable[..., Any], saved: Any, x: Any) -> Results:
    """`recomputed` push(saved, x), which is linear in x, with pull(saved, cotangents) as its
    transpose. That may give None for a leaf of zeros.
    """
    body, shapes = jax.make_jaxpr(push, return_shape=True)(saved, x)
    fixed, moving = jax.tree.leaves(saved), jax.tree.leaves(x)
    structures: Any = map(jax.tree.structure, (saved, x, shapes))
    (of_saved, of_x, of_results), types = structures, [*map(jax.typeof, moving)]

    def flat(fixed: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> list[jax.Array]:
        grads = pull(of_saved.unflatten(fixed), of_results.unflatten(cotangents))
        pairs = zip(of_x.flatten_up_to(grads), types, strict=True)
        return [ad.zeros_like_aval(aval) if grad is None else grad for grad, aval in pairs]

    return of_results.unflatten(
        _call.bind(*fixed, *moving, body=body, pull=_Pull(len(fixed), flat))
    )


def _run(*operands: jax.Array, body: Any, pull: Any = None) -> Sequence[jax.Array]:
    return jaxpr_as_fun(body)(*operands)


def _of_others(body: Any, given: dict[int, Any]) -> Callable[[dict[int, Any]], Sequence[jax.Array]]:
    """`body` as a function of some operands, by position. `given` holds the rest."""
    return lambda others: _run(*(x for _, x in sorted((given | others).items())), body=body)


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], body: Any, pull: Any) -> Any:
    def push(given: dict[int, Any], moving: dict[int, Any]) -> Sequence[jax.Array]:
        return jax.jvp(_of_others(body, given), ({i: given[i] for i in moving},), (moving,))[1]

    moving = {
        index: tangent
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and jnp.issubdtype(tangent.dtype, jnp.floating)
    }
    return _call.bind(*operands, body=body, pull=pull), recomputed(
        push, dict(enumerate(operands)), moving
    )


def _transpose(cotangents: Sequence[Any], *operands: Any, body: Any, pull: _Pull | None) -> Any:
    wanted = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    used = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}

    def transposed(given: dict[int, Any], used: dict[int, Any]) -> dict[int, jax.Array]:
        def results(others: dict[int, Any]) -> dict[int, jax.Array]:
            return {i: x for i, x in enumerate(_of_others(body, given)(others)) if i in used}

        return jax.linear_transpose(results, wanted)(used)[0]

    if pull is None:
        given = {i: x for i, x in enumerate(operands) if i not in wanted}
        grads = recomputed(transposed, given, used)
    else:
        cotangents = [ad.instantiate_zeros(x) for x in cotangents]
        grads = dict(enumerate(pull.function(operands[: pull.fixed], cotangents), pull.fixed))
    return [grads[index] if index in wanted else None for index in range(len(operands))]


def _batch(axis: Any, operands: Any, dims: Sequence[int | None], body: Any, pull: Any) -> Any:
    if all(dim is None for dim in dims):
        return _call.bind(*operands, body=body, pull=pull), [None] * len(body.out_avals)
    if pull is None:
        function = jax.vmap(jaxpr_as_fun(body), tuple(dims), axis_name=axis.name)
        return recomputed(function, *operands), [0] * len(body.out_avals)

    def mapped(function: Callable[..., Any]) -> Any:
        return jax.vmap(function, ([*dims[: pull.fixed]], 0), axis_name=axis.name)

    moving = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for x, dim in zip(operands[pull.fixed :], dims[pull.fixed :], strict=True)
    ]
    push = mapped(lambda fixed, moving: _run(*fixed, *moving, body=body))
    results = linear(push, mapped(pull.function), [*operands[: pull.fixed]], moving)
    return results, [0] * len(results)


# JAX's high-level primitives, such as searchsorted, may stay in the body until that is lowered.
_call.is_high = lambda *_, **__: False  # type: ignore[method-assign]
_call.def_impl(_run)
_call.def_effectful_abstract_eval(lambda *_, body, pull: (body.out_avals, body.effects))
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
batching.fancy_primitive_batchers[_call] = _batch
mlir.register_lowering(_call, mlir.lower_fun(_run, multiple_results=True))
