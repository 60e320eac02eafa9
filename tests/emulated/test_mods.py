"""score_mod and mask_mod in the portable and decoding kernels. Each function costs compilations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulator.machine import emulated
from support import backends
from support.attention import models
from support.attention.accuracy import assert_accurate, check
from support.attention.problems import DROPOUT, SCORE_TERMS, make, random_segment_ids
from support.cache import serving
from support.gpu import dry_gpu, handler_calls
from support.gpu.emulation import on_emulator

import jax_gqa

pytestmark = pytest.mark.emulated


def test_every_kind_of_array_with_every_other_option():
    options = {"bias": "1NTS", "mask": "BNTS", "local_window_size": (150, 250), **SCORE_TERMS}
    options |= {"query_offset": [0, 30], "query_seq_lengths": [140, 120], **DROPOUT}
    options["query_segment_ids"] = random_segment_ids(2, 140, 400)
    options["key_value_segment_ids"] = random_segment_ids(2, 290, 400)
    problem = make(on_emulator(), T=140, S=290, N=2, K=1, model=models.nonlinear, **options)
    mask = problem.options["mask"]
    mask[0, 0, :, :64], mask[:, 1, :128, :128], mask[1, :, :, 128:256] = False, True, False
    with emulated() as machine:
        check(problem)
        results = problem.run()
        for name in ("key", "value"):  # a weight of 0 would not hide these
            problem.inputs[name][1, 128:256] = np.nan
        for name, array in problem.run().items():
            pair = np.float32([array, results[name]])  # atomics add in any order
            np.testing.assert_allclose(*pair, atol=1e-4, equal_nan=False, err_msg=name)
    assert machine.kernels() == {
        *("settle_tiles", "forward", "query_grad", "key_grad", "score_grad", "aux_grad")
    }


def test_a_large_table_and_a_function_that_is_nan_where_hidden():
    def of_distance(distance):
        def functions(table):
            def score_mod(score, b, h, i, j):
                scaled = score * jnp.log(distance(i - j) + 1.5) * table[i, j] / 8
                return jnp.where((i + j) % 7 == 3, -jnp.inf, scaled)

            return {"score_mod": score_mod}

        table = np.random.default_rng(0).standard_normal((70, 70), np.float32)
        model = models.Model(functions, {"table": table})
        return make(on_emulator(), B=1, T=70, N=2, K=1, is_causal=True, model=model)

    with emulated():  # the reference needs a function that is finite everywhere
        assert_accurate(of_distance(abs), of_distance(lambda x: x).run())


def test_prefill_then_decoding_on_pages():
    sequences = serving.make(on_emulator(), capacity=200, page_size=5, model=models.nonlinear)
    with emulated() as machine:
        sequences.check([3, 130], (66, [66, 18]), (3, [3, 1]))
    assert machine.kernels() >= {"forward", "decode"}


def test_hopper_reads_arrays_that_sequences_or_heads_share_beside_pages():
    sequences = serving.make(on_emulator(), B=3, capacity=300, page_size=16, model=models.nonlinear)
    with emulated("sm_90a") as machine:
        sequences.check([3, 130, 60], (140, [140, 18, 100]))
    assert machine.kernels() >= {"settle_tiles", "block_states", "forward"}


def calls_on_hopper(problem):
    return dry_gpu.calls_for_an_h100(
        "", problem.results_and_grads, problem.inputs, problem.cotangents
    )


def test_hopper_sums_the_scores_gradient_in_the_portable_kernels():
    problem = make(backends.GPU, B=3, N=9, K=3, bias="TS", model=models.t5)
    calls = {call.handler: call for call in calls_on_hopper(problem)}
    assert {"portable_aux_grad", "portable_score_grad"} < {*calls}
    handler_calls.assert_refuses_what_disagrees(
        calls["portable_aux_grad"], lambda xs: lambda i: dry_gpu.run(xs[i])
    )


def test_the_calls_that_find_tiles_refuse_buffers_that_disagree():
    problem = make(backends.GPU, B=3, T=4100, N=3, K=1, model=models.prefix)
    calls = {call.handler: call for call in calls_on_hopper(problem)}
    assert {"edge_bits", "tile_order"} < {*calls["block_states"].results}
    for name in ("settle_tiles", "block_states", "attention_backward"):
        handler_calls.assert_refuses_what_disagrees(
            calls[name], lambda xs: lambda i: dry_gpu.run(xs[i])
        )


def test_a_reproducible_call_refuses_only_the_gradient_of_a_captured_array():
    problem = make(backends.GPU, model=models.t5, reproducible=True)
    with pytest.raises(jax_gqa.KernelError, match=r"no fixed order.*stop_gradient"):
        calls_on_hopper(problem)
    t5 = problem.options["model"]
    frozen = models.Model(lambda table: t5.functions(table=jax.lax.stop_gradient(table)), t5.arrays)
    assert len(calls_on_hopper(make(backends.GPU, model=frozen, reproducible=True))) == 2
