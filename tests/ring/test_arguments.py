"""The zigzag order, a ring's route, and what `ring_attention` refuses."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_gqa
from jax_gqa._ring.route import Route


@pytest.mark.parametrize("xp", [np, jnp])
def test_zigzag_gives_shard_r_its_two_chunks(xp):
    tokens = xp.arange(12)[None]
    ordered = jax_gqa.zigzag(tokens, 3)
    assert type(ordered) is type(tokens)
    assert ordered.reshape(3, 4).tolist() == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]
    assert jax_gqa.unzigzag(ordered, 3, axis=-1).tolist() == tokens.tolist()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_zigzag_of_positions_that_are_then_sharded(axis_type):
    axes = ("batch", "tokens", "heads")
    mesh = jax.make_mesh((2, 2, 2), axes, (axis_type,) * 3, devices=jax.devices("cpu"))
    constrain = jax.lax.with_sharding_constraint if axis_type == AxisType.Auto else jax.reshard

    @jax.jit
    def positions():
        whole = constrain(jnp.broadcast_to(jnp.arange(128), (2, 128)), jax.P("batch"))
        return constrain(jax_gqa.zigzag(whole, 2), jax.P("batch", "tokens"))

    with jax.set_mesh(mesh):
        assert positions().tolist() == [jax_gqa.zigzag(np.arange(128), 2, axis=0).tolist()] * 2


@pytest.mark.parametrize("order", [jax_gqa.zigzag, jax_gqa.unzigzag])
def test_zigzag_keeps_an_explicit_split_of_the_tokens(order):
    mesh = jax.make_mesh((2, 4), ("b", "t"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    whole = np.arange(32, dtype=np.float32).reshape(2, 16)
    split = jax.device_put(whole, jax.NamedSharding(mesh, jax.P("b", "t")))
    results = [order(split, 4)]
    with jax.set_mesh(mesh):
        ordered, pull_back = jax.vjp(jax.jit(lambda x: order(x, 4)), split)
        results += [ordered, jax.vmap(lambda row: order(row, 4, axis=0))(split)]
        np.testing.assert_array_equal(pull_back(ordered)[0], whole)
    for result in results:
        assert result.sharding == split.sharding
        np.testing.assert_array_equal(result, order(whole, 4))


@pytest.mark.parametrize("order", [jax_gqa.zigzag, jax_gqa.unzigzag])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1, 2], 1), TypeError, "x must be a JAX or NumPy array"),
        ((np.ones((1, 6)), 2), ValueError, r"multiple of 2 \* shards = 4 tokens"),
        ((np.ones((1, 8)), 0), ValueError, "shards must be at least 1"),
        ((np.ones((1, 8)), 2.0), TypeError, "shards must be a Python int"),
        ((np.ones(8), 2), ValueError, "axis must be an axis of x"),
    ],
)
def test_zigzag_refuses(order, arguments, error, message):
    with pytest.raises(error, match=message):
        order(*arguments)


@pytest.mark.parametrize("zigzag", [False, True])
@pytest.mark.parametrize("shards", [1, 2, 5])
def test_a_shortened_route_visits_each_needed_shard_once(shards, zigzag):
    whole = 4 * shards
    positions = np.arange(whole)[None]
    positions = (jax_gqa.zigzag(positions, shards) if zigzag else positions).reshape(shards, 4)
    distance = positions[None, :, None, :] - positions[:, None, :, None]
    for low, high in itertools.combinations_with_replacement(range(-whole, whole + 1), 2):
        ours, theirs = ((low <= distance) & (distance <= high)).any(axis=(2, 3)).nonzero()
        needed = set((ours - theirs) % shards)
        route = Route(("tokens",), (shards,), zigzag, range(shards)).within_reach(4, low, high)
        visited = [lag % shards for lag in route.lags]
        assert len(set(visited)) == len(visited) > 0
        assert needed <= set(visited)
        assert zigzag or len(visited) == max(len(needed), 1)


def test_takes_every_argument_of_attention_with_its_default():
    def defaults(function):
        return {name: p.default for name, p in inspect.signature(function).parameters.items()}

    assert defaults(jax_gqa.attention).items() <= defaults(jax_gqa.ring_attention).items()


DROPOUT = {"dropout_rate": 0.1, "dropout_seed": 0}


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        (32, {"bias": np.zeros((32, 32))}, "takes no bias"),
        (32, {"mask": np.ones((32, 32), bool)}, "takes no mask"),
        (32, {"batch_invariant": True}, "cannot be batch_invariant"),
        (32, {"compute_dtype": "float8_e4m3fn"}, "takes no compute_dtype"),
        (32, {"layout": "striped"}, "layout must be 'contiguous' or 'zigzag'; got 'striped'"),
        (32, {"axis_name": "other"}, "axis_name must name the axis .* got 'other'"),
        (32, {"axis_name": None}, "axis_name must name the axis .* got None"),
        (32, {"axis_name": 0}, "axis_name must name the axis .* got 0"),
        (32, {"axis_name": ()}, "axis_name must name the axis"),
        (32, {"axis_name": ("tokens", "tokens")}, "each axis only once"),
        (32, {"batch_axis_name": "tokens"}, "each axis only once"),
        (48, DROPOUT, "query must have a multiple of 32 tokens on each shard; got 48"),
        (32, DROPOUT | {"layout": "zigzag"}, "multiple of 64 tokens on each shard; got 32"),
        (33, {"layout": "zigzag"}, "even number of tokens on each shard; got 33"),
        (2**29, {}, "at most 536870912 tokens in all"),
        (32, {"query_segment_ids": np.zeros((1, 64), int)}, r"must have shape \(1, 32\)"),
    ],
)
def test_refuses(tokens, options, message):
    def attend(x):
        return jax_gqa.ring_attention(x, x, x, **{"axis_name": "tokens", **options})

    shards = jax.ShapeDtypeStruct((2, 1, tokens, 1, 8), np.float32)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jax.vmap(attend, axis_name="tokens"), shards)


def trace_ring(mesh_shape, check_vma=True, **specs):
    axes = ("outer", "inner")
    mesh = jax.make_mesh(mesh_shape, axes, (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    split = jax.P(None, axes)
    ring = jax.shard_map(
        lambda *arrays: jax_gqa.ring_attention(*arrays, axis_name=axes),
        mesh=mesh,
        in_specs=tuple(specs.get(name, split) for name in ("query", "key", "value")),
        out_specs=split,
        check_vma=check_vma,
    )
    # Every shard gets 4 tokens of each array, however it is split.
    lengths = {split: 4 * mesh.size, jax.P(None, "outer"): 4 * mesh_shape[0], jax.P(): 4}
    tokens = [lengths[specs.get(name, split)] for name in ("query", "key", "value")]
    return jax.eval_shape(ring, *(np.ones((1, n, 1, 8), np.float32) for n in tokens))


@pytest.mark.parametrize("name", ["query", "key", "value"])
@pytest.mark.parametrize(("spec", "axis"), [(jax.P(), "outer"), (jax.P(None, "outer"), "inner")])
def test_refuses_an_array_that_is_not_split_over_the_ring(name, spec, axis):
    with pytest.raises(ValueError, match=f"^{name} must be split .* axis_name '{axis}'"):
        trace_ring((2, 2), **{name: spec})


def test_an_axis_of_one_shard_or_an_untracked_one_need_not_split():
    assert trace_ring((2, 1), key=jax.P(None, "outer")).shape == (1, 8, 1, 8)
    assert trace_ring((2, 2), check_vma=False, key=jax.P()).shape == (1, 16, 1, 8)


def test_zigzag_before_and_after_turning_x64_on():
    expected = jax_gqa.zigzag(np.arange(14), 7, axis=0).tolist()
    for x64, dtype in ((True, np.int16), (False, np.int32), (True, np.int8)):
        with jax.enable_x64(x64):
            assert jax_gqa.zigzag(jnp.arange(14, dtype=dtype), 7, axis=0).tolist() == expected
            reorder = jax.jit(lambda x: jax_gqa.zigzag(x, 7, axis=0))
            assert reorder(np.arange(14, dtype=dtype)).tolist() == expected
