"""Random calls of `attention`, forward and backward."""

import contextlib
import dataclasses
import functools
import os
from unittest import mock

import numpy as np
from support import backends
from support.attention import accuracy, models, problems

from campaign import scores
from campaign.dice import LONG_EDGES, Trial
from jax_gqa._attention.backends import short, sm90

_MOST_SCORES = 2_000_000  # the reference takes about a second for these


def _lacks_shared_memory(backend):
    """For the derivatives of wide heads: gradients above 384, and tangents above 192."""
    return os.environ.get("JAX_GQA_TARGET") in ("gfx90a", "gfx942") and backend.dtype == np.float32


def _sizes(dice, backend, widest):
    program = dice.program
    heads, kv_heads = dice.heads()
    queries = program.length()
    keys = queries if program.one_in(3) else program.length()
    batch = program.one_of(2, 2, 3, 5)
    if program.one_in(8):
        queries, keys = program.length(17), program.one_of(*LONG_EDGES) + program.between(-1, 1)
    elif program.one_in(10):  # more tiles than a GPU has multiprocessors
        batch, queries, keys = -(-140 // heads), program.length(129), program.length(65)
    if batch * heads * queries * keys > _MOST_SCORES:
        batch, heads = 2, min(heads, 2 * kv_heads)
    head_dim, value_dim = dice.head_sizes(wide=not _lacks_shared_memory(backend), widest=widest)
    return dict(B=batch, T=queries, S=keys, N=heads, K=kv_heads, D=head_dim, Dv=value_dim)


def _broadcast_shape(die):
    letters = "".join(die.one_of(*axis) for axis in ("B1", "N1", "TTT1", "SSS1"))
    return letters.lstrip("1") if die.one_in(2) else letters


def _bias(dice, dtype, sizes):
    """Hopper copies whole 16-bit rows of 8n keys in tiles, which is a variant of its own."""
    bias_dtype = dice.variant.one_of(dtype, dtype, backends.FLOAT32, backends.FLOAT16)
    shape, keys = _broadcast_shape(dice.program), sizes["S"]
    if dice.variant.one_in(2):
        shape, keys = shape[:-2] + "TS", -(-keys // 8) * 8
    elif keys % 8 == 0 and (shape.endswith("TS") or sizes["T"] == 1):
        keys += 1
    return {"bias": shape, "bias_dtype": bias_dtype, "S": keys}


def _visibility(dice, B, T, S, **_):
    variant, program, values = dice.variant, dice.program, dice.values
    options = {"is_causal": program.one_in(2)}
    if program.one_in(3):
        sides = (program.one_of(None, 0, program.length(), program.length(65)) for _ in range(2))
        options["local_window_size"] = tuple(sides)
    if program.one_in(2):
        options["query_offset"] = [
            values.one_of(0, S - T, S - T, values.length(S), -values.length(T)) for _ in range(B)
        ]
    elif T == 1:
        options["query_offset"] = 0
    for name, full in (("query_seq_lengths", T), ("key_value_seq_lengths", S)):
        if program.one_in(2):
            options[name] = values.lengths(B, full)
    if variant.one_in(4):
        options["mask"] = _broadcast_shape(program)
    if variant.one_in(4):
        longest, seed = values.one_of(10, 150, 400), values.between(0, 2**30)
        options["query_segment_ids"] = problems.random_segment_ids(B, T, longest, seed)
        if S != T or program.one_in(3):
            ids = problems.random_segment_ids(B, S, longest // 3, seed + 1)
            options["key_value_segment_ids"] = ids
    return options


def _dropout(dice):
    die, traced = dice.program, np.array(dice.values.one_of(0, 0.1, 0.5), np.float32)
    return {
        "dropout_rate": traced if dice.variant.one_in(3) else die.one_of(0.1, 0.5),
        "dropout_seed": int(die.generator.integers(2**64, dtype=np.uint64)),
        "dropout_offset": die.one_of(0, 2**32 - 70, 2**64 - 70),
        "broadcast_dropout": die.one_in(4),
    }


_random_model = functools.cache(models.random)  # the reference compiles each new Model


def draw(dice, backend, widest=512, few_keys=False):
    arguments = _sizes(dice, backend, widest)
    if few_keys and arguments["S"] >= 128:
        arguments["S"] = dice.program.length(128)
    if dice.variant.one_in(3):
        arguments |= _bias(dice, backend.dtype, arguments)
    arguments |= _visibility(dice, **arguments) | scores.draw_terms(dice, arguments["D"])
    if dice.variant.one_in(2):
        arguments |= _dropout(dice) | ({"K": arguments["N"]} if few_keys else {})
    arguments["reproducible"] = dice.variant.one_in(4)
    arguments["return_residual"] = dice.program.one_in(2)
    arguments["return_max_logit"] = dice.variant.one_in(3)
    arguments["forward_mode"] = dice.variant.one_in(3)
    if _lacks_shared_memory(backend) and max(arguments["D"], arguments["Dv"]) > 192:
        arguments["forward_mode"] = False
    extreme = scores.draw_extreme(dice.values, arguments)
    # No kernel takes a score_mod in float64, or gives its arrays' gradients reproducibly on a GPU.
    if dice.variant.one_in(4) and backend.dtype != np.float64 and not arguments["reproducible"]:
        arguments["model"], extreme = _random_model(dice.variant.between(0, 2**30)), None

    def check(shared):
        problem = problems.make(backend, **arguments)
        query, key, value = (problem.inputs[name] for name in ("query", "key", "value"))
        scores.redraw(dice.values, query, key, value, *problem.cotangents.values())
        scores.make_extreme(extreme, query, key)
        if arguments["sinks"] and arguments["alibi_slopes"]:
            # Else a sink takes all the weight of rows far from their keys, and float16 underflows.
            problem.inputs["alibi_slopes"] /= 32
        compiled = shared.setdefault("problem", problem)
        for field in ("inputs", "cotangents", "options"):
            getattr(compiled, field).update(getattr(problem, field))
        accuracy.check(compiled)

    return Trial(arguments | {"extreme": extreme}, check)


def _as_if_large(trial, ending, *patches):
    def check(shared):
        with contextlib.ExitStack() as stack:
            for patch in (mock.patch.object(sm90, "_MANY_ROWS", 0), *patches):
                stack.enter_context(patch)
            trial.check(shared)
        return ending

    return dataclasses.replace(trial, check=check)


def draw_fitted(dice, backend):
    """On the tiles that Hopper fits to the lengths of a large call."""
    return _as_if_large(draw(dice, backend, widest=256), " as if large")


def draw_short(dice, backend):
    """On the short kernels. In few parts, a block takes several steps as in a large call."""
    trial = draw(dice, backend, dice.variant.one_of(64, 128, 256), few_keys=True)
    most, usual = dice.program.one_of(1, 2, 3, 2**30), short._most_parts
    parts = mock.patch.object(short, "_most_parts", lambda *call: min(usual(*call), most))
    return _as_if_large(trial, " on few keys", mock.patch.object(short, "_MANY_TILES", 0), parts)
