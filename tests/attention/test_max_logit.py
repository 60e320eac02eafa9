"""`return_max_logit`, for QK-Clip."""

import numpy as np
import pytest
from support import backends
from support.attention import models
from support.attention.accuracy import check
from support.attention.problems import SCORE_TERMS, cases, make

import jax_gqa


@backends.only(backends.PLAIN, backends.CPU_BFLOAT16, backends.GPU, memcheck=True)
@cases(
    empty_rows=dict(T=200, is_causal=True, query_offset=[-140, 0], query_seq_lengths=[200, 77]),
    one_query_with_terms=dict(T=1, S=2100, query_offset=9, bias="1N1S", **SCORE_TERMS),
)
def test_it_is_the_largest_visible_score(backend, case):
    """In the second case most sinks are larger, and no kernel may split the keys."""
    check(make(backend, return_max_logit=True, **case))


@backends.only(backends.CPU, backends.GPU_FLOAT16)
@cases(softcap=dict(softcap=50.0), score_mod=dict(model=models.forgetting), scale=dict(scale=-0.1))
def test_it_follows_each_way_that_a_kernel_forms_scores(backend, case):
    check(make(backend, T=200, return_max_logit=True, **case))


@backends.on_kernels
def test_it_is_exact_where_scores_creep_up_and_nan_where_they_are(backend):
    """A GPU kernel's own maximum lags behind such a row. The output keeps its bits."""
    query, key = np.zeros((2, 512, 1, backend.head_dim), backend.dtype)
    query[:, 0, 0], key[:, 0, 0], query[-1] = 1, np.arange(512) // 4 / 32, np.nan
    options = {"scale": 1.0, "is_causal": True}
    output, largest = backend.attention(query, key, key, return_max_logit=True, **options)
    np.testing.assert_array_equal(largest[:, 0], [*key[:-1, 0, 0].astype(np.float32), np.nan])
    assert output[:-1].tobytes() == backend.attention(query, key, key, **options)[:-1].tobytes()


@pytest.mark.parametrize("keys", [0, 3])
def test_it_comes_last(keys):
    query, key = np.ones((2, 1, 4), np.float16), np.ones((keys, 1, 4), np.float16)
    _, lse, largest = jax_gqa.attention(
        query, key, key, sinks=[5.0], return_residual=True, return_max_logit=True
    )
    assert (lse >= 5).all()
    assert (largest.dtype, largest.tolist()) == (np.float32, [[2 if keys else -np.inf]] * 2)


@backends.on_kernels
def test_the_output_keeps_its_bits_where_a_mask_mod_meets_other_tiles(backend):
    """On Hopper it takes 128 queries in place of 192. The last eight share a warp with padding."""
    arrays = make(backend, B=1, T=200, S=264, N=32, K=1, D=64).inputs
    options = {"query_offset": 64, "mask_mod": lambda b, h, i, j: i >= j}
    output, _ = backend.attention(**arrays, **options, return_max_logit=True)
    assert output.tobytes() == backend.attention(**arrays, **options).tobytes()
