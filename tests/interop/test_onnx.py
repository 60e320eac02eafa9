"""`group_query_attention` against ONNX Runtime itself, and on what it must refuse."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import backends
from support.backends import CPU, CPU_BFLOAT16, GPU, GPU_FLOAT16, ONE_OF_EACH, PLAIN
from support.cache import onnx_cases, onnx_oracle
from support.sharded import EXPLICIT, mesh_of

import jax_gqa

SEEDS = {PLAIN: (0, 1), CPU: (0, 1, 2, 3), CPU_BFLOAT16: (4,), GPU: (0, 1), GPU_FLOAT16: (2, 3)}
RUNS = [
    pytest.param(*each.values, seed, id=f"{each.id}-{seed}", marks=each.marks)
    for each in backends.params(SEEDS)
    for seed in SEEDS[each.values[0]]
]


def operator(backend, **attributes):
    implementation = "xla" if backend.kind == "plain" else "native"
    return functools.partial(
        jax_gqa.group_query_attention, implementation=implementation, **attributes
    )


def run_ours(backend, call, poison=True):
    """`poison` puts NaN in every slot of the past that holds no token."""
    traced, static = dict(call.inputs), {}
    if poison and traced["past_key"] is not None:
        slots = np.arange(traced["past_key"].shape[2])[:, None]
        unused = slots >= (call.lengths - call.new_lengths)[:, None, None, None]
        for name in ("past_key", "past_value"):
            traced[name] = np.where(unused, np.nan, traced[name]).astype(backend.dtype)
    if call.total_form != "traced":
        total = traced.pop("total_sequence_length")
        static["total_sequence_length"] = total if call.total_form == "static" else None
    return backend.jit(operator(backend, **call.attributes, **static))(**traced)


def assert_rows_agree(ours, theirs, what):
    """Each row's RMS error is within a few roundings of the row's size."""
    assert ours.shape == theirs.shape, what
    # The oracle is float32, so in that type both sides round at every step.
    allowed = (2 if ours.itemsize == 2 else 32) * float(jnp.finfo(ours.dtype).eps)
    error = np.linalg.norm(ours.astype(np.float32) - theirs, axis=-1)
    np.testing.assert_array_less(error, allowed * np.linalg.norm(theirs, axis=-1), err_msg=what)


@pytest.mark.parametrize("situation", onnx_cases.SITUATIONS)
@pytest.mark.parametrize(("backend", "seed"), RUNS, indirect=["backend"])
def test_agrees_with_onnx_runtime(backend, seed, situation):
    call = onnx_cases.draw(situation, seed, backend.dtype, backend.head_dim)
    expected = onnx_oracle.group_query_attention(call.inputs, call.attributes)
    results = map(np.asarray, run_ours(backend, call))
    for name, ours, theirs in zip(onnx_oracle.OUTPUTS[:3], results, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, backend.dtype)
        for b, count in enumerate(call.new_lengths if name == "output" else call.lengths):
            valid = (x[b, ..., :count, :].reshape(-1, backend.head_dim) for x in (ours, theirs))
            assert_rows_agree(*valid, f"{name}[{b}] with {call.attributes}")


def resident(length, capacity, attributes):
    """How many slots of the present are specified."""
    while length > capacity:
        length -= capacity - attributes["local_window_size"] + 1
    return length


def assert_agrees(backend, call, expected):
    results = [np.asarray(x) for x in run_ours(backend, call, poison=False)]
    assert [x.shape for x in results] == [x.shape for x in expected]
    for name, ours, theirs in zip(onnx_oracle.OUTPUTS, results, expected, strict=False):
        assert ours.dtype == (backend.dtype if theirs.dtype == np.float32 else theirs.dtype)
        for b, count in enumerate(call.lengths if "present" in name else call.new_lengths):
            count = resident(count, ours.shape[-2], call.attributes)
            width = backend.head_dim if name == "output" else ours.shape[-1]
            valid = [x[b, ..., :count, :].reshape(-1, width) for x in (ours, theirs)]
            if theirs.dtype == np.float32:
                assert_rows_agree(*valid, f"{name}[{b}]")
            else:
                np.testing.assert_array_equal(*valid, f"{name}[{b}]")


@pytest.mark.filterwarnings("error::jax_gqa.FallbackWarning")
@pytest.mark.parametrize("case", onnx_cases.FEATURED)
@backends.only(CPU, GPU_FLOAT16)
def test_every_input_agrees_with_onnx_runtime(backend, case):
    call = onnx_cases.featured(case, backend.dtype, backend.head_dim)
    assert_agrees(backend, call, onnx_oracle.group_query_attention(call.inputs, call.attributes))


@pytest.mark.parametrize("case", ["chunks", "int8"])
@backends.only(PLAIN)
def test_so_does_plain_jax(backend, case):
    test_every_input_agrees_with_onnx_runtime(backend, case)


@backends.only(CPU)
def test_a_dead_channel_or_head_may_have_a_scale_of_zero(backend):
    call = onnx_cases.featured("int8", backend.dtype, backend.head_dim)
    call.inputs["k_scale"][..., 3] = call.inputs["v_scale"][..., 5] = 0
    call.inputs["k_scale"][:, 1] = 0
    assert_agrees(backend, call, onnx_oracle.group_query_attention(call.inputs, call.attributes))


@backends.only(CPU)
def test_norms_come_before_the_rotation(backend):
    """ONNX Runtime's CPU provider refuses the weights, so it gets the heads normalised."""
    call = onnx_cases.featured("positions-prompt", backend.dtype, backend.head_dim)
    inputs, random = dict(call.inputs), np.random.default_rng(0)
    for name, epsilon in ("query", 0.5), ("key", 2.0):
        weight = random.standard_normal(backend.head_dim, np.float32)
        heads = inputs[name].reshape(-1, backend.head_dim)
        heads = heads / np.sqrt(np.square(heads).mean(-1, keepdims=True) + epsilon) * weight
        call.inputs[f"{name[0]}_norm_weight"] = weight
        inputs[name] = heads.reshape(inputs[name].shape)
    call.attributes.update(qk_norm_epsilon=0.5, k_norm_epsilon=2.0)
    assert_agrees(backend, call, onnx_oracle.group_query_attention(inputs, call.attributes))


def with_scores():
    """A function of arrays that all lead with the batch, and those."""
    call = onnx_cases.featured("chunks", np.float32, 16)
    shared = {x: call.inputs.pop(x) for x in ("cos_cache", "sin_cache", "total_sequence_length")}
    attend = operator(CPU, **call.attributes, **shared, qk_output=2, head_sink=np.ones(6))
    return jax.jit(lambda inputs: attend(**inputs)), call.inputs


def test_positions_bias_and_scores_on_an_explicit_mesh():
    (attend, inputs), mesh = with_scores(), mesh_of((2, 2), EXPLICIT)
    specs = dict.fromkeys(inputs, P("batch"))
    specs |= dict.fromkeys(("query", "key", "value"), P("batch", None, "head"))
    specs |= dict.fromkeys(("past_key", "past_value"), P("batch", "head"))
    found = attend(jax.device_put(inputs, {x: NamedSharding(mesh, specs[x]) for x in specs}))
    for ours, wanted in zip(found, attend(inputs), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("split", ["tokens", "past", "no past"])
def test_inputs_that_are_split_unlike_each_other_on_an_explicit_mesh(split):
    mesh, x = mesh_of((2, 2), EXPLICIT), np.random.default_rng(0).normal(size=(2, 3, 16))
    past = None if split == "no past" else x.reshape(2, 2, 3, 8)
    sliding = {} if past is None else {"sliding_window_cache": 1, "local_window_size": 2}
    options = {"num_heads": 2, "kv_num_heads": 2, "do_rotary": 1, **sliding}

    @jax.jit
    def attend(x, past, seqlens_k):
        tables = np.cos(np.arange(20).reshape(5, 4)), np.sin(np.arange(20).reshape(5, 4))
        return jax_gqa.group_query_attention(x, x, x, past, past, seqlens_k, 3, *tables, **options)

    inputs = x, past, np.int32([2, 1])
    specs = (P(), P("batch", "head"), P("batch"))
    specs = specs if split == "past" else (P("batch", None, "head"), P(), P())
    found = attend(*jax.device_put(inputs, tuple(NamedSharding(mesh, y) for y in specs)))
    assert found[1].sharding.is_fully_replicated == (split == "tokens")
    for ours, wanted in zip(found, attend(*inputs), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("batch", [0, *jax.export.symbolic_shape("b")], ids=["empty", "symbolic"])
def test_positions_bias_and_scores_take_any_batch(batch):
    attend, inputs = with_scores()
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), inputs)
    exported = jax.export.export(attend, disabled_checks=jax_gqa.export_checks())(types)
    assert exported.out_avals[3].shape == (batch, 6, 20, 40)


def test_the_signature_has_all_of_the_schema():
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    (schema,) = (x for x in get_all_operator_schema() if x.name == "GroupQueryAttention")
    assert tuple(x.name for x in schema.inputs) == onnx_oracle.INPUTS
    ours = inspect.signature(jax_gqa.group_query_attention).parameters
    assert ours.keys() == {*onnx_oracle.INPUTS, *schema.attributes, "implementation"}


@pytest.mark.parametrize("sliding", [False, True])
@backends.only(CPU, GPU)
def test_a_bad_count_position_or_bias_refuses_its_sequence(backend, sliding):
    new, past = (np.full((6, *x, backend.head_dim), x[0], backend.dtype) for x in ([2], [1, 12]))
    inputs = {
        "seqlens_k": np.int32([4, 4, 4, 0, 4, 8]),  # the last outgrows the bias
        "query_seqlens": np.int32([1, 3, -1, 2, 1, 1]),  # three are out of range
        "position_ids": np.int32([[0, 9]] * 4 + [[9, 0], [0, 0]]),  # only padding may be at 9
        "attention_bias": np.zeros((1, 1, 2, 8), backend.dtype),
        "cos_cache": np.ones((9, 8), backend.dtype),
        "sin_cache": np.zeros((9, 8), backend.dtype),
    }
    attributes = {"local_window_size": 2, "sliding_window_cache": sliding, "do_rotary": 1}
    attend = operator(backend, num_heads=1, kv_num_heads=1, **attributes)
    output, *present = backend.jit(attend)(
        0 * new, new, new, past, past, total_sequence_length=8, **inputs
    )
    np.testing.assert_array_equal(np.float32(output[..., 0]), [[1.5, 0]] + [[np.nan] * 2] * 5)
    past[0, :, 4] = 2
    for array in present:
        np.testing.assert_array_equal(array, past)


@backends.only(*ONE_OF_EACH)
def test_a_window_of_three_sees_three_keys(backend):
    zeros = jnp.zeros((1, 8, backend.head_dim), backend.dtype)
    value = zeros + jnp.arange(8, dtype=backend.dtype)[:, None]
    attend = operator(backend, num_heads=1, kv_num_heads=1, local_window_size=3)
    output, _, _ = attend(zeros, zeros, value, None, None, [7], 8)
    np.testing.assert_allclose(np.float32(output[0, :, 0]), [0, 0.5, 1, 2, 3, 4, 5, 6], rtol=1e-6)


@backends.only(*ONE_OF_EACH)
def test_a_length_out_of_range_gives_nan_and_harms_nothing(backend):
    seqlens_k = np.array([15, 16, -2, 2**31 - 1, -1], np.int32)  # fits; three do not; idle
    packed = (
        jnp.ones((5, 1, 3 * backend.head_dim), backend.dtype).at[..., : backend.head_dim].set(0)
    )
    past = jnp.zeros((5, 1, 16, backend.head_dim), backend.dtype)
    attend = backend.jit(operator(backend, num_heads=1, kv_num_heads=1))
    output, *present = attend(packed, None, None, past, past, seqlens_k, 17)
    np.testing.assert_allclose(np.float32(output[:, 0, 0]), [1 / 16] + [np.nan] * 3 + [0])
    for array in present:
        np.testing.assert_array_equal(array, past.at[0, :, 15].set(1))


@backends.only(*ONE_OF_EACH)
@pytest.mark.parametrize("given", [None, 4], ids=["no_past", "growing"])
def test_a_past_that_was_not_given_is_refused(backend, given):
    held = given or 0
    new = jnp.ones((3, 1, backend.head_dim), backend.dtype)
    past = given and jnp.ones((3, 1, given, backend.head_dim), backend.dtype)
    attend = operator(backend, num_heads=1, kv_num_heads=1, total_sequence_length=10)
    output, *present = backend.jit(attend)(new, new, new, past, past, np.int32([9, held + 1, held]))
    np.testing.assert_allclose(np.float32(output[:, 0, 0]), [np.nan, np.nan, 1], rtol=1e-6)
    for array in present:
        filled = np.arange(10) < np.array([[held], [held], [held + 1]])
        np.testing.assert_array_equal(np.float32(array[:, 0, :, 0]), filled)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


GOOD = {
    "query": ones(2, 3, 32),
    "key": ones(2, 3, 16),
    "value": ones(2, 3, 16),
    "past_key": ones(2, 2, 10, 8),
    "past_value": ones(2, 2, 10, 8),
    "seqlens_k": np.array([4, 6]),
    "total_sequence_length": 7,
    "num_heads": 4,
    "kv_num_heads": 2,
}


def test_no_tokens_and_no_past():
    results = jax_gqa.group_query_attention(
        ones(2, 0, 64), None, None, None, None, [-1, -1], 0, num_heads=4, kv_num_heads=2
    )
    assert [x.shape for x in results] == [(2, 0, 32), (2, 2, 0, 8), (2, 2, 0, 8)]


def test_attributes_may_be_arrays():
    attributes = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": 2, "scale": 0.5}
    random = np.random.default_rng(0)
    given = GOOD | {name: random.random(GOOD[name].shape, np.float32) for name in ("key", "value")}
    expected = jax_gqa.group_query_attention(**given | attributes)[0]
    as_arrays = {name: np.array(x) for name, x in attributes.items()}
    np.testing.assert_allclose(
        jax_gqa.group_query_attention(**given | as_arrays)[0], expected, 1e-6
    )


def test_hugging_faces_tables_raise_under_jit_too():
    angles = np.tile(np.outer(np.arange(10), [1, 0.1]), 2)
    tables = {"do_rotary": True, "cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
    with pytest.raises(ValueError, match=r"cos_cache and sin_cache .*first half"):
        jax.eval_shape(lambda: jax_gqa.group_query_attention(**GOOD | tables))


TABLES = {"do_rotary": True, "cos_cache": ones(10, 4), "sin_cache": ones(10, 4)}
INT8 = {"kv_cache_bit_width": 8, "k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR"}
INT8 |= {"k_scale": 0.1, "v_scale": 0.1}
SLIDING = {"sliding_window_cache": 1, "local_window_size": 4}
NO_NEW_KEYS = dict.fromkeys(("key", "value"), ones(2, 0, 16))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_heads": 4.0}, "num_heads must be a Python int; got 4.0"),
        ({"kv_num_heads": 3}, "multiple of kv_num_heads, and both positive; got 4 and 3"),
        ({"query": ones(2, 3, 4, 8)}, "query must have shape [B, T, 4 * D]"),
        ({"query": ones(2, 3, 36), "key": None, "value": None}, "[B, T, 8 * D] (with key and"),
        ({"value": None}, "key and value must both be arrays or both be None"),
        ({"key": ones(2, 3, 32)}, "key must have shape [B=2, T=3, kv_num_heads * D=16]"),
        ({"past_key": None}, "past_key and past_value must both"),
        ({"past_key": ones(2, 10, 2, 8)}, "[B=2, kv_num_heads=2, C, D=8]; got (2, 10, 2, 8)"),
        (
            {"past_value": ones(2, 2, 9, 8)},
            "past_value must have shape [B=2, kv_num_heads=2, C=10, D=8]",
        ),
        ({"past_key": ones(2, 2, 10, 8, dtype=np.float16)}, "past_key must have query's type"),
        ({"seqlens_k": ones(2)}, "seqlens_k must be an array of integers"),
        ({"seqlens_k": 4}, "seqlens_k must have shape [B], which is (2,); got ()"),
        ({"total_sequence_length": 2}, "total_sequence_length counts past and new tokens"),
        ({"total_sequence_length": [7, 7]}, "total_sequence_length must be one integer"),
        (
            dict.fromkeys(("past_key", "past_value"), ones(2, 2, 2, 8))
            | {"total_sequence_length": None},
            "past_key must have room for query's 3 tokens",
        ),
        ({"do_rotary": 1}, "do_rotary needs cos_cache and sin_cache"),
        (TABLES | {"sin_cache": ones(10, 2)}, "sin_cache must have shape [positions=10"),
        ({"local_window_size": 0}, "at least 1, or -1 for no window; got 0"),
        ({"head_sink": ones(2)}, "head_sink must have shape [num_heads=4]"),
        ({"softcap": -1.0}, "softcap must be"),
        (TABLES | {"position_ids": [[0, 1, 2]]}, "position_ids must have shape [B=2, T=3]"),
        ({"attention_bias": ones(2, 4, 3, 10)}, "shape [2 or 1, 4 or 1, 3, 7]; got shape (2, 4"),
        ({"query_seqlens": [1]}, "query_seqlens must have shape [B]"),
        ({"causal": 0, "local_window_size": 4}, "must be -1 if causal is 0; got 4"),
        (NO_NEW_KEYS | {"past_key": None, "past_value": None}, "past_value must hold some"),
        (SLIDING | {"local_window_size": 11}, "from 1 to past_key's 10 slots; got 11"),
        (SLIDING | {"qk_output": 1}, "cannot serve qk_output"),
        (SLIDING | NO_NEW_KEYS, "cannot serve a key of no tokens"),
        ({"qk_output": 3}, "qk_output must be 0, 1 (scores) or 2 (weights)"),
        ({"qk_output": 1, "total_sequence_length": None}, "sizes qk_output"),
        (INT8, "past_key must have kv_cache_bit_width=8's type, int8; got float32"),
        (INT8 | {"v_scale": None}, "v_scale must be an array of floats; got None"),
        (INT8 | {"k_quant_type": "PER_CHANNEL"}, "k_scale must have size 16 for PER_CHANNEL"),
        (INT8 | {"v_quant_type": "NONE"}, "must be 0 if v_quant_type is NONE; got 8"),
        (INT8 | {"kv_cache_bit_width": 0}, "must be 4 or 8 if k_quant_type is PER_TENSOR"),
        ({"q_norm_weight": ones(8)}, "q_norm_weight and k_norm_weight must both"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        jax_gqa.group_query_attention(**GOOD | changes)
