"""The serving features on meshes, and under vmap and export."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import backends
from support.attention import models
from support.attention.problems import cases
from support.cache.model import FLOAT8, INT8, Model
from support.compiled_hlo import collectives
from support.sharded import AUTO, EXPLICIT, mesh_of, on_both_meshes

import jax_gqa
from jax_gqa import KVCache, PagedKVCache

SMALL = {"B": 4, "N": 8, "K": 4, "D": 8, "return_residual": True}
POOL = {"page_size": 4, "stored": FLOAT8, "layers": 2, "rotary": (4, False, False), "sinks": True}
RING = {"circular": True, "capacity": 9, "local_window_size": (4, 0), "stored": INT8, "fixed": 2}
LATENT = {"latent": True, "Dv": 4, "stored": INT8}


def specs_of(model, arguments, batch="batch"):
    """Of the cache and the arguments. A pool and its tokens are split over heads alone."""
    batch = None if model.page_size else batch

    def of_field(path, x):
        if "lengths" in str(path) or "oldest" in str(path) or "table" in str(path):
            return P(batch)
        return P("head") if model.page_size or x.ndim == 2 else P(batch, "head")

    tokens = P(None, "head") if "token_starts" in arguments else P(batch, None, "head")
    special = dict.fromkeys(model.shapes, tokens) | {"sinks": P("head")}
    special |= dict.fromkeys(("new_lengths", "new_valid"), P(batch))
    specs = jax.tree.map_with_path(lambda path, _: special.get(path[0].key, P()), arguments)
    return jax.tree.map_with_path(of_field, model.cache), specs


def put_on(mesh, model, moves=frozenset(), manual=False, batch="batch"):
    """From now on the model's steps run there, and leave each field where it was."""

    def attend(cache, arguments):
        if not manual:
            return model.attend(cache, arguments)
        specs = specs_of(model, arguments)
        out_specs = specs[1]["query"], specs[0]
        return jax.shard_map(model.attend, mesh=mesh, in_specs=specs, out_specs=out_specs)(
            cache, arguments
        )

    def run(cache, arguments):
        shardings = jax.tree.map(
            lambda x: NamedSharding(mesh, x), specs_of(model, arguments, batch)
        )
        placed = jax.device_put((cache, arguments), shardings)
        compiled = program.lower(*placed).compile()
        assert collectives(compiled.as_text()) <= moves
        results, cache = compiled(*placed)
        for field, wanted in zip(*map(jax.tree.leaves, (cache, shardings[0])), strict=True):
            assert field.sharding.is_equivalent_to(wanted, field.ndim)
        return results, cache

    program, model.run = model.backend.jit(attend), run
    return model


@pytest.mark.parametrize("where", ["auto", "explicit", "shard_map"])
@cases(pool=("token_starts", POOL), ring=("new_valid", RING))
def test_nothing_moves_on_a_mesh(where, case):
    (form, options), mesh = case, mesh_of((2, 4), EXPLICIT if where == "explicit" else AUTO)
    model = put_on(mesh, Model(backends.CPU, **SMALL, **options), manual=where == "shard_map")
    for _ in range(3):
        model.step([5, 0, 2, 4], 5, form)
    model.step([5, 0, 2, 1], 5, form, read_only=True)


@cases(
    ring=(EXPLICIT, RING | {"model": models.t5}),
    pool=(EXPLICIT, {"page_size": 4, "model": models.nonlinear}),
    auto=(AUTO, {"model": models.nonlinear}),
)
def test_functions_on_a_mesh(case):
    model = Model(backends.CPU, **SMALL, **case[1])
    put_on(mesh_of((2, 4), case[0]), model, {"all-gather", "all-reduce"})
    for _ in range(4):
        model.step([5, 0, 2, 4], 5)


def test_packed_tokens_beside_a_contiguous_cache_on_a_mesh():
    def step(axis_type, batch, moves=frozenset()):
        model = Model(backends.CPU, **SMALL, **LATENT)
        model.given["implementation"] = None
        put_on(mesh_of((2, 4), axis_type), model, moves, batch=batch)
        model.step([5, 0, 2, 4], 5, "token_starts")

    step(EXPLICIT, None)
    with pytest.warns(jax_gqa.FallbackWarning, match="would gather a KVCache"):
        step(AUTO, None, {"all-reduce"})
    with pytest.raises(ValueError, match="token_starts needs a cache that is not split over"):
        step(EXPLICIT, "batch")


def edited(cache):
    cache = cache.keep(np.tile([False, True, True], (4, 1))).select([3, 0, 0, 2])
    cache = cache.copy_pages([0, 1], [1, 2]) if isinstance(cache, PagedKVCache) else cache
    return cache.drop(1), cache.admits(1, local_window_size=4)


def assert_same_bytes(found, wanted):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for x, y in zip(*map(jax.tree.leaves, jax.device_get((found, wanted))), strict=True):
        assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())


@on_both_meshes
@cases(pool=POOL, ring=RING)
def test_methods_on_a_mesh(axis_type, case):
    model, mesh = Model(backends.CPU, **SMALL, **case), mesh_of((2, 4), axis_type)
    model.step([5, 0, 2, 4], 5)
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, x), specs_of(model, {})[0])
    found = jax.jit(edited)(jax.device_put(model.cache, shardings))
    assert_same_bytes(found, jax.jit(edited)(model.cache))
    assert found[0].key.sharding.is_equivalent_to(shardings.key, model.cache.key.ndim)


@on_both_meshes
def test_new_fields_are_sharded_as_the_keys(axis_type):
    split = NamedSharding(mesh_of((2, 4), axis_type), P("batch", "head", None, None))
    create = functools.partial(KVCache.create, 2, 6, 4, 8, INT8, sharding=split, latent=True)
    leaves = jax.tree.leaves([create(circular=True), create(key_scale=2.0)])
    shards = [x.sharding.shard_shape(x.shape) for x in leaves]
    assert shards == [(1, 1, 6, 8), (1,), (1, 1, 6), (1,), (1, 1, 6, 8), (1,), (1, 1)]


@cases(
    loop=("token_starts", POOL),
    one_batch=("new_valid", LATENT | {"circular": True, "local_window_size": (4, 0)}),
    functions=("new_lengths", {"model": models.nonlinear}),
)
def test_vmap_over_caches(case):
    form, model = case[0], Model(backends.CPU, **SMALL, **case[1])
    attend = backends.CPU.jit(jax.vmap(lambda x, y, z: model.attend(x, z | y), (0, 0, None)))

    def run(cache, arguments):
        """The second of two, of which the first is empty and idle."""
        own = {name: arguments[name] for name in (*model.shapes, form)}
        both = jax.tree.map(lambda x: np.stack([np.zeros_like(x), x]), (cache, own))
        return jax.tree.map(lambda x: x[1], jax.device_get(attend(*both, arguments)))

    model.run = run
    model.step([5, 0, 2, 4], 5, form)
    model.step([1, 0, 2, 3], 5, form, read_only=True)


def test_an_exported_step_keeps_the_kind_of_its_cache():
    model = Model(backends.CPU, **SMALL, **RING, latent=True, Dv=4)
    export = jax.export.export(jax.jit(model.attend), disabled_checks=jax_gqa.export_checks())
    exported = export(model.cache, model.arguments([0] * 4, 5, "token_starts")[0])
    model.run = jax.jit(jax.export.deserialize(exported.serialize()).call)
    model.step([5, 0, 2, 4], 5, "token_starts")


def test_a_read_only_call_returns_the_very_arrays():
    x, cache = np.ones((1, 1, 1, 8), np.float32), KVCache.create(1, 4, 1, 8, INT8)
    _, same = jax_gqa.cached_attention(x, None, None, cache, is_causal=False)
    assert same.key is cache.key and same.key_scale is cache.key_scale


@backends.only(backends.PLAIN, backends.CPU)
@cases(pool=("token_starts", POOL), ring=("new_valid", RING))
def test_nothing_is_promoted(backend, case):
    form, model = case[0], Model(backend, **SMALL, **case[1])
    arguments, _ = model.arguments([0] * 4, 5, form)
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        lowered = jax.jit(lambda *x: edited(model.attend(*x)[1])[0]).lower(model.cache, arguments)
    types = [[x.dtype for x in jax.tree.leaves(y)] for y in (lowered.out_info, model.cache)]
    assert types[0] == types[1]
