"""Which of our FFI targets a program calls, and which it ought to."""

import os
import re

import jax
import numpy as np

PASSES = ("forward", "backward", "score_grad")

_CALL = r'(?:custom_call @|custom_call_target=")(?:jax_gqa|emulated)_(\w+?)(?:_v\d+)?\b'


def called(text):
    """The targets in a lowered or compiled program, in order, such as "portable_forward"."""
    return re.findall(_CALL, text)


def gpu_family(dtype):
    """The kernels that must serve this type on the target GPU. It asks the library nothing."""
    target = os.environ.get("JAX_GQA_TARGET")
    target = target or "sm_" + jax.devices("cuda")[0].compute_capability.replace(".", "")
    wanted = os.environ.get("JAX_GQA_KERNELS") != "portable" and np.dtype(dtype).itemsize == 2
    return "hopper" if wanted and target.startswith("sm_90") else "portable"


def on_a_gpu(handler, dtype, tf32=False):
    """The target of a pass, or of "decode", which both families share.

    `tf32` is for float32 at the default precision, with no cache and heads of up to 128.
    """
    if tf32 and handler in ("forward", "backward") and gpu_family(np.float16) == "hopper":
        return f"tf32_{handler}"
    is_portable = handler != "decode" and gpu_family(dtype) == "portable"
    return f"{'portable' if is_portable else 'attention'}_{handler}"


def readers_of_a_long_cache(tokens, dtype):
    """The portable family splits keys in the decoding kernel, where a device has few rows."""
    forward = on_a_gpu("forward", dtype)
    may_decode = {"attention_decode"} if tokens <= 16 or forward == "portable_forward" else set()
    return may_decode | ({forward} if tokens > 16 else set())
