"""Runs the candidates for one problem on made-up operands, to check them and to time them."""

import collections
import functools
import math
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_gqa._matmul import plain
from jax_gqa._matmul.problem import Problem
from jax_gqa._matmul.product import FLOAT32, Arrays, Labels, Product, is_float8

# A timed program works through this much memory. That keeps its operands out of the L2 cache, as
# in a model, and makes it outlast its own dispatch.
_BYTES_IN_A_PROGRAM = 512 << 20
_MOST_COPIES = 32
_MOST_RUNS = 200
_MOST_QUEUED = 4

Program = Callable[[Sequence[Arrays]], list[jax.Array]]


def _draw(problem: Problem) -> Arrays:
    """Operands whose results are of the order of 1, so that a wrong epilogue shows."""
    types = problem.operand_types()
    keys = jax.random.split(jax.random.key(0), len(types))
    drawn = {}
    for (name, wanted), key in zip(types.items(), keys, strict=True):
        if name in ("a", "b", "c", "bias"):
            values = jax.random.normal(key, wanted.shape, FLOAT32)
        else:
            values = jax.random.uniform(key, wanted.shape, FLOAT32, 0.5, 1.0)
        if name == ("b_scale" if problem.scales else "b"):
            values /= math.sqrt(problem.k)
        drawn[name] = values.astype(wanted.dtype)
    return drawn


def _by_xla(problem: Problem, platform: str, arrays: Arrays, exactly: bool = False) -> jax.Array:
    """What lowering emits where XLA has won or, `exactly`, the same in float32 throughout."""
    batch, m, k, n = range(4)
    arrays = dict(arrays)
    axes: dict[str, Labels] = {
        "a": (batch, k, m) if problem.transpose_a else (batch, m, k),
        "b": (batch, n, k) if problem.transpose_b else (batch, k, n),
    }
    for name, is_shared in (("a", problem.shared_a), ("b", problem.shared_b)):
        if is_shared:
            arrays[name], axes[name] = arrays[name][0], axes[name][1:]
    if problem.bias:
        arrays["bias"] = arrays["bias"][:, None]
    if problem.scales == "rows":
        arrays["a_scale"] = arrays["a_scale"][:, None]
    if exactly:
        arrays = {name: array.astype(FLOAT32) for name, array in arrays.items()}
    in_full = exactly or (problem.a == "float32" and not problem.tf32)
    product = Product(
        axes["a"],
        axes["b"],
        (batch, m, n),
        FLOAT32 if exactly else np.dtype(problem.out),
        activation=problem.activation,
        precision="highest" if in_full else "high" if problem.tf32 else "default",
    )
    return plain.multiply(arrays, product, platform)


def _is_right(problem: Problem, result: jax.Array, exact: jax.Array) -> jax.Array:
    """Every element may be off by its own rounding, and by a few roundings of a typical sum."""
    epsilon = float(jnp.finfo(result.dtype).eps)
    # Float8 sums, like TF32, keep fewer bits than float32 does.
    of_sums = 2.0**-10 if problem.tf32 or problem.scales else 2.0**-14
    of_sums = max(of_sums, 2.0**-7 if is_float8(result.dtype) else epsilon)
    error = jnp.abs(result.astype(FLOAT32) - exact)
    return jnp.all(error <= 2 * epsilon * jnp.abs(exact) + 8 * of_sums)


class Contest:
    """Works on JAX's default device."""

    def __init__(self, problem: Problem, platform: str) -> None:
        self._problem, self._by_xla = problem, functools.partial(_by_xla, problem, platform)
        types = [*problem.operand_types().values(), problem.result_type()]
        size = sum(x.size * x.dtype.itemsize for x in types)
        copies = min(math.ceil(_BYTES_IN_A_PROGRAM / size), _MOST_COPIES)
        drawn = jax.jit(functools.partial(_draw, problem))()
        self._exact = jax.jit(functools.partial(self._by_xla, exactly=True))(drawn)
        self._is_right = jax.jit(functools.partial(_is_right, problem))
        self._inputs = [drawn, *(jax.tree.map(jnp.copy, drawn) for _ in range(copies - 1))]

    def program(self, algorithm: str | None) -> Program:
        """One product for each copy of the operands. None stands for XLA's."""

        def multiply(arrays: Arrays) -> jax.Array:
            if algorithm is None:
                return self._by_xla(arrays)
            return self._problem.run(arrays, algorithm, alpha=1.0, beta=1.0)

        return jax.jit(lambda inputs: [*map(multiply, inputs)])

    def is_right(self, program: Program) -> bool:
        """Of the last product, which finds the workspace used."""
        return bool(self._is_right(program(self._inputs)[-1], self._exact))

    def microseconds(self, program: Program, seconds: float) -> float:
        """For one product, from running `program` for about that long."""
        # The host may take longer to wake than a short run lasts, so several wait in the queue.
        # Long runs have large results, which must not pile up.
        depth = min(len(self._inputs), _MOST_QUEUED)

        def seconds_for(runs: int) -> float:
            start = time.perf_counter()
            queued: collections.deque[list[jax.Array]] = collections.deque()
            for _ in range(runs):
                queued.append(program(self._inputs))
                if len(queued) > depth:
                    jax.block_until_ready(queued.popleft())
            jax.block_until_ready(list(queued))
            return time.perf_counter() - start

        runs = min(math.ceil(seconds / seconds_for(1)), _MOST_RUNS)
        return 1e6 * seconds_for(runs) / runs / len(self._inputs)
