"""`jax_gqa.cached_attention`: from its arguments to a step and its spec."""

import functools
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_gqa._attention import mods, score, tiles
from jax_gqa._attention.mods import MaskMod, ScoreMod
from jax_gqa._attention.spec import Sizes, sizes_of
from jax_gqa._cache import admission, checks, op
from jax_gqa._cache import rotary as rotary_tables
from jax_gqa._cache.caches import KVCache, PagedKVCache, Window
from jax_gqa._cache.rotary import Rotary
from jax_gqa._cache.spec import Request, Results, State, Step, StepSpec, Stored
from jax_gqa._core import arguments, meshes

Cache = TypeVar("Cache", KVCache, PagedKVCache)


def cached_attention(
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    cache: Cache,
    *,
    new_lengths: ArrayLike | None = None,
    new_valid: ArrayLike | None = None,
    token_starts: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    rotary: Rotary | None = None,
    positions: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = True,
    local_window_size: Window = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    return_residual: bool = False,
    batch_invariant: bool = False,
    implementation: Literal["native", "cudnn", "xla"] | None = None,
) -> tuple[Any, Cache]:
    """Appends new keys and values to a cache, and attends to all that it then holds.

    One function serves prefill, chunked prefill, and decoding of one or several tokens. Donate the
    cache to the enclosing `jax.jit`, and it is updated in place. There is no derivative: train with
    `attention` and `apply_rotary`.

    A sequence is refused if it would outgrow its cache or the rotary tables, has a negative
    length, needs a page whose id is out of range or a key that a circular cache has overwritten, or
    would write a page that the step also needs elsewhere. Its results are then NaN, and its cache
    and length stay as they were. The other sequences go on. `cache.admits` tells beforehand. What
    shapes alone show to be wrong raises.

    Args:
        query: [B, T, N, D], or with `token_starts` [tokens, N, D].
        key: [B, T, K, D], of the query's type. So is the cache, unless it has 8 bits. With None for
            key and value, nothing is appended, and a sequence's n queries are its last n tokens.
            One that has fewer is refused if `is_causal`, or if `rotary` comes without `positions`.
        value: [B, T, K, Dv]. None for a latent cache.
        cache: A `KVCache` or a `PagedKVCache`.
        new_lengths: An int or [B], clamped to [0, T]: how many of the T tokens are real, by default
            all. 0 leaves a sequence idle. Later rows may hold anything, and their output is 0.
        new_valid: bool [B, T], in its place: the marked tokens are real, as with left padding.
        token_starts: int32 [B + 1], in its place: tokens come packed, and sequence b owns the rows
            `token_starts[b]:token_starts[b + 1]`. Other rows are padding. An entry that is
            negative, past the array or below an earlier one refuses the sequences on both sides.
        layer: Which layer of a cache with `layers`. It may be traced; if it is then out of range,
            every sequence is refused.
        rotary: Rotates the first R channels of the new queries and keys. With a latent cache it
            rotates the last R, which follow the values.
        positions: Broadcastable to [B, T] or [tokens]: the rotary positions, by default the tokens'
            numbers in their sequence. Causality, the window and ALiBi always use those numbers.
        is_causal: If False, a query also sees later tokens, as in cross-attention. It is static.
        local_window_size: Token p sees tokens from p - left to p, or if not causal to p + right. A
            negative side raises, or if traced has every sequence refused.
        score_mod, mask_mod: `q_idx` and `kv_idx` count a sequence's tokens. A mask can only hide
            more than causality does.
        return_residual: Also return the log-sum-exp, for `merge_attention`.
        batch_invariant: A token's output has the same bits whatever else is in the batch, and
            however its sequence was cut into steps or pages. Unless the cache is latent or has 8
            bits, `attention(..., batch_invariant=True)` gives them too. It needs a native kernel.
            A circular capacity or a page size that does not suit the kernel's blocks raises.
        scale, softcap, sinks, alibi_slopes, implementation: As in `attention`.

    Returns:
        The output [B, T, N, Dv] or (output, log-sum-exp [B, T, N]), and the new cache. With
        `token_starts`, [tokens] stands for [B, T].

    Example:
        >>> cache = KVCache.create(2, 4096, 2, 64, jnp.bfloat16)
        >>> q = jnp.ones((2, 5, 8, 64), jnp.bfloat16)
        >>> k = v = jnp.ones((2, 5, 2, 64), jnp.bfloat16)
        >>> step = jax.jit(cached_attention, donate_argnames="cache")
        >>> output, cache = step(q, k, v, cache, new_lengths=jnp.array([5, 3]))
        >>> cache.lengths.tolist()
        [5, 3]
    """
    given = dict(locals())
    if not isinstance(cache, KVCache | PagedKVCache):
        raise arguments.wrong_type("cache", "a jax_gqa.KVCache or PagedKVCache", cache)
    names: list[str] = (
        ["query"] if key is None else ["query", "key", "value"][: 3 - (cache.value is None)]
    )
    if value is not None and "value" not in names:
        why = "key is None" if key is None else "a latent cache's values are part of its keys"
        raise ValueError(f"value must be None, because {why}; got {arguments.describe(value)}")
    tokens = {name: arguments.float_array(name, given[name]) for name in names}
    if token_starts is not None:
        known: dict[str, Any] = {}
        for name, array in tokens.items():
            axes = "tokens", "N" if name == "query" else "K", "Dv" if name == "value" else "D"
            arguments.require_shape(name, array, axes, known, ", because token_starts is given")
        tokens = {name: array[None] for name, array in tokens.items()}
    unless = ", unless token_starts is given" if tokens["query"].ndim == 3 else ""
    arguments.require_shape("query", tokens["query"], "BTND", {}, unless)
    if tokens["query"].shape[2] == 0:
        raise ValueError("query must have at least one head")
    sizes = sizes_of(*(tokens[name] for name in (*names, names[-1], names[-1])[:3]))
    if sizes.keys != sizes.queries:
        raise ValueError(
            f"key and value must hold only the new tokens, one for each of query's "
            f"{sizes.queries}; got shape {np.shape(given['key'])}"
        )
    return _checked_step(tokens, sizes, cache, given)


def cached_attention_packed(packed: jax.Array, cache: Cache, **options: Any) -> tuple[Any, Cache]:
    """For checked tokens [B, T, N + 2K, D] that each hold their query, key and value heads."""
    kv_heads = cache.key.shape[0 if isinstance(cache, PagedKVCache) else 1]
    batch, length, heads, head_dim = packed.shape
    sizes = Sizes((batch,), length, length, heads - 2 * kv_heads, kv_heads, head_dim)
    return _checked_step(
        {"packed": packed}, sizes, cache, {**(cached_attention.__kwdefaults__ or {}), **options}
    )


def _stored(tokens: dict[str, jax.Array], sizes: Sizes, cache: Cache, is_packed: bool) -> Request:
    """The cache's arrays, if they fit the tokens."""
    *_, last = tokens.values()
    known = {"D": sizes.head_dim} | ({} if is_packed else {"B": sizes.batch[0]})
    if "query" not in tokens or "key" in tokens:
        known |= {"K": sizes.kv_heads, "Dv": last.shape[-1]}
    stored = checks.stored_arrays(cache, last.dtype, **known)
    shape = (stored.key_cache if stored.value_cache is None else stored.value_cache).shape
    if sizes.queries and 0 in shape[0 if stored.paged else 1 :]:
        raise ValueError(f"cache.value must not be empty; got shape {shape}")
    if stored.kv_heads == 0 or sizes.heads % stored.kv_heads:
        raise ValueError(
            f"query's {sizes.heads} heads must be a multiple of the cache's {stored.kv_heads}"
        )
    return stored


def _counts(stored: Request, tokens: int, must_fit: bool, given: dict[str, Any]) -> dict[str, Any]:
    """The argument that says which rows are real, if there is one."""
    batch = stored.lengths.shape[0]
    names = [x for x in ("new_lengths", "new_valid", "token_starts") if given[x] is not None]
    if len(names) > 1:
        raise ValueError(f"{' and '.join(names)} each say which tokens are real, so give only one")
    is_packed = names == ["token_starts"]
    checks.require_window_fits(stored, given["local_window_size"], 1 if is_packed else tokens)
    if is_packed:
        starts = checks.int32_array("token_starts", given["token_starts"])
        arguments.require_shape("token_starts", starts, ["B + 1"], {"B + 1": batch + 1})
        return {"token_starts": starts}
    if names == ["new_valid"]:
        return {x: checks.marks_array(x, given[x], {"B": batch, "T": tokens}) for x in names}
    if not names and must_fit and tokens > stored.capacity:
        raise ValueError(
            f"a step of {tokens} tokens does not fit a cache whose capacity is "
            f"{stored.capacity}. If some are padding, pass new_lengths"
        )
    return {x: checks.counts_array(x, given[x], (batch,)) for x in names}


def _checked_step(
    tokens: dict[str, jax.Array], sizes: Sizes, cache: Cache, given: dict[str, Any]
) -> tuple[Any, Cache]:
    query, is_packed = next(iter(tokens.values())), given["token_starts"] is not None
    read_only, causal = [*tokens] == ["query"], arguments.flag("is_causal", given["is_causal"])
    stored: Request = _stored(tokens, sizes, cache, is_packed)
    arrays = _counts(stored, sizes.queries, causal or not read_only, given)
    arrays["layer"] = checks.layer_array(given["layer"], stored.lengths)
    arrays["window"] = checks.window_array(given["local_window_size"], causal)
    base, arrays["scale"] = score.make_spec("cached_attention", **given | {"query": query})
    spec = StepSpec(**vars(base), causal=causal, value_dim=checks.value_dim_of(cache)).replace(
        returns_lse=arguments.flag("return_residual", given["return_residual"]),
        circular=stored.oldest is not None,
        passes=(*Stored.of(stored).named(),) if read_only and arguments.is_staged(query) else (),
    )
    spec = spec.invariant_if(given["batch_invariant"])
    if (rotary := given["rotary"]) is not None:
        rotary = rotary_tables.checked(rotary, sizes.head_dim)
        leaves, tree = jax.tree.flatten(rotary)
        arrays["rotary"] = tuple(leaves)
        spec = spec.replace(rotary=tree, rotary_positions=rotary_tables.num_positions(rotary))
    if (positions := given["positions"]) is not None:
        if rotary is None:
            raise ValueError("positions pick rows of the rotary tables, so they need rotary=")
        if is_packed:
            arrays["positions"] = checks.positions_array(positions, query.shape[1:2], "tokens")[
                None
            ]
        else:
            arrays["positions"] = checks.positions_array(positions, query.shape[:2])
    step = Step.of(stored, **tokens, **arrays, **score.per_head(sizes, query.dtype, given))
    step = jax.tree.map(jnp.asarray, step)
    has_mods = given["score_mod"] is not None or given["mask_mod"] is not None
    if has_mods and not step.is_empty:  # JAX cannot index the empty arrays that they would use
        step, spec = _with_mods(step, spec, given)
    with jax.disable_jit(False):  # or jax.debug_nans would stop at a NaN that is never selected
        results = _run(step, spec)
    found = (results.output, results.lse) if spec.returns_lse else results.output
    found = jax.tree.map(lambda x: x[0], found) if is_packed else found
    return found, cache._with(State.of(results).named())


def _from_key(base: jax.Array, function: Any, place: int) -> Any:
    """`function`, with kv_idx raised by its sequence's `base`. b is the argument at `place`."""
    if not callable(function):
        return function
    return lambda *given: function(*given[:-1], given[-1] + base[given[place]])


def _with_mods(step: Step, spec: StepSpec, given: dict[str, Any]) -> tuple[Step, StepSpec]:
    _, tokens, heads, channels = step.query_shape
    keys = step.capacity * (1 + spec.circular)
    sizes = Sizes(step.lengths.shape[:1], tokens, keys, heads, step.kv_heads, channels)
    counted = ("lengths", "oldest", "new_lengths", "new_valid", "token_starts")
    mesh = meshes.mesh_of(jax.tree.map(jax.typeof, step))
    request = step.map(lambda name, x: meshes.resharded(x, mesh, []) if name in counted else x)
    request = admission.one_layer(request)
    for name, place in ("score", 1), ("mask", 0):
        function = given[f"{name}_mod"]
        if spec.circular:
            function = _from_key(admission.base_of(request), function, place)
        offset = admission.offset_of(request)
        mod, aux = mods.traced(f"{name}_mod", function, sizes, offset, step.tokens.dtype)
        step = step.replace(**{f"{name}_aux": aux})
        spec = spec.replace(**{f"{name}_mod": mod})
    return step.replace(tiles=tiles.for_kernels(step, spec, tokens, keys)), spec


@functools.partial(jax.jit, static_argnums=1)
def _run(step: Step, spec: StepSpec) -> Results:
    """Each result gets the Explicit split of the caller's array, so that a loop can carry it."""
    if step.is_empty:
        rows, dtype = step.query_shape[:-1], step.tokens.dtype
        lse = jnp.full(rows, -np.inf, arguments.wide_dtype(dtype)) if spec.returns_lse else None
        results = Results(output=jnp.zeros((*rows, spec.value_dim), dtype), lse=lse)
    else:
        results = op.step(step, spec)
    query = step.query if step.packed is None else results.output
    return results.map(lambda name, x: meshes.split_like(x, getattr(step, name, query), x.ndim))
