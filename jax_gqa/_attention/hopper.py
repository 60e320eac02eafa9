"""Chooses and compiles the Hopper kernel for a call."""

import numpy as np
from jax.typing import DTypeLike

from jax_gqa._attention import traits
from jax_gqa._attention.plan import Call, Plan
from jax_gqa._runtime import compiler, devices, nvrtc
from jax_gqa._runtime.errors import NoKernelError

HEAD_SIZES = (64, 128)

# Outside this range, or at 0 and below, the largest product need not be the largest score.
_FOLDABLE_SCALES = (2.0**-60, 2.0**60)


def require_support(dtype: DTypeLike, head_dim: int, value_dim: int) -> None:
    """Raises NoKernelError with the reason if the Hopper kernels cannot serve."""
    target = devices.cuda_target()
    if target != devices.HOPPER:
        raise NoKernelError(f"the GPU kernels need Hopper (sm_90), and the target is {target}")
    if not devices.hopper_kernels_allowed():
        raise NoKernelError("JAX_GQA_KERNELS=portable turns the Hopper kernels off")
    if np.dtype(dtype).itemsize != 2:
        raise NoKernelError(f"the GPU kernels take bfloat16 and float16, not {np.dtype(dtype)}")
    if head_dim != value_dim or head_dim not in HEAD_SIZES:
        raise NoKernelError(
            "the GPU kernels take head size 64 or 128 for both keys and values, "
            f"not {head_dim} and {value_dim}"
        )
    nvrtc.version()


def _variant(call: Call) -> traits.Variant:
    key, value = call.operands["key"], call.operands["value"]
    require_support(key.dtype, key.shape[-1], value.shape[-1])
    extras = call.operands.keys() & {"scale", "bias", "slopes", "mask", "key_segments", "sinks"}
    if extras or call.description.softcap or call.description.reproducible:
        raise NoKernelError("the GPU kernels do not take these options")
    return traits.Variant(
        bfloat16=key.dtype != np.float16,
        head_dim=key.shape[-1],
        value_dim=value.shape[-1],
        dropout="stream" in call.operands,
        prescale=not _FOLDABLE_SCALES[0] <= call.description.scale <= _FOLDABLE_SCALES[1],
    )


def build(layout: traits.Traits) -> compiler.Binary:
    return compiler.build(layout.source, layout.constants(), devices.HOPPER)


def plan(call: Call) -> Plan:
    variant = _variant(call)
    workspaces = {"claimed": 1}
    layout: traits.Traits
    if call.kind == "forward":
        layout = traits.forward_traits(variant)
    else:
        layout = traits.backward_traits(variant)
        group, queries = call.operands["query"].shape[-3:-1]
        tiles = group * -(-queries // layout.query_tile)
        channels = traits.padded_channels(variant.head_dim)
        workspaces["query_grad_sums"] = tiles * layout.query_tile * channels
        workspaces["row_terms"] = tiles * layout.row_term_floats
    binary = build(layout)
    attributes = {
        "binary": binary.image,
        "binary_key": binary.key,
        "target": binary.target,
        **{
            name: np.int32(getattr(layout, name))
            for name in ("threads", "shared_bytes", "query_tile", "key_tile", "section_megabytes")
        },
    }
    return Plan(attributes, workspaces, token_major=True)
