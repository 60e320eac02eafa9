"""The kernels for short sequences: their handlers, their choice, and their HIP form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulator.machine import emulated
from support import backends, sharded
from support.attention.accuracy import check
from support.attention.problems import make
from support.gpu import dry_gpu, handler_calls
from support.gpu.emulation import on_emulator

import jax_gqa

pytestmark = pytest.mark.emulated

PASSES = ["short_forward", "short_backward", "short_score_grad"]


def calls_of_a_step(B, T, S, N, K, D, has_bias=False, **options):
    def loss(*arrays):
        return jax_gqa.attention(*arrays, **options).sum()

    shapes = [(B, T, N, D), (B, S, K, D), (B, S, K, D), *[(N, T, S)] * has_bias]
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    return dry_gpu.calls_for_an_h100("", jax.value_and_grad(loss, range(len(arrays))), *arrays)


@pytest.mark.usefixtures("short_kernels")
def test_packed_heads_with_a_bias():
    lengths = {"query_seq_lengths": [150, 9], "key_value_seq_lengths": [20, 3]}
    with emulated("gfx942") as machine:
        check(make(on_emulator(head_dim=24), T=150, S=20, N=2, K=1, bias="TS", **lengths))
        assert {"short_backward_sum", "short_score_grad_sum"} <= set(machine.kernels())


@pytest.mark.usefixtures("short_kernels")
def test_a_bias_has_its_gradient_with_one_query_on_each_device():
    problem = make(on_emulator(head_dim=16), T=2, S=8, N=2, K=2, bias="1NTS")
    by_token = dict.fromkeys(("query", "output"), jax.P(None, "tokens"))
    whole = dict.fromkeys(("key", "value", "bias"), jax.P())
    mesh = sharded.mesh_of((1, 2, 1), sharded.AUTO, ("batch", "tokens", "head"))
    with emulated("gfx942"):
        sharded.run(problem, mesh, **by_token, **whole)


@pytest.mark.usefixtures("short_kernels")
def test_buffers_that_disagree():
    problem = make(backends.GPU, B=3, T=70, S=20, N=9, K=3, D=16, bias="1NTS")
    arguments = problem.results_and_grads, problem.inputs, problem.cotangents
    calls = dry_gpu.calls_for_an_h100("", *arguments)
    assert [call.handler for call in calls] == PASSES
    for call in calls:
        handler_calls.assert_refuses_what_disagrees(call, lambda xs: lambda i: dry_gpu.run(xs[i]))


@pytest.mark.parametrize(
    ("sizes", "options", "handlers"),
    [
        ((4093, 49, 49, 4, 4, 32), {"has_bias": True}, PASSES),
        ((2, 4096, 77, 10, 10, 64), {}, ["attention_forward", "short_backward"]),
        ((512, 1, 128, 8, 8, 64), {}, ["attention_decode", "short_backward"]),
        ((512, 16, 16, 8, 8, 32), {"sinks": np.zeros(8)}, ["short_forward", "attention_backward"]),
        ((512, 128, 128, 8, 8, 256), {}, ["attention_forward", "attention_backward"]),
    ],
    ids=["windows", "long_queries", "decoding", "sinks", "too_many_sums"],
)
def test_the_choice_of_kernels(sizes, options, handlers):
    calls = calls_of_a_step(*sizes, **options)
    assert [call.handler for call in calls] == handlers
    assert ("low_bits" in calls[0].results) == ("short_backward" not in handlers)
    assert all(map(dry_gpu.run, calls))


def test_low_bits_stay_where_only_a_shard_fits_the_backward_kernel():
    """The backward pass may be in another program, and sharded otherwise."""

    def has_low_bits(tokens, shards):
        mesh = sharded.mesh_of((1, shards, 1), sharded.AUTO, ("batch", "tokens", "head"))
        query, key = (
            jax.ShapeDtypeStruct((64, n, 8, 128), jnp.bfloat16, sharding=jax.NamedSharding(mesh, x))
            for n, x in ((tokens, jax.P(None, "tokens")), (128, jax.P()))
        )
        with jax.set_mesh(mesh):
            (call,) = dry_gpu.calls_for_an_h100(
                "", lambda *arrays: jax.vjp(jax_gqa.attention, *arrays), query, key, key
            )
        return "low_bits" in call.results

    assert not has_low_bits(128, shards=1)
    assert has_low_bits(256, shards=2)
