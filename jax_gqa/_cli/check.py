"""Print versions, devices and kernels, and compare the kernels with a float64 reference.

With several devices, also compare pmap, sharded and ring runs with one device.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp
import jaxlib.version
import numpy as np

import jax_gqa
from jax_gqa._attention import lowering
from jax_gqa._cli import several_devices, trial
from jax_gqa._runtime import devices, native, nvrtc
from jax_gqa._runtime.errors import KernelError, NoKernelError

_DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))
_HEAD_DIMS = (64, 128)
_DROPOUT_RATES = (0.0, 0.25)


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=lambda _: run())


def _print_versions(platforms: dict[str, Any]) -> None:
    print(
        f"jax_gqa {jax_gqa.__version__}, jax {jax.__version__}, "
        f"jaxlib {jaxlib.version.__version__}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}"
    )
    if "cuda" in platforms:
        try:
            print(f"NVRTC {nvrtc.version()}")
        except KernelError as error:
            print(f"NVRTC is unusable: {error}")


def _read_variables() -> None:
    """Raises ValueError if one of the package's environment variables has a bad value."""
    with contextlib.suppress(NoKernelError):  # reported with each variant that it affects
        native.extension().cpu_instruction_set()
    with contextlib.suppress(NoKernelError):
        devices.cuda_target()
    devices.hopper_kernels_allowed()


def _report(label: str, measure: Callable[[], dict[str, float]], bound: float) -> bool:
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


def _check_attention(platform_name: str) -> Iterator[bool]:
    """Prints a line for each variant on the default device, and yields each kernel's verdict."""
    for dtype, head_dim in itertools.product(_DTYPES, _HEAD_DIMS):
        label = f"  attention {dtype.name:<8} D={head_dim:<3}"
        try:
            kernel = lowering.kernel_name(platform_name, dtype, head_dim)
        except NoKernelError as reason:
            print(f"{label} plain JAX: {reason}")
            continue
        for rate in _DROPOUT_RATES:
            measure = functools.partial(trial.relative_errors, trial.Variant(dtype, head_dim, rate))
            yield _report(f"{label} dropout={rate:<4} {kernel}", measure, trial.error_bound(dtype))


def _check_several_devices(platform_name: str, local: Sequence[Any]) -> Iterator[bool]:
    """Prints a line for each way to spread a call over `local`, and yields its verdict."""
    try:
        lowering.kernel_name(platform_name, several_devices.DTYPE, several_devices.HEAD_DIM)
    except NoKernelError as reason:
        print(f"  {len(local)} devices are not compared with one: {reason}")
        return
    comparison = several_devices.Comparison(local)
    for name in several_devices.ARRANGEMENTS:
        measure = functools.partial(comparison.relative_errors, name)
        label = f"  {len(local)} devices against one, with dropout, {name}"
        yield _report(label, measure, several_devices.ERROR_BOUND)


def run() -> int:
    """Returns 0 if some kernel ran and everything that ran was right."""
    try:
        _read_variables()
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    platforms = jax.extend.backend.backends()
    _print_versions(platforms)
    variants: list[bool] = []
    arrangements: list[bool] = []
    for name in platforms:
        local = jax.local_devices(backend=name)
        kinds = collections.Counter(device.device_kind for device in local)
        print(f"\n{name}: {', '.join(f'{count} x {kind}' for kind, count in kinds.items())}")
        with jax.default_device(local[0]):
            variants += _check_attention(name)
        if len(local) > 1:
            arrangements += _check_several_devices(name, local)

    if not variants:
        print("\nNo native kernel runs on this machine.")
        return 1
    print(f"\n{sum(variants)} of {len(variants)} kernel variants match the float64 reference.")
    if arrangements:
        print(
            f"{sum(arrangements)} of {len(arrangements)} runs on several devices match one device."
        )
    return 0 if all(variants + arrangements) else 1
