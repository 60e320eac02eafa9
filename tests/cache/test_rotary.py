"""`Rotary` and `apply_rotary`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import backends
from support.cache.rotation import assert_rounded_once, rotate, tables
from support.sharded import EXPLICIT, TOKENS, mesh_of, on_both_meshes

import jax_gqa
from jax_gqa import Rotary, apply_rotary
from jax_gqa._cache.rotary import tables_at

X = np.random.default_rng(0).standard_normal((2, 5, 4, 12))
POSITIONS = np.int32([[0, 1, 2, 4096, 4097], [7, 7, 3, 2, 100]])


def test_the_two_pairings_by_hand():
    x = np.float32([1, 2, 3, 4, 5]).reshape(1, 1, 5)
    cos, sin = np.float32([[0, -1]]), np.float32([[1, 0]])  # a quarter turn and a half turn
    assert apply_rotary(x, Rotary(cos, sin), [0]).ravel().tolist() == [-3, -2, 1, -4, 5]
    assert apply_rotary(x, Rotary(cos, sin, True), [0]).ravel().tolist() == [-2, 1, -3, -4, 5]


@pytest.mark.parametrize(
    ("dtype", "channels", "interleaved"),
    [("bfloat16", 12, False), ("float16", 6, True), ("float32", 2, False), ("float64", 12, True)],
)
def test_result_and_gradient(dtype, channels, interleaved):
    rotary = tables(4098, channels, interleaved, np.float64 if dtype == "float64" else np.float32)
    x, cotangent = X.astype(dtype), X[::-1].astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        result, pull_back = jax.vjp(lambda x: apply_rotary(x, rotary, POSITIONS), x)
        (gradient,) = pull_back(cotangent)
    assert result.dtype == gradient.dtype == dtype
    assert_rounded_once(result, rotate(x, rotary, POSITIONS))
    backwards = Rotary(rotary.cos, -rotary.sin, interleaved)
    assert_rounded_once(gradient, rotate(cotangent, backwards, POSITIONS))


def test_a_position_outside_the_tables_spoils_only_its_token():
    x, rotary, positions = X[:1].astype(np.float32), tables(8, 6), np.array([[7, 8, -1, 2**32, 0]])
    result, pull_back = jax.vjp(lambda x: apply_rotary(x, rotary, positions), x)
    assert np.isnan(result[0, 1:4]).all()
    assert_rounded_once(result[:, ::4], rotate(x[:, ::4], rotary, positions[:, ::4]))
    assert (pull_back(x)[0][0, 1:4] == 0).all()


def test_positions_broadcast_over_any_batch_axes():
    x, rotary = X.reshape(2, 1, 5, 4, 12).astype(np.float32), tables(8, 12)
    assert_rounded_once(apply_rotary(x, rotary, np.arange(5)), rotate(x, rotary, np.arange(5)))
    assert apply_rotary(x[:, :, :0], rotary, np.arange(0)).shape == (2, 1, 0, 4, 12)


@on_both_meshes
@pytest.mark.parametrize("positions_spec", [P(), P("batch")], ids=["shared", "split"])
def test_sharded_tokens_stay_where_they_are(axis_type, positions_spec):
    mesh, rotary = mesh_of((2, 4), axis_type), tables(4098, 8, interleaved=True)
    x = jax.device_put(X.astype(np.float32), NamedSharding(mesh, TOKENS))
    positions = jax.device_put(POSITIONS, NamedSharding(mesh, positions_spec))
    result = backends.CPU.jit(apply_rotary)(x, rotary, positions)
    assert result.sharding.is_equivalent_to(x.sharding, 4)
    assert_rounded_once(result, rotate(x, rotary, POSITIONS))


def test_create_is_exact_at_far_positions():
    rotary = Rotary.create(131072, 4, base=500000.0, interleaved=True)
    angles = np.arange(131072)[:, None] * [1, 500000**-0.5]
    assert (rotary.cos.dtype, rotary.interleaved) == (np.float32, True)
    assert_rounded_once(rotary.cos, np.cos(angles))
    np.testing.assert_allclose(rotary.sin, np.sin(angles), atol=2**-24, rtol=0)
    assert Rotary.create(3, 2, dtype=jnp.bfloat16).sin.dtype == jnp.bfloat16


def test_the_pairing_is_static():
    shapes = jax.tree.map(np.shape, tables(8, 6, interleaved=True))
    assert (shapes.cos, shapes.sin, shapes.interleaved) == ((8, 3), (8, 3), True)


def as_hugging_face_stores(table):
    return np.concatenate([table, table], axis=-1)


@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray, jnp.bfloat16])
@pytest.mark.parametrize("rows", [slice(None), slice(2), slice(5, 6)], ids=["all", "two", "one"])
def test_tables_with_a_column_for_each_channel_raise(as_array, rows):
    right = [x[rows] for x in jax.tree.leaves(Rotary.create(16, 32))]
    doubled = [as_array(as_hugging_face_stores(x)) for x in right]
    with pytest.raises(ValueError, match=r"Hugging Face.*the first half, table\[\.\.\., :16\]"):
        Rotary(*doubled)
    with pytest.raises(ValueError, match="the first half"):
        jax.eval_shape(lambda: Rotary(*doubled))
    with pytest.raises(ValueError, match=r"every other column, table\[\.\.\., ::2\]"):
        Rotary(*(as_array(np.repeat(x, 2, axis=-1)) for x in right), interleaved=True)


def test_equal_halves_that_are_no_mistake():
    x, usual = X.astype(np.float32), Rotary.create(16, 12)
    first_position = Rotary(usual.cos[:1], usual.sin[:1])
    np.testing.assert_array_equal(apply_rotary(x, first_position, 0), x)
    one_frequency = Rotary.create(16, 12, base=1.0)
    assert_rounded_once(apply_rotary(x, one_frequency, 3), rotate(x, one_frequency, np.int32([3])))
    assert jax.tree.map(as_hugging_face_stores, usual).cos.shape == (16, 12)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(usual)]
    assert paths == [".cos", ".sin"]


def test_debug_nans_stops_only_at_a_position_outside_the_tables():
    x, rotary = X.astype(np.float32), Rotary.create(16, 12)
    with jax.debug_nans(True), jax.disable_jit():
        apply_rotary(x, rotary, 15)
        with pytest.raises(FloatingPointError):
            apply_rotary(x, rotary, 16)


TABLE = np.ones((8, 3), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((5, 12))}, ValueError, r"x must have shape \[..., T, H, D\]"),
        ({"rotary": (TABLE, TABLE)}, TypeError, "rotary must be a jax_gqa.Rotary"),
        ({"rotary": Rotary(TABLE[:0], TABLE[:0])}, ValueError, "rotary.cos.*not be empty"),
        ({"rotary": Rotary(TABLE[0], TABLE[0])}, ValueError, r"rotary.cos.*\[positions, R/2\]"),
        ({"rotary": Rotary(TABLE, TABLE[1:])}, ValueError, "rotary.sin.*shape"),
        ({"rotary": Rotary(TABLE, np.float16(TABLE))}, TypeError, "rotary.sin.*float16"),
        ({"rotary": Rotary(TABLE, TABLE, "yes")}, TypeError, "rotary.interleaved"),
        ({"rotary": tables(8, 24)}, ValueError, "at most 6 for a head size of 12"),
        ({"positions": np.zeros(5)}, TypeError, "positions.*integers"),
        ({"positions": np.arange(2)}, ValueError, r"positions.*broadcastable to \(2, 5\)"),
    ],
)
def test_mistakes_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        apply_rotary(**{"x": X, "rotary": tables(8, 6), "positions": POSITIONS, **changes})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0, 4), "positions"), ((8, 5), "rotary_dim must be even"), ((8, 4, -1.0), "base")],
)
def test_create_names_mistakes(arguments, message):
    with pytest.raises(ValueError, match=message):
        jax_gqa.Rotary.create(*arguments)


def test_vmap_over_positions_on_an_explicit_mesh_with_x_from_outside_it():
    rotary = jax.device_get(tables(4098, 8))
    rotate_at = jax.jit(jax.vmap(lambda at: apply_rotary(np.float32(X), rotary, at)))
    expected = rotate_at(POSITIONS)
    with jax.set_mesh(mesh_of((2, 4), EXPLICIT)):
        found = rotate_at(jax.device_put(POSITIONS, P("batch")))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("spec", [P(), P(None, "batch")])
def test_positions_that_are_split_unlike_the_tokens(spec):
    mesh, rotary = mesh_of((2, 4), EXPLICIT), jax_gqa.Rotary.create(8, 4)
    x, positions = np.ones((2, 2, 1, 4), np.float32), np.int32([[0, 1], [7, 8]])
    placed = jax.device_put(x, NamedSharding(mesh, spec))
    split = jax.device_put(positions, NamedSharding(mesh, P("batch")))
    found = jax_gqa.apply_rotary(placed, rotary, split)
    assert found.sharding.is_equivalent_to(placed.sharding, 4)
    np.testing.assert_array_equal(found, jax_gqa.apply_rotary(x, rotary, positions))


def test_interleaved_may_be_an_array():
    table = np.float32([[0, 1]])
    assert Rotary(table, table, np.array(True)).interleaved is True


FREQUENCIES = np.array([1, 0.7, 500000**-0.5, 1e-9, 0, -0.3])


def exact_rows(frequencies, positions):
    angles = np.longdouble(positions)[..., None] * np.longdouble(frequencies)
    return np.float64(np.cos(angles)), np.float64(np.sin(angles))


@pytest.mark.parametrize(("dtype", "last"), [(np.float64, 10**7), (np.float32, 2**28)])
def test_frequencies_give_exact_angles_at_far_positions(dtype, last):
    frequencies = dtype([*FREQUENCIES, *[9.3] * (dtype == np.float32)])
    positions = np.int32([*range(100), *np.random.default_rng(0).integers(last, size=5000), last])
    rotary = Rotary.from_frequencies(frequencies)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = np.float64(tables_at(rotary, positions))
    np.testing.assert_allclose(found, exact_rows(frequencies, positions), atol=1e-7, rtol=0)
    assert (found[0, 0] == 1).all() and (found[1, 0] == 0).all()


def test_traced_frequencies_rotate_as_their_tables_and_have_a_gradient():
    x, frequencies = np.float32(X), np.float32(FREQUENCIES[:5])

    def turn(frequencies, scale):
        rotary = Rotary.from_frequencies(frequencies, scale=scale, interleaved=True)
        return apply_rotary(x, rotary, POSITIONS)

    def exact(frequencies, scale):
        cos, sin = exact_rows(frequencies, np.arange(4098))
        return rotate(x, Rotary(cos * scale, sin * scale, True), POSITIONS)

    @jax.jit
    def result_and_gradients(*arguments):
        result, pull_back = jax.vjp(turn, *arguments)
        return result, pull_back(x[::-1])

    result, gradients = result_and_gradients(frequencies, 1.25)
    assert_rounded_once(result, exact(frequencies, 1.25))
    for step in np.eye(6) * 1e-8:
        ahead, behind = (exact(frequencies + d[:5], 1.25 + d[5]) for d in (step, -step))
        slope = ((ahead - behind) * x[::-1]).sum()
        np.testing.assert_allclose(np.append(*gradients) @ step * 2, slope, rtol=1e-4)


def test_frequencies_give_nan_where_a_position_or_an_angle_is_out_of_range():
    x, positions = np.ones((5, 1, 4), np.float32), np.array([0, 2**30, 2**31 - 2, -1, 2**40])
    result = apply_rotary(x, Rotary.from_frequencies([1, 3], interleaved=True), positions)
    assert np.isnan(result[:, 0, ::2]).tolist() == [[0, 0], [0, 0], [0, 1], [1, 1], [1, 1]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@backends.only(backends.CPU, backends.GPU)
def test_the_bits_do_not_depend_on_the_program(backend, dtype):
    """NumPy fuses nothing. The tests' own flags would keep XLA from it too."""
    x = np.random.default_rng(0).standard_normal((300, 2, 12), np.float32)
    rotary, positions = Rotary.from_frequencies(FREQUENCIES, scale=1.1), np.arange(300) * 3001
    options = {"xla_backend_optimization_level": 3}
    turn = jax.jit(lambda x: apply_rotary((x * 3).astype(dtype), rotary, positions))
    found = turn.lower(x).compile(options)(x)
    cos, sin = (rows[:, None] for rows in jax.device_get(tables_at(rotary, positions)))
    a, b = np.split((x * 3).astype(dtype).astype(np.float32), 2, axis=-1)
    expected = np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
    np.testing.assert_array_equal(found, expected.astype(dtype))


@pytest.mark.parametrize(
    ("frequencies", "options", "error", "message"),
    [
        ([[1.0, 0.1]], {}, ValueError, r"inverse_frequencies must have shape \[R/2\]"),
        ([], {}, ValueError, "not empty"),
        ([1.0, np.nan], {}, ValueError, "inverse_frequencies must be finite"),
        ("fast", {}, TypeError, "inverse_frequencies must be an array of real numbers"),
        ([1, 0.1, 1, 0.1], {}, ValueError, r"Pass inverse_frequencies\[:2\]"),
        ([1.0], {"scale": [1.0, 2.0]}, ValueError, "scale must be a scalar"),
        (np.arange(7), {}, ValueError, "at most 6 for a head size of 12"),
    ],
)
def test_from_frequencies_names_mistakes(frequencies, options, error, message):
    with pytest.raises(error, match=message):
        apply_rotary(X, Rotary.from_frequencies(frequencies, **options), POSITIONS)


def test_frequencies_that_were_cast_with_a_model_raise():
    rotary = jax.tree.map(lambda x: np.asarray(x, jnp.bfloat16), Rotary.from_frequencies([0.3]))
    with pytest.raises(TypeError, match=r"rotary.inverse_frequencies.*float32; got bfloat16"):
        apply_rotary(X, rotary, POSITIONS)


def test_frequencies_on_an_explicit_mesh():
    rotary, x = Rotary.from_frequencies(FREQUENCIES), np.float32(X)
    with jax.set_mesh(mesh_of((2, 4), EXPLICIT)):
        tokens, positions = jax.device_put((x, POSITIONS), (TOKENS, P("batch")))
        result = jax.jit(apply_rotary)(tokens, jax.device_get(rotary), positions)
    assert result.sharding.is_equivalent_to(tokens.sharding, 4)
    as_tables = Rotary(*exact_rows(FREQUENCIES, np.arange(4098)))
    assert_rounded_once(result, rotate(x, as_tables, POSITIONS))
