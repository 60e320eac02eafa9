"""Wide heads, whose channels or keys two CTAs share on Hopper."""

import jax
import numpy as np
import pytest
from support import backends
from support.attention import models
from support.attention.accuracy import check
from support.attention.problems import DROPOUT, cases, make, random_segment_ids
from support.gpu import kernel_targets
from support.gpu.programs import stub_out_the_compiler

from jax_gqa._attention.backends import sm90_traits
from jax_gqa._attention.backends.gpu import Variant

either_way = cases(by_channels=dict(D=512), by_keys=dict(D=192, Dv=128))


def targets(function, *arguments, platforms=None):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=platforms)
    return set(kernel_targets.called(lowered.as_text()))


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("case", "handler"),
    [
        (dict(T=17), "attention_forward"),
        (dict(T=128, S=4096), "attention_forward"),
        (dict(T=16), "attention_decode"),
        (dict(T=17, S=4096), "attention_decode"),
        (dict(T=130, batch_invariant=True), "portable_forward"),
        (dict(T=130, D=576), "portable_forward"),
    ],
    ids=str,
)
def test_the_kernel_that_takes_the_widest_heads(case, handler, monkeypatch):
    stub_out_the_compiler(monkeypatch)
    monkeypatch.setenv("JAX_GQA_TARGET", "sm_90a")
    monkeypatch.setenv("JAX_GQA_KERNELS", "")
    problem = make(backends.GPU, B=1, N=1, K=1, **{"D": 512, "Dv": 512} | case)
    assert handler in targets(problem.attend, problem.inputs, platforms=("cuda",))


@pytest.mark.parametrize(
    ("sizes", "parts"),
    [((128, 128), (1, 1)), ((192, 128), (1, 2)), ((256, 256), (1, 2)), ((384, 128), (2, 1))],
)
def test_what_the_backward_pass_shares(sizes, parts):
    traits = sm90_traits.backward(Variant(True, *sizes))
    assert (traits.channel_parts, traits.key_parts) == parts


@backends.only(backends.GPU, memcheck=True)
@either_way
def test_a_group_that_is_split_among_pairs(backend, case):
    """The last tile's keys end within its first half."""
    problem = make(backend, B=1, T=200, S=170, N=3, K=1, is_causal=True, query_offset=-20, **case)
    ran = targets(problem.results_and_grads, problem.inputs, problem.cotangents)
    assert ran == {backend.target("forward"), backend.target("backward")}
    check(problem)


@backends.only(backends.GPU)
@either_way
def test_more_items_than_pairs(backend, case):
    """Some items are empty, and the first CTA passes over those alone."""
    lengths = [140, 0, 77, 129, 1, 64] * 4
    padding = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths[::-1]}
    check(make(backend, B=len(lengths), T=140, N=2, K=2, **padding, **case))


@backends.only(backends.GPU)
@either_way
def test_huge_scores(backend, case):
    check(make(backend, B=1, T=300, N=2, K=1, scale=30.0, local_window_size=(150, 20), **case))


@backends.only(backends.GPU_FLOAT16)
@cases(by_channels=dict(D=328, Dv=384), by_keys=dict(D=192))
def test_segments_and_dropout_in_a_fixed_order(backend, case):
    options = {"query_segment_ids": random_segment_ids(2, 400), "reproducible": True, **DROPOUT}
    problem = make(backend, T=400, N=2, K=1, **options, **case)
    first, second = check(problem), problem.run()
    for name, result in first.items():
        np.testing.assert_array_equal(result, second[name], name)


@backends.only(backends.GPU)
@cases(mask_mod=dict(model=models.diffusion), score_mod=dict(model=models.t5))
def test_user_functions(backend, case):
    check(make(backend, B=1, T=384, N=2, K=1, D=512, **case))
