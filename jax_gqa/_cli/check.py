"""Print versions, devices and kernels, and compare the kernels with a float64 reference.

With several devices, also compare pmap, sharded and ring runs with one device.
"""

import collections
import functools
import importlib.metadata
import itertools
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp
import jaxlib.version
import numpy as np

import jax_gqa
from jax_gqa._attention.backends import launch
from jax_gqa._cli import self_checks
from jax_gqa._cli.self_checks import Variant
from jax_gqa._core import native
from jax_gqa._core.errors import KernelError, NoKernelError
from jax_gqa._core.op import GPU_PLATFORMS
from jax_gqa._jit import compiler, devices, targets
from jax_gqa._matmul import library

_DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))
_NORMS = ("rms_norm", "layer_norm")
_GPU_ONLY = (*_NORMS, "matmul")


def _print_versions(platforms: dict[str, Any]) -> None:
    print(
        f"jax_gqa {jax_gqa.__version__}, jax {jax.__version__}, "
        f"jaxlib {jaxlib.version.__version__}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}"
    )
    # jaxlib loads a ROCm plugin of any version, so nothing else would tell of a mismatch.
    for name in ("jax-cuda12-plugin", "jax-cuda13-plugin", "jax-rocm7-plugin", "jax-rocm10-plugin"):
        for plugin in importlib.metadata.distributions(name=name):
            matches = plugin.version.partition(".post")[0] == jaxlib.version.__version__
            advice = "" if matches else ", which is not jaxlib's release. Install the extra again"
            print(f"{name} {plugin.version}{advice}")
    for name in filter(platforms.__contains__, GPU_PLATFORMS):
        try:
            target = devices.target(name)
            print(f"{name} kernels are compiled for {target} by {compiler.require(target).name}")
        except KernelError as error:
            print(f"{name} kernels cannot be compiled: {error}")


def _report(label: str, measure: Callable[[], self_checks.Errors], bound: float) -> bool:
    """Prints a line about the errors that `measure` returns, and says whether all are in bounds."""
    print(f"{label}: ", end="", flush=True)  # first, because a GPU variant compiles for seconds
    try:
        errors = measure()
    except (KernelError, jax.errors.JaxRuntimeError) as error:
        print(f"FAILED: {error}")
        return False
    wrong = [f"{name} {error:.1e}" for name, error in errors.items() if not error <= bound]
    verdict = f"MISMATCH: {', '.join(wrong)}" if wrong else f"ok, error {max(errors.values()):.1e}"
    print(f"{verdict} (bound {bound:.1e})", flush=True)
    return not wrong


def _variants(platform_name: str, operation: str, sizes: Sequence[int]) -> Iterator[Variant]:
    for dtype, size in itertools.product(_DTYPES, sizes):
        if dtype == np.float32 and platform_name in GPU_PLATFORMS and operation not in _NORMS:
            yield Variant(dtype, size, tf32=True)
        if dtype != np.float64 or operation not in _GPU_ONLY:
            yield Variant(dtype, size)


def _kernel_name(platform_name: str, operation: str, variant: Variant) -> str:
    """Raises NoKernelError with the reason if there is none."""
    if operation == "matmul":
        if gpu := library.local_gpu(platform_name):
            return gpu.library()
        raise NoKernelError("JAX_GQA_TARGET is not this GPU")
    if operation in _NORMS:
        native.extension()
        target = targets.named(devices.target(platform_name)).name
        compiler.require(target)
        return f"norm ({target})"
    tf32 = variant.tf32 and operation == "attention"  # a float32 cache has no Hopper kernel
    for_long_queries = launch.kernel_name(platform_name, variant.dtype, variant.size, tf32)
    if operation == "attention" or platform_name not in GPU_PLATFORMS:
        return for_long_queries
    for_decoding = f"portable ({devices.target(platform_name)})"
    if operation == "decoding" or for_decoding == for_long_queries:
        return for_decoding
    return f"{for_long_queries}, then {for_decoding}"


def _check(platform_name: str, table: self_checks.Table) -> Iterator[bool]:
    """Prints a line for each variant on the default device, and yields each kernel's verdict."""
    for operation, sizes, cases in table:
        for variant in _variants(platform_name, operation, sizes):
            type_name = "TF32" if variant.tf32 else variant.dtype.name
            size = f"D={variant.size}" if operation not in _GPU_ONLY else variant.size or ""
            label = f"  {operation:<16} {type_name:<8} {size:<5}"
            try:
                kernel = _kernel_name(platform_name, operation, variant)
            except NoKernelError as reason:
                print(f"{label} plain JAX: {reason}")
                continue
            for case, errors in cases.items():
                measure = functools.partial(errors, variant)
                yield _report(f"{label} {case:<12} {kernel}", measure, variant.error_bound)


def _check_several_devices(platform_name: str, local: Sequence[Any]) -> Iterator[bool]:
    """Prints a line for each way to shard a call over `local`, and yields its verdict."""
    variant = self_checks.SHARDED_VARIANT
    try:
        _kernel_name(platform_name, "attention", variant)
    except NoKernelError as reason:
        print(f"  {len(local)} devices are not compared with one: {reason}")
        return
    for name, measure in self_checks.on_several(local).items():
        label = f"  {len(local)} devices against one, with dropout, {name}"
        yield _report(label, measure, 2 * variant.error_bound)  # both sides round


def run() -> int:
    """Returns 0 if some kernel ran and everything that ran was right."""
    platforms = jax.extend.backend.backends()
    _print_versions(platforms)
    variants: list[bool] = []
    sharded: list[bool] = []
    for name in platforms:
        local = jax.local_devices(backend=name)
        kinds = collections.Counter(device.device_kind for device in local)
        print(f"\n{name}: {', '.join(f'{count} x {kind}' for kind, count in kinds.items())}")
        with jax.default_device(local[0]):
            variants += _check(name, self_checks.ON_EVERY_PLATFORM)
            if name in GPU_PLATFORMS:
                variants += _check(name, self_checks.ON_A_GPU)
            else:
                print("  The norms and matmul are plain JAX here, by design.")
        if len(local) > 1:
            sharded += _check_several_devices(name, local)

    if not variants:
        print("\nNo native kernel runs on this machine.")
        return 1
    print(f"\n{sum(variants)} of {len(variants)} kernel variants match the float64 reference.")
    if sharded:
        print(f"{sum(sharded)} of {len(sharded)} runs on several devices match one device.")
    return 0 if all(variants + sharded) else 1
