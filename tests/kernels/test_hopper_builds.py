"""The Hopper kernels compile, with no GPU, into code that keeps to its registers."""

import dataclasses

import pytest
from support.attention import models
from support.gpu import binaries
from support.gpu.builds import FITTED, PASSES, TILED_BIAS, TUNED, differentiated, with_mods

from jax_gqa._attention.backends import sm90_traits
from jax_gqa._attention.backends.gpu import CacheType, FloatType, Variant

pytestmark = [pytest.mark.nvrtc, pytest.mark.toolchains]

EVERY_FEATURE = dict.fromkeys(
    ("dropout", "traced_scale", "softcap", "alibi", "mask", "segments", "reproducible"), True
) | {"traced_dropout": True, "max_logit": True}


def assert_clean(layout):
    binary = layout.build()
    assert "bytes spill stores" in binary.log
    assert (binary.spilled_bytes, binaries.slowdowns(binary)) == (0, [])
    assert "warning" not in binary.log


@pytest.mark.parametrize("choose", PASSES)
@pytest.mark.parametrize("name", TUNED)
def test_tuned_variants_neither_spill_nor_serialise(name, choose):
    assert_clean(choose(TUNED[name]))


@pytest.mark.parametrize("choose", [differentiated, sm90_traits.backward])
@pytest.mark.parametrize(("model", "size"), [(models.diffusion, 128), (models.t5, 64)])
def test_user_functions_neither_spill_nor_serialise(model, size, choose):
    assert_clean(choose(Variant(True, size, size, **with_mods(model))))


PACKED = {"varlen": True, "cached": True, "paged": True}
FLOAT8 = {"cache_type": CacheType.FLOAT8_E4M3FN, "token_scales": True}


@pytest.mark.parametrize("fields", [PACKED, PACKED | FLOAT8, {"low_bits": True}])
def test_splitting_keys_neither_spills_nor_serialises(fields):
    assert_clean(sm90_traits.forward(Variant(True, 128, 128, **fields), group=7))


@pytest.mark.parametrize("fields", [{"max_logit": True}, {"dropout": True, "traced_dropout": True}])
def test_largest_logits_and_traced_rates_neither_spill_nor_serialise(fields):
    assert_clean(differentiated(Variant(True, 128, 128, **fields)))


@pytest.mark.parametrize("name", FITTED)
def test_fitted_tiles_neither_spill_nor_serialise(name):
    assert_clean(FITTED[name])


@pytest.mark.parametrize("size", [80, 128])
def test_tangents_neither_spill_nor_serialise(size):
    assert_clean(sm90_traits.tangent(Variant(True, size, size), queries=1024))


def test_bias_gradient_neither_spills_nor_serialises():
    assert_clean(sm90_traits.score_grad(TUNED["d64-bias"]))


@pytest.mark.parametrize("choose", [differentiated, sm90_traits.backward, sm90_traits.score_grad])
@pytest.mark.parametrize(
    "variant",
    [
        Variant(False, 128, 128, **TILED_BIAS, **EVERY_FEATURE),
        Variant(True, 256, 256, bias=FloatType.FLOAT32, **EVERY_FEATURE),
    ],
    ids=["narrow", "wide"],
)
def test_all_features_together_keep_products_asynchronous(variant, choose):
    assert binaries.slowdowns(choose(variant).build()) == []


def test_too_few_registers_are_noticed():
    starved = dataclasses.replace(sm90_traits.backward(TUNED["d128"]), consumer_registers=200)
    binary = starved.build()
    assert binary.spilled_bytes > 0
    assert binaries.slowdowns(binary)
