"""Packed and marked tokens, read-only steps, and 8-bit, latent and circular caches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.attention import models
from support.attention.problems import SCORE_TERMS, cases
from support.cache.model import FLOAT8, INT8, Model

import jax_gqa

everywhere = backends.only(*backends.ONE_OF_EACH)
LENGTHS, VALID, PACKED = "new_lengths", "new_valid", "token_starts"
WINDOW = {"local_window_size": (27, 0)}


def step_sizes(backend):
    """Kernels decode the first, with packed tokens too. Plain JAX has one way for both."""
    return [20] if backend.kind == "plain" else [3, 20]


# (the form of its steps, arguments of Model)
KINDS = {
    "packed": (PACKED, dict(rotary=(16, False, True), own_positions=True, **SCORE_TERMS)),
    "packed_pages": (PACKED, dict(page_size=8, layers=2, rotary=(32, True, False), **WINDOW)),
    "marked": (VALID, dict(rotary=(16, False, False), own_positions=True, sinks=True)),
    "not_causal": (LENGTHS, dict(is_causal=False, local_window_size=(9, 2), alibi_slopes=True)),
    "float8": (PACKED, dict(stored=FLOAT8, page_size=16, rotary=(16, False, True), softcap=3.0)),
    "int8": (LENGTHS, dict(stored=INT8, layers=2, Dv=32, is_causal=False)),
    "fixed_by_channel": (PACKED, dict(stored=INT8, fixed=2, traced_scale=0.1, sinks=True)),
    "fixed_by_head": (LENGTHS, dict(stored=FLOAT8, fixed=1, page_size=3, rotary=(8, True, True))),
    "latent": (LENGTHS, dict(latent=True, K=1, D=96, Dv=64, rotary=(32, False, False))),
    "latent_int8": (PACKED, dict(latent=True, D=64, Dv=48, stored=INT8, page_size=8)),
    "latent_fixed": (VALID, dict(latent=True, D=64, Dv=48, stored=FLOAT8, fixed=2)),
    "circular": (LENGTHS, dict(circular=True, rotary=(16, False, False), **WINDOW, **SCORE_TERMS)),
    "circular_mods": (PACKED, dict(circular=True, layers=2, model=models.forgetting, **WINDOW)),
    "packed_mask": (PACKED, dict(page_size=8, model=models.rollouts)),
}


@pytest.mark.parametrize("name", KINDS)
@backends.only(backends.PLAIN, backends.CPU_BFLOAT16, backends.GPU, memcheck=True)
def test_steps_agree_with_the_model(backend, name):
    """A circular cache goes round three times, and the others fill up and refuse."""
    form, case = KINDS[name]
    capacity = 47 if case.get("circular") else 144
    model = Model(backend, capacity=capacity, return_residual=True, **case)
    layer, sizes, refusals = (model.layers or 1) - 1, step_sizes(backend), 0
    for number in range(9):
        T = sizes[0] if number in (1, 5) else sizes[-1]
        admitted = model.step([T, number % 3 // 2 * T // 2, number // 7], T, form, layer)
        refusals += not admitted.all()
    assert model.lengths(layer)[0] > 120
    assert bool(refusals) != model.circular
    for counts in ([sizes[0], 0, 2], [1, 2, 3]):  # the last sequence has 2 tokens
        model.step(counts, sizes[0], form, layer, read_only=True)


@backends.only(
    backends.PLAIN_BFLOAT16,
    *backends.ALL_CPU[1:],
    backends.GPU_FLOAT16,
    *backends.FLOAT32_ON_A_GPU,
)
def test_other_types(backend):
    stored = None if backend.dtype == np.float64 else FLOAT8
    model = Model(backend, page_size=4, stored=stored, rotary=(8, False, True))
    model.step([9, 0, 4], 9, PACKED)


@backends.only(backends.CPU_BFLOAT16, backends.GPU)
@pytest.mark.parametrize("T", [2, 18])
def test_deepseeks_latent_heads(backend, T):
    sizes = {"N": 16, "K": 1, "D": 576, "Dv": 512, "rotary": (64, True, True)}
    model = Model(backend, B=2, latent=True, page_size=16, **sizes)
    for _ in range(2):
        model.step([T, 1], T)


@everywhere
def test_cross_attention_has_more_queries_than_keys(backend):
    model = Model(backend, capacity=8, is_causal=False)
    model.step([8, 3, 0], 8)
    assert model.step([20, 20, 5], 20, read_only=True).all()


# Of ten rows: the entries, and who is admitted.
BAD_STARTS = [
    ([0, 5, 3, 8, 10], [True, False, False, True]),
    ([-1, 2, 4, 6, 9], [False, True, True, True]),
    ([0, 2, -(2**31), 6, 9], [True, False, False, True]),
    ([0, 2, 2**31 - 1, 6, 9], [True, False, False, True]),
    ([1, 2, 4, 4, 11], [True, True, True, False]),
    ([0, 2, 4, 6, -3], [True, True, True, False]),
    ([0, 9, 4, 6, 8], [True, False, False, False]),
    ([11, 12, 13, 14, 15], [False] * 4),
]


@backends.only(*backends.ONE_OF_EACH, memcheck=True)
@cases(contiguous={}, paged={"page_size": 16, "stored": INT8})
def test_bad_token_starts_refuse_only_the_sequences_concerned(backend, case):
    model = Model(backend, B=4, **case)
    model.step([2, 2, 2, 1], 2, PACKED)
    arguments, _ = model.arguments([0] * 4, 2, PACKED)
    for name, head in model.shapes.items():
        arguments[name] = model.random.standard_normal((10, *head)).astype(backend.dtype)

    def run(cache, starts, rows=slice(None)):
        tokens = {name: arguments[name][rows] for name in model.shapes}
        given = arguments | tokens | {PACKED: np.int32(starts)}
        return jax.device_get(model.run(jax.tree.map(np.copy, cache), given))

    for starts, admitted in BAD_STARTS:
        cache = model.cache
        if "page_size" in case:  # the pages of those that are refused must not count
            table = np.where(
                np.c_[admitted], cache.page_table, cache.page_table[np.argmax(admitted)]
            )
            cache = cache.replace(page_table=table)
        own = [range(*starts[b : b + 2]) if admitted[b] else () for b in range(4)]
        rows = np.int32([row for each in own for row in each])
        output, after = run(cache, starts)
        wanted = run(cache, np.cumsum([0, *map(len, own)]), np.resize(rows, 10))
        assert all(
            jax.tree.leaves(jax.tree.map(lambda x, y: x.tobytes() == y.tobytes(), after, wanted[1]))
        )
        bound = 4 * backend.epsilon
        np.testing.assert_allclose(*np.float32([output[rows], wanted[0][: len(rows)]]), atol=bound)
        others = np.float32(np.delete(output, rows, axis=0))
        assert (np.isnan(others) | (others == 0)).all()


@everywhere
@cases(contiguous={}, float8={"page_size": 8, "stored": FLOAT8})
def test_nan_stays_in_its_sequence(backend, case):
    for T in step_sizes(backend):
        model = Model(backend, **case)
        arguments, rows = model.arguments([T, 2, 1], T, PACKED)
        clean = np.float32(model.run(jax.tree.map(np.copy, model.cache), arguments)[0])
        for name in model.shapes:
            spoilt = np.array(arguments[name])
            spoilt[rows[1][0], :, 0] = np.nan
            output, _ = model.run(jax.tree.map(np.copy, model.cache), arguments | {name: spoilt})
            output = np.array(output, np.float32)
            assert np.isnan(output[rows[1][0], :, 0]).all()
            output[rows[1]] = clean[rows[1]]
            np.testing.assert_array_equal(output, clean)


@everywhere
def test_a_circular_cache_refuses_what_it_has_overwritten(backend):
    model = Model(backend, B=4, capacity=12, circular=True, local_window_size=(8, 0))
    for _ in range(5):
        model.step([4] * 4, 4)
    model.drop([4, 5, 18, 20])  # the tokens from 8 on are left
    assert model.cache.admits(1, **model.window).tolist() == [True, False, False, True]
    assert model.step([1] * 4, 4).tolist() == [True, False, False, True]
    assert model.step([0] * 4, 4).all()
    model.free(1)
    assert model.step([4, 4, 0, 4], 4).all()

    widening = backend.jit(
        lambda x, left: model.attend(model.cache, x | {"local_window_size": (left, 0)})[0]
    )
    model.drop([3, 0, 0, 0])  # 18 tokens, of which those from 9 on are left
    arguments, _ = model.arguments([1, 1, 0, 0], 4, LENGTHS)
    for left, refused in (9, [False, False]), (10, [True, False]), (12, [True, True]):
        assert np.isnan(np.float32(widening(arguments, left))[:2, 0, 0, 0]).tolist() == refused


@everywhere
def test_a_circular_cache_counts_to_2_to_the_30(backend):
    """With q = 0, the output is the mean of the window's values."""
    end, head = 2**30, (1, backend.head_dim)
    cache = jax_gqa.KVCache.create(2, 7, *head, backend.dtype, circular=True)
    cache = cache.replace(lengths=[end - 6, end - 5])
    value = np.broadcast_to(np.arange(1, 7).reshape(2, 1, 3, 1, 1), (2, 2, 3, *head))
    options = {"local_window_size": (4, 0), "implementation": backend.implementation}
    step = backend.jit(lambda x, cache: jax_gqa.cached_attention(0 * x, x, x, cache, **options))
    for new in value.astype(backend.dtype):
        output, cache = step(new, cache)
    assert cache.lengths.tolist() == [end, end - 2]
    np.testing.assert_allclose(np.float32(output[0, :, 0, 0]), [2, 3, 4], rtol=2 * backend.epsilon)
    assert np.isnan(np.float32(output[1])).all()


@everywhere
@pytest.mark.parametrize("stored", [FLOAT8, INT8], ids=str)
def test_scales_follow_any_magnitude(backend, stored):
    """Each sequence has one token, whose output is its value."""
    sizes = np.array([0, 1e-36, 1e-20, 1, 1e30, np.inf])[:, None, None, None]
    unit = np.random.default_rng(0).uniform(0.5, 1, (6, 1, 1, backend.head_dim))
    value, cache = (
        (sizes * unit).astype(backend.dtype),
        jax_gqa.KVCache.create(6, 4, 1, backend.head_dim, stored),
    )
    output, cache = jax_gqa.cached_attention(
        *[jnp.zeros_like(value)] * 2, value, cache, implementation=backend.implementation
    )
    output, scales = np.float64(output), np.array(cache.value_scale[:, 0, 0])
    assert not (output[:2].any() or scales[:2].any() or np.float32(cache.value)[[0, 1, 5]].any())
    np.testing.assert_allclose(output[2:5], np.float64(value[2:5]), rtol=2**-4)
    assert np.isnan(output[5]).all() and np.isnan(scales[5])


@pytest.mark.parametrize("batch", [200, 1100])
def test_hundreds_of_packed_sequences_own_their_rows(batch):
    """Some are idle, one has no room, two share a bad start, and the last rows are padding."""
    counts = np.random.default_rng(0).integers(0, 3, batch)
    counts[[0, 77, 90, 91, -1]] = 0, 5, 1, 1, 0
    starts, owners = np.int32([0, *counts.cumsum()]), np.repeat(np.arange(batch), counts)
    starts[91] = 2**30
    values = np.float32([*owners, 9, 9])[:, None, None] * np.ones(8, np.float32)
    cache = jax_gqa.KVCache.create(batch, 4, 1, 8, np.float32)
    step = functools.partial(jax_gqa.cached_attention, token_starts=starts)
    output, _ = jax.jit(step)(0 * values, 0 * values, values, cache)
    wanted = np.where(np.isin(owners, [77, 90, 91]), np.nan, owners)
    np.testing.assert_array_equal(output[:, 0, 0], [*wanted, 0, 0])
