"""What XLA compiles for a donated cache: no copy of it, and on a GPU no kernel but ours.

The `cross_compiled` tests compile for eight H100s that are not there.
"""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import backends
from support.compiled_hlo import collectives
from support.gpu import kernel_targets
from support.gpu.programs import both_families, each_family, empty_kernels, h100s  # noqa: F401
from support.sharded import AUTO, EXPLICIT

import jax_gqa
from jax_gqa._cache.api import cached_attention_packed

# A shard of a layer must dwarf the workspace for split keys, whose size is fixed.
B, N, K, L, C, D = 4, 16, 4, 3, 2**19, 128

both_layouts = pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])


def alone(attend, cache, query, key):
    return attend(query, key, key, cache, layer=1)


def over_layers_and_steps(attend, cache, query, key):
    def one_layer(carry, layer):
        return attend(carry[0], key, key, carry[1], layer=layer), None

    def one_step(carry, _):
        return jax.lax.scan(one_layer, carry, jnp.arange(L))

    return jax.lax.scan(one_step, (query, cache), length=5)[0]


def unrelated_steps(attend, cache, query, key):
    """Only the cache says that the first must end before the second begins."""
    first, cache = alone(attend, cache, query, key)
    second, cache = alone(attend, cache, query, key)
    return first + second, cache


def steps_with_other_lengths(attend, cache, query, key):
    """Two batches that share a pool: only the keys and values lead from one step to the other."""
    first, used = alone(attend, cache, query, key)
    second, used = alone(attend, used.replace(lengths=cache.lengths + 64), query, key)
    return first + second, used


def compile_program(program, devices, where, paged, backend, count=2):
    """(the compiled program, the bytes of one device's keys)"""
    grid = np.reshape(devices[:1], (1, 1)) if where == "one" else np.reshape(devices, (2, 4))
    mesh = Mesh(
        grid, ("batch", "head"), axis_types=(EXPLICIT if where == "explicit" else AUTO,) * 2
    )
    batch = None if paged else "batch"

    def array(shape, *spec, dtype=backend.dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))

    lengths = array((B, L), batch, dtype=np.int32)
    if paged:
        stored = array((K, L, B * C // 16, 16, D), "head")
        cache = jax_gqa.PagedKVCache(stored, stored, lengths, array((B, C // 16), dtype=np.int32))
    else:
        stored = array((B, K, L, C, D), "batch", "head")
        cache = jax_gqa.KVCache(stored, stored, lengths)
    arguments = (cache, *(array((B, count, heads, D), batch, None, "head") for heads in (N, K)))
    attend = functools.partial(
        jax_gqa.cached_attention,
        rotary=jax_gqa.Rotary(*np.ones((2, 8, D // 2), np.float32)),
        implementation=backend.implementation,
    )
    function = functools.partial(program, attend)
    if where == "shard_map":
        specs = jax.tree.map(lambda x: x.sharding.spec, arguments)
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[1::-1])
    compiled = backend.jit(function, donate_argnums=0).lower(*arguments).compile()
    if backend.kind == "gpu":
        (reader,) = set(kernel_targets.called(compiled.as_text())) - {"cache_append"}
        assert reader in kernel_targets.readers_of_a_long_cache(count, backend.dtype)
    return compiled, math.prod(stored.sharding.shard_shape(stored.shape)) * stored.dtype.itemsize


def assert_in_place(compiled, key_bytes, allowed_collectives=frozenset()):
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= 2 * key_bytes
    assert memory.temp_size_in_bytes < key_bytes / L / 2  # not even one layer's keys
    assert collectives(compiled.as_text()) <= allowed_collectives


def xla_widens_the_cache(backend, where):
    """Before JAX 0.11, XLA's scatter on a CPU converts a whole bfloat16 array."""
    by_scatter = where == "auto" or backend.kind == "plain"
    return by_scatter and backend.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 11)


@both_layouts
@pytest.mark.parametrize("where", ["one", "auto", "explicit", "shard_map"])
@pytest.mark.parametrize("program", [alone, over_layers_and_steps])
def test_a_donated_cache_is_not_copied(program, where, paged):
    backend = (
        backends.CPU
        if xla_widens_the_cache(backends.CPU_BFLOAT16, where)
        else backends.CPU_BFLOAT16
    )
    assert_in_place(*compile_program(program, jax.devices("cpu"), where, paged, backend))


@both_layouts
def test_plain_jax_copies_nothing_either(paged):
    backend = (
        backends.PLAIN
        if xla_widens_the_cache(backends.PLAIN_BFLOAT16, "one")
        else backends.PLAIN_BFLOAT16
    )
    assert_in_place(
        *compile_program(over_layers_and_steps, jax.devices("cpu"), "one", paged, backend)
    )


@both_layouts
@pytest.mark.parametrize("where", ["one", "auto", "explicit", "shard_map"])
@pytest.mark.parametrize("backend", [backends.CPU_BFLOAT16, backends.PLAIN], ids=str)
def test_steps_with_other_lengths_take_turns(backend, where, paged):
    backend = backends.CPU if xla_widens_the_cache(backend, where) else backend
    program = compile_program(steps_with_other_lengths, jax.devices("cpu"), where, paged, backend)
    agrees_on_trips = backend.kind == "plain" and where == "auto"
    assert_in_place(*program, allowed_collectives={"all-reduce"} if agrees_on_trips else set())


def test_unrelated_steps_take_turns():
    assert_in_place(
        *compile_program(unrelated_steps, jax.devices("cpu"), "one", False, backends.CPU)
    )


def test_a_copy_would_be_seen():
    def keeps_the_old_keys(attend, cache, query, key):
        output, new = alone(attend, cache, query, key)
        old_output, _ = alone(attend, cache, output, 2 * key)
        return old_output, new

    compiled = compile_program(keeps_the_old_keys, jax.devices("cpu"), "one", False, backends.CPU)
    with pytest.raises(AssertionError, match="temp_size"):
        assert_in_place(*compiled)


every_program = pytest.mark.parametrize(
    "program", [alone, over_layers_and_steps, unrelated_steps, steps_with_other_lengths]
)


@pytest.mark.gpu
@both_layouts
@every_program
def test_a_donated_cache_is_not_copied_on_this_gpu(program, paged, default_device):
    assert_in_place(*compile_program(program, [default_device], "one", paged, backends.GPU))


@pytest.mark.cross_compiled
@both_layouts
@pytest.mark.parametrize("where", ["one", "auto", "explicit", "shard_map"])
class TestOnH100s:
    @every_program
    def test_decoding(self, h100s, program, where, paged):  # noqa: F811
        assert_in_place(*compile_program(program, h100s, where, paged, backends.GPU))

    @both_families
    def test_prefill(self, h100s, where, paged):  # noqa: F811
        assert_in_place(*compile_program(alone, h100s, where, paged, backends.GPU, count=200))

    @pytest.mark.parametrize("count", [2, 200])
    def test_float32(self, h100s, count, where, paged):  # noqa: F811
        assert_in_place(*compile_program(alone, h100s, where, paged, backends.GPU_TF32, count))

    def test_plain_jax(self, h100s, where, paged):  # noqa: F811
        backend = backends.Backend("plain", backends.BFLOAT16)
        compiled = compile_program(over_layers_and_steps, h100s, where, paged, backend)
        assert_in_place(*compiled, allowed_collectives={"all-reduce"} if where == "auto" else set())


def launches(text):
    """The program's instructions that do work on the device. One of ours goes by its handler."""
    entry = text[text.index("\nENTRY") :]
    found = re.findall(r"^ +(?:ROOT )?\S+ = .*? ([a-z-]+)\((.*)", entry, re.MULTILINE)
    free = ("parameter", "constant", "bitcast", "get-tuple-element", "tuple")
    ours = re.compile(r'"jax_gqa_(\w+)_v\d+"')
    return [(ours.findall(rest) or [op])[0] for op, rest in found if op not in free]


@pytest.fixture(
    params=[
        pytest.param("this_gpu", marks=pytest.mark.gpu),
        pytest.param("h100", marks=pytest.mark.cross_compiled),
        pytest.param("h100_portable", marks=pytest.mark.cross_compiled),
    ]
)
def one_gpu(request, default_device, monkeypatch):
    if request.param == "h100_portable":
        monkeypatch.setenv("JAX_GQA_KERNELS", "portable")
    device = default_device if request.param == "this_gpu" else request.getfixturevalue("h100s")[0]
    return jax.sharding.make_single_device_sharding(device)


@both_layouts
@pytest.mark.parametrize(("count", "reader"), [(1, "decode"), (4, "decode"), (200, "forward")])
@pytest.mark.parametrize("form", ["bare", "options", "packed"])
def test_a_step_is_two_launches(one_gpu, form, count, reader, paged):
    def array(*shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=one_gpu)

    integers = functools.partial(array, dtype=np.int32)
    cache = jax_gqa.KVCache(*[array(B, K, L, 512, D)] * 2, integers(B, L))
    if paged:
        cache = jax_gqa.PagedKVCache(*[array(K, L, 99, 16, D)] * 2, integers(B, L), integers(B, 32))
    heads = {"packed": N + 2 * K} if form == "packed" else {"query": N, "key": K, "value": K}
    traced = {name: array(B, count, size, D) for name, size in heads.items()}
    known = {}
    if form == "options":
        known = {"local_window_size": 100, "softcap": 30.0, "scale": 0.1}
        traced |= {
            "rotary": jax_gqa.Rotary(*[array(512, D // 4)] * 2),
            "positions": integers(B, count),
            "new_lengths": integers(B),
        }
    attend = cached_attention_packed if form == "packed" else jax_gqa.cached_attention

    def step(cache, layer, traced):
        return attend(cache=cache, layer=layer, **traced, **known, implementation="native")

    text = jax.jit(step, donate_argnums=0).lower(cache, integers(), traced).compile().as_text()
    assert launches(text) == ["cache_append", backends.GPU.target(reader)]


def compile_packed(program, backend, paged, sharding, **options):
    """(the program's memory, the bytes of the keys' scales, those of the whole cache)"""
    stored = jnp.float8_e4m3fn if backend.kind == "gpu" else np.int8  # see compat.cpu_widens

    def arguments():
        cache = jax_gqa.KVCache.create(B, C, K, 64, stored, layers=L, circular=True)
        if paged:
            table = np.zeros((B, 64), np.int32)
            cache = jax_gqa.PagedKVCache.create(
                2**15, 16, K, 64, stored, page_table=table, layers=L
            )
        return cache, jnp.zeros((24, K, 64), backend.dtype), jnp.zeros(B + 1, np.int32)

    def function(cache, x, starts):
        given = {"local_window_size": 9, "layer": 1, "implementation": backend.implementation}
        attend = functools.partial(jax_gqa.cached_attention, token_starts=starts, **given)
        return program(attend, cache, x, starts)

    types = jax.tree.map(lambda x: x.update(sharding=sharding), jax.eval_shape(arguments))
    whole = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(types[0]))
    compiled = backend.jit(function, **options).lower(*types).compile()
    return compiled.memory_analysis(), 4 * types[0].key_scale.size, whole


def reads_then_appends(attend, cache, x, _):
    """Only the cache says that the first must end before the second begins."""
    first, cache = attend(x, None, None, cache)
    second, cache = attend(x, x, x, cache)
    return first + second, cache


def edits(_, cache, x, starts):
    cache = cache.keep(x[:B, 0] > 0).select(starts[:B])
    return cache.copy_pages(starts[:2], starts[3:]) if hasattr(cache, "page_table") else cache


def only_reads(attend, cache, x, _):
    return attend(x, None, None, cache)[0]


def assert_serves_in_place(program, *arguments):
    """A cache that is only read need not be donated."""
    donated = () if program is only_reads else 0
    memory, scales, whole = compile_packed(program, *arguments, donate_argnums=donated)
    assert memory.alias_size_in_bytes >= whole or program is only_reads
    assert memory.temp_size_in_bytes < scales / 2


@both_layouts
@pytest.mark.parametrize(
    ("program", "backend"),
    [(x, backends.CPU) for x in (reads_then_appends, edits, only_reads)]
    + [(reads_then_appends, backends.PLAIN)],
)
def test_an_8_bit_cache_is_not_copied(program, backend, paged):
    assert_serves_in_place(program, backend, paged, None)


@both_layouts
@pytest.mark.parametrize("program", [reads_then_appends, edits, only_reads])
def test_an_8_bit_cache_is_not_copied_on_a_gpu(one_gpu, program, paged):
    assert_serves_in_place(program, backends.GPU, paged, one_gpu)


def test_plain_jax_does_not_pad_packed_tokens():
    batch, x = 256, jax.ShapeDtypeStruct((8192, 1, 64), np.float32)
    cache = jax.eval_shape(lambda: jax_gqa.KVCache.create(batch, 8192, 1, 64, np.float32))
    step = functools.partial(jax_gqa.cached_attention, implementation="xla")
    lowered = jax.jit(step, donate_argnums=3).lower(x, x, x, cache, token_starts=np.arange(257))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < batch * x.size * 4 / 4


@pytest.mark.parametrize("stored", [np.float32, np.int8])
def test_vmap_over_donated_caches_copies_neither_them_nor_a_shared_table(stored):
    def create(_):
        return jax_gqa.KVCache.create(3, 4096, 1, 64, stored)

    def attend(cache, x, table):
        return jax_gqa.cached_attention(
            x, x, x, cache, score_mod=lambda score, b, h, i, j: score + table[i % 8, j]
        )

    caches = jax.eval_shape(jax.vmap(jax.vmap(create)), np.zeros((2, 4)))
    arrays = np.zeros((2, 4, 3, 1, 1, 64), np.float32), np.zeros((8, 4096), np.float32)
    step = jax.jit(jax.vmap(jax.vmap(attend, (0, 0, None)), (0, 0, None)), donate_argnums=0)
    assert_in_place(step.lower(caches, *arrays).compile(), caches.key.size)


@both_layouts
@pytest.mark.parametrize("appends", [False, True])
def test_vmap_over_queries_does_not_copy_their_one_cache(paged, appends):
    key, lengths = jax.ShapeDtypeStruct((1, 1, 4096, 64), np.float32), np.int32([5])
    table = [np.int32([[0]])] * paged
    cache = (jax_gqa.PagedKVCache if paged else jax_gqa.KVCache)(key, key, lengths, *table)
    queries = np.zeros((4, 1, 1, 1, 64), np.float32)
    new = queries[0] if appends else None
    step = jax.vmap(jax_gqa.cached_attention, (0, None, None, None), (0, None))
    compiled = jax.jit(step, donate_argnums=3).lower(queries, new, new, cache).compile()
    assert_in_place(compiled, 4 * key.size)
