"""The targets and the variants that the kernels are compiled for."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jax_gqa._attention import mods
from jax_gqa._attention.backends import launch, sm90_traits
from jax_gqa._attention.backends.gpu import FloatType, Variant
from jax_gqa._attention.spec import Sizes
from jax_gqa._jit import targets
from support.gpu import amd_compilers

NVIDIA = [(name, "NVRTC") for name in ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")]
AMD = [("gfx90a", "hipRTC"), ("gfx942", "hipRTC"), ("gfx950", "clang")]


# Each other target has the code of one of these, with other limits, so fewer kernels will do.
_WITH_EVERY_KERNEL = ("sm_80", "sm_90a", "gfx942")


def common_kernels(target):
    """By label."""
    kernels = launch.common_kernels(target)
    left_out = set() if target in _WITH_EVERY_KERNEL else {"D=64", "cached"}
    return {label: build() for label, build, _ in kernels if left_out.isdisjoint(label.split())}


@pytest.fixture
def target(request, monkeypatch):
    name, compiler = request.param
    if compiler != "NVRTC":
        amd_compilers.use(monkeypatch, compiler)
    return targets.named(name)


def on(*pairs):
    return pytest.mark.parametrize("target", pairs, indirect=True, ids="-".join)


TILED_BIAS = {"bias": FloatType.BFLOAT16, "copyable_bias": True}
TUNED = {
    "d64": Variant(True, 64, 64),
    "d64-dropout": Variant(True, 64, 64, dropout=True),
    "d64-bias": Variant(True, 64, 64, **TILED_BIAS),
    "d96": Variant(True, 96, 96),
    "d128": Variant(True, 128, 128),
    "d128-float16-dropout": Variant(False, 128, 128, dropout=True),
    "d128-softcap": Variant(True, 128, 128, softcap=True),
    "d128-segments": Variant(True, 128, 128, segments=True),
    "d128-reproducible": Variant(True, 128, 128, reproducible=True),
    "d192-128": Variant(True, 192, 128),
    "d256": Variant(True, 256, 256),
    "d512": Variant(True, 512, 512),
}


@functools.cache
def with_mods(model):
    """The fields of a Variant that has the functions of one of models.py."""
    chosen, found = model(2, 4, 256), {}

    def trace(arrays):
        place = Sizes((2,), 256, 256, 4, 2, 64), np.int32(0), np.dtype(np.float32)
        for name, function in chosen.functions(**arrays).items():
            found[name], _ = mods.traced(name, function, *place)

    jax.eval_shape(trace, chosen.arrays)
    return found | {"tiles": "mask_mod" in found}


def differentiated(variant):
    return sm90_traits.forward(dataclasses.replace(variant, low_bits=True))


def _fitted(size, *lengths, group=None, **fields):
    return sm90_traits.forward(Variant(True, size, size, low_bits=True, **fields), group, *lengths)


FITTED = {
    "one-consumer": _fitted(128, 64, 2048),
    "one-consumer-d192": _fitted(192, 64, 2048),
    "one-consumer-split": _fitted(128, 16, group=4),
    "four-consumers": _fitted(64, 512, 512, False, True),
    "bias-gradient": sm90_traits.score_grad(TUNED["d64-bias"], queries=2048),
    "d72": _fitted(80, 1024, 1024, True),
    "d256-few-keys": _fitted(256, 300, 300),
    "softcap-long-rows": _fitted(128, 8192, 8192, softcap=True),
}
PASSES = [sm90_traits.forward, differentiated, sm90_traits.backward]
