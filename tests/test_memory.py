"""Memory grows linearly with length, by the compiler's own account. Nothing here runs."""

import functools

import jax
import numpy as np
from support import backends
from support.problems import DROPOUT

import jax_gqa

every_kind = backends.only(*backends.ONE_OF_EACH)


def training_bytes(attend, backend, *, T, S=None, N=4, K=2):
    """(temporary bytes, all bytes) of a forward and backward pass."""

    def step(query, key, value, output_grad):
        output, pullback = jax.vjp(attend, query, key, value)
        return output, pullback(output_grad)

    query = jax.ShapeDtypeStruct((1, T, N, backend.head_dim), backend.dtype)
    key = jax.ShapeDtypeStruct((1, S or T, K, backend.head_dim), backend.dtype)
    usage = backend.jit(step).lower(query, key, key, query).compile().memory_analysis()
    kept = usage.argument_size_in_bytes + usage.output_size_in_bytes
    return np.array([usage.temp_size_in_bytes, usage.temp_size_in_bytes + kept])


def growth(attend, backend):
    return training_bytes(attend, backend, T=20480) / training_bytes(attend, backend, T=2048)


@every_kind
def test_ten_times_the_length_takes_ten_times_the_memory(backend):
    attend = functools.partial(backend.attention, is_causal=True, **DROPOUT)
    assert growth(attend, backend).max() < 11


@backends.only(backends.PLAIN)
def test_the_measure_shows_stock_attention_to_be_quadratic(backend):
    assert growth(jax.nn.dot_product_attention, backend).min() > 50


@backends.only(backends.CPU, backends.GPU)
def test_keys_and_values_are_not_repeated_for_each_query_head(backend):
    sizes = {"T": 128, "S": 16384, "N": 32, "K": 1}
    repeated_keys = sizes["S"] * sizes["N"] * backend.head_dim * backend.dtype.itemsize
    temporary, _ = training_bytes(backend.attention, backend, **sizes)
    assert temporary < repeated_keys / 2


def test_the_backward_pass_is_handed_no_mask_and_no_scores():
    query = jax.ShapeDtypeStruct((1, 4096, 2, 64), np.float32)
    attend = functools.partial(jax_gqa.attention, implementation="native", **DROPOUT)
    pullback = jax.eval_shape(lambda *arrays: jax.vjp(attend, *arrays)[1], query, query, query)
    saved = sum(leaf.size for leaf in jax.tree.leaves(pullback))
    # q, k, v, the output, two numbers for each row, and small tables.
    assert 4 * query.size <= saved < 4 * query.size + 2 * 4096 * 2 + 100
