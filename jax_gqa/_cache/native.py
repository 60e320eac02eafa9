"""A step on the kernels: an append, and an attention call that only reads the cache.

On several free devices the append is plain JAX, because XLA's batch partitioner would drop the
aliases of `cache_append`, and so copy the cache.
"""

import dataclasses
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import DTypeLike

from jax_gqa._attention.backends import gpu, launch
from jax_gqa._attention.spec import CacheInputs, Outputs
from jax_gqa._cache import admission, plain, rotary, storage
from jax_gqa._cache.spec import STORED, Appended, Request, State, Step, StepSpec, may_be_shared
from jax_gqa._core import ffi
from jax_gqa._core.arguments import wide_dtype
from jax_gqa._core.errors import NoKernelError
from jax_gqa._core.ffi import Buffer, Buffers
from jax_gqa._jit import compiler, devices

_SHARED_BYTES = 16  # one for each wave of a block
USUAL_TABLE = ShapedArray((1, 64), np.float32)  # its binary also serves calls with no rotary
_INVARIANT_LAP = 64  # the CPU's block of keys; a GPU kernel with a larger one refuses more
_TABLES = ("layer", "page_table", "token_starts")
# These are row-major on every platform.
_OF_THE_CACHE = (*plain.OF_THE_CACHE, "packed", "token_starts")
# The result that takes over each field's memory.
_NEW = {name: f"new_{name}" for name in STORED} | {"lengths": "new_cache_lengths"}
_UNREAD = dict.fromkeys(("oldest", "fixed_key_scale", "fixed_value_scale"))  # by an append


def build_append(
    dtype: DTypeLike,
    table: Any,
    target: str,
    scans: bool = False,
    cache_type: gpu.CacheType = gpu.CacheType.AS_TOKENS,
) -> compiler.Binary:
    """`table` is the type of the rotary tables. For `scans`, see `_scans_page_tables`."""
    constants = {
        "bfloat16": np.dtype(dtype).name == "bfloat16",
        "float32": np.dtype(dtype) == np.float32,
        "table_type": gpu.FloatType[table.dtype.name.upper()],
        "pairs_in_eights": table.shape[-1] % 8 == 0,
        "scans_tables": scans,
        "cache_type": cache_type,
        "shared_bytes": _SHARED_BYTES,
    }
    return compiler.build("cache/append.cu", constants, target)


def common_kernels(target: str) -> list[gpu.Precompiled]:
    build = functools.partial(build_append, jnp.bfloat16, USUAL_TABLE, target)
    labels = {False: "append bfloat16", True: "append bfloat16 paged"}
    return [(x, functools.partial(build, scans), _SHARED_BYTES) for scans, x in labels.items()]


def _scans_page_tables(step: Step, reader: launch.Plan) -> bool:
    """Whether each sequence's block checks its pages against all the tables, which saves launches.

    That is a small share of the step's reading while the blocks run side by side, and pages are not
    tiny. The blocks read each other's lengths, so the decoding kernel has to advance those.
    """
    (batch, tokens, *_), page_size = step.query_shape, step.key_cache.shape[-2]
    is_small = isinstance(batch, int) and batch <= min(128, 8 * page_size)
    writes_two_pages_at_most = tokens <= page_size + 1
    decodes = reader.handler in ("attention_decode", "attention_latent")
    appends = step.paged and not step.read_only and step.token_starts is None
    return decodes and appends and is_small and writes_two_pages_at_most


def _append_types(step: Step, spec: StepSpec) -> Appended:
    leading, scale = (step.lengths.shape[0], step.kv_heads), step.fixed_key_scale
    with_query = spec.sharded or step.rotary or (scale is not None and scale.shape[1] > 1)
    return Appended.of(
        State.of(step),
        query=ShapedArray(step.query_shape, step.tokens.dtype) if with_query else None,
        bounds=ShapedArray((*leading, 4), np.int32),
        query_offset=ShapedArray(leading, np.int32),
    )


def _tables(step: Step, tables: rotary.Rotary) -> dict[str, jax.Array]:
    """From frequencies, they have a row for each of the step's tokens."""
    if rotary.has_tables(tables):
        return {"cos": tables.cos, "sin": tables.sin}
    positions = plain.positions_of(step)
    cos, sin = rotary.tables_at(tables, positions.ravel(), wide_dtype(step.tokens.dtype))
    rows = jnp.arange(cos.shape[0], dtype=np.int32).reshape(positions.shape)
    return {"cos": cos, "sin": sin, "positions": rows}


def _call(
    spec: StepSpec, handler: str, operands: Buffers, results: Buffers, attributes: Any, **how: Any
) -> dict[str, jax.Array]:
    def unmerged(name: str, buffer: Buffer) -> Buffer:
        array = buffer.array
        if (shape := spec.unmerged(name.removeprefix("new_"), array.shape)) == array.shape:
            return buffer
        return Buffer(array.reshape(shape) if name in operands else ShapedArray(shape, array.dtype))

    sides = [{name: unmerged(name, x) for name, x in side.items()} for side in (operands, results)]
    arrays = ffi.call(handler, sides[0], sides[1], attributes, **how)
    return {name: arrays[name].reshape(x.array.shape) for name, x in results.items()}


def _append(step: Step, spec: StepSpec, platform: str, scans: bool) -> Appended:
    """If it `scans` the page tables, it leaves the lengths as they are."""
    types, tables = _append_types(step, spec), step.rotary and spec.rotary.unflatten(step.rotary)
    read = Request.of(step, **_UNREAD).named() | storage.fixed_factors(step)
    read |= _tables(step, tables) if tables else {}
    tokens = ["key", "value", "packed"] + ["query"] * (step.read_only or types.query is not None)
    read |= {name: x for name, x in step.named().items() if name in tokens}
    written = [] if step.read_only else [*STORED, *["lengths"] * (not scans)]
    names = {x: _NEW[x] for x in written} | {"query": "rotated_query"}
    names = {x: names.get(x, x) for x in types.named() if x in names or x not in State.fields()}
    results = {new: Buffer(getattr(types, name)) for name, new in names.items()}
    attributes: dict[str, Any] = {
        "interleaved": bool(tables and tables.interleaved),
        "rotary_start": np.int32(plain.rotary_start(step, tables) if tables else 0),
        "causal": spec.causal,
        "circular": spec.circular,
    }
    if platform != "cpu":
        dtype, target = step.tokens.dtype, devices.target(platform)
        stored = step.key_cache.dtype
        cache_type = gpu.CacheType["AS_TOKENS" if stored == dtype else stored.name.upper()]
        binary = build_append(dtype, read.get("cos", USUAL_TABLE), target, scans, cache_type)
        attributes |= binary.attributes() | {
            "has_clusters": target == devices.HOPPER,
            "shared_bytes": np.int32(_SHARED_BYTES),
            "cache_type": np.int32(cache_type),
            "element_bytes": np.int32(dtype.itemsize),
        }
        if step.paged and not (scans or step.read_only):
            results["page_owners"] = Buffer(ShapedArray(step.key_cache.shape[-3:-2], np.int32))
    operands = {name: Buffer(array) for name, array in sorted(read.items())}
    aliases = {new: name for name, new in names.items() if name in _NEW}
    arrays = _call(
        spec, "cache_append", operands, results, attributes, shardable=False, aliases=aliases
    )
    return types.replace(**{name: arrays[new] for name, new in names.items()})


def _reader(step: Step, appended: Appended, spec: StepSpec) -> CacheInputs:
    """A pool is sharded over K alone, so beside one the other arrays lead with [K, B]. The
    transposes move nothing, because the call's layouts undo them.
    """
    inputs = plain.attention_inputs(step, appended, spec)
    leading = step.key_cache.shape[: 1 if step.paged else 2]

    def lay_out(name: str, array: jax.Array) -> jax.Array:
        if spec.sharded and name in _TABLES:  # every operand needs those axes
            return jnp.broadcast_to(array, (*leading, *array.shape))
        if spec.sharded and may_be_shared(name):
            array = jnp.broadcast_to(array, (*appended.query_offset.shape, *array.shape[2:]))
        return array.swapaxes(0, 1) if step.paged and name not in _OF_THE_CACHE else array

    return inputs.map(lay_out)


def _beside_the_cache(name: str, buffer: Buffer, paged: bool) -> Buffer:
    """With as many leading axes as the cache, and in memory the order that it has for [B, K]."""
    rank, layout = buffer.array.ndim, buffer.layout
    unlabelled = (f"{name}_{axis}" for axis in range(1 if paged else 2, rank - len(buffer.axes)))
    if paged and name not in _OF_THE_CACHE:
        layout = [{0: 1, 1: 0}.get(axis, axis) for axis in layout or reversed(range(rank))]
    return dataclasses.replace(buffer, axes=(*unlabelled, *buffer.axes), layout=layout)


def _read(
    step: Step, call: launch.Call, plan: launch.Plan, given: Outputs | None, passed: State
) -> tuple[Outputs, State]:
    """The call's results start as those `given`. It takes over the memory of what is `passed`."""
    *sides, attributes = launch.buffers(call, dataclasses.replace(plan, token_major=True))
    names = {"key": "key_cache", "value": "value_cache"}
    operands, results = (
        {names.get(name, name): _beside_the_cache(name, x, step.paged) for name, x in side.items()}
        for side in sides
    )
    aliases, spec = {}, cast(StepSpec, call.spec)
    for name in given.named() if given else ():
        if name == "output" or call.spec.returns_lse:  # else nobody reads them
            aliases[name] = f"given_{name}"
            operands[aliases[name]] = dataclasses.replace(results[name], array=getattr(given, name))
    for name, array in passed.named().items():
        aliases[_NEW[name]], results[_NEW[name]] = name, Buffer(array)
        operands.setdefault(name, Buffer(array))
    how: Any = {"shardable": True} if spec.sharded else {"shardable": False, "aliases": aliases}
    arrays = _call(spec, plan.handler, operands, results, attributes, **how)
    outputs = Outputs(**{name: arrays[name] for name in call.results.named()})
    return outputs, passed.map(lambda name, _: arrays[_NEW[name]])


def _unwritten(step: Step, bounds: jax.Array, types: Outputs) -> Outputs:
    """What packed rows keep if no call writes them: padding, and those of a refused sequence."""
    refused = admission.refused_rows(step, bounds)[..., None]
    output = jnp.where(refused.swapaxes(0, 1) if step.paged else refused, np.nan, 0)
    fills: dict[str, Any] = {"output": output, "row_max": -np.inf, "log_sum": 0}
    return types.map(lambda name, x: jnp.full(x.shape, fills[name], x.dtype))


def run(platform: Any, step: Step, spec: StepSpec) -> tuple[Appended, Outputs]:
    """Raises NoKernelError, before it has emitted a call, if no kernel serves the step."""
    if spec.sharded and step.token_starts is not None and not step.paged:
        raise NoKernelError(
            "on an Auto mesh, XLA would gather a KVCache to give it to a kernel with token_starts; "
            "an Explicit mesh, a shard_map or a PagedKVCache has no such limit"
        )
    if spec.batch_invariant and spec.circular and step.capacity % _INVARIANT_LAP:
        raise NoKernelError(
            f"a circular cache's capacity must be a multiple of {_INVARIANT_LAP}, so that every "
            f"lap starts a block of keys; got {step.capacity}"
        )
    inputs = jax.eval_shape(functools.partial(_reader, spec=spec), step, _append_types(step, spec))
    (batch, tokens, heads, _), dtype = step.query_shape, step.tokens.dtype
    leading = (step.kv_heads, batch) if step.paged else (batch, step.kv_heads)
    statistic: Any = ShapedArray((*leading, heads // step.kv_heads, tokens), wide_dtype(dtype))
    output: Any = ShapedArray((*statistic.shape, spec.value_dim), dtype)
    types = Outputs(output=output, row_max=statistic, log_sum=statistic)
    plan = launch.select(platform, launch.Call("forward", inputs, types, spec))

    scans = not spec.sharded and _scans_page_tables(step, plan)
    appended = plain.append(step, spec) if spec.sharded else _append(step, spec, platform, scans)
    # On a CPU the cache passes through the call as if that wrote it, which orders the next append.
    in_place = ("lengths",) if scans else STORED if spec.on_cpu and not spec.sharded else ()
    passed = State(
        **{x: getattr(appended, x) for x in in_place if x in step.returned(spec).named()}
    )
    outputs = None if step.token_starts is None else _unwritten(step, appended.bounds, types)
    parts = [(plan, appended.bounds)]
    if plan.longer is not None:  # each call finds the other's sequences idle
        is_long = appended.bounds[..., :1] > cast(int, plan.most_queries)
        idle = appended.bounds * np.array([[[0, 1, 1, 1]]], np.int32)
        parts = [(plan, jnp.where(is_long, idle, appended.bounds))]
        parts.append((plan.longer, jnp.where(is_long, appended.bounds, idle)))
    for each, bounds in parts:
        inputs = _reader(step, appended.replace(**passed.named(), bounds=bounds), spec)
        call = launch.Call("forward", inputs, types, spec)
        outputs, passed = _read(step, call, each, outputs, passed)
    outputs = cast(Outputs, outputs).map(lambda _, x: x.swapaxes(0, 1) if step.paged else x)
    return appended.replace(**passed.named()), outputs
