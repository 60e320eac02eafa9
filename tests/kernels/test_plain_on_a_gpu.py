"""Plain JAX as a GPU runs it: in large blocks, and with few passes over the scores."""

import math
import re

import jax
import numpy as np
import pytest
from support import backends
from support.attention.accuracy import check
from support.attention.cancellation import relative_errors, set_sink_token
from support.attention.problems import DROPOUT, SCORE_TERMS, make
from support.gpu.programs import h100s  # noqa: F401

import jax_gqa


class _PlainBackend(backends.Backend):
    implementation = "xla"


def in_plain_jax(backend):
    """On the same device, and held to the same bound."""
    return _PlainBackend(**vars(backend))


@pytest.fixture
def large_blocks(monkeypatch):
    """The shapes in this file are its own, so no earlier trace has the CPU's blocks."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@backends.only(backends.PLAIN_BFLOAT16, backends.GPU, backends.GPU_FLOAT16)
def test_every_option_in_blocks_that_do_not_divide_the_queries(backend, large_blocks):
    sizes = {"T": 610, "S": 650, "N": 2, "K": 1, "D": 48}
    lengths = {"query_seq_lengths": [610, 333], "key_value_seq_lengths": [500, 650]}
    options = {"is_causal": True, "query_offset": -5, "bias": "1NTS", "return_residual": True}
    check(make(in_plain_jax(backend), **sizes | lengths | options | SCORE_TERMS | DROPOUT))


@backends.only(*backends.EACH_GPU_TILING)
def test_the_fused_softmax_on_hard_inputs(backend):
    problem = make(
        in_plain_jax(backend), B=1, T=900, N=2, K=1, D=64, is_causal=True, query_offset=-3
    )
    check(problem)
    problem.cotangents["output"][:, :3] = np.nan  # of rows that see no key
    assert all(np.isfinite(x).all() for x in problem.run().values())
    problem.cotangents["output"][:, :3] = 0
    errors = relative_errors(problem, check(set_sink_token(problem, 10)))
    assert max(errors["query_grad"], errors["key_grad"]) < 0.006, errors
    problem.inputs["value"] += 50
    check(set_sink_token(problem, 3))
    if backend.dtype != np.float16:  # equal scores near 2**37
        problem.inputs["query"][...] = 0
        problem.inputs["query"][..., 0] = problem.inputs["key"][..., 0] = 2**20
        check(problem)


@pytest.mark.parametrize("scale", [{"scale": 2.0**-12}, {"traced_scale": 2.0**-12}], ids=str)
def test_a_small_scale_does_not_underflow_float16s_gradients(scale):
    problem = make(backends.PLAIN.replace(dtype=backends.FLOAT16), B=1, T=8, S=500, **scale)
    problem.inputs["query"] *= 32
    problem.inputs["key"] *= 32
    check(problem)


def step_for(device, query, key):
    def step(query, key, value, output_grad):
        def attend(*tokens):
            return jax_gqa.attention(*tokens, is_causal=True, implementation="xla")

        output, pull_back = jax.vjp(attend, query, key, value)
        return output, pull_back(output_grad)

    sharding = jax.sharding.make_single_device_sharding(device)
    query, key = (jax.ShapeDtypeStruct(x, "bfloat16", sharding=sharding) for x in (query, key))
    return jax.jit(step).lower(query, key, key, query)


@pytest.mark.parametrize(
    ("batch", "length", "rows"), [(3, 197, 197), (3, 2048, 512), (3, 2100, 448), (3, 65536, 128)]
)
def test_a_block_is_as_large_as_a_few_times_the_inputs(large_blocks, batch, length, rows):
    text = step_for(jax.devices()[0], (batch, length, 32, 128), (batch, length, 8, 128)).as_text()
    assert set(re.findall(rf"<{batch}x8x4x(\d+)x{length}xf32>", text)) == {str(rows)}


@pytest.mark.cross_compiled
def test_each_softmax_is_one_kernel_with_a_16_bit_result(h100s, large_blocks):  # noqa: F811
    text = step_for(h100s[0], (1, 1536, 3, 64), (1, 1536, 1, 64)).compile().as_text()
    kernels = re.findall(r"= (\w+)\[([\d,]+)\]\S* (?:fusion|custom-call)\(", text)
    sizes = [(kind, math.prod(map(int, shape.split(",")))) for kind, shape in kernels]
    # S and P in each loop, and then dP and dS.
    assert sorted(kind for kind, size in sizes if size == 3 * 256 * 1536) == 3 * ["bf16"] + 3 * [
        "f32"
    ]
    assert text.count('"kind":"__triton"') == 3
