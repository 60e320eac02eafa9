"""Times compiled calls against each other. All times are in milliseconds."""

import collections
import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

# Runs a compiled function on its arguments, and returns the time of each part of one call.
Clock = Callable[..., dict[str, float]]

_CALLS_PER_ROUND = 3


@dataclasses.dataclass(frozen=True)
class Timing:
    ms: float  # the median of rounds_ms
    rounds_ms: list[float]
    kernels_ms: dict[str, float]  # each kernel's median


def kernel_clock(function: jax.stages.Compiled, *arguments: Any) -> dict[str, float]:
    """Each GPU kernel's time, from CUPTI, which does not report the driver's copies and fills."""
    from jax.experimental.mosaic.gpu import profiler

    # Staying attached saves starting CUPTI again for every round.
    measure = profiler.Cupti(finalize=False).measure(
        function, aggregate=False, iterations=_CALLS_PER_ROUND
    )
    _, calls = measure(*arguments)
    if not calls:
        raise RuntimeError("CUPTI saw no kernel")
    kernels: dict[str, float] = collections.defaultdict(float)
    for call in calls:
        for name, ms in call:
            kernels[name] += ms / len(calls)
    return dict(kernels)


def wall_clock(function: Callable[..., Any], *arguments: Any, calls: int = 10) -> dict[str, float]:
    """The time of a call as its caller sees it, waiting for each before the next."""
    jax.block_until_ready(function(*arguments))
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(function(*arguments))
    return {"wall": 1e3 * (time.perf_counter() - start) / calls}


def interleave(
    functions: Mapping[str, Any], *arguments: Any, rounds: int, clock: Clock = kernel_clock
) -> dict[str, Timing]:
    """Times each function once a round. A card slows as it heats, so the order alternates."""
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in functions}
    order = list(functions)
    for _ in range(rounds):
        for name in order:
            samples[name].append(clock(functions[name], *arguments))
        order.reverse()
    return {name: _summarise(taken) for name, taken in samples.items()}


def _summarise(rounds: list[dict[str, float]]) -> Timing:
    totals = [sum(kernels.values()) for kernels in rounds]
    medians = {
        name: statistics.median(kernels.get(name, 0.0) for kernels in rounds) for name in rounds[0]
    }
    return Timing(statistics.median(totals), totals, medians)
