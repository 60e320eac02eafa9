"""What a score_mod or a mask_mod may be: what compiles, what falls back and what is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends, compiled_hlo
from support.attention import models
from support.attention.accuracy import assert_accurate, check
from support.attention.problems import make

import jax_gqa
from jax_gqa._attention import mods
from jax_gqa._attention.spec import Sizes
from jax_gqa._codegen import splitting
from jax_gqa._codegen.aux_arrays import Kind

TOKENS = [jnp.ones((2, 20, 2, 8))] * 3
TABLE = jnp.arange(40.0).reshape(2, 20)
REF = jax.new_ref(jnp.ones((2, 2)))


def traced(function, name="score_mod"):
    found, call = [], (Sizes((2,), 20, 20, 2, 1, 8), np.zeros((), int), np.float32)
    jax.eval_shape(lambda: found.append(mods.traced(name, function, *call)[0]))
    return found[0]


def functions_of(model):
    model = model(2, 2, 20)
    return model.functions(**jax.tree.map(jnp.asarray, model.arrays))


@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        (models.t5, ["DIAGONAL"]),
        (models.forgetting, ["ROW", "COLUMN"]),
        (models.alphafold, ["ROW", "COLUMN", "TABLE"]),
    ],
)
@pytest.mark.parametrize("x64", [False, True])
def test_only_what_differs_from_score_to_score_is_left_to_the_kernel(model, kinds, x64):
    with jax.enable_x64(x64):
        mod = traced(functions_of(model)["score_mod"])
    assert [kind.name for kind in mod.kinds] == kinds
    assert mod.device.derivative is None


def test_a_window_is_one_vector():
    mod = traced(lambda b, h, i, j: (j <= i) & (i - 5 - j < 8), "mask_mod")
    assert [kind.name for kind in mod.kinds] == ["DIAGONAL"]


def test_a_kernel_is_given_no_negation_that_ptxas_would_drop():
    mod = traced(lambda b, h, i, j: -(i * j) + abs(i ^ j) + (i & j) * -1 > 0 - (i | j), "mask_mod")
    operations = [node.operation for node in mod.device.value.nodes]
    assert (operations.count("sub"), operations.count("mul")) == (4, 1)
    assert {"neg", "abs"}.isdisjoint(operations)
    assert Kind.HEAD in mod.kinds


def test_coordinates_may_be_a_small_array():
    def score_mod(score, b, h, i, j):
        step = TABLE.T[i].astype(int) - TABLE.T[j].astype(int)
        return score + TABLE[step[0], step[1]] * jnp.stack([i, j]).prod()

    assert not traced(score_mod).obstacle


def test_one_element_of_a_small_array_may_be_all_that_is_used():
    def constant(score, b, h, i, j):
        return jnp.stack([score, 3.0])[1]

    def unpacked(score, b, h, i, j):
        _, (_, last) = jnp.array([[score, score], [score, 3.0]])
        return last

    for mod in map(traced, (constant, unpacked)):
        (output,) = mod.device.value.outputs
        assert (mod.kinds, mod.device.value.nodes[output].constant) == ((Kind.HEAD,), 3)


def test_the_limit_counts_operations_and_not_their_constants(monkeypatch):
    def sums(count):
        return lambda score, *_: sum(map(float, range(count)), score)

    monkeypatch.setattr(splitting, "MOST_OPERATIONS", 4)
    monkeypatch.setattr(splitting, "_MOST_IN_CUSTOM_CALLS", 8)
    assert not traced(sums(4)).obstacle
    assert "takes 5 operations" in traced(sums(5)).obstacle
    hidden = jax.custom_jvp(sums(9))
    hidden.defjvp(lambda scores, tangents: (*scores, *tangents))
    assert "9 operations in custom rules" in traced(lambda score, *_: hidden(score)).obstacle


def test_new_values_compile_nothing_and_are_never_stale():
    def mask_mod(b, h, i, j):
        return j < length[b]

    values = jnp.broadcast_to(jnp.arange(20.0)[:, None, None], (2, 20, 2, 8))
    lengths = [jnp.array([n, 20]) for n in (1, 9)]
    length = lengths[0]
    jax_gqa.attention(*TOKENS[:2], values, mask_mod=mask_mod)
    with compiled_hlo.compilations() as seen:
        length = lengths[1]
        output = jax_gqa.attention(*TOKENS[:2], values, mask_mod=mask_mod)
    assert not seen
    np.testing.assert_allclose(np.asarray(output)[:, 0, 0, 0], [4, 9.5], rtol=1e-6)


@backends.one_of_each
def test_a_short_list_and_a_custom_derivative_compile(backend):
    def functions(blocks, gain):
        return {
            "score_mod": lambda score, b, h, i, j: jax.nn.softplus(score * gain[h]),
            "mask_mod": lambda b, h, i, j: (blocks[h, i // 32] == j // 32).any(),
        }

    blocks = np.random.default_rng(0).integers(5, size=(2, 5, 3), dtype=np.int32)
    arrays = {"blocks": blocks, "gain": np.float32([2, -1])}
    check(make(backend, N=2, model=models.Model(functions, arrays)))


@pytest.mark.filterwarnings("ignore::jax_gqa.FallbackWarning")
@pytest.mark.parametrize(
    ("backend", "compiles"),
    [
        *((x, True) for x in (backends.PLAIN, backends.CPU)),
        (backends.CPU, False),
        pytest.param(backends.GPU, True, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_nan_where_a_score_is_hidden_reaches_no_gradient(backend, compiles):
    """The logarithms are NaN above the diagonal: one is XLA's, and the other the kernel's."""

    def of_distance(distance, **options):
        def functions(rate):
            def score_mod(score, b, h, i, j):
                far = jnp.log1p(rate[h] * distance(i - j)) + jnp.log1p(distance(1.0 * i - j))
                far = far if compiles else jnp.arctan(far)
                return score * jnp.sqrt(1 + rate[h] * distance(1.0 * i - j) / 50) - far

            return {"score_mod": score_mod}

        model = models.Model(functions, {"rate": np.float32([2, 3])})
        return make(
            backend, T=70, N=2, is_causal=True, query_seq_lengths=[70, 0], model=model, **options
        )

    # The reference needs a function that is finite everywhere.
    options = {} if compiles else {"implementation": None}
    assert_accurate(of_distance(abs), of_distance(lambda x: x, **options).run())


def table_grad(score_mod, table, implementation, tokens=40):
    query = jax.random.normal(jax.random.key(0), (1, tokens, 2, 4))

    def loss(table):
        options = {"score_mod": lambda *x: score_mod(table, *x), "implementation": implementation}
        return jnp.sin(jax_gqa.attention(query, query, query, **options)).sum()

    return np.float32(jax.jit(jax.grad(loss))(table))


def test_a_score_of_minus_infinity_gives_no_gradient():
    def score_mod(weights, score, b, h, i, j):
        return score + jnp.log(weights[i] + weights[j])

    grads = [table_grad(score_mod, np.arange(40.0) % 3, x) for x in ("xla", "native")]
    np.testing.assert_allclose(*grads, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_branch_copies_no_array_and_gives_no_gradient_unless_taken(is_compiled):
    def score_mod(table, score, b, h, i, j):
        key = j if is_compiled else jnp.maximum(i, j)
        return jax.lax.cond(key > 1, lambda: jnp.sqrt(table[key]), lambda: table[key])

    def total(table):
        call = Sizes((1,), 3, 3, 1, 1, 8), np.zeros((), int), np.float32
        mod, aux = mods.traced("score_mod", functools.partial(score_mod, table), *call)
        assert bool(mod.obstacle) != is_compiled
        scores, j = jnp.zeros((1, 1, 1, 1, 3)), jnp.arange(3).reshape(1, 1, 1, 1, 3)
        return mods.applied(mod, aux, 3, scores, scores[..., :1] == 0, 0 * j[..., :1], j).sum()

    table = np.resize(np.float32([-1, 0, 4]), 1001)
    step = jax.jit(jax.value_and_grad(total)).lower(table)
    assert "3x1001" not in step.as_text()
    value, gradient = step.compile()(table)
    np.testing.assert_allclose([value, *gradient[:4]], [1, 1, 1, 0.25, 0], rtol=1e-6)


@pytest.mark.filterwarnings("ignore::jax_gqa.FallbackWarning")
@pytest.mark.parametrize(
    ("compiles", "implementation"), [(True, "native"), (False, None), (False, "xla")]
)
def test_inner_functions_inside_shard_map(compiles, implementation):
    """Their inputs vary over other mesh axes than when they were traced."""

    def attend(tokens, offset, gains, shared):
        def score_mod(score, b, h, i, j):
            x = jax.nn.softplus(shared * (i - j if compiles else score * gains[b]))
            x = jax.lax.cond(x > 1, lambda: x / 2, lambda: x + shared)
            return score + jax.lax.fori_loop(0, 2, lambda _, x: jnp.sin(x) + 1, x)

        options = {"score_mod": score_mod, "query_offset": offset, "implementation": implementation}
        return jax_gqa.attention(tokens, tokens, tokens, **options)

    def gradients(function):
        tokens = np.random.default_rng(0).standard_normal((2, 6, 1, 4), np.float32)
        grad = jax.grad(lambda *x: jnp.sin(function(*x)).sum(), (0, 2, 3))
        return jax.device_get(jax.jit(grad)(tokens, np.int32([0, 3]), np.float32([1, 2]), 0.3))

    mesh, split = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",)), jax.P("x")
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=(*[split] * 3, jax.P()), out_specs=split)
    for found, wanted in zip(gradients(mapped), gradients(attend), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_plain_jax_runs_a_high_level_primitive():
    def mask_mod(b, h, i, j):
        return jnp.searchsorted(jnp.arange(40), i ^ j) == 0

    values = jnp.broadcast_to(jnp.arange(20.0)[:, None, None], (2, 20, 2, 8))
    output = jax_gqa.attention(*TOKENS[:2], values, mask_mod=mask_mod, implementation="xla")
    np.testing.assert_allclose(output, values, rtol=1e-6)


def test_a_narrow_tables_gradient_is_summed_in_float32():
    def score_mod(table, score, b, h, i, j):
        return score + table[h, jnp.clip(j - i, -1, 1) + 1]

    narrow, wide = (
        table_grad(score_mod, jnp.zeros((2, 3), x), None, 600) for x in ("bfloat16", "f4")
    )
    assert np.linalg.norm(narrow - wide) < 0.01 * np.linalg.norm(wide)


def test_a_narrow_index_gives_a_long_table_its_whole_gradient():
    """The tests' compiler options bring out the scatter that wraps 300 into the index's type."""
    tokens = make(backends.CPU, B=1, T=100, N=1, K=1).inputs.values()

    def loss(table, dtype):
        def score_mod(score, b, h, i, j):
            return score * table[i.astype(dtype)]

        return jax_gqa.attention(*tokens, score_mod=score_mod).sum()

    narrow, wide = (
        backends.CPU.jit(jax.grad(functools.partial(loss, dtype=x)))(jnp.ones(300))
        for x in (jnp.uint8, jnp.int32)
    )
    assert np.count_nonzero(wide) == 100
    np.testing.assert_array_equal(narrow, wide)


def test_debug_nans_passes_a_function_that_is_nan_only_where_hidden():
    with jax.debug_nans(True), jax.debug_infs(True):
        options = {"is_causal": True, "score_mod": lambda score, b, h, i, j: -jnp.log1p(i - j)}
        np.testing.assert_allclose(jax_gqa.attention(*TOKENS, **options), 1, rtol=1e-6)


def test_an_offset_reaches_q_idx_whole():
    found = jax_gqa.mask_tiles(
        lambda b, h, i, j: i == 2**30 + 70, (1, 128, 1), query_offset=2**30 + 9
    )
    assert found.picture() == "▒▒\n··"


@backends.on_kernels
def test_what_cannot_be_compiled_falls_back(backend):
    options = {"T": 130, "S": 140, "N": 2, "query_offset": [10, 0], "model": models.dot_product}
    problem = make(backend.replace(precision="highest"), **options)
    with pytest.raises(jax_gqa.KernelError, match="score_mod cannot be compiled: dot_general"):
        problem.run()
    with pytest.warns(jax_gqa.FallbackWarning, match="dot_general"):
        results = problem.replace(options=problem.options | {"implementation": None}).run()
    assert_accurate(problem, results)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda s, b, h, i, j: s + (jnp.arange(17) * i == j).sum(), r"shape \(17,\)"),
        (lambda s, b, h, i, j: s + sum(TABLE[0, i + n] * j for n in range(17)), "reads 18 vectors"),
        (lambda s, b, h, i, j: s + TABLE[i][j], "Index the captured array once"),
        (lambda s, b, h, i, j: jax.lax.cond(i * j > 0, jnp.sin, jnp.cos, s), "cond"),
    ],
)
def test_the_reason_for_a_fallback_is_named(function, reason):
    with pytest.raises(jax_gqa.KernelError, match=reason):
        jax.jit(
            lambda *x: jax_gqa.attention(*x, score_mod=function, implementation="native")
        ).lower(*TOKENS)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"score_mod": 1.0}, TypeError, r"score_mod must be a function of \(score, b, h"),
        ({"score_mod": lambda s, b, h, i, j: i - j}, TypeError, "must return a float.*int32"),
        ({"score_mod": lambda s, b, h, i, j: None}, TypeError, "must return a float.*None"),
        ({"score_mod": lambda s, b, h, i, j: s + TABLE[h]}, ValueError, r"scalar.*float32\[20\]"),
        ({"score_mod": lambda b, h, i, j: i}, TypeError, r"called score_mod\(score, b, h"),
        ({"score_mod": lambda s, b, h, i, j: s + REF[h, 0]}, TypeError, "uses a Ref"),
        ({"mask_mod": lambda b, h, i, j: i > j, "query_offset": 2**31}, ValueError, "fit in int32"),
        ({"mask_mod": lambda *_: True, "query_offset": 2**31 - 19}, ValueError, "to 2147483628,"),
        ({"score_mod": lambda s, b, h, i, j: jax.new_ref(s)[...]}, TypeError, "makes a Ref"),
        ({"mask_mod": lambda b, h, i, j: 1.0 * i}, TypeError, "mask_mod must return a bool"),
        ({"mask_mod": lambda b, h, i, j: (i > j, i < j)}, TypeError, "must return a bool"),
        ({"mask_mod": lambda b, h, i, j: i > j or j < 4}, TypeError, r"Use &, \|"),
        ({"mask_mod": lambda b, h, i, j: np.ones(20, bool)[j]}, TypeError, "jnp.asarray"),
    ],
)
def test_a_mistake_is_named(options, error, message):
    with pytest.raises(error, match=message):
        jax_gqa.attention(*TOKENS, **options)


def test_a_lone_query_needs_its_place_only_if_the_function_asks_for_it():
    def call(mask_mod):
        return jax.eval_shape(
            lambda q, *kv: jax_gqa.attention(q[:, :1], *kv, mask_mod=mask_mod), *TOKENS
        )

    assert call(lambda b, h, i, j: j < 4).shape == (2, 1, 2, 8)
    with pytest.raises(ValueError, match="query_offset must be given"):
        call(lambda b, h, i, j: j <= i)


@pytest.mark.parametrize(("queries", "keys"), [(0, 20), (20, 0)])
def test_no_tokens(queries, keys):
    query, key = TOKENS[0][:, :queries], TOKENS[1][:, :keys]
    options = functions_of(models.nonlinear) | {"bias": np.zeros((1, 1, 1, 1), np.float32)}
    attend = jax.jit(lambda: jax_gqa.attention(query, key, key, **options))
    np.testing.assert_array_equal(attend(), np.zeros(query.shape))
