"""Loads the compiled extension and registers its handlers with XLA."""

import contextlib
import functools
import importlib
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jaxlib.version

from jax_gqa._core.errors import NoKernelError

ABI_VERSION = 5

_REINSTALL = "Reinstall jax_gqa with pip"


def target_name(handler: str) -> str:
    """The custom-call name of a handler. A program exported under another ABI finds none."""
    return f"jax_gqa_{handler}_v{ABI_VERSION}"


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def _handlers(module: ModuleType) -> dict[str, dict[str, Any]]:
    """By XLA's name for the platform. It never serves a handler registered under "rocm"."""
    return {
        "cpu": module.cpu_handlers(),
        "CUDA": module.gpu_handlers(),
        "ROCM": module.rocm_handlers(),
    }


def handler_names(module: ModuleType) -> list[str]:
    return sorted({name for handlers in _handlers(module).values() for name in handlers})


@functools.cache
def extension() -> ModuleType:
    """The extension with its handlers registered. Raises NoKernelError if it is unusable."""
    try:
        module = importlib.import_module("jax_gqa._native")
    except ImportError as error:
        raise NoKernelError(
            f"the compiled extension did not load ({error}). {_REINSTALL}"
        ) from error
    if module.abi_version != ABI_VERSION:
        raise NoKernelError(
            f"the compiled extension at {module.__file__} has ABI version {module.abi_version}, "
            f"but the Python package needs {ABI_VERSION}. {_REINSTALL}"
        )
    # Registering a handler built on newer FFI headers stops every JAX back end from starting.
    if _release(jaxlib.version.__version__) < _release(module.jaxlib_version):
        raise NoKernelError(
            f"the compiled extension needs jaxlib {module.jaxlib_version} or later, but "
            f"{jaxlib.version.__version__} is installed. Upgrade jax and jaxlib"
        )
    for platform, handlers in _handlers(module).items():
        for handler, stages in handlers.items():
            jax.ffi.register_ffi_target(target_name(handler), stages, platform=platform)
    for handler in handler_names(module):
        jax.ffi.register_ffi_target_as_batch_partitionable(target_name(handler))
    return module


def register_if_usable() -> None:
    """Lets an exported program run with no call traced first. A call reports any trouble."""
    with contextlib.suppress(NoKernelError):
        extension()


def kernel_source_folder() -> Path:
    """The device sources that go with this Python code: a checkout's, else the installed ones."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "kernels"
    return installed if installed.is_dir() else package.parent / "xla_ffi" / "kernels"
