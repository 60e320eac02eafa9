"""What XLA compiles for the ONNX operator and the chat example: no copy of a cache or a token."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.gpu import kernel_targets
from support.gpu.programs import empty_kernels, h100s  # noqa: F401
from support.tiny_models import SMALL

import jax_gqa
from examples import generation

# The cache must dwarf the workspace for split keys, whose size is fixed.
HEADS, KV_HEADS, HEAD_DIM, CAPACITY = 8, 2, 64, 2**17


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("h100", marks=pytest.mark.cross_compiled),
        pytest.param("h100_portable", marks=pytest.mark.cross_compiled),
    ]
)
def placed(request, default_device, monkeypatch):
    """Puts a pytree of shapes on the device to compile for."""
    if request.param == "h100_portable":
        monkeypatch.setenv("JAX_GQA_KERNELS", "portable")
    device = request.getfixturevalue("h100s")[0] if "h100" in request.param else default_device
    sharding = jax.sharding.make_single_device_sharding(device)
    return functools.partial(
        jax.tree.map, lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    )


def writers(program, elements):
    """The instructions, kernel calls aside, that write an array of at least so many elements."""
    free = ("parameter", "bitcast", "get-tuple-element", "tuple", "while")
    return [
        line.strip()[:200]
        for line, shape, operation in re.findall(
            r"^(.* = \(?\w+\[([\d,]+)\].*? ([a-z-]+)\(.*)$", program.as_text(), re.MULTILINE
        )
        if math.prod(map(int, shape.split(","))) >= elements
        and operation not in free
        and '"jax_gqa_' not in line
    ]


def readers(program, name):
    """The instructions that read the array whose name matches, or a bitcast of it."""
    found = []
    for line in re.findall(rf"^.* = .*\(.*%{name}[,)].*$", program.as_text(), re.MULTILINE):
        alias = re.match(r" *%(\S+) = \S+ bitcast\(", line)
        found += readers(program, re.escape(alias[1])) if alias else [line]
    return found


def assert_updated_in_place(program, key):
    memory, key_bytes = program.memory_analysis(), key.size * key.dtype.itemsize
    assert memory.alias_size_in_bytes >= 2 * key_bytes
    assert memory.temp_size_in_bytes < key_bytes / 2
    assert not writers(program, key.size)


def is_for_the_cpu(program):
    return program.output_shardings[0].device_set == {jax.devices("cpu")[0]}


def assert_calls_its_kernels(program, tokens):
    readers = {"attention_forward"}
    if not is_for_the_cpu(program):
        readers = kernel_targets.readers_of_a_long_cache(tokens, jnp.bfloat16)
    called = set(kernel_targets.called(program.as_text()))
    assert called in [{"cache_append", reader} for reader in readers]


def compile_onnx(placed, tokens, do_rotary, donated=("past_key", "past_value")):
    def attend(query, past_key, past_value, seqlens_k, total, cos, sin):
        return jax_gqa.group_query_attention(
            *(query, None, None, past_key, past_value, seqlens_k, total, cos, sin),
            num_heads=HEADS,
            kv_num_heads=KV_HEADS,
            do_rotary=do_rotary,
            implementation="native",
        )

    array = jax.ShapeDtypeStruct
    packed = array((3, tokens, (HEADS + 2 * KV_HEADS) * HEAD_DIM), jnp.bfloat16)
    past = array((3, KV_HEADS, CAPACITY, HEAD_DIM), jnp.bfloat16)
    table = array((CAPACITY, HEAD_DIM // 2), np.float32)
    arguments = (packed, past, past, array((3,), np.int32), array((1,), np.int32), table, table)
    return jax.jit(attend, donate_argnames=donated).lower(*placed(arguments)).compile(), past


@pytest.mark.parametrize("do_rotary", [False, True])
@pytest.mark.parametrize("tokens", [1, 256])
def test_onnx_copies_neither_a_donated_past_nor_packed_tokens(placed, tokens, do_rotary):
    program, past = compile_onnx(placed, tokens, do_rotary)
    assert_calls_its_kernels(program, tokens)
    assert_updated_in_place(program, past)
    # For the CPU, XLA moves an axis of length 1 with a copy, which here is of one token.
    if tokens > 1 or not is_for_the_cpu(program):
        assert {'"jax_gqa_' in line for line in readers(program, r"query[.\d]*")} == {True}


def test_the_copy_of_a_past_that_is_not_donated_is_seen(placed):
    program, past = compile_onnx(placed, 1, False, donated=())
    assert writers(program, past.size)


@pytest.mark.parametrize("paged", [False, True])
def test_a_vector_that_a_function_reads_is_not_copied_for_each_sequence(placed, paged):
    batch, page_size = 16, 256

    def create():
        sizes, pages = (KV_HEADS, HEAD_DIM, jnp.bfloat16), CAPACITY // page_size
        if not paged:
            return jax_gqa.KVCache.create(batch, CAPACITY, *sizes)
        table = jnp.zeros((batch, pages), np.int32)
        return jax_gqa.PagedKVCache.create(pages, page_size, *sizes, page_table=table)

    def attend(cache, query, key, weight):
        def score_mod(score, b, h, i, j):
            return score + weight[j]

        return jax_gqa.cached_attention(
            query, key, key, cache, score_mod=score_mod, implementation="native"
        )

    tokens = [
        jax.ShapeDtypeStruct((batch, 1, x, HEAD_DIM), jnp.bfloat16) for x in (HEADS, KV_HEADS)
    ]
    arguments = jax.eval_shape(create), *tokens, jax.ShapeDtypeStruct((CAPACITY,), np.float32)
    program = jax.jit(attend, donate_argnums=0).lower(*placed(arguments)).compile()
    assert not writers(program, batch * CAPACITY)


@pytest.mark.parametrize("tokens", [1, 256])
def test_vmap_updates_donated_caches_in_place(placed, tokens):
    def create(_):
        return jax_gqa.KVCache.create(3, CAPACITY, KV_HEADS, HEAD_DIM, jnp.bfloat16)

    def attend(cache, x):
        return jax_gqa.cached_attention(x, x, x, cache, implementation="native")

    caches = jax.eval_shape(jax.vmap(create), np.zeros(2))
    x = jax.ShapeDtypeStruct((2, 3, tokens, KV_HEADS, HEAD_DIM), jnp.bfloat16)
    program = jax.jit(jax.vmap(attend), donate_argnums=0).lower(*placed((caches, x))).compile()
    assert_updated_in_place(program, caches.key)


@pytest.mark.parametrize("tokens", [1, 256])
def test_the_chat_model_scans_over_layers_without_copying_its_cache(placed, tokens):
    model = dataclasses.replace(SMALL, dtype="bfloat16")

    def state():
        step_input = jnp.zeros((1, tokens), np.int32), jnp.ones(1, np.int32), 0.0, jax.random.key(0)
        return model.rotary(), model.empty_cache(1, CAPACITY), *step_input

    arguments = placed((model.weight_shapes(), *jax.eval_shape(state)))
    program = generation.step.lower(model, *arguments).compile()
    cache = arguments[2]
    assert_calls_its_kernels(program, tokens)
    assert_updated_in_place(program, cache.key)
    assert not writers(program, cache.key.size // model.layers)  # nor is one layer sliced out
