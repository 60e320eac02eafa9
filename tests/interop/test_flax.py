"""Flax's attention modules behave the same with `attention_fn=jax_gqa.flax_attention`."""

import functools
import pickle
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from support import backends
from support.attention import accuracy, dropout_stream, problems
from support.backends import CPU, GPU

import jax_gqa

pytestmark = pytest.mark.filterwarnings("error::jax_gqa.FallbackWarning")

TOKENS, FEATURES, HEADS = 9, 32, 4

libraries = pytest.mark.parametrize("library", [nnx, linen], ids=["nnx", "linen"])


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def nnx_layer(attention_fn, **settings):
    def initial(_, shape, dtype):
        return jnp.asarray(draw(*shape) / FEATURES**0.5, dtype)

    settings = {"num_kv_heads": 2, "decode": False, "kernel_init": initial, **settings}
    return nnx.MultiHeadAttention(
        HEADS, FEATURES, attention_fn=attention_fn, rngs=nnx.Rngs(0), **settings
    )


@functools.cache
def linen_weights():
    layer = linen.MultiHeadDotProductAttention(HEADS)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), draw(1, 1, FEATURES))
    return jax.tree.map(lambda x: draw(*x.shape) / FEATURES**0.5, shapes)


def layer_of(library, attention_fn, **settings):
    """(weights, a function of the weights and the module's own arguments)"""
    if library is linen:
        layer = linen.MultiHeadDotProductAttention(HEADS, attention_fn=attention_fn, **settings)
        rngs = {"dropout": jax.random.key(1)}
        return linen_weights(), functools.partial(layer.apply, rngs=rngs)
    graph, weights, rest = nnx.split(nnx_layer(attention_fn, **settings), nnx.Param, ...)
    return weights, lambda weights, *x, **given: nnx.merge(graph, weights, rest, copy=True)(
        *x, **given
    )


def output_and_grads(library, attention_fn, inputs, settings=None, **given):
    weights, apply = layer_of(library, attention_fn, **settings or {})

    def step(weights, *inputs):
        output, pullback = jax.vjp(functools.partial(apply, **given), weights, *inputs)
        return output, pullback(draw(*output.shape).astype(output.dtype))

    return CPU.jit(step)(weights, *inputs)


def assert_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), actual, expected)


@libraries
@problems.cases(
    float_mask_and_two_batch_axes=dict(batch=(2, 3), keys=13, masked=True),
    no_mask_and_no_batch_axis=dict(batch=(), keys=5, masked=False),
)
def test_same_outputs_and_gradients(library, case):
    inputs = draw(*case["batch"], TOKENS, FEATURES), draw(*case["batch"], case["keys"], FEATURES)
    mask = (draw(*case["batch"], 1, TOKENS, case["keys"]) > 0).astype(np.float32)
    mask[..., 2] = 1
    run = functools.partial(
        output_and_grads,
        inputs=inputs,
        settings={"dropout_rate": 0.5, "deterministic": True},
        mask=mask if case["masked"] else None,
    )
    assert_close(run(library, jax_gqa.flax_attention), run(library, library.dot_product_attention))


def test_nnx_is_causal():
    run = functools.partial(output_and_grads, inputs=[draw(2, TOKENS, FEATURES)], is_causal=True)
    assert_close(run(nnx, jax_gqa.flax_attention), run(nnx, nnx.dot_product_attention))


SLOPES = np.float32([1, 0.5, 0.25, 0.125])
AGE = np.arange(TOKENS)[:, None] - np.arange(TOKENS)  # of each key, for each query
ALIBI = -(SLOPES[:, None, None] * AGE).astype(np.float32)[None]


@libraries
@pytest.mark.parametrize(
    ("attend", "visible", "bias"),
    [
        (lambda: jax_gqa.flax_attention, AGE >= 0, None),
        (
            lambda: functools.partial(jax_gqa.flax_attention, local_window_size=(3, 0)),
            (AGE >= 0) & (AGE <= 3),
            None,
        ),
        (lambda: jax_gqa.flax_attention_with(is_causal=True, alibi_slopes=SLOPES), AGE >= 0, ALIBI),
    ],
    ids=["plain", "window", "causal_alibi"],
)
def test_decoding_equals_one_pass(library, attend, visible, bias):
    x = draw(2, TOKENS, FEATURES)
    weights, apply = layer_of(library, functools.partial(library.dot_product_attention, bias=bias))
    expected = CPU.jit(apply)(weights, x, mask=visible[None, None])
    if library is nnx:
        layer = nnx_layer(attend(), decode=True)
        layer.init_cache(x.shape)
        graph, state = nnx.split(layer)

        def step(state, token):
            layer = nnx.merge(graph, state)
            output = layer(token)
            return nnx.state(layer), output
    else:
        _, apply = layer_of(linen, attend(), decode=True)
        apply = functools.partial(apply, mutable="cache")
        state = CPU.jit(apply)(weights, x)[1]

        def step(state, token):
            return apply(weights | state, token)[::-1]

    _, outputs = CPU.jit(functools.partial(jax.lax.scan, step))(state, x.swapaxes(0, 1)[:, :, None])
    assert_close(outputs[:, :, 0].swapaxes(0, 1), expected)


@pytest.mark.parametrize(
    ("mask", "positions"),
    [
        (None, [5, 5]),
        (np.ones((2, 1, 1, 1)), [5, 5]),
        (np.float32([1, 1, 1, 0, 0, 0]), [2, 2]),
        (np.int32([[0, 1, 0, 1, 0, 0], [1, 1, 0, 0, 0, 0]])[:, None, None], [3, 1]),
    ],
    ids=["none", "all", "shared", "each_sequence"],
)
def test_a_lone_query_stands_at_the_last_key_shown(mask, positions):
    value = draw(2, 6, 1, 8)
    attend = functools.partial(
        jax_gqa.flax_attention, draw(2, 1, 1, 8), value, value, mask=mask, local_window_size=0
    )
    assert_close(attend()[:, 0], value[[0, 1], positions])
    assert_close(attend(query_offset=1)[:, 0], value[:, 1])


@pytest.mark.parametrize(
    ("mask", "positions"), [(None, [2, 5]), ([1, 1, 0, 1, 1, 0], [1, 4])], ids=["alone", "and_mask"]
)
def test_a_lone_query_does_not_stand_among_padding(mask, positions):
    value = draw(2, 6, 1, 8)

    def attend(lengths):
        options = {"mask": mask, "local_window_size": 0, "key_value_seq_lengths": lengths}
        return jax_gqa.flax_attention(value[:, :1], value, value, **options)

    for run in (attend, jax.jit(attend)):
        assert_close(run(np.int32([3, 9]))[:, 0], value[[0, 1], positions])


@libraries
def test_bound_options_win_over_the_modules(library):
    run = functools.partial(output_and_grads, library, inputs=[draw(2, TOKENS, FEATURES)])
    bound = jax_gqa.flax_attention_with(is_causal=True, deterministic=True)
    padding = np.arange(TOKENS)[None, None, None] != 4
    assert_close(
        run(bound, settings={"dropout_rate": 0.5, "deterministic": False}, mask=padding),
        run(library.dot_product_attention, mask=padding & (AGE >= 0)),
    )


def test_a_bound_seed_wins_over_the_modules_key():
    x, dropout = draw(1, 4, 1, 8), {"dropout_rate": 0.5, "dropout_seed": 3}
    bound = pickle.loads(pickle.dumps(jax_gqa.flax_attention_with(**dropout)))
    output = bound(x, x, x, dropout_rate=0.1, dropout_rng=jax.random.key(0))
    assert_close(output, jax_gqa.attention(x, x, x, **dropout))


@libraries
def test_a_bound_rate_that_the_module_would_turn_off_raises(library):
    weights, apply = layer_of(library, jax_gqa.flax_attention_with(dropout_rate=0.1))
    with pytest.raises(ValueError, match="Set dropout_rate on the module"):
        jax.eval_shape(apply, weights, draw(2, 3, FEATURES))


def test_a_bound_rate_may_be_traced():
    x, key = draw(1, 8, 2, 8), jax.random.key(0)

    def attend(bound, **passed):
        return jax_gqa.flax_attention_with(dropout_rate=bound)(x, x, x, dropout_rng=key, **passed)

    expected = jax_gqa.flax_attention(x, x, x, dropout_rate=0.5, dropout_rng=key)
    assert_close(CPU.jit(attend)(0.5, dropout_rate=0.1), expected)
    assert_close(CPU.jit(functools.partial(attend, jnp.float32(0.5)))(), expected)
    evaluate = functools.partial(attend, deterministic=True)
    assert jax.eval_shape(evaluate, 0.5, dropout_rate=0.1).shape == x.shape
    with pytest.raises(ValueError, match="Set dropout_rate on the module"):
        jax.eval_shape(functools.partial(evaluate, dropout_rate=0.0), 0.5)


def test_an_unknown_option_raises_as_it_is_bound():
    with pytest.raises(TypeError, match=r"options must be .* got \['causal'\]"):
        jax_gqa.flax_attention_with(causal=True)


def test_promote_dtype_casts_the_inputs():
    def halved(arrays, *, dtype):
        return [x.astype(dtype) / 2 for x in arrays]

    x = draw(1, 4, 1, 8).astype(np.float16)
    output = jax_gqa.flax_attention(x, x, x, promote_dtype=halved, dtype=np.float32)
    assert_close(output, nnx.dot_product_attention(x, x, x, promote_dtype=halved, dtype=np.float32))


def under_our_mask(query, key, value, *, dropout_rng, dropout_rate, broadcast_dropout, **_):
    key, value = (jnp.repeat(x, HEADS // x.shape[2], axis=2) for x in (key, value))
    weights = linen.dot_product_attention_weights(query, key)
    kept = jax_gqa.dropout_mask(
        weights.shape, dropout_rate, dropout_rng=dropout_rng, broadcast_dropout=broadcast_dropout
    )
    _, rescale = dropout_stream.threshold_and_rescale(dropout_rate)
    return jnp.einsum("bnts,bsnd->btnd", weights * kept * rescale, value)


@pytest.mark.parametrize(("library", "broadcast"), [(nnx, True), (linen, False)])
def test_dropout_is_that_of_dropout_mask(library, broadcast):
    settings = {"dropout_rate": 0.3, "deterministic": False, "broadcast_dropout": broadcast}
    run = functools.partial(output_and_grads, inputs=[draw(2, TOKENS, FEATURES)], settings=settings)
    assert_close(run(library, jax_gqa.flax_attention), run(library, under_our_mask))


class ThroughTheAdapter(backends.Backend):
    def attention(self, mask, **arguments):
        return jax_gqa.flax_attention(
            **arguments, mask=mask.astype(np.float32), implementation="native"
        )


@backends.only(backends.ALL_CPU[0], GPU)
def test_meets_the_accuracy_bound_with_options_passed_on(backend):
    options = {"local_window_size": 40, "broadcast_dropout": True, **problems.DROPOUT}
    mask = draw(2, 1, 130, 130) > -1
    problem = problems.make(ThroughTheAdapter(**vars(backend)), **options)
    accuracy.check(problem.replace(options={**problem.options, "mask": mask}))


def test_dtype_and_precision_reach_the_call():
    half, single = np.ones((1, 4, 1, 8), np.float16), np.ones((1, 4, 1, 8), np.float32)

    def traced(**options):
        attend = functools.partial(jax_gqa.flax_attention, implementation="xla", **options)
        return jax.make_jaxpr(attend)(half, single, single)

    assert traced().out_avals[0].dtype == np.float32
    assert traced(dtype=jnp.bfloat16).out_avals[0].dtype == jnp.bfloat16
    assert "HIGHEST" not in str(traced())
    for precision in ("float32", jax.lax.Precision.HIGHEST, ("default", "highest")):
        assert "HIGHEST" in str(traced(precision=precision))


@libraries
def test_sows_what_flax_sows_and_keeps_the_output(library):
    x, mask = draw(2, TOKENS, FEATURES), (AGE >= 0)[None, None]
    settings = {"dropout_rate": 0.5, "deterministic": False}

    def run(attention_fn, sow_weights):
        given = {"mask": mask, "sow_weights": sow_weights}
        if library is linen:
            weights, apply = layer_of(linen, attention_fn, **settings)
            return apply(weights, x, mutable="intermediates", **given)
        return nnx.capture(nnx_layer(attention_fn, **settings), nnx.Intermediate)(x, **given)

    @CPU.jit
    def all_ways():
        ours = jax_gqa.flax_attention
        return run(ours, True), run(ours, False)[0], run(library.dot_product_attention, True)[1]

    (output, sown), without_sowing, by_flax = all_ways()
    assert [x.shape for x in jax.tree.leaves(sown)] == [(2, HEADS, TOKENS, TOKENS)]
    assert_close(sown, by_flax)
    np.testing.assert_array_equal(output, without_sowing)


def sown_weights(*arrays, **options):
    sown = []
    module = types.SimpleNamespace(sow=lambda _, __, weights: sown.append(weights))
    jax_gqa.flax_attention(*arrays, module=module, **options)
    return sown[0]


def test_sown_weights_and_their_gradients_honour_every_option():
    """Attention on an identity of values gives the weights. Padding holds NaN."""
    query, key = draw(2, TOKENS, HEADS, 8), draw(2, 12, 2, 8)
    query[1, 7:] = key[0, 11:] = key[1, 0] = np.nan
    identity = np.broadcast_to(np.eye(12, dtype=np.float32)[:, None], (2, 12, 2, 12))
    fixed = {
        "mask": draw(2, 1, TOKENS, 12) > -1.5,
        "is_causal": True,
        "query_offset": np.int32([3, 2]),
        "local_window_size": (5, 0),
        "query_seq_lengths": np.int32([9, 7]),
        "key_value_seq_lengths": np.int32([11, 12]),
        "query_segment_ids": np.int32([[0] * 9, [0] * 4 + [1] * 5]),
        "key_value_segment_ids": np.int32([[0] * 12, [-1] + [0] * 5 + [1] * 6]),
        "softcap": 2.0,
        "score_mod": lambda score, b, h, i, j: score * (1 + 0.1 * (b + h)) + 0.02 * i * j,
        "mask_mod": lambda b, h, i, j: (i + j + h) % 5 != 0,
    }
    learned = {"query": query, "key": key, "bias": draw(HEADS, TOKENS, 12), "scale": 0.7}
    learned |= {"sinks": draw(HEADS), "alibi_slopes": SLOPES}

    def by_the_kernel(**given):
        return jax_gqa.attention(**given).swapaxes(1, 2)

    def with_gradients(weigh, learned):
        weights, pullback = jax.vjp(lambda x: weigh(value=identity, **x, **fixed), learned)
        return weights, pullback(draw(*weights.shape))

    actual, expected = (
        CPU.jit(with_gradients, static_argnums=0)(x, learned) for x in (sown_weights, by_the_kernel)
    )
    assert all(np.isfinite(x).all() and x.any() for x in jax.tree.leaves(jax.device_get(actual)))
    assert_close(actual, expected)


def test_sown_weights_keep_the_querys_explicit_sharding():
    query, key, table = draw(2, 8, HEADS, 8), draw(2, 8, 2, 8), jnp.asarray(draw(8))
    options = {"is_causal": True, "score_mod": lambda score, b, h, i, j: score * table[i]}
    sow = CPU.jit(lambda query: sown_weights(query, key, key, **options))
    mesh = jax.make_mesh((2, 4), ("heads", "sequence"), devices=jax.devices("cpu"))
    weights = sow(jax.device_put(query, jax.NamedSharding(mesh, jax.P(None, "sequence", "heads"))))
    assert weights.sharding.spec == jax.P(None, "heads", "sequence", None)
    assert_close(weights, sow(query))


@pytest.mark.parametrize(("forced", "dtype"), [(False, jnp.bfloat16), (True, jnp.float32)])
def test_sown_weights_have_flaxs_type(forced, dtype):
    sow = functools.partial(sown_weights, dtype=jnp.bfloat16, force_fp32_for_softmax=forced)
    weights = jax.eval_shape(sow, draw(3, 2, 8), draw(5, 1, 8), draw(5, 1, 8))
    assert (weights.shape, weights.dtype) == ((2, 3, 5), dtype)


def test_linens_own_products_raise():
    weights, apply = layer_of(
        linen, jax_gqa.flax_attention, attn_weights_value_einsum_cls=lambda: jnp.einsum
    )
    with pytest.raises(ValueError, match="attn_weights_value_einsum must be None"):
        jax.eval_shape(apply, weights, draw(2, 3, FEATURES))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input_positions": np.arange(4)}, ValueError, "input_positions must be None"),
        ({"return_residual": True}, ValueError, "return_residual must be False"),
        ({"return_max_logit": True}, ValueError, "return_max_logit must be False"),
        ({"precision": "best"}, ValueError, "precision must be None, a jax.lax.Precision"),
        ({"mask": "causal"}, TypeError, "mask must be an array"),
        ({"dropout_rate": 0.1}, ValueError, "exactly one of dropout_rng"),
    ],
)
def test_refuses(options, error, message):
    with pytest.raises(error, match=message):
        jax_gqa.flax_attention(*[draw(1, 4, 1, 8)] * 3, **options)


def test_the_package_imports_no_framework():
    frameworks = {"equinox", "flax", "keras", "optax"}
    code = f"import sys, jax_gqa; sys.exit(bool({frameworks} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
