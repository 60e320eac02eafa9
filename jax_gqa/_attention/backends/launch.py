"""Chooses the kernel for a call, and makes the FFI call."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import DTypeLike

from jax_gqa._attention import dropout
from jax_gqa._attention.backends import (
    gpu,
    portable,
    short,
    sm90,
    sm90_float8,
    sm90_latent,
    sm90_tf32,
    sm90_traits,
)
from jax_gqa._attention.backends.gpu import Call, Plan
from jax_gqa._attention.mask import BOUND_TERMS
from jax_gqa._attention.spec import LONGEST_DECODED_QUERY
from jax_gqa._codegen import bytecode
from jax_gqa._core import ffi, native
from jax_gqa._core.errors import NoKernelError
from jax_gqa._core.ffi import Buffer
from jax_gqa._core.op import GPU_PLATFORMS
from jax_gqa._core.operands import Operands
from jax_gqa._jit import compiler, devices, targets

__all__ = [
    "Call",
    "Plan",
    "batch_parts",
    "buffers",
    "common_kernels",
    "kernel_name",
    "run",
    "select",
]

_TILES_PER_MULTIPROCESSOR = 4
_SMALLEST_PART = 4  # sequences; each part writes a result of its own
_COMMON_LENGTHS = (None, 1024, 8192)  # one for each set of tiles that a power of two gets on Hopper


def _gpu_target(platform: str | None) -> targets.Target:
    if platform is None or platform not in GPU_PLATFORMS:
        raise NoKernelError("there are no kernels for this platform")
    target = targets.named(devices.target(platform))
    compiler.require(target.name)
    return target


def _has_sm90_kernels(target: targets.Target) -> bool:
    return devices.hopper_kernels_allowed() and target.name == devices.HOPPER


def kernel_name(platform: str, dtype: DTypeLike, head_dim: int, tf32: bool = True) -> str:
    """The family that serves long queries. Raises NoKernelError with the reason if none."""
    extension = native.extension()
    if platform == "cpu":
        return f"CPU ({extension.cpu_instruction_set()})"
    target = _gpu_target(platform)
    gpu.require_support(dtype, head_dim, head_dim)
    is_hoppers = head_dim <= gpu.HEAD_SIZES[-1]
    if np.dtype(dtype) == np.float32:
        is_hoppers = tf32 and head_dim <= sm90_tf32.WIDEST_HEAD
    family = "Hopper" if is_hoppers and _has_sm90_kernels(target) else "portable"
    return f"{family} ({target.name})"


def select(platform: str | None, call: Call) -> Plan:
    """Raises NoKernelError with the reason if no kernel serves the call."""
    native.extension()
    for mod in call.spec.score_mod, call.spec.mask_mod:
        if mod is not None and mod.program is None:
            raise NoKernelError(mod.obstacle)
    if any(name.startswith("score_aux_tangent") for name in call.operands.named()):
        raise NoKernelError("no kernel takes the tangent of an array that score_mod captures")
    if call.spec.float8:
        if not _has_sm90_kernels(_gpu_target(platform)):
            raise NoKernelError("only Hopper's kernels have float8 products")
        return sm90_float8.plan(call, gpu.variant_of(call))
    is_short = call.kind == "forward" and call.rows[-1] <= LONGEST_DECODED_QUERY
    if platform == "cpu":  # where transposing the keys would take longer than decoding from them
        programs = bytecode.attributes(call.kind, call.spec.score_mod, call.spec.mask_mod)
        return Plan(f"attention_{call.kind}", programs, token_major=is_short, channel_multiple=1)
    target, variant = _gpu_target(platform), gpu.variant_of(call)
    if short.needs_no_low_bits(call, variant, target):
        results, spec = call.results.replace(low_bits=None), call.spec.replace(precise_output=False)
        plan = select(platform, dataclasses.replace(call, results=results, spec=spec))
        return dataclasses.replace(plan, omitted=(*plan.omitted, "low_bits"))
    if of_short_keys := short.plan(call, variant, target, _has_sm90_kernels(target)):
        return of_short_keys
    for family in (sm90_latent, sm90_tf32, sm90) if _has_sm90_kernels(target) else ():
        if family.serves(call, variant):
            plan = family.plan(call, variant)
            is_mixed = variant.varlen and variant.cache_type  # single tokens gain by their bytes
            return portable.after_decoding(plan, call, variant, target) if is_mixed else plan
    return portable.plan(call, variant, target)


def batch_parts(platform: str | None, call: Call, plan: Plan) -> int:
    """In how many parts a GPU should sum the scores' gradient over the first batch axis.

    A block takes a tile of the result, so a small bias would leave most of the card idle.
    """
    rank = len(call.rows) + 1
    if platform == "cpu" or -rank not in call.spec.summed_axes or rank not in (5, 6):
        return 1
    if plan.handler == "short_score_grad":  # which makes its own parts
        return 1
    *slices, rows, keys = call.results.named()["score_grad"].shape
    tile_rows = 64 * int(plan.attributes.get("query_blocks", 1))
    tiles = math.prod(slices) * -(-rows // tile_rows) * -(-keys // 128)
    wanted = -(-_TILES_PER_MULTIPROCESSOR * _gpu_target(platform).most_multiprocessors // tiles)
    most = min(wanted, call.rows[0] // _SMALLEST_PART)
    return max((n for n in range(1, most + 1) if call.rows[0] % n == 0), default=1)


def _buffers(side: Operands, plan: Plan) -> dict[str, Buffer]:
    found = {}
    for name, array in sorted(side.named().items()):
        if name in plan.omitted:
            continue
        axes, layout = side.fields()[name].axes, None
        if axes[-1:] in (("D",), ("Dv",)):
            channels = -(-array.shape[-1] // plan.channel_multiple) * plan.channel_multiple
            is_result = isinstance(array, ShapedArray)
            shape = (*array.shape[:-1], channels)
            array = array.update(shape=shape) if is_result else gpu.padded(array, channels)
            if plan.token_major:  # minor to major: channels, heads, tokens, batch
                kv_head, token = array.ndim - len(axes) - 1, array.ndim - 2
                layout = [token + 1, *range(token - 1, kv_head - 1, -1), token]
                layout += reversed(range(kv_head))
        found[name] = Buffer(array, axes, layout)
    return found


def buffers(call: Call, plan: Plan) -> tuple[dict[str, Buffer], dict[str, Buffer], dict[str, Any]]:
    """The operands, results and attributes of the FFI call."""
    operands, results = plan.prepare(_buffers(call.operands, plan)), _buffers(call.results, plan)
    threshold, rescale = dropout.keep_rule(call.spec.dropout_rate)
    attributes = {
        "scale": np.float64(call.spec.scale),
        "softcap": np.float64(call.spec.softcap or 0),
        "of_slopes": call.spec.of_slopes,
        "circular": call.spec.circular,
        "batch_invariant": call.spec.batch_invariant and call.kind == "forward",
        "dropout_threshold": np.uint32(threshold),
        "dropout_rescale": np.float32(rescale),
        "token_major": ",".join(name for name, x in (operands | results).items() if x.layout),
    }
    for name, mod in ("score_aux", call.spec.score_mod), ("mask_aux", call.spec.mask_mod):
        if mod is not None:
            attributes[f"{name}_kinds"] = "".join(kind.name[0].lower() for kind in mod.kinds)
    leading = call.operands.bounds.shape[:-1]
    for sizes, private in (plan.workspaces, False), (plan.scratch, True):
        for name, floats in sizes.items():
            shape = (*([1] * len(leading) if private else leading), floats)
            results[name] = Buffer(ShapedArray(shape, jnp.float32), (name,), private=private)
    return operands, results, attributes | dict(plan.attributes)


def _own_low_bits(output: jax.Array) -> jax.Array:
    """Those that add nothing to the output. Nothing reads them, so XLA drops them."""
    bits = jax.lax.bitcast_convert_type(output.astype(np.float32), np.uint32)
    return (bits >> 2).astype(np.uint16)


def run(call: Call, plan: Plan, stays_whole: bool) -> dict[str, jax.Array]:
    """The results, by field. `stays_whole` promises that XLA will never shard the call."""
    operands, results, attributes = buffers(call, plan)
    terms = {name: operands.pop(name) for name in BOUND_TERMS if name in operands}
    on_terms = stays_whole and plan.takes_bound_terms and bool(call.spec.bound_rules)
    if on_terms:
        del operands["bounds"]
        for name, rule in zip(BOUND_TERMS, call.spec.bound_rules, strict=True):
            attributes[f"{name}_shift"] = np.int64(rule.shift)
            if name in terms:
                # A scalar, or an entry for each sequence. XLA cancels this against the broadcast
                # that made the term, which leaves the caller's array.
                term = terms[name].array
                is_scalar = term.ndim == rule.alike_axes  # unless vmap has added an axis
                term = term[(..., *[0] * (rule.alike_axes if is_scalar else 1))]
                operands[name] = Buffer(term)
    arrays = ffi.call(plan.handler, operands, results, attributes, shardable=not on_terms)
    if call.kind == "forward" and "low_bits" in plan.omitted:
        arrays["low_bits"] = _own_low_bits(arrays["output"])
    return {name: arrays[name][..., : x.shape[-1]] for name, x in call.results.named().items()}


def _common_traits(size: int, target: targets.Target) -> Iterator[Any]:
    plain, on_hopper = gpu.Variant(True, size, size), _has_sm90_kernels(target)
    for variant in plain, dataclasses.replace(plain, dropout=True):
        for form in variant, dataclasses.replace(variant, low_bits=True):
            if on_hopper:
                for length, rectangular in itertools.product(_COMMON_LENGTHS, (False, True)):
                    yield sm90_traits.forward(form, None, length, length, rectangular=rectangular)
            else:
                yield portable.streaming("forward", form, target)
        if on_hopper:
            yield sm90_traits.backward(variant)
        else:
            yield from (portable.streaming(x, variant, target) for x in ("query_grad", "key_grad"))
    for paged in False, True:
        form = dataclasses.replace(plain, cached=True, paged=paged)
        yield (
            sm90_traits.forward(form) if on_hopper else portable.streaming("forward", form, target)
        )
    for rows, kv_heads in (1, 1), (1, portable.MANY_KV_HEADS), (32, 1):
        yield portable.decode(plain, target, rows, kv_heads)


def common_kernels(target_name: str) -> list[gpu.Precompiled]:
    """What plain bfloat16 training, prefill and decoding run."""
    target = targets.named(target_name)
    by_label = {x.label: x for size in (64, 128) for x in _common_traits(size, target)}
    return [(label, x.build, x.shared_bytes) for label, x in by_label.items()]
