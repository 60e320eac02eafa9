"""Hopper's kernels for float32 in TF32. The tests on backends.GPU_TF32 run them too."""

import jax
import numpy as np
import pytest
from emulator.machine import emulated
from support import backends
from support.attention import models
from support.attention.accuracy import check
from support.attention.cancellation import relative_errors, set_sink_token
from support.attention.problems import (
    DROPOUT,
    SCORE_TERMS,
    cases,
    make,
    random_segment_ids,
)
from support.gpu import binaries, dry_gpu, handler_calls, kernel_targets, wgmma_hazards

from jax_gqa._attention.backends import sm90_tf32
from jax_gqa._attention.backends.gpu import Variant

TF32 = backends.GPU_TF32.replace(head_dim=64)
OTHER_RESULTS = {"return_residual": True, "return_max_logit": True}
RAGGED = {"query_seq_lengths": [333, 70, 0], "key_value_seq_lengths": [1, 390, 200]}


def check_on_its_kernels(problem, passes=("forward", "backward")):
    text = jax.jit(problem.results_and_grads).lower(problem.inputs, problem.cotangents).as_text()
    assert {*map(problem.backend.target, passes)} <= {*kernel_targets.called(text)}
    return check(problem)


@backends.only(TF32, memcheck=True)
@pytest.mark.parametrize(("size", "value_size"), [(24, 32), (64, 64), (96, 40), (128, 128)])
def test_each_tiling(backend, size, value_size):
    """A window leaves each consumer blocks that only the others see."""
    sizes = {"B": 3, "T": 333, "S": 400, "D": size, "Dv": value_size}
    check_on_its_kernels(make(backend, **sizes, **RAGGED, local_window_size=(150, 70)))


@backends.only(TF32, memcheck=True)
@pytest.mark.usefixtures("no_short_kernels")
def test_more_tiles_than_multiprocessors(backend):
    lengths = [0, 1, 64, 65, 128, 129, 140, 140, 33]
    options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths[::-1]}
    problem = make(backend, B=9, T=140, N=32, K=32, is_causal=True, **options)
    first, second = check_on_its_kernels(problem), problem.run()
    jax.tree.map(np.testing.assert_array_equal, first, second)


@backends.only(TF32)
@cases(
    arrays={"D": 128, "bias": "1NTS", "mask": "B1TS", **SCORE_TERMS, **DROPOUT},
    segments={"query_segment_ids": random_segment_ids(2, 300), **OTHER_RESULTS},
    score_mod={"model": models.t5},
    mask_mod={"model": models.diffusion},
)
def test_options(backend, case):
    check_on_its_kernels(make(backend, T=300, N=2, K=1, **case))


@backends.only(TF32)
def test_the_range_of_float32(backend):
    problem = make(backend, is_causal=True)
    for name, power in {"query": 90, "key": -90, "value": -60}.items():
        problem.inputs[name] *= np.float32(2.0**power)
    problem.cotangents["output"] *= np.float32(2.0**60)
    check_on_its_kernels(problem)


@backends.only(TF32)
def test_delta_cancels_after_the_decoding_kernels_forward_pass(backend):
    problem = set_sink_token(make(backend, B=1, T=16, S=300, N=8, K=1), 13)
    errors = relative_errors(problem, check_on_its_kernels(problem, ["backward"]))
    assert max(errors["query_grad"], errors["key_grad"]) < 0.006


@pytest.mark.emulated
def test_on_the_emulator():
    problem = make(TF32.replace(optimised=False), B=1, T=270, N=2, K=1, is_causal=True)
    with emulated("sm_90a", multiprocessors=2) as machine:
        check(problem)
    assert machine.kernels() == {"tf32_forward", "tf32_query_grad", "tf32_key_grad"}


def calls_of_training(backend=TF32, **arguments):
    problem = make(backend, **arguments)
    arrays = problem.inputs, problem.cotangents
    return dry_gpu.calls_for_an_h100("", problem.results_and_grads, *arrays)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("arguments", "handlers"),
    [
        ({"D": 128, "bias": "1NTS"}, {"tf32_forward", "tf32_backward", "portable_score_grad"}),
        ({"Dv": 136}, {"portable_forward", "portable_backward"}),
        ({"backend": backends.GPU_FLOAT32}, {"portable_forward", "portable_backward"}),
        ({"batch_invariant": True}, {"portable_forward", "tf32_backward"}),
        ({"T": 16}, {"attention_decode", "tf32_backward"}),
        ({"T": 40, "S": 2048}, {"attention_decode", "tf32_backward"}),
    ],
    ids=["bias", "wide", "highest", "invariant", "few_queries", "many_keys"],
)
def test_the_kernels_that_are_chosen(arguments, handlers):
    assert {call.handler for call in calls_of_training(**arguments)} == handlers


@pytest.mark.emulated
@pytest.mark.usefixtures("no_short_kernels")
def test_the_handlers_refuse_buffers_that_disagree():
    for call in calls_of_training(B=5, T=40, S=24, N=96, K=32):
        handler_calls.assert_refuses_what_disagrees(call, lambda xs: lambda i: dry_gpu.run(xs[i]))


@pytest.mark.nvrtc
@pytest.mark.toolchains
@pytest.mark.parametrize(("kernel", "size"), [("query_grad", 64), ("key_grad", 128)])
def test_they_neither_spill_nor_serialise_and_have_no_hazard(kernel, size):
    binary = sm90_tf32.traits_for(kernel, Variant(False, size, size, float32=True)).build()
    assert "bytes spill stores" in binary.log and "warning" not in binary.log
    assert (binary.spilled_bytes, binaries.slowdowns(binary)) == (0, [])
    assert wgmma_hazards.find(binaries.disassembly(binary)) == []
