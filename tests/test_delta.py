"""The backward pass hands each row's delta on to the gradients of sinks, a bias and slopes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends, kernel_targets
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


def _in_a_scan(loss):
    def step(total, factor, sinks):
        return total + loss(factor * sinks), None

    factors = jnp.arange(2.0)
    return jax.grad(lambda sinks: jax.lax.scan(lambda *x: step(*x, sinks), 0.0, factors)[0])


@backends.only(backends.CPU)
@pytest.mark.parametrize(
    "grad",
    [
        lambda loss: jax.grad(jax.checkpoint(loss)),
        lambda loss: lambda sinks: jax.vmap(jax.grad(loss))(jnp.stack([sinks, 2 * sinks])),
        lambda loss: jax.grad(lambda sinks: (jax.grad(loss)(sinks) ** 2).sum()),
        _in_a_scan,
    ],
    ids=["checkpoint", "vmap", "second_derivative", "scan"],
)
def test_the_backward_kernel_is_dropped_under_transformations(backend, grad):
    problem = make(backend, T=3, S=20, sinks=True)

    def program(implementation):
        def loss(sinks):
            results = problem.attend(
                problem.inputs | {"sinks": sinks}, implementation=implementation
            )
            return (results["output"] ** 2).sum()

        return backend.jit(grad(loss)).lower(problem.inputs["sinks"]).compile()

    native, plain = program("native"), program("xla")
    called = kernel_targets.called(native.as_text())
    assert backend.target("forward") in called and backend.target("backward") not in called
    np.testing.assert_allclose(*(f(problem.inputs["sinks"]) for f in (native, plain)), atol=1e-4)
