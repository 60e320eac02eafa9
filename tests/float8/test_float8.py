"""`compute_dtype=float8_e4m3fn` on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.attention import float8, models
from support.attention.float8 import FLOAT8, check, offset_keys
from support.attention.problems import DROPOUT, SCORE_TERMS, cases, make, random_segment_ids
from support.compiled_hlo import collectives
from support.gpu import kernel_targets
from support.sharded import AUTO, EXPLICIT, mesh_of, placed

import jax_gqa
from jax_gqa._attention.float8 import _rounded

CPU, GPU = backends.CPU_BFLOAT16, backends.GPU
CPU_FLOAT16 = CPU.replace(dtype=backends.FLOAT16)
STATISTICS = {"return_residual": True, "return_max_logit": True}
RAGGED = {"T": 200, "S": 333, "query_seq_lengths": [200, 77], "key_value_seq_lengths": [333, 130]}
RAGGED |= {"is_causal": True, "query_offset": [133, -20]}


@pytest.fixture(autouse=True)
def no_warning_where_float8_is_served(request, recwarn):
    """So on Hopper the float8 kernel has run."""
    yield
    on_a_gpu = request.node.get_closest_marker("gpu")
    if not on_a_gpu or kernel_targets.gpu_family(jnp.bfloat16) == "hopper":
        assert not [x for x in recwarn if issubclass(x.category, UserWarning)]


@backends.only(backends.PLAIN_BFLOAT16, CPU, GPU, backends.GPU_FLOAT16, memcheck=True)
def test_ragged_sequences_whose_keys_share_a_large_offset(backend):
    problem = offset_keys(make(backend, **RAGGED, **STATISTICS, sinks=True), 30)
    assert float8.error(check(problem)["output"], float8.expected_of(problem)["output"]) > 0.02


@backends.only(CPU, GPU)
def test_options_that_need_the_true_scores(backend):
    check(offset_keys(make(backend, bias="1NTS", S=336, **SCORE_TERMS), 2))


@backends.only(GPU)
@cases(
    segments=dict(query_segment_ids=random_segment_ids(2, 400), T=400, mask="B1TS"),
    score_mod=dict(model=models.nonlinear, T=200),
    mask_mod=dict(model=models.diffusion, T=512, B=1, forward_mode=True),
)
def test_masks_and_user_functions(backend, case):
    check(offset_keys(make(backend, **case, return_residual=True), 2))


@backends.only(GPU)
@cases(
    d256=dict(D=256, **RAGGED),
    d256_with_a_bias=dict(D=256, bias="1NTS", T=264, N=16, sinks=True),
    d192_128=dict(D=192, Dv=128, **RAGGED),
    d36=dict(D=36, local_window_size=(150, 0), T=700),
    more_tiles_than_multiprocessors=dict(T=520, N=16, is_causal=True),
)
def test_sizes(backend, case):
    check(offset_keys(make(backend, **case), 5))


@backends.only(GPU)
@cases(dropout=dict(T=40, **DROPOUT), decoding=dict(T=2, S=300, N=16), wide=dict(T=20, D=320))
def test_what_the_kernel_lacks_is_rounded_alike_and_a_gpu_says_so(backend, case, recwarn):
    check(offset_keys(make(backend, **case, return_residual=True), 30))
    assert "multiplies in 16 bits" in str(recwarn.pop(jax_gqa.FallbackWarning).message)


@backends.only(CPU, GPU)
def test_hidden_tokens_spoil_nothing(backend):
    """They are most of the sequence, and share a block with the visible ones."""
    problem = offset_keys(make(backend, T=520, B=3, is_causal=True), 10)
    garbage = np.array([1e4, -1e30, 0])[:, None, None, None]
    problem.inputs["key"][:, 100:] = problem.inputs["value"][:, 100:] = garbage
    problem.inputs["key"][:, 101:103] = np.array([np.nan, np.inf])[:, None, None]
    with np.errstate(all="ignore"):
        check(problem, rows=np.s_[:100])


@backends.only(CPU, GPU)
def test_tokens_of_any_size(backend):
    problem = make(backend, T=520, B=1, is_causal=True)
    query, key, value = (problem.inputs[name] for name in ("query", "key", "value"))
    query *= 2.0**-50
    key *= 2.0**50
    key[:, ::3] *= 2.0**-12
    value *= (2.0 ** (np.arange(520) // 8 - 60)).astype(value.dtype)[:, None, None]
    query[:, 5] = value[:, 7] = key[:, 9] = 0
    found, expected = float8.run(problem)["output"], float8.expected_of(problem)["output"]
    assert float8.error(found, expected, (0, 2, 3)).max() < 1.5 * float8.BOUND


@backends.only(CPU, GPU)
def test_huge_scores_pick_one_key_and_infinities_give_nan(backend):
    problem = make(backend, T=520, B=1, is_causal=True)
    query, key, value = (problem.inputs[name] for name in ("query", "key", "value"))
    query[:] = key.repeat(2, axis=2) * 1e20
    query[:, 3, 0, 0] = key[:, 500, 1, 0] = value[:, 512, 0] = np.inf
    found = float8.run(problem)["output"]
    assert np.isnan(found[:, 3, 0]).all() and np.isnan(found[:, 512:, :2]).all()
    assert np.isnan(found[:, 500:, 2:]).all()
    assert float8.error(found[:, 4:500], np.float32(value[:, 4:500].repeat(2, axis=2))) < 0.03


@backends.only(CPU_FLOAT16, backends.GPU_FLOAT16)
def test_the_largest_float16_stays_finite(backend):
    problem = make(backend, **RAGGED, **STATISTICS, sinks=True)
    problem.inputs["value"][:] = 65504
    problem.inputs["sinks"][:] = -30
    check(problem)


def test_the_rounding_is_that_of_the_type():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    numbers = np.append(every[abs(every) < 256], 255)
    expected = numbers.astype(jnp.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(np.float32(jax.jit(_rounded)(numbers / 32)), expected / 32)


@pytest.mark.parametrize(("axis_type", "split"), [(AUTO, "heads"), (EXPLICIT, "queries")])
def test_sharded_calls_give_the_result_of_one_device(axis_type, split):
    """Six query heads on two KV heads stay ungrouped on an Auto mesh."""
    ids = np.int32(np.arange(64) // 24 - np.arange(2)[:, None])
    options = {"query_segment_ids": ids, "is_causal": True, "sinks": True}
    problem = offset_keys(make(CPU, T=64, N=6, D=16, **options), 10)
    mesh = mesh_of((2, 2), axis_type)
    by_token = {"query": jax.P("batch", "head"), "sinks": jax.P()} if split == "queries" else {}
    by_token |= dict.fromkeys(("key", "value") if by_token else (), jax.P("batch"))
    inputs, _, traced = placed(problem, mesh, **by_token)
    with jax.set_mesh(mesh):
        call = (
            CPU.jit(lambda x, y: problem.attend(x, **y, **FLOAT8)).lower(inputs, traced).compile()
        )
    found = np.float32(call(inputs, traced)["output"])
    assert float8.error(found, float8.run(problem)["output"]) < 0.004
    assert split == "queries" or not collectives(call.as_text())


@backends.only(CPU, GPU)
def test_vmap_and_export_with_a_symbolic_batch(backend):
    tokens = [*offset_keys(make(backend, T=24), 10).inputs.values()]
    call = backend.jit(lambda *x: backend.attention(*x, **FLOAT8))
    expected = np.float32(call(*tokens))
    mapped = backend.jit(jax.vmap(lambda *x: backend.attention(*x, **FLOAT8)))(*tokens)
    np.testing.assert_array_equal(np.float32(mapped), expected)
    shapes = jax.export.symbolic_args_specs(tokens, "b, ...")
    platforms = ["cuda" if backend.kind == "gpu" else "cpu"]
    checks = jax_gqa.export_checks()
    exported = jax.export.export(call, platforms=platforms, disabled_checks=checks)(*shapes)
    assert float8.error(np.float32(exported.call(*tokens)), expected) < 0.004


@pytest.mark.parametrize("options", [{}, {"implementation": "xla"}, {"forward_mode": True}])
def test_differentiating_raises(options):
    tokens = jnp.ones((4, 1, 8), jnp.bfloat16)

    def total(x, bias=None):
        return jax_gqa.attention(x, x, x, bias, **FLOAT8, **options).sum()

    for differentiate in (
        lambda: jax.grad(total)(tokens),
        lambda: jax.jvp(total, (tokens,), (tokens,)),
        lambda: jax.grad(total, 1)(tokens, jnp.zeros((4, 4))),
    ):
        with pytest.raises(TypeError, match="compute_dtype has no derivative"):
            jax.eval_shape(differentiate)
    jax.eval_shape(jax.grad(lambda x: x.sum() * total(jax.lax.stop_gradient(x))), tokens)


@pytest.mark.parametrize(
    ("dtype", "options", "error", "message"),
    [
        (jnp.bfloat16, {"compute_dtype": jnp.float8_e5m2}, TypeError, "must be float8_e4m3fn"),
        (jnp.bfloat16, {"compute_dtype": "fp8"}, TypeError, "must be float8_e4m3fn"),
        (jnp.float32, FLOAT8, TypeError, "is for bfloat16 or float16 arrays; got float32"),
        (jnp.float16, FLOAT8 | {"batch_invariant": True}, ValueError, "takes no compute_dtype"),
    ],
)
def test_refusals(dtype, options, error, message):
    tokens = np.ones((4, 1, 8), dtype)
    with pytest.raises(error, match=message):
        jax_gqa.attention(tokens, tokens, tokens, **options)
