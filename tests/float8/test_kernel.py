"""Hopper's float8 kernel: its builds, its handler, and what its sums must not lose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulator.machine import emulated
from support import backends
from support.attention import float8
from support.attention.float8 import FLOAT8
from support.attention.problems import make
from support.gpu import binaries, dry_gpu, handler_calls, wgmma_hazards
from support.gpu.emulation import on_emulator

import jax_gqa
from jax_gqa._attention.backends import sm90_float8
from jax_gqa._attention.backends.gpu import Variant

pytestmark = pytest.mark.filterwarnings("ignore:.*only Hopper's kernels")


@pytest.mark.nvrtc
@pytest.mark.toolchains
@pytest.mark.parametrize("size", [128, 256])
def test_it_neither_spills_nor_serialises_and_has_no_hazard(size):
    binary = sm90_float8.traits_for(Variant(True, size, size)).build()
    assert (binary.spilled_bytes, binaries.slowdowns(binary)) == (0, [])
    assert "warning" not in binary.log
    sass = binaries.disassembly(binary)
    assert wgmma_hazards.find(sass) == []
    assert sass.count("F2IP") == 32  # or each weight takes a slow conversion


@pytest.mark.emulated
def test_the_handler_checks_its_buffers():
    problem = make(backends.GPU, D=72, sinks=True)
    (call,) = dry_gpu.calls_for_an_h100("", lambda x: problem.attend(x, **FLOAT8), problem.inputs)
    assert (call.handler, dry_gpu.run(call)) == ("float8_forward", 3)
    handler_calls.assert_refuses_what_disagrees(call, lambda xs: lambda i: dry_gpu.run(xs[i]))


@pytest.mark.emulated
def test_it_on_the_emulator():
    """One key and one value need scales of their own, and the last block is ragged."""
    options = {"key_value_seq_lengths": [257], "return_residual": True}
    problem = float8.offset_keys(make(on_emulator(), B=1, T=150, S=270, N=2, K=1, **options), 10)
    problem.inputs["key"][:, 130] = problem.inputs["value"][:, 7] = 1e4
    problem.options["mask"] = ~np.isin(np.arange(270), (7, 130))
    with emulated("sm_90a", multiprocessors=2) as machine:
        float8.check(problem)
    assert machine.kernels() >= {"float8_center", "float8_round", "float8_forward"}


@backends.only(backends.GPU)
def test_it_rounds_as_plain_jax_does(backend):
    """Only the weights' rounding and the tensor cores' sums differ."""
    options = {"return_residual": True, "return_max_logit": True, "sinks": True}
    problem = float8.offset_keys(make(backend, T=300, **options), 5)
    found, plain = float8.run(problem), float8.run(problem, implementation="xla")
    assert float8.error(found["output"], plain["output"]) < 0.03
    assert np.abs(found["max_logit"] - plain["max_logit"]).mean() < 0.004


@pytest.mark.gpu
def test_it_finds_a_needle_among_128k_keys_as_reliably_as_bfloat16():
    """Each query has a needle of its own depth and strength, from hopeless to plain to see."""
    keys, queries, channels = 2**17, 1024, 128
    generator = np.random.default_rng(0)
    key, value = generator.standard_normal((2, keys, channels), np.float32)
    depths = generator.permutation(keys)[:queries]
    query = key[depths] * np.linspace(0.3, 1.6, queries, dtype=np.float32)[:, None]
    # The values' offset comes through only if the many small weights all count.
    tokens = [x[:, None].astype(jnp.bfloat16) for x in (query, key, value + 1)]

    def search(**options):
        output = jax.jit(lambda *x: jax_gqa.attention(*x, **options))(*tokens)
        output = np.float32(output[:, 0]) - 1
        found = (output @ value[depths].T).argmax(axis=1) == np.arange(queries)
        return found.mean(), output.mean(axis=1)

    (usual, usual_means), (found, means) = search(), search(**FLOAT8)
    assert 0.5 < usual < 0.95
    assert found >= usual - 0.01
    assert np.abs(means - usual_means).max() < 0.02
