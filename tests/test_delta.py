"""The backward pass hands each row's delta on to the gradients of sinks, a bias and slopes."""

import jax
import numpy as np
import pytest
from support import backends
from support.accuracy import check
from support.problems import DROPOUT, make

from jax_gqa._attention import buffers, primitives


def ragged(backend):
    """It has padding, whole tiles of it, and real rows that see no key."""
    lengths = {"query_seq_lengths": [300, 70, 0], "key_value_seq_lengths": [90, 33, 90]}
    visible = {"is_causal": True, "query_offset": [-140, 5, 0], **lengths}
    return make(backend, B=3, T=300, S=90, sinks=True, return_residual=True, **visible, **DROPOUT)


@backends.only(backends.CPU, backends.CPU_BFLOAT16, *backends.EACH_GPU_TILING)
def test_every_row_has_the_delta_of_plain_jax(backend, monkeypatch):
    problem, found, backward = ragged(backend), [], primitives.backward
    problem.cotangents["output"][1, 70:] = problem.cotangents["lse"][1, 70:] = np.nan

    def recorded(arrays, description):
        results = backward(arrays, description)
        found.extend([results["delta"], buffers.delta_of(arrays)])
        return results

    monkeypatch.setattr(primitives, "backward", recorded)
    with jax.disable_jit():
        problem.results_and_grads(problem.inputs, problem.cotangents)
    actual, expected = map(np.asarray, found)
    np.testing.assert_array_equal(actual == 0, expected == 0)
    np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False)


@backends.only(backends.CPU, backends.GPU)
@pytest.mark.parametrize("wanted", ["sinks", "bias", "alibi_slopes"])
def test_a_gradient_is_the_same_without_the_backward_kernel(backend, wanted):
    problem = make(backend, T=70, N=6, bias="1NTS", sinks=True, alibi_slopes=True)

    def grad(inputs):
        return problem.results_and_grads(inputs, problem.cotangents)[f"{wanted}_grad"]

    alone = np.asarray(backend.jit(grad)(problem.inputs), np.float32)
    together = np.asarray(check(problem)[f"{wanted}_grad"], np.float32)
    np.testing.assert_allclose(alone, together, rtol=max(2 * backend.epsilon, 1e-5), atol=1e-3)
