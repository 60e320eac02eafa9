"""Traced windows, wrapped arrays and other forms of arguments, and JAX's strict modes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.compiled_hlo import compilations

import jax_gqa
from jax_gqa._attention import mask, spec

draw = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
Q, K, V = draw((1, 8, 2, 8)), draw((1, 8, 1, 8)), draw((1, 8, 1, 8))
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5)


def ring(*arrays, **options):
    """A ring of two shards, on one device."""
    parts = (x.reshape(1, 2, -1, *x.shape[2:]) for x in arrays)
    attend = functools.partial(jax_gqa.ring_attention, axis_name="tokens", **options)
    return jax.vmap(attend, 1, 1, axis_name="tokens")(*parts).reshape(arrays[0].shape)


def cached(query, key, value, **options):
    cache = jax_gqa.KVCache.create(1, 16, 1, 8, query.dtype)
    return jax_gqa.cached_attention(query, key, value, cache, **options)[0]


every = pytest.mark.parametrize("attend", [jax_gqa.attention, ring, cached])
both = pytest.mark.parametrize("attend", [jax_gqa.attention, ring], ids=["attention", "ring"])


@both
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_scan_over_windows(attend, is_causal):
    def layer(window):
        return attend(Q, K, V, local_window_size=window, is_causal=is_causal, query_offset=1)

    windows = np.int32([[2, 0], [2**31 - 1, 2**31 - 1], [3, 1], [0, 0]])
    distance = np.arange(8) - np.arange(8)[:, None] - 1
    for (left, right), output in zip(windows.tolist(), jax.lax.map(layer, windows), strict=True):
        mask = (-left <= distance) & (distance <= (min(right, 0) if is_causal else right))
        assert_close(output, jax_gqa.attention(Q, K, V, mask=mask))


@pytest.mark.parametrize("form", [lambda w: w, lambda w: (w, 0), lambda w: (None, w)])
def test_a_window_may_be_traced_or_an_array(form):
    def attend(side):
        return jax_gqa.attention(Q, K, V, local_window_size=form(side))

    np.testing.assert_array_equal(jax.jit(attend)(2), attend(2))
    np.testing.assert_array_equal(attend(jnp.uint8(2)), attend(2))


@pytest.mark.parametrize("types", [("int32", "int32"), ("int64", "uint64"), ("uint32", "int8")])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_traced_window_meets_the_offset_exactly(types, sign):
    def edges(dtype):
        near = itertools.product((1, -1), (0, 7, 24, 29, 31, 32, 48, 63, 64), (-2, -1, 0, 1))
        values = (side * 2**bits + step for side, bits, step in near)
        return np.array(
            [x for x in values if np.iinfo(dtype).min <= x <= np.iinfo(dtype).max], dtype
        )

    offsets, sides = np.meshgrid(*map(edges, types))
    limits = -spec.MAX_LENGTH, spec.MAX_LENGTH
    with jax.enable_x64():
        found = jax.jit(lambda a, b: mask.Bound(a, sign, b, *limits).clipped())(offsets, sides)
    exact = offsets.astype(object) + sign * sides.astype(object)
    assert found.tolist() == exact.clip(*limits).tolist()


@both
def test_parameters_stand_for_arrays(attend):
    options = {
        "scale": jnp.full((1, 1), 0.3),
        "sinks": draw(2),
        "alibi_slopes": draw(2),
        "query_offset": jnp.int32(1),
        "key_value_seq_lengths": np.int32([7]),
        "local_window_size": jnp.int32(3),
    }
    if attend is not ring:
        options |= {"bias": draw((8, 8)), "mask": draw((8, 8)) > -1}
    wrap = nnx.Param if attend is not ring else np.asarray
    wrapped = [wrap(x) for x in (Q, K, V)], {name: nnx.Param(x) for name, x in options.items()}
    expected = attend(Q, K, V, **options | {"scale": 0.3})
    assert_close(attend(*wrapped[0], **wrapped[1]), expected)
    assert_close(jax.jit(lambda a, b: attend(*a, **b))(*wrapped), expected)


def test_an_integer_bias_and_a_scale_with_axes_work_as_in_jax_nn():
    bias = np.arange(64).reshape(8, 8) % 3

    def loss(scale, attend):
        return attend(Q, K, V, bias, scale=scale).sum()

    step = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    ours, theirs = (
        step(np.float32([[0.3]]), f) for f in (jax_gqa.attention, jax.nn.dot_product_attention)
    )
    assert ours[1].shape == (1, 1)
    jax.tree.map(functools.partial(assert_close, rtol=1e-4), ours, theirs)


@pytest.mark.parametrize("implementation", ["native", "xla"])
@pytest.mark.parametrize(
    ("attend", "dtype", "options"),
    [
        (ring, jnp.bfloat16, {"layout": "zigzag", "query_segment_ids": np.zeros((1, 64), int)}),
        (jax_gqa.attention, np.float32, {"bias": np.zeros((128, 128), jnp.bfloat16)}),
        (jax_gqa.flax_attention, jnp.bfloat16, {"mask": jax.ShapeDtypeStruct((128, 128), bool)}),
    ],
    ids=["ring", "attention", "flax"],
)
def test_needs_no_implicit_promotion(attend, dtype, options, implementation):
    def loss(floats, window, options):
        x, heads, scale = floats
        terms = {"sinks": heads, "alibi_slopes": heads, "scale": scale, "softcap": 5.0}
        dropout = {"dropout_rate": 0.1, "dropout_seed": 1, "implementation": implementation}
        return attend(x, x, x, local_window_size=window, **terms, **dropout, **options).sum()

    floats = np.ones((1, 128, 2, 8), dtype), np.ones(2, dtype), np.ones((), dtype)
    static = {name: x for name, x in options.items() if isinstance(x, str)}
    traced = {name: x for name, x in options.items() if name not in static}
    step = jax.jit(jax.grad(lambda a, b, c: loss(a, b, c | static)))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        grads = step.lower(floats, np.int16(3), traced).out_info
    assert [grad.dtype for grad in grads] == [dtype] * 3


@pytest.mark.parametrize("shape", ["1, n, 2, 8", "1, 8, n, 8", "1, 8, 2, n"])
def test_only_batch_axes_may_be_symbolic_in_an_export(shape):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    with pytest.raises(ValueError, match=r"^query .* only batch axes may be symbolic"):
        jax.export.export(jax.jit(jax_gqa.attention))(x, x, x)


def test_shapes_are_inferred_for_symbolic_lengths_but_no_gradient_is_compiled():
    b, t, s = jax.export.symbolic_shape("b, t, s")
    shapes = (b, t, 4, 8), (b, s, 2, 8), (b, s, 2, 6)
    tokens = [jax.ShapeDtypeStruct(shape, np.float16) for shape in shapes]

    def attend(gain, *tokens):
        options = {"is_causal": True, "return_residual": True, "return_max_logit": True}
        return jax_gqa.attention(*tokens, score_mod=lambda x, *_: x * gain, **options)

    found = [(x.shape, x.dtype) for x in jax.eval_shape(attend, 1.0, *tokens)]
    assert found == [((b, t, 4, 6), np.float16), *[((b, t, 4), np.float32)] * 2]
    gradient = jax.jit(jax.grad(lambda *x: attend(*x)[1].sum()))
    assert gradient.eval_shape(1.0, *tokens).shape == ()
    with pytest.raises(ValueError, match="must have fixed lengths to be compiled"):
        jax.export.export(gradient)(1.0, *tokens)
    with pytest.raises(TypeError, match="compute_dtype"):
        jax.eval_shape(lambda *x: jax_gqa.attention(*x, compute_dtype=np.int8), *tokens)


@pytest.mark.parametrize("attend", [jax_gqa.attention, jax_gqa.flax_attention, ring, cached])
def test_a_negative_side_raises_or_if_traced_gives_nan(attend):
    for window in ((16, -1), (-1, 16), (None, -1), jnp.int32(-1)):
        with pytest.raises(ValueError, match=r"no negative side.* Use None"):
            attend(Q, K, V, local_window_size=window)
    traced = jax.jit(lambda window: attend(Q, K, V, local_window_size=window))
    for window in ([16, -1], [-1, 16], [-(2**31), 0]):
        assert np.isnan(traced(np.int32(window))).all()
    assert_close(traced(np.int32([2, 0])), attend(Q, K, V, local_window_size=(2, 0)))


def test_a_traced_negative_side_reaches_the_lse_and_the_gradient():
    def loss(query, side):
        options = {"local_window_size": (2, side), "is_causal": True, "return_residual": True}
        output, lse = jax_gqa.attention(query, K, V, **options)
        return output.sum(), lse

    assert all(np.isnan(x).all() for x in jax.jit(jax.grad(loss, has_aux=True))(Q, -1))


def test_a_traced_negative_side_leaves_a_cache_as_it_was():
    step = jax.jit(jax_gqa.cached_attention)
    _, cache = step(Q, K, V, jax_gqa.KVCache.create(1, 16, 1, 8, Q.dtype), local_window_size=2)
    assert cache.lengths.tolist() == [8]
    _, after = step(Q, K, V, cache, local_window_size=-1)
    jax.tree.map(np.testing.assert_array_equal, after, cache)


@every
def test_a_static_window_adds_no_check(attend):
    def program(**options):
        return jax.jit(lambda q: attend(q, K, V, **options)).lower(Q).as_text()

    assert program(local_window_size=(None, 9)).count("multiply") == program().count("multiply")


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"local_window_size": (3, None)}, {"alibi_slopes": np.ones(2)}],
    ids=lambda options: next(iter(options)),
)
def test_one_query_among_several_keys_needs_its_offset(options):
    with pytest.raises(ValueError, match=r"query_offset must be given .* query_offset=7 if"):
        jax_gqa.attention(Q[:, :1], K, V, **options)
    ring_of_one = functools.partial(jax_gqa.ring_attention, axis_name="tokens", **options)
    with pytest.raises(ValueError, match="query_offset must be given"):
        jax.vmap(ring_of_one, axis_name="tokens")(Q[:, :1], K, V)
    whole = jax_gqa.attention(Q, K, V, **options)
    for at in (0, 7):
        alone = jax_gqa.attention(Q[:, at, None], K, V, query_offset=at, **options)
        assert_close(alone[:, 0], whole[:, at])


def test_one_query_needs_no_offset_where_none_would_matter():
    assert_close(
        jax_gqa.attention(Q[:, :1], K[:, :1], V[:, :1], is_causal=True)[:, :, :1], V[:, :1]
    )
    alone = jax_gqa.attention(Q[:, :1], K, V, local_window_size=(None, None))
    assert_close(alone, jax_gqa.attention(Q, K, V)[:, :1])


@pytest.mark.parametrize("form", [np.array, jnp.array, lambda x: np.int8([x]), np.bool_])
@pytest.mark.parametrize("value", [True, False])
def test_a_flag_may_be_an_array(form, value):
    def results(flag):
        names = ("is_causal", "return_residual", "reproducible", "broadcast_dropout")
        flags = dict.fromkeys(names, flag)
        return jax_gqa.attention(Q, K, V, **flags, dropout_rate=0.5, dropout_seed=1)

    jax.tree.map(np.testing.assert_array_equal, results(form(value)), results(value))


@every
def test_a_softcap_of_zero_is_no_cap(attend):
    np.testing.assert_array_equal(attend(Q, K, V, softcap=0.0), attend(Q, K, V))


@pytest.mark.parametrize("nonzero", [np.int8(-1), np.int64(2**32), jnp.uint32(256)])
def test_an_integer_mask_shows_where_it_is_nonzero(nonzero):
    visible = np.tri(8, dtype=bool)
    output = jax_gqa.attention(Q, K, V, mask=nonzero * visible)
    np.testing.assert_array_equal(output, jax_gqa.attention(Q, K, V, mask=visible))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_a_float64_bias_of_its_least_value_is_just_a_number(x64, implementation):
    bias = np.zeros((8, 8))
    bias[0], bias[1] = np.finfo(np.float64).min, -np.inf
    with jax.enable_x64(x64):
        output = jax_gqa.attention(Q, K, V, bias, implementation=implementation)
    assert_close(output[0, 0], V[0].mean(axis=0).repeat(2, axis=0))
    assert not output[0, 1].any()


def test_a_bias_that_is_narrowed_keeps_its_gradient():
    with jax.enable_x64():
        grad = jax.grad(lambda bias: jax_gqa.attention(Q, K, V, bias).sum())
        wide, narrow = (grad(jnp.full((8, 8), np.finfo(x).min)) for x in (np.float64, np.float32))
    assert abs(narrow).max() > 0.1
    assert_close(np.asarray(wide), narrow)


@every
@pytest.mark.parametrize("x64", [False, True])
def test_float64_sinks_and_slopes_stay_finite(attend, x64):
    with jax.enable_x64(x64):
        sunk = np.asarray(attend(Q, K, V, sinks=np.full(2, 1e300)))
        steep = np.asarray(attend(Q, K, V, alibi_slopes=np.full(2, 1e300)))
    assert_close(sunk, 0)
    assert_close(steep, V.repeat(2, axis=2))


@both
@pytest.mark.parametrize("x64", [False, True])
def test_wide_integers_do_not_wrap_around(attend, x64):
    wide = {"key_value_seq_lengths": np.int64([2**32 + 1]), "query_offset": np.int64([2**32])}
    with jax.enable_x64(x64):
        output = np.asarray(attend(Q, K, V, is_causal=True, **wide))
    assert_close(output, attend(Q, K, V))


def test_wide_segment_ids_do_not_wrap_around():
    wide, narrow = np.int64([[1, 2**32 + 1, 2**31, -(2**32)]]), np.int32([[0, 1, 2, -1]])
    assert_close(*(ring(Q, K, V, query_segment_ids=ids) for ids in (wide, narrow)))
    with pytest.raises(ValueError, match="query_segment_ids must fit in int32"):
        ids = {"query_segment_ids": wide, "key_value_segment_ids": jnp.asarray(narrow)}
        jax_gqa.attention(Q[:, :4], K[:, :4], V[:, :4], **ids)


@every
@pytest.mark.parametrize("make", [jnp.array, np.array])
def test_new_arrays_compile_nothing_outside_jit(attend, make):
    def options(n):
        counts = ("new_lengths",) if attend is cached else ("query_offset", "query_seq_lengths")
        floats = {"scale": 1 / n, "sinks": [n, 1.0], "alibi_slopes": [1 / n, 1.0]}
        given = {**floats, **dict.fromkeys(counts, (n,)), "local_window_size": n}
        return {name: make(value) for name, value in given.items()}

    first, second = options(3), options(5)
    attend(Q, K, V, **first)
    with compilations() as seen:
        output = attend(Q, K, V, **second)
    assert not seen
    assert_close(output, attend(Q, K, V, **second | {"scale": 1 / 5}))


def test_errors_are_named_after_the_package():
    assert jax_gqa.KernelError.__module__ == jax_gqa.FallbackWarning.__module__ == "jax_gqa"
