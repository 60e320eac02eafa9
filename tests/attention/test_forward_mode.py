"""`forward_mode=True`. A problem that has it also checks gradients, and its results' tangents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support import backends
from support.attention import models
from support.attention.accuracy import assert_accurate, check
from support.attention.cancellation import (
    assert_a_small_tangent_keeps_its_digits,
    large_scores_in_forward_mode,
    set_sink_token,
)
from support.attention.problems import (
    DROPOUT,
    SCORE_TERMS,
    TRAINING_OPTIONS,
    cases,
    make,
    random_segment_ids,
)
from support.gpu import kernel_targets

import jax_gqa


@backends.only(
    backends.CPU_FLOAT64, backends.CPU_BFLOAT16, *backends.EACH_GPU_TILING, memcheck=True
)
def test_with_every_option(backend):
    problem = make(
        backend,
        T=140,
        S=171,
        Dv=40,
        bias="1NTS",
        mask="B1TS",
        local_window_size=(100, 40),
        query_offset=[31, -50],
        query_seq_lengths=[140, 131],
        key_value_seq_lengths=[129, 171],
        query_segment_ids=random_segment_ids(2, 140, longest=60),
        key_value_segment_ids=random_segment_ids(2, 171, longest=30, seed=1),
        **SCORE_TERMS,
        **TRAINING_OPTIONS,
    )
    check(problem)


@backends.on_kernels
@cases(
    one_query=dict(T=1, S=300, scale=-0.2),
    score_mod=dict(model=models.nonlinear, is_causal=True),
    a_row_bias_before_a_score_mod=dict(model=models.nonlinear, T=70, bias="B1T1"),
    one_key_before_a_score_mod=dict(model=models.nonlinear, T=1, S=1, bias="NTS"),
    mask_mod=dict(model=models.images, T=200),
)
def test_other_calls(backend, case):
    check(make(backend, forward_mode=True, return_residual=True, **case))


@backends.only(backends.GPU, backends.GPU_FLOAT16, memcheck=True)
def test_with_every_option_but_dropout(backend):
    """That is what Hopper's own kernel takes. Some tiles see no key."""
    ids = random_segment_ids(2, 300, longest=200)
    options = {"bias": "1NTS", "mask": "B1TS", "query_segment_ids": ids, **SCORE_TERMS}
    options |= {"is_causal": True, "query_offset": [0, -140], "return_residual": True}
    problem = make(backend, T=300, N=2, K=1, Dv=40, forward_mode=True, **options)
    traced = jax.jit(problem.results_and_grads).trace(problem.inputs, problem.cotangents)
    assert backend.target("tangent") in kernel_targets.called(traced.lower().as_text())
    check(problem)


@backends.only(backends.CPU_BFLOAT16, backends.GPU)
def test_tangents_that_cancel(backend):
    """A peaked row, and then an offset common to all keys and so to their tangents."""
    problem = make(backend, B=1, T=160, N=1, K=1, is_causal=True, forward_mode=True)
    check(set_sink_token(problem, 13))
    problem.inputs["key"] += 5
    check(problem)
    problem.inputs["query"] *= 40  # and scores too large to fold into an exponent's offset
    check(problem)


@backends.only(backends.CPU_BFLOAT16, *backends.EACH_GPU_TILING)
@cases(usual={}, with_dropout=DROPOUT)  # which takes the portable kernel
def test_the_tangent_of_a_large_log_sum_exp(backend, case):
    check(large_scores_in_forward_mode(backend, **case))


@backends.only(backends.GPU_FLOAT16)
def test_a_small_tangent_among_many_keys_in_float16(backend):
    assert_a_small_tangent_keeps_its_digits(backend)


@backends.only(backends.CPU_FLOAT64)
def test_check_grads_passes_in_its_default_modes(backend):
    """To the second order, which mixes the two."""
    problem = make(backend, B=1, T=6, S=7, N=2, K=1, D=4, is_causal=True, sinks=True, **DROPOUT)
    function = jax.jit(lambda inputs: problem.attend(inputs, forward_mode=True))
    check_grads(function, (problem.inputs,), order=2, eps=1e-5, atol=1e-7, rtol=1e-7)


def mean_flow_loss(inputs, problem, **options):
    """The target is a tangent, and has no gradient."""

    def attend(query):
        return problem.attend(inputs | {"query": query}, **options)["output"]

    output, tangent = jax.jvp(attend, (inputs["query"],), (inputs["query"],))
    return jnp.square(output - jax.lax.stop_gradient(tangent)).sum()


@pytest.mark.parametrize("bias", [None, "1NTS"])
def test_a_gradient_through_the_primal_output_runs_each_kernel_once(bias):
    problem = make(backends.CPU, T=40, bias=bias, is_causal=True)

    def lowered(**options):
        step = jax.grad(lambda inputs: mean_flow_loss(inputs, problem, **options))
        return backends.CPU.jit(step).lower(problem.inputs)

    fused, plain = lowered(forward_mode=True), lowered(implementation="xla")
    wanted = ["forward", "tangent", "backward", *["score_grad"] * bool(bias)]
    assert kernel_targets.called(fused.as_text()) == [f"attention_{x}" for x in wanted]
    assert "dot_general" not in fused.as_text()
    results = [jax.tree.leaves(x.compile()(problem.inputs)) for x in (fused, plain)]
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("outer", ["grad", "jvp"])
def test_mapped_before_or_after_it_is_differentiated(outer):
    problem = make(backends.CPU, B=3, T=40, forward_mode=True, is_causal=True)
    if outer == "grad":
        check(problem.replace(transform=jax.vmap))
    else:
        step = jax.jit(jax.vmap(problem.results_and_grads))
        assert_accurate(problem, jax.device_get(step(problem.inputs, problem.cotangents)))


def test_the_transpose_of_mapped_tangents_sums_over_a_shared_one():
    query, key, cotangent = np.random.default_rng(0).standard_normal((3, 3, 9, 2, 4), np.float32)

    def gradient(**options):
        def push(query, tangent):
            attend = lambda key: jax_gqa.attention(query, key, key, **options)  # noqa: E731
            return jax.jvp(attend, (key[0],), (tangent,))[1]

        mapped = lambda tangent: jax.vmap(push, (0, None))(query, tangent)  # noqa: E731
        return backends.CPU.jit(jax.linear_transpose(mapped, key[0]))(cotangent)[0]

    np.testing.assert_allclose(
        gradient(forward_mode=True), gradient(implementation="xla"), atol=1e-5
    )


@pytest.mark.filterwarnings("ignore::jax_gqa.FallbackWarning")
def test_jacfwd_by_a_bias_and_a_captured_array():
    """It maps their tangents, and not them."""
    tokens, bias = np.random.default_rng(0).standard_normal((2, 3, 2, 3), np.float32)

    def attend(bias, gains):
        options = {"score_mod": lambda score, b, h, i, j: score * gains[h], "forward_mode": True}
        return jax_gqa.attention(tokens, tokens, tokens, bias[:, 0], **options)

    by = (backends.CPU.jit(x(attend, (0, 1))) for x in (jax.jacfwd, jax.jacrev))
    for forward, reverse in zip(*(x(bias, np.float32([0.5, 2])) for x in by), strict=True):
        np.testing.assert_allclose(forward, reverse, atol=1e-5)


def test_the_tangent_of_a_captured_array_says_that_it_takes_plain_jax():
    tokens = np.random.default_rng(0).standard_normal((20, 2, 4), np.float32)

    def tangent(**options):
        def attend(gains):
            def score_mod(score, b, h, i, j):
                return score * gains[h]

            return jax_gqa.attention(tokens, tokens, tokens, score_mod=score_mod, **options)

        return backends.CPU.jit(lambda x: jax.jvp(attend, (x,), (x,))[1])(np.float32([0.5, 2]))

    with pytest.warns(jax_gqa.FallbackWarning, match="tangent of an array that score_mod captures"):
        found = tangent(forward_mode=True)
    np.testing.assert_allclose(found, tangent(implementation="xla"), atol=1e-5)


def test_memory_is_linear_in_length():
    def temporaries(length):
        tokens = jax.ShapeDtypeStruct((1, length, 2, 8), np.float32)
        attend = lambda *x: jax_gqa.attention(*x, forward_mode=True)  # noqa: E731
        step = jax.jit(lambda x: jax.jvp(attend, x, x)).lower((tokens,) * 3).compile()
        return step.memory_analysis().temp_size_in_bytes

    assert temporaries(20480) <= 10.5 * temporaries(2048)
