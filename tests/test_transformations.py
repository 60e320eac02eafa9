"""Attention under JAX's transformations. This is what a new JAX is most likely to break."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support import backends
from support.accuracy import assert_accurate, check
from support.problems import DROPOUT, make

from jax_gqa._runtime import native

every_kind = backends.only(*backends.ONE_OF_EACH)
on_kernels = backends.only(backends.CPU, backends.GPU)
in_float64 = backends.only(backends.CPU_FLOAT64)


def small(backend, **options):
    return make(
        backend, **{"T": 40, "S": 70, "is_causal": True, "query_offset": 30, **DROPOUT, **options}
    )


def kernel_calls(text):
    return [text.count(native.target_name(f"attention_{way}")) for way in ("forward", "backward")]


@on_kernels
@pytest.mark.parametrize("disable_jit", [False, True], ids=["eager", "disable_jit"])
def test_outside_jit(backend, disable_jit):
    problem = small(backend, return_residual=True)
    with jax.disable_jit(disable_jit):
        results = problem.results_and_grads(problem.inputs, problem.cotangents)
    assert_accurate(problem, jax.device_get(results))


def assert_each_accurate(problems, stacked):
    for index, problem in enumerate(problems):
        assert_accurate(problem, {name: np.asarray(x)[index] for name, x in stacked.items()})


def scan(step):
    return lambda xs: jax.lax.scan(lambda _, x: (None, step(x)), None, xs)[1]


@every_kind
@pytest.mark.parametrize("loop", [jax.vmap, scan], ids=["vmap", "scan"])
@pytest.mark.parametrize("mapped", ["query", "key", "dropout_seed", "key_value_seq_lengths"])
def test_mapping_one_argument_equals_a_python_loop(backend, loop, mapped):
    problem = small(backend)
    if mapped in problem.inputs:
        values = np.stack([np.roll(problem.inputs[mapped], shift, axis=1) for shift in range(3)])
    else:
        values = np.int32([70, 33, 2])

    def given(value):
        field = "inputs" if mapped in problem.inputs else "options"
        return problem.replace(**{field: {**getattr(problem, field), mapped: value}})

    def step(value):
        changed = given(value)
        return changed.results_and_grads(changed.inputs, changed.cotangents)

    stacked = backend.jit(loop(step))(values)
    assert_each_accurate([given(x if x.ndim else int(x)) for x in values], stacked)


@on_kernels
def test_gradient_of_nested_vmaps_over_inner_axes(backend):
    """Mapping over the batch and then the KV heads leaves calls with one KV head and no batch."""
    problem = make(backend, T=40, N=2, K=2, is_causal=True)

    def transform(attend):
        def one_head(inputs):
            return attend({name: x[:, None] for name, x in inputs.items()})["output"][:, 0]

        return lambda inputs: {"output": jax.vmap(jax.vmap(one_head, 1, 1))(inputs)}

    check(problem.replace(transform=transform))


@on_kernels
def test_mapping_the_cotangent_alone_as_jacrev_does(backend):
    problem = small(backend)
    cotangents = [problem.cotangents["output"], problem.cotangents["output"][::-1]]
    step = jax.vmap(lambda x: problem.results_and_grads(problem.inputs, {"output": x}))
    stacked = jax.jit(step)(np.stack(cotangents))
    assert_each_accurate([problem.replace(cotangents={"output": x}) for x in cotangents], stacked)


@every_kind
def test_gradient_through_scan(backend):
    problem = make(backend, B=3, T=40, is_causal=True)
    check(problem.replace(transform=scan))


@pytest.mark.parametrize(
    ("saved", "forward_calls"),
    [((), 2), (("jax_gqa_output", "jax_gqa_lse"), 1)],
    ids=["none", "named"],
)
def test_checkpoint_policy_can_save_the_second_forward_call(saved, forward_calls):
    policy = jax.checkpoint_policies.save_only_these_names(*saved)
    problem = small(backends.CPU).replace(transform=lambda f: jax.checkpoint(f, policy=policy))
    lowered = jax.jit(problem.results_and_grads).lower(problem.inputs, problem.cotangents)
    assert kernel_calls(lowered.as_text()) == [forward_calls, 1]
    check(problem)


def tiny_function(backend, **overrides):
    """Has a row that sees no key, and padding."""
    problem = make(
        backend, B=1, T=6, S=7, N=2, K=1, D=4, is_causal=True, query_offset=-1, **DROPOUT
    )

    def function(inputs):
        results = problem.backend.attention(
            **inputs, **problem.options, key_value_seq_lengths=4, return_residual=True, **overrides
        )
        return results[0], results[1][:, 1:]

    return function, problem.inputs


FLOAT64_TOLERANCES = {"eps": 1e-5, "atol": 1e-7, "rtol": 1e-7}


@in_float64
def test_forward_mode_in_plain_jax(backend):
    function, inputs = tiny_function(backend, implementation="xla")
    check_grads(jax.jit(function), (inputs,), order=1, modes=["fwd"], **FLOAT64_TOLERANCES)


@in_float64
def test_forward_mode_on_a_kernel_is_refused(backend):
    function, inputs = tiny_function(backend)
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(function, (inputs,), (inputs,))


@in_float64
@pytest.mark.parametrize("mode", ["fwd", "rev"])
def test_derivative_of_the_kernels_gradient(backend, mode):
    function, inputs = tiny_function(backend)
    gradient = jax.grad(lambda x: sum(jnp.sin(result).sum() for result in function(x)))
    check_grads(jax.jit(gradient), (inputs,), order=1, modes=[mode], **FLOAT64_TOLERANCES)


def export(function, *arguments):
    targets = (native.target_name(f"attention_{way}") for way in ("forward", "backward"))
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
    return jax.export.export(jax.jit(function), disabled_checks=allowed)(*arguments)


@on_kernels
def test_export(backend):
    problem = small(backend)
    exported = export(problem.results_and_grads, problem.inputs, problem.cotangents)
    assert kernel_calls(exported.mlir_module()) == [1, 1]
    assert_accurate(problem, jax.device_get(exported.call(problem.inputs, problem.cotangents)))


def test_export_with_a_symbolic_batch():
    problem = small(backends.CPU, B=3)
    arguments = (problem.inputs, problem.cotangents)
    exported = export(
        problem.results_and_grads, *jax.export.symbolic_args_specs(arguments, "b, ...")
    )
    assert_accurate(problem, jax.device_get(exported.call(*arguments)))
