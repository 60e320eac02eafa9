"""Loads cuda_driver.cc. The handlers open libcuda once, so every test must share this one."""

import contextlib
import ctypes
import functools
import importlib.metadata

import jax
import pytest

from emulator import toolchain


@functools.cache
def load():
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        pytest.skip("the handlers would open NVIDIA's own driver")
    files = importlib.metadata.files("nvidia-cuda-runtime")
    (header,) = (file.locate() for file in files if file.match("include/cuda.h"))
    started = toolchain._start(
        *("-std=c++17", "-Wl,-soname,libcuda.so.1", f"-I{header.parent}"),
        *("-isystem", jax.ffi.include_dir(), toolchain.NATIVE / "cuda_driver.cc"),
    )
    library = ctypes.CDLL(toolchain.finish(started))
    library.stand_in_take_launches.restype = ctypes.c_char_p
    return library
