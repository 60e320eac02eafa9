"""The implementations under test, each with a type and a head size that it serves."""

import contextlib
import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gqa
from support.gpu import kernel_targets

TF32_EPSILON = 2.0**-10


@functools.cache
def _compiler_options(optimised):
    """XLA's defaults, which conftest.py lowers, or its quickest way to compile."""
    options = {"xla_backend_optimization_level": 3 if optimised else 0}
    with_emitters = {**options, "xla_cpu_use_fusion_emitters": optimised}
    try:
        jax.jit(lambda: 0).lower().compile(with_emitters)
    except jax.errors.JaxRuntimeError:  # newer releases have dropped the option
        return options
    return with_emitters


@dataclasses.dataclass(frozen=True)
class Backend:
    kind: str  # "plain", "cpu" or "gpu"
    dtype: np.dtype
    head_dim: int = 64
    # Whether XLA optimises its own CPU code. That takes most of a test's time, and does not touch
    # the kernels.
    optimised: bool = True
    precision: str | None = None  # jax.default_matmul_precision around each call

    replace = dataclasses.replace

    def __str__(self):
        notes = ("tf32" if self.tf32 else self.precision, None if self.optimised else "O0")
        return "-".join([self.kind, str(self.dtype), f"d{self.head_dim}", *filter(None, notes)])

    @property
    def tf32(self):
        """AMD's kernels, which the emulator runs, always multiply in full precision."""
        by_default = self.kind == "gpu" and self.dtype == np.float32 and self.precision is None
        return by_default and not os.environ.get("JAX_GQA_TARGET", "").startswith("gfx")

    @property
    def epsilon(self):
        """Of the operands of a product."""
        return TF32_EPSILON if self.tf32 else float(jnp.finfo(self.dtype).eps)

    def at_its_precision(self):
        if self.precision is None:
            return contextlib.nullcontext()
        return jax.default_matmul_precision(self.precision)

    def target(self, handler):
        """As `kernel_targets.called` names it."""
        if self.kind != "gpu":
            return f"attention_{handler}"
        return kernel_targets.on_a_gpu(handler, self.dtype, self.tf32)

    def jit(self, function, **options):
        compiler_options = _compiler_options(self.optimised)
        if self.kind == "gpu":  # timing XLA's own kernels is slow, more so on a shared card
            compiler_options = {**compiler_options, "xla_gpu_autotune_level": 0}
        return jax.jit(function, compiler_options=compiler_options, **options)

    @property
    def implementation(self):
        """A kernel back end raises where it would otherwise fall back to plain JAX."""
        return "xla" if self.kind == "plain" else "native"

    def attention(self, *arrays, **options):
        options.setdefault("implementation", self.implementation)
        with self.at_its_precision():
            return jax_gqa.attention(*arrays, **options)


BFLOAT16, FLOAT16, FLOAT32, FLOAT64 = map(
    np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
)

PLAIN = Backend("plain", FLOAT32, optimised=False)
PLAIN_BFLOAT16 = Backend("plain", BFLOAT16, optimised=False)
CPU = Backend("cpu", FLOAT32, optimised=False)
CPU_BFLOAT16 = Backend("cpu", BFLOAT16, optimised=False)
CPU_FLOAT64 = Backend("cpu", FLOAT64, 24, optimised=False)
GPU = Backend("gpu", BFLOAT16, 128)
GPU_FLOAT16 = Backend("gpu", FLOAT16, 64)
GPU_TF32 = Backend("gpu", FLOAT32, 128)
GPU_FLOAT32 = Backend("gpu", FLOAT32, 64, precision="highest")

ALL_CPU = (
    CPU_BFLOAT16,
    Backend("cpu", FLOAT16, 128, optimised=False),
    CPU,
    CPU_FLOAT64,
)
FLOAT32_ON_A_GPU = (GPU_TF32, GPU_FLOAT32)
# Tiles depend on the head size and the type's width, but not on which 16-bit type it is.
EACH_GPU_TILING = (GPU, GPU_FLOAT16, *FLOAT32_ON_A_GPU)
ALL_GPU = (*EACH_GPU_TILING, Backend("gpu", BFLOAT16, 64), Backend("gpu", FLOAT16, 128))
OPTIMISED_PLAIN = tuple(Backend("plain", dtype) for dtype in (BFLOAT16, FLOAT16, FLOAT32, FLOAT64))

EVERY = (PLAIN, *ALL_CPU, *ALL_GPU)
ONE_OF_EACH = (PLAIN, CPU, GPU)
# Each new set of options compiles GPU kernels, so most sets get one or two of the GPU back ends.
BOTH_WIDTHS = (PLAIN, CPU, CPU_BFLOAT16, GPU, GPU_FLOAT16)


def params(chosen, memcheck=False):
    on_a_gpu = [pytest.mark.gpu, pytest.mark.memcheck] if memcheck else [pytest.mark.gpu]
    return [pytest.param(x, id=str(x), marks=on_a_gpu if x.kind == "gpu" else []) for x in chosen]


def only(*chosen, memcheck=False):
    """Decorates a test to run it on these back ends. `memcheck` marks those on a GPU."""
    return pytest.mark.parametrize("backend", params(chosen, memcheck), indirect=True)


one_of_each = only(*ONE_OF_EACH)
both_widths = only(*BOTH_WIDTHS)
on_kernels = only(CPU, GPU)
