"""Makes JAX's CPU devices act as AMD or NVIDIA GPUs."""

import contextlib
import ctypes
import functools
import os

import jax
import pytest

from emulator import cuda_driver, lt, toolchain
from jax_gqa._core import native, op
from jax_gqa._jit import compiler, devices, targets
from jax_gqa._matmul import library as matmul_library

_POINTER = ctypes.c_void_p


def _target_name(platform, handler):
    """XLA takes a name once, so each vendor's handlers get a version number of their own."""
    return f"emulated_{handler}" + "_v0" * (platform == "cuda")


def _address(capsule):
    prototype = ctypes.PYFUNCTYPE(_POINTER, ctypes.py_object, ctypes.c_char_p)
    return _POINTER(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None))


@functools.cache
def bridge():
    """Registers the GPU handlers for the CPU, under names of their own."""
    library = ctypes.CDLL(toolchain.finish(toolchain.start_bridge()))
    library.bridge_bind.restype = _POINTER
    extension = native.extension()
    for platform, handlers in (
        ("rocm", extension.rocm_handlers()),
        ("cuda", extension.gpu_handlers()),
    ):
        for handler, stages in handlers.items():
            bound = library.bridge_bind(_address(stages["initialize"]), _address(stages["execute"]))
            name = _target_name(platform, handler)
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_POINTER(bound)))
            jax.ffi.register_ffi_target_as_batch_partitionable(name)
    return library


@functools.cache
def runtime(*options):
    """The stand-in HIP runtime, with a stream on each device. A process can have only one."""
    emulator, hip = toolchain.start_emulator(), toolchain.start_hip_runtime(*options)
    streams = (_POINTER * 8).in_dll(bridge(), "bridge_streams")
    ctypes.CDLL(toolchain.finish(emulator), ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(toolchain.finish(hip))
    library.stand_in_take_launches.restype = ctypes.c_char_p
    for device in reversed(range(len(streams))):
        library.hipSetDevice(device)
        library.hipStreamCreate(ctypes.byref(streams, device * ctypes.sizeof(_POINTER)))
    return library


@functools.cache
def _nvidia_emulator():
    return ctypes.CDLL(toolchain.finish(toolchain.start_nvidia_emulator()), ctypes.RTLD_GLOBAL)


@contextlib.contextmanager
def lowering_for(target):
    """Programs for the CPU call the GPU handlers, with the emulator's builds for `target`."""
    bridge()
    platform = devices.platform_of(target)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_GQA_TARGET", target)
        patch.setattr(compiler, "build", toolchain.build)
        patch.setattr(compiler, "require", lambda target: None)  # g++ stands in for it
        patch.setattr(native, "target_name", functools.partial(_target_name, platform))
        patch.setattr(matmul_library, "local_gpu", lt.local_gpu)
        patch.setattr(matmul_library, "WORKSPACE_BYTES", lt.WORKSPACE_BYTES)
        context = op.Context
        patch.setattr(op, "Context", lambda _, *rest: context(platform, *rest))
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()


class Machine:
    def __init__(self, architecture, multiprocessors=None):
        """Only NVIDIA's `multiprocessors` can be chosen. A loaded kernel keeps the first count."""
        self.architecture = architecture
        self._multiprocessors = multiprocessors or int(os.environ.get("JAX_GQA_EMULATOR_SMS", "6"))
        self._is_nvidias = devices.platform_of(architecture) == "cuda"
        if self._is_nvidias:
            toolchain.start_nvidia_emulator()
        self._runtime = runtime()  # whose streams serve for both vendors
        if self._is_nvidias:
            self._runtime = cuda_driver.load()
        self._launches = []
        self._runtime.stand_in_take_launches()
        self.reorder(int(os.environ.get("JAX_GQA_EMULATOR_SEED", "0")))

    def reorder(self, seed):
        """Three seeds in a row run each block's waves rising, falling and shuffled."""
        if self._is_nvidias:
            self._runtime.stand_in_configure(
                toolchain.capability(self.architecture),
                targets.named(self.architecture).shared_bytes(),
                self._multiprocessors,
                seed,
                int(1000 * float(os.environ.get("JAX_GQA_EMULATOR_SECONDS", "120"))),
                _nvidia_emulator().run_grid,
            )
        else:
            self._runtime.stand_in_configure(self.architecture.encode(), seed)

    def launches(self):
        """(kernel, device) for each that has finished."""
        for line in self._runtime.stand_in_take_launches().decode().splitlines():
            kernel, device = line.split()
            self._launches.append(
                (kernel.removeprefix("jax_gqa_").removeprefix("portable_"), int(device))
            )
        return self._launches

    def kernels(self):
        return {kernel for kernel, _ in self.launches()}


@contextlib.contextmanager
def emulated(architecture="gfx942", compiled_for=None, multiprocessors=None):
    machine = Machine(architecture, multiprocessors)
    with lowering_for(compiled_for or architecture):
        yield machine
