"""ONNX Runtime's `com.microsoft.GroupQueryAttention`. Its errors use ONNX's names and shapes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_gqa._attention.spec import MAX_LENGTH, group_heads
from jax_gqa._cache import checks, storage
from jax_gqa._cache.api import cached_attention, cached_attention_packed
from jax_gqa._cache.caches import KVCache
from jax_gqa._cache.rotary import Rotary, checked, require_one_column_per_pair, rotated, unchecked
from jax_gqa._core import arguments, meshes
from jax_gqa._core.arguments import array_of, describe, flag, float_array, static_number
from jax_gqa._norm.api import rms_norm

_STORED_TYPES = {8: np.dtype(np.int8), 4: np.dtype(np.uint8)}  # by kv_cache_bit_width


def group_query_attention(
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    past_key: ArrayLike | None,
    past_value: ArrayLike | None,
    seqlens_k: ArrayLike,
    total_sequence_length: ArrayLike | None,
    cos_cache: ArrayLike | None = None,
    sin_cache: ArrayLike | None = None,
    position_ids: ArrayLike | None = None,
    attention_bias: ArrayLike | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    local_window_size: int = -1,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    softcap: float = 0.0,
    head_sink: ArrayLike | None = None,
    smooth_softmax: bool = False,
    causal: bool = True,
    query_seqlens: ArrayLike | None = None,
    sliding_window_cache: bool = False,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    q_norm_weight: ArrayLike | None = None,
    k_norm_weight: ArrayLike | None = None,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_output: int = 0,
    implementation: str | None = None,
) -> tuple[jax.Array, ...]:
    """ONNX Runtime's `com.microsoft.GroupQueryAttention`, as a layer over `cached_attention`.

    It takes every input and attribute of ONNX Runtime 1.32, and the types of its CPU provider.

    Args:
      query: `[B, T, N * D]`. If `key` and `value` are None, `[B, T, (N + 2K) * D]`: each token's
        query heads, then its key heads, then its value heads.
      key, value: `[B, T, K * D]`, or None. With 0 tokens, the past is another layer's present, and
        is only read.
      past_key, past_value: `[B, K, C, D]`, left-aligned and with rotated keys, or None.
      seqlens_k: `[B]`, each L - 1 for a length of L after this step. The first `min(T, L)` new
        tokens are valid and end at position L - 1, so L < T is a right-padded first prompt.
      total_sequence_length: The present has `max(C, total_sequence_length)` slots. If this is
        traced or None, the past must have room already; with no past there are T slots.
      cos_cache, sin_cache: `[positions, R / 2]`, read if `do_rotary`. As in `Rotary`.
      position_ids: `[B, T]` rows of those tables. As in ONNX Runtime, a first prompt (a total of T,
        and no `query_seqlens`) counts up from `position_ids[0, 0]` in every sequence, and a wider
        array gives its first B * T entries.
      attention_bias: `[B or 1, N or 1, T, total_sequence_length]`, added after the softcap.
      num_heads, kv_num_heads: N and K.
      scale: 0 means `1 / sqrt(D)`.
      local_window_size: How many keys a query sees, its own included, or -1 for all. W here is
        `(W - 1, 0)` in `attention`. ONNX Runtime saw W + 1 before September 2025, on ROCm too.
      do_rotary, rotary_interleaved: Whether to rotate new queries and keys, and whether pairs are
        channels (2i, 2i + 1) and not (i, i + R / 2).
      softcap: 0 means none.
      head_sink: `[N]` logits that join the softmax's denominator.
      smooth_softmax: A sink of 0, unless `head_sink` is given.
      causal: If False, a query sees all L keys, and there can be no window.
      query_seqlens: `[B]`, how many new tokens are valid, in place of `min(T, L)`. 0 is idle.
      sliding_window_cache: The past keeps its C >= W slots, and holds the latest tokens from slot 0
        on. A token that finds it full evicts the oldest C - W + 1. Each step copies it.
      k_scale, v_scale: What a stored integer is multiplied by.
      k_quant_type, v_quant_type: "PER_TENSOR" for one scale, "PER_CHANNEL" for K * D, or "NONE".
      kv_cache_bit_width: 8 for a past of int8. 4 for uint8 `[B, K, C, D / 2]`, whose nibbles, low
        one first, are the integers plus 8. Each step unpacks those to int8.
      q_norm_weight, k_norm_weight: `[D]`, for an RMS norm of each head before it is rotated.
      qk_norm_epsilon, q_norm_epsilon, k_norm_epsilon: Of both norms, or of one.
      qk_output: Also return the scores (1) or the softmax's weights (2), 0 where hidden, as
        `[B, N, T, total_sequence_length]`. Plain JAX computes them apart from the output.
      implementation: As in `attention`.

    Returns:
      The output `[B, T, N * D]`, the present key and the present value. A donated past that need
      not grow is updated in place; one that grows is copied, and each length compiles again. A
      sequence that does not fit, or whose `seqlens_k` claims more than the C past tokens that were
      given, gets NaN and keeps its past. So does one whose count, positions or bias are out of
      range. Padding gives 0.
    """
    given = dict(locals())
    num_heads = arguments.static_integer("num_heads", num_heads)
    kv_num_heads = arguments.static_integer("kv_num_heads", kv_num_heads)
    tokens = _split_heads(query, key, value, num_heads, kv_num_heads)
    (batch, new_tokens, _, head_dim), dtype = tokens[0].shape, tokens[0].dtype
    sizes = {"B": batch, "kv_num_heads": kv_num_heads, "D": head_dim, "num_heads": num_heads}
    appends = tokens[-1].shape[1] == new_tokens
    options, (bits, scales) = _options(given, sizes), _quantization(given, sizes)
    past, total = _past(given, dtype, bits, sizes), _total(total_sequence_length)
    capacity, window = past[0].shape[2], options["local_window_size"]
    if (qk_output := arguments.static_integer("qk_output", qk_output)) not in (0, 1, 2):
        raise arguments.wrong_value("qk_output", "0, 1 (scores) or 2 (weights)", qk_output)
    if qk_output and not isinstance(total, int):
        raise ValueError("total_sequence_length sizes qk_output, so it cannot be traced or None")
    if not appends and not capacity:
        raise ValueError("key and value hold no tokens, so past_key and past_value must hold some")
    if slides := flag("sliding_window_cache", sliding_window_cache):
        _require_sliding_window(window, capacity, appends, qk_output)
    # A sliding window evicts nothing until the step has read it.
    slots = capacity + new_tokens if slides else _present_length(total, past[0].shape, new_tokens)
    if slots > capacity:
        past = [jnp.pad(x, ((0, 0), (0, 0), (0, slots - capacity), (0, 0))) for x in past]
    if past_key is None:  # packed heads are not split as the KV heads would be
        past = [meshes.split_like(x, tokens[-1].swapaxes(1, 2), min(len(tokens), 2)) for x in past]

    # Each [B]. Of the `before` tokens that precede the new ones, the past has the last `held`.
    lengths = _per_sequence("seqlens_k", seqlens_k, batch, shift=1)
    counts = most = jnp.clip(lengths, 0, new_tokens)
    if query_seqlens is not None:
        counts = _per_sequence("query_seqlens", query_seqlens, batch)
    before = lengths - counts
    held = _resident(before, capacity, window) if slides else before
    fits = (counts >= 0) & (counts <= most) & (before >= 0) & (lengths <= MAX_LENGTH)
    # The slots by which the past grows hold no tokens.
    fits &= (held <= capacity) & (held + counts <= (slots if appends else capacity))
    bias = None if attention_bias is None else _bias(attention_bias, sizes, new_tokens, total)
    if bias is not None:
        options["score_mod"] = _adding(bias, held, before - held)
        fits &= lengths <= bias.shape[-1]

    # The append kernel writes neither ONNX Runtime's integers, which reach -128, nor its window.
    writes_here = appends and (bits or slides)
    if q_norm_weight is not None or k_norm_weight is not None:
        tokens = _normalised(_separate(tokens, sizes), given, sizes)
    row = np.arange(new_tokens, dtype=np.int32)[None]
    if rotary := _rotary(cos_cache, sin_cache, do_rotary, rotary_interleaved, head_dim):
        positions = before[:, None] + row
        if position_ids is not None:
            longest = lengths.max(initial=0) if total is None else total
            is_prompt = query_seqlens is None and longest <= new_tokens
            positions = _positions(position_ids, (batch, new_tokens), is_prompt)
        if writes_here or qk_output:
            inside = (positions >= 0) & (positions < len(rotary.cos))
            fits &= (inside | (row >= counts[:, None])).all(axis=1)
            tokens = _separate(tokens, sizes)
            tokens[0] = rotated(tokens[0], rotary, positions)
            if appends:  # a quantized key is rounded once
                wide = arguments.wide_dtype(dtype) if bits else dtype
                tokens[1] = rotated(tokens[1].astype(wide), rotary, positions)
        else:
            options |= {"rotary": rotary, "positions": None if position_ids is None else positions}
    if writes_here:
        tokens = _separate(tokens, sizes)
        written = jnp.where(fits[:, None] & (row < counts[:, None]), held[:, None] + row, -1)
        new = [*map(_quantized, tokens[1:], scales.values(), [bits] * 2)] if bits else tokens[1:]
        past = [_at(written, x).write(x, _beside(x, y)) for x, y in zip(past, new, strict=True)]

    reads_only = writes_here or not appends
    stored = jnp.where(fits, held + counts if reads_only else held, -1)  # -1 is refused
    cache = KVCache(_unpacked(past[0], bits), _unpacked(past[1], bits), stored, **scales)
    options["new_lengths"] = counts
    if len(tokens) == 1:
        output, cache = cached_attention_packed(tokens[0], cache, **options)
    else:
        key, value = (None, None) if reads_only else tokens[1:]
        output, cache = cached_attention(tokens[0], key, value, cache, **options)
    present: list[Any] = past if bits == 4 else [cache.key, cache.value]
    if slides:
        evicted = jnp.where(fits, held + counts - _resident(lengths, capacity, window), 0)
        kept = evicted[:, None] + np.arange(capacity, dtype=np.int32)[None]
        present = [_at(kept, x).read(x) for x in present]
    results = jax.lax.collapse(output, 2, 4), *present
    if not qk_output:
        return results
    query, options = _separate(tokens, sizes)[0], options | {"bias": bias}
    scores = _scores(query, cache, held, total, qk_output == 2, options)
    return *results, jnp.where(fits[:, None, None, None], scores, np.nan).astype(dtype)


def _at(slots: jax.Array, past: jax.Array) -> storage.Index:
    return storage.Index((meshes.split_like(slots, past, axes=1),), paged=False)


def _beside(past: jax.Array, tokens: jax.Array) -> jax.Array:
    """Tokens [B, T, K, D], with the past's Explicit split."""
    return meshes.split_like(tokens.swapaxes(1, 2), past, axes=2).swapaxes(1, 2)


def _options(given: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    """Those of `cached_attention`."""
    sinks, window = given["head_sink"], _window(given["local_window_size"])
    smooth = arguments.known_number(given["smooth_softmax"])
    is_unset = arguments.is_integer(smooth) and smooth == -1  # the schema's default
    if not is_unset and flag("smooth_softmax", smooth) and sinks is None:
        sinks = jnp.zeros(sizes["num_heads"], jnp.float32)
    if sinks is not None:
        sinks = array_of("head_sink", sinks, "floats", jnp.floating)
        arguments.require_shape("head_sink", sinks, ("num_heads",), sizes)
    if not (causal := flag("causal", given["causal"])) and window:
        raise ValueError(f"local_window_size must be -1 if causal is 0; got {window[0] + 1}")
    return {
        "scale": static_number("scale", given["scale"]) or None,
        "is_causal": causal,
        "local_window_size": window,
        "softcap": static_number("softcap", given["softcap"]) or None,
        "sinks": sinks,
        "implementation": given["implementation"],
    }


def _pair(given: dict[str, Any], *names: str) -> dict[str, Any]:
    """Both of these arguments, or neither."""
    pair = {name: given[name] for name in names if given[name] is not None}
    if len(pair) == 1:
        got = " and ".join(describe(given[name]) for name in names)
        raise ValueError(f"{' and '.join(names)} must both be arrays or both be None; got {got}")
    return pair


def _split_heads(query: Any, key: Any, value: Any, heads: int, kv_heads: int) -> list[jax.Array]:
    """Query, key and value as `[B, T, heads, D]`, or the packed query alone."""
    if min(heads, kv_heads) < 1 or heads % kv_heads:
        raise ValueError(
            f"num_heads must be a multiple of kv_num_heads, and both positive; "
            f"got {heads} and {kv_heads}"
        )
    query = float_array("query", query)
    separate = key is not None or value is not None
    in_query = heads if separate else heads + 2 * kv_heads
    if query.ndim != 3 or query.shape[2] % in_query or not query.shape[2]:
        holds = "num_heads" if separate else "with key and value None, num_heads + 2 * kv_num_heads"
        raise ValueError(
            f"query must have shape [B, T, {in_query} * D] ({holds}); got {query.shape}"
        )
    batch, tokens, width = query.shape
    head_dim = width // in_query
    pair = _pair({"key": key, "value": value}, "key", "value")
    shared = [float_array(name, x) for name, x in pair.items()]
    is_empty = shared and shared[0].shape[1:2] == (0,)
    sizes = {"B": batch, "T": 0 if is_empty else tokens, "kv_num_heads * D": kv_heads * head_dim}
    for name, array in zip(pair, shared, strict=True):
        arguments.require_dtype(name, array, query.dtype, "query's")
        arguments.require_shape(name, array, tuple(sizes), sizes)
    return [x.reshape(*x.shape[:2], x.shape[2] // head_dim, head_dim) for x in (query, *shared)]


def _separate(tokens: list[jax.Array], sizes: dict[str, Any]) -> list[jax.Array]:
    ends = [sizes["num_heads"], sizes["num_heads"] + sizes["kv_num_heads"]]
    return jnp.split(tokens[0], ends, axis=2) if len(tokens) == 1 else tokens


def _normalised(tokens: list[jax.Array], given: dict[str, Any], sizes: Any) -> list[jax.Array]:
    def normalised(x: jax.Array, name: str, weight: Any) -> jax.Array:
        arguments.require_shape(name, weight := float_array(name, weight), ("D",), sizes)
        own = name.replace("weight", "epsilon")
        chosen = "qk_norm_epsilon" if given[own] is None else own
        if (epsilon := static_number(chosen, given[chosen])) <= 0:
            raise arguments.wrong_value(chosen, "positive", epsilon)
        return rms_norm(x, weight, epsilon=epsilon, implementation="xla")

    weights = _pair(given, "q_norm_weight", "k_norm_weight")
    return [*map(normalised, tokens, weights, weights.values()), tokens[2]]


def _past(given: dict[str, Any], dtype: np.dtype, bits: int, sizes: Any) -> list[jax.Array]:
    """With no slots, if there is none."""
    whose = f"kv_cache_bit_width={bits}'s" if bits else "query's"
    dtype, channels = _STORED_TYPES.get(bits, dtype), "D / 2" if bits == 4 else "D"
    sizes, past = sizes | {"D / 2": sizes["D"] // 2}, []
    for name, value in _pair(given, "past_key", "past_value").items():
        array = array_of(name, value, "numbers", jnp.number, jnp.floating)
        past.append(jnp.asarray(array))
        arguments.require_dtype(name, past[-1], dtype, whose)
        arguments.require_shape(name, array, ("B", "kv_num_heads", "C", channels), sizes)
    return past or [jnp.zeros((sizes["B"], sizes["kv_num_heads"], 0, sizes[channels]), dtype)] * 2


def _quantization(given: dict[str, Any], sizes: Any) -> tuple[int, dict[str, Any]]:
    """The bit width or 0, and the cache's fixed scales, [K, 1] or [K, D]."""
    bits = arguments.static_integer("kv_cache_bit_width", given["kv_cache_bit_width"])
    heads, head_dim, scales = sizes["kv_num_heads"], sizes["D"], {}
    for letter, field in ("k", "key_scale"), ("v", "value_scale"):
        name, kind_name = f"{letter}_scale", f"{letter}_quant_type"
        kind = arguments.one_of(kind_name, given[kind_name], "NONE", "PER_TENSOR", "PER_CHANNEL")
        if bits not in ((0,) if kind == "NONE" else _STORED_TYPES):
            wanted = f"{0 if kind == 'NONE' else '4 or 8'} if {kind_name} is {kind}"
            raise arguments.wrong_value("kv_cache_bit_width", wanted, bits)
        if bits:
            scale = array_of(name, given[name], "floats", jnp.floating).astype(np.float32)
            rows, columns = (1, 1) if kind == "PER_TENSOR" else (heads, head_dim)
            if scale.size != rows * columns:
                raise arguments.wrong_shape(name, f"size {rows * columns} for {kind}", scale)
            scales[field] = arguments.broadcast(scale.reshape(rows, columns), (heads, columns))
    if bits == 4 and head_dim % 2:
        raise ValueError(f"kv_cache_bit_width=4 needs an even head size; got {head_dim}")
    return bits, scales


def _quantized(x: jax.Array, scale: Any, bits: int) -> jax.Array:
    """x [B, T, K, D], as the past stores it."""
    factor, limit = 1 / jnp.where(scale == 0, 1, scale)[None, None], 2 ** (bits - 1)
    numbers = jnp.clip(jnp.rint(x.astype(np.float32) * factor), -limit, limit - 1)
    if bits == 8:
        return numbers.astype(np.int8)
    nibbles = (numbers + 8).astype(np.uint8)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def _unpacked(past: jax.Array, bits: int) -> jax.Array:
    if bits != 4:
        return past
    return jax.lax.collapse(jnp.stack([past & 15, past >> 4], axis=-1), 3).astype(np.int8) - 8


def _require_sliding_window(window: Any, capacity: int, appends: bool, qk_output: int) -> None:
    if window is None or capacity <= window[0]:
        raise ValueError(
            f"sliding_window_cache needs a local_window_size from 1 to past_key's {capacity} "
            f"slots; got {window[0] + 1 if window else -1}"
        )
    if qk_output or not appends:
        lacking = "qk_output" if qk_output else "a key of no tokens"
        raise ValueError(f"sliding_window_cache evicts keys, so it cannot serve {lacking}")


def _resident(lengths: jax.Array, capacity: int, window: tuple[int, int]) -> jax.Array:
    """How many of a sequence's tokens a sliding window cache holds."""
    return jnp.where(
        lengths <= capacity, lengths, capacity - (capacity - lengths) % (capacity - window[0])
    )


def _total(total: Any) -> Any:
    """An int, a traced scalar or None."""
    if total is None:
        return None
    total = array_of("total_sequence_length", total, "integers", jnp.integer)
    if total.size != 1:
        raise ValueError(f"total_sequence_length must be one integer; got {describe(total)}")
    return total.reshape(()) if isinstance(total, jax.core.Tracer) else total.item()


def _present_length(total: Any, past_shape: tuple[int, ...], new_tokens: int) -> int:
    capacity = past_shape[2]
    if not isinstance(total, int):
        if 0 < capacity < new_tokens:
            raise ValueError(
                f"past_key must have room for query's {new_tokens} tokens, because "
                f"total_sequence_length is traced or None; got shape {past_shape}"
            )
        return capacity or new_tokens
    if not new_tokens <= total <= MAX_LENGTH:
        raise ValueError(
            f"total_sequence_length counts past and new tokens, so it must be from query's "
            f"{new_tokens} to {MAX_LENGTH}; got {total}"
        )
    return max(capacity, total)


def _per_sequence(name: str, value: Any, batch: int, shift: int = 0) -> jax.Array:
    """int32 `[B]`. A number that is out of range stays so, whatever its type."""
    array = array_of(name, value, "integers", jnp.integer)
    if array.shape not in ((batch,), (batch, 1), (1, batch)) and (array.shape, batch) != ((), 1):
        raise ValueError(f"{name} must have shape [B], which is {(batch,)}; got {array.shape}")
    return jnp.asarray(arguments.shift_and_clip(array.reshape(batch), shift, -1, MAX_LENGTH + 1))


def _positions(position_ids: Any, shape: tuple[int, int], is_prompt: Any) -> jax.Array:
    ids, (batch, tokens) = checks.int32_array("position_ids", position_ids), shape
    if ids.ndim != 2 or ids.shape[0] != batch or ids.shape[1] < tokens:
        raise arguments.wrong_shape("position_ids", f"shape [B={batch}, T={tokens}]", ids)
    ids = meshes.replicated(ids).ravel()[: batch * tokens].reshape(shape)
    return jnp.where(is_prompt, ids[:1, :1] + np.arange(tokens, dtype=np.int32)[None], ids)


def _bias(value: Any, sizes: dict[str, Any], tokens: int, total: Any) -> jax.Array:
    bias, batch, heads = float_array("attention_bias", value), sizes["B"], sizes["num_heads"]
    keys = total if isinstance(total, int) else "total_sequence_length"
    fits = bias.ndim == 4 and arguments.broadcasts(bias.shape[:2], (batch, heads))
    if not fits or bias.shape[2] != tokens or (isinstance(keys, int) and bias.shape[3] != keys):
        wanted = f"shape [{batch} or 1, {heads} or 1, {tokens}, {keys}]"
        raise arguments.wrong_shape("attention_bias", wanted, bias)
    return bias


def _adding(bias: jax.Array, held: jax.Array, evicted: jax.Array) -> Any:
    """A `score_mod`. Its indices count slots, and the bias's count new tokens and positions."""
    bias, held, evicted = map(meshes.replicated, (bias, held, evicted))  # JAX indexes no split axis

    def score_mod(score: jax.Array, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> jax.Array:
        head = (0 if size == 1 else x for x, size in zip((b, h), bias.shape, strict=False))
        return score + bias[*head, q_idx - held[b], kv_idx + evicted[b]].astype(score.dtype)

    return score_mod


def _scores(
    query: jax.Array, cache: KVCache, held: jax.Array, total: int, softmax: bool, options: Any
) -> jax.Array:
    """[B, N, T, total], of the rotated query and the cache after the step."""
    wide, (_, tokens, _, head_dim) = arguments.wide_dtype(query.dtype), query.shape
    keys = cache.key[:, :, :total].astype(wide)
    if cache.key_scale is not None:
        keys *= cache.key_scale[None, :, None].astype(wide)
    scores = jnp.einsum("bkgtd,bksd->bkgts", group_heads(query, keys.shape[1]).astype(wide), keys)
    scores = jax.lax.collapse(scores, 1, 3) * (options["scale"] or head_dim**-0.5)
    if cap := options["softcap"]:
        scores = cap * jnp.tanh(scores / cap)
    if options["bias"] is not None:
        scores += options["bias"].astype(wide)
    row, kv_idx = (x[None, None].astype(np.int32) for x in np.ogrid[:tokens, :total])
    held, counts = (x[:, None, None, None] for x in (held, options["new_lengths"]))
    q_idx = held + row
    visible = (row < counts) & (kv_idx <= (q_idx if options["is_causal"] else held + counts - 1))
    if window := options["local_window_size"]:
        visible &= kv_idx >= q_idx - window[0]
    if softmax:
        lse = jax.nn.logsumexp(jnp.where(visible, scores, -np.inf), axis=-1, keepdims=True)
        if options["sinks"] is not None:
            lse = jnp.logaddexp(lse, jnp.asarray(options["sinks"], wide)[None, :, None, None])
        scores, visible = jnp.exp(scores - lse), visible & (lse != -np.inf)
    return jnp.where(visible, scores, 0)


def _rotary(cos: Any, sin: Any, do_rotary: Any, interleaved: Any, head_dim: int) -> Rotary | None:
    interleaved = flag("rotary_interleaved", interleaved)
    if not flag("do_rotary", do_rotary):
        return None
    if cos is None or sin is None:
        raise ValueError(
            f"do_rotary needs cos_cache and sin_cache; got {describe(cos)} and {describe(sin)}"
        )
    require_one_column_per_pair("cos_cache and sin_cache", cos, sin)
    cos, sin = float_array("cos_cache", cos), float_array("sin_cache", sin)
    sizes: dict[str, int] = {}
    for name, table in ("cos_cache", cos), ("sin_cache", sin):
        arguments.require_shape(name, table, ("positions", "rotated channels / 2"), sizes)
    return checked(unchecked(cos, sin, interleaved), head_dim)


def _window(size: Any) -> tuple[int, int] | None:
    size = arguments.static_integer("local_window_size", size)
    if size < 1 and size != -1:
        raise ValueError(
            f"local_window_size counts the query's own key, so it must be at least 1, or -1 for "
            f"no window; got {size}"
        )
    return None if size == -1 else (size - 1, 0)
