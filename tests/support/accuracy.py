"""The accuracy bound.

The RMS error against float64 is at most twice that of plain attention in the same type (four times
in float32), plus the type's epsilon times the reference's RMS. Where the true result vanishes by
cancellation, two epsilons of the terms that cancel are allowed too.

An RMS over a large array can hide one wrong row, so each row is also bounded alone, and a row that
nothing contributes to must be exactly 0.
"""

import jax.numpy as jnp
import numpy as np

from support import reference

# One row's error is a small sample, and the worst of a million rows is far above the mean.
_ROW_FACTOR = 6
# A result this many times smaller than its terms has vanished by cancellation.
_CANCELLED = 4
# The log-sum-exp of 16-bit inputs is float32, but tensor cores truncate as they add.
_LSE_EPSILONS = 32


def _epsilon(dtype):
    return float(jnp.finfo(dtype).eps)


def _rms(array, axis=None):
    return np.sqrt(np.mean(np.square(array), axis=axis))


def _where(wrong):
    places = np.argwhere(wrong)
    return (
        f"{len(places)} of {wrong.size} rows; [batch, token, head] from {places.min(axis=0)} to "
        f"{places.max(axis=0)}, first {places[:6].tolist()}"
    )


def _fault(actual, exact, allowed, terms, epsilon):
    """What is wrong with `actual` [B, tokens, heads, C], or None. Other arguments are by row."""
    finite = np.isfinite(actual).all(axis=-1)
    if not finite.all():
        return f"NaN or inf in {_where(~finite)}"
    error, size = _rms(actual - exact, axis=-1), _rms(exact, axis=-1)
    bound = _rms(allowed) + epsilon * _rms(size)
    if _CANCELLED * _rms(size) < _rms(terms):
        bound += 2 * epsilon * _rms(terms)
    outliers = error > _ROW_FACTOR * (bound + allowed + epsilon * (size + terms))
    if _rms(error) > bound:
        worst = outliers if outliers.any() else error > bound
        return f"RMS error {_rms(error):.3g} > {bound:.3g} (RMS {_rms(size):.3g}); {_where(worst)}"
    if outliers.any():
        return f"errors up to {error[outliers].max():.3g} (bound {bound:.3g}) in {_where(outliers)}"
    stray = (actual != 0).any(axis=-1) & (exact == 0).all(axis=-1) & (terms == 0)
    if actual.shape[-1] > 1 and stray.any():
        return f"not exactly 0 in {_where(stray)}"
    return None


def faults(problem, results):
    """Each result of `problem` that misses the bound, by name, with a description."""
    dtype = problem.inputs["query"].dtype
    arguments = (problem.inputs, problem.cotangents, problem.options)
    exact, terms = reference.attention(*arguments)
    # Nothing here is finer than float64, so its plain error is float32's, scaled down.
    plain_dtype = np.dtype(np.float32) if dtype == np.float64 else dtype
    plain, _ = reference.attention(*arguments, dtype=plain_dtype)
    factor = (2 if dtype.itemsize == 2 else 4) * _epsilon(dtype) / _epsilon(plain_dtype)

    assert results.keys() == exact.keys()
    found = {}
    for name, actual in results.items():
        wanted_dtype = np.float32 if name == "lse" and dtype.itemsize == 2 else dtype
        assert (name, actual.shape, actual.dtype) == (name, exact[name].shape, wanted_dtype)
        if actual.size == 0:
            continue
        arrays, epsilon = (actual.astype(np.float64), exact[name], plain[name]), _epsilon(dtype)
        if name == "lse":
            blind = exact[name] == -np.inf
            if (actual[blind] != -np.inf).any():
                found[name] = f"not -inf in {_where(blind & (actual != -np.inf))}"
                continue
            arrays = [np.where(blind, 0, array)[..., None] for array in arrays]
            epsilon = min(epsilon, _LSE_EPSILONS * _epsilon(np.float32))
        actual, wanted, baseline = arrays
        allowed = factor * _rms(baseline - wanted, axis=-1)
        if fault := _fault(actual, wanted, allowed, terms.get(name, 0.0), epsilon):
            found[name] = fault
    return found


def assert_accurate(problem, results):
    found = faults(problem, results)
    assert not found, "\n".join(f"{name}: {fault}" for name, fault in found.items())


def check(problem):
    """Runs `problem`, holds every result to the bound, and returns the results."""
    results = problem.run()
    assert_accurate(problem, results)
    return results
