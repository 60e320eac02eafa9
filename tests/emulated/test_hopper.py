"""The Hopper kernels on the emulator, and faults planted in them, each of which it must show.

Each new set of options, and each fault, costs a compilation.
"""

import jax
import numpy as np
import pytest
from emulator.machine import emulated
from support.attention.accuracy import assert_output_accurate, check
from support.attention.problems import TRAINING_OPTIONS, cases, make
from support.cache import serving
from support.gpu.emulation import (
    on_emulator,
    plant,  # noqa: F401
)

import jax_gqa
from jax_gqa._attention.backends import sm90

pytestmark = pytest.mark.emulated


def test_training_with_the_options_that_add_pipelines():
    """Two blocks take several tiles each, and wait for each other's sums."""
    options = {"bias": "1NTS", "reproducible": True, **TRAINING_OPTIONS, "forward_mode": False}
    lengths = {"query_seq_lengths": [200], "key_value_seq_lengths": [257]}
    problem = make(on_emulator(), B=1, T=210, S=270, N=2, K=1, **options, **lengths)
    with emulated("sm_90a", multiprocessors=2) as machine:
        results = check(problem)
        for seed in (1, 2):
            machine.reorder(seed)
            np.testing.assert_equal(problem.run(), results)
    assert machine.kernels() >= {"forward", "backward", "score_grad"}


def test_a_bias_gradient_takes_two_blocks_of_queries(monkeypatch):
    """The last tile's second block lies past the queries. The diagonal hides some first ones."""
    monkeypatch.setattr(sm90, "_MANY_ROWS", 0)
    options = {"bias": "1NTS", "is_causal": True, "query_offset": [0, 30], "alibi_slopes": True}
    problem = make(on_emulator(head_dim=64), T=660, S=200, N=1, K=1, **options)
    with emulated("sm_90a", multiprocessors=2) as machine:
        check(problem)
    assert "score_grad" in machine.kernels()


def test_four_consumers_take_small_heads(monkeypatch):
    monkeypatch.setattr(sm90, "_MANY_ROWS", 0)
    query, key, value = make(on_emulator(), B=1, T=470, S=200, N=3, K=1, D=64).inputs.values()
    attend = jax.jit(jax_gqa.attention)
    with emulated("sm_90a", multiprocessors=1):
        assert "query_tile = 256" in attend.lower(query, key, value).as_text()
        output = attend(query, key, value)
        assert_output_accurate(np.asarray(output), query=query, key=key, value=value)


def test_a_chunk_on_a_long_paged_cache():
    sequences = serving.make(on_emulator(), B=2, capacity=1200, N=2, K=1, page_size=16)
    with emulated("sm_90a") as machine:
        sequences.check([1100, 7], (40, [40, 33]))
    assert machine.kernels() >= {"forward", "forward_combine"}


def test_a_cluster_shares_a_latent_cache():
    draw = np.random.default_rng(0).standard_normal
    query, key = (draw(x).astype("bfloat16") for x in ((1, 1, 128, 576), (1, 300, 1, 576)))
    with emulated("sm_90a") as machine:
        cache = jax_gqa.KVCache(
            key.transpose(2, 0, 1, 3)[None], None, np.int32([[299]]), value_head_dim=512
        )
        output, _ = jax_gqa.cached_attention(query, key[:, -1:], None, cache, layer=0)
        assert_output_accurate(np.asarray(output), query=query, key=key, value=key[..., :512])
    assert machine.kernels() >= {"latent", "latent_combine"}


def test_a_pair_shares_the_keys_of_a_wide_head():
    """It takes both tiles of keys, of which the second ends within its first half."""
    problem = make(on_emulator(), B=1, T=130, S=170, N=1, K=1, D=192, Dv=128)
    with emulated("sm_90a", multiprocessors=2) as machine:
        check(problem)
    assert "backward" in machine.kernels()


def check_forward():
    query, key, value = make(on_emulator(), B=1, T=500, N=3, K=1).inputs.values()
    with emulated("sm_90a", multiprocessors=1):
        output = jax.jit(jax_gqa.attention)(query, key, value)
        assert_output_accurate(np.asarray(output), query=query, key=key, value=value)


def test_the_unchanged_sources_pass():
    check_forward()


@cases(
    no_wait_for_a_product=dict(
        change=(
            "attention/sm90/forward.cu",
            "finish_products<kLater>",
            "finish_products<kLater + 1>",
        ),
        error="an operand of a wgmma changed",
    ),
    no_release=dict(
        change=("attention/sm90/forward.cu", "shared_.key_pipe.release(step_);", ""),
        error=r"a deadlock(.|\n)*warps 1: phase 0 of the mbarrier .*forward_producers\.cuh:\d+",
    ),
    no_proxy_fence=dict(
        change=("attention/sm90/forward.cu", "publish_shared_stores();", ""),
        error=r"no fence\.proxy\.async",
    ),
    no_wait_for_a_store=dict(
        change=("attention/sm90/forward_producers.cuh", "wait_for_stores_to_leave<0>();", ""),
        error="the source of a bulk copy changed",
    ),
)
def test_a_fault_is_an_error(plant, case):  # noqa: F811
    plant(*case["change"])
    with pytest.raises(jax.errors.JaxRuntimeError, match=case["error"]):
        check_forward()
