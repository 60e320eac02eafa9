"""Attention under JAX's transformations. This is what a new JAX is most likely to break."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads, check_vjp
from support import backends
from support.attention.accuracy import assert_accurate, check
from support.attention.problems import DROPOUT, SCORE_TERMS, make
from support.backends import on_kernels, one_of_each
from support.gpu import kernel_targets

import jax_gqa
from jax_gqa._core import native

in_float64 = backends.only(backends.CPU_FLOAT64)


def small(backend, **options):
    return make(
        backend, **{"T": 40, "S": 70, "is_causal": True, "query_offset": 30, **DROPOUT, **options}
    )


def kernel_calls(backend, text):
    called = kernel_targets.called(text)
    return [called.count(backend.target(way)) for way in ("forward", "backward")]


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


@one_of_each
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


EVERY_OPTION = {"bias": "1NTS", "mask": "B1TS", "return_residual": True, **SCORE_TERMS}


@on_kernels
@pytest.mark.parametrize(
    "mapped",
    [("bias",), ("mask", "value"), ("sinks", "alibi_slopes", "scale", "query_offset")],
    ids="-".join,
)
def test_vmap_over_some_operands_is_one_call(backend, mapped):
    problem = small(backend, **EVERY_OPTION, query_offset=[30, 5])
    arrays = problem.inputs | problem.options
    first = {name: arrays[name] for name in mapped}
    second = {name: np.flip(x) if x.ndim else x / 2 for name, x in first.items()}

    def given(values):
        inputs = {name: values.get(name, x) for name, x in problem.inputs.items()}
        options = {name: values.get(name, x) for name, x in problem.options.items()}
        return problem.replace(inputs=inputs, options=options)

    step = jax.vmap(lambda x: given(x).results_and_grads(given(x).inputs, problem.cotangents))
    values = jax.tree.map(lambda *x: np.stack(x), first, second)
    lowered = backend.jit(step).lower(values)
    assert kernel_calls(backend, lowered.as_text()) == [1, 1]
    assert "stablehlo.while" not in lowered.as_text()
    assert_each_accurate([given(first), given(second)], lowered.compile()(values))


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


@in_float64
def test_jacrev_equals_forward_mode_in_plain_jax(backend):
    function, inputs = tiny_function(backend)
    plain, _ = tiny_function(backend, implementation="xla")
    results = backend.jit(jax.jacrev(function))(inputs), backend.jit(jax.jacfwd(plain))(inputs)
    for actual, wanted in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-11, atol=1e-11)


def test_eval_shape_lowers_nothing(monkeypatch):
    problem = small(backends.GPU, T=7, **EVERY_OPTION)
    monkeypatch.delattr(native, "extension")
    types = jax.eval_shape(problem.results_and_grads, problem.inputs, problem.cotangents)
    wanted = problem.cotangents | {f"{name}_grad": x for name, x in problem.inputs.items()}
    assert {name: (x.shape, x.dtype) for name, x in types.items()} == {
        name: (x.shape, x.dtype) for name, x in wanted.items()
    }


@one_of_each
def test_x64_mode_widens_nothing(backend):
    lengths = np.array([70, 33], np.int64)
    with jax.enable_x64():
        check(small(backend, **EVERY_OPTION, key_value_seq_lengths=lengths))


@one_of_each
def test_gradient_through_scan(backend):
    problem = make(backend, B=3, T=40, is_causal=True)
    check(problem.replace(transform=scan))


def lowered_gradient(problem, *saved):
    policy = jax.checkpoint_policies.save_only_these_names(*saved)

    def step(inputs, cotangents):
        results, pull_back = jax.vjp(jax.checkpoint(problem.attend, policy=policy), inputs)
        return results | {f"{name}_grad": x for name, x in pull_back(cotangents)[0].items()}

    return jax.jit(step).lower(problem.inputs, problem.cotangents)


@pytest.mark.parametrize(
    ("saved", "options", "forward_calls"),
    [
        ((), {}, 2),
        (("jax_gqa_output", "jax_gqa_lse"), {}, 1),
        (("context",), {"checkpoint_name": "context", "return_max_logit": True}, 1),
        (("context",), {"checkpoint_name": "context", "forward_mode": True}, 1),
    ],
    ids=["none", "default_names", "one_name", "forward_mode"],
)
def test_checkpoint_policy_can_save_the_second_forward_call(saved, options, forward_calls):
    problem = small(backends.CPU_BFLOAT16, **options)
    lowered = lowered_gradient(problem, *saved)
    assert kernel_calls(backends.CPU, lowered.as_text()) == [forward_calls, 1]
    results = jax.device_get(lowered.compile()(problem.inputs, problem.cotangents))
    assert_accurate(problem.replace(options=problem.options | {"forward_mode": False}), results)


def test_a_checkpoint_name_saves_plain_jaxs_second_loop():
    """Only the sinks' share of the backward pass reads the first loop's results."""
    problem = small(backends.PLAIN, T=200, D=8, sinks=True, checkpoint_name="context")
    texts = [lowered_gradient(problem, name).as_text() for name in ("other", "context")]
    assert [text.count("stablehlo.while") for text in texts] == [3, 2]


ALL_TERMS = {"bias": "1NTS", **SCORE_TERMS}


def tiny_function(backend, terms=ALL_TERMS, **overrides):
    """Has a row that sees no key, and padding."""
    sizes = {"B": 1, "T": 6, "S": 7, "N": 2, "K": 1, "D": 4}
    problem = make(backend, **sizes, is_causal=True, query_offset=-1, **DROPOUT, **terms)

    def function(inputs):
        results = problem.backend.attention(
            **inputs, **problem.options, key_value_seq_lengths=4, return_residual=True, **overrides
        )
        return results[0], results[1][:, 1:]

    return function, problem.inputs


FLOAT64_TOLERANCES = {"eps": 1e-5, "atol": 1e-7, "rtol": 1e-7}


@in_float64
def test_forward_mode_must_be_asked_for(backend):
    function, inputs = tiny_function(backend)
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(function, (inputs,), (inputs,))


@in_float64
@pytest.mark.parametrize(
    ("mode", "terms"),
    [("fwd", ALL_TERMS), ("rev", ALL_TERMS), ("fwd", {"bias": "1NT1", "sinks": True})],
    ids=["fwd", "rev", "fwd-bias_by_query"],
)
def test_derivative_of_the_kernels_gradient(backend, mode, terms):
    function, inputs = tiny_function(backend, terms)
    gradient = jax.grad(lambda x: sum(jnp.sin(result).sum() for result in function(x)))
    compiled = backend.jit(gradient)
    if mode == "fwd":
        check_grads(compiled, (inputs,), order=1, modes=["fwd"], **FLOAT64_TOLERANCES)
    else:
        pull_back = backend.jit(lambda y: jax.vjp(gradient, inputs)[1](y))
        check_vjp(compiled, lambda x: (compiled(x), pull_back), (inputs,), **FLOAT64_TOLERANCES)


@backends.only(backends.CPU_BFLOAT16, backends.GPU)
@pytest.mark.parametrize("mode", ["fwd", "rev"])
def test_second_derivative_in_16_bits(backend, mode):
    """The forward pass then has an integer result too, the output's low bits."""
    problem = small(backend, B=1, N=2, K=1)

    def curvature(inputs, **options):
        gradient = jax.grad(lambda x: (problem.attend(x, **options)["output"] ** 2).sum())
        if mode == "fwd":
            return jax.jvp(gradient, (inputs,), (inputs,))[1]
        return jax.vjp(gradient, inputs)[1](inputs)[0]

    wide = jax.tree.map(lambda x: x.astype(np.float32), problem.inputs)
    wanted = backend.jit(functools.partial(curvature, implementation="xla"))(wide)
    for name, actual in backend.jit(curvature)(problem.inputs).items():
        error = np.linalg.norm(actual.astype(np.float32) - wanted[name])
        assert error < 2 * backend.epsilon * np.linalg.norm(wanted[name]), name


@pytest.mark.parametrize("inner", [functools.partial, jax.jit, jax.checkpoint])
def test_a_bias_shared_over_a_mapped_axis_costs_what_a_batch_axis_does(inner):
    draw = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    tokens, bias = draw((16, 128, 4, 8)), draw((4, 128, 128))
    attend = inner(lambda x, bias: jax_gqa.attention(x, x[..., :2, :], x[..., 2:, :], bias))

    def compiled(attend):
        gradient = jax.grad(lambda *arrays: (attend(*arrays) ** 2).sum(), (0, 1))
        return jax.jit(gradient).lower(tokens, bias).compile()

    mapped, batched = compiled(jax.vmap(attend, (0, None))), compiled(attend)
    temporaries = [x.memory_analysis().temp_size_in_bytes for x in (mapped, batched)]
    assert temporaries[0] <= 1.01 * temporaries[1] < len(tokens) * bias.nbytes
    jax.tree.map(np.testing.assert_array_equal, mapped(tokens, bias), batched(tokens, bias))
