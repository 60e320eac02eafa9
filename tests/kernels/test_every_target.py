"""The real kernels compile for every GPU, keep to their registers and use its matrix units."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import pytest
from support.attention import models
from support.gpu import binaries, handler_calls
from support.gpu.builds import (
    AMD,
    NVIDIA,
    common_kernels,
    on,
    target,  # noqa: F401
    with_mods,
)

import jax_gqa
from jax_gqa.__main__ import main
from jax_gqa._attention.backends import portable, short
from jax_gqa._attention.backends.gpu import (
    HEAD_SIZES,
    LATENT_SIZES,
    CacheType,
    FloatType,
    Variant,
    tile_channels,
)
from jax_gqa._cache import native
from jax_gqa._jit import targets

pytestmark = pytest.mark.toolchains

STREAMING = ("forward", "tangent", "query_grad", "key_grad", "score_grad")
FEATURES = ("dropout", "traced_scale", "softcap", "alibi", "mask", "segments", "sinks")
EVERY_FEATURE = {"bias": FloatType.FLOAT32, **dict.fromkeys(FEATURES, True)}
FLOAT8 = {"cached": True, "cache_type": CacheType.FLOAT8_E4M3FN, "token_scales": True}
INT8 = FLOAT8 | {"cache_type": CacheType.INT8}
PACKED_PAGES = {"cached": True, "paged": True, "varlen": True}


def multiplies_matrices(binary):
    instructions = ("v_mfma_f32",) if binary.target.startswith("gfx") else ("HMMA", "HGMMA")
    return any(map(binaries.disassembly(binary).__contains__, instructions))


def layout_of(kernel, variant, target, rows=1):  # noqa: F811
    if kernel == "decode":
        return portable.decode(variant, target, rows)
    return portable.streaming(kernel, variant, target)


@on(("sm_80", "NVRTC"), ("gfx942", "hipRTC"))
def test_the_compile_command(target, capsys):  # noqa: F811
    assert main(["compile", "--target", target.name]) == 0, capsys.readouterr()


@on(*NVIDIA, *AMD)
def test_common_kernels_compile_and_do_not_spill(target):  # noqa: F811
    built = common_kernels(target.name)
    assert len(built) >= 7
    if target.is_amd:  # nvdisasm takes a second for each
        assert all(map(multiplies_matrices, built.values()))
    assert {label: x.spilled_bytes for label, x in built.items() if x.spilled_bytes} == {}


@on(("sm_80", "NVRTC"), ("gfx942", "clang"))
@pytest.mark.parametrize("kernel", ["forward", "query_grad", "key_grad", "decode"])
def test_float16_does_not_spill(target, kernel):  # noqa: F811
    binary = layout_of(kernel, Variant(False, 128, 128), target).build()
    assert binary.spilled_bytes == 0
    assert multiplies_matrices(binary)


@on(("sm_86", "NVRTC"), ("gfx942", "clang"))
def test_short_sequences_with_a_bias_do_not_spill(target, monkeypatch):  # noqa: F811
    built, build = [], short.ShortTraits.build
    monkeypatch.setattr(short.ShortTraits, "build", lambda x: built.append(build(x)) or built[-1])
    monkeypatch.setenv("JAX_GQA_TARGET", target.name)
    step = jax.value_and_grad(lambda x, bias: jax_gqa.attention(x, x, x, bias).sum(), (0, 1))
    arrays = (jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in ((512, 49, 4, 32), (4, 49, 49)))
    handler_calls.calls_of(step, *arrays, platform="rocm" if target.is_amd else "cuda")
    assert [x.spilled_bytes for x in built] == [0, 0, 0]


@on(("sm_90a", "NVRTC"))
@pytest.mark.parametrize("size", [64, 128])
def test_decoding_of_draft_tokens_does_not_spill(target, size):  # noqa: F811
    binary = layout_of("decode", Variant(True, size, size), target, rows=32).build()
    assert binary.spilled_bytes == 0


@on(("sm_90a", "NVRTC"))
@pytest.mark.parametrize("cache", [FLOAT8, INT8], ids=["float8", "int8"])
def test_decoding_an_8_bit_cache_does_not_spill(target, cache):  # noqa: F811
    layout = portable.decode(Variant(True, 128, 128, **cache), target, 4, kv_heads=512)
    assert layout.blocks_per_multiprocessor == 2
    assert layout.build().spilled_bytes == 0


@pytest.mark.parametrize(
    ("target", "variant"),
    [
        (("sm_80", "NVRTC"), Variant(True, 128, 128, **FLOAT8 | PACKED_PAGES)),
        (("sm_89", "NVRTC"), Variant(True, 576, 512, latent=True, **PACKED_PAGES)),
        (("gfx942", "clang"), Variant(True, 128, 128, batch_invariant=True, circular=True, **INT8)),
    ],
    indirect=["target"],
    ids=["float8", "latent", "invariant"],
)
@pytest.mark.parametrize("kernel", ["forward", "decode"])
def test_serving_does_not_spill(target, variant, kernel):  # noqa: F811
    assert layout_of(kernel, variant, target).build().spilled_bytes == 0


@pytest.mark.parametrize(
    ("target", "size", "kernel"),
    [
        (("sm_90a", "NVRTC"), 128, "tangent"),
        (("sm_90a", "NVRTC"), 512, "forward"),
        (("sm_90a", "NVRTC"), 512, "query_grad"),
        (("gfx942", "clang"), 512, "key_grad"),
    ],
    indirect=["target"],
)
def test_tangents_and_the_widest_heads_do_not_spill(target, size, kernel):  # noqa: F811
    assert layout_of(kernel, Variant(True, size, size), target).build().spilled_bytes == 0


@on(("sm_86", "NVRTC"), ("gfx90a", "clang"))
@pytest.mark.parametrize("kernel", STREAMING)
def test_float32_with_every_feature_compiles(target, kernel):  # noqa: F811
    variant = Variant(False, 64, 64, float32=True, **EVERY_FEATURE)
    assert multiplies_matrices(layout_of(kernel, variant, target).build())


@on(("sm_90a", "NVRTC"), ("gfx90a", "hipRTC"))
def test_the_gradient_of_every_kind_of_aux_array_does_not_spill(target):  # noqa: F811
    variant = Variant(True, 64, 64, **with_mods(models.nonlinear))
    assert layout_of("aux_grad", variant, target).build().spilled_bytes == 0


@on(
    *((name, "NVRTC") for name in ("sm_80", "sm_88", "sm_90a", "sm_107")),
    ("gfx90a", "hipRTC"),
    ("gfx950", "clang"),
)
@pytest.mark.parametrize("scans", [False, True])
def test_the_append_kernel_does_not_spill(target, scans):  # noqa: F811
    binary = native.build_append(jnp.bfloat16, native.USUAL_TABLE, target.name, scans)
    assert binary.spilled_bytes == 0


@pytest.mark.parametrize("name", targets.TARGETS)
def test_every_variant_fits_in_shared_memory(name):
    """Each kernel asserts, as it compiles, that it needs no more than its layout says."""
    target = targets.named(name)  # noqa: F811
    sizes = {tile_channels(*pair) for pair in itertools.product(HEAD_SIZES, repeat=2)}
    types = ({}, {"float32": True})
    functions = EVERY_FEATURE | with_mods(models.nonlinear)
    options = ({}, {"dropout": True}, functions)
    for size, dtype, chosen in itertools.product(sizes, types, options):
        variant = Variant(False, *size, **dtype, **chosen)
        if variant.float32 and target.shared_kib == 64 and sum(size) >= 512:  # some fall back
            assert layout_of("forward", variant, target).shared_bytes <= 64 * 1024
            continue
        kernels = (*STREAMING, *["aux_grad"] * bool(variant.mods))
        for kernel, rows in (*((kernel, 1) for kernel in kernels), ("decode", 1), ("decode", 64)):
            layout = layout_of(kernel, variant, target, rows)
            assert layout.shared_bytes <= 1024 * target.shared_kib, layout


@pytest.mark.parametrize("name", targets.TARGETS)
def test_every_cache_fits_in_shared_memory(name):
    """With batch_invariant both kernels also take the same blocks of keys, whatever the options."""
    target = targets.named(name)  # noqa: F811
    sizes = {(*tile_channels(*x), False) for x in itertools.product(HEAD_SIZES, repeat=2)}
    pairs = [(head, value) for head, value in itertools.product(*LATENT_SIZES) if value <= head]
    sizes |= {(*tile_channels(*pair, latent=True), True) for pair in pairs}
    for (*size, latent), float32, cache in itertools.product(sizes, (False, True), ({}, FLOAT8)):
        variant = Variant(False, *size, latent=latent, float32=float32, **cache)
        invariant = dataclasses.replace(variant, batch_invariant=True)
        with_options = dataclasses.replace(invariant, **EVERY_FEATURE)
        layouts = [layout_of("forward", x, target) for x in (variant, invariant, with_options)]
        is_wide = latent or max(size) > 256
        if not (is_wide and float32 and target.shared_kib < 128):  # or the forward kernel decodes
            layouts += [layout_of("decode", x, target, rows=64) for x in (variant, invariant)]
        assert all(x.shared_bytes <= target.shared_bytes() for x in layouts), variant
        assert len({x.key_tile for x in layouts if x.variant.batch_invariant}) == 1
