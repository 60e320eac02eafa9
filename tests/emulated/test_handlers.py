"""Every GPU handler, called directly: with buffers that disagree, and at each limit of size."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulator import machine
from support import backends
from support.attention.problems import make, random_segment_ids
from support.gpu import dry_gpu, handler_calls
from support.gpu.handler_calls import XLA_ERRORS

import jax_gqa

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("no_short_kernels")]

HOPPER, PORTABLE = "", "portable"


@pytest.mark.parametrize("kernels", [HOPPER, PORTABLE], ids=["hopper", "portable"])
def test_buffers_that_disagree(kernels):
    calls = [
        call
        for program in handler_calls.PROGRAMS
        for call in dry_gpu.calls_for_an_h100(kernels, *program(backends.GPU))
    ]
    passes = {f"{kernels or 'attention'}_{x}" for x in ("forward", "backward", "score_grad")}
    passes |= {"block_states"} if kernels == HOPPER else set()
    passes |= {"portable_tangent", "attention_decode", "cache_append"}
    assert {call.handler for call in calls} == passes
    for call in calls:
        handler_calls.assert_refuses_what_disagrees(call, lambda xs: lambda i: dry_gpu.run(xs[i]))


@pytest.mark.parametrize("shape", ["BNTS", "T1", "S", "B111"])
@pytest.mark.parametrize("head_dim", [64, 256])
def test_hopper_takes_a_mask_of_any_shape(shape, head_dim):
    problem = make(backends.GPU, T=200, S=300, D=head_dim, mask=shape, bias="TS")
    arguments = problem.results_and_grads, problem.inputs, problem.cotangents
    assert [*map(dry_gpu.run, dry_gpu.calls_for_an_h100(HOPPER, *arguments))] == [1, 1, 1, 3, 1]


@pytest.mark.parametrize("kernels", [HOPPER, PORTABLE], ids=["hopper", "portable"])
def test_what_vmap_shares_and_padded_heads_are_taken(kernels):
    ids = {"query_segment_ids": random_segment_ids(2, 200)}
    problem = make(backends.GPU, T=200, D=20, Dv=77, mask="TS", bias="N1S", **ids)

    def mapped(queries):
        def step(query):
            return problem.results_and_grads({**problem.inputs, "query": query}, problem.cotangents)

        return jax.vmap(step)(queries)

    calls = dry_gpu.calls_for_an_h100(kernels, mapped, tokens(3, *problem.inputs["query"].shape))
    assert len(calls) == (5 if kernels == HOPPER else 3) and all(map(dry_gpu.run, calls))


@pytest.mark.parametrize("kernels", [HOPPER, PORTABLE], ids=["hopper", "portable"])
def test_a_small_bias_gives_every_multiprocessor_a_block(kernels):
    def loss(bias, x, mask):
        return jax_gqa.attention(x, x, x, bias, mask).sum()

    arrays = tokens(4, 49, 49), tokens(4096, 49, 4, 32), np.ones((49, 49), bool)
    assert dry_gpu.run(dry_gpu.calls_for_an_h100(kernels, jax.grad(loss), *arrays)[-1])
    assert dry_gpu.variable("last_blocks").value >= dry_gpu.variable("multiprocessors").value


def tokens(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def forward(B=1, T=32, N=1, K=1, D=8, bias=None):
    def attend(query, key, bias):
        return jax_gqa.attention(query, key, key, bias, implementation="native")

    return attend, tokens(B, T, N, D), tokens(B, 32, K, D), bias


def prefill(layers):
    stored = tokens(1, 1, layers, 2**20, 8)
    cache = jax_gqa.KVCache(stored, stored, jax.ShapeDtypeStruct((1, layers), np.int32))

    def attend(new, cache):
        return jax_gqa.cached_attention(new, new, new, cache, layer=0, implementation="native")

    return attend, tokens(1, 32, 1, 8), cache


# The kernels, a program of a size, the largest size that works, and the words for the next.
LIMITS = {
    "rows": (HOPPER, lambda n: forward(B=n, T=2**20), 2**11 - 1, r"fewer than 2\^31 rows"),
    "cache_slots": (HOPPER, prefill, 2**11 - 1, r"fewer than 2\^31 rows"),
    "hopper_tiles": (HOPPER, lambda n: forward(T=192 << 20, N=n), 2**11 - 1, r"below 2\^31"),
    "portable_tiles": (PORTABLE, lambda n: forward(T=2**27, N=n), 2**11 - 1, r"below 2\^31"),
    "decoded_rows": (PORTABLE, lambda n: forward(B=n, T=16, N=2**16), 2**11 - 1, r"below 2\^31"),
    "portable_token": (PORTABLE, lambda n: forward(N=n, D=256), 2**22 - 3, r"fewer than 2\^30"),
    "hopper_token": (HOPPER, lambda n: forward(N=n, D=256), 2**22 - 3, r"fewer than 2\^30"),
    "heads_with_a_bias": (
        *(HOPPER, lambda n: forward(B=n, N=2**16, bias=tokens(32, 32)), 2**13),
        "batch x heads is 536936448; the limit is 536870912",
    ),
}


@pytest.mark.parametrize(("kernels", "program", "largest", "words"), LIMITS.values(), ids=LIMITS)
def test_one_step_past_a_limit(kernels, program, largest, words):
    assert dry_gpu.run(dry_gpu.calls_for_an_h100(kernels, *program(largest))[-1])
    with pytest.raises(XLA_ERRORS, match=words):
        dry_gpu.run(dry_gpu.calls_for_an_h100(kernels, *program(largest + 1))[-1])


@pytest.mark.parametrize(("dtype", "heads"), [(jnp.int8, 64), (jnp.bfloat16, 1024)])
def test_packed_tokens_count_once_towards_the_limits(dtype, heads):
    cache = jax.eval_shape(lambda: jax_gqa.KVCache.create(2048, 128, 8, 64, dtype))

    def attend(query, new, cache, starts):
        return jax_gqa.cached_attention(query, new, new, cache, token_starts=starts)

    arrays = tokens(2**15, heads, 64), tokens(2**15, 8, 64), cache, np.zeros(2049, np.int32)
    assert all(map(dry_gpu.run, dry_gpu.calls_for_an_h100(HOPPER, attend, *arrays)[1:]))


@pytest.mark.parametrize(("multiprocessors", "blocks"), [(132, 8), (16, 8), (6, 1)])
def test_an_append_takes_a_cluster_only_where_one_fits(multiprocessors, blocks, monkeypatch):
    """MPS can leave a process a few multiprocessors."""
    stored = tokens(1, 8, 256, 128)
    cache = jax_gqa.KVCache(stored, stored, jax.ShapeDtypeStruct((1,), np.int32))

    def attend(new, cache):
        return jax_gqa.cached_attention(new, new, new, cache, implementation="native")

    append, _ = dry_gpu.calls_for_an_h100(HOPPER, attend, tokens(1, 8, 8, 128), cache)
    append.given_attributes["binary_key"] += str(multiprocessors)  # a program keeps its count
    monkeypatch.setattr(dry_gpu.variable("multiprocessors"), "value", multiprocessors)
    assert dry_gpu.run(append) == 1
    assert dry_gpu.variable("last_blocks").value == blocks


@pytest.mark.parametrize("status", [2, 200], ids=["out_of_memory", "invalid_image"])
def test_a_full_card_is_not_blamed_on_nvrtc(monkeypatch, status):
    (call,) = dry_gpu.calls_for_an_h100(HOPPER, *forward(B=1, N=1, D=128))
    call.given_attributes["binary_key"] += "not loaded yet"
    monkeypatch.setattr(dry_gpu.variable("load_status"), "value", status)
    with pytest.raises(XLA_ERRORS, match="cuModuleLoadData failed") as raised:
        dry_gpu.run(call)
    assert ("NVRTC" in str(raised.value)) == (status == 200)


def test_more_threads_than_an_amd_gpu_launches():
    with machine.emulated():
        (call,) = handler_calls.calls_of(*forward(B=2**12, N=2**12, D=128))
        assert call.attributes["threads"] == 256
        with pytest.raises(XLA_ERRORS, match=r"2\^32 threads.*Split the batch"):
            dry_gpu.run(call, ctypes.c_void_p.in_dll(machine.bridge(), "bridge_streams").value)
