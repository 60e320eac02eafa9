"""Shards of the query heads that cut a group, so that several devices read one KV head."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import backends
from support.attention.accuracy import check
from support.attention.problems import SCORE_TERMS
from support.compiled_hlo import collectives
from support.sharded import (
    AUTO,
    EXPLICIT,
    TOKENS,
    arrays_of,
    assert_local,
    mapped_step,
    mesh_of,
    on_both_meshes,
    per_sequence,
    placed,
    run,
    run_unseen,
    small,
    step_of,
)

import jax_gqa

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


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


def run_on(axis_type, problem, shape):
    mesh = mesh_of(shape, axis_type)
    return run_unseen(problem, mesh) if axis_type == AUTO else run(problem, mesh)[1]


@on_both_meshes
@pytest.mark.parametrize(("shards", "heads", "kv_heads"), [(4, 8, 2), (6, 6, 3)])
def test_fewer_kv_heads_than_shards(axis_type, shards, heads, kv_heads):
    """k and v are whole on every device, and one all-reduce makes their gradients so."""
    text = run_on(axis_type, small(N=heads, K=kv_heads), (1, shards))
    assert_local(text, query=(4, 1, heads // shards), key=(4, 1))
    assert text.count(" all-reduce(") == 1


@pytest.mark.parametrize(
    ("shards", "heads", "kv_heads", "local", "options"),
    [
        (8, 40, 10, (5, 1), {}),
        (4, 40, 10, (5, 2), {"bias": "11TS"}),
        (2, 12, 3, (3, 2), {}),
        (6, 12, 4, (2, 1), {"bias": "1NTS", "mask": "B1TS", **SCORE_TERMS, **per_sequence()}),
    ],
    ids=["40-10-8", "40-10-4", "12-3-2", "every_option"],
)
def test_kv_heads_and_shards_that_do_not_divide_each_other(shards, heads, kv_heads, local, options):
    text = run_on(AUTO, small(N=heads, K=kv_heads, **options), (1, shards))
    assert_local(text, query=(4, *local), key=(4, local[0]))


def test_an_uneven_split_of_groups_on_an_explicit_mesh():
    assert_local(run_on(EXPLICIT, small(N=12, K=3), (2, 4)), query=(2, 3, 1), key=(2, 3))


def test_an_uneven_split_of_groups_that_only_a_constraint_names():
    problem, tokens = small(N=12, K=3), NamedSharding(mesh_of((2, 4), AUTO), TOKENS)

    def step(inputs, *others):
        query = jax.lax.with_sharding_constraint(inputs["query"], tokens)
        results = step_of(problem)(inputs | {"query": query}, *others)
        split = {name: results[name] for name in ("output", "query_grad")}
        return results | jax.lax.with_sharding_constraint(split, tokens)

    with jax.default_device(None):
        compiled = problem.backend.jit(step).lower(*arrays_of(problem)).compile()
    assert_local(compiled.as_text(), query=(2, 3, 1), key=(2, 3))


@pytest.mark.parametrize(
    ("kv_axes", "sharers"), [(("head", "group"), 2), (("head",), 4)], ids=["split", "half_split"]
)
def test_only_devices_that_hold_the_same_kv_heads_sum_their_gradients(kv_axes, sharers):
    mesh = mesh_of((1, 2, 2, 2), AUTO, ("batch", "head", "group", "member"))
    specs = dict.fromkeys(("query", "output"), P(None, None, ("head", "group", "member")))
    specs |= dict.fromkeys(("key", "value"), P(None, None, kv_axes))
    text = run_unseen(small(K=4), mesh, **specs)
    assert_local(text, query=(4, 1, 1), key=(4, 1))
    (group,) = re.findall(r" all-reduce\(.*replica_groups=\{\{([\d,]+)\}", text)
    assert len(group.split(",")) == sharers


@pytest.mark.parametrize(
    ("shape", "local"), [((4, 1), (1, 6)), ((4, 2), (1, 3))], ids=["batch", "batch_and_heads"]
)
def test_kv_heads_are_not_repeated_for_a_split_that_the_mesh_only_allows(shape, local):
    _, text = run(small(N=12, K=6), mesh_of(shape, AUTO))
    assert not collectives(text)
    assert_local(text, query=(*local, 2), key=local)


@pytest.mark.parametrize(("heads", "kv_heads"), [(12, 6), (8, 4)])
def test_query_heads_follow_kv_heads_that_alone_are_split(heads, kv_heads):
    whole = P("batch")
    _, text = run(small(N=heads, K=kv_heads), mesh_of((4, 2), AUTO), query=whole, output=whole)
    assert not collectives(text)
    assert_local(text, key=(1, kv_heads // 2))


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
    inputs = placed(problem, mesh)[0]
    with jax.set_mesh(mesh):
        compiled = jax.jit(derivatives).lower(inputs).compile()
    assert "all-gather" not in collectives(compiled.as_text())
    for result, whole in zip(
        jax.tree.leaves(compiled(inputs)), jax.tree.leaves(wanted), strict=True
    ):
        np.testing.assert_allclose(result, whole, atol=1e-4 * np.abs(whole).max())


def test_an_uneven_split_of_groups_in_a_partly_manual_shard_map():
    problem, mesh = small(N=12, K=3), mesh_of((2, 4), AUTO)
    _, text = run(problem, mesh, mapped_step(problem, mesh, ("batch",)))
    assert_local(text, query=(2, 3, 1), key=(2, 3))


def test_the_same_with_shardy_off_warns_and_does_not_abort():
    problem, mesh = small(N=12, K=3, bias="1NTS"), mesh_of((2, 4), AUTO)
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with pytest.warns(jax_gqa.ShardingWarning, match="while Shardy is off"):
            run(problem, mesh, mapped_step(problem, mesh, ("batch",)))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


def test_the_right_devices_sum_a_gradient_beside_a_manual_axis_and_an_idle_one():
    problem, mesh = small(N=2, K=1), mesh_of((2, 2, 2), AUTO, ("batch", "idle", "head"))
    _, text = run(problem, mesh, mapped_step(problem, mesh, ("batch",)))
    assert_local(text, query=(2, 1, 1))


def test_float64_in_a_context_reaches_the_callback():
    with jax.enable_x64():
        run(small(backends.CPU_FLOAT64, N=12, K=3), mesh_of((2, 4), AUTO))


def test_an_uneven_split_of_groups_beside_an_explicit_batch():
    problem = small(N=12, K=3, bias="1NTS")
    _, text = run(problem, mesh_of((2, 4), (EXPLICIT, AUTO)))
    assert_local(text, query=(2, 3, 1), key=(2, 3))


def test_second_derivatives_of_such_groups_beside_an_explicit_batch():
    sharding = NamedSharding(mesh_of((2, 2), (EXPLICIT, AUTO)), P("batch"))
    query = jax.ShapeDtypeStruct((2, 10, 6, 4), np.float32, sharding=sharding)
    gradient = jax.grad(lambda x: (jax_gqa.attention(x, x[:, :, :2], x[:, :, :2]) ** 2).sum())
    traced = jax.jit(jax.grad(lambda x: gradient(x).sum())).trace(query)
    assert traced.jaxpr.out_avals[0].sharding.spec[0] == "batch"


def compile_plain(mesh_shape):
    """Returns q, k and v of 12 and 3 heads, and the program that attends on them."""
    rng = np.random.default_rng(0)
    tokens = [rng.normal(size=(4, 8, heads, 8)).astype(np.float32) for heads in (12, 3, 3)]
    mesh = mesh_of(mesh_shape, AUTO)
    shared = TOKENS if 3 % mesh.shape["head"] == 0 else P("batch")
    shardings = [NamedSharding(mesh, spec) for spec in (TOKENS, shared, shared)]
    attend = backends.PLAIN.jit(backends.PLAIN.attention, in_shardings=shardings)
    return tokens, attend.lower(*tokens).compile()


def test_plain_jax_keeps_a_split_that_cuts_groups():
    tokens, compiled = compile_plain((2, 4))
    assert not collectives(compiled.as_text())
    np.testing.assert_allclose(compiled(*tokens), backends.CPU.attention(*tokens), atol=1e-5)


@pytest.mark.parametrize("shape", [(4, 1), (2, 3)], ids=["batch", "whole_groups"])
def test_plain_jax_is_silent_about_a_split_that_the_mesh_only_allows(shape):
    assert not collectives(compile_plain(shape)[1].as_text())


def test_a_ring_keeps_a_split_that_cuts_groups():
    mesh, by_token = mesh_of((2, 4), AUTO, ("token", "head")), P(None, "token")
    ring = jax.shard_map(
        lambda query, key: jax_gqa.ring_attention(query, key, key, axis_name="token"),
        mesh=mesh,
        in_specs=by_token,
        out_specs=by_token,
        axis_names={"token"},
    )
    query, key = (
        jax.ShapeDtypeStruct((1, 64, heads, 8), np.float32, sharding=NamedSharding(mesh, spec))
        for heads, spec in ((12, P(None, "token", "head")), (3, by_token))
    )
    compiled = backends.CPU.jit(ring).lower(query, key).compile()
    assert "all-gather" not in collectives(compiled.as_text())


def test_one_device_groups_the_heads_that_some_mesh_could_cut():
    check(small(N=6, K=2, bias="B1TS", mask="1NTS", **SCORE_TERMS, **per_sequence()))
