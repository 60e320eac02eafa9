"""A sharded cache gives the unsharded results, stays where it is, and keeps its sharding."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import backends
from support.attention.problems import SCORE_TERMS, cases
from support.cache import rotation, serving
from support.compiled_hlo import collectives, gathered_shapes, kernel_calls
from support.sharded import AUTO, EXPLICIT, TOKENS, mesh_of, on_both_meshes

import jax_gqa

LENGTHS, STEP = [20, 0, 7, 33], (3, [3, 2, 0, 3])
EVERY_OPTION = {
    "layers": 2,
    "rotary": rotation.tables(48, 4),
    "local_window_size": 9,
    **SCORE_TERMS,
}

both_layouts = cases(contiguous={}, paged={"page_size": 3})


def small(backend=backends.CPU, **options):
    return serving.make(backend, **{"B": 4, "N": 8, "K": 4, "D": 8, **options})


def natural_specs(sequences):
    """Of the cache and the arguments. A pool and its tokens are split over heads alone."""
    paged = sequences.page_table is not None
    batch = None if paged else "batch"
    cache = jax_gqa.KVCache(P("batch", "head"), P("batch", "head"), P("batch"))
    if paged:
        cache = jax_gqa.PagedKVCache(P("head"), P("head"), P(), P())
    special = {"new_lengths": P(batch), "sinks": P("head")}
    special |= dict.fromkeys(sequences.tokens, P(batch, None, "head"))
    return cache, {name: special.get(name, P()) for name in sequences.arguments(LENGTHS, *STEP)}


def check(sequences, mesh, specs, attend=None, pinned=False):
    """Runs one step, and returns the compiled program's text."""
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    placed = jax.device_put(
        (sequences.cache_holding(LENGTHS), sequences.arguments(LENGTHS, *STEP)), shardings
    )
    options = {"out_shardings": (None, shardings[0])} if pinned else {}
    program = sequences.backend.jit(attend or sequences.attend, donate_argnums=0, **options)
    compiled = program.lower(*placed).compile()
    cache = sequences.check(LENGTHS, STEP, step=lambda *_: compiled(*placed))
    for field, wanted in zip(*map(jax.tree.leaves, (cache, shardings[0])), strict=True):
        assert field.sharding.is_equivalent_to(wanted, field.ndim)
    return compiled.as_text()


def assert_reads_its_shard(text, sequences):
    assert not collectives(text), gathered_shapes(text)
    ((_, shapes),) = kernel_calls(text)
    assert shapes["bounds"][:2] == ((2, 1) if sequences.page_table is None else (1, 4))


@on_both_meshes
@both_layouts
def test_nothing_moves(axis_type, case):
    sequences = small(**EVERY_OPTION, **case)
    text = check(sequences, mesh_of((2, 4), axis_type), natural_specs(sequences))
    assert_reads_its_shard(text, sequences)


def test_a_mesh_with_both_kinds_of_axis():
    sequences = small(sinks=True)
    text = check(sequences, mesh_of((2, 4), (EXPLICIT, AUTO)), natural_specs(sequences))
    assert_reads_its_shard(text, sequences)


@on_both_meshes
def test_an_eager_call_with_numpy_tokens(axis_type):
    sequences, mesh = small(), mesh_of((2, 4), axis_type)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), natural_specs(sequences)[0])
    cache = jax.device_put(sequences.cache_holding(LENGTHS), shardings)
    cache = sequences.check(LENGTHS, STEP, cache=cache, step=sequences.attend)
    assert cache.key.sharding.is_equivalent_to(shardings.key, 4)


@both_layouts
def test_plain_jax_only_agrees_on_its_trip_count(case):
    sequences = small(backends.PLAIN, **EVERY_OPTION, **case)
    text = check(sequences, mesh_of((2, 4), AUTO), natural_specs(sequences))
    assert collectives(text) <= {"all-reduce"}


@both_layouts
@pytest.mark.parametrize(
    ("manual", "axis_type"),
    [({"batch", "head"}, AUTO), ({"batch"}, AUTO), ({"batch"}, EXPLICIT)],
    ids=["all_axes", "rest_auto", "rest_explicit"],
)
def test_in_shard_map(case, manual, axis_type):
    """With varying axes checked: the lengths must not vary over the heads."""
    sequences = small(layers=2, sinks=True, **case)
    mesh, specs = mesh_of((2, 4), axis_type), natural_specs(sequences)
    cache, arguments = jax.tree.map(lambda x: P(*(a if a in manual else None for a in x)), specs)
    mapped = jax.shard_map(
        sequences.attend,
        mesh=mesh,
        in_specs=(cache, arguments),
        out_specs=(arguments["query"], cache),
        axis_names=manual,
    )
    text = check(sequences, mesh, specs, mapped)
    # Before JAX 0.11, a shard_map gathers its arguments over the Explicit axes that it leaves free.
    if axis_type == AUTO or jax.__version_info__ >= (0, 11):
        assert_reads_its_shard(text, sequences)


def test_in_pmap():
    sequences = small()

    def step(cache, arguments):
        halves = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), (cache, arguments))
        results = jax.device_get(jax.pmap(sequences.attend)(*halves))
        return jax.tree.map(lambda x: x.reshape(4, *x.shape[2:]), results)

    sequences.check(LENGTHS, STEP, step=step)


def assert_only_tokens_move(text):
    """The cache's length is 48, and a pool has 66 pages."""
    assert collectives(text) <= {"all-gather", "all-reduce"}
    assert not any({48, 66} & set(shape) for shape in gathered_shapes(text))


@on_both_meshes
@cases(pool={"page_size": 3, "tokens": TOKENS}, contiguous={"page_size": None, "tokens": P()})
def test_the_tokens_go_to_the_cache(axis_type, case):
    sequences = small(page_size=case["page_size"])
    cache, arguments = natural_specs(sequences)
    arguments |= dict.fromkeys(sequences.tokens, case["tokens"])
    # Unless it is told, XLA splits a pool's lengths as the tokens are.
    text = check(
        sequences, mesh_of((2, 4), axis_type), (cache, arguments), pinned=axis_type == AUTO
    )
    assert_only_tokens_move(text)


@on_both_meshes
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("backend", [backends.CPU, backends.PLAIN], ids=str)
def test_a_cache_with_whole_heads_stays_so_under_a_split_query(backend, axis_type, kv_heads):
    sequences = small(backend, K=kv_heads, sinks=True)
    _, arguments = natural_specs(sequences)
    arguments |= dict.fromkeys(("key", "value"), P("batch"))
    cache = jax_gqa.KVCache(*[P("batch")] * 3)
    assert_only_tokens_move(check(sequences, mesh_of((2, 4), axis_type), (cache, arguments)))


@on_both_meshes
def test_packed_tokens_reach_a_cache_split_over_heads(axis_type):
    sequences = small()
    cache, arguments = natural_specs(sequences)
    arguments |= dict.fromkeys(sequences.tokens, P("batch"))
    check(sequences, mesh_of((2, 4), axis_type), (cache, arguments), sequences.attend_packed)


@both_layouts
def test_vmap_over_an_explicit_axis(case):
    """Each of two replicas has a cache of its own, split over heads."""
    sequences, mesh = small(**case), mesh_of((2, 4), EXPLICIT)
    both = [LENGTHS, LENGTHS[::-1]]
    each = [(sequences.cache_holding(x), sequences.arguments(x, *STEP)) for x in both]
    shardings = jax.tree.map(
        lambda spec: NamedSharding(mesh, P("batch", *(x if x == "head" else None for x in spec))),
        natural_specs(sequences),
    )
    placed = jax.device_put(jax.tree.map(lambda *x: np.stack(x), *each), shardings)
    compiled = backends.CPU.jit(jax.vmap(sequences.attend)).lower(*placed).compile()
    assert not collectives(compiled.as_text())
    results = jax.device_get(compiled(*placed))
    for number, lengths in enumerate(both):
        own = jax.tree.map(lambda x, number=number: x[number], results)
        sequences.check(lengths, STEP, step=lambda *_, own=own: own)


@pytest.mark.parametrize("in_axes", [0, (0, None, None, None)], ids=["caches", "queries"])
def test_vmap_beside_a_split_batch(in_axes):
    x = np.random.default_rng(0).standard_normal((3, 2, 1, 1, 8), np.float32)
    caches = jax_gqa.KVCache(x.repeat(4, 3), -x.repeat(4, 3), np.int32([[0, 1], [2, 3], [1, 0]]))
    others = (-x, x, caches) if in_axes == 0 else jax.tree.map(lambda x: x[1], (-x, x, caches))
    step = jax.jit(jax.vmap(jax_gqa.cached_attention, in_axes))

    def placed(axis_type):
        specs = P(None, "batch"), P(None, "batch") if in_axes == 0 else P("batch")
        mesh = mesh_of((2, 4), axis_type)
        query, rest = jax.device_put((x, others), tuple(NamedSharding(mesh, y) for y in specs))
        return query, *rest

    compiled = step.lower(*placed(EXPLICIT)).compile()
    assert not collectives(compiled.as_text())
    found, wanted = jax.device_get((compiled(*placed(EXPLICIT)), step(x, *others)))
    jax.tree.map(np.testing.assert_array_equal, found, wanted)
    if in_axes == 0:
        with pytest.warns(jax_gqa.ShardingWarning, match="XLA gathers a KVCache"):
            step.lower(*placed(AUTO))


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("place", [jax.device_get, lambda x: jax.device_put(x, P())])
def test_vmap_over_an_explicit_axis_with_one_cache(paged, place):
    """Two sets of queries, and so one new cache."""
    x = np.random.default_rng(0).standard_normal((2, 1, 3, 2, 8), np.float32)
    cache = jax_gqa.KVCache.create(1, 4, 2, 8, np.float32)
    if paged:
        cache = jax_gqa.PagedKVCache.create(2, 2, 2, 8, np.float32, page_table=[[1, 0]])
    step = jax.jit(jax.vmap(jax_gqa.cached_attention, (0, None, None, None), (0, None)))
    expected, shared = step(x, x[0], x[1], cache), jax.device_get((x[0], x[1], cache))
    with jax.set_mesh(mesh_of((2, 4), EXPLICIT)):
        found = step(jax.device_put(x, P("batch")), *place(shared))
    jax.tree.map(np.testing.assert_array_equal, *jax.device_get((found, expected)))


def test_a_cache_split_along_its_length_is_refused():
    sequences = small()
    _, arguments = natural_specs(sequences)
    cache = jax_gqa.KVCache(P(None, None, "batch"), P(), P())
    with pytest.raises(ValueError, match=r"cache\.key may split a cache only over"):
        check(sequences, mesh_of((2, 4), EXPLICIT), (cache, arguments))
