"""On every kind of mesh, each device works on its own shard and the whole equals one device's."""

import jax
import numpy as np
import pytest
from compiled_hlo import collectives, kernel_calls
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sharded import (
    AUTO,
    EXPLICIT,
    TOKENS,
    arrays_of,
    assert_local,
    mapped_step,
    mesh_of,
    natural_specs,
    on_both_meshes,
    per_sequence,
    placed,
    run,
    small,
    step_of,
)
from support import backends
from support.accuracy import assert_accurate
from support.problems import SCORE_TERMS, random_segment_ids

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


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
    ("shards", "heads", "kv_heads", "local", "options"),
    [
        (8, 40, 10, (5, 1), {}),
        (4, 40, 10, (5, 2), {"bias": "11TS"}),
        (8, 24, 3, (3, 1), {}),
        (6, 12, 4, (2, 1), {"bias": "1NTS", "mask": "B1TS", **SCORE_TERMS, **per_sequence()}),
    ],
    ids=["40-10-8", "40-10-4", "24-3-8", "every_option"],
)
def test_kv_heads_and_shards_that_do_not_divide_each_other(shards, heads, kv_heads, local, options):
    """Nothing is gathered but the gradients of k and v, which are whole on every device."""
    problem = small(N=heads, K=kv_heads, **options)
    _, text = run(problem, mesh_of((1, shards), AUTO))
    gradients = [problem.inputs["key"].shape, (4, kv_heads, 40, 8)]
    assert_local(text, gradients, query=(4, *local), key=(4, local[0]))


@pytest.mark.parametrize(
    ("shape", "local"), [((4, 1), (1, 6)), ((4, 2), (1, 3))], ids=["batch", "batch_and_heads"]
)
def test_kv_heads_are_not_repeated_for_a_split_that_the_mesh_only_allows(shape, local):
    _, text = run(small(N=12, K=6), mesh_of(shape, AUTO))
    assert not collectives(text)
    assert_local(text, query=(*local, 2), key=local)


def test_only_the_kv_heads_are_split():
    whole = P("batch")
    _, text = run(small(N=12, K=6), mesh_of((4, 2), AUTO), query=whole, output=whole)
    assert {shapes["key"][:2] for _, shapes in kernel_calls(text)} == {(1, 3)}


def test_transformations_of_an_uneven_split_of_groups():
    problem = small(N=12, K=3, bias="1NTS")

    def first(inputs):
        mapped = jax.vmap(lambda query: problem.attend({**inputs, "query": query}))
        outputs = mapped(jax.numpy.stack([inputs["query"], -inputs["query"]]))
        return sum((x**2).sum() for x in jax.tree.leaves(outputs))

    def second(inputs):
        return sum((x**2).sum() for x in jax.grad(first)(inputs).values())

    def derivatives(inputs):
        return jax.grad(first)(inputs), jax.grad(second)(inputs)

    wanted = problem.backend.jit(derivatives)(problem.inputs)
    mesh = mesh_of((2, 4), AUTO)
    with jax.set_mesh(mesh):
        results = jax.jit(derivatives)(placed(problem, mesh)[0])
    for result, whole in zip(jax.tree.leaves(results), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(result, whole, atol=1e-4 * np.abs(whole).max())


def test_an_uneven_split_of_groups_in_a_partly_manual_shard_map():
    problem, mesh = small(N=12, K=3), mesh_of((2, 4), AUTO)
    _, text = run(problem, mesh, mapped_step(problem, mesh, ("batch",)))
    assert_local(text, query=(2, 3, 1), key=(2, 3))


def test_an_uneven_split_of_groups_beside_an_explicit_batch():
    problem = small(N=12, K=3, bias="1NTS")
    _, text = run(problem, mesh_of((2, 4), (EXPLICIT, AUTO)))
    assert_local(text, query=(2, 3, 1), key=(2, 3))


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


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [((4, 1), {"K": 1}), ((1, 4), {"B": 1, "N": 4}), ((1, 1), {"B": 1, "N": 1, "K": 1})],
    ids=["one_kv_head", "one_sequence", "one_of_everything"],
)
def test_explicit_axes_of_size_one(shape, sizes):
    problem = small(bias="1NTS", return_residual=True, **SCORE_TERMS, **sizes)
    assert_local(run(problem, mesh_of(shape, EXPLICIT))[1], query=(1, 1))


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
