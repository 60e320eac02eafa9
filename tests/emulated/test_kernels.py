"""The HIP kernels, on the emulator, against the float64 reference and the dropout stream.

Each new set of options, type or head size costs a compilation, so they come in few groups.
Lengths, causality, windows and the number of heads cost none.
"""

import numpy as np
import pytest
from emulator.machine import emulated
from support.attention import activations
from support.attention.accuracy import check
from support.attention.cancellation import (
    assert_a_small_tangent_keeps_its_digits,
    large_scores_in_forward_mode,
    set_sink_token,
)
from support.attention.dropout_stream import keep_mask
from support.attention.mask_reader import MaskReader
from support.attention.problems import (
    DROPOUT,
    SCORE_TERMS,
    TRAINING_OPTIONS,
    cases,
    make,
    random_segment_ids,
    step,
)
from support.backends import BFLOAT16, FLOAT16, FLOAT32
from support.cache import rotation, serving
from support.cache.admission import assert_follows_the_rule
from support.gpu.emulation import on_emulator
from support.gpu.handler_calls import calls_of

pytestmark = pytest.mark.emulated

TRAINING = {"forward", "query_grad", "key_grad"}
# Past each side of the edges of squares and tiles, and no token at all.
RAGGED = [0, 1, 15, 17, 63, 64, 65, 127, 129]


@cases(
    full=dict(T=130, S=150, N=6),
    causal_ragged=dict(
        B=len(RAGGED),
        T=129,
        N=2,
        K=1,
        is_causal=True,
        query_seq_lengths=RAGGED,
        key_value_seq_lengths=RAGGED[3:] + RAGGED[:3],
    ),
    window_and_rows_that_see_no_key=dict(
        B=3, T=200, S=270, N=1, K=1, local_window_size=(70, 3), query_offset=[-90, 64, 250]
    ),
    one_key=dict(T=70, S=1, scale=-0.2),
)
def test_what_is_visible(case):
    with emulated() as machine:
        check(make(on_emulator(head_dim=128), return_residual=True, **case))
    assert machine.kernels() >= TRAINING


def test_derivatives_that_cancel():
    """A peaked row, offsets common to all keys and values, and a real model's layer."""
    sizes = {"B": 1, "T": 160, "N": 1, "K": 1}
    problem = make(on_emulator(head_dim=128), is_causal=True, forward_mode=True, **sizes)
    with emulated():
        check(set_sink_token(problem, 13))
        problem.inputs["key"] += 5
        check(problem)
        problem.inputs["value"] += 50
        check(set_sink_token(problem, 3))
        query, key, value = activations.of_layer(21)
        for name, array in {"query": query[:, :1], "key": key, "value": value}.items():
            problem.inputs[name][0] = np.tile(array.astype(np.float32), 2)
        check(problem)


@pytest.mark.parametrize(
    ("dtype", "size", "value_size", "architecture"),
    [
        (FLOAT16, 64, 64, "gfx90a"),
        (FLOAT16, 192, 128, "gfx942"),
        (BFLOAT16, 256, 256, "gfx90a"),
        (BFLOAT16, 512, 330, "gfx942"),
        (BFLOAT16, 37, 83, "gfx950"),
        (FLOAT32, 128, 128, "gfx942"),
    ],
    ids=str,
)
def test_types_and_head_sizes(dtype, size, value_size, architecture):
    lengths = {"query_seq_lengths": [135, 33], "key_value_seq_lengths": [135, 65]}
    sizes = {"T": 135, "N": 2, "K": 1, "D": size, "Dv": value_size}
    with emulated(architecture) as machine:
        check(make(on_emulator(dtype), is_causal=True, **sizes, **lengths, **DROPOUT))
    assert machine.kernels() >= TRAINING


@pytest.mark.parametrize(
    ("dtype", "bias", "mask", "others"),
    [(BFLOAT16, "1NTS", "B1TS", TRAINING_OPTIONS), (FLOAT32, "B11S", "1NT1", DROPOUT)],
    ids=["bfloat16", "float32"],
)
def test_all_options_together(dtype, bias, mask, others):
    problem = make(
        on_emulator(dtype),
        T=140,
        S=171,
        bias=bias,
        mask=mask,
        local_window_size=(100, 40),
        query_offset=[31, -50],
        query_seq_lengths=[140, 131],
        key_value_seq_lengths=[129, 171],
        query_segment_ids=random_segment_ids(2, 140, longest=60),
        key_value_segment_ids=random_segment_ids(2, 171, longest=30, seed=1),
        **SCORE_TERMS,
        **others | {"return_residual": True},
    )
    with emulated() as machine:
        check(problem)
    assert machine.kernels() >= TRAINING | {"score_grad", *["tangent"] * ("forward_mode" in others)}


def test_a_small_bias_is_summed_over_a_large_batch_in_parts():
    lengths = {"key_value_seq_lengths": [9, 3, 0, 7] * 3}
    problem = make(on_emulator(head_dim=8), B=12, T=17, S=9, N=2, bias="1NTS", **lengths)
    with emulated():
        *_, call = calls_of(problem.results_and_grads, problem.inputs, problem.cotangents)
        check(problem)
    assert call.results["score_grad"].shape == (3, 1, 2, 1, 17, 9)


def test_weights_that_are_subnormal_in_float16():
    """gfx90a's float16 products would take them as 0. Together they are 3% of a row."""
    problem = make(on_emulator(FLOAT16), B=1, T=20, S=600, N=1, K=1, scale=1.0, **DROPOUT)
    problem.inputs["query"][...] = np.eye(1, 64)
    problem.inputs["key"][0, :, 0, 0] = 10 * np.eye(1, 600, 599)
    problem.inputs["value"][...] += 3
    with emulated("gfx90a") as machine:
        check(problem)
    assert machine.kernels() >= TRAINING


def test_tangents_in_float16():
    problem = make(on_emulator(FLOAT16), B=1, T=100, N=1, K=1, is_causal=True, forward_mode=True)
    with emulated():
        assert_a_small_tangent_keeps_its_digits(problem.backend)
        check(set_sink_token(problem, 13, key=70))


@pytest.mark.parametrize("target", ["gfx942", "sm_90a"])
def test_the_tangent_of_a_large_log_sum_exp(target):
    with emulated(target):
        check(large_scores_in_forward_mode(on_emulator()))


def test_each_bit_of_the_dropout_mask():
    shape = (2, 2, 70, 97)
    mask = keep_mask(shape, *DROPOUT.values())
    with emulated("gfx90a") as machine:
        MaskReader(on_emulator(FLOAT16), shape, **DROPOUT).assert_applies(mask)
    assert machine.kernels() >= TRAINING


@cases(
    tile_and_split_edges=dict(T=1, N=4, K=1, lengths=[*RAGGED, 513]),
    one_long_sequence=dict(T=2, N=3, K=1, lengths=[1500]),
    more_rows_than_a_tile=dict(T=13, N=14, lengths=[140, 5], query_seq_lengths=[13, 4]),
    float16_options=dict(
        dtype=FLOAT16,
        T=3,
        D=64,
        lengths=[600, 70],
        local_window_size=(300, 0),
        bias="1NTS",
        mask="B1TS",
        **SCORE_TERMS,
    ),
    float32_odd_head=dict(dtype=FLOAT32, T=2, D=40, Dv=72, lengths=[300, 17]),
    widest_head=dict(T=1, D=512, lengths=[300, 17]),
)
def test_decoding(case):
    arguments = dict(case)
    problem = step(on_emulator(arguments.pop("dtype", BFLOAT16), 128), **arguments)
    with emulated() as machine:
        check(problem)
    assert "decode" in machine.kernels()


def test_each_part_of_wide_values_writes_only_its_own_channels():
    """A part has 192 channels and a wave spans 256. The order of the blocks decides who wins."""
    problem = step(on_emulator(BFLOAT16, 128), T=2, D=384, N=4, K=1, lengths=[20] * 5)
    with emulated() as machine:
        for seed in range(3):
            machine.reorder(seed)
            check(problem)


@cases(
    contiguous=dict(layers=3, rotary=rotation.tables(160, 64)),
    paged=dict(
        page_size=3,
        rotary=rotation.tables(160, 20, interleaved=True),
        local_window_size=70,
        **SCORE_TERMS,
    ),
)
def test_prefill_then_decoding(case):
    sequences = serving.make(on_emulator(), B=3, capacity=160, **case)
    with emulated() as machine:
        sequences.check([0, 120, 5], (131, [131, 18, 0]), (5, [5, 5, 1]), 1)
    assert machine.kernels() >= {"append", "append_long", "forward", "decode"}


@pytest.mark.parametrize(("page_size", "claims"), [(4, False), (1, True)], ids=["scan", "claim"])
def test_both_checks_of_pages(page_size, claims):
    with emulated() as machine:
        assert_follows_the_rule(on_emulator(), 9, 3, page_size, width=40, left=30)
    assert ("claim_pages" in machine.kernels()) == claims
