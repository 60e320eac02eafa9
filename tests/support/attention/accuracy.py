"""The accuracy bound.

The RMS error against float64 is at most twice that of plain attention in the same type (four times
in float32), plus the type's epsilon times the reference's RMS. Where the true result vanishes by
cancellation, a few of float32's epsilons of the terms that cancel are allowed too. Those of a
16-bit type would hide an inexact delta.

TF32 counts as a type of its own, with float16's epsilon and factor. Plain attention in it rounds
the operands of each product.

An RMS over a large array can hide one wrong row, so each row is also bounded alone, and a row that
nothing contributes to must be exactly 0.

The gradients of the sinks, the slopes, the scale and a small bias are a few sums of terms that
cancel. So few numbers have no RMS to speak of, and each is held to two epsilons of its own terms.
The gradient of an array that a score_mod captures is held to the same, as an RMS over the array.
"""

import jax.numpy as jnp
import numpy as np

from support.attention import reference
from support.backends import TF32_EPSILON

# One row's error is a small sample, and the worst of a million rows is far above the mean.
_ROW_FACTOR = 6
# A result this many times smaller than its terms has vanished by cancellation.
_CANCELLED = 4
# What dP - delta may lose in a narrower type than float32, in float32's epsilons of its terms.
_DELTA_EPSILONS = 16
# The log-sum-exp of 16-bit inputs is float32, but tensor cores truncate as they add.
_LSE_EPSILONS = 32
# What a long sum in the wide type may lose, in that type's epsilons of its terms.
_SUM_EPSILONS = 32
# A bias with fewer numbers than this that reach a score is small.
_FEW = 64


def _epsilon(dtype):
    return float(jnp.finfo(dtype).eps)


def _rms(array, axis=None):
    return np.sqrt(np.mean(np.square(array), axis=axis))


def _where(wrong):
    places = np.argwhere(wrong)
    return (
        f"{len(places)} of {wrong.size} rows; indices from {places.min(axis=0)} to "
        f"{places.max(axis=0)}, first {places[:6].tolist()}"
    )


def _fault(actual, exact, allowed, terms, epsilon):
    """What is wrong with `actual` [..., C], or None. Other arguments are by row."""
    finite = np.isfinite(actual).all(axis=-1)
    if not finite.all():
        return f"NaN or inf in {_where(~finite)}"
    error, size = _rms(actual - exact, axis=-1), _rms(exact, axis=-1)
    bound = _rms(allowed) + epsilon * _rms(size)
    of_terms = min(2 * epsilon, _DELTA_EPSILONS * _epsilon(np.float32))
    if _CANCELLED * _rms(size) < _rms(terms):
        bound += of_terms * _rms(terms)
    outliers = error > _ROW_FACTOR * (bound + allowed + epsilon * size + of_terms / 2 * terms)
    if _rms(error) > bound:
        worst = outliers if outliers.any() else error > bound
        return f"RMS error {_rms(error):.3g} > {bound:.3g} (RMS {_rms(size):.3g}); {_where(worst)}"
    if outliers.any():
        return f"errors up to {error[outliers].max():.3g} (bound {bound:.3g}) in {_where(outliers)}"
    stray = (actual != 0).any(axis=-1) & (exact == 0).all(axis=-1) & (terms == 0)
    if actual.shape[-1] > 1 and stray.any():
        return f"not exactly 0 in {_where(stray)}"
    return None


def _fault_of_sums(actual, exact, allowed):
    wrong = ~(abs(actual - exact) <= allowed)
    if wrong.any():
        return (
            f"{actual[wrong][:6]} for {exact[wrong][:6]}, beyond {allowed[wrong][:6]}, "
            f"at {np.argwhere(wrong)[:6].tolist()}"
        )
    return None


def _fault_of_lse(actual, exact, plain, factor, epsilon):
    blind = exact == -np.inf
    if (actual[blind] != -np.inf).any():
        return f"not -inf in {_where(blind & (actual != -np.inf))}"
    actual, exact, plain = (np.where(blind, 0, x)[..., None] for x in (actual, exact, plain))
    return _fault(actual, exact, factor * _rms(plain - exact, axis=-1), 0.0, epsilon)


def _is_a_few_sums(name, terms):
    if name == "bias_grad":
        return terms[name].shape[-1:] in ((), (1,)) or np.count_nonzero(terms[name]) < _FEW
    return name in ("sinks_grad", "alibi_slopes_grad", "scale_grad")


def _of_underflow(output, output_grad, dtype):
    """For each head, what dO . O loses in rows whose whole output is subnormal in its type."""
    limits, largest = jnp.finfo(dtype), abs(output).max(axis=-1, initial=0)
    underflows = (largest > 0) & (largest < float(limits.smallest_normal))
    losses = np.minimum(abs(output), float(limits.smallest_subnormal) / 2)
    terms = losses * np.where(underflows[..., None], abs(np.asarray(output_grad, np.float64)), 0)
    return terms.sum(axis=(*range(output.ndim - 2), -1))


def _factor(dtype, plain_dtype, tf32):
    return (2 if dtype.itemsize == 2 or tf32 else 4) * _epsilon(dtype) / _epsilon(plain_dtype)


def faults(problem, results):
    """Each result of `problem` that misses the bound, by name, with a description."""
    dtype, tf32 = problem.inputs["query"].dtype, problem.backend.tf32
    own_epsilon = TF32_EPSILON if tf32 else _epsilon(dtype)
    wide = np.dtype(np.float64 if dtype == np.float64 else np.float32)
    arguments = (problem.inputs, problem.cotangents, problem.options)
    exact, terms = reference.attention(*arguments)
    # Nothing here is finer than float64, so its plain error is float32's, scaled down.
    plain_dtype = np.dtype(np.float32) if dtype == np.float64 else dtype
    plain, _ = reference.attention(*arguments, dtype=plain_dtype, tf32=tf32)
    factor = _factor(dtype, plain_dtype, tf32)
    dtypes = {"output": dtype, "output_tangent": dtype, "lse": wide, "lse_tangent": wide}
    dtypes["max_logit"] = np.dtype(np.float32)
    dtypes |= {f"{name}_grad": array.dtype for name, array in problem.inputs.items()}

    def fault(name, actual):
        epsilon = max(own_epsilon, _epsilon(dtypes[name]))
        of_lse = _LSE_EPSILONS * _epsilon(wide) if dtype.itemsize == 2 else epsilon
        if name in ("lse", "max_logit"):
            return _fault_of_lse(actual, exact[name], plain[name], factor, of_lse)
        allowed = factor * abs(plain[name] - exact[name])
        if name == "lse_tangent":  # a weighted mean of numbers of either sign
            allowed += of_lse * terms[name]
            return _fault(actual[..., None], exact[name][..., None], allowed, 0.0, of_lse)
        if dtypes[name] != dtype:  # `plain` is not rounded to that type, which may underflow
            allowed += float(jnp.finfo(dtypes[name]).smallest_subnormal) / 2
        of_terms = 2 * own_epsilon + _SUM_EPSILONS * _epsilon(wide)
        if name.startswith(reference.CAPTURED):
            bound = _rms(allowed) + epsilon * _rms(exact[name]) + of_terms * _rms(terms[name])
            error = _rms(actual - exact[name])
            return None if error <= bound else f"RMS error {error:.3g} > {bound:.3g}"
        if _is_a_few_sums(name, terms):
            allowed += epsilon * abs(exact[name]) + of_terms * terms[name]
            if name == "sinks_grad":  # XLA flushes a row's share to 0 where it is subnormal
                allowed += float(jnp.finfo(wide).smallest_normal) * exact["output"].size
                allowed += _of_underflow(exact["output"], problem.cotangents["output"], dtype)
            return _fault_of_sums(*np.atleast_1d(actual, exact[name], allowed))
        row_terms = _rms(terms[name], axis=-1) if name == "bias_grad" else terms.get(name, 0.0)
        return _fault(actual, exact[name], _rms(allowed, axis=-1), row_terms, epsilon)

    assert results.keys() == exact.keys()
    for name, actual in results.items():
        assert (name, actual.shape, actual.dtype) == (name, exact[name].shape, dtypes[name])
    found = {name: fault(name, x.astype(np.float64)) for name, x in results.items() if x.size}
    return {name: description for name, description in found.items() if description}


def assert_accurate(problem, results):
    found = faults(problem, results)
    assert not found, "\n".join(f"{name}: {fault}" for name, fault in found.items())


def check(problem):
    """Runs `problem`, holds every result to the bound, and returns the results."""
    results = problem.run()
    assert_accurate(problem, results)
    return results


def assert_output_accurate(output, tf32=False, **arguments):
    """For a call with no gradients. Its tokens may be float64, for the reference alone to see."""
    dtype = output.dtype
    plain_dtype = np.dtype(np.float32) if dtype == np.float64 else dtype
    rounded = {name: arguments[name].astype(plain_dtype) for name in ("query", "key", "value")}
    cotangents = {"output": np.zeros(output.shape)}
    exact = reference.attention({}, cotangents, arguments)[0]["output"]
    plain = reference.attention({}, cotangents, arguments | rounded, plain_dtype, tf32)[0]["output"]
    allowed = _factor(dtype, plain_dtype, tf32) * _rms(plain - exact, axis=-1)
    fault = _fault(
        output.astype(np.float64), exact, allowed, 0.0, TF32_EPSILON if tf32 else _epsilon(dtype)
    )
    assert not fault, fault
