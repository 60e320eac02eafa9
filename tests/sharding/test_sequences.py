"""Queries sharded along the sequence stay so under plain jit, and each device does its share."""

import functools
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import backends
from support.attention import models
from support.attention.problems import (
    DROPOUT,
    SCORE_TERMS,
    TRAINING_OPTIONS,
    make,
    random_segment_ids,
)
from support.compiled_hlo import gathered_shapes, kernel_calls
from support.processes import in_two_processes
from support.sharded import (
    AUTO,
    EXPLICIT,
    mapped_step,
    mesh_of,
    on_both_meshes,
    placed,
    run,
    step_of,
)

import jax_gqa

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

AXES = ("batch", "tokens", "head")
BY_TOKEN = ("query", "key", "value", "output", "lse", "max_logit")


def problem_of(backend=backends.CPU, **options):
    return make(backend, **{"T": 128, "S": 96, "N": 4, "K": 2, "D": 8, **options})


def specs_of(problem, tokens="tokens"):
    specs = dict.fromkeys(BY_TOKEN, P("batch", tokens, "head"))
    specs |= dict.fromkeys(("query_segment_ids", "key_value_segment_ids"), P("batch", tokens))
    for name, array in (problem.inputs | problem.options).items():
        if name in ("bias", "mask"):
            axes = zip(("batch", "head", tokens), array.shape, strict=False)
            specs[name] = P(*(x if size > 1 else None for x, size in axes))
        elif name.startswith("captured_"):
            specs[name] = P()
    return specs


def run_in_chunks(problem, mesh, tokens="tokens", step=None):
    """Returns the compiled program, after checking that it never holds all of the queries."""
    specs = specs_of(problem, tokens)
    results, text = run(problem, mesh, step, **specs)
    sharding = NamedSharding(mesh, specs["query"])
    for name in ("output", "query_grad"):
        assert results[name].sharding.is_equivalent_to(sharding, 4)
    batch, rows, heads, channels = sharding.shard_shape(problem.inputs["query"].shape)
    calls = kernel_calls(text)
    assert bool(calls) == (problem.backend.kind != "plain")
    assert all(math.prod(x["query"]) == batch * rows * heads * channels for _, x in calls)
    length = problem.inputs["query"].shape[1]
    assert not [shape for shape in gathered_shapes(text) if length in shape and shape[-1] == 8]
    assert not re.search(r"f(32|16)\[.* all-to-all\(", text)
    return results, text


@on_both_meshes
def test_eight_devices_give_one_devices_bits_and_gather_only_keys_and_values(axis_type):
    problem = problem_of(backends.CPU_BFLOAT16, T=256, is_causal=True, query_offset=-90, **DROPOUT)
    results, text = run_in_chunks(problem, mesh_of((1, 8, 1), axis_type, AXES))
    assert {math.prod(x) for x in gathered_shapes(text)} == {problem.inputs["key"].size}
    whole = problem.run()
    for name in ("output", "query_grad"):
        np.testing.assert_array_equal(results[name], whole[name])


@on_both_meshes
@backends.only(backends.PLAIN, backends.CPU)
def test_every_option_beside_a_split_batch_and_heads(backend, axis_type):
    problem = problem_of(
        backend,
        bias="1NTS",
        mask="B1TS",
        local_window_size=(50, 9),
        query_offset=[-20, 3],
        query_seq_lengths=[128, 70],
        key_value_seq_lengths=[90, 96],
        query_segment_ids=random_segment_ids(2, 128, longest=60),
        key_value_segment_ids=random_segment_ids(2, 96, longest=60, seed=1),
        **SCORE_TERMS,
        **TRAINING_OPTIONS | {"forward_mode": backend.kind != "plain"},
    )
    run_in_chunks(problem, mesh_of((2, 2, 2), axis_type, AXES))


@on_both_meshes
def test_each_kind_of_captured_array(axis_type):
    both = [x(2, 4, 128) for x in (models.nonlinear, models.images)]

    def functions(image, **others):
        return both[0].functions(**others) | both[1].functions(image=image)

    problem = problem_of(model=models.Model(functions, both[0].arrays | both[1].arrays))
    run_in_chunks(problem, mesh_of((1, 4, 1), axis_type, AXES))


@on_both_meshes
@pytest.mark.parametrize("bias", ["B11S", "1NTS"])
def test_one_query_on_each_device_over_two_mesh_axes(axis_type, bias):
    mesh = mesh_of((1, 2, 2, 1), axis_type, ("batch", "minor", "major", "head"))
    problem = problem_of(T=4, bias=bias, is_causal=True, query_offset=60)
    run_in_chunks(problem, mesh, tokens=("major", "minor"))


@pytest.mark.parametrize(
    ("shape", "heads"), [((2, 4, 1), 2), ((1, 2, 4), 4)], ids=["batch", "heads"]
)
def test_an_auto_mesh_keeps_its_other_splits_with_nothing_shared(shape, heads):
    run_in_chunks(problem_of(N=8, K=heads, is_causal=True), mesh_of(shape, AUTO, AXES))


@pytest.mark.parametrize(("manual", "bias"), [(("batch",), "11TS"), (("batch", "head"), None)])
def test_an_auto_sequence_inside_a_partly_manual_shard_map(manual, bias):
    problem, mesh = problem_of(bias=bias, is_causal=True, **DROPOUT), mesh_of((2, 2, 2), AUTO, AXES)
    run_in_chunks(problem, mesh, step=mapped_step(problem, mesh, manual))


def test_a_function_looks_up_a_sharded_array_inside_a_partly_manual_shard_map():
    model = models.Model(lambda: {"score_mod": lambda score, *_: jax.numpy.tanh(score)}, {})
    problem, mesh = problem_of(bias="1NT1", model=model), mesh_of((2, 2, 2), AUTO, AXES)
    run(problem, mesh, mapped_step(problem, mesh, ("batch",)), **specs_of(problem))


def test_the_log_sum_exp_with_sinks_on_an_explicit_sequence():
    problem = problem_of(sinks=True, return_residual=True, is_causal=True, query_offset=-9)
    run_in_chunks(problem, mesh_of((1, 2, 1), EXPLICIT, AXES))


@pytest.mark.parametrize("others", [AUTO, EXPLICIT], ids=["auto", "mixed"])
def test_a_fallback_takes_chunks_too(others):
    def functions():
        return {"score_mod": lambda x, *_: jax.numpy.sort(jax.numpy.stack([x, 2 * x]))[0]}

    problem = problem_of(model=models.Model(functions, {}))
    problem = problem.replace(
        transform=lambda _: functools.partial(problem.attend, implementation=None)
    )
    with pytest.warns(jax_gqa.FallbackWarning, match="sort"):
        run(problem, mesh_of((1, 4, 1), (others, AUTO, others), AXES), **specs_of(problem))


def test_second_derivatives_on_an_explicit_mesh_that_is_not_set():
    sharding = NamedSharding(mesh_of((4,), EXPLICIT, ("x",)), P(None, "x"))
    tokens = jax.ShapeDtypeStruct((1, 64, 2, 8), np.float32, sharding=sharding)
    gradient = jax.grad(lambda x: (jax_gqa.attention(x, x, x) ** 2).sum())
    second = jax.jit(jax.grad(lambda x: gradient(x).sum())).eval_shape(tokens)
    assert second.sharding.spec[1] == "x"


def test_an_explicit_sequence_beside_auto_axes():
    run_in_chunks(problem_of(bias="11TS"), mesh_of((2, 2, 2), (AUTO, EXPLICIT, AUTO), AXES))


@on_both_meshes
def test_chunks_that_cut_a_tile_of_dropout_are_gathered_with_a_warning(axis_type):
    problem = problem_of(T=80, **DROPOUT)
    with pytest.warns(jax_gqa.ShardingWarning, match="from 2 shards.*a multiple of 64"):
        run(problem, mesh_of((1, 2, 1), axis_type, AXES), **specs_of(problem))


@pytest.mark.parametrize(
    ("stated", "rows"),
    [
        ({"ids": P(None, "x")}, 16),
        ({"hidden": P(None, "x")}, 16),
        ({"hidden": P(None, "x"), "weights": P(None, "x")}, 64),
        ({"ids": P(None, "x"), "query": P(None, None, "x")}, 64),
        ({"weights": P("x"), "query": P(None, "x")}, 16),
        ({"ids": P(None, "x"), "query": P("x")}, 64),
        ({"ids": P("x"), "hidden": P(None, "x")}, 64),
    ],
    ids=[
        "token_ids",
        "activations",
        "tensor_parallel",
        "heads_in_attention",
        "sharded_weights",
        "batch_in_attention",
        "batch_of_ids",
    ],
)
def test_what_shows_the_split_on_an_auto_mesh(stated, rows):
    mesh = mesh_of((4,), AUTO, ("x",))

    @jax.checkpoint  # which JAX lowers apart from the program, as it does a scan
    def layer(ids, hidden, weights):
        query = jax.numpy.einsum("bte,end->btnd", hidden + ids[..., None], weights)
        if "query" in stated:
            query = jax.lax.with_sharding_constraint(query, NamedSharding(mesh, stated["query"]))
        return jax_gqa.attention(query, query, query)

    types = {"ids": ((4, 64), "int32"), "hidden": ((4, 64, 32), "float32")}
    types["weights"] = (32, 4, 8), "float32"
    arrays = {
        name: jax.ShapeDtypeStruct(*x, sharding=NamedSharding(mesh, stated.get(name, P())))
        for name, x in types.items()
    }
    ((_, shapes),) = kernel_calls(jax.jit(layer).lower(**arrays).compile().as_text())
    assert shapes["query"][-2] == rows


@on_both_meshes
@backends.only(backends.PLAIN, backends.CPU)
def test_memory_follows_a_devices_own_queries(backend, axis_type):
    problem = problem_of(backend, B=1, T=8192, S=32, N=8, K=1, D=64)

    def used(shards):
        mesh = mesh_of((1, shards, 1), axis_type, AXES)
        specs = specs_of(problem) | dict.fromkeys(("key", "value"), P())
        compiled = jax.jit(step_of(problem)).lower(*placed(problem, mesh, **specs)).compile()
        memory = compiled.memory_analysis()
        return memory.argument_size_in_bytes + memory.temp_size_in_bytes

    # k, v and plain JAX's block of scores do not shrink.
    assert used(8) < used(1) / (6 if backend.kind == "plain" else 7.5)


_ON_EACH_HOST = """
import sys, jax, numpy as np, jax_gqa
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate")

@jax.jit
def step(*tokens):
    attend = lambda *x: jax_gqa.attention(*x, is_causal=True, dropout_rate=0.3, dropout_seed=7)
    output, pull_back = jax.vjp(attend, *tokens)
    return output, *pull_back(tokens[0])

tokens = np.random.default_rng(0).standard_normal((3, 1, 128, 2, 8), np.float32)
alone = jax.device_get(step(*tokens))
for axis_type in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("tokens",), (axis_type,))
    sharding = jax.NamedSharding(mesh, jax.P(None, "tokens"))
    arrays = [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in tokens]
    results = step(*arrays)
    assert all(x.sharding.is_equivalent_to(sharding, 4) for x in results[:2])
    for whole, result in zip(alone, results, strict=True):
        for shard in result.addressable_shards:
            np.testing.assert_allclose(shard.data, whole[shard.index], atol=1e-5)
    print("agreed on", axis_type.name)
"""


@pytest.mark.slow
def test_two_processes_agree_with_one(tmp_path):
    log = in_two_processes(lambda *place: ["-c", _ON_EACH_HOST, *place], tmp_path)
    assert re.findall(r"agreed on (\w+)", log) == ["Auto", "Explicit"]
