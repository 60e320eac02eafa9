"""Under jax.debug_nans and jax.debug_infs, valid input passes and a real NaN or inf raises."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gqa

X = np.random.default_rng(0).standard_normal((2, 6, 2, 8), np.float32)


def ring(query, key, value, **options):
    parts = (x.reshape(2, 2, 3, 2, 8) for x in (query, key, value))
    attend = functools.partial(jax_gqa.ring_attention, axis_name="tokens", **options)
    return jax.vmap(attend, 1, 1, axis_name="tokens")(*parts)


def without_jit(function):
    return jax.disable_jit()(function)


def saved_by_name(function):
    policy = jax.checkpoint_policies.save_only_these_names("jax_gqa_output", "jax_gqa_lse")
    return jax.jit(jax.checkpoint(function, policy=policy))


@pytest.mark.parametrize(
    ("attend", "options", "transform"),
    [
        (jax_gqa.attention, {}, functools.partial),
        (jax_gqa.attention, {"sinks": np.ones(2), "bias": np.ones((6, 6))}, jax.jit),
        (jax_gqa.attention, {"sinks": np.ones(2)}, without_jit),
        (jax_gqa.attention, {}, saved_by_name),
        (jax_gqa.attention, {"implementation": "xla", "sinks": np.ones(2)}, functools.partial),
        (ring, {}, jax.jit),
    ],
    ids=["eager", "jit", "disable_jit", "checkpoint", "plain", "ring"],
)
def test_a_row_that_sees_no_key_is_no_inf(attend, options, transform):
    def loss(x):
        return attend(x, x, x, key_value_seq_lengths=[0, 5], **options).sum()

    grad = jax.grad(transform(loss))
    expected = grad(X)
    with jax.debug_infs(True), jax.debug_nans(True):
        np.testing.assert_array_equal(grad(X), expected)
    assert not expected[0].any() and expected[1].any()


def test_no_keys_are_no_inf():
    with jax.debug_infs(True):
        assert not jax_gqa.attention(X, X[:, :0], X[:, :0]).any()


def test_hidden_scores_of_sown_weights_are_no_inf():
    module = mock.Mock()
    with jax.debug_infs(True):
        jax_gqa.flax_attention(X, X, X, is_causal=True, module=module)
    np.testing.assert_allclose(module.sow.call_args.args[-1].sum(-1), 1, rtol=1e-5)


def cached(x):
    return jax_gqa.cached_attention(x, x, x, jax_gqa.KVCache.create(2, 8, 2, 8, x.dtype))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax_gqa.attention(x, x, x),
        jax.grad(lambda x: jax_gqa.attention(x, x, x, np.ones((6, 6))).sum()),
        jax.jit(lambda x: ring(x, x, x)),
        cached,
        jax_gqa.rms_norm,
        jax_gqa.layer_norm,
        lambda x: jax_gqa.matmul(x, X[0, :4].reshape(8, 8)),
    ],
    ids=["attention", "gradient", "ring", "cached", "rms_norm", "layer_norm", "matmul"],
)
def test_a_nan_raises(function):
    spoilt = jnp.asarray(X).at[0, 0, 0, 0].set(np.nan)
    with jax.debug_nans(True):
        function(jnp.asarray(X))
        with pytest.raises(FloatingPointError, match="nan"):
            function(spoilt)


def test_scores_that_overflow_raise():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="jax_gqa_attention_forward"):
        jax_gqa.attention(X * 1e25, X * 1e25, X)
