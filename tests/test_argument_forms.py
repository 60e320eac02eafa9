"""Traced windows, wrapped arrays and other forms of arguments, and JAX's strict modes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_gqa
from jax_gqa._attention import arguments

draw = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
Q, K, V = draw((1, 8, 2, 8)), draw((1, 8, 1, 8)), draw((1, 8, 1, 8))
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5)


def ring(*arrays, **options):
    """A ring of two shards, on one device."""
    parts = (x.reshape(1, 2, -1, *x.shape[2:]) for x in arrays)
    attend = functools.partial(jax_gqa.ring_attention, axis_name="tokens", **options)
    return jax.vmap(attend, 1, 1, axis_name="tokens")(*parts).reshape(arrays[0].shape)


both = pytest.mark.parametrize("attend", [jax_gqa.attention, ring], ids=["attention", "ring"])


@both
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_scan_over_windows(attend, is_causal):
    def layer(window):
        return attend(Q, K, V, local_window_size=window, is_causal=is_causal, query_offset=1)

    windows = np.int32([[2, 0], [2**31 - 1, 2**31 - 1], [3, -1], [-(2**31), 0], [-1, -1]])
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
    limits = -arguments.MAX_LENGTH, arguments.MAX_LENGTH
    with jax.enable_x64():
        found = jax.jit(lambda a, b: arguments.add_and_clip(a, sign, b, *limits))(offsets, sides)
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
def test_only_batch_axes_may_be_symbolic(shape):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    with pytest.raises(ValueError, match=r"^query must .* only batch axes may be symbolic"):
        jax.export.export(jax.jit(jax_gqa.attention))(x, x, x)


def test_a_bound_window_makes_an_nnx_layer_causal():
    def layer(**options):
        attend = functools.partial(jax_gqa.flax_attention, **options)
        return nnx.MultiHeadAttention(1, 8, decode=False, attention_fn=attend, rngs=nnx.Rngs(0))

    x = K[:, :, 0]
    assert_close(layer(local_window_size=(None, 0))(x), layer()(x, is_causal=True))


def test_public_names():
    assert {name for name in vars(jax_gqa) if not name.startswith("_")} == set(jax_gqa.__all__)
    assert jax_gqa.KernelError.__module__ == jax_gqa.FallbackWarning.__module__ == "jax_gqa"
