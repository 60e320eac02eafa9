"""`keep`, `select` and `copy_pages`, alone and in a long random life of a cache."""

import collections

import jax
import numpy as np
import pytest
from support import backends
from support.attention.problems import cases
from support.cache.model import FLOAT8, FORMS, INT8, Model

import jax_gqa
from jax_gqa import KVCache, PagedKVCache

everywhere = backends.only(*backends.ONE_OF_EACH)
B, T = 4, 5


def _step(model, seen, form):
    random = model.random
    counts, layers, copies = random.integers(T + 1, size=B), range(model.layers or 1), True
    if model.page_size:
        # A step overlooks idle sequences, so all are active in one that may find shared pages.
        copies = random.random() < 0.8
        counts = counts if copies else np.maximum(counts, 1)
        seen["copy"] += model.give_pages(counts, copies)
    foreseen = model.cache.admits(counts, **model.window)
    wanted = np.all([model.admitted(counts, layer) for layer in layers], axis=0)
    np.testing.assert_array_equal(foreseen, wanted)
    for layer in layers:
        seen["refusal"] += (~model.step(counts, T, form, layer) & (model.lengths() >= 0)).any()


@everywhere
@cases(
    contiguous={"layers": 2, "rotary": (8, False, False)},
    paged={"page_size": 4, "stored": FLOAT8, "layers": 2},
    circular={"circular": True, "capacity": 8, "local_window_size": (3, 0), "stored": INT8},
)
def test_a_random_life(backend, case):
    model = Model(backend, **{"B": B, "N": 2, "D": 16, "capacity": 24, "seed": 1, **case})
    random, seen = model.random, collections.Counter()
    for _ in range(80):
        action = random.choice([*FORMS[::2] * 3, "drop", "keep", "keep", "select", "free"])
        if action in FORMS:
            _step(model, seen, str(action))
        elif action == "drop":
            model.drop(random.choice([0, 1, 3, 7], B))
        elif action == "keep":
            model.keep(random.random((B, T + 2)) < 0.8)
        elif action == "select":
            model.select(random.integers(B, size=B))
        else:
            model.free(random.integers(B))
        for b in np.flatnonzero(model.lengths() < 0):
            seen["lost"] += 1
            if random.random() < 0.7:
                model.free(b)
    assert seen["refusal"] > 2
    assert bool(seen["lost"]) == bool(model.page_size or model.circular)
    assert bool(seen["copy"]) == bool(model.page_size)


@backends.on_kernels
def test_the_accepted_branch_of_a_draft_tree_is_as_if_it_had_come_alone(backend):
    parents, branch = np.array([-1, 0, 0, 1, 2, 2]), [0, 2, 5]
    ancestors = np.eye(6, dtype=bool)
    for node in range(1, 6):
        ancestors[node] |= ancestors[parents[node]]
    x = np.random.default_rng(0).standard_normal((1, 16, 2, 64)).astype(backend.dtype)

    def append(cache, rows, **options):
        options |= {"rotary": jax_gqa.Rotary.create(32, 64), "implementation": "native"}
        return jax_gqa.cached_attention(*[x[:, rows]] * 3, cache, **options)

    def in_the_tree(b, h, i, j):
        return (j < 10) | jax.numpy.asarray(ancestors)[i - 10, j - 10]

    cache = PagedKVCache.create(4, 4, 2, 64, INT8, page_table=[[2, 0, 3, 1]])
    _, cache = append(cache, slice(10))
    output, tree = append(
        cache, slice(10, 16), positions=9 + ancestors.sum(1), mask_mod=in_the_tree
    )
    wanted_output, wanted = append(cache, 10 + np.array(branch))
    kept = tree.keep(np.isin(range(6), branch)[None])
    assert kept.lengths.tolist() == [13]
    for name in ("key", "value", "key_scale", "value_scale"):
        found, expected = (np.array(getattr(each, name)) for each in (kept, wanted))
        found[:, 1, 1:] = 0  # the rejected tokens' slots
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_allclose(
        *np.float32([output[:, branch], wanted_output]), atol=8 * backend.epsilon
    )


@everywhere
def test_a_fork_is_refused_until_its_last_page_is_copied(backend):
    model = Model(backend, B=2, page_size=4)
    model.step([6, 0], 6)
    model.select([0, 0])
    assert not model.step([1, 1], 6).any()
    assert model.give_pages([1, 3])
    assert model.step([1, 3], 6).all()


def test_keep_overlooks_pages_that_a_window_gave_away():
    cache = PagedKVCache.create(4, 2, 1, 8, "float32", page_table=[[0, 1, 2, 3], [0, -1, -1, -1]])
    cache, kept = cache.replace(lengths=[8, 2]), [[True, True], [False, True]]
    assert cache.keep(kept).lengths.tolist() == [8, -1]
    assert cache.keep(kept, local_window_size=2).lengths.tolist() == [8, 1]


def test_keep_overlooks_a_page_that_a_step_took_from_behind_a_window():
    """The first sequence's last 4 tokens saw page 0, but it does not move them."""
    cache = PagedKVCache.create(4, 4, 1, 8, "float32", page_table=[[0, 1, 2], [0, -1, -1]])
    kept = [[True] * 4, [True, False, True, True]]
    cache = cache.replace(lengths=[8, 4]).keep(kept, local_window_size=4)
    assert cache.lengths.tolist() == [8, 3]


def test_constant_indices_beside_symbolic_sizes():
    batch, pages = jax.export.symbolic_shape("batch, pages")

    def edited():
        key, table = jax.numpy.zeros((1, pages, 4, 8)), jax.numpy.zeros((batch, 2), np.int32)
        return PagedKVCache(key, key, table[:, 0], table).select([0, 1, 1]).copy_pages(0, 1)

    assert jax.eval_shape(edited).page_table.shape == (3, 2)


def test_select_moves_several_blocks_and_changes_the_batch():
    key = np.random.default_rng(0).standard_normal((3, 1, 600, 2), np.float32)
    cache = KVCache(key, -key, np.int32([600, 1, 300]))
    for indices in [1, 2, 0], [2, 2, 0, 1], [0], []:
        found = cache.select(indices)
        np.testing.assert_array_equal(found.value, -key[indices])
        np.testing.assert_array_equal(found.lengths, cache.lengths[indices])
    assert cache.select(jax.numpy.array([3, 2, -1])).lengths.tolist() == [-1, 300, -1]


def test_copy_pages_reads_before_it_writes_and_skips_padding():
    key = np.arange(5, dtype=np.float32).reshape(1, 5, 1, 1)
    cache = PagedKVCache(key, None, np.int32([0]), np.int32([[0]]), value_head_dim=1)
    source, target = jax.numpy.array([[0, 1, -1, 2, 5, 3], [1, 0, 2, -1, 3, 5]])
    assert cache.copy_pages(source, target).key.ravel().tolist() == [1, 0, 2, 3, 4]
    assert cache.copy_pages(4, 0).key.ravel().tolist() == [4, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.keep([True, False]), ValueError, r"kept must have shape \[B=2, T\]"),
        (lambda x: x.keep(np.ones((2, 3))), TypeError, "kept must be an array of bools"),
        (lambda x: x.select([0, 2]), ValueError, "indices must be from 0 to 1"),
        (lambda x: x.select([[0]]), ValueError, "indices must have at most one axis"),
        (lambda x: x.copy_pages(0, 4), ValueError, "target must be from -1 to 3"),
        (lambda x: x.copy_pages([0, 1], [2]), ValueError, "target must have source's shape"),
        (lambda x: x.copy_pages([0, 1], [2, 2]), ValueError, "target must name no page twice"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(PagedKVCache.create(4, 2, 1, 8, "float32", page_table=[[0], [1]]))
