"""The kernels for keys that all fit one tile."""

import jax
import numpy as np
import pytest
from support import backends
from support.attention import cancellation, models
from support.attention.accuracy import check
from support.attention.problems import DROPOUT, cases, make, random_segment_ids
from support.gpu import kernel_targets
from support.gpu.programs import stub_out_the_compiler

import jax_gqa
from jax_gqa._attention import op
from jax_gqa._attention.backends import launch, plain
from jax_gqa._jit import compiler

on_a_gpu = backends.only(backends.GPU)
BOTH = {"short_forward", "short_backward"}


def targets_of(problem):
    step = problem.backend.jit(problem.results_and_grads)
    return set(kernel_targets.called(step.lower(problem.inputs, problem.cotangents).as_text()))


def check_on(problem, wanted):
    assert targets_of(problem) >= wanted
    return check(problem)


def ragged(T, S):
    lengths = {"query_seq_lengths": [T, 0, T - 3, 1, T], "key_value_seq_lengths": [S, S, 5, 1, 0]}
    return {"B": 5, "T": T, "S": S, "return_residual": True, **lengths}


@pytest.mark.memcheck
@pytest.mark.usefixtures("short_kernels")
@on_a_gpu
@cases(
    a_sequence_for_each_step=dict(**ragged(13, 13), N=3, K=3, D=32, is_causal=True),
    a_tile_for_each_step=dict(**ragged(150, 77), N=6, D=40, Dv=64, local_window_size=(90, 20)),
    wide_heads=dict(**ragged(21, 30), N=2, K=2, D=200, softcap=3.0, return_max_logit=True),
)
def test_sequences_of_unequal_length(backend, case):
    check_on(make(backend, **case), BOTH)


@pytest.mark.memcheck
@pytest.mark.usefixtures("short_kernels")
@on_a_gpu
@cases(
    windows=dict(**ragged(49, 49), N=2, K=2, D=32, bias="1NTS"),
    dropout=dict(**ragged(140, 40), N=2, K=2, D=16, bias="B1TS", alibi_slopes=True, **DROPOUT),
)
def test_a_bias_has_its_gradient(backend, case):
    check_on(make(backend, **case), BOTH | {"short_score_grad"})


@pytest.mark.usefixtures("short_kernels")
@on_a_gpu
@cases(full={}, all_but_one_corner=dict(local_window_size=(47, 48)))
def test_keys_that_end_on_either_side_of_the_last_square(backend, case):
    lengths = {"query_seq_lengths": [49, 49, 49, 48], "key_value_seq_lengths": [49, 48, 47, 49]}
    check_on(make(backend, B=4, T=49, N=2, K=2, D=32, bias="1NTS", **lengths, **case), BOTH)


@pytest.mark.usefixtures("short_kernels")
@backends.only(backends.GPU_FLOAT16)
def test_masks_segments_and_a_score_mod(backend):
    ids = random_segment_ids(3, 35, 20)
    options = {"mask": "B1TS", "query_segment_ids": ids, "model": models.nonlinear}
    check_on(make(backend, B=3, T=35, **options), BOTH)


@pytest.mark.usefixtures("short_kernels")
@backends.only(*backends.FLOAT32_ON_A_GPU)
def test_float32(backend):
    check_on(make(backend, **ragged(40, 24), D=24), BOTH)


@pytest.mark.usefixtures("short_kernels")
@on_a_gpu
def test_with_sinks_the_backward_pass_gets_low_bits(backend):
    problem = make(backend, T=40, sinks=True)
    problem.inputs["value"] += 100
    assert "short_backward" not in targets_of(problem)
    check_on(problem, {"short_forward"})


@on_a_gpu
@pytest.mark.parametrize("score", [12, 3000])
def test_a_large_batch_whose_gradients_cancel(backend, score):
    problem = make(backend, B=110, T=13, N=3, K=3, D=32)
    problem.inputs["value"] += 100
    check_on(cancellation.set_sink_token(problem, score), BOTH)


@pytest.mark.usefixtures("short_kernels")
@on_a_gpu
def test_a_long_forward_pass_writes_no_low_bits(backend):
    """On Hopper it is not the short kernel's, but the backward pass is."""
    problem = make(backend, T=250, S=77, N=6, D=40, Dv=64)
    problem.inputs["value"] += 100
    step = backend.jit(problem.results_and_grads)
    assert "low_bits" not in step.lower(problem.inputs, problem.cotangents).as_text()
    check_on(problem, {"short_backward"})


@pytest.mark.nvrtc
def test_no_backward_pass_relies_on_low_bits_that_a_large_batch_may_lack(monkeypatch):
    """Neither that of a small shard, nor plain JAX's, which second derivatives take."""
    seen = []
    backward = op.backward
    monkeypatch.setattr(op, "backward", lambda *call: seen.append(call) or backward(*call))
    problem = make(backends.CPU_BFLOAT16, B=72, T=5, N=2, K=2, D=8)
    jax.eval_shape(problem.results_and_grads, problem.inputs, problem.cotangents)
    ((saved, spec),) = seen
    generator = np.random.default_rng(0)
    shard = jax.tree.map(
        lambda x: generator.uniform(2, 9, (1, *x.shape[1:])).astype(x.dtype), saved
    )

    stub_out_the_compiler(monkeypatch)
    monkeypatch.setenv("JAX_GQA_TARGET", "sm_90a")
    call = launch.Call(
        "backward", shard, backward.result_types(jax.tree.map(jax.typeof, shard), spec), spec
    )
    assert "low_bits" in launch.select("cuda", call).omitted

    gradient = jax.jit(lambda saved: plain.backward(saved, spec).query_grad)
    spoilt = shard.replace(low_bits=~shard.low_bits, output=-shard.output)
    np.testing.assert_array_equal(gradient(shard), gradient(spoilt))


@pytest.mark.parametrize("bias_axis", [0, None])
def test_export_of_large_batches_that_vmap_maps_over_a_symbolic_axis(monkeypatch, bias_axis):
    stub_out_the_compiler(monkeypatch)
    monkeypatch.setattr(compiler, "require", lambda _: None)
    monkeypatch.setenv("JAX_GQA_TARGET", "sm_90a")
    (count,) = jax.export.symbolic_shape("count")
    keys, bias = (count, 16, 24, 4, 32), (*[count] * (bias_axis == 0), 4, 600, 24)
    shapes = (count, 16, 600, 4, 32), keys, keys, bias
    attend = jax.vmap(jax_gqa.attention, (0, 0, 0, bias_axis))
    step = jax.jit(jax.grad(lambda *arrays: attend(*arrays).sum(), (0, 3)))
    export = jax.export.export(step, platforms=["cuda"], disabled_checks=jax_gqa.export_checks())
    text = export(*(jax.ShapeDtypeStruct(x, backends.BFLOAT16) for x in shapes)).mlir_module()
    assert set(kernel_targets.called(text)) == BOTH | {"short_score_grad"}
