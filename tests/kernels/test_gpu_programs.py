"""What XLA compiles around the GPU kernels: no copy of a token array, and no communication.

The `cross_compiled` tests compile for eight H100s that are not there.
"""

import dataclasses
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
from support.compiled_hlo import collectives, gathered_shapes, kernel_calls
from support.gpu import kernel_targets
from support.gpu.programs import (
    both_families,
    each_family,  # noqa: F401
    empty_kernels,  # noqa: F401
    h100s,  # noqa: F401
    token_movers,
)
from support.sharded import AUTO, EXPLICIT, TOKENS, assert_local

import jax_gqa
from benchmarks.cases import training


def compile_step(attend, inputs, others, output_grad):
    def step(inputs, others, output_grad):
        output, pull_back = jax.vjp(lambda inputs: attend(**inputs, **others), inputs)
        return output, pull_back(output_grad)

    text = jax.jit(step).lower(inputs, others, output_grad).compile().as_text()
    passes = [*map(backends.Backend("gpu", output_grad.dtype).target, kernel_targets.PASSES)]
    assert set(passes[:2]) <= set(kernel_targets.called(text)) <= {*passes, "block_states"}
    return text


def assert_case_moves_no_tokens(case, device):
    sharding = jax.sharding.make_single_device_sharding(device)
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), case.input_shapes()
    )
    others = {"lengths": inputs.lengths, "query_segment_ids": inputs.segment_ids}
    text = compile_step(training.ours(case), inputs.differentiable, others, inputs.output_grad)
    assert not token_movers(text, element={"bfloat16": "bf16", "float16": "f16"}[case.dtype])


every_case = pytest.mark.parametrize("case", training.CASES.values(), ids=training.CASES.keys())


@pytest.mark.gpu
@every_case
def test_benchmark_cases_copy_no_tokens_on_this_gpu(case, default_device):
    assert_case_moves_no_tokens(case, default_device)


@pytest.mark.cross_compiled
@both_families
@every_case
def test_benchmark_cases_copy_no_tokens(case, h100s):  # noqa: F811
    assert_case_moves_no_tokens(case, h100s[0])


@pytest.mark.cross_compiled
@both_families
def test_ungrouped_heads_copy_no_tokens(h100s):  # noqa: F811
    """Some mesh could cut these groups, so they are formed only in lowering."""
    case = dataclasses.replace(next(iter(training.CASES.values())), heads=40, kv_heads=10)
    assert_case_moves_no_tokens(case, h100s[0])


@pytest.mark.cross_compiled
@pytest.mark.parametrize(("dtype", "element"), [(jnp.bfloat16, "bf16"), (np.float32, "f32")])
def test_a_transpose_would_be_seen(h100s, dtype, element):  # noqa: F811
    sharding = jax.sharding.make_single_device_sharding(h100s[0])
    head_major = jax.ShapeDtypeStruct((2, 8, 512, 128), dtype, sharding=sharding)

    def attend(*arrays):
        return jax_gqa.attention(*(x.swapaxes(1, 2) for x in arrays), implementation="native")

    text = jax.jit(attend).lower(*[head_major] * 3).compile().as_text()
    assert token_movers(text, element, least=head_major.size)


def assert_decoding_is_one_call(queries, offset_shape, device):
    def attend(query, key, lengths, offset):
        visible = {"key_value_seq_lengths": lengths, "query_offset": offset}
        if offset_shape is None:
            visible["query_offset"] = 300
        window = (100, 0) if queries > 1 else None
        return jax_gqa.attention(query, key, key, local_window_size=window, **visible)

    sharding = jax.sharding.make_single_device_sharding(device)
    array = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
    tokens = array((4, queries, 32, 128), jnp.bfloat16), array((4, 512, 8, 128), jnp.bfloat16)
    integers = array((4,), np.int32), array(offset_shape or (), np.int32)
    text = jax.jit(attend).lower(*tokens, *integers).compile().as_text()
    assert kernel_targets.called(text) == ["attention_decode"]
    assert not token_movers(text, element=r"\w+")


decoding_calls = pytest.mark.parametrize(
    ("queries", "offset_shape"), [(1, ()), (4, ()), (4, (4,)), (4, None)]
)


@pytest.mark.gpu
@decoding_calls
def test_decoding_is_one_call_on_this_gpu(queries, offset_shape, default_device):
    assert_decoding_is_one_call(queries, offset_shape, default_device)


@pytest.mark.cross_compiled
@decoding_calls
def test_decoding_is_one_call(queries, offset_shape, h100s):  # noqa: F811
    assert_decoding_is_one_call(queries, offset_shape, h100s[0])


LAYERS = {
    "attention": lambda x, w: jax_gqa.attention(x * w[0], x[:, :, :2] + w[1], x[:, :, 2:4] * w[2]),
    "norm": lambda x, w: sum(jax_gqa.rms_norm(x, w[0], residual=x * x)),
    "matmul": lambda x, w: jax_gqa.matmul(x, w),
}


def assert_scan_wastes_nothing(layer, device):
    """Its gradient makes each call once, and stacks what it saves layer by layer."""

    def loss(x, weights):
        x, _ = jax.lax.scan(lambda x, w: (LAYERS[layer](x, w) * x, None), x, weights)
        return x.astype(np.float32).sum()

    sharding = jax.sharding.make_single_device_sharding(device)
    x, weights = (
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)
        for shape in ((1, 512, 8, 64), (3, 64, 64))
    )
    text = jax.jit(jax.grad(loss, (0, 1))).lower(x, weights).compile().as_text()
    assert len(kernel_targets.called(text)) == (3 if layer == "matmul" else 2)
    layouts = re.findall(r"bf16\[3,1,[\d,]*512[\d,]*\]\{([\d,]+)\}", text)
    assert layouts and all(layout.endswith(",0") for layout in layouts)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS)
def test_a_scan_wastes_nothing_on_this_gpu(layer, default_device):
    assert_scan_wastes_nothing(layer, default_device)


@pytest.mark.cross_compiled
@pytest.mark.parametrize("layer", LAYERS)
def test_a_scan_wastes_nothing(layer, h100s):  # noqa: F811
    assert_scan_wastes_nothing(layer, h100s[0])


def compile_sharded(
    h100s,  # noqa: F811
    axis_type,
    heads=32,
    kv_heads=8,
    head_dim=128,
    dtype=jnp.bfloat16,
    **operands,
):
    """`operands` gives the shape, type and spec of further arguments."""
    mesh = Mesh(h100s.reshape(2, 4), ("batch", "head"), axis_types=(axis_type,) * 2)

    def array(shape, dtype=dtype, spec=TOKENS):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    attend = functools.partial(
        jax_gqa.attention, is_causal=True, dropout_rate=0.1, dropout_seed=1, implementation="native"
    )
    query = array((4, 512, heads, head_dim))
    key = array((4, 512, kv_heads, head_dim), spec=TOKENS if kv_heads % 4 == 0 else P("batch"))
    others = {name: array(*described) for name, described in operands.items()}
    return compile_step(attend, {"query": query, "key": key, "value": key}, others, query)


@pytest.mark.cross_compiled
@both_families
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
class TestOnEightGpus:
    @pytest.mark.parametrize("mask", [None, (4, 32), (4, 1)], ids=["plain", "masks", "shared_mask"])
    def test_nothing_moves(self, h100s, axis_type, mask):  # noqa: F811
        """Masks are packed and segments summarised before the kernel, each on its own device."""
        operands = mask and {
            "mask": ((*mask, 512, 512), bool, P("batch", "head" if mask[1] > 1 else None)),
            "query_segment_ids": ((4, 512), np.int32, P("batch")),
        }
        text = compile_sharded(h100s, axis_type, **operands or {})
        assert_local(text, query=(2, 2, 4))
        assert not collectives(text)
        assert not token_movers(text)

    def test_an_odd_head_size_is_padded_in_place(self, h100s, axis_type):  # noqa: F811
        text = compile_sharded(h100s, axis_type, head_dim=124)
        assert_local(text, query=(2, 2, 4, 512, 128))
        assert not collectives(text)

    @pytest.mark.parametrize(("heads", "kv_heads", "local"), [(32, 2, (1, 8)), (40, 10, (5, 2))])
    def test_shards_that_cut_a_group(self, h100s, axis_type, heads, kv_heads, local):  # noqa: F811
        text = compile_sharded(h100s, axis_type, heads, kv_heads)
        assert_local(text, query=(2, *local), key=(2, local[0]))

    def test_whole_groups_where_the_mesh_could_cut_them(self, h100s, axis_type):  # noqa: F811
        text = compile_sharded(h100s, axis_type, heads=24, kv_heads=12)
        assert_local(text, query=(2, 3, 2))
        assert not collectives(text)
        assert not token_movers(text)

    def test_one_kv_head(self, h100s, axis_type):  # noqa: F811
        assert_local(compile_sharded(h100s, axis_type, kv_heads=1), query=(2, 1, 8), key=(2, 1))


@pytest.mark.cross_compiled
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_nothing_moves_in_float32(h100s, axis_type):  # noqa: F811
    text = compile_sharded(h100s, axis_type, dtype=np.float32)
    assert_local(text, query=(2, 2, 4))
    assert not collectives(text)
    assert not token_movers(text, "f32", least=2 * 512 * 2 * 128)  # one device's keys


@pytest.mark.cross_compiled
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_a_sequence_over_eight_gpus_gathers_only_keys_and_values(h100s, axis_type):  # noqa: F811
    def compiled(devices):
        mesh = Mesh(devices, ("tokens",), axis_types=(axis_type,))
        sharding = NamedSharding(mesh, P(None, "tokens"))
        query, key = (
            jax.ShapeDtypeStruct((1, 8192, heads, 128), jnp.bfloat16, sharding=sharding)
            for heads in (32, 2)
        )

        def step(*tokens):
            options = {"is_causal": True, "dropout_rate": 0.1, "dropout_seed": 1}
            output, pull_back = jax.vjp(functools.partial(jax_gqa.attention, **options), *tokens)
            return output, pull_back(tokens[0])

        return jax.jit(step).lower(query, key, key).compile()

    one, eight = compiled(h100s[:1]), compiled(h100s)
    text, keys = eight.as_text(), 8192 * 2 * 128
    assert collectives(text) <= {"all-gather", "all-reduce", "reduce-scatter"}
    assert {math.prod(shape) for shape in gathered_shapes(text)} - {keys // 8} == {keys}
    assert [x["query"] for _, x in kernel_calls(text)] == [(1, 1, 2, 16, 1024, 128)] * 2
    assert not token_movers(text, least=2 * keys)  # a device's queries
    memory = [x.memory_analysis() for x in (one, eight)]
    assert memory[0].argument_size_in_bytes == 8 * memory[1].argument_size_in_bytes
    # Whole on each device: k, v, their gradients, and those in float32 as they are summed.
    assert memory[1].temp_size_in_bytes < memory[0].temp_size_in_bytes / 8 + 16 * keys
