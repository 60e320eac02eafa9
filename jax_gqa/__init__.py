"""Fused grouped-query attention with dropout for JAX."""

import pkgutil

# Python started in a checkout imports this folder, not the installed one, which alone holds the
# compiled extension. Searching both keeps that working.
__path__ = pkgutil.extend_path(__path__, __name__)

from jax_gqa._attention.api import attention
from jax_gqa._attention.dropout import dropout_mask
from jax_gqa._attention.flops import attention_flops
from jax_gqa._attention.merge import merge_attention
from jax_gqa._attention.picture import MaskTiles, mask_tiles
from jax_gqa._cache.api import cached_attention
from jax_gqa._cache.caches import KVCache, PagedKVCache
from jax_gqa._cache.rotary import Rotary, apply_rotary
from jax_gqa._core import native as _native_loader
from jax_gqa._core.errors import FallbackWarning, KernelError, ShardingWarning
from jax_gqa._core.ffi import export_checks
from jax_gqa._interop.flax import flax_attention, flax_attention_with
from jax_gqa._interop.onnx import group_query_attention
from jax_gqa._matmul.api import matmul
from jax_gqa._matmul.autotune import autotune
from jax_gqa._norm.api import layer_norm, rms_norm
from jax_gqa._ring.api import ring_attention, unzigzag, zigzag

__version__ = "0.2.0"

__all__ = [
    "FallbackWarning",
    "KVCache",
    "KernelError",
    "MaskTiles",
    "PagedKVCache",
    "Rotary",
    "ShardingWarning",
    "apply_rotary",
    "attention",
    "attention_flops",
    "autotune",
    "cached_attention",
    "dropout_mask",
    "export_checks",
    "flax_attention",
    "flax_attention_with",
    "group_query_attention",
    "layer_norm",
    "mask_tiles",
    "matmul",
    "merge_attention",
    "ring_attention",
    "rms_norm",
    "unzigzag",
    "zigzag",
]

_native_loader.register_if_usable()
del pkgutil
