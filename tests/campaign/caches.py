"""Random steps of `cached_attention` and `group_query_attention`, and the cache that they leave."""

import jax
import numpy as np
from support.cache import model, rotation, serving

import jax_gqa
from campaign import scores
from campaign.dice import LONG_EDGES, Trial


def _sizes(dice):
    """Arguments of `serving.make`, and the tokens of a step."""
    program = dice.program
    heads, kv_heads = dice.heads()
    head_dim, value_dim = dice.head_sizes(step=8)
    tokens = program.one_of(1, program.length(17), program.length(257))
    held = program.one_of(*LONG_EDGES) + 1 if tokens <= 17 and program.one_in(3) else None
    capacity = tokens + (held or program.length(385))
    batch = 2 if held else program.one_of(2, 3, 5)
    return dict(B=batch, capacity=capacity, N=heads, K=kv_heads, D=head_dim, Dv=value_dim), tokens


def _rotary(dice, sizes):
    """(channels, interleaved), or None."""
    if dice.variant.one_in(2):
        return None
    channels = dice.program.one_of(sizes["D"], 2 * dice.program.between(1, sizes["D"] // 2))
    return channels, dice.program.one_in(2)


def _starts(die, batch, room):
    """Tokens already held, on each side of tile edges."""
    return [die.one_of(0, room, die.length(room), die.length(room)) for _ in range(batch)]


def _trial(dice, backend, arguments, rotary, starts, step, attend):
    # Rotation would undo what keeps extreme scores exact.
    extreme = None if rotary else scores.draw_extreme(dice.values, arguments)

    def check(shared):
        # Long enough for a capacity that is rounded up to whole pages.
        tables = rotary and rotation.tables(arguments["capacity"] + 256, *rotary)
        sequences = serving.make(backend, rotary=tables, **arguments)
        scores.redraw(dice.values, *sequences.tokens.values())
        scores.make_extreme(extreme, sequences.tokens["query"], sequences.tokens["key"])
        jitted = shared.setdefault("step", backend.jit(attend(sequences), donate_argnums=0))
        sequences.check(starts, step, step=jitted)

    return Trial(arguments | dict(rotary=rotary, held=starts, step=step, extreme=extreme), check)


def draw_cached(dice, backend):
    arguments, tokens = _sizes(dice)
    program, values = dice.program, dice.values
    arguments |= scores.draw_terms(dice, arguments["D"])
    page_sizes = dice.variant.one_of((None,), (None,), (8, 16, 24, 64, 256), (1, 3, 20, 100))
    arguments |= {"page_size": program.one_of(*page_sizes), "layers": program.one_of(None, None, 2)}
    if program.one_in(3):
        arguments["local_window_size"] = (program.length() - 1, 0)
    batch, capacity = arguments["B"], arguments["capacity"]
    rotary = _rotary(dice, arguments)
    if rotary and program.one_in(3):
        slots = -(-capacity // (arguments["page_size"] or 1)) * (arguments["page_size"] or 1)
        arguments["positions"] = values.generator.integers(0, capacity, (batch, slots), np.int32)
    step = (tokens, values.lengths(batch, tokens)) if program.one_in(2) else tokens
    starts = _starts(values, batch, capacity - tokens)
    return _trial(dice, backend, arguments, rotary, starts, step, lambda each: each.attend)


def _kind_of_cache(dice, backend, sizes, tokens):
    """Arguments of `model.Model`."""
    variant, program, kind = dice.variant, dice.program, {}
    if backend.dtype != np.float64 and variant.one_in(2):
        kind["stored"] = variant.one_of(model.FLOAT8, model.INT8)
        kind["fixed"] = variant.one_of(None, None, None, 0, 1, 2)
    if variant.one_in(4):
        kind |= {"latent": True, "Dv": min(sizes["D"], sizes["Dv"])}
    layout = variant.one_of("contiguous", "paged", "paged", "circular")
    if layout == "circular" or program.one_in(3):
        kind["local_window_size"] = (program.length(257) - 1, program.one_of(0, 5))
    if layout == "circular":
        capacity = kind["local_window_size"][0] + tokens + program.one_of(0, 1, 30)
        kind |= {"circular": True, "capacity": capacity}
    elif layout == "paged":
        kind["page_size"] = program.one_of(1, 3, 8, 16, 64, 100)
    # With it, a rotated key is rounded to the tokens' type before it is rounded to 8 bits.
    is_invariant = variant.one_in(4) and layout != "circular" and "stored" not in kind
    if is_invariant and layout == "paged" and backend.kind == "gpu":  # Hopper refuses other sizes
        kind["page_size"] = -(-kind["page_size"] // 8) * 8
    return kind | {"batch_invariant": is_invariant}


def draw_serving(dice, backend):
    """A few steps of one form on one kind of cache, some of them read-only, with edits between."""
    arguments, tokens = _sizes(dice)
    variant, program, values = dice.variant, dice.program, dice.values
    arguments |= scores.draw_terms(dice, arguments["D"]) | {"capacity": 4 * tokens + 3}
    arguments |= _kind_of_cache(dice, backend, arguments, tokens)
    form, batch = variant.one_of(*model.FORMS, "token_starts"), arguments["B"]
    if rotary := _rotary(dice, arguments):
        has_tables = program.one_in(2) or backend.dtype == np.float64  # frequencies give float32
        arguments |= {"rotary": (*rotary, has_tables), "own_positions": program.one_in(3)}
    arguments |= {"layers": program.one_of(None, 2), "is_causal": not program.one_in(4)}
    arguments |= {"return_residual": program.one_in(2), "seed": values.between(0, 2**31)}
    steps, reads = [values.lengths(batch, tokens) for _ in range(5)], program.one_in(3)

    def check(shared):
        served = model.Model(backend, **arguments)
        served.run = shared.setdefault("step", served.run)
        for number, counts in enumerate(steps):
            layer = (served.layers or 1) - 1
            served.step(counts, tokens, form, layer, read_only=reads and number == 3)
            if number == 1:
                served.keep(served.random.random((batch, 3)) < 0.6)

    return Trial(arguments | dict(form=form, steps=steps, reads=reads), check)


def _as_onnx(sequences, packed):
    """A step through the operator. interop/test_onnx.py holds this meaning to ONNX Runtime's."""
    options, rotary = sequences.options, sequences.rotary
    window = options.get("local_window_size")

    def attend(cache, arguments):
        tokens = [jax.lax.collapse(arguments[name], 2) for name in ("query", "key", "value")]
        if packed:
            tokens = [jax.numpy.concatenate(tokens, axis=-1), None, None]
        lengths = cache.lengths + arguments["new_lengths"]
        tables = (arguments["rotary"].cos, arguments["rotary"].sin) if rotary else ()
        with sequences.backend.at_its_precision():
            output, key, value = jax_gqa.group_query_attention(
                *(*tokens, cache.key, cache.value, lengths - 1, None, *tables),
                num_heads=arguments["query"].shape[2],
                kv_num_heads=arguments["key"].shape[2],
                scale=options.get("scale", 0.0),
                local_window_size=window[0] + 1 if window else -1,
                do_rotary=bool(rotary),
                rotary_interleaved=bool(rotary and rotary.interleaved),
                softcap=options.get("softcap", 0.0),
                head_sink=arguments.get("sinks"),
                implementation=sequences.backend.implementation,
            )
        return output.reshape(arguments["query"].shape), jax_gqa.KVCache(key, value, lengths)

    return attend


def draw_onnx(dice, backend):
    arguments, tokens = _sizes(dice)
    variant, program, values = dice.variant, dice.program, dice.values
    arguments |= {"Dv": arguments["D"], "sinks": variant.one_in(2)}
    if variant.one_in(3):
        arguments["softcap"] = program.one_of(0.5, 4.0, 50.0)
    if program.one_in(2):
        arguments["scale"] = program.one_of(0.5, 2.0) * arguments["D"] ** -0.5
    if program.one_in(3):
        arguments["local_window_size"] = (program.length() - 1, 0)
    rotary, packed = _rotary(dice, arguments), program.one_in(2)
    counts = values.lengths(arguments["B"], tokens)
    starts = _starts(values, arguments["B"], arguments["capacity"] - tokens)
    # The operator can pad only a first prompt.
    starts = np.where(np.equal(counts, tokens), starts, 0).tolist()
    return _trial(
        dice, backend, arguments, rotary, starts, (tokens, counts), lambda x: _as_onnx(x, packed)
    )
