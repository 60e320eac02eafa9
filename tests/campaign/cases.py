"""Turns a case's numbers into a call, and runs it on this process's machine."""

import contextlib
import ctypes
import functools
import os
import sys
import traceback
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from support.attention.models import Model
from support.backends import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Backend

from campaign import attention, caches, functions, norms, verdicts
from campaign.dice import Dice, Die
from campaign.workers import FIRST_OF_FUNCTIONS, Outcome

# Variants take these in turn. Each is draw(dice, backend) -> Trial.
OPERATIONS = (
    ("attention", attention.draw),
    ("cached_attention", caches.draw_cached),
    ("attention", attention.draw),
    ("group_query_attention", caches.draw_onnx),
    ("attention", attention.draw),
    ("serving", caches.draw_serving),
    ("attention", attention.draw),
    ("norm", norms.draw),
    ("attention", attention.draw_short),
    ("attention", attention.draw_fitted),
    ("attention", attention.draw_short),
)
FUNCTIONS = (("mask_tiles", functions.draw_tiles), ("functions", functions.draw_attention))

_M_PERTURB = -6  # from glibc's malloc.h
_POOL_BITS = 28  # 256 MiB, many times what a case needs


def _backend(machine, die):
    """And the value of JAX_GQA_KERNELS."""
    dtype = die.one_of(BFLOAT16, BFLOAT16, BFLOAT16, FLOAT16, FLOAT16, FLOAT32, FLOAT32)
    is_precise, is_portable = die.one_in(2), die.one_in(3)
    if machine == "cpu":
        dtype = FLOAT64 if dtype == BFLOAT16 and is_portable else dtype
        return Backend("cpu", dtype, optimised=False), ""
    precision = "highest" if dtype == FLOAT32 and is_precise else None
    backend = Backend("gpu", dtype, optimised=machine == "gpu", precision=precision)
    is_amds = machine.startswith("gfx")
    return backend, "portable" if is_portable or is_amds else ""


@functools.cache
def _gpu_filler():
    """XLA's allocator keeps a region once it has one, and halves it exactly for these arrays."""

    def compiled(powers):
        def fill():
            return [jnp.full(2**power // 4, np.uint32(2**32 - 1)) for power in powers]

        return jax.jit(fill).lower().compile()

    jax.block_until_ready(compiled([_POOL_BITS])())
    return compiled(range(_POOL_BITS - 1, 7, -1))


@contextlib.contextmanager
def free_memory_as_nan(machine):
    """In every float type. The emulator does this by itself."""
    if machine == "gpu":
        jax.block_until_ready(_gpu_filler()())
    set_option = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if machine != "cpu" or set_option is None:
        yield
        return
    set_option(_M_PERTURB, 256)  # malloc then fills with the complement of the low byte
    try:
        yield
    finally:
        set_option(_M_PERTURB, 0)


@functools.lru_cache(maxsize=1)
def _shared(*program):
    return {}


def forget_programs():
    _shared.cache_clear()
    jax.clear_caches()


def _brief(value):
    if isinstance(value, np.ndarray) and value.ndim:
        return f"{value.dtype}{list(value.shape)}"
    return "random" if isinstance(value, Model) else str(value)


def run(machine, seed, case):
    """`case` is (variant, program, draw)."""
    dice = Dice(*(Die(depth, seed, *case[:depth]) for depth in (1, 2, 3)))
    operations = OPERATIONS if case[0] < FIRST_OF_FUNCTIONS else FUNCTIONS
    name, draw = operations[case[0] % len(operations)]
    backend, kernels = _backend(machine, dice.variant)
    if operations is FUNCTIONS:
        backend = backend.replace(dtype=FLOAT32, precision="highest")
    label = f"{name} {backend.dtype} {'tf32 ' * backend.tf32}{kernels}".strip()
    trial = draw(dice, backend)
    arguments = ", ".join(f"{key}={_brief(value)}" for key, value in trial.arguments.items())
    try:
        with (
            mock.patch.dict(os.environ, JAX_GQA_KERNELS=kernels),
            jax.enable_x64(backend.dtype == FLOAT64),
            free_memory_as_nan(machine),
            verdicts.collecting_near_misses() as near,
        ):
            label += trial.check(_shared(machine, seed, *case[:2])) or ""
    except Exception as error:
        is_plain = isinstance(error, AssertionError) and str(error)
        fault = str(error).strip() if is_plain else traceback.format_exc(limit=-3)
        return Outcome(label, "FAILED", f"{arguments}\n{fault}")
    return Outcome(label, "NEAR MISS", "\n".join([arguments, *near])) if near else Outcome(label)
