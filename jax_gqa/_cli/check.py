"""Print versions, devices and kernels, and compare the kernels with a float64 reference."""

import argparse
import collections
import itertools
import platform
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp
import jaxlib.version
import numpy as np

import jax_gqa
from jax_gqa._attention import lowering
from jax_gqa._cli import trial
from jax_gqa._runtime import nvrtc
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


def _compare(variant: trial.Variant) -> tuple[bool, str]:
    """(whether the kernel is right, what to tell the user)"""
    try:
        errors = trial.relative_errors(variant)
    except (KernelError, jax.errors.JaxRuntimeError) as error:
        return False, f"FAILED: {error}"
    bound = trial.error_bound(variant.dtype)
    wrong = [f"{name} {error:.1e}" for name, error in errors.items() if not error <= bound]
    if wrong:
        return False, f"MISMATCH: {', '.join(wrong)} (bound {bound:.1e})"
    return True, f"ok, error {max(errors.values()):.1e} (bound {bound:.1e})"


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
            # Said first, because a GPU variant may take seconds to compile.
            print(f"{label} dropout={rate:<4} {kernel}: ", end="", flush=True)
            right, verdict = _compare(trial.Variant(dtype, head_dim, rate))
            print(verdict, flush=True)
            yield right


def run() -> int:
    """Returns 0 if some kernel ran and every kernel that ran was right."""
    platforms = jax.extend.backend.backends()
    _print_versions(platforms)
    verdicts: list[bool] = []
    for name in platforms:
        devices = jax.local_devices(backend=name)
        kinds = collections.Counter(device.device_kind for device in devices)
        print(f"\n{name}: {', '.join(f'{count} x {kind}' for kind, count in kinds.items())}")
        with jax.default_device(devices[0]):
            verdicts += _check_attention(name)

    if not verdicts:
        print("\nNo native kernel runs on this machine.")
        return 1
    print(f"\n{sum(verdicts)} of {len(verdicts)} kernel variants match the float64 reference.")
    return 0 if all(verdicts) else 1
