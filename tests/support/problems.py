"""One attention call with its cotangents: made in NumPy, and run forward and back in one jit."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
import pytest

from support import reference
from support.backends import Backend

# The seed uses both words, and the offset carries into its high word at the second head.
DROPOUT = {"dropout_rate": 0.3, "dropout_seed": 0x9E3779B97F4A7C15, "dropout_offset": 2**32 - 80}

with_and_without_dropout = pytest.mark.parametrize(
    "dropout", [pytest.param({}, id="no_dropout"), pytest.param(DROPOUT, id="dropout")]
)


def cases(**arguments_by_id):
    """Decorates a test to take each of these sets of `make` arguments as `case`."""
    return pytest.mark.parametrize("case", arguments_by_id.values(), ids=arguments_by_id.keys())


@dataclasses.dataclass(frozen=True)
class Problem:
    backend: Backend
    inputs: dict  # arguments that have a gradient
    cotangents: dict  # of "output", and of "lse" if it is returned
    options: dict  # other arguments; NumPy arrays among them are traced
    transform: Callable = lambda function: function  # of inputs -> results, before differentiating

    replace = dataclasses.replace

    def attend(self, inputs, **overrides):
        """The call's results by name."""
        results = self.backend.attention(**inputs, **{**self.options, **overrides})
        named = results if isinstance(results, tuple) else (results,)
        return dict(zip(self.cotangents, named, strict=True))

    def results_and_grads(self, inputs, cotangents, **overrides):
        function = self.transform(lambda inputs: self.attend(inputs, **overrides))
        results, pullback = jax.vjp(function, inputs)
        (grads,) = pullback(cotangents)
        return results | {f"{name}_grad": grad for name, grad in grads.items()}

    @functools.cached_property
    def _step(self):
        def step(inputs, cotangents, traced, _donated):
            return self.results_and_grads(inputs, cotangents, **traced)

        return self.backend.jit(step, donate_argnames="_donated", keep_unused=True)

    def run(self):
        """Results and gradients by name. A run after changing the arrays compiles nothing."""
        traced = {name: x for name, x in self.options.items() if isinstance(x, np.ndarray)}
        # XLA puts the results in these buffers, so whatever a kernel leaves unwritten is NaN.
        like_results = (*self.cotangents.values(), *self.inputs.values())
        donated = jax.device_put([np.full_like(array, np.nan) for array in like_results])
        return jax.device_get(self._step(self.inputs, self.cotangents, traced, donated))


def _spoil_padding(array, lengths):
    for sequence, tokens in enumerate(array):
        padding = tokens[reference.valid_length(lengths, sequence, len(tokens)) :]
        padding[...] = np.resize(np.array([np.nan, np.inf, -np.inf], array.dtype), padding.shape)


def make(backend, *, B=2, T=130, S=None, N=4, K=2, D=None, Dv=None, **options):
    """A problem with standard normal arrays, and NaN and inf in all their padding.

    S defaults to T, and the head sizes to the back end's. A list among `options` becomes int32.
    """
    S = T if S is None else S
    D = D or backend.head_dim
    Dv = Dv or D
    options = {
        name: np.array(value, np.int32) if isinstance(value, list) else value
        for name, value in options.items()
    }
    generator = np.random.default_rng([B, T, S, N, K, D, Dv])

    def draw(shape, lengths_name, dtype=backend.dtype):
        array = generator.standard_normal(shape).astype(dtype)
        _spoil_padding(array, options.get(lengths_name))
        return array

    inputs = {
        "query": draw((B, T, N, D), "query_seq_lengths"),
        "key": draw((B, S, K, D), "key_value_seq_lengths"),
        "value": draw((B, S, K, Dv), "key_value_seq_lengths"),
    }
    cotangents = {"output": draw((B, T, N, Dv), "query_seq_lengths")}
    if options.get("return_residual"):
        wide = np.float64 if backend.dtype == np.float64 else np.float32
        cotangents["lse"] = draw((B, T, N), "query_seq_lengths", wide)
    return Problem(backend, inputs, cotangents, options)
