"""score_mod and mask_mod against dense attention, gradients included, on every back end."""

import os

import pytest
from support import backends
from support.attention import models
from support.attention.accuracy import check
from support.attention.problems import DROPOUT, SCORE_TERMS, cases, make, random_segment_ids, step
from support.backends import one_of_each


def each(choices):
    return pytest.mark.parametrize("model", choices, ids=lambda model: model.__name__)


@one_of_each
@each(models.TWELVE)
def test_a_model(backend, model):
    check(make(backend, T=300, N=2, K=1, model=model))


@backends.only(*backends.BOTH_WIDTHS, memcheck=True)
def test_with_every_other_option(backend):
    options = {"bias": "1NTS", "mask": "B1TS", "local_window_size": (150, 90), **SCORE_TERMS}
    options |= {"query_offset": [0, 30], "query_seq_lengths": [170, 120], **DROPOUT}
    ids = {"query_segment_ids": random_segment_ids(2, 170, 400)}
    ids["key_value_segment_ids"] = random_segment_ids(2, 200, 400)
    check(
        make(backend, T=170, S=200, model=models.nonlinear, return_residual=True, **options, **ids)
    )


@backends.on_kernels
@cases(a_row=dict(bias="BNT1"), a_column=dict(bias="B11S"), a_number=dict(bias="1"))
def test_a_shared_bias_comes_before_the_function(backend, case):
    check(make(backend, T=70, S=90, query_offset=[3, 20], model=models.nonlinear, **case))


@backends.only(backends.PLAIN, backends.CPU)
def test_the_heads_add_up_a_row_bias_gradient_in_float32(backend):
    check(make(backend, T=70, S=90, N=8, bias="T1", bias_dtype="float16", model=models.nonlinear))


@backends.only(*backends.ONE_OF_EACH, memcheck=True)
@pytest.mark.parametrize("tokens", [1, 7])
def test_decoding(backend, tokens):
    check(step(backend, T=tokens, lengths=[300, 77], model=models.nonlinear))


@one_of_each
@pytest.mark.parametrize("seed", range(int(os.environ.get("JAX_GQA_TEST_EXAMPLES", 4))))
def test_random_functions(backend, seed):
    """On a GPU, wide heads have kernels of their own, which compile in half the time."""
    sizes = {
        "T": 150,
        "S": 200,
        "N": 2,
        "K": 1,
        "D": 256 if backend.kind == "gpu" and seed % 4 else None,
    }
    check(make(backend, query_offset=[0, 41], model=models.random(seed), **sizes))
