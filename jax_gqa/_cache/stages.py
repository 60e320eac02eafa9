"""What XLA does before and after a step, alike for the kernels and for plain JAX."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_gqa._attention.spec import Outputs, ungroup_heads
from jax_gqa._cache import admission, plain, rotary
from jax_gqa._cache.spec import PER_TOKEN, Appended, Results, Step, StepSpec
from jax_gqa._core.operands import Operands

Run = Callable[[Step, StepSpec], tuple[Appended, Outputs]]
Arrays = TypeVar("Arrays", bound=Operands)

_MOST_COMPARED = 1025  # starts. Comparing all pairs is quadratic, but `cummax` takes two launches


def _reordered(arrays: Arrays, order: Array) -> Arrays:
    take = jax.vmap(lambda rows, order: rows.at[order].get(mode="promise_in_bounds"))
    return arrays.map(lambda name, x: take(x, order) if name in PER_TOKEN else x)


def _refusing(step: Step, unless: Array) -> Step:
    return step.replace(allowed=unless if step.allowed is None else step.allowed & unless)


def _prepared(step: Step, spec: StepSpec) -> tuple[Step, StepSpec]:
    """The rules that the kernels do not know go into `allowed`."""
    if (given := step.token_starts) is not None:
        # These partition some of the rows whatever was given, and move no entry that is sound.
        tokens = step.query_shape[1]
        starts = jnp.concatenate([given[:-1], jnp.minimum(given[-1:], tokens)])
        if isinstance(starts.size, int) and starts.size > _MOST_COMPARED:
            starts = jax.lax.cummax(jnp.where(starts <= tokens, jnp.maximum(starts, 0), 0))
        else:
            earlier = jnp.tri(starts.shape[0], dtype=bool) & (starts <= tokens)[None]
            starts = jnp.where(earlier, starts[None], 0).max(1, initial=0)
        is_sound = starts == given
        step = _refusing(step.replace(token_starts=starts), is_sound[:-1] & is_sound[1:])
    request = admission.one_layer(step)
    if request.oldest is not None:
        step = _refusing(step, admission.holds_its_window(request, request.oldest))
    if spec.rotary_positions is None:
        return step, spec
    has_tables = rotary.has_tables(spec.rotary.unflatten(step.rotary))
    if spec.batch_invariant or not has_tables:
        if has_tables or step.read_only or step.positions is not None:
            step = _refusing(step, admission.has_its_positions(request, spec.rotary_positions))
        spec = spec.replace(rotary_positions=None)
    # The kernels' rotation may differ from `apply_rotary` in the last bit.
    return plain.rotated(step.unpacked(), spec) if spec.batch_invariant else step, spec


def _finished(step: Step, appended: Appended, outputs: Outputs, spec: StepSpec) -> Results:
    output, lse = outputs.output, None
    scale = step.fixed_key_scale if step.value_cache is None else step.fixed_value_scale
    if scale is not None:
        scaled = output.astype(np.float32) * scale[None, :, None, None, : spec.value_dim]
        output = scaled.astype(output.dtype)
    if spec.returns_lse:
        lse = outputs.row_max + outputs.log_sum
        if step.sinks is not None:
            lse = jnp.where(lse == -np.inf, step.sinks.reshape(1, step.kv_heads, -1, 1), lse)
        lse = jnp.where(admission.refused_rows(step, appended.bounds), np.nan, lse)
        lse = ungroup_heads(lse[..., None])[..., 0]
    state = step.returned(spec).map(lambda name, _: getattr(appended, name))
    if state.oldest is not None and step.oldest is not None:
        held = jnp.maximum(jnp.minimum(step.oldest, step.lengths), state.lengths - step.capacity)
        state = state.replace(oldest=jnp.where(state.lengths == step.lengths, step.oldest, held))
    return Results.of(state, output=ungroup_heads(output), lse=lse)


def around(run: Run, step: Step, spec: StepSpec) -> Results:
    if (valid := step.new_valid) is not None:  # the marked tokens move to the front, and then back
        count, rank = admission.counts_of(step), jnp.cumsum(valid, axis=1, dtype=np.int32)
        row = jnp.arange(valid.shape[1], dtype=np.int32)[None]
        place = jnp.where(valid, rank - 1, count[:, None] + row - rank)
        step = _reordered(step.replace(new_valid=None, new_lengths=count), jnp.argsort(place))
        return _reordered(around(run, step, spec), place)
    step, spec = _prepared(step, spec)
    return _finished(step, *run(step, spec), spec)
