"""Which family of GPU kernels serves a call, and at what precision."""

import jax
import numpy as np
import pytest
from support import backends
from support.attention import reference
from support.attention.accuracy import check
from support.attention.problems import DROPOUT, SCORE_TERMS, make, random_segment_ids
from support.backends import BFLOAT16, FLOAT16, FLOAT32
from support.gpu import kernel_targets
from support.gpu.programs import stub_out_the_compiler

import jax_gqa


def targets_of_training(problem, platforms=None):
    traced = jax.jit(problem.results_and_grads).trace(problem.inputs, problem.cotangents)
    return set(kernel_targets.called(traced.lower(lowering_platforms=platforms).as_text()))


def all_passes(prefix):
    return {f"{prefix}_{name}" for name in kernel_targets.PASSES}


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("target", "kernels", "dtype", "prefix"),
    [
        ("sm_90a", "", BFLOAT16, "attention"),
        ("sm_90a", "portable", BFLOAT16, "portable"),
        ("sm_90a", "portable", FLOAT32, "portable"),
        ("sm_80", "", FLOAT16, "portable"),
        ("sm_120", "", BFLOAT16, "portable"),
    ],
    ids=str,
)
def test_the_family_that_is_chosen(target, kernels, dtype, prefix, monkeypatch):
    stub_out_the_compiler(monkeypatch)
    monkeypatch.setenv("JAX_GQA_TARGET", target)
    monkeypatch.setenv("JAX_GQA_KERNELS", kernels)
    problem = make(backends.Backend("gpu", dtype), T=17, bias="1NTS")
    assert targets_of_training(problem, ("cuda",)) == all_passes(prefix)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("tokens", "page_size", "handler"),
    [(16, 3, "attention_decode"), (17, 8, "attention_forward"), (17, 12, "portable_forward")],
)
def test_the_kernel_that_reads_pages(tokens, page_size, handler, monkeypatch):
    stub_out_the_compiler(monkeypatch)
    monkeypatch.setenv("JAX_GQA_TARGET", "sm_90a")
    monkeypatch.setenv("JAX_GQA_KERNELS", "")
    table = np.arange(8)[None]
    cache = jax_gqa.PagedKVCache.create(8, page_size, 2, 64, BFLOAT16, page_table=table)
    new = jax.ShapeDtypeStruct((1, tokens, 2, 64), BFLOAT16)
    traced = jax.jit(jax_gqa.cached_attention).trace(new, new, new, cache)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert set(kernel_targets.called(text)) == {"cache_append", handler}


def test_a_gpu_before_sm_80_falls_back(monkeypatch):
    monkeypatch.setenv("JAX_GQA_TARGET", "sm_75")
    query = jax.ShapeDtypeStruct((1, 32, 2, 64), FLOAT16)
    traced = jax.jit(lambda x: jax_gqa.attention(x, x, x)).trace(query)
    with pytest.warns(jax_gqa.FallbackWarning, match="sm_75") as caught:
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert len(caught) == 1
    assert not kernel_targets.called(text)


@pytest.mark.memcheck
@backends.only(backends.GPU)
def test_the_portable_kernels_serve_16_bits_on_any_gpu(backend, monkeypatch):
    monkeypatch.setenv("JAX_GQA_KERNELS", "portable")
    options = {"bias": "1NTS", "mask": "B1TS", "query_segment_ids": random_segment_ids(2, 72)}
    problem = make(backend, T=72, N=2, K=1, **options, **SCORE_TERMS, **DROPOUT)
    assert targets_of_training(problem) == all_passes("portable")
    check(problem)


@backends.only(backends.GPU_FLOAT32)
def test_highest_is_more_accurate_than_the_default(backend):
    """TF32 has 13 bits fewer. The setting counts where the call is traced, for its gradient too."""

    def errors(precision):
        problem = make(backend.replace(precision=precision), is_causal=True)
        exact, _ = reference.attention(problem.inputs, problem.cotangents, problem.options)
        return {name: np.linalg.norm(x - exact[name]) for name, x in check(problem).items()}

    default, highest = errors(None), errors("highest")
    assert errors("float32") == highest
    for name, error in highest.items():
        assert 100 * error < default[name], name
