"""On every kind of mesh, each device works on its own shard and the whole equals one device's."""

import math

import jax
import numpy as np
import pytest
from compiled_hlo import collectives, gathered_shapes, kernel_calls
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import backends
from support.accuracy import assert_accurate
from support.problems import DROPOUT, SCORE_TERMS, make, random_segment_ids

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
TOKENS = P("batch", None, "head")

on_both_meshes = pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])


def mesh_of(shape, axis_types, names=("batch", "head"), order=slice(None)):
    devices = np.array(jax.devices("cpu")[: math.prod(shape)])[order].reshape(shape)
    types = axis_types if isinstance(axis_types, tuple) else (axis_types,) * len(shape)
    return Mesh(devices, names, axis_types=types)


def small(backend=backends.CPU, **options):
    sizes = {"B": 4, "T": 24, "S": 40, "N": 8, "K": 4, "D": 8}
    return make(backend, **{**sizes, "is_causal": True, "query_offset": 16, **DROPOUT, **options})


def per_sequence():
    """Every option that has a value for each of four sequences."""
    return {
        "query_offset": [16, 0, 20, 3],
        "query_seq_lengths": [24, 20, 24, 7],
        "key_value_seq_lengths": [40, 1, 33, 25],
        "query_segment_ids": random_segment_ids(4, 24, longest=30),
        "key_value_segment_ids": random_segment_ids(4, 40, longest=30).astype(np.uint32),
        "return_residual": True,
    }


def arrays_of(problem):
    traced = {name: x for name, x in problem.options.items() if isinstance(x, np.ndarray)}
    return problem.inputs, problem.cotangents, traced


def natural_specs(problem, mesh):
    """Splits every batch and head axis that the mesh divides."""

    def spec(name, array):
        if name in ("bias", "mask"):
            axes = ("batch", "head")
        elif name in ("sinks", "alibi_slopes"):
            axes = ("head",)
        else:
            axes = ("batch", None, "head")
        pairs = zip(axes, array.shape, strict=False)
        return P(*(x if x and size % mesh.shape[x] == 0 else None for x, size in pairs))

    return tuple({name: spec(name, x) for name, x in part.items()} for part in arrays_of(problem))


def step_of(problem):
    return lambda inputs, cotangents, traced: problem.results_and_grads(
        inputs, cotangents, **traced
    )


def run(problem, mesh, step=None, **specs):
    """Holds the sharded results to the bound, and returns them with the compiled program."""
    shardings = tuple(
        {name: NamedSharding(mesh, specs.get(name, spec)) for name, spec in part.items()}
        for part in natural_specs(problem, mesh)
    )
    arguments = jax.device_put(arrays_of(problem), shardings)
    with jax.set_mesh(mesh):
        compiled = problem.backend.jit(step or step_of(problem)).lower(*arguments).compile()
    results = compiled(*arguments)
    assert_accurate(problem, jax.device_get(results))
    return results, compiled.as_text()


def assert_local(text, gathered=(), **wanted):
    """Sums aside, only arrays of the `gathered` shapes move. Each kernel's operands begin so."""
    assert collectives(text) <= {"all-reduce", "all-gather"}
    assert gathered_shapes(text) <= set(gathered)
    calls = kernel_calls(text)
    assert {"forward", "backward"} <= {kind for kind, _ in calls}
    for _, shapes in calls:
        assert {name: shapes[name][: len(start)] for name, start in wanted.items()} == wanted


@on_both_meshes
@backends.only(backends.PLAIN, backends.CPU)
def test_batch_and_heads_need_no_communication(backend, axis_type):
    mesh = mesh_of((2, 4), axis_type)
    options = {**per_sequence(), "key_value_segment_ids": random_segment_ids(4, 40, longest=30)}
    results, text = run(small(backend, bias="BNTS", **options), mesh)
    assert not collectives(text)
    for name in results.keys() - {"bias_grad"}:
        assert results[name].sharding.is_equivalent_to(
            NamedSharding(mesh, TOKENS), results[name].ndim
        )


@on_both_meshes
@pytest.mark.parametrize(
    ("bias", "local_bias"),
    [("11TS", (1, 1, 1)), ("1NTS", (1, 1, 2)), ("B11S", (2, 1, 1))],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_shared_bias_has_one_copy_on_each_device(axis_type, bias, local_bias):
    _, text = run(small(bias=bias), mesh_of((2, 4), axis_type))
    assert_local(text, query=(2, 1, 2), bias=local_bias)


@on_both_meshes
def test_every_option_at_once(axis_type):
    problem = small(bias="1N1S", mask="B1TS", **SCORE_TERMS, **per_sequence())
    _, text = run(problem, mesh_of((2, 4), axis_type))
    assert_local(text, query=(2, 1, 2), bias=(1, 1, 2), mask=(2, 1, 1))


@on_both_meshes
def test_one_kv_head(axis_type):
    _, text = run(small(K=1, bias="1NTS", sinks=True), mesh_of((2, 4), axis_type))
    assert_local(text, query=(2, 1, 2), key=(2, 1), bias=(1, 1, 2))


@on_both_meshes
def test_kv_heads_over_some_of_the_query_heads_axes(axis_type):
    mesh = mesh_of((2, 2, 2), axis_type, ("batch", "head", "group"))
    finer = P("batch", None, ("head", "group"))
    _, text = run(small(K=2), mesh, query=finer, output=finer)
    assert_local(text, query=(2, 1, 2), key=(2, 1))


@on_both_meshes
@pytest.mark.parametrize(("shards", "heads", "kv_heads"), [(4, 8, 2), (6, 6, 3)])
def test_fewer_kv_heads_than_shards(axis_type, shards, heads, kv_heads):
    """k and v are whole on every device, so on an Auto mesh XLA gathers their gradients."""
    problem = small(N=heads, K=kv_heads)
    _, text = run(problem, mesh_of((1, shards), axis_type))
    gradients = [problem.inputs["key"].shape] if axis_type == AUTO else []
    assert_local(text, gradients, query=(4, 1, heads // shards), key=(4, 1))


@pytest.mark.parametrize(
    ("shape", "names", "order", "sizes", "local_query"),
    [
        ((3, 2), ("batch", "head"), slice(None), {"B": 3}, (1, 2, 2)),
        ((4, 2), ("head", "batch"), [3, 0, 6, 1, 7, 2, 5, 4], {}, (2, 1, 2)),
        ((2, 2, 2), ("head", "spare", "batch"), slice(None), {}, (2, 2, 2)),
    ],
    ids=["3x2", "permuted", "spare_axis"],
)
def test_other_auto_meshes(shape, names, order, sizes, local_query):
    _, text = run(small(bias="11TS", **sizes), mesh_of(shape, AUTO, names, order))
    assert_local(text, query=local_query, bias=(1, 1, 1))


def test_auto_and_explicit_axes_in_one_mesh():
    _, text = run(small(bias="11TS"), mesh_of((2, 4), (EXPLICIT, AUTO)))
    assert_local(text, query=(2, 1, 2), bias=(1, 1, 1))


def test_shardings_that_only_jit_knows():
    problem = small(K=1, bias="11TS")
    mesh = mesh_of((2, 4), AUTO)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), natural_specs(problem, mesh))
    step = problem.backend.jit(step_of(problem), in_shardings=shardings)
    compiled = step.lower(*arrays_of(problem)).compile()
    assert_accurate(problem, jax.device_get(compiled(*arrays_of(problem))))
    assert_local(compiled.as_text(), query=(2, 1, 2), bias=(1, 1, 1))


@pytest.mark.parametrize("bias", [None, "11TS"])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_batch_that_the_mesh_does_not_divide(batch, bias):
    """XLA pads the shards, and a padded sequence must add nothing to a shared gradient."""
    problem = small(B=batch, bias=bias)

    def step(*arguments):
        inputs, *others = arguments
        query = jax.lax.with_sharding_constraint(inputs["query"], TOKENS)
        return step_of(problem)({**inputs, "query": query}, *others)

    run(problem, mesh_of((2, 2), AUTO), step)


@on_both_meshes
@pytest.mark.parametrize("bias", [None, "11TS"])
def test_sharded_sequences_are_gathered(axis_type, bias):
    by_token = P("batch", "head")
    specs = dict.fromkeys(("query", "key", "value", "output"), by_token)
    _, text = run(small(bias=bias), mesh_of((2, 4), axis_type), bias=P(None, None, "head"), **specs)
    assert {shapes["query"][-2] for _, shapes in kernel_calls(text)} == {24}


@on_both_meshes
@backends.only(backends.PLAIN, backends.CPU)
def test_operands_that_are_sharded_differently(backend, axis_type):
    problem = small(backend, K=2, bias="BNTS", sinks=True, key_value_seq_lengths=[40, 1, 33, 25])
    specs = {"query": P("batch"), "output": P("batch"), "key": P(None, None, "batch"), "value": P()}
    run(problem, mesh_of((2, 4), axis_type), key_value_seq_lengths=P("head"), **specs)


def mapped_step(problem, mesh, manual, specs=None, check_vma=True):
    """Differentiates a shard_map over the `manual` axes."""
    inputs, _, traced = jax.tree.map(
        lambda spec: P(*(x if x in manual else None for x in spec)),
        specs or natural_specs(problem, mesh),
    )
    names = {f"{axis}_axis_name": axis for axis in manual}
    mapped = jax.shard_map(
        lambda inputs, traced: problem.attend(inputs, **traced, **names),
        mesh=mesh,
        in_specs=(inputs, traced),
        out_specs=P(*(x if x in manual else None for x in TOKENS)),
        axis_names=set(manual),
        check_vma=check_vma,
    )

    def step(inputs, cotangents, traced):
        transformed = problem.replace(transform=lambda _: lambda inputs: mapped(inputs, traced))
        return transformed.results_and_grads(inputs, cotangents)

    return step


@pytest.mark.parametrize(
    ("backend", "check_vma"),
    [(backends.PLAIN, True), (backends.CPU, True), (backends.CPU, False)],
    ids=["plain", "cpu", "cpu-unchecked"],
)
def test_shard_map_with_operands_that_vary_over_different_axes(backend, check_vma):
    """k and v vary over the batch only, the bias and sinks over the heads, and the scale not."""
    problem = small(backend, K=1, bias="1NTS", mask="B1TS", **SCORE_TERMS, **per_sequence())
    mesh = mesh_of((2, 4), AUTO)
    _, text = run(problem, mesh, mapped_step(problem, mesh, ("batch", "head"), check_vma=check_vma))
    assert collectives(text) == {"all-reduce"}


@on_both_meshes
@pytest.mark.parametrize(
    ("manual", "options"),
    [("batch", {}), ("batch", {"K": 1, "bias": "11TS"}), ("head", {"bias": "11TS"})],
    ids=["batch", "batch-shared", "head-shared"],
)
def test_partly_manual_shard_map(axis_type, manual, options):
    problem = small(**options)
    mesh = mesh_of((2, 4), axis_type)
    _, text = run(problem, mesh, mapped_step(problem, mesh, (manual,)))
    # jax 0.10 itself gathers whatever enters a partly manual shard_map on an Explicit mesh.
    if axis_type == AUTO or jax.__version_info__ >= (0, 11):
        assert_local(text, query=(2, 1, 2), **({"bias": (1, 1, 1)} if options else {}))
