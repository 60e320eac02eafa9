"""Runs a problem with `compute_dtype=float8_e4m3fn`, and holds it to that option's bound."""

import jax
import jax.numpy as jnp
import numpy as np

from support.attention import reference

FLOAT8 = {"compute_dtype": jnp.float8_e4m3fn}
BOUND = 0.07  # relative RMS error


def run(problem, **options):
    """The results by name, in float32."""
    traced = {name: x for name, x in problem.options.items() if isinstance(x, np.ndarray)}
    call = problem.backend.jit(lambda x, y: problem.attend(x, **y, **FLOAT8, **options))
    return {name: np.asarray(x, np.float32) for name, x in call(problem.inputs, traced).items()}


def expected_of(problem):
    options = problem.options | {"forward_mode": False}
    results, _ = reference.attention(problem.inputs, problem.cotangents, options)
    return {name: results[name] for name in problem.cotangents}


def error(found, expected, axis=None):
    """Relative RMS."""
    squares = (np.square(np.float64(x)).sum(axis) for x in (found - expected, expected))
    return np.sqrt(next(squares) / np.maximum(next(squares), 1e-300))


def assert_close(found, expected, rows=np.s_[:], bound=BOUND):
    """No head may hide among the others, and what is 0 or -inf must be exactly so."""
    found, expected = jax.tree.map(lambda x: np.float64(x)[:, rows], (found, expected))
    assert error(found["output"], expected["output"]) < bound
    assert error(found["output"], expected["output"], (1, 3)).max() < 1.5 * bound
    assert not found["output"][~expected["output"].any(-1)].any()
    for name in found.keys() - {"output"}:
        is_empty = expected[name] == -np.inf
        np.testing.assert_array_equal(found[name] == -np.inf, is_empty)
        assert np.abs(found[name][~is_empty] - expected[name][~is_empty]).mean() < bound


def check(problem, rows=np.s_[:], **options):
    found = run(problem, **options)
    assert_close(found, expected_of(problem), rows)
    return found


def offset_keys(problem, size):
    """Adds one vector to all the keys of each head."""
    key = problem.inputs["key"]
    key += (size * np.random.default_rng(0).standard_normal(key[:, :1].shape)).astype(key.dtype)
    return problem
