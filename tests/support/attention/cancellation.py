"""Inputs whose gradients cancel, and the errors that result."""

import jax
import numpy as np

from support.attention import reference
from support.attention.problems import make


def set_sink_token(problem, score, key=0):
    """Every query scores that key at `score`, and the others as standard normal."""
    query, keys = problem.inputs["query"], problem.inputs["key"]
    query[..., 0], keys[..., 0], keys[:, key] = 8, 0, 0
    keys[:, key, :, 0] = score * query.shape[-1] ** 0.5 / 8
    return problem


def relative_errors(problem, results):
    exact, _ = reference.attention(problem.inputs, problem.cotangents, problem.options)
    return {
        name: np.linalg.norm(x.astype(np.float64) - exact[name]) / np.linalg.norm(exact[name])
        for name, x in results.items()
    }


def assert_a_small_tangent_keeps_its_digits(backend):
    """A tangent is linear, so one that is 256 times smaller must give that much less."""
    query, key, value = make(backend, B=1, T=16, S=2048, N=1, K=1).inputs.values()

    @backend.jit
    def push(tangent):
        def attend(query):
            return backend.attention(query, key, value, forward_mode=True)

        return jax.jvp(attend, (query,), (tangent,))[1].astype(np.float32)

    tangent = np.roll(query, 1, -1) / 256
    small, large = push(tangent), push(256 * tangent)
    assert np.linalg.norm(256 * small - large) < 2 * backend.epsilon * np.linalg.norm(large)


def large_scores_in_forward_mode(backend, **options):
    """Scores near 480, whose tangents are as large. The products are exact in float32."""
    sizes = {"B": 1, "T": 40, "S": 150, "N": 1, "K": 1}
    options |= {"scale": 0.118, "forward_mode": True, "return_residual": True}
    problem = make(backend, **sizes, **options)
    for tokens in problem.inputs["query"], problem.inputs["key"]:
        tokens[...] = np.round(4 * tokens.astype(np.float32)) / 4
        tokens[..., :16] = 16
    return problem
