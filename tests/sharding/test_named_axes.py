"""A call that sees only its shard drops the entries that the whole call drops."""

import concurrent.futures
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import backends
from support.attention.accuracy import assert_accurate
from support.attention.problems import DROPOUT
from support.backends import on_kernels
from support.sharded import AUTO, TOKENS, arrays_of, assert_local, mesh_of, run, small, step_of

import jax_gqa

NAMES = {"batch_axis_name": "batch", "head_axis_name": "head"}


def in_shards(array, batch_shards, head_shards):
    """[B, T, H, D] -> [batch shard, head shard, B', T, H', D]"""
    return np.stack([np.split(x, head_shards, axis=2) for x in np.split(array, batch_shards)])


def joined(shards):
    return np.concatenate([np.concatenate(list(row), axis=2) for row in np.asarray(shards)])


@pytest.mark.parametrize(
    ("backend", "map_over"),
    [
        pytest.param(backends.CPU, jax.pmap, id="pmap"),
        pytest.param(backends.CPU, jax.vmap, id="vmap"),
        pytest.param(backends.GPU, jax.vmap, id="vmap-gpu", marks=pytest.mark.gpu),
    ],
)
def test_batch_and_heads_mapped(backend, map_over):
    problem = small(backend)
    step = jax.vmap(lambda *x: problem.results_and_grads(*x, **NAMES), axis_name="head")
    options = {"backend": "cpu"} if map_over is jax.pmap else {}
    shards = jax.tree.map(lambda x: in_shards(x, 2, 4), (problem.inputs, problem.cotangents))
    mapped = map_over(step, axis_name="batch", **options)
    if map_over is jax.pmap:
        mapped = mapped.lower(*shards).compile()
        assert_local(mapped.as_text(), query=(4, 2, 1, 2))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        results = mapped(*shards)
    assert_accurate(problem, jax.tree.map(joined, results))


@on_kernels
def test_shards_run_in_turn_with_their_own_offsets(backend):
    problem = small(backend)
    step = backend.jit(lambda x, y, at: problem.results_and_grads(x, y, dropout_offset=at))
    shards = jax.tree.map(lambda x: in_shards(x, 4, 2), (problem.inputs, problem.cotangents))

    def one_shard(sequence, half):
        offset = DROPOUT["dropout_offset"] + 64 * (8 * sequence + 4 * half)
        arguments = jax.tree.map(lambda x: x[sequence, half], shards)
        return step(*arguments, np.array([offset % 2**32, offset >> 32], np.uint32))

    results = jax.device_get([[one_shard(b, half) for half in range(2)] for b in range(4)])
    whole = {name: joined([[x[name] for x in row] for row in results]) for name in results[0][0]}
    assert_accurate(problem, whole)


@on_kernels
def test_threads_enter_the_handlers_at_once(backend):
    """Each has its own seed, and as far as there are devices its own device."""
    devices = jax.devices("cuda" if backend.kind == "gpu" else "cpu")[:2]
    problem = small(backend)
    step = backend.jit(step_of(problem))

    def work(seed):
        arguments = (*arrays_of(problem)[:2], {"dropout_seed": np.uint32(seed)})
        arguments = jax.device_put(arguments, devices[seed % len(devices)])
        return jax.device_get([step(*arguments) for _ in range(10)])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        every_run = list(pool.map(work, range(8)))
    for seed, runs in enumerate(every_run):
        assert_accurate(problem.replace(options=problem.options | {"dropout_seed": seed}), runs[-1])
        for results in runs:
            np.testing.assert_array_equal(results["output"], runs[-1]["output"])


@pytest.mark.parametrize("broadcast_dropout", [False, True])
def test_tuples_of_names_give_the_whole_mask(broadcast_dropout):
    """With q = 0 and V the identity, the output is the mask. The tuple is not in mesh order."""
    options = {"dropout_rate": 0.5, "dropout_seed": 3, "broadcast_dropout": broadcast_dropout}
    spec = P("b", None, None, ("h2", "h1"))

    def attend(value):
        zeros = jnp.zeros_like(value)
        names = {"batch_axis_name": ("b",), "head_axis_name": ("h2", "h1")}
        return jax_gqa.attention(zeros, zeros, value, **names, **options)

    mesh = mesh_of((2, 2, 2), AUTO, ("h1", "b", "h2"))
    identity = np.broadcast_to(np.eye(32, dtype=np.float32)[:, None], (4, 3, 32, 8, 32))
    output = jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec))(identity)
    kept = np.swapaxes(np.asarray(output), -3, -2) != 0
    np.testing.assert_array_equal(kept, jax_gqa.dropout_mask((4, 3, 8, 32, 32), **options))
    agreement = np.mean(kept[:2, :, :2] == kept[2:, :, 6:])
    assert agreement == 1 if broadcast_dropout else 0.48 < agreement < 0.52


def test_kv_heads_repeated_to_the_number_of_shards():
    problem = small(K=2)
    mesh = mesh_of((2, 4), AUTO)
    local = jax.shard_map(
        lambda x: problem.attend(x, **NAMES), mesh=mesh, in_specs=TOKENS, out_specs=TOKENS
    )

    def attend(inputs):
        return local(inputs | {x: jnp.repeat(inputs[x], 2, axis=-2) for x in ("key", "value")})

    run(problem.replace(transform=lambda _: attend), mesh)


def test_each_shard_picks_its_kv_head():
    """Unlike the transpose of jnp.repeat, that of a slice leaves XLA nothing to gather."""
    problem, mesh = small(K=2), mesh_of((2, 4), AUTO)
    specs = {"query": TOKENS, "key": P("batch"), "value": P("batch")}

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=TOKENS)
    def attend(inputs):
        own = jax.lax.axis_index("head") // 2
        picked = {x: jax.lax.dynamic_slice_in_dim(inputs[x], own, 1, -2) for x in ("key", "value")}
        return problem.attend(inputs | picked, **NAMES)

    _, text = run(problem.replace(transform=lambda _: attend), mesh)
    assert_local(text, query=(2, 1, 2), key=(2, 1))


@pytest.mark.parametrize("whole", ["key", "value"])
def test_kv_heads_that_would_pair_wrongly_are_refused(whole):
    shapes = {name: (2, 8, 2 if name == whole else 8, 4) for name in ("query", "key", "value")}
    specs = {name: P("batch") if name == whole else TOKENS for name in shapes}
    mapped = jax.shard_map(
        lambda inputs: jax_gqa.attention(**inputs, head_axis_name="head"),
        mesh=mesh_of((2, 4), AUTO),
        in_specs=(specs,),
        out_specs=TOKENS,
    )
    with pytest.raises(ValueError, match=rf"{whole} has 2 heads .* 'head'.* jnp\.repeat"):
        jax.eval_shape(mapped, {x: jax.ShapeDtypeStruct(s, np.float32) for x, s in shapes.items()})


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"batch_axis_name": "typo"}, "batch_axis_name must name axes .* got 'typo'"),
        ({"head_axis_name": ("x", 3)}, r"head_axis_name must name axes .* got \('x', 3\)"),
        ({"head_axis_name": {"x"}}, "head_axis_name must name axes"),
        ({"batch_axis_name": "x", "head_axis_name": "x"}, "each axis only once"),
    ],
)
def test_bad_names(names, message):
    mapped = jax.vmap(lambda x: jax_gqa.attention(x, x, x, **names), axis_name="x")
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(mapped, np.ones((2, 4, 1, 8), np.float32))


HALF = {"dropout_rate": 0.5}
IDENTITY = np.broadcast_to(np.eye(64, dtype=np.float32)[:, None], (2, 64, 2, 64))


def kept_by(attend, value, **options):
    """[B, T, N, S]. With q = 0 and V the identity, the output is the mask."""
    return attend(0 * value, 0 * value, value, **HALF, **options) != 0


def masks_of_shards(function, spec, *arguments, check_vma=True):
    """[batch shard, head shard, ...], of `function(value, *arguments)` on a 2 x 2 mesh."""
    mapped = jax.shard_map(
        lambda *x: function(*x)[None, None],
        mesh=mesh_of((2, 2), AUTO),
        in_specs=(spec, *[P()] * len(arguments)),
        out_specs=P("batch", "head"),
        check_vma=check_vma,
    )
    return np.asarray(jax.jit(mapped)(IDENTITY, *arguments))


def assert_independent(masks):
    for one, other in itertools.combinations(masks, 2):
        assert abs(np.mean(one == other) - 0.5) < 4 * 0.5 / np.sqrt(one.size)


def mask_of(shape, **dropout):
    return np.swapaxes(jax_gqa.dropout_mask(shape, **HALF, **dropout), 1, 2)


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_axis_name": "batch"}, {"implementation": "xla", "broadcast_dropout": True}],
    ids=["no_names", "one_name", "plain"],
)
def test_shards_with_one_key_draw_independent_masks(options):
    def shard(value, key):
        return kept_by(jax_gqa.attention, value, dropout_rng=key, **options)

    masks = masks_of_shards(shard, TOKENS, jax.random.key(0))
    assert_independent(masks.reshape(4, -1))
    np.testing.assert_array_equal(
        masks[0, 0], mask_of((1, 1, 64, 64), dropout_rng=jax.random.key(0))
    )


def test_shards_that_share_their_queries_draw_independent_masks():
    """As with learned queries, which pool each shard's own keys."""

    def shard(value):
        query = np.zeros(value.shape, value.dtype)
        return jax_gqa.attention(query, value, value, dropout_seed=3, **HALF) != 0

    assert_independent(masks_of_shards(shard, TOKENS).reshape(4, -1))


@pytest.mark.parametrize("check_vma", [True, False])
def test_replicas_draw_the_same_mask(check_vma):
    names = {} if check_vma else {"batch_axis_name": "batch"}
    shard = functools.partial(kept_by, jax_gqa.attention, dropout_seed=3, **names)
    masks = masks_of_shards(shard, P("batch"), check_vma=check_vma)
    np.testing.assert_array_equal(masks[:, 0], masks[:, 1])
    assert_independent(masks[:, 0])


def test_a_seed_that_varies_is_used_as_it_is():
    def shard(value):
        return kept_by(jax_gqa.attention, value, dropout_seed=jax.lax.axis_index("batch"))

    masks = masks_of_shards(shard, TOKENS)
    assert_independent(masks.reshape(4, -1))
    np.testing.assert_array_equal(masks[1, 0], mask_of((1, 1, 64, 64), dropout_seed=1))


@pytest.mark.parametrize("check_vma", [True, False])
def test_rings_side_by_side_draw_independent_masks(check_vma):
    shard = functools.partial(kept_by, jax_gqa.ring_attention, axis_name="head", dropout_seed=3)
    masks = masks_of_shards(shard, P("batch", "head"), check_vma=check_vma)
    assert_independent(masks)
    whole = np.concatenate(masks[0], axis=1)
    np.testing.assert_array_equal(whole, mask_of((1, 2, 64, 64), dropout_seed=3))


def test_pmap_draws_independent_masks_unless_told_that_nothing_is_split():
    def masks(**names):
        shard = functools.partial(kept_by, jax_gqa.attention, dropout_seed=3, **names)
        return np.asarray(jax.pmap(shard, backend="cpu")(IDENTITY[:, None]))

    assert_independent(masks())
    np.testing.assert_array_equal(*masks(batch_axis_name=()))


def test_several_untracked_axes_must_be_named():
    shard = functools.partial(kept_by, jax_gqa.attention, dropout_seed=3)
    with pytest.raises(ValueError, match=r"axes \('batch', 'head'\) split .* batch_axis_name"):
        masks_of_shards(shard, TOKENS, check_vma=False)
