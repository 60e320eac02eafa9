"""Which GPU architecture to compile for."""

import os
import re

import jax

from jax_gqa._runtime.errors import NoKernelError

HOPPER = "sm_90a"


def cuda_target() -> str:
    """JAX_GQA_TARGET, or else the first local GPU's architecture, such as "sm_80"."""
    target = os.environ.get("JAX_GQA_TARGET")
    if not target:
        try:
            device = jax.local_devices(backend="cuda")[0]
        except RuntimeError:
            raise NoKernelError(
                f"no NVIDIA GPU is present to compile for. Set JAX_GQA_TARGET, such as {HOPPER}"
            ) from None
        target = "sm_" + device.compute_capability.replace(".", "")
    elif not re.fullmatch(r"sm_\d{2,3}[af]?|gfx[0-9a-f]{3,4}", target):
        raise ValueError(f"JAX_GQA_TARGET must be an architecture such as {HOPPER}; got {target!r}")
    return HOPPER if target == "sm_90" else target


def hopper_kernels_allowed() -> bool:
    choice = os.environ.get("JAX_GQA_KERNELS", "")
    if choice not in ("", "portable"):
        raise ValueError(f"JAX_GQA_KERNELS must be 'portable' or unset; got {choice!r}")
    return not choice
